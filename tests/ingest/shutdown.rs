//! Closing the entrance, draining, and accounting for what is left.

use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use oplog_spool::ingest::{Delivery, RejectReason, Unconfirmed};
use parking_lot::Mutex;

use crate::common::*;
use crate::support::*;

#[test]
fn a_shutdown_drains_the_queues_and_frees_the_directory() {
    let (scratch, ingest) = start(&one_shard());
    let receipts = submit_many(&ingest, 10);
    let report = ingest.shutdown(Duration::MAX);
    assert_eq!((report.shutdown_pending, report.unclosed_shards), (0, 0));
    assert!(
        receipts
            .iter()
            .all(|receipt| matches!(receipt.outcome(), Some(Ok(_))))
    );
    let rejected = ingest.submit(TENANT, b"").unwrap_err();
    assert_eq!(rejected.reason, RejectReason::ShuttingDown);
    assert_eq!(ingest.shutdown(Duration::ZERO), report);
    assert_eq!(commit(&one_shard().open(&scratch.dir).unwrap(), b""), 11);
}

#[test]
fn events_that_never_fit_are_handed_back_and_waiting_submitters_are_woken() {
    let (scratch, ingest) = start(&cramped().queue_events(2));
    commit(&ingest, &[0; 1000]);
    let bodies = [vec![1; 1000], vec![2; 10]];
    let receipts = bodies
        .each_ref()
        .map(|body| ingest.submit(TENANT, body).unwrap());
    let shut_down = || {
        assert_eq!(
            ingest.shutdown(Duration::from_millis(200)).shutdown_pending,
            2
        )
    };
    let late = woken(
        || ingest.submit_timeout(TENANT, b"", TEST_TIMEOUT),
        shut_down,
    );
    assert_eq!(late.unwrap_err().reason, RejectReason::ShuttingDown);
    for (receipt, body) in receipts.iter().zip(bodies) {
        let outcome = receipt.outcome();
        assert!(matches!(outcome, Some(Err(Unconfirmed::NotWritten(event))) if event.body == body));
    }
    wait_until(|| ingest.shutdown(Duration::ZERO).unclosed_shards == 0);
    assert_eq!(stored(&scratch).len(), 1);
}

#[test]
fn a_shutdown_amid_submitters_accounts_for_every_receipt() {
    for seed in 0..rounds(30) {
        let mut rng = fastrand::Rng::with_seed(seed);
        let (scratch, ingest) = start(&one_shard().batch_events(5).queue_events(200));
        let submit = || ingest.submit_timeout(TENANT, b"", TEST_TIMEOUT).ok();
        let (report, receipts) = thread::scope(|scope| {
            let submitter = scope.spawn(|| std::iter::from_fn(submit).collect::<Vec<_>>());
            wait_until(|| ingest.stats()[0].flushes > 0);
            let report = ingest.shutdown(Duration::from_micros(rng.u64(..1500)));
            (report, submitter.join().unwrap())
        });
        let outcomes: Vec<_> = receipts
            .iter()
            .map(|receipt| receipt.outcome().unwrap())
            .collect();
        let durable = outcomes
            .iter()
            .take_while(|outcome| outcome.is_ok())
            .count();
        let unknown = outcomes
            .iter()
            .filter(|&outcome| *outcome == Err(Unconfirmed::Unknown));
        assert_eq!(
            report.shutdown_pending,
            outcomes.len() - durable,
            "seed {seed}"
        );
        wait_until(|| ingest.shutdown(Duration::ZERO).unclosed_shards == 0);
        assert_eq!(
            stored(&scratch).len(),
            durable + unknown.count(),
            "seed {seed}"
        );
    }
}

#[test]
fn a_running_delivery_is_reported_and_the_next_run_waits_for_it() {
    let (gate, (sender, calls)) = (Arc::new(Mutex::new(())), mpsc::channel());
    let sink = |run: u32, gate: Arc<Mutex<()>>| {
        let sender = sender.clone();
        move |delivery: &Delivery| {
            sender.send((run, "begins", delivery.events[0].seq))?;
            drop(gate.lock());
            Ok(sender.send((run, "ends", delivery.events[0].seq))?)
        }
    };
    let next_call = || calls.recv_timeout(TEST_TIMEOUT).unwrap();
    let (options, closed_gate) = (one_shard().batch_events(1), gate.lock());
    let (scratch, first) = start_with(&options, sink(1, gate.clone()));
    submit_many(&first, 2);
    assert_eq!(next_call(), (1, "begins", 1));
    assert_eq!(first.shutdown(TEST_TIMEOUT).running_deliveries, 1);

    let second = options
        .open_with_sink(&scratch.dir, sink(2, Arc::default()))
        .unwrap();
    assert_eq!(commit(&second, b"taken meanwhile"), 3);
    assert!(!second.wait_delivered(Duration::from_millis(100)));
    drop(closed_gate);
    assert_eq!(next_call(), (1, "ends", 1));
    for seq in 1..=3 {
        assert_eq!(
            [next_call(), next_call()],
            [(2, "begins", seq), (2, "ends", seq)]
        );
    }
    assert_eq!(first.shutdown(Duration::ZERO).running_deliveries, 0);
}
