//! A cutover that the process which is running the migration performs for this one.

use std::thread;
use std::time::Duration;

use super::control::{PendingRequest, open_directory};
use super::error::{MigrateError, Result};
use super::manifest::MigrationManifest;
use super::settings::Settings;
use super::state::Stage;
use super::status::Status;
use super::watchdog::enforce_retry_timeout;
use crate::concurrency::Deadline;
use crate::mongo::error::Side;
use crate::mongo::workers::{join, propagate_panic};

/// It is short because it is part of the cutover's downtime.
const POLL_INTERVAL: Duration = Duration::from_millis(5);
/// How long the other process has to end a cutover whose request is withdrawn.
const WITHDRAWAL_TIMEOUT: Duration = Duration::from_secs(10);

/// Returns `false` if the other process has ended or finished without answering the request.
pub(super) fn request_cutover(settings: &Settings, manifest: &MigrationManifest) -> Result<bool> {
    let settings = settings.fork();
    let monitor = &settings.monitor;
    thread::scope(|scope| {
        let watchdog = scope.spawn(|| enforce_retry_timeout(monitor, settings.finish_retry_time));
        let stop_guard = monitor.cancellation.drop_guard_ref();
        let result = send_and_wait(&settings, manifest);
        drop(stop_guard);
        match (result, propagate_panic(watchdog.join())) {
            (Err(MigrateError::Stopped), Some(timeout)) => Err(timeout),
            (result, _) => result,
        }
    })
}

fn send_and_wait(settings: &Settings, manifest: &MigrationManifest) -> Result<bool> {
    let monitor = &settings.monitor;
    // The URIs are otherwise unused, and show whether the caller means this migration.
    let connect = |side| {
        monitor
            .map_cancellation(monitor.retry_operation(|| settings.connect_to_same(side, manifest)))
    };
    // A permanent error on one side must not wait for an outage of the other.
    let connect_or_stop = |side| connect(side).inspect_err(|_| monitor.stop());
    let sessions = match join(
        || connect_or_stop(Side::Source),
        || connect_or_stop(Side::Target),
    ) {
        (Ok(source), Ok(target)) => (source, target),
        (Ok(_) | Err(MigrateError::Stopped), Err(error)) | (Err(error), _) => return Err(error),
    };
    let dir = open_directory(&settings.directory)?;
    let mut request = PendingRequest::send(&dir, settings.cutover)?;
    // Closing them takes round trips, which overlap with the cutover here.
    drop(sessions);
    let is_stopped = || monitor.cancellation.is_cancelled();
    if let Some(is_finished) = wait_for_result(settings, &request, is_stopped)? {
        return Ok(is_finished);
    }

    request.withdraw();
    let deadline = Deadline::after(WITHDRAWAL_TIMEOUT);
    let has_timed_out = || deadline.has_passed() || matches!(request.read_reply(), Ok(false));
    match wait_for_result(settings, &request, has_timed_out) {
        Ok(Some(true)) => Ok(true),
        Ok(_) if settings.cutover.blocks_writes && matches!(request.read_reply(), Ok(true)) => {
            Err(MigrateError::WritesStillBlocked {
                cause: MigrateError::Stopped.into(),
                reason: "the process that runs the migration has not reported that".into(),
            })
        }
        // That needs the user's action, and any other reply only confirms the withdrawal.
        Err(error @ MigrateError::WritesStillBlocked { .. }) => Err(error),
        _ => Err(MigrateError::Stopped),
    }
}

/// Returns whether the other process has finished the migration for `request`, or `None` if
/// `should_stop` holds first.
fn wait_for_result(
    settings: &Settings,
    request: &PendingRequest,
    should_stop: impl Fn() -> bool,
) -> Result<Option<bool>> {
    loop {
        let status = Status::read(&settings.directory)?;
        let is_finished = status.progress.stage == Stage::Finished;
        settings.monitor.mirror_progress(status.progress);
        // A process replies before it ends, so this comes after the status was read.
        let is_accepted = request.read_reply()?;
        if is_finished && is_accepted {
            return Ok(Some(true));
        }
        if is_finished || !status.is_running {
            settings.monitor.end_mirroring();
            return Ok(Some(false));
        }
        if should_stop() {
            return Ok(None);
        }
        thread::sleep(POLL_INTERVAL);
    }
}
