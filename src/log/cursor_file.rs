//! Reading and writing the cursor file, or a consumer's.
//! `format::cursor` says why it has two pairs of slots.

use std::sync::Arc;

use super::names::CURSOR;
use crate::disk::{Dir, File, FileId, InPlaceWriter, Mode};
use crate::error::{Error, Result};
use crate::format::cursor::{FILE_LEN, Pair, Slot, Slots};
use crate::format::{Flaw, SpoolId};

/// The slots of the file `name`, which must bear `id`, and what they say together.
pub(crate) fn read(dir: &Dir, name: &str, id: SpoolId) -> Result<(Slots, Slot)> {
    let corrupt = |reason: &dyn ToString| Error::corrupt_file(dir.join(name), reason.to_string());
    let Some(bytes) = dir.read(name, FILE_LEN)? else {
        return Err(corrupt(&"the file is missing"));
    };
    let slots = Slots::decode(&bytes);
    match slots.merged() {
        _ if bytes.len() < FILE_LEN => Err(corrupt(&Flaw::Short)),
        Ok(slot) if slot.id == id => Ok((slots, slot)),
        Ok(_) => Err(corrupt(&Flaw::Misplaced)),
        Err(flaw) => Err(corrupt(&flaw)),
    }
}

/// What the cursor says at this moment, if it says anything.
pub(crate) fn peek(dir: &Dir) -> Option<Slot> {
    let bytes = dir.read(CURSOR, FILE_LEN).ok()??;
    Slots::decode(&bytes).merged().ok()
}

/// Stores positions at once, so that they survive a kill.
pub(crate) struct LiveSlots {
    writer: InPlaceWriter,
    older_side: usize,
    stored: Slot,
}

impl LiveSlots {
    pub fn stored(&self) -> Slot {
        self.stored
    }

    /// Stores without a system call from now on, whenever that is safe.
    pub fn map(&mut self) {
        self.writer.map(FILE_LEN);
    }

    /// Goes back to system calls, which can report an error.
    pub fn unmap(&mut self) {
        self.writer.unmap();
    }

    #[inline]
    pub fn store(&mut self, slot: Slot) -> Result<()> {
        let offset = Pair::Live.offset(self.older_side) as u64;
        self.writer.write_at(&slot.encode(), offset)?;
        self.older_side ^= 1;
        self.stored = slot;
        Ok(())
    }
}

/// Stores positions so that they survive a power loss: [`DurableSlots::write`], and then
/// [`DurableSlots::sync`].
pub(crate) struct DurableSlots {
    file: Arc<File>,
    older_side: usize,
}

impl DurableSlots {
    pub fn file_id(&self) -> Result<FileId> {
        self.file.id()
    }

    /// If this fails, it may be tried again: the newer slot is untouched.
    pub fn write(&mut self, slot: Slot) -> Result<()> {
        assert!(
            slot.read_seq <= slot.synced_seq + 1,
            "recovery cannot lower a durable slot, so it never runs past the synced records"
        );
        let offset = Pair::Durable.offset(self.older_side) as u64;
        self.file.write_at(&slot.encode(), offset)
    }

    pub fn sync(&mut self) -> Result<()> {
        self.file.sync()?;
        self.older_side ^= 1;
        Ok(())
    }
}

/// The cursor file of a spool that has just been recovered.
pub(crate) struct Reopened {
    pub live: LiveSlots,
    pub durable: DurableSlots,
    /// What the newer durable slot holds.
    pub durable_slot: Slot,
}

/// Sets both live slots to `slot`, durably, in case its `read_seq` was pulled back.
pub(super) fn reopen(dir: &Dir, name: &str, found: &Slots, slot: Slot) -> Result<Reopened> {
    let file = Arc::new(dir.open_file(name, Mode::Write)?);
    // The file may be cached as one large page, all of which each mapped store would make dirty.
    file.evict();

    let mut live = LiveSlots {
        writer: InPlaceWriter::new(file.clone()),
        older_side: found.older_side(Pair::Live).0,
        stored: slot,
    };
    live.store(slot)?;
    live.store(slot)?;

    // The newer durable slot may be only in the page cache. It is written again, unchanged,
    // before the older one can be put at risk. That one is then mended if need be, so that in a
    // closed spool a slot that is not intact is always damage.
    let (older_side, newer) = found.older_side(Pair::Durable);
    let durable_slot = newer.unwrap_or(Slot::new(slot.id));
    let mut durable = DurableSlots {
        file,
        older_side: older_side ^ 1,
    };
    let writes = if found.has_both(Pair::Durable) { 1 } else { 2 };
    for _ in 0..writes {
        durable.write(durable_slot)?;
        durable.sync()?;
    }
    Ok(Reopened {
        live,
        durable,
        durable_slot,
    })
}
