//! The DDL and the data moves that each release logs in its own way.
//!
//! `CLUSTER_VERSIONS=6.0,7.0,8.0,8.3 bash .ci/mongodb sharded::ddl` runs them on every release.

use std::env;

use oplog_spool::bson::{Bson, doc};

use super::{assert_cuts_over_equal, assert_deployments_equal};
use crate::cluster::{ClusterOptions, TestCluster};
use crate::migrate::support::*;
use crate::process::{Process, UNTIL_NOW};
use crate::replay::support::TestSpool;

fn change_indexes(cluster: &TestCluster) {
    let router = &cluster.router;
    let drop_index = |name| router.run_command("db", doc! { "dropIndexes": "c", "index": name });
    create_index(router, "db.c", "text", doc! {});
    router.run_command(
        "db",
        doc! { "collMod": "c", "validator": { "n": { "$gte": 0 } } },
    );
    // It commits on `b`, and aborts on `a`.
    insert_documents(router, "db.c", [doc! { "_id": -1, "n": 1, "text": "" }]);
    let unique = doc! { "key": { "n": 1, "text": 1 }, "name": "unique", "unique": true };
    try_command(
        router,
        "db",
        doc! { "createIndexes": "c", "indexes": [unique] },
    );
    try_command(router, "db", doc! { "dropIndexes": "c", "index": "unique" });

    // `b` misses the new definition, and drops the old one when a chunk returns.
    cluster.retry_command(
        doc! { "moveChunk": "db.c", "find": { "n": 50 }, "to": "a", "_waitForDelete": true },
    );
    drop_index("text");
    create_index(router, "db.c", "text", doc! { "sparse": true });
    cluster.retry_command(doc! { "moveChunk": "db.c", "find": { "n": 50 }, "to": "b" });
    update_documents(router, "db.c", doc! {}, doc! { "$set": { "seen": 1 } });
}

fn move_data(cluster: &TestCluster, version: &str) {
    let router = &cluster.router;
    fill_collection(router, "db.unsharded", 20, 0);
    fill_collection(router, "db.untouched", 5, 0);
    create_index(
        router,
        "db.unsharded",
        "at",
        doc! { "expireAfterSeconds": 3600 },
    );
    router.run_command(
        "db",
        doc! { "create": "view", "viewOn": "c", "pipeline": [] },
    );
    router.run_command(
        "db",
        doc! { "create": "capped", "capped": true, "size": 4096 },
    );
    fill_collection(router, "db.capped", 5, 0);
    router.run_command(
        "db",
        doc! { "create": "series", "timeseries": { "timeField": "at" } },
    );
    insert_documents(router, "db.series", build_measurements(0..10));
    cluster.move_primary("db", "b");
    update_documents(router, "db.unsharded", doc! {}, doc! { "$inc": { "n": 1 } });
    cluster.move_primary("db", "a");
    router.run_command("db", doc! { "drop": "untouched" });

    // `b` keeps an empty copy, and takes no part in the resharding.
    cluster.retry_command(
        doc! { "moveChunk": "db.c", "find": { "n": 50 }, "to": "a", "_waitForDelete": true },
    );
    let chunk = doc! { "recipientShardId": "a", "min": { "_id": Bson::MinKey }, "max": { "_id": Bson::MaxKey } };
    cluster.reshard_collection(
        "db.c",
        doc! { "key": { "_id": 1 }, "_presetReshardedChunks": [chunk] },
    );
    update_documents(router, "db.c", doc! {}, doc! { "$set": { "seen": 2 } });
    cluster.retry_command(doc! { "shardCollection": "db.rekeyed", "key": { "_id": 1 } });
    fill_collection(router, "db.rekeyed", 100, 0);
    cluster.reshard_collection(
        "db.rekeyed",
        doc! { "key": { "n": 1, "text": "hashed" }, "numInitialChunks": 2 },
    );
    if version >= "8.0" {
        cluster.run_resharding(
            "db.unsharded",
            doc! { "moveCollection": "db.unsharded", "toShard": "b" },
        );
        router.run_command(
            "db",
            doc! { "convertToCapped": "unsharded", "size": 100_000 },
        );
    }
    rename_collection(router, "db.c", "db.renamed");
    router.run_command(
        "db",
        doc! { "aggregate": "renamed", "pipeline": [{ "$out": "out" }], "cursor": {} },
    );

    cluster.retry_command(doc! { "shardCollection": "gone.c", "key": { "_id": "hashed" } });
    fill_collection(router, "gone.c", 20, 0);
    router.run_command(
        "gone",
        doc! { "create": "view", "viewOn": "c", "pipeline": [] },
    );
    router.run_command("gone", doc! { "dropDatabase": 1 });
}

