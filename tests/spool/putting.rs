//! What goes in comes out, and what cannot go in is refused whole.

use std::collections::BTreeMap;
use std::time::Duration;

use oplog_spool::bson::doc;
use oplog_spool::{Durability, Error, MAX_BATCH_BYTES, MAX_RECORD_BYTES, Options};

use crate::common::*;

/// Puts some singly and the rest in batches, and reads before and after a reopen.
fn assert_round_trip(base: Options, documents: &[Vec<u8>]) {
    for options in writers(base) {
        let (scratch, spool) = Scratch::spool(&options, 0);
        let (singles, batched) = documents.split_at(documents.len().div_ceil(2).min(50));
        for document in singles {
            spool.put(document).unwrap();
        }
        for batch in batched.chunks(37) {
            spool.put_batch(batch).unwrap();
        }
        assert!(unread(&spool) == documents);
        spool.close().unwrap();

        let spool = scratch.open(&options);
        assert!(unread(&spool) == documents);
        assert!(spool.last_write_data().unwrap().as_ref() == documents.last());
    }
}

#[test]
fn a_real_oplog_comes_back_byte_for_byte() {
    assert_round_trip(Options::new(), &documents("oplog-shop.bson"));
}

#[test]
fn awkward_oplog_entries_come_back_byte_for_byte() {
    let options = Options::new().segment_size(32 << 10);
    assert_round_trip(options, &documents("oplog-edge.bson"));
}

#[test]
fn the_largest_mongodb_entry_comes_back() {
    assert_round_trip(Options::new(), &[sized_record(1, 16_793_600)]);
}

#[test]
fn a_record_of_64_mib_comes_back() {
    assert_round_trip(Options::new(), &[sized_record(1, 64 << 20), record(2)]);
}

#[test]
fn a_batch_larger_than_a_segment_comes_back() {
    assert_round_trip(small_segments(), &records(1..125));
}

#[test]
fn puts_and_batches_are_numbered_from_one() {
    let (_scratch, spool) = Scratch::spool(&Options::new(), 1);
    assert_eq!(spool.put_batch(&records(2..5)).unwrap(), 2..5);
    assert_holds(&spool, 1..5);
}

#[test]
fn an_empty_batch_gets_an_empty_range() {
    let (_scratch, spool) = Scratch::spool(&Options::new(), 2);
    assert_eq!(spool.put_batch(&records(0..0)).unwrap(), 3..3);
    assert_holds(&spool, 1..3);
}

#[test]
fn an_oversize_record_is_refused() {
    let (_scratch, spool) = Scratch::spool(&Options::new(), 1);
    let error = spool
        .put(&sized_record(2, MAX_RECORD_BYTES + 1))
        .unwrap_err();
    assert_matches!(error, Error::TooLarge { size, limit, .. } if *size == limit + 1);
    assert!(!error.is_retryable());
    assert_holds(&spool, 1..2);
}

#[test]
fn an_oversize_batch_is_refused() {
    let (_scratch, spool) = Scratch::spool(&Options::new(), 1);
    let mebibyte = sized_record(2, 1 << 20);
    let put = spool.put_batch(&vec![&mebibyte; (MAX_BATCH_BYTES >> 20) + 1]);
    assert_matches!(put, Err(Error::TooLarge { limit, .. }) if *limit == MAX_BATCH_BYTES as u64);
    assert_holds(&spool, 1..2);
}

#[test]
fn bytes_that_are_not_one_document_fail_their_whole_batch() {
    let (_scratch, spool) = Scratch::spool(&Options::new(), 1);
    let good = record(2);
    let (short, doubled) = (&good[..RECORD_LEN - 1], good.repeat(2));
    let (unterminated, negative) = (b"\x05\0\0\0\x01", b"\xff\xff\xff\xff\0");
    for bad in [
        &[][..],
        b"\x04\0\0\0",
        unterminated,
        negative,
        short,
        &doubled,
    ] {
        assert_matches!(spool.put(bad), Err(Error::InvalidRecord { index: 0, .. }));
        let put = spool.put_batch(&[&good, &good, bad, &good]);
        assert_matches!(put, Err(Error::InvalidRecord { index: 2, .. }));
    }
    assert_eq!(spool.stats().errors.put, 12);
    assert_holds(&spool, 1..2);
}

#[test]
fn a_serialisable_value_comes_back_as_a_document() {
    #[derive(serde::Serialize)]
    struct Login {
        user: &'static str,
    }
    let (_scratch, spool) = Scratch::spool(&Options::new(), 0);
    spool.put_value(&Login { user: "ada" }).unwrap();
    let batch = spool.read_batch(1).unwrap();
    let document = batch.first().unwrap().document();
    assert_eq!(document.get_str("user").unwrap(), "ada");
}

