//! `backup` against `mongodump`, and `restore` against `mongorestore` and `replay`, on loopback.
//!
//! `bash .ci/with-mongodb cargo bench --features mongodb --bench backup`
//!
//! `MEGABYTES` and `COLLECTIONS` size the source, and `WRITES` is the number of later writes.
//! `ROUND_TRIP_MS` delays the requests to the target, `ROUNDS` repeats each route, and `PEERS=0` skips theirs.

#![expect(dead_code, reason = "the tests' servers do more than is needed here")]

#[path = "common/mod.rs"]
mod common;
#[path = "replay/delay.rs"]
mod delay;
#[path = "common/measure.rs"]
mod measure;
#[path = "common/orders.rs"]
mod orders;
#[path = "../tests/mongodb/process.rs"]
mod process;
#[path = "../tests/mongodb/server.rs"]
mod server;

use std::collections::BTreeMap;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};
use std::{fs, thread};

use fastrand::Rng;
use futures_lite::StreamExt;
use measure::{print_median, read_peak_megabytes, read_setting, time_command};
use oplog_spool::bson::{Bson, DateTime, doc};
use orders::{generate_order, get_db_hash, insert_orders};
use process::{BINARY, Process};
use server::{CACHE_SIZE_OPTION, Server, block_on, format_direct_uri, format_timestamp};

const WRITES_PER_STEP: usize = 100;
const POLL_INTERVAL: Duration = Duration::from_millis(20);

fn start_empty_server() -> Server {
    let server = Server::start_replica_set(&[CACHE_SIZE_OPTION, "1"]);
    server.run_command("shop", doc! { "dropDatabase": 1 });
    server
}

fn build_command(program: &str, arguments: &[&str], dir: &Path) -> Command {
    let mut command = Command::new(program);
    command.args(arguments).current_dir(dir);
    command
}

fn measure_megabytes(path: &Path) -> f64 {
    match fs::read_dir(path) {
        Ok(entries) => entries
            .map(|it| measure_megabytes(&it.unwrap().path()))
            .sum(),
        Err(_) => path.metadata().unwrap().len() as f64 / 1e6,
    }
}

/// Polls `process` until `is_done`, and returns its peak memory.
fn watch_memory(process: &mut Process, is_done: impl Fn(&str) -> bool) -> f64 {
    let mut peak = 0.0;
    while !is_done(&process.read_output()) {
        peak = read_peak_megabytes(process.id()).max(peak);
        thread::sleep(POLL_INTERVAL);
        assert!(
            !process.has_exited() || is_done(&process.read_output()),
            "{}",
            process.read_output()
        );
    }
    peak
}

/// In `orders0`, 30% are inserts, 35% update one of 100 documents, and 35% update a random one.
fn write_changes(source: &Server, count: usize) {
    let orders = source.collection("orders0");
    let ids: Vec<Bson> = block_on(async {
        let cursor = orders
            .find(doc! {})
            .projection(doc! { "_id": 1 })
            .await
            .unwrap();
        cursor
            .map(|it| it.unwrap().remove("_id").unwrap())
            .collect()
            .await
    });
    let mut rng = Rng::with_seed(2);
    for _ in 0..count / WRITES_PER_STEP {
        let documents = Vec::from_iter((0..30).map(|_| generate_order(&mut rng)));
        source.run_command("shop", doc! { "insert": "orders0", "documents": documents });
        let build_update = |index| {
            let id = &ids[rng.usize(
                ..if index % 2 == 0 {
                    ids.len().min(100)
                } else {
                    ids.len()
                },
            )];
            doc! { "q": { "_id": id }, "u": { "$inc": { "visits": 1 }, "$set": { "at": DateTime::now() } } }
        };
        let updates = Vec::from_iter((0..70).map(build_update));
        source.run_command("shop", doc! { "update": "orders0", "updates": updates });
    }
}

