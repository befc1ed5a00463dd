//! Which sealed segments are still to be compressed.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::options::{Compression, Options};
use super::segments::Segment;
use super::status::Status;
use crate::concurrency::Mutex;

/// LZ4 is several times slower than a put, and each thread also waits for its syncs.
pub(super) const THREADS: usize = 3;
/// With more new segments than this unfinished, the writer is held back. Were it to run further
/// ahead, its segments would be synced plain, and so written twice.
const MAX_UNFINISHED: usize = THREADS + 1;

/// A sealed segment.
pub(super) struct Job {
    pub segment: Arc<Segment>,
    /// Its records end before this one.
    pub end_seq: u64,
    /// Whether it was sealed since the open. The backlog of earlier runs holds nobody back.
    pub is_new: bool,
}

pub(super) struct CompressionQueue {
    jobs: Mutex<Jobs>,
    is_enabled: bool,
    holds_writer_back: bool,
    status: Arc<Status>,
}

struct Jobs {
    /// New segments sort first, to be done while they are cached and perhaps not yet synced.
    waiting: BTreeMap<(bool, u64), Job>,
    /// The numbers of those that are waiting, being compressed, or left until the next open.
    plain: BTreeSet<u64>,
    /// No segment from this number on has been added.
    next_number: u64,
    unfinished_new: usize,
}

impl CompressionQueue {
    /// Segments before `first_plain` need no compressing.
    pub fn new(options: &Options, first_plain: u64, status: Arc<Status>) -> CompressionQueue {
        CompressionQueue {
            jobs: Mutex::new(Jobs {
                waiting: BTreeMap::new(),
                plain: BTreeSet::new(),
                next_number: first_plain,
                unfinished_new: 0,
            }),
            is_enabled: options.compression == Compression::Lz4,
            holds_writer_back: options.background_threads,
            status,
        }
    }

    pub fn is_enabled(&self) -> bool {
        self.is_enabled
    }

    /// Segments are added in order. Without compression, none is kept.
    pub fn add(&self, job: Job) {
        if !self.is_enabled {
            return;
        }
        let (number, mut jobs) = (job.segment.name.number, self.jobs.lock());
        jobs.next_number = number + 1;
        jobs.unfinished_new += usize::from(job.is_new);
        jobs.plain.insert(number);
        jobs.waiting.insert((!job.is_new, number), job);
        drop(jobs);
        self.status.compression.notify();
    }

    pub fn take(&self) -> Option<Job> {
        let (_, job) = self.jobs.lock().waiting.pop_first()?;
        Some(job)
    }

    /// Ends a job. Unless it `is_done`, its segment is tried again after the next open.
    pub fn finish(&self, job: &Job, is_done: bool) {
        let mut jobs = self.jobs.lock();
        if is_done {
            jobs.plain.remove(&job.segment.name.number);
        }
        jobs.unfinished_new -= usize::from(job.is_new);
        drop(jobs);
        self.status.compression.notify();
    }

    /// Whether the writer must wait before it starts another segment.
    pub fn is_behind(&self) -> bool {
        self.holds_writer_back && self.jobs.lock().unfinished_new > MAX_UNFINISHED
    }

    /// The first segment that is not done, for `meta`.
    pub fn first_plain(&self) -> u64 {
        let jobs = self.jobs.lock();
        jobs.plain.first().copied().unwrap_or(jobs.next_number)
    }
}
