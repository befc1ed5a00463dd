//! The document that records a replay's progress on the target, and the mode that follows from it.

use bson::{Document, Timestamp};
use serde::{Deserialize, Serialize};

use super::state_collection::StateCollection;
use crate::oplog::position::Position;

/// The stored `copy_ended` of [`ApplyMode::InitialSync`], which no entry reaches.
const UNKNOWN_COPY_END: Timestamp = Timestamp {
    time: u32::MAX,
    increment: u32::MAX,
};

/// How entries relate to the target's data.
///
/// | | The target is in the source's state | The target may be ahead of the entries |
/// |---|---|---|
/// | The user provides the collections | `Consistent` | `OverDump` |
/// | The job manages the collections | `Replication` | `InitialSync` |
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ApplyMode {
    Consistent,
    /// It becomes `Consistent` after the entry at `end`.
    OverDump {
        end: Timestamp,
    },
    /// An entry that cannot be applied switches to `InitialSync`.
    Replication,
    /// DDL is skipped, writes are routed by UUID, and doubtful documents are marked as stale.
    InitialSync,
}

impl ApplyMode {
    /// Whether it is an error for a write to find its document otherwise than the source had it.
    pub fn is_consistent(self) -> bool {
        matches!(self, ApplyMode::Consistent | ApplyMode::Replication)
    }

    /// See [`StateCollection::Managed`].
    pub fn is_managed(self) -> bool {
        matches!(self, ApplyMode::Replication | ApplyMode::InitialSync)
    }
}

/// What is stored for one source. The field names are a stored format.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Checkpoint {
    pub position: Position,
    /// Until the position reaches it, the target may be ahead of the entries.
    pub copy_ended: Option<Timestamp>,
    /// Whether the user gave `copy_ended`, so that the copy must have every collection.
    #[serde(default)]
    pub is_dump: bool,
    pub filter: String,
    /// A fencing token: each writer picks a random one, and commits only while it is stored.
    pub(super) owner: String,
    /// The owner's session, whose commands may outlive its process.
    pub(super) session: Document,
    pub(super) pending_parts: u32,
}

impl Checkpoint {
    pub fn get_mode(&self, collection: &StateCollection) -> ApplyMode {
        match (collection, self.copy_ended) {
            (StateCollection::Shared, None) => ApplyMode::Consistent,
            (StateCollection::Shared, Some(end)) => ApplyMode::OverDump { end },
            (StateCollection::Managed(_), None) => ApplyMode::Replication,
            (StateCollection::Managed(_), Some(_)) => ApplyMode::InitialSync,
        }
    }

    pub fn begin_initial_sync(&mut self) {
        self.copy_ended = Some(UNKNOWN_COPY_END);
        // A split entry may yield other events in this mode, in which any event can be repeated.
        self.position.operations = 0;
    }

    pub fn mark_consistent(&mut self) {
        (self.copy_ended, self.is_dump) = (None, false);
    }

    /// Discards the position. The target keeps its data, and so is ahead up to that position.
    pub fn restart(&mut self, filter: String, copy_ended: Option<Timestamp>) {
        let applied_ts = self.position.applied_ts();
        self.copy_ended = self.copy_ended.max(applied_ts).max(copy_ended);
        self.is_dump = self.copy_ended.is_some() && (self.is_dump || copy_ended.is_some());
        (self.position, self.filter) = (Position::default(), filter);
    }

    /// Ignores an `end` that a later run repeats after the target has become consistent.
    pub fn set_dump_end(&mut self, end: Timestamp) {
        if self.copy_ended.is_some() || Some(end) > self.position.applied_ts() {
            (self.copy_ended, self.is_dump) = (Some(end), true);
        }
    }
}
