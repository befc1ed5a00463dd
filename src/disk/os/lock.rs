//! The exclusive lock on an open file or directory.

use std::{fs, io};

use fs2::FileExt;

/// Returns `false` if it is held through another descriptor.
pub fn try_lock(file: &fs::File) -> io::Result<bool> {
    match FileExt::try_lock_exclusive(file) {
        Ok(()) => Ok(true),
        Err(error) if error.raw_os_error() == fs2::lock_contended_error().raw_os_error() => {
            Ok(false)
        }
        Err(error) => Err(error),
    }
}

/// Closing is not enough: a forked child shares the descriptor, and would keep the lock.
pub fn unlock(file: &fs::File) {
    // It fails only for a descriptor that is not open.
    let _ = FileExt::unlock(file);
}
