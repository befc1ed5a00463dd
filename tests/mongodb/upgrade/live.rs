//! Kills the 0.2.0 binary at each stage, and resumes with the current one. Run `.ci/upgrade`.
//!
//! `BASELINE_BINARY` is the path of the 0.2.0 binary. If `SAMPLE_DIRECTORY` is set, the state
//! after each kill is frozen there before it is resumed.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;
use std::{env, fs, thread};

use oplog_spool::bson::{Document, doc};

use super::sample::freeze_sample;
use super::{assert_servers_differ, resume_replay, resume_replication, write_after_upgrade};
use crate::migrate::support::*;
use crate::process::{BINARY, Process, wait_until};
use crate::replay::support::{TestSpool, restore_dump};
use crate::replay::workload::Workload;
use crate::server::{Server, TEST_COMMANDS, block_on, format_timestamp};
use crate::transactions::{commit_prepared, open_transaction, prepare_transaction};

const SHUTDOWN_IN_PROGRESS: i32 = 91;
const WRITE_INTERVAL: Duration = Duration::from_millis(20);

fn get_baseline_binary() -> PathBuf {
    let path = env::var_os("BASELINE_BINARY").expect("BASELINE_BINARY must name the 0.2.0 binary");
    let is_current = fs::read(&path).unwrap() == fs::read(BINARY).unwrap();
    assert!(!is_current, "BASELINE_BINARY is the binary under test");
    path.into()
}

/// Freezes the sample `name` if `SAMPLE_DIRECTORY` is set.
fn freeze_if_requested(name: &str, directory: &Path, source: &Server, target: &Server) {
    if let Some(parent) = env::var_os("SAMPLE_DIRECTORY") {
        freeze_sample(&Path::new(&parent).join(name), directory, source, target);
    }
}

/// Starts a source with a unique index, two kinds of TTL, a capped collection and a view.
#[rustfmt::skip]
fn start_source() -> Server {
    let source = Server::start_replica_set(TEST_COMMANDS);
    fill_collection(&source, "db.unmodified", 20, 0);
    fill_collection(&source, "db.orders", 20, 0);
    create_index(&source, "db.orders", "n", doc! { "unique": true });
    insert_documents(&source, "db.sessions", build_measurements(0..3));
    create_index(&source, "db.sessions", "at", doc! { "expireAfterSeconds": 60 });
    source.run_command("db", doc! { "create": "series", "timeseries": { "timeField": "at", "metaField": "m" }, "expireAfterSeconds": 5000 });
    insert_documents(&source, "db.series", build_measurements(0..9));
    source.run_command("db", doc! { "create": "log", "capped": true, "size": 4096, "max": 5 });
    fill_collection(&source, "db.log", 8, 0);
    source.run_command("db", doc! { "create": "view", "viewOn": "orders", "pipeline": [] });
    fill_collection(&source, "shop.ledger", 1, 0);
    source
}

fn run_under_writes<T>(workload: &mut Workload<'_>, action: impl FnOnce() -> T) -> T {
    let write = || {
        workload.step();
        thread::sleep(WRITE_INTERVAL);
    };
    run_with_writer(write, action)
}

/// Fails `command` on `namespace` with a transient error. The process retries it until it is killed,
/// and the command never takes effect.
fn stall_command<'a>(target: &'a Server, command: &str, namespace: &str) -> FailPoint<'a> {
    let data = doc! { "failCommands": [command], "namespace": namespace, "errorCode": SHUTDOWN_IN_PROGRESS, "appName": "oplog-spool" };
    FailPoint::enable(target, "failCommand", data)
}

fn kill_at(fail_point: FailPoint<'_>, process: Process) {
    drop(fail_point.wait_until_hit(process));
}

fn modify_validator(source: &Server) {
    let validator = doc! { "n": { "$gte": 0 } };
    source.run_command("db", doc! { "collMod": "orders", "validator": validator });
}

/// The name of the target's only state collection.
fn get_state_collection(target: &Server) -> Option<String> {
    let info = read_cursor(target, "oplog_spool", doc! { "listCollections": 1 }).pop()?;
    Some(info.get_str("name").unwrap().into())
}

