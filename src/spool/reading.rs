//! Reading across segments, and closing the ones that readers keep open when they are removed.

use std::ops::Range;
use std::sync::{Arc, Weak};

use super::counters::Operation;
use super::segments::{Segment, Segments};
use super::status::Status;
use crate::concurrency::Mutex;
use crate::error::{Error, Result};
use crate::format::segment::SegmentName;
use crate::log::batch::Batch;
use crate::log::limits::{Budget, Limits};
use crate::log::origin::Origin;
use crate::log::scanner::Scanner;

/// A batch holds a map for each of its segments, and a process can have only so many.
const MAX_SEGMENTS_IN_BATCH: usize = 1024;

/// Where one reader keeps its segment open from one read to the next.
#[derive(Default)]
pub(super) struct ReadHandle(Arc<Mutex<Option<OpenSegment>>>);

struct OpenSegment {
    segment: Arc<Segment>,
    scanner: Scanner,
    may_map: bool,
    /// Whether its file may be a compressed one, to which the segment's `readable` does not apply.
    is_superseded: bool,
}

pub(super) struct Reading {
    /// Every handle, so that removing a segment can close it and really free its space. This lock
    /// is never held together with a handle's.
    handles: Mutex<Vec<Weak<Mutex<Option<OpenSegment>>>>>,
    /// The handle that `read_batch` uses.
    consumer: ReadHandle,
    pub origin: Origin,
    status: Arc<Status>,
    segments: Arc<Segments>,
}

impl Reading {
    pub fn new(origin: Origin, status: Arc<Status>, segments: Arc<Segments>) -> Reading {
        let consumer = ReadHandle::default();
        Reading {
            handles: Mutex::new(vec![Arc::downgrade(&consumer.0)]),
            consumer,
            origin,
            status,
            segments,
        }
    }

    pub fn new_handle(&self) -> ReadHandle {
        let handle = ReadHandle::default();
        // A forked child must take no lock, and its reads fail before they use the handle.
        if self.status.check_not_forked().is_ok() {
            let mut handles = self.handles.lock();
            if handles.len() == handles.capacity() {
                handles.retain(|handle| handle.strong_count() > 0);
            }
            handles.push(Arc::downgrade(&handle.0));
        }
        handle
    }

    /// Has every reader let go of the segments that `matches` picks.
    pub fn close_segments(&self, matches: impl Fn(SegmentName) -> bool) {
        let handles: Vec<_> = self
            .handles
            .lock()
            .iter()
            .filter_map(Weak::upgrade)
            .collect();
        for handle in handles {
            let closed = handle.lock().take_if(|open| matches(open.segment.name));
            // The last close of a removed file is slow, so it comes after the lock is released.
            drop(closed);
        }
    }

    /// Reads from `read_seq`.
    pub fn read_unread(&self, limits: Limits) -> Result<Batch> {
        loop {
            match self.read(&self.consumer, self.status.unread(), limits) {
                // Another thread advanced meanwhile.
                Err(Error::Reclaimed { .. }) => {}
                read => return self.counted(read),
            }
        }
    }

    /// Reads from the first of `seqs`, all of which have been published.
    pub fn read(&self, handle: &ReadHandle, seqs: Range<u64>, limits: Limits) -> Result<Batch> {
        let from = seqs.start;
        self.status.check_readable(from)?;
        self.read_even_consumed(handle, seqs, limits)
            .or_else(|error| {
                // A segment that vanishes under a read was reclaimed or deleted, which is no damage.
                self.status.check_readable(from)?;
                Err(error)
            })
    }

    /// Like [`Reading::read`], for as long as the records' segments are there. An error after some
    /// intact records waits for the next read, which starts at it.
    pub fn read_even_consumed(
        &self,
        handle: &ReadHandle,
        seqs: Range<u64>,
        limits: Limits,
    ) -> Result<Batch> {
        let mut open = handle.0.lock();
        let mut batch = Batch::starting_at(seqs.start, self.origin);
        if let Err(error) = self.fill(&mut batch, &mut open, seqs.end, limits) {
            // The scanner may have stopped anywhere, and a retry should look at the file afresh.
            *open = None;
            if batch.is_empty() {
                return Err(error);
            }
        }
        Ok(batch)
    }

    /// Counts a user's read in the spool's figures.
    pub fn counted(&self, read: Result<Batch>) -> Result<Batch> {
        match &read {
            Ok(batch) => self.status.counters.records_read.add(batch.len() as u64),
            Err(error) => self.status.counters.count_error(Operation::Read, error),
        }
        read
    }

    fn fill(
        &self,
        batch: &mut Batch,
        open: &mut Option<OpenSegment>,
        end_seq: u64,
        limits: Limits,
    ) -> Result<()> {
        let until = end_seq.min(batch.seqs().end.saturating_add(limits.records as u64));
        let mut budget = Budget::new(limits.bytes);
        for _ in 0..MAX_SEGMENTS_IN_BATCH {
            if batch.seqs().end >= until || budget.is_spent() {
                break;
            }
            let open = self.open_segment(open, batch.seqs().end..end_seq)?;
            if !open.is_superseded {
                open.scanner.set_limit(open.segment.readable());
            }
            let segment_end = end_seq.min(open.segment.end_seq());
            let until = until.min(segment_end);
            open.scanner
                .read_into(batch, until, segment_end, &mut budget)?;
        }
        Ok(())
    }

    /// Makes `open` the segment that holds the first of `seqs`.
    fn open_segment<'a>(
        &self,
        open: &'a mut Option<OpenSegment>,
        seqs: Range<u64>,
    ) -> Result<&'a mut OpenSegment> {
        // After a failed sync the kernel may drop the pages that it did not write, mapped or not.
        let may_map = !self.status.has_failed();
        open.take_if(|open| {
            let held = open.segment.name.first_seq..open.segment.end_seq();
            !held.contains(&seqs.start) || open.may_map != may_map
        });
        if let Some(open) = open {
            return Ok(open);
        }
        let Some(segment) = self.segments.holding(seqs.start) else {
            let oldest = self.segments.oldest();
            let resumes = oldest.map_or(u64::MAX, |oldest| oldest.name.first_seq);
            let missing = seqs.start..resumes.min(seqs.end);
            return Err(self.segments.files()?.gap(None, missing));
        };
        let held = seqs.start..segment.end_seq().min(seqs.end);
        let scanner = self.segments.scan(&segment, held, may_map)?;
        Ok(open.insert(OpenSegment {
            // Asked after opening: a file that was opened before this is set is the written one.
            is_superseded: segment.is_superseded(),
            segment,
            scanner,
            may_map,
        }))
    }
}
