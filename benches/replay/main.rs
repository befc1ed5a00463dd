//! `replay` against `mongorestore --oplogReplay` and `applyOps`, each onto a fresh server on loopback.
//!
//! `bash .ci/with-mongodb cargo bench --features mongodb --bench replay -- [--quick] [WORKLOAD...]`
//!
//! `--quick` leaves `mongorestore` out.
//!
//! With `BASELINE_BINARY`, it compares the binary with that one instead.

#![expect(dead_code, reason = "the tests' servers do more than is needed here")]

mod apply_ops;
#[path = "../common/baseline.rs"]
mod baseline;
#[path = "../common/mod.rs"]
mod common;
mod delay;
#[path = "../../tests/mongodb/process.rs"]
mod process;
#[path = "../../tests/mongodb/server.rs"]
mod server;
mod workloads;

use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};
use std::{env, fs};

use oplog_spool::bson::{Bson, doc};
use server::{Server, block_on, format_direct_uri};
use workloads::Workload;

const ROUND_COUNT: usize = 5;

#[derive(Clone, Copy, Debug)]
enum Route {
    Replay,
    ApplyOps,
    Mongorestore,
}

fn main() {
    let (flags, names): (Vec<_>, Vec<_>) =
        env::args().skip(1).partition(|arg| arg.starts_with("--"));
    let is_quick = flags.iter().any(|flag| flag == "--quick");
    if baseline::get_baseline_binary().is_none() {
        println!("entries a second: median (range), and replay's lead");
    }
    for workload in workloads::build_all() {
        if names.is_empty() || names.iter().any(|name| name == workload.name) {
            compare_routes(&workload, workload.includes_mongorestore && !is_quick);
        }
    }
}

fn compare_routes(workload: &Workload, includes_mongorestore: bool) {
    let dir = common::scratch();
    fs::write(dir.path().join("oplog.bson"), workload.entries.concat()).unwrap();
    fs::create_dir(dir.path().join("empty")).unwrap();
    run_program(
        process::BINARY,
        &["import", "spool", "oplog.bson"],
        dir.path(),
    );

    let mut first_hash = None;
    let mut measure = |route, binary: &str| {
        let (time, hash) = measure_route(route, binary, workload, dir.path());
        assert_eq!(*first_hash.get_or_insert(hash.clone()), hash, "{route:?}");
        time
    };
    if let Some(baseline) = baseline::get_baseline_binary() {
        let label = format!("replay {}", workload.name);
        return baseline::compare_binaries(&label, &baseline, |binary| {
            measure(Route::Replay, binary)
        });
    }

    let mut throughputs = [const { Vec::new() }; 3];
    let routes = [Route::Replay, Route::ApplyOps, Route::Mongorestore];
    for round in 0..ROUND_COUNT {
        // One round of `mongorestore` takes longer than all the others together.
        let count = if includes_mongorestore && round == ROUND_COUNT / 2 {
            3
        } else {
            2
        };
        for (&route, throughputs) in routes[..count].iter().zip(&mut throughputs) {
            let time = measure(route, process::BINARY);
            throughputs.push(workload.entries.len() as f64 / time.as_secs_f64());
        }
    }

    let mut replay_median = None;
    for (route, mut throughputs) in routes.into_iter().zip(throughputs) {
        throughputs.sort_by(f64::total_cmp);
        if let (Some(min), Some(max)) = (throughputs.first(), throughputs.last()) {
            let (name, route, median) = (
                workload.name,
                format!("{route:?}"),
                throughputs[throughputs.len() / 2],
            );
            let speedup = *replay_median.get_or_insert(median) / median;
            println!("{name:<20} {route:<13} {median:>7.0} ({min:.0} to {max:.0}) {speedup:.2}x");
        }
    }
}

/// Returns the elapsed time and the resulting `dbHash`.
fn measure_route(route: Route, binary: &str, workload: &Workload, dir: &Path) -> (Duration, Bson) {
    let server = Server::start_replica_set(&["--wiredTigerCacheSizeGB", "2"]);
    populate_target(&server, workload);
    let mut uri = server.uri();
    if !workload.round_trip.is_zero() {
        uri = format_direct_uri(delay::start_proxy(server.address(), workload.round_trip));
    }
    let commands = apply_ops::build_commands(&workload.entries);

    let start_time = Instant::now();
    match route {
        Route::Replay => run_program(binary, &["replay", "spool", "--uri", &uri], dir),
        Route::ApplyOps => apply_ops::send_commands(&uri, commands),
        Route::Mongorestore => {
            let arguments = [
                "--oplogReplay",
                "--oplogFile",
                "oplog.bson",
                "--uri",
                &uri,
                "empty",
            ];
            run_program("mongorestore", &arguments, dir);
        }
    }
    let time = start_time.elapsed();
    (
        time,
        server
            .run_command("shop", doc! { "dbHash": 1 })
            .remove("md5")
            .unwrap(),
    )
}

fn populate_target(server: &Server, workload: &Workload) {
    server.run_command("shop", doc! { "dropDatabase": 1 });
    // The shop's oplog creates its own collections.
    if workload.name != "shop" {
        server.run_command("shop", doc! { "create": "orders" });
    }
    if !workload.existing.is_empty() {
        block_on(server.collection("orders").insert_many(&workload.existing)).unwrap();
    }
    for &field in workload.indexed_fields {
        let index = doc! { "key": { field: 1 }, "name": field };
        server.run_command(
            "shop",
            doc! { "createIndexes": "orders", "indexes": [index] },
        );
    }
    server.run_admin_command(doc! { "fsync": 1 });
}

fn run_program(program: &str, arguments: &[&str], dir: &Path) {
    let output = Command::new(program)
        .args(arguments)
        .current_dir(dir)
        .output()
        .unwrap();
    assert!(output.status.success(), "{output:?}");
}
