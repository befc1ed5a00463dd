//! oplog-spool with its default options.
//!
//! A batch is atomic and survives a kill, and a background thread syncs it. Replay checks
//! every CRC, stores the cursor and gives the space back.

use std::path::Path;

use anyhow::Result;
use oplog_spool::{Compression, Durability, Options};

use super::{DurableLog, Log, Peer, Step};
use crate::workload::{Record, Tally};

pub type Spool = Queue<false>;
pub type SpoolLz4 = Queue<true>;

pub struct Queue<const LZ4: bool>(oplog_spool::Spool);

impl<const LZ4: bool> Peer for Queue<LZ4> {
    const NAME: &str = if LZ4 {
        "oplog-spool (LZ4)"
    } else {
        "oplog-spool"
    };

    fn close(self) -> Result<()> {
        Ok(self.0.close()?)
    }
}

impl<const LZ4: bool> Log for Queue<LZ4> {
    fn open(dir: &Path) -> Result<Self> {
        let compression = if LZ4 {
            Compression::Lz4
        } else {
            Compression::default()
        };
        Ok(Self(Options::new().compression(compression).open(dir)?))
    }

    fn put_batch(&mut self, records: &[Record]) -> Result<()> {
        self.0.put_batch(records)?;
        Ok(())
    }

    fn put(&mut self, record: Record) -> Result<()> {
        self.0.put(record)?;
        Ok(())
    }

    fn replay(&mut self, step: Step) -> Result<Tally> {
        let mut seen = Tally::default();
        loop {
            let batch = self.0.read_batch(step.records)?;
            if batch.is_empty() {
                return Ok(seen);
            }
            batch.iter().for_each(|record| seen.add(record.bytes()));
            self.0.advance(batch.len())?;
        }
    }
}

impl DurableLog for Spool {
    fn create(dir: &Path) -> Result<Self> {
        let spool = Options::new()
            .durability(Durability::EachCommit)
            .open(dir)?;
        Ok(Self(spool))
    }

    fn committer(&self, _thread: u64) -> impl FnMut(&[Record]) -> Result<()> {
        |records| {
            match records {
                [record] => _ = self.0.put(record)?,
                _ => _ = self.0.put_batch(records)?,
            }
            Ok(())
        }
    }
}
