//! `oplog-spool replay`.

mod args;
#[cfg(feature = "mongodb")]
mod run;

use anyhow::Result;

pub use self::args::Args;
use crate::uri;

pub fn run(args: &Args) -> Result<()> {
    uri::check(&args.range.dir, &args.stray, "--uri")?;
    #[cfg(feature = "mongodb")]
    return crate::reporter::Reporter::run(args.listen.as_deref(), |it| run::run_replay(args, it));
    #[cfg(not(feature = "mongodb"))]
    anyhow::bail!(uri::no_driver("replay"))
}
