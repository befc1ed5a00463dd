//! The initial sync and the catch-up after it.

use std::thread;
use std::time::Duration;

use oplog_spool::bson::{Bson, DateTime, doc, oid::ObjectId};
use oplog_spool::inspect::Snapshot;

use super::support::*;
use crate::cluster::start_sharded_cluster;
use crate::process::wait_until;
use crate::server::{Server, TEST_COMMANDS, block_on};
use crate::transactions::{commit_prepared, open_transaction, prepare_transaction};

#[test]
fn ranges_cover_all_id_types_and_collations() {
    let (source, target) = (Server::start_replica_set(&[]), start_default_target());
    let (case_insensitive, clustered) = (
        doc! { "locale": "en", "strength": 2 },
        doc! { "key": { "_id": 1 }, "unique": true },
    );
    source.run_command(
        "shop",
        doc! { "create": "folded", "collation": &case_insensitive },
    );
    source.run_command(
        "shop",
        doc! { "create": "clustered", "clusteredIndex": &clustered },
    );
    source.run_command(
        "shop",
        doc! { "create": "both", "clusteredIndex": clustered, "collation": case_insensitive },
    );
    let id = |n: i32| -> Bson {
        match n % 8 {
            0 => n.into(),
            1 => (f64::from(n) + 0.5).into(),
            2 | 3 => format!("a{n}").into(),
            4 => format!("B{n}").into(),
            5 => doc! { "n": n, "s": "x" }.into(),
            6 => ObjectId::new().into(),
            _ => DateTime::from_millis(n.into()).into(),
        }
    };
    for ns in ["shop.plain", "shop.folded", "shop.clustered", "shop.both"] {
        let boundary_ids = [Bson::MinKey, Bson::MaxKey, Bson::Null];
        insert_documents(
            &source,
            ns,
            (0..5000)
                .map(id)
                .chain(boundary_ids)
                .map(|id| doc! { "_id": id, "text": "x".repeat(12_000) }),
        );
    }
    let migration = TestMigration::new(&source, &target);
    migration
        .start_and_sync(&[])
        .send_signal("TERM")
        .assert_success();
    assert_finishes_equal(&migration, &source, &target);
    assert!(
        migration
            .spawn_compare(&[])
            .assert_success()
            .contains("documents: 20013,")
    );
}

#[test]
fn completed_ranges_are_not_recopied() {
    let (source, target) = (Server::start_replica_set(&[]), start_default_target());
    fill_collection(&source, "shop.large", 20_000, 10_000);
    let migration = TestMigration::new(&source, &target);
    let delay = FailPoint::delay_commands(&target, &["insert"], 200);
    let mut killed = migration.start(&["--listen", "127.0.0.1:0"]);
    // At most 8 of the 13 ranges are in progress, so some are complete at this byte count.
    wait_until(|| killed.get_metric("spool_migrate_copied_bytes ") > 170e6);
    assert_eq!(
        killed.get_metric("spool_migrate_stage{stage=\"copying\"}"),
        1.0
    );
    drop((killed, delay));
    let before = get_insert_count(&target);
    migration.sync_and_stop(&[]);
    assert!(get_insert_count(&target) - before < 17_000);
    assert_finishes_equal(&migration, &source, &target);
}

#[test]
fn repeatedly_renamed_collection_is_copied_once() {
    let (source, target) = (Server::start_replica_set(&[]), start_default_target());
    fill_collection(&source, "shop.ping", 20_000, 1000);
    let migration = TestMigration::new(&source, &target);
    let start_time = std::time::Instant::now();
    let rename_and_back = || {
        rename_collection(&source, "shop.ping", "shop.pong");
        rename_collection(&source, "shop.pong", "shop.ping");
        // On an overloaded machine, no request may complete between two such renames.
        let is_late = start_time.elapsed() > Duration::from_secs(30);
        thread::sleep(Duration::from_millis(if is_late { 500 } else { 10 }));
    };
    run_with_writer(rename_and_back, || {
        migration.start(&[]).wait_for_output(": following")
    });
    assert!(get_insert_count(&target) < 39_000);
    assert_finishes_equal(&migration, &source, &target);
}

#[test]
fn capped_collection_is_recopied_after_losing_the_cursor_position() {
    let (source, target) = (Server::start_replica_set(&[]), start_default_target());
    source.run_command(
        "shop",
        doc! { "create": "log", "capped": true, "size": 8 << 20 },
    );
    let log = |ids: std::ops::Range<i32>| {
        insert_documents(
            &source,
            "shop.log",
            ids.map(|id| doc! { "_id": -id, "text": "x".repeat(10_000) }),
        )
    };
    log(0..800);
    let (migration, block) = (
        TestMigration::new(&source, &target),
        FailPoint::block_inserts(&target, Some("shop.log")),
    );
    let mut running = block.wait_until_hit(migration.start(&[]));
    log(800..1400);
    source.insert_marker("a majority has all of that");
    drop(block);
    running.wait_for_output("in sync:");
    drop(running);
    assert_finishes_equal(&migration, &source, &target);
    let find_in_natural_order = |server| {
        read_cursor(
            server,
            "shop",
            doc! { "find": "log", "projection": { "_id": 1 } },
        )
    };
    assert_eq!(
        find_in_natural_order(&source),
        find_in_natural_order(&target)
    );
}

