//! Sharded clusters: the merge, replaying into shards, a capture's memory, and the cutover.
//!
//! `bash .ci/with-mongodb cargo bench --features mongodb --bench cluster -- [merge] [replay] [memory] [pause] [wide]`

#![expect(dead_code, reason = "the tests' servers do more than is needed here")]

#[path = "../../tests/mongodb/cluster.rs"]
mod cluster;
#[path = "../common/mod.rs"]
mod common;
#[path = "../replay/delay.rs"]
mod delay;
#[path = "../common/measure.rs"]
mod measure;
mod merge;
#[path = "../../tests/mongodb/process.rs"]
mod process;
#[path = "../../tests/mongodb/server.rs"]
mod server;
#[path = "../replay/workloads.rs"]
mod workloads;

use std::path::Path;
use std::process::Command;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use cluster::{ClusterOptions, TestCluster};
use measure::{print_median, read_peak_megabytes, time_command};
use oplog_spool::bson::{Document, doc};
use process::{BINARY, Process};
use server::{Server, block_on};

const ROUND_COUNT: usize = 5;
const WRITER_COUNT: usize = 4;

fn main() {
    if let Some(directory) = env::var_os(merge::CHILD_VARIABLE) {
        return merge::run_child(Path::new(&directory));
    }
    let names = Vec::from_iter(env::args().skip(1).filter(|arg| !arg.starts_with("--")));
    println!("median (range)");
    let benchmarks: [(_, fn()); 5] = [
        ("merge", merge::measure_merge),
        ("replay", compare_replays),
        ("memory", measure_capture_memory),
        ("pause", || measure_downtime(0, None)),
        ("wide", || {
            measure_downtime(1000, Some(Duration::from_millis(20)))
        }),
    ];
    for (name, benchmark) in benchmarks {
        if names.is_empty() || names.iter().any(|it| it == name) {
            benchmark();
        }
    }
}

fn build_command(arguments: &[&str], directory: &Path) -> Command {
    let mut command = Command::new(BINARY);
    command.args(arguments).current_dir(directory);
    command
}

fn shard_orders(cluster: &TestCluster, field: &str) {
    cluster.retry_command(doc! { "shardCollection": "shop.orders", "key": { field: "hashed" } });
}

/// The workload "mixed" of the replay's benchmark, into each kind of target in turn.
fn compare_replays() {
    let workload = workloads::build_all()
        .into_iter()
        .find(|it| it.name == "mixed")
        .unwrap();
    let directory = common::scratch();
    fs::write(
        directory.path().join("oplog.bson"),
        workload.entries.concat(),
    )
    .unwrap();
    time_command(&mut build_command(
        &["import", "spool", "oplog.bson"],
        directory.path(),
    ));
    let (replica_set, cluster) = (
        Server::start_replica_set(&[]),
        TestCluster::start(ClusterOptions::default()),
    );
    let (mut rates, mut counts) = ([const { Vec::new() }; 3], Vec::new());
    for _ in 0..ROUND_COUNT {
        for (shard_key, rates) in [None, Some("_id"), Some("customer")]
            .into_iter()
            .zip(&mut rates)
        {
            let target = if shard_key.is_some() {
                &cluster.router
            } else {
                &replica_set
            };
            for database in ["shop", "oplog_spool"] {
                target.run_command(database, doc! { "dropDatabase": 1 });
            }
            shard_key.inspect(|field| shard_orders(&cluster, field));
            block_on(
                target
                    .collection("orders")
                    .insert_many(&workload.existing)
                    .ordered(false),
            )
            .unwrap();
            let seconds = time_command(&mut build_command(
                &["replay", "spool", "--uri", &target.uri()],
                directory.path(),
            ));
            rates.push(workload.entries.len() as f64 / seconds);
            counts.push(block_on(target.collection("orders").count_documents(doc! {})).unwrap());
        }
    }
    assert!(counts.iter().all(|&count| count == counts[0]));
    let labels = [
        "a replica set",
        "two shards by _id",
        "two shards by customer",
    ];
    let medians = Vec::from_iter(
        labels
            .iter()
            .zip(rates)
            .map(|(label, rates)| print_median(&format!("entries a second into {label}"), rates)),
    );
    println!(
        "the shares are {:.2} and {:.2}",
        medians[1] / medians[0],
        medians[2] / medians[0]
    );
}

fn generate_orders(ids: std::ops::Range<usize>, len: usize) -> impl Iterator<Item = Document> {
    ids.map(move |id| doc! { "_id": id as i64, "note": "x".repeat(len) })
}

