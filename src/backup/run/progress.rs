//! The progress of a running backup.

use std::ops::RangeInclusive;
use std::time::Duration;

use bson::Timestamp;

use crate::backup::contents::SnapshotSummary;
use crate::backup::error::{BackupError, Result};
use crate::backup::index::Index;
use crate::backup::monitor::Monitor;
use crate::capture;
use crate::mongo::retry::RetryPolicy;

/// A backup's state at one moment.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct BackupProgress {
    /// The state of the capture of the oplog.
    pub capture: capture::Progress,
    /// The newest range of restorable times.
    pub newest_range: Option<RangeInclusive<Timestamp>>,
    /// Whether that range grows with each new entry. After a gap, it needs a new snapshot first.
    pub is_continuous: bool,
    /// The newest complete snapshot.
    pub newest_snapshot: Option<SnapshotSummary>,
    /// The bytes that the running snapshot has read, and an estimate of its total.
    pub snapshot_bytes: Option<(u64, u64)>,
    /// Why a snapshot is failing or cannot complete, until one does.
    pub snapshot_outage: Option<String>,
    /// Why the index cannot be stored, until it can.
    pub disk_outage: Option<String>,
    /// Why expired files cannot be deleted, until they can.
    pub retention_outage: Option<String>,
    /// The newest time that can be restored from object storage.
    pub uploaded_ts: Option<Timestamp>,
    /// Why the last upload failed, until one succeeds.
    pub upload_outage: Option<String>,
    /// The cause of each gap in the restorable times that this run has met.
    pub gaps: Vec<String>,
}

impl BackupProgress {
    pub(super) fn record_index(&mut self, index: &Index) {
        let current = index.oplogs.last().map(|it| it.number);
        self.newest_range = index.list_ranges().pop();
        self.newest_snapshot = index.snapshots.last().map(|it| it.to_summary());
        self.is_continuous = index.snapshots.iter().rev().any(|it| {
            Some(it.oplog) == current
                && index.find_break(it).is_none()
                && index.find_range(it).is_some()
        });
    }

    pub(super) fn record_gap(&mut self, cause: &str) {
        self.capture = capture::Progress::default();
        self.gaps.push(cause.into());
    }
}

/// Repeats `operation` until a stop while the source's error is transient, and reports that error.
pub(super) fn retry_operation<T>(
    monitor: &Monitor<BackupProgress>,
    mut operation: impl FnMut() -> Result<T>,
) -> Result<T> {
    let mut has_failed = false;
    let should_retry = |error: &BackupError| {
        let is_transient = matches!(
            error,
            BackupError::Server {
                retryable: true,
                ..
            }
        );
        if is_transient {
            monitor.update(|progress| progress.snapshot_outage = Some(error.to_string()));
            has_failed = true;
        }
        is_transient
    };
    let policy = RetryPolicy::new(Duration::MAX, &monitor.cancellation);
    let value = policy.retry_operation(|_| operation(), should_retry)?;
    if has_failed {
        monitor.update(|progress| progress.snapshot_outage = None);
    }
    Ok(value)
}
