//! The attempts of the records that a worker has started, in memory and in its attempts file.
//!
//! A consumer stores only its first unfinished record. With concurrency, any number of later ones can
//! finish while that one is retried, so each slot also stores the finished records that follow it.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use crate::disk::{Dir, InPlaceWriter, Mode};
use crate::format::SpoolId;
use crate::format::attempts::{
    AttemptSlot, AttemptState, ENCODED_LEN, FILE_LEN, RecordKey, SLOT_COUNT, SLOT_LEN, Suspicion,
};
use crate::format::seq_set::SeqSet;
use crate::{Result, Spool};

pub(super) struct AttemptTable {
    writer: InPlaceWriter,
    spool_id: SpoolId,
    slots: Vec<AttemptSlot>,
    /// The slots of the spool's unfinished records in their order, without resubmitted ones. Each has
    /// the end of the finished records after it, of which the slot stores only the synced ones.
    unfinished: VecDeque<(usize, u64)>,
    /// The slots that earlier runs left, until their records are read again.
    recovered: BTreeMap<RecordKey, usize>,
    free_indexes: Vec<usize>,
}

/// What earlier runs left.
#[derive(Default)]
pub(super) struct Recovered {
    pub finished: SeqSet,
    /// The records whose handlers were running.
    pub interrupted_seqs: Vec<u64>,
}

impl AttemptTable {
    /// Opens or creates the file `name`, for a consumer that is at `position`.
    pub fn open(
        dir: &Dir,
        name: &str,
        spool: &Spool,
        position: u64,
    ) -> Result<(AttemptTable, Recovered)> {
        let spool_id = SpoolId(spool.id().bytes());
        let file = match dir.open_file(name, Mode::Write) {
            Err(error) if error.is_missing_file() => dir.open_file(name, Mode::Create)?,
            file => file?,
        };
        let found = file.read(0..FILE_LEN as u64)?;
        let mut by_key = BTreeMap::new();
        let mut recovered = Recovered::default();
        for (index, bytes) in found.as_chunks::<SLOT_LEN>().0.iter().enumerate() {
            if let Ok(slot) = AttemptSlot::decode(bytes, spool_id) {
                recovered
                    .finished
                    .insert(position.max(slot.key.seq + 1)..slot.finished_end);
                if slot.key.letter_seq > 0 || slot.key.seq >= position {
                    by_key.insert(slot.key, (index, slot));
                }
            }
        }
        by_key.retain(|key, _| key.letter_seq > 0 || !recovered.finished.contains(key.seq));

        let (mut slots, mut bytes) = (vec![AttemptSlot::default(); SLOT_COUNT], vec![0; FILE_LEN]);
        for &(index, mut slot) in by_key.values() {
            if slot.state == AttemptState::Running {
                recovered.interrupted_seqs.push(slot.key.seq);
                slot.state = AttemptState::Waiting;
                match slot.suspicion {
                    // The spool closed before the handler returned, which is no crash.
                    _ if spool.recovery().closed_cleanly => {
                        slot.attempts = slot.attempts.saturating_sub(1)
                    }
                    Suspicion::None => slot.suspicion = Suspicion::Suspected,
                    _ => slot.suspicion = Suspicion::Confirmed,
                }
            }
            bytes[index * SLOT_LEN..][..ENCODED_LEN].copy_from_slice(&slot.encode(spool_id));
            slots[index] = slot;
        }
        // This also allocates every byte, so that no store through the map can find the disk full.
        file.write_at(&bytes, 0)?;
        let is_free = |index: &usize| slots[*index].key.seq == 0;
        let table = AttemptTable {
            writer: InPlaceWriter::new(Arc::new(file)),
            spool_id,
            unfinished: VecDeque::new(),
            recovered: by_key
                .into_iter()
                .map(|(key, (index, _))| (key, index))
                .collect(),
            free_indexes: (0..SLOT_COUNT).rev().filter(is_free).collect(),
            slots,
        };
        Ok((table, recovered))
    }

    pub fn map_file(&mut self) {
        self.writer.map(FILE_LEN);
    }

    pub fn unmap_file(&mut self) {
        self.writer.unmap();
    }

    #[inline]
    pub fn get_slot(&self, index: usize) -> &AttemptSlot {
        &self.slots[index]
    }

    /// The number of the spool's own records that have a slot.
    pub fn count_unfinished(&self) -> usize {
        self.unfinished.len()
    }

    #[inline]
    pub fn has_free_slot(&self) -> bool {
        !self.free_indexes.is_empty() || !self.recovered.is_empty()
    }

