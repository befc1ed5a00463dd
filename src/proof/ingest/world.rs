//! Processes that use one ingest directory in turn, and the ledger by which they are judged.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use fastrand::Rng;
use parking_lot::Mutex;

use crate::disk::sim::{Fault, Sim};
use crate::ingest::{Delivery, Durable, Ingest, IngestOptions, Receipt, Unconfirmed};
use crate::proof::Verdict;
use crate::{Options, Result};

pub const DIR: &str = "/data/ingest";
/// The first and the last are on shard 0, and the middle one is on shard 1.
const TENANTS: [&str; 3] = ["a", "b", "c"];
/// Only a failing test waits this long.
pub const TEST_TIMEOUT: Duration = Duration::from_secs(60);

/// What submitters were told, and what an idempotent sink did. Events are known by their bodies,
/// which start with a number that rises in the order of submission.
#[derive(Default)]
pub struct Ledger {
    /// Threads of an earlier process can outlive it here, and must not reach the sink.
    process: u64,
    submitted: u64,
    confirmed: Vec<(String, u64)>,
    handed_back: BTreeSet<u64>,
    effects: BTreeMap<String, u64>,
    pub newest_of_tenant: BTreeMap<String, u64>,
    broken: Option<String>,
}

impl Ledger {
    fn apply(&mut self, key: String, tenant_id: &str, number: u64) -> Verdict {
        if let Some(&first) = self.effects.get(&key) {
            require!(first == number, "{key} was event {first}, and is {number}");
            return Ok(());
        }
        let newest = self.newest_of_tenant.insert(tenant_id.into(), number);
        require!(newest < Some(number), "{number} came after {newest:?}");
        self.effects.insert(key, number);
        Ok(())
    }

    fn judge(&self) -> Verdict {
        self.broken.clone().map_or(Ok(()), Err)?;
        for (key, number) in &self.confirmed {
            require!(self.effects.get(key) == Some(number), "{number} is lost");
        }
        for number in self.effects.values() {
            require!(!self.handed_back.contains(number), "{number} was written");
        }
        Ok(())
    }
}

/// A machine, through the lives of several processes.
pub struct World {
    pub sim: Sim,
    pub options: IngestOptions,
    pub ledger: Arc<Mutex<Ledger>>,
}

pub struct Submitted {
    number: u64,
    pub receipt: Receipt,
}

fn body_of(number: u64, len: usize) -> Vec<u8> {
    let mut body = format!("{number:08}").into_bytes();
    body.resize(8 + len, b'.');
    body
}

fn number_of(body: &[u8]) -> u64 {
    str::from_utf8(&body[..8]).unwrap().parse().unwrap()
}

#[track_caller]
pub fn wait_until(mut condition: impl FnMut() -> bool) {
    let started = Instant::now();
    while !condition() {
        assert!(started.elapsed() < TEST_TIMEOUT, "it never happened");
        thread::sleep(Duration::from_micros(100));
    }
}

impl World {
    pub fn new(sim: Sim) -> World {
        let (options, ledger) = (IngestOptions::new().shards(2), Arc::default());
        World {
            sim,
            options,
            ledger,
        }
    }

    pub fn options(&self) -> IngestOptions {
        let spool = Options::simulated(&self.sim).segment_size(8 << 10);
        self.options.clone().spool(spool)
    }

    pub fn open(&self) -> Ingest {
        self.options().open(DIR).unwrap()
    }

    pub fn open_with_sink(&self) -> Result<Ingest> {
        let (ledger, process) = (self.ledger.clone(), self.ledger.lock().process);
        let sink = move |delivery: &Delivery| {
            let mut ledger = ledger.lock();
            if ledger.process != process {
                return Err("the process is dead".into());
            }
            for event in delivery.events {
                let number = number_of(event.body);
                if let Err(broken) = ledger.apply(delivery.key(event), event.tenant_id, number) {
                    ledger.broken.get_or_insert(broken);
                }
            }
            Ok(())
        };
        self.options().open_with_sink(DIR, sink)
    }

    pub fn submit(&self, ingest: &Ingest, tenant_id: &str, len: usize) -> Submitted {
        let mut ledger = self.ledger.lock();
        ledger.submitted += 1;
        let number = ledger.submitted;
        let receipt = ingest.submit(tenant_id, &body_of(number, len)).unwrap();
        Submitted { number, receipt }
    }

