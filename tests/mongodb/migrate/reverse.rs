//! `--reverse`.

use oplog_spool::bson::{DateTime, doc};

use super::control::{assert_follows, prepare_migration, prepare_ttl_migration};
use super::random::{drop_databases, migrate_under_load, read_seeds};
use super::support::*;
use crate::process::wait_until;
use crate::replay::workload::Workload;
use crate::server::{BUSY_TTL_MONITOR, IDLE_TTL_MONITOR, Server, TEST_COMMANDS, format_timestamp};

const REVERSE: &[&str] = &["--reverse"];

fn finish_migration(migration: &TestMigration, cutover_options: &[&str]) {
    migration.sync_and_stop(&[]);
    migration.spawn_cutover(cutover_options).assert_success();
}

fn set_write_block(server: &Server, is_blocked: bool) {
    server.run_admin_command(doc! { "setUserWriteBlockMode": 1, "global": is_blocked });
}

#[test]
fn random_workload_goes_there_and_back() {
    let (old, new) = (start_default_target(), start_default_target());
    for seed in read_seeds(0..1) {
        drop_databases([&old, &new]);
        let (migration, mut transactions) =
            (TestMigration::new(&old, &new), Workload::start(&old, seed));
        migrate_under_load(&migration, [&old, &new], seed, &[], || transactions.step());
        transactions.source = &new;
        migrate_under_load(&migration, [&new, &old], seed + 1, REVERSE, || {
            transactions.step()
        });
        assert_servers_equal(&new, &old);
    }
}

