//! Shard keys on a sharded target.

use std::collections::BTreeSet;

use oplog_spool::bson::{Document, doc};

use super::bank::*;
use crate::cluster::{ClusterOptions, TestCluster, create_user, format_user_uri};
use crate::migrate::support::*;
use crate::process::wait_until;
use crate::server::Server;

/// The collection's entry in `config.collections`, if it is sharded.
fn find_sharding(router: &Server, ns: &str) -> Option<Document> {
    find_documents(router, "config.collections")
        .into_iter()
        .find(|it| it.get_str("_id").unwrap() == ns)
}

fn get_shard_key(router: &Server, ns: &str) -> Option<Document> {
    Some(
        find_sharding(router, ns)?
            .get_document("key")
            .unwrap()
            .clone(),
    )
}

fn count_owning_shards(router: &Server, ns: &str) -> usize {
    let uuid = find_sharding(router, ns).unwrap().remove("uuid");
    let chunks = find_documents(router, "config.chunks");
    let own_chunks = chunks.iter().filter(|it| it.get("uuid") == uuid.as_ref());
    BTreeSet::from_iter(own_chunks.map(|it| it.get_str("shard").unwrap())).len()
}

#[test]
fn collections_get_the_sources_shard_key_or_keep_the_users() {
    let cluster = TestCluster::start(ClusterOptions::default());
    let destination = TestCluster::start(ClusterOptions {
        has_auth: true,
        ..ClusterOptions::default()
    });
    let (source, target) = (&cluster.router, &destination.router);
    create_accounts(&cluster);
    for (ns, key, is_unique) in [
        ("bank.hashed", doc! { "_id": "hashed" }, false),
        ("bank.unique", doc! { "n": 1 }, true),
        ("bank.rekeyed", doc! { "_id": 1 }, false),
    ] {
        cluster.retry_command(doc! { "shardCollection": ns, "key": key, "unique": is_unique });
        fill_collection(source, ns, 300, 0);
    }
    fill_collection(source, "bank.plain", 10, 0);
    source.run_command(
        "bank",
        doc! { "collMod": "rekeyed", "validator": { "n": { "$exists": true } } },
    );
    destination.retry_command(doc! { "enableSharding": "bank", "primaryShard": "a" });
    destination.retry_command(doc! { "shardCollection": "bank.rekeyed", "key": { "n": 1 } });
    destination.split_and_move("bank.rekeyed", doc! { "n": 100 }, "b");

    let mut migration = TestMigration::new(source, target);
    create_user(target, "limited", TARGET_ROLES);
    migration.target = format_user_uri(target, "limited");
    assert_preflight_exit(&migration, &[], 3, "grant it the role clusterManager");
    create_user(
        target,
        "mover",
        &[TARGET_ROLES, &["clusterManager"]].concat(),
    );
    migration.target = format_user_uri(target, "mover");

    let running = run_with_transfers(source, || {
        run_with_chunk_moves(source, &["a", "b"], || {
            migration.sync_and_stop(&[]);
            let mut running = migration.start_and_sync(&["--recopy", "bank.rekeyed"]);
            assert_eq!(
                find_sharding(target, ACCOUNTS)
                    .unwrap()
                    .get_bool("noBalance")
                    .ok(),
                Some(true)
            );
            run_with_reader(target, || {
                // Each of these moves documents between the target's shards.
                update_documents(
                    source,
                    "bank.rekeyed",
                    doc! { "n": { "$lt": 20 } },
                    doc! { "$inc": { "n": 1000 } },
                );
                let replacement =
                    doc! { "q": { "_id": 150 }, "u": { "n": 0, "text": "x".repeat(5000) } };
                source.run_command(
                    "bank",
                    doc! { "update": "rekeyed", "updates": [replacement] },
                );
                wait_until(|| {
                    find_documents(target, "bank.rekeyed") == find_documents(source, "bank.rekeyed")
                });
                cluster
                    .retry_command(doc! { "shardCollection": "bank.plain", "key": { "_id": 1 } });
                cluster.reshard_collection(
                    "bank.hashed",
                    doc! { "key": { "n": 1 }, "numInitialChunks": 2 },
                );
                wait_until(|| {
                    assert!(!running.has_exited(), "{}", running.read_output());
                    get_shard_key(target, "bank.hashed") == Some(doc! { "n": 1 })
                });
                wait_until(|| find_documents(target, "bank.hashed").len() == 300);
            });
            running
        })
    });
    migration
        .spawn_cutover(&[])
        .assert_exit(0, "It was verified");
    running.assert_success();
    migration.spawn_compare(&[]).assert_success();
    let mut contents = read_contents(target, false);
    assert!(
        contents
            .get_mut("bank.rekeyed")
            .unwrap()
            .remove("index n_1")
            .is_some()
    );
    assert_contents_equal(&read_contents(source, false), &contents);
    for ns in [
        ACCOUNTS,
        "bank.hashed",
        "bank.unique",
        "bank.plain",
        "bank.rekeyed",
    ] {
        let expected = if ns == "bank.rekeyed" {
            Some(doc! { "n": 1 })
        } else {
            get_shard_key(source, ns)
        };
        assert_eq!(get_shard_key(target, ns), expected, "{ns}");
        assert_ne!(
            find_sharding(target, ns)
                .unwrap()
                .get_bool("noBalance")
                .ok(),
            Some(true),
            "{ns}"
        );
        assert!(
            ns == "bank.plain" || count_owning_shards(target, ns) == 2,
            "{ns}"
        );
    }

    let replica_set = start_default_target();
    fill_collection(&replica_set, "shop.orders", 100, 0);
    create_index(&replica_set, "shop.orders", "n", doc! { "unique": true });
    destination
        .retry_command(doc! { "shardCollection": "shop.orders", "key": { "_id": "hashed" } });
    let mut from_replica_set = TestMigration::new(&replica_set, target);
    from_replica_set.target = format_user_uri(target, "limited");
    assert_preflight_failure(
        &from_replica_set,
        &[],
        "if the target's user has the role clusterManager",
    );
    from_replica_set.target = migration.target;
    assert_preflight_failure(&from_replica_set, &[], "cannot have the unique index \"n\"");
    replica_set.run_command("shop", doc! { "dropIndexes": "orders", "index": "n" });
    for server in [&replica_set, target] {
        create_index(server, "shop.users", "n", doc! { "unique": true });
    }
    fill_collection(&replica_set, "shop.users", 10, 0);
    destination
        .retry_command(doc! { "shardCollection": "shop.users", "key": { "n": 1 }, "unique": true });
    from_replica_set.sync_and_stop(&[]);
    from_replica_set
        .spawn_cutover(&[])
        .assert_exit(0, "It was verified");
    assert_eq!(
        find_documents(target, "shop.orders"),
        find_documents(&replica_set, "shop.orders")
    );
    assert_eq!(count_owning_shards(target, "shop.orders"), 2);
    assert_eq!(list_indexes(target, "shop", "users").len(), 2);

    // Unsharded collections need no further role.
    fill_collection(&replica_set, "plain.c", 10, 0);
    let mut unsharded = TestMigration::new(&replica_set, target);
    unsharded.target = format_user_uri(target, "limited");
    unsharded.sync_and_stop(&["--ns", "plain"]);
    unsharded
        .spawn_cutover(&["--ns", "plain"])
        .assert_exit(0, "It was verified");
}
