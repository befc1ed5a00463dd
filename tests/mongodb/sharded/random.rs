//! The random workload through `mongos`, with sharding commands and kills.
//!
//! `SEEDS=0..5 SECONDS_PER_SEED=60 bash .ci/mongodb sharded::random` runs it for longer.

use std::time::{Duration, Instant};
use std::{env, thread};

use fastrand::Rng;
use oplog_spool::bson::{Document, doc};

use super::assert_cuts_over_equal;
use crate::cluster::{ClusterOptions, TestCluster};
use crate::migrate::random::{drop_databases, read_seeds};
use crate::migrate::random_workload::RandomWorkload;
use crate::migrate::support::*;
use crate::server::Server;

/// The shard key is `_id`, since the workload would otherwise repeat `_id`s across shards.
pub fn generate_sharding_command(rng: &mut Rng) -> Document {
    let (database, shard) = (["east", "west"][rng.usize(..2)], ["a", "b"][rng.usize(..2)]);
    let (ns, bound) = (
        format!("{database}.{}", rng.char('a'..='f')),
        doc! { "_id": rng.i32(0..60) },
    );
    match rng.u8(..12) {
        0 => doc! { "movePrimary": database, "to": shard },
        1..=4 => doc! { "shardCollection": ns, "key": { "_id": 1 } },
        5..=7 => doc! { "split": ns, "middle": bound },
        _ => doc! { "moveChunk": ns, "find": bound, "to": shard },
    }
}

/// Many are invalid in the current state, and their errors are ignored.
pub fn run_sharding_command(router: &Server, mut command: Document) {
    // MongoDB 8.0 crashes when `movePrimary` clones a capped collection that exceeds its limits.
    if let Ok(database) = command.get_str("movePrimary") {
        let list = doc! { "listCollections": 1, "filter": { "options.capped": true } };
        for capped in read_cursor(router, database, list) {
            router.run_command(database, doc! { "drop": capped.get_str("name").unwrap() });
        }
    }
    command.insert("maxTimeMS", 60_000);
    drop(router.try_admin_command(command));
}

#[test]
fn target_equals_the_cluster_after_random_writes_ddl_and_moves() {
    let seconds = env::var("SECONDS_PER_SEED").map_or(12, |it| it.parse().unwrap());
    let cluster = TestCluster::start(ClusterOptions::default());
    let (router, target) = (&cluster.router, start_default_target());
    for seed in read_seeds(0..1) {
        println!("seed {seed}");
        drop_databases([router, &target]);
        let (mut workload, mut rng) = (RandomWorkload::new(router, seed), Rng::with_seed(seed));
        let (migration, mut kill_rng) = (TestMigration::new(router, &target), rng.fork());
        let write = || {
            (0..rng.u8(..20)).for_each(|_| workload.step());
            run_sharding_command(router, generate_sharding_command(&mut rng));
            // The catalog can be listed only between two DDL commands.
            thread::sleep(Duration::from_millis(if rng.u8(..5) == 0 {
                1000
            } else {
                20
            }));
        };
        run_with_writer(write, || {
            let deadline = Instant::now() + Duration::from_secs(seconds);
            thread::sleep(Duration::from_secs(2));
            while Instant::now() < deadline {
                let mut killed = migration.start(&[]).wait_until_ready();
                thread::sleep(Duration::from_millis(kill_rng.u64(..seconds * 400)));
                assert!(!killed.has_exited(), "{}", killed.read_output());
            }
        });
        assert_cuts_over_equal(&migration, router, &target);
    }
}
