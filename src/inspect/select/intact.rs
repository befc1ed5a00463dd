//! Reading past records that cannot be read.

use std::ops::Range;

use crate::inspect::snapshot::Snapshot;
use crate::{Batch, Error, Result};

/// The first few of `seqs` that can be read, if any can. It is for searches: the stream that
/// follows one meets the others in its turn, if they are within its range.
pub(super) fn read_intact(snapshot: &mut Snapshot, mut seqs: Range<u64>) -> Result<Option<Batch>> {
    while !seqs.is_empty() {
        seqs.start = match snapshot.read(seqs.clone()) {
            Ok(batch) => return Ok(Some(batch)),
            Err(Error::Gap { seqs: lost, .. } | Error::Corrupt { seqs: lost, .. })
                if lost.end > seqs.start =>
            {
                lost.end
            }
            Err(Error::Reclaimed { read_seq, .. }) => read_seq,
            Err(error) => return Err(error),
        };
    }
    Ok(None)
}
