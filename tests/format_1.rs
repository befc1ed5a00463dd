//! Directories that version 0.1.0 wrote, which every later version must open whole.
//! `tests/data/README.md` says what each one holds.

#[macro_use]
mod common;

use std::fs;
use std::ops::Range;
use std::path::Path;
use std::sync::mpsc;
use std::time::Duration;

use oplog_spool::bson::{Timestamp, rawdoc};
use oplog_spool::ingest::{Delivery, IngestOptions};
use oplog_spool::persister::{Persister, Stage};
use oplog_spool::{Error, OpTime, Spool, inspect};

use crate::common::{Scratch, TEST_TIMEOUT, data_path, files, unread};

/// The `ts` of entry `seq`.
fn ts(seq: u64) -> Timestamp {
    Timestamp {
        time: 1_700_000_000 + seq as u32,
        increment: 7,
    }
}

/// What was stored as record `seq`. Like the files, this never changes.
fn entry(seq: u64) -> Vec<u8> {
    let order = rawdoc! { "_id": seq as i64, "note": "spooled ".repeat(seq as usize % 16) };
    rawdoc! { "op": "i", "ns": "shop.orders", "o": order, "ts": ts(seq), "t": 3_i64 }.into_bytes()
}

fn entries(seqs: Range<u64>) -> Vec<Vec<u8>> {
    seqs.map(entry).collect()
}

fn copy_tree(from: &Path, to: &Path) {
    fs::create_dir(to).unwrap();
    for path in files(from) {
        let copy = to.join(path.file_name().unwrap());
        if path.is_dir() {
            copy_tree(&path, &copy);
        } else {
            fs::write(copy, fs::read(path).unwrap()).unwrap();
        }
    }
}

/// A copy of a frozen directory, in whose spools `verify` finds no damage.
fn thaw(name: &str) -> Scratch {
    let copy = Scratch::new();
    copy_tree(&data_path("format-1").join(name), &copy.dir);
    for spool in inspect::find_spools(&copy.dir).unwrap() {
        assert_eq!(inspect::verify(spool, |_| ()).unwrap().damage, []);
    }
    copy
}

/// Requires that the unread records are `seqs`, and that one more joins them across a reopening.
#[track_caller]
fn assert_goes_on(spool: Spool, seqs: Range<u64>) {
    assert_eq!(spool.stats().read_seq, seqs.start);
    assert_eq!(spool.last_write_data().unwrap(), Some(entry(seqs.end - 1)));
    assert_eq!(spool.last_write_ts().unwrap(), Some(ts(seqs.end - 1)));
    assert_eq!(unread(&spool), entries(seqs.clone()));

    assert_eq!(spool.put(&entry(seqs.end)).unwrap(), seqs.end);
    spool.close().unwrap();
    let reopened = Spool::open(spool.dir()).unwrap();
    assert_eq!(unread(&reopened), entries(seqs.start..seqs.end + 1));
}

#[test]
fn a_plain_spool_has_its_records_on_both_sides_of_a_hole() {
    let copy = thaw("plain");
    let spool = Spool::open(&copy.dir).unwrap();
    for seq in 33..56 {
        let batch = spool.read_batch(1).unwrap();
        let record = batch.first().unwrap();
        assert_eq!((record.seq(), record.bytes()), (seq, &entry(seq)[..]));
        spool.advance(1).unwrap();
    }
    assert_matches!(spool.read_batch(1), Err(Error::Gap { seqs, .. }) if *seqs == (56..58));
    spool.advance_to(58).unwrap();
    assert_goes_on(spool, 58..101);
}

#[test]
fn a_killed_spool_keeps_its_unsynced_batches_and_cuts_the_torn_one() {
    let copy = thaw("killed");
    let spool = Spool::open(&copy.dir).unwrap();
    let recovery = spool.recovery();
    assert!(!recovery.closed_cleanly);
    assert!(recovery.torn_tail.is_some());
    assert_eq!(recovery.adopted_records, 11);
    assert_goes_on(spool, 12..42);
}

