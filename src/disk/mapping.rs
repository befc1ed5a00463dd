//! A mapped range of a file, before anything is read or written through it.

use std::io;
use std::ops::Range;

use memmap2::{MmapOptions, MmapRaw};

/// No system has smaller pages.
pub(crate) const SMALLEST_PAGE: u64 = 4096;
/// The size of a large page. The kernel uses them only for mappings that are aligned to it.
pub(crate) const LARGE_PAGE: u64 = 2 << 20;

/// What a fault in a mapping brings in.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum PageSize {
    /// The page that the file has in the cache already, or else the smallest.
    Existing,
    KernelsChoice,
    Huge,
}

pub(super) struct Mapping {
    pub raw: MmapRaw,
    /// The part of the file that is mapped.
    range: Range<u64>,
}

impl Mapping {
    pub fn new(
        range: Range<u64>,
        map: impl Fn(&MmapOptions) -> io::Result<MmapRaw>,
    ) -> Option<Mapping> {
        let range = range.start / LARGE_PAGE * LARGE_PAGE..range.end;
        let len = usize::try_from(range.end - range.start).ok()?;
        let raw = map(MmapOptions::new().offset(range.start).len(len)).ok()?;
        Some(Mapping { raw, range })
    }

    pub fn end(&self) -> u64 {
        self.range.end
    }

    #[inline]
    pub fn covers(&self, range: &Range<u64>) -> bool {
        self.range.start <= range.start && range.start <= range.end && range.end <= self.range.end
    }

    /// The offset and length in memory of a range of the file, which must be mapped.
    #[inline]
    pub fn locate(&self, range: Range<u64>) -> (usize, usize) {
        assert!(self.covers(&range), "access outside the mapping");
        let offset = range.start - self.range.start;
        (offset as usize, (range.end - range.start) as usize)
    }
}

// A kernel that refuses this advice is merely slower.
#[cfg(target_os = "linux")]
impl Mapping {
    pub fn ask_for(&self, size: PageSize) {
        use memmap2::Advice::{HugePage, NoHugePage, Normal, Random};
        // Without `Random` a fault reads ahead, into pages of the kernel's own choice of size.
        let advice: &[_] = match size {
            PageSize::Existing => &[Random],
            PageSize::KernelsChoice => &[NoHugePage, Normal],
            PageSize::Huge => &[Random, HugePage],
        };
        for &advice in advice {
            let _ = self.raw.advise(advice);
        }
    }

    /// Takes the faults that writing to `range` would.
    pub fn populate(&self, range: Range<u64>) {
        let (offset, len) = self.locate(range);
        let advice = memmap2::Advice::PopulateWrite;
        let _ = self.raw.advise_range(advice, offset, len);
    }
}

#[cfg(not(target_os = "linux"))]
impl Mapping {
    pub fn ask_for(&self, _: PageSize) {}

    pub fn populate(&self, _: Range<u64>) {}
}
