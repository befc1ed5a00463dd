//! Locks, atomics and threads. Under `--cfg shuttle` they are the model checker's, which chooses
//! how the queue's threads interleave.

use std::ops::Deref;
use std::time::Instant;

use event_listener::EventListener;
#[cfg(shuttle)]
pub(crate) use shuttle::{sync::atomic, thread};
#[cfg(not(shuttle))]
pub(crate) use {parking_lot::Mutex, std::sync::atomic, std::thread};

/// Blocks until `listener` is notified, or returns `false` at the deadline.
#[cfg(not(shuttle))]
pub(super) fn block_on(listener: EventListener, deadline: Option<Instant>) -> bool {
    use event_listener::Listener;
    match deadline {
        Some(deadline) => listener.wait_deadline(deadline).is_some(),
        None => {
            listener.wait();
            true
        }
    }
}

/// In the model no timeout runs out, so a lost wake-up shows as a deadlock.
#[cfg(shuttle)]
pub(super) fn block_on(listener: EventListener, _deadline: Option<Instant>) -> bool {
    shuttle::future::block_on(listener);
    true
}

/// The model checker's mutex, with the interface of `parking_lot`'s.
#[cfg(shuttle)]
#[derive(Default)]
pub(crate) struct Mutex<T>(shuttle::sync::Mutex<T>);

#[cfg(shuttle)]
impl<T> Mutex<T> {
    pub fn new(value: T) -> Mutex<T> {
        Mutex(shuttle::sync::Mutex::new(value))
    }

    pub fn lock(&self) -> shuttle::sync::MutexGuard<'_, T> {
        self.0.lock().expect("a panic ends the run")
    }
}

/// Keeps a value in cache lines of its own, so that a producer and a consumer do not contend.
#[derive(Default)]
#[repr(align(128))]
pub(crate) struct CachePadded<T>(pub T);

impl<T> Deref for CachePadded<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        &self.0
    }
}
