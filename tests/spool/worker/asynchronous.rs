//! `run_async`, on a runtime with one thread.

use std::future::pending;
use std::sync::Arc;
use std::time::Duration;

use oplog_spool::{Options, OwnedRecord};
use tokio::sync::Barrier;
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use super::{create_worker, fail_if, list_letter_seqs};
use crate::common::*;

#[tokio::test]
async fn handlers_run_concurrently_and_panics_are_failures() {
    let (scratch, spool) = Scratch::spool(&Options::new(), 0);
    let worker = create_worker(&spool).concurrency(100).max_attempts(2);
    let (runner, barrier) = (worker.clone(), Arc::new(Barrier::new(100)));
    let handler = move |record: OwnedRecord| {
        assert_ne!(record.seq(), 1001, "before the future");
        let barrier = barrier.clone();
        async move {
            assert_ne!(record.seq(), 1002, "in the future");
            barrier.wait().await;
            fail_if(false)
        }
    };
    let run = tokio::spawn(async move { runner.run_async(handler).await });
    tokio::task::yield_now().await;
    put_each(&spool, 1..1003);
    let waiter = worker.clone();
    assert!(
        spawn_blocking(move || waiter.wait_until_idle(TEST_TIMEOUT))
            .await
            .unwrap()
    );
    spool.close().unwrap();
    run.await.unwrap().unwrap();
    assert_eq!(
        (worker.stats().successes, worker.stats().failures),
        (1000, 4)
    );
    let mut letter_seqs = list_letter_seqs(&scratch);
    letter_seqs.sort_unstable();
    assert_eq!(letter_seqs, [1001, 1002]);
}

#[tokio::test]
async fn dropped_run_counts_no_attempt() {
    let (scratch, spool) = Scratch::spool(&Options::new(), 5);
    for _ in 0..4 {
        let worker = create_worker(&spool).concurrency(2).max_attempts(1);
        let run = worker.run_async(|_| pending::<Result<(), &str>>());
        timeout(Duration::from_millis(5), run).await.unwrap_err();
        let report = worker.shutdown(TEST_TIMEOUT);
        assert_eq!((report.running_handlers, report.unfinished_records), (0, 5));
        assert_eq!(worker.stats().interruptions, 0);
    }
    assert!(list_letter_seqs(&scratch).is_empty());
}

#[tokio::test]
async fn handler_that_never_waits_lets_other_tasks_run() {
    let (_scratch, spool) = Scratch::spool(&Options::new(), 2000);
    let worker = create_worker(&spool);
    let stopper = worker.clone();
    tokio::spawn(async move { stopper.shutdown(Duration::ZERO) });
    let run = timeout(TEST_TIMEOUT, worker.run_async(async |_| fail_if(false)));
    run.await.unwrap().unwrap();
    assert!((1..2000).contains(&worker.stats().successes));
}
