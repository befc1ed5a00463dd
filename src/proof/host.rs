//! A host that drives a persister step by step, and checks each answer against what it was told.

use std::collections::VecDeque;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use bson::{Timestamp, rawdoc};
use parking_lot::Mutex;

use super::Verdict;
use super::ops::Crash;
use crate::disk::Dir;
use crate::disk::sim::{Fault, Sim};
use crate::persister::{Checkpoint, CheckpointStore, Persister, PersisterOptions, Stage};
use crate::{BoxError, OpTime, Options, Result};

const LOG_DIR: &str = "/data";
pub(super) const SPOOL_DIR: &str = "/data/spool/diskqueue-rs0";

/// The entries repeat with this period.
const PERIOD: u32 = 14;
/// The first and last entry of each transaction in a period: one alone, and three that overlap.
const TRANSACTIONS: [(u32, u32); 4] = [(3, 5), (8, 10), (9, 12), (11, 13)];

/// The first entries of the transactions that are open after entry `number`.
fn open_after(number: u32) -> VecDeque<u32> {
    let place = number % PERIOD;
    let open = TRANSACTIONS
        .iter()
        .filter(|&&(first, last)| (first..last).contains(&place));
    open.map(|(first, _)| number - place + first).collect()
}

fn entry(number: u32) -> Vec<u8> {
    let place = number % PERIOD;
    let transaction = TRANSACTIONS
        .iter()
        .find(|&&(first, last)| place == first || place == last);
    let (op, o) = match transaction {
        Some(&(first, _)) if place == first => {
            ("c", rawdoc! { "applyOps": [], "partialTxn": true })
        }
        Some(_) => ("c", rawdoc! { "applyOps": [] }),
        None => ("i", rawdoc! { "text": "x".repeat(100) }),
    };
    let session = transaction.map_or(0, |&(first, _)| i64::from(first));
    let ts = Timestamp {
        time: number,
        increment: 1,
    };
    rawdoc! { "lsid": { "id": session }, "op": op, "o": o, "ts": ts, "t": 1_i64 }.into_bytes()
}

fn acknowledged(checkpoint: &Checkpoint) -> u32 {
    checkpoint
        .applied
        .map_or(number(checkpoint.ckpt), |ts| ts.time)
}

pub(super) fn number(time: Option<OpTime>) -> u32 {
    time.map_or(0, |time| time.ts.time)
}

/// A store on another machine. It calls the disk before and after it takes effect, so that faults
/// strike on both sides.
struct RemoteStore {
    history: Arc<Mutex<Vec<Checkpoint>>>,
    network: Dir,
}

impl CheckpointStore for RemoteStore {
    fn load(&mut self) -> Result<Option<Checkpoint>, BoxError> {
        self.network.list()?;
        Ok(self.history.lock().last().cloned())
    }

