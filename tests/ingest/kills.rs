//! A child process, killed by SIGKILL while it takes and delivers events.

use std::collections::BTreeMap;
use std::env;
use std::io::{self, BufRead, BufReader, Write};
use std::path::Path;
use std::process::{Command, Stdio};

use fastrand::Rng;
use oplog_spool::ingest::{Delivery, Durable, Ingest, IngestOptions};

use crate::common::*;

/// When these are set, the test is the child.
const CHILD_DIR: &str = "OPLOG_SPOOL_TEST_CHILD_DIR";
const CHILD_LIFE: &str = "OPLOG_SPOOL_TEST_CHILD_LIFE";
const TEST_NAME: &str = "kills::every_confirmed_event_arrives_in_order_with_one_effect";

/// Opens `dir` with a sink that passes on a line for each event.
fn open(dir: &Path, pass_on: impl Fn(String) + Send + Sync + 'static) -> Ingest {
    let sink = move |delivery: &Delivery| {
        for event in delivery.events {
            let (key, body) = (delivery.key(event), str::from_utf8(event.body)?);
            pass_on(format!("delivered {key} {} {body}", event.tenant_id));
        }
        Ok(())
    };
    IngestOptions::new()
        .shards(3)
        .open_with_sink(dir, sink)
        .unwrap()
}

/// One write, so that a kill cannot tear the line. It ends the child if the parent has gone.
fn report(line: String) {
    io::stdout()
        .write_all(format!("\n{line}\n").as_bytes())
        .unwrap();
}

fn work_until_killed(dir: &Path, life: u64) -> ! {
    let (ingest, mut rng) = (open(dir, report), Rng::with_seed(life));
    let mut numbers = life << 32..;
    loop {
        let burst = numbers.by_ref().take(rng.usize(1..40));
        let submit = |number: u64| {
            let receipt = ingest.submit(&format!("t{}", number % 5), number.to_string().as_bytes());
            (number, receipt.unwrap())
        };
        for (number, receipt) in burst.map(submit).collect::<Vec<_>>() {
            let Durable { shard, seq, .. } = receipt.wait().unwrap();
            report(format!(
                "confirmed {}-{shard}-{seq} {number}",
                ingest.instance()
            ));
        }
    }
}

fn run_and_kill(dir: &Path, life: u64) -> Vec<String> {
    let mut child = Command::new(env::current_exe().unwrap())
        .args(["--exact", TEST_NAME, "--nocapture"])
        .env(CHILD_DIR, dir)
        .env(CHILD_LIFE, life.to_string())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let mut output = BufReader::new(child.stdout.take().unwrap())
        .lines()
        .map(Result::unwrap);
    let head_start = Rng::with_seed(!life).usize(..1000);
    let mut lines: Vec<_> = output.by_ref().take(head_start).collect();
    child.kill().unwrap();
    assert_eq!(child.wait().unwrap().code(), None, "it ended by itself");
    lines.extend(output);
    lines
}

#[test]
fn every_confirmed_event_arrives_in_order_with_one_effect() {
    if let (Some(dir), Ok(life)) = (env::var_os(CHILD_DIR), env::var(CHILD_LIFE)) {
        work_until_killed(dir.as_ref(), life.parse().unwrap());
    }
    let scratch = Scratch::new();
    let mut lines: Vec<_> = (0..rounds(20))
        .flat_map(|life| run_and_kill(&scratch.dir, life))
        .collect();
    let (sender, received) = std::sync::mpsc::channel();
    let ingest = open(&scratch.dir, move |line| sender.send(line).unwrap());
    wait_until(|| {
        ingest
            .stats()
            .iter()
            .all(|shard| shard.undelivered_events == 0)
    });
    lines.extend(received.try_iter());

    let (mut confirmed, mut effects, mut newest) = (Vec::new(), BTreeMap::new(), BTreeMap::new());
    for line in &lines {
        match line.split(' ').collect::<Vec<_>>()[..] {
            ["confirmed", key, body] => confirmed.push((key, body)),
            ["delivered", key, tenant_id, body] => match effects.insert(key, body) {
                Some(first) => assert_eq!(first, body, "{key} was given out twice"),
                None => {
                    let number: u64 = body.parse().unwrap();
                    assert!(newest.insert(tenant_id, number) < Some(number), "{line}");
                }
            },
            _ => {}
        }
    }
    assert!(confirmed.len() > 100, "the children did little work");
    for (key, body) in confirmed {
        assert_eq!(effects.get(key), Some(&body), "{key}");
    }
}
