//! A dead letter as users see it.

use std::ops::Range;

use bson::DateTime;

use super::event::StoredEvent;
use super::instance::InstanceId;
use crate::delivery::StoredLetter;
use crate::{OwnedRecord, Record};

/// An event that its sink rejected for good, a hole that the sink passed, or a record that a
/// [`Worker`](crate::Worker) gave up. [`DeadLetters`](crate::inspect::DeadLetters) lists, resubmits
/// and purges them.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct DeadLetter {
    /// The name of the worker that set it aside, or `None` in an ingest directory.
    pub worker: Option<String>,
    /// The shard that set it aside, or `None` for a worker's letter.
    pub shard: Option<u32>,
    /// The ID in the events' keys, or the ID of the worker's spool.
    pub instance: InstanceId,
    /// One record or event, or all that a hole has taken.
    pub seqs: Range<u64>,
    /// The last error, cut to 1,000 characters, or where the hole is.
    pub reason: String,
    /// The number of attempts that a worker made.
    pub attempts: Option<u32>,
    /// When it was set aside.
    pub set_aside_at: DateTime,
    /// Whether it has been resubmitted, and waits for its worker or shard.
    pub is_resubmitted: bool,
    record: Option<OwnedRecord>,
}

impl DeadLetter {
    /// The caller fills in the owner and `is_resubmitted`.
    pub(crate) fn from_stored(stored: &StoredLetter) -> DeadLetter {
        DeadLetter {
            worker: None,
            shard: None,
            instance: InstanceId::from_stored(stored.note.instance),
            seqs: stored.note.seqs.clone(),
            reason: stored.note.reason.clone(),
            attempts: stored.note.attempts,
            set_aside_at: stored.note.set_aside_at,
            is_resubmitted: false,
            record: stored.record.clone(),
        }
    }

    /// The record, with its original sequence number, or `None` for a hole.
    pub fn record(&self) -> Option<Record<'_>> {
        self.record.as_ref().map(OwnedRecord::as_record)
    }

    /// The event, or `None` for a hole or a worker's letter.
    pub fn event(&self) -> Option<StoredEvent<'_>> {
        let event = StoredEvent::parse(self.shard.and(self.record())?.bytes())?;
        (event.seq == self.seqs.start).then_some(event)
    }
}
