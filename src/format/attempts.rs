//! A worker's attempts file: one slot for each record that the worker has started and not finished.
//!
//! The file is never synced, so a power loss may keep any old version of each slot. Every slot is
//! therefore valid by itself, and a lost one only causes records to be handled again.

use super::{Flaw, SpoolId, seal, unseal};

pub(crate) const SLOT_LEN: usize = 64;
/// The start of a slot that is used. The CRC is fastest over a multiple of 16 bytes, such as these 48.
pub(crate) const ENCODED_LEN: usize = 52;
const ID_PREFIX_LEN: usize = 14;
pub(crate) const SLOT_COUNT: usize = 1280;
pub(crate) const FILE_LEN: usize = SLOT_LEN * SLOT_COUNT;

/// Identifies a record of the spool, or one resubmission of it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct RecordKey {
    /// The dead letter's first record in the dead-letter spool, or 0 if it is no resubmission.
    pub letter_seq: u64,
    pub seq: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum AttemptState {
    #[default]
    Waiting = 0,
    Running = 1,
    /// A resubmitted record whose dead letter is still to be removed.
    Finished = 2,
}

/// How far a record is implicated in the end of a process.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Suspicion {
    #[default]
    None = 0,
    /// A process ended during its last attempt, while other handlers may have been running.
    Suspected = 1,
    /// A process ended during its last attempt, which ran in isolation.
    Confirmed = 2,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct AttemptSlot {
    pub key: RecordKey,
    /// The records after this one and before `finished_end` are finished and synced.
    pub finished_end: u64,
    /// The attempts that have started.
    pub attempts: u32,
    /// The record's CRC, or 0 if it was not computed. A power loss can reassign a sequence number.
    pub record_checksum: u32,
    pub state: AttemptState,
    pub suspicion: Suspicion,
}

impl AttemptSlot {
    #[inline]
    pub fn encode(&self, spool_id: SpoolId) -> [u8; ENCODED_LEN] {
        let mut bytes = [0; ENCODED_LEN];
        seal(
            &mut bytes,
            &[
                &self.key.seq.to_le_bytes(),
                &self.key.letter_seq.to_le_bytes(),
                &self.finished_end.to_le_bytes(),
                &self.attempts.to_le_bytes(),
                &self.record_checksum.to_le_bytes(),
                &[self.state as u8, self.suspicion as u8],
                &spool_id.0[..ID_PREFIX_LEN],
            ],
        );
        bytes
    }

    pub fn decode(bytes: &[u8; SLOT_LEN], spool_id: SpoolId) -> Result<AttemptSlot, Flaw> {
        let mut fields = unseal(&bytes[..ENCODED_LEN])?;
        let slot = AttemptSlot {
            key: RecordKey {
                seq: fields.number(1)?,
                letter_seq: fields.number(0)?,
            },
            finished_end: fields.number(0)?,
            attempts: fields.u32()?,
            record_checksum: fields.u32()?,
            state: match fields.array()? {
                [0] => AttemptState::Waiting,
                [1] => AttemptState::Running,
                [2] => AttemptState::Finished,
                _ => return Err(Flaw::Contents),
            },
            suspicion: match fields.array()? {
                [0] => Suspicion::None,
                [1] => Suspicion::Suspected,
                [2] => Suspicion::Confirmed,
                _ => return Err(Flaw::Contents),
            },
        };
        let is_own = spool_id.0.starts_with(&fields.array::<ID_PREFIX_LEN>()?);
        is_own.then_some(slot).ok_or(Flaw::Misplaced)
    }
}
