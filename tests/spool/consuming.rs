//! Reading from the cursor, advancing it, and reclaiming what it passes.

use oplog_spool::bson::doc;
use oplog_spool::{Error, Options, Spool};

use crate::common::*;

#[test]
fn a_read_moves_nothing() {
    let (_scratch, spool) = Scratch::spool(&Options::new(), 5);
    for _ in 0..2 {
        assert_batch(&spool.read_batch(3).unwrap(), 1..4);
        assert_holds(&spool, 1..6);
    }
}

#[test]
fn advancing_moves_the_next_read_until_the_spool_is_drained() {
    let (_scratch, spool) = Scratch::spool(&Options::new(), 5);
    spool.advance(2).unwrap();
    assert_batch(&spool.read_batch(10).unwrap(), 3..6);
    spool.advance_to(6).unwrap();
    assert!(spool.read_batch(10).unwrap().is_empty());
    assert_eq!(spool.read_all().count(), 0);
}

#[test]
fn advancing_backwards_does_nothing() {
    let (_scratch, spool) = Scratch::spool(&Options::new(), 5);
    for seq in [4, 2, 0] {
        spool.advance_to(seq).unwrap();
        assert_holds(&spool, 4..6);
    }
}

#[test]
fn advancing_past_the_end_is_refused() {
    let (_scratch, spool) = Scratch::spool(&Options::new(), 5);
    for refused in [
        spool.advance(6),
        spool.advance(usize::MAX),
        spool.advance_to(7),
    ] {
        assert_matches!(refused, Err(Error::OutOfRange { write_seq: 5, .. }));
    }
    assert_holds(&spool, 1..6);
}

#[test]
fn a_read_keeps_to_its_byte_bound_but_returns_a_record() {
    let (_scratch, spool) = Scratch::spool(&Options::new(), 9);
    let bound = 3 * RECORD_LEN + RECORD_LEN / 2;
    assert_batch(&spool.read_batch_within(9, bound).unwrap(), 1..4);
    assert_batch(&spool.read_batch_within(9, 0).unwrap(), 1..2);
}

#[test]
fn a_read_is_bounded_in_bytes_by_default() {
    let (_scratch, spool) = Scratch::spool(&Options::new(), 0);
    spool.put_batch(&[&sized_record(1, 6 << 20); 3]).unwrap();
    assert_eq!(spool.read_batch(usize::MAX).unwrap().len(), 2);
}

#[test]
fn read_all_ends_where_the_spool_did_when_it_began() {
    let (_scratch, spool) = Scratch::spool(&small_segments(), 25);
    let backlog = spool.read_all();
    put_each(&spool, 26..40);
    let read = backlog.flat_map(|batch| bytes_of(&batch.unwrap()));
    assert!(read.eq(records(1..26)));
}

#[test]
fn segments_go_as_the_cursor_passes_them() {
    let (scratch, spool) = Scratch::spool(&small_segments(), 35);
    let segments = scratch.segments();
    spool.advance(29).unwrap();
    wait_until(|| scratch.segments() == segments[2..]);
    assert_holds(&spool, 30..36);
}

#[test]
fn the_last_write_outlives_reclaiming_and_reopening() {
    for options in writers(small_segments()) {
        let (scratch, spool) = Scratch::spool(&options, 30);
        spool.advance(30).unwrap();
        spool.sync().unwrap();
        assert_holds(&spool, 31..31);
        assert_holds(&Scratch::copy_of(&scratch.dir).open(&options), 31..31);
        spool.close().unwrap();
        assert_eq!(total_len(&scratch.segments()), 0);

        let spool = scratch.open(&options);
        assert_holds(&spool, 31..31);
        put_each(&spool, 31..32);
    }
}

#[test]
fn a_batch_outlives_advance_close_and_delete() {
    for options in writers(small_segments()) {
        for end in [Spool::close, Spool::delete] {
            let (_scratch, spool) = Scratch::spool(&options, 25);
            let batch = spool.read_batch(25).unwrap();
            spool.advance(25).unwrap();
            put_each(&spool, 26..28);
            spool.sync().unwrap();
            end(&spool).unwrap();
            drop(spool);
            assert_batch(&batch, 1..26);
        }
    }
}

#[test]
fn find_after_gives_the_first_later_unread_record() {
    let (_scratch, spool) = Scratch::spool(&small_segments(), 45);
    spool.advance_to(13).unwrap();
    for seq in 0..=46 {
        let expected = Some((seq + 1).max(13)).filter(|&next| next <= 45);
        assert_eq!(spool.find_after(ts(seq)).unwrap(), expected, "after {seq}");
    }
}

#[test]
fn find_after_passes_over_records_without_a_timestamp() {
    let (_scratch, spool) = Scratch::spool(&Options::new(), 2);
    for _ in 3..9 {
        spool.put_value(&doc! {}).unwrap();
    }
    assert_eq!(spool.find_after(ts(2)).unwrap(), None);
    put_each(&spool, 9..10);
    assert_eq!(spool.find_after(ts(1)).unwrap(), Some(2));
    assert_eq!(spool.find_after(ts(2)).unwrap(), Some(9));
}

#[test]
fn get_copies_one_unread_record_and_is_no_read() {
    let (_scratch, spool) = Scratch::spool(&small_segments(), 25);
    spool.advance(3).unwrap();
    assert_eq!(spool.get(17).unwrap(), record(17));
    assert_matches!(spool.get(3), Err(Error::Reclaimed { read_seq: 4, .. }));
    assert_matches!(spool.get(26), Err(Error::OutOfRange { write_seq: 25, .. }));
    assert_eq!(spool.stats().records_read, 0);
}

#[test]
fn a_batch_spans_at_most_1024_segments() {
    let (_scratch, spool) = Scratch::spool(&manual_sync().segment_size(1), 1100);
    assert_batch(&spool.read_batch(100_000).unwrap(), 1..1025);
    assert_holds(&spool, 1..1101);
}

#[test]
fn more_batches_can_be_held_than_a_process_can_have_maps() {
    let (_scratch, spool) = Scratch::spool(&manual_sync().segment_size(1), 100);
    let batches: Vec<_> = (0..700).map(|_| spool.read_batch(100).unwrap()).collect();
    assert_batch(&batches[0], 1..101);
    assert_batch(&batches[699], 1..101);
}
