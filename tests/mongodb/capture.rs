//! Black-box tests of `oplog-spool capture`.

use std::{fs, slice};

use mongodb::options::WriteConcern;
use oplog_spool::Spool;
use oplog_spool::bson::{DateTime, Timestamp, doc, rawdoc};
use oplog_spool::inspect::Snapshot;
use tempfile::tempdir;

use crate::process::{
    Process, UNTIL_NOW, UNTIL_NOW_FROM_OLDEST, count_containing, read_spool, wait_until,
    wait_until_spooled,
};
use crate::server::{Server, block_on, format_timestamp, get_entry_timestamp};

const LISTEN: &[&str] = &["--listen", "127.0.0.1:0"];

#[test]
fn bounds_are_inclusive_and_an_earlier_start_than_the_spools_is_rejected() {
    let (server, dir) = (Server::start_replica_set(&[]), tempdir().unwrap());
    let [a, b, c, d, _] = ["a", "b", "c", "d", "e"].map(|text| server.insert_marker(text));
    let capture = |from, until| {
        let bounds = [
            "--from",
            &format_timestamp(from),
            "--until",
            &format_timestamp(until),
        ];
        Process::spawn_capture(dir.path(), &server.uri(), &bounds)
    };
    capture(c, b).assert_permanent_failure("before the start");
    capture(b, c).assert_success();
    assert_eq!(read_spool(&dir), server.read_oplog(b, c));
    capture(a, d).assert_permanent_failure("the spool starts later");
    assert_eq!(read_spool(&dir), server.read_oplog(b, c));
    capture(b, d).assert_success();
    assert_eq!(read_spool(&dir), server.read_oplog(b, d));
    capture(c, c).assert_success();
    assert_eq!(read_spool(&dir), server.read_oplog(b, d));
}

#[test]
fn maximum_size_documents_and_invalid_utf8_are_captured_unchanged() {
    let (server, dir) = (Server::start_replica_set(&[]), tempdir().unwrap());
    let mut invalid = rawdoc! { "_id": 1, "text": "?" }.into_bytes();
    let text = invalid.len() - 3;
    invalid[text] = 0xff;
    let invalid = oplog_spool::bson::RawDocumentBuf::from_bytes(invalid).unwrap();
    let insert = rawdoc! { "insert": "notes", "documents": [invalid] };
    block_on(server.client().database("shop").run_raw_command(insert)).unwrap();
    server.insert_marker(&"x".repeat((16 << 20) - 40));

    // The second run verifies that the spool starts at `--from`.
    for _ in 0..2 {
        Process::spawn_capture(dir.path(), &server.uri(), UNTIL_NOW_FROM_OLDEST).assert_success();
    }
    let records = read_spool(&dir);
    assert_eq!(count_containing(&records[..1], "initiating set"), 1);
    assert!(records.iter().any(|record| record.len() > 16 << 20));
    let is_invalid = |record: &Vec<u8>| memchr::memmem::find(record, b"\x02\0\0\0\xff\0").is_some();
    assert!(records.iter().any(is_invalid));
    server.assert_matches_oplog(&records);
}

#[test]
fn capture_stops_on_a_signal_and_resumes_without_a_gap() {
    let (server, dir) = (Server::start_replica_set(&[]), tempdir().unwrap());
    let capture = |options| Process::spawn_capture(dir.path(), &server.uri(), options);
    for signal in ["INT", "TERM"] {
        let output = capture(&[])
            .wait_until_ready()
            .send_signal(signal)
            .assert_success();
        assert!(
            output.starts_with("ready: ") && output.contains("stopped:"),
            "{output}"
        );
        assert_lines_have_time_and_member(&output, &server);
        server.insert_marker("while stopped");
    }
    let interrupted = capture(&["--until", "4000000000:1"])
        .wait_until_ready()
        .send_signal("TERM");
    let output = interrupted.assert_failure("interrupted before --until");
    assert_lines_have_time_and_member(&output, &server);
    capture(UNTIL_NOW).assert_success();
    assert_eq!(count_containing(&read_spool(&dir), "while stopped"), 2);
    server.assert_matches_oplog(&read_spool(&dir));
}

