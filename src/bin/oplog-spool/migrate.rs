//! `oplog-spool migrate`.

mod args;
#[cfg(feature = "mongodb")]
mod run;
#[cfg(feature = "mongodb")]
mod status;
#[cfg(feature = "mongodb")]
mod status_json;

use anyhow::Result;

pub use self::args::Args;
use crate::uri;

pub fn run(args: &Args) -> Result<()> {
    uri::check(&args.dir, &args.stray, "--source or --target")?;
    #[cfg(feature = "mongodb")]
    if args.status {
        return status_json::print_status(&args.dir, args.reverse);
    }
    #[cfg(feature = "mongodb")]
    return crate::reporter::Reporter::run(args.listen.as_deref().filter(|_| !args.check), |it| {
        run::run_migration(args, it)
    });
    #[cfg(not(feature = "mongodb"))]
    anyhow::bail!(uri::no_driver("migrate"))
}
