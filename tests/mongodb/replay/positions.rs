//! Validation of a range against the stored position.

use std::fs;

use oplog_spool::bson::{Document, doc};
use oplog_spool::inspect;

use super::support::*;
use crate::process::Process;
use crate::server::{Server, format_timestamp};

fn build_inserts(ns: &str, ids: std::ops::RangeInclusive<i32>) -> Vec<Document> {
    ids.map(|id| build_insert(ns, doc! { "_id": id })).collect()
}

#[test]
fn range_inconsistent_with_the_position_is_rejected() {
    let (target, spool) = (
        start_empty_target(),
        TestSpool::from_entries(build_inserts("a.b", 1..=10)),
    );
    spool
        .spawn_replay(
            &target,
            &[
                "--from-seq",
                "2",
                "--before-ts",
                &format_timestamp(make_timestamp(6)),
            ],
        )
        .assert_success();
    assert_eq!(find_ids(&target, "a.b"), [2, 3, 4, 5]);

    let assert_rejected =
        |options: &[&str], reason| spool.spawn_replay(&target, options).assert_failure(reason);
    assert_rejected(&["--from-seq", "7"], "would leave a gap");
    assert_rejected(
        &["--from-ts", &format_timestamp(make_timestamp(7))],
        "would leave a gap",
    );
    assert_rejected(&["--to-seq", "4"], "before the position");
    assert_rejected(
        &["--before-ts", &format_timestamp(make_timestamp(5))],
        "before the position",
    );
    assert_rejected(
        &["--to-ts", &format_timestamp(make_timestamp(11))],
        "after the last record",
    );
    assert_rejected(&["--to-seq", "11"], "ends with record 10");
    assert_rejected(&["--ns", "a"], "--ns \"a\"");
    assert_eq!(find_ids(&target, "a.b"), [2, 3, 4, 5]);

    for start_option in [
        ["--from-seq", "2"],
        ["--from-ts", &format_timestamp(make_timestamp(6))],
    ] {
        spool
            .spawn_replay(
                &target,
                &[
                    start_option[0],
                    start_option[1],
                    "--to-ts",
                    &format_timestamp(make_timestamp(6)),
                ],
            )
            .assert_success();
        assert_eq!(find_ids(&target, "a.b"), [2, 3, 4, 5, 6]);
    }
    assert_eq!(
        inspect::Snapshot::open(&spool.dir).unwrap().summary().depth,
        10
    );

    inspect::advance(&spool.dir, 6).unwrap();
    spool
        .spawn_replay(&target, &["--to-seq", "7"])
        .assert_success();
    inspect::advance(&spool.dir, 8).unwrap();
    assert_rejected(&[], "no longer holds it");
    spool.spawn_replay(&target, &["--restart"]).assert_success();
    assert_eq!(find_ids(&target, "a.b"), [2, 3, 4, 5, 6, 7, 9, 10]);
}

#[test]
fn older_copy_of_the_spool_is_rejected() {
    let (target, spool, copy) = (
        start_empty_target(),
        TestSpool::from_entries(build_inserts("a.b", 1..=3)),
        TestSpool::new(),
    );
    fs::create_dir(&copy.dir).unwrap();
    for file in fs::read_dir(&spool.dir).unwrap().map(Result::unwrap) {
        fs::copy(file.path(), copy.dir.join(file.file_name())).unwrap();
    }
    spool.append(build_inserts("a.b", 4..=5));
    spool.spawn_replay(&target, &[]).assert_success();
    copy.spawn_replay(&target, &[])
        .assert_failure("this spool does not hold");
}

#[test]
fn restart_replays_over_existing_documents() {
    let target = start_empty_target();
    let mut entries = [build_inserts("a.b", 1..=3), build_inserts("c.d", 1..=3)].concat();
    entries.push(doc! { "op": "d", "ns": "a.b", "o": { "_id": 2 } });
    let spool = TestSpool::from_entries(entries);
    spool.spawn_replay(&target, &["--ns", "a"]).assert_success();
    spool.spawn_replay(&target, &["--restart"]).assert_success();
    assert_eq!(
        [find_ids(&target, "a.b"), find_ids(&target, "c.d")],
        [vec![1, 3], vec![1, 2, 3]]
    );
}

#[test]
fn open_transaction_is_applied_atomically_by_a_later_run() {
    let target = start_empty_target();
    let spool = TestSpool::from_entries([
        build_transaction_entry(
            1,
            None,
            doc! { "applyOps": build_inserts("a.b", 1..=2), "partialTxn": true },
        ),
        build_transaction_entry(
            2,
            None,
            doc! { "applyOps": build_inserts("a.b", 3..=3), "prepare": true },
        ),
        build_transaction_entry(
            3,
            None,
            doc! { "applyOps": build_inserts("a.b", 4..=4), "prepare": true },
        ),
        build_transaction_entry(2, Some(2), doc! { "commitTransaction": 1 }),
        build_insert("a.b", doc! { "_id": 5 }),
    ]);
    let output = spool.spawn_replay(&target, &[]).assert_success();
    assert!(
        output.contains("the transaction from record 1, at"),
        "{output}"
    );
    assert_eq!(find_ids(&target, "a.b"), [3, 5]);

    spool.append([
        build_transaction_entry(3, Some(3), doc! { "abortTransaction": 1 }),
        build_transaction_entry(
            1,
            Some(1),
            doc! { "applyOps": build_inserts("a.b", 6..=6), "count": 3i64 },
        ),
    ]);
    spool
        .spawn_replay(&target, &["--from-seq", "6"])
        .assert_failure("needs record 1 next");
    spool.spawn_replay(&target, &[]).assert_success();
    assert_eq!(find_ids(&target, "a.b"), [1, 2, 3, 5, 6]);
}

#[test]
fn standalone_target_is_rejected_and_the_password_is_not_printed() {
    let (target, spool) = (
        Server::start_standalone(&[]),
        TestSpool::from_entries(build_inserts("a.b", 1..=1)),
    );
    spool.spawn_replay(&target, &[]).assert_failure("--replSet");
    assert!(read_contents(&target, true).is_empty());
    let output = spool
        .spawn_replay(&target, &["mongodb://ann:hunter2@127.0.0.1"])
        .assert_failure("--uri");
    assert!(!output.contains("hunter2"));
}

#[test]
fn documented_roles_are_sufficient_and_a_missing_role_is_reported() {
    let (mut target, key) = (
        start_empty_target(),
        tempfile::NamedTempFile::new().unwrap(),
    );
    fs::write(&key, "secretkey").unwrap();
    for (user, roles) in [("all", TARGET_ROLES), ("few", &["readAnyDatabase"])] {
        target.run_admin_command(doc! { "createUser": user, "pwd": "pw", "roles": roles });
    }
    target.restart_with(&["--keyFile", key.path().to_str().unwrap()]);
    let file = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/data/oplog-edge.bson");
    let spool = TestSpool::from_file(file.as_ref());
    let uri = |user| target.uri().replace("//", &format!("//{user}:pw@"));
    Process::spawn_replay(&spool.dir, &uri("few"), &[])
        .assert_permanent_failure("readWriteAnyDatabase");
    Process::spawn_replay(&spool.dir, &uri("all"), &["--to-seq", "160"]).assert_success();
    Process::spawn_replay(&spool.dir, &uri("all"), &["--arm-ttl"]).assert_success();
}
