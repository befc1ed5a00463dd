//! Workers, on real file systems.

mod asynchronous;
#[cfg(unix)]
mod crashes;
mod dead_letters;
mod handling;
mod shutdown;

use std::thread;
use std::time::Duration;

use oplog_spool::inspect::DeadLetters;
use oplog_spool::{BoxError, Record, Spool, Worker};

use crate::common::*;

const SHORT_DELAY: Duration = Duration::from_millis(1);

fn create_worker(spool: &Spool) -> Worker {
    spool
        .worker("mailer")
        .unwrap()
        .backoff(SHORT_DELAY, SHORT_DELAY)
}

/// Runs `worker` for as long as `action` takes.
fn run_during(
    worker: &Worker,
    handler: impl Fn(Record<'_>) -> Result<(), BoxError> + Send + Sync,
    action: impl FnOnce(),
) {
    /// Keeps a failed assertion from waiting forever for the run.
    struct ShutdownGuard<'a>(&'a Worker);

    impl Drop for ShutdownGuard<'_> {
        fn drop(&mut self) {
            self.0.shutdown(Duration::ZERO);
        }
    }

    thread::scope(|scope| {
        scope.spawn(|| worker.run(handler).unwrap());
        let _guard = ShutdownGuard(worker);
        action();
    });
}

fn run_until_idle(
    worker: &Worker,
    handler: impl Fn(Record<'_>) -> Result<(), BoxError> + Send + Sync,
) {
    run_during(worker, handler, || {
        assert!(worker.wait_until_idle(TEST_TIMEOUT))
    });
}

fn fail_if(condition: bool) -> Result<(), BoxError> {
    if condition {
        Err("the mail server is down".into())
    } else {
        Ok(())
    }
}

fn list_letter_seqs(scratch: &Scratch) -> Vec<u64> {
    let letters = DeadLetters::open(&scratch.dir).unwrap().list().unwrap();
    letters.map(|letter| letter.unwrap().seqs.start).collect()
}
