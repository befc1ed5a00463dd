//! Directories that hold several spools, or none.

use std::fs;
use std::path::Path;

use oplog_spool::ingest::IngestOptions;
use oplog_spool::persister::Persister;

use crate::common::*;
use crate::support::{Run, command};

const ALL: [&str; 8] = [
    "stat",
    "verify",
    "dump",
    "export",
    "repair",
    "repair --apply",
    "advance --through-seq 1",
    "delete --force",
];

/// An ingest directory of three shards and one event.
fn ingest() -> Scratch {
    let scratch = Scratch::new();
    let ingest = IngestOptions::new().shards(3).open(&scratch.dir).unwrap();
    let receipt = ingest.submit("acme", b"event").unwrap();
    receipt.wait_timeout(TEST_TIMEOUT).unwrap().unwrap();
    scratch
}

#[test]
fn stat_covers_each_shard() {
    let stat = ingest().run("stat --json").quiet().json();
    let shards = stat.as_array().unwrap();
    let depths = shards.iter().map(|shard| shard["depth"].as_u64().unwrap());
    assert_eq!((shards.len(), depths.sum()), (3, 1u64));
}

#[test]
fn verify_names_a_missing_shard_and_checks_the_others() {
    let scratch = ingest();
    fs::remove_dir_all(scratch.dir.join("shard-001")).unwrap();
    let run = scratch
        .run("verify --json")
        .exits(1)
        .says("shard-001")
        .says("1 of 3");
    assert_eq!(run.json()[2]["sound"], true);
}

#[test]
fn dump_of_an_ingest_directory_names_a_spool_to_choose() {
    ingest().run("dump").exits(1).says("shard-000");
}

#[test]
fn a_log_directory_stands_for_each_replica_sets_spool() {
    let scratch = Scratch::new();
    for (name, count) in [("rs0", 3), ("rs1", 5)] {
        let persister = Persister::open(&scratch.dir, name).unwrap();
        persister.inject_batch(&records(1..count + 1)).unwrap();
        persister.close().unwrap();
    }
    let stat = scratch.run("stat --json").quiet().json();
    assert_eq!([&stat[0]["depth"], &stat[1]["depth"]], [3, 5]);
    scratch.run("verify").quiet().prints("rs0").prints("rs1");
}

#[test]
fn a_persister_goes_on_after_an_advance() {
    let scratch = Scratch::new();
    let persister = Persister::open(&scratch.dir, "rs0").unwrap();
    persister.inject_batch(&records(1..6)).unwrap();
    persister.close().unwrap();
    let mut advance = command(Path::new("."), "advance --through-seq 2");
    Run::of(advance.current_dir(scratch.dir.join("spool/diskqueue-rs0"))).exits(0);
    let status = Persister::open(&scratch.dir, "rs0").unwrap().status();
    assert_eq!(status.spool_read_seq, 3);
}

#[test]
fn no_command_creates_a_missing_spool() {
    let scratch = Scratch::new();
    for line in ALL {
        scratch.run(line).exits(1).says("there is no spool");
        assert!(!scratch.dir.exists(), "`{line}` created it");
    }
}

#[test]
fn other_programs_queues_are_refused_untouched() {
    for (name, what) in [("pebble", "Pebble"), ("nsq-diskqueue", "go-diskqueue")] {
        let scratch = Scratch::copy_of(&data_path("legacy").join(name));
        for line in ALL {
            scratch.look(line).exits(1).says(what);
        }
    }
}

#[test]
fn a_file_that_is_named_like_ours_does_not_make_a_spool() {
    for name in ["meta", "cursor", "notes.txt"] {
        let scratch = Scratch::new();
        fs::create_dir(&scratch.dir).unwrap();
        fs::write(scratch.dir.join(name), "someone else's").unwrap();
        for line in ALL {
            println!("{line} beside {name}");
            scratch.look(line).exits(1);
        }
    }
}
