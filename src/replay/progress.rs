//! A replay's progress, for any thread.

use std::sync::Arc;

use parking_lot::Mutex;

use crate::oplog::position::Position;
use crate::target::error::ReplayError;

/// A replay's state at one moment. Totals count from when the replayer started.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Progress {
    /// What a majority of the target has.
    pub position: Position,
    /// The inserts, updates, deletes and commands that have been applied.
    pub operations: u64,
    /// The failures that were retried.
    pub retries: u64,
    /// Why the last attempt failed, until one succeeds.
    pub outage: Option<String>,
}

/// Reads a [`Replayer`](super::Replayer)'s progress while it runs, and after it has ended.
#[derive(Clone, Debug, Default)]
pub struct Monitor(Arc<Mutex<Progress>>);

impl Monitor {
    /// It never waits for the target.
    pub fn progress(&self) -> Progress {
        self.0.lock().clone()
    }

    pub(super) fn record_progress(&self, position: Position, operation_count: usize) {
        let mut progress = self.0.lock();
        (progress.position, progress.outage) = (position, None);
        progress.operations += operation_count as u64;
    }

    /// Records `error` as an outage if it is retryable, and returns whether it is.
    pub(super) fn record_failure(&self, error: &ReplayError) -> bool {
        if error.is_retryable() {
            tracing::info!(%error, "the target failed, and the request is retried");
            let mut progress = self.0.lock();
            progress.retries += 1;
            progress.outage = Some(error.to_string());
        }
        error.is_retryable()
    }
}
