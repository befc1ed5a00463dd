//! Ingest's promises. Its threads are real, so a seed fixes the faults but not the interleaving.

mod outages;
pub(super) mod world;

use std::path::Path;
use std::thread;
use std::time::{Duration, Instant};

use fastrand::Rng;

use self::world::{DIR, TEST_TIMEOUT, World, wait_until};
use super::{Verdict, scaled, syncs};
use crate::Options;
use crate::disk::sim::{Fault, Sim};
use crate::ingest::repair::repair_ingest_with;
use crate::ingest::{RejectReason, Unconfirmed};

#[test]
fn a_slow_disk_fills_the_queue_and_loses_nothing() {
    let mut world = World::new(Sim::new(0));
    world.options = world.options.queue_events(5);
    let ingest = world.open();
    let gate = world.sim.sync_gate.lock();
    let mut events = vec![world.submit_until_sync(&ingest, "a")];
    events.extend((0..4).map(|_| world.submit(&ingest, "a", 0)));
    let rejected = ingest.submit_timeout("a", b"late", Duration::from_millis(10));
    assert_eq!(rejected.unwrap_err().reason, RejectReason::TooManyEvents);
    assert!(events.iter().all(|event| event.receipt.outcome().is_none()));
    drop(gate);
    world.assert_durable_from(&ingest, &events, 1);
    world.finish().unwrap();
}

#[test]
fn a_shutdown_waits_for_a_slow_disk_and_batches_share_a_sync() {
    let mut world = World::new(Sim::new(0));
    world.options = world.options.batch_events(2);
    let ingest = world.open();
    let gate = world.sim.sync_gate.lock();
    let mut events = vec![world.submit_until_sync(&ingest, "a")];
    events.extend((0..10).map(|_| world.submit(&ingest, "a", 0)));
    let report = thread::scope(|scope| {
        let shutdown = scope.spawn(|| ingest.shutdown(TEST_TIMEOUT));
        thread::sleep(Duration::from_millis(20));
        drop(gate);
        shutdown.join().unwrap()
    });
    assert_eq!((report.shutdown_pending, report.unclosed_shards), (0, 0));
    assert_eq!(ingest.stats()[0].flushes, 2);
    world.assert_durable_from(&ingest, &events, 1);
    world.finish().unwrap();
}

#[test]
fn a_shutdown_gives_up_on_a_hung_disk() {
    const BUDGET: Duration = Duration::from_secs(1);
    let world = World::new(Sim::new(0));
    let ingest = world.open();
    world.commit(&ingest, "a").unwrap();
    let gate = world.sim.sync_gate.lock();
    let (syncing, queued) = (
        world.submit_until_sync(&ingest, "a"),
        world.submit(&ingest, "a", 0),
    );

    let started = Instant::now();
    let report = ingest.shutdown(BUDGET);
    // The slack is for a busy machine: the disk has still not answered.
    assert!((BUDGET * 9 / 10..BUDGET * 2).contains(&started.elapsed()));
    assert_eq!(report.shutdown_pending, 2);
    assert!(report.unclosed_shards > 0);
    assert_eq!(syncing.receipt.outcome(), Some(Err(Unconfirmed::Unknown)));
    assert!(matches!(
        queued.receipt.outcome(),
        Some(Err(Unconfirmed::NotWritten(_)))
    ));

    // A late answer closes the files, and changes nothing that was said.
    drop(gate);
    wait_until(|| ingest.shutdown(Duration::ZERO).unclosed_shards == 0);
    assert_eq!(
        world.await_outcome(&ingest, &syncing),
        Err(Unconfirmed::Unknown)
    );
    world.await_outcome(&ingest, &queued).unwrap_err();
    let stats = &ingest.stats()[0];
    assert_eq!(
        (
            stats.shutdown_pending,
            stats.queued_events,
            stats.queued_bytes
        ),
        (2, 0, 0)
    );
    world.finish().unwrap();
}

