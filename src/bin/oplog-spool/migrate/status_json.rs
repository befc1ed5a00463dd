//! `oplog-spool migrate --status`.

use std::io::{self, Write};
use std::path::Path;

use anyhow::Result;
use oplog_spool::migrate::{Stage, Status};
use serde_json::json;

use crate::compare::print::differences_to_json;
use crate::show;

pub fn print_status(dir: &Path, is_reversal: bool) -> Result<()> {
    let status = if is_reversal {
        Status::read_reversal(dir)?
    } else {
        Status::read(dir)?
    };
    let (progress, updated_at) = (&status.progress, status.updated_at);
    let is_known =
        updated_at.is_some() || matches!(progress.stage, Stage::Finished | Stage::Aborted);
    let object = json!({
        "state": is_known.then(|| progress.stage.to_string()),
        "running": status.is_running,
        "copied_bytes": updated_at.map(|_| progress.copied_bytes),
        "total_bytes": progress.total_bytes,
        "backlog_records": updated_at.map(|_| progress.backlog),
        "lag_seconds": progress.lag.map(|lag| lag.as_secs()),
        "slowest_shard": progress.shards.first().map(|it| &it.name),
        "outage": progress.capture_outage.as_ref().or(progress.outage.as_ref()),
        "verified_fraction": updated_at.map(|_| progress.verified_fraction),
        "differences": differences_to_json(&status.differences),
        "can_cut_over": status.can_cut_over(),
        "cutover_ts": progress.cutover_ts.map(show::ts),
        "updated_at": updated_at.map(|it| humantime::format_rfc3339_seconds(it).to_string()),
    });
    let line = show::escape_controls(&object.to_string());
    Ok(writeln!(io::stdout(), "{line}")?)
}
