//! Summarizing the shards' progress as the cluster's.

use super::clock::ObservedClock;
use super::shard::ShardCapture;
use crate::capture::progress::{Progress, ShardProgress};
use crate::oplog::merge::merger::Merger;

/// A transaction that has been prepared for this many seconds is reported.
const MAX_PREPARE_SECONDS: u32 = 10;

/// `statuses` has the progress of each of `shards`. The slowest shard's failures take precedence.
pub(super) fn add_shard_statuses(
    summary: &mut Progress,
    shards: &[ShardCapture],
    statuses: &[Progress],
    merger: &Merger,
    clock: &ObservedClock,
) {
    summary.is_connected = summary.outage.is_none() && statuses.iter().all(|it| it.is_connected);
    let mut shards = Vec::from_iter(shards.iter().zip(statuses));
    shards.sort_by_key(|(_, status)| status.last_ts);
    for (shard, status) in shards {
        let (name, last_ts) = (
            shard.get_name(),
            status.last_ts.unwrap_or(shard.directory.manifest.start),
        );
        let prepared_at = merger
            .find_oldest_prepare(shard.feed.index)
            .unwrap_or(last_ts);
        let is_stuck = last_ts.time.saturating_sub(prepared_at.time) >= MAX_PREPARE_SECONDS
            && shard.feed.is_read_to_end();
        let stuck = is_stuck.then_some("a prepared transaction has not been committed or aborted");
        for (merged, cause) in [
            (&mut summary.outage, status.outage.as_deref()),
            (&mut summary.stall, status.stall.as_deref().or(stuck)),
            (&mut summary.spool_full, status.spool_full.as_deref()),
        ] {
            if merged.is_none() {
                *merged = cause.map(|cause| describe_failure(shard, cause));
            }
        }
        summary.retries += status.retries;
        let lag = clock.measure_lag(last_ts);
        summary.shards.push(ShardProgress {
            name: name.into(),
            lag,
        });
    }
}

fn describe_failure(shard: &ShardCapture, cause: &str) -> String {
    let subject = format!("the shard {:?}", shard.get_name());
    let mut text = match cause.starts_with(&subject) {
        true => cause.into(),
        false => format!("{subject}: {cause}"),
    };
    if shard.get_removal_ts().is_some() {
        text += ". It has been removed, and must run until its last entries have been read";
    }
    text
}
