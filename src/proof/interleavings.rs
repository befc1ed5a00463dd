//! The queue's threads, in the orders that the model checker `shuttle` chooses.
//!
//! The real code runs on the simulated disk. No timeout runs out, so a lost wake-up is a deadlock,
//! which fails the test. `.ci/interleavings` runs these.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use shuttle::future::block_on;
use shuttle::scheduler::{PctScheduler, RandomScheduler};
use shuttle::thread::{self, JoinHandle};
use shuttle::{Config, Runner};

use super::{DIR, record, scaled};
use crate::disk::sim::{Fault, Sim};
use crate::spool::group_commit::{GroupCommit, Request};
use crate::{Compression, Durability, Error, Options, Result, Spool};

const FOR_EVER: Duration = Duration::MAX;

/// Runs `test` under uniformly random schedules, and under ones that aim at rare races.
fn in_many_orders(test: impl Fn() + Clone + Send + Sync + 'static) {
    let runs = scaled(500) as usize;
    let mut config = Config::new();
    config.stack_size = 1 << 20;
    Runner::new(RandomScheduler::new_from_seed(1, runs), config.clone()).run(test.clone());
    Runner::new(PctScheduler::new_from_seed(2, 4, runs), config).run(test);
}

/// Two records fit in a segment.
fn options(sim: &Sim) -> Options {
    let options = Options::simulated(sim).with_background_threads();
    options.segment_size(400).sync_interval(FOR_EVER)
}

fn on_thread<T: Send + 'static>(
    spool: &Spool,
    run: impl FnOnce(&Spool) -> T + Send + 'static,
) -> JoinHandle<T> {
    let spool = spool.clone();
    thread::spawn(move || run(&spool))
}

fn unless_closed<T>(result: Result<T>) -> Option<T> {
    match result {
        Err(Error::Closed) => None,
        result => Some(result.unwrap()),
    }
}

fn reopen_after_power_loss(sim: &Sim) -> Spool {
    sim.lose_power();
    Options::simulated(sim).open(DIR).unwrap()
}

#[test]
fn a_caller_is_served_by_the_running_group_or_the_next() {
    static SHARED_GROUPS: AtomicU64 = AtomicU64::new(0);
    in_many_orders(|| {
        // These atomics are not the model's, so reading one does not switch threads.
        let shared = Arc::new((GroupCommit::default(), [0; 4].map(AtomicU64::new)));
        let callers = [(); 4].map(|()| {
            let shared = shared.clone();
            thread::spawn(move || {
                let (commit, [next_seq, synced_seq, started, finished]) = &*shared;
                for _ in 0..3 {
                    let seq = next_seq.fetch_add(1, Relaxed) + 1;
                    let work = |request: Request| {
                        let earlier = started.fetch_add(1, Relaxed);
                        assert_eq!(earlier, finished.load(Relaxed), "two groups run at once");
                        thread::yield_now();
                        synced_seq.fetch_max(request.seq, Relaxed);
                        finished.fetch_add(1, Relaxed);
                        Ok(())
                    };
                    let with_cursor = false;
                    let (group, is_leader) = commit.join(Request { seq, with_cursor });
                    let finished_before = finished.load(Relaxed);
                    if is_leader {
                        commit.lead(&group, work).unwrap();
                    } else {
                        assert!(commit.follow(&group));
                        SHARED_GROUPS.fetch_add(1, Relaxed);
                    }
                    assert!(synced_seq.load(Relaxed) >= seq);
                    assert!(group.number <= finished_before + 1, "it was overtaken");
                }
            })
        });
        for caller in callers {
            caller.join().unwrap();
        }
    });
    assert!(SHARED_GROUPS.load(Relaxed) > 0);
}

