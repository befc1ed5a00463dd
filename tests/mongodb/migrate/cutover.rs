//! The cutover: `migrate --until now`.

use std::thread;
use std::time::Duration;

use oplog_spool::bson::{DateTime, doc};
use oplog_spool::migrate::{Comparer, MigrateError, Migration, Stage};

use super::support::*;
use crate::process::wait_until;
use crate::server::{IDLE_TTL_MONITOR, Server, TEST_COMMANDS, format_timestamp};

fn start_idle_target() -> Server {
    start_target("8.0", IDLE_TTL_MONITOR)
}

/// Returns a source with a TTL index and an idle TTL monitor, and its synced, stopped migration.
fn sync_expiring_sessions(target: &Server) -> (Server, TestMigration) {
    let source = Server::start_replica_set(IDLE_TTL_MONITOR);
    let at = |id| {
        if id < 0 {
            DateTime::from_millis(0)
        } else {
            DateTime::now()
        }
    };
    insert_documents(
        &source,
        "shop.sessions",
        (-3000..3000).map(|id| doc! { "_id": id, "at": at(id) }),
    );
    create_index(
        &source,
        "shop.sessions",
        "at",
        doc! { "expireAfterSeconds": 3600 },
    );
    let migration = TestMigration::new(&source, target);
    migration.sync_and_stop(&[]);
    (source, migration)
}

/// Returns a closure that deletes the next expired (`sign` -1) or unexpired (`sign` 1) session.
fn delete_sessions(source: &Server, sign: i32) -> impl FnMut() + Send {
    let mut id = 0;
    move || {
        id += sign;
        source.run_command(
            "shop",
            doc! { "delete": "sessions", "deletes": [{ "q": { "_id": id }, "limit": 1 }] },
        );
        thread::sleep(Duration::from_millis(20));
    }
}

