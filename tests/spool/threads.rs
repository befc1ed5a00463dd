//! Writers, readers, advance, sync and close, racing.

use std::collections::BTreeMap;
use std::sync::Barrier;
use std::thread;
use std::time::{Duration, Instant};

use fastrand::Rng;
use oplog_spool::{Batch, Durability, Error, Options, Reader, Result, Spool};

use crate::common::*;

const WRITERS: u64 = 4;

/// Records by sequence number.
type Log = BTreeMap<u64, Vec<u8>>;

fn note(log: &mut Log, batch: &Batch) {
    log.extend(batch.seqs().zip(bytes_of(batch)));
}

fn racing_options() -> Options {
    let options = Options::new().segment_size(32 << 10);
    options.sync_interval(Duration::from_millis(2))
}

/// `None` once the spool is closed. No other error is allowed.
fn unless_closed<T>(result: Result<T>) -> Option<T> {
    match result {
        Err(Error::Closed) => None,
        result => Some(result.unwrap()),
    }
}

/// Puts random batches, and returns each record under the number that its put gave it.
fn write(spool: &Spool, seed: u64, batches: usize) -> Log {
    let (mut rng, mut log) = (Rng::with_seed(seed), Log::new());
    for _ in 0..batches {
        let batch: Vec<_> = (0..rng.u8(1..8))
            .map(|_| sized_record(rng.u64(..), rng.usize(30..600)))
            .collect();
        let Some(seqs) = unless_closed(spool.put_batch_timeout(&batch, TEST_TIMEOUT)) else {
            break;
        };
        assert_eq!(seqs.end - seqs.start, batch.len() as u64);
        assert!(
            log.last_key_value()
                .is_none_or(|(&last, _)| last < seqs.start)
        );
        log.extend(seqs.zip(batch));
    }
    log
}

/// Runs the writers beside `meanwhile`, and checks that they shared out the numbers from 1.
fn write_together(spool: &Spool, seed: u64, batches: usize, meanwhile: impl FnOnce()) -> Log {
    let logs: Vec<Log> = thread::scope(|scope| {
        let spawn = |index| scope.spawn(move || write(spool, seed * WRITERS + index, batches));
        let threads: Vec<_> = (0..WRITERS).map(spawn).collect();
        meanwhile();
        threads
            .into_iter()
            .map(|thread| thread.join().unwrap())
            .collect()
    });
    let count: usize = logs.iter().map(Log::len).sum();
    let log: Log = logs.into_iter().flatten().collect();
    assert!(log.keys().copied().eq(1..=count as u64));
    log
}

/// Reads until the spool closes, and requires that every wait ends in a wake-up.
fn follow(mut reader: Reader, mut after_batch: impl FnMut(&Batch)) -> Log {
    let mut log = Log::new();
    loop {
        let start = Instant::now();
        let read = reader.read_batch_timeout(usize::MAX, TEST_TIMEOUT);
        assert!(start.elapsed() < TEST_TIMEOUT, "a wake-up was lost");
        let Some(batch) = unless_closed(read) else {
            return log;
        };
        assert_eq!(batch.first().unwrap().seq(), log.len() as u64 + 1);
        note(&mut log, &batch);
        after_batch(&batch);
    }
}

fn for_each_race(base: Options, race: impl Fn(&Options, u64)) {
    for seed in 0..rounds(3) {
        println!("seed {seed}");
        writers(base.clone()).for_each(|options| race(&options, seed));
    }
}

#[test]
fn writers_and_a_consumer_pass_everything_through_a_small_cap() {
    for_each_race(racing_options().max_bytes(64 << 10), |options, seed| {
        let (_scratch, spool) = Scratch::spool(options, 0);
        let reader = spool.reader(1).unwrap();
        let acknowledge = |batch: &Batch| spool.advance_to(batch.seqs().end).unwrap();
        thread::scope(|scope| {
            let consumer = scope.spawn(|| follow(reader, acknowledge));
            let written = write_together(&spool, seed, 60, || {});
            wait_until(|| spool.depth() == 0);
            assert!(spool.stats().disk_bytes <= 64 << 10);
            spool.close().unwrap();
            assert!(consumer.join().unwrap() == written);
        });
    });
}