    fn store(&mut self, checkpoint: &Checkpoint) -> Result<(), BoxError> {
        self.network.list()?;
        self.history.lock().push(checkpoint.clone());
        self.network.list()?;
        Ok(())
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Step {
    Inject(u32),
    Sync,
    StartApply,
    Pull(usize),
    Acknowledge,
    Close,
    Crash(Crash),
    Schedule(u64, Fault),
    FreeSpace(Option<u64>),
}

/// What the host has been told, as entry numbers.
#[derive(Default)]
struct Known {
    /// Given to `inject_batch`, whether or not it succeeded.
    offered: u32,
    injected: u32,
    /// A kill keeps these.
    spooled: u32,
    /// A power loss keeps these.
    synced: u32,
    delivered: u32,
    /// What a restart must deliver before the entry after `delivered`.
    to_deliver_again: VecDeque<u32>,
    /// Given to `acknowledge`, whether or not it succeeded.
    applied: u32,
    ack_ts: Option<Timestamp>,
    checkpoint: Checkpoint,
}

pub(super) struct Life {
    pub sim: Sim,
    /// `None` for the checkpoint file.
    remote: Option<Arc<Mutex<Vec<Checkpoint>>>>,
    persister: Option<Persister>,
    known: Known,
}

impl Life {
    pub fn new(sim: Sim, is_remote: bool) -> Life {
        Life {
            sim,
            remote: is_remote.then(Arc::default),
            persister: None,
            known: Known::default(),
        }
    }

    /// The last checkpoint seen.
    pub fn checkpoint(&self) -> &Checkpoint {
        &self.known.checkpoint
    }

    fn open(&self) -> Result<Persister> {
        let spool = Options::simulated(&self.sim).segment_size(600);
        let network = spool.open_dir(Path::new("/"))?;
        let options = PersisterOptions::new().spool(spool);
        match self.remote.clone() {
            Some(history) => {
                options.open_with_store(LOG_DIR, "rs0", RemoteStore { history, network })
            }
            None => options.open(LOG_DIR, "rs0"),
        }
    }

    /// A call may fail only after a fault, or on a full disk if it `needs_space`.
    fn allow_failure<T>(&self, result: Result<T>, needs_space: bool) -> Verdict<Option<T>> {
        match result {
            // Nobody hears what a dead process returns.
            _ if self.sim.is_dead() => Ok(None),
            Ok(value) => Ok(Some(value)),
            Err(_) if self.sim.was_struck() || (needs_space && self.sim.is_bounded()) => Ok(None),
            Err(error) => Err(format!("failed for no reason: {error}")),
        }
    }

    fn start(&mut self) -> Verdict {
        let is_new = self.known.checkpoint == Checkpoint::default();
        let Some(persister) = self.allow_failure(self.open(), is_new)? else {
            return Ok(());
        };
        self.observe(&persister)?;
        let known = &mut self.known;
        let (ckpt, resume) = (
            number(known.checkpoint.ckpt),
            number(persister.resume().unwrap()),
        );
        require!(
            resume >= known.spooled.max(ckpt),
            "the fetcher is sent back to {resume}"
        );
        require!(
            resume <= known.offered,
            "the fetcher is sent ahead to {resume}"
        );
        (known.injected, known.spooled) = (resume, resume);
        (known.delivered, known.ack_ts) = (acknowledged(&known.checkpoint), None);
        known.to_deliver_again = open_after(known.delivered);
        self.persister = Some(persister);
        Ok(())
    }

    /// Checks the stored checkpoint against the one before.
    fn observe(&mut self, persister: &Persister) -> Verdict {
        let checkpoint = persister.checkpoint().unwrap();
        follows(&self.known.checkpoint, &checkpoint)?;
        let ckpt = number(checkpoint.ckpt);
        let last = acknowledged(&checkpoint);
        require!(last <= self.known.applied, "{last} was never applied");
        let needed = open_after(last).front().copied().unwrap_or(last + 1);
        require!(
            ckpt + 1 == needed,
            "a restart reads after {ckpt}, and needs {needed}"
        );
        if checkpoint.oplog_disk_queue.is_none() {
            require!(
                !self.sim.exists(SPOOL_DIR),
                "the spool has outlived its name"
            );
        }
        self.known.checkpoint = checkpoint;
        Ok(())
    }

    pub fn step(&mut self, step: Step) -> Verdict {
        match step {
            Step::Crash(crash) => self.crash(crash),
            Step::Schedule(calls, fault) => self.sim.schedule(calls, fault),
            Step::FreeSpace(free) => self.sim.set_free_space(free),
            _ if self.sim.is_dead() => {}
            _ => {
                if self.persister.is_none() {
                    self.start()?;
                }
                if let Some(persister) = self.persister.clone().filter(|_| !self.sim.is_dead()) {
                    let called = self.call(&persister, step);
                    called.map_err(|broken| format!("{step:?}: {broken}"))?;
                }
            }
        }
        Ok(())
    }

    fn call(&mut self, persister: &Persister, step: Step) -> Verdict {
        let (stage, mut has_synced) = (self.known.checkpoint.stage, false);
        match step {
            Step::Inject(count) => self.inject(persister, count)?,
            Step::Sync => has_synced = self.allow_failure(persister.sync(), false)?.is_some(),
            Step::StartApply => _ = self.allow_failure(persister.start_disk_apply(), false)?,
            Step::Pull(count) => self.pull(persister, count)?,
            Step::Acknowledge => self.acknowledge(persister)?,
            _ => {
                self.persister = None;
                return self.allow_failure(persister.close(), false).map(drop);
            }
        }
        self.observe(persister)?;
        if has_synced || self.known.checkpoint.stage > stage {
            self.known.synced = self.known.spooled;
        }
        Ok(())
    }

    fn inject(&mut self, persister: &Persister, count: u32) -> Verdict {
        let last = self.known.injected + count;
        let entries: Vec<_> = (self.known.injected + 1..=last).map(entry).collect();
        let before = persister.status();
        self.known.offered = self.known.offered.max(last);
        if self
            .allow_failure(persister.inject_batch(&entries), true)?
            .is_none()
        {
            return Ok(());
        }
        self.known.injected = last;
        if before.fetch_stage.max(self.known.checkpoint.stage) == Stage::StoreMemoryApply {
            let write_seq = persister.status().spool_write_seq;
            require!(
                write_seq == before.spool_write_seq,
                "a put after the hand-over"
            );
        } else {
            self.known.spooled = last;
        }
        Ok(())
    }

    fn pull(&mut self, persister: &Persister, count: usize) -> Verdict {
        let Some(entries) = self.allow_failure(persister.pull(count, Duration::ZERO), false)?
        else {
            return Ok(());
        };
        let known = &mut self.known;
        let has_repeats = !known.to_deliver_again.is_empty() && known.delivered == known.injected;
        let is_due = known.checkpoint.stage > Stage::StoreDiskNoApply
            && (known.delivered < known.injected || has_repeats);
        require!(
            entries.is_empty() != is_due,
            "{entries:?} after {}",
            known.delivered
        );
        for bytes in entries.iter() {
            let due = known.to_deliver_again.pop_front().unwrap_or_else(|| {
                known.delivered += 1;
                known.delivered
            });
            let got = number(OpTime::of(bytes));
            require!(bytes == entry(due), "{got} came in place of {due}");
        }
        known.ack_ts = entries.ack_ts().or(known.ack_ts);
        Ok(())
    }

    fn acknowledge(&mut self, persister: &Persister) -> Verdict {
        let Some(ts) = self.known.ack_ts else {
            return Ok(());
        };
        self.known.applied = self.known.applied.max(ts.time);
        if self
            .allow_failure(persister.acknowledge(ts), false)?
            .is_some()
        {
            let stored = acknowledged(&persister.checkpoint().unwrap());
            require!(
                stored == ts.time,
                "{stored} is stored in place of {}",
                ts.time
            );
        }
        Ok(())
    }

    fn crash(&mut self, crash: Crash) {
        match crash {
            Crash::Kill => self.sim.kill(),
            Crash::KillAndEvict => {
                self.sim.kill();
                self.sim.evict_cache();
            }
            Crash::PowerLoss => self.sim.lose_power(),
        }
        if crash != Crash::Kill {
            self.known.spooled = self.known.synced;
        }
        self.persister = None;
    }

    pub fn run(&mut self, steps: impl IntoIterator<Item = Step>) -> Verdict {
        steps.into_iter().try_for_each(|step| self.step(step))
    }

    /// Crashes, and requires an undisturbed run to deliver the rest and clean up for good.
    pub fn finish(&mut self, crash: Crash) -> Verdict {
        use Step::{Acknowledge, FreeSpace, Inject, Pull, StartApply};
        self.run([Step::Crash(crash), FreeSpace(None), StartApply])?;
        self.step(Inject(PERIOD - self.known.injected % PERIOD))?;
        while self.known.delivered < self.known.injected {
            self.run([Pull(20), Acknowledge])?;
        }
        self.run([Pull(1), Step::Crash(Crash::PowerLoss), Pull(1)])?;
        let Known {
            checkpoint,
            injected,
            ..
        } = &self.known;
        let is_done = checkpoint.oplog_disk_queue.is_none() && number(checkpoint.ckpt) == *injected;
        require!(is_done, "it ends with {checkpoint:?}");
        let history = self
            .remote
            .iter()
            .flat_map(|history| history.lock().clone());
        let history: Vec<_> = history.collect();
        history
            .windows(2)
            .try_for_each(|pair| follows(&pair[0], &pair[1]))
    }
}

/// Nothing that was stored is taken back.
fn follows(old: &Checkpoint, new: &Checkpoint) -> Verdict {
    let keeps_its_end = old.stage < Stage::StoreMemoryApply
        || old.oplog_disk_queue_apply_finish_ts == new.oplog_disk_queue_apply_finish_ts;
    let moves_on = number(old.ckpt) <= number(new.ckpt) && acknowledged(old) <= acknowledged(new);
    require!(
        keeps_its_end && old.stage <= new.stage && moves_on,
        "{new:?} follows {old:?}"
    );
    Ok(())
}
