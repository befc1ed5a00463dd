//! Finding where a transaction starts.

use super::snapshot::Snapshot;
use crate::{Record, Result, oplog};

impl Snapshot {
    /// The first record of the transaction that `record` belongs to, if every entry of it from
    /// there to `record` is found. It bisects, so it may miss one where timestamps do not rise.
    pub fn transaction_start(&mut self, record: Record<'_>) -> Result<Option<u64>> {
        let mut seq = record.seq();
        let mut previous = oplog::previous_in_session(record.bytes());
        while let Some(wanted) = previous {
            let candidate = self.partition(|ts| ts >= wanted)?;
            if candidate >= seq {
                return Ok(None);
            }
            let batch = self.read(candidate..candidate + 1)?;
            let Some(found) = batch.first().filter(|found| found.ts() == Some(wanted)) else {
                return Ok(None);
            };
            (seq, previous) = (candidate, oplog::previous_in_session(found.bytes()));
        }
        Ok(Some(seq))
    }
}
