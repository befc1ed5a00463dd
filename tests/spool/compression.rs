//! `Compression::Lz4`.

use std::ops::Range;
use std::thread;

use oplog_spool::bson::rawdoc;
use oplog_spool::{Compression, Error, MAX_RECORD_BYTES, Options, Spool, inspect};

use crate::common::*;

const SEGMENT: u64 = 16 << 10;

fn plain() -> Options {
    manual_sync().segment_size(SEGMENT)
}

fn lz4() -> Options {
    plain().compression(Compression::Lz4)
}

/// A record that compresses well.
fn wordy(seq: u64) -> Vec<u8> {
    rawdoc! { "o": format!("{seq:08} ").repeat(20), "ts": ts(seq) }.into_bytes()
}

fn all_wordy(seqs: Range<u64>) -> Vec<Vec<u8>> {
    seqs.map(wordy).collect()
}

fn put_all(spool: &Spool, records: &[Vec<u8>]) {
    for record in records {
        spool.put(record).unwrap();
    }
}

impl Scratch {
    /// Opens the spool, puts each record alone, and closes it.
    fn append(&self, options: &Options, records: &[Vec<u8>]) {
        let spool = self.open(options);
        put_all(&spool, records);
        spool.close().unwrap();
    }

    fn plain_segments(&self) -> usize {
        self.segments()
            .iter()
            .filter(|path| !is_compressed(path))
            .count()
    }

    #[track_caller]
    fn assert_sound_with(&self, records: &[Vec<u8>]) {
        assert_eq!(inspect::verify(&self.dir, drop).unwrap().damage, []);
        assert!(unread(&self.open(&plain())) == records, "wrong records");
    }
}

#[test]
fn single_puts_of_an_oplog_shrink_to_a_third() {
    let (scratch, shop) = (
        Scratch::new(),
        vec![documents("oplog-shop.bson"); 8].concat(),
    );
    scratch.append(&lz4().segment_size(1 << 20), &shop);
    let ratio = total_len(&files(&scratch.dir)) as f64 / shop.concat().len() as f64;
    println!("{ratio:.3} bytes on disk per payload byte");
    assert!(ratio <= 0.33);
    scratch.assert_sound_with(&shop);
}

#[test]
fn close_leaves_the_whole_backlog_compressed() {
    for options in writers(lz4()) {
        let scratch = Scratch::new();
        scratch.append(&options, &all_wordy(1..301));
        assert_eq!(scratch.plain_segments(), 0);
        scratch.assert_sound_with(&all_wordy(1..301));
    }
}

#[test]
fn what_does_not_shrink_stays_plain() {
    let (scratch, twin) = (Scratch::new(), Scratch::new());
    let noise: Vec<_> = (1..4).map(|seq| sized_record(seq, 300_000)).collect();
    scratch.append(&lz4(), &noise);
    twin.append(&plain(), &noise);
    assert_eq!(scratch.plain_segments(), scratch.segments().len());
    assert!(total_len(&scratch.segments()) <= total_len(&twin.segments()));
    scratch.assert_sound_with(&noise);
}

#[test]
fn a_plain_run_adds_to_a_compressed_spool() {
    let scratch = Scratch::new();
    scratch.append(&lz4(), &all_wordy(1..301));
    scratch.append(&plain(), &all_wordy(301..601));
    assert!((1..scratch.segments().len()).contains(&scratch.plain_segments()));
    scratch.assert_sound_with(&all_wordy(1..601));
}

#[test]
fn a_later_run_compresses_what_plain_runs_left() {
    let scratch = Scratch::new();
    for (run, options) in (0..).zip([plain(), lz4(), plain()]) {
        scratch.append(&options, &all_wordy(run * 200 + 1..run * 200 + 201));
    }
    scratch.append(&lz4(), &[]);
    assert_eq!(scratch.plain_segments(), 0);
    scratch.assert_sound_with(&all_wordy(1..601));
}

