//! A migration's progress, and stopping it, from any thread.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use bson::Timestamp;
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use super::error::{MigrateError, Result};
use super::preflight::Summary;
use super::state::Stage;
use crate::mongo::retry::RetryPolicy;
use crate::{capture, replay};

/// Lag is counted in whole seconds, so a lag below this is truly within two seconds.
const IN_SYNC_LAG: Duration = Duration::from_secs(2);

/// A migration's state at one moment.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Progress {
    /// What it is doing.
    pub stage: Stage,
    /// What the checks found, once a new migration has passed them.
    pub summary: Option<Arc<Summary>>,
    /// Whether the spool is known to cover the source's oplog from the migration's start.
    pub is_ready: bool,
    /// The bytes of documents that the target has been given, by this run and earlier ones.
    pub copied_bytes: u64,
    /// An estimate of the total bytes to copy.
    pub total_bytes: u64,
    /// The collections whose indexes are built.
    pub indexed_collections: u64,
    /// The collections that have indexes to build.
    pub collections_to_index: u64,
    /// The share of the data, from 0 to 1, that has been compared with the source's.
    pub verified_fraction: f64,
    /// The last record of the spool that the target has.
    pub applied_seq: u64,
    /// The spool's records after that one.
    pub backlog: u64,
    /// How far the target is behind the source, in whole seconds, once that is known.
    pub lag: Option<Duration>,
    /// The shards of a source that is a cluster, the slowest first.
    pub shards: Vec<capture::ShardProgress>,
    /// Why no entries are reaching the spool, if none can.
    pub capture_outage: Option<String>,
    /// Why the last attempt to copy or replay failed, until one gets further.
    pub outage: Option<String>,
    /// The failures that were retried.
    pub retries: u64,
    /// Once the migration is finished, the entry of the source up to which the target has every write.
    pub cutover_ts: Option<Timestamp>,
    /// Once the migration is finished, whether its cutover found the target equal to the source.
    /// That is `false` only if verification was [off](super::Migration::verify), as in release 0.2.0.
    pub is_verified: bool,
    /// Why a repeated [`finish`](super::Migration::finish) could not check the source for later writes.
    pub unchecked_reason: Option<String>,
}

impl Progress {
    /// With more lag than this, the replay has priority and nothing is verified.
    pub const MAX_VERIFICATION_LAG: Duration = Duration::from_secs(10);

    /// Whether the target has its indexes, has passed the first pass of any verification, and is
    /// within two seconds of the source.
    pub fn is_in_sync(&self) -> bool {
        let is_healthy = self.outage.is_none() && self.capture_outage.is_none();
        self.stage == Stage::Following
            && is_healthy
            && self.lag.is_some_and(|lag| lag < IN_SYNC_LAG)
    }
}

/// Watches and stops a [`Migration`](super::Migration). Clones share their state.
#[derive(Clone, Default)]
pub struct Monitor {
    state: Arc<Mutex<MonitorState>>,
    pub(super) cancellation: CancellationToken,
}

#[derive(Default)]
struct MonitorState {
    progress: Progress,
    /// Whether `progress` is that of another process, and needs nothing added.
    is_mirror: bool,
    capture: capture::Monitor,
    /// That of the latest replayer.
    replay: replay::Monitor,
}

impl Monitor {
    /// It never waits for a server.
    pub fn progress(&self) -> Progress {
        let (state, add_side) = (self.state.lock(), |it| format!("the source: {it}"));
        if state.is_mirror {
            return state.progress.clone();
        }
        let (capture, replay) = (state.capture.progress(), state.replay.progress());
        let (mut progress, applied) = (state.progress.clone(), replay.position.applied);
        progress.applied_seq = applied
            .and_then(|it| it.seq)
            .unwrap_or(progress.applied_seq);
        progress.backlog = capture.write_seq.saturating_sub(progress.applied_seq);
        progress.shards = capture.shards;
        progress.retries += capture.retries + replay.retries;
        progress.outage = progress.outage.or(replay.outage);
        let source_outage = capture.outage.or(capture.stall).map(add_side);
        progress.capture_outage = capture.spool_full.or(source_outage);
        if let (Some(applied), Some(last_ts), Some(lag)) = (applied, capture.last_ts, capture.lag) {
            let replay_lag = last_ts.time.saturating_sub(applied.ts.time);
            progress.lag = Some(Duration::from_secs(u64::from(replay_lag) + lag.as_secs()));
        }
        progress
    }

    /// Makes the migration return soon, whatever it is waiting for. A later one resumes from there.
    pub fn stop(&self) {
        self.cancellation.cancel();
    }

    pub(super) fn is_spool_full(&self) -> bool {
        self.state.lock().capture.progress().spool_full.is_some()
    }

    /// A monitor with the same progress, which can be stopped without stopping this one.
    pub(super) fn fork(&self) -> Monitor {
        Monitor {
            state: self.state.clone(),
            cancellation: self.cancellation.child_token(),
        }
    }

    /// Whatever fails after a stop has failed because of it.
    pub(super) fn map_cancellation<T>(&self, result: Result<T>) -> Result<T> {
        match result {
            Err(_) if self.cancellation.is_cancelled() => Err(MigrateError::Stopped),
            result => result,
        }
    }

    /// Repeats `operation` until a stop while its error is retryable, and reports that as an outage.
    pub(super) fn retry_operation<T>(&self, mut operation: impl FnMut() -> Result<T>) -> Result<T> {
        let should_retry = |error: &MigrateError| {
            if error.is_retryable() {
                self.update(|progress| {
                    (progress.is_ready, progress.outage) = (true, Some(error.to_string()));
                    progress.retries += 1;
                });
            }
            error.is_retryable()
        };
        let attempt = |policy: &mut RetryPolicy| {
            let result = operation();
            // Reaching a stage has ended the previous outage.
            if self.progress().outage.is_none() {
                policy.reset();
            }
            result
        };
        RetryPolicy::new(Duration::MAX, &self.cancellation).retry_operation(attempt, should_retry)
    }

    /// Shows another process's progress, until [`Monitor::end_mirroring`].
    pub(super) fn mirror_progress(&self, progress: Progress) {
        let mut state = self.state.lock();
        (state.progress, state.is_mirror) = (progress, true);
    }

    pub(super) fn end_mirroring(&self) {
        *self.state.lock() = MonitorState::default();
    }

    pub(super) fn update(&self, change: impl FnOnce(&mut Progress)) {
        change(&mut self.state.lock().progress);
    }

    /// Reaching a stage ends an outage.
    pub(super) fn set_stage(&self, stage: Stage) {
        self.update(|progress| (progress.stage, progress.outage) = (stage, None));
    }

    pub(super) fn attach_capture(&self, capture: capture::Monitor) {
        let mut state = self.state.lock();
        state.progress.retries += state.capture.progress().retries;
        state.capture = capture;
    }

    pub(super) fn attach_replay(&self, replay: replay::Monitor) {
        let mut state = self.state.lock();
        state.progress.retries += state.replay.progress().retries;
        state.replay = replay;
    }
}

impl fmt::Debug for Monitor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Monitor").field(&self.progress()).finish()
    }
}
