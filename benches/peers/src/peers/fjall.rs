//! fjall, a key-value store, with each record under its big-endian number and nothing beside it.
//!
//! A batch is atomic and survives a kill. Replay stores its position under a key, and frees nothing.

use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use fjall::compaction::Fifo;
use fjall::config::{BlockSizePolicy, CompressionPolicy, FilterPolicy};
use fjall::{CompressionType, Database, Keyspace, KeyspaceCreateOptions};

use super::{Log, Peer, Step};
use crate::workload::{Record, Tally};

pub struct Fjall {
    database: Database,
    keyspace: Keyspace,
    last_seq: u64,
}

impl Peer for Fjall {
    const NAME: &str = "fjall";

    fn close(self) -> Result<()> {
        Ok(())
    }
}

/// Keys only rise and are read in order, so nothing need be compacted or filtered. Large blocks,
/// a small memtable and no compression each measured faster.
fn queue_options() -> KeyspaceCreateOptions {
    KeyspaceCreateOptions::default()
        .compaction_strategy(Arc::new(Fifo::new(u64::MAX, None)))
        .filter_policy(FilterPolicy::disabled())
        .data_block_compression_policy(CompressionPolicy::disabled())
        .data_block_size_policy(BlockSizePolicy::all(64 << 10))
        .max_memtable_size(8 << 20)
}

impl Log for Fjall {
    fn open(dir: &Path) -> Result<Self> {
        let builder = Database::builder(dir).journal_compression(CompressionType::None);
        let database = builder.open()?;
        let keyspace = database.keyspace("queue", queue_options)?;
        let last_seq = match keyspace.last_key_value() {
            Some(entry) => u64::from_be_bytes((*entry.key()?).try_into()?),
            None => 0,
        };
        Ok(Self {
            database,
            keyspace,
            last_seq,
        })
    }

    fn put_batch(&mut self, records: &[Record]) -> Result<()> {
        let mut batch = self.database.batch();
        for &record in records {
            self.last_seq += 1;
            batch.insert(&self.keyspace, self.last_seq.to_be_bytes(), record);
        }
        Ok(batch.commit()?)
    }

    fn put(&mut self, record: Record) -> Result<()> {
        self.last_seq += 1;
        Ok(self.keyspace.insert(self.last_seq.to_be_bytes(), record)?)
    }

    fn replay(&mut self, step: Step) -> Result<Tally> {
        let mut seen = Tally::default();
        let cursors = self
            .database
            .keyspace("cursors", KeyspaceCreateOptions::default)?;
        let stop = self.last_seq + 1;
        for first in (1..stop).step_by(step.records) {
            let end = stop.min(first + step.records as u64).to_be_bytes();
            for entry in self.keyspace.range(first.to_be_bytes()..end) {
                seen.add(&entry.value()?);
            }
            cursors.insert("replay", end)?;
        }
        Ok(seen)
    }
}
