//! Waking whatever runs the handlers.

use std::sync::Arc;
use std::task::Wake;

use event_listener::Event;
use futures_util::task::AtomicWaker;

/// It wakes one thread at a time, which wakes the next if there is more to do.
#[derive(Default)]
pub(super) struct Notifier {
    /// The idle threads of `run`.
    pub threads: Event,
    /// The task of `run_async`.
    pub task: AtomicWaker,
}

impl Notifier {
    pub fn notify_one(&self) {
        self.threads.notify(1);
        self.task.wake();
    }

    pub fn notify_all(&self) {
        self.threads.notify(usize::MAX);
        self.task.wake();
    }
}

impl Wake for Notifier {
    fn wake(self: Arc<Notifier>) {
        self.notify_one();
    }
}