#[test]
fn every_confirmed_commit_survives_even_when_a_call_fails() {
    static RUNS: AtomicU64 = AtomicU64::new(0);
    in_many_orders(|| {
        let seed = RUNS.fetch_add(1, Relaxed);
        let sim = Sim::new(seed);
        let spool = options(&sim)
            .durability(Durability::EachCommit)
            .open(DIR)
            .unwrap();
        sim.schedule(seed % 150, Fault::FailOnce);
        let writers = [10, 20, 30].map(|first| {
            on_thread(&spool, move |spool| {
                let put = |stamp| Some((spool.put(&record(stamp, 100)).ok()?, stamp));
                (first..first + 2).filter_map(put).collect::<Vec<_>>()
            })
        });
        let confirmed = writers.map(|writer| writer.join().unwrap()).concat();
        assert!(confirmed.len() == 6 || sim.was_struck());
        let reopened = reopen_after_power_loss(&sim);
        for (seq, stamp) in confirmed {
            assert_eq!(reopened.get(seq).unwrap(), record(stamp, 100));
        }
    });
}

#[test]
fn a_sync_makes_the_callers_own_put_and_advance_durable() {
    in_many_orders(|| {
        let sim = Sim::new(0);
        let spool = options(&sim).open(DIR).unwrap();
        let callers = [(); 3].map(|()| {
            on_thread(&spool, |spool| {
                spool.put_batch(&[record(1, 100), record(2, 100)]).unwrap();
                spool.advance(1).unwrap();
                spool.sync().unwrap();
                assert_eq!(spool.last_write_data().unwrap(), Some(record(2, 100)));
            })
        });
        for caller in callers {
            caller.join().unwrap();
        }
        let stats = reopen_after_power_loss(&sim).stats();
        assert_eq!((stats.write_seq, stats.read_seq), (6, 4));
    });
}

#[test]
fn a_writer_and_a_reader_wake_each_other_through_a_small_cap() {
    // Room for three records, and for one.
    for cap in [600, 200] {
        in_many_orders(move || {
            let spool = options(&Sim::new(0)).max_bytes(cap).open(DIR).unwrap();
            let writer = on_thread(&spool, |spool| {
                for stamp in 1..=8 {
                    spool.put_timeout(&record(stamp, 100), FOR_EVER).unwrap();
                }
            });
            let mut reader = spool.reader(1).unwrap();
            for stamp in 1..=8 {
                let batch = reader.read_batch_timeout(1, FOR_EVER).unwrap();
                assert_eq!(batch.first().unwrap().bytes(), record(stamp, 100));
                spool.advance(1).unwrap();
            }
            writer.join().unwrap();
        });
    }
}

#[test]
fn a_close_wakes_every_waiter_and_keeps_exactly_what_had_returned() {
    for compression in [Compression::None, Compression::Lz4] {
        in_many_orders(move || {
            let sim = Sim::new(0);
            let spool = options(&sim).compression(compression).open(DIR).unwrap();
            spool.put(&record(1, 100)).unwrap();
            let mut reader = spool.reader(1).unwrap().synced_only();
            let follower = thread::spawn(move || {
                while unless_closed(reader.read_batch_timeout(9, FOR_EVER)).is_some() {}
            });
            let writer = on_thread(&spool, |spool| {
                let put = |stamp| unless_closed(spool.put(&record(stamp, 100)));
                (2..=14).map_while(put).last().unwrap_or(1)
            });
            let syncer = on_thread(&spool, |spool| unless_closed(spool.sync()));
            let closers = [(); 2].map(|()| {
                let sim = sim.clone();
                on_thread(&spool, move |spool| {
                    let closed = unless_closed(spool.close());
                    (closed, sim.files())
                })
            });

            let write_seq = writer.join().unwrap();
            follower.join().unwrap();
            syncer.join().unwrap();
            let [first, second] = closers.map(|closer| closer.join().unwrap());
            assert!(first.0.is_some() != second.0.is_some());
            let files = sim.files();
            assert!(
                first.1 == files && second.1 == files,
                "a file changed after the close"
            );
            let reopened = reopen_after_power_loss(&sim);
            assert_eq!(reopened.read_batch(99).unwrap().seqs(), 1..write_seq + 1);
        });
    }
}

