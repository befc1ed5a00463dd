//! A spool as it stood at one moment.

use std::collections::VecDeque;
use std::fmt;
use std::ops::Range;
use std::path::Path;

use bson::{Timestamp, Uuid};

use super::salvage::{self, Salvage};
use crate::ConsumerStats;
use crate::disk::{Access, Dir};
use crate::error::{Error, Result};
use crate::format::fields;
use crate::format::meta;
use crate::format::segment::SegmentName;
use crate::log::batch::Batch;
use crate::log::limits::{Budget, Limits};
use crate::log::names::META;
use crate::log::origin::Origin;
use crate::log::scanner::Scanner;
use crate::log::segment_files::SegmentFiles;
use crate::log::{cursor_file, retention_mark, search};

/// A read keeps its segment and the next one open, so that a live spool's consumer cannot remove
/// them from under it. With more, a reader that is paused would keep the disk full.
const OPEN_SEGMENTS: usize = 2;

/// A spool's positions and size.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Summary {
    /// The spool's identity, as [`Spool::id`](crate::Spool::id) gives it.
    pub id: Uuid,
    /// The version of the format that it has now.
    pub version: u32,
    /// The last record.
    pub write_seq: u64,
    /// The oldest unread record.
    pub read_seq: u64,
    /// The oldest record that can be read. It is below `read_seq` only with retention.
    pub oldest_seq: u64,
    /// The named consumers, in the order of their names.
    pub consumers: Vec<ConsumerStats>,
    /// The last record that is known to be synced.
    pub synced_seq: u64,
    /// The number of unread records.
    pub depth: u64,
    /// The bytes allocated to segments.
    pub disk_bytes: u64,
    /// The number of segment files.
    pub segments: usize,
    /// False while it is open, and after a crash.
    pub closed_cleanly: bool,
    /// The oldest unread record's `ts`.
    pub first_ts: Option<Timestamp>,
    /// The last record's `ts`.
    pub last_write_ts: Option<Timestamp>,
}

/// A read-only view of a spool, with the records that opening or repairing it would find.
pub struct Snapshot {
    files: SegmentFiles,
    /// Oldest first, each with the number that its records end before.
    segments: Vec<(SegmentName, u64)>,
    summary: Summary,
    refusal: Option<Error>,
    /// Consecutive segments from the one being read, by index.
    open: VecDeque<(usize, Scanner)>,
    synced_state: SyncedState,
}

/// What is cheap to read of a spool, and changes whenever more of its records are synced.
#[derive(PartialEq)]
struct SyncedState {
    in_cursor: Option<u64>,
    start_of_meta: Option<Vec<u8>>,
}

impl SyncedState {
    fn of(dir: &Dir) -> SyncedState {
        SyncedState {
            in_cursor: cursor_file::peek(dir).map(|slot| slot.synced_seq),
            start_of_meta: dir.read(META, meta::FIXED_LEN).unwrap_or_default(),
        }
    }
}

impl Snapshot {
    /// Looks at the spool in `dir`, even if it is damaged. It reads no backlog.
    pub fn open(dir: impl AsRef<Path>) -> Result<Snapshot> {
        Snapshot::of(&Dir::open(dir.as_ref())?)
    }

    pub(super) fn of(dir: &Dir) -> Result<Snapshot> {
        let synced_state = SyncedState::of(dir);
        let salvage = Salvage::of(dir)?;
        let (read_seq, write_seq) = (salvage.read_seq(), salvage.end.write_seq);
        let oldest_seq = salvage.oldest_seq()?;
        let segments = salvage.segments_from(oldest_seq);
        let mut disk_bytes = 0;
        for (name, _) in &segments {
            match dir.file_len(name) {
                // A read finds out whether it was reclaimed or lost.
                Err(error) if error.is_missing_file() => {}
                len => disk_bytes += len?,
            }
        }
        let mut snapshot = Snapshot {
            summary: Summary {
                id: Uuid::from_bytes(salvage.survey.meta.id.0),
                write_seq,
                read_seq,
                oldest_seq,
                version: salvage.survey.meta.version(),
                consumers: salvage.consumers(),
                synced_seq: salvage.survey.stored.synced_seq,
                depth: write_seq + 1 - read_seq,
                disk_bytes,
                segments: segments.len(),
                closed_cleanly: salvage.survey.stored.closed,
                first_ts: None,
                last_write_ts: salvage.end.last_record.as_deref().and_then(fields::ts),
            },
            files: salvage.survey.files,
            segments,
            refusal: salvage.refusal,
            open: VecDeque::new(),
            synced_state,
        };
        if let Ok(first) = snapshot.read(read_seq..read_seq + 1) {
            snapshot.summary.first_ts = first.first().and_then(|record| record.ts());
        }
        Ok(snapshot)
    }

    /// Its positions and size.
    pub fn summary(&self) -> &Summary {
        &self.summary
    }

