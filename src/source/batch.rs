//! The entries of one reply, without a copy.

use std::fmt;

use crate::mongo::cluster_time::SignedTime;
use crate::mongo::session::DocumentBatch;

/// Consecutive oplog entries, as the server sent them.
#[derive(Default)]
pub struct OplogBatch {
    pub(super) reply: Option<DocumentBatch>,
    /// Whether the reply starts with the entry that the source resumed after.
    pub(super) starts_with_duplicate: bool,
}

impl OplogBatch {
    /// The entries, oldest first.
    pub fn iter(&self) -> impl Iterator<Item = &[u8]> {
        let entries = self.reply.iter().flat_map(DocumentBatch::iter);
        entries.skip(self.starts_with_duplicate.into())
    }

    /// The entries, in the form that `put_batch` and `inject_batch` take. No entry is copied.
    pub fn entries(&self) -> Vec<&[u8]> {
        self.iter().collect()
    }

    /// Whether there are no entries.
    pub fn is_empty(&self) -> bool {
        self.iter().next().is_none()
    }

    /// The newest timestamp that the server knew of, committed or not.
    pub(crate) fn get_cluster_time(&self) -> Option<SignedTime> {
        SignedTime::parse_reply(self.reply.as_ref()?.reply())
    }
}

impl fmt::Debug for OplogBatch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "OplogBatch({} entries)", self.iter().count())
    }
}
