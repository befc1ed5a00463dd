//! Restores to random times of a random workload, with kills of both commands.
//!
//! `SEEDS=0..20 bash .ci/mongodb backup::random` runs more of them, and sources of other versions.

use std::thread;
use std::time::{Duration, Instant};

use fastrand::Rng;
use oplog_spool::bson::doc;

use super::support::*;
use crate::cluster::{ClusterOptions, TestCluster};
use crate::migrate::random::read_seeds;
use crate::migrate::random_workload::RandomWorkload;
use crate::replay::workload::Workload;
use crate::sharded::bank::{
    ACCOUNTS, assert_total_is_unchanged, create_accounts, run_with_chunk_moves, run_with_transfers,
};
use crate::sharded::random::{generate_sharding_command, run_sharding_command};

const OPTIONS: &[&str] = &["--snapshot-every", "2s", "--parallelism", "2"];
const RESTORE_COUNT: usize = 20;

/// Calls `write` for at least `duration`, and records the source's state after each call.
fn record_under_load(
    backup: &TestBackup,
    source: &Server,
    (rng, duration): (&mut Rng, Duration),
    mut write: impl FnMut() + Send,
) -> Vec<RecordedState> {
    let states = std::sync::Mutex::new(Vec::new());
    let write_and_record = || {
        write();
        let state = RecordedState::read(source);
        states.lock().unwrap().push(state);
    };
    let _running = run_with_writer(write_and_record, || {
        let start_time = Instant::now();
        let count_restorable = || {
            let first_ts = backup.list_ranges().first().map(|it| *it.start());
            let states = states.lock().unwrap();
            states
                .iter()
                .filter(|it| first_ts.is_some_and(|ts| ts <= it.ts) && !it.contents.is_empty())
                .count()
        };
        drop(backup.start(OPTIONS).wait_until_ready());
        while start_time.elapsed() < duration {
            let mut killed = backup.start(OPTIONS).wait_until_ready();
            thread::sleep(Duration::from_millis(rng.u64(..4000)));
            assert!(!killed.has_exited(), "{}", killed.read_output());
        }
        let running = backup.start_until_restorable(OPTIONS);
        wait_until(|| count_restorable() >= RESTORE_COUNT);
        running
    });
    backup.wait_until_current(source);
    let [range] = &backup.list_ranges()[..] else {
        panic!("the backup has a gap");
    };
    let mut states = states.into_inner().unwrap();
    states.retain(|it| range.contains(&it.ts) && !it.contents.is_empty());
    states
}

fn assert_random_restores_equal(
    backup: &TestBackup,
    target: &Server,
    mut states: Vec<RecordedState>,
    rng: &mut Rng,
) {
    rng.shuffle(&mut states);
    let first_snapshot = backup.list_snapshots().remove(0);
    for state in &states[..RESTORE_COUNT] {
        drop_databases([target]);
        let (ts, mut options) = (state.format_ts(), Vec::new());
        // The first snapshot is followed by the most DDL.
        if rng.u8(..3) == 0 {
            options.extend(["--snapshot", &first_snapshot]);
        }
        options.extend(["--to-ts", &ts]);
        println!("restore {options:?}");
        // The kill comes before the state is dropped, after which the names would count as taken.
        let block = FailPoint::fail_commands(target, &["drop"], 91);
        if rng.bool() {
            let mut killed = backup.spawn_restore(target, &options);
            killed.wait_for_output("plan:");
            thread::sleep(Duration::from_millis(rng.u64(..400)));
        }
        drop(block);
        backup
            .spawn_restore(target, &options)
            .assert_exit(0, "restored:");
        state.assert_matches(target);
    }
    backup.spawn_verify().assert_exit(0, "sound:");
}

#[test]
fn restores_equal_a_replica_set_at_random_times() {
    let target = start_default_target();
    for seed in read_seeds(0..1) {
        println!("seed {seed}");
        let source = Server::with_version(
            ["8.0", "5.0", "6.0", "7.0"][seed as usize % 4],
            TEST_COMMANDS,
        );
        drop_databases([&source]);
        let (backup, mut rng) = (TestBackup::new(source.uri()), Rng::with_seed(seed));
        let (mut workload, mut transactions) = (
            RandomWorkload::new(&source, seed),
            Workload::start(&source, seed),
        );
        (0..400).for_each(|_| workload.step());
        let (mut write_rng, _delay) = (
            rng.fork(),
            FailPoint::delay_commands(&source, &["aggregate"], 20),
        );
        let write = || {
            (0..write_rng.u8(..40)).for_each(|_| workload.step());
            (0..write_rng.u8(..10)).for_each(|_| transactions.step());
        };
        let states =
            record_under_load(&backup, &source, (&mut rng, Duration::from_secs(10)), write);
        assert_random_restores_equal(&backup, &target, states, &mut rng);
    }
}

