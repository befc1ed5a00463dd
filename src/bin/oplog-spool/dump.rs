//! `oplog-spool dump`.

use anyhow::{Result, ensure};
use oplog_spool::Record;
use oplog_spool::inspect::{CutTransactions, JsonWriter};

use crate::dump_summary::print_summary;
use crate::show;
use crate::stream::{self, IfIncomplete};

#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  oplog-spool dump queue --tail 10 --pretty --relaxed\n  \
    oplog-spool dump queue --ns shop.orders --from-ts 1714564800:1 --follow\n\n\
    Bounds are inclusive. Nothing in the spool is moved."
)]
pub struct Args {
    #[command(flatten)]
    stream: stream::Args,
    /// Only the last N matching records of the range
    #[arg(long, value_name = "N")]
    tail: Option<u64>,
    /// Only entries that create, change, rename or drop a database, collection, view or index, each
    /// with its seq and time
    #[arg(long)]
    ddl: bool,
    /// Count the operations by second, namespace and kind, each group with its first ts
    #[arg(long, conflicts_with_all = ["relaxed", "pretty"])]
    summary: bool,
    /// Print plain numbers and dates, which loses the widths of integers
    #[arg(long)]
    relaxed: bool,
    /// Indent each record over several lines
    #[arg(long)]
    pretty: bool,
}

pub fn run(args: &Args) -> Result<()> {
    let mut selection = args.stream.range.selection();
    (selection.tail, selection.only_ddl) = (args.tail, args.ddl);
    if args.summary {
        return print_summary(&args.stream, selection);
    }
    let writer = JsonWriter::new().relaxed(args.relaxed).pretty(args.pretty);
    let mut refused = 0u64;
    let mut transactions = CutTransactions::default();
    args.stream
        .write(selection.clone(), IfIncomplete::GoOn, |record, out| {
            if args.ddl || !selection.filter.takes_everything() {
                // A commit or an abort names no namespace, and decides what came before it.
                if !selection.matches(record) && !transactions.is_awaited(record.bytes()) {
                    return Ok(());
                }
                transactions.observe(record.bytes());
            }
            let seq = record.seq();
            let start = out.len();
            match writer.write(&selection.filter.narrow(record.bytes()), out) {
                Ok(flags) => {
                    if args.ddl {
                        label(record, start, out);
                    }
                    for flag in flags {
                        show::message(format_args!("warning: seq {seq}: {flag}"));
                    }
                }
                Err(error) => {
                    refused += 1;
                    show::message(format_args!("error: seq {seq} is not printed: {error}"));
                }
            }
            Ok(())
        })?;
    ensure!(
        refused == 0,
        "{refused} records cannot be shown as JSON; `oplog-spool export` gives their bytes"
    );
    Ok(())
}

/// Puts the JSON from `start` on inside an object that says where and when the entry is.
fn label(record: Record<'_>, start: usize, out: &mut Vec<u8>) {
    let place = match record.ts() {
        Some(ts) => format!(r#""ts":"{}","time":"{}","#, show::ts(ts), show::utc(ts)),
        None => String::new(),
    };
    let opening = format!(r#"{{"seq":{},{place}"entry":"#, record.seq());
    out.splice(start..start, opening.into_bytes());
    // Before the line's end.
    out.insert(out.len() - 1, b'}');
}
