//! Waking threads and tasks, at no cost while none waits.

use std::time::Duration;

use event_listener::{Event, EventListener};

use super::deadline::Deadline;
use super::primitives::atomic::Ordering::SeqCst;
use super::primitives::atomic::{AtomicBool, fence};
use super::primitives::block_on;
use crate::error::{Error, Result};

/// Nothing announces the space that another program frees, so a wait for room looks this often.
pub(crate) const DISK_RETRY: Duration = Duration::from_millis(100);

/// Tells waiters that a condition may have changed.
#[derive(Default)]
pub(crate) struct Signal {
    event: Event,
    awaited: AtomicBool,
}

impl Signal {
    /// For a condition in `SeqCst` atomics or under a lock: then either the waiter sees the change,
    /// or this sees the waiter.
    #[inline]
    pub fn notify(&self) {
        if self.awaited.load(SeqCst) && self.awaited.swap(false, SeqCst) {
            self.event.notify(usize::MAX);
        }
    }

    /// For a condition that is published with weaker ordering.
    pub fn notify_fenced(&self) {
        fence(SeqCst);
        self.notify();
    }

    fn listen(&self) -> EventListener {
        let listener = self.event.listen();
        self.awaited.store(true, SeqCst);
        fence(SeqCst);
        listener
    }

    /// Blocks until `check` gives a value, or returns `None` at the deadline.
    pub fn wait<T>(&self, deadline: Deadline, mut check: impl FnMut() -> Option<T>) -> Option<T> {
        loop {
            if let Some(value) = check() {
                return Some(value);
            }
            let listener = self.listen();
            if let Some(value) = check() {
                return Some(value);
            }
            if !block_on(listener, deadline.0) {
                return None;
            }
        }
    }

    /// Blocks until `condition` holds.
    pub fn wait_until(&self, condition: impl Fn() -> bool) {
        self.wait(Deadline::NEVER, || condition().then_some(()));
    }

    /// Repeats `attempt` while it finds no room, for up to `timeout`.
    pub fn retry_while_full<T>(
        &self,
        timeout: Duration,
        mut attempt: impl FnMut() -> Result<T>,
    ) -> Result<T> {
        let deadline = Deadline::after(timeout);
        loop {
            let pause = deadline.min(Deadline::after(DISK_RETRY));
            let ended = self.wait(pause, || match attempt() {
                Err(Error::Full { .. }) if !deadline.has_passed() => None,
                result => Some(result),
            });
            if let Some(result) = ended {
                return result;
            }
        }
    }

    /// Like [`Signal::wait`], on any runtime.
    pub async fn wait_async<T>(&self, mut check: impl FnMut() -> Option<T>) -> T {
        loop {
            if let Some(value) = check() {
                return value;
            }
            let listener = self.listen();
            if let Some(value) = check() {
                return value;
            }
            listener.await;
        }
    }
}

/// Tells one background thread that it may have work. It is remembered until the thread next waits.
#[derive(Default)]
pub(crate) struct Wakeup {
    is_pending: AtomicBool,
    signal: Signal,
}

impl Wakeup {
    pub fn wake(&self) {
        self.is_pending.store(true, SeqCst);
        self.signal.notify();
    }

    pub fn wait(&self, deadline: Deadline) {
        let take_pending = || self.is_pending.swap(false, SeqCst).then_some(());
        self.signal.wait(deadline, take_pending);
    }
}
