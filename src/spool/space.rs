//! Reserving disk space ahead of the writer, so that a put learns of a full disk before it writes.

use std::ops::Range;

use crate::disk::{File, SMALLEST_PAGE};
use crate::error::{Error, Result};

/// A segment doubles from the first step to the last, so that a small spool stays small.
const FIRST_STEP: u64 = 64 << 10;
pub(super) const LAST_STEP: u64 = 16 << 20;
/// Zero-filling delays the commit that does it, so its steps stay short.
const LAST_ZEROED_STEP: u64 = 256 << 10;

/// A segment file that must grow.
pub(super) struct Growth {
    /// From its present length to the least that will do.
    pub needed: Range<u64>,
    /// It may be given more than it needs, up to this length.
    pub max_len: u64,
    pub free_space: u64,
    pub manner: Manner,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Manner {
    Doubling,
    /// By the last step at once, for a writer that is known to be fast.
    Fast,
    /// In short steps, which can be filled with zeros.
    ForCommits {
        zeroed: bool,
    },
}

impl Growth {
    /// Grows the file and returns its new length. After an error it is as long as it was.
    pub fn apply(&self, file: &File) -> Result<u64> {
        let least = self.needed.end;
        let generous = least.next_multiple_of(self.step()).min(self.max_len);
        if generous > least {
            match self.extend(file, generous) {
                Err(Error::Full { .. }) => {}
                extended => return extended,
            }
        }
        self.extend(file, least)
    }

    fn step(&self) -> u64 {
        let doubled = self.needed.end.next_power_of_two();
        let step = match self.manner {
            Manner::Doubling => doubled.clamp(FIRST_STEP, LAST_STEP),
            Manner::Fast => LAST_STEP,
            Manner::ForCommits { .. } => doubled.clamp(FIRST_STEP, LAST_ZEROED_STEP),
        };
        match self.free_space / 2 {
            // That says nothing: root may write past it.
            0 => step,
            half_of_free => step.min(half_of_free),
        }
    }

    fn extend(&self, file: &File, len: u64) -> Result<u64> {
        let range = self.needed.start..len;
        file.grow(range.clone())?;
        // The smallest pages, since each sync handles the whole of the one that it is in.
        if self.manner == (Manner::ForCommits { zeroed: true })
            && let Err(error) = file.write_zeros(range.clone(), SMALLEST_PAGE)
        {
            file.truncate(range.start)?;
            return Err(error);
        }
        Ok(len)
    }
}
