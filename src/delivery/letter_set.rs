//! A selection of one store's dead letters.

use bson::Uuid;
use serde::{Deserialize, Serialize};

use super::letter::StoredLetter;
use crate::format::seq_set::SeqSet;

/// Only the newest letters can be offered again, so the older ranges of `source_seqs` are dropped.
const MAX_SOURCE_RANGES: usize = 1024;

/// It is also the format of a store's two marker files. Each set of numbers is valid only for the
/// ID beside it, and is replaced when that ID changes.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct LetterSet {
    store_id: Option<Uuid>,
    /// The letters' records in the dead-letter spool.
    pub(super) store_seqs: SeqSet,
    instance: Option<Uuid>,
    /// The letters' original sequence numbers.
    source_seqs: SeqSet,
}

impl LetterSet {
    pub fn is_empty(&self) -> bool {
        self.store_seqs.is_empty()
    }

    pub fn contains(&self, letter: &StoredLetter) -> bool {
        self.contains_seq(letter.store_id, letter.store_seqs.start)
    }

    pub fn contains_seq(&self, store_id: Uuid, store_seq: u64) -> bool {
        self.is_for_store(store_id) && self.store_seqs.contains(store_seq)
    }

    pub(super) fn is_for_store(&self, store_id: Uuid) -> bool {
        self.store_id == Some(store_id)
    }

    pub(super) fn get_source_seqs(&self, instance: Uuid) -> Option<&SeqSet> {
        (self.instance == Some(instance)).then_some(&self.source_seqs)
    }

    pub fn insert(&mut self, letter: &StoredLetter) {
        self.switch_ids(Some(letter.store_id), Some(letter.note.instance));
        self.store_seqs.insert(letter.store_seqs.clone());
        self.source_seqs.insert(letter.note.seqs.clone());
    }

    pub fn merge(&mut self, other: &LetterSet) {
        if other.is_empty() {
            return;
        }
        self.switch_ids(other.store_id, other.instance);
        self.store_seqs.extend(other.store_seqs.iter());
        self.source_seqs.extend(other.source_seqs.iter());
        let newest_dropped = self.source_seqs.iter().nth_back(MAX_SOURCE_RANGES);
        if let Some(seqs) = newest_dropped {
            self.source_seqs.remove_ranges_before(seqs.end);
        }
    }

    pub fn subtract(&mut self, other: &LetterSet) {
        if self.store_id == other.store_id {
            self.store_seqs.subtract(&other.store_seqs);
        }
        if self.instance == other.instance {
            self.source_seqs.subtract(&other.source_seqs);
        }
    }

    fn switch_ids(&mut self, store_id: Option<Uuid>, instance: Option<Uuid>) {
        if self.store_id != store_id {
            (self.store_id, self.store_seqs) = (store_id, SeqSet::default());
        }
        if self.instance != instance {
            (self.instance, self.source_seqs) = (instance, SeqSet::default());
        }
    }
}
