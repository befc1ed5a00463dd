//! Schema definitions that `bson::Document` cannot represent, or that `listCollections` omits.

use oplog_spool::bson::{DateTime, RawDocumentBuf, doc, rawdoc};

use super::support::*;
use crate::replay::support::TestSpool;
use crate::server::{IDLE_TTL_MONITOR, Server, block_on};

fn run_raw(server: &Server, database: &str, command: RawDocumentBuf) {
    block_on(server.client().database(database).run_raw_command(command)).unwrap();
}

/// A validator, a partial TTL index and two views, each with `filter`.
#[rustfmt::skip]
fn create_definitions(server: &Server, database: &str, filter: &RawDocumentBuf) {
    let run = |command| run_raw(server, database, command);
    let index = rawdoc! { "key": { "at": 1 }, "name": "at", "expireAfterSeconds": 60, "partialFilterExpression": filter.clone() };
    run(rawdoc! { "create": "created", "validator": filter.clone() });
    run(rawdoc! { "createIndexes": "created", "indexes": [index.clone()] });
    run(rawdoc! { "insert": "modified", "documents": [{ "_id": 1, "a": 4 }] });
    run(rawdoc! { "collMod": "modified", "validator": filter.clone() });
    run(rawdoc! { "createIndexes": "modified", "indexes": [index] });
    run(rawdoc! { "create": "view", "viewOn": "created", "pipeline": [{ "$match": filter.clone() }] });
    run(rawdoc! { "create": "changed_view", "viewOn": "created", "pipeline": [] });
    run(rawdoc! { "collMod": "changed_view", "viewOn": "created", "pipeline": [{ "$match": filter.clone() }] });
}

fn build_repeated_filter() -> RawDocumentBuf {
    rawdoc! { "a": { "$gte": 3 }, "a": { "$lt": 6 } }
}

#[test]
fn duplicate_keys_survive_initial_sync_and_replay() {
    let (source, migrated, replayed) = (
        Server::start_replica_set(&[]),
        start_default_target(),
        start_default_target(),
    );
    create_definitions(&source, "copied", &build_repeated_filter());
    let migration = TestMigration::new(&source, &migrated);
    let running = migration.start_and_sync(&[]);
    create_definitions(&source, "followed", &build_repeated_filter());
    drop(running);
    assert_finishes_equal(&migration, &source, &migrated);

    let spool = TestSpool::from_oplog(&source);
    spool
        .spawn_replay(&replayed, &["--arm-ttl"])
        .assert_success();
    assert_servers_equal(&source, &replayed);
    // Over a dump, the index specification is stored on the target before the index is built.
    spool
        .spawn_replay(
            &replayed,
            &["--restart", "--arm-ttl", "--exclude-ns", "shop"],
        )
        .assert_failure("ttlMonitorEnabled");
    replayed.run_admin_command(doc! { "setParameter": 1, "ttlMonitorEnabled": false });
    spool
        .spawn_replay(&replayed, &["--restart", "--arm-ttl"])
        .assert_success();
    assert_servers_equal(&source, &replayed);
}

#[test]
fn compare_detects_each_occurrence_of_a_duplicate_key() {
    let (source, target) = (Server::start_replica_set(&[]), start_default_target());
    create_definitions(&source, "db", &build_repeated_filter());
    create_definitions(&target, "db", &rawdoc! { "a": { "$lt": 6 } });
    let output = TestMigration::new(&source, &target)
        .spawn_compare(&["--ns", "db"])
        .assert_exit(1, "different");
    for text in [
        r#""db.created": options"#,
        r#""db.created": indexes"#,
        r#""db.view": options"#,
    ] {
        assert!(output.contains(text), "{output}");
    }
}

fn create_view_on_buckets(server: &Server, database: &str) {
    server.run_command(
        database,
        doc! { "create": "series", "timeseries": { "timeField": "at" } },
    );
    server.run_command(
        database,
        doc! { "create": "raw", "viewOn": "system.buckets.series", "pipeline": [] },
    );
}

