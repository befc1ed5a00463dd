//! The batcher, alone and behind the earlier stages.

use bson::doc;
use fastrand::Rng;

use crate::oplog::mapping::NamespaceMapper;
use crate::oplog::position::Position;
use crate::oplog::tests::cluster_history::generate_cluster_history;
use crate::oplog::tests::entries::*;
use crate::oplog::tests::merge::merge_randomly;
use crate::replay::ReplayError;
use crate::replay::batcher::EventBatch;
use crate::replay::pipeline::Pipeline;

fn start_pipeline(resumed: Position) -> Pipeline {
    Pipeline::new(NamespaceMapper::default(), None, resumed)
}

/// Pushes `history` from the record `first_seq` on, and takes batches at random entries.
fn collect_batches(
    history: &[GeneratedEntry],
    resumed: Position,
    first_seq: u64,
    rng: &mut Rng,
) -> Vec<EventBatch> {
    let (mut pipeline, mut batches) = (start_pipeline(resumed), Vec::new());
    for entry in history.iter().filter(|entry| entry.seq >= first_seq) {
        pipeline.push_entry(&entry.bytes, Some(entry.seq)).unwrap();
        if rng.u8(..5) == 0 {
            batches.extend(pipeline.batcher.take_batch());
        }
    }
    batches.extend(pipeline.batcher.take_batch());
    batches
}

#[test]
fn batches_hold_each_committed_write_once_and_end_between_transactions() {
    for seed in 0..SEED_COUNT {
        let mut rng = Rng::with_seed(seed);
        let (history, mut start_index) = (generate_history(&mut rng), 0);
        for batch in collect_batches(&history, Position::default(), 1, &mut rng) {
            let end_index = batch.end.applied.unwrap().seq.unwrap() as usize;
            let entries = &history[start_index..end_index];
            let expected = Vec::from_iter(entries.iter().flat_map(|it| it.committed_ids.clone()));
            assert_eq!(list_ids(&batch.events), expected, "seed {seed}");
            let oldest_open_seq = batch.end.oldest_open.and_then(|first| first.seq);
            assert_eq!(
                oldest_open_seq,
                history[end_index - 1].oldest_open_seq,
                "seed {seed}"
            );

            let boundaries = batch.events.iter().filter(|event| event.ends_transaction());
            let last_ids = Vec::from_iter(
                entries
                    .iter()
                    .filter_map(|it| it.committed_ids.last().copied()),
            );
            assert_eq!(list_ids(boundaries), last_ids, "seed {seed}");
            start_index = end_index;
        }
        assert_eq!(start_index, history.len(), "seed {seed}");
    }
}

#[test]
fn resuming_after_any_event_yields_exactly_the_later_events() {
    for seed in 0..SEED_COUNT {
        let mut rng = Rng::with_seed(seed);
        let history = generate_history(&mut rng);
        let all_ids = Vec::from_iter(history.iter().flat_map(|it| it.committed_ids.clone()));
        let batches = collect_batches(&history, Position::default(), 1, &mut rng);
        for (index, event) in batches.iter().flat_map(|batch| &batch.events).enumerate() {
            let (position, expected) = (event.position, &all_ids[index + 1..]);
            let unapplied = batches
                .iter()
                .flat_map(|batch| batch.get_unapplied(position));
            assert_eq!(list_ids(unapplied), expected, "seed {seed}");

            let first_seq = rng.u64(1..=position.next_seq().unwrap_or(1));
            let resumed = collect_batches(&history, position, first_seq, &mut rng);
            assert_eq!(
                list_ids(resumed.iter().flat_map(|it| &it.events)),
                expected,
                "seed {seed}"
            );
        }
    }
}

#[test]
fn a_batch_is_full_at_its_limit_of_events_or_of_bytes() {
    for (padding, expected_count) in [(0, 20_000), (1 << 20, 12)] {
        let (mut pipeline, mut count) = (start_pipeline(Position::default()), 0);
        let entry = build_insert("a.b", doc! { "_id": 1, "padding": "x".repeat(padding) });
        while !pipeline.batcher.is_full() {
            count += 1;
            pipeline
                .push_entry(&encode_entry(entry.clone(), count), None)
                .unwrap();
        }
        assert_eq!(count, expected_count);
        assert_eq!(
            pipeline.batcher.take_batch().unwrap().events.len() as u64,
            count
        );
        assert!(!pipeline.batcher.is_full() && pipeline.batcher.take_batch().is_none());
    }
}

#[test]
fn an_invalid_entry_adds_nothing_to_the_batch() {
    let mut pipeline = start_pipeline(Position::default());
    let valid = build_insert("a.b", doc! { "_id": 1 });
    let invalid = build_transaction_part(
        1,
        0,
        doc! { "applyOps": [&valid, build_insert("a.b", doc! {})] },
    );
    pipeline
        .push_entry(&encode_entry(valid, 1), Some(1))
        .unwrap();
    let error = pipeline
        .push_entry(&encode_entry(invalid, 2), Some(2))
        .unwrap_err();
    assert!(
        matches!(error, ReplayError::Entry { entry, .. } if entry == to_entry_id(2)),
        "{error}"
    );
    let batch = pipeline.batcher.take_batch().unwrap();
    assert_eq!(
        (batch.events.len(), batch.end.applied),
        (1, Some(to_entry_id(1)))
    );
}

#[test]
fn a_merged_oplog_resumes_at_any_position_with_each_operation_once() {
    for seed in 0..SEED_COUNT {
        let mut rng = Rng::with_seed(seed);
        let entries = merge_randomly(&generate_cluster_history(&mut rng), &mut rng);
        let read_events = |resumed: Position| {
            let mut pipeline = Pipeline::new(NamespaceMapper::default(), None, resumed);
            for seq in resumed.next_seq().unwrap_or(0)..entries.len() as u64 {
                pipeline
                    .push_entry(&entries[seq as usize], Some(seq))
                    .unwrap();
            }
            pipeline
                .batcher
                .take_batch()
                .map_or(Vec::new(), |it| it.events)
        };
        let all = read_events(Position::default());
        assert!(
            all.iter()
                .all(|it| it.flags.is_merged && !it.flags.is_idempotent)
        );
        for (index, event) in all.iter().enumerate() {
            let (resumed, expected) = (read_events(event.position), &all[index + 1..]);
            assert!(
                resumed
                    .iter()
                    .map(|it| it.body())
                    .eq(expected.iter().map(|it| it.body())),
                "seed {seed}"
            );
        }
    }
}
