//! TTL indexes and capped collections on the target must delete only what the oplog deletes.

use oplog_spool::bson::{DateTime, doc};

use super::support::*;
use crate::migrate::support::{self, create_index, wait_for_ttl_pass};
use crate::process::Process;
use crate::server::{BUSY_TTL_MONITOR, Server, format_timestamp};

/// The steps for a dump in `docs/replay.md`, with the writes of `write` between the capture's start and the dump.
fn assert_recovers(source: &Server, write: impl FnOnce()) {
    let (target, spool, start) = (
        start_empty_target(),
        TestSpool::new(),
        source.insert_marker("the capture starts"),
    );
    write();
    let end = source.insert_marker("the dump ends");
    restore_dump(source, &target, "--nsExclude 'admin.*'");
    spool.capture_from(source, start);
    spool
        .spawn_replay(&target, &["--dump-ended", &format_timestamp(end)])
        .assert_success();
    assert_servers_equal(source, &target);
}

#[test]
fn restored_capped_collection_keeps_its_old_documents() {
    let source = Server::start_replica_set(&[]);
    source.run_command(
        "db",
        doc! { "create": "log", "capped": true, "size": 4096, "max": 10 },
    );
    let append = |ids: std::ops::Range<i32>| {
        support::insert_documents(&source, "db.log", ids.map(|id| doc! { "_id": id }))
    };
    append(0..5);
    assert_recovers(&source, || {
        append(5..10);
        source.run_command("db", doc! { "create": "other" });
        source.run_command(
            "db",
            doc! { "delete": "log", "deletes": [{ "q": { "_id": { "$gte": 5 } }, "limit": 0 }] },
        );
        append(10..15);
    });
}

#[test]
fn unique_index_of_a_capped_collection_is_deferred() {
    for version in ["8.0", "5.0"] {
        let source = Server::with_version(version, &[]);
        if version == "5.0" {
            // It then logs no evictions.
            source.run_admin_command(doc! { "setFeatureCompatibilityVersion": "4.4" });
        }
        source.run_command(
            "db",
            doc! { "create": "log", "capped": true, "size": 4096, "max": 3 },
        );
        create_index(&source, "db.log", "key", doc! { "unique": true });
        assert_recovers(&source, || {
            for id in 0..10 {
                support::insert_documents(&source, "db.log", [doc! { "_id": id, "key": id % 4 }]);
                source.run_command("db", doc! { "create": format!("barrier{id}") });
            }
        });
    }
}

#[test]
fn failed_replay_disarms_only_written_collections_and_can_rearm_them() {
    let failing_entries = [
        build_update("db.written", 9, doc! { "u": { "n": 1 } }),
        // The target rejects this after its position is committed.
        build_command(
            "db",
            doc! { "collMod": "written", "validator": { "$unknown": 1 } },
        ),
    ];
    for failing_entry in failing_entries {
        let target = start_empty_target();
        for namespace in ["db.written", "db.unrelated"] {
            create_index(&target, namespace, "at", doc! { "expireAfterSeconds": 60 });
        }
        target.run_command("db", doc! { "create": "log", "capped": true, "size": 4096 });
        let spool = TestSpool::from_entries([
            build_insert("db.written", doc! { "_id": 1 }),
            doc! { "op": "d", "ns": "db.log", "o": { "_id": 1 } },
            failing_entry,
        ]);
        let fail = || {
            spool
                .spawn_replay(&target, &["--arm-ttl"])
                .assert_failure("--arm-ttl-only")
        };
        fail();
        assert_eq!(
            [
                get_expiry(&target, "db.written"),
                get_expiry(&target, "db.unrelated")
            ],
            [None, Some(60)]
        );
        for _ in 0..2 {
            spool
                .spawn_replay(&target, &["--arm-ttl-only"])
                .assert_exit(0, "TTL indexes armed: 1");
            assert_eq!(get_expiry(&target, "db.written"), Some(60));
            assert_eq!(read_contents(&target, true)["db.log"]["size"], "4096");
            fail();
        }
    }
}

#[test]
fn expired_document_in_a_dump_is_reported_without_get_parameter() {
    let mut target = Server::start_replica_set(BUSY_TTL_MONITOR);
    let renew = |id| build_update("db.sessions", id, doc! { "u": { "at": DateTime::MAX } });
    let delete = |id| doc! { "op": "d", "ns": "db.sessions", "o": { "_id": id } };
    let barrier = build_command("db", doc! { "create": "barrier" });
    let spool = TestSpool::from_entries([renew(1), renew(2), barrier, delete(2)]);
    let uri = target.require_user(spool.temp_dir.path(), TARGET_ROLES);
    let restore = |at: DateTime| {
        target.run_command("db", doc! { "dropDatabase": 1 });
        create_index(
            &target,
            "db.sessions",
            "at",
            doc! { "expireAfterSeconds": 60 },
        );
        support::insert_documents(&target, "db.sessions", [doc! { "_id": 1, "at": at }]);
        wait_for_ttl_pass(&target);
    };
    let options = [
        "--dump-ended",
        &format_timestamp(make_timestamp(4)),
        "--restart",
    ];
    restore(DateTime::from_millis(0));
    Process::spawn_replay(&spool.dir, &uri, &options)
        .assert_failure(r#""db.sessions" has a TTL that may already have deleted"#);
    restore(DateTime::now());
    Process::spawn_replay(&spool.dir, &uri, &options).assert_success();
    assert_eq!(find_ids(&target, "db.sessions"), [1]);
}

#[test]
fn raising_a_ttl_that_may_have_run_is_rejected() {
    let target = start_empty_target();
    let raise = |collection: &str| {
        build_command(
            "db",
            doc! { "collMod": collection, "index": { "name": "at", "expireAfterSeconds": 86_400 } },
        )
    };
    for namespace in ["db.announced", "db.late"] {
        create_index(&target, namespace, "at", doc! { "expireAfterSeconds": 5 });
    }
    let spool = TestSpool::from_entries([
        build_insert("db.other", doc! { "_id": 1 }),
        raise("announced"),
    ]);
    spool
        .spawn_replay(&target, &["--to-seq", "1"])
        .assert_success();
    assert_eq!(
        [
            get_expiry(&target, "db.announced"),
            get_expiry(&target, "db.late")
        ],
        [None, Some(5)]
    );
    spool.spawn_replay(&target, &[]).assert_success();

    spool.append([raise("late")]);
    spool
        .spawn_replay(&target, &["--arm-ttl"])
        .assert_failure(r#""db.late" has a TTL that may already have deleted"#);
}
