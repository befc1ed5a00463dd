//! Full queues and full disks.

use std::sync::Arc;
use std::thread;
use std::time::Duration;

use oplog_spool::ingest::{Delivery, RejectReason, Unconfirmed};
use parking_lot::Mutex;

use crate::common::*;
use crate::support::*;

const BODY: [u8; 1000] = [9; 1000];

#[test]
fn a_full_queue_hands_the_event_back_and_counts_the_reason() {
    let by_events = (
        cramped().queue_events(2),
        RejectReason::TooManyEvents,
        (2, 0),
    );
    let two_events = 2 * (OVERHEAD + BODY.len());
    let by_bytes = (
        cramped().queue_bytes(two_events),
        RejectReason::TooManyBytes,
        (0, 2),
    );
    for (options, reason, counts) in [by_events, by_bytes] {
        let (_scratch, ingest) = start(&options);
        commit(&ingest, &BODY);
        for _ in 0..2 {
            ingest.submit(TENANT, &BODY).unwrap();
        }
        for timeout in [Duration::ZERO, Duration::from_millis(10)] {
            let rejected = ingest.submit_timeout(TENANT, b"x", timeout).unwrap_err();
            assert!(rejected.is_retryable());
            assert_eq!(rejected.reason, reason);
            assert_eq!(
                (&*rejected.event.tenant_id, &*rejected.event.body),
                (TENANT, &b"x"[..])
            );
        }
        let stats = &ingest.stats()[0];
        assert_eq!((stats.queued_events, stats.queued_bytes), (2, two_events));
        assert_eq!(
            (
                stats.rejections.too_many_events,
                stats.rejections.too_many_bytes
            ),
            counts
        );
        ingest.shutdown(Duration::from_millis(100));
    }
}

#[test]
fn a_queue_with_no_room_does_not_wait_out_the_delay() {
    for options in [
        one_shard().queue_events(1),
        one_shard().queue_bytes(OVERHEAD + BODY.len()),
    ] {
        let (_scratch, ingest) = start(&options);
        submit_many(&ingest, 1);
        // The worker has time to settle on waiting for more.
        thread::sleep(Duration::from_millis(20));
        assert_eq!(
            seq_of(&ingest.submit_timeout(TENANT, &BODY, TEST_TIMEOUT).unwrap()),
            2
        );
    }
}

#[test]
fn a_waiting_submitter_gets_in_once_the_sink_frees_the_disk() {
    let gate = Arc::new(Mutex::new(()));
    let (sink_gate, closed) = (gate.clone(), gate.lock());
    let sink = move |_: &Delivery| {
        drop(sink_gate.lock());
        Ok(())
    };
    let (_scratch, ingest) = start_with(&cramped().queue_events(1), sink);
    commit(&ingest, &BODY);
    let kept = ingest.submit(TENANT, &BODY).unwrap();
    wait_until(|| ingest.stats()[0].failed_batches > 1);
    let late = woken(
        || ingest.submit_timeout(TENANT, &BODY, TEST_TIMEOUT),
        || drop(closed),
    );
    assert_eq!((seq_of(&kept), seq_of(&late.unwrap())), (2, 3));
}

#[test]
fn overload_stays_within_the_bounds_and_drops_nothing() {
    const EVENTS: usize = 50;
    const BYTES: usize = 20_000;
    let (scratch, ingest) = start(&one_shard().queue_events(EVENTS).queue_bytes(BYTES));
    let flood = |len: usize| {
        let (mut accepted, mut rejected) = (0, 0);
        while accepted < 200 || rejected < 200 {
            match ingest.submit(TENANT, &BODY[..len]) {
                Ok(_) => accepted += 1,
                Err(_) => rejected += 1,
            }
            let stats = &ingest.stats()[0];
            assert!(stats.queued_events <= EVENTS && stats.queued_bytes <= BYTES);
        }
        accepted
    };
    let accepted = thread::scope(|scope| {
        let threads = [10, 100, 1000].map(|len| scope.spawn(move || flood(len)));
        threads.map(|thread| thread.join().unwrap())
    });
    drop(ingest);
    assert_eq!(stored(&scratch).len(), accepted.iter().sum::<usize>());
}

#[test]
fn a_flooding_tenant_leaves_room_for_its_neighbours() {
    let by_bytes = cramped().queue_bytes(1000 * (OVERHEAD + 100));
    for options in [cramped().queue_events(1000), by_bytes] {
        let (_scratch, ingest) = start(&options);
        // Nothing more can be written after these.
        commit(&ingest, &BODY);
        ingest.submit("held", &BODY).unwrap();
        let flood = |tenant| {
            (0..2000)
                .filter(|_| ingest.submit(tenant, &[0; 100]).is_ok())
                .count()
        };
        assert!((790..=801).contains(&flood("loud")));
        assert!((150..=165).contains(&flood("next")));
        assert_eq!(flood("loud"), 0);
        ingest.submit("calm", b"still gets in").unwrap();
        ingest.shutdown(Duration::from_millis(100));
    }
}

#[test]
fn without_retries_a_full_shard_hands_the_event_back_and_never_stores_it() {
    let (scratch, ingest) = start(&cramped().retry_writes(false));
    commit(&ingest, &BODY);
    let refused = ingest
        .submit(TENANT, &BODY)
        .unwrap()
        .wait_timeout(TEST_TIMEOUT);
    assert_matches!(refused, Some(Err(Unconfirmed::NotWritten(event))) if event.body == BODY);
    let stats = &ingest.stats()[0];
    assert!(stats.cannot_write && stats.unwritten_events == 1 && stats.queued_bytes == 0);
    assert_eq!(commit(&ingest, b"this fits"), 2);
    assert!(!ingest.stats()[0].cannot_write);
    drop(ingest);
    assert_eq!(stored(&scratch).len(), 2);
}
