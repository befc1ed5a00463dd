//! Order, retries, concurrency and metrics.

use std::sync::Barrier;
use std::time::{Duration, Instant};

use oplog_spool::prometheus::{Registry, TextEncoder};
use oplog_spool::{Error, Options};
use parking_lot::Mutex;

use super::{create_worker, fail_if, list_letter_seqs, run_during, run_until_idle};
use crate::common::*;

#[test]
fn default_worker_keeps_order_and_never_gives_up() {
    let (scratch, spool) = Scratch::spool(&small_segments(), 600);
    let (worker, calls) = (create_worker(&spool), Mutex::new(Vec::new()));
    run_until_idle(&worker, |handled| {
        assert_eq!(handled.bytes(), record(handled.seq()));
        let mut calls = calls.lock();
        calls.push(handled.seq());
        fail_if(handled.seq() == 2 && calls.len() <= 50)
    });
    assert_eq!(
        *calls.lock(),
        [vec![1], vec![2; 50], (3..=600).collect()].concat()
    );
    let stats = worker.stats();
    assert_eq!(
        (stats.successes, stats.failures, spool.depth()),
        (600, 49, 0)
    );
    assert_eq!(stats.last_error.as_deref(), Some("the mail server is down"));
    assert!(list_letter_seqs(&scratch).is_empty());
}

#[test]
fn retry_delay_doubles() {
    let (_scratch, spool) = Scratch::spool(&Options::new(), 1);
    let worker = create_worker(&spool)
        .backoff(Duration::from_millis(20), Duration::MAX)
        .max_attempts(4);
    let times = Mutex::new(Vec::new());
    run_until_idle(&worker, |_| {
        times.lock().push(Instant::now());
        fail_if(true)
    });
    let times = times.into_inner();
    assert_eq!(times.len(), 4);
    for (&[earlier, later], expected) in times.array_windows().zip([20, 40, 80]) {
        assert!(later - earlier >= Duration::from_millis(expected));
    }
}

#[test]
fn idle_worker_runs_new_records_concurrently() {
    let (_scratch, spool) = Scratch::spool(&Options::new(), 0);
    let (worker, barrier) = (create_worker(&spool).concurrency(8), Barrier::new(8));
    let handler = |_: oplog_spool::Record<'_>| {
        barrier.wait();
        fail_if(worker.stats().running_handlers > 8)
    };
    run_during(&worker, handler, || {
        for first_seq in (1..800).step_by(8) {
            put_each(&spool, first_seq..first_seq + 8);
            assert!(worker.wait_until_idle(TEST_TIMEOUT));
        }
    });
    assert_eq!(
        (worker.stats().successes, worker.stats().failures),
        (800, 0)
    );
}

#[test]
fn records_behind_a_failing_one_are_not_repeated_after_a_restart() {
    let scratch = Scratch::new();
    for round in 0..3 {
        let spool = scratch.open(&manual_sync());
        put_each(&spool, round * 300 + 1..round * 300 + 301);
        let worker = create_worker(&spool).concurrency(4);
        let is_stuck = |seq| round < 2 && [2, 100].contains(&seq);
        run_during(
            &worker,
            |record| fail_if(is_stuck(record.seq())),
            || {
                wait_until(|| worker.stats().unfinished_records == [2, 2, 0][round as usize]);
            },
        );
        assert_eq!(worker.stats().successes, [298, 300, 302][round as usize]);
        spool.close().unwrap();
    }
}

#[test]
fn failed_attempts_count_across_restarts() {
    let scratch = Scratch::closed(1);
    for round in 1..=3 {
        let spool = scratch.open(&Options::new());
        let worker = create_worker(&spool)
            .max_attempts(3)
            .backoff(Duration::MAX, Duration::MAX);
        run_during(
            &worker,
            |_| fail_if(true),
            || wait_until(|| worker.stats().failures == 1),
        );
        assert_eq!(list_letter_seqs(&scratch).len(), usize::from(round == 3));
    }
}

