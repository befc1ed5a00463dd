//! The DDL planner, against a catalog in memory.

use std::collections::BTreeMap;

use bson::{Bson, Document, Uuid, doc};
use fastrand::Rng;

use super::fake_target::{FakeTarget, build_events, parse_name, to_document};
use crate::catalog::command::Command;
use crate::oplog::NamespaceFilter;
use crate::oplog::mapping::NamespaceMapper;
use crate::oplog::tests::entries::*;
use crate::replay::ReplayError;
use crate::replay::ddl_planner::{DdlPlan, plan_ddl};
use crate::target::catalog::{Plan, TargetCatalog};
use crate::target::checkpoint::ApplyMode;
use crate::target::metadata::CollectionMetadata;
use crate::target::state_collection::StateCollection;

struct Harness {
    target: FakeTarget,
    catalog: TargetCatalog,
    mode: ApplyMode,
}

impl Harness {
    fn new(mode: ApplyMode) -> Harness {
        let mut state = StateCollection::Shared;
        if mode.is_managed() {
            state = StateCollection::Managed("job".into());
        }
        Harness {
            target: FakeTarget::default(),
            catalog: TargetCatalog::new(state, NamespaceMapper::default()),
            mode,
        }
    }

    fn over_dump() -> Harness {
        Harness::new(ApplyMode::OverDump { end: to_ts(99) })
    }

    /// The commands that follow the commit. It creates a reservation's placeholder first.
    fn plan_entry(&mut self, mut entry: Document) -> Result<Vec<Command>, ReplayError> {
        entry.insert("ui", Uuid::new());
        let event = build_events([entry]).remove(0);
        let DdlPlan {
            mut plan,
            reservation,
        } = plan_ddl(&event, self.mode, &mut self.catalog, &mut self.target)?;
        if let Some(reservation) = reservation {
            reservation
                .create_commands
                .iter()
                .for_each(|it| self.target.execute(it));
            let uuid = self.target.collections[&reservation.placeholder].uuid;
            reservation.plan_finish(uuid, &mut self.catalog, &mut plan);
        }
        Ok(plan.commands)
    }

    fn apply_command(&mut self, command: Document) -> Result<Vec<Document>, ReplayError> {
        let commands = self.plan_entry(build_command("a", command))?;
        commands.iter().for_each(|it| self.target.execute(it));
        Ok(commands.iter().map(|it| to_document(&it.body)).collect())
    }

    fn get_metadata(&self, name: &str) -> &CollectionMetadata {
        self.catalog.get_metadata(&parse_name(name))
    }

    fn list_names(&self) -> Vec<&str> {
        self.target
            .collections
            .keys()
            .map(|it| it.as_str())
            .collect()
    }
}

/// A collection's `validationLevel` or a view's `viewOn`, and each index's TTL by its name.
type ModelCollection = (String, BTreeMap<String, Option<i32>>);
type Model = BTreeMap<String, ModelCollection>;

fn build_create(collection: &str, level: &str) -> Document {
    let id_index = doc! { "v": 2, "key": { "_id": 1 }, "name": "_id_" };
    doc! { "create": collection, "validationLevel": level, "idIndex": id_index }
}

/// Makes one random, valid change to `source`, and returns its entry.
fn change_randomly(source: &mut Model, rng: &mut Rng) -> Document {
    let (database, collection) = (
        ["a", "b"][rng.usize(..2)],
        ["c", "d", "view"][rng.usize(..3)],
    );
    let (name, value) = (format!("{database}.{collection}"), rng.u32(..).to_string());
    if collection == "view" {
        let op = match source.insert(name.clone(), (value.clone(), BTreeMap::new())) {
            None => "i",
            Some(_) if rng.bool() => "u",
            Some(_) => source.remove(&name).map_or("", |_| "d"),
        };
        let definition = if op == "d" {
            doc! { "_id": name }
        } else {
            doc! { "_id": name, "viewOn": value }
        };
        return doc! { "op": op, "ns": format!("{database}.system.views"), "o": definition };
    }
    let Some((level, indexes)) = source.get_mut(&name) else {
        source.insert(name, (value.clone(), BTreeMap::new()));
        return build_command(database, build_create(collection, &value));
    };
    let (index, other) = (
        ["x", "y"][rng.usize(..2)],
        ["a.c", "a.d", "b.c"][rng.usize(..3)],
    );
    let command = match rng.u8(..12) {
        0 => {
            source.retain(|name, _| !name.starts_with(database));
            doc! { "dropDatabase": 1 }
        }
        1 => source
            .remove(&name)
            .map(|_| doc! { "drop": collection })
            .unwrap(),
        2 | 3 if other != name => {
            let moved = source.remove(&name).unwrap();
            doc! { "renameCollection": name, "to": other, "dropTarget": source.insert(other.into(), moved).is_some() }
        }
        4 => {
            level.clone_from(&value);
            doc! { "collMod": collection, "validationLevel": value }
        }
        _ if indexes.remove(index).is_some() => doc! { "dropIndexes": collection, "index": index },
        _ => {
            let ttl = rng.bool().then(|| rng.i32(0..1000));
            indexes.insert(index.into(), ttl);
            let mut spec = doc! { "createIndexes": collection, "key": { index: 1 }, "name": index };
            spec.extend(ttl.map(|seconds| ("expireAfterSeconds".into(), seconds.into())));
            spec
        }
    };
    build_command(database, command)
}

