//! After a replay, the target equals the source.

use std::path::Path;
use std::process::Command;

use oplog_spool::bson::{Bson, DateTime, Document, Timestamp, doc};

use super::support::*;
use crate::migrate::support::wait_for_ttl_pass;
use crate::process::{Process, wait_until};
use crate::server::{BUSY_TTL_MONITOR, Server, TEST_COMMANDS};

#[test]
fn replay_of_the_sample_oplogs_equals_mongorestore() {
    let (restored, replayed) = (start_empty_target(), start_empty_target());
    for name in ["oplog-shop.bson", "oplog-edge.bson"] {
        let file = Path::new(env!("CARGO_MANIFEST_DIR"))
            .join("tests/data")
            .join(name);
        let empty_directory = tempfile::tempdir().unwrap();
        let mut restore = Command::new("mongorestore");
        restore.args(["--oplogReplay", "--uri", &restored.uri(), "--oplogFile"]);
        let restore_process = Process::spawn(restore.arg(&file).arg(empty_directory.path()));
        TestSpool::from_file(&file)
            .spawn_replay(&replayed, &["--arm-ttl"])
            .assert_success();
        restore_process.assert_success();
    }
    let mut expected = read_contents(&restored, true);
    // `mongorestore` sends the source's UUIDs, so the server renames conflicting collections to these.
    expected.retain(|name, _| !(name.starts_with("edge.tmp") && name.ends_with(".rename")));
    assert!(expected.len() > 15);
    assert_contents_equal(&expected, &read_contents(&replayed, true));
}

