//! Walking a segment's records, holes and damage. Reads, recovery, compression, `verify` and
//! `repair` all see a segment through this.

use std::ops::Range;

use smallvec::SmallVec;

use super::batch::{Batch, Run};
use super::frames::{Frames, Place};
use super::limits::{Budget, Limits};
use crate::disk::{Access, File, View};
use crate::error::{Error, Result};
use crate::format::frame::{self, Codec, Frame, Kind};
use crate::format::segment::{self, Header};
use crate::format::{Flaw, block, document};

/// A seek bisects the file until the target is within this many records or bytes.
const NEAR_RECORDS: u64 = 128;
const NEAR_BYTES: u64 = 32 << 10;

/// A stretch of a segment. The pieces of a walk cover every sequence number once, in order.
pub(crate) enum Piece {
    /// There are none when the budget is spent.
    Records(Run),
    Lost(Loss),
}

/// Records that cannot be read.
pub(crate) struct Loss {
    pub offset: u64,
    pub seqs: Range<u64>,
    /// What is wrong at `offset`, or `None` for a hole, which a repair has put there.
    pub flaw: Option<Flaw>,
}

/// The records of a block that are still to be returned.
struct Unpacked {
    entries: View,
    offset: u64,
    seqs: Range<u64>,
    frame_len: u64,
}

pub(crate) struct Scanner {
    frames: Frames,
    header: Header,
    /// The frame that holds the next record.
    place: Place,
    block: Option<Unpacked>,
    /// Where the last seek ended, so that reading the same records again needs no search.
    last_seek: Place,
}

impl Scanner {
    /// A scanner at the first record of the segment that should have `header`.
    pub(super) fn new(file: File, header: Header, access: Access) -> Result<Scanner> {
        let len = file.len()?;
        Ok(Scanner {
            frames: Frames::new(file, Codec::new(&header), access, len),
            header,
            place: first_place(&header),
            block: None,
            last_seek: first_place(&header),
        })
    }

    /// What is wrong with the segment's header, if anything.
    pub fn header_flaw(&self) -> Result<Option<Flaw>> {
        let bytes = self.file().read(0..segment::HEADER_LEN as u64)?;
        Ok(match Header::decode(&bytes) {
            Ok(found) if found == self.header => None,
            Ok(_) => Some(Flaw::Misplaced),
            Err(flaw) => Some(flaw),
        })
    }

    pub fn file(&self) -> &File {
        &self.frames.file
    }

    /// The next record.
    pub fn seq(&self) -> u64 {
        match &self.block {
            Some(block) => block.seqs.start,
            None => self.place.seq,
        }
    }

    /// Where the frame that holds the next record starts.
    pub fn offset(&self) -> u64 {
        self.place.offset
    }

    /// Has the scanner look only at the file's first `limit` bytes. At first it sees them all.
    #[inline]
    pub fn set_limit(&mut self, limit: u64) {
        self.frames.limit = limit;
    }

    /// Moves to a frame whose offset and first record are known.
    pub fn move_to(&mut self, offset: u64, seq: u64) {
        self.place = Place { offset, seq };
        self.block = None;
    }

    /// Takes the next piece, or `None` once it has reached `end_seq`.
    pub fn next(&mut self, end_seq: u64) -> Result<Option<Piece>> {
        if self.seq() >= end_seq {
            return Ok(None);
        }
        let mut budget = Budget::new(Limits::STREAM.bytes);
        self.take(end_seq, end_seq, &mut budget).map(Some)
    }

    /// Takes the next records or hole, as far as the end of a frame. It returns `None`, and stays
    /// where it is, at anything else: the end of the data, a torn tail or damage.
    pub fn next_intact(&mut self) -> Result<Option<Piece>> {
        Ok(self
            .take_intact(u64::MAX, &mut Budget::new(usize::MAX))?
            .ok())
    }