#[test]
fn readers_and_held_batches_outlast_the_swap() {
    let scratch = Scratch::new();
    let spool = scratch.open(&lz4());
    put_all(&spool, &all_wordy(1..21));
    let mut reader = spool.reader(1).unwrap();
    let held = reader.read_batch(10).unwrap();
    put_all(&spool, &all_wordy(21..301));
    wait_until(|| is_compressed(&scratch.segments()[0]));
    let mut read = bytes_of(&held);
    while reader.position() < 301 {
        read.extend(bytes_of(&reader.read_batch(7).unwrap()));
    }
    assert!(read == all_wordy(1..301));
}

#[test]
fn writers_and_a_consumer_race_with_compression() {
    const WRITERS: u64 = 3;
    const EACH: u64 = 2000;
    let scratch = Scratch::new();
    let spool = &scratch.open(&lz4());
    thread::scope(|scope| {
        for first in (0..WRITERS).map(|writer| writer * EACH) {
            scope.spawn(move || put_all(spool, &all_wordy(first..first + EACH)));
        }
        let (mut reader, mut counts) = (spool.reader(1).unwrap(), [0; WRITERS as usize]);
        while reader.position() <= WRITERS * EACH {
            let batch = reader.read_batch_timeout(50, TEST_TIMEOUT).unwrap();
            assert!(!batch.is_empty(), "the writers are stuck");
            for record in &batch {
                let writer = u64::from(record.ts().unwrap().time) / EACH;
                let count = &mut counts[writer as usize];
                assert!(record.bytes() == wordy(writer * EACH + *count));
                *count += 1;
            }
            spool.advance_to(reader.position()).unwrap();
        }
    });
    spool.close().unwrap();
    assert_eq!(spool.stats().errors.upkeep, 0);
    scratch.assert_sound_with(&[]);
}

#[test]
fn the_largest_record_is_compressed() {
    let padded = |len| rawdoc! { "o": "x".repeat(len) }.into_bytes();
    let records = [
        wordy(1),
        padded(MAX_RECORD_BYTES - padded(0).len()),
        wordy(3),
    ];
    let scratch = Scratch::new();
    scratch.append(&lz4(), &records);
    assert!(total_len(&scratch.segments()) < MAX_RECORD_BYTES as u64 / 100);
    scratch.assert_sound_with(&records);
}

#[test]
fn a_timestamp_is_found_inside_a_block() {
    let scratch = Scratch::new();
    scratch.append(&lz4(), &all_wordy(1..301));
    let spool = scratch.open(&lz4());
    for seq in 0..=300 {
        assert_eq!(
            spool.find_after(ts(seq)).unwrap(),
            (seq < 300).then_some(seq + 1)
        );
    }
}

#[test]
fn a_damaged_block_costs_only_its_own_records() {
    let scratch = Scratch::new();
    scratch.append(&lz4().segment_size(4 << 20), &all_wordy(1..5001));
    let segment = &scratch.segments()[0];
    flip_bit(segment, segment.metadata().unwrap().len() / 2);
    let report = inspect::verify(&scratch.dir, drop).unwrap();
    let lost = report.damage[0].lost.clone();
    assert!(report.damage.len() == 1 && lost.start > 1 && lost.end < 5001);

    assert_eq!(inspect::repair(&scratch.dir, drop).unwrap().found, report);
    assert!(is_compressed(segment));
    let spool = scratch.open(&plain());
    assert!(bytes_of(&spool.read_batch(5000).unwrap()) == all_wordy(1..lost.start));
    spool.advance_to(lost.start).unwrap();
    assert_matches!(spool.read_batch(1), Err(Error::Gap { seqs, .. }) if *seqs == lost);
    spool.advance_to(lost.end).unwrap();
    assert!(unread(&spool) == all_wordy(lost.end..5001));
}

#[test]
fn a_snapshot_reads_a_tail_that_has_since_grown_and_been_compressed() {
    let scratch = Scratch::closed(2);
    let mut snapshot = oplog_spool::inspect::Snapshot::open(&scratch.dir).unwrap();
    let spool = scratch.open(&Options::new().compression(Compression::Lz4));
    put_each(&spool, 3..2000);
    spool.close().unwrap();
    assert_batch(&snapshot.read(1..3).unwrap(), 1..3);
}
