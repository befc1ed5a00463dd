//! Repair keeps every intact record, invents none, and survives its own crash.

use std::collections::BTreeMap;
use std::path::Path;

use super::damage::Specimen;
use super::{DIR, Verdict};
use crate::disk::sim::{Files, Sim};
use crate::inspect::{self, Repair};
use crate::{Error, Options, Result};

pub(super) fn repair(sim: &Sim) -> Result<Repair> {
    inspect::repair_in(&Options::simulated(sim).open_dir(Path::new(DIR))?, &|_| {})
}

/// The unread records of a repaired spool, with `None` for each one in a hole.
type Contents = BTreeMap<u64, Option<Vec<u8>>>;

fn contents(sim: &Sim) -> Result<Contents> {
    let spool = Options::simulated(sim).create(false).open(DIR)?;
    let mut reader = spool.reader(spool.stats().read_seq)?;
    let mut contents = Contents::new();
    while reader.position() <= spool.stats().write_seq {
        match reader.read_batch(100) {
            Ok(batch) => contents.extend(
                batch
                    .iter()
                    .map(|record| (record.seq(), Some(record.bytes().to_vec()))),
            ),
            Err(Error::Gap { seqs, .. }) => {
                reader.seek(seqs.end)?;
                contents.extend(seqs.map(|seq| (seq, None)));
            }
            Err(error) => return Err(error),
        }
    }
    Ok(contents)
}

impl Specimen {
    /// Repairs a damaged copy of the files. Returns how many unread records it did not save, or
    /// `None` if too little is left to tell that it is a spool.
    pub(super) fn judge_repair(&self, damaged: &Files) -> Verdict<Option<usize>> {
        let sim = Sim::with_files(0, damaged);
        let done = match repair(&sim) {
            Ok(done) => done,
            Err(error) => {
                require!(
                    sim.files() == *damaged,
                    "it changed files and then failed: {error}"
                );
                return Ok(None);
            }
        };
        let files = sim.files();
        require!(
            !done.found.damage.is_empty() || files == *damaged,
            "it changed a sound spool"
        );
        require_originals(damaged, &files)?;
        let again = repair(&sim).map_err(|error| error.to_string())?.found;
        require!(again.damage.is_empty(), "still damaged: {again:?}");

        let contents = contents(&sim).map_err(|error| error.to_string())?;
        let saved = contents.values().flatten().count() as u64;
        require!(
            saved == done.found.intact_records,
            "saved {saved} of {:?}",
            done.found
        );
        let lost = done
            .found
            .damage
            .iter()
            .flat_map(|damage| damage.lost.clone());
        let holes = contents.iter().filter(|(_, record)| record.is_none());
        require!(
            lost.eq(holes.map(|(&seq, _)| seq)),
            "the holes are not as in {:?}",
            done.found
        );
        let mut missing = 0;
        for (seq, record) in &self.unread {
            match contents.get(seq).and_then(Option::as_ref) {
                Some(found) => {
                    require!(found == record, "record {seq} is wrong");
                }
                None => missing += 1,
            }
        }
        Ok(Some(missing))
    }
}

