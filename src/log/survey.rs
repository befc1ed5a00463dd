//! Working out a spool's state from its files, changing nothing.
//!
//! This follows the table in `format-spec.md`, where R is the stored read position, S the synced
//! position and W the last record. The first row that applies wins.
//!
//! | Found | Outcome | Decided by |
//! |---|---|---|
//! | No `meta`, or a wrong one | Create, finish deleting, or refuse | `directory::identify` |
//! | No cursor or consumer's file, or a wrong one | Refuse | `cursor_file::read` |
//! | Segments that overlap | Refuse | [`Survey::check_order`] |
//! | No segment for R, or one missing between R and S | Refuse | [`Needed::From`] |
//! | R > S, and `meta` has record S | No segment is needed | [`Needed::Nothing`] |
//! | A wrong header on the segment of S, or another segment's header after it | Refuse | [`Role::Corrupt`] |
//! | Record S is not intact | Refuse | [`Role::HoldsSynced`] |
//! | Whole batches after S, in sequence | They belong to the log | [`Role::Continues`] |
//! | Anything after W | A torn tail | [`Role::PastTheEnd`] |
//!
//! Damage between R and S is left for a read to meet, so that opening reads no backlog.

use std::ops::Range;

use super::batch::Run;
use super::consumer_file::StoredConsumer;
use super::names::CURSOR;
use super::scanner::{Loss, Piece, Scanner};
use super::segment_files::SegmentFiles;
use super::{cursor_file, directory};
use crate::disk::Dir;
use crate::error::{Error, Result};
use crate::format::cursor::{Slot, Slots};
use crate::format::meta::Meta;
use crate::format::segment::SegmentName;
use crate::format::{Flaw, frame};

/// What `meta`, the cursor and the directory listing say.
pub(crate) struct Survey {
    pub files: SegmentFiles,
    pub meta: Meta,
    pub slots: Slots,
    /// R and S: for each, the greatest of what the files say.
    pub stored: Slot,
    /// Those that `meta` lists, even if they have been removed.
    pub consumers: Vec<StoredConsumer>,
    /// Oldest first, without those that `meta` has retired.
    pub segments: Vec<SegmentName>,
    pub retired: Vec<SegmentName>,
}

/// Where the log ends.
pub(crate) struct End {
    /// W.
    pub write_seq: u64,
    pub last_record: Option<Vec<u8>>,
    /// The segments of S to W, each with the bytes that its whole batches after S take.
    pub unsynced: Vec<(SegmentName, Range<u64>)>,
}

/// Which synced records the segments must still hold.
enum Needed {
    Nothing,
    /// From this one to S.
    From(u64),
}

/// What a segment, from that of S on, is to the log.
enum Role {
    HoldsSynced,
    /// It follows the last whole batch. It may have no records, after a failed put.
    Continues,
    PastTheEnd,
    Corrupt(Flaw),
}

impl Survey {
    /// Reads the positions before the listing, so that in a live spool they name no segment
    /// that is newer than it.
    pub fn read(dir: &Dir, meta: Meta) -> Result<Survey> {
        let (slots, cursor) = cursor_file::read(dir, CURSOR, meta.id)?;
        let read_consumer = |name: &String| StoredConsumer::read(dir, meta.id, name);
        let consumers = meta
            .consumers
            .iter()
            .map(read_consumer)
            .collect::<Result<_>>()?;
        let segments = directory::list_segments(dir)?;
        Ok(Survey::new(dir, meta, (slots, cursor), consumers, segments))
    }

    pub fn new(
        dir: &Dir,
        meta: Meta,
        (slots, cursor): (Slots, Slot),
        consumers: Vec<StoredConsumer>,
        mut segments: Vec<SegmentName>,
    ) -> Survey {
        let retired = segments.partition_point(|name| name.number < meta.first_segment);
        // A kill can come between an acknowledgement and the cursor's following it.
        let present = consumers.iter().filter(|consumer| !consumer.slot.closed);
        let slowest = present.map(|consumer| consumer.slot.read_seq).min();
        let synced_seqs = consumers.iter().map(|consumer| consumer.slot.synced_seq);
        Survey {
            files: SegmentFiles {
                dir: dir.clone(),
                id: meta.id,
            },
            slots,
            stored: Slot {
                read_seq: cursor.read_seq.max(meta.read_seq).max(slowest.unwrap_or(0)),
                synced_seq: synced_seqs.fold(cursor.synced_seq.max(meta.write_seq), u64::max),
                ..cursor
            },
            consumers,
            retired: segments.drain(..retired).collect(),
            segments,
            meta,
        }
    }

