//! The checks that `--until now` runs before it reports success.

use std::thread;
use std::time::Duration;

use oplog_spool::bson::doc;

use super::support::*;
use crate::server::{Server, block_on};
use crate::transactions::open_transaction;

#[test]
fn cutover_waits_for_an_open_transaction() {
    for has_least_roles in [false, true] {
        let (mut source, mut target) = (Server::start_replica_set(&[]), start_default_target());
        let mut migration = TestMigration::new(&source, &target);
        if has_least_roles {
            migration.use_documented_roles(&mut source, &mut target);
        }
        fill_collection(&source, "shop.ledger", 1, 0);
        migration.sync_and_stop(&[]);
        let mut session = block_on(open_transaction(&source, "late")).unwrap();
        migration
            .spawn_cutover(&[])
            .assert_failure("has not ended the transactions");

        let mut cutover = migration.spawn_cutover(&[]);
        thread::sleep(Duration::from_secs(2));
        assert!(!cutover.has_exited(), "{}", cutover.read_output());
        block_on(async move { session.commit_transaction().await }).unwrap();
        cutover.assert_success();
        assert_servers_equal(&source, &target);
    }
}

#[test]
fn collection_dropped_on_the_target_fails_the_cutover_and_is_recopied() {
    let (source, target) = (Server::start_replica_set(&[]), start_default_target());
    fill_collection(&source, "shop.dropped", 10, 0);
    fill_collection(&source, "shop.replaced", 10, 0);
    source.run_command(
        "shop",
        doc! { "create": "view", "viewOn": "dropped", "pipeline": [] },
    );
    let migration = TestMigration::new(&source, &target);
    migration.sync_and_stop(&[]);
    target.run_command(
        "shop",
        doc! { "collMod": "view", "viewOn": "other", "pipeline": [] },
    );
    migration
        .spawn_cutover(&[])
        .assert_failure(r#""shop.view": options that differ"#);
    migration
        .spawn_cutover(&["--no-verify"])
        .assert_failure(r#"replaced "shop.view" on the target"#);
    target.run_command("shop", doc! { "dropDatabase": 1 });
    fill_collection(&target, "shop.replaced", 2, 0);
    migration.spawn_cutover(&[]).assert_failure(
        r#""shop.dropped", "shop.notes", "shop.replaced", "shop.view" on the target"#,
    );

    // An insert must not create the collection again, with only its own document.
    source.insert_marker("after the drop");
    migration
        .spawn_cutover(&[])
        .assert_failure(r#""shop.notes" has been dropped or replaced"#);
    migration
        .start(&[])
        .assert_failure(r#"the source now has "shop.replaced""#);
    assert_eq!(find_ids(&target, "shop.replaced"), [0, 1]);
    target.run_command("shop", doc! { "drop": "replaced" });
    migration.sync_and_stop(&[]);
    assert_finishes_equal(&migration, &source, &target);
}

#[test]
fn fsync_locked_source_is_reported() {
    let (source, target) = (Server::start_replica_set(&[]), start_default_target());
    let migration = TestMigration::new(&source, &target);
    migration.sync_and_stop(&[]);
    source.run_admin_command(doc! { "fsync": 1, "lock": true });
    migration
        .spawn_cutover(&[])
        .assert_failure("locked by fsyncLock");
    TestMigration::new(&source, &start_target("8.0", &[]))
        .start(&[])
        .wait_for_output("locked by fsyncLock");
    source.run_admin_command(doc! { "fsyncUnlock": 1 });
    assert_finishes_equal(&migration, &source, &target);
}

#[test]
fn atlas_internal_databases_are_skipped() {
    let (source, target) = (Server::start_replica_set(&[]), start_default_target());
    let migration = TestMigration::new(&source, &target);
    let write = || {
        insert_documents(&source, "__mdb_internal_atlas.heartbeats", [doc! {}]);
        thread::sleep(Duration::from_millis(10));
    };
    write();
    run_with_writer(write, || {
        migration.sync_and_stop(&[]);
        migration.spawn_cutover(&[]).assert_success();
        migration.spawn_compare(&[]).assert_success();
    });
    assert_eq!(list_databases(&target), ["shop"]);
}
