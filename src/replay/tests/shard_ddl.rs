//! What the DDL of a cluster's shards does to the target, with entries as servers log them.

use bson::{Document, Uuid, doc};

use super::fake_target::{FakeTarget, build_events, parse_name};
use crate::catalog::spec::get_index_name;
use crate::oplog::tests::entries::build_command;
use crate::replay::ddl_planner::plan_ddl;
use crate::target::catalog::TargetCatalog;
use crate::target::checkpoint::ApplyMode;

fn build_entry(uuid: u8, command: Document) -> Document {
    let mut entry = build_command("a", command);
    entry.extend(doc! { "ui": Uuid::from_bytes([uuid; 16]), "shards": ["s"] });
    entry
}

fn build_create(uuid: u8) -> Document {
    build_entry(uuid, doc! { "create": "b", "idIndex": { "v": 2 } })
}

fn build_drop(uuid: u8) -> Document {
    build_entry(uuid, doc! { "drop": "b" })
}

fn build_relocation(uuid: u8, is_resharded: bool) -> Document {
    build_entry(uuid, doc! { "relocate": "b", "resharded": is_resharded })
}

/// Returns the index names of `a.b` after `entries`, or `None` if it does not exist then.
fn apply_entries(
    mut target: FakeTarget,
    entries: Vec<Document>,
) -> Result<Option<Vec<String>>, String> {
    let mut catalog = TargetCatalog::default();
    for event in build_events(entries) {
        let planned = plan_ddl(&event, ApplyMode::Consistent, &mut catalog, &mut target);
        for command in planned.map_err(|it| it.to_string())?.plan.commands {
            target.execute(&command);
        }
    }
    let found = target.collections.get(&parse_name("a.b"));
    Ok(found.map(|it| {
        it.indexes
            .iter()
            .map(|index| get_index_name(index).into())
            .collect()
    }))
}

#[test]
fn only_a_users_drop_removes_the_collection() {
    let drop_database = build_entry(0, doc! { "dropDatabase": 1 });
    for (case, moves, live_uuid) in [
        ("7.0 movePrimary", vec![build_create(2), build_drop(1)], 2),
        (
            "7.0 failed movePrimary",
            vec![build_create(2), build_drop(2)],
            1,
        ),
        (
            "8.0 movePrimary",
            vec![build_create(2), build_relocation(1, false)],
            2,
        ),
        (
            "8.0 failed movePrimary",
            vec![build_create(2), build_relocation(2, false)],
            1,
        ),
        ("8.3 movePrimary", vec![build_relocation(1, false)], 2),
        (
            "movePrimary of a sharded collection",
            vec![build_create(1)],
            1,
        ),
        (
            "resharding",
            vec![build_relocation(2, true), build_drop(1)],
            2,
        ),
        (
            "a shard's part of a drop",
            vec![build_relocation(1, false)],
            1,
        ),
        ("a shard's dropDatabase", vec![drop_database], 1),
    ] {
        let mut entries = [vec![build_create(1)], moves].concat();
        assert_eq!(
            apply_entries(FakeTarget::default(), entries.clone()),
            Ok(Some(vec![])),
            "{case}"
        );
        entries.push(build_drop(live_uuid));
        assert_eq!(
            apply_entries(FakeTarget::default(), entries),
            Ok(None),
            "{case}"
        );
    }
}

#[test]
fn a_drop_that_may_end_a_failed_move_is_rejected() {
    let mut target = FakeTarget::default();
    target.add_collection("a.b", doc! {}, &[]);
    let error = apply_entries(target, vec![build_create(2), build_drop(2)]).unwrap_err();
    assert!(error.contains("failed movePrimary"), "{error}");
}

#[test]
fn an_index_exists_once_every_shard_has_committed_it() {
    let spec = |field: &str| doc! { "key": { field: 1 }, "name": "x", "unique": true };
    let build_step = |name: &str, build: u8| {
        build_entry(
            1,
            doc! { name: "b", "indexBuildUUID": Uuid::from_bytes([build; 16]), "indexes": [spec("k")] },
        )
    };
    let [start, commit, abort] = ["startIndexBuild", "commitIndexBuild", "abortIndexBuild"]
        .map(|name| move |build| build_step(name, build));
    let mut immediate = doc! { "createIndexes": "b" };
    immediate.extend(spec("k"));
    let immediate = build_entry(1, immediate);
    let drop_index = |field| {
        let mut entry = build_entry(1, doc! { "dropIndexes": "b", "index": "x" });
        entry.insert("o2", spec(field));
        entry
    };
    for (index, (steps, exists)) in [
        (vec![start(1), start(2), commit(1)], false),
        (vec![start(1), start(2), commit(1), commit(2)], true),
        (vec![start(1), start(2), commit(1), abort(2)], false),
        (vec![start(1), start(2), abort(1), commit(2)], false),
        (vec![start(1), abort(1), start(2), commit(2)], true),
        (vec![start(1), immediate.clone()], false),
        (vec![immediate.clone(), start(1)], false),
        (vec![immediate.clone(), start(1), commit(1)], true),
        (vec![immediate.clone(), drop_index("outdated")], true),
        (
            vec![immediate.clone(), drop_index("k"), drop_index("k")],
            false,
        ),
    ]
    .into_iter()
    .enumerate()
    {
        let indexes = apply_entries(
            FakeTarget::default(),
            [vec![build_create(1)], steps].concat(),
        );
        assert_eq!(
            indexes.unwrap().unwrap().len(),
            usize::from(exists),
            "case {index}"
        );
    }
}
