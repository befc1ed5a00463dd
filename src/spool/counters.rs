//! The totals behind [`Stats`](crate::Stats).

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use crate::error::Error;

#[derive(Default)]
pub(super) struct Counter(AtomicU64);

impl Counter {
    pub fn add(&self, amount: u64) {
        self.0.fetch_add(amount, Relaxed);
    }

    pub fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }
}

#[derive(Default)]
pub(super) struct Counters {
    pub records_read: Counter,
    pub syncs: Counter,
    pub sync_nanos: Counter,
    pub put_errors: Counter,
    pub full_puts: Counter,
    pub waiting_puts: Counter,
    pub read_errors: Counter,
    pub advance_errors: Counter,
    pub sync_errors: Counter,
    pub upkeep_errors: Counter,
    /// It orders nothing, so the model checker need not see it.
    pub last_error: parking_lot::Mutex<Option<String>>,
}

#[derive(Clone, Copy)]
pub(super) enum Operation {
    Put,
    Read,
    Advance,
    Sync,
    Upkeep,
}

impl Counters {
    #[cold]
    pub fn count_error(&self, operation: Operation, error: &Error) {
        if matches!(error, Error::Closed) {
            return;
        }
        let counter = match operation {
            Operation::Put => &self.put_errors,
            Operation::Read => &self.read_errors,
            Operation::Advance => &self.advance_errors,
            Operation::Sync => &self.sync_errors,
            Operation::Upkeep => &self.upkeep_errors,
        };
        counter.add(1);
        // A forked child must take no lock.
        if !matches!(error, Error::Forked) {
            let message = error.to_string();
            *self.last_error.lock() = Some(message);
        }
    }
}

/// Counts a put in `waiting_puts` while it waits for room. If it is dropped before
/// [`WaitingPut::finish`], as by a future's timeout, the put counts as failed for lack of room.
pub(super) struct WaitingPut<'a> {
    counters: &'a Counters,
    is_finished: bool,
}

impl WaitingPut<'_> {
    pub fn start(counters: &Counters) -> WaitingPut<'_> {
        counters.waiting_puts.add(1);
        WaitingPut {
            counters,
            is_finished: false,
        }
    }

    pub fn finish(mut self) {
        self.is_finished = true;
    }
}

impl Drop for WaitingPut<'_> {
    fn drop(&mut self) {
        self.counters.waiting_puts.0.fetch_sub(1, Relaxed);
        if !self.is_finished {
            self.counters.put_errors.add(1);
            self.counters.full_puts.add(1);
        }
    }
}
