//! A worker through kills, power losses, failed calls and records that end the process.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::thread;
use std::time::Duration;

use fastrand::Rng;
use futures_lite::future::{block_on, yield_now};
use parking_lot::Mutex;

use super::ingest::world::{TEST_TIMEOUT, wait_until};
use super::{DIR, Verdict, outcome, scaled};
use crate::disk::sim::{Fault, Sim};
use crate::inspect::DeadLetters;
use crate::{Options, PermanentError, Record, Spool, Worker};

const MAX_ATTEMPTS: u32 = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Behavior {
    Succeed,
    FailOnce,
    FailAlways,
    EndProcess,
}

/// What the handler has seen. A record is known by the ID in its payload, which is never reused.
#[derive(Default)]
struct Ledger {
    behaviors: Vec<Behavior>,
    call_counts: BTreeMap<usize, u32>,
    handled_ids: BTreeSet<usize>,
    /// The process ends at the call that takes this to 0.
    remaining_calls: u64,
    has_process_ended: bool,
}

struct World {
    sim: Sim,
    rng: Rng,
    /// The ID of each record that the spool has had, by sequence number.
    stored_ids: Vec<usize>,
    ledger: Mutex<Ledger>,
}

fn parse_id(record: Record<'_>) -> usize {
    usize::from_le_bytes(record.payload().unwrap().try_into().unwrap())
}

impl World {
    fn new(seed: u64) -> World {
        World {
            sim: Sim::new(seed),
            rng: Rng::with_seed(seed),
            stored_ids: Vec::new(),
            ledger: Mutex::default(),
        }
    }

