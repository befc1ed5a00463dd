//! Gaps in the restorable times, and deleting expired snapshots.

use std::fs;

use oplog_spool::bson::doc;

use super::support::*;

#[test]
fn rollover_is_reported_as_a_gap_and_both_sides_stay_restorable() {
    // The server truncates the oplog only up to its last checkpoint.
    let (source, target) = (
        Server::start_replica_set(&["--oplogSize", "1", "--syncdelay", "1"]),
        start_default_target(),
    );
    let backup = TestBackup::new(source.uri());
    let running = backup.start_until_restorable(&[]);
    fill_collection(&source, "shop.orders", 10, 10);
    let before = RecordedState::read(&source);
    backup.wait_until_current(&source);
    running.send_signal("TERM").assert_success();
    let lost_ts = source.insert_marker("lost");
    wait_until(|| {
        source.insert_marker(&"filler".repeat(10_000));
        source.read_oplog(lost_ts, lost_ts).is_empty()
    });

    let mut running = backup.start_until_restorable(&["--listen", "127.0.0.1:0"]);
    assert!(running.wait_for_output("gap: ").contains("rolled over"));
    assert_eq!(running.get_metric("spool_backup_gaps_total"), 1.0);
    assert!(running.get_metric("spool_backup_restorable_age_seconds") < 60.0);
    fill_collection(&source, "shop.later", 10, 10);
    let after = RecordedState::read(&source);
    backup.wait_until_current(&source);
    assert_eq!(backup.list_ranges().len(), 2);
    backup
        .spawn_restore(&target, &["--to-ts", &format_timestamp(lost_ts)])
        .assert_permanent_failure("), and ");
    backup.assert_restores(&target, &before);
    backup.assert_restores(&target, &after);
    backup.spawn_verify().assert_exit(0, "sound: 2 snapshots");
    let output = backup
        .spawn("dump", &backup.dir, &["--ddl"])
        .assert_exit(0, "later");
    assert!(output.contains("before a gap"), "{output}");
}

#[test]
fn only_a_rename_of_an_older_collection_into_the_filter_is_a_gap() {
    let (source, target) = (Server::start_replica_set(&[]), start_default_target());
    fill_collection(&source, "shop.report", 3, 10);
    fill_collection(&source, "shop.orders", 10, 10);
    let backup = TestBackup::new(source.uri());
    let mut running = backup.start_until_restorable(&["--ns", "shop.report"]);
    let assert_restores_report = |snapshot_count| {
        let mut state = RecordedState::read(&source);
        state.contents.retain(|name, _| name == "shop.report");
        backup.wait_until_current(&source);
        assert_eq!(backup.list_snapshots().len(), snapshot_count);
        backup.assert_restores(&target, &state);
    };
    source.run_command("shop", doc! { "aggregate": "orders", "pipeline": [{ "$limit": 5 }, { "$out": "report" }], "cursor": {} });
    assert_restores_report(1);
    rename_collection(&source, "shop.orders", "shop.report");
    running.wait_for_output("renamed into the filter");
    backup.wait_until_current(&source);
    assert_restores_report(2);
    assert_eq!(backup.list_ranges().len(), 2);
}

#[test]
fn expiry_spares_the_window_a_snapshot_in_use_and_the_one_before_a_damaged_one() {
    let (source, target) = (Server::start_replica_set(&[]), start_default_target());
    fill_collection(&source, "shop.orders", 100, 10);
    let backup = TestBackup::new(source.uri());
    let wait_for_snapshots = |condition: &dyn Fn(&[String]) -> bool| {
        wait_until(|| {
            append_note(&source);
            condition(&backup.list_snapshots())
        });
    };
    let running = backup.start_until_restorable(&["--snapshot-every", "1s"]);
    wait_for_snapshots(&|names| names.len() >= 3);
    drop(running);
    let (names, snapshots) = (backup.list_snapshots(), backup.dir.join("snapshots"));
    let (newest, intact) = (&names[names.len() - 1], &names[names.len() - 2]);
    fs::write(snapshots.join(newest).join("000000.bson.zst"), "damaged").unwrap();
    fs::create_dir(snapshots.join("20240501T120000Z-0000abcd")).unwrap();

    let block = FailPoint::block_inserts(&target, Some("shop.orders"));
    let restore = block.wait_until_hit(backup.spawn_restore(&target, &["--snapshot", &names[0]]));
    std::thread::sleep(std::time::Duration::from_secs(3));
    append_note(&source);
    let mut running = backup.start(&["--keep", "1s"]);
    backup.wait_until_current(&source);
    std::thread::sleep(std::time::Duration::from_secs(1));
    assert_eq!(backup.list_snapshots(), names);
    drop(block);
    restore.assert_success();
    running.wait_for_output("so an older snapshot is kept");
    wait_for_snapshots(&|names| names == [intact.clone(), newest.clone()]);
    wait_until(|| fs::read_dir(&snapshots).unwrap().count() == 2);
    drop(running);

    let running = backup.start(&["--snapshot-every", "1s", "--keep", "3s"]);
    wait_for_snapshots(&|names| !names.contains(newest));
    running.send_signal("TERM").assert_success();
    let range = backup.list_ranges().remove(0);
    assert!(range.end().time - range.start().time > 3, "{range:?}");
    backup.assert_restores(
        &target,
        &RecordedState {
            ts: *range.start(),
            ..RecordedState::read(&source)
        },
    );
    backup.spawn_verify().assert_exit(0, "sound:");
    let spool = oplog_spool::inspect::Snapshot::open(backup.dir.join("oplog/000001")).unwrap();
    assert!(spool.summary().read_seq > 1);
}
