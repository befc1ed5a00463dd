//! A dead letter as its spool holds it: one batch of the record, if there is one, and then a note.

use std::ops::Range;

use bson::{DateTime, Uuid};
use serde::{Deserialize, Serialize};

use crate::OwnedRecord;
use crate::format::frame::Kind;

const MAX_REASON_CHARS: usize = 1000;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Note {
    /// The ingest instance in the events' keys, or the ID of a worker's spool.
    pub instance: Uuid,
    pub seqs: Range<u64>,
    pub reason: String,
    pub set_aside_at: DateTime,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub attempts: Option<u32>,
    /// For a resubmitted record that failed again, its previous letter's first record.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub replaces: Option<u64>,
}

impl Note {
    pub fn new(instance: Uuid, seqs: Range<u64>, reason: &str) -> Note {
        Note {
            instance,
            seqs,
            reason: reason.chars().take(MAX_REASON_CHARS).collect(),
            set_aside_at: DateTime::now(),
            attempts: None,
            replaces: None,
        }
    }

    /// Whether both notes are for the same rejection, as when a crash has it repeated.
    pub fn is_duplicate_of(&self, other: &Note) -> bool {
        self.instance == other.instance
            && self.seqs == other.seqs
            && self.replaces == other.replaces
    }
}

#[derive(Clone, Debug)]
pub(crate) struct StoredLetter {
    /// The ID of the dead-letter spool.
    pub store_id: Uuid,
    /// Its records in that spool.
    pub store_seqs: Range<u64>,
    pub note: Note,
    /// With its original sequence number. A hole has none.
    pub record: Option<OwnedRecord>,
}

/// Assembles dead letters from the records of their spool.
#[derive(Debug)]
pub(crate) struct LetterAssembler {
    store_id: Uuid,
    previous: Option<OwnedRecord>,
}

impl LetterAssembler {
    pub fn new(store_id: Uuid) -> LetterAssembler {
        LetterAssembler {
            store_id,
            previous: None,
        }
    }

    /// Takes records in ascending order, which may have gaps.
    pub fn push_record(&mut self, record: OwnedRecord) -> Option<StoredLetter> {
        // A user's record can have the fields of a note, but only a note ends a letter's batch.
        let is_first = record.as_record().kind() == Kind::First;
        let Some(Ok(note)) = (!is_first).then(|| record.value::<Note>()) else {
            self.previous = Some(record);
            return None;
        };
        let is_alone = record.as_record().kind() == Kind::Only;
        let previous = self.previous.take();
        let previous = previous.filter(|previous| !is_alone && previous.seq() + 1 == record.seq());
        Some(StoredLetter {
            store_id: self.store_id,
            store_seqs: previous.as_ref().unwrap_or(&record).seq()..record.seq() + 1,
            record: previous.map(|previous| previous.with_seq(note.seqs.start)),
            note,
        })
    }
}
