//! `oplog-spool capture`.

mod args;
#[cfg(feature = "mongodb")]
mod run;

use anyhow::Result;

pub use self::args::Args;
use crate::failure::reject_permanently;
use crate::uri;

pub fn run(args: &Args) -> Result<()> {
    if let Err(mistake) = uri::check(&args.dir, &args.stray, "--uri") {
        return reject_permanently(mistake.to_string());
    }
    #[cfg(feature = "mongodb")]
    return crate::reporter::Reporter::run(args.listen.as_deref(), |it| run::run_capture(args, it));
    #[cfg(not(feature = "mongodb"))]
    reject_permanently(uri::no_driver("capture"))
}
