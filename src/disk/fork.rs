//! Telling a forked child from the process that opened something.
//!
//! A child shares its parent's maps, descriptors and locks, but has none of its threads. So
//! anything that it wrote, waited for or released would harm the parent or hang.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use crate::error::{Error, Result};

/// Rises in the child at each fork. Asking for the process ID would take longer than a put.
static FORKS: AtomicU64 = AtomicU64::new(0);

/// The process in which this value was made.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Process {
    forks: u64,
}

impl Process {
    pub fn current() -> Process {
        count_forks();
        Process {
            forks: FORKS.load(Relaxed),
        }
    }

    /// `false` in a forked child.
    #[inline]
    pub fn is_current(self) -> bool {
        self.forks == FORKS.load(Relaxed)
    }

    /// Call it before taking any lock, which a thread of the parent may have held at the fork.
    #[inline]
    pub fn check_current(self) -> Result<()> {
        if !self.is_current() {
            return Err(Error::Forked);
        }
        Ok(())
    }
}

#[cfg(unix)]
fn count_forks() {
    extern "C" fn in_child() {
        FORKS.fetch_add(1, Relaxed);
    }

    static REGISTER: std::sync::Once = std::sync::Once::new();
    REGISTER.call_once(|| {
        // SAFETY: the handler only adds to an atomic, which is allowed between a fork and an exec.
        let code = unsafe { libc::pthread_atfork(None, None, Some(in_child)) };
        assert_eq!(code, 0, "out of memory");
    });
}

#[cfg(not(unix))]
fn count_forks() {}
