//! Maps for reading.
//!
//! Borrowing mapped bytes is sound only while nothing changes or truncates them. A map can outlive
//! the spool that made it, and the directory's lock, so the argument has two halves:
//!
//! - Under the lock, only whole batches are mapped, and the one writer writes only past them.
//! - After it, a later open could cut or rewrite batches that were never synced. But every map
//!   holds a [`MapPermit`], which any process can see, and recovery then changes a copy of the
//!   segment. Without room for one, it goes on only if no byte would change. All else that replaces a segment renames a new file over it.
//!
//! Two things break this, as they would for any map: another program that edits the files, and a
//! disk that loses a write, after which the kernel may drop the unsynced pages under a live batch.

use std::ops::Range;
use std::slice;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use super::dir::Dir;
use super::file::File;
use super::mapping::Mapping;

/// Linux allows a process 65,530 maps, and past that even allocating memory fails. So reads
/// beyond this many live maps get copies.
const MAX_MAPS: usize = 16_384;
static LIVE_MAPS: AtomicUsize = AtomicUsize::new(0);

/// While a clone of it lives, [`Dir::is_mapped_elsewhere`] is true for every other opener.
#[derive(Clone)]
pub(super) struct MapPermit {
    _dir: Dir,
}

impl MapPermit {
    pub fn new(dir: &Dir) -> Option<MapPermit> {
        dir.announce_maps().then(|| MapPermit { _dir: dir.clone() })
    }
}

pub(super) struct ReadMap {
    mapping: Mapping,
    _permit: MapPermit,
}

impl ReadMap {
    /// Maps a range, which may reach past the end of the file.
    pub fn new(file: &File, permit: &MapPermit, range: Range<u64>) -> Option<ReadMap> {
        if LIVE_MAPS.load(Relaxed) >= MAX_MAPS {
            return None;
        }
        let file = file.handle().as_os_file()?;
        let mapping = Mapping::new(range, |options| options.map_raw_read_only(file))?;
        LIVE_MAPS.fetch_add(1, Relaxed);
        Some(ReadMap {
            mapping,
            _permit: permit.clone(),
        })
    }

    pub fn covers(&self, range: &Range<u64>) -> bool {
        self.mapping.covers(range)
    }

    pub fn end(&self) -> u64 {
        self.mapping.end()
    }

    /// Brings pages in now, so that a truncated file or a bad sector is `false`, not a signal.
    #[cfg(target_os = "linux")]
    pub fn populate(&self, range: Range<u64>) -> bool {
        let (offset, len) = self.mapping.locate(range);
        let advice = memmap2::Advice::PopulateRead;
        self.mapping.raw.advise_range(advice, offset, len).is_ok()
    }

    #[cfg(not(target_os = "linux"))]
    pub fn populate(&self, _range: Range<u64>) -> bool {
        false
    }

    /// The bytes of a range that holds whole batches, and has been populated.
    #[inline]
    pub fn bytes(&self, range: Range<u64>) -> &[u8] {
        let (offset, len) = self.mapping.locate(range);
        // SAFETY: `locate` checked that the range is inside the mapping, which lives as long as
        // `self`. The top of this file says why the bytes do not change while they are borrowed.
        unsafe { slice::from_raw_parts(self.mapping.raw.as_ptr().add(offset), len) }
    }
}

impl Drop for ReadMap {
    fn drop(&mut self) {
        LIVE_MAPS.fetch_sub(1, Relaxed);
    }
}