#[rustfmt::skip]
#[test]
fn all_collection_types_and_operations_are_replicated() {
    let (source, target) = (Server::start_replica_set(&[]), start_empty_target());
    let run = |command| drop(source.run_command("kinds", command));
    let set = |collection: &str, query: Document, update: Document| {
        run(doc! { "update": collection, "updates": [{ "q": query, "u": update, "multi": true }], "bypassDocumentValidation": true });
    };
    let build_readings = |from: i64| -> Vec<_> {
        (from..from + 30).map(|n| doc! { "at": DateTime::from_millis(4_000_000_000_000 + n * 1000), "m": n % 3, "v": n }).collect()
    };

    run(doc! { "create": "checked", "validator": { "ok": true } });
    run(doc! { "insert": "checked", "documents": [{ "_id": 1 }], "bypassDocumentValidation": true });
    run(doc! { "create": "folded", "collation": { "locale": "en", "strength": 2 } });
    run(doc! { "insert": "folded", "documents": [{ "_id": "a" }, { "_id": 1 }] });
    run(doc! { "createIndexes": "folded", "indexes": [{ "key": { "s": 1 }, "name": "s", "collation": { "locale": "simple" } }] });
    run(doc! { "create": "capped", "capped": true, "size": 4096, "max": 5 });
    run(doc! { "insert": "capped", "documents": [{ "_id": 3, "n": 3 }, { "_id": 1, "n": 1 }, { "_id": 2, "n": 2 }] });
    run(doc! { "createIndexes": "capped", "indexes": [{ "key": { "n": 1 }, "name": "n", "unique": true, "sparse": true }] });
    run(doc! { "create": "clustered", "clusteredIndex": { "key": { "_id": 1 }, "unique": true }, "expireAfterSeconds": 1_000_000 });
    run(doc! { "insert": "clustered", "documents": (0..250).map(|id| doc! { "_id": id }).collect::<Vec<_>>() });
    for series in ["series", "dropped"] {
        run(doc! { "create": series, "timeseries": { "timeField": "at", "metaField": "m" }, "expireAfterSeconds": 5000 });
        run(doc! { "insert": series, "documents": build_readings(0) });
    }
    let expiring = doc! { "key": { "at": 1 }, "name": "at", "expireAfterSeconds": 4000, "partialFilterExpression": { "m": 0 } };
    run(doc! { "createIndexes": "series", "indexes": [expiring] });
    run(doc! { "create": "old", "idIndex": { "key": { "_id": 1 }, "name": "_id_", "v": 1 } });
    run(doc! { "createIndexes": "old", "indexes": [{ "key": { "a": 1 }, "name": "a", "v": 1 }] });
    run(doc! { "create": "view", "viewOn": "folded", "pipeline": [], "collation": { "locale": "en", "strength": 2 } });
    let empty_ts = Timestamp { time: 0, increment: 0 };
    run(doc! { "insert": "odd", "documents": [{ "_id": 1, "t": empty_ts, "$v": 2, "a.b": 1, "": 0 }], "bypassEmptyTsReplacement": true });
    run(doc! { "createIndexes": "odd", "indexes": [{ "key": { "x": 1 }, "name": "x" }, { "key": { "y": 1 }, "name": "y" }] });
    run(doc! { "insert": "large", "documents": [{ "_id": 1, "text": "x".repeat((16 << 20) - 40) }] });
    source.run_command("gone", doc! { "create": "view", "viewOn": "nothing", "pipeline": [] });
    source.run_command("gone", doc! { "insert": "things", "documents": [{ "_id": 1 }] });
    let spool = TestSpool::from_oplog(&source);
    spool.spawn_replay(&target, &["--arm-ttl"]).assert_success();
    assert_servers_equal(&source, &target);

    // These operations modify documents that already exist on the target.
    set("checked", doc! {}, doc! { "$set": { "ok": false } });
    run(doc! { "delete": "folded", "deletes": [{ "q": {}, "limit": 0 }] });
    run(doc! { "insert": "folded", "documents": [{ "_id": "A" }, { "_id": 1.0 }] });
    set("folded", doc! {}, doc! { "$set": { "n": 1 } });
    for (id, n) in [(1, 0), (2, 1), (1, 2)] {
        set("capped", doc! { "_id": id }, doc! { "$set": { "n": n } });
    }
    run(doc! { "insert": "capped", "documents": [{ "_id": 9 }, { "_id": 8 }, { "_id": 7 }] });
    set("clustered", doc! {}, doc! { "$set": { "n": 1 } });
    run(doc! { "collMod": "clustered", "expireAfterSeconds": 2_000_000 });
    run(doc! { "insert": "series", "documents": build_readings(30) });
    run(doc! { "createIndexes": "series", "indexes": [{ "key": { "v": 1 }, "name": "v" }] });
    run(doc! { "collMod": "series", "timeseries": { "granularity": "minutes" } });
    run(doc! { "delete": "series", "deletes": [{ "q": { "m": 1 }, "limit": 0 }] });
    run(doc! { "collMod": "series", "timeseriesBucketsMayHaveMixedSchemaData": true });
    run(doc! { "drop": "dropped" });
    for _ in 0..2 {
        let out = doc! { "db": "kinds", "coll": "derived", "timeseries": { "timeField": "at" } };
        run(doc! { "aggregate": "series", "pipeline": [{ "$out": out }], "cursor": {} });
    }
    run(doc! { "collMod": "view", "viewOn": "folded", "pipeline": [{ "$limit": 1 }] });
    set("odd", doc! {}, doc! { "$set": { "x": 1 } });
    run(doc! { "collMod": "odd", "index": { "name": "x", "prepareUnique": true } });
    run(doc! { "collMod": "odd", "index": { "name": "x", "unique": true } });
    set("large", doc! {}, doc! { "$set": { "n": 1 } });
    run(doc! { "convertToCapped": "checked", "size": 8192 });
    source.run_admin_command(doc! { "renameCollection": "kinds.odd", "to": "moved.odd" });
    source.run_command("gone", doc! { "dropDatabase": 1 });
    source.run_admin_command(doc! { "setFeatureCompatibilityVersion": "7.0", "confirm": true });
    source.run_admin_command(doc! { "createUser": "someone", "pwd": "secret", "roles": [] });
    spool.capture_all(&source);
    spool.spawn_replay(&target, &["--arm-ttl"]).assert_success();
    assert_servers_equal(&source, &target);
    let version = target.run_admin_command(doc! { "getParameter": 1, "featureCompatibilityVersion": 1 });
    assert_eq!(version.get_document("featureCompatibilityVersion").unwrap().get_str("version").unwrap(), "8.0");
    assert_eq!(find_documents(&target, "admin.system.users"), []);
}

