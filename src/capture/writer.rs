//! Putting entries into the spool, through a full disk, and dropping those that have expired.

use std::thread;
use std::time::{Duration, Instant};

use super::error::{CaptureError, Result};
use super::progress::Monitor;
use super::retention::RetentionWindow;
use crate::disk::Dir;
use crate::{Error, Spool};

/// How soon a stop is noticed.
pub(super) const POLL_INTERVAL: Duration = Duration::from_millis(20);
const RESERVE_BYTES: u64 = 192 << 20;
/// A spool that is smaller than this is not far ahead of the merge.
const MAX_BYTES_WITHIN_RESERVE: u64 = 32 << 20;

pub(super) struct SpoolWriter {
    pub spool: Spool,
    pub monitor: Monitor,
    /// Whether a large backlog must leave some of the disk free, for the spools that the merge needs
    /// before it can consume this one.
    pub leaves_reserve: bool,
    window: Option<RetentionWindow>,
    /// The time since 1970 by the source's clock, and when that was read.
    source_clock: Option<(Duration, Instant)>,
}

impl SpoolWriter {
    pub fn new(spool: Spool, monitor: Monitor, retention: Option<Duration>) -> Result<SpoolWriter> {
        let window = retention.map(|it| RetentionWindow::new(&spool, it));
        Ok(SpoolWriter {
            window: window.transpose()?,
            spool,
            monitor,
            leaves_reserve: false,
            source_clock: None,
        })
    }

    /// `time` is `None` while the source is down, which is when old entries may be needed, so that
    /// none is dropped then.
    pub fn set_source_clock(&mut self, time: Option<Duration>) {
        self.source_clock = time.map(|time| (time, Instant::now()));
    }

    /// Waits for free space, since the oplog may still have the next entries by then. Returns
    /// `false` if it was stopped first.
    pub fn put_entries(&mut self, entries: &[impl AsRef<[u8]>]) -> Result<bool> {
        if !entries.is_empty() && !self.wait_for_reserve()? {
            return Ok(false);
        }
        match self.spool.put_batch(entries) {
            // Some of them may fit.
            Err(Error::Full { .. } | Error::TooLarge { .. }) => {}
            result => return Ok(result.map(|_| true)?),
        }
        for entry in entries {
            while let Err(error) = self.spool.put_timeout(entry.as_ref(), POLL_INTERVAL) {
                let Error::Full { max_bytes, .. } = &error else {
                    return Err(error.into());
                };
                if self.monitor.cancellation.is_cancelled() {
                    return Ok(false);
                }
                if max_bytes.is_some()
                    && self
                        .window
                        .as_ref()
                        .is_some_and(RetentionWindow::is_blocked)
                {
                    return Err(CaptureError::TransactionTooLarge);
                }
                self.monitor.update(|progress| {
                    progress.spool_full = Some(error.to_string());
                    progress.retries += 1;
                });
                self.drop_expired_entries()?;
            }
        }
        Ok(true)
    }

    /// Returns `false` if it was stopped first.
    fn wait_for_reserve(&self) -> Result<bool> {
        while self.leaves_reserve
            && self.spool.stats().disk_bytes > MAX_BYTES_WITHIN_RESERVE
            && Dir::open(self.spool.dir())?.free_space()? < RESERVE_BYTES
        {
            if self.monitor.cancellation.is_cancelled() {
                return Ok(false);
            }
            let reason = "the disk is nearly full, and its entries wait until they can be merged";
            self.monitor
                .update(|progress| progress.spool_full = Some(reason.into()));
            thread::sleep(POLL_INTERVAL);
        }
        Ok(true)
    }

    /// Returns whether there may be more to drop.
    pub fn drop_expired_entries(&mut self) -> Result<bool> {
        match (&mut self.window, self.source_clock) {
            (Some(window), Some((time, read_at))) => {
                Ok(window.drop_expired((time + read_at.elapsed()).as_secs())?)
            }
            _ => Ok(false),
        }
    }
}
