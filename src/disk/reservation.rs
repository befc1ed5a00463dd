//! Knowing whether a file's allocated bytes can be written without finding the disk full.

use super::file::File;
use super::os;
use super::seam::Overwrites;

/// More than other programs can write between two ticks of the coarse clock.
const AMPLE_SPACE: u64 = 64 << 20;

/// While it holds, the file can be written through a map, or later than the put that it is for.
/// Otherwise only a system call can report a full disk in time.
///
/// On XFS, `cp` shares a file's blocks with the copy, unannounced, and overwriting them then needs
/// space. So there it holds only while the disk has ample space, which is looked at again whenever
/// the coarse clock has moved.
pub(crate) struct Reservation {
    overwrites: Overwrites,
    looked_at_tick: Option<u64>,
    has_ample_space: bool,
}

impl Reservation {
    pub fn of(file: &File) -> Reservation {
        Reservation {
            overwrites: file.handle().overwrites(),
            looked_at_tick: None,
            has_ample_space: false,
        }
    }

    #[inline]
    pub fn holds(&mut self, file: &File) -> bool {
        match self.overwrites {
            Overwrites::NeedNoSpace => true,
            Overwrites::MayNeedSpace => false,
            Overwrites::NeedSpaceIfShared => {
                let tick = Some(os::coarse_clock());
                if tick != self.looked_at_tick {
                    let free = file.handle().free_space();
                    self.has_ample_space = free.is_ok_and(|free| free >= AMPLE_SPACE);
                    self.looked_at_tick = tick;
                }
                self.has_ample_space
            }
        }
    }
}