/// Eight real shards, each of whose oplogs has a backlog of 100 MB.
fn measure_capture_memory() {
    let cluster = TestCluster::start(ClusterOptions::default());
    let spares = ["c", "d", "e", "f", "g", "h"].map(|name| (name, cluster.start_spare_shard(name)));
    spares
        .iter()
        .for_each(|(name, members)| cluster.add_shard(name, members));
    for len in [1000, 100_000] {
        cluster
            .router
            .run_command("shop", doc! { "dropDatabase": 1 });
        shard_orders(&cluster, "_id");
        let start = cluster
            .router
            .run_admin_command(doc! { "ping": 1 })
            .get_timestamp("operationTime")
            .unwrap();
        let batch_len = 8_000_000 / len;
        for offset in (0..100).map(|index| index * batch_len) {
            block_on(
                cluster
                    .router
                    .collection("orders")
                    .insert_many(generate_orders(offset..offset + batch_len, len))
                    .ordered(false),
            )
            .unwrap();
        }
        let (from, mut peaks) = (server::format_timestamp(start), Vec::new());
        for _ in 0..3 {
            let directory = common::scratch();
            let options = ["--from", &from, "--listen", "127.0.0.1:0"];
            let mut capture = Process::spawn_capture(
                directory.path().join("spool"),
                &cluster.router.uri(),
                &options,
            )
            .wait_until_ready();
            process::wait_until(|| capture.get_metric("spool_capture_lag_seconds") < 2.0);
            peaks.push(read_peak_megabytes(capture.id()));
        }
        print_median(&format!("capture's peak MB, documents of {len} B"), peaks);
    }
}

/// From two shards to a replica set, with the first `migrate` still running. Every tenth of the
/// further collections is sharded, and `round_trip` is the latency to add to the target.
fn measure_downtime(collection_count: usize, round_trip: Option<Duration>) {
    let cluster = TestCluster::start(ClusterOptions::default());
    let source = &cluster.router;
    shard_orders(&cluster, "_id");
    block_on(
        source
            .collection("orders")
            .insert_many(generate_orders(0..50_000, 400))
            .ordered(false),
    )
    .unwrap();
    for index in 0..collection_count {
        if index % 10 == 0 {
            cluster.retry_command(
                doc! { "shardCollection": format!("shop.c{index}"), "key": { "_id": "hashed" } },
            );
        }
        block_on(
            source
                .collection(&format!("c{index}"))
                .insert_many(generate_orders(0..20, 400)),
        )
        .unwrap();
    }
    let (mut sync_times, mut downtimes) = (Vec::new(), Vec::new());
    let round_count = env::var("ROUNDS").map_or(ROUND_COUNT, |it| it.parse().unwrap());
    for _ in 0..round_count {
        let (target, directory) = (
            Server::start_replica_set(&[server::CACHE_SIZE_OPTION, "3"]),
            common::scratch(),
        );
        let target_uri = match round_trip {
            Some(time) => server::format_direct_uri(delay::start_proxy(target.address(), time)),
            None => target.uri(),
        };
        let arguments = [
            "migrate",
            "move",
            "--source",
            &source.uri(),
            "--target",
            &target_uri,
        ];
        let (should_stop, start_time) = (AtomicBool::new(false), Instant::now());
        let write = || {
            let mut count = 0;
            while !should_stop.load(Relaxed) {
                let update = doc! { "q": { "_id": fastrand::i64(0..50_000) }, "u": { "$inc": { "visits": 1 } } };
                source.run_command(
                    "shop",
                    doc! { "update": "orders", "updates": [update], "writeConcern": { "w": 1 } },
                );
                count += 1;
                thread::sleep(
                    (Duration::from_millis(4) * count).saturating_sub(start_time.elapsed()),
                );
            }
            count
        };
        let (running, write_count) = thread::scope(|scope| {
            let writers = [(); WRITER_COUNT].map(|()| scope.spawn(write));
            let mut running = Process::spawn(&mut build_command(&arguments, directory.path()));
            // Each wait has a timeout of its own.
            for text in [": catching up", "in sync:"] {
                running.wait_for_output(text);
            }
            sync_times.push(start_time.elapsed().as_secs_f64());
            thread::sleep(Duration::from_secs(3));
            should_stop.store(true, Relaxed);
            (
                running,
                writers.map(|it| it.join().unwrap()).iter().sum::<u32>(),
            )
        });
        let rate = f64::from(write_count) / start_time.elapsed().as_secs_f64();
        downtimes.push(time_command(
            build_command(&arguments, directory.path()).args(["--until", "now"]),
        ));
        running.assert_exit(0, "It was verified");
        println!("{rate:.0} writes a second");
    }
    print_median("until in sync, s", sync_times);
    print_median("cutover downtime, s", downtimes);
}
