//! Applying an oplog to a MongoDB replica set or sharded cluster: exactly, once, and with each
//! source transaction atomic. `docs/replay.md` has the guarantees and their exceptions.
//!
//! ```no_run
//! use oplog_spool::inspect::Selection;
//! use oplog_spool::replay::{ReplayOptions, ReplayOutcome, Target};
//!
//! # fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let target = Target::connect("mongodb://127.0.0.1:27017")?;
//! let replay = ReplayOptions::new().start_spool(target, "queue", Selection::default())?;
//! // It skips what an earlier run applied.
//! if let ReplayOutcome::Completed(replayer) = replay.run_until(|| false)? {
//!     replayer.finish_and_arm_ttls()?;
//! }
//! # Ok(())
//! # }
//! ```
//!
//! For entries from any other source, use [`ReplayOptions::start`] and [`Replayer::push`].

#![cfg_attr(not(feature = "mongodb"), allow(dead_code))]

mod batcher;
mod coalescer;
mod ddl_planner;
mod index_planner;
mod modifiers;
mod pipeline;
mod runs;
pub(crate) mod shard_ddl;
mod sharding;
mod write_planner;

cfg_select! {
    feature = "mongodb" => {
        mod applier;
        mod consistency;
        mod inventory;
        mod options;
        mod preflight;
        mod progress;
        mod range;
        mod replayer;
        mod safeguards;
        mod spool_replay;
        mod target;
        mod write_transaction;

        pub use options::ReplayOptions;
        pub use progress::{Monitor, Progress};
        pub use replayer::{Finished, Replayer};
        pub use spool_replay::{ReplayOutcome, SpoolReplay};
        pub use target::Target;
    }
    _ => {}
}

pub use crate::oplog::position::{EntryId, Position};
pub use crate::oplog::update::{UpdateError, apply_update};
pub use crate::target::error::ReplayError;

#[cfg(test)]
mod tests;