fn assert_lines_have_time_and_member(output: &str, server: &Server) {
    for line in output.lines() {
        let words: Vec<_> = line.split(' ').collect();
        let time = DateTime::parse_rfc3339_str(words[1]).unwrap();
        assert!(time.to_system_time().elapsed().unwrap().as_secs() < 600);
        assert_eq!(words[2], format!("{}:", server.address()));
    }
}

#[test]
fn capture_reports_an_outage_in_metrics_and_reconnects() {
    let (mut server, dir) = (Server::start_replica_set(&[]), tempdir().unwrap());
    let mut capture = Process::spawn_capture(dir.path(), &server.uri(), LISTEN).wait_until_ready();
    assert_eq!(capture.get_metric("spool_capture_connected"), 1.0);
    server.kill();
    capture.wait_for_output("retrying:");
    assert_eq!(capture.get_metric("spool_capture_connected"), 0.0);
    assert!(capture.get_metric("spool_capture_retries_total") >= 1.0);
    let lag = capture.get_metric("spool_capture_lag_seconds");
    wait_until(|| capture.get_metric("spool_capture_lag_seconds") >= lag + 3.0);
    server.start_as_primary();
    server.insert_marker("after the restart");
    wait_until_spooled(&dir, "after the restart");
    server.assert_matches_oplog(&read_spool(&dir));
    wait_until(|| {
        capture.get_metric("spool_capture_connected") == 1.0
            && capture.get_metric("spool_capture_lag_seconds") < 3.0
    });
}

#[test]
fn only_majority_committed_entries_are_stored() {
    let ((primary, mut secondary), dir) = (Server::start_pair(), tempdir().unwrap());
    let mut running = Process::spawn_capture(dir.path(), &primary.uri(), &[]).wait_until_ready();
    secondary.kill();
    let ts = primary.insert_marker_with("on one member", WriteConcern::nodes(1));
    assert_eq!(primary.read_oplog(ts, ts).len(), 1);

    // Without a majority, this member cannot confirm that it is still the primary.
    let other = tempdir().unwrap();
    let mut until_now = Process::spawn_capture(other.path(), &primary.uri(), UNTIL_NOW_FROM_OLDEST);

    // Each of these lines comes after several more replies from the server.
    running.wait_for_output("no majority has confirmed the member's newest entries");
    running.send_signal("TERM").assert_success();
    let mut resumed = Process::spawn_capture(
        dir.path(),
        &primary.uri(),
        &["--until", &format_timestamp(ts)],
    );
    resumed.wait_for_output("; lag ");
    until_now.wait_for_output(&format!(
        "confirmed that {} is the primary",
        primary.address()
    ));
    assert_eq!(count_containing(&read_spool(&dir), "on one member"), 0);

    secondary.start();
    resumed.assert_success();
    until_now.assert_success();
    assert_eq!(count_containing(&read_spool(&other), "on one member"), 1);
    assert_eq!(get_entry_timestamp(read_spool(&dir).last().unwrap()), ts);

    // All members have identical entries, so a failover is not reported as another replica set.
    primary.insert_marker("on both");
    Process::spawn_capture(dir.path(), &secondary.uri(), UNTIL_NOW).assert_success();
    assert_eq!(count_containing(&read_spool(&dir), "on both"), 1);
}

