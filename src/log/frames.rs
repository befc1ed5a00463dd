//! The frames of one segment file, by offset: checking one, and searching for the next intact one.

use std::ops::Range;

use memchr::memmem;

use crate::disk::{Access, File, View};
use crate::error::Result;
use crate::format::Flaw;
use crate::format::frame::{Codec, Frame, MARK_OFFSET, PREFIX_LEN};

/// Read-ahead starts small, for a seek or a single record, and doubles as a scan goes on.
const MIN_READ_AHEAD: u64 = 16 << 10;
const MAX_READ_AHEAD: u64 = 4 << 20;

/// Where a frame starts, and the first record that it stands for.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Place {
    pub offset: u64,
    pub seq: u64,
}

pub(super) struct Frames {
    pub file: File,
    pub codec: Codec,
    /// Bytes from here on are not looked at.
    pub limit: u64,
    /// It is over the frame that was last checked.
    pub view: View,
    access: Access,
    read_ahead: u64,
    /// The bytes that have been checksummed for frames that proved damaged.
    checked_in_vain: u64,
}

impl Frames {
    pub fn new(file: File, codec: Codec, access: Access, limit: u64) -> Frames {
        Frames {
            file,
            codec,
            limit,
            view: View::default(),
            access,
            read_ahead: MIN_READ_AHEAD,
            checked_in_vain: 0,
        }
    }

    /// Checks the frame at `offset`.
    pub fn check(&mut self, offset: u64) -> Result<Result<Frame, Flaw>> {
        let frame = match self.peek(offset)? {
            Ok(frame) => frame,
            flawed => return Ok(flawed),
        };
        // Each damaged length can claim most of the file, which would make a scan quadratic.
        if self.checked_in_vain > 2 * self.limit && self.overlaps_the_next(offset, frame)? {
            return Ok(Err(Flaw::Length));
        }
        let codec = self.codec;
        let checked = codec.decode(self.bytes_at(offset, frame.len)?, offset);
        if matches!(checked, Err(Flaw::Checksum)) {
            self.checked_in_vain += frame.len as u64;
        }
        Ok(checked)
    }

    /// The first intact frame that starts in `range`, for a later record than `after_seq`.
    pub fn find_intact(&mut self, mut range: Range<u64>, after_seq: u64) -> Result<Option<Place>> {
        self.read_ahead = MIN_READ_AHEAD;
        while let Some(place) = self.find_start(range.clone(), after_seq)? {
            if self.check(place.offset)?.is_ok() {
                return Ok(Some(place));
            }
            range.start = place.offset + 1;
        }
        Ok(None)
    }

    /// Whether another frame seems to start inside this one, and the next not where it claims to end.
    fn overlaps_the_next(&mut self, offset: u64, frame: Frame) -> Result<bool> {
        let end = offset + frame.len as u64;
        if self.find_start(offset + 1..end, 0)?.is_none() {
            return Ok(false);
        }
        // Only a file that was made to be slow gets this far.
        if self.checked_in_vain > 8 * self.limit {
            return Ok(true);
        }
        let mut prefix = [0; PREFIX_LEN];
        self.file.read_at(&mut prefix, end)?;
        let next = self.codec.peek(&prefix);
        Ok(!next.is_ok_and(|next| next.seq == frame.seq + 1))
    }

    /// The first place in `range` that looks like the start of a frame after record `after_seq`.
    fn find_start(&mut self, range: Range<u64>, after_seq: u64) -> Result<Option<Place>> {
        let codec = self.codec;
        let mark = memmem::Finder::new(codec.mark());
        let mut offset = range.start;
        while offset < range.end {
            let bytes = self.bytes_at(offset, PREFIX_LEN)?;
            if bytes.len() < PREFIX_LEN {
                break;
            }
            let Some(skip) = mark.find(&bytes[MARK_OFFSET..]) else {
                offset += (bytes.len() - PREFIX_LEN + 1) as u64;
                continue;
            };
            offset += skip as u64;
            if offset < range.end
                && let Ok(Frame { seq, .. }) = self.peek(offset)?
                && seq > after_seq
            {
                return Ok(Some(Place { offset, seq }));
            }
            offset += 1;
        }
        Ok(None)
    }

    fn peek(&mut self, offset: u64) -> Result<Result<Frame, Flaw>> {
        let codec = self.codec;
        Ok(codec.peek(self.bytes_at(offset, PREFIX_LEN)?))
    }

    /// At least `len` bytes from `offset`, unless the data ends first. A length that reaches past
    /// the end loads nothing, so a damaged one costs no memory.
    #[inline]
    fn bytes_at(&mut self, offset: u64, len: usize) -> Result<&[u8]> {
        let end = offset + len as u64;
        if self.view.bytes_from(offset).len() < len && end <= self.limit {
            let ahead = self.limit.min(offset + self.read_ahead);
            self.view
                .load(&self.file, &self.access, offset..end, ahead)?;
            self.read_ahead = MAX_READ_AHEAD.min(self.read_ahead * 2);
        }
        Ok(self.view.bytes_from(offset))
    }
}
