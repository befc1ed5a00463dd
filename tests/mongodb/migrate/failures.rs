//! Servers that fail, lag or lack a command, and the exit codes that a supervisor sees.

use oplog_spool::bson::doc;

use super::support::*;
use crate::cluster::start_sharded_cluster;
use crate::process::{Process, wait_until};
use crate::replay::support::TestSpool;
use crate::server::Server;

#[test]
fn range_of_many_small_documents_resumes() {
    let (source, target) = (Server::start_replica_set(&[]), start_default_target());
    source.run_command(
        "db",
        doc! { "create": "names", "collation": { "locale": "en", "strength": 2 } },
    );
    insert_documents(
        &source,
        "db.names",
        (0..160_000).map(|id| doc! { "_id": format!("k{id}") }),
    );
    let migration = TestMigration::new(&source, &target);
    // All documents are copied, and the range is not marked as done.
    let block = FailPoint::block_inserts(&target, None);
    let running = block.wait_until_hit(migration.start(&["--ns", "db"]));
    let fail_point = FailPoint::fail_commands(&target, &["delete"], 91);
    drop(block);
    drop((fail_point.wait_until_hit(running), fail_point));
    assert!(get_insert_count(&target) >= 160_000);
    migration.spawn_cutover(&["--ns", "db"]).assert_success();
    migration
        .spawn_compare(&["--ns", "db"])
        .assert_exit(0, "documents: 160000");
}

#[test]
fn indexes_are_built_while_a_target_member_is_down() {
    let (source, [primary, _secondary, mut stopped]) = (
        Server::start_replica_set(&[]),
        Server::start_three_members(),
    );
    stopped.kill();
    create_index(&source, "shop.notes", "copied", doc! {});
    let migration = TestMigration::new(&source, &primary);
    migration.sync_and_stop(&[]);
    create_index(&source, "shop.notes", "followed", doc! {});
    assert_finishes_equal(&migration, &source, &primary);
}

#[test]
fn retriable_error_codes_are_retried() {
    let (source, target) = (Server::start_replica_set(&[]), start_default_target());
    let migration = TestMigration::new(&source, &target);
    let mut running = migration.start_and_sync(&["--listen", "127.0.0.1:0"]);
    for (count, code) in (2..).zip([402, 407, 471, 10045600]) {
        let fail_point = FailPoint::fail_commands(&target, &["insert"], code);
        source.insert_marker("retried");
        running = fail_point.wait_until_hit(running);
        drop(fail_point);
        wait_until(|| {
            assert!(!running.has_exited(), "{}", running.read_output());
            find_documents(&target, "shop.notes").len() == count
        });
    }
    assert!(
        !running.read_output().contains("copied again"),
        "{}",
        running.read_output()
    );
}

#[test]
fn wrong_password_exits_with_3() {
    let (source, target) = (Server::start_replica_set(&[]), start_default_target());
    let add_user = |uri: &str| uri.replace("//", "//nobody:wrong@");
    let mut migration = TestMigration::new(&source, &target);
    migration.source = add_user(&source.uri());
    migration
        .start(&[])
        .assert_permanent_failure("the source: cannot sign in");
    (migration.source, migration.target) = (source.uri(), add_user(&target.uri()));
    migration
        .start(&[])
        .assert_permanent_failure("the target: cannot sign in");
    let spool = TestSpool::from_oplog(&source);
    Process::spawn_replay(&spool.dir, &migration.target, &[])
        .assert_permanent_failure("cannot sign in");
}

#[test]
fn oplog_rollover_exits_with_3() {
    let (source, target) = (
        Server::start_replica_set(&["--oplogSize", "1", "--syncdelay", "1"]),
        start_default_target(),
    );
    let migration = TestMigration::new(&source, &target);
    migration.sync_and_stop(&[]);
    let missed = source.insert_marker("missed");
    wait_until(|| {
        source.insert_marker(&"filler".repeat(10_000));
        source.read_oplog(missed, missed).is_empty()
    });
    migration.start(&[]).assert_permanent_failure("rolled over");
}

