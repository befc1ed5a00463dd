//! Resolving a capture's start and end to positions in the oplog.

use std::time::Duration;

use bson::Timestamp;

use super::error::{CaptureError, Result};
use super::progress::Monitor;
use crate::format::timestamp::ShowTs;
use crate::mongo::retry::RetryPolicy;
use crate::source::oplog::Oplog;
use crate::source::start::Start;
use crate::{Error, OpTime, Spool};

/// The last entry that a capture stores.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Until {
    /// The primary's newest entry when the capture starts. An empty spool also needs a start.
    Now,
    /// The last entry with this timestamp or an earlier one.
    At(Timestamp),
}

/// The requested start and end.
pub(super) type Bounds = (Option<Timestamp>, Option<Until>);

/// The start is stored only as the spool's first record. So a spool either resumes from its own
/// last record, or is empty and has guaranteed nothing.
pub(super) fn resolve_range(
    oplog: &Oplog,
    spool: &Spool,
    (from, until): Bounds,
    monitor: &Monitor,
) -> Result<(Start, Option<Timestamp>)> {
    let start = match (spool.last_write_data()?, from) {
        (Some(last), _) => Start::AfterEntry(last),
        (None, Some(from)) => Start::At(from),
        (None, None) => {
            check_can_start((from, until))?;
            Start::At(retry_request(monitor, || oplog.start_for_copy())?)
        }
    };
    // A spool cannot grow at its front, so `from` must name no entry before its first.
    if let (Start::AfterEntry(_), Some(from)) = (&start, from)
        && let Some(first) = read_first_ts(spool)?.filter(|&first| from < first)
        && let Some(requested) = retry_request(monitor, || oplog.first_from(from))?
        && requested < first
    {
        return Err(explain_late_start(requested, first));
    }
    let end = match until {
        Some(Until::Now) => Some(retry_request(monitor, || oplog.newest())?),
        Some(Until::At(end)) => Some(end),
        None => None,
    };
    if let (&Start::At(from), Some(end)) = (&start, end) {
        check_order(from, end)?;
    }
    Ok((start, end))
}

/// Checks the bounds of an empty spool. On a volume that is not mounted, `Until::Now` alone would
/// succeed with a single entry.
pub(super) fn check_can_start(bounds: Bounds) -> Result<()> {
    if bounds != (None, Some(Until::Now)) {
        return Ok(());
    }
    let reason = "there is no earlier capture to finish, because the spool is empty: check the path and that its volume is mounted, or give a start to begin a new one".into();
    Err(CaptureError::InvalidRange { reason })
}

pub(super) fn check_order(start: Timestamp, end: Timestamp) -> Result<()> {
    if start <= end {
        return Ok(());
    }
    let reason = format!(
        "the end, {}, is before the start, {}",
        ShowTs(end),
        ShowTs(start)
    );
    Err(CaptureError::InvalidRange { reason })
}

pub(super) fn explain_late_start(requested: Timestamp, first: Timestamp) -> CaptureError {
    let reason = format!(
        "the requested start is the entry {}, but the spool starts later, at {}: capture into \
         a new directory, or omit the start to resume this spool",
        ShowTs(requested),
        ShowTs(first)
    );
    CaptureError::InvalidRange { reason }
}

/// Returns `None` if the first record has been consumed.
fn read_first_ts(spool: &Spool) -> Result<Option<Timestamp>> {
    match spool.get(1) {
        Err(Error::Reclaimed { .. }) => Ok(None),
        record => Ok(OpTime::of(&record?).map(|time| time.ts)),
    }
}

pub(super) fn retry_request<T>(
    monitor: &Monitor,
    request: impl Fn() -> crate::Result<T>,
) -> crate::Result<T> {
    let should_retry = |error: &Error| {
        if error.is_retryable() {
            monitor.update(|progress| {
                progress.outage = Some(error.to_string());
                progress.retries += 1;
            });
        }
        error.is_retryable()
    };
    RetryPolicy::new(Duration::MAX, &monitor.cancellation)
        .retry_operation(|_| request(), should_retry)
}
