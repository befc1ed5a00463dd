//! Migrations under a random workload, killed at random moments.
//!
//! `SEEDS=100..300 bash .ci/mongodb migrate::random` runs more of them.

use std::ops::Range;
use std::time::{Duration, Instant};
use std::{env, thread};

use fastrand::Rng;
use oplog_spool::bson::{DateTime, doc};
use oplog_spool::migrate::Status;

use super::random_workload::RandomWorkload;
use super::support::*;
use crate::replay::workload::Workload;
use crate::server::Server;

pub fn read_seeds(default: Range<u64>) -> Range<u64> {
    let Ok(range) = env::var("SEEDS") else {
        return default;
    };
    let (first, end) = range.split_once("..").unwrap();
    first.parse().unwrap()..end.parse().unwrap()
}

/// Migrates under a [`RandomWorkload`] with random kills. The writer thread also calls `extra_write`.
pub fn migrate_under_load(
    migration: &TestMigration,
    [source, target]: [&Server; 2],
    seed: u64,
    options: &[&str],
    mut extra_write: impl FnMut() + Send,
) {
    println!("seed {seed}");
    let (mut workload, mut rng) = (RandomWorkload::new(source, seed), Rng::with_seed(seed));
    (0..400).for_each(|_| workload.step());

    let start_time = Instant::now();
    let write = || {
        (0..4).for_each(|_| workload.step());
        extra_write();
        // On an overloaded machine, the migration may never catch up with an unthrottled writer.
        if start_time.elapsed() > Duration::from_secs(20) {
            thread::sleep(Duration::from_millis(50));
        }
    };
    let running = run_with_writer(write, || {
        let delay =
            FailPoint::delay_commands(target, &["insert", "createIndexes"], rng.i32(0..300));
        for _ in 0..rng.u8(..4) {
            let mut killed = migration.start(options).wait_until_ready();
            thread::sleep(Duration::from_millis(rng.u64(..1500)));
            assert!(!killed.has_exited(), "{}", killed.read_output());
        }
        let mut running = migration.start(options);
        running.wait_for_output(": verifying");
        drop(delay);
        thread::sleep(Duration::from_millis(rng.u64(..1500)));
        assert!(!running.has_exited(), "{}", running.read_output());
        // With an even seed it is killed, and otherwise it does the cutover.
        (seed % 2 == 1).then_some(running)
    });
    migration.spawn_cutover(options).assert_success();
    if let Some(running) = running {
        running.assert_success();
    }
    let options = Vec::from_iter(options.iter().copied().filter(|it| *it != "--reverse"));
    migration.spawn_compare(&options).assert_success();
}

pub fn drop_databases<const N: usize>(servers: [&Server; N]) {
    for server in servers {
        for database in list_databases(server) {
            server.run_command(&database, doc! { "dropDatabase": 1 });
        }
    }
}

/// Migrates once for each seed, under a [`Workload`] too.
pub fn assert_random_migrations_equal(source: &Server, target: &Server, default_seeds: Range<u64>) {
    for seed in read_seeds(default_seeds) {
        drop_databases([source, target]);
        let (migration, mut transactions) = (
            TestMigration::new(source, target),
            Workload::start(source, seed),
        );
        migrate_under_load(&migration, [source, target], seed, &[], || {
            transactions.step()
        });
        assert_servers_equal(source, target);
    }
}

#[test]
fn target_equals_source_after_random_writes_and_ddl() {
    let (source, target) = (Server::start_replica_set(&[]), start_default_target());
    assert_random_migrations_equal(&source, &target, 0..3);
}

