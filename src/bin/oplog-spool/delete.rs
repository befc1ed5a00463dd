//! `oplog-spool delete`.

use std::path::PathBuf;

use anyhow::Result;
use oplog_spool::inspect;

use crate::show;

#[derive(clap::Args)]
#[command(after_help = "Example:\n  oplog-spool delete queue")]
pub struct Args {
    /// The spool, which must not be open
    dir: PathBuf,
    /// Delete it even if it has unread records or is damaged
    #[arg(long)]
    force: bool,
    /// Only remove this named consumer, and free the records that no other needs
    #[arg(long, value_name = "NAME", conflicts_with = "force")]
    consumer: Option<String>,
}

pub fn run(
    Args {
        dir,
        force,
        consumer,
    }: &Args,
) -> Result<()> {
    if let Some(name) = consumer {
        inspect::remove_consumer(dir, name)?;
        show::message(format_args!("removed the consumer {name:?}"));
        return Ok(());
    }
    inspect::delete(dir, *force)?;
    let rest = if dir.exists() {
        "; the directory is a mount point or holds other files, so it stays"
    } else {
        ""
    };
    show::message(format_args!("deleted the spool in {dir:?}{rest}"));
    Ok(())
}