#[test]
fn a_close_keeps_an_advance_that_had_returned() {
    in_many_orders(|| {
        let sim = Sim::new(0);
        let spool = options(&sim).open(DIR).unwrap();
        spool.put_batch(&[record(1, 100), record(2, 100)]).unwrap();
        // A sync of records would wait for the advance by itself.
        spool.sync().unwrap();
        let consumer = on_thread(&spool, |spool| {
            (0..2)
                .map_while(|_| unless_closed(spool.advance(1)))
                .count() as u64
        });
        spool.close().unwrap();
        let advanced = consumer.join().unwrap();
        assert_eq!(reopen_after_power_loss(&sim).stats().read_seq, advanced + 1);
    });
}

#[test]
fn read_seq_reaches_the_slowest_consumer_in_any_order_of_acknowledgements() {
    in_many_orders(|| {
        let spool = options(&Sim::new(0)).open(DIR).unwrap();
        spool
            .put_batch(&[1, 2, 3].map(|stamp| record(stamp, 10)))
            .unwrap();
        let mut workers = Vec::new();
        for mut consumer in ["a", "b"].map(|name| spool.consumer(name).unwrap()) {
            consumer.read_batch(3).unwrap();
            for seqs in [1..2, 2..4] {
                let acker = consumer.acker();
                workers.push(thread::spawn(move || acker.ack_range(seqs).unwrap()));
            }
        }
        for worker in workers {
            worker.join().unwrap();
        }
        assert_eq!(spool.stats().read_seq, 4);
    });
}

#[test]
fn a_close_keeps_the_consumers_and_acknowledgements_that_had_returned() {
    in_many_orders(|| {
        let sim = Sim::new(0);
        let spool = options(&sim).open(DIR).unwrap();
        spool.put(&record(1, 100)).unwrap();
        spool.consumer("idle").unwrap();
        let worker = on_thread(&spool, |spool| {
            let mut consumer = unless_closed(spool.consumer("new"))?;
            let read = unless_closed(consumer.read_batch(1));
            let acknowledged = read.and_then(|batch| unless_closed(consumer.ack_batch(&batch)));
            Some(1 + u64::from(acknowledged.is_some()))
        });
        spool.close().unwrap();
        let position = worker.join().unwrap();
        let found = reopen_after_power_loss(&sim).consumers().unwrap();
        assert_eq!(found.get(1).map(|new| new.position), position);
    });
}

#[test]
fn tasks_that_wait_for_room_and_for_syncs_are_woken() {
    for (cap, retained) in [(600, 0), (200, 0), (600, u64::MAX), (200, u64::MAX)] {
        in_many_orders(move || {
            let mut options = options(&Sim::new(0)).max_bytes(cap);
            if retained > 0 {
                options = options.retain_bytes(retained);
            }
            let spool = options.open(DIR).unwrap();
            let mut consumer = spool.consumer("only").unwrap();
            let writers = [(); 2].map(|()| {
                on_thread(&spool, |spool| {
                    for _ in 0..3 {
                        let seq = block_on(spool.put_async(record(1, 100))).unwrap();
                        block_on(spool.synced(seq)).unwrap();
                        assert!(spool.stats().synced_seq >= seq);
                    }
                })
            });
            while consumer.position() <= 6 {
                let batch = block_on(consumer.read_batch_async(2)).unwrap();
                consumer.ack_batch(&batch).unwrap();
            }
            for writer in writers {
                writer.join().unwrap();
            }
        });
    }
}

#[test]
fn writers_that_are_held_back_go_on() {
    for compression in [Compression::None, Compression::Lz4] {
        in_many_orders(move || {
            let options = options(&Sim::new(0)).segment_size(1);
            let spool = options.compression(compression).open(DIR).unwrap();
            let writers = [(); 2].map(|()| {
                on_thread(&spool, |spool| {
                    for stamp in 0..10 {
                        spool.put(&record(stamp, 100)).unwrap();
                    }
                })
            });
            for writer in writers {
                writer.join().unwrap();
            }
            assert_eq!(spool.read_batch(99).unwrap().len(), 20);
        });
    }
}
