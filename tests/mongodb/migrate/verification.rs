//! The verification's independence from the copy and the replay, its progress and its options.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;
use std::{fs, thread};

use memchr::memmem;
use oplog_spool::bson::doc;
use oplog_spool::migrate::{DifferenceKind, MigrateError, Migration};

use super::control::{assert_follows, prepare_migration, read_status};
use super::planted::list_differences;
use super::support::*;
use crate::process::wait_until;
use crate::server::{Server, TEST_COMMANDS, format_direct_uri};
use crate::wire_protocol::start_rewriting_proxy;

type Replacement = [&'static [u8]; 2];

/// While the returned flag is set, `old` becomes `new` in each request that has the key `command`.
/// The server reports success, so it is as if the migration had computed the wrong command.
fn corrupt_commands(
    migration: &mut TestMigration,
    target: &Server,
    command: &'static str,
    [old, new]: Replacement,
) -> Arc<AtomicBool> {
    let is_enabled = Arc::new(AtomicBool::new(true));
    let (flag, key) = (is_enabled.clone(), format!("\x02{command}\0"));
    let proxy = start_rewriting_proxy(target.address(), move |mut request| {
        if flag.load(Relaxed) && memmem::find(&request, key.as_bytes()).is_some() {
            for offset in Vec::from_iter(memmem::find_iter(&request, old)) {
                request[offset..][..new.len()].copy_from_slice(new);
            }
        }
        Some(request)
    });
    migration.target = format_direct_uri(proxy);
    is_enabled
}

fn count_returned_documents(server: &Server) -> i64 {
    server.get_counter("metrics.document.returned")
}

fn change_target(target: &Server) {
    update_documents(
        target,
        "shop.orders",
        doc! { "_id": 7 },
        doc! { "$set": { "n": -1 } },
    );
}

#[test]
fn faulty_copy_is_caught() {
    let (source, target, mut migration) = prepare_migration();
    insert_documents(
        &source,
        "shop.orders",
        [doc! { "_id": "one", "state": "paid" }],
    );
    let fault = corrupt_commands(&mut migration, &target, "insert", [b"paid", b"void"]);
    let output = migration
        .start(&[])
        .assert_failure(r#""shop.orders": documents whose values differ: 1 ("one")"#);
    assert!(!output.contains("in sync"), "{output}");

    fault.store(false, Relaxed);
    let marker_uuid = || {
        read_cursor(
            &target,
            "shop",
            doc! { "listCollections": 1, "filter": { "name": "notes" } },
        )
    };
    let before = marker_uuid();
    migration.sync_and_stop(&["--recopy", "shop.orders"]);
    assert!(before.len() == 1 && marker_uuid() == before);
    assert_finishes_equal(&migration, &source, &target);
}

#[test]
fn faulty_replay_is_caught() {
    let (source, target, mut migration) = prepare_migration();
    fill_collection(&source, "shop.old_a", 1, 0);
    let paid = || {
        update_documents(
            &source,
            "shop.orders",
            doc! { "_id": 5 },
            doc! { "$set": { "state": "paid" } },
        )
    };
    let insert = || insert_documents(&source, "shop.orders", [doc! { "_id": 500 }]);
    let create = || create_index(&source, "shop.orders", "n", doc! { "sparse": true });
    let drop_old = || drop(source.run_command("shop", doc! { "drop": "old_a" }));
    // The second write goes to another collection, so only the source's oplog shows what is missing.
    let cases: [(_, Replacement, &dyn Fn(), _); 4] = [
        (
            "update",
            [b"paid", b"void"],
            &paid,
            "shop.orders values [5]",
        ),
        (
            "insert",
            [b"orders\0", b"orderz\0"],
            &insert,
            "shop.orders missing_documents [500]",
        ),
        (
            "createIndexes",
            [b"sparse", b"unique"],
            &create,
            "shop.orders indexes [\"n\"]",
        ),
        (
            "drop",
            [b"old_a", b"old_b"],
            &drop_old,
            "shop.old_a only_on_target []",
        ),
    ];
    for (command, replacement, write, expected) in cases {
        let fault = corrupt_commands(&mut migration, &target, command, replacement);
        fault.store(false, Relaxed);
        let options: &[&str] = if command == "update" {
            &[]
        } else {
            &["--recopy", "shop.orders"]
        };
        let running = migration.start_and_sync(options);
        fault.store(true, Relaxed);
        write();
        running.assert_failure("the target differs from the source");
        assert_eq!(list_differences(&migration), [expected]);
    }
    // The replay has no record of that collection any more.
    migration
        .spawn_cutover(&[])
        .assert_failure("only the target has it");
    for name in ["old_a", "orderz"] {
        target.run_command("shop", doc! { "drop": name });
    }
    assert_finishes_equal(&migration, &source, &target);
}

#[test]
fn wrongly_restored_ttl_fails_the_cutover() {
    let (source, target, mut migration) = prepare_migration();
    let replacement: Replacement = [b"Seconds\0\x10\x0e", b"Seconds\0\x11\x0e"];
    corrupt_commands(&mut migration, &target, "collMod", replacement);
    migration.sync_and_stop(&[]);
    migration
        .spawn_cutover(&[])
        .assert_failure(r#""shop.orders": indexes that differ: 1 ("at")"#);
    migration
        .spawn_cutover(&[])
        .assert_failure("indexes that differ");
    target.run_command(
        "shop",
        doc! { "collMod": "orders", "index": { "name": "at", "expireAfterSeconds": 3600 } },
    );
    migration.target = target.uri();
    assert_finishes_equal(&migration, &source, &target);
}

#[test]
fn progress_survives_a_kill_and_the_cutover_reads_only_what_is_outstanding() {
    let (source, target) = (
        Server::start_replica_set(TEST_COMMANDS),
        start_default_target(),
    );
    (0..40).for_each(|index| fill_collection(&source, &format!("db.c{index}"), 500, 0));
    let migration = TestMigration::new(&source, &target);
    migration.sync_and_stop(&["--no-verify"]);
    assert_eq!(read_status(&migration)["verified_fraction"], 0.0);

    let delay = FailPoint::delay_commands(&target, &["find"], 1100);
    let running = migration.start(&[]);
    wait_until(|| read_status(&migration)["verified_fraction"].as_f64() > Some(0.3));
    let status = read_status(&migration);
    assert_eq!(
        (&status["state"], &status["can_cut_over"]),
        (&"verifying".into(), &false.into())
    );
    assert!(!running.read_output().contains("in sync"));
    drop((running, delay));

    let count = count_returned_documents(&target);
    drop(migration.start_and_sync(&[]));
    assert!((500..15_000).contains(&(count_returned_documents(&target) - count)));
    assert_eq!(read_status(&migration)["verified_fraction"], 1.0);

    update_documents(
        &source,
        "db.c0",
        doc! { "_id": { "$lt": 10 } },
        doc! { "$inc": { "n": 1 } },
    );
    let count = count_returned_documents(&target);
    migration
        .spawn_cutover(&[])
        .assert_exit(0, "It was verified");
    assert!((10..400).contains(&(count_returned_documents(&target) - count)));
    assert_servers_equal(&source, &target);
}

#[test]
fn verification_starts_again_if_its_state_is_damaged_or_outdated() {
    let (source, target, mut migration) = prepare_migration();
    migration.sync_and_stop(&[]);
    // This run loses a write, and consumes the entry that would show it.
    let fault = corrupt_commands(
        &mut migration,
        &target,
        "insert",
        [b"orders\0", b"orderz\0"],
    );
    let running = migration.start_and_sync(&["--no-verify"]);
    insert_documents(&source, "shop.orders", [doc! { "_id": 500 }]);
    assert_follows(&source, &target, "shop.later");
    running.send_signal("INT").assert_success();
    fault.store(false, Relaxed);
    let output = migration
        .start(&[])
        .assert_failure("documents missing from the target: 1 (500)");
    assert!(output.contains("the verification starts again"), "{output}");

    let path = migration.dir.join("migration.verification");
    let mut bytes = fs::read(&path).unwrap();
    let offset = memmem::find(&bytes, &[0x10, 0xf4, 1, 0, 0]).unwrap();
    bytes[offset + 1] -= 1;
    fs::write(&path, bytes).unwrap();
    migration
        .spawn_cutover(&[])
        .assert_failure("documents missing from the target: 1 (500)");
}

#[test]
fn no_verify_skips_the_comparison_and_the_last_line_says_so() {
    let (_source, target, migration) = prepare_migration();
    let running = migration.start_and_sync(&["--no-verify"]);
    change_target(&target);
    migration
        .spawn_cutover(&[])
        .assert_failure("documents whose values differ: 1 (7)");
    running.assert_failure("documents whose values differ");
    let running = migration.start_and_sync(&["--no-verify"]);
    let outputs = [
        migration.spawn_cutover(&["--no-verify"]).assert_success(),
        running.assert_success(),
        migration.spawn_cutover(&[]).assert_success(),
    ];
    for output in outputs {
        let last_line = output.lines().last().unwrap();
        assert!(
            last_line.starts_with("finished:") && last_line.contains("not verified"),
            "{output}"
        );
    }
}

#[test]
fn recopy_rejects_a_name_that_is_not_migrated_and_drops_nothing() {
    let (source, target, migration) = prepare_migration();
    migration
        .start(&["--recopy", "shop"])
        .assert_failure("there is no migration");
    fill_collection(&target, "shop.own", 3, 0);
    let running = migration.start_and_sync(&[]);
    migration
        .spawn_cutover(&["--recopy", "shop"])
        .assert_failure("Stop the migrate command");
    drop(running);
    migration
        .start(&["--recopy", "shop.orders", "--recopy", "shop.own"])
        .assert_failure("nothing to copy again in \"shop.own\"");
    assert_eq!(find_ids(&target, "shop.orders").len(), 100);
    migration
        .spawn_cutover(&["--recopy", "shop"])
        .assert_success();
    assert_eq!(find_ids(&target, "shop.own").len(), 3);
    target.run_command("shop", doc! { "drop": "own" });
    assert_servers_equal(&source, &target);
}

#[test]
fn lag_and_the_targets_own_collections_are_no_difference() {
    // Without history, the source can be read only as it is now.
    let source =
        Server::start_replica_set(&["--setParameter", "minSnapshotHistoryWindowInSeconds=0"]);
    let target = start_default_target();
    fill_collection(&source, "shop.orders", 1000, 0);
    fill_collection(&target, "shop.own", 1, 0);
    let migration = TestMigration::new(&source, &target);
    migration.sync_and_stop(&["--no-verify"]);
    let write = || {
        update_documents(
            &source,
            "shop.orders",
            doc! { "_id": { "$lt": 20 } },
            doc! { "$inc": { "n": 1 } },
        );
        update_documents(&target, "shop.own", doc! {}, doc! { "$inc": { "n": 1 } });
    };
    let running = run_with_writer(write, || {
        let _delay = FailPoint::delay_commands(&target, &["commitTransaction"], 200);
        let mut running = migration.start_and_sync(&[]);
        thread::sleep(Duration::from_secs(4));
        assert!(!running.has_exited(), "{}", running.read_output());
        running
    });
    migration
        .spawn_cutover(&[])
        .assert_exit(0, "It was verified");
    running.assert_success();
}

#[test]
fn roles_on_the_migrated_databases_are_enough() {
    let (source, mut target, mut migration) = prepare_migration();
    let grant = |db| {
        [
            doc! { "role": "readWrite", "db": db },
            doc! { "role": "dbAdmin", "db": db },
        ]
    };
    let roles = [grant("shop"), grant("oplog_spool"), grant("admin")].concat();
    target.run_admin_command(doc! { "createUser": "narrow", "pwd": "secret", "roles": roles });
    target.enable_auth_and_tls(migration.temp_dir.path());
    migration.target = target.uri().replace("//", "//narrow:secret@");
    let running = migration.start_and_sync(&["--ns", "shop"]);
    // That ends the database's change stream.
    source.run_command("shop", doc! { "dropDatabase": 1 });
    fill_collection(&source, "shop.orders", 10, 0);
    wait_until(|| find_ids(&target, "shop.orders").len() == 10);
    thread::sleep(Duration::from_secs(2));
    change_target(&target);
    running.assert_failure("documents whose values differ: 1 (7)");
}

#[test]
fn difference_in_a_time_series_reaches_the_library_caller() {
    let (source, target, migration) = prepare_migration();
    source.run_command(
        "db",
        doc! { "create": "series", "timeseries": { "timeField": "at", "metaField": "m" } },
    );
    insert_documents(&source, "db.series", build_measurements(0..30));
    migration.sync_and_stop(&[]);
    target.run_command(
        "db",
        doc! { "delete": "series", "deletes": [{ "q": { "m": 1 }, "limit": 0 }] },
    );
    let create = || Migration::new(&migration.dir, &migration.source, &migration.target);
    let Err(MigrateError::Different { differences }) = create().finish() else {
        panic!("the cutover should report a difference");
    };
    let summary = Vec::from_iter(
        differences
            .iter()
            .map(|it| (it.namespace.as_str(), it.kind)),
    );
    assert_eq!(
        summary,
        [("db.system.buckets.series", DifferenceKind::MissingDocuments)]
    );

    let repair = create().recopy(&differences[0].namespace);
    let monitor = repair.monitor();
    repair.finish().unwrap();
    assert!(monitor.progress().is_verified);
    assert_servers_equal(&source, &target);
}

#[test]
fn failed_cutover_leaves_the_order_of_a_capped_collection_for_the_next() {
    let (source, target) = (Server::with_version("7.0", &[]), start_default_target());
    source.run_command(
        "db",
        doc! { "create": "log", "capped": true, "size": 1 << 20 },
    );
    fill_collection(&source, "db.log", 1, 0);
    insert_documents(&source, "db.log", [doc! { "_id": 1 }]);
    let migration = TestMigration::new(&source, &target);
    migration.sync_and_stop(&["--no-verify"]);
    target.run_command(
        "db",
        doc! { "delete": "log", "deletes": [{ "q": { "_id": 0 }, "limit": 1 }] },
    );
    fill_collection(&target, "db.log", 1, 0);
    insert_documents(&source, "db.log", (2..2000).map(|id| doc! { "_id": id }));
    migration.sync_and_stop(&["--no-verify"]);

    let running = migration.start_and_sync(&[]);
    let write = || {
        insert_documents(&source, "db.log", [doc! {}]);
        thread::sleep(Duration::from_millis(20));
    };
    run_with_writer(write, || {
        let _delay = FailPoint::delay_commands(&target, &["listDatabases"], 200);
        migration
            .spawn_cutover(&[])
            .assert_failure("the source is not idle");
    });
    migration.spawn_cutover(&[]).assert_failure("another order");
    running.assert_failure("another order");
    assert_eq!(list_differences(&migration), ["db.log document_order []"]);
}

#[test]
fn blocking_cutover_verifies_a_run_that_did_not() {
    let (source, target, migration) = prepare_migration();
    migration.sync_and_stop(&[]);
    let write = || {
        try_command(
            &source,
            "shop",
            doc! { "insert": "orders", "documents": [{}] },
        )
    };
    run_with_writer(write, || {
        // The stored verification is outdated by then.
        let running = migration.start_and_sync(&["--no-verify"]);
        assert_follows(&source, &target, "shop.later");
        change_target(&target);
        let cutover = migration.spawn_cutover(&["--block-writes"]);
        let output = running.assert_failure("documents whose values differ: 1 (7)");
        assert_eq!(output.matches("starts again").count(), 1, "{output}");
        cutover.assert_failure("documents whose values differ: 1 (7)");
    });
    assert_eq!(
        source.get_counter("metrics.commands.setUserWriteBlockMode.total"),
        0
    );
}

#[test]
fn changed_documents_that_exceed_the_buffer_are_all_rechecked() {
    let (source, target, migration) = prepare_migration();
    migration.sync_and_stop(&[]);
    let ids = 1000..1006;
    insert_documents(
        &source,
        "shop.orders",
        ids.map(|id| doc! { "_id": id, "text": "x".repeat(5 << 20) }),
    );
    // `in sync:` allows a lag of two seconds, so it does not show that the inserts have arrived.
    let running = migration.start_and_sync(&[]);
    wait_until(|| find_ids(&target, "shop.orders") == find_ids(&source, "shop.orders"));
    running.send_signal("INT").assert_success();
    update_documents(&source, "shop.orders", doc! {}, doc! { "$set": { "m": 1 } });
    update_documents(
        &target,
        "shop.orders",
        doc! { "_id": 1005 },
        doc! { "$set": { "text": "" } },
    );
    migration
        .spawn_cutover(&[])
        .assert_failure("documents whose values differ: 1 (1005)");
}
