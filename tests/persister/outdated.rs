//! A checkpoint that is older than its spool, and records that are given up on purpose.

use std::fs;

use oplog_spool::persister::Persister;
use oplog_spool::{Error, inspect};

use crate::common::*;
use crate::host::*;

/// A closed log directory of 700 entries, and the bytes of its checkpoint at `copied_at`.
fn acknowledged_to_600(copied_at: u64) -> (Scratch, Vec<u8>) {
    let (scratch, persister) = Scratch::applying(700);
    pull(&persister, 600);
    persister.acknowledge(ts(copied_at)).unwrap();
    let copy = fs::read(scratch.dir.join("checkpoint/rs0/checkpoint")).unwrap();
    persister.acknowledge(ts(600)).unwrap();
    (scratch, copy)
}

fn restore(scratch: &Scratch, copy: &[u8]) {
    fs::write(scratch.dir.join("checkpoint/rs0/checkpoint"), copy).unwrap();
}

#[track_caller]
fn refusal(scratch: &Scratch) -> String {
    match Persister::open(&scratch.dir, "rs0") {
        Err(Error::CannotResume { reason }) => reason,
        other => panic!("{other:?}"),
    }
}

#[test]
fn a_restored_checkpoint_is_refused_with_the_missing_range() {
    let (scratch, copy) = acknowledged_to_600(100);
    restore(&scratch, &copy);
    assert_says(refusal(&scratch), "records 101 to 600");
    assert_says(refusal(&scratch), "after 100:1 up to the one before 601:1");
}

#[test]
fn so_is_one_from_before_the_first_acknowledgement() {
    let (scratch, copy) = acknowledged_to_600(0);
    restore(&scratch, &copy);
    assert_says(refusal(&scratch), "records 1 to 600");
}

#[test]
fn an_operator_can_accept_the_missing_range() {
    let (scratch, copy) = acknowledged_to_600(100);
    restore(&scratch, &copy);
    assert_says(refusal(&scratch), "--through-seq 600");
    inspect::advance(scratch.spool_dir(), 600).unwrap();
    assert_drains(&scratch.persister(), 601..701);
}

#[test]
fn records_that_were_given_up_stay_so_and_the_spool_is_still_deleted() {
    let (scratch, _) = acknowledged_to_600(100);
    for seq in [601, 610] {
        inspect::advance(scratch.spool_dir(), seq).unwrap();
    }
    let persister = scratch.restart(scratch.persister());
    assert_drains(&persister, 611..701);
    persister.acknowledge(ts(700)).unwrap();
    assert!(!scratch.spool_dir().exists());
}

#[test]
fn giving_up_later_records_does_not_hide_a_restored_checkpoint() {
    let (scratch, copy) = acknowledged_to_600(100);
    inspect::advance(scratch.spool_dir(), 601).unwrap();
    restore(&scratch, &copy);
    assert_says(refusal(&scratch), "records 101 to 601");
}

#[test]
fn a_spool_with_records_given_up_is_deleted_whole() {
    let (scratch, _) = acknowledged_to_600(100);
    inspect::advance(scratch.spool_dir(), 700).unwrap();
    inspect::delete(scratch.spool_dir(), false).unwrap();
    assert!(!scratch.spool_dir().exists());
}
