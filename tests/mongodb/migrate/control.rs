//! Controlling a running migration from another process: `--until now` and `--status`.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;
use std::thread;
use std::time::Duration;

use oplog_spool::bson::{DateTime, doc};
use oplog_spool::migrate::{MigrateError, Migration, Stage, Status};
use serde_json::{Value, json};

use super::support::*;
use crate::process::{BINARY, Process, wait_until};
use crate::server::{IDLE_TTL_MONITOR, Server};

/// Returns a source with one TTL index, an empty target, and their migration.
pub fn prepare_migration() -> (Server, Server, TestMigration) {
    let (source, target) = (Server::start_replica_set(&[]), start_default_target());
    fill_collection(&source, "shop.orders", 100, 100);
    let migration = prepare_ttl_migration(&source, &target);
    (source, target, migration)
}

/// Gives the source's `shop.orders` the TTL index `at`.
pub fn prepare_ttl_migration(source: &Server, target: &Server) -> TestMigration {
    create_index(
        source,
        "shop.orders",
        "at",
        doc! { "expireAfterSeconds": 3600 },
    );
    TestMigration::new(source, target)
}

/// Asserts that a new write on the source reaches the target.
pub fn assert_follows(source: &Server, target: &Server, ns: &str) {
    fill_collection(source, ns, 1, 0);
    wait_until(|| find_ids(target, ns).len() == 1);
}

/// It passes no URI.
fn spawn_status(migration: &TestMigration) -> Process {
    Process::spawn(
        Command::new(BINARY)
            .arg("migrate")
            .arg(&migration.dir)
            .arg("--status"),
    )
}

pub fn read_status(migration: &TestMigration) -> Value {
    serde_json::from_str(&spawn_status(migration).assert_success()).unwrap()
}

#[track_caller]
fn assert_status(status: &Value, expected: Value) {
    for (key, value) in expected.as_object().unwrap() {
        assert_eq!(status.get(key), Some(value), "{key} in {status}");
    }
}

fn wait_for_request(migration: &TestMigration) {
    wait_until(|| migration.dir.join("migration.request").exists());
}

#[test]
fn running_migration_cuts_over_on_request_and_exits() {
    let (source, target, migration) = prepare_migration();
    let running = migration.start_and_sync(&[]);
    insert_documents(&source, "shop.orders", [doc! { "_id": "last" }]);
    let output = migration.spawn_cutover(&[]).assert_exit(0, "finished:");
    assert_servers_equal(&source, &target);
    assert!(!list_databases(&target).contains(&"oplog_spool".into()));

    let get_time = |output: &str| output.split("the cutover at ").nth(1).unwrap().to_owned();
    assert_eq!(get_time(&running.assert_success()), get_time(&output));
    for file in fs::read_dir(&migration.dir).unwrap() {
        let file = file.unwrap();
        assert_eq!(
            file.metadata().unwrap().permissions().mode() & 0o077,
            0,
            "{file:?}"
        );
    }
    Process::spawn(Command::new(BINARY).arg("verify").arg(&migration.dir)).assert_success();
    migration.spawn_cutover(&[]).assert_success();
}

#[test]
fn running_migration_continues_after_a_failed_cutover() {
    let (source, target, migration) = prepare_migration();
    let mut running = migration.start_and_sync(&["--listen", "127.0.0.1:0"]);
    let write = || {
        update_documents(
            &source,
            "shop.orders",
            doc! { "_id": 0 },
            doc! { "$inc": { "n": 1 } },
        )
    };
    run_with_writer(write, || {
        for _ in 0..2 {
            migration
                .spawn_cutover(&[])
                .assert_failure("it changed \"shop.orders\"");
        }
    });
    assert_follows(&source, &target, "shop.later");
    wait_until(|| running.get_metric("spool_migrate_in_sync") == 1.0);
    assert_finishes_equal(&migration, &source, &target);
    running.assert_exit(0, "the migration continues without a cutover");
}

#[test]
fn request_waits_for_the_copy() {
    let (source, target, migration) = prepare_migration();
    let block = FailPoint::block_inserts(&target, Some("shop.orders"));
    let running = block.wait_until_hit(migration.start(&[]));
    let mut cutover = migration.spawn_cutover(&[]);
    cutover.wait_for_output("copying");
    drop(block);
    cutover.assert_success();
    running.assert_success();
    assert_servers_equal(&source, &target);
}

#[test]
fn request_of_a_killed_process_starts_no_cutover() {
    let (source, target, migration) = prepare_migration();
    let block = FailPoint::block_inserts(&target, Some("shop.orders"));
    let mut running = block.wait_until_hit(migration.start(&[]));
    let cutover = migration.spawn_cutover(&[]);
    wait_for_request(&migration);
    drop((cutover, block));
    running.wait_for_output("in sync:");
    assert_follows(&source, &target, "shop.later");
    let output = running.send_signal("INT").assert_exit(0, "stopped:");
    assert!(!output.contains("cutover"), "{output}");
}

#[test]
fn requester_takes_over_from_a_killed_migration() {
    let (source, target, migration) = prepare_migration();
    let running = migration.start_and_sync(&[]).send_signal("STOP");
    let cutover = migration.spawn_cutover(&[]);
    wait_for_request(&migration);
    drop(running);
    cutover.assert_success();
    assert_servers_equal(&source, &target);
}

#[test]
fn second_request_is_rejected_and_the_first_continues() {
    let (source, target, migration) = prepare_migration();
    let running = migration.start_and_sync(&[]).send_signal("STOP");
    let first = migration.spawn_cutover(&[]);
    wait_for_request(&migration);
    let second = migration.spawn_cutover(&[]);
    second.assert_failure("has already requested one");
    running.send_signal("CONT").assert_success();
    first.assert_success();
    assert_servers_equal(&source, &target);
}

