//! What an acknowledgement covers, and where a restart goes on.

use std::time::Duration;

use oplog_spool::bson::{Timestamp, doc, rawdoc};
use oplog_spool::{Error, OpTime};

use crate::common::*;
use crate::host::*;

/// The entries of `oplog-edge.bson` after which a transaction is open: two prepared ones, of which
/// one commits and one aborts, and the first two parts of a split one.
const INSIDE_TRANSACTIONS: [usize; 4] = [139, 141, 143, 144];

#[test]
fn only_an_acknowledgement_advances_the_spool() {
    let (scratch, persister) = Scratch::applying(9);
    pull(&persister, 7);
    assert_eq!(persister.status().spool_read_seq, 1);
    persister.acknowledge(ts(3)).unwrap();
    assert_eq!(persister.status().spool_read_seq, 4);

    let persister = scratch.restart(persister);
    assert_eq!(resume_ts(&persister), Some(ts(9)));
    assert_drains(&persister, 4..10);
    assert_eq!(persister.status().disk_read_count, 6);
}

#[test]
fn an_acknowledgement_covers_the_entries_up_to_it_and_never_moves_back() {
    let (_scratch, persister) = Scratch::applying(9);
    pull(&persister, 9);
    let after_four = Timestamp {
        increment: 7,
        ..ts(4)
    };
    for ts in [after_four, ts(4), ts(2)] {
        persister.acknowledge(ts).unwrap();
        assert_eq!(persister.checkpoint().unwrap().ckpt, OpTime::of(&record(4)));
    }
}

#[test]
fn what_was_not_delivered_cannot_be_acknowledged() {
    let (_scratch, persister) = Scratch::applying(9);
    pull(&persister, 3);
    assert_matches!(persister.acknowledge(ts(4)), Err(Error::InvalidAck { .. }));
    assert_eq!(persister.checkpoint().unwrap().ckpt, None);
}

#[test]
fn split_and_prepared_transactions_are_acknowledged_whole() {
    let (_scratch, persister) = Scratch::applying(0);
    let oplog = documents("oplog-edge.bson");
    persister.inject_batch(&oplog).unwrap();
    for (index, entry) in oplog.iter().enumerate() {
        let entries = persister.pull(1, Duration::ZERO).unwrap();
        assert!(entries.iter().eq([&entry[..]]), "entry {index}");
        let time = OpTime::of(entry).unwrap();
        let acknowledged = persister.acknowledge(time.ts);
        if INSIDE_TRANSACTIONS.contains(&index) {
            assert_eq!(entries.ack_ts(), None, "entry {index}");
            assert_matches!(acknowledged, Err(Error::InvalidAck { .. }));
        } else {
            assert_eq!(entries.ack_ts(), Some(time.ts), "entry {index}");
            assert_eq!(persister.checkpoint().unwrap().ckpt, Some(time));
        }
    }
}

#[test]
fn a_restart_inside_a_transaction_delivers_all_of_it_again() {
    let (scratch, persister) = Scratch::applying(0);
    let oplog = documents("oplog-edge.bson");
    persister.inject_batch(&oplog).unwrap();
    let entries = persister.pull(145, Duration::ZERO).unwrap();
    persister.acknowledge(entries.ack_ts().unwrap()).unwrap();
    assert!(pull(&scratch.restart(persister), 3) == oplog[143..146]);
}

#[test]
fn one_sessions_commit_does_not_end_anothers_transaction() {
    let (scratch, persister) = Scratch::applying(0);
    let prepare = || rawdoc! { "applyOps": [], "prepare": true };
    let commit = || rawdoc! { "commitTransaction": 1 };
    let commands = [(1, prepare()), (2, prepare()), (1, commit()), (2, commit())];
    let mut oplog = Vec::new();
    for (seq, (session, o)) in (1..).zip(commands) {
        let entry = rawdoc! { "lsid": { "id": session }, "op": "c", "o": o, "ts": ts(seq) };
        persister.inject(entry.as_bytes()).unwrap();
        oplog.push(entry.into_bytes());
        let ack_ts = persister.pull(1, Duration::ZERO).unwrap().ack_ts();
        assert_eq!(ack_ts, (seq >= 3).then_some(ts(seq)));
    }
    persister.acknowledge(ts(3)).unwrap();
    let persister = scratch.restart(persister);
    // The host may repeat an acknowledgement whose answer it never heard.
    persister.acknowledge(ts(3)).unwrap();
    assert!(pull(&persister, 9) == oplog[1..2]);
    assert!(pull(&persister, 9) == oplog[3..]);
}

#[test]
fn a_failed_store_advances_nothing_and_may_be_retried() {
    let (scratch, store) = (Scratch::new(), Store::default());
    let persister = scratch.open_with_store(&store).unwrap();
    persister.inject_batch(&records(1..6)).unwrap();
    persister.start_disk_apply().unwrap();
    pull(&persister, 3);
    *store.is_down.lock() = true;
    let error = persister.acknowledge(ts(3)).unwrap_err();
    assert!(error.is_retryable());
    assert_says(error, "the store is down");
    assert_eq!(persister.status().spool_read_seq, 1);
    *store.is_down.lock() = false;
    persister.acknowledge(ts(3)).unwrap();
    assert_eq!(persister.status().spool_read_seq, 4);
}

#[test]
fn the_fetcher_resumes_from_a_ckpt_that_is_ahead_of_the_spool() {
    let (scratch, persister) = Scratch::applying(3);
    drop(persister);
    let ahead = doc! { "ckpt": ts(7), "oplog_disk_queue": QUEUE, "stage": "store disk and apply" };
    let persister = scratch.open_with_store(&Store::holding(ahead)).unwrap();
    assert_eq!(resume_ts(&persister), Some(ts(7)));
    persister.inject_batch(&records(6..10)).unwrap();
    assert_drains(&persister, 8..10);
}

#[test]
fn the_host_learns_whether_the_copy_had_finished() {
    let (scratch, persister) = Scratch::copying(1);
    let persister = scratch.restart(persister);
    assert!(!persister.copy_finished().unwrap());
    persister.start_disk_apply().unwrap();
    assert!(scratch.restart(persister).copy_finished().unwrap());
}

#[test]
fn the_least_and_the_greatest_timestamps_survive_a_restart() {
    let (scratch, mut persister) = Scratch::applying(0);
    let seqs = [0, 1, 1 << 31, u32::MAX.into()];
    persister.inject_batch(&seqs.map(record)).unwrap();
    for seq in seqs {
        assert!(pull(&persister, 1) == [record(seq)], "record {seq}");
        persister.acknowledge(ts(seq)).unwrap();
        persister = scratch.restart(persister);
        assert_eq!(
            persister.checkpoint().unwrap().ckpt,
            OpTime::of(&record(seq))
        );
    }
}
