//! What the versions of the two deployments allow to be verified under writes.

use serde::{Deserialize, Serialize};

use crate::catalog::spec::Collection;
use crate::mongo::probes::Version;
use crate::oplog::namespace::SourceNamespace;

/// The field names are a stored format.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Capabilities {
    /// The source can be read at a past time, and logs the evictions of capped collections.
    has_snapshots: bool,
    has_capped_snapshots: bool,
    /// The target's change streams show indexes and `system.` collections, and its capped
    /// collections evict nothing by themselves.
    pub has_expanded_events: bool,
}

impl Capabilities {
    /// It takes feature compatibility versions.
    pub fn new(source: Version, target: Version) -> Capabilities {
        Capabilities {
            has_snapshots: source >= Version::V5_0,
            has_capped_snapshots: source >= Version::V8_0,
            has_expanded_events: target >= Version::V6_0,
        }
    }

    pub fn can_read_snapshot(self, collection: &Collection) -> bool {
        match collection.is_capped() {
            true => self.has_capped_snapshots,
            false => self.has_snapshots,
        }
    }

    /// Whether the collection can change unseen, so that only a cutover can verify its documents.
    pub fn is_deferred(self, name: &SourceNamespace, collection: &Collection) -> bool {
        (collection.is_capped() && !(self.has_snapshots && self.has_expanded_events))
            || (name.is_system() && !self.has_expanded_events)
    }
}