    /// Takes the reason why opening the spool would fail. Damage among the records shows only when
    /// they are read.
    pub fn take_refusal(&mut self) -> Option<Error> {
        self.refusal.take()
    }

    pub(super) fn compute_origin(&self) -> Origin {
        Origin::new(self.files.id, self.files.dir.path())
    }

    /// Brings the view up to date, if more records have been synced.
    pub(super) fn refresh(&mut self) -> Result<()> {
        self.open.clear();
        let dir = self.files.dir.reopen()?;
        if SyncedState::of(&dir) == self.synced_state {
            return Ok(());
        }
        let newer = Snapshot::of(&dir)?;
        if newer.files.id != self.files.id {
            let reason = format!("{:?} has been replaced by another spool", dir.path());
            return Err(Error::CannotResume { reason });
        }
        *self = newer;
        Ok(())
    }

    /// Reads the first few of `seqs`, and at least one if the spool has any of them.
    ///
    /// # Errors
    ///
    /// [`Error::Reclaimed`] if they are consumed and gone, and otherwise as [`Spool::read_batch`].
    ///
    /// [`Spool::read_batch`]: crate::Spool::read_batch
    pub fn read(&mut self, seqs: Range<u64>) -> Result<Batch> {
        self.read_within(seqs, Limits::STREAM)
    }

    fn read_within(&mut self, seqs: Range<u64>, limits: Limits) -> Result<Batch> {
        let (seq, read_seq) = (seqs.start, self.summary.oldest_seq);
        if seq < read_seq {
            return Err(Error::Reclaimed { seq, read_seq });
        }
        let mut batch = Batch::starting_at(seq, self.compute_origin());
        let end_seq = seqs.end.min(self.summary.write_seq + 1);
        if seq >= end_seq {
            return Ok(batch);
        }
        let Err(error) = self.fill(&mut batch, end_seq, limits) else {
            return Ok(batch);
        };
        // The next read starts at the error, and looks at the file afresh.
        self.open.clear();
        if !batch.is_empty() {
            return Ok(batch);
        }
        // What a live spool's consumer has finished with is not damaged, but gone.
        let dir = &self.files.dir;
        let oldest_seq = match retention_mark::find(dir)? {
            Some(_) => Salvage::of(dir)?.oldest_seq()?,
            None => salvage::current_read_seq(dir),
        };
        match oldest_seq {
            read_seq if seq < read_seq => Err(Error::Reclaimed { seq, read_seq }),
            _ => Err(error),
        }
    }

    /// Fills an empty batch from one segment.
    fn fill(&mut self, batch: &mut Batch, end_seq: u64, limits: Limits) -> Result<()> {
        let from = batch.seqs().end;
        let started = self
            .segments
            .partition_point(|(name, _)| name.first_seq <= from);
        let Some(index) = started.checked_sub(1) else {
            let resumes = self
                .segments
                .first()
                .map_or(end_seq, |(name, _)| name.first_seq);
            return Err(self.files.gap(None, from..resumes.min(end_seq)));
        };
        self.keep_open_from(index, from..end_seq)?;
        let segment_end = end_seq.min(self.segments[index].1);
        let until = segment_end.min(from.saturating_add(limits.records as u64));
        let (_, scanner) = &mut self.open[0];
        scanner.read_into(batch, until, segment_end, &mut Budget::new(limits.bytes))
    }

    /// Has `open` start with segment `index`, which holds the first of `seqs`.
    fn keep_open_from(&mut self, index: usize, seqs: Range<u64>) -> Result<()> {
        self.open.retain(|&(open, _)| open >= index);
        if self.open.front().is_some_and(|&(first, _)| first != index) {
            self.open.clear();
        }
        for next in index + self.open.len()..self.segments.len().min(index + OPEN_SEGMENTS) {
            let (name, segment_end) = self.segments[next];
            let held = seqs.start.max(name.first_seq)..seqs.end.min(segment_end);
            match self.files.open(name, held, Access::COPY) {
                Ok(scanner) => self.open.push_back((next, scanner)),
                Err(error) if next == index => return Err(error),
                // A later read meets the error in its turn.
                Err(_) => break,
            }
        }
        Ok(())
    }

    /// The start of the readable records for which `is_late` holds of `ts`. It bisects.
    pub(super) fn partition(&mut self, is_late: impl Fn(Timestamp) -> bool) -> Result<u64> {
        let mut seqs = self.summary.oldest_seq..self.summary.write_seq + 1;
        loop {
            let read = |seqs, limits| self.read_within(seqs, limits);
            match search::partition(seqs.clone(), &is_late, read) {
                Err(Error::Reclaimed { read_seq, .. }) => seqs.start = read_seq.min(seqs.end),
                found => return found,
            }
        }
    }
}

impl fmt::Debug for Snapshot {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Snapshot")
            .field(&self.files.dir.path())
            .finish()
    }
}
