//! An open file, whose errors name it.

use std::io::{self, ErrorKind};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::time::SystemTime;

use super::mapping::LARGE_PAGE;
use super::seam::{FileHandle, FileId, Pages, WriteMap};
use crate::error::{Context, Result};

/// How much a copy or a search reads at a time, so that it stays in the processor's cache.
const CHUNK_LEN: u64 = 256 << 10;

pub(crate) struct File {
    handle: Box<dyn FileHandle>,
    path: PathBuf,
}

impl File {
    pub(super) fn new(handle: Box<dyn FileHandle>, path: PathBuf) -> File {
        File { handle, path }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub(super) fn handle(&self) -> &dyn FileHandle {
        &*self.handle
    }

    pub fn id(&self) -> Result<FileId> {
        self.handle.id().context("identify", &self.path)
    }

    pub fn len(&self) -> Result<u64> {
        self.handle.len().context("measure", &self.path)
    }

    /// Reads a range, or as much of it as the file has.
    pub fn read(&self, range: Range<u64>) -> Result<Vec<u8>> {
        let mut bytes = vec![0; (range.end - range.start) as usize];
        let len = self.read_at(&mut bytes, range.start)?;
        bytes.truncate(len);
        Ok(bytes)
    }

    /// Fills `buf` unless the file ends first, and returns how much it read.
    pub fn read_at(&self, buf: &mut [u8], offset: u64) -> Result<usize> {
        transfer(buf.len(), |done| {
            self.handle.read_at(&mut buf[done..], offset + done as u64)
        })
        .context("read", &self.path)
    }

    pub fn write_at(&self, buf: &[u8], offset: u64) -> Result<()> {
        transfer(buf.len(), |done| {
            match self.handle.write_at(&buf[done..], offset + done as u64)? {
                0 => Err(ErrorKind::WriteZero.into()),
                len => Ok(len),
            }
        })
        .map(drop)
        .context("write", &self.path)
    }

    /// Fills a range with zeros, with one write for each stretch between multiples of `piece_len`.
    pub fn write_zeros(&self, range: Range<u64>, piece_len: u64) -> Result<()> {
        // Never written to, so it takes no memory.
        static ZEROS: LazyLock<Vec<u8>> = LazyLock::new(|| vec![0; LARGE_PAGE as usize]);
        let mut offset = range.start;
        while offset < range.end {
            let end = range.end.min((offset + 1).next_multiple_of(piece_len));
            self.write_at(&ZEROS[..(end - offset) as usize], offset)?;
            offset = end;
        }
        Ok(())
    }

    /// Writes a range of `source`, or as much of it as there is, to the same place in this file.
    pub fn copy_from(&self, source: &File, range: Range<u64>) -> Result<()> {
        for start in range.clone().step_by(CHUNK_LEN as usize) {
            let bytes = source.read(start..range.end.min(start + CHUNK_LEN))?;
            self.write_at(&bytes, start)?;
        }
        Ok(())
    }

    /// The distance from `offset` to the end of the last byte that is not zero.
    pub fn written_past(&self, offset: u64) -> Result<u64> {
        let mut end = self.len()?;
        while end > offset {
            let start = end.saturating_sub(CHUNK_LEN).max(offset);
            let bytes = self.read(start..end)?;
            // The fold has no early exit, so it is vectorised.
            if bytes.iter().fold(0, |any, byte| any | byte) != 0 {
                let zeros = bytes.iter().rev().take_while(|&&byte| byte == 0).count();
                return Ok(start + (bytes.len() - zeros) as u64 - offset);
            }
            end = start;
        }
        Ok(0)
    }

    /// Gives disk space to a range that ends where the file does, or later.
    pub fn reserve(&self, range: Range<u64>) -> Result<()> {
        self.handle.allocate(range).context("extend", &self.path)
    }

    /// Grows the file from the length `range.start` to `range.end`, reserving the space where the
    /// file system can. After an error it has given back whatever part it got.
    pub fn grow(&self, range: Range<u64>) -> Result<()> {
        let grown = self.reserve(range.clone());
        if grown.is_err() {
            self.truncate(range.start)?;
        }
        grown
    }

    pub fn truncate(&self, len: u64) -> Result<()> {
        self.handle.truncate(len).context("truncate", &self.path)
    }

    #[track_caller]
    pub fn sync(&self) -> Result<()> {
        self.handle.sync().context("sync", &self.path)
    }

    /// Store through the map only while the file's [`Reservation`](super::Reservation) holds.
    pub fn map_for_writing(&self, range: Range<u64>, pages: Pages) -> Option<Box<dyn WriteMap>> {
        self.handle.map_for_writing(range, pages)
    }

    /// The times are only hints, which not every system keeps.
    pub fn created(&self) -> Option<SystemTime> {
        self.handle.as_os_file()?.metadata().ok()?.created().ok()
    }

    pub fn modified(&self) -> Option<SystemTime> {
        self.handle.as_os_file()?.metadata().ok()?.modified().ok()
    }

    pub fn set_modified(&self, time: SystemTime) {
        if let Some(Err(error)) = self.handle.as_os_file().map(|file| file.set_modified(time)) {
            tracing::debug!(%error, file = ?self.path, "cannot set a file's time");
        }
    }

    pub fn evict(&self) {
        self.handle.evict();
    }
}

/// Repeats a partial read or write until `len` bytes have moved, or it moves none.
fn transfer(len: usize, mut step: impl FnMut(usize) -> io::Result<usize>) -> io::Result<usize> {
    let mut done = 0;
    while done < len {
        match step(done) {
            Ok(0) => break,
            Ok(moved) => done += moved,
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
    Ok(done)
}
