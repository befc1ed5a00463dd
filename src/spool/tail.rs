//! The segment that is being appended to: how its bytes get into the file.

use std::ops::Range;
use std::sync::Arc;

use super::pace::Route;
use super::segments::{Segment, Segments};
use super::space::{Growth, LAST_STEP};
use crate::disk::{File, FileId, LARGE_PAGE, Mode, Pages, Prefaulter, Reservation, WriteMap};
use crate::error::Result;
use crate::format::frame::{self, Codec, Kind};
use crate::format::segment::{self, SegmentName};
use crate::log::segment_files::SegmentFiles;

/// Positioned writes go out in pieces that stay in the processor's cache.
const PIECE_LEN: usize = 256 << 10;
const HEADER_END: u64 = segment::HEADER_LEN as u64;

const _: () = assert!(LAST_STEP.is_multiple_of(LARGE_PAGE));

/// A segment with the descriptor that wrote it. Only a sync through that one is sure to report a
/// lost write, so it stays open until the segment is synced.
pub(super) struct WrittenSegment {
    pub segment: Arc<Segment>,
    pub file: File,
    pub id: FileId,
}

pub(super) struct Tail {
    pub written: Arc<WrittenSegment>,
    codec: Codec,
    /// The end of the last batch.
    end: u64,
    reservation: Reservation,
    window: Option<Window>,
    has_large_pages: bool,
    /// Small pages have been made up to here.
    paged_to: u64,
    staging: Staging,
}

/// The mapped part of the file. Dropping each for the next keeps resident memory flat.
struct Window {
    map: Box<dyn WriteMap>,
    end: u64,
    is_prefaulted: bool,
}

impl Window {
    /// Maps at least the `needed` part of a file of `len` bytes, if the route is a mapped one.
    fn open(
        file: &File,
        route: Route,
        needed: Range<u64>,
        len: u64,
        prefaulter: &Prefaulter,
    ) -> Option<Window> {
        let (pages, end) = match route {
            Route::Deferred | Route::Positioned => return None,
            Route::SmallPages { .. } => (Pages::Existing, len),
            Route::Prefaulted { ahead } => {
                let last_whole_page = (needed.end + ahead) / LARGE_PAGE * LARGE_PAGE;
                (Pages::Prefaulted(prefaulter), last_whole_page.min(len))
            }
        };
        assert!(needed.end <= end, "the batch has room");
        let map = file.map_for_writing(needed.start..end, pages)?;
        Some(Window {
            map,
            end,
            is_prefaulted: route.is_prefaulted(),
        })
    }
}

impl Tail {
    /// Goes on with a segment whose file ends with a whole batch.
    pub fn resume(files: &SegmentFiles, segment: Arc<Segment>) -> Result<Tail> {
        let file = files.dir.open_file(segment.name, Mode::Write)?;
        let id = file.id()?;
        Ok(Tail::new(files, WrittenSegment { segment, file, id }))
    }

    /// Creates a segment with room for a batch, and adds it to the list.
    pub fn create(
        segments: &Segments,
        name: SegmentName,
        growth: &Growth,
        route: Route,
        prefaulter: &Prefaulter,
    ) -> Result<Tail> {
        let files = segments.files()?;
        let file = files.dir.open_file(name, Mode::Create)?;
        let prepare = || -> Result<_> {
            let (id, len) = (file.id()?, growth.apply(&file)?);
            let header = files.header(name).encode();
            // A positioned write would put a small page where the map wants a large one.
            let mut window = None;
            if route.is_prefaulted() && Reservation::of(&file).holds(&file) {
                window = Window::open(&file, route, 0..growth.needed.end, len, prefaulter);
            }
            match &mut window {
                Some(Window { map, .. }) => {
                    map.write(0, header.len(), &mut |out| out.copy_from_slice(&header));
                }
                None => file.write_at(&header, 0)?,
            }
            Ok((id, len, window))
        };
        let (id, len, window) = prepare().inspect_err(|_| files.dir.discard(name))?;
        let segment = segments.push(name, HEADER_END);
        let mut tail = Tail::new(&files, WrittenSegment { segment, file, id });
        segments.set_allocated(&tail.written.segment, len);
        tail.set_window(window);
        Ok(tail)
    }

    fn new(files: &SegmentFiles, written: WrittenSegment) -> Tail {
        Tail {
            codec: Codec::new(&files.header(written.segment.name)),
            end: written.segment.allocated(),
            reservation: Reservation::of(&written.file),
            written: Arc::new(written),
            window: None,
            has_large_pages: false,
            paged_to: 0,
            staging: Staging::default(),
        }
    }

    #[inline]
    pub fn segment(&self) -> &Arc<Segment> {
        &self.written.segment
    }

    #[inline]
    pub fn end(&self) -> u64 {
        self.end
    }

    /// The allocated bytes past the last batch.
    #[inline]
    pub fn room(&self) -> u64 {
        self.segment().allocated() - self.end
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.end == HEADER_END
    }

    /// Whether a writer that has slowed down should leave this segment for a new one. The large
    /// pages that it has here would stay in the cache, and be written whole at each sync.
    #[inline]
    pub fn is_too_coarse_for(&self, route: Route) -> bool {
        self.has_large_pages && !route.is_prefaulted() && !self.is_empty()
    }

