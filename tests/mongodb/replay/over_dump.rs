//! Replay over a restored dump, which is not a point-in-time snapshot.

use oplog_spool::bson::{DateTime, doc};
use serde_json::Value;

use super::support::*;
use super::workload::Workload;
use crate::process::{Process, extract_shell_blocks, wait_until_spooled};
use crate::server::{Server, format_timestamp};

const GUIDE: &str = include_str!("../../../docs/replay.md");

#[test]
fn guide_restores_the_state_before_a_drop() {
    let section = GUIDE.split_once("## Over a restored dump").unwrap().1;
    let [capture, dump, restore, replay] = extract_shell_blocks(section)[..] else {
        panic!("the guide should have four steps");
    };
    let find = "oplog-spool dump spool --ddl --ns shop.orders --relaxed --tail 1";
    let (source, target, spool) = (
        Server::start_replica_set(&[]),
        start_empty_target(),
        TestSpool::new(),
    );
    let run = |script: &str, drop_timestamp: &str| {
        let variables = [
            ("SOURCE", &*source.uri()),
            ("TARGET", &*target.uri()),
            ("MISTAKE", drop_timestamp),
        ];
        Process::spawn_shell(script, spool.temp_dir.path(), &variables)
    };
    let mut workload = Workload::start(&source, 5);
    workload.renames_old_collections = false;
    let order =
        |id| doc! { "insert": "orders", "documents": [{ "_id": id, "at": DateTime::now() }] };
    source.run_command("shop", order(1));
    source.run_command("shop", doc! { "createIndexes": "orders", "indexes": [{ "key": { "at": 1 }, "name": "at", "expireAfterSeconds": 9000 }] });
    (0..100).for_each(|_| workload.step());

    let capture = run(&format!("exec {capture}"), "").wait_until_ready();
    (0..100).for_each(|_| workload.step());
    // `mongodump` fails if a collection is dropped while it runs, so retry it.
    let mut dump_process = run(&format!("until (set -e; {dump}); do rm -rf dump; done"), "");
    while !dump_process.has_exited() {
        workload.step();
    }
    dump_process.assert_success();
    // The dump's end time has a resolution of one second.
    std::thread::sleep(std::time::Duration::from_secs(1));
    (0..100).for_each(|_| workload.step());
    source.run_command("shop", order(2));
    let expected = read_contents(&source, true);
    source.run_command("shop", doc! { "drop": "orders" });
    (0..20).for_each(|_| workload.step());
    source.insert_marker("the last");
    wait_until_spooled(&spool.dir, "the last");

    let actual: Value =
        serde_json::from_str(run(find, "").assert_success().lines().last().unwrap()).unwrap();
    assert_eq!(actual["entry"]["o"]["drop"], "orders");
    run(restore, "").assert_success();
    run(replay, actual["ts"].as_str().unwrap()).assert_failure("ttlMonitorEnabled=false");
    target.run_admin_command(doc! { "setParameter": 1, "ttlMonitorEnabled": false });
    run(replay, actual["ts"].as_str().unwrap()).assert_success();
    assert_contents_equal(&expected, &read_contents(&target, true));
    capture.send_signal("INT").assert_success();
}

#[test]
fn replay_over_a_dump_newer_than_its_entries_equals_the_source() {
    let (source, target, spool) = (
        Server::start_replica_set(&[]),
        start_empty_target(),
        TestSpool::new(),
    );
    let mut workload = Workload::start(&source, 6);
    workload.renames_old_collections = false;
    (0..100).for_each(|_| workload.step());
    let start = source.insert_marker("the capture starts");
    (0..300).for_each(|_| workload.step());
    let end = source.insert_marker("the copy ends");
    restore_dump(&source, &target, "--bypassDocumentValidation");
    workload.renames_old_collections = true;
    (0..100).for_each(|_| workload.step());
    spool.capture_from(&source, start);

    spool
        .spawn_replay(&target, &[])
        .assert_failure("--dump-ended");
    let before_the_end = [
        "--dump-ended",
        &format_timestamp(end),
        "--before-ts",
        &format_timestamp(end),
    ];
    spool
        .spawn_replay(&target, &before_the_end)
        .assert_failure("not yet consistent");
    spool.spawn_replay(&target, &["--arm-ttl"]).assert_success();
    assert_servers_equal(&source, &target);
}

#[test]
fn missing_document_is_tolerated_only_until_the_dump_end() {
    let target = start_empty_target();
    target.run_command("a", doc! { "create": "b" });
    let build_field_insert = |id| build_update("a.b", id, doc! { "i": { "n": 1 } });
    let spool = TestSpool::from_entries([
        build_field_insert(1),
        build_field_insert(2),
        build_field_insert(3),
    ]);
    spool
        .spawn_replay(
            &target,
            &["--dump-ended", &format_timestamp(make_timestamp(2))],
        )
        .assert_failure("record 3");
    assert!(find_ids(&target, "a.b").is_empty());
}

