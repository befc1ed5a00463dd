//! The oplog of one shard of a cluster.

use oplog_spool::bson::{Document, doc};

use super::support::*;
use crate::cluster::start_sharded_cluster;
use crate::server::format_timestamp;

fn set_from_migrate(mut entry: Document, is_from_migrate: bool) -> Document {
    entry.insert("fromMigrate", is_from_migrate);
    entry
}

#[test]
fn from_migrate_and_resharding_entries_stop_the_replay() {
    let target = start_empty_target();
    let cases: [fn(&str) -> Document; 6] = [
        |database| {
            set_from_migrate(
                doc! { "op": "d", "ns": format!("{database}.c"), "o": { "_id": 1 } },
                true,
            )
        },
        |database| {
            set_from_migrate(
                build_insert(&format!("{database}.c"), doc! { "_id": 2 }),
                true,
            )
        },
        |database| set_from_migrate(build_command(database, doc! { "drop": "c" }), true),
        |database| {
            let [first, second] =
                [2, 3].map(|id| build_insert(&format!("{database}.c"), doc! { "_id": id }));
            build_command(
                "admin",
                doc! { "applyOps": [first, set_from_migrate(second, true)] },
            )
        },
        |database| {
            let operation = build_insert(&format!("{database}.c"), doc! { "_id": 2 });
            set_from_migrate(
                build_command("admin", doc! { "applyOps": [operation] }),
                true,
            )
        },
        |database| {
            build_insert(
                &format!("{database}.system.resharding.0a"),
                doc! { "_id": 2 },
            )
        },
    ];
    for (index, build_entry) in cases.into_iter().enumerate() {
        let (database, namespace) = (format!("db{index}"), format!("db{index}.c"));
        let spool = TestSpool::from_entries([
            set_from_migrate(build_insert(&namespace, doc! { "_id": 1 }), false),
            build_entry(&database),
        ]);
        let output = spool
            .spawn_replay(&target, &[])
            .assert_failure("The oplog of a shard cannot be replayed");
        assert!(output.contains("record 2"), "{output}");
        assert_eq!(find_ids(&target, &namespace), [1]);
    }
}

#[test]
fn chunk_migration_stops_the_replay_of_both_shards() {
    let [router, _config, first, second] = start_sharded_cluster();
    router.run_admin_command(doc! { "enableSharding": "db", "primaryShard": "a" });
    router.run_admin_command(doc! { "shardCollection": "db.c", "key": { "_id": 1 } });
    crate::migrate::support::fill_collection(&router, "db.c", 100, 0);
    router.run_admin_command(doc! { "split": "db.c", "middle": { "_id": 50 } });
    router.run_admin_command(
        doc! { "moveChunk": "db.c", "find": { "_id": 50 }, "to": "b", "_waitForDelete": true },
    );
    let target = start_empty_target();
    for shard in [first, second] {
        TestSpool::from_oplog(&shard)
            .spawn_replay(&target, &[])
            .assert_failure("fromMigrate");
        assert_eq!(find_ids(&target, "db.c").len(), 100);
    }
}

#[test]
fn range_cannot_end_between_a_commit_timestamp_and_its_entry() {
    let target = start_empty_target();
    let write = |id| build_insert("db.c", doc! { "_id": id });
    let spool = TestSpool::from_entries([
        build_transaction_entry(1, None, doc! { "applyOps": [write(1)], "prepare": true }),
        write(2),
        write(3),
        write(4),
    ]);
    let replay_before = |seq, options: &[&str]| {
        spool.spawn_replay(
            &target,
            &[
                &["--before-ts", &format_timestamp(make_timestamp(seq))],
                options,
            ]
            .concat(),
        )
    };
    replay_before(4, &[]).assert_failure("does not have its commit or abort");

    spool.append([build_transaction_entry(
        1,
        Some(1),
        doc! { "commitTransaction": 1, "commitTimestamp": make_timestamp(3) },
    )]);
    replay_before(4, &[]).assert_failure("it committed at 1700000000:3");
    assert!(find_ids(&target, "db.c").is_empty());
    replay_before(3, &[]).assert_success();
    assert_eq!(find_ids(&target, "db.c"), [2]);

    let following = replay_before(8, &["--follow"]).wait_until_ready();
    spool.append([
        build_transaction_entry(2, None, doc! { "applyOps": [write(6)], "prepare": true }),
        write(7),
        build_transaction_entry(
            2,
            Some(6),
            doc! { "commitTransaction": 1, "commitTimestamp": make_timestamp(6) },
        ),
    ]);
    following.assert_failure("it committed at 1700000000:6");
    replay_before(8, &[]).assert_failure("it committed at 1700000000:6");
}
