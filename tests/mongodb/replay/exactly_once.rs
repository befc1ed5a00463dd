//! Each entry is applied exactly once and atomically, through kills, elections and restarts.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::Duration;

use oplog_spool::bson::doc;

use super::support::*;
use super::workload::{Workload, sum_balances};
use crate::cluster::start_sharded_cluster;
use crate::process::{Process, wait_until};
use crate::server::Server;

/// Runs `inject_faults` during writes to `source` and a capture, and asserts that `reader` never
/// shows a partial transaction.
fn run_under_load(
    source: &Server,
    reader: &Server,
    seed: u64,
    inject_faults: impl FnOnce(&TestSpool) + Send,
) -> TestSpool {
    let (spool, mut workload) = (TestSpool::new(), Workload::start(source, seed));
    (0..300).for_each(|_| workload.step());
    let capture =
        Process::spawn_capture(&spool.dir, &source.uri(), &["--from", "0:0"]).wait_until_ready();
    let has_seen_accounts = AtomicBool::new(false);
    thread::scope(|scope| {
        let fault_thread = scope.spawn(|| inject_faults(&spool));
        while !fault_thread.is_finished() {
            workload.step();
            if let Some((sum, accounts)) = sum_balances(reader) {
                assert_eq!(sum, 0, "part of a transaction is visible");
                has_seen_accounts.fetch_or(accounts > 0, Relaxed);
            }
        }
    });
    assert!(has_seen_accounts.load(Relaxed));
    capture.send_signal("INT").assert_success();
    spool.capture_all(source);
    spool
}

#[test]
fn target_equals_source_after_thirty_kills() {
    let (source, target) = (Server::start_replica_set(&[]), start_empty_target());
    let spool = run_under_load(&source, &target, 1, |spool| {
        let mut rng = fastrand::Rng::with_seed(2);
        for kill in 0..30 {
            let mut replay = spool.spawn_replay(&target, &["--follow"]);
            // Every fifth process is killed during startup.
            if kill % 5 > 0 {
                replay.wait_for_output("ready:");
            }
            thread::sleep(Duration::from_millis(rng.u64(..500)));
            assert!(!replay.has_exited(), "{}", replay.read_output());
        }
    });
    spool.spawn_replay(&target, &["--arm-ttl"]).assert_success();
    assert_servers_equal(&source, &target);
}

#[test]
fn replay_continues_through_elections() {
    let (source, members) = (
        Server::start_replica_set(&[]),
        Server::start_three_members(),
    );
    let hosts = members.each_ref().map(Server::address).join(",");
    let uri = format!("mongodb://{hosts}/?replicaSet=rs0");
    let spool = run_under_load(&source, &members[0], 3, |spool| {
        let mut replay =
            Process::spawn_replay(&spool.dir, &uri, &["--follow", "--listen", "127.0.0.1:0"]);
        // An election between two batches causes no retry, so repeat until one interrupts a batch.
        wait_until(|| {
            for next in [1, 2, 0] {
                let seq = replay.get_metric("spool_replay_applied_seq");
                wait_until(|| replay.get_metric("spool_replay_applied_seq") > seq + 50.0);
                members[next].step_up();
            }
            replay.get_metric("spool_replay_retries_total") > 0.0
        });
        replay.send_signal("INT").assert_success();
    });
    Process::spawn_replay(&spool.dir, &uri, &["--arm-ttl"]).assert_success();
    assert_servers_equal(&source, &members[0]);
}

#[test]
fn replay_continues_through_a_target_restart() {
    let mut target = start_empty_target();
    let spool = TestSpool::from_entries([build_insert("a.b", doc! { "_id": 1, "n": 0 })]);
    let uri = format!("{}&serverSelectionTimeoutMS=500", target.uri());
    let mut replay = Process::spawn_replay(
        &spool.dir,
        &uri,
        &["--follow", "--to-seq", "2", "--listen", "127.0.0.1:0"],
    );
    wait_until(|| replay.get_metric("spool_replay_applied_seq") == 1.0);
    target.kill();
    spool.append([build_update("a.b", 1, doc! { "u": { "n": 1 } })]);
    replay.wait_for_output("retrying:");
    target.start_as_primary();
    replay.assert_success();
    assert_eq!(find_documents(&target, "a.b"), [doc! { "_id": 1, "n": 1 }]);
}

#[test]
fn replay_writes_to_a_sharded_collection_through_mongos() {
    let (source, [router, _cluster @ ..]) =
        (Server::start_replica_set(&[]), start_sharded_cluster());
    router.run_admin_command(doc! { "shardCollection": "shop.spread", "key": { "_id": "hashed" } });
    let spread: Vec<_> = (0..200).map(|id| doc! { "_id": id }).collect();
    source.run_command("shop", doc! { "insert": "spread", "documents": spread });
    source.run_command("shop", doc! { "createIndexes": "spread", "indexes": [{ "key": { "_id": "hashed" }, "name": "_id_hashed" }] });
    let mut workload = Workload::start(&source, 4);
    (0..150).for_each(|_| workload.step());
    source.run_command("shop", doc! { "update": "spread", "updates": [{ "q": {}, "u": { "$set": { "n": 1 } }, "multi": true }] });
    TestSpool::from_oplog(&source)
        .spawn_replay(&router, &["--arm-ttl"])
        .assert_success();
    assert_contents_equal(
        &read_contents(&source, false),
        &read_contents(&router, false),
    );
}

#[test]
fn second_replayer_fences_the_first() {
    let target = start_empty_target();
    let spool = TestSpool::from_entries([build_insert("a.b", doc! { "_id": 1 })]);
    let first = spool
        .spawn_replay(&target, &["--follow"])
        .wait_until_ready();
    wait_until(|| find_ids(&target, "a.b") == [1]);
    // A rejected replayer does not fence the first.
    spool
        .spawn_replay(&target, &["--ns", "other"])
        .assert_failure("no filter");
    spool.append([build_insert("a.b", doc! { "_id": 2 })]);
    wait_until(|| find_ids(&target, "a.b") == [1, 2]);

    let second = spool
        .spawn_replay(&target, &["--follow", "--to-seq", "3"])
        .wait_until_ready();
    spool.append([build_insert("a.b", doc! { "_id": 3 })]);
    first.assert_failure("another replayer has taken over");
    second.assert_success();
    assert_eq!(find_ids(&target, "a.b"), [1, 2, 3]);
}