#[test]
fn version_1_updates_are_applied() {
    let target = start_empty_target();
    let modifiers =
        doc! { "$v": 1, "$set": { "b.c": 2, "list.2": 5, "a": 1 }, "$unset": { "old": true } };
    let spool = TestSpool::from_entries([
        build_insert("a.b", doc! { "_id": 1, "old": 0, "list": [0] }),
        doc! { "op": "u", "ns": "a.b", "o": modifiers, "o2": { "_id": 1 } },
    ]);
    spool.spawn_replay(&target, &[]).assert_success();
    let expected = doc! { "_id": 1, "list": [0, null, 5], "a": 1, "b": { "c": 2 } };
    assert_eq!(
        find_documents(&target, "a.b")[0].to_vec().unwrap(),
        expected.to_vec().unwrap()
    );
}

#[test]
fn invalid_entry_is_reported_and_all_earlier_entries_are_applied() {
    let target = start_empty_target();
    let cases = [
        (
            build_command("c0", doc! { "frobnicate": "things" }),
            "\"frobnicate\", is unknown",
        ),
        (
            build_command("admin", doc! { "frobnicate": 1 }),
            "\"frobnicate\", is unknown",
        ),
        (
            doc! { "op": "xi", "ns": "c2.things", "o": {} },
            "\"xi\", is unknown",
        ),
        (
            build_update("c3.things", 999, doc! { "u": { "n": 1 } }),
            "lacks",
        ),
        (
            doc! { "op": "d", "ns": "c4.things", "o": { "_id": 999 } },
            "lacks",
        ),
        (
            build_insert("c5.things", doc! { "_id": 7 }),
            "duplicate key",
        ),
        (build_update("c6.things", 7, doc! { "z": {} }), "malformed"),
        (
            build_transaction_entry(1, Some(3), doc! { "commitTransaction": 1 }),
            "not whole",
        ),
        (
            build_command(
                "c8",
                doc! { "create": "things", "capped": true, "size": 4096 },
            ),
            "other options",
        ),
        (
            build_command(
                "c9",
                doc! { "renameCollection": "c9.none", "to": "c9.things" },
            ),
            "to rename",
        ),
    ];
    for (case, (invalid_entry, reason)) in cases.into_iter().enumerate() {
        let ns = format!("c{case}.things");
        let build_valid_entry = |id| build_insert(&ns, doc! { "_id": id });
        let spool = TestSpool::from_entries(
            (1..=50)
                .map(build_valid_entry)
                .chain([invalid_entry])
                .chain((52..=80).map(build_valid_entry)),
        );
        for _ in 0..2 {
            let output = spool.spawn_replay(&target, &[]).assert_failure(reason);
            assert!(output.contains("record 51, at 1700000000:51"), "{output}");
            assert_eq!(find_ids(&target, &ns), Vec::from_iter(1..=50));
        }
    }
}