fn has_state(target: &Server, filter: &Document) -> bool {
    get_state_collection(target).is_some_and(|name| {
        !read_cursor(
            target,
            "oplog_spool",
            doc! { "find": name, "filter": filter },
        )
        .is_empty()
    })
}

/// Asserts that the kill left a state document that matches `filter`.
#[track_caller]
fn assert_has_state(target: &Server, filter: Document) {
    assert!(has_state(target, &filter), "no state matches {filter}");
}

fn start_baseline_migration(source: &Server, target: &Server) -> TestMigration {
    let mut migration = TestMigration::new(source, target);
    migration.binary = get_baseline_binary();
    migration
}

/// `run_and_kill` runs the 0.2.0 binary. `is_copied` says that it completes the copy.
fn check_replication(
    name: &str,
    is_copied: bool,
    run_and_kill: impl FnOnce(&TestMigration, &Server, &Server),
) {
    let (source, target) = (start_source(), start_default_target());
    let mut workload = Workload::start(&source, 1);
    let mut migration = start_baseline_migration(&source, &target);
    run_under_writes(&mut workload, || run_and_kill(&migration, &source, &target));
    freeze_if_requested(name, &migration.dir, &source, &target);

    migration.binary = BINARY.into();
    write_after_upgrade(&source);
    run_under_writes(&mut workload, || {
        resume_replication(&migration, &target, is_copied)
    });
    assert_finishes_equal(&migration, &source, &target);
}

/// Runs `write` during the copy, and kills the process at `command` on `namespace` after the copy.
fn kill_after_copy(
    migration: &TestMigration,
    target: &Server,
    (command, namespace): (&str, &str),
    write: impl FnOnce(),
) {
    let block = FailPoint::block_inserts(target, Some("db.orders"));
    let running = block.wait_until_hit(migration.start(&[]));
    wait_until(|| !find_documents(target, "db.system.buckets.series").is_empty());
    let fail_point = stall_command(target, command, namespace);
    write();
    drop(block);
    kill_at(fail_point, running);
}

#[test]
#[ignore = "needs the 0.2.0 binary: run .ci/upgrade"]
fn migration_resumes_from_the_copy() {
    check_replication("migrate-copy", false, |migration, _, target| {
        kill_at(
            stall_command(target, "insert", "db.orders"),
            migration.start(&[]),
        );
        assert_has_state(target, doc! { "_id": { "$regex": "^range " } });
        assert_has_state(target, doc! { "_id": "sessions" });
    });
}

#[test]
#[ignore = "needs the 0.2.0 binary: run .ci/upgrade"]
fn migration_resumes_from_the_catch_up() {
    check_replication("migrate-catch-up", true, |migration, source, target| {
        kill_after_copy(migration, target, ("delete", "db.orders"), || {
            update_documents(source, "db.orders", doc! {}, doc! { "$inc": { "n": 100 } });
            source.run_command(
                "db",
                doc! { "delete": "orders", "deletes": [{ "q": { "_id": 3 }, "limit": 1 }] },
            );
        });
        assert_has_state(target, doc! { "copy_ended": { "$type": "timestamp" } });
    });
}

#[test]
#[ignore = "needs the 0.2.0 binary: run .ci/upgrade"]
fn migration_resumes_with_stale_documents() {
    check_replication("migrate-stale", true, |migration, source, target| {
        kill_after_copy(
            migration,
            target,
            ("insert", "db.system.buckets.series"),
            || {
                insert_documents(source, "db.series", build_measurements(9..12));
            },
        );
        assert_has_state(target, doc! { "_id": { "$type": "binData" } });
    });
}

#[test]
#[ignore = "needs the 0.2.0 binary: run .ci/upgrade"]
fn migration_resumes_from_the_index_build() {
    check_replication("migrate-index-build", true, |migration, _, target| {
        kill_at(
            stall_command(target, "createIndexes", "db.orders"),
            migration.start(&[]),
        );
        assert!(!list_indexes(target, "db", "orders").contains_key("n"));
    });
}

