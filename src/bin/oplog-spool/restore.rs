//! `oplog-spool restore`.

#[cfg(feature = "mongodb")]
mod run;

use std::num::NonZero;
use std::path::{Path, PathBuf};

use anyhow::Result;
use oplog_spool::bson::Timestamp;

use crate::filter::Filter;
use crate::limits::parse_parallelism;
use crate::range::{just_before, latest_ts};
use crate::rename::Renames;
use crate::{backup, uri};

#[derive(clap::Args)]
#[command(after_help = "Example:\n  \
    oplog-spool restore backups --target mongodb://127.0.0.1:27018 --before-ts 1714564800:7\n\n\
    It replaces nothing that the target has. After any failure, run the same command again.")]
pub struct Args {
    /// The backup's directory, or its s3://BUCKET/PREFIX
    backup: PathBuf,
    /// The target's connection string. The environment keeps a password out of `ps`
    #[arg(
        long,
        value_name = "URI",
        env = "MONGODB_TARGET_URI",
        hide_env_values = true
    )]
    #[arg(required = cfg!(feature = "mongodb"))]
    target: Option<String>,
    /// Restore up to this timestamp: T:I, Timestamp(T, I), a 64-bit integer or an RFC 3339 time
    /// [default: the newest restorable moment]
    #[arg(long, value_name = "TS", value_parser = latest_ts)]
    to_ts: Option<Timestamp>,
    /// Restore to just before this timestamp, such as that of a mistake
    #[arg(long, value_name = "TS", value_parser = just_before, conflicts_with = "to_ts")]
    before_ts: Option<Timestamp>,
    /// Only print the plan and make the checks, and write nothing
    #[arg(long)]
    check: bool,
    /// Start from this snapshot [default: the newest one before that time]
    #[arg(long, value_name = "NAME")]
    snapshot: Option<String>,
    /// Create the snapshot's users and roles of the selected databases that the target lacks
    #[arg(long)]
    users: bool,
    /// Load this many files at a time, from 1 to 64 [default: 8]
    #[arg(long, value_name = "N", value_parser = parse_parallelism)]
    parallelism: Option<NonZero<u8>>,
    #[command(flatten)]
    filter: Filter,
    #[command(flatten)]
    renames: Renames,
    /// Catches a URI without its option, which clap would quote, password and all.
    #[arg(hide = true)]
    stray: Vec<String>,
}

pub fn run(args: &Args) -> Result<()> {
    let dir = if backup::is_url(&args.backup) {
        Path::new("")
    } else {
        &args.backup
    };
    uri::check(dir, &args.stray, "--target")?;
    #[cfg(feature = "mongodb")]
    return crate::reporter::Reporter::run(None, |it| run::run_restore(args, it));
    #[cfg(not(feature = "mongodb"))]
    anyhow::bail!(uri::no_driver("restore"))
}
