//! Listing and verifying a backup.

use std::io::{self, Write};
use std::ops::RangeInclusive;
use std::path::Path;

use anyhow::{Result, ensure};
use indicatif::HumanBytes;
use oplog_spool::backup::{Contents, SnapshotSummary, list_contents, verify_backup};
use oplog_spool::bson::Timestamp;
use serde_json::{Value, json};

use crate::{progress, show};

pub fn print_contents(location: &Path, as_json: bool) -> Result<()> {
    let contents = list_contents(location)?;
    let text = match as_json {
        true => show::escape_controls(&to_json(&contents).to_string()),
        false => describe_contents(&contents),
    };
    Ok(writeln!(io::stdout(), "{text}")?)
}

pub fn describe_snapshot(snapshot: &SnapshotSummary) -> String {
    format!(
        "{} has {} documents, {} stored in {}, from {}",
        snapshot.name,
        snapshot.document_count,
        HumanBytes(snapshot.document_bytes),
        HumanBytes(snapshot.stored_bytes),
        show::ts_and_utc(snapshot.ts)
    )
}

fn describe_ranges(label: &str, ranges: &[RangeInclusive<Timestamp>]) -> Vec<String> {
    if ranges.is_empty() {
        return vec![format!("{label}: nothing yet")];
    }
    let describe = |range: &RangeInclusive<Timestamp>| {
        format!(
            "{label}: {} to {}",
            show::ts_and_utc(*range.start()),
            show::ts_and_utc(*range.end())
        )
    };
    ranges.iter().map(describe).collect()
}

fn describe_contents(contents: &Contents) -> String {
    let mut lines = Vec::new();
    if !contents.filter.takes_everything() {
        lines.push(format!("filter: {}", contents.filter));
    }
    lines.extend(
        contents
            .snapshots
            .iter()
            .map(|it| format!("snapshot: {}", describe_snapshot(it))),
    );
    lines.extend(describe_ranges("restorable", &contents.ranges));
    if let Some(upload) = &contents.upload {
        lines.extend(describe_ranges(
            &format!("restorable from {:?}", upload.url),
            &upload.ranges,
        ));
    }
    lines.join("\n")
}

fn to_json(contents: &Contents) -> Value {
    let convert_ranges = |ranges: &[RangeInclusive<Timestamp>]| {
        Value::from_iter(ranges.iter().map(|range| {
            let (from, to) = (*range.start(), *range.end());
            json!({ "from_ts": show::ts(from), "from": show::utc(from), "to_ts": show::ts(to), "to": show::utc(to) })
        }))
    };
    let snapshots = contents.snapshots.iter().map(|it| {
        json!({
            "name": it.name,
            "ts": show::ts(it.ts),
            "time": show::utc(it.ts),
            "documents": it.document_count,
            "document_bytes": it.document_bytes,
            "stored_bytes": it.stored_bytes,
        })
    });
    json!({
        "filter": (!contents.filter.takes_everything()).then(|| contents.filter.to_string()),
        "snapshots": Value::from_iter(snapshots),
        "restorable": convert_ranges(&contents.ranges),
        "upload": contents.upload.as_ref().map(|it| json!({ "url": it.url, "restorable": convert_ranges(&it.ranges) })),
    })
}

pub fn verify(location: &Path, as_json: bool) -> Result<()> {
    let bar = progress::records(None);
    let found = verify_backup(location, |count| bar.inc(count))?;
    drop(bar);
    let problems = Vec::from_iter(found.problems.iter().map(ToString::to_string));
    let (snapshots, documents, entries) = (
        found.intact_snapshots,
        found.intact_documents,
        found.intact_entries,
    );
    let mut lines = Vec::from_iter(problems.iter().map(|it| format!("damage: {it}")));
    let verdict = if problems.is_empty() {
        "sound"
    } else {
        "damaged"
    };
    lines.push(format!(
        "{verdict}: {snapshots} snapshots, {documents} documents and {entries} oplog entries intact"
    ));
    if as_json {
        let report = json!({
            "sound": problems.is_empty(),
            "intact_snapshots": snapshots,
            "intact_documents": documents,
            "intact_entries": entries,
            "damage": problems,
        });
        lines = vec![show::escape_controls(&report.to_string())];
    }
    // A closed pipe counts as success, so it must not hide the damage.
    let printed = writeln!(io::stdout(), "{}", lines.join("\n"));
    ensure!(problems.is_empty(), "the backup in {location:?} is damaged");
    Ok(printed?)
}
