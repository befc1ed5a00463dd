//! Random lives.

use quickcheck::{Arbitrary, Gen};

use super::model::Life;
use super::ops::{Crash, Op, Setup};
use super::{DIR, Verdict, consumers, record, scaled, syncs};
use crate::Options;
use crate::disk::sim::{Fault, Sim};

type Script = Vec<(u8, u8, u8)>;

fn script(seed: u64) -> Script {
    Script::arbitrary(&mut Gen::from_size_and_seed(120, seed))
}

/// Returns the number of crashes.
fn live(sim: Sim, script: &Script) -> Verdict<u64> {
    let mut life = Life::new(sim);
    life.run(script.iter().copied().map(Op::decode))?;
    life.finish(Crash::PowerLoss)?;
    Ok(life.crashes)
}

#[test]
fn random_lives_match_the_model() {
    let mut crashes = 0;
    for seed in 0..scaled(5000) {
        let (mut script, live) = (script(seed), |script: &Script| live(Sim::new(seed), script));
        if let Ok(count) = live(&script) {
            crashes += count;
            continue;
        }
        while let Some(smaller) = script.shrink().find(|smaller| live(smaller).is_err()) {
            script = smaller;
        }
        let ops: Vec<_> = script.iter().copied().map(Op::decode).collect();
        panic!("seed {seed}: {}\n{ops:?}", live(&script).unwrap_err());
    }
    println!("{crashes} simulated crashes");
}

#[test]
fn a_seed_replays_exactly() {
    let files = || {
        let sim = Sim::new(7);
        (0..20).for_each(|seed| drop(live(sim.clone(), &script(seed))));
        sim.files()
    };
    assert!(!files().is_empty());
    assert_eq!(files(), files());
}

/// Coincidences that a random life meets once in tens of thousands.
#[rustfmt::skip]
fn rare_life(sim: Sim, seed: u64) -> Verdict {
    let put = |count| Op::Put { count, len: 100 };
    let fail = |fault| Op::Schedule { calls: (seed / 3 % 12) as u8, fault };
    let ops = match seed % 3 {
        // A batch that fails part-way, and a shorter one in its place.
        0 => [Op::Configure(Setup(9)), put(1), Op::Sync, fail(Fault::FailOnce), put(3), put(2), Op::ReadAll],
        // A segment that is compressed before it is synced, with no new one after it.
        1 => [Op::Configure(Setup::COMPRESSED), put(1), Op::Sync, put(1), fail(Fault::FailOnce), put(3), Op::Background { sync_is_due: false }],
        _ => [put(3), put(3), Op::Sync, fail(Fault::Die), Op::Delete, Op::Crash(Crash::PowerLoss), Op::ReadAll],
    };
    let mut life = Life::new(sim);
    life.run(ops.into_iter().chain((seed % 3 == 1).then_some(Op::WaitSynced)))?;
    life.finish(Crash::PowerLoss)
}

/// An unsynced record is damaged after a kill, and the power fails during or after the recovery.
/// The records after it must be in the segment still, or in the file that is set aside.
fn records_past_a_break_are_kept(sim: Sim, seed: u64) -> Verdict {
    let open = || Options::simulated(&sim).open(DIR);
    let skipped = sim.skip_sync(None);
    let spool = open().unwrap();
    let records: Vec<_> = (1..=9).map(|stamp| record(stamp, 100)).collect();
    for record in &records {
        spool.put(record).unwrap();
    }
    sim.kill();
    let (segment, mut bytes) = sim.files().pop_first().unwrap();
    bytes[200] ^= 1;
    sim.damage(&segment, Some(bytes));

    sim.skip_sync(skipped);
    sim.schedule(seed % 100, Fault::Die);
    let interrupted = open();
    sim.lose_power();
    drop(interrupted);
    let spool = open().map_err(|error| error.to_string())?;
    require!(spool.depth() == 1, "{:?}", spool.stats());
    let is_kept = sim
        .files()
        .into_values()
        .any(|bytes| bytes == records[2..].concat());
    require!(is_kept, "the records past the break are lost");
    Ok(())
}

fn any_life(sim: Sim, seed: u64) -> Verdict {
    match seed % 3 {
        0 => live(sim, &script(seed / 3)).map(drop),
        1 => rare_life(sim, seed / 3),
        _ => consumers::live(sim, seed / 3),
    }
}

#[test]
fn every_sync_of_the_spool_is_needed() {
    syncs::assert_each_is_needed(syncs::SPOOL, any_life);
}

#[test]
fn every_sync_of_the_log_is_needed() {
    syncs::assert_each_is_needed(syncs::LOG, |sim, seed| match seed % 8 {
        0 => records_past_a_break_are_kept(sim, seed / 8),
        1 => consumers::made_again_while_still_listed(sim, seed / 8),
        _ => any_life(sim, seed),
    });
}
