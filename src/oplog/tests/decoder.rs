//! The decoder and the DDL parser.

use bson::{Document, doc};
use fastrand::Rng;

use super::entries::*;
use crate::oplog::ddl::{DdlKind, is_ddl};
use crate::oplog::decoder::Decoder;
use crate::oplog::event::{EventKind, SourceEvent};

fn decode_one(entry: Document) -> SourceEvent {
    let [event] = decode_entry(entry, 1).unwrap().try_into().unwrap();
    event
}

/// A tree of `applyOps` whose leaves are appended to `expected` as a kind, a namespace and a body.
fn generate_operation(
    rng: &mut Rng,
    depth: u32,
    expected: &mut Vec<(EventKind, String, Document)>,
) -> Document {
    let (namespace, id) = (format!("db{}.c.{}", rng.u8(..2), rng.u8(..2)), rng.i32(..));
    let (kind, operation) = match rng.u8(..5) {
        0 => (
            EventKind::Insert,
            build_insert(&namespace, doc! { "_id": id, "a": 1 }),
        ),
        1 => (
            EventKind::Update,
            build_update(
                &namespace,
                id,
                doc! { "$v": 2, "diff": { "u": { "a": id } } },
            ),
        ),
        2 => (EventKind::Delete, build_delete(&namespace, id)),
        3 if depth < 4 => {
            let children = (0..rng.u8(..5)).map(|_| generate_operation(rng, depth + 1, expected));
            return build_command("admin", doc! { "applyOps": Vec::from_iter(children) });
        }
        _ => return doc! { "op": "n", "ns": namespace, "o": { "msg": "noop" } },
    };
    expected.push((
        kind,
        namespace,
        operation.get_document("o").unwrap().clone(),
    ));
    operation
}

#[test]
fn nested_operations_are_flattened_in_order() {
    for seed in 0..SEED_COUNT {
        let (mut rng, mut expected) = (Rng::with_seed(seed), Vec::new());
        let operations =
            Vec::from_iter((0..6).map(|_| generate_operation(&mut rng, 0, &mut expected)));
        let events =
            decode_entry(build_command("admin", doc! { "applyOps": operations }), 1).unwrap();
        let describe =
            |it: &SourceEvent| (it.kind, it.namespace.as_str().to_owned(), parse_body(it));
        assert_eq!(
            Vec::from_iter(events.iter().map(describe)),
            expected,
            "seed {seed}"
        );
    }
}

#[test]
fn a_truncated_entry_is_rejected_and_a_damaged_one_never_panics() {
    for seed in 0..SEED_COUNT {
        let mut rng = Rng::with_seed(seed);
        let operations = [
            generate_operation(&mut rng, 0, &mut Vec::new()),
            build_command("a", doc! { "create": "b" }),
        ];
        let mut bytes = encode_entry(
            build_command("admin", doc! { "applyOps": operations.to_vec() }),
            1,
        );
        let (mut decoder, length) = (Decoder::default(), rng.usize(..bytes.len()));
        assert!(
            decoder
                .decode_entry(&bytes[..length], to_entry_id(1))
                .is_err(),
            "seed {seed}"
        );
        for _ in 0..20 {
            let index = rng.usize(..bytes.len());
            bytes[index] = rng.u8(..);
            _ = decoder.decode_entry(&bytes, to_entry_id(1));
        }
    }
}