#[test]
fn spool_with_consumed_entries_requires_from_ts() {
    let (target, spool) = (
        start_empty_target(),
        TestSpool::from_entries([1, 2, 3].map(|id| build_insert("a.b", doc! { "_id": id }))),
    );
    target.run_command("a", doc! { "create": "b" });
    oplog_spool::inspect::advance(&spool.dir, 1).unwrap();
    let replay = |options: &[&str]| {
        spool.spawn_replay(
            &target,
            &[
                &["--dump-ended", &format_timestamp(make_timestamp(3))],
                options,
            ]
            .concat(),
        )
    };
    replay(&[]).assert_failure("--from-ts");
    replay(&["--from-ts", &format_timestamp(make_timestamp(1))]).assert_failure("consumed");
    replay(&["--from-ts", &format_timestamp(make_timestamp(2))]).assert_success();
}

#[test]
fn start_after_the_dump_end_is_rejected() {
    let target = start_empty_target();
    let spool = TestSpool::from_entries((1..=3).map(|id| build_insert("a.b", doc! { "_id": id })));
    for start in [
        ["--from-seq", "3"],
        ["--from-ts", &format_timestamp(make_timestamp(3))],
    ] {
        let options = [
            "--dump-ended",
            &format_timestamp(make_timestamp(2)),
            start[0],
            start[1],
        ];
        spool
            .spawn_replay(&target, &options)
            .assert_failure("after the dump had ended");
    }
    spool
        .spawn_replay(
            &target,
            &["--dump-ended", &format_timestamp(make_timestamp(0))],
        )
        .assert_failure("after the dump had ended");
    assert!(find_ids(&target, "a.b").is_empty());

    // A restart discards the stored position, and so is checked like a first run.
    spool
        .spawn_replay(&target, &["--to-seq", "1"])
        .assert_success();
    let end = format_timestamp(make_timestamp(2));
    spool
        .spawn_replay(
            &target,
            &["--restart", "--dump-ended", &end, "--from-seq", "3"],
        )
        .assert_failure("after the dump had ended");
    assert_eq!(find_ids(&target, "a.b"), [1]);
}

#[test]
fn wrong_dump_end_can_be_corrected_without_losing_an_index() {
    let target = start_empty_target();
    let newer_documents = [doc! { "_id": 1, "n": 1 }, doc! { "_id": 2, "n": 1 }];
    target.run_command(
        "a",
        doc! { "insert": "b", "documents": newer_documents.to_vec() },
    );
    let index =
        doc! { "createIndexes": "b", "v": 2, "key": { "n": 1 }, "name": "n", "unique": true };
    let spool = TestSpool::from_entries([
        build_command("a", index),
        build_update("a.b", 1, doc! { "u": { "n": 2 } }),
        build_command("a", doc! { "renameCollection": "a.b", "to": "a.c" }),
    ]);
    let replay = |seq| {
        spool.spawn_replay(
            &target,
            &["--dump-ended", &format_timestamp(make_timestamp(seq))],
        )
    };
    replay(1).assert_failure("duplicate key");
    replay(3).assert_failure("the copy may have missed it");
    replay(2).assert_success();
    assert!(
        list_indexes(&target, "a", "c")["n"]
            .get_bool("unique")
            .unwrap()
    );
}

#[test]
fn writes_to_collections_dropped_during_the_dump_are_skipped() {
    let target = start_empty_target();
    target.run_command("a", doc! { "create": "b", "viewOn": "c", "pipeline": [] });
    target.run_command("a", doc! { "create": "c" });
    let spool = TestSpool::from_entries([
        build_insert("a.system.buckets.gone", doc! { "_id": 1 }),
        build_insert("a.b", doc! { "_id": 1 }),
        build_command("a", doc! { "drop": "system.buckets.gone" }),
        build_command("a", doc! { "drop": "b" }),
        build_insert("a.c", doc! { "_id": 1 }),
    ]);
    spool
        .spawn_replay(
            &target,
            &["--dump-ended", &format_timestamp(make_timestamp(4))],
        )
        .assert_success();
    assert_eq!(find_ids(&target, "a.c"), [1]);
}

#[test]
fn rename_during_the_dump_is_rejected() {
    let target = start_empty_target();
    target.run_command("a", doc! { "insert": "new", "documents": [{ "_id": 1 }] });
    let spool = TestSpool::from_entries([
        build_insert("a.old", doc! { "_id": 2 }),
        build_command("a", doc! { "renameCollection": "a.old", "to": "a.new" }),
    ]);
    spool
        .spawn_replay(
            &target,
            &["--dump-ended", &format_timestamp(make_timestamp(2))],
        )
        .assert_failure("the copy may have missed it");
    assert_eq!(find_ids(&target, "a.new"), [1]);
}
