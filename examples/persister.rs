//! A migration in miniature, with a made-up oplog in place of a server.
//!
//! Run it with `cargo run --example persister`.

use std::thread;
use std::time::Duration;

use oplog_spool::bson::{Timestamp, rawdoc};
use oplog_spool::persister::Persister;
use oplog_spool::{BoxError, Result};

/// The source's oplog has one entry for each second up to this one.
const LAST_SECOND: u32 = 500;
const TIMEOUT: Duration = Duration::from_secs(10);

fn main() -> Result<(), BoxError> {
    let log_dir = tempfile::tempdir()?;
    let persister = Persister::open(&log_dir, "rs0")?;

    // The oplog's start must be on the disk before the copy begins.
    if persister.resume()?.is_none() {
        persister.inject(&entry(1))?;
        persister.sync()?;
    }

    let fetcher = thread::spawn({
        let persister = persister.clone();
        move || fetch(&persister)
    });
    if !persister.copy_finished()? {
        println!("copying: {}", persister.stage());
        thread::sleep(Duration::from_millis(200));
        persister.start_disk_apply()?;
    }
    apply(&persister)?;
    fetcher.join().expect("the fetcher panicked")?;

    println!("{}", persister.checkpoint()?.to_document());
    Ok(persister.close()?)
}

fn entry(second: u32) -> Vec<u8> {
    let ts = Timestamp {
        time: second,
        increment: 1,
    };
    rawdoc! { "op": "i", "ns": "shop.orders", "o": { "_id": i64::from(second) }, "ts": ts }
        .into_bytes()
}

/// Tails the oplog, in every stage, from just after the last entry that is kept.
fn fetch(persister: &Persister) -> Result<()> {
    let kept = persister.resume()?.map_or(0, |last| last.ts.time);
    for second in kept + 1..=LAST_SECOND {
        persister.inject_batch_timeout(&[entry(second)], TIMEOUT)?;
        thread::sleep(Duration::from_millis(1));
    }
    Ok(())
}

fn apply(persister: &Persister) -> Result<()> {
    let (mut applied, mut shown) = (0, None);
    while applied < LAST_SECOND {
        let entries = persister.pull(100, TIMEOUT)?;
        // Write `entries.iter()` to the target here. Acknowledge only once it has confirmed them.
        if let Some(ts) = entries.ack_ts() {
            persister.acknowledge(ts)?;
            applied = ts.time;
        }
        let stage = persister.stage();
        if shown.replace(stage) != Some(stage) {
            println!("applied up to {applied}: {stage}");
        }
    }
    Ok(())
}
