//! okaywal, a write-ahead log with group commit, with its default options.
//!
//! Every entry is atomic, checksummed and synced; there is no faster mode. `LogVoid` discards
//! each full segment at once, so it overwrites a few small files and never grows a backlog.

use std::path::Path;

use anyhow::Result;
use okaywal::{LogVoid, WriteAheadLog};

use super::{DurableLog, Peer};
use crate::workload::Record;

pub struct Okaywal(WriteAheadLog);

impl Peer for Okaywal {
    const NAME: &str = "okaywal";

    fn close(self) -> Result<()> {
        Ok(self.0.shutdown()?)
    }
}

impl DurableLog for Okaywal {
    fn create(dir: &Path) -> Result<Self> {
        Ok(Self(WriteAheadLog::recover(dir, LogVoid)?))
    }

    fn committer(&self, _thread: u64) -> impl FnMut(&[Record]) -> Result<()> {
        |records| {
            let mut entry = self.0.begin_entry()?;
            for record in records {
                entry.write_chunk(record)?;
            }
            entry.commit()?;
            Ok(())
        }
    }
}
