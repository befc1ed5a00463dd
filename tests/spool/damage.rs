//! Damage to synced records is an error that names them, never a shorter queue.

use std::fs;

use oplog_spool::{Error, Options, Spool};

use crate::common::*;

/// Requires records 1 to `seq - 1` and then an error, which it returns.
fn error_at(spool: &Spool, seq: u64) -> Error {
    let mut reads: Vec<_> = spool.read_all().collect();
    let error = reads.pop().unwrap().unwrap_err();
    let intact = reads.into_iter().flat_map(|read| bytes_of(&read.unwrap()));
    assert!(intact.eq(records(1..seq)), "wrong records before: {error}");
    error
}

/// Damages record 15 of 30, and requires that it alone is lost, and only with consent.
fn assert_costs_one_record(damage: impl FnOnce(&mut [u8])) {
    let scratch = Scratch::closed(30);
    let (segment, start) = (&scratch.segments()[1], frame_offset(4));
    edit(segment, |bytes| damage(&mut bytes[start as usize..]));
    let spool = scratch.open(&Options::new());
    assert_eq!(spool.depth(), 30);
    let error = error_at(&spool, 15);
    let Error::Corrupt {
        file, offset, seqs, ..
    } = error
    else {
        panic!("{error:?} is not Corrupt");
    };
    assert_eq!((&file, offset, seqs), (segment, start, 15..16));

    spool.advance_to(15).unwrap();
    assert_matches!(spool.read_batch(1), Err(Error::Corrupt { .. }));
    spool.advance_to(16).unwrap();
    assert_holds(&spool, 16..31);
}

#[test]
fn a_flipped_bit_in_the_middle_does_not_drop_what_follows() {
    assert_costs_one_record(|frame| frame[100] ^= 1);
}

#[test]
fn a_damaged_length_is_not_believed() {
    for len in [u32::MAX, i32::MAX as u32, 64 << 20, 0] {
        assert_costs_one_record(|frame| {
            frame[FRAME_HEADER_LEN as usize..][..4].copy_from_slice(&len.to_le_bytes());
        });
    }
}

#[test]
fn a_zeroed_record_is_not_the_end_of_the_log() {
    assert_costs_one_record(|frame| frame[..FRAME_LEN as usize].fill(0));
}

#[test]
fn damage_to_the_last_synced_record_is_not_a_torn_tail() {
    let scratch = Scratch::closed(5);
    flip_bit(&scratch.segments()[0], frame_offset(4) + 100);
    assert_matches!(scratch.refusal(), Error::Corrupt { seqs, .. } if seqs.contains(&5));
}

#[test]
fn a_missing_segment_is_found_at_open() {
    for (index, lost) in [(0, 1), (1, 11), (2, 21)] {
        let scratch = Scratch::closed(30);
        fs::remove_file(&scratch.segments()[index]).unwrap();
        assert_matches!(scratch.refusal(), Error::Gap { seqs, .. } if seqs.contains(&lost));
    }
}

#[test]
fn records_without_meta_or_cursor_are_not_a_fresh_spool() {
    for name in ["meta", "cursor"] {
        let scratch = Scratch::closed(3);
        fs::remove_file(scratch.dir.join(name)).unwrap();
        assert_matches!(scratch.refusal(), Error::Corrupt { file, .. } if file.ends_with(name));
    }
}

#[test]
fn damaged_meta_is_refused() {
    let scratch = Scratch::closed(3);
    flip_bit(&scratch.dir.join("meta"), 28);
    assert_matches!(scratch.refusal(), Error::Corrupt { file, .. } if file.ends_with("meta"));
}

#[test]
fn a_segment_truncated_after_open_is_an_error_and_not_a_signal() {
    // It spans many pages, since only a page that is wholly gone raises SIGBUS.
    let options = manual_sync().segment_size(frame_offset(100));
    for (len, first_lost) in [
        (0, 101),
        (frame_offset(3), 104),
        (frame_offset(3) + 50, 104),
    ] {
        let (scratch, spool) = Scratch::spool(&options, 250);
        spool.sync().unwrap();
        truncate(&scratch.segments()[1], len);
        assert_matches!(
            error_at(&spool, first_lost),
            Error::Gap { seqs, .. } | Error::Corrupt { seqs, .. } if *seqs == (first_lost..201)
        );
        spool.advance_to(201).unwrap();
        assert_holds(&spool, 201..251);
    }
}

#[test]
fn a_batch_is_never_short_even_if_its_file_changes_after_the_check() {
    let (scratch, spool) = Scratch::spool(&manual_sync(), 1000);
    let batch = spool.read_batch(1000).unwrap();
    overwrite(&scratch.segments()[0], frame_offset(56), &[0xff; 16]);
    assert_eq!(batch.iter().count(), 1000);
    assert!(bytes_of(&batch)[57..] == records(58..1001));
}

#[test]
fn intact_records_past_a_damaged_unsynced_one_are_counted_and_set_aside() {
    for segment_size in [64 << 20, frame_offset(300)] {
        let (open, _spool) = Scratch::spool(&manual_sync().segment_size(segment_size), 1000);
        let killed = Scratch::copy_of(&open.dir);
        flip_bit(&killed.segments()[0], frame_offset(9) + 50);

        let report = oplog_spool::inspect::verify(&killed.dir, |_| {}).unwrap();
        assert_eq!(report.intact_records, 9);
        assert_eq!(report.torn_tail.unwrap().intact_records, 990);

        let spool = killed.open(&manual_sync());
        assert_holds(&spool, 1..10);
        let torn = spool.recovery().torn_tail.clone().unwrap();
        assert_eq!(torn.intact_records, 990);
        assert!(std::fs::read(torn.set_aside.unwrap()).unwrap() == records(11..1001).concat());
        spool.delete().unwrap();
        assert!(!killed.dir.exists());
    }
}

#[test]
fn the_start_of_a_batch_that_a_kill_cut_short_is_not_set_aside() {
    let (open, spool) = Scratch::spool(&manual_sync(), 5);
    spool.put_batch(&records(6..16)).unwrap();
    let killed = Scratch::copy_of(&open.dir);
    truncate(&killed.segments()[0], frame_offset(12) + 50);
    let torn = killed
        .open(&manual_sync())
        .recovery()
        .torn_tail
        .clone()
        .unwrap();
    assert_eq!((torn.intact_records, torn.set_aside), (0, None));
}

#[test]
#[cfg(target_os = "linux")]
fn checking_many_damaged_lengths_takes_linear_work() {
    const LEN: u64 = 10_000;
    // So few records are checked on the calling thread.
    for damaged_every in [1, 2] {
        let (scratch, spool) = Scratch::spool(&manual_sync(), 0);
        for seq in 1..=900 {
            spool.put(&sized_record(seq, LEN as usize)).unwrap();
        }
        spool.close().unwrap();
        edit(&scratch.segments()[0], |bytes| {
            for index in (0..400).step_by(damaged_every) {
                let length =
                    SEGMENT_HEADER_LEN + index * (FRAME_HEADER_LEN + LEN) + FRAME_HEADER_LEN;
                bytes[length as usize + 2] ^= 0x40;
            }
        });
        let before = bytes_read_by("thread-self");
        let report = oplog_spool::inspect::verify(&scratch.dir, |_| {}).unwrap();
        let read = bytes_read_by("thread-self") - before;
        assert_eq!(report.intact_records, 900 - 400 / damaged_every as u64);
        assert!(read < 8 * 900 * LEN, "it read {read} bytes");
    }
}