#[test]
#[ignore = "needs the 0.2.0 binary: run .ci/upgrade"]
fn migration_resumes_from_replication() {
    check_replication("migrate-replication", true, |migration, _, _| {
        drop(migration.start_and_sync(&[]));
    });
}

#[test]
#[ignore = "needs the 0.2.0 binary: run .ci/upgrade"]
fn migration_resumes_with_pending_ddl() {
    check_replication("migrate-pending-ddl", true, |migration, source, target| {
        let running = migration.start_and_sync(&[]);
        let fail_point = stall_command(target, "collMod", "db.orders");
        modify_validator(source);
        kill_at(fail_point, running);
        assert_has_state(target, doc! { "pending_parts": 1 });
    });
}

/// `run_and_kill` runs the cutover of the 0.2.0 binary, which must leave `phase` in its manifest.
fn check_cutover(name: &str, phase: &str, run_and_kill: impl FnOnce(&TestMigration, &Server)) {
    let (source, target) = (start_source(), start_default_target());
    let mut migration = start_baseline_migration(&source, &target);
    run_under_writes(&mut Workload::start(&source, 2), || {
        drop(migration.start_and_sync(&[]))
    });
    insert_documents(&source, "db.orders", [doc! { "_id": -1 }]);
    run_and_kill(&migration, &target);
    // The file keeps its previous version too, so the latest phase in it is the current one.
    let manifest = fs::read(migration.dir.join("migration")).unwrap();
    let is_stored = |phase: &&str| memchr::memmem::find(&manifest, phase.as_bytes()).is_some();
    let phases = ["Running", "Arming", "Complete", "Removed"];
    assert_eq!(phases.into_iter().rfind(is_stored), Some(phase));
    freeze_if_requested(name, &migration.dir, &source, &target);

    migration.binary = BINARY.into();
    assert_finishes_equal(&migration, &source, &target);
}

#[test]
#[ignore = "needs the 0.2.0 binary: run .ci/upgrade"]
fn migration_resumes_from_the_last_entries_of_the_cutover() {
    check_cutover("migrate-cutover", "Running", |migration, target| {
        kill_at(
            stall_command(target, "insert", "db.orders"),
            migration.spawn_cutover(&[]),
        );
    });
}

#[test]
#[ignore = "needs the 0.2.0 binary: run .ci/upgrade"]
fn migration_resumes_from_ttl_arming() {
    check_cutover("migrate-arming", "Arming", |migration, target| {
        kill_at(
            stall_command(target, "collMod", "db.sessions"),
            migration.spawn_cutover(&[]),
        );
        assert_eq!(get_expiry(target, "db.sessions"), Some(i32::MAX));
    });
}

#[test]
#[ignore = "needs the 0.2.0 binary: run .ci/upgrade"]
fn complete_migration_removes_its_state() {
    check_cutover("migrate-complete", "Complete", |migration, target| {
        let namespace = format!("oplog_spool.{}", get_state_collection(target).unwrap());
        kill_at(
            stall_command(target, "drop", &namespace),
            migration.spawn_cutover(&[]),
        );
    });
}

#[test]
#[ignore = "needs the 0.2.0 binary: run .ci/upgrade"]
fn finished_migration_stays_finished() {
    check_cutover("migrate-removed", "Removed", |migration, _| {
        migration.spawn_cutover(&[]).assert_success();
    });
}

/// A source, a target and the spool between them, for the 0.2.0 binary.
struct BaselineReplay {
    source: Server,
    target: Server,
    spool: TestSpool,
}

impl BaselineReplay {
    fn new() -> BaselineReplay {
        BaselineReplay {
            source: start_source(),
            target: start_default_target(),
            spool: TestSpool::new(),
        }
    }

    fn spawn(&self, subcommand: &str, server: &Server, options: &[&str]) -> Process {
        let mut command = Command::new(get_baseline_binary());
        command.arg(subcommand).arg(&self.spool.dir);
        Process::spawn(command.args(["--uri", &server.uri()]).args(options))
    }

    fn spawn_capture(&self, options: &[&str]) -> Process {
        self.spawn("capture", &self.source, options)
    }

    fn spawn_replay(&self, options: &[&str]) -> Process {
        self.spawn("replay", &self.target, options)
    }

