//! Sinks that take part of a delivery, reject an event, pass a hole or lose what they had.

use std::sync::Arc;
use std::time::Duration;

use oplog_spool::ingest::{
    DeadLetter, Delivery, EventError, Hole, Ingest, IngestOptions, InstanceId, Sink,
};
use oplog_spool::inspect::{self, IngestView};
use oplog_spool::{BoxError, Options};
use parking_lot::Mutex;

use crate::common::*;
use crate::support::*;

/// Stores events in order, and judges each by its body.
#[derive(Clone, Default)]
struct Store(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    seqs: Vec<u64>,
    is_busy: bool,
    answers: bool,
    passes_holes: bool,
    forgets: bool,
}

impl Sink for Store {
    fn deliver(&self, delivery: &Delivery<'_>) -> Result<(), BoxError> {
        let mut state = self.0.lock();
        for event in delivery.events {
            match event.body {
                b"poison" => return Err(EventError::reject(event, "it is poison").into()),
                b"heavy" if state.is_busy => return Err(EventError::retry(event, "busy").into()),
                _ => state.seqs.push(event.seq),
            }
        }
        Ok(())
    }

    fn last_confirmed(&self, _: InstanceId, _: u32) -> Result<Option<u64>, BoxError> {
        let state = self.0.lock();
        Ok(state
            .answers
            .then(|| state.seqs.last().copied().unwrap_or(0)))
    }

    fn wants_lost_events(&self) -> bool {
        !self.0.lock().forgets
    }

    fn passes_hole(&self, _: &Hole) -> Result<bool, BoxError> {
        Ok(self.0.lock().passes_holes)
    }
}

fn holding(options: &IngestOptions, bodies: &[&str]) -> Scratch {
    let (scratch, ingest) = start(options);
    for body in bodies {
        ingest.submit(TENANT, body.as_bytes()).unwrap();
    }
    scratch
}

fn open(options: &IngestOptions, scratch: &Scratch, store: &Store) -> Ingest {
    options.open_with_sink(&scratch.dir, store.clone()).unwrap()
}

fn dead_letters(scratch: &Scratch) -> Vec<DeadLetter> {
    let view = IngestView::open(&scratch.dir).unwrap();
    view.dead_letters(0).unwrap().map(Result::unwrap).collect()
}

#[test]
fn the_events_before_one_that_fails_are_sent_once() {
    let (scratch, store) = (
        holding(&one_shard(), &["a", "b", "heavy", "c"]),
        Store::default(),
    );
    store.0.lock().is_busy = true;
    let ingest = open(&one_shard(), &scratch, &store);
    wait_until(|| ingest.stats()[0].failed_deliveries >= 3);
    assert_eq!(ingest.stats()[0].last_confirmed_seq, 2);
    store.0.lock().is_busy = false;
    assert!(ingest.wait_delivered(TEST_TIMEOUT));
    assert_eq!(store.0.lock().seqs, [1, 2, 3, 4]);
    assert!(dead_letters(&scratch).is_empty());
}

#[test]
fn a_rejected_event_is_set_aside_once_with_its_reason() {
    let scratch = holding(&one_shard(), &["a", "poison", "b", "poison"]);
    let (store, before) = (
        Store::default(),
        Scratch::copy_of(&scratch.dir.join("shard-000")),
    );
    let ingest = open(&one_shard(), &scratch, &store);
    assert!(ingest.wait_delivered(TEST_TIMEOUT));
    let stats = &ingest.stats()[0];
    assert_eq!((stats.dead_letters, stats.failed_deliveries), (2, 0));
    assert_eq!(store.0.lock().seqs, [1, 3]);

    // As if a kill had come between the last dead letter and the advance past its event.
    let instance = ingest.instance();
    drop(ingest);
    copy_over(&before.dir, &scratch.dir.join("shard-000"));
    store.0.lock().answers = true;
    assert!(open(&one_shard(), &scratch, &store).wait_delivered(TEST_TIMEOUT));

    let letters = dead_letters(&scratch);
    assert_eq!(
        Vec::from_iter(letters.iter().map(|it| it.seqs.clone())),
        [2..3, 4..5]
    );
    let event = letters[0].event().unwrap();
    assert_eq!((event.tenant_id, event.body), (TENANT, &b"poison"[..]));
    assert_eq!(
        (letters[0].instance, &*letters[0].reason),
        (instance, "it is poison")
    );
}

#[test]
fn an_event_stays_in_its_shard_until_its_dead_letter_is_stored() {
    let (scratch, store) = (holding(&one_shard(), &["poison", "a"]), Store::default());
    let in_the_way = oplog_spool::Spool::open(scratch.dir.join("dead-letters-000")).unwrap();
    let ingest = open(&one_shard(), &scratch, &store);
    wait_until(|| ingest.stats()[0].failed_deliveries > 0);
    assert_eq!(ingest.stats()[0].undelivered_events, 2);
    drop(in_the_way);
    assert!(ingest.wait_delivered(TEST_TIMEOUT));
    assert_eq!(dead_letters(&scratch).len(), 1);
}