    /// Applies the table: finds the end of the log, or the reason to refuse it.
    pub fn judge(&self) -> Result<End> {
        self.check_order()?;
        match self.needed() {
            Needed::Nothing => {}
            Needed::From(seq) => self.check_joins(seq)?,
        }
        self.find_end()
    }

    /// The index of the segment that holds `seq`: the last that starts at or before it.
    pub fn index_of(&self, seq: u64) -> Option<usize> {
        self.segments.iter().rposition(|name| name.first_seq <= seq)
    }

    /// The oldest retained record, in a spool that has this mark. The segments must reach back to it
    /// with none missing, since a crash may have brought back older ones.
    pub fn oldest_retained(&self, mark: Option<u64>, read_seq: u64) -> u64 {
        let Some(mut index) = self.index_of(read_seq) else {
            return read_seq;
        };
        while index > 0 && self.segments[index - 1].number + 1 == self.segments[index].number {
            index -= 1;
        }
        mark.unwrap_or(read_seq)
            .clamp(self.segments[index].first_seq, read_seq)
    }

    /// The segment of S and those after it.
    pub fn segments_from_synced(&self) -> &[SegmentName] {
        &self.segments[self.index_of(self.stored.synced_seq).unwrap_or(0)..]
    }

    /// The segments up to that of W, and those that lie wholly past it.
    pub fn split_at(&self, end: &End) -> (&[SegmentName], &[SegmentName]) {
        let last = end.unsynced.last().map_or(0, |(name, _)| name.number);
        let count = self.segments.partition_point(|name| name.number <= last);
        self.segments.split_at(count)
    }

    pub fn check_order(&self) -> Result<()> {
        for pair in self.segments.windows(2) {
            if pair[0].number == pair[1].number || pair[0].first_seq > pair[1].first_seq {
                let reason = format!("it overlaps segment {}", pair[0]);
                return Err(Error::corrupt_file(self.files.dir.join(pair[1]), reason));
            }
        }
        Ok(())
    }

    /// Segments before R are consumed, and a crash may have brought back any of them.
    fn needed(&self) -> Needed {
        let (read_seq, synced_seq) = (self.stored.read_seq, self.stored.synced_seq);
        if read_seq <= synced_seq {
            Needed::From(read_seq)
        } else if self.meta.write_seq == synced_seq {
            Needed::Nothing
        } else {
            // The last record is needed even when consumed, until `meta` has a copy.
            Needed::From(synced_seq)
        }
    }

    /// Checks that no segment is missing from that of record `from` to that of S.
    fn check_joins(&self, from: u64) -> Result<()> {
        let synced_seq = self.stored.synced_seq;
        let (Some(first), Some(last)) = (self.index_of(from), self.index_of(synced_seq)) else {
            let next = self.segments.first().copied();
            let resumes = next.map_or(u64::MAX, |name| name.first_seq);
            return Err(self.files.gap(next, from..resumes.min(synced_seq + 1)));
        };
        for pair in self.segments[first..=last].windows(2) {
            if pair[0].number + 1 != pair[1].number {
                let mut scanner = self.files.scan(pair[0])?;
                scanner.seek(pair[1].first_seq)?;
                return Err(scanner.error_for(Loss {
                    offset: scanner.offset(),
                    seqs: scanner.seq()..pair[1].first_seq,
                    flaw: None,
                }));
            }
        }
        Ok(())
    }

    /// The end of a log that has nothing after S.
    pub fn end_at_synced(&self) -> End {
        End {
            write_seq: self.stored.synced_seq,
            last_record: self.meta.last_write_data.clone(),
            unsynced: Vec::new(),
        }
    }

