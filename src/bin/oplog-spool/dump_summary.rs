//! `oplog-spool dump --summary`.

use std::io::{self, Write};

use anyhow::{Context, Result};
use oplog_spool::inspect::{OperationGroup, OperationSummarizer, Selection};
use serde_json::json;

use crate::show;
use crate::stream::{self, IfIncomplete};

pub fn print_summary(stream: &stream::Args, selection: Selection) -> Result<()> {
    let mut summarizer = OperationSummarizer::new(selection.filter.clone(), selection.only_ddl);
    stream.write(selection, IfIncomplete::GoOn, |record, output| {
        let groups = summarizer.push_entry(record.bytes()).with_context(|| {
            format!(
                "record {} has no ts, and --summary needs oplog entries",
                record.seq()
            )
        })?;
        Ok(write_groups(&groups, output)?)
    })?;
    let open_count = summarizer.count_open_transactions();
    write_groups(&summarizer.finish(), &mut io::stdout().lock())?;
    if open_count > 0 {
        show::message(format_args!(
            "warning: transactions that do not end in the range, and are not counted: {open_count}"
        ));
    }
    Ok(())
}

fn write_groups(groups: &[OperationGroup], output: &mut impl Write) -> io::Result<()> {
    for group in groups {
        let (ts, time, count) = (
            show::ts(group.first_ts),
            show::utc(group.first_ts),
            group.count,
        );
        let (ns, op) = (json!(group.namespace), json!(group.operation));
        let object =
            format!(r#"{{"ts":"{ts}","time":"{time}","ns":{ns},"op":{op},"count":{count}}}"#);
        writeln!(output, "{}", show::escape_controls(&object))?;
    }
    Ok(())
}
