//! `oplog-spool advance`.

use std::path::PathBuf;

use anyhow::{Result, bail};
use oplog_spool::{Error, inspect};

use crate::show;

#[derive(clap::Args)]
#[command(after_help = "Example:\n  oplog-spool advance queue --through-seq 1042")]
pub struct Args {
    /// The spool, which must not be open
    dir: PathBuf,
    /// Give up this record and every one before it. This cannot be undone
    #[arg(long, value_name = "N")]
    through_seq: u64,
    /// Give them up for this named consumer alone
    #[arg(long, value_name = "NAME")]
    consumer: Option<String>,
    /// Give them up for every named consumer
    #[arg(long, conflicts_with = "consumer")]
    all_consumers: bool,
}

pub fn run(args: &Args) -> Result<()> {
    let seq = args.through_seq;
    let advance = match &args.consumer {
        Some(name) => inspect::advance_consumer(&args.dir, name, seq),
        None if args.all_consumers => inspect::advance_all(&args.dir, seq),
        None => inspect::advance(&args.dir, seq),
    };
    let advance = match advance {
        Err(Error::HasConsumers { names }) => bail!(
            "the spool has the named consumers {names:?}: choose one with --consumer, or pass --all-consumers"
        ),
        Err(Error::OutOfRange { write_seq, .. }) => {
            bail!("there is no record {seq}: the last is {write_seq}")
        }
        advance => advance?,
    };
    let outcome = match advance.passed.is_empty() {
        true => format!("record {seq} was consumed already"),
        false => format!("advanced past {}", show::records(&advance.passed)),
    };
    show::message(format_args!("{outcome}; {} unread", advance.depth));
    Ok(())
}
