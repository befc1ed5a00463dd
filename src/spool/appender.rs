//! Appending: which segment a batch goes to, and what is left to sync.

use std::mem;
use std::ops::Range;
use std::sync::Arc;

use super::compression_queue::{CompressionQueue, Job};
use super::options::Options;
use super::pace::{Pace, Route};
use super::segments::Segments;
use super::space::{Growth, Manner};
use super::status::Status;
use super::tail::{Tail, WrittenSegment};
use crate::concurrency::{CachePadded, Closable};
use crate::disk::{Dir, Prefaulter};
use crate::error::{Error, Result};
use crate::format::meta::Meta;
use crate::format::segment::{self, SegmentName};
use crate::log::spare::Spare;

/// The most segments that hold unsynced records, the tail among them. It bounds what a power loss
/// can take, how long a sync or a recovery lasts, and the descriptors that stay open.
pub(super) const MAX_UNSYNCED_SEGMENTS: usize = 16;
/// A frame's index in its segment has 32 bits, and a batch has fewer than 2^31 records.
const MAX_SEGMENT_RECORDS: u64 = 1 << 31;

pub(super) enum Outcome {
    Appended(Range<u64>),
    /// Nothing was written, since a new segment must wait until this record is synced.
    AwaitSync(u64),
    /// Nothing was written, since a new segment must wait for the compression queue.
    AwaitCompression,
}

/// What a sync must do to make every record up to `seq` durable.
pub(super) struct Unsynced {
    pub seq: u64,
    pub sealed: Vec<Arc<WrittenSegment>>,
    /// It has unsynced records only if `seq` is past the synced position.
    pub tail: Option<Arc<WrittenSegment>>,
    pub has_new_files: bool,
}

/// Where appending goes on after an open.
pub(super) struct Start {
    pub tail: Option<Tail>,
    pub next_segment: u64,
    pub spare: Spare,
}

pub(super) struct Appender(CachePadded<Closable<Writer>>);

struct Writer {
    options: Options,
    status: Arc<Status>,
    segments: Arc<Segments>,
    compression: Arc<CompressionQueue>,

    /// With `EachCommit` it runs ahead of `write_seq`, which rises only at a sync.
    last_seq: u64,
    next_segment: u64,
    tail: Option<Tail>,
    pace: Pace,
    prefaulter: Prefaulter,
    /// While there are segments, it fits the last record of any batch in them. It is away
    /// while it is being made into `meta`.
    spare: Option<Spare>,
    /// Sealed segments that have unsynced records, oldest first, each with its last.
    sealed: Vec<(Arc<WrittenSegment>, u64)>,
    has_new_files: bool,
}

impl Appender {
    pub fn new(
        start: Start,
        options: &Options,
        status: Arc<Status>,
        segments: Arc<Segments>,
        compression: Arc<CompressionQueue>,
    ) -> Appender {
        Appender(CachePadded(Closable::new(Writer {
            options: options.clone(),
            last_seq: status.write_seq(),
            status,
            segments,
            compression,
            next_segment: start.next_segment,
            tail: start.tail,
            pace: Pace::new(options),
            prefaulter: Prefaulter::default(),
            spare: Some(start.spare),
            sealed: Vec::new(),
            has_new_files: false,
        })))
    }

    /// Appends a checked batch of at least one record, whose frames take `size` bytes.
    #[inline]
    pub fn append(&self, records: &[&[u8]], size: u64) -> Result<Outcome> {
        self.0.with(|writer| writer.append(records, size))
    }

    /// It waits for a put that is under way.
    pub fn last_seq(&self) -> Result<u64> {
        self.0.with(|writer| Ok(writer.last_seq))
    }

    pub fn next_segment(&self) -> Result<u64> {
        self.0.with(|writer| Ok(writer.next_segment))
    }

    pub fn spare_bytes(&self) -> Result<u64> {
        self.0
            .with(|writer| Ok(writer.spare.as_ref().map_or(0, Spare::len)))
    }

    pub fn unsynced_sealed_segments(&self) -> Result<usize> {
        self.0.with(|writer| Ok(writer.sealed.len()))
    }

    /// Only one sync at a time may call this, and if it then fails it must stop the writer.
    pub fn take_unsynced(&self) -> Result<Unsynced> {
        self.0.with(|writer| {
            writer.status.check_healthy()?;
            writer.flush()?;
            writer.pace.note_sync();
            let mut has_new_files = false;
            if writer.last_seq > writer.status.synced_seq() {
                has_new_files = mem::take(&mut writer.has_new_files);
            }
            Ok(Unsynced {
                seq: writer.last_seq,
                sealed: writer.sealed.iter().map(|(file, _)| file.clone()).collect(),
                tail: writer.tail.as_ref().map(|tail| tail.written.clone()),
                has_new_files,
            })
        })
    }

