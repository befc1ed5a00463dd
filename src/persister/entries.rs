//! What a pull returns.

use std::iter::FusedIterator;
use std::{fmt, slice};

use bson::Timestamp;

use crate::{Batch, Records};

/// Oplog entries in order, from the spool or from memory.
#[derive(Clone, Default)]
pub struct Entries {
    pub(super) spooled: Option<Batch>,
    pub(super) queued: Vec<Vec<u8>>,
    pub(super) ack_ts: Option<Timestamp>,
}

impl Entries {
    /// The number of entries.
    pub fn len(&self) -> usize {
        self.spooled.as_ref().map_or(0, Batch::len) + self.queued.len()
    }

    /// Whether there are no entries.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Each entry's bytes, as they were injected.
    pub fn iter(&self) -> EntriesIter<'_> {
        EntriesIter {
            spooled: self.spooled.as_ref().map(Batch::iter),
            queued: self.queued.iter(),
        }
    }

    /// What to acknowledge once these are applied: the last `ts` among them at which no
    /// transaction is open. If transactions overlap so that there is none, it is their last `ts`,
    /// and a restart delivers the open transactions again. It is `None` while the first
    /// transaction of such a run is open.
    pub fn ack_ts(&self) -> Option<Timestamp> {
        self.ack_ts
    }
}

impl fmt::Debug for Entries {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut entries = f.debug_struct("Entries");
        entries
            .field("len", &self.len())
            .field("ack_ts", &self.ack_ts)
            .finish()
    }
}

impl<'a> IntoIterator for &'a Entries {
    type Item = &'a [u8];
    type IntoIter = EntriesIter<'a>;

    fn into_iter(self) -> EntriesIter<'a> {
        self.iter()
    }
}

/// The bytes of each of some [`Entries`], in order.
#[derive(Clone)]
pub struct EntriesIter<'a> {
    spooled: Option<Records<'a>>,
    queued: slice::Iter<'a, Vec<u8>>,
}

impl<'a> Iterator for EntriesIter<'a> {
    type Item = &'a [u8];

    #[inline]
    fn next(&mut self) -> Option<&'a [u8]> {
        match self.spooled.as_mut().and_then(Records::next) {
            Some(record) => Some(record.bytes()),
            None => self.queued.next().map(Vec::as_slice),
        }
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        let len = self.spooled.as_ref().map_or(0, Records::len) + self.queued.len();
        (len, Some(len))
    }
}

impl ExactSizeIterator for EntriesIter<'_> {}
impl FusedIterator for EntriesIter<'_> {}

/// Leaves out the contents, which do not belong in logs.
impl fmt::Debug for EntriesIter<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("EntriesIter")
            .field("len", &self.len())
            .finish()
    }
}