#[test]
fn restores_equal_a_cluster_at_random_times() {
    let cluster = TestCluster::start(ClusterOptions::default());
    let (router, target) = (&cluster.router, start_default_target());
    for seed in read_seeds(0..1) {
        println!("seed {seed}");
        drop_databases([router]);
        let (backup, mut rng) = (TestBackup::new(router.uri()), Rng::with_seed(seed));
        let (mut workload, mut write_rng) = (RandomWorkload::new(router, seed), rng.fork());
        (0..100).for_each(|_| workload.step());
        let write = || {
            (0..write_rng.u8(..20)).for_each(|_| workload.step());
            run_sharding_command(router, generate_sharding_command(&mut write_rng));
            // The catalog can be listed only between two DDL commands.
            thread::sleep(Duration::from_millis(if write_rng.u8(..5) == 0 {
                700
            } else {
                0
            }));
        };
        let states = record_under_load(&backup, router, (&mut rng, Duration::from_secs(10)), write);
        assert_random_restores_equal(&backup, &target, states, &mut rng);
    }
}

#[test]
fn cross_shard_transactions_are_whole_through_changes_of_the_topology() {
    let cluster = TestCluster::start(ClusterOptions::default());
    let (router, target) = (&cluster.router, start_default_target());
    create_accounts(&cluster);
    let backup = TestBackup::new(router.uri());
    let (running, mut times) = run_with_transfers(router, || {
        run_with_chunk_moves(router, &["a", "b"], || {
            let running = backup.start_until_restorable(&[
                "--snapshot-every",
                "1s",
                "--max-copy-rate",
                "64KiB",
            ]);
            let times = [(); 4].map(|()| {
                thread::sleep(Duration::from_millis(700));
                append_note(router)
            });
            (running, times.to_vec())
        })
    });
    cluster.reshard_collection(
        ACCOUNTS,
        doc! { "key": { "_id": "hashed" }, "numInitialChunks": 2 },
    );
    update_documents(
        router,
        ACCOUNTS,
        doc! {},
        doc! { "$set": { "is_resharded": true } },
    );
    let state = RecordedState::read(router);
    backup.wait_until_current(router);
    times.push(state.ts);
    let first_snapshot = backup.list_snapshots().remove(0);
    for ts in times.into_iter().map(format_timestamp) {
        drop_databases([&target]);
        backup
            .spawn_restore(&target, &["--to-ts", &ts])
            .assert_success();
        assert_total_is_unchanged(&target);
    }
    state.assert_matches(&target);

    // A shard that is added while the backup is down brings a database that no entry has.
    drop(running);
    let spare = cluster.start_spare_shard("c");
    fill_collection(&spare[0], "brought.items", 5, 10);
    let snapshot_count = backup.list_snapshots().len();
    cluster.add_shard("c", &spare);
    let _running = backup.start(&[]);
    wait_until(|| backup.list_snapshots().len() > snapshot_count);
    backup.wait_until_current(router);
    backup
        .spawn_restore(&target, &["--ns", "brought"])
        .assert_exit(0, "documents: 5");

    // The cluster itself is a sharded target.
    let options = [
        "--to-ts",
        &state.format_ts(),
        "--snapshot",
        &first_snapshot,
        "--rename",
        "bank=copy",
    ];
    backup.spawn_restore(router, &options).assert_success();
    assert_eq!(
        state.contents[ACCOUNTS],
        read_contents(router, false)["copy.accounts"]
    );
    let find = doc! { "find": "collections", "filter": { "_id": "copy.accounts" } };
    let sharding =
        oplog_spool::bson::Document::try_from(read_cursor(router, "config", find).remove(0))
            .unwrap();
    assert_eq!(
        sharding.get_document("key").unwrap(),
        &doc! { "_id": "hashed" }
    );
    assert!(!sharding.get_bool("noBalance").unwrap_or(false));
}
