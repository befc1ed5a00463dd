//! Overwriting a file's allocated bytes, without a system call where that is safe.

use std::sync::Arc;

use super::file::File;
use super::reservation::Reservation;
use super::seam::{Pages, WriteMap};
use crate::error::Result;

/// A write survives a kill as soon as it returns.
pub(crate) struct InPlaceWriter {
    file: Arc<File>,
    reservation: Reservation,
    map: Option<Box<dyn WriteMap>>,
}

impl InPlaceWriter {
    pub fn new(file: Arc<File>) -> InPlaceWriter {
        InPlaceWriter {
            reservation: Reservation::of(&file),
            file,
            map: None,
        }
    }

    /// Writes through a map of the first `len` bytes from now on, while the reservation holds.
    pub fn map(&mut self, len: usize) {
        self.map = self.file.map_for_writing(0..len as u64, Pages::Existing);
    }

    /// Goes back to system calls, which can report an error.
    pub fn unmap(&mut self) {
        self.map = None;
    }

    #[inline]
    pub fn write_at<const LEN: usize>(&mut self, bytes: &[u8; LEN], offset: u64) -> Result<()> {
        if let Some(map) = &mut self.map
            && self.reservation.holds(&self.file)
        {
            map.write(offset, LEN, &mut |out| out.copy_from_slice(bytes));
            return Ok(());
        }
        self.file.write_at(bytes, offset)
    }
}