#[test]
fn http_server_serves_only_metrics_and_status() {
    let (server, dir) = (Server::start_replica_set(&[]), tempdir().unwrap());
    let mut capture = Process::spawn_capture(dir.path(), &server.uri(), LISTEN).wait_until_ready();
    let mut assert_reply = |request: &str, text: &str| {
        let reply = capture.send_http_request(request);
        assert!(reply.contains(text), "{reply}");
    };
    assert_reply(
        "GET /metrics",
        r#"spool_read_seq{name="rs0",stage="incr"} 1"#,
    );
    assert_reply("GET /metrics", "spool_capture_lag_seconds ");
    assert_reply("GET /metrics", "spool_capture_disk_full 0");
    assert_reply("GET /persist", r#""fetch_stage":"store disk and no apply""#);
    assert_reply("GET /", " 404 ");
    assert_reply("POST /persist", " 405 ");
}

#[test]
fn password_is_never_printed_or_stored() {
    let (server, dir) = (Server::start_replica_set(&[]), tempdir().unwrap());
    let from = format_timestamp(
        server
            .run_admin_command(doc! { "createUser": "ann", "pwd": "hunter2", "roles": ["backup"] })
            .get_timestamp("operationTime")
            .unwrap(),
    );
    let uri = |password: &str| server.uri().replace("//", &format!("//ann:{password}@"));
    let valid_uri = uri("hunter2");
    let mut outputs = [
        Process::spawn_capture(dir.path(), &valid_uri, &["--from", &from, "--until", "now"])
            .assert_success(),
        Process::spawn_capture(dir.path(), &valid_uri, &["--help"]).assert_success(),
        Process::spawn_capture(dir.path(), &valid_uri, &[&valid_uri])
            .assert_permanent_failure("after --uri"),
        Process::spawn_capture(&valid_uri, &valid_uri, &[]).assert_permanent_failure("after --uri"),
        Process::spawn_capture(dir.path(), &uri("hunter2x"), &[])
            .assert_permanent_failure("Authentication failed"),
        Process::spawn_capture(dir.path(), &uri("hunter2/"), &[])
            .assert_permanent_failure("percent-encode"),
    ]
    .map(String::into_bytes)
    .to_vec();
    let files = fs::read_dir(&dir).unwrap();
    outputs.extend(files.map(|file| fs::read(file.unwrap().path()).unwrap()));
    assert_eq!(count_containing(&outputs, "hunter2"), 0);
}

#[test]
fn standalone_server_is_rejected_before_a_spool_is_created() {
    let (server, dir) = (Server::start_standalone(&[]), tempdir().unwrap());
    let spool = dir.path().join("spool");
    Process::spawn_capture(&spool, &server.uri(), &[])
        .assert_permanent_failure("not a member of a replica set");
    assert!(!spool.exists());
}

#[test]
fn spool_of_non_oplog_records_is_rejected() {
    let (server, dir) = (Server::start_replica_set(&[]), tempdir().unwrap());
    let record = rawdoc! { "when": Timestamp { time: 1, increment: 1 } }.into_bytes();
    Spool::open(&dir).unwrap().put(&record).unwrap();
    Process::spawn_capture(dir.path(), &server.uri(), &[])
        .assert_permanent_failure("not an oplog entry");
    assert_eq!(read_spool(&dir), slice::from_ref(&record));
}

#[test]
fn capture_blocks_at_max_bytes_until_entries_expire() {
    let (mut server, dir) = (Server::start_replica_set(&[]), tempdir().unwrap());
    let options = ["--keep", "3s", "--max-bytes", "1MiB"];
    let mut capture =
        Process::spawn_capture(dir.path(), &server.uri(), &options).wait_until_ready();
    let first = server.insert_marker("the first");
    for _ in 0..15 {
        server.insert_marker(&"x".repeat(100_000));
    }
    capture.wait_for_output("full at its cap");
    let last = server.insert_marker("the last");
    let summary = || Snapshot::open(dir.path()).unwrap().summary().clone();
    wait_until(|| {
        assert!(summary().disk_bytes <= 1 << 20);
        summary().last_write_ts >= Some(last)
    });
    assert!(summary().first_ts.is_none_or(|ts| ts > first));
    // Entries also expire while the source is idle.
    wait_until(|| summary().first_ts.is_none_or(|ts| ts > last));

    server.insert_marker("before the outage");
    wait_until_spooled(dir.path(), "before the outage");
    server.kill();
    std::thread::sleep(std::time::Duration::from_secs(5));
    wait_until_spooled(dir.path(), "before the outage");
    capture.send_signal("INT").assert_success();
    Process::spawn_capture(dir.path(), &server.uri(), &["--keep", "48"]).assert_exit(2, "unit");
}