#[test]
fn a_record_is_read_as_a_value_of_its_own_type_only() {
    let (_scratch, spool) = Scratch::spool(&Options::new(), 0);
    let login = BTreeMap::from([("user", "ada")]);
    spool.put_value(&login).unwrap();
    let batch = spool.read_batch(1).unwrap();
    let record = batch.first().unwrap();
    assert_eq!(record.value::<BTreeMap<&str, &str>>().unwrap(), login);
    assert!(record.value::<BTreeMap<&str, i64>>().is_err());
}

#[test]
fn a_value_that_is_no_document_is_refused() {
    let (_scratch, spool) = Scratch::spool(&Options::new(), 0);
    assert_matches!(spool.put_value(&7), Err(Error::InvalidRecord { .. }));
    assert_holds(&spool, 1..1);
}

#[test]
fn only_a_top_level_timestamp_is_the_last_write_ts() {
    let (_scratch, spool) = Scratch::spool(&Options::new(), 1);
    for document in [doc! {}, doc! { "o": { "ts": ts(9) } }, doc! { "ts": 9 }] {
        spool.put_value(&document).unwrap();
        assert_eq!(spool.last_write_ts().unwrap(), None, "{document}");
    }
}

#[test]
fn an_each_commit_put_returns_synced() {
    let options = manual_sync().durability(Durability::EachCommit);
    let (_scratch, spool) = Scratch::spool(&options, 3);
    assert_eq!(spool.stats().synced_seq, 3);
}

#[test]
fn a_default_put_is_synced_only_when_asked() {
    let (_scratch, spool) = Scratch::spool(&manual_sync(), 3);
    assert_eq!(spool.stats().synced_seq, 0);
    spool.wait_synced(3).unwrap();
    assert_eq!(spool.stats().synced_seq, 3);
    put_each(&spool, 4..6);
    spool.sync().unwrap();
    assert_eq!(spool.stats().synced_seq, 5);
}

#[test]
fn waiting_for_an_unwritten_record_to_sync_is_an_error() {
    let (_scratch, spool) = Scratch::spool(&Options::new(), 3);
    assert_matches!(spool.wait_synced(4), Err(Error::OutOfRange { seq: 4, .. }));
}

#[test]
fn the_background_thread_syncs_unasked() {
    let options = Options::new().sync_interval(Duration::from_millis(5));
    let (_scratch, spool) = Scratch::spool(&options, 3);
    wait_until(|| spool.stats().synced_seq == 3);
}

#[test]
fn a_value_nested_too_deeply_is_an_error_and_not_a_stack_overflow() {
    let nested = |levels: usize| {
        let lens = (1..levels).rev().map(|inner| (5 + 7 * inner) as u32);
        let opening = lens.flat_map(|len| [&len.to_le_bytes()[..], &[3, 0]].concat());
        let bytes: Vec<u8> = opening.chain([5, 0, 0, 0]).collect();
        [bytes, vec![0; levels]].concat()
    };
    let (_scratch, spool) = Scratch::spool(&Options::new(), 0);
    spool
        .put_batch(&[nested(256), nested(257), nested(100_000)])
        .unwrap();
    let batch = spool.read_batch(3).unwrap();
    let values = batch
        .iter()
        .map(|record| record.value::<oplog_spool::bson::Document>());
    assert!(values.map(|value| value.is_ok()).eq([true, false, false]));
}

/// Gives a good record for its first few calls, and then panics.
struct Unreliable(Vec<u8>, std::cell::Cell<u32>);

impl AsRef<[u8]> for Unreliable {
    fn as_ref(&self) -> &[u8] {
        self.1
            .set(self.1.get().checked_sub(1).expect("the caller's own bug"));
        &self.0
    }
}

#[test]
fn a_panic_in_the_callers_as_ref_leaves_no_trace_of_the_batch() {
    for options in writers(manual_sync()) {
        for good_calls in 0..3 {
            let (scratch, spool) = Scratch::spool(&options, 1);
            let batch =
                [(2, 9), (3, good_calls)].map(|(seq, calls)| Unreliable(record(seq), calls.into()));
            let put =
                std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| spool.put_batch(&batch)));
            assert_eq!(put.is_ok(), good_calls > 0);
            let next = spool.put(&record(99)).unwrap();
            assert_eq!(next, if put.is_ok() { 4 } else { 2 });
            let expected = [records(1..next), vec![record(99)]].concat();
            assert!(unread(&spool) == expected);
            assert!(unread(&Scratch::copy_of(&scratch.dir).open(&options)) == expected);
        }
    }
}
