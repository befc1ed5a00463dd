//! The progress of a backup or a restore, and stopping it, from any thread.

use std::sync::Arc;

use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use super::error::{BackupError, Result};

/// Watches and stops a [`Backup`](super::Backup) or a [`Restore`](super::Restore), whose progress
/// is `P`. Clones share their state.
#[derive(Clone, Debug, Default)]
pub struct Monitor<P> {
    progress: Arc<Mutex<P>>,
    pub(super) cancellation: CancellationToken,
}

impl<P: Clone> Monitor<P> {
    /// It never waits for a server or the disk.
    pub fn progress(&self) -> P {
        self.progress.lock().clone()
    }

    /// Makes the job return soon. A later one resumes from there.
    pub fn stop(&self) {
        self.cancellation.cancel();
    }

    pub(super) fn update(&self, change: impl FnOnce(&mut P)) {
        change(&mut self.progress.lock());
    }

    /// A monitor with the same progress, which can be stopped without stopping this one.
    pub(super) fn fork(&self) -> Monitor<P> {
        Monitor {
            progress: self.progress.clone(),
            cancellation: self.cancellation.child_token(),
        }
    }

    pub(super) fn check_running(&self) -> Result<()> {
        (!self.cancellation.is_cancelled()).ok_or(BackupError::Stopped)
    }

    /// Whatever fails after a stop has failed because of it.
    pub(super) fn map_cancellation<T>(&self, result: Result<T>) -> Result<T> {
        result.or_else(|error| self.check_running().and(Err(error)))
    }
}
