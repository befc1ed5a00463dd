//! `oplog-spool backup`, and what other commands do with a backup's directory.

mod args;
#[cfg(feature = "mongodb")]
mod inspect;
#[cfg(feature = "mongodb")]
mod run;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use oplog_spool::inspect::find_backup_spools;

pub use self::args::Args;
#[cfg(feature = "mongodb")]
pub use self::inspect::verify;
#[cfg(feature = "mongodb")]
pub use self::run::classify_error;
use crate::{show, uri};

pub fn run(args: &Args) -> Result<()> {
    if !args.list || !is_url(&args.dir) {
        uri::check(&args.dir, &args.stray, "--source or --upload")?;
    }
    #[cfg(feature = "mongodb")]
    return match args.list {
        true => inspect::print_contents(&args.dir, args.json),
        false => {
            crate::reporter::Reporter::run(args.listen.as_deref(), |it| run::run_backup(args, it))
        }
    };
    #[cfg(not(feature = "mongodb"))]
    anyhow::bail!(uri::no_driver("backup"))
}

#[cfg(not(feature = "mongodb"))]
pub fn verify(_: &Path, _: bool) -> Result<()> {
    anyhow::bail!(uri::no_driver("the verification of a backup"))
}

pub fn is_url(location: &Path) -> bool {
    location.to_string_lossy().starts_with("s3://")
}

pub fn is_backup(location: &Path) -> Result<bool> {
    Ok(is_url(location) || find_backup_spools(location)?.is_some())
}

/// The newest spool if `dir` is a backup, and otherwise `dir` itself.
pub fn resolve_spool(dir: &Path) -> Result<PathBuf> {
    let Some(mut spools) = find_backup_spools(dir)? else {
        return Ok(dir.into());
    };
    let newest = spools
        .pop()
        .with_context(|| format!("the backup in {dir:?} has no oplog yet"))?;
    for spool in spools {
        show::message(format_args!(
            "note: the entries before a gap are in {spool:?}"
        ));
    }
    Ok(newest)
}