#[test]
fn view_on_buckets_is_copied_and_compared_with_the_documented_roles() {
    let (mut source, mut target) = (Server::start_replica_set(&[]), start_default_target());
    let mut migration = TestMigration::new(&source, &target);
    migration.use_documented_roles(&mut source, &mut target);
    create_view_on_buckets(&source, "copied");
    let running = migration.start_and_sync(&[]);
    for database in ["followed", "dropped"] {
        create_view_on_buckets(&source, database);
        let change = doc! { "collMod": "raw", "viewOn": "system.buckets.series", "pipeline": [{ "$limit": 1 }] };
        source.run_command(database, change);
    }
    // Dropping the view without detaching it would also drop the buckets.
    let detach = doc! { "collMod": "raw", "viewOn": "other", "pipeline": [] };
    source.run_command("dropped", detach.clone());
    source.run_command("dropped", doc! { "drop": "raw" });
    drop(running);
    migration.sync_and_stop(&[]);

    // A resync replaces a modified view, and keeps its underlying buckets.
    insert_documents(&source, "followed.series", build_measurements(0..3));
    migration.sync_and_stop(&[]);
    source.run_command(
        "followed",
        doc! { "collMod": "raw", "viewOn": "system.buckets.series", "pipeline": [] },
    );
    target.run_command("shop", doc! { "drop": "notes" });
    let output = migration.sync_and_stop(&[]);
    assert!(!output.contains("retrying"), "{output}");
    // `dbHash` covers `system.views`.
    assert_finishes_equal(&migration, &source, &target);

    target.run_command("copied", detach);
    target.run_command("copied", doc! { "drop": "raw" });
    migration
        .spawn_compare(&[])
        .assert_exit(1, r#""copied.raw": only the source has it"#);
}

#[test]
fn unreadable_hidden_view_is_reported() {
    let (mut source, mut target) = (Server::with_version("5.0", &[]), start_default_target());
    let mut migration = TestMigration::new(&source, &target);
    migration.use_documented_roles(&mut source, &mut target);
    source.run_command(
        "db",
        doc! { "create": "visible", "viewOn": "nothing", "pipeline": [] },
    );
    migration.start(&["--check"]).assert_success();
    create_view_on_buckets(&source, "db");
    assert_preflight_exit(&migration, &[], 3, "the action find on db.system.views");
}

#[test]
fn buckets_without_their_view_are_a_difference() {
    let (source, target) = (Server::start_replica_set(&[]), start_default_target());
    let series = doc! { "timeField": "at" };
    source.run_command(
        "db",
        doc! { "create": "system.buckets.series", "timeseries": &series },
    );
    let migration = TestMigration::new(&source, &target);
    migration.sync_and_stop(&[]);
    migration
        .spawn_compare(&[])
        .assert_exit(1, r#"options that differ: 1 ("view")"#);
    migration
        .spawn_cutover(&[])
        .assert_permanent_failure("lacks the view of its time series");

    source.run_command("db", doc! { "create": "series", "timeseries": series });
    assert_finishes_equal(&migration, &source, &target);
}

#[test]
fn missing_expired_document_is_ignored_only_with_the_ttl_monitor_enabled() {
    let (source, target) = (
        Server::start_replica_set(IDLE_TTL_MONITOR),
        start_target("8.0", IDLE_TTL_MONITOR),
    );
    let migration = TestMigration::new(&source, &target);
    let expired = |id, kind| doc! { "_id": id, "at": DateTime::from_millis(0), "kind": kind };
    for server in [&source, &target] {
        server.run_command(
            "db",
            doc! { "create": "sessions", "collation": { "locale": "en", "strength": 2 } },
        );
        let options = doc! { "expireAfterSeconds": 60, "partialFilterExpression": { "kind": "guest" }, "collation": { "locale": "simple" } };
        create_index(server, "db.sessions", "at", options);
    }
    insert_documents(
        &source,
        "db.sessions",
        (0..1000).map(|id| expired(id, "guest")),
    );
    migration
        .spawn_compare(&["--ns", "db"])
        .assert_exit(0, "still has: 1000");
    for server in [&source, &target] {
        server.run_admin_command(doc! { "setParameter": 1, "ttlMonitorEnabled": false });
        migration
            .spawn_compare(&["--ns", "db"])
            .assert_exit(1, "missing from the target: 1000");
        server.run_admin_command(doc! { "setParameter": 1, "ttlMonitorEnabled": true });
    }

    // Only the collection's collation would put this document in the index.
    insert_documents(&source, "db.sessions", [expired(-1, "GUEST")]);
    migration
        .spawn_compare(&["--ns", "db"])
        .assert_exit(1, "missing from the target: 1 (-1)");
}

#[test]
fn long_expired_document_is_a_difference_if_the_ttl_monitor_state_is_unknown() {
    let (mut source, mut target) = (
        Server::start_replica_set(IDLE_TTL_MONITOR),
        start_target("8.0", IDLE_TTL_MONITOR),
    );
    let mut migration = TestMigration::new(&source, &target);
    migration.use_documented_roles(&mut source, &mut target);
    for server in [&source, &target] {
        create_index(
            server,
            "db.sessions",
            "at",
            doc! { "expireAfterSeconds": 0 },
        );
    }
    let times = [DateTime::from_millis(0), DateTime::now()];
    insert_documents(
        &target,
        "db.sessions",
        (0..)
            .zip(times)
            .map(|(id, at)| doc! { "_id": id, "at": at }),
    );
    migration
        .spawn_compare(&["--ns", "db"])
        .assert_exit(1, "only on the target: 1 (0)");
}
