//! A file of the real file system.

use std::ops::Range;
use std::{fs, io};

use super::system;
use crate::disk::seam::{FileHandle, FileId, Overwrites, Pages, WriteMap};
use crate::disk::write_map::OsWriteMap;

impl FileHandle for fs::File {
    #[cfg(unix)]
    fn id(&self) -> io::Result<FileId> {
        system::file_id(std::os::fd::AsFd::as_fd(self), "".as_ref())
    }

    #[cfg(windows)]
    fn id(&self) -> io::Result<FileId> {
        Ok(FileId::default())
    }

    fn len(&self) -> io::Result<u64> {
        Ok(self.metadata()?.len())
    }

    fn read_at(&self, buf: &mut [u8], offset: u64) -> io::Result<usize> {
        #[cfg(unix)]
        return std::os::unix::fs::FileExt::read_at(self, buf, offset);
        #[cfg(windows)]
        return std::os::windows::fs::FileExt::seek_read(self, buf, offset);
    }

    fn write_at(&self, buf: &[u8], offset: u64) -> io::Result<usize> {
        #[cfg(unix)]
        return std::os::unix::fs::FileExt::write_at(self, buf, offset);
        #[cfg(windows)]
        return std::os::windows::fs::FileExt::seek_write(self, buf, offset);
    }

    fn allocate(&self, range: Range<u64>) -> io::Result<()> {
        system::allocate(self, range)
    }

    fn truncate(&self, len: u64) -> io::Result<()> {
        self.set_len(len)
    }

    fn sync(&self) -> io::Result<()> {
        self.sync_data()
    }

    fn overwrites(&self) -> Overwrites {
        system::overwrites(self)
    }

    #[cfg(unix)]
    fn free_space(&self) -> io::Result<u64> {
        let disk = rustix::fs::fstatvfs(self)?;
        Ok(disk.f_bavail.saturating_mul(disk.f_frsize))
    }

    /// Only a file that may be mapped is asked, and on Windows none is.
    #[cfg(windows)]
    fn free_space(&self) -> io::Result<u64> {
        Err(io::ErrorKind::Unsupported.into())
    }

    fn map_for_writing(&self, range: Range<u64>, pages: Pages) -> Option<Box<dyn WriteMap>> {
        Some(Box::new(OsWriteMap::new(self, range, pages)?))
    }

    fn as_os_file(&self) -> Option<&fs::File> {
        Some(self)
    }

    fn evict(&self) {
        system::evict(self);
    }
}