#[test]
fn initial_sync_uses_the_read_preference() {
    let ((primary, secondary), target) = (Server::start_pair(), start_default_target());
    fill_collection(&primary, "shop.large", 1000, 10_000);
    primary.insert_marker("a majority has all of that");
    let count_sent_bytes = |server: &Server| server.get_counter("network.bytesOut");
    let before = [&primary, &secondary].map(count_sent_bytes);
    let mut migration = TestMigration::new(&primary, &target);
    migration.source = format!(
        "mongodb://{}/?replicaSet=rs0&readPreference=secondary",
        primary.address()
    );
    migration.sync_and_stop(&[]);
    assert!(count_sent_bytes(&primary) - before[0] < 2_000_000);
    assert!(count_sent_bytes(&secondary) - before[1] > 10_000_000);
    assert_finishes_equal(&migration, &primary, &target);
}

#[test]
fn resume_without_kill_sessions_waits_for_orphaned_writes() {
    let (source, target) = (Server::start_replica_set(&[]), start_default_target());
    fill_collection(&source, "shop.orders", 10, 0);
    let migration = TestMigration::new(&source, &target);
    let kill_sessions_failure = FailPoint::fail_commands(&target, &["killSessions"], 8000);
    let block = FailPoint::block_inserts(&target, Some("shop.orders"));
    drop(block.wait_until_hit(migration.start(&[])));
    source.run_command(
        "shop",
        doc! { "delete": "orders", "deletes": [{ "q": { "_id": 3 }, "limit": 1 }] },
    );

    let count_polls = || target.get_counter("metrics.commands.currentOp.total");
    let mut running = migration.start(&[]);
    wait_until(|| count_polls() > 15);
    assert!(
        !running.read_output().contains("copying"),
        "{}",
        running.read_output()
    );
    drop(block);
    running.wait_for_output("in sync:");
    running.send_signal("INT").assert_success();
    assert_finishes_equal(&migration, &source, &target);
    drop(kill_sessions_failure);
}

#[test]
fn server_error_names_the_side_and_the_namespace() {
    let (source, target) = (start_target("8.0", &[]), start_default_target());
    fill_collection(&source, "db.orders", 1, 0);
    let migration = TestMigration::new(&source, &target);
    let fail_point = FailPoint::fail_commands(&source, &["listIndexes"], 8);
    migration
        .start(&[])
        .assert_failure(r#"the source: "db.orders": listIndexes"#);
    drop(fail_point);
    let _fail_point = FailPoint::fail_commands(&target, &["insert"], 8);
    migration
        .start(&[])
        .assert_failure(r#"the target: insert on "db.orders""#);

    let output = TestSpool::from_oplog(&source)
        .spawn_replay(&target, &["--ns", "shop"])
        .assert_failure(r#"to the target: insert on "shop.notes""#);
    assert!(output.contains("cannot apply record "), "{output}");
}

#[test]
fn cluster_member_is_rejected_as_source_or_target() {
    let (plain, [router, config, shard, _other]) =
        (Server::start_replica_set(&[]), start_sharded_cluster());
    router.run_command("db", doc! { "insert": "orders", "documents": [{}] });
    let spool = TestSpool::from_oplog(&plain);
    for member in [&shard, &config] {
        for (side, migration) in [
            ("source", TestMigration::new(member, &plain)),
            ("target", TestMigration::new(&plain, member)),
        ] {
            let text = format!("the {side}: it is a member of the shard");
            assert_preflight_failure(&migration, &[], &text);
            migration.spawn_compare(&[]).assert_exit(4, &text);
        }
        spool
            .spawn_replay(member, &[])
            .assert_failure("connect to a mongos");
    }
    let error = oplog_spool::persister::Oplog::connect(&router.uri()).unwrap_err();
    assert!(
        error.to_string().contains("capture a whole cluster"),
        "{error}"
    );
}
