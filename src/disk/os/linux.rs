//! What Linux offers beyond the standard library.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::path::Path;

use rustix::fs::{self, Advice, AtFlags, FallocateFlags, IFlags, StatxFlags};
use rustix::io::{Errno, retry_on_intr};
use rustix::time::{ClockId, clock_gettime};

use crate::disk::seam::{FileId, Overwrites};

const EXT4: u32 = 0xEF53;
const XFS: u32 = 0x5846_5342;
const TMPFS: u32 = 0x0102_1994;
const BTRFS: u32 = 0x9123_683E;

/// `EXTENTS_FL`. The ext4 driver also mounts ext2 and ext3, whose files cannot reserve space.
const HAS_EXTENTS: u32 = 0x0008_0000;

fn file_system(file: &File) -> Option<u32> {
    Some(fs::fstatfs(file).ok()?.f_type as u32)
}

pub fn allocate(file: &File, range: Range<u64>) -> io::Result<()> {
    let len = range.end - range.start;
    match retry_on_intr(|| fs::fallocate(file, FallocateFlags::empty(), range.start, len)) {
        Err(Errno::OPNOTSUPP | Errno::NOSYS) if overwrites(file) == Overwrites::MayNeedSpace => {
            file.set_len(range.end)
        }
        result => Ok(result?),
    }
}

pub fn overwrites(file: &File) -> Overwrites {
    let has_extents =
        || fs::ioctl_getflags(file).is_ok_and(|flags| flags.bits() & HAS_EXTENTS != 0);
    match file_system(file) {
        Some(TMPFS) => Overwrites::NeedNoSpace,
        Some(EXT4) if has_extents() => Overwrites::NeedNoSpace,
        Some(XFS) => Overwrites::NeedSpaceIfShared,
        _ => Overwrites::MayNeedSpace,
    }
}

/// Nanoseconds on a clock that moves every 1 to 10 ms, and takes a few nanoseconds to read.
#[inline]
pub fn coarse_clock() -> u64 {
    let now = clock_gettime(ClockId::MonotonicCoarse);
    now.tv_sec as u64 * 1_000_000_000 + now.tv_nsec as u64
}

/// Turns off copy-on-write for an empty file on btrfs, so that overwriting it needs no free space.
pub fn overwrite_in_place(file: &File) {
    if file_system(file) == Some(BTRFS) {
        // Compression, which a file may inherit, excludes NOCOW.
        let flags = fs::ioctl_getflags(file).map(|flags| flags - IFlags::COMPRESSED);
        if let Err(error) = flags.and_then(|flags| fs::ioctl_setflags(file, flags | IFlags::NOCOW))
        {
            tracing::warn!(%error, "cannot set NOCOW: advancing may need free space");
        }
    }
}

pub fn evict(file: &File) {
    // Only a hint.
    let _ = fs::fadvise(file, 0, None, Advice::DontNeed);
}

/// Identifies the file at `path` from the directory `at`, or with an empty path, `at` itself.
pub fn file_id(at: BorrowedFd<'_>, path: &Path) -> io::Result<FileId> {
    // Asking for the file's times too would make its next write update them, which slows a commit.
    let (device, inode) = match fs::statx(at, path, AtFlags::EMPTY_PATH, StatxFlags::INO) {
        Ok(file) => (
            fs::makedev(file.stx_dev_major, file.stx_dev_minor),
            file.stx_ino,
        ),
        Err(Errno::NOSYS) => {
            let file = fs::statat(at, path, AtFlags::EMPTY_PATH)?;
            (file.st_dev, file.st_ino)
        }
        Err(error) => return Err(error.into()),
    };
    Ok(FileId { device, inode })
}

/// The announcement is a shared range lock on the open directory. That kind of lock is independent
/// of the directory's exclusive one, and lasts until the descriptor is closed.
pub fn announce_maps(dir: &File) -> bool {
    range_lock(dir, libc::F_OFD_SETLK, libc::F_RDLCK).is_ok()
}

pub fn is_mapped_elsewhere(dir: &File) -> io::Result<bool> {
    match range_lock(dir, libc::F_OFD_GETLK, libc::F_WRLCK) {
        Ok(in_the_way) => Ok(in_the_way != libc::F_UNLCK),
        // Then nobody could have announced any.
        Err(error) if error.kind() == io::ErrorKind::InvalidInput => Ok(false),
        Err(error) => Err(error),
    }
}

/// Sets or tests a lock on the whole of `file`, and returns the kind that the kernel answers with.
fn range_lock(file: &File, command: libc::c_int, kind: libc::c_int) -> io::Result<libc::c_int> {
    // SAFETY: `flock` holds only integers. Zeros in it mean the whole file, and no process ID.
    let mut lock: libc::flock = unsafe { std::mem::zeroed() };
    lock.l_type = kind as libc::c_short;
    // SAFETY: the descriptor is open, and both commands take a pointer to one `flock`.
    if unsafe { libc::fcntl(file.as_raw_fd(), command, &raw mut lock) } == -1 {
        return Err(io::Error::last_os_error());
    }
    Ok(lock.l_type.into())
}
