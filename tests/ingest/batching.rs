//! When a batch closes.

use std::time::Duration;

use crate::common::*;
use crate::support::*;

#[test]
fn a_lone_caller_does_not_pay_the_delay() {
    let (_scratch, ingest) = start(&one_shard());
    for seq in 1..=50 {
        assert_eq!(commit(&ingest, b""), seq);
    }
}

#[test]
fn a_batch_closes_at_256_events() {
    let (_scratch, ingest) = start(&one_shard());
    let receipts = submit_many(&ingest, 255);
    assert_eq!(receipts[0].outcome(), None);
    submit_many(&ingest, 1);
    wait_until(|| receipts[0].outcome().is_some());
}

#[test]
fn a_batch_that_nobody_waits_for_closes_after_the_delay() {
    let (_scratch, ingest) = start(&one_shard().batch_delay(Duration::from_millis(5)));
    let receipts = submit_many(&ingest, 1);
    wait_until(|| matches!(receipts[0].outcome(), Some(Ok(_))));
}

#[test]
fn a_batch_id_is_the_first_seq_of_a_bounded_batch() {
    let (scratch, ingest) = start(&one_shard().batch_events(4));
    submit_many(&ingest, 50);
    drop(ingest);
    let documents = stored(&scratch);
    let field = |name| {
        documents
            .iter()
            .map(move |event| event.get_i64(name).unwrap())
    };
    let events: Vec<_> = field("seq").zip(field("batch_id")).collect();
    let batches: Vec<_> = events.chunk_by(|a, b| a.1 == b.1).collect();
    assert!(batches.iter().all(|batch| batch[0].0 == batch[0].1));
    assert_eq!(batches.iter().map(|batch| batch.len()).max(), Some(4));
    assert!(field("seq").eq(1..=50));
}
