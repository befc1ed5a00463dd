//! A capture's progress, and stopping it, from any thread.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bson::Timestamp;
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use crate::mongo::cluster_time::SignedTime;

/// How [`Capturer::run`](super::Capturer::run) ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use = "the spool may end before the requested entry"]
pub enum CaptureOutcome {
    /// The spool has every entry up to the [end](super::Capturer::stop_at).
    Completed,
    /// [`Monitor::stop`] came first.
    Stopped,
}

/// The state of one shard's capture.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ShardProgress {
    /// Its `_id` in `config.shards`.
    pub name: String,
    /// How far its last captured entry is behind the cluster's time, in whole seconds.
    pub lag: Duration,
}

/// A capture's state at one moment.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Progress {
    /// The address of the member that replied last.
    pub member: String,
    /// The spool's last entry before this run, if it had any.
    pub resumed_after: Option<Timestamp>,
    /// `resumed_after`, or else a new spool's first entry, once that is synced and known to be in the
    /// source's oplog. A copy may begin from then on.
    pub ready_at: Option<Timestamp>,
    /// The timestamp of the spool's last entry.
    pub last_ts: Option<Timestamp>,
    /// The sequence number of that entry.
    pub write_seq: u64,
    /// How far the spool is behind the source, once that is known.
    pub lag: Option<Duration>,
    /// Whether the source replied to the last request for entries.
    pub is_connected: bool,
    /// Why the last request to the source failed, until one succeeds.
    pub outage: Option<String>,
    /// Why a source that replies returns no entries, such as a lost majority.
    pub stall: Option<String>,
    /// The error of the last put, while entries wait for free space.
    pub spool_full: Option<String>,
    /// The requests and puts that failed and were retried.
    pub retries: u64,
    /// A cluster's shards, the slowest first. It is empty for a replica set.
    pub shards: Vec<ShardProgress>,
    /// That of the last reply.
    pub(super) cluster_time: Option<SignedTime>,
    lag_measured_at: Option<Instant>,
}

impl Progress {
    pub(super) fn set_lag(&mut self, lag: Option<Duration>) {
        (self.lag, self.lag_measured_at) = (lag, Some(Instant::now()));
    }
}

/// Watches and stops a [`Capturer`](super::Capturer). Clones share their state.
#[derive(Clone, Debug, Default)]
pub struct Monitor {
    progress: Arc<Mutex<Progress>>,
    pub(super) cancellation: CancellationToken,
}

impl Monitor {
    /// It never waits for the source or the disk, and the lag keeps rising while either blocks.
    pub fn progress(&self) -> Progress {
        let mut progress = self.progress.lock().clone();
        if let (Some(lag), Some(measured_at)) = (&mut progress.lag, progress.lag_measured_at) {
            *lag += measured_at.elapsed();
        }
        progress
    }

    /// Makes the capture return soon. A later one resumes from there.
    pub fn stop(&self) {
        self.cancellation.cancel();
    }

    /// A monitor with its own progress, which stops when this one does.
    pub(super) fn create_child(&self) -> Monitor {
        Monitor {
            progress: Arc::default(),
            cancellation: self.cancellation.child_token(),
        }
    }

    pub(super) fn update(&self, change: impl FnOnce(&mut Progress)) {
        change(&mut self.progress.lock());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_lag_rises_while_nothing_is_stored() {
        let monitor = Monitor::default();
        monitor.update(|it| it.set_lag(Some(Duration::from_millis(4950))));
        std::thread::sleep(Duration::from_millis(50));
        assert!(monitor.progress().lag >= Some(Duration::from_secs(5)));
    }
}