#[test]
fn an_invalid_entry_is_rejected_with_its_cause() {
    let mut nested = build_insert("a.b", doc! { "_id": 1 });
    for _ in 0..67 {
        nested = build_command("admin", doc! { "applyOps": [nested] });
    }
    for (entry, cause) in [
        (
            doc! { "op": "xi", "ns": "a.b", "o": {} },
            "\"xi\", is unknown",
        ),
        (doc! { "op": "i", "ns": "a.b" }, "`o` is missing"),
        (
            doc! { "op": "i", "ns": 7, "o": {} },
            "`ns` has the wrong type",
        ),
        (build_insert("database", doc! {}), "not a collection's name"),
        (build_command("a", doc! {}), "command is malformed"),
        (
            build_command("admin", doc! { "applyOps": [1] }),
            "array is malformed",
        ),
        (nested, "too deeply"),
    ] {
        let error = decode_entry(entry, 1).unwrap_err();
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn only_a_users_apply_ops_makes_an_insert_idempotent() {
    let mut insert = build_insert("a.b", doc! { "_id": 1 });
    insert.insert("o2", doc! { "_id": 1 });
    let operations = doc! { "applyOps": [&insert] };
    for (entry, is_idempotent) in [
        (insert.clone(), false),
        (build_transaction_part(1, 0, operations.clone()), false),
        (build_command("admin", operations), false),
        (
            build_command("admin", doc! { "applyOps": [&insert], "$db": "admin" }),
            true,
        ),
    ] {
        assert_eq!(
            decode_one(entry.clone()).flags.is_idempotent,
            is_idempotent,
            "{entry}"
        );
    }
}

#[test]
fn a_replacement_in_apply_ops_gets_its_id_and_inherits_from_migrate() {
    let mut entry = build_command(
        "admin",
        doc! { "applyOps": [build_update("a.b", 7, doc! { "x": 1 })] },
    );
    entry.insert("fromMigrate", true);
    let event = decode_one(entry);
    assert_eq!(event.body(), doc! { "_id": 7, "x": 1 }.to_vec().unwrap());
    assert!(event.flags.is_from_migrate);
}

#[test]
fn each_command_is_parsed_into_its_kind_namespace_and_arguments() {
    for (command, kind, namespace) in [
        (
            doc! { "create": "b", "capped": true },
            DdlKind::Create,
            "a.b",
        ),
        (
            doc! { "collMod": "b", "validator": {} },
            DdlKind::Modify,
            "a.b",
        ),
        (doc! { "drop": "b" }, DdlKind::Drop, "a.b"),
        (doc! { "drop": "system.views" }, DdlKind::DropAllViews, "a"),
        (doc! { "dropDatabase": 1 }, DdlKind::DropDatabase, "a"),
        (
            doc! { "renameCollection": "x.y", "to": "a.c" },
            DdlKind::Rename,
            "x.y",
        ),
        (
            doc! { "createIndexes": "b", "name": "i" },
            DdlKind::CreateIndex,
            "a.b",
        ),
        (
            doc! { "startIndexBuild": "b" },
            DdlKind::StartIndexBuild,
            "a.b",
        ),
        (
            doc! { "commitIndexBuild": "b" },
            DdlKind::CommitIndexBuild,
            "a.b",
        ),
        (
            doc! { "abortIndexBuild": "b" },
            DdlKind::AbortIndexBuild,
            "a.b",
        ),
        (
            doc! { "deleteIndexes": "b", "index": "i" },
            DdlKind::DropIndex,
            "a.b",
        ),
    ] {
        let entry = build_command("a", command.clone());
        assert!(is_ddl(&encode_entry(entry.clone(), 1)));
        let event = decode_one(entry);
        assert_eq!(
            (event.kind, event.namespace.as_str()),
            (EventKind::Ddl(kind), namespace)
        );
        assert_eq!(
            event.new_namespace.as_ref().map(|it| it.as_str()),
            command.get_str("to").ok()
        );
        assert_eq!(parse_body(&event), command.into_iter().skip(1).collect());
    }
}

#[test]
fn db_check_is_the_only_command_under_a_collections_namespace_and_changes_nothing() {
    for namespace in ["a.$cmd", "a.b", "a.system.views"] {
        let entry = doc! { "op": "c", "ns": namespace, "o": { "dbCheck": "a.b", "type": "batch" } };
        assert!(!is_ddl(&encode_entry(entry.clone(), 1)));
        assert!(decode_entry(entry, 1).unwrap().is_empty());
    }
    let other = decode_one(doc! { "op": "c", "ns": "a.b", "o": { "drop": "c" } });
    assert_eq!(other.kind, EventKind::Ddl(DdlKind::Unknown));
}

#[test]
fn a_write_to_system_views_is_ddl_on_its_view() {
    let create = decode_one(build_insert(
        "a.system.views",
        doc! { "_id": "a.v", "viewOn": "b" },
    ));
    assert_eq!(
        (create.kind, create.namespace.as_str()),
        (EventKind::Ddl(DdlKind::CreateView), "a.v")
    );
    assert_eq!(parse_body(&create), doc! { "viewOn": "b" });

    let foreign = decode_one(build_insert(
        "a.system.views",
        doc! { "_id": "other.v", "viewOn": "b" },
    ));
    assert_eq!(foreign.namespace.as_str(), "a.system.views");
}

#[test]
fn coll_mod_includes_the_options_of_o2() {
    let mut entry = build_command("a", doc! { "collMod": "b", "validationLevel": "off" });
    entry.insert(
        "o2",
        doc! { "backwardsIncompatibleCollModParameters": { "newer": true } },
    );
    assert_eq!(
        parse_body(&decode_one(entry)),
        doc! { "validationLevel": "off", "newer": true }
    );
}
