//! Letting an executor run its other tasks, from calls that seldom have to wait.

use std::cell::Cell;
use std::future::poll_fn;
use std::task::Poll;
use std::time::{Duration, Instant};

/// An executor may look at its timers and sockets only once in dozens of polls.
const TIME_SLICE: Duration = Duration::from_micros(50);

thread_local! {
    static YIELDED_AT: Cell<Option<Instant>> = const { Cell::new(None) };
}

/// Yields once if this thread has not done so for a while. Call it before anything is changed, so
/// that dropping the future here loses nothing.
pub(crate) async fn yield_if_due() {
    // The model checker chooses the order of tasks itself.
    if cfg!(shuttle) || YIELDED_AT.get().is_some_and(|at| at.elapsed() < TIME_SLICE) {
        return;
    }
    // Noted beforehand too, or a caller that polls each future only once would get nowhere.
    YIELDED_AT.set(Some(Instant::now()));
    let mut has_yielded = false;
    let yield_once = poll_fn(|context| {
        if std::mem::replace(&mut has_yielded, true) {
            return Poll::Ready(());
        }
        context.waker().wake_by_ref();
        Poll::Pending
    });
    yield_once.await;
    YIELDED_AT.set(Some(Instant::now()));
}