#[test]
fn a_full_disk_keeps_batches_and_retries_them_in_order() {
    let mut world = World::new(Sim::new(0));
    world.options = world.options.batch_events(3).queue_events(24);
    let ingest = world.open();
    world.sim.set_free_space(Some(0));
    // That is all that one tenant may hold.
    let events: Vec<_> = (0..20).map(|_| world.submit(&ingest, "a", 100)).collect();
    wait_until(|| ingest.stats()[0].failed_batches > 8);
    assert!(ingest.submit("a", b"late").unwrap_err().is_retryable());
    assert!(events.iter().all(|event| event.receipt.outcome().is_none()));
    world.sim.set_free_space(None);
    world.assert_durable_from(&ingest, &events, 1);
    world.finish().unwrap();
}

#[test]
fn a_failure_of_every_call_of_a_write() {
    let (mut retried, mut unknown) = (0, 0);
    // Small commits and large ones reach the disk by different routes.
    for len in [10, 40 << 10] {
        for call in 0.. {
            let world = World::new(Sim::new(call));
            let ingest = world.open();
            world.sim.schedule(call, Fault::FailOnce);
            let outcome = world.await_outcome(&ingest, &world.submit(&ingest, "a", len));
            if !world.sim.was_struck() {
                break;
            }
            match outcome {
                Ok(_) => retried += ingest.stats()[0].failed_batches,
                Err(Unconfirmed::Unknown) => unknown += 1,
                Err(error) => panic!("call {call}: {error}"),
            }
            world.commit(&ingest, "a").unwrap();
            world
                .finish()
                .unwrap_or_else(|broken| panic!("call {call}: {broken}"));
        }
    }
    assert!(retried > 2 && unknown > 2, "{retried} and {unknown}");
}

#[test]
fn a_shard_reopens_after_a_failed_sync_while_the_others_go_on() {
    let world = World::new(Sim::new(0));
    let ingest = world.open_with_sink().unwrap();
    // Without its `meta`, the shard cannot be reopened.
    let path = Path::new(DIR).join("shard-000");
    let shard = Options::simulated(&world.sim).open_dir(&path).unwrap();
    shard.rename("meta", "aside").unwrap();

    world.fail_a_sync(&ingest, "a");

    let held = world.submit(&ingest, "a", 0);
    assert_eq!(world.commit(&ingest, "b").unwrap().shard, 1);
    assert_eq!(held.receipt.wait_timeout(Duration::from_millis(50)), None);
    assert!(ingest.stats()[0].sync_failed);
    assert!(!world.ledger.lock().newest_of_tenant.contains_key("a"));

    shard.rename("aside", "meta").unwrap();
    let seq = world.await_outcome(&ingest, &held).unwrap().seq;
    wait_until(|| ingest.stats()[0].last_confirmed_seq == seq);
    assert!(!ingest.stats()[0].sync_failed);
    world.finish().unwrap();
}

#[test]
fn a_crash_at_every_call_of_creation() {
    for ending in [Sim::kill, Sim::lose_power] {
        for call in 0.. {
            let world = World::new(Sim::new(call));
            world.sim.schedule(call, Fault::Die);
            let created = world.options().open(DIR);
            world.crash(ending);
            world.commit(&world.open(), "a").unwrap();
            world
                .finish()
                .unwrap_or_else(|broken| panic!("call {call}: {broken}"));
            if created.is_ok() {
                assert!(call > 40, "creation made only {call} calls");
                break;
            }
        }
    }
}

#[test]
fn a_crash_at_every_call_of_taking_a_new_instance_id_keeps_the_old_events_keys() {
    for call in 0.. {
        let world = World::new(Sim::new(call));
        world.commit(&world.open(), "a").unwrap();
        repair_ingest_with(&Options::simulated(&world.sim), Path::new(DIR), true).unwrap();
        world.sim.schedule(call, Fault::Die);
        let opened = world.options().open(DIR);
        world.crash(Sim::lose_power);
        world
            .finish()
            .unwrap_or_else(|broken| panic!("call {call}: {broken}"));
        if opened.is_ok() {
            break;
        }
    }
}

