//! Ending a run that is aborted, and a cutover that keeps failing or that nobody waits for, since the
//! application is down meanwhile.

use std::time::Duration;

use tokio_util::sync::CancellationToken;

use super::control::{RequestListener, is_abort_requested};
use super::error::MigrateError;
use super::progress::Monitor;
use crate::concurrency::Deadline;
use crate::disk::Dir;
use crate::mongo::retry::sleep;

const POLL_INTERVAL: Duration = Duration::from_millis(20);

/// Runs until the migration is cancelled. If it is still failing `timeout` after a failure, with
/// nothing copied, indexed, verified or applied in between, this stops it and returns why.
pub(super) fn enforce_retry_timeout(monitor: &Monitor, timeout: Duration) -> Option<MigrateError> {
    watch_cutover(monitor, timeout, || false)
}

/// Like [`enforce_retry_timeout`], from when `listener` accepts a request. It also stops the
/// migration if that request is withdrawn.
pub(super) fn watch_request(
    monitor: &Monitor,
    timeout: Duration,
    listener: &RequestListener,
) -> Option<MigrateError> {
    while !listener.has_accepted() && !monitor.cancellation.is_cancelled() {
        sleep(&monitor.cancellation, POLL_INTERVAL);
    }
    watch_cutover(monitor, timeout, || listener.is_withdrawn())
}

/// Runs until `end` is cancelled, or stops the migration and returns `true` at a request to abort.
pub(super) fn watch_abort(monitor: &Monitor, dir: &Dir, end: &CancellationToken) -> bool {
    while !end.is_cancelled() {
        if is_abort_requested(dir) {
            monitor.stop();
            return true;
        }
        sleep(end, POLL_INTERVAL);
    }
    false
}

fn watch_cutover(
    monitor: &Monitor,
    timeout: Duration,
    is_withdrawn: impl Fn() -> bool,
) -> Option<MigrateError> {
    let (mut maximum, mut deadline) = ([0; 4], None);
    while !monitor.cancellation.is_cancelled() {
        if is_withdrawn() {
            monitor.stop();
            return Some(MigrateError::request_failed("its request was withdrawn"));
        }
        let progress = monitor.progress();
        let counters = [
            progress.copied_bytes,
            progress.indexed_collections,
            (progress.verified_fraction * 1e9) as u64,
            progress.applied_seq,
        ];
        for (maximum, counter) in maximum.iter_mut().zip(counters) {
            if counter > *maximum {
                (*maximum, deadline) = (counter, None);
            }
        }
        if let Some(reason) = progress.capture_outage.or(progress.outage)
            && deadline
                .get_or_insert(Deadline::after(timeout))
                .has_passed()
        {
            monitor.stop();
            return Some(MigrateError::GaveUp { reason });
        }
        sleep(&monitor.cancellation, POLL_INTERVAL);
    }
    None
}
