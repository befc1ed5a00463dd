//! Keeping consumed records.

use std::fs::{self, File};
use std::time::Duration;

use oplog_spool::{Error, Spool, inspect};

use crate::common::*;

const HOUR: Duration = Duration::from_secs(3600);

#[track_caller]
fn assert_keeps_from(spool: &Spool, seq: u64) {
    spool.sync().unwrap();
    let stats = spool.stats();
    assert_eq!(stats.oldest_seq, seq);
    let batch = spool.reader(seq).unwrap().read_batch(999).unwrap();
    assert_batch(&batch, seq..stats.write_seq + 1);
    assert_matches!(spool.reader(seq - 1), Err(Error::Reclaimed { .. }));
}

#[test]
fn the_newest_consumed_segments_are_kept_up_to_a_size() {
    let options = small_segments().retain_bytes(2 * TEN_RECORDS);
    let (scratch, spool) = Scratch::spool(&options, 60);
    spool.advance(45).unwrap();
    assert_keeps_from(&spool, 21);
    assert_eq!((spool.depth(), scratch.segments().len()), (15, 4));
    spool.advance(15).unwrap();
    spool.close().unwrap();

    // A tool gives up only what it is told to, and an open without the option all of them.
    inspect::advance(&scratch.dir, 5).unwrap();
    assert_keeps_from(&scratch.open(&options), 31);
    inspect::advance(&scratch.dir, 54).unwrap();
    assert_keeps_from(&scratch.open(&options), 55);
    assert_keeps_from(&scratch.open(&small_segments()), 61);
    assert_eq!(scratch.segments().len(), 0);
}

#[test]
fn time_counts_from_consumption_and_across_a_restart() {
    let options = small_segments().retain_for(HOUR);
    let (scratch, spool) = Scratch::spool(&options, 35);
    let make_old = |index: usize| {
        let file = File::options().write(true).open(&scratch.segments()[index]);
        let file = file.unwrap();
        let time = file.metadata().unwrap().modified().unwrap();
        file.set_modified(time - 2 * HOUR).unwrap();
    };
    (0..3).for_each(make_old);
    spool.advance(35).unwrap();
    assert_keeps_from(&spool, 1);
    spool.close().unwrap();
    make_old(0);
    assert_keeps_from(&scratch.open(&options), 11);

    let spool = scratch.open(&small_segments().retain_for(Duration::from_millis(50)));
    wait_until(|| spool.stats().oldest_seq == 36);
}

#[test]
fn retained_records_are_the_first_to_go_when_room_is_short() {
    let options = small_segments().max_bytes(8 * TEN_RECORDS).retain_for(HOUR);
    let (_scratch, spool) = Scratch::spool(&options, 0);
    for seq in 1..=200 {
        spool.put(&record(seq)).unwrap();
        spool.advance(1).unwrap();
    }
    assert!(spool.stats().oldest_seq < 160);
    put_each(&spool, 201..281);
    assert_matches!(spool.put(&record(281)), Err(Error::Full { .. }));
    assert_keeps_from(&spool, 201);
}

#[test]
fn a_repair_keeps_them_and_a_missing_segment_only_shortens_them() {
    let options = small_segments().retain_for(HOUR);
    let (scratch, spool) = Scratch::spool(&options, 60);
    spool.advance(45).unwrap();
    spool.close().unwrap();
    fs::remove_file(scratch.dir.join("cursor")).unwrap();
    fs::remove_file(&scratch.segments()[1]).unwrap();
    inspect::repair(&scratch.dir, |_| {}).unwrap();
    assert_keeps_from(&scratch.open(&options), 21);
}

#[test]
fn verify_and_repair_cover_retained_records() {
    let options = small_segments().retain_for(HOUR);
    let (scratch, spool) = Scratch::spool(&options, 60);
    spool.advance(45).unwrap();
    spool.close().unwrap();
    flip_bit(&scratch.segments()[1], frame_offset(4) + 50);

    let report = inspect::verify(&scratch.dir, |_| {}).unwrap();
    assert_eq!(
        (report.intact_records, report.intact_retained_records),
        (15, 44)
    );
    assert_matches!(report.damage[..], [damage] if damage.lost_retained == (15..16) && damage.lost.is_empty());
    assert_eq!(inspect::repair(&scratch.dir, |_| {}).unwrap().found, report);
    assert_eq!(inspect::verify(&scratch.dir, |_| {}).unwrap().damage, []);

    let spool = scratch.open(&options);
    let mut reader = spool.reader(1).unwrap();
    assert_batch(&reader.read_batch(99).unwrap(), 1..15);
    assert_matches!(reader.read_batch(99), Err(Error::Gap { seqs, .. }) if *seqs == (15..16));
    reader.seek(16).unwrap();
    assert_batch(&reader.read_batch(99).unwrap(), 16..61);
    assert_holds(&spool, 46..61);
}
