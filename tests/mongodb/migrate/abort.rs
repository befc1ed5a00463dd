//! `--abort`.

use oplog_spool::bson::doc;

use super::control::{prepare_migration, prepare_ttl_migration, read_status};
use super::support::*;
use crate::server::{Server, TEST_COMMANDS};

const ABORT: &[&str] = &["--abort"];
const ABORT_AND_DROP: &[&str] = &["--abort", "--drop-collections"];

#[test]
fn abort_stops_the_run_and_drops_only_its_own_collections_when_asked() {
    let (source, target, mut migration) = prepare_migration();
    source.run_command(
        "shop",
        doc! { "create": "log", "capped": true, "size": 4096 },
    );
    source.run_command(
        "shop",
        doc! { "create": "series", "timeseries": { "timeField": "at" } },
    );
    source.run_command("shop", doc! { "create": "view", "viewOn": "orders" });
    migration
        .start(ABORT)
        .assert_failure("there is no migration");
    let mut running = migration.start_and_sync(&["--ns", "shop"]);
    migration.target = source.uri();
    migration.start(ABORT).assert_failure("another target");
    assert!(!running.has_exited());

    migration.target = target.uri();
    let output = migration
        .start(ABORT)
        .assert_exit(0, "add --drop-collections");
    running.assert_permanent_failure("has been aborted");
    let names = Vec::from_iter(output.lines().filter(|it| it.starts_with('"')));
    let expected = ["log", "notes", "orders", "series", "view"].map(|it| format!("\"shop.{it}\""));
    assert_eq!(names, expected);
    assert_servers_equal(&source, &target);
    assert_eq!(list_databases(&target), ["shop"]);
    let status = read_status(&migration);
    assert_eq!(
        (&status["state"], &status["can_cut_over"]),
        (&"aborted".into(), &false.into())
    );
    migration
        .start(&["--ns", "shop"])
        .assert_permanent_failure("has been aborted");
    migration
        .spawn_cutover(&["--ns", "shop"])
        .assert_permanent_failure("has been aborted");

    target.run_command("shop", doc! { "drop": "notes" });
    for ns in ["shop.notes", "shop.own"] {
        fill_collection(&target, ns, 2, 0);
    }
    migration.start(ABORT_AND_DROP).assert_success();
    let remaining = Vec::from_iter(read_contents(&target, false).into_keys());
    assert_eq!(remaining, ["shop.notes", "shop.own", "shop.system.views"]);
    target.run_command("shop", doc! { "create": "view", "viewOn": "own" });
    migration.start(ABORT_AND_DROP).assert_success();
    assert_eq!(find_ids(&target, "shop.view"), [0, 1]);
}

#[test]
fn abort_during_the_copy_resumes_after_a_kill_and_leaves_nothing() {
    let (_source, target, migration) = prepare_migration();
    // The collections are still placeholders then.
    let delay = FailPoint::delay_commands(&target, &["renameCollection"], 500);
    drop((delay.wait_until_hit(migration.start(&[])), delay));
    let block = FailPoint::block_inserts(&target, Some("shop.orders"));
    let running = block.wait_until_hit(migration.start(&[]));
    let delay = FailPoint::delay_commands(&target, &["drop"], 500);
    let aborting = migration.start(ABORT_AND_DROP);
    running.assert_permanent_failure("has been aborted");
    drop(block);
    drop((delay.wait_until_hit(aborting), delay));
    migration.start(ABORT_AND_DROP).assert_success();
    assert!(list_databases(&target).is_empty());
}

#[test]
fn abort_lifts_the_block_of_a_killed_cutover_and_rejects_a_finished_migration() {
    let (source, target) = (
        Server::start_replica_set(TEST_COMMANDS),
        start_default_target(),
    );
    let migration = prepare_ttl_migration(&source, &target);
    migration.sync_and_stop(&[]);
    let delay = FailPoint::delay_commands(&target, &["collMod"], 1000);
    drop((
        delay.wait_until_hit(migration.spawn_cutover(&["--block-writes"])),
        delay,
    ));
    let insert = doc! { "insert": "orders", "documents": [{}] };
    try_command(&source, "shop", insert.clone());
    assert!(find_documents(&source, "shop.orders").is_empty());
    migration.start(ABORT_AND_DROP).assert_success();
    source.run_command("shop", insert);

    let migration = TestMigration::new(&source, &target);
    migration.sync_and_stop(&[]);
    migration.spawn_cutover(&[]).assert_success();
    migration
        .start(ABORT_AND_DROP)
        .assert_failure("has been finished");
    assert_servers_equal(&source, &target);
}
