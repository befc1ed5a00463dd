//! Space that is kept for a new `meta`.
//!
//! A drained spool can give up its last segment only once `meta` has a copy of the last record.
//! On a full disk there would be no room for that copy, and so no way to make any.

use super::names::{META, SPARE};
use crate::disk::{Dir, Mode};
use crate::error::{Error, Result};
use crate::format::meta::{self, Meta};

pub(crate) struct Spare {
    /// The file's length, or 0 if there is no file.
    len: u64,
    /// The most that consumers' names have added to `meta`.
    names_len: usize,
}

impl Spare {
    /// A file that cannot be used counts as none, and is replaced when one is needed.
    pub fn find(dir: &Dir, meta: &Meta) -> Spare {
        let measure = || -> Result<u64> {
            let file = dir.open_file(SPARE, Mode::Write)?;
            let len = file.len()?;
            // A copy of the spool may have a hole here, which keeps no space.
            if len > 0 {
                match file.reserve(0..len) {
                    // A full XFS refuses even if there is no hole, and could make no other spare.
                    Ok(()) | Err(Error::Full { .. }) => {}
                    Err(error) => return Err(error),
                }
            }
            Ok(len)
        };
        Spare {
            len: measure().unwrap_or(0),
            names_len: meta::names_len(&meta.consumers),
        }
    }

    pub fn len(&self) -> u64 {
        self.len
    }

    /// Whether a `meta` with a last record of this length would fit.
    #[inline]
    pub fn fits(&self, record_len: usize) -> bool {
        self.len_for(record_len) <= self.len
    }

    #[inline]
    fn len_for(&self, record_len: usize) -> u64 {
        (meta::FIXED_LEN + self.names_len + record_len) as u64
    }

    /// Grows the spare so that whatever record fits now also fits beside names of this length.
    pub fn reserve_for_names(&mut self, dir: &Dir, names_len: usize) -> Result<()> {
        if names_len > self.names_len {
            if self.len > 0 {
                self.grow(dir, self.len + (names_len - self.names_len) as u64)?;
            }
            self.names_len = names_len;
        }
        Ok(())
    }

    /// Grows the spare so that it fits such a record.
    #[cold]
    pub fn reserve_for(&mut self, dir: &Dir, record_len: usize) -> Result<()> {
        // With a little more, so that records of slowly rising length seldom come here.
        self.grow(dir, self.len_for(record_len + record_len / 8))
    }

    fn grow(&mut self, dir: &Dir, len: u64) -> Result<()> {
        let mode = if self.len == 0 {
            Mode::Create
        } else {
            Mode::Write
        };
        let file = match dir.open_file(SPARE, mode) {
            Err(error) if error.is_missing_file() => dir.open_file(SPARE, Mode::Create)?,
            file => file?,
        };
        file.grow(self.len.min(file.len()?)..len)?;
        self.len = len;
        Ok(())
    }

    /// Turns the spare into the new `meta`. That is durable once the directory is synced.
    pub fn replace_meta(&mut self, dir: &Dir, meta: &Meta) -> Result<()> {
        let bytes = meta.encode();
        let file = dir.open_file(SPARE, Mode::Write)?;
        self.len = self.len.min(bytes.len() as u64);
        file.write_at(&bytes, 0)?;
        file.truncate(bytes.len() as u64)?;
        file.sync()?;
        dir.rename(SPARE, META)?;
        self.len = 0;
        Ok(())
    }

    /// Gives back what a `meta` with a last record of this length would not need.
    pub fn shrink_to(&mut self, dir: &Dir, record_len: usize) -> Result<()> {
        let len = self.len_for(record_len);
        if len < self.len {
            self.len = len;
            dir.open_file(SPARE, Mode::Write)?.truncate(len)?;
        }
        Ok(())
    }

    pub fn remove(&mut self, dir: &Dir) -> Result<()> {
        self.len = 0;
        dir.remove(SPARE)
    }
}
