//! The start position of a capture, and the meaning of `--until now`.

use std::time::Duration;
use std::{fs, slice, thread};

use mongodb::options::WriteConcern;
use oplog_spool::Spool;
use oplog_spool::bson::{Timestamp, doc};
use oplog_spool::persister::Oplog;
use tempfile::tempdir;

use crate::process::{
    Process, UNTIL_NOW, UNTIL_NOW_FROM_OLDEST, count_containing, read_spool, wait_until,
};
use crate::server::{
    Server, TEST_COMMANDS, block_on, format_direct_uri, format_timestamp, get_entry_timestamp,
    reserve_closed_address,
};
use crate::transactions::{commit_prepared, open_transaction, prepare_transaction};
use crate::wire_protocol::start_mock_server;

#[test]
fn until_now_on_a_lagging_secondary_uses_the_primarys_newest_entry() {
    let ((primary, secondary), dir) = (Server::start_pair_with_one_vote(), tempdir().unwrap());
    Process::spawn_capture(dir.path(), &secondary.uri(), UNTIL_NOW_FROM_OLDEST).assert_success();
    let stop_applying = |mode| doc! { "configureFailPoint": "rsSyncApplyStop", "mode": mode };
    secondary.run_admin_command(stop_applying("alwaysOn"));
    wait_until(|| {
        let ts = primary.insert_marker("ahead");
        thread::sleep(Duration::from_millis(1200));
        secondary.read_oplog(ts, ts).is_empty()
    });
    let last = primary.insert_marker("the last write");

    let oplog = Oplog::connect(&secondary.uri()).unwrap();
    assert!(oplog.start_for_copy().unwrap() >= last);
    assert!(oplog.newest().unwrap() >= last);
    let mut capture = Process::spawn_capture(dir.path(), &secondary.uri(), UNTIL_NOW);
    capture.wait_for_output("; lag ");
    secondary.run_admin_command(stop_applying("off"));
    capture.assert_success();
    assert_eq!(count_containing(&read_spool(&dir), "the last write"), 1);
}

#[test]
fn secondary_with_an_unreachable_primary_is_rejected() {
    let (dir, primary) = (tempdir().unwrap(), reserve_closed_address().to_string());
    let secondary = start_mock_server(doc! {
        "setName": "rs0", "secondary": true, "primary": &primary, "maxWireVersion": 25,
    });
    let uri = format!(
        "{}&serverSelectionTimeoutMS=2000",
        format_direct_uri(secondary)
    );
    for options in [&[], UNTIL_NOW_FROM_OLDEST] {
        let output = Process::spawn_capture(dir.path(), &uri, options)
            .assert_permanent_failure("is a secondary");
        assert!(output.contains(&primary), "{output}");
        assert!(read_spool(&dir).is_empty());
    }
}

#[test]
fn secondary_whose_primary_address_is_another_replica_set_is_rejected() {
    let other = Server::start_replica_set(&[]);
    let secondary_entry = doc! { "op": "n", "ts": other.insert_marker("at the same time") };
    let secondary = start_mock_server(doc! {
        "setName": "rs0", "secondary": true, "primary": other.address(), "maxWireVersion": 25,
        "cursor": { "id": 0_i64, "ns": "local.oplog.rs", "firstBatch": [secondary_entry] },
    });
    let oplog = Oplog::connect(&format_direct_uri(secondary)).unwrap();
    let error = oplog.newest().unwrap_err().to_string();
    assert!(
        error.contains("does not have the secondary's last entry"),
        "{error}"
    );
}

#[test]
fn until_now_requires_from_for_a_new_spool() {
    let (server, dir) = (Server::start_replica_set(&[]), tempdir().unwrap());
    let spool = dir.path().join("spool");
    let capture = |options| Process::spawn_capture(&spool, &server.uri(), options);
    capture(UNTIL_NOW).assert_permanent_failure("is absent");
    assert!(!spool.exists());
    fs::create_dir(&spool).unwrap();
    capture(UNTIL_NOW).assert_permanent_failure("is absent");
    assert_eq!(fs::read_dir(&spool).unwrap().count(), 0);
    Spool::open(&spool).unwrap().close().unwrap();
    capture(UNTIL_NOW).assert_permanent_failure("is empty");
    capture(UNTIL_NOW_FROM_OLDEST).assert_success();
    capture(UNTIL_NOW).assert_success();
}