#[test]
fn damage_ends_the_run_after_the_records_before_it() {
    let scratch = Scratch::closed(30);
    flip_bit(&scratch.segments()[1], 100);
    let spool = scratch.open(&small_segments());
    let (worker, failure_count) = (create_worker(&spool).concurrency(4), Mutex::new(0));
    let result = worker.run(|record| {
        let mut failure_count = failure_count.lock();
        *failure_count += u32::from(record.seq() == 10);
        fail_if(record.seq() == 10 && *failure_count < 20)
    });
    let Err(Error::Corrupt { seqs, .. }) = result else {
        panic!("{result:?}");
    };
    assert_eq!((seqs.start, worker.stats().successes), (11, 10));

    spool.consumer("mailer").unwrap().skip_to(seqs.end).unwrap();
    run_until_idle(&create_worker(&spool), |_| Ok(()));
    assert_eq!(spool.depth(), 0);
}

#[test]
fn discarded_record_is_not_retried() {
    let (_scratch, spool) = Scratch::spool(&Options::new(), 5);
    let worker = create_worker(&spool);
    run_during(
        &worker,
        |record| fail_if(record.seq() < 4),
        || {
            wait_until(|| worker.stats().failures > 0);
            spool.discard_before(4).unwrap();
            assert!(worker.wait_until_idle(TEST_TIMEOUT));
        },
    );
    assert_eq!(worker.stats().successes, 2);
}

#[test]
fn synced_only_worker_waits_for_a_sync() {
    let (_scratch, spool) = Scratch::spool(&manual_sync(), 0);
    let worker = create_worker(&spool).synced_only();
    put_each(&spool, 1..4);
    run_during(
        &worker,
        |record| fail_if(record.seq() > spool.stats().synced_seq),
        || {
            assert!(!worker.wait_until_idle(Duration::from_millis(50)));
            spool.sync().unwrap();
            assert!(worker.wait_until_idle(TEST_TIMEOUT));
        },
    );
    assert_eq!(worker.stats().failures, 0);
}

#[test]
fn invalid_use_is_rejected() {
    let (_scratch, spool) = Scratch::spool(&Options::new(), 1);
    let worker = create_worker(&spool);
    assert!(matches!(
        spool.worker("mailer"),
        Err(Error::ConsumerInUse { .. })
    ));
    let get_error =
        |worker: oplog_spool::Worker| worker.run(|_| fail_if(false)).unwrap_err().to_string();
    assert!(get_error(worker.clone().max_attempts(0)).contains("max_attempts must be at least 1"));
    for concurrency in [0, 1025] {
        assert!(get_error(worker.clone().concurrency(concurrency)).contains("from 1 to 1024"));
    }
    run_until_idle(&worker, |_| Ok(()));
    assert!(get_error(worker).contains("runs only once"));
}

#[test]
fn metrics_count_the_outcomes_without_a_stage() {
    let ((_scratch, spool), (_other_scratch, other)) = (
        Scratch::spool(&Options::new(), 3),
        Scratch::spool(&Options::new(), 0),
    );
    let (worker, registry) = (create_worker(&spool).max_attempts(4), Registry::new());
    spool.register_metrics(&registry, "outbox", None).unwrap();
    other
        .register_metrics(&registry, "rs0", &String::from("incr"))
        .unwrap();
    worker.register_metrics(&registry, "outbox").unwrap();
    let (scrape, mut text) = (
        || {
            TextEncoder::new()
                .encode_to_string(&registry.gather())
                .unwrap()
        },
        String::new(),
    );
    run_during(
        &worker,
        |record| fail_if(record.seq() == 2),
        || {
            assert!(worker.wait_until_idle(TEST_TIMEOUT));
            text = scrape();
        },
    );
    assert!(!scrape().contains("spool_worker"));
    for expected in [
        r#"spool_depth{name="outbox"} 0"#,
        r#"spool_depth{name="rs0",stage="incr"} 0"#,
        r#"spool_worker_attempts_total{consumer="mailer",name="outbox",outcome="success"} 2"#,
        r#"spool_worker_attempts_total{consumer="mailer",name="outbox",outcome="failure"} 4"#,
        r#"spool_worker_dead_letters_total{consumer="mailer",name="outbox"} 1"#,
    ] {
        assert!(
            text.lines().any(|line| line == expected),
            "{expected} in {text}"
        );
    }
}
