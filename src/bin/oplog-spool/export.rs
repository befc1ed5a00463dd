//! `oplog-spool export`.

use std::io::{self, IsTerminal};
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use oplog_spool::Record;
use oplog_spool::inspect::{CutTransactions, Snapshot};

use crate::show;
use crate::stream::{self, IfIncomplete};

#[derive(clap::Args)]
#[command(after_help = "Examples:\n  oplog-spool export queue > oplog.bson\n  \
    oplog-spool export queue --to-ts 2024-05-01T12:00:00Z | gzip > oplog.bson.gz\n\n\
    Bounds are inclusive. Nothing in the spool is moved.")]
pub struct Args {
    #[command(flatten)]
    stream: stream::Args,
    /// Write a transaction's entries even if earlier ones of it are left out
    #[arg(long)]
    allow_partial_transactions: bool,
}

pub fn run(args: &Args) -> Result<()> {
    let stream = &args.stream;
    let selection = stream.range.selection();
    let filter = selection.filter.clone();
    ensure!(
        !io::stdout().is_terminal(),
        "BSON is binary: redirect it to a file or a pipe, or use `oplog-spool dump`"
    );
    let mut transactions = CutTransactions::default();
    stream.write(selection, IfIncomplete::Fail, |record, out| {
        let entry = record.bytes();
        let renames = filter.check_renames(entry);
        renames.with_context(|| format!("record {}", record.seq()))?;
        let known = transactions.without_start().len();
        let was_awaited = transactions.is_awaited(entry);
        transactions.observe(entry);
        if let Some(&ts) = transactions.without_start().get(known) {
            let problem = format!(
                "the transaction of record {}, at {}, lacks its start or another earlier entry, and \
                 mongorestore would report success without applying it whole",
                record.seq(),
                show::ts(ts)
            );
            if !args.allow_partial_transactions {
                return Err(anyhow!("{problem}\n{}", advice(&stream.range.dir, record)));
            }
            show::message(format_args!("warning: {problem}"));
        }
        // Each entry of a split transaction points to the one before, so all of them stay.
        if was_awaited || transactions.is_awaited(entry) || filter.matches(entry) {
            out.extend_from_slice(&filter.narrow(entry));
        }
        Ok(())
    })?;
    for ts in transactions.without_end() {
        show::message(format_args!(
            "warning: the transaction from {} lacks its end: it had not committed where the \
             range ends, so mongorestore leaves it out",
            show::ts(ts)
        ));
    }
    Ok(())
}

fn advice(dir: &Path, record: Record<'_>) -> String {
    // Whatever stops this search, the cut transaction is the error to report.
    let start = Snapshot::open(dir).and_then(|mut spool| spool.transaction_start(record));
    let cure = match start {
        Ok(Some(seq)) => format!("Start at its first entry with --from-seq {seq}"),
        _ => "Its earlier entries were not found in this spool. Start after its end".into(),
    };
    format!("{cure}, or pass --allow-partial-transactions to write the part.")
}
