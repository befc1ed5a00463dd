//! `capture` against `mongodump`, each reading the same oplog backlog from a server on loopback.
//!
//! `bash .ci/with-mongodb cargo bench --features mongodb --bench capture`
//!
//! With `BASELINE_BINARY`, it compares the binary with that one instead.

#![expect(dead_code, reason = "the tests' servers do more than is needed here")]

#[path = "common/baseline.rs"]
mod baseline;
#[path = "../tests/mongodb/process.rs"]
mod process;
#[path = "../tests/mongodb/server.rs"]
mod server;

use std::fs;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use oplog_spool::bson::{Timestamp, doc};
use server::{Server, block_on, format_timestamp};

const DOCUMENT_COUNT: i32 = 20_000;
const UPDATES_PER_DOCUMENT: i32 = 20;
const ROUND_COUNT: usize = 5;

fn main() {
    let server = Server::start_replica_set(&["--oplogSize", "2048"]);
    fill_oplog(&server);
    let until = server.insert_marker("last");
    server.run_admin_command(doc! { "fsync": 1 });

    if let Some(baseline) = baseline::get_baseline_binary() {
        let expected = server.read_oplog(
            Timestamp {
                time: 0,
                increment: 0,
            },
            until,
        );
        return baseline::compare_binaries("capture", &baseline, |binary| {
            let dir = tempfile::tempdir().unwrap();
            let time = time_capture(binary, &server, until, dir.path());
            assert!(process::read_spool(dir.path().join("spool")) == expected);
            time
        });
    }

    let (mut capture_times, mut dump_times, mut entry_count, mut byte_count) =
        (Vec::new(), Vec::new(), 0, 0);
    for _ in 0..ROUND_COUNT {
        let dir = tempfile::tempdir().unwrap();
        capture_times.push(time_capture(process::BINARY, &server, until, dir.path()));
        let mut dump = Command::new("mongodump");
        dump.args(["--db", "local", "--collection", "oplog.rs"]);
        dump_times.push(time_command(
            dump.args(["--uri", &server.uri()]).current_dir(&dir),
        ));

        let records = process::read_spool(dir.path().join("spool"));
        let (captured, dumped) = (
            records.concat(),
            dir.path().join("dump/local/oplog.rs.bson"),
        );
        assert!(fs::read(dumped).unwrap().starts_with(&captured));
        (entry_count, byte_count) = (records.len(), captured.len());
    }

    let megabytes = byte_count as f64 / 1e6;
    println!("{entry_count} entries, {megabytes:.0} MB; only capture syncs what it writes");
    for (name, mut times) in [("capture", capture_times), ("mongodump", dump_times)] {
        times.sort();
        let median = times[ROUND_COUNT / 2];
        let throughput = megabytes / median.as_secs_f64();
        println!("{name:<10} median {median:.2?}, {throughput:.0} MB/s, of {times:.2?}");
    }
}

/// Updates produce one entry per document, whereas inserts are batched into a few large entries.
fn fill_oplog(server: &Server) {
    let orders = server.collection("orders");
    block_on(orders.insert_many((0..DOCUMENT_COUNT).map(|id| doc! { "_id": id }))).unwrap();
    for round in 0..UPDATES_PER_DOCUMENT {
        let update = doc! { "$set": { "note": format!("{round:0300}") } };
        block_on(orders.update_many(doc! {}, update)).unwrap();
    }
}

fn time_capture(binary: &str, server: &Server, until: Timestamp, dir: &Path) -> Duration {
    let mut capture = Command::new(binary);
    capture.args(["capture", "spool", "--from", "0:0", "--uri", &server.uri()]);
    time_command(
        capture
            .args(["--until", &format_timestamp(until)])
            .current_dir(dir),
    )
}

fn time_command(command: &mut Command) -> Duration {
    let start_time = Instant::now();
    let output = command.output().unwrap();
    assert!(output.status.success(), "{output:?}");
    start_time.elapsed()
}
