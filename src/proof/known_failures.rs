//! Ways in which other disk queues have lost data or hung, that only a simulated disk can show.

use std::path::Path;
use std::thread;
use std::time::Duration;

use prometheus::{Registry, TextEncoder};

use super::{DIR, record};
use crate::disk::sim::{Fault, Sim};
use crate::format::meta::Meta;
use crate::format::segment::{Header, SegmentName};
use crate::{Durability, Error, Options, Spool};

fn open(sim: &Sim) -> Spool {
    Options::simulated(sim)
        .segment_size(1000)
        .open(DIR)
        .unwrap()
}

fn put_all(spool: &Spool, stamps: std::ops::RangeInclusive<u32>) {
    for stamp in stamps {
        assert_eq!(spool.put(&record(stamp, 300)).unwrap(), u64::from(stamp));
    }
}

fn assert_holds(spool: &Spool, stamps: std::ops::RangeInclusive<u32>) {
    let batch = spool.read_batch(usize::MAX).unwrap();
    let read: Vec<_> = batch.iter().map(|record| record.bytes()).collect();
    assert_eq!(
        read,
        stamps.map(|stamp| record(stamp, 300)).collect::<Vec<_>>()
    );
}

#[test]
fn a_crash_between_unlinking_a_segment_and_storing_the_cursor() {
    let mut saw_the_unlink = false;
    for seed in 0..400 {
        let sim = Sim::new(seed);
        let spool = open(&sim);
        put_all(&spool, 1..=6);
        spool.sync().unwrap();
        spool.advance(4).unwrap();
        let before = sim.bytes_in_files(".seg");
        sim.schedule(seed % 12, Fault::Die);
        spool.background_step(false, false);
        sim.lose_power();

        let has_unlinked = sim.bytes_in_files(".seg") < before;
        let spool = open(&sim);
        let read_seq = spool.stats().read_seq;
        assert!(read_seq == 5 || !has_unlinked, "seed {seed}");
        assert_holds(&spool, read_seq as u32..=6);
        saw_the_unlink |= has_unlinked;
    }
    assert!(saw_the_unlink);
}

#[test]
fn a_sync_after_a_failed_one_does_not_succeed_and_leave_a_hole() {
    for seed in 0..50 {
        let sim = Sim::new(seed);
        let spool = open(&sim);
        put_all(&spool, 1..=2);
        sim.schedule(0, Fault::FailOnce);
        for _ in 0..2 {
            assert!(matches!(spool.sync(), Err(Error::SyncFailed { .. })));
        }
        assert!(matches!(
            spool.put(&record(3, 0)),
            Err(Error::SyncFailed { .. })
        ));
        let stats = spool.stats();
        assert_eq!(
            (stats.sync_failed, stats.synced_seq, stats.errors.sync),
            (true, 0, 1)
        );
        assert_holds(&spool, 1..=2);
        assert!(matches!(spool.close(), Err(Error::SyncFailed { .. })));

        // The reopen finds the records in the page cache, and must write them again.
        let spool = open(&sim);
        put_all(&spool, 3..=3);
        spool.sync().unwrap();
        sim.lose_power();
        assert_holds(&open(&sim), 1..=3);
    }
}

#[test]
fn a_disk_that_one_spool_filled_takes_puts_again_once_drained() {
    for free in (4000..400_000).step_by(7919) {
        let sim = Sim::new(free);
        let spool = Options::simulated(&sim).open(DIR).unwrap();
        sim.set_free_space(Some(free));
        for _ in 0..3 {
            let full = (1..).find_map(|stamp| spool.put(&record(stamp, 300)).err());
            assert!(matches!(full, Some(Error::Full { .. })), "{full:?}");
            assert!(
                spool.depth() * 400 > free / 2,
                "only {} fit in {free}",
                spool.depth()
            );
            // An idle reader must not keep the space.
            let mut reader = spool.reader(spool.stats().read_seq).unwrap();
            reader.read_batch(1).unwrap();
            spool.advance(spool.depth() as usize).unwrap();
            spool.put(&record(0, 300)).unwrap();
        }
    }
}

