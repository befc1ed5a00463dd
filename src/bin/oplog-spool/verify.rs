//! `oplog-spool verify`.

use std::ops::Range;
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow};
use indicatif::ProgressBar;
use oplog_spool::inspect::{self, Report, Snapshot};
use serde_json::{Value, json};

use crate::show::{self, Finding};
use crate::{backup, progress};

#[derive(clap::Args)]
#[command(after_help = "Example:\n  oplog-spool verify queue --json\n\n\
    Exit codes: 0 sound, 1 damaged or failed, 2 wrong usage.")]
pub struct Args {
    /// A spool, an ingest directory, a persister's log directory, or a backup's directory or s3:// URL
    dir: PathBuf,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn run(args: &Args) -> Result<()> {
    if backup::is_backup(&args.dir)? {
        return backup::verify(&args.dir, args.json);
    }
    show::each_spool(&args.dir, args.json, |dir| {
        let report = check(dir)?;
        let advice = || anyhow!("{dir:?} is damaged; `oplog-spool repair` saves what is intact");
        Ok(Finding {
            text: describe(&report),
            json: to_json(&report),
            problem: (!report.damage.is_empty()).then(advice),
        })
    })
}

pub fn progress_bar(dir: &Path) -> Result<ProgressBar> {
    let snapshot = Snapshot::open(dir)?;
    let summary = snapshot.summary();
    Ok(progress::records(Some(
        summary.write_seq + 1 - summary.oldest_seq,
    )))
}

pub fn check(dir: &Path) -> Result<Report> {
    let bar = progress_bar(dir)?;
    Ok(inspect::verify(dir, |records| bar.inc(records))?)
}

pub fn describe(report: &Report) -> String {
    let mut lines = Vec::new();
    for damage in &report.damage {
        let (file, offset, mut lost) = (&damage.file, damage.offset, show::records(&damage.lost));
        if !damage.lost_retained.is_empty() {
            let retained = format!("retained {}", show::records(&damage.lost_retained));
            lost = match damage.lost.is_empty() {
                true => retained,
                false => format!("{retained} and unread {lost}"),
            };
        }
        let after = damage
            .last_good_ts
            .map(|ts| format!("; last good ts {}", show::ts(ts)));
        let (reason, after) = (&damage.reason, after.unwrap_or_default());
        lines.push(format!(
            "damage: {file:?} at offset {offset}: {reason}; {lost} lost{after}"
        ));
    }
    let partial = |seqs| {
        format!(
            "partial batch: only {} of it can be saved",
            show::records(seqs)
        )
    };
    lines.extend(report.partial_batches.iter().map(partial));
    let hole = |seqs| {
        format!(
            "hole: {} lost before an earlier repair",
            show::records(seqs)
        )
    };
    lines.extend(report.holes.iter().map(hole));
    if let Some(torn) = &report.torn_tail {
        let (file, offset, bytes) = (&torn.file, torn.offset, torn.bytes);
        let consequence = match (torn.intact_records, &torn.set_aside) {
            (0, _) => "which is harmless".into(),
            (count, None) => format!(
                "with {count} intact records past a break. Opening the spool cuts them, and saves \
                 them in a file for `oplog-spool import --append`"
            ),
            (count, Some(file)) => format!(
                "with {count} intact records past a break. They are saved in {file:?}, for \
                 `oplog-spool import --append`"
            ),
        };
        lines.push(format!(
            "torn tail: {bytes} unsynced bytes from offset {offset} of {file:?}, {consequence}"
        ));
    }
    let (intact_count, lost_count) = (report.intact_retained_records, count_lost_retained(report));
    if intact_count + lost_count > 0 {
        lines.push(format!(
            "retained: {intact_count} consumed records intact, {lost_count} damaged"
        ));
    }
    let verdict = if report.damage.is_empty() {
        "sound"
    } else {
        "damaged"
    };
    lines.push(format!(
        "{verdict}: {} unread records intact, {} lost",
        report.intact_records,
        lost(report)
    ));
    lines.join("\n") + "\n"
}

fn lost(report: &Report) -> u64 {
    let ranges = report
        .damage
        .iter()
        .map(|damage| &damage.lost)
        .chain(&report.holes);
    ranges.map(|seqs| seqs.end - seqs.start).sum()
}

pub fn count_lost_retained(report: &Report) -> u64 {
    let ranges = report.damage.iter().map(|damage| &damage.lost_retained);
    ranges.map(|seqs| seqs.end - seqs.start).sum()
}

fn to_json(report: &Report) -> Value {
    let range = |seqs: &Range<u64>| {
        (!seqs.is_empty()).then(|| json!({ "first_seq": seqs.start, "last_seq": seqs.end - 1 }))
    };
    let damage = report.damage.iter().map(|damage| {
        json!({
            "file": damage.file.to_string_lossy(),
            "offset": damage.offset,
            "reason": damage.reason,
            "lost": range(&damage.lost),
            "lost_retained": range(&damage.lost_retained),
            "last_good_ts": damage.last_good_ts.map(show::ts),
        })
    });
    let torn_tail = report.torn_tail.as_ref().map(|torn| {
        json!({
            "file": torn.file.to_string_lossy(),
            "offset": torn.offset,
            "bytes": torn.bytes,
            "intact_records": torn.intact_records,
        })
    });
    json!({
        "sound": report.damage.is_empty(),
        "intact_records": report.intact_records,
        "lost_records": lost(report),
        "intact_retained_records": report.intact_retained_records,
        "lost_retained_records": count_lost_retained(report),
        "damage": damage.collect::<Value>(),
        "holes": report.holes.iter().map(range).collect::<Value>(),
        "partial_batches": report.partial_batches.iter().map(range).collect::<Value>(),
        "torn_tail": torn_tail,
    })
}
