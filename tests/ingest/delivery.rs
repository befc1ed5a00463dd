//! What a sink gets, and when.

use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use oplog_spool::Error;
use oplog_spool::ingest::{Delivery, Ingest, IngestOptions};

use crate::common::*;
use crate::support::*;

/// A closed directory with undelivered events, opened with `sink`.
fn restarted(count: usize, sink: &Recorder) -> (Scratch, Ingest) {
    let (scratch, ingest) = start(&one_shard());
    submit_many(&ingest, count);
    drop(ingest);
    let options = one_shard().batch_events(4);
    let ingest = options.open_with_sink(&scratch.dir, sink.clone()).unwrap();
    (scratch, ingest)
}

#[test]
fn a_sink_gets_each_event_with_its_key() {
    let (sender, received) = mpsc::channel();
    let sink = move |delivery: &Delivery| {
        let event = &delivery.events[0];
        Ok(sender.send((
            delivery.key(event),
            event.tenant_id.to_owned(),
            event.body.to_vec(),
        ))?)
    };
    let (_scratch, ingest) = start_with(&one_shard().shards(2), sink);
    ingest.submit("b", b"hello").unwrap().wait().unwrap();
    let key = format!("{}-1-1", ingest.instance());
    assert_eq!(
        received.recv_timeout(TEST_TIMEOUT),
        Ok((key, "b".into(), b"hello".into()))
    );
}

#[test]
fn unconfirmed_events_come_before_new_ones_and_confirmed_ones_leave() {
    let sink = Recorder::new();
    let (scratch, ingest) = restarted(10, &sink);
    await_confirmed(&ingest, commit(&ingest, b"new"));
    assert!(sink.seqs().into_iter().eq(1..=11));
    assert!(sink.deliveries.lock().iter().all(|seqs| seqs.len() <= 4));
    drop(ingest);
    assert!(stored(&scratch).is_empty());
}

#[test]
fn a_batch_is_repeated_after_an_error_or_a_panic() {
    let sink = Recorder::answering(|attempt| match attempt {
        1 => Err("refused".into()),
        2 => panic!("the sink is broken"),
        3 => Err(Error::Closed.into()),
        _ => Ok(()),
    });
    let (_scratch, ingest) = restarted(5, &sink);
    await_confirmed(&ingest, 5);
    assert_eq!(sink.seqs(), [[1, 2, 3, 4].repeat(4), vec![5]].concat());
    assert_eq!(ingest.stats()[0].failed_deliveries, 3);
}

#[test]
fn a_hung_sink_holds_up_neither_commits_nor_a_shutdown() {
    let sink = Recorder::answering(|_| {
        loop {
            thread::park();
        }
    });
    let (scratch, ingest) = restarted(1, &sink);
    wait_until(|| sink.seqs() == [1]);
    assert_eq!(commit(&ingest, b""), 2);
    let report = ingest.shutdown(TEST_TIMEOUT);
    assert_eq!((report.shutdown_pending, report.unclosed_shards), (0, 0));
    assert_eq!(stored(&scratch).len(), 2);
}

#[test]
fn waiting_for_delivery_covers_events_that_are_still_queued() {
    let sink = Recorder::new();
    let (_scratch, ingest) = start_with(&IngestOptions::new(), sink.clone());
    submit_many(&ingest, 5);
    assert!(ingest.wait_delivered(TEST_TIMEOUT));
    assert_eq!(sink.seqs(), [1, 2, 3, 4, 5]);
}

#[test]
fn waiting_for_delivery_ends_when_the_sink_confirms() {
    let sink = Recorder::answering(|_| Err("refused".into()));
    let (_scratch, ingest) = restarted(2, &sink);
    let confirm = || *sink.claim.lock() = Some(2);
    assert!(woken(|| ingest.wait_delivered(TEST_TIMEOUT), confirm));
}

#[test]
fn waiting_for_delivery_gives_up_at_a_timeout_or_a_shutdown() {
    let (_scratch, ingest) = start(&one_shard());
    commit(&ingest, b"no sink takes this");
    assert!(!ingest.wait_delivered(Duration::ZERO));
    let shut_down = || _ = ingest.shutdown(TEST_TIMEOUT);
    assert!(!woken(|| ingest.wait_delivered(TEST_TIMEOUT), shut_down));
}

#[test]
fn what_a_sink_says_it_has_is_skipped() {
    let sink = Recorder::new();
    *sink.claim.lock() = Some(3);
    let (_scratch, ingest) = restarted(5, &sink);
    await_confirmed(&ingest, 5);
    assert_eq!(sink.seqs(), [4, 5]);
}

#[test]
fn a_sink_is_asked_again_after_a_failure() {
    let sink = Recorder::answering(|_| Err("the answer was lost".into()));
    let (_scratch, ingest) = restarted(2, &sink);
    wait_until(|| !sink.seqs().is_empty());
    *sink.claim.lock() = Some(2);
    await_confirmed(&ingest, 2);
}

#[test]
fn a_sink_that_is_ahead_of_the_directory_makes_it_skip_nothing() {
    let sink = Recorder::new();
    *sink.claim.lock() = Some(3);
    let (_scratch, ingest) = restarted(2, &sink);
    wait_until(|| ingest.stats()[0].failed_deliveries > 0);
    // It would be the third, which the next run would take to be delivered.
    let rejected = ingest
        .submit("tenant", b"not the sink's third")
        .unwrap_err();
    assert!(!rejected.is_retryable());
    assert!(sink.seqs().is_empty());
    assert_eq!(ingest.stats()[0].undelivered_events, 2);
}
