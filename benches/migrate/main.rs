//! `migrate` against `mongodump | mongorestore`, and its cutover downtime, between fresh servers on loopback.
//!
//! `bash .ci/with-mongodb cargo bench --features mongodb --bench migrate -- [one] [many] [pause] [wide] [operations] [rate]`
//!
//! `MEGABYTES` sets the size of the source, and `ROUNDS` how often each route is timed. `PIPES=0` skips
//! the slowest routes, those of `mongodump | mongorestore`.
//!
//! With `BASELINE_BINARY`, it compares the copy with that binary's instead.

#![expect(dead_code, reason = "the tests' servers do more than is needed here")]

#[path = "../common/baseline.rs"]
mod baseline;
#[path = "../common/mod.rs"]
mod common;
#[path = "../replay/delay.rs"]
mod delay;
#[path = "../common/measure.rs"]
mod measure;
mod operations;
#[path = "../common/orders.rs"]
mod orders;
#[path = "../../tests/mongodb/process.rs"]
mod process;
#[path = "../../tests/mongodb/server.rs"]
mod server;

use std::path::Path;
use std::process::Command;
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{env, thread};

use fastrand::Rng;
use measure::{print_median, read_peak_megabytes, read_setting, time_command};
use oplog_spool::bson::{DateTime, doc};
use orders::{generate_order, get_db_hash};
use process::{BINARY, Process};
use server::{CACHE_SIZE_OPTION, Server, format_direct_uri};

const WRITES_PER_SECOND: u32 = 2000;
const WRITER_COUNT: u32 = 4;

fn main() {
    let names: Vec<_> = env::args()
        .skip(1)
        .filter(|arg| !arg.starts_with("--"))
        .collect();
    let is_selected =
        |name: &str| names.is_empty() || names.iter().any(|selected| selected == name);
    println!("median (range)");
    for (name, collection_count) in [("one", 1), ("many", 200)] {
        if is_selected(name) {
            compare_copies(
                name,
                &start_filled_source(collection_count, read_setting("MEGABYTES", 1000)),
            );
        }
    }
    if is_selected("pause") && baseline::get_baseline_binary().is_none() {
        let source = start_filled_source(200, read_setting("MEGABYTES", 1000) / 10);
        let downtimes = (0..read_setting("ROUNDS", 5)).map(|_| measure_downtime(&source, None));
        print_median("pause, s", downtimes.collect());
    }
    if is_selected("wide") && baseline::get_baseline_binary().is_none() {
        let source = start_filled_source(999, read_setting("MEGABYTES", 1000) / 10);
        (0..99).for_each(|index| create_ttl_index(&source, &format!("orders{index}")));
        let measure = |_| measure_downtime(&source, Some(Duration::from_millis(20)));
        let downtimes = (0..read_setting("ROUNDS", 5)).map(measure);
        print_median("pause with 100 TTLs and 20 ms, s", downtimes.collect());
    }
    if is_selected("operations") && baseline::get_baseline_binary().is_none() {
        operations::time_operations();
    }
    if is_selected("rate") && baseline::get_baseline_binary().is_none() {
        operations::measure_limited_rate();
    }
}

fn start_empty_server() -> Server {
    let server = Server::start_replica_set(&[CACHE_SIZE_OPTION, "3"]);
    server.run_command("shop", doc! { "dropDatabase": 1 });
    server
}

fn start_filled_source(collection_count: usize, megabytes: usize) -> Server {
    let source = start_empty_server();
    orders::insert_orders(&source, collection_count, megabytes);
    source
}

fn build_command(binary: &str, arguments: &[&str], uris: [&str; 2], dir: &Path) -> Command {
    let mut command = Command::new(binary);
    command
        .args(arguments)
        .args(["--source", uris[0], "--target", uris[1]]);
    command.current_dir(dir);
    command
}

/// Returns the running `migrate` process, and the time from its start until it was in sync.
fn time_sync(binary: &str, options: &[&str], uris: [&str; 2], dir: &Path) -> (Process, Duration) {
    let start_time = Instant::now();
    let mut running = Process::spawn(&mut build_command(
        binary,
        &[&["migrate", "move"], options].concat(),
        uris,
        dir,
    ));
    running.wait_for_output("in sync:");
    (running, start_time.elapsed())
}

