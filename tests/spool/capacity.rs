//! `max_bytes`, and puts that wait for room.

use std::time::Duration;

use oplog_spool::{Error, Options, Spool};

use crate::common::*;

const CAP: u64 = 4 * TEN_RECORDS;

fn capped() -> Options {
    manual_sync().max_bytes(CAP)
}

/// Forty records fill the cap to the last byte.
fn full(options: &Options) -> (Scratch, Spool) {
    Scratch::spool(options, 40)
}

#[test]
fn a_put_over_the_cap_fails_and_leaves_no_trace() {
    for options in writers(capped()) {
        let (scratch, spool) = Scratch::spool(&options, 38);
        let error = spool.put_batch(&records(39..42)).unwrap_err();
        assert_matches!(
            error,
            Error::Full {
                max_bytes: Some(CAP),
                ..
            }
        );
        assert!(error.is_retryable());
        assert!(total_len(&scratch.segments()) <= CAP);
        assert_holds(&spool, 1..39);
        spool.close().unwrap();
        assert_holds(&scratch.open(&options), 1..39);
    }
}

#[test]
fn room_returns_as_soon_as_a_segment_is_consumed() {
    for options in writers(capped()) {
        let (_scratch, spool) = full(&options);
        assert_matches!(spool.put(&record(41)), Err(Error::Full { .. }));
        spool.advance(10).unwrap();
        put_each(&spool, 41..51);
        assert_holds(&spool, 11..51);
    }
}

#[test]
fn a_drained_spool_takes_anything_that_fits_under_the_cap() {
    let largest = sized_record(0, (CAP - SEGMENT_HEADER_LEN - FRAME_HEADER_LEN) as usize);
    for options in writers(capped()) {
        let (_scratch, spool) = Scratch::spool(&options, 3);
        for seq in 4..7 {
            spool.advance_to(seq).unwrap();
            assert_eq!(spool.put(&largest).unwrap(), seq);
            assert_eq!(spool.stats().disk_bytes, CAP);
        }
    }
}

#[test]
fn what_can_never_fit_is_too_large_and_not_full() {
    let (_scratch, spool) = full(&capped());
    let put = spool.put_timeout(&sized_record(41, CAP as usize), TEST_TIMEOUT);
    assert_matches!(put, Err(Error::TooLarge { limit: CAP, .. }));
}

#[test]
fn a_waiting_put_gives_up_at_its_timeout() {
    let (_scratch, spool) = full(&capped());
    let put = spool.put_timeout(&record(41), Duration::from_millis(20));
    assert_matches!(put, Err(Error::Full { .. }));
    assert_holds(&spool, 1..41);
}

#[test]
fn an_advance_wakes_a_waiting_put() {
    for options in writers(capped()) {
        let (_scratch, spool) = full(&options);
        let put = || spool.put_batch_timeout(&records(41..44), TEST_TIMEOUT);
        assert_eq!(woken(put, || spool.advance(10).unwrap()).unwrap(), 41..44);
        assert_holds(&spool, 11..44);
    }
}

#[test]
fn closing_wakes_a_waiting_put() {
    let (_scratch, spool) = full(&capped());
    let put = || spool.put_timeout(&record(41), TEST_TIMEOUT);
    assert_matches!(woken(put, || spool.close().unwrap()), Err(Error::Closed));
}

#[test]
fn a_spool_reopened_under_a_lower_cap_drains_and_fills_again() {
    let scratch = Scratch::closed(60);
    let spool = scratch.open(&capped());
    assert_matches!(spool.put(&record(61)), Err(Error::Full { .. }));
    assert_holds(&spool, 1..61);
    spool.advance(60).unwrap();
    put_each(&spool, 61..80);
}

#[test]
fn depth_and_size_are_right_after_a_restart() {
    for options in writers(capped()) {
        let (closed, spool) = full(&options);
        spool.advance(25).unwrap();
        spool.sync().unwrap();
        let killed = Scratch::copy_of(&closed.dir);
        spool.close().unwrap();
        for scratch in [closed, killed] {
            let spool = scratch.open(&options);
            assert_holds(&spool, 26..41);
            assert_eq!(spool.stats().disk_bytes, total_len(&scratch.segments()));
            put_each(&spool, 41..61);
            assert_matches!(spool.put(&record(61)), Err(Error::Full { .. }));
        }
    }
}
