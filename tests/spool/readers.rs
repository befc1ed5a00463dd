//! Readers with a position of their own, and what wakes them.

use std::time::{Duration, Instant};

use futures_lite::future::{block_on, poll_once};
use oplog_spool::{Batch, Error, Options, Reader, Result, Spool};

use crate::common::*;

/// The two ways to wait for a record.
const WAITS: [fn(&mut Reader) -> Result<Batch>; 2] = [
    |reader| reader.read_batch_timeout(10, TEST_TIMEOUT),
    |reader| block_on(reader.read_batch_async(10)),
];

#[test]
fn readers_move_apart_from_each_other_and_the_cursor() {
    let (_scratch, spool) = Scratch::spool(&small_segments(), 25);
    let (mut early, mut late) = (spool.reader(1).unwrap(), spool.reader(18).unwrap());
    assert_batch(&early.read_batch(4).unwrap(), 1..5);
    assert_batch(&late.read_batch(99).unwrap(), 18..26);
    assert_batch(&early.read_batch(4).unwrap(), 5..9);
    assert_eq!((early.position(), late.position()), (9, 26));
    assert_holds(&spool, 1..26);
}

#[test]
fn a_reader_seeks_both_ways() {
    let (_scratch, spool) = Scratch::spool(&small_segments(), 25);
    let mut reader = spool.reader(1).unwrap().max_batch_bytes(1);
    for seq in [24, 3, 11, 10] {
        reader.seek(seq).unwrap();
        assert_batch(&reader.read_batch(10).unwrap(), seq..seq + 1);
    }
}

#[test]
fn a_reader_cannot_start_outside_the_unread_records() {
    let (_scratch, spool) = Scratch::spool(&Options::new(), 5);
    spool.advance(2).unwrap();
    assert_matches!(spool.reader(2), Err(Error::Reclaimed { read_seq: 3, .. }));
    assert_matches!(spool.reader(7), Err(Error::OutOfRange { seq: 7, .. }));
}

#[test]
fn a_reader_pins_nothing() {
    let (scratch, spool) = Scratch::spool(&small_segments(), 25);
    let mut reader = spool.reader(1).unwrap();
    reader.read_batch(1).unwrap();
    spool.advance(20).unwrap();
    spool.sync().unwrap();
    assert_eq!(scratch.segments().len(), 1);
    assert_matches!(reader.read_batch(1), Err(Error::Reclaimed { seq: 2, .. }));
}

#[test]
fn a_wait_that_times_out_gives_an_empty_batch() {
    let (_scratch, spool) = Scratch::spool(&Options::new(), 1);
    let (timeout, start) = (Duration::from_millis(20), Instant::now());
    let batch = spool.reader(2).unwrap().read_batch_timeout(1, timeout);
    assert_batch(&batch.unwrap(), 2..2);
    assert!(start.elapsed() >= timeout);
}

#[test]
fn a_put_wakes_a_waiting_reader() {
    for options in writers(manual_sync()) {
        let (_scratch, spool) = Scratch::spool(&options, 0);
        let mut reader = spool.reader(1).unwrap();
        for (seq, wait) in (1..).zip(WAITS) {
            let batch = woken(|| wait(&mut reader), || put_each(&spool, seq..seq + 1));
            assert_batch(&batch.unwrap(), seq..seq + 1);
        }
    }
}

fn assert_waiters_are_told_of(end: fn(Spool)) {
    for wait in WAITS {
        for limit in [|reader| reader, Reader::synced_only] {
            let (_scratch, spool) = Scratch::spool(&Options::new(), 0);
            let mut reader = limit(spool.reader(1).unwrap());
            let read = woken(|| wait(&mut reader), || end(spool));
            assert_matches!(read, Err(Error::Closed));
        }
    }
}

#[test]
fn closing_wakes_a_waiting_reader() {
    assert_waiters_are_told_of(|spool| spool.close().unwrap());
}

#[test]
fn deleting_wakes_a_waiting_reader() {
    assert_waiters_are_told_of(|spool| spool.delete().unwrap());
}

#[test]
fn the_last_drop_wakes_a_waiting_reader() {
    assert_waiters_are_told_of(drop);
}

#[test]
fn a_synced_only_reader_waits_for_the_sync() {
    for wait in WAITS {
        let (_scratch, spool) = Scratch::spool(&manual_sync(), 3);
        let mut reader = spool.reader(1).unwrap().synced_only();
        assert!(reader.read_batch(10).unwrap().is_empty());
        let batch = woken(|| wait(&mut reader), || spool.sync().unwrap());
        assert_batch(&batch.unwrap(), 1..4);
    }
}

#[test]
fn a_dropped_future_loses_nothing() {
    let (_scratch, spool) = Scratch::spool(&Options::new(), 0);
    let mut reader = spool.reader(1).unwrap();
    let mut future = Box::pin(reader.read_batch_async(10));
    assert!(block_on(poll_once(&mut future)).is_none());
    put_each(&spool, 1..3);
    drop(future);
    assert_batch(&reader.read_batch(10).unwrap(), 1..3);
}

/// Handles, batches and futures can move to another thread or task.
const _: fn(Spool, Batch, Reader) = |spool, batch, mut reader| {
    fn send(_: impl Send + 'static) {}
    fn share(_: impl Clone + Send + Sync) {}
    share(spool);
    send(batch);
    send(async move { reader.read_batch_async(1).await });
};