    fn handle_record(&self, record: Record<'_>) -> Result<(), &'static str> {
        let (id, mut ledger) = (parse_id(record), self.ledger.lock());
        if ledger.has_process_ended || self.sim.is_dead() {
            return Err("the process has ended");
        }
        let call_count = *ledger
            .call_counts
            .entry(id)
            .and_modify(|count| *count += 1)
            .or_insert(1);
        ledger.remaining_calls -= 1;
        match ledger.behaviors[id] {
            behavior if behavior == Behavior::EndProcess || ledger.remaining_calls == 0 => {
                ledger.has_process_ended = true;
                self.sim.kill();
                Err("the process has ended")
            }
            Behavior::FailAlways => Err("it always fails"),
            Behavior::FailOnce if call_count == 1 => Err("it fails once"),
            _ => {
                ledger.handled_ids.insert(id);
                Ok(())
            }
        }
    }

    fn open_spool(&mut self) -> Verdict<Option<Spool>> {
        let options = Options::simulated(&self.sim).segment_size(1 << 10);
        let spool = outcome(&self.sim, options.open(DIR))?;
        if let Some(spool) = &spool {
            self.stored_ids.truncate(spool.stats().write_seq as usize);
        }
        Ok(spool)
    }

    fn put_records(&mut self, spool: &Spool, count: usize) -> Verdict {
        for _ in 0..count {
            let behavior = match self.rng.u8(..20) {
                0 => Behavior::EndProcess,
                1 | 2 => Behavior::FailAlways,
                3 | 4 => Behavior::FailOnce,
                _ => Behavior::Succeed,
            };
            let behaviors = &mut self.ledger.get_mut().behaviors;
            let id = behaviors.len();
            behaviors.push(behavior);
            // A put that fails may still be found by the next open.
            self.stored_ids.push(id);
            if outcome(&self.sim, spool.put_bytes(&id.to_le_bytes()))?.is_none() {
                break;
            }
        }
        Ok(())
    }

    /// One process. Returns whether its worker became idle.
    fn run_process(
        &mut self,
        put_count: usize,
        max_attempts: Option<u32>,
        max_calls: u64,
    ) -> Verdict<bool> {
        let ledger = self.ledger.get_mut();
        (ledger.has_process_ended, ledger.remaining_calls) = (false, max_calls);
        let mut is_idle = false;
        let spool = self.open_spool()?;
        if let Some(spool) = &spool {
            self.put_records(spool, put_count)?;
            if let Some(mut worker) = outcome(&self.sim, spool.worker("worker"))? {
                if let Some(max_attempts) = max_attempts {
                    worker = worker.max_attempts(max_attempts);
                }
                let worker = worker
                    .concurrency(self.rng.usize(1..6))
                    .backoff(Duration::ZERO, Duration::ZERO);
                let is_async = self.rng.bool();
                is_idle = self.run_worker(&worker, is_async);
            }
        }
        // Dropping the spool first would close it.
        self.sim.kill();
        Ok(is_idle)
    }

    fn run_worker(&self, worker: &Worker, is_async: bool) -> bool {
        thread::scope(|scope| {
            let run = scope.spawn(|| match is_async {
                true => block_on(worker.run_async(async |record| {
                    yield_now().await;
                    self.handle_record(record.as_record())
                })),
                false => worker.run(|record| self.handle_record(record)),
            });
            let has_ended = || self.ledger.lock().has_process_ended || self.sim.is_dead();
            wait_until(|| {
                has_ended() || run.is_finished() || worker.wait_until_idle(Duration::ZERO)
            });
            let is_idle = !has_ended() && !run.is_finished();
            self.ledger.lock().has_process_ended = true;
            self.sim.kill();
            assert_eq!(worker.shutdown(TEST_TIMEOUT).running_handlers, 0);
            is_idle
        })
    }

    fn run_until_idle(&mut self) -> Verdict {
        self.sim.schedule(u32::MAX.into(), Fault::FailOnce);
        for _ in 0..200 {
            if self.run_process(0, Some(MAX_ATTEMPTS), u64::MAX)? {
                return Ok(());
            }
        }
        Err("the worker never becomes idle".into())
    }

    fn open_dead_letters(&self) -> crate::Result<DeadLetters> {
        DeadLetters::open_with(Options::simulated(&self.sim), Path::new(DIR))
    }

    /// Requires that each record is handled or set aside, and returns the IDs of the dead letters.
    fn check_nothing_is_lost(&self) -> Verdict<Vec<usize>> {
        let mut letter_ids = Vec::new();
        for letter in self.open_dead_letters().unwrap().list().unwrap() {
            let letter = letter.unwrap();
            let (id, seq) = (parse_id(letter.record().unwrap()), letter.seqs.start);
            require!(
                self.stored_ids[seq as usize - 1] == id,
                "the letter of record {seq} is invented"
            );
            letter_ids.push(id);
        }
        let ledger = self.ledger.lock();
        for id in &self.stored_ids {
            require!(
                ledger.handled_ids.contains(id) || letter_ids.contains(id),
                "record {id} is lost"
            );
        }
        Ok(letter_ids)
    }
}

fn run_with_faults(seed: u64) -> Verdict {
    let mut world = World::new(seed);
    let is_resubmitting = world.rng.bool();
    for _ in 0..8 {
        if world.rng.bool() {
            let fault = [Fault::Die, Fault::Die, Fault::FailOnce][world.rng.usize(..3)];
            world.sim.schedule(world.rng.u64(..250), fault);
        }
        if is_resubmitting {
            // It fails before the spool exists, or at a fault.
            let _ = world
                .open_dead_letters()
                .and_then(|letters| letters.resubmit(|_| world.rng.bool()));
        }
        let (put_count, max_attempts) = (
            world.rng.usize(..25),
            world.rng.bool().then_some(MAX_ATTEMPTS),
        );
        let max_calls = world.rng.u64(1..80);
        world.run_process(put_count, max_attempts, max_calls)?;
        if world.rng.bool() {
            world.sim.lose_power();
        }
    }
    world.run_until_idle()?;
    let letter_ids = world.check_nothing_is_lost()?;
    let distinct_count = BTreeSet::from_iter(&letter_ids).len();
    require!(
        is_resubmitting || distinct_count == letter_ids.len(),
        "a record is set aside twice"
    );
    Ok(())
}

#[test]
fn crashes_lose_no_record() {
    for seed in 0..scaled(150) {
        run_with_faults(seed).unwrap_or_else(|broken| panic!("seed {seed}: {broken}"));
    }
}

#[test]
fn only_failing_records_are_set_aside() {
    for seed in 0..scaled(60) {
        let mut world = World::new(seed);
        world.run_process(50, Some(MAX_ATTEMPTS), u64::MAX).unwrap();
        for round in 1..=2 {
            world.run_until_idle().unwrap();
            let mut letter_ids = world.check_nothing_is_lost().unwrap();
            letter_ids.sort_unstable();
            let ledger = world.ledger.lock();
            let is_failing = |id: &usize| {
                matches!(
                    ledger.behaviors[*id],
                    Behavior::FailAlways | Behavior::EndProcess
                )
            };
            assert_eq!(
                letter_ids,
                Vec::from_iter((0..50).filter(is_failing)),
                "seed {seed}"
            );
            for id in letter_ids
                .iter()
                .filter(|&&id| ledger.behaviors[id] == Behavior::EndProcess)
            {
                // An attempt that another record's crash prevented can count as the first.
                let expected = round * (MAX_ATTEMPTS - 1)..=round * MAX_ATTEMPTS;
                assert!(
                    expected.contains(&ledger.call_counts[id]),
                    "seed {seed}, record {id}"
                );
            }
            world
                .open_dead_letters()
                .unwrap()
                .resubmit(|_| true)
                .unwrap();
        }
    }
}

#[test]
fn backlog_that_has_filled_the_disk_drains_past_dead_letters() {
    let sim = Sim::new(0);
    let options = Options::simulated(&sim)
        .segment_size(256 << 10)
        .with_background_threads();
    let spool = options.open(DIR).unwrap();
    drop(spool.worker("worker").unwrap());
    sim.set_free_space(Some(2 << 20));
    while spool.put_bytes(&[0; 1000]).is_ok() {}
    sim.set_free_space(Some(0));

    let worker = spool.worker("worker").unwrap();
    thread::scope(|scope| {
        scope.spawn(|| {
            worker.run(|record| match record.seq() % 100 {
                0 => Err(PermanentError::new("rejected")),
                _ => Ok(()),
            })
        });
        let is_idle = worker.wait_until_idle(TEST_TIMEOUT);
        worker.shutdown(TEST_TIMEOUT);
        assert!(is_idle, "{:?}", worker.stats());
    });
    let letter_count = spool.stats().write_seq / 100;
    assert!(letter_count >= 10);
    sim.set_free_space(Some(0));
    let letters = DeadLetters::open_with(options, Path::new(DIR)).unwrap();
    assert_eq!(letters.purge(|_| true).unwrap(), letter_count);
    assert_eq!(letters.list().unwrap().count(), 0);
}
