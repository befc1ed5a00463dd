//! How much of a shard's queue each tenant holds, so that one cannot take all of it from the others.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

/// A tenant is refused once it holds more than this many times the room that is left. One alone
/// can then fill four fifths of the queue, and however many flood it, some room stays for the rest.
const TIMES_THE_ROOM_LEFT: usize = 4;

/// Some events of one tenant, who is known by the hash of its ID.
#[derive(Clone, Copy, Default)]
pub(super) struct Share {
    pub tenant: u32,
    pub events: usize,
    pub bytes: usize,
}

#[derive(Default)]
pub(super) struct Holdings(HashMap<u32, Share>);

impl Holdings {
    #[inline]
    pub fn of(&mut self, tenant: u32) -> &mut Share {
        self.0.entry(tenant).or_default()
    }

    /// Forgets a tenant that then holds nothing.
    pub fn release(&mut self, share: Share) {
        if let Entry::Occupied(mut entry) = self.0.entry(share.tenant) {
            let held = entry.get_mut();
            (held.events, held.bytes) = (held.events - share.events, held.bytes - share.bytes);
            if held.events == 0 {
                entry.remove();
            }
        }
    }
}

#[inline]
pub(super) fn is_too_much(held: usize, room_left: usize) -> bool {
    held > room_left.saturating_mul(TIMES_THE_ROOM_LEFT)
}