#[test]
fn puts_reads_and_advances_do_not_wait_for_a_sync() {
    let sim = Sim::new(0);
    let spool = open(&sim);
    put_all(&spool, 1..=1);
    let gate = sim.sync_gate.lock();
    thread::scope(|scope| {
        let syncing = scope.spawn(|| spool.sync());
        thread::sleep(Duration::from_millis(20));
        // Two fit in a segment, so these stay within the bound on unsynced segments.
        put_all(&spool, 2..=32);
        spool.advance(20).unwrap();
        assert_holds(&spool, 21..=32);
        assert_eq!(spool.stats().synced_seq, 0);
        drop(gate);
        syncing.join().unwrap().unwrap();
    });
    spool.sync().unwrap();
    sim.lose_power();
    assert_holds(&open(&sim), 21..=32);
}

#[test]
fn commits_that_arrive_during_a_sync_share_the_next() {
    let sim = Sim::new(0);
    let options = Options::simulated(&sim).durability(Durability::EachCommit);
    let spool = options.open(DIR).unwrap();
    let gate = sim.sync_gate.lock();
    thread::scope(|scope| {
        for _ in 0..16 {
            scope.spawn(|| spool.put(&record(0, 300)).unwrap());
        }
        while spool.appended_seq() < 16 {
            thread::yield_now();
        }
        drop(gate);
    });
    let stats = spool.stats();
    assert!(stats.synced_seq == 16 && stats.syncs <= 2, "{stats:?}");
}

