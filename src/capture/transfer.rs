//! Moving one replica set's entries into a spool.

use std::time::{Duration, UNIX_EPOCH};

use bson::Timestamp;

use super::error::{CaptureError, Result};
use super::progress::CaptureOutcome;
use super::range::{Bounds, resolve_range};
use super::writer::{POLL_INTERVAL, SpoolWriter};
use crate::source::oplog::Oplog;
use crate::source::tailer::OplogSource;
use crate::{Error, OpTime};

pub(super) fn capture_replica_set(
    oplog: Oplog,
    writer: SpoolWriter,
    bounds: Bounds,
) -> Result<CaptureOutcome> {
    let (spool, monitor) = (&writer.spool, &writer.monitor);
    let resumed_after = spool.last_write_ts()?;
    monitor.update(|progress| {
        (progress.resumed_after, progress.last_ts) = (resumed_after, resumed_after);
        // The local clock stands in until the source has reported its own.
        let to_time = |ts: Timestamp| UNIX_EPOCH + Duration::from_secs(ts.time.into());
        progress.set_lag(resumed_after.map(|ts| to_time(ts).elapsed().unwrap_or_default()));
    });
    let (start, end) = match resolve_range(&oplog, spool, bounds, monitor) {
        Err(CaptureError::Spool(Error::Mongo { .. })) if monitor.cancellation.is_cancelled() => {
            return Ok(CaptureOutcome::Stopped);
        }
        range => range?,
    };
    let source = oplog.tail(start);
    Transfer { source, writer }.run(resumed_after, end)
}

struct Transfer {
    source: OplogSource,
    writer: SpoolWriter,
}

impl Transfer {
    fn run(
        mut self,
        mut first_ts: Option<Timestamp>,
        end: Option<Timestamp>,
    ) -> Result<CaptureOutcome> {
        let get_ts = |entry: &&[u8]| Some(OpTime::of(entry)?.ts);
        let (monitor, mut is_ready) = (self.writer.monitor.clone(), false);
        self.publish_position()?;
        while !monitor.cancellation.is_cancelled() {
            let (retries, batch) = (self.source.retries(), self.source.next_batch(POLL_INTERVAL));
            self.publish_source_status(self.source.retries() - retries);
            let batch = batch?;
            let mut entries = batch.entries();
            let fetched_count = entries.len();
            if end.is_some() {
                entries.truncate(entries.partition_point(|entry| get_ts(entry) <= end));
            }
            if let Some(time) = batch.get_cluster_time() {
                monitor.update(|progress| progress.cluster_time = Some(time));
            }
            let (is_stored, last_ts) =
                (self.writer.put_entries(&entries)?, self.publish_position()?);
            if !is_stored {
                break;
            }
            first_ts = first_ts.or_else(|| entries.first().and_then(get_ts));
            if self.source.has_joined() && first_ts.is_some() && !is_ready {
                // If a power loss emptied the spool, the next run would start after the copy did.
                self.writer.spool.sync()?;
                monitor.update(|progress| progress.ready_at = first_ts);
                is_ready = true;
            }
            let is_at_end = entries.len() < fetched_count || (end.is_some() && last_ts >= end);
            if self.source.has_joined() && is_at_end {
                while self.writer.drop_expired_entries()? {}
                return Ok(CaptureOutcome::Completed);
            }
            self.writer.drop_expired_entries()?;
        }
        Ok(CaptureOutcome::Stopped)
    }

    fn publish_source_status(&mut self, new_retries: u64) {
        let source = &self.source;
        let is_up = source.has_joined() && source.is_connected() && source.stall().is_none();
        self.writer
            .set_source_clock(source.clock().filter(|_| is_up));
        self.writer.monitor.update(|progress| {
            source.member().clone_into(&mut progress.member);
            progress.is_connected = source.is_connected();
            progress.outage = source.outage().map(ToString::to_string);
            progress.stall = source.stall().map(String::from);
            progress.retries += new_retries;
        });
    }

    /// The spool must have every fetched entry, so that the source's lag is also the spool's.
    /// Returns the timestamp of the last.
    fn publish_position(&self) -> Result<Option<Timestamp>> {
        let spool = &self.writer.spool;
        let (last_ts, write_seq) = (spool.last_write_ts()?, spool.stats().write_seq);
        self.writer.monitor.update(|progress| {
            (progress.last_ts, progress.write_seq, progress.spool_full) =
                (last_ts, write_seq, None);
            progress.set_lag(self.source.lag());
        });
        Ok(last_ts)
    }
}
