//! A sink's outage, on a disk that fills up.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

use fastrand::Rng;
use parking_lot::Mutex;

use super::world::{DIR, TEST_TIMEOUT, wait_until};
use crate::disk::sim::{Fault, Sim};
use crate::format::manifest::dead_letters_name;
use crate::ingest::{
    Delivery, EventError, Ingest, IngestOptions, InstanceId, ShardStats, Sink, StoredEvent,
};
use crate::inspect::DeadLetters;
use crate::proof::scaled;
use crate::{BoxError, Options};

#[derive(Clone, Default)]
struct TestSink {
    is_down: Arc<AtomicBool>,
    /// It rejects each event whose `seq` is a multiple of this.
    rejection_period: Option<u64>,
    /// The shard and the `seq` of each stored event.
    stored: Arc<Mutex<BTreeSet<(u32, u64)>>>,
    /// The calls of `last_confirmed`, with those that failed.
    ask_count: Arc<AtomicU64>,
}

impl TestSink {
    fn check_is_up(&self) -> Result<(), BoxError> {
        match self.is_down.load(SeqCst) {
            true => Err("the sink is down".into()),
            false => Ok(()),
        }
    }
}

impl Sink for TestSink {
    fn deliver(&self, delivery: &Delivery<'_>) -> Result<(), BoxError> {
        self.check_is_up()?;
        for event in delivery.events {
            if self
                .rejection_period
                .is_some_and(|period| event.seq.is_multiple_of(period))
            {
                return Err(EventError::reject(event, "rejected").into());
            }
            self.stored.lock().insert((delivery.shard, event.seq));
        }
        Ok(())
    }

    fn last_confirmed(&self, _: InstanceId, shard: u32) -> Result<Option<u64>, BoxError> {
        self.ask_count.fetch_add(1, SeqCst);
        self.check_is_up()?;
        let stored = self.stored.lock();
        let last = stored.range((shard, 0)..(shard + 1, 0)).next_back();
        Ok(Some(last.map_or(0, |&(_, seq)| seq)))
    }
}

fn open(spool: Options, shard_count: u32, sink: &TestSink) -> Ingest {
    let options = IngestOptions::new().shards(shard_count).retry_writes(false);
    let options = options.spool(spool.with_background_threads());
    options.open_with_sink(DIR, sink.clone()).unwrap()
}

/// Returns how many of the `count` events of 1,000 bytes were stored.
fn commit_events(ingest: &Ingest, tenant_id: &str, count: usize) -> usize {
    let submit = |_| ingest.submit(tenant_id, &[0; 1000]).unwrap();
    let receipts: Vec<_> = (0..count).map(submit).collect();
    let outcomes = receipts
        .iter()
        .map(|receipt| receipt.wait_timeout(TEST_TIMEOUT).unwrap());
    outcomes.filter(Result::is_ok).count()
}

fn sum_stats(ingest: &Ingest, get: fn(&ShardStats) -> u64) -> u64 {
    ingest.stats().iter().map(get).sum()
}

/// Opens 8 shards, and fills `disk_bytes` with their events while the sink is down. Returns the
/// sink, which rejects 1 event in 200, and the number of events in each shard.
fn fill_disk(sim: &Sim, disk_bytes: u64) -> (Ingest, TestSink, Vec<u64>) {
    let sink = TestSink {
        rejection_period: Some(200),
        ..TestSink::default()
    };
    sink.is_down.store(true, SeqCst);
    let ingest = open(Options::simulated(sim), 8, &sink);
    sim.set_free_space(Some(disk_bytes));
    let tenant_ids = ["a", "b", "c", "d", "e", "f", "g", "h"];
    for count in [100, 1] {
        let commit = |tenant_id| commit_events(&ingest, tenant_id, count);
        while tenant_ids.map(commit) != [0; 8] {}
    }
    sim.set_free_space(Some(0));
    let stats = ingest.stats();
    let event_counts = Vec::from_iter(stats.iter().map(|shard| shard.undelivered_events));
    assert!(
        event_counts.iter().all(|&count| count > 200),
        "{event_counts:?}"
    );
    (ingest, sink, event_counts)
}

#[test]
fn a_crash_while_a_full_disk_drains_loses_no_rejected_event() {
    for seed in 0..scaled(20) {
        let (sim, mut rng) = (Sim::new(seed), Rng::with_seed(seed));
        let (mut ingest, sink, event_counts) = fill_disk(&sim, 6 << 20);
        sim.schedule(rng.u64(..500), Fault::Die);
        sink.is_down.store(false, SeqCst);
        wait_until(|| sim.is_dead() || ingest.wait_delivered(Duration::ZERO));
        [Sim::kill, Sim::lose_power][rng.usize(..2)](&sim);
        ingest.shutdown(Duration::ZERO);

        ingest = open(Options::simulated(&sim), 8, &sink);
        assert!(ingest.wait_delivered(TEST_TIMEOUT), "seed {seed}");
        drop(ingest);
        sim.set_free_space(None);
        for (shard, event_count) in (0..).zip(event_counts) {
            let path = format!("{DIR}/{}", dead_letters_name(shard));
            let dead_letters = Options::simulated(&sim).open(path).unwrap();
            let mut seqs = Vec::from_iter(
                sink.stored
                    .lock()
                    .range((shard, 0)..(shard + 1, 0))
                    .map(|&(_, seq)| seq),
            );
            for batch in dead_letters.read_all().map(Result::unwrap) {
                let events = batch
                    .iter()
                    .filter_map(|record| StoredEvent::parse(record.bytes()));
                seqs.extend(events.map(|event| event.seq));
            }
            seqs.sort_unstable();
            assert!(
                seqs.into_iter().eq(1..=event_count),
                "seed {seed}, shard {shard}"
            );
        }
    }
}