    /// Scans from S to W.
    pub fn find_end(&self) -> Result<End> {
        let synced_seq = self.stored.synced_seq;
        let mut end = self.end_at_synced();
        for &name in self.segments_from_synced() {
            let mut scanner = self.files.scan(name)?;
            let start = match self.role(name, scanner.header_flaw()?, &end) {
                Role::HoldsSynced => pass_synced(&mut scanner, synced_seq, &mut end)?,
                // Its header is no more surely on the disk than its records.
                Role::Continues => 0,
                Role::PastTheEnd => continue,
                Role::Corrupt(flaw) => {
                    return Err(scanner.header_error(flaw, name.first_seq..synced_seq + 1));
                }
            };
            let offset = pass_whole_batches(&mut scanner, &mut end)?;
            end.unsynced.push((name, start..offset));
        }
        Ok(end)
    }

    fn role(&self, name: SegmentName, header_flaw: Option<Flaw>, end: &End) -> Role {
        let holds_synced = name.first_seq <= self.stored.synced_seq;
        let has_next_number = match end.unsynced.last() {
            Some((last, _)) => last.number + 1 == name.number,
            None => true,
        };
        match header_flaw {
            Some(flaw) if holds_synced => Role::Corrupt(flaw),
            // No crash writes an intact header of another segment, so it is not ours to cut.
            Some(Flaw::Misplaced) => Role::Corrupt(Flaw::Misplaced),
            None if holds_synced => Role::HoldsSynced,
            None if has_next_number && name.first_seq == end.write_seq + 1 => Role::Continues,
            _ => Role::PastTheEnd,
        }
    }
}

/// Moves past the frame that holds record S, which must be intact. Returns the offset after it.
///
/// S counts even if its batch goes on, since a repair may have left it so.
fn pass_synced(scanner: &mut Scanner, synced_seq: u64, end: &mut End) -> Result<u64> {
    scanner.seek(synced_seq)?;
    let frame_start = scanner.offset();
    // A block takes several steps, during which the offset stays.
    while scanner.offset() == frame_start {
        let next_seq = scanner.seq().max(synced_seq) + 1;
        match scanner.next(next_seq)? {
            Some(Piece::Records(run)) => end.last_record = Some(last_record(&run, run.seqs().end)),
            Some(Piece::Lost(loss)) if loss.flaw.is_some() => return Err(scanner.error_for(loss)),
            _ => {}
        }
    }
    end.write_seq = scanner.seq() - 1;
    Ok(scanner.offset())
}

/// Extends `end` over the whole batches that come next. Returns the offset after the last.
fn pass_whole_batches(scanner: &mut Scanner, end: &mut End) -> Result<u64> {
    let mut end_offset = scanner.offset();
    while let Some(piece) = scanner.next_intact()? {
        // The scanner is at the end of the piece. Step back over a batch that is unfinished there.
        let (mut offset, mut next_seq) = (scanner.offset(), scanner.seq());
        if let Piece::Records(run) = piece {
            let (records, bytes) = unfinished_batch(&run);
            if records == run.seqs().count() as u64 || (records > 0 && run.is_unpacked()) {
                continue;
            }
            offset -= bytes;
            next_seq -= records;
            end.last_record = Some(last_record(&run, next_seq));
        }
        (end_offset, end.write_seq) = (offset, next_seq - 1);
    }
    Ok(end_offset)
}

/// How many records follow the last in `run` that ends a batch, and what they take as plain frames.
fn unfinished_batch(run: &Run) -> (u64, u64) {
    let (mut records, mut bytes) = (0, 0);
    for record in run.records() {
        if record.kind().ends_batch() {
            (records, bytes) = (0, 0);
        } else {
            records += 1;
            bytes += (frame::HEADER_LEN + record.bytes().len()) as u64;
        }
    }
    (records, bytes)
}

/// A copy of the record before `end_seq`.
fn last_record(run: &Run, end_seq: u64) -> Vec<u8> {
    let record = run.records().find(|record| record.seq() + 1 == end_seq);
    record.expect("the run holds it").bytes().to_vec()
}