fn main() {
    let (round_count, has_peers) = (read_setting("ROUNDS", 3), read_setting("PEERS", 1) > 0);
    let (source, scratch) = (start_empty_server(), common::scratch());
    let (dir, source_uri) = (scratch.path(), source.uri());
    insert_orders(
        &source,
        read_setting("COLLECTIONS", 1),
        read_setting("MEGABYTES", 1000),
    );
    let index = doc! { "key": { "customer": 1 }, "name": "customer" };
    source.run_command(
        "shop",
        doc! { "createIndexes": "orders0", "indexes": [index] },
    );
    source.run_admin_command(doc! { "fsync": 1 });
    let mut samples = BTreeMap::<&str, Vec<f64>>::new();
    let mut record = |label, value| samples.entry(label).or_default().push(value);

    let capture = Process::spawn_capture(dir.join("spool"), &source_uri, &[]).wait_until_ready();
    let mut backup = None;
    for _ in 0..round_count {
        drop(backup.take());
        for name in ["backups", "dump"] {
            drop(fs::remove_dir_all(dir.join(name)));
        }
        if has_peers {
            record(
                "mongodump, s",
                time_command(&mut build_command(
                    "mongodump",
                    &["--uri", &source_uri],
                    dir,
                )),
            );
            record("mongodump, MB", measure_megabytes(&dir.join("dump")));
            // Its unsynced files would otherwise be written during the next measurement.
            time_command(&mut Command::new("sync"));
        }
        let start_time = Instant::now();
        let running = backup.insert(Process::spawn(&mut build_command(
            BINARY,
            &["backup", "backups", "--source", &source_uri],
            dir,
        )));
        record(
            "backup's peak memory, MB",
            watch_memory(running, |it| it.contains("snapshot:")),
        );
        record("snapshot, s", start_time.elapsed().as_secs_f64());
        record(
            "snapshot, MB",
            measure_megabytes(&dir.join("backups/snapshots")),
        );
    }
    let dump_ended = format_timestamp(source.insert_marker("the dump has ended"));
    write_changes(&source, read_setting("WRITES", 200_000));
    let end = format_timestamp(source.insert_marker("the last write"));
    time_command(&mut build_command(
        BINARY,
        &[
            "restore",
            "backups",
            "--check",
            "--to-ts",
            &end,
            "--rename",
            "shop=unused",
            "--target",
            &source_uri,
        ],
        dir,
    ));
    process::wait_until_spooled(dir.join("spool"), "the last write");
    drop((backup, capture));
    let expected = get_db_hash(&source);
    drop(source);

    let start_target = || {
        let (target, round_trip) = (
            start_empty_server(),
            read_setting("ROUND_TRIP_MS", 0) as u64,
        );
        let uri = match round_trip {
            0 => target.uri(),
            millis => format_direct_uri(delay::start_proxy(
                target.address(),
                Duration::from_millis(millis),
            )),
        };
        (target, uri)
    };
    for _ in 0..round_count {
        record(
            "verify, s",
            time_command(&mut build_command(BINARY, &["verify", "backups"], dir)),
        );
        let ((target, uri), start_time) = (start_target(), Instant::now());
        let mut restore = Process::spawn(&mut build_command(
            BINARY,
            &["restore", "backups", "--target", &uri],
            dir,
        ));
        record(
            "restore's peak memory, MB",
            watch_memory(&mut restore, |it| it.contains("restored:")),
        );
        record("restore, s", start_time.elapsed().as_secs_f64());
        println!("{}", restore.assert_success());
        assert_eq!(get_db_hash(&target), expected);
        drop(target);
        if has_peers {
            let (target, uri) = start_target();
            let load = [
                "--uri",
                &uri,
                "--nsExclude",
                "admin.*",
                "--numInsertionWorkersPerCollection",
                "4",
                "dump",
            ];
            let replay = [
                "replay",
                "spool",
                "--uri",
                &uri,
                "--dump-ended",
                &dump_ended,
                "--arm-ttl",
            ];
            let load_time = time_command(&mut build_command("mongorestore", &load, dir));
            let replay_time = time_command(&mut build_command(BINARY, &replay, dir));
            record("mongorestore, s", load_time);
            record("mongorestore and replay, s", load_time + replay_time);
            assert_eq!(get_db_hash(&target), expected);
        }
    }
    println!("median (range)");
    let medians = BTreeMap::from_iter(
        samples
            .into_iter()
            .map(|(label, values)| (label, print_median(label, values))),
    );
    if has_peers {
        println!(
            "a snapshot takes {:.2} of mongodump's time and {:.2} of its space, and restore's lead is {:.2}x",
            medians["snapshot, s"] / medians["mongodump, s"],
            medians["snapshot, MB"] / medians["mongodump, MB"],
            medians["mongorestore and replay, s"] / medians["restore, s"]
        );
    }
}
