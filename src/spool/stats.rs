//! A spool's figures.

use std::time::Duration;

use super::backlog::Backlog;
use super::segments::Segments;
use super::status::Status;
use crate::metrics::Sample;

/// A spool's positions and totals at one moment. Totals count from when it was opened.
#[derive(Clone, Debug, Default, PartialEq, Eq, serde::Serialize)]
#[non_exhaustive]
pub struct Stats {
    /// The last record written; 0 if there has been none.
    pub write_seq: u64,
    /// The oldest record that is not finished with.
    pub read_seq: u64,
    /// The oldest record that can be read. It is below `read_seq` only with retention.
    pub oldest_seq: u64,
    /// The last record that a power loss cannot take.
    pub synced_seq: u64,
    /// The number of unread records.
    pub depth: u64,
    /// The bytes allocated to segments, which is what `max_bytes` caps.
    pub disk_bytes: u64,
    /// That cap, if there is one.
    pub max_bytes: Option<u64>,
    /// The number of segment files.
    pub segments: usize,
    /// Whether a sync has failed, which stops the writer until the spool is reopened.
    pub sync_failed: bool,
    /// Records put.
    pub records_written: u64,
    /// Puts that failed for lack of room, under the cap or on the disk. An async put that is
    /// dropped while it waits for room counts too.
    pub full_puts: u64,
    /// Puts that are waiting for room at present.
    pub waiting_puts: u64,
    /// Records that reads have returned, counting one again if it is read again.
    pub records_read: u64,
    /// Syncs of new records.
    pub syncs: u64,
    /// The time that those took.
    pub sync_time: Duration,
    /// Failures, by operation.
    pub errors: ErrorCounts,
    /// The message of the last of those failures.
    pub last_error: Option<String>,
}

/// How often each operation has failed. A call on a closed spool is not counted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize)]
#[non_exhaustive]
pub struct ErrorCounts {
    /// Puts, including those refused for lack of room.
    pub put: u64,
    /// Reads.
    pub read: u64,
    /// Advances and acknowledgements.
    pub advance: u64,
    /// Syncs.
    pub sync: u64,
    /// Checkpoints and removals of segments, which are tried again later.
    pub upkeep: u64,
}

impl Stats {
    pub(super) fn of(status: &Status, segments: &Segments) -> Stats {
        let counters = &status.counters;
        // Read first, so that they are not ahead of `write_seq` and `read_seq`.
        let (synced_seq, oldest_seq) = (status.synced_seq(), status.oldest_seq());
        let unread = status.unread();
        let (read_seq, write_seq) = (unread.start, unread.end - 1);
        assert!(
            synced_seq <= write_seq,
            "a record is written before it is synced"
        );
        Stats {
            write_seq,
            read_seq,
            oldest_seq,
            synced_seq,
            max_bytes: status.max_bytes,
            full_puts: counters.full_puts.get(),
            waiting_puts: counters.waiting_puts.get(),
            depth: unread.end - unread.start,
            disk_bytes: segments.disk_bytes(),
            segments: segments.len(),
            sync_failed: status.has_failed(),
            records_written: write_seq - status.opened_at_seq,
            records_read: counters.records_read.get(),
            syncs: counters.syncs.get(),
            sync_time: Duration::from_nanos(counters.sync_nanos.get()),
            errors: ErrorCounts {
                put: counters.put_errors.get(),
                read: counters.read_errors.get(),
                advance: counters.advance_errors.get(),
                sync: counters.sync_errors.get(),
                upkeep: counters.upkeep_errors.get(),
            },
            last_error: counters.last_error.lock().clone(),
        }
    }

    /// The series of a spool, and of a persister through its spool.
    #[rustfmt::skip]
    pub(crate) fn samples(&self, backlog: &Backlog, name: &str, stage: &str) -> Vec<Sample> {
        let errors = self.errors;
        let errors = [
            ("put", errors.put), ("read", errors.read), ("advance", errors.advance),
            ("sync", errors.sync), ("upkeep", errors.upkeep),
        ].map(|(op, count)| Sample::count("spool_errors_total", "Failures, by operation.", count).label("op", op));
        let figures = [
            Sample::count("spool_depth", "Unread records.", self.depth),
            Sample::count("spool_write_seq", "The last record written.", self.write_seq),
            Sample::count("spool_read_seq", "The oldest unread record.", self.read_seq),
            Sample::count("spool_write_total", "Records written.", self.records_written),
            Sample::count("spool_read_total", "Records read.", self.records_read),
            Sample::count("spool_disk_bytes", "Bytes allocated to segments.", self.disk_bytes),
            Sample::new("spool_max_bytes", "The cap on those bytes.", self.max_bytes.map_or(f64::INFINITY, |cap| cap as f64)),
            Sample::count("spool_full_puts_total", "Puts that were refused for lack of room.", self.full_puts),
            Sample::count("spool_waiting_puts", "Puts that are waiting for room.", self.waiting_puts),
            Sample::count("spool_sync_failed", "1 from a failed sync until the reopen.", self.sync_failed.into()),
            Sample::count("spool_unsynced_records", "Records not yet synced.", self.write_seq - self.synced_seq),
            Sample::count("spool_syncs_total", "Syncs of new records.", self.syncs),
            Sample::new("spool_sync_seconds_total", "Time spent in those syncs.", self.sync_time.as_secs_f64()),
        ];
        let samples = figures.into_iter().chain(errors).chain(backlog.samples());
        samples.map(|sample| sample.label("name", name).label("stage", stage)).collect()
    }
}