/// Every segment's bytes are still there, under some name. `meta` and the cursor are kept only if
/// they are damaged.
fn require_originals(before: &Files, after: &Files) -> Verdict {
    for (path, bytes) in before.iter().filter(|(path, _)| path.extension().is_some()) {
        require!(
            after.values().any(|kept| kept == bytes),
            "the original {path:?} is gone"
        );
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::sync::LazyLock;

    use super::*;
    use crate::disk::sim::Fault;
    use crate::proof::ops::Setup;
    use crate::proof::{record, scaled, syncs};

    /// The most records in one of a specimen's segments.
    const PER_SEGMENT: usize = 5;

    #[test]
    fn any_single_damage_costs_only_the_records_that_it_touches() {
        for (setup, per_flip) in [(Setup::MAPPED, 1), (Setup::COMPRESSED, PER_SEGMENT)] {
            let (specimen, other) = (Specimen::new(0, setup), Specimen::new(1, setup));
            specimen.each_damage(&other, |what, files| {
                let missing = specimen
                    .judge_repair(files)
                    .unwrap_or_else(|broken| panic!("{what}: {broken}"));
                let sim = Sim::with_files(0, files);
                if !what.contains(".seg") && repair(&sim).is_ok() {
                    let spool = Options::simulated(&sim).open(DIR).unwrap();
                    let checked = specimen.check_consumers(&spool);
                    checked.unwrap_or_else(|broken| panic!("{what}: {broken}"));
                }
                let allowed = match what {
                    _ if !what.contains(".seg") => 0,
                    _ if what.contains("flipped") => per_flip,
                    _ if what.contains("swapped") => 2 * PER_SEGMENT,
                    _ => PER_SEGMENT,
                };
                assert!(
                    missing.is_some_and(|missing| missing <= allowed),
                    "{what}: {missing:?}"
                );
            });
        }
    }

    /// A killed spool, whose last segments are not synced, with some damage.
    fn killed_and_damaged(seed: u64, sim: &Sim) {
        static RECORDS: LazyLock<Vec<Vec<u8>>> =
            LazyLock::new(|| (1..=20).map(|stamp| record(stamp, 30)).collect());
        let spool = Setup::MAPPED
            .apply(Options::simulated(sim))
            .open(DIR)
            .unwrap();
        for (index, batch) in RECORDS.chunks(2).enumerate() {
            spool.put_batch(batch).unwrap();
            if index == 6 {
                spool.advance(3).unwrap();
                spool.sync().unwrap();
            }
        }
        sim.kill();
        let mut rng = fastrand::Rng::with_seed(seed);
        for _ in 0..rng.u8(1..4) {
            let (path, mut bytes) = rng.choice(sim.files()).unwrap();
            let at = rng.usize(..bytes.len());
            bytes[at] ^= 1;
            sim.damage(&path, rng.bool().then_some(bytes));
        }
    }

    fn crash_and_repair_again(sim: Sim, seed: u64) -> Verdict {
        let twin = Sim::new(seed);
        let skipped = sim.skip_sync(None);
        killed_and_damaged(seed, &sim);
        killed_and_damaged(seed, &twin);
        sim.skip_sync(skipped);
        let (damaged, done) = (sim.files(), repair(&twin));
        let Some(done) = done.ok().filter(|done| !done.found.damage.is_empty()) else {
            return Ok(());
        };
        let expected = contents(&twin).map_err(|error| error.to_string())?;

        sim.schedule(
            seed / 4 % 200,
            [Fault::Die, Fault::FailOnce][seed as usize / 2 % 2],
        );
        let is_finished = repair(&sim).is_ok() && !sim.was_struck();
        // A power loss may take unsynced records that no repair has vouched for.
        let loses_power = seed.is_multiple_of(2);
        if loses_power {
            sim.lose_power()
        } else {
            sim.kill()
        }
        if !is_finished {
            repair(&sim).map_err(|error| error.to_string())?;
        }
        let is_exact = is_finished || !loses_power;
        let was_set_aside = |path: &Path| {
            done.set_aside
                .iter()
                .any(|copy| copy.with_extension("") == path)
        };
        let synced = |path: &Path| {
            is_exact || path.to_string_lossy().as_ref() < "/data/spool/00000000000000000003"
        };
        let originals = damaged
            .into_iter()
            .filter(|(path, _)| was_set_aside(path) && synced(path));
        require_originals(&originals.collect(), &sim.files())?;
        let found = contents(&sim).map_err(|error| error.to_string())?;
        let limit = if is_exact { u64::MAX } else { 12 };
        require!(
            found.range(..=limit).eq(expected.range(..=limit)),
            "{:?} differs",
            found.keys()
        );
        Ok(())
    }

    #[test]
    fn a_repair_that_crashes_is_finished_by_the_next() {
        for seed in 0..scaled(4000) {
            crash_and_repair_again(Sim::new(seed), seed)
                .unwrap_or_else(|broken| panic!("seed {seed}: {broken}"));
        }
    }

    #[test]
    fn every_sync_of_a_repair_is_needed() {
        syncs::assert_each_is_needed(syncs::INSPECT, crash_and_repair_again);
    }
}
