//! `oplog-spool compare`.

#[cfg(feature = "mongodb")]
pub mod print;

use std::process::ExitCode;

use anyhow::{Result, ensure};

use crate::filter::Filter;
use crate::rename::Renames;
use crate::show;
use crate::uri::Sides;

/// Not 1, which a script would take for a difference.
const FAILED: u8 = 4;

#[derive(clap::Args)]
#[command(after_help = "Example:\n  \
    oplog-spool compare --source mongodb://127.0.0.1:27017 --target mongodb://127.0.0.1:27018\n\n\
    Run it after writes have stopped. Exit codes: 0 equal, 1 different, 2 wrong usage,\n\
    3 a side changed meanwhile, 4 the comparison could not be made.")]
pub struct Args {
    #[command(flatten)]
    sides: Sides,
    #[command(flatten)]
    filter: Filter,
    #[command(flatten)]
    renames: Renames,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    /// Catches a URI without its option, which clap would quote, password and all.
    #[arg(hide = true)]
    stray: Vec<String>,
}

pub fn run(args: &Args) -> ExitCode {
    compare(args).unwrap_or_else(|error| {
        show::error(&error);
        ExitCode::from(FAILED)
    })
}

fn compare(args: &Args) -> Result<ExitCode> {
    ensure!(
        args.stray.is_empty(),
        "put the connection strings after --source and --target, or in the environment variables \
         that --help names"
    );
    #[cfg(feature = "mongodb")]
    return print::compare(
        args.sides.uris(),
        args.filter.namespaces(),
        args.renames.build_renames(),
        args.json,
    );
    #[cfg(not(feature = "mongodb"))]
    anyhow::bail!(crate::uri::no_driver("compare"))
}