#[test]
fn ttl_indexes_delete_nothing_until_armed() {
    let target = Server::start_replica_set(BUSY_TTL_MONITOR);
    let old = DateTime::from_millis(1_600_000_000_000);
    let spool = TestSpool::from_entries([
        build_command("a", doc! { "create": "first" }),
        build_command(
            "a",
            doc! { "createIndexes": "first", "v": 2, "key": { "at": 1 }, "name": "at", "expireAfterSeconds": 60 },
        ),
        build_insert("a.first", doc! { "_id": 1, "at": old }),
        build_insert("a.first", doc! { "_id": 2, "at": old }),
        build_command(
            "a",
            doc! { "renameCollection": "a.first", "to": "a.second" },
        ),
        build_command(
            "a",
            doc! { "collMod": "second", "index": { "name": "at", "expireAfterSeconds": 90 } },
        ),
    ]);
    let output = spool.spawn_replay(&target, &[]).assert_success();
    assert!(
        output.contains("TTL indexes disarmed: 1") && output.contains("--arm-ttl"),
        "{output}"
    );
    wait_for_ttl_pass(&target);

    spool.append([build_update(
        "a.second",
        1,
        doc! { "u": { "at": DateTime::MAX } },
    )]);
    spool.spawn_replay(&target, &["--arm-ttl"]).assert_success();
    assert_eq!(
        list_indexes(&target, "a", "second")["at"]
            .get_i32("expireAfterSeconds")
            .unwrap(),
        90
    );
    wait_until(|| find_ids(&target, "a.second") == [1]);
}

#[test]
fn oversized_transaction_is_split() {
    let target = Server::start_replica_set(TEST_COMMANDS);
    let transaction = |operation: &dyn Fn(i32) -> Document| {
        let operations: Vec<_> = (0..70).map(operation).collect();
        TestSpool::from_entries([build_transaction_entry(
            1,
            None,
            doc! { "applyOps": operations },
        )])
    };
    let assert_split = |spool: TestSpool, query: Document| {
        let output = spool.spawn_replay(&target, &[]).assert_success();
        assert!(output.contains("too large for the target"), "{output}");
        let reply = target.run_command("a", doc! { "count": "b", "query": query });
        assert_eq!(reply.get_i32("n").unwrap(), 70);
    };

    // A real cache overflow depends on timing, so a fail point injects the error.
    let fail_point_data = doc! { "failCommands": ["commitTransaction"], "errorCode": 388 };
    target.run_admin_command(
        doc! { "configureFailPoint": "failCommand", "mode": { "times": 1 }, "data": fail_point_data },
    );
    assert_split(
        transaction(&|id| build_insert("a.b", doc! { "_id": id })),
        doc! {},
    );

    // Adding a field requires reading each document, and together they exceed the memory limit.
    let grow = doc! { "q": {}, "u": { "$set": { "text": "x".repeat(1 << 20) } }, "multi": true };
    target.run_command("a", doc! { "update": "b", "updates": [grow] });
    assert_split(
        transaction(&|id| build_update("a.b", id, doc! { "i": { "n": 1 } })),
        doc! { "n": 1 },
    );
}

/// Before 5.0, evictions are not logged, so an `_id` can be inserted twice without a delete.
#[test]
fn capped_collection_applies_unlogged_evictions() {
    let create = doc! { "create": "log", "capped": true, "size": 4096, "max": 3, "idIndex": { "v": 2, "key": { "_id": 1 }, "name": "_id_" } };
    let (spool, target) = (
        TestSpool::from_entries([build_command("db", create)]),
        start_empty_target(),
    );
    spool.spawn_replay(&target, &[]).assert_success();
    let ids = [
        9.into(),
        1.into(),
        2.into(),
        3.into(),
        Bson::Double(9.0),
        1.into(),
    ];
    spool.append(ids.map(|id: Bson| build_insert("db.log", doc! { "_id": id })));
    let dump_end = crate::server::format_timestamp(make_timestamp(7)).replace(':', ", ");
    spool
        .spawn_replay(
            &target,
            &["--dump-ended", &format!("Timestamp({dump_end})")],
        )
        .assert_success();
    let expected = [doc! { "_id": 1 }, doc! { "_id": 3 }, doc! { "_id": 9.0 }];
    assert_eq!(find_documents(&target, "db.log"), expected);
}
