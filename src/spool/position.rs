//! One named consumer's position: its first record that is not acknowledged.

use std::ops::Range;
use std::sync::Arc;

use super::options::Options;
use super::status::Status;
use crate::concurrency::atomic::Ordering::SeqCst;
use crate::concurrency::atomic::{AtomicBool, AtomicU64};
use crate::concurrency::{CachePadded, Closable};
use crate::error::{Error, Result};
use crate::format::cursor::Slot;
use crate::format::seq_set::SeqSet;
use crate::log::cursor_file::{DurableSlots, LiveSlots, Reopened};

pub(super) struct Position {
    pub name: String,
    /// What the live slots have.
    stored_seq: CachePadded<AtomicU64>,
    /// No record from this one on has been given to the consumer since the open.
    unread_seq: AtomicU64,
    is_in_use: AtomicBool,
    /// With the records that are acknowledged out of order.
    live: Closable<(LiveSlots, SeqSet)>,
    /// With what they have on the disk. An acknowledgement never takes this lock.
    durable: Closable<(DurableSlots, Slot)>,
    status: Arc<Status>,
}

impl Position {
    pub fn new(
        name: String,
        mut file: Reopened,
        options: &Options,
        status: Arc<Status>,
    ) -> Position {
        if !options.positioned_writes {
            file.live.map();
        }
        Position {
            name,
            stored_seq: CachePadded(AtomicU64::new(file.live.stored().read_seq)),
            unread_seq: AtomicU64::new(0),
            is_in_use: AtomicBool::new(false),
            live: Closable::new((file.live, SeqSet::default())),
            durable: Closable::new((file.durable, file.durable_slot)),
            status,
        }
    }

    #[inline]
    pub fn seq(&self) -> u64 {
        self.stored_seq.load(SeqCst).max(self.status.read_seq())
    }

    /// Reserves it for one handle, until [`Position::release`].
    pub fn claim(&self) -> Result<()> {
        if self.is_in_use.swap(true, SeqCst) {
            let name = self.name.clone();
            return Err(Error::ConsumerInUse { name });
        }
        Ok(())
    }

    pub fn is_in_use(&self) -> bool {
        self.is_in_use.load(SeqCst)
    }

    pub fn release(&self) {
        self.is_in_use.store(false, SeqCst);
    }

    #[inline]
    pub fn note_read_before(&self, seq: u64) {
        self.unread_seq.fetch_max(seq, SeqCst);
    }

    /// Returns where the position was, if it has moved.
    #[inline]
    pub fn acknowledge(&self, seqs: Range<u64>) -> Result<Option<u64>> {
        self.status.check_not_forked()?;
        self.live.with(|(slots, acknowledged)| {
            self.status.check_open()?;
            let from = self.seq();
            if seqs.is_empty() {
                return Ok(None);
            }
            if seqs.end > self.unread_seq.load(SeqCst).max(from) {
                let (name, seq) = (self.name.clone(), seqs.end - 1);
                return Err(Error::NotRead { name, seq });
            }
            let mut to = from.max(seqs.end);
            if seqs.start > from {
                acknowledged.insert(seqs);
                to = from;
            }
            let to = acknowledged.find_first_missing(to);
            if to == from {
                return Ok(None);
            }
            store_live(&self.status, slots, |slot| slot.read_seq = to)?;
            acknowledged.remove_ranges_before(to);
            self.stored_seq.store(to, SeqCst);
            Ok(Some(from))
        })
    }

    /// Makes the position durable, unless the spool's durable `cursor` already implies it.
    pub fn sync(&self, cursor: Slot) -> Result<()> {
        let synced = self.durable.with(|(slots, stored)| {
            let slot = Slot {
                read_seq: self.seq().min(cursor.synced_seq + 1),
                synced_seq: cursor.synced_seq,
                ..*stored
            };
            if slot.read_seq > stored.read_seq.max(cursor.read_seq) {
                slots.write(slot)?;
                self.status.run_sync(|| slots.sync())?;
                *stored = slot;
            }
            Ok(())
        });
        match synced {
            // It has been removed meanwhile.
            Err(Error::Closed) => Ok(()),
            synced => synced,
        }
    }

    /// Marks the file as that of a removed consumer, which needs no free space.
    pub fn mark_removed(&self) -> Result<()> {
        self.durable.with(|(slots, stored)| {
            let closed = true;
            // Even a write that fails may have left the mark, so either failure stops the writer.
            self.status.run_sync(|| {
                slots.write(Slot { closed, ..*stored })?;
                slots.sync()
            })?;
            stored.closed = true;
            Ok(())
        })
    }

    /// Returns once no acknowledgement is under way.
    pub fn wait_for_acknowledgement(&self) {
        // One that is closed has none either.
        let _ = self.live.with(|_| Ok(()));
    }

    pub fn close(&self) {
        self.live.close();
        self.durable.close();
    }
}

/// Stores a change to the cursor's live slots, or to a consumer's.
#[inline]
pub(super) fn store_live(
    status: &Status,
    slots: &mut LiveSlots,
    change: impl FnOnce(&mut Slot),
) -> Result<()> {
    // The file system may have shut down, and a store through a map would then raise SIGBUS.
    if status.has_failed() {
        slots.unmap();
    }
    let mut slot = slots.stored();
    change(&mut slot);
    slots.store(slot)
}
