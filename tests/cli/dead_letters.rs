//! `dead-letters`, on directories that are in use.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::thread;

use oplog_spool::bson::doc;
use oplog_spool::ingest::{Delivery, EventError, IngestOptions};
use oplog_spool::{PermanentError, Spool};
use serde_json::{Value, json};

use crate::common::*;
use crate::support::*;

fn run_action(scratch: &Scratch, action: &str, options: &str) -> Run {
    Run::of(
        program()
            .args(["dead-letters", action])
            .arg(&scratch.dir)
            .args(options.split_whitespace()),
    )
}

fn list_letters(scratch: &Scratch, options: &str) -> Vec<Value> {
    let run = run_action(scratch, "list", options).quiet();
    run.text()
        .lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect()
}

#[test]
fn workers_letters_are_listed_resubmitted_and_purged() {
    let scratch = Scratch::new();
    let spool = Spool::open(&scratch.dir).unwrap();
    let (worker, is_broken) = (
        spool.worker("mailer").unwrap(),
        Arc::new(AtomicBool::new(true)),
    );
    let (runner, rejects) = (worker.clone(), is_broken.clone());
    let run = thread::spawn(move || {
        runner.run(|_| match rejects.load(SeqCst) {
            true => Err(PermanentError::new("no such \u{1b}[31m mailbox")),
            false => Ok(()),
        })
    });
    spool.put_bytes(b"hello").unwrap();
    spool.put_value(&doc! { "to": "ada" }).unwrap();
    spool.put_bytes(b"\xff").unwrap();
    assert!(worker.wait_until_idle(TEST_TIMEOUT));

    assert!(!run_action(&scratch, "list", "").stdout.contains(&0x1b));
    let mut letters = list_letters(&scratch, "--worker mailer");
    letters[0]
        .as_object_mut()
        .unwrap()
        .remove("set_aside_at")
        .unwrap();
    let reason = "no such \u{1b}[31m mailbox";
    assert_eq!(
        letters[0],
        json!({ "worker": "mailer", "seq": 1, "payload": "hello", "reason": reason, "attempts": 1 })
    );
    assert_eq!(letters[1]["record"], json!({ "to": "ada" }));
    assert_eq!(letters[2]["payload"]["$binary"]["base64"], "/w==");

    for (options, message) in [
        ("--worker other", "has no worker \"other\""),
        ("--seq 1,9", "sequence numbers {9}"),
        ("--tenant acme", "are for an ingest directory"),
    ] {
        run_action(&scratch, "purge", options)
            .exits(1)
            .says(message);
    }
    is_broken.store(false, SeqCst);
    run_action(&scratch, "purge", "--seq 2")
        .exits(0)
        .says("purged 1 dead letter\n");
    run_action(&scratch, "resubmit", "")
        .exits(0)
        .says("resubmitted 2 dead letters");
    assert!(worker.wait_until_idle(TEST_TIMEOUT));
    assert_eq!(
        (worker.stats().successes, list_letters(&scratch, "").len()),
        (2, 0)
    );
    spool.close().unwrap();
    run.join().unwrap().unwrap();
}

#[test]
fn ingests_letters_are_selected_by_tenant() {
    let scratch = Scratch::new();
    run_action(&scratch, "list", "")
        .exits(1)
        .says("there is no spool");
    let reject_first =
        |delivery: &Delivery<'_>| Err(EventError::reject(&delivery.events[0], "rejected").into());
    let ingest = IngestOptions::new()
        .open_with_sink(&scratch.dir, reject_first)
        .unwrap();
    for tenant_id in ["a", "b", "a"] {
        ingest.submit(tenant_id, b"body").unwrap();
    }
    assert!(ingest.wait_delivered(TEST_TIMEOUT));
    run_action(&scratch, "purge", "--seq 1")
        .exits(1)
        .says("--seq needs --shard");
    run_action(&scratch, "purge", "--shard 8")
        .exits(1)
        .says("there is no shard 8");
    run_action(&scratch, "purge", "--tenant b")
        .exits(0)
        .says("purged 1 ");
    run_action(&scratch, "resubmit", "--shard 4 --seq 1")
        .exits(0)
        .says("resubmitted 1 ");
    assert!(ingest.wait_delivered(TEST_TIMEOUT));
    let seqs = list_letters(&scratch, "")
        .into_iter()
        .map(|letter| letter["seq"].clone());
    assert_eq!(Vec::from_iter(seqs), [2, 3]);
}
