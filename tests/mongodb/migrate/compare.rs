//! `compare`, with injected differences.

use oplog_spool::bson::{DateTime, doc};
use serde_json::{Value, json};

use super::support::*;
use crate::server::{
    IDLE_TTL_MONITOR, Server, TEST_COMMANDS, format_direct_uri, reserve_closed_address,
};

#[rustfmt::skip]
fn populate_server(server: &Server) {
    let (old, new) = (DateTime::from_millis(0), DateTime::from_millis(4_000_000_000_000));
    fill_collection(server, "db.large", 5000, 10_000);
    insert_documents(server, "db.small", (0..4).map(|id| doc! { "_id": id, "a": 1, "b": { "c": [1, 2], "d": 1 } }));
    server.run_command("db", doc! { "createIndexes": "small", "indexes": [{ "key": { "a": 1, "x": 1 }, "name": "pair" }] });
    server.run_command("db", doc! { "create": "view", "viewOn": "small", "pipeline": [] });
    server.run_command("db", doc! { "create": "log", "capped": true, "size": 4096 });
    fill_collection(server, "db.log", 3, 0);
    insert_documents(server, "db.sessions", [(0, old, 1), (1, old, 1), (2, old, 0), (3, new, 1)].map(|(id, at, guest)| doc! { "_id": id, "at": at, "guest": guest }));
    create_index(server, "db.sessions", "at", doc! { "expireAfterSeconds": 60, "partialFilterExpression": { "guest": 1 } });
}

fn delete_documents(server: &Server, collection: &str, ids: &[i32]) {
    server.run_command(
        "db",
        doc! { "delete": collection, "deletes": [{ "q": { "_id": { "$in": ids } }, "limit": 0 }] },
    );
}

#[rustfmt::skip]
#[test]
fn each_kind_of_difference_is_reported() {
    let (source, target) = (Server::start_replica_set(IDLE_TTL_MONITOR), Server::start_standalone(IDLE_TTL_MONITOR));
    let migration = TestMigration::new(&source, &target);
    let compare = |code| -> Value { serde_json::from_str(&migration.spawn_compare(&["--json", "--ns", "db"]).assert_exit(code, "result")).unwrap() };
    populate_server(&source);
    populate_server(&target);
    delete_documents(&source, "sessions", &[0]);
    delete_documents(&target, "sessions", &[1]);
    let equal = json!({ "result": "equal", "collections": 4, "views": 1, "documents": 5010, "expired": 2, "differences": [], "changed": [] });
    assert_eq!(compare(0), equal);

    delete_documents(&target, "sessions", &[2, 3]);
    delete_documents(&target, "large", &[0, 1, 2, 3, 4, 5, 6]);
    insert_documents(&target, "db.large", [doc! { "_id": "of another type" }]);
    update_documents(&target, "db.large", doc! { "_id": 4999 }, doc! { "$set": { "n": 4999.0 } });
    update_documents(&target, "db.small", doc! { "_id": 1 }, doc! { "$set": { "b": { "d": 1, "c": [1, 2] } } });
    update_documents(&target, "db.small", doc! { "_id": 2 }, doc! { "$set": { "b.c": [2, 1] } });
    target.run_command("db", doc! { "dropIndexes": "small", "index": "pair" });
    target.run_command("db", doc! { "createIndexes": "small", "indexes": [{ "key": { "x": 1, "a": 1 }, "name": "pair" }, { "key": { "y": 1 }, "name": "y" }] });
    source.run_command("db", doc! { "collMod": "small", "validationLevel": "off" });
    target.run_command("db", doc! { "collMod": "view", "viewOn": "large", "pipeline": [] });
    delete_documents(&target, "log", &[0]);
    fill_collection(&target, "db.log", 1, 0);
    source.run_command("db", doc! { "create": "empty" });
    target.run_command("db", doc! { "create": "stray\u{1b}[2J" });

    let actual = compare(1);
    let summarize = |difference: &Value| format!("{} {} {} {}", difference["namespace"], difference["kind"], difference["count"], difference["examples"]).replace('"', "");
    assert_eq!(Vec::from_iter(actual["differences"].as_array().unwrap().iter().map(summarize)), [
        "db.empty only_on_source 1 []",
        "db.large missing_documents 7 [0,1,2,3,4]",
        "db.large extra_documents 1 [of another type]",
        "db.large values 1 [4999]",
        "db.log document_order 1 []",
        "db.sessions missing_documents 2 [2,3]",
        "db.small options 2 [validationLevel,validationAction]",
        "db.small indexes 2 [pair,y]",
        "db.small values 1 [2]",
        "db.small field_order 1 [1]",
        "db.stray\\u001b[2J only_on_target 1 []",
        "db.view options 1 [viewOn]",
    ]);
    let text = migration.spawn_compare(&[]).assert_exit(1, r#""db.large": documents missing from the target: 7 (0, 1, 2, 3, 4, ...)"#);
    assert!(!text.contains('\u{1b}'));
    migration.spawn_compare(&["--ns", "bd"]).assert_exit(4, "has anything");
}

#[test]
fn concurrent_write_has_a_distinct_exit_code() {
    let (source, target) = (
        Server::start_replica_set(&[TEST_COMMANDS, IDLE_TTL_MONITOR].concat()),
        Server::start_standalone(IDLE_TTL_MONITOR),
    );
    let mut migration = TestMigration::new(&source, &target);
    for server in [&source, &target] {
        fill_collection(server, "db.a", 1, 0);
        insert_documents(
            server,
            "db.sessions",
            [doc! { "_id": 0, "at": DateTime::from_millis(0) }],
        );
        create_index(
            server,
            "db.sessions",
            "at",
            doc! { "expireAfterSeconds": 60 },
        );
    }
    let compare_during = |write: &dyn Fn()| {
        let delay = FailPoint::delay_commands(&source, &["find"], 1000);
        let compare_process = delay.wait_until_hit(migration.spawn_compare(&["--ns", "db"]));
        write();
        compare_process
    };
    // Each write leaves source and target equal.
    let update_and_revert = |server| {
        [1, -1].map(|increment| {
            update_documents(server, "db.a", doc! {}, doc! { "$inc": { "n": increment } })
        })
    };
    compare_during(&|| _ = update_and_revert(&source)).assert_exit(3, "the source was in use");
    compare_during(&|| _ = update_and_revert(&target)).assert_exit(3, "the target was in use");
    compare_during(&|| _ = source.insert_marker("outside the filter")).assert_success();
    compare_during(&|| delete_documents(&source, "sessions", &[0])).assert_success();
    compare_during(&|| drop(target.run_command("db", doc! { "drop": "a" })))
        .assert_exit(3, "the target was in use");

    migration.target =
        format_direct_uri(reserve_closed_address()) + "&serverSelectionTimeoutMS=200";
    migration
        .spawn_compare(&[])
        .assert_exit(4, "the target: cannot reach");
}
