//! Whole migrations, through crashes, failed calls and a full disk.

use fastrand::Rng;

use super::host::{Life, SPOOL_DIR, Step, number};
use super::ops::Crash;
use super::{Verdict, scaled, syncs};
use crate::disk::sim::{Fault, Sim};

const FAULTS: [Fault; 4] = [
    Fault::Die,
    Fault::FailOnce,
    Fault::FailForGood,
    Fault::NoSpace,
];
const CRASHES: [Crash; 3] = [Crash::Kill, Crash::KillAndEvict, Crash::PowerLoss];

/// Hands over with spooled entries unacknowledged, restarts there, and deletes the spool.
#[rustfmt::skip]
const SCRIPT: [Step; 26] = {
    use Step::*;
    [
        Inject(1), Sync, Inject(3), Pull(9), Close, Inject(2), StartApply, StartApply,
        Pull(4), Inject(3), Acknowledge, Pull(4), Inject(4), Pull(1), Acknowledge,
        Pull(9), Pull(9), Inject(2), Close, Inject(2), Pull(9), Pull(9), Acknowledge,
        Inject(4), Pull(9), Acknowledge,
    ]
};

const EMPTY_SPOOL: [Step; 3] = [Step::StartApply, Step::Pull(1), Step::Inject(1)];

/// Strikes each call of `script` in turn, and returns how many there were.
fn strike_every_call(
    script: &[Step],
    is_remote: bool,
    fault: Fault,
    crash: Crash,
    seed: u64,
) -> u64 {
    for call in 0.. {
        let mut life = Life::new(Sim::new(seed << 32 | call), is_remote);
        life.sim.schedule(call, fault);
        let lived = life.run(script.iter().copied());
        let was_struck = life.sim.was_struck();
        let was_deleted = !life.sim.exists(SPOOL_DIR);
        if let Err(broken) = lived.and_then(|()| life.finish(crash)) {
            panic!("{fault:?} at call {call}, {crash:?}, seed {seed}: {broken}");
        }
        if !was_struck {
            assert!(was_deleted, "the script stops short");
            return call;
        }
    }
    unreachable!()
}

fn strike_every_way(is_remote: bool) {
    for script in [&SCRIPT[..], &EMPTY_SPOOL] {
        for fault in FAULTS {
            let calls = strike_every_call(script, is_remote, fault, Crash::Kill, 0);
            assert!(calls > 30, "the script made only {calls} calls");
            for seed in 1..=scaled(4) {
                strike_every_call(script, is_remote, fault, Crash::PowerLoss, seed);
            }
        }
    }
}

fn random_life(sim: Sim, seed: u64, is_remote: bool) -> Verdict {
    let mut rng = Rng::with_seed(seed);
    let mut life = Life::new(sim, is_remote);
    for _ in 0..rng.u32(..60) {
        life.step(match rng.u8(..32) {
            _ if life.sim.is_dead() => Step::Crash(CRASHES[rng.usize(..3)]),
            0..9 => Step::Inject(rng.u32(1..6)),
            9 => Step::Sync,
            10..13 => Step::StartApply,
            13..20 => Step::Pull(rng.usize(1..6)),
            20..24 => Step::Acknowledge,
            24 => Step::Close,
            25..27 => Step::Crash(CRASHES[rng.usize(..3)]),
            27..31 => Step::Schedule(rng.u64(..20), FAULTS[rng.usize(..4)]),
            _ => Step::FreeSpace(rng.bool().then_some(0)),
        })?;
    }
    life.finish(CRASHES[rng.usize(..3)])
}

#[test]
fn a_fault_at_every_call_with_the_checkpoint_file() {
    strike_every_way(false);
}

#[test]
fn a_fault_at_every_call_with_a_store_that_fails_before_or_after_taking_effect() {
    strike_every_way(true);
}

#[test]
fn random_lives() {
    for seed in 0..scaled(4000) {
        let lived = random_life(Sim::new(seed), seed, seed % 2 == 0);
        lived.unwrap_or_else(|broken| panic!("seed {seed}: {broken}"));
    }
}

#[test]
fn a_full_disk_is_reopened_replayed_and_checkpointed() {
    use Step::{Acknowledge, Close, FreeSpace, Inject, Pull, StartApply};
    let mut life = Life::new(Sim::new(0), false);
    let full = FreeSpace(Some(0));
    life.run([Inject(14), full, Inject(14), Close, full, StartApply])
        .unwrap();
    life.run([
        full,
        Pull(7),
        Acknowledge,
        full,
        Pull(9),
        full,
        Acknowledge,
        full,
        Pull(1),
    ])
    .unwrap();
    assert_eq!(number(life.checkpoint().ckpt), 14);
    assert_eq!(life.checkpoint().oplog_disk_queue, None);
}

#[test]
fn each_sync_is_needed() {
    for place in [syncs::PERSISTER, syncs::SLOT_FILE] {
        syncs::assert_each_is_needed(place, |sim, seed| random_life(sim, seed, false));
    }
}
