//! Running the suspect of a crash while no other handler of the process runs.
//!
//! A crash interrupts the records of every worker. If they all ran together again, a poison record
//! would use up the attempts of the others.

use std::sync::atomic::Ordering::{Acquire, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

/// How long a suspect waits for other workers' running handlers.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(10);
/// How long it holds up other workers in all. Both limits keep a hung handler from stalling them.
const MAX_HOLD_TIME: Duration = Duration::from_mins(1);

/// When the one permit of the process was taken.
static ACQUIRED_AT: Mutex<Option<Instant>> = Mutex::new(None);
/// Whether `ACQUIRED_AT` is set, for the check before each attempt.
static IS_ACQUIRED: AtomicBool = AtomicBool::new(false);
static RUNNING_COUNTS: Mutex<Vec<Weak<AtomicUsize>>> = Mutex::new(Vec::new());

/// Counts one worker's running handlers, and decides whether another may start.
pub(super) struct Isolation {
    /// Written only under the scheduler's lock.
    running_count: Arc<AtomicUsize>,
    /// Set while this worker has the permit.
    acquired_at: Option<Instant>,
}

impl Isolation {
    pub fn new() -> Isolation {
        let running_count = Arc::default();
        let mut running_counts = RUNNING_COUNTS.lock();
        running_counts.retain(|count| count.strong_count() > 0);
        running_counts.push(Arc::downgrade(&running_count));
        Isolation {
            running_count,
            acquired_at: None,
        }
    }

    #[inline]
    pub fn count_running(&self) -> usize {
        self.running_count.load(Acquire)
    }

    #[inline]
    pub fn is_suspect_running(&self) -> bool {
        self.acquired_at.is_some() && self.count_running() > 0
    }

    /// Counts a handler as running, unless it has to wait.
    #[inline]
    pub fn try_start_handler(&mut self, is_suspect: bool) -> bool {
        let can_start = if is_suspect {
            self.count_running() == 0 && self.try_isolate()
        } else {
            self.release_permit();
            !IS_ACQUIRED.load(SeqCst) || !is_valid(*ACQUIRED_AT.lock())
        };
        if can_start {
            self.running_count.store(self.count_running() + 1, Release);
        }
        can_start
    }

    #[inline]
    pub fn end_handler(&mut self) {
        self.running_count.store(self.count_running() - 1, Release);
        self.release_permit();
    }

    #[inline]
    pub fn release_permit(&mut self) {
        if let Some(own) = self.acquired_at.take() {
            let mut acquired_at = ACQUIRED_AT.lock();
            acquired_at.take_if(|at| *at == own);
            IS_ACQUIRED.store(acquired_at.is_some(), SeqCst);
        }
    }

    fn try_isolate(&mut self) -> bool {
        let mut acquired_at = ACQUIRED_AT.lock();
        if !is_valid(*acquired_at) {
            self.acquired_at = Some(*acquired_at.insert(Instant::now()));
            IS_ACQUIRED.store(true, SeqCst);
        }
        let Some(own) = self.acquired_at else {
            return false;
        };
        let is_running = |count: Arc<AtomicUsize>| count.load(Acquire) > 0;
        own.elapsed() >= DRAIN_TIMEOUT
            || !RUNNING_COUNTS
                .lock()
                .iter()
                .filter_map(Weak::upgrade)
                .any(is_running)
    }
}

fn is_valid(acquired_at: Option<Instant>) -> bool {
    acquired_at.is_some_and(|at| at.elapsed() < MAX_HOLD_TIME)
}
