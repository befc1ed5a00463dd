//! Preflight checks of `replay`, which run before any write.

use std::fs;
use std::process::Command;

use oplog_spool::bson::doc;
use oplog_spool::replay::{ReplayError, ReplayOptions, Target};

use super::support::*;
use crate::migrate::support::{fill_collection, list_databases};
use crate::process::{Process, read_spool};
use crate::server::{Server, format_timestamp};

const TARGET_IS_SOURCE_MESSAGE: &str = "the target is the source of these entries";

fn set_balance(server: &Server, balance: i32) {
    let update =
        doc! { "q": { "_id": 1 }, "u": { "$set": { "balance": balance } }, "upsert": true };
    server.run_command("bank", doc! { "update": "accounts", "updates": [update] });
}

/// Captures the oplog entries that `write` produces.
fn capture_during(source: &Server, write: impl FnOnce()) -> TestSpool {
    let (spool, start) = (TestSpool::new(), source.insert_marker("the capture starts"));
    write();
    spool.capture_from(source, start);
    spool
}

#[test]
fn source_is_rejected_as_a_target() {
    let mut source = Server::start_replica_set(&[]);
    set_balance(&source, 1);
    let spool = capture_during(&source, || set_balance(&source, 101));
    let file = spool.temp_dir.path().join("oplog.bson");
    fs::write(&file, read_spool(&spool.dir).concat()).unwrap();
    let imported = TestSpool::from_file(&file);
    set_balance(&source, 601);

    let limited_uri = source.require_user(spool.temp_dir.path(), TARGET_ROLES);
    let root_uri = source.uri().replace("//127.0.0.1", "//root:root@localhost");
    let assert_rejected = || {
        let expected = read_contents(&source, true);
        for (spool, uri) in [(&spool, &root_uri), (&imported, &limited_uri)] {
            for options in [&[][..], &["--follow"], &["--restart", "--ns", "bank"]] {
                Process::spawn_replay(&spool.dir, uri, options)
                    .assert_failure(TARGET_IS_SOURCE_MESSAGE);
            }
        }
        assert_contents_equal(&expected, &read_contents(&source, true));
        assert!(!list_databases(&source).contains(&"oplog_spool".into()));
    };
    assert_rejected();

    let mut replayer = ReplayOptions::new()
        .start(Target::connect(&root_uri).unwrap(), "mine")
        .unwrap();
    let result = read_spool(&spool.dir)
        .iter()
        .try_for_each(|entry| replayer.push(entry));
    assert!(
        matches!(result, Err(ReplayError::TargetIsSource { .. })),
        "{result:?}"
    );
    drop(replayer);

    // Now no collection has a UUID that the entries name.
    for database in ["bank", "shop", "oplog_spool"] {
        source.run_command(database, doc! { "dropDatabase": 1 });
    }
    set_balance(&source, 601);
    assert_rejected();
}

#[test]
fn volume_snapshot_requires_target_is_snapshot() {
    let (source, mut target) = (Server::start_replica_set(&[]), start_empty_target());
    set_balance(&source, 1);
    let spool = capture_during(&source, || {
        source.run_admin_command(doc! { "fsync": 1, "lock": true });
        target.kill();
        fs::remove_dir_all(target.data_directory()).unwrap();
        Process::spawn(
            Command::new("cp")
                .arg("-R")
                .arg(source.data_directory())
                .arg(target.data_directory()),
        )
        .assert_success();
        source.run_admin_command(doc! { "fsyncUnlock": 1 });
        set_balance(&source, 101);
    });
    target.start();
    let members = [doc! { "_id": 0, "host": target.address() }];
    let config = doc! { "_id": "rs0", "version": 2, "members": members.to_vec() };
    crate::process::wait_until(|| {
        target
            .try_admin_command(doc! { "replSetReconfig": &config, "force": true })
            .is_ok()
    });
    target.step_up();

    spool
        .spawn_replay(&target, &["--from-seq", "2"])
        .assert_failure("--target-is-snapshot");
    spool
        .spawn_replay(&target, &["--from-seq", "2", "--target-is-snapshot"])
        .assert_success();
    assert_servers_equal(&source, &target);
}

