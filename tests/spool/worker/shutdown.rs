//! Stopping a worker.

use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use oplog_spool::{Options, Record};
use parking_lot::Mutex;

use super::{create_worker, fail_if, run_during, run_until_idle};
use crate::common::*;

#[test]
fn shutdown_lets_running_handlers_finish_and_reports_the_rest() {
    let (_scratch, spool) = Scratch::spool(&Options::new(), 10);
    let worker = create_worker(&spool).concurrency(3);
    let (release, released) = mpsc::channel::<()>();
    let released = Mutex::new(released);
    let handler = |_: Record<'_>| fail_if(released.lock().recv().is_ok());
    run_during(&worker, handler, || {
        wait_until(|| worker.stats().running_handlers == 3);
        let report = worker.shutdown(Duration::from_millis(30));
        assert_eq!(
            (report.running_handlers, report.unfinished_records),
            (3, 10)
        );
        assert!(worker.stats().handler_time >= Duration::from_millis(30));
        assert!(spool.worker("mailer").is_err());

        drop(release);
        let report = worker.shutdown(TEST_TIMEOUT);
        assert_eq!((report.running_handlers, report.unfinished_records), (0, 7));
        assert_eq!(spool.depth(), 7);
    });
    let next_worker = create_worker(&spool);
    run_until_idle(&next_worker, |_| Ok(()));
    assert_eq!(
        (
            next_worker.stats().successes,
            next_worker.stats().interruptions
        ),
        (7, 0)
    );
}

#[test]
fn run_returns_once_the_spool_is_closed() {
    for record_count in [0, 10] {
        let (_scratch, spool) = Scratch::spool(&Options::new(), record_count);
        let worker = create_worker(&spool)
            .concurrency(2)
            .backoff(Duration::MAX, Duration::MAX);
        let runner = worker.clone();
        let run = thread::spawn(move || runner.run(|_| fail_if(true)));
        wait_until(|| worker.stats().retrying_records as u64 == record_count.min(2));
        spool.close().unwrap();
        wait_until(|| run.is_finished());
        run.join().unwrap().unwrap();
        assert_eq!(worker.wait_until_idle(TEST_TIMEOUT), record_count == 0);
    }
}

#[test]
fn shutdown_before_the_run_starts_no_handler() {
    let (_scratch, spool) = Scratch::spool(&Options::new(), 2);
    let worker = create_worker(&spool);
    assert_eq!(worker.shutdown(TEST_TIMEOUT).unfinished_records, 2);
    worker.run(|_| fail_if(false)).unwrap();
    assert_eq!(spool.consumer("mailer").unwrap().position(), 1);
}

#[test]
fn close_during_a_handler_counts_no_attempt() {
    let scratch = Scratch::closed(1);
    for round in 0..4 {
        let spool = scratch.open(&Options::new());
        let worker = create_worker(&spool).max_attempts(2);
        worker.run(|_| spool.close()).unwrap();
        assert_eq!(
            (worker.stats().successes, worker.stats().interruptions),
            (1, round.min(1))
        );
    }
}
