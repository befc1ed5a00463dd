//! Selecting the writes that form one transaction on the target.

use bson::{Document, doc};
use fastrand::Rng;

use super::fake_target::{FakeTarget, build_events, parse_name};
use crate::oplog::tests::entries::*;
use crate::replay::runs::{RunLimiter, is_single_transaction, truncate_for_capped};
use crate::replay::sharding::truncate_at_data_move;
use crate::target::catalog::TargetCatalog;
use crate::target::checkpoint::ApplyMode;

fn build_transaction(write_count: usize) -> Document {
    build_transaction_part(
        1,
        0,
        doc! { "applyOps": vec![build_delete("a.b", 1); write_count] },
    )
}

fn load_capped_catalog() -> TargetCatalog {
    let (mut target, mut catalog) = (FakeTarget::default(), TargetCatalog::default());
    let unique = [doc! { "key": { "x": 1 }, "name": "x", "unique": true }];
    for (name, size, indexes) in [
        ("a.capped", 4096, &[][..]),
        ("a.lifted", 1i64 << 50, &[]),
        ("a.unique", 1 << 50, &unique),
    ] {
        target.add_collection(name, doc! { "capped": true, "size": size }, indexes);
        catalog
            .find_collection(&mut target, &parse_name(name))
            .unwrap();
    }
    catalog
}

#[test]
fn a_run_never_splits_a_transaction_or_crosses_ddl_or_the_end_of_a_dump() {
    for seed in 0..SEED_COUNT {
        let mut rng = Rng::with_seed(seed);
        let events = build_events((0..30).map(|_| match rng.usize(..8) {
            0 => build_command("a", doc! { "drop": "b" }),
            write_count => build_transaction(write_count),
        }));
        let (mut limiter, mut remaining, end) =
            (RunLimiter::new(), &events[..], to_ts(rng.u64(..32)));
        while let Some(next) = remaining.first() {
            let mode = if next.entry.ts > end {
                ApplyMode::Consistent
            } else {
                ApplyMode::OverDump { end }
            };
            if next.is_ddl() {
                remaining = &remaining[1..];
                continue;
            }
            let run = limiter.select_run(remaining, mode);
            let last_entry = run.last().unwrap().entry;
            assert!(
                remaining
                    .get(run.len())
                    .is_none_or(|it| it.entry != last_entry),
                "seed {seed}"
            );
            assert!(!run.iter().any(|event| event.is_ddl()), "seed {seed}");
            assert_eq!(next.entry.ts > end, last_entry.ts > end, "seed {seed}");
            if rng.bool() {
                limiter.record_failure(run);
            } else {
                limiter.record_success();
                remaining = &remaining[run.len()..];
            }
        }
    }
}

#[test]
fn failures_halve_a_run_and_only_an_explicit_split_divides_a_transaction() {
    let (events, mut limiter) = (
        build_events(vec![build_transaction(4); 4]),
        RunLimiter::new(),
    );
    for expected_len in [16, 8, 4, 4] {
        let run = limiter.select_run(&events, ApplyMode::Consistent);
        assert_eq!(
            (run.len(), is_single_transaction(run)),
            (expected_len, expected_len == 4)
        );
        limiter.record_failure(run);
    }
    limiter.split_transaction(&events[..4]);
    assert_eq!(limiter.select_run(&events, ApplyMode::Consistent).len(), 2);
}

#[test]
fn a_capped_collection_ends_a_run_where_coalescing_would_change_the_result() {
    let insert = |id: i32| build_insert("a.capped", doc! { "_id": id });
    let update = |name| build_update(name, 1, doc! { "_id": 1 });
    for (entries, expected_len) in [
        (vec![insert(1), update("a.other"), insert(2)], 3),
        (vec![insert(1), update("a.capped"), insert(2)], 1),
        (vec![update("a.capped"), update("a.capped"), insert(2)], 3),
        (vec![update("a.capped"), insert(1)], 1),
        (
            vec![
                build_insert("a.lifted", doc! { "_id": 1 }),
                update("a.lifted"),
            ],
            2,
        ),
        (vec![update("a.unique"), update("a.unique")], 1),
        (vec![insert(1), insert(2), insert(1)], 2),
        (vec![insert(1), build_delete("a.capped", 1), insert(1)], 3),
    ] {
        let events = build_events(entries);
        assert_eq!(
            truncate_for_capped(&events, &load_capped_catalog()).len(),
            expected_len
        );
    }
}

#[test]
fn a_chunk_migration_ends_a_run_and_then_fails() {
    let mark = |mut entry: Document| {
        entry.insert("fromMigrate", true);
        entry
    };
    let local_clone = mark(build_insert("a.capped", doc! { "_id": 1 }));
    let moved = doc! { "applyOps": [build_delete("a.b", 1), mark(build_delete("a.b", 2))] };
    let (events, catalog) = (
        build_events([local_clone, build_command("admin", moved)]),
        load_capped_catalog(),
    );
    assert_eq!(truncate_at_data_move(&events, &catalog).unwrap().len(), 1);
    let error = truncate_at_data_move(&events[1..], &catalog).unwrap_err();
    assert!(error.to_string().contains("chunk migration"), "{error}");
}
