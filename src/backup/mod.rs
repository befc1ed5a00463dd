//! Backing up a replica set or a sharded cluster continuously, and restoring it to any point in time.
//! `docs/recovery.md` has the guarantees, and `docs/backup-format.md` the files.
//!
//! ```no_run
//! use oplog_spool::backup::{Backup, Restore};
//!
//! # fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let backup = Backup::new("backup", "mongodb://127.0.0.1:27017");
//! std::thread::spawn(move || backup.run());
//!
//! // Later, in any process:
//! let time = *oplog_spool::parse_ts("2027-01-09T12:00:00Z")?.end();
//! Restore::new("backup", "mongodb://127.0.0.1:27018").to_ts(time).plan()?.run()?;
//! # Ok(())
//! # }
//! ```

mod bucket;
mod contents;
mod data_file;
mod error;
mod index;
mod manifest;
mod monitor;
mod repository;
mod restore;
mod run;
mod verify;

pub use contents::{Contents, SnapshotSummary, UploadSummary, list_contents};
pub use error::BackupError;
pub use monitor::Monitor;
pub use restore::{Restore, RestorePlan, RestoreProgress, RestoreStage, RestoreSummary};
pub use run::{Backup, BackupProgress};
pub use verify::{Verification, verify_backup};