#[test]
fn reversal_copies_nothing_but_renewed_documents_and_lifts_the_write_block() {
    let (mut old, mut new) = (
        Server::start_replica_set(BUSY_TTL_MONITOR),
        start_target("8.0", BUSY_TTL_MONITOR),
    );
    fill_collection(&old, "shop.orders", 2000, 0);
    old.run_command(
        "shop",
        doc! { "create": "log", "capped": true, "size": 4096, "max": 5 },
    );
    fill_collection(&old, "shop.log", 5, 0);
    create_index(
        &old,
        "shop.sessions",
        "at",
        doc! { "expireAfterSeconds": 3600 },
    );
    let set_ttl_monitor = |server: &Server, is_enabled: bool| {
        server.run_admin_command(doc! { "setParameter": 1, "ttlMonitorEnabled": is_enabled })
    };
    for ns in ["shop.own", "own.own"] {
        fill_collection(&new, ns, 1, 0);
    }
    let mut migration = TestMigration::new(&old, &new);
    let roles = [TARGET_ROLES, &["backup"]].concat();
    migration.source = old.require_user(migration.temp_dir.path(), &roles);
    migration.target = new.require_user(migration.temp_dir.path(), &roles);
    _ = [&old, &new].map(|it| set_ttl_monitor(it, false));
    insert_documents(
        &old,
        "shop.sessions",
        (0..4).map(|id| doc! { "_id": id, "at": DateTime::from_millis(0) }),
    );
    migration.sync_and_stop(&[]);
    migration
        .start(REVERSE)
        .assert_failure("its cutover has not been completed");
    migration
        .spawn_cutover(&["--block-writes"])
        .assert_success();

    // Each of them expires on the old side. The new one renews 0, deletes 1, and keeps the others yet.
    // The write block stops TTLs too.
    set_write_block(&old, false);
    set_ttl_monitor(&old, true);
    wait_until(|| find_ids(&old, "shop.sessions").is_empty());
    set_write_block(&old, true);
    let renew = doc! { "$currentDate": { "at": true } };
    update_documents(&new, "shop.sessions", doc! { "_id": 0 }, renew.clone());
    new.run_command(
        "shop",
        doc! { "delete": "sessions", "deletes": [{ "q": { "_id": 1 }, "limit": 1 }] },
    );
    insert_documents(&new, "shop.log", (5..8).map(|id| doc! { "_id": id }));
    for ns in ["shop.own", "own.own"] {
        insert_documents(&new, ns, [doc! {}]);
    }
    migration
        .start(&["--reverse", "--check"])
        .assert_exit(0, "can be reversed");
    let insert_count = get_insert_count(&old);
    drop(migration.start_and_sync(REVERSE));
    assert!(get_insert_count(&old) - insert_count < 100);
    assert_eq!(find_ids(&old, "shop.sessions"), [0, 2, 3]);
    assert_eq!(get_expiry(&old, "shop.sessions"), None);

    let running = migration.start_and_sync(REVERSE);
    migration
        .start(&["--reverse", "--status"])
        .assert_exit(0, r#""running":true"#);
    update_documents(&new, "shop.sessions", doc! { "_id": 2 }, renew);
    set_ttl_monitor(&new, true);
    wait_until(|| find_ids(&old, "shop.sessions") == [0, 2]);
    migration
        .spawn_cutover(&["--reverse", "--block-writes"])
        .assert_exit(0, "It was verified");
    running.assert_success();
    let mut expected = read_contents(&new, true);
    assert!(expected.remove("shop.own").is_some() && expected.remove("own.own").is_some());
    assert_contents_equal(&expected, &read_contents(&old, true));
    migration.start(REVERSE).assert_failure("has been finished");
}

#[test]
fn old_source_that_has_been_written_to_is_rejected() {
    let (old, new, _) = prepare_migration();
    insert_documents(
        &old,
        "shop.orders",
        [doc! { "_id": 100, "at": DateTime::now() }],
    );
    let delete = |collection, id: i32| doc! { "delete": collection, "deletes": [{ "q": { "_id": id }, "limit": 0 }] };
    let writes = [
        doc! { "insert": "orders", "documents": [{ "_id": 101 }] },
        delete("orders", 100),
        doc! { "drop": "notes" },
    ];
    for write in writes {
        drop_databases([&new]);
        let migration = TestMigration::new(&old, &new);
        finish_migration(&migration, &[]);
        update_documents(
            &new,
            "shop.orders",
            doc! { "_id": 1 },
            doc! { "$set": { "n": 0 } },
        );
        old.run_command("shop", write);
        migration
            .start(REVERSE)
            .assert_failure("the target lacks the source's later writes to \"shop.");
        assert_eq!(get_expiry(&old, "shop.orders"), Some(3600));
        assert!(!migration.dir.join("reverse").exists());
    }

    drop_databases([&new]);
    let mut migration = TestMigration::new(&old, &new);
    finish_migration(&migration, &[]);

    set_write_block(&old, true);
    migration
        .start(REVERSE)
        .assert_failure("the old source blocks writes");
    set_write_block(&old, false);
    (migration.source, migration.target) = (new.uri(), old.uri());
    migration
        .start(REVERSE)
        .assert_failure("holds a migration with another source");
    (migration.source, migration.target) = (old.uri(), new.uri());
    fill_collection(&new, "shop.later", 3, 0);
    migration
        .spawn_cutover(REVERSE)
        .assert_exit(0, "It was verified");
    assert_servers_equal(&new, &old);
}

#[test]
fn older_server_names_the_entry_that_it_rejects_and_an_abort_restores_its_ttls() {
    let old = Server::with_version("6.0", &[IDLE_TTL_MONITOR, TEST_COMMANDS].concat());
    let new = start_default_target();
    fill_collection(&old, "shop.orders", 100, 0);
    let migration = prepare_ttl_migration(&old, &new);
    finish_migration(&migration, &[]);

    // A kill while the TTL index is being rebuilt must not lose its setting.
    let block = FailPoint::block_index_builds(&old);
    drop((block.wait_until_hit(migration.start(REVERSE)), block));
    let (mut running, uuid_command) = (
        migration.start_and_sync(REVERSE),
        doc! { "listCollections": 1, "filter": { "name": "orders" } },
    );
    let listing = read_cursor(&old, "shop", uuid_command.clone());
    for is_resolved in [true, false] {
        // A compound wildcard index needs MongoDB 7.0.
        let index = doc! { "key": { "n": 1, "text.$**": 1 }, "name": "wide" };
        new.run_command(
            "shop",
            doc! { "createIndexes": "orders", "indexes": [index] },
        );
        let find = doc! { "find": "oplog.rs", "filter": { "o.commitIndexBuild": "orders" } };
        let entry = read_cursor(&new, "local", find).pop().unwrap();
        let ts = format_timestamp(entry.get_timestamp("ts").unwrap());
        wait_until(|| running.has_exited());
        let output = running.read_output();
        let error = output.lines().find(|it| it.starts_with("error:")).unwrap();
        assert!(
            error.contains(&format!("entry {ts}")) && error.contains("shop.orders"),
            "{output}"
        );
        if is_resolved {
            new.run_command("shop", doc! { "dropIndexes": "orders", "index": "wide" });
            running = migration.start_and_sync(REVERSE);
            assert_follows(&new, &old, "shop.later");
        }
    }
    migration
        .start(&["--reverse", "--abort", "--drop-collections"])
        .assert_exit(2, "cannot be used with");
    migration
        .start(&["--reverse", "--abort"])
        .assert_exit(0, "has its TTLs again");
    assert_eq!(read_cursor(&old, "shop", uuid_command), listing);
    new.run_command("shop", doc! { "dropIndexes": "orders", "index": "wide" });
    assert_servers_equal(&new, &old);
    assert!(!list_databases(&old).contains(&"oplog_spool".into()));
}

#[test]
fn write_to_the_old_source_after_a_kill_during_the_first_step_is_rejected() {
    let (old, new) = (start_default_target(), start_default_target());
    fill_collection(&old, "shop.orders", 10, 0);
    let migration = prepare_ttl_migration(&old, &new);
    finish_migration(&migration, &[]);
    let block = FailPoint::block_index_builds(&old);
    drop((block.wait_until_hit(migration.start(REVERSE)), block));
    insert_documents(&old, "shop.orders", [doc! { "_id": 10 }]);
    migration
        .start(&["--reverse", "--no-verify"])
        .assert_failure("lacks the source's later writes");
    migration.start(&["--reverse", "--abort"]).assert_success();
    assert_eq!(get_expiry(&old, "shop.orders"), Some(3600));
}

#[test]
fn abort_during_the_catch_up_keeps_old_measurements_and_names_their_collection() {
    let (old, new) = (start_default_target(), start_default_target());
    fill_collection(&old, "shop.orders", 10, 0);
    old.run_command(
        "shop",
        doc! { "create": "series", "timeseries": { "timeField": "at" } },
    );
    insert_documents(&old, "shop.series", build_measurements(0..5));
    let migration = TestMigration::new(&old, &new);
    finish_migration(&migration, &[]);
    let change = doc! { "$set": { "meta": 1 } };
    update_documents(&new, "shop.system.buckets.series", doc! {}, change);

    // The step after the catch-up deletes each stale document before it copies it.
    let failure = FailPoint::enable(
        &old,
        "failCommand",
        doc! { "failCommands": ["delete"], "errorCode": 13, "namespace": "shop.system.buckets.series" },
    );
    migration
        .start(REVERSE)
        .assert_permanent_failure("delete on");
    drop(failure);
    migration
        .start(&["--reverse", "--abort"])
        .assert_failure(r#"but "shop.series" may lack documents"#);
    assert_eq!(find_documents(&old, "shop.series").len(), 5);
}