/// The writer pauses while the replay lags, so that every round of checks runs.
/// `SECONDS_PER_SEED` makes it run for longer.
#[test]
fn verification_reports_no_false_difference_under_random_writes_and_ddl() {
    let seconds = env::var("SECONDS_PER_SEED").map_or(8, |it| it.parse().unwrap());
    let target = start_default_target();
    for (seed, version) in read_seeds(0..3).zip(["8.0", "6.0", "4.4"].into_iter().cycle()) {
        println!("seed {seed}");
        let source = Server::with_version(&version.replace("4.4", "5.0"), &[]);
        if version == "4.4" {
            source.run_admin_command(doc! { "setFeatureCompatibilityVersion": "4.4" });
        }
        drop_databases([&target]);
        let mut workload = RandomWorkload::new(&source, seed);
        let mut transactions = (version != "4.4").then(|| Workload::start(&source, seed));
        let (migration, mut rng) = (TestMigration::new(&source, &target), Rng::with_seed(seed));
        let write = || {
            let lag = Status::read(&migration.dir)
                .ok()
                .and_then(|it| it.progress.lag);
            if lag < Some(Duration::from_secs(2)) {
                (0..rng.u8(..8)).for_each(|_| workload.step());
                transactions.iter_mut().for_each(Workload::step);
            }
            thread::sleep(Duration::from_millis(rng.u64(..100)));
        };
        let running = run_with_writer(write, || {
            let mut running = migration.start_and_sync(&[]);
            for _ in 0..seconds {
                thread::sleep(Duration::from_secs(1));
                assert!(!running.has_exited(), "{}", running.read_output());
            }
            running
        });
        migration
            .spawn_cutover(&[])
            .assert_exit(0, "It was verified");
        running.assert_success();
        assert_contents_equal(
            &read_contents(&source, false),
            &read_contents(&target, false),
        );
    }
}

#[test]
fn renames_into_and_out_of_the_filter_are_replicated() {
    let (source, target) = (Server::start_replica_set(&[]), start_default_target());
    let included_namespaces = ["east.a", "east.b", "east.c", "west.a", "west.always"];
    for seed in read_seeds(0..3) {
        drop_databases([&source, &target]);
        fill_collection(&source, "west.always", 10, 0);
        migrate_under_load(
            &TestMigration::new(&source, &target),
            [&source, &target],
            seed,
            &included_namespaces.map(|name| ["--ns", name]).concat(),
            || {},
        );
        let [mut expected, mut actual] =
            [&source, &target].map(|server| read_contents(server, true));
        expected
            .retain(|name, _| included_namespaces.contains(&&*name.replace("system.buckets.", "")));
        actual.retain(|name, _| !name.ends_with("system.views"));
        assert_contents_equal(&expected, &actual);
    }
}

/// Such a source logs updates as `$set`, logs no evictions, and has snapshot reads only in transactions.
#[test]
fn target_equals_a_source_with_feature_version_4_4() {
    let source = Server::with_version("5.0", &[]);
    source.run_admin_command(doc! { "setFeatureCompatibilityVersion": "4.4" });
    let target = start_default_target();
    for seed in read_seeds(0..3) {
        drop_databases([&source, &target]);
        fill_collection(&source, "shop.always", 10, 0);
        migrate_under_load(
            &TestMigration::new(&source, &target),
            [&source, &target],
            seed,
            &[],
            || {},
        );
        // The two releases hash a capped collection in different orders.
        assert_contents_equal(
            &read_contents(&source, false),
            &read_contents(&target, false),
        );
    }
}

/// A 5.0 target derives no options for a directly created buckets collection.
#[test]
fn time_series_created_during_replication_reaches_a_5_0_target() {
    let [source, target] = [(); 2].map(|()| Server::with_version("5.0", &[]));
    drop_databases([&target]);
    let migration = TestMigration::new(&source, &target);
    let mut running = migration.start(&[]);
    running.wait_for_output(": following");
    let series = doc! { "timeField": "at" };
    source.run_command(
        "db",
        doc! { "create": "series", "timeseries": series, "expireAfterSeconds": 86_400 },
    );
    insert_documents(&source, "db.series", [doc! { "at": DateTime::now() }]);
    drop(running);
    migration.spawn_cutover(&[]).assert_success();
    assert_servers_equal(&source, &target);
}