#[test]
fn a_shard_does_not_reopen_another_spool_that_has_taken_its_place() {
    let world = World::new(Sim::new(0));
    let ingest = world.open();
    let options = Options::simulated(&world.sim);
    let [other, shard] = ["/other", "/data/ingest/shard-000"]
        .map(|path| options.create_dir(Path::new(path)).unwrap());
    options.open(other.path()).unwrap().close().unwrap();
    shard.rename("meta", "aside").unwrap();
    world.fail_a_sync(&ingest, "a");
    wait_until(|| shard.lock().is_ok());

    for name in shard.list().unwrap() {
        shard.remove(name).unwrap();
    }
    for name in ["cursor", "meta"] {
        let bytes = other.read(name, usize::MAX).unwrap().unwrap();
        shard.replace(name, &bytes).unwrap();
    }
    let held = world.submit(&ingest, "a", 0);
    assert_eq!(held.receipt.wait_timeout(Duration::from_millis(500)), None);
    ingest.shutdown(Duration::ZERO);
}

fn crash_at_random(sim: Sim, seed: u64) -> Verdict {
    let (mut world, mut rng) = (World::new(sim), Rng::with_seed(seed));
    world.options = world.options.batch_events(rng.usize(1..6));
    for _ in 0..rng.u8(1..5) {
        world.sim.schedule(rng.u64(..250), Fault::Die);
        let ending = [Sim::kill, Sim::lose_power, Sim::lose_power][rng.usize(..3)];
        world.live(&mut rng, ending)?;
    }
    world.finish()
}

#[test]
fn power_loss_at_random_calls() {
    for seed in 0..scaled(200) {
        crash_at_random(Sim::new(seed), seed)
            .unwrap_or_else(|broken| panic!("seed {seed}: {broken}"));
    }
}

#[test]
fn each_sync_is_needed() {
    syncs::assert_each_is_needed(syncs::INGEST, |sim, seed| {
        let world = World::new(sim);
        let open = || world.options().open(DIR).map_err(|error| error.to_string());
        world.sim.schedule(seed % 200, Fault::Die);
        let first = open();
        world.crash(Sim::lose_power);
        drop(first);
        world.commit(&open()?, "a").unwrap();

        let options = Options::simulated(&world.sim);
        let dir = options.open_dir(Path::new(DIR)).unwrap();
        dir.remove("ingest").and_then(|()| dir.sync()).unwrap();
        repair_ingest_with(&options, Path::new(DIR), false).unwrap();
        world.finish()
    });
}

#[test]
fn an_event_that_a_shutdown_hands_back_does_not_count_as_delivered() {
    let world = World::new(Sim::new(0));
    let ingest = world.open_with_sink().unwrap();
    world.sim.set_free_space(Some(0));
    let event = world.submit(&ingest, "a", 0);
    assert_eq!(
        ingest.shutdown(Duration::from_millis(50)).shutdown_pending,
        1
    );
    world.await_outcome(&ingest, &event).unwrap_err();
    assert!(!ingest.wait_delivered(TEST_TIMEOUT));
}

#[test]
fn without_retries_a_shard_that_cannot_reopen_hands_its_events_back() {
    let mut world = World::new(Sim::new(0));
    world.options = world.options.retry_writes(false);
    let ingest = world.open();
    let path = Path::new(DIR).join("shard-000");
    let shard = Options::simulated(&world.sim).open_dir(&path).unwrap();
    shard.rename("meta", "aside").unwrap();
    world.fail_a_sync(&ingest, "a");
    let outcome = world.commit(&ingest, "a");
    assert!(
        matches!(outcome, Err(Unconfirmed::NotWritten(_))),
        "{outcome:?}"
    );
    shard.rename("aside", "meta").unwrap();
    wait_until(|| world.commit(&ingest, "a").is_ok());
    world.finish().unwrap();
}