#[test]
fn document_is_recopied_if_older_updates_would_exceed_16_mib() {
    let (source, target) = (
        Server::start_replica_set(TEST_COMMANDS),
        start_default_target(),
    );
    source.run_command(
        "shop",
        doc! { "create": "log", "capped": true, "size": 64 << 20 },
    );
    let (migration, large) = (TestMigration::new(&source, &target), "x".repeat(13 << 20));
    let names = ["shop.large", "shop.log"];
    names
        .iter()
        .for_each(|ns| fill_collection(&source, ns, 3, 0));
    // The copy reads the result of all these updates, and the first replay batch has only the first.
    let block = FailPoint::block_inserts(&target, None);
    let killed = block.wait_until_hit(migration.start(&[]));
    drop(killed);
    for ns in names {
        for change in [
            doc! { "$set": { "a": &large } },
            doc! { "$unset": { "a": 1 } },
            doc! { "$set": { "b": &large } },
        ] {
            update_documents(&source, ns, doc! { "_id": 1 }, change);
        }
    }
    drop(block);
    // Documents from the killed run predate the updates, and would not be recopied.
    names
        .iter()
        .for_each(|ns| drop(target.run_command("shop", doc! { "drop": &ns[5..] })));
    migration.sync_and_stop(&[]);
    assert_finishes_equal(&migration, &source, &target);
}

#[test]
fn transactions_open_at_the_start_are_replicated() {
    let (source, target) = (
        Server::start_replica_set(TEST_COMMANDS),
        start_default_target(),
    );
    fill_collection(&source, "shop.ledger", 1, 0);
    let mut prepared = block_on(open_transaction(&source, "prepared")).unwrap();
    let prepared_at = block_on(prepare_transaction(&mut prepared)).unwrap();
    let mut unprepared = block_on(open_transaction(&source, "unprepared")).unwrap();
    let migration = TestMigration::new(&source, &target);
    let mut running = migration.start(&[]).wait_until_ready();
    block_on(commit_prepared(&mut prepared, prepared_at)).unwrap();
    running.wait_for_output("in sync:");
    block_on(unprepared.commit_transaction()).unwrap();

    let mut late = block_on(open_transaction(&source, "late")).unwrap();
    let prepared_at = block_on(prepare_transaction(&mut late)).unwrap();
    running.send_signal("INT").assert_success();
    migration
        .spawn_cutover(&[])
        .assert_failure("has not ended the transaction");
    block_on(commit_prepared(&mut late, prepared_at)).unwrap();
    assert_finishes_equal(&migration, &source, &target);
    assert_eq!(find_documents(&target, "shop.ledger").len(), 4);
    block_on(async { drop((prepared, unprepared, late)) });
}

#[test]
fn rolled_back_writes_never_reach_the_target() {
    let ([mut first, mut second, mut third], target) =
        (Server::start_three_members(), start_default_target());
    (0..10).for_each(|n| fill_collection(&first, &format!("shop.c{n}"), 100 - n, 0));
    first.insert_marker("a majority has all of that");
    let mut migration = TestMigration::new(&first, &target);
    migration.source = format!(
        "mongodb://{},{}/?replicaSet=rs0",
        first.address(),
        second.address()
    );
    let block = FailPoint::block_inserts(&target, None);
    let mut running = block.wait_until_hit(migration.start(&[]));

    // The copy has not started on the two smallest collections.
    second.kill();
    third.kill();
    let single_member_concern = doc! { "w": 1 };
    first.run_command(
        "shop",
        doc! { "insert": "c8", "documents": [{ "_id": "rolled back" }], "writeConcern": &single_member_concern },
    );
    first.run_command(
        "shop",
        doc! { "drop": "c9", "writeConcern": single_member_concern },
    );
    drop(block);
    wait_until(|| find_ids(&target, "shop.c8").len() == 92);
    first.kill();
    second.start();
    third.start();
    second.step_up();
    second.insert_marker("after the failover");
    running.wait_for_output("in sync:");
    drop(running);
    assert_finishes_equal(&migration, &second, &target);
    assert_eq!(find_ids(&target, "shop.c9").len(), 91);
}

