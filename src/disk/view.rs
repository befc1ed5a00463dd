//! Immutable bytes of a file, mapped or copied, that are cheap to share.

use std::ops::Range;
use std::sync::Arc;

use super::dir::Dir;
use super::file::File;
use super::mapping::{LARGE_PAGE, SMALLEST_PAGE};
use super::read_map::{MapPermit, ReadMap};
use crate::error::Result;

/// How much one mapping spans. Dropping it is what keeps resident memory flat.
const MAPPING_LEN: u64 = 4 * LARGE_PAGE;
/// How far a copy reads ahead, so that it is still in the processor's cache when it is used.
const COPY_LEN: u64 = 256 << 10;

/// How a view gets at a file's bytes.
#[derive(Clone)]
pub(crate) struct Access(Option<MapPermit>);

impl Access {
    /// Positioned reads, which are safe whatever happens to the file.
    pub const COPY: Access = Access(None);

    /// Maps, where the system has safe ones. The caller must hold the directory's lock, and load
    /// only bytes that belong to whole batches.
    pub fn mapping(dir: &Dir) -> Access {
        Access(MapPermit::new(dir))
    }
}

enum Backing {
    Mapped(ReadMap),
    Copied { bytes: Vec<u8>, offset: u64 },
}

#[derive(Clone, Default)]
pub(crate) struct View {
    backing: Option<Arc<Backing>>,
    range: Range<u64>,
}

impl View {
    /// Bytes that come from no file, placed at offset 0.
    pub fn from_vec(bytes: Vec<u8>) -> View {
        View {
            range: 0..bytes.len() as u64,
            backing: Some(Arc::new(Backing::Copied { bytes, offset: 0 })),
        }
    }

    /// The bytes from `offset` to the end of the view; none if `offset` is outside it.
    #[inline]
    pub fn bytes_from(&self, offset: u64) -> &[u8] {
        let end = self.range.end;
        match self.backing.as_deref() {
            Some(Backing::Mapped(map)) if self.range.contains(&offset) => map.bytes(offset..end),
            Some(Backing::Copied { bytes, offset: at }) if self.range.contains(&offset) => {
                &bytes[(offset - at) as usize..(end - at) as usize]
            }
            _ => &[],
        }
    }

    /// Moves the view over `needed`, and on towards `ahead` as far as is cheap. It falls short
    /// only if the file does. Clones of the view keep their bytes.
    pub fn load(
        &mut self,
        file: &File,
        access: &Access,
        needed: Range<u64>,
        ahead: u64,
    ) -> Result<()> {
        // When mapping fails, a positioned read finds the true end of the file or the true error.
        if let Access(Some(permit)) = access
            && self.map(file, permit, needed.clone(), ahead).is_some()
        {
            return Ok(());
        }
        let end = ahead.min(needed.start + COPY_LEN).max(needed.end);
        self.copy(file, needed.start..end)
    }

    fn map(
        &mut self,
        file: &File,
        permit: &MapPermit,
        needed: Range<u64>,
        ahead: u64,
    ) -> Option<()> {
        let Range { start, end } = needed;
        if !matches!(self.backing.as_deref(), Some(Backing::Mapped(map)) if map.covers(&needed)) {
            let map = ReadMap::new(file, permit, start..mapping_end(start).max(end))?;
            *self = View {
                backing: Some(Arc::new(Backing::Mapped(map))),
                range: 0..0,
            };
        }
        let Some(Backing::Mapped(map)) = self.backing.as_deref() else {
            return None;
        };
        let end = ahead.min(map.end()).max(end);
        // A reader that follows the writer makes no system call until it needs a new page.
        let (mut first, mut populated) = (start, start);
        if !self.range.is_empty() && (self.range.start..=self.range.end).contains(&start) {
            first = self.range.start;
            populated = self.range.end.next_multiple_of(SMALLEST_PAGE);
        }
        if populated < end && !map.populate(populated..end) {
            return None;
        }
        self.range = first..end;
        Some(())
    }

    fn copy(&mut self, file: &File, range: Range<u64>) -> Result<()> {
        let len = (range.end - range.start) as usize;
        let mut bytes = match std::mem::take(self).backing.and_then(Arc::into_inner) {
            Some(Backing::Copied { bytes, .. }) if bytes.len() as u64 <= COPY_LEN => bytes,
            _ => Vec::new(),
        };
        bytes.resize(len, 0);
        let (offset, len) = (range.start, file.read_at(&mut bytes, range.start)?);
        self.range = offset..offset + len as u64;
        self.backing = Some(Arc::new(Backing::Copied { bytes, offset }));
        Ok(())
    }
}

fn mapping_end(start: u64) -> u64 {
    start / LARGE_PAGE * LARGE_PAGE + MAPPING_LEN
}