/// What the target has, with the TTLs that the metadata holds back.
fn read_model(harness: &Harness) -> Model {
    let mut model = Model::new();
    for (name, collection) in &harness.target.collections {
        let (options, mut indexes) = (&collection.options, BTreeMap::new());
        for index in collection.indexes.iter().map(to_document) {
            assert!(
                !index.contains_key("expireAfterSeconds"),
                "{name:?} has an armed TTL"
            );
            let index = index.get_str("name").unwrap();
            let ttl = harness.catalog.get_metadata(name).find_index_expiry(index);
            indexes.insert(index.into(), ttl.and_then(Bson::as_i32));
        }
        let value = options
            .get_str("viewOn")
            .or(options.get_str("validationLevel"));
        model.insert(name.as_str().into(), (value.unwrap().into(), indexes));
    }
    model
}

#[test]
fn plans_reproduce_the_sources_catalog_even_if_a_failure_repeats_their_commands() {
    for seed in 0..SEED_COUNT {
        let (mut rng, mut source) = (Rng::with_seed(seed), Model::new());
        let mut harness =
            Harness::new([ApplyMode::Consistent, ApplyMode::Replication][rng.usize(..2)]);
        for _ in 0..40 {
            let commands = harness
                .plan_entry(change_randomly(&mut source, &mut rng))
                .unwrap();
            let interrupted = &commands[..rng.usize(..=commands.len())];
            for command in interrupted.iter().chain(&commands) {
                harness.target.execute(command);
            }
            assert_eq!(read_model(&harness), source, "seed {seed}");
        }
    }
}

#[test]
fn a_managed_target_never_changes_another_clients_collection() {
    let mut harness = Harness::new(ApplyMode::Replication);
    harness.target.add_collection("a.foreign", doc! {}, &[]);
    harness.apply_command(build_create("own", "off")).unwrap();
    for command in [
        build_create("foreign", "off"),
        doc! { "collMod": "foreign", "validationLevel": "off" },
        doc! { "dropIndexes": "foreign", "index": "x" },
        doc! { "renameCollection": "a.own", "to": "a.foreign", "dropTarget": true },
    ] {
        let error = harness.apply_command(command).unwrap_err();
        assert!(
            matches!(&error, ReplayError::NameTaken { name, .. } if name == "a.foreign"),
            "{error}"
        );
    }
    harness.apply_command(doc! { "drop": "foreign" }).unwrap();
    harness.apply_command(doc! { "dropDatabase": 1 }).unwrap();
    assert_eq!(harness.list_names(), ["a.foreign"]);
}

#[test]
fn dropping_a_database_spares_what_the_filter_excludes() {
    let mut harness = Harness::new(ApplyMode::Consistent);
    harness.catalog.mapper.filter = NamespaceFilter::new().exclude("a.kept");
    harness.target.add_collection("a.kept", doc! {}, &[]);
    harness.target.add_collection("a.dropped", doc! {}, &[]);
    harness.apply_command(doc! { "dropDatabase": 1 }).unwrap();
    assert_eq!(harness.list_names(), ["a.kept"]);
}

#[test]
fn an_existing_collection_is_kept_rejected_or_replaced_by_mode_and_options() {
    let create_over = |mut harness: Harness, level| {
        harness
            .target
            .add_collection("a.b", doc! { "validationLevel": "off" }, &[]);
        harness.apply_command(build_create("b", level))
    };
    assert_eq!(
        create_over(Harness::new(ApplyMode::Consistent), "off").unwrap(),
        []
    );
    let error = create_over(Harness::new(ApplyMode::Consistent), "strict").unwrap_err();
    assert!(error.to_string().contains("with other options"), "{error}");
    let expected = [
        doc! { "drop": "b" },
        doc! { "create": "b", "validationLevel": "off" },
    ];
    assert_eq!(create_over(Harness::over_dump(), "off").unwrap(), expected);
}