#[test]
fn capture_continues_during_a_target_outage() {
    let (source, mut target) = (Server::start_replica_set(&[]), start_default_target());
    let mut migration = TestMigration::new(&source, &target);
    migration.target += "&serverSelectionTimeoutMS=500";
    let mut running = migration.start_and_sync(&[]);
    target.kill();
    fill_collection(&source, "shop.first", 1000, 100);
    running.wait_for_output("retrying:");
    running.send_signal("INT").assert_success();

    let depth = || {
        let spool = Snapshot::open(&migration.dir).unwrap();
        spool.summary().write_seq + 1 - spool.summary().read_seq
    };
    let (before, mut running) = (depth(), migration.start(&["--compress"]).wait_until_ready());
    (0..50).for_each(|_| _ = source.insert_marker("while it is down"));
    wait_until(|| depth() >= before + 50);
    target.start_as_primary();
    running.wait_for_output("in sync:");
    wait_until(|| depth() == 0);
    drop(running);
    assert_finishes_equal(&migration, &source, &target);
}

#[test]
fn foreign_collections_on_the_target_are_preserved() {
    let (source, target) = (Server::start_replica_set(&[]), start_default_target());
    fill_collection(&target, "shop.own", 3, 0);
    create_index(&target, "shop.own", "at", doc! { "expireAfterSeconds": 60 });
    let (foreign_contents, migration) = (
        read_contents(&target, true),
        TestMigration::new(&source, &target),
    );
    let running = migration.start_and_sync(&[]);
    assert_eq!(
        read_contents(&target, true)["shop.own"],
        foreign_contents["shop.own"]
    );
    source.run_command("shop", doc! { "dropDatabase": 1 });
    fill_collection(&source, "shop.own", 5, 0);
    running.assert_failure(r#"the source now has "shop.own""#);
    assert_contents_equal(&foreign_contents, &read_contents(&target, true));

    // A rename on either side resolves the conflict.
    rename_collection(&source, "shop.own", "shop.other");
    let running = migration.start_and_sync(&[]);
    rename_collection(&source, "shop.other", "shop.own");
    running.assert_failure(r#"the source now has "shop.own""#);
    rename_collection(&target, "shop.own", "shop.aside");
    migration.spawn_cutover(&[]).assert_success();
    assert_eq!(
        (
            find_ids(&target, "shop.own").len(),
            find_ids(&target, "shop.aside").len()
        ),
        (5, 3)
    );
}

#[test]
fn repeated_drop_database_preserves_new_foreign_collections() {
    let (source, target) = (Server::start_replica_set(&[]), start_default_target());
    let migration = TestMigration::new(&source, &target);
    source.run_command(
        "app",
        doc! { "create": "view", "viewOn": "a", "pipeline": [] },
    );
    let running = migration.start_and_sync(&[]);
    let delay = FailPoint::delay_commands(&target, &["dropDatabase"], 500);
    source.run_command("app", doc! { "dropDatabase": 1 });
    drop((delay.wait_until_hit(running), delay));
    wait_until(|| !list_databases(&target).contains(&"app".into()));
    fill_collection(&target, "app.own", 3, 0);
    migration.spawn_cutover(&[]).assert_success();
    assert_eq!(find_ids(&target, "app.own").len(), 3);
}

#[test]
fn duplicate_key_in_a_foreign_index_fails_the_copy() {
    let (source, target) = (Server::start_replica_set(&[]), start_default_target());
    fill_collection(&source, "shop.orders", 3, 0);
    let migration = TestMigration::new(&source, &target);
    let delay = FailPoint::delay_commands(&target, &["insert"], 3000);
    let running = delay.wait_until_hit(migration.start(&[]));
    create_index(&target, "shop.orders", "absent", doc! { "unique": true });
    running.assert_failure("E11000");
}

#[test]
fn sharded_target_is_supported() {
    let (source, [router, _cluster @ ..]) =
        (Server::start_replica_set(&[]), start_sharded_cluster());
    fill_collection(&source, "shop.orders", 5000, 4000);
    create_index(
        &source,
        "shop.orders",
        "at",
        doc! { "expireAfterSeconds": 60 },
    );
    source.run_command(
        "other",
        doc! { "create": "series", "timeseries": { "timeField": "at" } },
    );
    insert_documents(&source, "other.series", build_measurements(0..10));
    let migration = TestMigration::new(&source, &router);
    migration.sync_and_stop(&[]);
    update_documents(&source, "shop.orders", doc! {}, doc! { "$inc": { "n": 1 } });
    rename_collection(&source, "shop.orders", "shop.renamed");
    migration.spawn_cutover(&[]).assert_success();
    assert_contents_equal(
        &read_contents(&source, false),
        &read_contents(&router, false),
    );
    migration.spawn_compare(&[]).assert_success();
}