#[test]
fn cutover_allows_only_ttl_deletes_and_excluded_writes() {
    let target = start_idle_target();
    let (source, migration) = sync_expiring_sessions(&target);
    run_with_writer(
        || _ = source.insert_marker("busy"),
        || {
            migration
                .spawn_cutover(&[])
                .assert_failure(r#"it changed "shop.notes" meanwhile"#)
        },
    );
    run_with_writer(delete_sessions(&source, 1), || {
        migration
            .spawn_cutover(&[])
            .assert_failure(r#"it deleted from "shop.sessions""#)
    });
    assert_eq!(get_expiry(&target, "shop.sessions"), None);
    migration.sync_and_stop(&[]);

    let mut expire = delete_sessions(&source, -1);
    let write = || {
        expire();
        insert_documents(&source, "admin.left_out", [doc! {}]);
    };
    run_with_writer(write, || migration.spawn_cutover(&[]).assert_success());
    assert_eq!(get_expiry(&target, "shop.sessions"), Some(3600));
    let output = migration.spawn_compare(&[]).assert_success();
    assert!(!output.contains("still has: 0"), "{output}");
}

#[test]
fn finished_migration_changes_nothing() {
    let target = start_idle_target();
    let (mut source, mut migration) = sync_expiring_sessions(&target);
    assert_finishes_equal(&migration, &source, &target);
    fill_collection(&target, "shop.in_use", 1, 0);
    let in_use = read_contents(&target, true);
    delete_sessions(&source, -1)();
    let output = migration.spawn_cutover(&[]).assert_success();
    let (_, rest) = output.split_once("up to the cutover at ").unwrap();
    let (cutover_ts, _) = rest.split_once(' ').unwrap();

    let late_ts = format_timestamp(source.insert_marker("too late"));
    migration.spawn_cutover(&[]).assert_failure(&format!(
        r#"finished at {cutover_ts}, and the target lacks the source's later writes to "shop.notes", the first of them at {late_ts}"#
    ));
    delete_sessions(&source, 1)();
    migration
        .spawn_cutover(&[])
        .assert_failure(r#"later writes to "shop.notes", "shop.sessions""#);
    migration.start(&[]).assert_failure("has been finished");
    source.kill();
    migration.source += "&serverSelectionTimeoutMS=200";
    migration.target = migration.target.replace("//", "//removed:user@");
    migration
        .spawn_cutover(&[])
        .assert_exit(0, "the source was not checked for later writes");
    assert_contents_equal(&in_use, &read_contents(&target, true));
    assert_eq!(list_databases(&target), ["shop"]);
}

#[test]
fn killed_cutover_is_resumed() {
    let target = start_idle_target();
    let (source, migration) = sync_expiring_sessions(&target);
    for command in ["collMod", "drop"] {
        let delay = FailPoint::delay_commands(&target, &[command], 1000);
        let killed = delay.wait_until_hit(migration.spawn_cutover(&[]));
        drop(killed);
        migration.start(&[]).assert_failure("has been finished");
    }
    assert_finishes_equal(&migration, &source, &target);
}

#[test]
fn writes_after_ttl_arming_fail_the_cutover() {
    let target = start_idle_target();
    let (source, migration) = sync_expiring_sessions(&target);
    let delay = FailPoint::delay_commands(&target, &["collMod"], 1000);
    let killed = delay.wait_until_hit(migration.spawn_cutover(&[]));
    drop((killed, delay));
    source.insert_marker("the application was started again");
    migration
        .spawn_cutover(&[])
        .assert_failure("it can take no more entries");
}

#[test]
fn cutover_fails_during_an_index_build_on_the_source() {
    let (source, target) = (
        Server::start_replica_set(TEST_COMMANDS),
        start_default_target(),
    );
    let migration = TestMigration::new(&source, &target);
    // The catalog snapshot sees the first build, and the replay sees the second.
    for field in ["first", "second"] {
        thread::scope(|scope| {
            let block = FailPoint::block_index_builds(&source);
            scope.spawn(|| create_index(&source, "shop.notes", field, doc! {}));
            wait_until(|| block.is_hit());
            migration.sync_and_stop(&[]);
            migration
                .spawn_cutover(&[])
                .assert_failure(&format!("it is building the index {field:?}"));
            assert!(!list_indexes(&target, "shop", "notes").contains_key(field));
        });
    }
    assert_finishes_equal(&migration, &source, &target);
}

#[test]
fn write_during_cutover_is_detected_even_if_applied() {
    let (source, target) = (Server::start_replica_set(&[]), start_default_target());
    let migration = TestMigration::new(&source, &target);
    let delay = FailPoint::delay_commands(&target, &["insert"], 1000);
    drop((delay.wait_until_hit(migration.start(&[])), delay));
    let delay = FailPoint::delay_commands(&target, &["insert"], 1000);
    let cutover = delay.wait_until_hit(migration.spawn_cutover(&[]));
    source.insert_marker("a forgotten writer");
    cutover.assert_failure(r#"it changed "shop.notes" meanwhile"#);
    drop(delay);
    assert_finishes_equal(&migration, &source, &target);
}

#[test]
fn cutover_fails_after_the_retry_timeout() {
    let (source, target) = (Server::start_replica_set(&[]), start_default_target());
    let fixture = TestMigration::new(&source, &target);
    fixture.sync_and_stop(&[]);
    source.insert_marker("still to be applied");
    let data = doc! { "failCommands": ["insert"], "errorCode": 91, "appName": "oplog-spool" };
    target.run_admin_command(
        doc! { "configureFailPoint": "failCommand", "mode": "alwaysOn", "data": data },
    );
    let migration = Migration::new(&fixture.dir, &fixture.source, &fixture.target);
    let result = migration.finish_retry_time(Duration::from_secs(1)).finish();
    assert!(
        matches!(result, Err(MigrateError::GaveUp { .. })),
        "{result:?}"
    );
    target.run_admin_command(doc! { "configureFailPoint": "failCommand", "mode": "off" });
    assert_finishes_equal(&fixture, &source, &target);
}

#[test]
fn library_checks_runs_stops_finishes_and_compares() {
    let (source, target) = (Server::start_replica_set(&[]), start_default_target());
    let fixture = TestMigration::new(&source, &target);
    let migration = || Migration::new(&fixture.dir, &fixture.source, &fixture.target);
    assert!(matches!(
        migration().finish(),
        Err(MigrateError::NoMigration { .. })
    ));
    assert_eq!(migration().check().unwrap().unwrap().collections, 1);

    // A stop does not wait for the target.
    let (block, first) = (FailPoint::block_inserts(&target, None), migration());
    let monitor = first.monitor();
    let running = thread::spawn(|| first.run());
    wait_until(|| block.is_hit());
    assert_eq!(monitor.progress().stage, Stage::Copying);
    monitor.stop();
    wait_until(|| running.is_finished());
    running.join().unwrap().unwrap();
    drop(block);

    migration().finish().unwrap();
    assert_servers_equal(&source, &target);
    assert!(
        Comparer::new(&fixture.source, &fixture.target)
            .run()
            .unwrap()
            .is_equal()
    );
}