    /// Submits an event while syncs hang, and returns once only its sync is left.
    pub fn submit_until_sync(&self, ingest: &Ingest, tenant_id: &str) -> Submitted {
        let event = self.submit(ingest, tenant_id, 0);
        assert_eq!(event.receipt.wait_timeout(Duration::ZERO), None);
        let end = [body_of(event.number, 0), vec![0]].concat();
        let has_it = |file: &Vec<u8>| memchr::memmem::find(file, &end).is_some();
        wait_until(|| self.sim.files().values().any(has_it));
        event
    }

    /// Fails the sync of one event, and then lets the disk work again.
    pub fn fail_a_sync(&self, ingest: &Ingest, tenant_id: &str) {
        let gate = self.sim.sync_gate.lock();
        let event = self.submit_until_sync(ingest, tenant_id);
        self.sim.schedule(0, Fault::FailForGood);
        drop(gate);
        assert_eq!(
            self.await_outcome(ingest, &event),
            Err(Unconfirmed::Unknown)
        );
        self.sim.schedule(u32::MAX.into(), Fault::FailOnce);
    }

    /// Waits for an event's outcome, and notes it.
    pub fn await_outcome(
        &self,
        ingest: &Ingest,
        event: &Submitted,
    ) -> Result<Durable, Unconfirmed> {
        let outcome = event
            .receipt
            .wait_timeout(TEST_TIMEOUT)
            .expect("an outcome");
        let mut ledger = self.ledger.lock();
        match &outcome {
            Ok(Durable { shard, seq }) => {
                let key = format!("{}-{shard}-{seq}", ingest.instance());
                ledger.confirmed.push((key, event.number));
            }
            Err(Unconfirmed::NotWritten(back)) => {
                assert_eq!(number_of(&back.body), event.number);
                ledger.handed_back.insert(event.number);
            }
            Err(Unconfirmed::Unknown) => {}
        }
        outcome
    }

    pub fn commit(&self, ingest: &Ingest, tenant_id: &str) -> Result<Durable, Unconfirmed> {
        self.await_outcome(ingest, &self.submit(ingest, tenant_id, 0))
    }

    #[track_caller]
    pub fn assert_durable_from(&self, ingest: &Ingest, events: &[Submitted], first_seq: u64) {
        for (event, seq) in events.iter().zip(first_seq..) {
            assert_eq!(self.await_outcome(ingest, event).unwrap().seq, seq);
        }
    }

    pub fn crash(&self, how: fn(&Sim)) {
        how(&self.sim);
        self.ledger.lock().process += 1;
    }

    /// One process, which takes bursts of events until it dies or has had enough.
    pub fn live(&self, rng: &mut Rng, ending: fn(&Sim)) -> Verdict {
        let ingest = match self.open_with_sink() {
            Ok(ingest) => ingest,
            Err(error) => {
                require!(self.sim.was_struck(), "cannot open: {error}");
                self.crash(ending);
                return Ok(());
            }
        };
        let mut events = Vec::new();
        for _ in 0..rng.u8(1..8) {
            for _ in 0..rng.u8(1..8) {
                events.push(self.submit(&ingest, TENANTS[rng.usize(..3)], rng.usize(..900)));
            }
            let last = &events[events.len() - 1].receipt;
            wait_until(|| self.sim.is_dead() || last.wait_timeout(Duration::ZERO).is_some());
        }
        self.crash(ending);
        ingest.shutdown(Duration::ZERO);
        for event in &events {
            require!(event.receipt.outcome().is_some(), "a receipt is left open");
            let _ = self.await_outcome(&ingest, event);
        }
        Ok(())
    }

    /// Cuts the power, then lets a last process deliver all that there is, and a new event on
    /// each shard, which would show a key that is used again.
    pub fn finish(&self) -> Verdict {
        self.crash(Sim::lose_power);
        let ingest = self.open_with_sink().map_err(|error| error.to_string())?;
        for tenant_id in TENANTS {
            require!(self.commit(&ingest, tenant_id).is_ok(), "a commit failed");
        }
        wait_until(|| {
            ingest
                .stats()
                .iter()
                .all(|shard| shard.undelivered_events == 0)
        });
        self.ledger.lock().judge()
    }
}
