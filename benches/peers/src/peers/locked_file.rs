//! What a service does without a queue: lock one log file, write a line and fsync.
//!
//! The lock is fair. An unfair one would flatter the p95, by starving a few callers for the rest.

use std::fs::File;
use std::io::Write;
use std::path::Path;

use anyhow::Result;
use parking_lot::FairMutex;

use super::{DurableLog, Peer};
use crate::workload::Record;

pub struct LockedFile(FairMutex<File>);

impl Peer for LockedFile {
    const NAME: &str = "lock-write-fsync";

    fn close(self) -> Result<()> {
        Ok(())
    }
}

impl DurableLog for LockedFile {
    fn create(dir: &Path) -> Result<Self> {
        Ok(Self(FairMutex::new(File::create_new(dir.join("log"))?)))
    }

    fn committer(&self, _thread: u64) -> impl FnMut(&[Record]) -> Result<()> {
        |records| {
            let lines = records.concat();
            let mut file = self.0.lock();
            file.write_all(&lines)?;
            Ok(file.sync_all()?)
        }
    }
}
