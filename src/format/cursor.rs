//! The `cursor` file: two pairs of slots, updated in place.
//!
//! A write goes to the older slot of a pair, so a torn write spares the newer. Every advance
//! writes the live pair. The durable pair is written only together with a sync, so one of its
//! slots is always safe on the disk.

use super::{Flaw, SpoolId, seal, unseal};

pub(crate) const SLOT_LEN: usize = 40;
/// Slots share no sector, even on a disk with 4 KiB sectors.
const SLOT_SPACING: usize = 4096;
pub(crate) const FILE_LEN: usize = 3 * SLOT_SPACING + SLOT_LEN;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Pair {
    Durable = 0,
    Live = 1,
}

impl Pair {
    /// Where side 0 or 1 of this pair stands in the file.
    pub fn offset(self, side: usize) -> usize {
        (self as usize * 2 + side) * SLOT_SPACING
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Slot {
    pub id: SpoolId,
    pub read_seq: u64,
    /// Every record up to this one is known to be on the disk.
    pub synced_seq: u64,
    /// Set in a live slot by a clean close, and cleared by the next open. In a consumer's file, it
    /// is set for good when the consumer is removed.
    pub closed: bool,
}

impl Slot {
    pub fn new(id: SpoolId) -> Slot {
        Slot {
            id,
            read_seq: 1,
            synced_seq: 0,
            closed: false,
        }
    }

    #[inline]
    pub fn encode(&self) -> [u8; SLOT_LEN] {
        let mut bytes = [0; SLOT_LEN];
        seal(
            &mut bytes,
            &[
                &self.id.0,
                &self.read_seq.to_le_bytes(),
                &self.synced_seq.to_le_bytes(),
                &u32::from(self.closed).to_le_bytes(),
            ],
        );
        bytes
    }

    fn decode(bytes: &[u8]) -> Result<Slot, Flaw> {
        let mut fields = unseal(bytes)?;
        Ok(Slot {
            id: SpoolId(fields.array()?),
            read_seq: fields.number(1)?,
            synced_seq: fields.number(0)?,
            closed: fields.u32()? & 1 == 1,
        })
    }
}

/// The intact slots of a cursor file.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Slots([[Option<Slot>; 2]; 2]);

impl Slots {
    /// A new file, with every slot set to `slot`.
    pub fn encode_new(slot: Slot) -> Vec<u8> {
        Slots([[Some(slot); 2]; 2]).encode()
    }

    fn encode(&self) -> Vec<u8> {
        let mut bytes = vec![0; FILE_LEN];
        for (place, slot) in bytes.chunks_mut(SLOT_SPACING).zip(self.intact()) {
            place[..SLOT_LEN].copy_from_slice(&slot.encode());
        }
        bytes
    }

    fn intact(&self) -> impl Iterator<Item = Slot> {
        self.0.into_iter().flatten().flatten()
    }

    /// Whether `bytes`, which these were decoded from, have no fault even where none matters.
    pub fn are_all_of(&self, bytes: &[u8]) -> bool {
        self.intact().count() == 4 && self.encode() == bytes
    }

    pub fn has_both(&self, pair: Pair) -> bool {
        self.0[pair as usize].iter().all(Option::is_some)
    }

    pub fn decode(bytes: &[u8]) -> Slots {
        Slots([Pair::Durable, Pair::Live].map(|pair| {
            [0, 1].map(|side| {
                let slot = Slot::decode(bytes.get(pair.offset(side)..)?.get(..SLOT_LEN)?).ok()?;
                // Recovery pulls back only the live pair, so the other must never need it.
                (pair == Pair::Live || slot.read_seq <= slot.synced_seq + 1).then_some(slot)
            })
        }))
    }

    /// The side of `pair` to write next, and the slot on its other side.
    pub fn older_side(&self, pair: Pair) -> (usize, Option<Slot>) {
        let slots = self.0[pair as usize];
        let [a, b] = slots.map(|slot| slot.map(|slot| (slot.read_seq, slot.synced_seq)));
        let older = usize::from(b < a);
        (older, slots[1 - older])
    }

    /// What the slots say together: positions only rise, so the greatest is the newest.
    pub fn merged(&self) -> Result<Slot, Flaw> {
        let mut intact = self.intact();
        let first = intact.next().ok_or(Flaw::Checksum)?;
        intact.try_fold(first, |all, slot| {
            let merged = Slot {
                id: all.id,
                read_seq: all.read_seq.max(slot.read_seq),
                synced_seq: all.synced_seq.max(slot.synced_seq),
                closed: all.closed || slot.closed,
            };
            (slot.id == all.id).then_some(merged).ok_or(Flaw::Misplaced)
        })
    }
}