#[test]
fn target_without_the_restored_dump_is_rejected() {
    let (source, target) = (Server::start_replica_set(&[]), start_empty_target());
    fill_collection(&source, "db.orders", 300, 0);
    let mut end = None;
    let spool = capture_during(&source, || {
        source.run_command(
            "db",
            doc! { "insert": "orders", "documents": [{ "_id": 300 }] },
        );
        end = Some(format_timestamp(source.insert_marker("the dump ends")));
    });
    let options = ["--dump-ended", end.as_ref().unwrap(), "--ns", "db"];
    spool
        .spawn_replay(&target, &options)
        .assert_failure(r#"write to "db.orders", which the target lacks"#);
    assert_eq!(list_databases(&target), [""; 0]);
}

#[test]
fn missing_collection_in_a_later_entry_stops_the_replay() {
    let target = start_empty_target();
    let write = |namespace| build_insert(namespace, doc! { "_id": 1 });
    let spool =
        TestSpool::from_entries([write("gone.a"), write("db.dropped"), write("db.missing")]);
    let options = [
        "--dump-ended",
        &format_timestamp(make_timestamp(5)),
        "--follow",
    ];
    let running = spool.spawn_replay(&target, &options).wait_until_ready();
    spool.append([
        build_command("gone", doc! { "dropDatabase": 1 }),
        build_command("db", doc! { "drop": "dropped" }),
    ]);
    running.assert_failure(r#""db.missing", which the target lacks"#);
    assert_eq!(list_databases(&target), ["oplog_spool"]);

    target.run_command("db", doc! { "create": "missing" });
    let running = spool
        .spawn_replay(&target, &[&options[..], &["--restart"]].concat())
        .wait_until_ready();
    spool.append([write("db.later")]);
    running.assert_failure(r#""db.later", which the target lacks"#);
    assert_eq!(find_ids(&target, "db.missing"), [1]);
}

#[test]
fn filter_that_matches_nothing_is_rejected() {
    let target = start_empty_target();
    fill_collection(&target, "shop.idle", 1, 0);
    let spool = TestSpool::from_entries([
        build_command("shop", doc! { "drop": "system.views" }),
        build_insert("shop.orders", doc! { "_id": 1 }),
    ]);
    for options in [
        &["--ns", "shop.order"][..],
        &["--ns", "shop.orders", "--ns", "shop.order"],
    ] {
        spool
            .spawn_replay(&target, options)
            .assert_failure(r#"--ns "shop.order" matches nothing"#);
    }
    assert_eq!(list_databases(&target), ["shop"]);
    spool
        .spawn_replay(&target, &["--ns", "shop.orders", "--ns", "shop.idle"])
        .assert_success();
}

#[test]
fn follower_does_not_write_to_its_idle_source() {
    let (mut source, spool) = (Server::start_replica_set(&[]), TestSpool::new());
    let limited_uri = source.require_user(spool.temp_dir.path(), TARGET_ROLES);
    let root_uri = source.uri().replace("//", "//root:root@");
    source.run_admin_command(
        doc! { "appendOplogNote": 1, "data": {}, "writeConcern": { "w": "majority" } },
    );
    let _capture = Process::spawn_capture(&spool.dir, &root_uri, &[]).wait_until_ready();
    Process::spawn_replay(&spool.dir, &root_uri, &["--follow"])
        .assert_failure(TARGET_IS_SOURCE_MESSAGE);

    // This user cannot read the no-op, which is the spool's only entry.
    let follower =
        Process::spawn_replay(&spool.dir, &limited_uri, &["--follow"]).wait_until_ready();
    crate::migrate::support::create_index(
        &source,
        "new.sessions",
        "at",
        doc! { "expireAfterSeconds": 60 },
    );
    follower.assert_failure(TARGET_IS_SOURCE_MESSAGE);
    assert!(list_indexes(&source, "new", "sessions")["at"].contains_key("expireAfterSeconds"));
}

#[test]
fn resumed_replay_keeps_the_dump_end() {
    let target = start_empty_target();
    let spool = TestSpool::from_entries([
        build_command("db", doc! { "create": "other" }),
        build_insert("db.missing", doc! { "_id": 1 }),
    ]);
    spool
        .spawn_replay(
            &target,
            &[
                "--dump-ended",
                &format_timestamp(make_timestamp(2)),
                "--to-seq",
                "1",
            ],
        )
        .assert_failure("not yet consistent");
    spool
        .spawn_replay(&target, &[])
        .assert_failure(r#""db.missing", which the target lacks"#);
}
