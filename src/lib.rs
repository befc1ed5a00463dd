//! A fast, crash-safe disk queue of BSON records.
//!
//! ```
//! use oplog_spool::{Spool, bson::doc};
//!
//! # let temp = tempfile::tempdir()?;
//! # let dir = temp.path().join("queue");
//! let spool = Spool::open(dir)?;
//! let mut applier = spool.consumer("applier")?;
//! spool.put_value(&doc! { "op": "i", "ns": "shop.orders" })?;
//!
//! let batch = applier.read_batch(1000)?;
//! for record in &batch {
//!     println!("{}: {}", record.seq(), record.document().get_str("ns")?);
//! }
//! applier.ack_batch(&batch)?;
//! spool.close()?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! | Start at | For |
//! |---|---|
//! | [`Spool`] | A disk queue: puts, named consumers, retention and recovery |
//! | [`Worker`] | Handling a spool's records with retries, backoff and dead letters |
//! | [`persister`] | Keeping a MongoDB oplog during a full copy, and replaying it |
//! | [`ingest`] | Taking events off the request path, in order and durably |
//! | [`inspect`] | Looking inside a spool, verifying it and repairing it |
//!
//! The feature `cli`, on by default, adds the command and the JSON and import parts of [`inspect`].
//! The feature `mongodb` adds an oplog source, a checkpoint store, `capture`, which follows an oplog
//! into a spool, `replay`, which applies one to MongoDB, and `migrate`, which moves a live deployment
//! and compares two deployments.
//!
//! # Guarantees
//!
//! - Once a put, an acknowledgement or an advance has returned, killing the process cannot undo it.
//! - What [`Spool::sync`], [`Spool::close`] or a [`Durability::EachCommit`] put has confirmed
//!   survives a power loss. Otherwise a background thread syncs every second. What survives is a
//!   prefix of whole batches.
//! - Damage to synced records is an [`Error::Corrupt`] or an [`Error::Gap`], never a wrong record
//!   or a shorter queue.
//! - A full disk fails puts with [`Error::Full`], and can still be opened and drained.
//!
//! On Linux, segments are memory-mapped. If another program truncates one while it is mapped, the
//! process may get SIGBUS, which costs no more than a kill.

// The parts of the MongoDB layers that do no I/O also compile without the driver, for `cargo test`.
#[cfg(feature = "mongodb")]
pub mod backup;
#[cfg(feature = "mongodb")]
pub mod capture;
#[cfg(any(feature = "mongodb", test))]
mod catalog;
#[cfg(feature = "mongodb")]
mod compare;
mod concurrency;
#[cfg(feature = "cli")]
mod convert;
#[cfg(feature = "mongodb")]
mod copy;
mod delivery;
mod disk;
mod error;
mod format;
pub mod ingest;
pub mod inspect;
mod log;
mod metrics;
#[cfg(any(feature = "mongodb", test))]
pub mod migrate;
#[cfg(any(feature = "mongodb", test))]
mod mongo;
mod oplog;
pub mod persister;
#[cfg(any(test, fuzzing))]
mod proof;
#[cfg(any(feature = "mongodb", test))]
pub mod replay;
#[cfg(feature = "mongodb")]
mod source;
mod spool;
#[cfg(any(feature = "mongodb", test))]
mod target;
mod worker;

#[cfg(fuzzing)]
#[doc(hidden)]
pub use proof::fuzz;
pub use {bson, prometheus};

pub use error::{BoxError, Error, Result};
pub use format::{MAX_RECORD_BYTES, NEWEST_VERSION as FORMAT_VERSION};
pub use log::batch::{Batch, OwnedRecord, Record, Records};
pub use log::recovery::Recovery;
pub use log::torn_tail::TornTail;
pub use metrics::StageLabel;
pub use oplog::timestamp::parse_ts;
pub use oplog::{CrossingRename, InvalidRename, NamespaceFilter, NamespaceRenames, OpTime};
pub use spool::{
    Acker, Backlog, Compression, Consumer, ConsumerStats, Durability, ErrorCounts, MAX_BATCH_BYTES,
    MAX_PAYLOAD_BYTES, Options, ReadAll, Reader, Spool, Stats, record_from_bytes,
    record_from_value,
};
pub use worker::{PermanentError, Worker, WorkerShutdown, WorkerStats};

/// Has `cargo test` compile the manual's examples.
#[cfg(doctest)]
#[doc = concat!(
    include_str!("../README.md"),
    include_str!("../docs/spool.md"),
    include_str!("../docs/worker.md"),
    include_str!("../docs/persister.md"),
    include_str!("../docs/ingest.md"),
    include_str!("../docs/metrics.md"),
)]
struct Manual;