    pub fn grow(&mut self, segments: &Segments, growth: &Growth) -> Result<()> {
        let len = growth.apply(&self.written.file)?;
        segments.set_allocated(self.segment(), len);
        Ok(())
    }

    /// Appends a batch whose frames take `size` bytes, for which there is room. After an error
    /// the file may hold part of it.
    #[inline]
    pub fn append(
        &mut self,
        records: &[&[u8]],
        first_seq: u64,
        size: u64,
        mut route: Route,
        prefaulter: &Prefaulter,
    ) -> Result<()> {
        // Without reserved space, a put must learn from its own write that the disk is full.
        if route != Route::Positioned && !self.reservation.holds(&self.written.file) {
            route = Route::Positioned;
        }
        if let Route::SmallPages { len } = route
            && self.paged_to < self.end + size
        {
            self.make_pages(self.end + size, len)?;
        }
        let is_mapped = self.map(self.end + size, route, prefaulter);
        let mut offset = self.end;
        for (index, body) in records.iter().enumerate() {
            let (seq, kind) = (
                first_seq + index as u64,
                Kind::in_batch(index, records.len()),
            );
            let len = frame::HEADER_LEN + body.len();
            let mut encode = |out: &mut [u8]| self.codec.encode(out, offset, seq, kind, body);
            match &mut self.window {
                Some(window) if is_mapped => window.map.write(offset, len, &mut encode),
                _ => encode(self.staging.next(&self.written.file, offset, len)?),
            }
            offset += len as u64;
        }
        debug_assert_eq!(offset, self.end + size);
        if route != Route::Deferred {
            self.staging.flush(&self.written.file)?;
            self.written.segment.set_readable(offset);
        }
        self.end = offset;
        Ok(())
    }

    /// Writes zeros from the last batch to past `end`. A write gets a cached page as long as itself,
    /// which one fault then maps. A fault alone makes the smallest page, at several times the cost.
    #[cold]
    fn make_pages(&mut self, end: u64, page_len: u64) -> Result<()> {
        let start = self.paged_to.max(self.end);
        let end = end
            .next_multiple_of(page_len)
            .min(self.segment().allocated());
        self.written.file.write_zeros(start..end, page_len)?;
        self.paged_to = end;
        Ok(())
    }

    /// Has the window reach `end`, and says whether the batch can go through it.
    #[inline]
    fn map(&mut self, end: u64, route: Route, prefaulter: &Prefaulter) -> bool {
        if matches!(route, Route::Deferred | Route::Positioned) {
            return false;
        }
        let will_do =
            |window: &Window| end <= window.end && window.is_prefaulted == route.is_prefaulted();
        if !self.window.as_ref().is_some_and(will_do) {
            let len = self.segment().allocated();
            self.set_window(Window::open(
                &self.written.file,
                route,
                self.end..end,
                len,
                prefaulter,
            ));
        }
        self.window.is_some()
    }

    fn set_window(&mut self, window: Option<Window>) {
        self.has_large_pages |= window.as_ref().is_some_and(|window| window.is_prefaulted);
        self.window = window;
    }

    /// Writes out the deferred batches.
    pub fn flush(&mut self) -> Result<()> {
        self.staging.flush(&self.written.file)?;
        self.segment().set_readable(self.end);
        Ok(())
    }

    /// Whether earlier batches are still only in memory.
    pub fn has_deferred(&self) -> bool {
        self.staging.len > 0 && self.staging.offset < self.end
    }

    /// After a failed append: forgets the batch, and says whether any of it may be in the file.
    pub fn abandon_batch(&mut self) -> bool {
        self.staging = Staging::default();
        // Writes go out in order, and a frame's header is never all zeros.
        let header = self.end..self.end + frame::HEADER_LEN as u64;
        let header = self.written.file.read(header);
        !header.is_ok_and(|header| header.iter().all(|&byte| byte == 0))
    }

    /// Gives back the space past the last batch, and whatever a failed append left in it.
    pub fn trim(&mut self, segments: &Segments) -> Result<()> {
        assert!(!self.has_deferred(), "deferred batches are written first");
        self.window = None;
        self.paged_to = 0;
        self.written.file.truncate(self.end)?;
        segments.set_allocated(self.segment(), self.end);
        Ok(())
    }
}

/// Bytes on their way to a positioned write.
#[derive(Default)]
struct Staging {
    /// Never shortened between writes, so that it is not zeroed again for each.
    buffer: Vec<u8>,
    len: usize,
    offset: u64,
}

impl Staging {
    /// Space for the `len` bytes at `offset`, which follow any that are staged.
    #[inline]
    fn next(&mut self, file: &File, offset: u64, len: usize) -> Result<&mut [u8]> {
        if self.len >= PIECE_LEN {
            self.flush(file)?;
        }
        if self.len == 0 {
            self.offset = offset;
        }
        let start = self.len;
        self.len += len;
        if self.buffer.len() < self.len {
            self.buffer.resize(self.len, 0);
        }
        Ok(&mut self.buffer[start..self.len])
    }

    #[inline]
    fn flush(&mut self, file: &File) -> Result<()> {
        if self.len > 0 {
            file.write_at(&self.buffer[..self.len], self.offset)?;
            self.len = 0;
            if self.buffer.len() > 4 * PIECE_LEN {
                self.buffer = Vec::new();
            }
        }
        Ok(())
    }
}
