//! Documents with the same `_id` on different shards, and data that `addShard` brings.

use oplog_spool::bson::{Bson, doc};

use super::assert_cuts_over_equal;
use crate::cluster::{ClusterOptions, TestCluster};
use crate::migrate::support::*;
use crate::process::{Process, UNTIL_NOW_FROM_OLDEST};
use crate::replay::support::{TestSpool, start_empty_target};

#[test]
fn duplicate_ids_are_rejected_by_name_until_they_are_gone() {
    let cluster = TestCluster::start(ClusterOptions::default());
    let (router, target) = (&cluster.router, start_default_target());
    cluster.retry_command(doc! { "enableSharding": "db", "primaryShard": "a" });
    cluster.retry_command(doc! { "shardCollection": "db.c", "key": { "n": 1 } });
    fill_collection(router, "db.c", 100, 0);
    cluster.split_and_move("db.c", doc! { "n": 1000 }, "b");
    let add_duplicate =
        |id: Bson| insert_documents(router, "db.c", [doc! { "_id": id, "n": 1000 }]);
    let remove_duplicates = || {
        router.run_command(
            "db",
            doc! { "delete": "c", "deletes": [{ "q": { "n": 1000 }, "limit": 0 }] },
        )
    };
    let assert_rejects = |process: Process, id: i32| {
        process.assert_exit(
            3,
            &format!("several shards have a document of \"db.c\" with the _id {id}"),
        );
    };
    let (migration, options) = (TestMigration::new(router, &target), &["--no-verify"]);

    // One that is gone by the next entry nets to nothing, unless the target is checked.
    add_duplicate(1.into());
    update_documents(
        router,
        "db.c",
        doc! { "n": 1 },
        doc! { "$set": { "seen": true } },
    );
    remove_duplicates();
    let (spool, replayed) = (TestSpool::new(), start_empty_target());
    Process::spawn_capture(&spool.dir, &router.uri(), UNTIL_NOW_FROM_OLDEST).assert_success();
    spool.spawn_replay(&replayed, &[]).assert_failure("db.c");
    assert_eq!(
        find_documents(&replayed, "db.c")[1],
        doc! { "_id": 1, "n": 1, "text": "" }
    );

    add_duplicate(2i64.into());
    assert_rejects(migration.start(options), 2);
    remove_duplicates();
    add_duplicate(Bson::Decimal128("2.0".parse().unwrap()));
    assert_rejects(migration.start(options), 2);
    remove_duplicates();

    let block = FailPoint::block_inserts(&target, Some("db.c"));
    let running = block.wait_until_hit(migration.start(options));
    add_duplicate(3.into());
    drop(block);
    assert_rejects(running, 3);
    remove_duplicates();

    let running = migration.start_and_sync(options);
    add_duplicate(4.into());
    assert_rejects(running, 4);
    migration.spawn_compare(&[]).assert_failure("db.c");
    remove_duplicates();

    migration.sync_and_stop(&[]);
    add_duplicate(5.into());
    update_documents(
        router,
        "db.c",
        doc! { "n": 5 },
        doc! { "$set": { "seen": true } },
    );
    remove_duplicates();

    migration.sync_and_stop(&[]);

    // What a replica set did before it joined is not the cluster's, and no later entry has the
    // documents that it brings.
    let spares = ["c", "d"].map(|name| cluster.start_spare_shard(name));
    fill_collection(&spares[0][0], "db.c", 1, 0);
    spares[0][0].run_command("db", doc! { "dropDatabase": 1 });
    fill_collection(&spares[0][0], "written.c", 10, 0);
    cluster.add_shard("c", &spares[0]);
    update_documents(router, "written.c", doc! {}, doc! { "$inc": { "n": 1 } });
    migration.sync_and_stop(&[]);
    fill_collection(&spares[1][0], "idle.c", 10, 0);
    cluster.add_shard("d", &spares[1]);
    assert_cuts_over_equal(&migration, router, &target);
}
