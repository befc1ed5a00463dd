//! Merging shards' oplogs.

use bson::{Document, Uuid, doc};
use fastrand::Rng;

use super::cluster_history::{ClusterHistory, State, generate_cluster_history};
use super::entries::*;
use crate::oplog::merge::merger::Merger;

const MAX_PART_BYTES: usize = 200;

fn parse_entry(bytes: &[u8]) -> Document {
    Document::from_reader(bytes).unwrap()
}

fn resume_merger(output: &[Vec<u8>], next_seqs: &[u64]) -> Merger {
    let mut merger = Merger::resume_after(output.last().unwrap()).unwrap();
    merger.set_max_part_bytes(MAX_PART_BYTES);
    for (index, &next_seq) in next_seqs.iter().enumerate() {
        merger.add_shard(&format!("shard{index}"), next_seq);
    }
    merger
}

/// Delivers the shards' entries in a random order, and crashes at random with a loss of output.
pub fn merge_randomly(history: &ClusterHistory, rng: &mut Rng) -> Vec<Vec<u8>> {
    let mut output = vec![Merger::build_first_entry(to_ts(0))];
    let (mut durable_len, mut resume_seqs) = (1, vec![0; history.oplogs.len()]);
    let (mut merger, mut next_seqs) = (resume_merger(&output, &resume_seqs), resume_seqs.clone());
    let mut step_count = 0;
    while merger.get_merged_ts() < to_ts(history.end) {
        step_count += 1;
        assert!(step_count < 100_000, "the merge has stalled");
        let shard = rng.usize(..history.oplogs.len());
        let unread = &history.oplogs[shard][next_seqs[shard] as usize..];
        match rng.u8(..20) {
            0 => {
                output.truncate(rng.usize(durable_len..=output.len()));
                (merger, next_seqs) = (resume_merger(&output, &resume_seqs), resume_seqs.clone());
            }
            1 | 2 => {
                if let Some(seqs) = merger.create_checkpoint(&mut output) {
                    (durable_len, resume_seqs) = (output.len(), seqs);
                }
            }
            3..=5 => {
                for entry in &unread[..rng.usize(..=unread.len())] {
                    merger.resolve_outcome(shard, entry).unwrap();
                }
            }
            6..=10 => merger.drain_entries(to_ts(rng.u64(..=history.end * 2)), &mut output),
            _ => {
                for entry in unread.iter().take(rng.usize(1..12)) {
                    merger.push_entry(shard, entry).unwrap();
                    next_seqs[shard] += 1;
                }
            }
        }
    }
    merger.create_checkpoint(&mut output).unwrap();
    output
}

/// Panics unless the document is present exactly if the operation expects that.
fn apply_strictly(state: &mut State, operation: &Document) {
    let (op, document) = (
        operation.get_str("op").unwrap(),
        operation.get_document("o").unwrap(),
    );
    let id = document.get_i32("_id").unwrap();
    let previous = match op {
        "d" => state.remove(&id),
        _ => state.insert(id, document.get_i32("value").unwrap()),
    };
    assert_eq!(previous.is_none(), op == "i", "{operation}");
}

#[test]
fn every_cut_is_a_state_of_the_cluster_whatever_the_order_of_delivery() {
    let mut part_count = 0;
    for seed in 0..SEED_COUNT * 3 {
        let mut rng = Rng::with_seed(seed);
        let history = generate_cluster_history(&mut rng);
        let (mut state, mut previous_time) = (State::new(), 0);
        for entry in merge_randomly(&history, &mut rng)[1..]
            .iter()
            .map(|it| parse_entry(it))
        {
            let (time, body) = (
                entry.get_timestamp("ts").unwrap().increment.into(),
                entry.get_document("o").unwrap(),
            );
            match (entry.get_str("op").unwrap(), body.get_array("applyOps")) {
                ("n", _) => {}
                (_, Ok(operations)) => operations
                    .iter()
                    .for_each(|it| apply_strictly(&mut state, it.as_document().unwrap())),
                _ => apply_strictly(&mut state, &entry),
            }
            if body.contains_key("partialTxn") {
                assert_eq!(time, previous_time, "seed {seed}");
                part_count += 1;
                continue;
            }
            assert!(time > previous_time, "seed {seed}");
            assert_eq!(state, history.get_state(time), "seed {seed}, time {time}");
            previous_time = time;
        }
        assert_eq!(previous_time, history.end, "seed {seed}");
    }
    assert!(part_count > 1000, "{part_count}");
}

