//! A filter, renames, users and a reversal between two clusters.

use oplog_spool::bson::doc;

use super::bank::*;
use crate::cluster::{ClusterOptions, TestCluster};
use crate::migrate::renames::rename_contents;
use crate::migrate::support::*;

#[test]
fn renamed_cluster_goes_there_and_back() {
    let [old_cluster, new_cluster] =
        [(); 2].map(|()| TestCluster::start(ClusterOptions::default()));
    let (old, new) = (&old_cluster.router, &new_cluster.router);
    create_accounts(&old_cluster);
    create_index(old, ACCOUNTS, "at", doc! { "expireAfterSeconds": 3600 });
    let series = doc! { "timeField": "at", "metaField": "m" };
    old_cluster.retry_command(
        doc! { "shardCollection": "shop.series", "key": { "m": 1 }, "timeseries": series },
    );
    old_cluster
        .retry_command(doc! { "shardCollection": "shop.orders", "key": { "_id": "hashed" } });
    insert_documents(old, "shop.series", build_measurements(0..30));
    for ns in ["shop.orders", "shop.excluded"] {
        fill_collection(old, ns, 50, 0);
    }
    old.run_command(
        "shop",
        doc! { "createUser": "app", "pwd": "secret", "roles": ["read"] },
    );
    // The only index of this shard key has a TTL.
    create_index(
        old,
        "shop.events",
        "at",
        doc! { "expireAfterSeconds": 3600 },
    );
    old_cluster.retry_command(doc! { "shardCollection": "shop.events", "key": { "at": 1 } });
    fill_collection(old, "shop.plain", 5, 0);
    let migration = TestMigration::new(old, new);
    let options = [
        "--exclude-ns",
        "shop.excluded",
        "--rename",
        "shop=store",
        "--users",
    ];
    let running = migration.start_and_sync(&options);
    insert_documents(old, "shop.series", build_measurements(30..60));
    migration
        .spawn_cutover(&[&options[..], &["--block-writes"]].concat())
        .assert_exit(0, "It was verified");
    running.assert_success();
    assert_eq!(
        find_documents(new, "admin.system.users")[0]
            .get_str("_id")
            .unwrap(),
        "store.app"
    );

    new.run_command("store", doc! { "drop": "orders" });
    new_cluster.retry_command(doc! { "shardCollection": "store.plain", "key": { "_id": 1 } });
    let options = [&options[..], &["--reverse"]].concat();
    let running = run_with_transfers(new, || {
        drop(migration.start_and_sync(&options));
        insert_documents(new, "store.series", build_measurements(60..90));
        fill_collection(new, "store.later", 5, 0);
        run_with_reader(old, || migration.start_and_sync(&options))
    });
    migration
        .spawn_cutover(&options)
        .assert_exit(0, "It was verified");
    running.assert_success();
    let mut actual = read_contents(old, false);
    assert!(actual.remove("shop.excluded").is_some());
    let expected = rename_contents(read_contents(new, false), |it| {
        it.replace("store.", "shop.")
    });
    assert_contents_equal(&expected, &rename_contents(actual, str::to_owned));
    for sharded in find_documents(old, "config.collections") {
        assert_ne!(sharded.get_bool("noBalance").ok(), Some(true));
        assert_ne!(sharded.get_str("_id").unwrap(), "shop.plain");
    }
}
