//! Reading the spool up to an entry that the capture may not have stored yet.

use std::time::Duration;

use bson::Timestamp;
use tokio_util::sync::CancellationToken;

use super::error::{MigrateError, Result};
use crate::{Batch, Reader, Record, Spool};

const MAX_BATCH_RECORDS: usize = 10_000;
const MAX_BATCH_BYTES: usize = 4 << 20;
/// How soon a stop is noticed.
const POLL_INTERVAL: Duration = Duration::from_millis(20);

pub(crate) struct SpoolReader {
    spool: Spool,
    reader: Reader,
    cancellation: CancellationToken,
    /// Whether the previous batch was empty.
    is_idle: bool,
}

impl SpoolReader {
    /// After a power loss, a merged oplog may number its unsynced entries differently, so with
    /// `is_merged` it returns none of those.
    pub fn new(
        spool: &Spool,
        first_seq: u64,
        is_merged: bool,
        cancellation: &CancellationToken,
    ) -> Result<SpoolReader> {
        let mut reader = spool.reader(first_seq)?;
        if is_merged {
            reader = reader.synced_only();
        }
        Ok(SpoolReader {
            spool: spool.clone(),
            reader: reader.max_batch_bytes(MAX_BATCH_BYTES),
            cancellation: cancellation.clone(),
            is_idle: false,
        })
    }

    pub fn next_seq(&self) -> u64 {
        self.reader.position()
    }

    /// Returns `None` once every entry up to `end` has been returned, or at an entry for which
    /// `is_barrier` holds. A batch is empty if the spool has nothing more yet.
    pub fn read_batch(
        &mut self,
        end: Option<Timestamp>,
        mut is_barrier: impl FnMut(Record<'_>) -> bool,
    ) -> Result<Option<Batch>> {
        if self.cancellation.is_cancelled() {
            return Err(MigrateError::Stopped);
        }
        let has_end = end.is_some() && self.spool.last_write_ts()? >= end;
        if has_end && self.next_seq() > self.spool.stats().write_seq {
            return Ok(None);
        }
        let timeout = POLL_INTERVAL * u32::from(self.is_idle || end.is_some());
        let batch = self.reader.read_batch_timeout(MAX_BATCH_RECORDS, timeout)?;
        self.is_idle = batch.is_empty();
        let is_excluded =
            |entry: Record<'_>| (end.is_some() && entry.ts() > end) || is_barrier(entry);
        let Some(count) = batch.iter().position(is_excluded) else {
            return Ok(Some(batch));
        };
        self.reader.seek(batch.seqs().start)?;
        Ok((count > 0)
            .then(|| self.reader.read_batch(count))
            .transpose()?)
    }
}