fn compare_copies(name: &str, source: &Server) {
    let expected = get_db_hash(source);
    if let Some(baseline) = baseline::get_baseline_binary() {
        return baseline::compare_binaries(&format!("copy {name}"), &baseline, |binary| {
            let (target, dir) = (start_empty_server(), common::scratch());
            // Release 0.2.0 has no verification.
            let options = Vec::from_iter((binary == BINARY).then_some("--no-verify"));
            let (_running, time) =
                time_sync(binary, &options, [&source.uri(), &target.uri()], dir.path());
            assert_eq!(get_db_hash(&target), expected);
            time
        });
    }
    let [
        mut migrate_times,
        mut unverified_times,
        mut peak_memory,
        mut compare_times,
        mut pipe_times,
        mut parallel_pipe_times,
    ] = [const { Vec::new() }; 6];
    let times_pipes = read_setting("PIPES", 1) > 0;
    for _ in 0..read_setting("ROUNDS", 3) {
        let (target, dir) = (start_empty_server(), common::scratch());
        let (running, time) = time_sync(BINARY, &[], [&source.uri(), &target.uri()], dir.path());
        migrate_times.push(time.as_secs_f64());
        peak_memory.push(read_peak_megabytes(running.id()));
        drop(running);
        assert_eq!(get_db_hash(&target), expected);
        compare_times.push(time_command(&mut build_command(
            BINARY,
            &["compare"],
            [&source.uri(), &target.uri()],
            dir.path(),
        )));
        drop(target);

        let (target, dir) = (start_empty_server(), common::scratch());
        let (running, time) = time_sync(
            BINARY,
            &["--no-verify"],
            [&source.uri(), &target.uri()],
            dir.path(),
        );
        unverified_times.push(time.as_secs_f64());
        drop(running);
        assert_eq!(get_db_hash(&target), expected);
        drop(target);

        if !times_pipes {
            continue;
        }
        for (workers, times) in [(1, &mut pipe_times), (4, &mut parallel_pipe_times)] {
            let target = start_empty_server();
            let pipe = format!(
                "mongodump --archive --uri '{}' | mongorestore --archive --uri '{}' --numInsertionWorkersPerCollection {workers}",
                source.uri(),
                target.uri()
            );
            times.push(time_command(
                Command::new("bash").args(["-o", "pipefail", "-c", &pipe]),
            ));
            assert_eq!(get_db_hash(&target), expected);
        }
    }
    let migrate_median = print_median(&format!("{name}: migrate until in sync, s"), migrate_times);
    let unverified_median = print_median(&format!("{name}: with --no-verify, s"), unverified_times);
    println!(
        "{name}: verification adds {:.0}%",
        (migrate_median / unverified_median - 1.0) * 100.0
    );
    print_median(&format!("{name}: migrate's peak memory, MB"), peak_memory);
    print_median(&format!("{name}: compare, s"), compare_times);
    if !times_pipes {
        return;
    }
    let pipe_median = print_median(&format!("{name}: the pipe, s"), pipe_times);
    let parallel_pipe_median = print_median(
        &format!("{name}: the pipe with four workers, s"),
        parallel_pipe_times,
    );
    println!(
        "{name}: the leads are {:.2}x and {:.2}x, and with --no-verify {:.2}x and {:.2}x",
        pipe_median / migrate_median,
        parallel_pipe_median / migrate_median,
        pipe_median / unverified_median,
        parallel_pipe_median / unverified_median
    );
}

/// Writes at `WRITES_PER_SECOND / WRITER_COUNT` until `is_done`, and returns the write count.
fn run_writer(source: &Server, seed: u64, is_done: impl Fn() -> bool) -> u32 {
    let (mut rng, start_time, mut count) = (Rng::with_seed(seed), Instant::now(), 0);
    while !is_done() {
        let change = doc! { "$inc": { "visits": 1 }, "$set": { "at": DateTime::now() } };
        let mut command = match count % 2 {
            0 => {
                doc! { "insert": format!("orders{}", rng.u8(..10)), "documents": [generate_order(&mut rng)] }
            }
            _ => {
                doc! { "update": "sessions", "updates": [{ "q": { "_id": rng.i32(0..5000) }, "u": change, "upsert": true }] }
            }
        };
        command.insert("writeConcern", doc! { "w": 1 });
        source.run_command("shop", command);
        count += 1;
        thread::sleep(
            (Duration::from_secs(1) * count * WRITER_COUNT / WRITES_PER_SECOND)
                .saturating_sub(start_time.elapsed()),
        );
    }
    count
}

fn create_ttl_index(source: &Server, collection: &str) {
    let ttl = doc! { "key": { "at": 1 }, "name": "at", "expireAfterSeconds": 86_400 };
    source.run_command(
        "shop",
        doc! { "createIndexes": collection, "indexes": [ttl] },
    );
}

/// Returns the cutover downtime: the seconds from the last acknowledged write to the exit of `--until now`.
/// `round_trip` is the latency to add between the command and the target.
fn measure_downtime(source: &Server, round_trip: Option<Duration>) -> f64 {
    let (target, dir) = (start_empty_server(), common::scratch());
    let target_uri = match round_trip {
        Some(time) => format_direct_uri(delay::start_proxy(target.address(), time)),
        None => target.uri(),
    };
    create_ttl_index(source, "sessions");
    let start_time = Instant::now();
    let (running, write_count) = thread::scope(|scope| {
        let sync_thread = Arc::new(scope.spawn(|| {
            let (running, _) = time_sync(BINARY, &[], [&source.uri(), &target_uri], dir.path());
            thread::sleep(Duration::from_secs(5));
            running
        }));
        let writer = |seed| {
            let sync_thread = sync_thread.clone();
            scope.spawn(move || run_writer(source, seed, || sync_thread.is_finished()))
        };
        let writers = Vec::from_iter((0..WRITER_COUNT.into()).map(writer));
        let write_count: u32 = writers
            .into_iter()
            .map(|writer| writer.join().unwrap())
            .sum();
        (
            Arc::into_inner(sync_thread).unwrap().join().unwrap(),
            write_count,
        )
    });
    let stop_time = Instant::now();
    time_command(&mut build_command(
        BINARY,
        &["migrate", "move", "--until", "now"],
        [&source.uri(), &target_uri],
        dir.path(),
    ));
    let downtime = stop_time.elapsed().as_secs_f64();
    running.assert_success();
    println!(
        "{:.0} writes a second: {downtime:.2} s",
        f64::from(write_count) / (stop_time - start_time).as_secs_f64()
    );
    assert_eq!(get_db_hash(&target), get_db_hash(source));
    downtime
}
