//! The target deletes nothing by itself before the cutover.

use oplog_spool::bson::{DateTime, Document, doc};

use super::support::*;
use crate::process::wait_until;
use crate::server::{BUSY_TTL_MONITOR, IDLE_TTL_MONITOR, Server};

#[test]
fn ttl_field_in_year_1_does_not_expire_on_the_target() {
    // The second target cannot turn a plain index into a TTL index.
    for version in ["8.0", "5.0"] {
        let source = Server::with_version(version, IDLE_TTL_MONITOR);
        let target = start_target(version, BUSY_TTL_MONITOR);
        let migration = TestMigration::new(&source, &target);
        let create_sessions = |namespace| {
            create_index(&source, namespace, "at", doc! { "expireAfterSeconds": 60 });
            insert_documents(
                &source,
                namespace,
                [doc! { "_id": 1, "at": DateTime::from_millis(-62_135_596_800_000) }],
            );
        };
        create_sessions("db.copied");
        let running = migration.start_and_sync(&[]);
        create_sessions("db.followed");
        wait_until(|| find_ids(&target, "db.followed") == [1]);
        wait_for_ttl_pass(&target);
        for namespace in ["db.copied", "db.followed"] {
            assert_eq!(find_ids(&target, namespace), [1]);
            update_documents(
                &source,
                namespace,
                doc! {},
                doc! { "$set": { "at": DateTime::MAX } },
            );
        }
        drop(running);
        assert_finishes_equal(&migration, &source, &target);
    }
}

#[test]
fn full_capped_collection_survives_a_target_crash() {
    let (source, mut target) = (Server::start_replica_set(&[]), start_default_target());
    let mut migration = TestMigration::new(&source, &target);
    migration.target += "&serverSelectionTimeoutMS=500";
    let mut next_id = 0;
    let mut append = |target: &Server, collection: &str, count: i32, length: usize| {
        let namespace = format!("db.{collection}");
        insert_documents(
            &source,
            &namespace,
            (next_id..next_id + count).map(|id| doc! { "_id": id, "text": "x".repeat(length) }),
        );
        next_id += count;
        wait_until(|| find_ids(target, &namespace).last() == Some(&(next_id - 1)));
    };
    source.run_command(
        "db",
        doc! { "create": "copied", "capped": true, "size": 20_000 },
    );
    let running = migration.start_and_sync(&[]);
    source.run_command(
        "db",
        doc! { "create": "followed", "capped": true, "size": 20_000, "max": 1000 },
    );
    for collection in ["copied", "followed"] {
        append(&target, collection, 400, 100);
    }
    // The size in this checkpoint is larger than the one after the next writes.
    target.run_admin_command(doc! { "fsync": 1 });
    for collection in ["copied", "followed"] {
        append(&target, collection, 4, 7000);
    }
    target.kill();
    target.start_as_primary();
    for collection in ["copied", "followed"] {
        append(&target, collection, 50, 100);
        let size = &read_contents(&target, true)[&format!("db.{collection}")]["size"];
        assert_eq!(*size, (1u64 << 50).to_string());
    }
    drop(running);
    assert_finishes_equal(&migration, &source, &target);
}

#[test]
fn capped_collection_with_a_fixed_size_is_verified_at_cutover() {
    let (source, target) = (Server::with_version("5.0", &[]), start_target("6.0", &[]));
    target.run_admin_command(doc! { "setFeatureCompatibilityVersion": "5.0" });
    source.run_command(
        "db",
        doc! { "create": "log", "capped": true, "size": 4096, "max": 5 },
    );
    create_index(
        &source,
        "db.sessions",
        "at",
        doc! { "expireAfterSeconds": 60 },
    );
    fill_collection(&source, "db.log", 8, 0);
    let migration = TestMigration::new(&source, &target);
    migration.sync_and_stop(&[]);
    // Simulates an eviction caused by a stale size count.
    target.run_command(
        "db",
        doc! { "delete": "log", "deletes": [{ "q": { "_id": 3 }, "limit": 1 }] },
    );
    migration
        .spawn_cutover(&[])
        .assert_exit(0, r#""db.log" has evicted other documents"#);
    assert_servers_equal(&source, &target);
}

/// Release 0.2.0 disarmed an index with the largest `expireAfterSeconds`, and stored fewer fields.
#[test]
fn state_of_release_0_2_is_resumed() {
    let (source, target) = (Server::start_replica_set(&[]), start_default_target());
    for namespace in ["db.idle", "db.written"] {
        create_index(&source, namespace, "at", doc! { "expireAfterSeconds": 60 });
    }
    let migration = TestMigration::new(&source, &target);
    migration.sync_and_stop(&[]);
    for collection in ["idle", "written"] {
        target.run_command("db", doc! { "collMod": collection, "index": { "name": "at", "expireAfterSeconds": i32::MAX } });
    }
    let state = read_cursor(&target, "oplog_spool", doc! { "listCollections": 1 }).remove(0);
    let new_fields = [
        "cap",
        "is_missing_from_copy",
        "may_have_expired",
        "origin.created_at",
        "origin.target_uuid",
    ];
    update_documents(
        &target,
        &format!("oplog_spool.{}", state.get_str("name").unwrap()),
        doc! { "origin": { "$exists": true } },
        doc! { "$unset": Document::from_iter(new_fields.map(|field| (field.into(), 1.into()))) },
    );

    insert_documents(&source, "db.written", [doc! { "_id": 1 }]);
    let running = migration.start_and_sync(&[]);
    wait_until(|| find_ids(&target, "db.written") == [1]);
    assert!(!list_indexes(&target, "db", "written")["at"].contains_key("expireAfterSeconds"));
    drop(running);
    assert_finishes_equal(&migration, &source, &target);
}
