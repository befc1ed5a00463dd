//! Deciding when a snapshot is due, and deleting expired ones in between.

use std::time::Duration;

use bson::DateTime;

use super::directory::BackupDirectory;
use super::retention::Retention;
use super::snapshot::SnapshotSource;
use crate::backup::error::{BackupError, Result};
use crate::backup::index::Index;
use crate::concurrency::Deadline;
use crate::mongo::retry::sleep;

const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// The wait after a failed snapshot doubles between these two.
const MIN_RETRY_DELAY: Duration = Duration::from_secs(1);
const MAX_RETRY_DELAY: Duration = Duration::from_mins(15);

/// Runs until a stop. A snapshot that fails is retried, since the capture must go on, unless the
/// failure is permanent and the backup has no snapshot at all.
pub(super) fn run_schedule(
    source: &mut SnapshotSource<'_>,
    directory: &BackupDirectory,
) -> Result<()> {
    let (settings, monitor) = (source.settings, source.monitor);
    let mut retention = settings
        .retention
        .map(|window| Retention::new(window, settings.upload_url.is_some()));
    let (mut next_attempt, mut retry_delay) = (Deadline::after(Duration::ZERO), MIN_RETRY_DELAY);
    loop {
        sleep(&monitor.cancellation, POLL_INTERVAL);
        monitor.check_running()?;
        let capture = monitor.progress().capture;
        // A snapshot must not begin before the spool's start is durable.
        if capture.ready_at.is_none()
            || (source.session.client.is_sharded && capture.shards.is_empty())
        {
            continue;
        }
        let shards = Vec::from_iter(capture.shards.into_iter().map(|it| it.name));
        let index = directory.get_index();
        if is_snapshot_due(&index, settings.snapshot_interval, &shards) && next_attempt.has_passed()
        {
            let result = monitor.map_cancellation(source.take_snapshot(directory, shards));
            monitor.update(|progress| progress.snapshot_bytes = None);
            let outage = match result.and(directory.remove_unlisted()) {
                Ok(()) => None,
                Err(error @ BackupError::Stopped) => return Err(error),
                Err(error) if index.snapshots.is_empty() && !error.is_retryable() => {
                    return Err(error);
                }
                Err(error) => Some(error.to_string()),
            };
            if outage.is_some() {
                next_attempt = Deadline::after(retry_delay);
                retry_delay = MAX_RETRY_DELAY.min(retry_delay * 2);
            } else {
                retry_delay = MIN_RETRY_DELAY;
            }
            monitor.update(|progress| progress.snapshot_outage = outage);
        }
        let mut result = directory.update_index(remove_harmless_breaks);
        if let Some(retention) = &mut retention {
            result = result.and_then(|()| retention.delete_expired(directory, source.spool));
        }
        monitor
            .update(|progress| progress.retention_outage = result.err().map(|it| it.to_string()));
    }
}

fn is_snapshot_due(index: &Index, interval: Duration, shards: &[String]) -> bool {
    let current = index.oplogs.last().map(|it| it.number);
    let Some(newest) = index
        .snapshots
        .last()
        .filter(|it| Some(it.oplog) == current)
    else {
        return true;
    };
    // No entry has the documents that a shard brings with it.
    if !shards.iter().all(|it| newest.shards.contains(it)) {
        return true;
    }
    // A clock that has been set back must not postpone it.
    let age_millis = DateTime::now()
        .timestamp_millis()
        .abs_diff(newest.started_at.timestamp_millis());
    Duration::from_millis(age_millis) >= interval || index.find_break(newest).is_some()
}

/// No snapshot may be running, since a break could end its range.
fn remove_harmless_breaks(index: &mut Index) {
    for oplog in &mut index.oplogs {
        oplog.breaks.retain(|it| {
            index
                .snapshots
                .iter()
                .any(|snapshot| it.ends_range_of(snapshot))
        });
    }
}
