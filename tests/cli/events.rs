//! `events`.

use std::io::{BufRead, BufReader};
use std::process::Stdio;
use std::sync::mpsc;
use std::time::Duration;

use oplog_spool::bson::spec::BinarySubtype;
use oplog_spool::bson::{Binary, DateTime, doc};
use oplog_spool::ingest::{Delivery, EventError, Ingest, IngestOptions};
use oplog_spool::{Options, Spool};
use serde_json::{Value, json};

use crate::common::*;
use crate::support::{Run, command};

fn field(run: &Run, key: &str) -> Vec<Value> {
    let parse = |line| serde_json::from_str::<Value>(line).unwrap()[key].take();
    run.text().lines().map(parse).collect()
}

fn commit(ingest: &Ingest, tenant: &str, body: &[u8]) {
    ingest.submit(tenant, body).unwrap().wait().unwrap();
}

#[test]
fn a_live_directory_gives_its_retained_events_under_the_sinks_keys() {
    let (scratch, (sender, keys)) = (Scratch::new(), mpsc::channel());
    let sink = move |delivery: &Delivery| {
        for event in delivery.events {
            if event.body == b"poison" {
                return Err(EventError::reject(event, "too \x1b[2Jbad").into());
            }
            sender.send(delivery.key(event))?;
        }
        Ok(())
    };
    let options = IngestOptions::new().spool(Options::new().retain_for(Duration::MAX));
    let ingest = options.open_with_sink(&scratch.dir, sink).unwrap();
    for body in [&b"text \x1b\xc2\x9b"[..], b"\xff", b"poison"] {
        commit(&ingest, "a", body);
    }
    assert!(ingest.wait_delivered(TEST_TIMEOUT));
    commit(&ingest, "b", b"another tenant's");

    let run = scratch.run("events --tenant a").quiet();
    let binary = json!({ "$binary": { "base64": "/w==", "subType": "00" } });
    assert_eq!(
        field(&run, "body"),
        [json!("text \x1b\u{9b}"), binary, json!("poison")]
    );
    assert_eq!(field(&run, "key")[..2], Vec::from_iter(keys.iter().take(2)));
    assert!(!run.text().contains(['\x1b', '\u{9b}']));
    assert_eq!(
        field(&scratch.run("events").quiet(), "tenant"),
        ["a", "a", "a", "b"]
    );

    let dead = scratch.run("events --dead-letters").quiet();
    assert_eq!(field(&dead, "key"), field(&run, "key")[2..]);
    assert_eq!(field(&dead, "reason"), ["too \x1b[2Jbad"]);
    assert_eq!(
        scratch
            .run("events --dead-letters --tenant b")
            .quiet()
            .text(),
        ""
    );
    scratch.run("verify").exits(0).prints("dead-letters-004");
}

#[test]
fn a_time_range_is_complete_though_the_clock_stepped_back() {
    let scratch = Scratch::new();
    drop(IngestOptions::new().shards(1).open(&scratch.dir).unwrap());
    let spool = Spool::open(scratch.dir.join("shard-000")).unwrap();
    for (seq, millis) in (1_i64..).zip([10_000, 20_999, 30_000, 9_999, 15_000, 21_000]) {
        let (subtype, bytes) = (BinarySubtype::Generic, Vec::new());
        let (time, body) = (DateTime::from_millis(millis), Binary { subtype, bytes });
        let event =
            doc! { "seq": seq, "batch_id": seq, "time": time, "tenant_id": "a", "body": body };
        spool.put_value(&event).unwrap();
    }
    let run = scratch.run("events --since 1970-01-01T00:00:10Z --until 1970-01-01T01:00:20+01:00");
    assert_eq!(field(&run, "seq"), [1, 2, 5]);
    assert_eq!(field(&run, "time")[0], "1970-01-01T00:00:10.000Z");
    scratch
        .run("events --since yesterday")
        .exits(2)
        .says("a zone");

    spool.advance(2).unwrap();
    scratch.run("events").exits(0).says("no longer holds them");
    Scratch::closed(1)
        .run("events")
        .exits(1)
        .says("not an ingest directory");
}

#[test]
fn following_gives_each_shards_new_events() {
    let scratch = Scratch::new();
    let ingest = Ingest::open(&scratch.dir).unwrap();
    commit(&ingest, "a", b"before");
    let mut follower = command(&scratch.dir, "events --follow");
    let mut follower = follower.stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(follower.stdout.take().unwrap()).lines();
    assert!(lines.next().unwrap().unwrap().contains("before"));
    for tenant in ["b", "a"] {
        commit(&ingest, tenant, b"later");
        assert!(
            lines
                .next()
                .unwrap()
                .unwrap()
                .contains(&format!(r#""tenant":"{tenant}""#))
        );
    }
    follower.kill().unwrap();
    follower.wait().unwrap();
}

#[test]
fn damage_in_a_retained_segment_is_reported_and_the_other_events_are_printed() {
    let scratch = Scratch::new();
    let spool_options = Options::new().segment_size(1000).retain_for(Duration::MAX);
    let options = IngestOptions::new().spool(spool_options);
    let ingest = options
        .open_with_sink(&scratch.dir, |_: &Delivery| Ok(()))
        .unwrap();
    for tenant in ["a", "b"].repeat(30) {
        commit(&ingest, tenant, b"body");
    }
    assert!(ingest.wait_delivered(TEST_TIMEOUT));
    drop(ingest);
    let shard_files = files(&scratch.dir)
        .into_iter()
        .filter(|path| path.is_dir())
        .flat_map(|dir| files(&dir));
    let mut segments = shard_files.filter(|path| path.extension().is_some_and(|end| end == "seg"));
    flip_bit(&segments.next().unwrap(), frame_offset(0) + 30);

    let run = scratch
        .run("events")
        .exits(1)
        .says("is corrupt")
        .says("record 1 is");
    assert_eq!(field(&run, "seq").len(), 59);
    scratch
        .run("verify")
        .exits(1)
        .prints("retained record 1 lost");
    scratch
        .run("repair --apply")
        .exits(0)
        .says("only retained records were lost");
    scratch.run("verify").exits(0);
    let run = scratch.run("events").exits(1).says("record 1 lost");
    assert_eq!(field(&run, "seq").len(), 59);
}

#[test]
fn the_wrong_kind_of_directory_gets_the_right_command() {
    Scratch::closed(1)
        .run("events")
        .exits(1)
        .says("`oplog-spool dump`");
    let scratch = Scratch::new();
    drop(Ingest::open(&scratch.dir).unwrap());
    for subcommand in ["dump", "export"] {
        let run = scratch
            .run(subcommand)
            .exits(1)
            .says("`oplog-spool events`");
        assert!(!run.stderr.contains("new or empty directory"));
    }
    Run::of(&mut command(&scratch.dir.join("shard-000"), "events"))
        .exits(1)
        .says("is a shard");
}
