//! The promises, tested on the simulated disk. `docs/durability.md` describes the method.

/// Fails a check with an error value, so that a test can also demand that it fails.
macro_rules! require {
    ($condition:expr, $($message:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err(format!($($message)+));
        }
    };
}

mod damage;
pub mod fuzz;
mod model;
mod ops;
mod repair;
mod updates;

#[cfg(test)]
mod checked_file;
#[cfg(test)]
mod consumers;
#[cfg(test)]
mod exhaustive;
#[cfg(test)]
mod host;
#[cfg(test)]
mod ingest;
#[cfg(all(test, shuttle))]
mod interleavings;
#[cfg(test)]
mod known_failures;
#[cfg(test)]
mod persister;
#[cfg(test)]
mod random;
#[cfg(test)]
pub(crate) mod syncs;
#[cfg(test)]
mod worker;

use crate::disk::sim::Sim;
use crate::error::Error;

/// `Err` says which promise was broken.
pub(crate) type Verdict<T = ()> = Result<T, String>;

const DIR: &str = "/data/spool";

/// `None` if a call failed, which it may only when a fault has struck. What a dead process returns
/// counts for nothing.
fn outcome<T>(sim: &Sim, result: Result<T, Error>) -> Verdict<Option<T>> {
    match result {
        _ if sim.is_dead() => Ok(None),
        Ok(value) => Ok(Some(value)),
        Err(Error::Io { .. } | Error::Full { .. } | Error::SyncFailed { .. })
            if sim.was_struck() =>
        {
            Ok(None)
        }
        Err(error) => Err(error.to_string()),
    }
}

/// A BSON document of at least `len` bytes, whose `ts` and contents follow from `stamp`.
pub(crate) fn record(stamp: u32, len: usize) -> Vec<u8> {
    let ts = bson::Timestamp {
        time: stamp,
        increment: 1,
    };
    let text: String = stamp.to_string().chars().cycle().take(len).collect();
    bson::rawdoc! { "ts": ts, "o": text }.into_bytes()
}

/// `rounds`, multiplied by the environment's `OPLOG_SPOOL_TEST_SCALE`.
#[cfg(test)]
pub(crate) fn scaled(rounds: u64) -> u64 {
    let scale = std::env::var("OPLOG_SPOOL_TEST_SCALE");
    rounds * scale.map_or(1, |scale| scale.parse().expect("the scale is an integer"))
}