    /// Closes the sealed segments whose records are all synced by now.
    pub fn release_synced(&self) -> Result<()> {
        self.0.with(|writer| {
            writer.release_synced();
            Ok(())
        })
    }

    /// Closes a sealed segment that a synced copy has durably replaced.
    pub fn release_replaced(&self, name: SegmentName) -> Result<()> {
        self.0.with(|writer| {
            writer.sealed.retain(|(file, _)| file.segment.name != name);
            Ok(())
        })
    }

    /// Ends the tail, and gives back the space past its last batch.
    pub fn seal(&self) -> Result<()> {
        self.0.with(Writer::seal)
    }

    /// If there is no record from `read_seq` on, seals the tail and returns the number of the next
    /// segment. Every segment before that one is then finished with.
    pub fn seal_if_drained(&self, read_seq: u64) -> Result<Option<u64>> {
        self.0.with(|writer| {
            if read_seq <= writer.last_seq {
                return Ok(None);
            }
            writer.seal()?;
            // Whatever burst came before is over, and the next segment starts small.
            writer.pace.note_sync();
            Ok(Some(writer.next_segment))
        })
    }

    /// Writes `meta` into the spare, unless a new segment has come to need that. Says whether it
    /// did. Puts find the disk full meanwhile, as it has just been, and do not wait for the sync.
    pub fn replace_meta_with_spare(&self, dir: &Dir, meta: &Meta) -> Result<bool> {
        let lent = self.0.with(|writer| {
            let is_free = writer.next_segment == meta.first_segment;
            Ok(writer.spare.take_if(|spare| is_free && spare.len() > 0))
        })?;
        let Some(mut spare) = lent else {
            return Ok(false);
        };
        let replaced = spare.replace_meta(dir, meta);
        self.0.with(|writer| {
            writer.spare = Some(spare);
            replaced.map(|()| true)
        })
    }

    /// Has the spare also fit consumers' names of this length.
    pub fn reserve_for_names(&self, names_len: usize) -> Result<()> {
        self.0
            .with(|writer| writer.with_spare(|spare, dir| spare.reserve_for_names(dir, names_len)))
    }

    /// Removes the spare if there is no segment left to need it.
    pub fn release_spare(&self) -> Result<()> {
        self.0.with(|writer| {
            if writer.segments.len() > 0 {
                return Ok(());
            }
            writer.with_spare(Spare::remove)
        })
    }

    /// Once no more can be put, the spare need only fit the last record.
    pub fn shrink_spare(&self, last_len: usize) -> Result<()> {
        self.0.with(|writer| {
            assert!(writer.status.check_open().is_err());
            writer.with_spare(|spare, dir| spare.shrink_to(dir, last_len))
        })
    }

    pub fn close(&self) {
        self.0.close();
    }
}

impl Writer {
    #[inline]
    fn append(&mut self, records: &[&[u8]], size: u64) -> Result<Outcome> {
        self.status.check_writable()?;
        let last_len = records[records.len() - 1].len();
        if !self
            .spare
            .as_ref()
            .is_some_and(|spare| spare.fits(last_len))
        {
            self.with_spare(|spare, dir| spare.reserve_for(dir, last_len))?;
        }
        let route = self.pace.route(size);
        let fits = |tail: &Tail| size <= tail.room() && !tail.is_too_coarse_for(route);
        if !self.tail.as_ref().is_some_and(fits)
            && let Some(wait) = self.make_room(size, route)?
        {
            return Ok(wait);
        }

        let seqs = self.last_seq + 1..self.last_seq + 1 + records.len() as u64;
        let tail = self.tail.as_mut().expect("room has been made");
        if let Err(error) = tail.append(records, seqs.start, size, route, &self.prefaulter) {
            return Err(self.undo_append(error));
        }
        self.last_seq = seqs.end - 1;
        self.pace.note_put(size);
        if !self.options.syncs_each_commit() {
            self.status.publish_written(self.last_seq);
        }
        Ok(Outcome::Appended(seqs))
    }

    #[cold]
    fn with_spare(&mut self, change: impl FnOnce(&mut Spare, &Dir) -> Result<()>) -> Result<()> {
        let dir = self.segments.files()?.dir;
        let Some(spare) = &mut self.spare else {
            let (path, max_bytes) = (dir.path().into(), None);
            return Err(Error::Full { path, max_bytes });
        };
        change(spare, &dir)
    }

