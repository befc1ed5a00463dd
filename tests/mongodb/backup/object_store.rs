//! `--upload`, and restoring from object storage alone.

use std::fs;

use oplog_spool::bson::{Document, doc};

use super::s3_server::S3Server;
use super::sample::assert_restores_uploaded_sample;
use super::support::*;
use crate::process::Process;

const URL: &str = "s3://bucket/daily/shop";
const OPTIONS: &[&str] = &[
    "--upload",
    URL,
    "--upload-every",
    "1s",
    "--snapshot-every",
    "2s",
    "--keep",
    "4s",
];

fn assert_alert_series_are_finite(running: &mut Process) {
    let page = include_str!("../../../docs/metrics.md");
    let rules = page.split_once("- name: oplog-spool-backup").unwrap().1;
    let words = rules.split_once("```").unwrap().0.split_whitespace();
    let series = Vec::from_iter(words.filter(|word| word.starts_with("spool_")));
    assert!(!series.is_empty());
    wait_until(|| {
        series
            .iter()
            .all(|name| running.get_metric(name).is_finite())
    });
}

#[test]
fn copy_survives_kills_and_an_outage_and_has_one_writer() {
    let (source, target, mut s3) = (
        Server::start_replica_set(&[]),
        start_default_target(),
        S3Server::start(),
    );
    fill_collection(&source, "shop.orders", 10_000, 500);
    let mut backup = TestBackup::new(source.uri());
    backup.variables = s3.list_variables();
    let write = || {
        update_documents(
            &source,
            "shop.orders",
            doc! { "n": { "$lt": 50 } },
            doc! { "$inc": { "visits": 1 } },
        )
    };
    for millis in [0, 300, 1100] {
        let _killed = backup.start(OPTIONS).wait_until_ready();
        write();
        std::thread::sleep(std::time::Duration::from_millis(millis));
    }
    let mut running =
        backup.start_until_restorable(&[OPTIONS, &["--listen", "127.0.0.1:0"]].concat());
    wait_until(|| backup.read_listing()["upload"]["restorable"][0].is_object());
    assert_alert_series_are_finite(&mut running);
    let outdated = backup.temp_dir.path().join("outdated");

    // The backup goes on through an outage, and deletes nothing.
    s3.send_signal("STOP");
    let wait_for_new_snapshot = || {
        let newest = backup.list_snapshots().pop();
        wait_until(|| backup.list_snapshots().pop() != newest);
    };
    wait_for_new_snapshot();
    let oldest = backup.list_snapshots().remove(0);
    running.wait_for_output("the upload failed");
    (0..3).for_each(|_| wait_for_new_snapshot());
    write();
    backup.wait_until_current(&source);
    let listing = backup.read_listing();
    assert!(
        listing["upload"]["restorable"][0]["to"].as_str() < listing["restorable"][0]["to"].as_str()
    );
    assert_eq!(backup.list_snapshots()[0], oldest);
    running.send_signal("TERM").assert_success();
    copy_directory(&backup.dir, &outdated);
    s3.send_signal("CONT");
    let running = backup.start(OPTIONS);
    backup.location = URL.into();
    write();
    wait_until(|| {
        append_note(&source);
        !s3.list_keys("daily/shop/snapshots")
            .iter()
            .any(|key| key.contains(&oldest))
    });

    s3.delete_object("daily/shop/backup");
    wait_until(|| {
        s3.list_keys("daily/shop")
            .contains(&"daily/shop/backup".into())
    });
    backup.wait_until_current(&source);

    let other = backup.spawn("backup", &backup.temp_dir.path().join("other"), OPTIONS);
    other.assert_permanent_failure("holds another backup");
    backup
        .spawn("backup", &outdated, OPTIONS)
        .assert_permanent_failure("must be an old copy");
    write();
    let state = RecordedState::read(&source);
    backup.wait_until_current(&source);
    drop(running);

    // A current copy of the directory takes over, and the original stops.
    let read_uploader = || {
        let index = Document::from_reader(&s3.get_object("daily/shop/backup")[..]);
        index.unwrap().remove("uploader").unwrap()
    };
    let take_over = |dir| {
        let previous = read_uploader();
        let running = backup.spawn("backup", dir, &["--upload", URL, "--upload-every", "1s"]);
        wait_until(|| read_uploader() != previous);
        running
    };
    let copy = backup.temp_dir.path().join("copy");
    let original = take_over(&backup.dir).send_signal("STOP");
    copy_directory(&backup.dir, &copy);
    let successor = take_over(&copy);
    original
        .send_signal("CONT")
        .assert_permanent_failure("taken over by another process");
    drop(successor);

    fs::remove_dir_all(&backup.dir).unwrap();
    backup.spawn_verify().assert_exit(0, "sound:");
    drop_databases([&target]);
    backup.spawn_restore(&target, &[]).assert_success();
    state.assert_matches(&target);

    drop_databases([&target]);
    let chunk = s3.list_keys("daily/shop/oplog").into_iter().min().unwrap();
    s3.put_object(&chunk, b"damaged".into());
    backup
        .spawn_verify()
        .assert_failure(&format!("{chunk}\" is damaged"));
    s3.delete_object(&chunk);
    backup
        .spawn_verify()
        .assert_failure("lacks the file that has record");
    backup
        .variables
        .push(("AWS_SECRET_ACCESS_KEY", "wrong".into()));
    backup.start(OPTIONS).assert_permanent_failure("403");
    assert_restores_uploaded_sample(&s3, &target);
}