    /// Gives a record a slot, with the attempts of earlier runs. The spool's own records come in order,
    /// and those after this one and before `finished_end` are finished.
    #[inline]
    pub fn admit_record(&mut self, key: RecordKey, record: &[u8], finished_end: u64) -> usize {
        let recovered_index = self.recovered.remove(&key);
        let index = recovered_index
            .or_else(|| self.free_indexes.pop())
            .or_else(|| Some(self.recovered.pop_last()?.1))
            .expect("the caller checked has_free_slot");
        let slot = &mut self.slots[index];
        let is_same_record = |checksum| checksum == 0 || checksum == crc32fast::hash(record);
        if recovered_index.is_none() || !is_same_record(slot.record_checksum) {
            *slot = AttemptSlot {
                key,
                ..AttemptSlot::default()
            };
        }
        if key.letter_seq == 0 {
            self.unfinished.push_back((index, finished_end));
        }
        index
    }

    #[inline]
    pub fn start_attempt(&mut self, index: usize, record: &[u8], is_isolated: bool) -> Result<()> {
        let slot = &mut self.slots[index];
        if !is_isolated {
            clear_suspicion(slot);
        }
        // A first attempt is never enough to set a record aside, so it saves the checksum's cost.
        if slot.attempts > 0 && slot.record_checksum == 0 {
            slot.record_checksum = crc32fast::hash(record);
        }
        slot.attempts = slot.attempts.saturating_add(1);
        slot.state = AttemptState::Running;
        self.store_slot(index)
    }

    /// Records that the handler returned an error.
    pub fn fail_attempt(&mut self, index: usize, record: &[u8]) -> Result<()> {
        let slot = &mut self.slots[index];
        clear_suspicion(slot);
        slot.record_checksum = crc32fast::hash(record);
        slot.state = AttemptState::Waiting;
        self.store_slot(index)
    }

    /// Takes back an attempt that was cancelled.
    pub fn cancel_attempt(&mut self, index: usize) -> Result<()> {
        let slot = &mut self.slots[index];
        (slot.attempts, slot.state) = (slot.attempts - 1, AttemptState::Waiting);
        self.store_slot(index)
    }

    /// Frees the slot of one of the spool's own records, which has been acknowledged.
    #[inline]
    pub fn finish_record(&mut self, index: usize, synced_seq: u64) -> Result<()> {
        let seq = self.slots[index].key.seq;
        let rank = self
            .unfinished
            .partition_point(|&(other, _)| self.slots[other].key.seq < seq);
        let (_, finished_end) = self.unfinished.remove(rank).expect("the record has a slot");
        if rank == 0 && self.slots[index].attempts <= 1 {
            // The consumer's position has passed the record, which invalidates its slot.
            self.free_indexes.push(index);
            return Ok(());
        }
        if rank > 0 {
            self.unfinished[rank - 1].1 = finished_end;
            self.store_finished_end(rank - 1, synced_seq)?;
        }
        self.clear_slot(index)
    }

    /// Keeps a resubmitted record from running again before its dead letter is removed.
    pub fn finish_resubmitted(&mut self, index: usize) -> Result<()> {
        self.slots[index].state = AttemptState::Finished;
        self.store_slot(index)
    }

    pub fn clear_slot(&mut self, index: usize) -> Result<()> {
        self.free_indexes.push(index);
        self.writer
            .write_at(&[0; ENCODED_LEN], (index * SLOT_LEN) as u64)
    }

    /// The last record that is finished while an earlier one is not.
    pub fn find_last_finished(&self) -> Option<u64> {
        let mut ranges = self.unfinished.iter().rev();
        let &(_, end) = ranges.find(|&&(index, end)| end > self.slots[index].key.seq + 1)?;
        Some(end - 1)
    }

    /// Stores the finished records that have been synced since they finished.
    pub fn store_finished_ends(&mut self, synced_seq: u64) -> Result<()> {
        (0..self.unfinished.len()).try_for_each(|rank| self.store_finished_end(rank, synced_seq))
    }

    /// A power loss can give the number of an unsynced record to a new one, which must not be skipped.
    #[inline]
    fn store_finished_end(&mut self, rank: usize, synced_seq: u64) -> Result<()> {
        let (index, finished_end) = self.unfinished[rank];
        let (slot, synced_end) = (&mut self.slots[index], finished_end.min(synced_seq + 1));
        if synced_end <= slot.finished_end.max(slot.key.seq + 1) {
            return Ok(());
        }
        slot.finished_end = synced_end;
        self.store_slot(index)
    }

    #[inline]
    fn store_slot(&mut self, index: usize) -> Result<()> {
        let bytes = self.slots[index].encode(self.spool_id);
        self.writer.write_at(&bytes, (index * SLOT_LEN) as u64)
    }
}

/// An attempt that ended with the process counts only if the record repeats that in isolation.
#[inline]
fn clear_suspicion(slot: &mut AttemptSlot) {
    if std::mem::take(&mut slot.suspicion) == Suspicion::Suspected {
        slot.attempts = slot.attempts.saturating_sub(1);
    }
}
