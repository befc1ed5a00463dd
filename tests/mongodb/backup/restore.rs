//! What a restore rejects, and how it resumes.

use std::fs;

use oplog_spool::bson::{Bson, DateTime, Timestamp, bson, doc};

use super::support::*;
use crate::server::{BUSY_TTL_MONITOR, IDLE_TTL_MONITOR};

#[test]
fn problems_are_rejected_before_anything_is_written() {
    let (source, target) = (Server::start_replica_set(&[]), start_default_target());
    fill_collection(&source, "shop.orders", 400, 10);
    let (backup, before) = (TestBackup::new(source.uri()), append_note(&source));
    let assert_rejected = |options: &[&str], text: &str| {
        let databases = list_databases(&target);
        for check in [&["--check"][..], &[]] {
            backup
                .spawn_restore(&target, &[options, check].concat())
                .assert_permanent_failure(text);
        }
        assert_eq!(list_databases(&target), databases);
    };
    assert_rejected(&[], "there is no backup in");
    backup
        .start(&["--ns", "shpo"])
        .assert_permanent_failure("the source has nothing that");
    fs::remove_dir_all(&backup.dir).unwrap();
    append_note(&source);
    backup
        .start_until_restorable(&[])
        .send_signal("TERM")
        .assert_success();
    backup
        .start(&["--ns", "shop"])
        .assert_permanent_failure("and this run has");
    backup
        .start(&["--source", &target.uri()])
        .assert_permanent_failure("another deployment");
    let foreign = backup.spawn("backup", backup.temp_dir.path(), &[]);
    foreign.assert_permanent_failure("so it is no backup");

    let range = backup.list_ranges().remove(0);
    let ranges = format!(
        "the restorable times are {}",
        format_timestamp(*range.start())
    );
    let future = Timestamp {
        time: before.time + 3600,
        ..before
    };
    assert_rejected(&["--to-ts", &format_timestamp(before)], &ranges);
    assert_rejected(&["--before-ts", &format_timestamp(*range.start())], &ranges);
    assert_rejected(&["--to-ts", &format_timestamp(future)], &ranges);
    assert_rejected(
        &["--ns", "shop.orders", "--ns", "shop.ordres"],
        r#"has no "shop.ordres""#,
    );
    assert_rejected(
        &["--rename", "shop.ordres=shop.x"],
        r#"has no "shop.ordres""#,
    );
    assert_rejected(&["--exclude-ns", "shop"], "has nothing that");
    assert_rejected(&["--users"], "without users and roles");
    assert_rejected(&["--snapshot", "old"], "has no snapshot");
    backup
        .spawn_restore(&target, &["--check"])
        .assert_exit(0, "collections: 2");
    assert!(list_databases(&target).is_empty());

    let snapshot = backup
        .dir
        .join("snapshots")
        .join(&backup.list_snapshots()[0]);
    for name in ["000001.bson.zst", "manifest"] {
        let (path, bytes) = (snapshot.join(name), fs::read(snapshot.join(name)).unwrap());
        fs::remove_file(&path).unwrap();
        assert_rejected(&[], &format!("{name}\" is missing"));
        backup
            .spawn_verify()
            .assert_failure(&format!("{name}\" is missing"));
        fs::write(&path, &bytes[1..]).unwrap();
        assert_rejected(&[], &format!("{name}\" is damaged"));
        fs::write(&path, bytes).unwrap();
    }
    fill_collection(&target, "shop.orders", 1, 0);
    assert_rejected(&[], r#"the target already has "shop.orders""#);
    assert_eq!(find_ids(&target, "shop.orders"), [0]);
    drop_databases([&target]);

    // Only a read shows a changed byte, and the restore resumes once the file is intact.
    let (path, mut bytes) = (
        snapshot.join("000001.bson.zst"),
        fs::read(snapshot.join("000001.bson.zst")).unwrap(),
    );
    bytes[20] ^= 1;
    fs::write(&path, &bytes).unwrap();
    backup
        .spawn_verify()
        .assert_failure("000001.bson.zst\" is damaged");
    backup
        .spawn_restore(&target, &[])
        .assert_permanent_failure("000001.bson.zst\" is damaged");
    bytes[20] ^= 1;
    fs::write(&path, &bytes).unwrap();
    backup
        .spawn_restore(&target, &[])
        .assert_exit(0, "resume the restore");
    assert_servers_equal(&source, &target);
}

#[test]
fn killed_restore_resumes_to_its_own_time_without_loading_files_again() {
    let (source, target) = (
        Server::start_replica_set(IDLE_TTL_MONITOR),
        start_target("8.0", BUSY_TTL_MONITOR),
    );
    fill_collection(&source, "shop.orders", 20_000, 500);
    create_index(&source, "shop.orders", "n", doc! { "unique": true });
    // The snapshot's version has expired, and a later entry renews it.
    insert_documents(
        &source,
        "shop.sessions",
        [doc! { "_id": 1, "at": DateTime::from_millis(0) }],
    );
    create_index(
        &source,
        "shop.sessions",
        "at",
        doc! { "expireAfterSeconds": 9000 },
    );
    source.run_command(
        "shop",
        doc! { "create": "z_log", "capped": true, "size": 100_000, "max": 50 },
    );
    let backup = TestBackup::new(source.uri());
    let _running = backup.start_until_restorable(&[]);
    update_documents(
        &source,
        "shop.sessions",
        doc! {},
        doc! { "$currentDate": { "at": true } },
    );
    update_documents(
        &source,
        "shop.orders",
        doc! { "n": { "$lt": 100 } },
        doc! { "$set": { "is_paid": true } },
    );
    insert_documents(&source, "shop.z_log", (0..80).map(|id| doc! { "_id": -id }));
    let state = RecordedState::read(&source);
    backup.wait_until_current(&source);

    // A capped collection is loaded last.
    let block = FailPoint::block_inserts(&target, Some("shop.z_log"));
    drop((
        block.wait_until_hit(backup.spawn_restore(&target, &[])),
        block,
    ));
    source.run_command("shop", doc! { "drop": "orders" });
    backup.wait_until_current(&source);
    let later = format_timestamp(append_note(&source));
    backup
        .spawn_restore(&target, &["--to-ts", &later])
        .assert_permanent_failure("an unfinished restore");

    let (insert_count, block) = (
        get_insert_count(&target),
        FailPoint::block_index_builds(&target),
    );
    drop((
        block.wait_until_hit(backup.spawn_restore(&target, &[])),
        block,
    ));
    assert!(get_insert_count(&target) - insert_count < 2000);
    backup
        .spawn_restore(&target, &[])
        .assert_exit(0, "documents: 20052");
    state.assert_matches(&target);
}

#[test]
fn restore_fails_if_another_client_changes_its_collections_and_can_start_again() {
    let (source, target) = (Server::start_replica_set(&[]), start_default_target());
    fill_collection(&source, "shop.orders", 100, 10);
    let backup = TestBackup::new(source.uri());
    drop(backup.start_until_restorable(&[]));
    let block = FailPoint::block_inserts(&target, Some("shop.orders"));
    let running = block.wait_until_hit(backup.spawn_restore(&target, &[]));
    insert_documents(&target, "shop.notes", [doc! { "_id": "foreign" }]);
    drop(block);
    running.assert_permanent_failure("has 2 documents, and the backup has 1");
    target.run_command("shop", doc! { "drop": "notes" });
    backup
        .spawn_restore(&target, &[])
        .assert_permanent_failure(r#"created: "shop.orders""#);
    target.run_command("shop", doc! { "drop": "orders" });
    backup.spawn_restore(&target, &[]).assert_success();
    assert_servers_equal(&source, &target);
}

/// The source keeps no history, so its cursors are lost again and again.
#[test]
fn snapshot_that_outlasts_the_sources_history_is_exact() {
    let options = ["--setParameter", "minSnapshotHistoryWindowInSeconds=1"];
    let (source, target) = (
        Server::with_version("6.0", &options),
        start_default_target(),
    );
    fill_collection(&source, "shop.orders", 3000, 100);
    let (backup, mut rng, mut step) = (
        TestBackup::new(source.uri()),
        fastrand::Rng::with_seed(1),
        0,
    );
    let write = || {
        step += 1;
        let id = rng.i32(0..3000);
        update_documents(
            &source,
            "shop.orders",
            doc! { "_id": id },
            doc! { "$push": { "steps": step } },
        );
        source.run_command(
            "shop",
            doc! { "delete": "orders", "deletes": [{ "q": { "_id": id + 1 }, "limit": 1 }] },
        );
        try_command(
            &source,
            "shop",
            doc! { "insert": "orders", "documents": [{ "_id": id + 2 }] },
        );
        insert_documents(
            &source,
            "shop.series",
            build_measurements(step * 3..step * 3 + 3),
        );
        std::thread::sleep(std::time::Duration::from_millis(5));
    };
    source.run_command(
        "shop",
        doc! { "create": "series", "timeseries": { "timeField": "at", "metaField": "m" } },
    );
    let _running = run_with_writer(write, || {
        backup.start_until_restorable(&["--max-copy-rate", "64KiB"])
    });
    let state = RecordedState::read(&source);
    backup.wait_until_current(&source);
    backup.assert_restores(&target, &state);
    let snapshot = backup
        .dir
        .join("snapshots")
        .join(&backup.list_snapshots()[0]);
    assert!(
        fs::read_dir(snapshot).unwrap().count() > 4,
        "no cursor was lost"
    );
}

#[test]
fn writes_that_name_an_id_in_another_numeric_type_reach_its_document() {
    let (source, target) = (Server::start_replica_set(&[]), start_default_target());
    let ids = |id: i32| [bson!(id), bson!({ "n": id }), bson!(id + 10)];
    let decimal = |id: i32| Bson::Decimal128(format!("{id}.00").parse().unwrap());
    let equal_ids = |id: i32| {
        [
            bson!(f64::from(id)),
            bson!({ "n": i64::from(id) }),
            decimal(id + 10),
        ]
    };
    insert_documents(
        &source,
        "shop.ids",
        [1, 2]
            .into_iter()
            .flat_map(ids)
            .map(|id| doc! { "_id": id }),
    );
    let backup = TestBackup::new(source.uri());
    let _running = backup.start_until_restorable(&[]);
    for id in [1, 2].into_iter().flat_map(equal_ids) {
        let replacement = doc! { "q": { "_id": &id }, "u": { "_id": id, "is_replaced": true } };
        source.run_command("shop", doc! { "update": "ids", "updates": [replacement] });
    }
    update_documents(
        &source,
        "shop.ids",
        doc! {},
        doc! { "$inc": { "visits": 1 } },
    );
    source.run_command("shop", doc! { "delete": "ids", "deletes": [{ "q": { "_id": { "$in": ids(1).to_vec() } }, "limit": 0 }] });
    let state = RecordedState::read(&source);
    backup.wait_until_current(&source);
    backup.assert_restores(&target, &state);
    assert_eq!(find_documents(&target, "shop.ids").len(), 3);
}
