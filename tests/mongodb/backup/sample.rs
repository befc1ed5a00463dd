//! The frozen sample of backup format 1, which every later version must restore.

use std::fs;
use std::path::{Path, PathBuf};

use oplog_spool::bson::{DateTime, doc};

use super::s3_server::S3Server;
use super::support::*;
use crate::replay::workload::Workload;

fn locate_sample(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("tests/data/backup-1")
        .join(name)
}

/// `states.json` has what the source held at several times, by timestamp.
fn assert_restores_sample(backup: &TestBackup, target: &Server) {
    backup.spawn_verify().assert_exit(0, "sound: 2 snapshots");
    let states: Vec<(String, _)> =
        serde_json::from_slice(&fs::read(locate_sample("states.json")).unwrap()).unwrap();
    assert_eq!(states.len(), 2);
    for (ts, contents) in states {
        let ts = *oplog_spool::parse_ts(&ts).unwrap().start();
        backup.assert_restores(target, &RecordedState { ts, contents });
    }
}

#[test]
fn directory_of_format_1_is_restored() {
    let (backup, target) = (TestBackup::new(String::new()), start_default_target());
    copy_directory(&locate_sample("directory"), &backup.dir);
    assert_restores_sample(&backup, &target);
    backup
        .spawn_restore(&target, &["--users", "--rename", "shop=copy"])
        .assert_exit(0, "users and roles: 1");
}

pub fn assert_restores_uploaded_sample(s3: &S3Server, target: &Server) {
    let (root, mut backup) = (locate_sample("bucket"), TestBackup::new(String::new()));
    let mut paths = vec![root.clone()];
    while let Some(path) = paths.pop() {
        match fs::read_dir(&path) {
            Ok(entries) => paths.extend(entries.map(|it| it.unwrap().path())),
            Err(_) => {
                let key = Path::new("sample").join(path.strip_prefix(&root).unwrap());
                s3.put_object(key.to_str().unwrap(), fs::read(&path).unwrap());
            }
        }
    }
    (backup.location, backup.variables) = ("s3://bucket/sample".into(), s3.list_variables());
    assert_restores_sample(&backup, target);
}

#[test]
#[ignore = "it writes the sample of a new format version"]
fn write_sample() {
    fs::create_dir(locate_sample("")).expect("a frozen sample is never replaced");
    let (source, s3) = (Server::start_replica_set(&[]), S3Server::start());
    let mut backup = TestBackup::new(source.uri());
    backup.variables = s3.list_variables();
    let mut workload = Workload::start(&source, 1);
    source.run_command(
        "shop",
        doc! { "createUser": "app", "pwd": "secret", "roles": ["read"] },
    );
    insert_documents(&source, "shop.sessions", [doc! { "at": DateTime::MAX }]);
    create_index(
        &source,
        "shop.sessions",
        "at",
        doc! { "expireAfterSeconds": 60 },
    );
    let options = [
        "--users",
        "--exclude-ns",
        "logs",
        "--upload",
        "s3://bucket/sample",
        "--upload-every",
        "1s",
        "--snapshot-every",
        "8s",
    ];
    (0..60).for_each(|_| workload.step());
    let (running, mut states) = (backup.start_until_restorable(&options), Vec::new());
    for count in 1..=2 {
        wait_until(|| backup.list_snapshots().len() == count);
        (0..60).for_each(|_| workload.step());
        let state = RecordedState::read(&source);
        states.push((state.format_ts(), state.contents));
    }
    backup.location = "s3://bucket/sample".into();
    backup.wait_until_current(&source);
    running.send_signal("TERM").assert_success();
    copy_directory(&backup.dir, &locate_sample("directory"));
    for key in s3.list_keys("sample") {
        let path = locate_sample(&key.replacen("sample", "bucket", 1));
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, s3.get_object(&key)).unwrap();
    }
    fs::write(
        locate_sample("states.json"),
        serde_json::to_string_pretty(&states).unwrap(),
    )
    .unwrap();
}
