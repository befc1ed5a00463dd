//! Maps for writing. They live only as long as the directory's lock is held.

use std::ops::Range;
use std::sync::Arc;
use std::{fs, slice};

use super::mapping::{Mapping, PageSize};
use super::prefault::Prefaulting;
use super::seam::{Pages, WriteMap};

/// How far ahead of the writer to prefetch.
const PREFETCH_LEN: usize = 4096;

pub(super) struct OsWriteMap {
    mapping: Arc<Mapping>,
    _prefaulting: Option<Prefaulting>,
}

impl OsWriteMap {
    pub fn new(file: &fs::File, range: Range<u64>, pages: Pages) -> Option<OsWriteMap> {
        let mapping = Mapping::new(range.clone(), |options| options.map_raw(file))?;
        let mapping = Arc::new(mapping);
        let mut prefaulting = None;
        match pages {
            Pages::Existing => mapping.ask_for(PageSize::Existing),
            Pages::Prefaulted(prefaulter) => prefaulting = Some(prefaulter.start(&mapping, range)),
        }
        Some(OsWriteMap {
            mapping,
            _prefaulting: prefaulting,
        })
    }
}

impl WriteMap for OsWriteMap {
    fn write(&mut self, offset: u64, len: usize, fill: &mut dyn FnMut(&mut [u8])) {
        let (offset, len) = self.mapping.locate(offset..offset + len as u64);
        let start = self.mapping.raw.as_mut_ptr();
        prefetch(
            start.wrapping_add(offset + PREFETCH_LEN),
            len.min(PREFETCH_LEN),
        );
        // SAFETY: `locate` checked that the range is inside the mapping, which is writable. No
        // other reference to it exists: `self` is borrowed mutably, readers of a segment borrow
        // only its whole batches, which are never written, and nothing borrows the cursor's bytes.
        fill(unsafe { slice::from_raw_parts_mut(start.add(offset), len) });
    }
}

/// Asks for cache lines that a later put will write. Releasing the writer's lock waits for every
/// store, so each put would otherwise wait for its own cache misses.
#[inline]
fn prefetch(start: *const u8, len: usize) {
    #[cfg(target_arch = "x86_64")]
    for offset in (0..len).step_by(64) {
        let line = start.wrapping_add(offset);
        // The intrinsic fetches only for reading, unless the whole build has the `prfchw` feature.
        // SAFETY: a prefetch accesses nothing and cannot fault, whatever the address. The x86-64
        // processors that lack this one take it as a no-op.
        unsafe { std::arch::asm!("prefetchw [{}]", in(reg) line, options(nostack, readonly)) };
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = (start, len);
}