#[test]
fn a_scrape_shares_no_lock_with_a_put_a_read_an_advance_or_a_sync() {
    let (sim, registry) = (Sim::new(0), Registry::new());
    let spool = open(&sim);
    spool.register_metrics(&registry, "name", "stage").unwrap();
    put_all(&spool, 1..=4);
    thread::scope(|scope| {
        let frozen = sim.freeze();
        // Each of these hangs in the disk with its part's lock held.
        let calls = [
            scope.spawn(|| spool.put(&record(5, 300)).map(drop)),
            scope.spawn(|| spool.read_batch(1).map(drop)),
            scope.spawn(|| spool.advance(1)),
            scope.spawn(|| spool.sync()),
        ];
        thread::sleep(Duration::from_millis(50));
        let scraped = TextEncoder::new().encode_to_string(&registry.gather());
        assert!(
            scraped
                .unwrap()
                .contains(r#"spool_depth{name="name",stage="stage"} 4"#)
        );
        assert!(!calls.iter().any(|call| call.is_finished()));
        drop(frozen);
    });
}

#[test]
fn a_writer_that_outruns_the_disk_is_held_back() {
    let sim = Sim::new(0);
    let spool = open(&sim);
    let gate = sim.sync_gate.lock();
    thread::scope(|scope| {
        let writer = scope.spawn(|| put_all(&spool, 1..=100));
        while spool.stats().write_seq < 32 {
            thread::yield_now();
        }
        thread::sleep(Duration::from_millis(50));
        let stats = spool.stats();
        assert_eq!(
            (stats.write_seq, stats.segments, stats.synced_seq),
            (32, 16, 0)
        );
        drop(gate);
        writer.join().unwrap();
    });
    assert!(spool.stats().synced_seq >= 100 - 32);
    assert_holds(&spool, 1..=100);
}

#[track_caller]
fn assert_displaced(result: crate::Result<()>) {
    let Err(Error::SyncFailed { cause }) = result else {
        panic!("{result:?}");
    };
    assert!(matches!(*cause, Error::Displaced { .. }), "{cause:?}");
}

#[test]
fn no_sync_confirms_records_once_any_file_that_they_need_is_gone() {
    let tail = SegmentName {
        number: 1,
        first_seq: 1,
    }
    .to_string();
    for name in ["", "meta", "cursor", &tail] {
        // A commit looks only for its own segment, since a repair finds that without the others.
        for has_new_record in [false, ["", &tail].contains(&name)] {
            let sim = Sim::new(0);
            let spool = open(&sim);
            put_all(&spool, 1..=1);
            spool.sync().unwrap();
            sim.damage(&Path::new(DIR).join(name), None);
            if has_new_record {
                put_all(&spool, 2..=2);
                assert_displaced(spool.wait_synced(2));
            }
            assert_displaced(spool.sync());
            assert_eq!(spool.stats().synced_seq, 1);
        }
    }
}

#[test]
fn a_spool_that_is_moved_leaves_its_successor_alone() {
    let sim = Sim::new(0);
    let old = open(&sim);
    put_all(&old, 1..=6);
    sim.move_dir(DIR, "/data/moved");
    let new = open(&sim);
    put_all(&new, 1..=6);
    new.close().unwrap();
    let in_new = || {
        let mut files = sim.files();
        files.retain(|path, _| path.starts_with(DIR));
        files
    };
    let before = in_new();

    put_all(&old, 7..=12);
    old.advance(4).unwrap();
    assert_displaced(old.sync());
    assert_displaced(old.close());
    assert!(in_new() == before);
    let moved = Options::simulated(&sim).open("/data/moved").unwrap();
    assert_holds(&moved, 5..=12);

    let new = open(&sim);
    sim.move_dir("/data/moved", "/data/again");
    sim.move_dir(DIR, "/data/moved");
    moved.delete().unwrap();
    assert_holds(&new, 1..=6);
}

#[test]
fn syncing_and_reclaiming_go_on_without_a_free_descriptor() {
    let sim = Sim::new(0);
    let spool = open(&sim);
    put_all(&spool, 1..=31);
    spool.advance(10).unwrap();
    sim.set_out_of_descriptors(true);
    put_all(&spool, 32..=32);
    assert!(matches!(spool.put(&record(33, 300)), Err(Error::Io { .. })));
    spool.sync().unwrap();
    assert_eq!(spool.stats().segments, 11);

    sim.set_out_of_descriptors(false);
    put_all(&spool, 33..=33);
    spool.sync().unwrap();
    sim.lose_power();
    assert_holds(&open(&sim), 11..=33);
}

#[test]
fn a_drained_spool_gives_its_space_back_on_a_disk_that_another_program_filled() {
    for reopens in [false, true] {
        let sim = Sim::new(0);
        let open = || Options::simulated(&sim).open(DIR).unwrap();
        let mut spool = open();
        put_all(&spool, 1..=100);
        spool.put(&record(101, 20_000)).unwrap();
        if reopens {
            sim.kill();
            spool = open();
        }
        sim.set_free_space(Some(0));
        spool.advance(101).unwrap();
        assert_eq!(spool.put(&record(102, 15_000)).unwrap(), 102);
        assert_eq!(spool.stats().segments, 1);
    }
}

#[test]
fn the_log_goes_on_through_a_segment_that_a_failed_put_left_empty() {
    let sim = Sim::new(0);
    let spool = open(&sim);
    put_all(&spool, 1..=2);
    spool.sync().unwrap();
    let mut files = sim.files();
    let id = Meta::decode(&files[&Path::new(DIR).join("meta")])
        .unwrap()
        .id;
    for number in [2, 3] {
        let name = SegmentName {
            number,
            first_seq: 3,
        };
        files.insert(
            Path::new(DIR).join(name.to_string()),
            Header { id, name }.encode().into(),
        );
    }

    let sim = Sim::with_files(0, &files);
    let spool = open(&sim);
    assert_eq!(spool.stats().segments, 3);
    put_all(&spool, 3..=3);
    sim.kill();
    assert_holds(&open(&sim), 1..=3);
}

#[test]
fn a_reclaimed_segment_gives_its_space_back() {
    let sim = Sim::new(0);
    let spool = open(&sim);
    put_all(&spool, 1..=3);
    spool.sync().unwrap();
    sim.set_free_space(Some(0));
    let before = spool.stats().disk_bytes;
    spool.advance(2).unwrap();
    spool.sync().unwrap();
    let free_space = sim.free_space();
    assert_eq!(
        (spool.stats().segments, free_space),
        (1, before - spool.stats().disk_bytes)
    );
}