    /// Grows the tail, or starts the next segment, so that `size` more bytes fit. If the put must
    /// wait first, says for what.
    #[cold]
    fn make_room(&mut self, size: u64, route: Route) -> Result<Option<Outcome>> {
        let dir = self.segments.files()?.dir;
        let free_space = dir.free_space().unwrap_or(u64::MAX);
        let continues = self.can_continue_tail(size, route, free_space);

        // What the growing file must go from and to, and what all the others take once it does.
        let total = self.segments.disk_bytes();
        let (needed, others) = match &self.tail {
            Some(tail) if continues => {
                let len = tail.segment().allocated();
                (len..tail.end() + size, total - len)
            }
            tail => {
                let trimmed = tail.as_ref().map_or(0, Tail::room);
                (0..segment::HEADER_LEN as u64 + size, total - trimmed)
            }
        };
        let max_bytes = self.options.max_bytes;
        let room_under_cap = max_bytes.unwrap_or(u64::MAX).saturating_sub(others);
        if needed.end > room_under_cap {
            let path = dir.path().into();
            return Err(Error::Full { path, max_bytes });
        }
        let growth = Growth {
            needed,
            max_len: self.options.segment_limit().min(room_under_cap),
            free_space,
            manner: self.manner_of_growth(route),
        };
        match &mut self.tail {
            Some(tail) if continues => tail.grow(&self.segments, &growth).map(|()| None),
            _ => self.start_segment(&growth, route),
        }
    }

    fn can_continue_tail(&self, size: u64, route: Route, free_space: u64) -> bool {
        let Some(tail) = &self.tail else {
            return false;
        };
        if tail.is_empty() {
            return true;
        }
        let records = self.last_seq + 1 - tail.segment().name.first_seq;
        tail.end() + size <= self.options.segment_limit()
            && records < MAX_SEGMENT_RECORDS
            && !tail.is_too_coarse_for(route)
            // Space comes back a segment at a time, so on a filling disk they are kept small.
            && tail.end() <= free_space
    }

    fn manner_of_growth(&self, route: Route) -> Manner {
        if self.options.syncs_each_commit() {
            let zeroed = self.pace.wants_zeroed_space(route);
            Manner::ForCommits { zeroed }
        } else if route.is_prefaulted() {
            Manner::Fast
        } else {
            Manner::Doubling
        }
    }

    fn start_segment(&mut self, growth: &Growth, route: Route) -> Result<Option<Outcome>> {
        self.seal()?;
        self.release_synced();
        if self.sealed.len() >= MAX_UNSYNCED_SEGMENTS {
            return Ok(Some(Outcome::AwaitSync(self.sealed[0].1)));
        }
        if self.compression.is_behind() {
            return Ok(Some(Outcome::AwaitCompression));
        }
        let name = SegmentName {
            number: self.next_segment,
            first_seq: self.last_seq + 1,
        };
        self.tail = Some(Tail::create(
            &self.segments,
            name,
            growth,
            route,
            &self.prefaulter,
        )?);
        self.next_segment += 1;
        self.has_new_files = true;
        self.status.background.wake();
        Ok(None)
    }

    /// Ends the tail for good, even if no segment can be created after it. A file that a failed
    /// creation leaves then has the very name that the next attempt uses.
    fn seal(&mut self) -> Result<()> {
        self.flush()?;
        let Some(tail) = &mut self.tail else {
            return Ok(());
        };
        tail.trim(&self.segments)?;
        if self.last_seq > self.status.synced_seq() {
            self.sealed.push((tail.written.clone(), self.last_seq));
            assert!(self.sealed.len() <= MAX_UNSYNCED_SEGMENTS);
        }
        self.compression.add(Job {
            segment: tail.segment().clone(),
            end_seq: self.last_seq + 1,
            is_new: true,
        });
        self.tail = None;
        Ok(())
    }

    fn release_synced(&mut self) {
        let synced_seq = self.status.synced_seq();
        self.sealed.retain(|&(_, last_seq)| last_seq > synced_seq);
    }

    /// Deferred batches have their numbers, so failing to write them is failing to sync.
    fn flush(&mut self) -> Result<()> {
        match &mut self.tail {
            Some(tail) => tail.flush().map_err(|error| self.status.fail(error)),
            None => Ok(()),
        }
    }

    /// Removes what a failed append wrote, durably: the next batch has the same numbers and
    /// offsets, and a power loss could otherwise leave a mix of the two. Returns the put's error.
    #[cold]
    fn undo_append(&mut self, error: Error) -> Error {
        let tail = self.tail.as_mut().expect("the append was to the tail");
        if tail.has_deferred() {
            return self.status.fail(error);
        }
        // An empty segment is synced all the same, since the log may go on through its header.
        if !tail.abandon_batch() && !tail.is_empty() {
            return error;
        }
        let undone = self.status.run_sync(|| {
            tail.trim(&self.segments)?;
            tail.written.file.sync()
        });
        undone.err().unwrap_or(error)
    }
}
