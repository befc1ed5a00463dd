//! Positions in an oplog, and the check that entries continue from one without a gap.

use std::fmt;

use bson::Timestamp;
use serde::{Deserialize, Serialize};

use super::entry::find_part_number;
use crate::format::timestamp::ShowTs;

/// Identifies one entry of the source.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct EntryId {
    /// Its `ts`.
    pub ts: Timestamp,
    /// Its sequence number, if it is a record of a spool.
    pub seq: Option<u64>,
}

impl fmt::Display for EntryId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.seq {
            Some(seq) => write!(f, "record {seq}, at {}", ShowTs(self.ts)),
            None => write!(f, "the entry at {}", ShowTs(self.ts)),
        }
    }
}

/// How much of a source the target has. It is stored there, in the same transactions as the data.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Position {
    /// The last entry that has been processed, or `None` before the first.
    pub applied: Option<EntryId>,
    /// The first entry of the oldest source transaction that was open at `applied`. The source must
    /// be read again from this entry, and may be truncated only up to it.
    pub oldest_open: Option<EntryId>,
    /// How many operations of the entry after `applied` are applied, if it had to be split.
    pub(crate) operations: u32,
}

impl Position {
    /// The first record that a replay needs to resume from here, if the source is a spool.
    pub fn next_seq(&self) -> Option<u64> {
        match self.oldest_open {
            Some(first) => first.seq,
            None => Some(self.applied?.seq? + 1),
        }
    }

    pub(crate) fn applied_ts(&self) -> Option<Timestamp> {
        Some(self.applied?.ts)
    }

    pub(crate) fn is_after(&self, other: &Position) -> bool {
        (self.applied_ts(), self.operations) > (other.applied_ts(), other.operations)
    }
}

#[derive(Debug, PartialEq)]
pub(crate) enum SequenceError {
    /// The entries do not continue the stored position.
    CannotResume(String),
    /// The entry does not follow the previous one.
    OutOfOrder(String),
}

/// Checks that no entry of one oplog is missing or applied twice.
pub(crate) struct SequenceValidator {
    resumed: Position,
    /// The previous entry and its checksum.
    previous: Option<(EntryId, u32)>,
}

impl SequenceValidator {
    pub fn new(resumed: Position) -> SequenceValidator {
        let previous = None;
        SequenceValidator { resumed, previous }
    }

    /// Returns whether `entry` duplicates the previous one, as where two oplog backups overlap.
    pub fn check_entry(&mut self, entry: EntryId, bytes: &[u8]) -> Result<bool, SequenceError> {
        if let Some(applied) = self.resumed.applied
            && let (Some(seq), Some(applied_seq)) = (entry.seq, applied.seq)
            && ((seq == applied_seq && entry.ts != applied.ts)
                || (seq > applied_seq && entry.ts < applied.ts))
        {
            let reason = format!("it has {applied}, which conflicts with {entry}");
            return Err(SequenceError::CannotResume(reason));
        }
        let checksum = crc32fast::hash(bytes);
        let Some((previous, previous_checksum)) = self.previous.replace((entry, checksum)) else {
            return self.check_first_entry(entry).map(|()| false);
        };
        if let (Some(seq), Some(previous_seq)) = (entry.seq, previous.seq)
            && seq != previous_seq + 1
        {
            let reason = format!("it does not follow {previous}");
            return Err(SequenceError::OutOfOrder(reason));
        }
        if entry.ts == previous.ts
            && checksum != previous_checksum
            && find_part_number(bytes).is_some()
        {
            return Ok(false);
        }
        if entry.ts < previous.ts || (entry.ts == previous.ts && checksum != previous_checksum) {
            let reason = format!("its `ts` is not later than that of {previous}");
            return Err(SequenceError::OutOfOrder(reason));
        }
        Ok(entry.ts == previous.ts)
    }

    fn check_first_entry(&self, entry: EntryId) -> Result<(), SequenceError> {
        let leaves_gap = match (entry.seq, self.resumed.next_seq(), self.resumed.oldest_open) {
            (Some(seq), Some(next_seq), _) => seq > next_seq,
            (_, _, oldest_open) => oldest_open.is_some_and(|first| entry.ts > first.ts),
        };
        if leaves_gap {
            let reason = format!("starting with {entry} would leave a gap after it");
            return Err(SequenceError::CannotResume(reason));
        }
        Ok(())
    }
}