#[test]
fn a_close_amid_puts_reads_and_syncs_keeps_exactly_the_puts_that_returned() {
    for_each_race(racing_options(), |options, seed| {
        let (scratch, spool) = Scratch::spool(options, 0);
        let readers = [
            spool.reader(1).unwrap(),
            spool.reader(1).unwrap().synced_only(),
        ];
        let close_at = Rng::with_seed(seed).u64(1..800);
        let written = thread::scope(|scope| {
            let followers = readers.map(|reader| scope.spawn(|| follow(reader, |_| {})));
            scope.spawn(|| wait_until(|| unless_closed(spool.sync()).is_none()));
            let written = write_together(&spool, seed, 1000, || {
                wait_until(|| spool.depth() >= close_at);
                spool.close().unwrap();
            });
            for follower in followers {
                let read = follower.join().unwrap();
                assert!(read.iter().eq(written.iter().take(read.len())));
            }
            written
        });
        assert!(unread(&scratch.open(options)).iter().eq(written.values()));
    });
}

#[test]
fn a_reader_never_sees_part_of_a_batch() {
    for options in writers(racing_options()) {
        let (_scratch, spool) = Scratch::spool(&options, 0);
        let reader = spool.reader(1).unwrap();
        let whole = |batch: &Batch| assert_eq!(batch.len() % 20, 0);
        thread::scope(|scope| {
            let follower = scope.spawn(|| follow(reader, whole));
            for first in (1..2000).step_by(20) {
                spool.put_batch(&records(first..first + 20)).unwrap();
                // So that the reader is at the end, and busy, while the next batch is written.
                wait_until(|| spool.stats().records_read + 20 >= first);
            }
            wait_until(|| spool.stats().records_read == 2000);
            spool.close().unwrap();
            assert!(follower.join().unwrap().into_values().eq(records(1..2001)));
        });
    }
}

#[test]
fn a_read_that_races_reclaiming_gets_true_records_or_reclaimed() {
    for_each_race(racing_options().segment_size(TEN_RECORDS), |options, _| {
        let scratch = Scratch::closed(150);
        let spool = scratch.open(options);
        thread::scope(|scope| {
            scope.spawn(|| {
                while spool.depth() > 0 {
                    spool.advance(10).and_then(|()| spool.sync()).unwrap();
                }
            });
            while spool.depth() > 0 {
                let reader = spool.reader(spool.stats().read_seq);
                match reader.and_then(|mut reader| reader.read_batch(25)) {
                    Ok(batch) => assert_batch(&batch, batch.seqs()),
                    read => assert_matches!(read, Err(Error::Reclaimed { .. })),
                }
            }
        });
    });
}

#[test]
fn no_wake_up_is_lost_when_each_put_waits_for_the_last_to_be_read() {
    let [(_first, there), (_second, back)] = [(); 2].map(|()| Scratch::spool(&manual_sync(), 0));
    let last = rounds(2000);
    let (outward, homeward) = (there.reader(1).unwrap(), back.reader(1).unwrap());
    let echo = |batch: &Batch| put_each(&back, batch.seqs());
    let serve = |batch: &Batch| match batch.seqs().end {
        next if next <= last => put_each(&there, next..next + 1),
        _ => there.close().and(back.close()).unwrap(),
    };
    thread::scope(|scope| {
        scope.spawn(|| follow(outward, echo));
        put_each(&there, 1..2);
        assert_eq!(follow(homeward, serve).len() as u64, last);
    });
}

#[test]
fn concurrent_commits_each_return_synced() {
    let options = manual_sync().durability(Durability::EachCommit);
    let (_scratch, spool) = Scratch::spool(&options, 0);
    let start = Barrier::new(16);
    thread::scope(|scope| {
        for _ in 0..16 {
            scope.spawn(|| {
                start.wait();
                for _ in 0..20 {
                    let seq = spool.put(&record(0)).unwrap();
                    assert!(spool.stats().synced_seq >= seq);
                }
            });
        }
    });
    assert_eq!(spool.depth(), 320);
}

#[test]
fn one_sync_covers_every_record_that_was_put_before_it() {
    let (_scratch, spool) = Scratch::spool(&manual_sync(), 8);
    spool.wait_synced(1).unwrap();
    spool.wait_synced(8).unwrap();
    assert_eq!((spool.stats().synced_seq, spool.stats().syncs), (8, 1));
}
