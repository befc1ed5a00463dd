//! Resuming migrations and replays that release 0.2.0 started.
//!
//! The tests in this file restore the frozen samples of `tests/data/state-0.2.0`. Those in [`live`]
//! run the 0.2.0 binary, and generated the samples.

mod live;
mod sample;

use std::path::Path;

use oplog_spool::bson::doc;

use crate::migrate::support::*;
use crate::process::{Process, UNTIL_NOW};
use crate::server::Server;

/// Asserts that the resumed process has work to do, so that the final comparison can fail.
#[track_caller]
fn assert_servers_differ(source: &Server, target: &Server) {
    assert_ne!(read_contents(source, true), read_contents(target, true));
}

/// Writes to collections and documents that the killed process has already handled.
fn write_after_upgrade(source: &Server) {
    let increment = doc! { "$inc": { "n": 1000 } };
    update_documents(source, "db.orders", doc! {}, increment);
    // These go into new buckets. An update of an existing bucket would hide a lost stale mark.
    insert_documents(source, "db.series", build_measurements(100_000..100_010));
    insert_documents(source, "db.sessions", build_measurements(100..103));
}

/// Resumes replication, and asserts that it inserts nothing into `db.unmodified` if `is_copied`.
fn resume_replication(migration: &TestMigration, target: &Server, is_copied: bool) {
    let count_inserts = || {
        let top = target.run_admin_command(doc! { "top": 1 });
        let keys = ["totals", "db.unmodified", "insert"];
        let usage = keys
            .iter()
            .try_fold(&top, |parent, key| parent.get_document(key));
        usage.ok().map(|usage| usage.get("count").unwrap().clone())
    };
    let initial_count = count_inserts();
    drop(migration.start_and_sync(&[]));
    if is_copied {
        assert!(initial_count.is_some());
        assert_eq!(count_inserts(), initial_count, "db.unmodified is recopied");
    }
}

fn resume_replay(directory: &Path, source: &Server, target: &Server) {
    Process::spawn_capture(directory, &source.uri(), UNTIL_NOW).assert_success();
    assert_servers_differ(source, target);
    Process::spawn_replay(directory, &target.uri(), &["--arm-ttl"]).assert_success();
    assert_servers_equal(source, target);
}

fn restore_migration(name: &str) -> (Server, Server, TestMigration) {
    let (source, target) = sample::restore_servers(name);
    let migration = TestMigration::new(&source, &target);
    sample::restore_directory(name, &migration.dir);
    (source, target, migration)
}

fn check_replication_sample(name: &str, is_copied: bool) {
    let (source, target, migration) = restore_migration(name);
    write_after_upgrade(&source);
    assert_servers_differ(&source, &target);
    resume_replication(&migration, &target, is_copied);
    assert_finishes_equal(&migration, &source, &target);
}

fn check_replay_sample(name: &str) {
    let (source, target) = sample::restore_servers(name);
    let directory = tempfile::tempdir().unwrap();
    sample::restore_directory(name, directory.path());
    write_after_upgrade(&source);
    resume_replay(directory.path(), &source, &target);
}

#[test]
fn migration_resumes_from_the_copy() {
    check_replication_sample("migrate-copy", false);
}

#[test]
fn migration_resumes_from_the_catch_up() {
    check_replication_sample("migrate-catch-up", true);
}

#[test]
fn migration_resumes_with_stale_documents() {
    check_replication_sample("migrate-stale", true);
}

#[test]
fn migration_resumes_from_the_index_build() {
    check_replication_sample("migrate-index-build", true);
}

#[test]
fn migration_resumes_with_pending_ddl() {
    check_replication_sample("migrate-pending-ddl", true);
}

#[test]
fn migration_resumes_from_ttl_arming() {
    let (source, target, migration) = restore_migration("migrate-arming");
    assert_servers_differ(&source, &target);
    migration.start(&[]).assert_failure("has been finished");
    assert_finishes_equal(&migration, &source, &target);
}

#[test]
fn complete_migration_removes_its_state() {
    let (source, target, migration) = restore_migration("migrate-complete");
    assert!(list_databases(&target).contains(&"oplog_spool".into()));
    assert_finishes_equal(&migration, &source, &target);
}

#[test]
fn finished_migration_stays_finished() {
    let (source, target, migration) = restore_migration("migrate-removed");
    migration.start(&[]).assert_failure("has been finished");
    assert_finishes_equal(&migration, &source, &target);
}

#[test]
fn replay_resumes_with_pending_ddl_and_an_open_transaction() {
    check_replay_sample("replay-pending-ddl");
}

#[test]
fn replay_resumes_over_a_dump() {
    check_replay_sample("replay-over-dump");
}

#[test]
fn replay_resumes_from_ttl_arming() {
    check_replay_sample("replay-arming");
}