    /// Adds the records from the end of `batch` up to `until`, as far as `budget` allows. The
    /// segment is known to have been given those up to `end_seq`.
    pub fn read_into(
        &mut self,
        batch: &mut Batch,
        until: u64,
        end_seq: u64,
        budget: &mut Budget,
    ) -> Result<()> {
        self.seek(batch.seqs().end)?;
        while batch.seqs().end < until && !budget.is_spent() {
            let (wanted, unspent) = (batch.seqs().end, *budget);
            match self.take(until, end_seq, budget)? {
                Piece::Records(run) if run.first_seq == wanted => batch.push(run),
                // The seek stopped at bytes that another process has since finished writing.
                Piece::Records(_) => {
                    *budget = unspent;
                    self.seek(wanted)?;
                }
                Piece::Lost(mut loss) => {
                    if loss.flaw.is_none() {
                        loss.seqs.start = wanted;
                    }
                    return Err(self.error_for(loss));
                }
            }
        }
        Ok(())
    }

    /// Moves to record `target`, past any loss before it. If the target is itself lost, stops
    /// where that loss starts, so that it is the next piece.
    #[inline]
    pub fn seek(&mut self, target: u64) -> Result<()> {
        if target < self.seq() {
            let mut back = self.last_seek;
            if target < back.seq {
                back = first_place(&self.header);
            }
            self.move_to(back.offset, back.seq);
        }
        self.bisect(target)?;
        while self.seq() < target {
            let piece = self.take(target, u64::MAX, &mut Budget::new(usize::MAX))?;
            if let Piece::Lost(loss) = piece
                && loss.seqs.end > target
            {
                self.move_to(loss.offset, loss.seqs.start);
                break;
            }
        }
        self.last_seek = self.place;
        Ok(())
    }

    /// Frames identify themselves, so a segment needs no index.
    fn bisect(&mut self, target: u64) -> Result<()> {
        let mut end = self.frames.limit;
        while target.saturating_sub(self.seq()) > NEAR_RECORDS
            && end.saturating_sub(self.place.offset) > NEAR_BYTES
        {
            let middle = self.place.offset.midpoint(end);
            match self.frames.find_intact(middle..end, self.place.seq)? {
                Some(place) if place.seq <= target => self.move_to(place.offset, place.seq),
                _ => end = middle,
            }
        }
        Ok(())
    }

    /// Takes records before `until`, or else a loss, which ends at `end_seq` at the latest.
    #[inline(always)]
    fn take(&mut self, until: u64, end_seq: u64, budget: &mut Budget) -> Result<Piece> {
        let mut piece = match self.take_intact(until, budget)? {
            Ok(piece) => piece,
            Err(flaw) => self.take_damage(flaw, end_seq)?,
        };
        if let Piece::Lost(loss) = &mut piece {
            loss.seqs.end = loss.seqs.end.min(end_seq);
        }
        Ok(piece)
    }

    /// Damage runs up to the next intact frame, or else to the end.
    fn take_damage(&mut self, flaw: Flaw, end_seq: u64) -> Result<Piece> {
        let (Place { offset, seq }, limit) = (self.place, self.frames.limit);
        match self.frames.find_intact(offset..limit, seq)? {
            Some(resumed) if resumed.seq < end_seq => self.move_to(resumed.offset, resumed.seq),
            _ => self.move_to(limit, end_seq),
        }
        Ok(Piece::Lost(Loss {
            offset,
            seqs: seq..self.place.seq,
            flaw: Some(flaw),
        }))
    }

