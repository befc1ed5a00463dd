//! Resubmitting and purging a shard's dead letters.

use std::sync::Arc;

use oplog_spool::BoxError;
use oplog_spool::bson::DateTime;
use oplog_spool::ingest::{Delivery, EventError, Ingest, InstanceId, Sink};
use oplog_spool::inspect::DeadLetters;
use parking_lot::Mutex;

use crate::common::*;
use crate::support::*;

#[derive(Clone, Default)]
struct TestSink(Arc<Mutex<SinkState>>);

#[derive(Default)]
struct SinkState {
    is_fixed: bool,
    ask_count: u32,
    events: Vec<(u64, DateTime, Vec<u8>)>,
}

impl Sink for TestSink {
    fn deliver(&self, delivery: &Delivery<'_>) -> Result<(), BoxError> {
        let mut state = self.0.lock();
        for event in delivery.events {
            if event.body.starts_with(b"poison") && !state.is_fixed {
                // This wrapper hides the type of the error in it.
                return Err(std::io::Error::other(EventError::reject(event, "rejected")).into());
            }
            state
                .events
                .push((event.seq, event.time, event.body.into()));
        }
        Ok(())
    }

    fn last_confirmed(&self, _: InstanceId, _: u32) -> Result<Option<u64>, BoxError> {
        let mut state = self.0.lock();
        state.ask_count += 1;
        Ok(Some(state.events.last().map_or(0, |event| event.0)))
    }
}

fn create_letters(bodies: &[Vec<u8>]) -> (Scratch, Ingest, TestSink, DeadLetters) {
    let sink = TestSink::default();
    let (scratch, ingest) = start_with(&one_shard(), sink.clone());
    for body in bodies {
        commit(&ingest, body);
    }
    assert!(ingest.wait_delivered(TEST_TIMEOUT));
    let letters = DeadLetters::open(&scratch.dir).unwrap();
    (scratch, ingest, sink, letters)
}

#[test]
fn resubmitted_events_get_new_keys_and_keep_their_order_and_time() {
    let bodies = Vec::from_iter((0..300).map(|index| format!("poison {index}").into_bytes()));
    let (scratch, ingest, sink, letters) = create_letters(&bodies);
    let times = Vec::from_iter(
        letters
            .list()
            .unwrap()
            .map(|letter| letter.unwrap().event().unwrap().time),
    );
    drop(ingest);
    sink.0.lock().is_fixed = true;
    assert_eq!(letters.resubmit(|_| true).unwrap(), 300);

    // The queue takes only part of a batch of letters.
    let ingest = one_shard()
        .queue_events(50)
        .open_with_sink(&scratch.dir, sink.clone())
        .unwrap();
    assert!(ingest.wait_delivered(TEST_TIMEOUT));
    let expected = (301..)
        .zip(times)
        .zip(bodies)
        .map(|((seq, time), body)| (seq, time, body));
    assert_eq!(sink.0.lock().events, Vec::from_iter(expected));
    assert_eq!(letters.list().unwrap().count(), 0);
}

#[test]
fn purged_letter_is_not_a_lost_event() {
    let (_scratch, ingest, sink, letters) = create_letters(&[b"fine".into(), b"poison".into()]);
    assert_eq!(letters.purge(|_| true).unwrap(), 1);
    for _ in 0..2 {
        let ask_count = sink.0.lock().ask_count;
        ingest.ask_sink_again();
        wait_until(|| sink.0.lock().ask_count > ask_count);
    }
    assert_eq!(ingest.stats()[0].lost_events, 0);
}

#[test]
fn event_that_no_longer_fits_stays_a_dead_letter() {
    let (scratch, ingest, sink, letters) = create_letters(&[b"poison".repeat(1000)]);
    drop(ingest);
    letters.resubmit(|_| true).unwrap();
    let ingest = one_shard()
        .queue_bytes(1000)
        .open_with_sink(&scratch.dir, sink)
        .unwrap();
    assert!(ingest.wait_delivered(TEST_TIMEOUT));
    let reasons = Vec::from_iter(letters.list().unwrap().map(|letter| letter.unwrap().reason));
    assert_eq!(
        reasons,
        ["cannot resubmit it: it exceeds the shard's max_event_bytes"]
    );
}
