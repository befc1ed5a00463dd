//! Finding a timestamp, by bisection over sequence numbers.

use std::ops::Range;

use bson::Timestamp;

use super::batch::Batch;
use super::limits::Limits;
use crate::error::{Error, Result};

/// The start of the stretch of `seqs` in which `is_late` holds of every `ts`: just after the last
/// record of which it does not. Records without a `ts`, and holes, side with the records after
/// them, so that a read from the result misses nothing and meets any hole that might matter.
pub(crate) fn partition(
    seqs: Range<u64>,
    is_late: impl Fn(Timestamp) -> bool,
    mut read: impl FnMut(Range<u64>, Limits) -> Result<Batch>,
) -> Result<u64> {
    let (mut low, mut high) = (seqs.start, seqs.end);
    while low < high {
        let middle = low.midpoint(high);
        let mut from = middle;
        let found = loop {
            match first_with_ts(from..high, &mut read) {
                Err(Error::Gap { seqs, .. } | Error::Corrupt { seqs, .. }) if seqs.end > from => {
                    from = seqs.end;
                }
                found => break found?,
            }
        };
        match found {
            Some((seq, ts)) if !is_late(ts) => low = seq + 1,
            _ => high = middle,
        }
    }
    Ok(low)
}

/// The first of `seqs` that has a `ts`.
pub(crate) fn first_with_ts(
    mut seqs: Range<u64>,
    read: &mut impl FnMut(Range<u64>, Limits) -> Result<Batch>,
) -> Result<Option<(u64, Timestamp)>> {
    // In an oplog the first record will do.
    let mut limits = Limits::records(1);
    while !seqs.is_empty() {
        let batch = read(seqs.clone(), limits)?;
        if let Some(found) = batch
            .iter()
            .find_map(|record| Some((record.seq(), record.ts()?)))
        {
            return Ok(Some(found));
        }
        seqs.start = batch.seqs().end;
        limits.records = limits.records.saturating_mul(2);
    }
    Ok(None)
}