#[test]
fn requested_cutover_that_fails_while_arming_ends_both_processes() {
    let (source, target, migration) = prepare_migration();
    let running = migration.start_and_sync(&[]);
    let unauthorized = FailPoint::fail_commands(&target, &["collMod"], 13);
    migration
        .spawn_cutover(&[])
        .assert_permanent_failure("the requested cutover failed");
    running.assert_failure("Run this command with --until now");
    assert_status(
        &read_status(&migration),
        json!({ "running": false, "can_cut_over": true }),
    );
    drop(unauthorized);
    assert_finishes_equal(&migration, &source, &target);
}

#[test]
fn library_requests_a_cutover_and_times_out_during_an_outage() {
    let (source, target, paths) = prepare_migration();
    let create = || Migration::new(&paths.dir, &paths.source, &paths.target);
    let migration = create();
    let monitor = migration.monitor();
    let running = thread::spawn(move || migration.run());
    wait_until(|| monitor.progress().is_in_sync());

    let outage = FailPoint::fail_commands(&target, &["commitTransaction"], 91);
    fill_collection(&source, "shop.later", 1, 0);
    let result = create()
        .finish_retry_time(Duration::from_millis(200))
        .finish();
    assert!(
        matches!(result, Err(MigrateError::GaveUp { .. })),
        "{result:?}"
    );
    drop(outage);
    assert_follows(&source, &target, "shop.latest");

    create().finish().unwrap();
    running.join().unwrap().unwrap();
    assert_eq!(monitor.progress().stage, Stage::Finished);
    assert_eq!(
        Status::read(&paths.dir).unwrap().progress.stage,
        Stage::Finished
    );
    assert_servers_equal(&source, &target);
}

#[test]
fn status_describes_each_state_whether_or_not_it_is_running() {
    let (source, target, migration) = prepare_migration();
    spawn_status(&migration).assert_failure("there is no migration");
    let block = FailPoint::block_inserts(&target, Some("shop.orders"));
    let running = block.wait_until_hit(migration.start(&[]));
    wait_until(|| read_status(&migration)["state"] == "copying");
    let status = read_status(&migration);
    assert_status(&status, json!({ "running": true, "can_cut_over": false }));
    assert!(status["copied_bytes"].as_u64().unwrap() < status["total_bytes"].as_u64().unwrap());
    drop(running);
    let expected = json!({ "state": "copying", "running": false, "can_cut_over": false });
    assert_status(&read_status(&migration), expected);
    drop(block);

    let byte_count = source
        .run_command("shop", doc! { "dbStats": 1 })
        .get_f64("dataSize")
        .unwrap() as u64;
    // The second run copies nothing.
    for _ in 0..2 {
        let running = migration.start_and_sync(&[]);
        let mut status = Value::Null;
        wait_until(|| {
            status = read_status(&migration);
            status["can_cut_over"] == true
        });
        assert!(status["lag_seconds"].as_u64().unwrap() < 2);
        let expected = json!({
            "state": "following", "running": true, "outage": null, "cutover_ts": null,
            "copied_bytes": byte_count, "total_bytes": byte_count,
        });
        assert_status(&status, expected);
        running.send_signal("INT").assert_success();
        let expected = json!({ "running": false, "lag_seconds": null, "can_cut_over": true });
        assert_status(&read_status(&migration), expected);
    }

    // Release 0.2.0 wrote no status, and a damaged one counts as absent.
    fs::write(migration.dir.join("migration.status"), "damaged").unwrap();
    let expected = json!({ "state": null, "copied_bytes": null, "total_bytes": byte_count });
    assert_status(&read_status(&migration), expected);

    let running = migration.start_and_sync(&[]);
    let outage = FailPoint::fail_commands(&target, &["commitTransaction"], 91);
    fill_collection(&source, "shop.later", 1, 0);
    wait_until(|| {
        let status = read_status(&migration);
        status["outage"].is_string() && status["can_cut_over"] == false
    });
    drop(outage);
    let output = migration.spawn_cutover(&[]).assert_success();
    running.assert_success();
    let status = read_status(&migration);
    assert_status(
        &status,
        json!({ "state": "finished", "running": false, "can_cut_over": false }),
    );
    assert!(
        output.contains(status["cutover_ts"].as_str().unwrap()),
        "{output}"
    );
}

#[test]
fn cutover_arms_many_ttls_with_few_commands() {
    const COLLECTION_COUNT: i64 = 60;
    let (source, target) = (
        Server::start_replica_set(IDLE_TTL_MONITOR),
        start_default_target(),
    );
    for index in 0..COLLECTION_COUNT {
        let ns = format!("shop.sessions{index}");
        insert_documents(&source, &ns, [doc! { "at": DateTime::now() }]);
        create_index(
            &source,
            &ns,
            "at",
            doc! { "expireAfterSeconds": 3600 + index },
        );
    }
    let migration = TestMigration::new(&source, &target);
    let running = migration.start_and_sync(&[]);
    let count_commands = || -> i64 {
        let names = ["listCollections", "listIndexes", "update", "delete", "find"];
        names
            .map(|name| target.get_counter(&format!("metrics.commands.{name}.total")))
            .iter()
            .sum()
    };
    let initial_count = count_commands();
    migration.spawn_cutover(&[]).assert_success();
    let command_count = count_commands() - initial_count;
    // The verification reads each armed index back.
    assert!(
        command_count < COLLECTION_COUNT + COLLECTION_COUNT / 2,
        "{command_count}"
    );
    running.assert_success();
    assert_servers_equal(&source, &target);
}