#[test]
fn a_compressed_spool_resumes_inside_a_block() {
    let copy = thaw("compressed");
    let spool = Spool::open(&copy.dir).unwrap();
    assert!(spool.recovery().closed_cleanly);
    assert_goes_on(spool, 18..301);
}

#[test]
fn an_ingest_directory_delivers_its_unconfirmed_events_under_their_keys() {
    const INSTANCE: &str = "7652954248124d7aa4ff8f66771420f6";
    const SUBMITTED_SECOND: i64 = 1_798_892_968;

    let copy = thaw("ingest");
    let (sender, delivered) = mpsc::channel();
    let sink = move |delivery: &Delivery| {
        for event in delivery.events {
            let second = event.time.timestamp_millis() / 1000;
            let contents = (event.tenant_id.to_owned(), event.body.to_vec());
            sender.send((delivery.key(event), event.batch_id, second, contents))?;
        }
        Ok(())
    };
    let ingest = IngestOptions::new()
        .open_with_sink(&copy.dir, sink)
        .unwrap();

    let mut expected = Vec::new();
    for (shard, tenant, unconfirmed) in [(0, "a", 5..13), (1, "b", 1..13)] {
        expected.extend(unconfirmed.map(|seq: u64| {
            let key = format!("{INSTANCE}-{shard}-{seq}");
            let body = format!("event {seq} of {tenant}").into_bytes();
            let batch_id = seq - (seq - 1) % 4;
            (key, batch_id, SUBMITTED_SECOND, (tenant.to_owned(), body))
        }));
    }
    let receive = |_| delivered.recv_timeout(TEST_TIMEOUT).unwrap();
    let mut events: Vec<_> = expected.iter().map(receive).collect();
    events.sort_by_key(|(.., (tenant, _))| tenant.clone());
    assert_eq!(events, expected);

    for (shard, tenant) in [(0, "a"), (1, "b")] {
        let durable = ingest.submit(tenant, b"").unwrap().wait().unwrap();
        assert_eq!((durable.shard, durable.seq), (shard, 13));
    }
}

#[test]
fn a_persister_resumes_after_its_checkpoint() {
    let time = |seq| OpTime {
        ts: ts(seq),
        term: Some(3),
    };
    let copy = thaw("persister");
    let persister = Persister::open(&copy.dir, "rs0").unwrap();
    let checkpoint = persister.checkpoint().unwrap();
    assert_eq!(checkpoint.ckpt, Some(time(15)));
    assert_eq!(checkpoint.oplog_disk_queue.unwrap(), "diskqueue-rs0");
    assert_eq!(checkpoint.oplog_disk_queue_apply_finish_ts, None);
    assert_eq!(checkpoint.stage, Stage::StoreDiskApply);
    assert_eq!(persister.resume().unwrap(), Some(time(40)));

    let mut replayed = Vec::new();
    while persister.stage() == Stage::StoreDiskApply {
        for entry in &persister.pull(100, Duration::ZERO).unwrap() {
            replayed.push(entry.to_vec());
        }
    }
    assert_eq!(replayed, entries(16..41));
    persister.acknowledge(ts(40)).unwrap();
    assert_eq!(persister.checkpoint().unwrap().oplog_disk_queue, None);
}

#[test]
fn a_persister_that_was_advanced_by_hand_goes_on_from_there() {
    let copy = thaw("persister");
    let spool = Spool::open(copy.dir.join("spool/diskqueue-rs0")).unwrap();
    spool.advance_to(20).and_then(|()| spool.close()).unwrap();
    let persister = Persister::open(&copy.dir, "rs0").unwrap();
    let first = persister.pull(1, Duration::ZERO).unwrap();
    assert!(first.iter().eq([&entry(20)[..]]));
}

#[test]
fn an_ingest_directory_whose_shards_were_swapped_is_refused() {
    let copy = thaw("ingest");
    for (from, to) in [("000", "old"), ("001", "000"), ("old", "001")] {
        let [from, to] = [from, to].map(|name| copy.dir.join(format!("shard-{name}")));
        fs::rename(from, to).unwrap();
    }
    let error = IngestOptions::new().open(&copy.dir).unwrap_err();
    assert!(error.to_string().contains("own folder"), "{error}");
}
