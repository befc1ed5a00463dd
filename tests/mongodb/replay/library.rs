//! The `Replayer` API without a spool, and the `migrate` example.

use std::process::Command;

use oplog_spool::bson::doc;
use oplog_spool::capture::{CaptureError, CaptureOutcome, Capturer, Until};
use oplog_spool::inspect::Selection;
use oplog_spool::persister::Oplog;
use oplog_spool::replay::{ReplayError, ReplayOptions, ReplayOutcome, Target};
use oplog_spool::{Spool, parse_ts};

use super::support::*;
use super::workload::Workload;
use crate::process::{BINARY, Process};
use crate::server::{Server, block_on};

fn build_entry(seq: u64) -> Vec<u8> {
    let mut entry = build_insert("a.b", doc! { "_id": seq as i32 });
    entry.insert("ts", make_timestamp(seq));
    entry.to_vec().unwrap()
}

#[test]
fn entries_without_sequence_numbers_are_applied_once_inside_a_runtime() {
    let server = start_empty_target();
    let start = || {
        ReplayOptions::new()
            .start(Target::connect(&server.uri()).unwrap(), "mine")
            .unwrap()
    };
    block_on(async {
        let mut replayer = start();
        for seq in [1, 2, 2] {
            replayer.push(&build_entry(seq)).unwrap();
        }
        assert_eq!(
            replayer.flush().unwrap().applied.unwrap().ts,
            make_timestamp(2)
        );
    });

    let mut replayer = start();
    for seq in [1, 2, 4] {
        replayer.push(&build_entry(seq)).unwrap();
    }
    let error = replayer.push(&build_entry(3)).unwrap_err();
    assert!(
        matches!(error, ReplayError::Entry { entry, .. } if entry.ts == make_timestamp(3)),
        "{error}"
    );
    assert!(matches!(replayer.finish(), Err(ReplayError::Stopped)));
    assert_eq!(find_ids(&server, "a.b"), [1, 2, 4]);
}

#[test]
fn migrate_example_resumes_after_a_kill() {
    let (source, target, spool) = (
        Server::start_replica_set(&[]),
        start_empty_target(),
        TestSpool::new(),
    );
    let mut workload = Workload::start(&source, 7);
    workload.renames_old_collections = false;
    (0..50).for_each(|_| workload.step());
    let start = |arguments: &[&str]| {
        let mut example =
            Command::new(std::path::Path::new(BINARY).with_file_name("examples/migrate"));
        example
            .env("MONGODB_URI", source.uri())
            .env("MONGODB_TARGET_URI", target.uri());
        Process::spawn(example.arg(&spool.dir).args(arguments))
    };
    let mut killed = start(&[]);
    killed.wait_for_output("applying");
    (0..100).for_each(|_| workload.step());
    drop(killed);
    let running = start(&[]);
    (0..100).for_each(|_| workload.step());
    drop(running);
    source.insert_marker("the last");
    start(&["finish"]).assert_success();
    assert_servers_equal(&source, &target);
}

#[test]
fn a_spool_is_captured_and_replayed_through_the_library() {
    let (source, target, directory) = (
        Server::start_replica_set(&[]),
        start_empty_target(),
        TestSpool::new(),
    );
    source.insert_marker("captured");
    let spool = Spool::open(&directory.dir).unwrap();
    let create_capturer =
        || Capturer::new(Oplog::connect(&source.uri()).unwrap(), &spool).stop_at(Until::Now);
    let error = create_capturer().run().unwrap_err();
    assert!(
        matches!(error, CaptureError::InvalidRange { .. }),
        "{error}"
    );
    let oldest = *parse_ts("0:0").unwrap().start();
    assert_eq!(
        create_capturer().start_at(oldest).run().unwrap(),
        CaptureOutcome::Completed
    );
    spool.close().unwrap();

    let start = |selection| {
        let target = Target::connect(&target.uri()).unwrap();
        ReplayOptions::new().start_spool(target, &directory.dir, selection)
    };
    let mut unsupported = Selection::default();
    unsupported.only_ddl = true;
    assert!(matches!(
        start(unsupported),
        Err(ReplayError::InvalidRange { .. })
    ));
    let stopped = start(Selection::default()).unwrap().run_until(|| true);
    assert!(matches!(stopped, Ok(ReplayOutcome::Stopped(_))));
    match start(Selection::default())
        .unwrap()
        .run_until(|| false)
        .unwrap()
    {
        ReplayOutcome::Completed(replayer) => _ = replayer.finish().unwrap(),
        other => panic!("{other:?}"),
    }
    assert_servers_equal(&source, &target);
}
