//! oplog-spool's ingest, with its default bounds and no sink. Each thread is a tenant.

use std::path::Path;
use std::time::Duration;

use anyhow::{Result, ensure};
use oplog_spool::ingest::{self, IngestOptions};

use super::{DurableLog, Peer};
use crate::workload::Record;

pub struct Ingest<const SHARDS: u32>(ingest::Ingest);

impl<const SHARDS: u32> Peer for Ingest<SHARDS> {
    const NAME: &str = "oplog-spool";

    fn close(self) -> Result<()> {
        let report = self.0.shutdown(ingest::Ingest::DEFAULT_BUDGET);
        let failed: u64 = self
            .0
            .stats()
            .iter()
            .map(|shard| shard.failed_batches)
            .sum();
        ensure!(
            failed == 0 && report.shutdown_pending == 0,
            "{failed} batches failed: {report:?}"
        );
        Ok(())
    }
}

impl<const SHARDS: u32> DurableLog for Ingest<SHARDS> {
    fn create(dir: &Path) -> Result<Self> {
        Ok(Self(IngestOptions::new().shards(SHARDS).open(dir)?))
    }

    fn committer(&self, thread: u64) -> impl FnMut(&[Record]) -> Result<()> {
        let (tenant_id, mut receipts) = (format!("tenant-{thread}"), Vec::new());
        move |records| {
            for record in records {
                receipts.push(self.0.submit_timeout(&tenant_id, record, Duration::MAX)?);
            }
            for receipt in receipts.drain(..) {
                receipt.wait()?;
            }
            Ok(())
        }
    }
}
