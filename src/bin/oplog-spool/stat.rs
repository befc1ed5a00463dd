//! `oplog-spool stat`.

use std::path::{Path, PathBuf};

use anyhow::Result;
use indicatif::HumanBytes;
use oplog_spool::ConsumerStats;
use oplog_spool::inspect::{self, Snapshot};
use serde_json::json;

use crate::show::{self, Finding};

#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  oplog-spool stat queue\n  oplog-spool stat /var/lib/audit --json"
)]
pub struct Args {
    /// A spool, an ingest directory, or a persister's log directory
    dir: PathBuf,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn run(args: &Args) -> Result<()> {
    show::each_spool(&args.dir, args.json, look)
}

fn look(dir: &Path) -> Result<Finding> {
    let mut snapshot = Snapshot::open(dir)?;
    let summary = snapshot.summary().clone();
    let moment = |ts: Option<_>| {
        ts.map_or("none".into(), |ts| {
            format!("{} ({})", show::ts(ts), show::utc(ts))
        })
    };
    let mut lines = vec![
        ("version", summary.version.to_string()),
        ("write_seq", summary.write_seq.to_string()),
        ("read_seq", summary.read_seq.to_string()),
        ("synced_seq", summary.synced_seq.to_string()),
        ("depth", summary.depth.to_string()),
        (
            "disk_bytes",
            format!(
                "{} ({})",
                summary.disk_bytes,
                HumanBytes(summary.disk_bytes)
            ),
        ),
        ("segments", summary.segments.to_string()),
        (
            "closed_cleanly",
            if summary.closed_cleanly {
                "yes"
            } else {
                "no (it is open, or it crashed)"
            }
            .into(),
        ),
        ("first_ts", moment(summary.first_ts)),
        ("last_write_ts", moment(summary.last_write_ts)),
    ];
    if summary.oldest_seq < summary.read_seq {
        lines.push(("oldest_seq", format!("{} (retained)", summary.oldest_seq)));
    }
    for ConsumerStats {
        name,
        position,
        lag,
        ..
    } in &summary.consumers
    {
        lines.push((
            "consumer",
            format!("{name:?}: position {position}, lag {lag}"),
        ));
    }
    let mut shards = Vec::new();
    for path in inspect::find_shard_spools(dir)? {
        let shard = Snapshot::open(&path)?.summary().clone();
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        lines.push((
            "shard",
            format!(
                "{name:?}: depth {}, last_write_ts {}",
                shard.depth,
                moment(shard.last_write_ts)
            ),
        ));
        shards.push(json!({
            "dir": path.to_string_lossy(),
            "depth": shard.depth,
            "disk_bytes": shard.disk_bytes,
            "last_write_ts": shard.last_write_ts.map(show::ts),
        }));
    }
    let line = |(name, value)| format!("{name:15} {value}\n");
    let mut finding = Finding {
        text: lines.into_iter().map(line).collect(),
        json: json!({
            "version": summary.version,
            "write_seq": summary.write_seq,
            "read_seq": summary.read_seq,
            "oldest_seq": summary.oldest_seq,
            "consumers": summary.consumers,
            "synced_seq": summary.synced_seq,
            "depth": summary.depth,
            "disk_bytes": summary.disk_bytes,
            "segments": summary.segments,
            "closed_cleanly": summary.closed_cleanly,
            "first_ts": summary.first_ts.map(show::ts),
            "first_time": summary.first_ts.map(show::utc),
            "last_write_ts": summary.last_write_ts.map(show::ts),
            "last_write_time": summary.last_write_ts.map(show::utc),
        }),
        problem: snapshot.take_refusal().map(Into::into),
    };
    if !shards.is_empty() {
        finding.json["shards"] = shards.into();
    }
    Ok(finding)
}