    fn resume(&self, name: &str) {
        freeze_if_requested(name, &self.spool.dir, &self.source, &self.target);
        write_after_upgrade(&self.source);
        resume_replay(&self.spool.dir, &self.source, &self.target);
    }
}

#[test]
#[ignore = "needs the 0.2.0 binary: run .ci/upgrade"]
fn replay_resumes_from_several_positions() {
    for seq in [1, 60, 150] {
        let replay = BaselineReplay::new();
        run_under_writes(&mut Workload::start(&replay.source, seq as u64), || {
            let _capture = replay.spawn_capture(&["--from", "0:0"]).wait_until_ready();
            let _follower = replay.spawn_replay(&["--follow"]).wait_until_ready();
            let filter = doc! { "position.applied.seq": { "$gte": seq } };
            wait_until(|| has_state(&replay.target, &filter));
        });
        replay.resume(&format!("replay-{seq}"));
    }
}

#[test]
#[ignore = "needs the 0.2.0 binary: run .ci/upgrade"]
fn replay_resumes_with_pending_ddl_and_an_open_transaction() {
    let replay = BaselineReplay::new();
    let BaselineReplay { source, target, .. } = &replay;
    run_under_writes(&mut Workload::start(source, 3), || {
        let _capture = replay.spawn_capture(&["--from", "0:0"]).wait_until_ready();
        let fail_point = stall_command(target, "collMod", "db.orders");
        let follower = replay.spawn_replay(&["--follow"]).wait_until_ready();
        let mut session = block_on(open_transaction(source, "prepared")).unwrap();
        let prepare_ts = block_on(prepare_transaction(&mut session)).unwrap();
        modify_validator(source);
        kill_at(fail_point, follower);
        block_on(async move { commit_prepared(&mut session, prepare_ts).await }).unwrap();
    });
    assert_has_state(
        target,
        doc! { "pending_parts": 1, "position.oldest_open": { "$type": "object" } },
    );
    assert_eq!(get_expiry(target, "db.sessions"), Some(i32::MAX));
    replay.resume("replay-pending-ddl");
}

#[test]
#[ignore = "needs the 0.2.0 binary: run .ci/upgrade"]
fn replay_resumes_over_a_dump() {
    let replay = BaselineReplay::new();
    let BaselineReplay { source, target, .. } = &replay;
    let mut workload = Workload::start(source, 4);
    workload.renames_old_collections = false;
    let start = format_timestamp(source.insert_marker("the capture starts"));
    (0..30).for_each(|_| workload.step());
    update_documents(source, "db.orders", doc! {}, doc! { "$inc": { "n": 100 } });
    modify_validator(source);
    update_documents(source, "db.orders", doc! {}, doc! { "$inc": { "n": 100 } });
    (0..30).for_each(|_| workload.step());
    let end = format_timestamp(source.insert_marker("the dump ends"));
    target.run_admin_command(doc! { "setParameter": 1, "ttlMonitorEnabled": false });
    restore_dump(
        source,
        target,
        "--bypassDocumentValidation --nsExclude 'admin.*'",
    );
    replay
        .spawn_capture(&["--from", &start, "--until", "now"])
        .assert_success();

    kill_at(
        stall_command(target, "collMod", "db.orders"),
        replay.spawn_replay(&["--dump-ended", &end]),
    );
    assert_has_state(target, doc! { "copy_ended": { "$type": "timestamp" } });
    assert_has_state(target, doc! { "deferred.name": "seat" });
    replay.resume("replay-over-dump");
}

#[test]
#[ignore = "needs the 0.2.0 binary: run .ci/upgrade"]
fn replay_resumes_from_ttl_arming() {
    let replay = BaselineReplay::new();
    let BaselineReplay { source, target, .. } = &replay;
    replay
        .spawn_capture(&["--from", "0:0", "--until", "now"])
        .assert_success();
    kill_at(
        stall_command(target, "collMod", "db.sessions"),
        replay.spawn_replay(&["--arm-ttl"]),
    );
    assert_has_state(target, doc! { "pending_parts": 1 });
    assert_servers_differ(source, target);
    replay.resume("replay-arming");
}
