//! A shard's state file, which lies beside its folder and keeps its idempotence keys unique.

use std::ops::Range;

use bson::{Document, Uuid};
use serde::{Deserialize, Serialize};

use super::Flaw;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct ShardState {
    /// The spool that belongs in the shard's folder.
    pub spool_id: Uuid,
    /// What the file system calls the state file. A copy is called something else.
    pub file_id: Option<String>,
    /// The instance ID in the keys of the events after `earlier`.
    pub instance: Uuid,
    pub earlier: Option<Earlier>,
    /// From an open until the sink has answered: no later event can have reached it from here.
    pub offered_through: Option<u64>,
    /// Whether the sink has shown that it has events which this directory never gave it.
    pub is_copy: bool,
    /// From a clean close until the next open: the last event.
    pub closed_at: Option<u64>,
    /// Unread records that another program put into the spool.
    pub imported: Vec<Range<u64>>,
}

/// The events that a copy shares with its original, which keep their keys.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Earlier {
    pub instance: Uuid,
    pub last_seq: u64,
}

impl ShardState {
    pub fn encode(&self) -> Document {
        bson::serialize_to_document(self).expect("sequence numbers fit an int64")
    }

    /// A new file has an empty document, which is `None`.
    pub fn decode(document: Document) -> Result<Option<ShardState>, Flaw> {
        if document.is_empty() {
            return Ok(None);
        }
        match bson::deserialize_from_document(document) {
            Ok(state) => Ok(Some(state)),
            Err(_) => Err(Flaw::Contents),
        }
    }
}
