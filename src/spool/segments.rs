//! The list of an open spool's segments, and the directory that they are in.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::{Arc, OnceLock};
use std::time::SystemTime;

use crate::concurrency::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use crate::concurrency::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use crate::concurrency::{Closable, Mutex};
use crate::disk::Access;
use crate::error::Result;
use crate::format::segment::SegmentName;
use crate::log::scanner::Scanner;
use crate::log::segment_files::SegmentFiles;

pub(super) struct Segment {
    pub name: SegmentName,
    /// The end of its last whole batch. The writer raises it before it publishes a record, and
    /// readers look no further.
    readable: AtomicU64,
    allocated: AtomicU64,
    /// The next segment's first record, or `u64::MAX` while there is no next.
    end_seq: AtomicU64,
    is_superseded: AtomicBool,
    /// Set by retention, once every record in it is consumed.
    pub consumed_at: OnceLock<SystemTime>,
}

impl Segment {
    #[inline]
    pub fn readable(&self) -> u64 {
        self.readable.load(Acquire)
    }

    #[inline]
    pub fn set_readable(&self, len: u64) {
        self.readable.store(len, Release);
    }

    /// The length of its file.
    #[inline]
    pub fn allocated(&self) -> u64 {
        self.allocated.load(Relaxed)
    }

    #[inline]
    pub fn end_seq(&self) -> u64 {
        self.end_seq.load(Acquire)
    }

    /// Whether its name may no longer lead to the file that was written, because the spool itself
    /// has removed that or replaced it with a compressed one.
    pub fn is_superseded(&self) -> bool {
        self.is_superseded.load(SeqCst)
    }

    /// Call this before removing or replacing the file.
    pub fn supersede(&self) {
        self.is_superseded.store(true, SeqCst);
    }
}

pub(super) struct Segments {
    files: Closable<(SegmentFiles, Access)>,
    /// Oldest first.
    list: Mutex<VecDeque<Arc<Segment>>>,
    // Figures of the list, for those that take no lock.
    len: AtomicUsize,
    disk_bytes: AtomicU64,
    oldest_end_seq: AtomicU64,
}

impl Segments {
    /// The caller holds the directory's lock until [`Segments::close`].
    pub fn new(files: SegmentFiles) -> Segments {
        let access = Access::mapping(&files.dir);
        Segments {
            files: Closable::new((files, access)),
            list: Mutex::default(),
            len: AtomicUsize::new(0),
            disk_bytes: AtomicU64::new(0),
            oldest_end_seq: AtomicU64::new(u64::MAX),
        }
    }

    pub fn files(&self) -> Result<SegmentFiles> {
        self.files.with(|(files, _)| Ok(files.clone()))
    }

    /// Opens a segment to read `seqs`. The caller must keep the scanner to its readable bytes.
    pub fn scan(&self, segment: &Segment, seqs: Range<u64>, may_map: bool) -> Result<Scanner> {
        let (files, access) = self.files.with(|both| Ok(both.clone()))?;
        let access = if may_map { access } else { Access::COPY };
        files.open(segment.name, seqs, access)
    }

    pub fn close(&self) {
        self.files.close();
    }

    pub fn len(&self) -> usize {
        self.len.load(Relaxed)
    }

    pub fn disk_bytes(&self) -> u64 {
        self.disk_bytes.load(Relaxed)
    }

    /// Once `read_seq` reaches this, the oldest segment is consumed.
    #[inline]
    pub fn oldest_end_seq(&self) -> u64 {
        self.oldest_end_seq.load(SeqCst)
    }

    pub fn all(&self) -> Vec<Arc<Segment>> {
        self.list.lock().iter().cloned().collect()
    }

    /// The segments whose records all come before `seq`, oldest first.
    pub fn ending_by(&self, seq: u64) -> Vec<Arc<Segment>> {
        let list = self.list.lock();
        list.iter()
            .take_while(|segment| segment.end_seq() <= seq)
            .cloned()
            .collect()
    }

    pub fn oldest(&self) -> Option<Arc<Segment>> {
        self.list.lock().front().cloned()
    }

    pub fn newest(&self) -> Option<Arc<Segment>> {
        self.list.lock().back().cloned()
    }

    /// The last segment that starts at or before record `seq`.
    pub fn holding(&self, seq: u64) -> Option<Arc<Segment>> {
        let list = self.list.lock();
        let count = list.partition_point(|segment| segment.name.first_seq <= seq);
        Some(list[count.checked_sub(1)?].clone())
    }

    /// Adds the newest segment, whose file is `len` bytes long and ends with a whole batch.
    pub fn push(&self, name: SegmentName, len: u64) -> Arc<Segment> {
        let segment = Arc::new(Segment {
            name,
            readable: AtomicU64::new(len),
            allocated: AtomicU64::new(len),
            end_seq: AtomicU64::new(u64::MAX),
            is_superseded: AtomicBool::new(false),
            consumed_at: OnceLock::new(),
        });
        self.disk_bytes.fetch_add(len, Relaxed);
        let mut list = self.list.lock();
        if let Some(previous) = list.back() {
            assert!(previous.name.number < name.number, "segments are in order");
            previous.end_seq.store(name.first_seq, Release);
        }
        list.push_back(segment.clone());
        self.publish_figures(&list);
        segment
    }

    pub fn pop_oldest(&self) {
        let mut list = self.list.lock();
        if let Some(segment) = list.pop_front() {
            self.set_allocated(&segment, 0);
        }
        self.publish_figures(&list);
    }

    pub fn set_allocated(&self, segment: &Segment, len: u64) {
        let change = len.wrapping_sub(segment.allocated.swap(len, Relaxed));
        self.disk_bytes.fetch_add(change, Relaxed);
    }

    fn publish_figures(&self, list: &VecDeque<Arc<Segment>>) {
        let end_seq = list.front().map_or(u64::MAX, |oldest| oldest.end_seq());
        self.oldest_end_seq.store(end_seq, SeqCst);
        self.len.store(list.len(), Relaxed);
    }
}
