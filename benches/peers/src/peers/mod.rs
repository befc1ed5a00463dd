//! The logs under test, one file each. A file's header says what its log guarantees.

mod bare;
mod commitlog;
mod fjall;
mod ingest;
pub mod khata;
mod locked_file;
mod mrecordlog;
mod okaywal;
mod raft_engine;
mod spool;
mod yaque;

use std::path::Path;

use anyhow::Result;

pub use self::bare::Bare;
pub use self::commitlog::Commitlog;
pub use self::fjall::Fjall;
pub use self::ingest::Ingest;
pub use self::locked_file::LockedFile;
pub use self::mrecordlog::Mrecordlog;
pub use self::okaywal::Okaywal;
pub use self::raft_engine::{RaftEngine, RaftEngineLargeFiles, RaftEngineLz4, RaftEnginePrefilled};
pub use self::spool::{Spool, SpoolLz4};
pub use self::yaque::Yaque;
use crate::workload::{Record, Tally};

/// raft-engine without compression, under each of its settings.
pub const RAFT_ENGINES: &[&str] = &[
    RaftEngine::NAME,
    RaftEngineLargeFiles::NAME,
    RaftEnginePrefilled::NAME,
];

pub trait Peer: Sized {
    const NAME: &str;

    /// Shuts down cleanly.
    fn close(self) -> Result<()>;
}

/// A log with one writer, which does not wait for the disk.
pub trait Log: Peer {
    /// Whether opening is what reads the files, and so is part of a replay.
    const READS_AS_IT_OPENS: bool = false;

    /// Opens the log in `dir`, or creates it if `dir` is empty.
    fn open(dir: &Path) -> Result<Self>;

    fn put_batch(&mut self, records: &[Record]) -> Result<()>;

    fn put(&mut self, record: Record) -> Result<()> {
        self.put_batch(&[record])
    }

    /// Puts `BY` records at a time, and returns their bytes.
    fn put_by<const BY: usize>(&mut self, records: &[Record]) -> Result<usize> {
        let mut bytes = 0;
        for batch in records.chunks(BY) {
            match BY {
                1 => self.put(batch[0])?,
                _ => self.put_batch(batch)?,
            }
            bytes += batch.iter().map(|record| record.len()).sum::<usize>();
        }
        Ok(bytes)
    }

    /// Reads and consumes every record, a step at a time.
    fn replay(&mut self, step: Step) -> Result<Tally>;
}

/// A log that many threads write, each waiting until its records are on the disk.
pub trait DurableLog: Peer + Sync {
    fn create(dir: &Path) -> Result<Self>;

    /// Returns the function through which the thread numbered `thread` commits.
    fn committer(&self, thread: u64) -> impl FnMut(&[Record]) -> Result<()>;
}

/// How much a replay reads at once.
#[derive(Clone, Copy)]
pub struct Step {
    pub records: usize,
    /// The same amount for logs that count bytes; never less than the largest record.
    pub bytes: usize,
    /// How many there are in all, for logs that cannot tell.
    pub total_records: usize,
}