#[test]
fn a_hole_is_passed_only_once_the_sink_says_so() {
    let (scratch, store) = (holding(&one_shard(), &["a", "b", "c"]), Store::default());
    let shard = scratch.dir.join("shard-000");
    let second_event = SEGMENT_HEADER_LEN + FRAME_HEADER_LEN + OVERHEAD as u64 + 1;
    flip_bit(&files(&shard)[0], second_event + 30);
    inspect::repair(&shard, |_| {}).unwrap();
    let ingest = open(&one_shard(), &scratch, &store);
    wait_until(|| ingest.stats()[0].failed_deliveries >= 2);
    assert_eq!(store.0.lock().seqs, [1]);

    store.0.lock().passes_holes = true;
    assert!(ingest.wait_delivered(TEST_TIMEOUT));
    assert_eq!(store.0.lock().seqs, [1, 3]);
    assert_matches!(&dead_letters(&scratch)[..], [hole] if hole.seqs == (2..3) && hole.event().is_none());
}

#[test]
fn retained_events_that_the_sink_has_lost_come_again_in_order() {
    let options = one_shard().spool(Options::new().retain_for(Duration::MAX));
    let (scratch, store) = (
        holding(&options, &["a", "b", "poison", "c", "poison"]),
        Store::default(),
    );
    store.0.lock().answers = true;
    let ingest = open(&options, &scratch, &store);
    assert!(ingest.wait_delivered(TEST_TIMEOUT));

    store.0.lock().seqs.truncate(1);
    ingest.ask_sink_again();
    commit(&ingest, b"new");
    assert!(ingest.wait_delivered(TEST_TIMEOUT));
    assert_eq!(store.0.lock().seqs, [1, 2, 4, 6]);
    assert_eq!(
        (
            ingest.stats()[0].redelivered_events,
            dead_letters(&scratch).len()
        ),
        (2, 2)
    );

    // An idle shard asks too, and so does the next run.
    store.0.lock().seqs.truncate(3);
    ingest.ask_sink_again();
    wait_until(|| store.0.lock().seqs == [1, 2, 4, 6]);
    drop(ingest);
    store.0.lock().seqs.clear();
    let _ingest = open(&options, &scratch, &store);
    wait_until(|| store.0.lock().seqs == [1, 2, 4, 6]);
}

#[test]
fn damage_among_retained_events_holds_up_no_others() {
    let retaining = Options::new()
        .retain_for(Duration::MAX)
        .segment_size(64 << 10);
    let options = one_shard().batch_events(1).spool(retaining);
    let body = "x".repeat(20_000);
    let (scratch, store) = (holding(&options, &[body.as_str(); 8]), Store::default());
    store.0.lock().answers = true;
    assert!(open(&options, &scratch, &store).wait_delivered(TEST_TIMEOUT));
    flip_bit(&files(&scratch.dir.join("shard-000"))[0], 30_000);

    store.0.lock().seqs.clear();
    let ingest = open(&options, &scratch, &store);
    commit(&ingest, b"new");
    assert!(ingest.wait_delivered(TEST_TIMEOUT));
    let seqs = store.0.lock().seqs.clone();
    assert!(
        seqs.starts_with(&[1]) && seqs.ends_with(&[5, 6, 7, 8, 9]) && !seqs.contains(&2),
        "{seqs:?}"
    );
}

#[test]
fn nothing_comes_again_without_retention_or_to_a_sink_that_forgets() {
    let retaining = one_shard().spool(Options::new().retain_for(Duration::MAX));
    for (options, forgets) in [(one_shard(), false), (retaining, true)] {
        let (scratch, store) = (holding(&options, &["a", "b"]), Store::default());
        let ingest = open(&options, &scratch, &store);
        assert!(ingest.wait_delivered(TEST_TIMEOUT));
        *store.0.lock() = State {
            answers: true,
            forgets,
            ..State::default()
        };
        ingest.ask_sink_again();
        commit(&ingest, b"new");
        assert!(ingest.wait_delivered(TEST_TIMEOUT));
        assert_eq!(store.0.lock().seqs, [3]);
    }
}

#[test]
fn a_second_loss_counts_the_events_before_those_of_the_first() {
    let (scratch, store) = (holding(&one_shard(), &["a"; 10]), Store::default());
    store.0.lock().answers = true;
    let ingest = open(&one_shard(), &scratch, &store);
    assert!(ingest.wait_delivered(TEST_TIMEOUT));
    for (kept_count, expected_lost_count) in [(7, 3), (7, 4), (2, 10)] {
        store.0.lock().seqs.truncate(kept_count);
        ingest.ask_sink_again();
        commit(&ingest, b"new");
        assert!(ingest.wait_delivered(TEST_TIMEOUT));
        assert_eq!(ingest.stats()[0].lost_events, expected_lost_count);
    }
}
