//! Following the oplog of a replica set or a sharded cluster into a spool. `docs/capture.md` has the guarantees.
//!
//! ```no_run
//! use oplog_spool::Spool;
//! use oplog_spool::capture::{CaptureOutcome, Capturer, Until};
//! use oplog_spool::persister::Oplog;
//!
//! # fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let (oplog, spool) = (Oplog::connect("mongodb://127.0.0.1:27017")?, Spool::open("queue")?);
//! let oldest = *oplog_spool::parse_ts("0:0")?.start();
//! let outcome = Capturer::new(oplog, &spool).start_at(oldest).stop_at(Until::Now).run()?;
//! assert_eq!(outcome, CaptureOutcome::Completed);
//! spool.close()?;
//! # Ok(())
//! # }
//! ```

mod capturer;
mod cluster;
mod error;
mod progress;
mod range;
mod retention;
mod transfer;
mod writer;

pub use capturer::Capturer;
#[doc(hidden)]
pub use cluster::merge_spools;
pub use error::CaptureError;
pub use progress::{CaptureOutcome, Monitor, Progress, ShardProgress};
pub use range::Until;

pub use crate::source::deployment::Source;
