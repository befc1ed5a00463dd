//! Stands in for `linux.rs` elsewhere. No space is reserved there, and a bad page cannot be found
//! without touching it, so nothing is mapped.

use std::fs::File;
use std::io;
use std::ops::Range;

use crate::disk::seam::Overwrites;

pub fn allocate(file: &File, range: Range<u64>) -> io::Result<()> {
    file.set_len(range.end)
}

pub fn overwrites(_: &File) -> Overwrites {
    Overwrites::MayNeedSpace
}

/// No file's overwrites depend on it here.
pub fn coarse_clock() -> u64 {
    0
}

pub fn evict(_: &File) {}

#[cfg(unix)]
pub fn overwrite_in_place(_: &File) {}

#[cfg(unix)]
pub fn file_id(
    at: std::os::fd::BorrowedFd<'_>,
    path: &std::path::Path,
) -> io::Result<crate::disk::seam::FileId> {
    let file = if path.as_os_str().is_empty() {
        rustix::fs::fstat(at)?
    } else {
        rustix::fs::statat(at, path, rustix::fs::AtFlags::empty())?
    };
    Ok(crate::disk::seam::FileId {
        device: file.st_dev as u64,
        inode: file.st_ino as u64,
    })
}

#[cfg(unix)]
pub fn announce_maps(_: &File) -> bool {
    false
}

#[cfg(unix)]
pub fn is_mapped_elsewhere(_: &File) -> io::Result<bool> {
    Ok(false)
}
