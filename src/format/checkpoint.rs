//! The persister's checkpoint file, and a shard's state file: two slots, overwritten in turn.

use super::{CHECKSUM_LEN, Flaw, VERSION, document, seal, unseal_versioned};

const MAGIC: [u8; 8] = *b"OPSPLCKP";
pub(crate) const SLOT_LEN: usize = 4096;
/// The most bytes that a document may have.
pub(crate) const ROOM: usize = SLOT_LEN - 20 - CHECKSUM_LEN;

/// Returns `None` if the document does not fit.
pub(crate) fn encode_slot(generation: u64, document: &[u8]) -> Option<[u8; SLOT_LEN]> {
    let padding = vec![0; ROOM.checked_sub(document.len())?];
    let mut slot = [0; SLOT_LEN];
    seal(
        &mut slot,
        &[
            &MAGIC,
            &VERSION.to_le_bytes(),
            &generation.to_le_bytes(),
            document,
            &padding,
        ],
    );
    Some(slot)
}

/// A slot's generation and document.
pub(crate) fn decode_slot(slot: &[u8]) -> Result<(u64, &[u8]), Flaw> {
    let mut fields = unseal_versioned(slot, MAGIC)?;
    let generation = fields.number(0)?;
    let document = document::stated_len(fields.0).and_then(|len| fields.0.get(..len));
    Ok((generation, document.ok_or(Flaw::Length)?))
}
