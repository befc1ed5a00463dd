//! Looking inside a spool without opening it.
//!
//! [`Snapshot`] and [`verify`] never lock, create or change a file, so they work on a spool that
//! another process is using, on a read-only copy, after a crash, and where opening is refused.
//! The functions that change a spool, such as [`repair`] and [`advance`], take its lock.

pub(crate) mod coverage;
mod dead_letters;
mod events;
mod manage;
mod repair;
mod salvage;
mod select;
mod snapshot;
mod transactions;
mod verify;

pub use dead_letters::DeadLetters;
pub use events::{IngestView, ShardKeys};
pub use manage::{
    Advance, advance, advance_all, advance_consumer, delete, find_backup_spools, find_shard_spools,
    find_spools, remove_consumer,
};
#[cfg(feature = "mongodb")]
pub(crate) use manage::{BACKUP_INDEX, BACKUP_OPLOGS, SHARDS_DIRECTORY};
#[cfg(any(test, fuzzing))]
pub(crate) use repair::repair_in;
pub use repair::{Repair, repair};
pub use select::{Selected, Selection};
pub use snapshot::{Snapshot, Summary};
pub use verify::{Damage, Report, verify};

#[cfg(feature = "cli")]
pub use crate::convert::import::{
    Aftermath, ImportCause, ImportError, Importer, MAX_JSON_RECORD_BYTES,
};
#[cfg(feature = "cli")]
pub use crate::convert::json::{JsonError, JsonFlag, JsonLoss, JsonWriter, MAX_JSON_DEPTH};
pub use crate::ingest::repair::{IngestFiles, repair_ingest};
pub use crate::oplog::{CutTransactions, OperationGroup, OperationSummarizer};
