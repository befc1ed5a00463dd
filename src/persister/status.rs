//! A persister's figures, which are read without any lock.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU64, AtomicUsize};

use crate::oplog::checkpoint::Stage;
use crate::{Spool, Stats};

/// What to serve at `/persist`, under MongoShake's names. Counts run from the last open.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize)]
#[non_exhaustive]
pub struct Status {
    /// The bytes in the memory queue.
    pub buffer_used: usize,
    /// The bound on them.
    pub buffer_size: usize,
    /// Whether disk storage is switched on.
    pub enable_disk_persist: bool,
    /// The present stage.
    pub fetch_stage: Stage,
    /// Entries written to the spool.
    pub disk_write_count: u64,
    /// Entries read from the spool.
    pub disk_read_count: u64,
    /// Spooled entries that are not acknowledged.
    pub spool_depth: u64,
    /// The spool's `read_seq`.
    pub spool_read_seq: u64,
    /// The spool's `write_seq`.
    pub spool_write_seq: u64,
    /// Entries that were fetched again after a resume, and dropped.
    pub repeats_dropped: u64,
}

/// The status of a bare spool that is being filled, as in the first stage.
impl From<&Stats> for Status {
    fn from(stats: &Stats) -> Status {
        Status {
            buffer_used: 0,
            buffer_size: 0,
            enable_disk_persist: true,
            fetch_stage: Stage::StoreDiskNoApply,
            disk_write_count: stats.records_written,
            disk_read_count: stats.records_read,
            spool_depth: stats.depth,
            spool_read_seq: stats.read_seq,
            spool_write_seq: stats.write_seq,
            repeats_dropped: 0,
        }
    }
}

#[derive(Default)]
pub(super) struct Gauges {
    /// Kept after it is deleted, so that its totals do not fall.
    pub spool: Option<Spool>,
    /// Finding `ckpt` in the spool reads entries that are not delivered.
    pub read_while_opening: u64,
    pub store_disk: bool,
    pub buffer_size: usize,
    pub buffer_used: AtomicUsize,
    pub repeats_dropped: AtomicU64,
    pub stage: AtomicU8,
    pub closed: AtomicBool,
}

impl Gauges {
    pub fn stage(&self) -> Stage {
        Stage::ALL[usize::from(self.stage.load(SeqCst))]
    }

    pub fn reach(&self, stage: Stage) {
        self.stage.fetch_max(stage as u8, SeqCst);
    }

    pub fn spool_stats(&self) -> Stats {
        let mut stats = self.spool.as_ref().map(Spool::stats).unwrap_or_default();
        stats.records_read -= self.read_while_opening;
        stats
    }

    pub fn backlog(&self) -> crate::Backlog {
        self.spool
            .as_ref()
            .map(Spool::last_backlog)
            .unwrap_or_default()
    }

    pub fn status(&self) -> Status {
        Status {
            buffer_used: self.buffer_used.load(Relaxed),
            buffer_size: self.buffer_size,
            enable_disk_persist: self.store_disk,
            fetch_stage: self.stage(),
            repeats_dropped: self.repeats_dropped.load(Relaxed),
            ..Status::from(&self.spool_stats())
        }
    }
}