#[test]
fn a_backlog_that_has_filled_the_disk_drains_past_rejected_events() {
    let sim = Sim::new(0);
    let (ingest, sink, event_counts) = fill_disk(&sim, 6 << 20);
    sink.is_down.store(false, SeqCst);
    assert!(ingest.wait_delivered(TEST_TIMEOUT));
    let dead_letter_count = sum_stats(&ingest, |stats| stats.dead_letters);
    assert!(dead_letter_count >= 10);
    assert_eq!(
        sink.stored.lock().len() as u64 + dead_letter_count,
        event_counts.iter().sum::<u64>()
    );
    wait_until(|| commit_events(&ingest, "a", 100) == 100);
}

#[test]
fn an_idle_shard_releases_its_retained_events_on_a_full_disk() {
    let (sim, sink) = (Sim::new(0), TestSink::default());
    let ingest = open(Options::simulated(&sim).retain_for(Duration::MAX), 2, &sink);
    assert_eq!(commit_events(&ingest, "a", 2000), 2000);
    assert!(ingest.wait_delivered(TEST_TIMEOUT));
    sim.set_free_space(Some(0));
    wait_until(|| commit_events(&ingest, "b", 100) == 100);
}

#[test]
fn retained_events_expire_only_once_the_sink_has_answered() {
    const RETENTION_TIME: Duration = Duration::from_millis(1500);
    let (sim, sink) = (Sim::new(0), TestSink::default());
    let spool = Options::simulated(&sim).segment_size(8 << 10);
    let ingest = open(spool.retain_for(RETENTION_TIME), 1, &sink);
    let lose_after = |last_seq| sink.stored.lock().retain(|&(_, seq)| seq <= last_seq);
    assert_eq!(commit_events(&ingest, "a", 80), 80);
    assert!(ingest.wait_delivered(TEST_TIMEOUT));

    sink.is_down.store(true, SeqCst);
    lose_after(40);
    std::thread::sleep(RETENTION_TIME * 3);
    sink.is_down.store(false, SeqCst);
    wait_until(|| sink.stored.lock().len() == 80);
    assert_eq!(sum_stats(&ingest, |stats| stats.lost_events), 0);

    // The sink is no longer asked once nothing is retained.
    let mut ask_count = 0;
    while ask_count != sink.ask_count.load(SeqCst) {
        ask_count = sink.ask_count.load(SeqCst);
        std::thread::sleep(RETENTION_TIME * 2);
    }
    lose_after(70);
    for _ in 0..3 {
        ingest.ask_sink_again();
        wait_until(|| sink.ask_count.load(SeqCst) > ask_count);
        ask_count += 1;
    }
    assert_eq!(sum_stats(&ingest, |stats| stats.lost_events), 10);
}

#[test]
fn a_burst_of_rejections_takes_about_one_sync_for_each() {
    let (sim, mut sink) = (Sim::new(0), TestSink::default());
    sink.rejection_period = Some(1);
    sink.is_down.store(true, SeqCst);
    let ingest = open(Options::simulated(&sim), 1, &sink);
    assert_eq!(commit_events(&ingest, "a", 500), 500);
    let sync_count = sim.count_syncs();
    sink.is_down.store(false, SeqCst);
    assert!(ingest.wait_delivered(TEST_TIMEOUT));
    assert!((500..1000).contains(&(sim.count_syncs() - sync_count)));
}

#[test]
fn crash_during_a_resubmission_loses_no_event() {
    for seed in 0..scaled(40) {
        let (sim, mut rng) = (Sim::new(seed), Rng::with_seed(seed));
        let open_with = |sink| {
            IngestOptions::new()
                .shards(1)
                .spool(Options::simulated(&sim))
                .open_with_sink(DIR, sink)
        };
        let (bodies, is_rejecting) = (
            Arc::new(Mutex::new(BTreeSet::new())),
            Arc::new(AtomicBool::new(true)),
        );
        let sink = {
            let (bodies, is_rejecting) = (bodies.clone(), is_rejecting.clone());
            move |delivery: &Delivery<'_>| {
                if is_rejecting.load(SeqCst) {
                    return Err(EventError::reject(&delivery.events[0], "rejected").into());
                }
                bodies
                    .lock()
                    .extend(delivery.events.iter().map(|event| event.body[0]));
                Ok(())
            }
        };
        let ingest = open_with(sink.clone()).unwrap();
        for body in 0..10 {
            ingest.submit("a", &[body]).unwrap().wait().unwrap();
        }
        assert!(ingest.wait_delivered(TEST_TIMEOUT));
        drop(ingest);
        let open_letters =
            || DeadLetters::open_with(Options::simulated(&sim), DIR.as_ref()).unwrap();
        assert_eq!(open_letters().resubmit(|_| true).unwrap(), 10);
        is_rejecting.store(false, SeqCst);

        sim.schedule(rng.u64(50..350), Fault::Die);
        if let Ok(ingest) = open_with(sink.clone()) {
            wait_until(|| sim.is_dead() || ingest.stats()[0].last_confirmed_seq == 20);
            sim.kill();
            ingest.shutdown(Duration::ZERO);
        }
        sim.lose_power();
        sim.schedule(u32::MAX.into(), Fault::FailOnce);
        assert!(
            open_with(sink).unwrap().wait_delivered(TEST_TIMEOUT),
            "seed {seed}"
        );
        assert_eq!(*bodies.lock(), (0..10).collect(), "seed {seed}");
        assert_eq!(open_letters().list().unwrap().count(), 0, "seed {seed}");
    }
}
