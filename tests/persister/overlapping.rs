//! Transactions that overlap, so that there is never a moment with none open.

use std::collections::BTreeMap;
use std::time::Duration;

use fastrand::Rng;
use oplog_spool::bson::{RawDocument, rawdoc};
use oplog_spool::persister::{Persister, PersisterOptions};
use oplog_spool::{Error, OpTime};

use crate::common::*;
use crate::host::*;

/// Entries 1 to `count`. From the first to the last, some session has a transaction open.
fn busy_oplog(rng: &mut Rng, count: u64) -> Vec<Vec<u8>> {
    let mut open = Vec::new();
    let mut oplog = Vec::new();
    for seq in 1..=count {
        let session = rng.i32(0..4);
        let (op, o) = if seq > 1 && rng.u8(..3) == 0 {
            ("i", rawdoc! {})
        } else if !open.contains(&session) {
            open.push(session);
            ("c", rawdoc! { "applyOps": [], "partialTxn": true })
        } else if open.len() == 1 || rng.u8(..3) == 0 {
            ("c", rawdoc! { "applyOps": [], "prepare": true })
        } else {
            open.retain(|&other| other != session);
            ("c", rawdoc! { "commitTransaction": 1 })
        };
        let entry = rawdoc! { "lsid": { "id": session }, "op": op, "o": o, "ts": ts(seq) };
        oplog.push(entry.into_bytes());
    }
    oplog
}

fn seq_of(entry: &[u8]) -> u64 {
    OpTime::of(entry).unwrap().ts.time.into()
}

/// A consumer that holds each transaction until its commit.
#[derive(Default)]
struct Target {
    held: BTreeMap<i32, Vec<u64>>,
    applied: Vec<Vec<u64>>,
}

impl Target {
    fn take(&mut self, bytes: &[u8]) {
        let entry = RawDocument::from_bytes(bytes).unwrap();
        if entry.get_str("op").unwrap() == "i" {
            return self.applied.push(vec![seq_of(bytes)]);
        }
        let session = entry.get_document("lsid").unwrap().get_i32("id").unwrap();
        self.held.entry(session).or_default().push(seq_of(bytes));
        if entry
            .get_document("o")
            .unwrap()
            .get_i32("commitTransaction")
            .is_ok()
        {
            self.applied.extend(self.held.remove(&session));
        }
    }
}

/// Injects up to `count` more entries, and says whether there were any.
fn fetch(persister: &Persister, oplog: &[Vec<u8>], count: usize) -> bool {
    let fetched = resume_ts(persister).map_or(0, |ts| ts.time as usize);
    let entries = &oplog[fetched..oplog.len().min(fetched + count)];
    persister.inject_batch(entries).unwrap();
    !entries.is_empty()
}

#[test]
fn acknowledgements_go_on_and_free_the_spool() {
    let (_scratch, persister) = Scratch::applying(0);
    fetch(&persister, &busy_oplog(&mut Rng::with_seed(1), 2000), 2000);
    for end in (200..=2000).step_by(200) {
        let entries = persister.pull(200, Duration::ZERO).unwrap();
        assert_eq!(entries.ack_ts(), Some(ts(end)));
        persister.acknowledge(ts(end)).unwrap();
        let checkpoint = persister.checkpoint().unwrap();
        assert_eq!(checkpoint.applied, Some(ts(end)));
        let read_seq = persister.status().spool_read_seq;
        assert_eq!(checkpoint.ckpt.unwrap().ts, ts(read_seq - 1));
        assert!((end - 100..=end).contains(&read_seq), "{read_seq} at {end}");
    }
}

/// A restart takes the target back to its last acknowledgement, so anything that comes twice
/// or in part shows.
#[test]
fn restarts_deliver_each_open_transaction_whole_and_nothing_that_is_applied() {
    for seed in 0..rounds(24) {
        let mut rng = Rng::with_seed(seed);
        let oplog = busy_oplog(&mut rng, 200);
        let mut expected = Target::default();
        oplog.iter().for_each(|entry| expected.take(entry));

        let (scratch, options) = (
            Scratch::new(),
            PersisterOptions::new().store_disk(seed % 4 > 0),
        );
        let mut persister = scratch.persister_with(options.clone());
        fetch(&persister, &oplog, rng.usize(..200));
        persister.start_disk_apply().unwrap();
        let (mut target, mut acknowledged) = (Target::default(), 0);
        loop {
            let has_fetched = fetch(&persister, &oplog, rng.usize(1..6));
            let max_entries = rng.usize(1..9);
            let entries = persister.pull(max_entries, Duration::ZERO).unwrap();
            if entries.is_empty() && !has_fetched {
                break;
            }
            assert!(entries.len() <= max_entries);
            entries.iter().for_each(|entry| target.take(entry));
            if let Some(last) = entries.ack_ts() {
                // Any entry may be acknowledged, once the first transaction has ended.
                let earlier = ts(u64::from(last.time) - rng.u64(..2));
                let ts = if persister.acknowledge(earlier).is_ok() {
                    earlier
                } else {
                    last
                };
                persister.acknowledge(ts).unwrap();
                acknowledged = acknowledged.max(u64::from(ts.time));
                if rng.u8(..4) == 0 {
                    persister.close().unwrap();
                    persister = scratch.persister_with(options.clone());
                    target.held.clear();
                    target
                        .applied
                        .retain(|seqs| seqs[seqs.len() - 1] <= acknowledged);
                }
            }
        }
        assert!(acknowledged > 100, "seed {seed}: {acknowledged}");
        assert_eq!(target.applied, expected.applied, "seed {seed}");
        assert_eq!(target.held, expected.held, "seed {seed}");
    }
}

#[test]
fn a_source_that_no_longer_has_the_applied_entry_has_rolled_back() {
    let (scratch, persister) = Scratch::applying(0);
    assert_drains(&persister, 1..1);
    let oplog = busy_oplog(&mut Rng::with_seed(1), 201);
    fetch(&persister, &oplog, 200);
    pull(&persister, 200);
    persister.acknowledge(ts(200)).unwrap();
    let persister = scratch.restart(persister);
    persister.inject_batch(&oplog[..199]).unwrap();
    assert_matches!(
        persister.inject(&oplog[200]),
        Err(Error::InvalidEntry { .. })
    );
    persister.inject_batch(&oplog[199..]).unwrap();
}