/// Returns the timestamp of the first entry that a capture with `options` stores.
fn find_start_with(server: &Server, options: &[&str]) -> Timestamp {
    let dir = tempdir().unwrap();
    let capture = Process::spawn_capture(dir.path(), &server.uri(), options).wait_until_ready();
    capture.send_signal("TERM").assert_success();
    let records = read_spool(&dir);
    server.assert_matches_oplog(&records);
    get_entry_timestamp(&records[0])
}

fn find_start_from(server: &Server, ts: Timestamp) -> Timestamp {
    find_start_with(server, &["--from", &format_timestamp(ts)])
}

/// Returns the timestamps of the entries.
fn commit_in_three_entries(server: &Server) -> Vec<Timestamp> {
    let before = server.insert_marker("before");
    let end = block_on(async {
        let mut session = server.client().start_session().await.unwrap();
        let majority = WriteConcern::majority();
        session
            .start_transaction()
            .write_concern(majority)
            .await
            .unwrap();
        let notes = server.collection("notes");
        let insert = notes.insert_many(vec![doc! { "text": "a part" }; 3]);
        insert.session(&mut session).await.unwrap();
        session.commit_transaction().await.unwrap();
        session.operation_time().unwrap()
    });
    let mut entries = server.read_oplog(before, end);
    entries.retain(|entry| count_containing(slice::from_ref(entry), "a part") == 1);
    assert_eq!(count_containing(&entries, "partialTxn"), 2);
    entries
        .iter()
        .map(|entry| get_entry_timestamp(entry))
        .collect()
}

#[test]
fn start_inside_a_split_transaction_moves_to_its_first_entry() {
    let server = Server::start_replica_set(&[
        "--setParameter=maxNumberOfTransactionOperationsInSingleOplogEntry=1",
        "--setParameter=writePeriodicNoops=false",
    ]);
    let oplog = Oplog::connect(&server.uri()).unwrap();
    let (mut entry_timestamps, mut default_starts) = (Vec::new(), Vec::new());
    // A new primary writes internal entries, so repeat until the transaction is the newest entry.
    wait_until(|| {
        entry_timestamps = commit_in_three_entries(&server);
        default_starts = vec![
            find_start_with(&server, &[]),
            oplog.start_for_copy().unwrap(),
        ];
        let next = Timestamp {
            increment: entry_timestamps[2].increment + 1,
            ..entry_timestamps[2]
        };
        oplog.first_from(next).unwrap().is_none()
    });
    assert_eq!(default_starts, [entry_timestamps[0]; 2]);
    for &from in &entry_timestamps {
        assert_eq!(find_start_from(&server, from), entry_timestamps[0]);
    }
    let after = server.insert_marker("after");
    assert_eq!(find_start_from(&server, after), after);
}

#[test]
fn start_moves_before_overlapping_prepared_transactions() {
    let server = Server::start_replica_set(TEST_COMMANDS);
    block_on(server.collection("ledger").insert_one(doc! {})).unwrap();
    let mut older = block_on(open_transaction(&server, "older")).unwrap();
    let mut newer = block_on(open_transaction(&server, "newer")).unwrap();
    let older_at = block_on(prepare_transaction(&mut older)).unwrap();
    let newer_at = block_on(prepare_transaction(&mut newer)).unwrap();
    block_on(commit_prepared(&mut older, older_at)).unwrap();
    let between = server.insert_marker("while the newer one is open");

    assert_eq!(find_start_with(&server, &[]), older_at);
    assert_eq!(find_start_from(&server, between), older_at);
    block_on(commit_prepared(&mut newer, newer_at)).unwrap();
    assert_eq!(find_start_from(&server, between), older_at);
    block_on(async { drop((older, newer)) });
}
