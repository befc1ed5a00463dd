//! Makes every sync of this process slower, as on a disk that has to flush. It needs Linux.
#![allow(unsafe_code, reason = "standing in for the C library's functions")]

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::Duration;

static DELAY_MILLIS: AtomicU64 = AtomicU64::new(0);

pub fn set_delay(millis: u64) {
    DELAY_MILLIS.store(millis, Relaxed);
}

fn delayed(call: libc::c_long, descriptor: libc::c_int) -> libc::c_int {
    let millis = DELAY_MILLIS.load(Relaxed);
    if millis > 0 {
        thread::sleep(Duration::from_millis(millis));
    }
    // SAFETY: both calls take only a descriptor.
    unsafe { libc::syscall(call, descriptor) as libc::c_int }
}

// The linker takes these two in place of the C library's.
#[unsafe(no_mangle)]
extern "C" fn fsync(descriptor: libc::c_int) -> libc::c_int {
    delayed(libc::SYS_fsync, descriptor)
}

#[unsafe(no_mangle)]
extern "C" fn fdatasync(descriptor: libc::c_int) -> libc::c_int {
    delayed(libc::SYS_fdatasync, descriptor)
}