#[test]
fn migrate_and_replay_follow_ddl_and_data_moves() {
    for version in env::var("CLUSTER_VERSIONS")
        .unwrap_or("6.0,8.0".into())
        .leak()
        .split(',')
    {
        println!("{version}");
        let cluster = TestCluster::start(ClusterOptions {
            version,
            ..ClusterOptions::default()
        });
        let router = &cluster.router;
        let [migrated, replayed] = [(); 2].map(|()| start_target(version, &[]));
        let spool = TestSpool::new();
        let capture = Process::spawn_capture(&spool.dir, &router.uri(), &[]).wait_until_ready();
        cluster.retry_command(doc! { "enableSharding": "db", "primaryShard": "a" });
        cluster.retry_command(doc! { "shardCollection": "db.c", "key": { "n": 1 } });
        fill_collection(router, "db.c", 100, 0);
        cluster.split_and_move("db.c", doc! { "n": 50 }, "b");
        let migration = TestMigration::new(router, &migrated);
        let running = migration.start_and_sync(&[]);

        change_indexes(&cluster);
        move_data(&cluster, version);
        assert_cuts_over_equal(&migration, router, &migrated);
        let output = running.assert_success();
        assert!(!output.contains("copied again"), "{output}");
        drop(capture);
        Process::spawn_capture(&spool.dir, &router.uri(), UNTIL_NOW).assert_success();
        spool
            .spawn_replay(&replayed, &["--arm-ttl"])
            .assert_success();
        assert_deployments_equal(router, &replayed);

        // The stored UUIDs are those of the end of the spool.
        replayed.run_command("db", doc! { "dropDatabase": 1 });
        spool
            .spawn_replay(&replayed, &["--restart", "--arm-ttl"])
            .assert_success();
        assert_deployments_equal(router, &replayed);
    }
}

#[test]
fn new_capture_waits_while_an_old_release_has_a_clone() {
    let cluster = TestCluster::start(ClusterOptions {
        version: "6.0",
        ..ClusterOptions::default()
    });
    cluster.retry_command(doc! { "enableSharding": "db", "primaryShard": "a" });
    fill_collection(&cluster.router, "db.c", 1, 0);
    let (recipient, spool) = (&cluster.shards[1][0], TestSpool::new());
    recipient.run_command("db", doc! { "create": "c" });
    let mut capture = Process::spawn_capture(&spool.dir, &cluster.router.uri(), &[]);
    capture.wait_for_output("two shards have different collections under \"db.c\"");
    assert!(!capture.read_output().contains("ready:"));
    recipient.run_command("db", doc! { "drop": "c" });
    capture.wait_until_ready();
}

#[test]
fn cluster_before_6_0_is_rejected() {
    let cluster = TestCluster::start(ClusterOptions {
        version: "5.0",
        ..ClusterOptions::default()
    });
    let expected = "must be 6.0 or later";
    assert_preflight_exit(
        &TestMigration::new(&cluster.router, &start_default_target()),
        &[],
        3,
        expected,
    );
    Process::spawn_capture(&TestSpool::new().dir, &cluster.router.uri(), &[])
        .assert_permanent_failure(expected);
}