#[test]
fn the_operations_do_not_depend_on_the_order_of_delivery() {
    let list_operations = |output: Vec<Vec<u8>>| {
        let entries = output.into_iter().map(|it| parse_entry(&it));
        let changes = entries.filter(|it| it.get_str("op").unwrap() != "n");
        Vec::from_iter(changes.map(|it| (it.get("o").cloned(), it.get("shards").cloned())))
    };
    for seed in 0..SEED_COUNT {
        let mut rng = Rng::with_seed(seed);
        let history = generate_cluster_history(&mut rng);
        let [one, other] = [(); 2].map(|()| list_operations(merge_randomly(&history, &mut rng)));
        assert_eq!(one, other, "seed {seed}");
    }
}

fn start_merger(shard_count: usize) -> Merger {
    resume_merger(
        &[Merger::build_first_entry(to_ts(0))],
        &vec![1; shard_count],
    )
}

fn drain_all(merger: &mut Merger) -> Vec<Document> {
    let mut output = Vec::new();
    merger.drain_entries(to_ts(1000), &mut output);
    output.iter().map(|it| parse_entry(it)).collect()
}

#[test]
fn only_users_operations_and_relocations_are_selected() {
    let mark = |mut entry: Document, is_marked: bool| {
        entry.insert("fromMigrate", is_marked);
        entry.insert("ui", Uuid::from_bytes([7; 16]));
        entry
    };
    let insert = |name: &str| build_insert(name, doc! { "_id": 1 });
    let no_op = |details| doc! { "op": "n", "ns": "a.b", "o": {}, "o2": details };
    let rename = |from| build_command("a", doc! { "renameCollection": from, "to": "a.b" });
    for (entry, expected_body) in [
        (mark(insert("a.b"), false), Some(doc! { "_id": 1 })),
        (mark(insert("a.b"), true), None),
        (
            mark(insert("a.tmpAb1cD.convertToCapped.b"), true),
            Some(doc! { "_id": 1 }),
        ),
        (insert("a.system.resharding.0a"), None),
        (insert("config.cache.chunks.a.b"), None),
        (
            build_command("a", doc! { "createIndexes": "system.resharding.0a" }),
            None,
        ),
        (mark(build_command("a", doc! { "create": "b" }), true), None),
        (mark(rename("a.c"), true), None),
        (
            mark(rename("a.system.resharding.0a"), true),
            Some(doc! { "relocate": "b", "resharded": true }),
        ),
        (
            mark(build_command("a", doc! { "drop": "system.views" }), true),
            Some(doc! { "relocate": "system.views" }),
        ),
        (
            no_op(doc! { "shardCollection": "a.b", "shardKey": { "k": 1 } }),
            Some(doc! {}),
        ),
        (
            no_op(
                doc! { "reshardCollection": "a.b", "reshardUUID": Uuid::new(), "shardKey": { "k": 1 } },
            ),
            Some(doc! { "relocate": "b", "resharded": true, "shardKey": { "k": 1 } }),
        ),
        (no_op(doc! { "migrateChunkToNewShard": "a.b" }), None),
    ] {
        let mut merger = start_merger(1);
        merger
            .push_entry(0, &encode_entry(entry.clone(), 1))
            .unwrap();
        let body = drain_all(&mut merger).pop().map(|merged| {
            let body = merged.get_document("o").unwrap();
            let inner = body
                .get_array("applyOps")
                .map(|it| it[0].as_document().unwrap());
            inner
                .map_or(body, |it| it.get_document("o").unwrap())
                .clone()
        });
        assert_eq!(body, expected_body, "{entry}");
    }
}

#[test]
fn a_removed_shard_is_merged_up_to_its_removal_and_then_holds_nothing_back() {
    let mut merger = start_merger(2);
    for (shard, time) in [(0, 1), (1, 2), (0, 9)] {
        merger
            .push_entry(shard, &encode_entry(build_delete("a.b", time as i32), time))
            .unwrap();
    }
    assert_eq!(drain_all(&mut merger).len(), 2);
    merger.remove_shard(1, to_ts(5));
    assert!(drain_all(&mut merger).is_empty() && !merger.is_finished(1));
    let cleanup = build_command("a", doc! { "drop": "b" });
    merger.push_entry(1, &encode_entry(cleanup, 6)).unwrap();
    let times = Vec::from_iter(
        drain_all(&mut merger)
            .iter()
            .map(|it| it.get_timestamp("ts").unwrap()),
    );
    assert_eq!(times, [to_ts(9)]);
    assert!(merger.is_finished(1));
}

#[test]
fn a_commit_without_its_prepare_and_a_malformed_entry_are_rejected() {
    let commit = build_transaction_part(
        1,
        1,
        doc! { "commitTransaction": 1, "commitTimestamp": to_ts(2) },
    );
    for (entry, expected) in [
        (commit, "were not captured"),
        (doc! { "op": "i" }, "lacks the field"),
    ] {
        let error = start_merger(1)
            .push_entry(0, &encode_entry(entry, 3))
            .unwrap_err();
        assert!(
            error.contains(expected) && error.contains("\"shard0\""),
            "{error}"
        );
    }
}
