//! Resuming when the source's oplog does not continue from the last stored entry.

use std::fs;
use std::process::Command;
use std::time::Duration;

use oplog_spool::bson::doc;
use oplog_spool::persister::{Oplog, Start};
use oplog_spool::{Error, OpTime};
use tempfile::tempdir;

use crate::process::{
    Process, TEST_TIMEOUT, UNTIL_NOW, UNTIL_NOW_FROM_OLDEST, count_containing, read_spool,
    wait_until,
};
use crate::server::{Server, format_timestamp, get_entry_timestamp};

fn read_first_entry(server: &Server, start: Start) -> Result<Vec<u8>, Error> {
    let mut source = Oplog::connect(&server.uri())?.tail(start);
    loop {
        if let Some(entry) = source.next_batch(TEST_TIMEOUT)?.iter().next() {
            return Ok(entry.into());
        }
    }
}

#[test]
fn oplog_rollover_fails_a_stopped_capture_but_not_a_running_one() {
    // The server truncates the oplog only up to its last checkpoint.
    let server = Server::start_replica_set(&["--oplogSize", "1", "--syncdelay", "1"]);
    let [running_dir, stopped_dir, late_dir] = [(); 3].map(|()| tempdir().unwrap());
    let running = Process::spawn_capture(running_dir.path(), &server.uri(), &[]).wait_until_ready();
    Process::spawn_capture(stopped_dir.path(), &server.uri(), &[])
        .wait_until_ready()
        .send_signal("TERM")
        .assert_success();
    let before = read_spool(&stopped_dir);
    let last = get_entry_timestamp(before.last().unwrap());

    let mut insert_count = 0;
    wait_until(|| {
        server.insert_marker(&"filler".repeat(10_000));
        insert_count += 1;
        server.read_oplog(last, last).is_empty()
    });
    wait_until(|| count_containing(&read_spool(&running_dir), "filler") == insert_count);
    running.send_signal("TERM").assert_success();
    assert!(get_entry_timestamp(&read_spool(&running_dir)[0]) <= last);

    let output = Process::spawn_capture(stopped_dir.path(), &server.uri(), &[])
        .assert_permanent_failure("rolled over");
    assert!(!output.contains("ready:"), "{output}");
    assert_eq!(read_spool(&stopped_dir), before);
    Process::spawn_capture(
        late_dir.path(),
        &server.uri(),
        &["--from", &format_timestamp(last)],
    )
    .assert_permanent_failure("rolled over");
    assert!(read_spool(&late_dir).is_empty());
}

#[test]
fn source_restored_from_a_backup_is_reported_as_a_rollback() {
    let (mut server, dir) = (Server::start_replica_set(&[]), tempdir().unwrap());
    let backup = server.data_directory().with_extension("backup");
    server.run_admin_command(doc! { "fsync": 1, "lock": true });
    Process::spawn(
        Command::new("cp")
            .arg("-R")
            .arg(server.data_directory())
            .arg(&backup),
    )
    .assert_success();
    server.run_admin_command(doc! { "fsyncUnlock": 1 });
    let lost = server.insert_marker("lost");
    Process::spawn_capture(dir.path(), &server.uri(), UNTIL_NOW_FROM_OLDEST).assert_success();
    let before = read_spool(&dir);

    server.kill();
    fs::remove_dir_all(server.data_directory()).unwrap();
    fs::rename(backup, server.data_directory()).unwrap();
    server.start_as_primary();
    wait_until(|| server.insert_marker("new") > lost);
    Process::spawn_capture(dir.path(), &server.uri(), &[]).assert_permanent_failure("rolled back");
    assert_eq!(read_spool(&dir), before);
}

#[test]
fn other_replica_set_with_the_same_name_is_rejected() {
    let (older, source, dir) = (
        Server::start_replica_set(&[]),
        Server::start_replica_set(&[]),
        tempdir().unwrap(),
    );
    Process::spawn_capture(dir.path(), &source.uri(), UNTIL_NOW_FROM_OLDEST).assert_success();
    let before = read_spool(&dir);
    for other in [older, Server::start_replica_set(&[])] {
        let last = get_entry_timestamp(before.last().unwrap());
        wait_until(|| other.insert_marker("other") > last);
        Process::spawn_capture(dir.path(), &other.uri(), UNTIL_NOW)
            .assert_permanent_failure("another replica set");
        assert_eq!(read_spool(&dir), before);
    }
}

#[test]
fn resume_requires_the_exact_stored_entry() {
    let server = Server::start_replica_set(&[]);
    let entries = server.read_oplog(server.insert_marker("stored"), server.insert_marker("next"));
    let time = OpTime::of(&entries[0]).unwrap();
    assert_eq!(
        read_first_entry(&server, Start::After(time)).unwrap(),
        entries[1]
    );

    let earlier_term = OpTime {
        term: time.term.map(|term| term - 1),
        ..time
    };
    let result = read_first_entry(&server, Start::After(earlier_term));
    assert!(matches!(result, Err(Error::Rollback { .. })), "{result:?}");

    let same_time = doc! { "op": "n", "ts": time.ts, "t": time.term };
    let result = read_first_entry(&server, Start::AfterEntry(same_time.to_vec().unwrap()));
    assert!(
        matches!(result, Err(Error::OtherReplicaSet { .. })),
        "{result:?}"
    );
}

#[test]
fn oplog_source_reports_lag_and_can_be_dropped_during_an_outage() {
    let mut server = Server::start_replica_set(&[]);
    let start = Start::At(server.insert_marker("start"));
    let mut source = Oplog::connect(&server.uri()).unwrap().tail(start);
    assert!(!source.next_batch(TEST_TIMEOUT).unwrap().is_empty());
    server.kill();
    wait_until(|| {
        source.next_batch(Duration::from_secs(1)).unwrap();
        source.outage().is_some()
    });
    assert!(!source.is_connected());
    let lag = source.lag().unwrap();
    wait_until(|| source.lag().unwrap() > lag);
    drop(source);
}