    #[inline(always)]
    fn take_intact(&mut self, until: u64, budget: &mut Budget) -> Result<Result<Piece, Flaw>> {
        if let Some(block) = self.block.take() {
            return Ok(Ok(self.take_unpacked(block, until, budget)));
        }
        let Place { offset, seq } = self.place;
        let frame = match self.frames.check(offset)? {
            Ok(frame) if frame.seq == seq => frame,
            Ok(_) => return Ok(Err(Flaw::Sequence)),
            Err(flaw) => return Ok(Err(flaw)),
        };
        let body = &self.frames.view.bytes_from(offset)[frame::HEADER_LEN..frame.len];
        let frame_len = frame.len as u64;
        Ok(match frame.kind {
            Kind::Hole => frame::decode_hole(seq, body).map(|seqs| {
                self.move_to(offset + frame_len, seqs.end);
                let flaw = None;
                Piece::Lost(Loss { offset, seqs, flaw })
            }),
            Kind::Block => block::unpack(body).map(|(entries, count)| {
                let block = Unpacked {
                    entries: View::from_vec(entries),
                    offset: 0,
                    seqs: seq..seq + count as u64,
                    frame_len,
                };
                self.take_unpacked(block, until, budget)
            }),
            _ => Ok(self.take_plain(frame, until, budget)),
        })
    }

    /// Takes `first`, which is checked, and the intact records after it in the view.
    fn take_plain(&mut self, first: Frame, until: u64, budget: &mut Budget) -> Piece {
        let mut run = self.start_run(self.frames.view.clone(), self.place.offset, until);
        let mut bytes = self.frames.view.bytes_from(self.place.offset);
        let (mut place, mut frame_len) = (self.place, first.len);
        while budget.spend(frame_len - frame::HEADER_LEN) {
            run.lens.push((frame_len - frame::HEADER_LEN) as u32);
            bytes = &bytes[frame_len..];
            place.offset += frame_len as u64;
            place.seq += 1;
            if place.seq >= until {
                break;
            }
            match self.frames.codec.decode(bytes, place.offset) {
                Ok(next) if next.seq == place.seq && next.kind.is_record() => frame_len = next.len,
                _ => break,
            }
        }
        self.place = place;
        Piece::Records(run)
    }

    fn take_unpacked(&mut self, mut block: Unpacked, until: u64, budget: &mut Budget) -> Piece {
        let until = until.min(block.seqs.end);
        let mut run = Run {
            header_len: block::ENTRY_HEADER_LEN,
            first_seq: block.seqs.start,
            ..self.start_run(block.entries.clone(), block.offset, until)
        };
        while block.seqs.start < until {
            let record = &block.entries.bytes_from(block.offset)[block::ENTRY_HEADER_LEN..];
            let len = document::stated_len(record).expect("unpacking checked every entry");
            if !budget.spend(len) {
                break;
            }
            run.lens.push(len as u32);
            block.offset += (block::ENTRY_HEADER_LEN + len) as u64;
            block.seqs.start += 1;
        }
        if block.seqs.is_empty() {
            self.move_to(self.place.offset + block.frame_len, block.seqs.end);
        } else {
            self.block = Some(block);
        }
        Piece::Records(run)
    }

    /// An empty run of plain frames, with room for a typical read's worth of those before `until`.
    fn start_run(&self, view: View, offset: u64, until: u64) -> Run {
        assert!(self.place.seq < until, "a step has a record to take");
        Run {
            view,
            offset,
            header_len: frame::HEADER_LEN,
            first_seq: self.place.seq,
            lens: SmallVec::with_capacity((until - self.place.seq).min(1024) as usize),
        }
    }

    /// A hole, or a file that ends too soon, is a gap. Anything else is corrupt.
    pub fn error_for(&self, Loss { offset, seqs, flaw }: Loss) -> Error {
        let file = self.file().path().into();
        let is_cut_short = self.file().len().is_ok_and(|len| len == offset);
        match flaw {
            Some(flaw) if !is_cut_short => Error::Corrupt {
                file,
                offset,
                seqs,
                reason: flaw.to_string(),
            },
            _ => Error::Gap { file, offset, seqs },
        }
    }

    /// The error for a flaw in the header, which leaves `seqs` unreadable.
    pub fn header_error(&self, flaw: Flaw, seqs: Range<u64>) -> Error {
        Error::Corrupt {
            file: self.file().path().into(),
            offset: 0,
            seqs,
            reason: flaw.to_string(),
        }
    }
}

fn first_place(header: &Header) -> Place {
    Place {
        offset: segment::HEADER_LEN as u64,
        seq: header.name.first_seq,
    }
}
