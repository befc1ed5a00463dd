//! Transient failures that a capture must retry.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::thread;
use std::time::{Duration, Instant};

use oplog_spool::bson::doc;
use oplog_spool::persister::{CheckpointStore, MongoCheckpoint};
use tempfile::tempdir;

use crate::process::{
    Process, UNTIL_NOW, count_containing, read_spool, wait_until, wait_until_spooled,
};
use crate::server::{Server, TEST_COMMANDS, format_direct_uri};
use crate::wire_protocol::start_proxy;

/// Returns the URI of a proxy, and a flag that makes it drop the next `command` request.
fn start_dropping_proxy(server: &Server, command: &'static str) -> (String, Arc<AtomicBool>) {
    let should_drop = Arc::new(AtomicBool::new(false));
    let flag = should_drop.clone();
    let address = start_proxy(server.address(), command, move || !flag.swap(false, SeqCst));
    (format_direct_uri(address), should_drop)
}

#[test]
fn capture_reconnects_within_30_seconds_of_a_dropped_request() {
    let (server, dir) = (Server::start_replica_set(&[]), tempdir().unwrap());
    let (uri, should_drop) = start_dropping_proxy(&server, "getMore");
    let mut capture = Process::spawn_capture(dir.path(), &uri, &[]).wait_until_ready();
    should_drop.store(true, SeqCst);
    wait_until(|| !should_drop.load(SeqCst));
    let drop_time = Instant::now();
    server.insert_marker("meanwhile");
    wait_until_spooled(&dir, "meanwhile");
    assert!(drop_time.elapsed() < Duration::from_secs(30));
    capture.wait_for_output("no reply came within 15 s");
    server.assert_matches_oplog(&read_spool(&dir));
}

#[test]
fn outage_error_names_the_member_instead_of_the_seed() {
    let (mut server, dir) = (Server::start_replica_set(&[]), tempdir().unwrap());
    let seed = start_proxy(server.address(), "getMore", || true);
    let uri = format!("mongodb://{seed}/?serverSelectionTimeoutMS=3000");
    let mut capture = Process::spawn_capture(dir.path(), &uri, &[]).wait_until_ready();
    server.kill();
    capture.wait_for_output(&format!("MongoDB: cannot reach {}", server.address()));
}

#[test]
fn find_requests_time_out() {
    let (server, dir) = (Server::start_replica_set(&[]), tempdir().unwrap());
    let (uri, should_drop) = start_dropping_proxy(&server, "find");
    let uri = format!("{uri}&socketTimeoutMS=2000&serverSelectionTimeoutMS=3000&wTimeoutMS=500");
    should_drop.store(true, SeqCst);
    let capture = Process::spawn_capture(dir.path(), &uri, &[]).wait_until_ready();
    assert!(capture.read_output().contains("no reply came within 2 s"));
    drop(capture);

    let mut store = MongoCheckpoint::connect(&uri, "shop", "ckpt", "rs0").unwrap();
    should_drop.store(true, SeqCst);
    assert!(
        store
            .load()
            .unwrap_err()
            .to_string()
            .contains("no reply came")
    );
    assert_eq!(store.load().unwrap(), None);
}

#[test]
fn capture_progresses_when_latency_exceeds_the_timeout() {
    let (server, dir) = (Server::start_replica_set(&[]), tempdir().unwrap());
    let slow_proxy = start_proxy(server.address(), "getMore", || {
        thread::sleep(Duration::from_millis(2500));
        true
    });
    let uri = format!("{}&timeoutMS=2000", format_direct_uri(slow_proxy));
    let mut capture = Process::spawn_capture(dir.path(), &uri, &[]).wait_until_ready();
    capture.wait_for_output("no reply came within 2 s");
    // The new cursor has now returned its first batch, which needs no `getMore`.
    capture.wait_for_output("progress:");
    server.insert_marker("late");
    wait_until_spooled(&dir, "late");
}

#[test]
fn overload_and_labelled_errors_are_retried_but_bad_value_is_not() {
    let (server, dir) = (Server::start_replica_set(TEST_COMMANDS), tempdir().unwrap());
    let uri = format!("{}&retryReads=false", server.uri());
    let fail_once = |command: &str, code: i32, labels: &[&str]| {
        let data = doc! {
            "failCommands": [command],
            "errorCode": code,
            "errorLabels": labels,
            "appName": "oplog-spool",
        };
        let mode = doc! { "times": 1 };
        server.run_admin_command(
            doc! { "configureFailPoint": "failCommand", "mode": mode, "data": data },
        );
    };
    fail_once("find", 462, &[]);
    let capture = Process::spawn_capture(dir.path(), &uri, &[]).wait_until_ready();
    assert!(capture.read_output().contains("code 462"));

    let bad_value = 2;
    for code in [365, 202, 211, bad_value] {
        let labels: &[_] = if code == bad_value {
            &["RetryableError"]
        } else {
            &[]
        };
        fail_once("getMore", code, labels);
        wait_until(|| capture.read_output().contains(&format!("code {code} ")));
        let text = format!("after {code}.");
        server.insert_marker(&text);
        wait_until_spooled(&dir, &text);
    }
    fail_once("getMore", bad_value, &[]);
    capture.assert_permanent_failure("BadValue");

    server.insert_marker("last");
    fail_once("find", 202, &[]);
    assert!(
        Process::spawn_capture(dir.path(), &uri, UNTIL_NOW)
            .assert_success()
            .contains("code 202")
    );
    assert_eq!(count_containing(&read_spool(&dir), "last"), 1);
    server.assert_matches_oplog(&read_spool(&dir));
}