#[test]
fn over_a_dump_a_new_or_modified_index_is_deferred() {
    let mut harness = Harness::over_dump();
    let existing = doc! { "key": { "x": 1 }, "name": "x", "hidden": true };
    harness.target.add_collection("a.b", doc! {}, &[existing]);
    let create = doc! { "createIndexes": "b", "key": { "y": 1 }, "name": "y", "unique": true };
    assert_eq!(harness.apply_command(create).unwrap(), []);
    let unhide = doc! { "collMod": "b", "index": { "keyPattern": { "x": 1.0 }, "hidden": false } };
    assert_eq!(
        harness.apply_command(unhide).unwrap(),
        [doc! { "dropIndexes": "b", "index": "x" }]
    );
    assert_eq!(
        Vec::from_iter(
            harness
                .get_metadata("a.b")
                .deferred_indexes
                .iter()
                .map(to_document)
        ),
        [
            doc! { "key": { "y": 1 }, "name": "y", "unique": true },
            doc! { "key": { "x": 1 }, "name": "x" }
        ]
    );
}

#[test]
fn over_a_dump_only_a_collection_that_the_entries_created_can_be_renamed() {
    let mut harness = Harness::over_dump();
    harness.target.add_collection("a.dumped", doc! {}, &[]);
    harness.apply_command(build_create("new", "off")).unwrap();
    let error = harness
        .apply_command(doc! { "renameCollection": "a.dumped", "to": "a.x" })
        .unwrap_err();
    assert!(error.to_string().contains("may have missed it"), "{error}");
    harness
        .apply_command(doc! { "renameCollection": "a.new", "to": "a.x" })
        .unwrap();
    assert_eq!(harness.list_names(), ["a.dumped", "a.x"]);
}

#[test]
fn raising_a_ttl_that_was_still_running_is_an_error() {
    for (seconds, ran_until, is_error) in [
        (5, 1_700_000_000, false),
        (99, 1_700_000_000, true),
        (99, 1_600_000_000, false),
    ] {
        let mut harness = Harness::new(ApplyMode::Consistent);
        harness.target.add_collection("a.b", doc! {}, &[]);
        let metadata = CollectionMetadata {
            expiry: Some(10.into()),
            ttl_ran_until: Some(ran_until),
            ..CollectionMetadata::default()
        };
        harness
            .catalog
            .set_metadata(&parse_name("a.b"), metadata, &mut Plan::default());
        match harness.apply_command(doc! { "collMod": "b", "expireAfterSeconds": seconds }) {
            Ok(commands) => assert_eq!((is_error, commands), (false, Vec::new())),
            Err(error) => assert!(is_error && matches!(error, ReplayError::MayHaveExpired { .. })),
        }
    }
}

#[test]
fn an_index_build_is_recorded_until_it_ends() {
    let mut harness = Harness::new(ApplyMode::Replication);
    harness.apply_command(build_create("b", "off")).unwrap();
    for (command, expected) in [("startIndexBuild", vec!["x"]), ("abortIndexBuild", vec![])] {
        harness
            .apply_command(doc! { command: "b", "indexes": [{ "name": "x" }] })
            .unwrap();
        assert_eq!(
            harness
                .get_metadata("a.b")
                .origin
                .as_ref()
                .unwrap()
                .unfinished_indexes,
            expected
        );
    }
}

#[test]
fn an_invalid_command_is_rejected_with_its_cause() {
    for (command, cause) in [
        (doc! { "frobnicate": "b" }, "\"frobnicate\", is unknown"),
        (doc! { "collMod": "b" }, "no \"a.b\" to modify"),
        (doc! { "renameCollection": "a.b" }, "no new name"),
        (
            doc! { "renameCollection": "a.b", "to": "a.c" },
            "no \"a.b\" to rename",
        ),
        (doc! { "dropIndexes": "b" }, "no field `index`"),
        (
            doc! { "create": "b", "timeseries": {} },
            "no system.buckets",
        ),
    ] {
        let error = Harness::new(ApplyMode::Consistent)
            .apply_command(command)
            .unwrap_err();
        assert!(error.to_string().contains(cause), "{error}");
    }
}
