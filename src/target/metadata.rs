//! What a replay stores about each collection of the target. The field names are a stored format.

use bson::{Bson, Timestamp, Uuid};
use serde::{Deserialize, Serialize};

use crate::catalog::command::NIL_UUID;
use crate::oplog::raw_doc::RawDoc;

/// How the source's collection differs from the target's. It follows the collection through renames.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct CollectionMetadata {
    /// The disarmed `expireAfterSeconds` of a clustered or time-series collection.
    pub expiry: Option<Bson>,
    /// The name and the disarmed `expireAfterSeconds` of each TTL index.
    pub index_expiries: Vec<(String, Bson)>,
    /// The indexes to build once the target is consistent.
    #[serde(rename = "deferred")]
    pub deferred_indexes: Vec<RawDoc>,
    /// Whether an entry created it before the target was consistent, so that it holds no copied data.
    pub is_from_entries: bool,
    /// `None` unless the collection is managed.
    pub origin: Option<Origin>,
    /// The source's limits, while those of the target's capped collection are lifted.
    #[serde(rename = "cap")]
    pub capped_limits: Option<CappedLimits>,
    /// Whether entries write to it although the copy lacks it. A later entry must drop it.
    #[serde(default)]
    pub is_missing_from_copy: bool,
    /// Whether the copy had an active TTL, which may have deleted documents that entries renew.
    #[serde(default)]
    pub may_have_expired: bool,
    /// The Unix time at which its TTL was disarmed, if that may have run ahead of the entries.
    pub ttl_ran_until: Option<i64>,
    /// Whether the user has armed its TTLs, and so accepts their deletes.
    #[serde(default)]
    pub was_armed: bool,
    /// Only for a source that is a sharded cluster.
    #[serde(default, skip_serializing_if = "ShardState::is_empty")]
    pub shard_state: ShardState,
}

/// What a cluster's shards have under one name, as far as their entries show.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct ShardState {
    /// The collection that takes writes. Resharding and `movePrimary` change it.
    pub live_uuid: Option<Uuid>,
    /// A second collection, which `movePrimary` has created and is filling.
    pub clone_uuid: Option<Uuid>,
    /// The builds that have started on some shard, and not ended.
    pub index_builds: Vec<IndexBuild>,
}

impl ShardState {
    pub fn new(live_uuid: Option<Uuid>) -> ShardState {
        ShardState {
            live_uuid,
            ..ShardState::default()
        }
    }

    /// Only the live collection takes users' writes.
    pub fn record_write(&mut self, uuid: Option<Uuid>) {
        self.live_uuid = uuid;
        self.clone_uuid.take_if(|clone| Some(*clone) == uuid);
    }

    fn is_empty(&self) -> bool {
        *self == ShardState::default()
    }
}

/// One shard's build of one index.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct IndexBuild {
    pub build_uuid: Option<Uuid>,
    pub name: String,
    /// Whether another shard has aborted its build of this index meanwhile.
    pub has_failed_elsewhere: bool,
}

impl CollectionMetadata {
    pub fn count_ttls(&self) -> usize {
        self.index_expiries.len() + usize::from(self.expiry.is_some())
    }

    pub fn find_index_expiry(&self, index: &str) -> Option<&Bson> {
        let mut expiries = self.index_expiries.iter();
        Some(&expiries.find(|(name, _)| name == index)?.1)
    }

    pub fn remove_index_expiry(&mut self, index: &str) {
        self.index_expiries.retain(|(name, _)| name != index);
    }

    /// Records which of a cluster's collections with this name takes writes.
    pub fn set_live_uuid(&mut self, uuid: Option<Uuid>) {
        (self.shard_state.live_uuid, self.shard_state.clone_uuid) = (uuid, None);
        if let Some(origin) = &mut self.origin
            && uuid.is_some()
        {
            origin.source_uuid = uuid;
        }
    }

    /// Whether a cluster's managed collection has ever been in the source's state. It then stays so
    /// through later rounds of the initial sync.
    pub fn was_consistent(&self) -> bool {
        self.shard_state.live_uuid.is_some()
    }

    pub fn get_source_uuid(&self) -> Option<Uuid> {
        self.origin.as_ref()?.source_uuid
    }

    /// The UUID that a command on this managed collection or view must find.
    pub fn get_required_uuid(&self) -> Option<Uuid> {
        let origin = self.origin.as_ref()?;
        origin
            .source_uuid
            .map_or(Some(NIL_UUID), |_| origin.target_uuid)
    }
}

/// The record that a job owns a collection or a view of the target, and what it is a copy of.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Origin {
    /// `None` for a view.
    #[serde(rename = "uuid")]
    pub source_uuid: Option<Uuid>,
    /// When the source had the options that the copy was last given.
    pub options_as_of: Option<Timestamp>,
    /// The indexes that the source is building.
    pub unfinished_indexes: Vec<String>,
    /// When the source created it, if the spool had that entry. Earlier entries with its UUID
    /// belong to a dropped collection, since `mongorestore --preserveUUID` reuses one.
    pub created_at: Option<Timestamp>,
    /// `None` for a view, or until it has been read.
    pub target_uuid: Option<Uuid>,
    /// Whether the source's shard key allows several shards to have the same `_id`.
    #[serde(default)]
    pub may_repeat_ids: bool,
    /// Whether the user created and sharded it on the target, so that only the source's own drop or
    /// rename replaces it. To copy it again, it is emptied.
    #[serde(default)]
    pub is_presharded: bool,
    /// Whether the job has excluded it from the target's balancing.
    #[serde(default)]
    pub is_balancing_paused: bool,
    /// Whether the job found it in the source's state, and did not create it. The job does not shard it.
    #[serde(default)]
    pub is_adopted: bool,
    /// Whether the running round of the initial sync has yet to give it documents or indexes.
    #[serde(default)]
    pub is_incomplete: bool,
}

impl Origin {
    /// Whether the target's collection or view with `found_uuid` is the one that the job created.
    pub fn matches_uuid(&self, found_uuid: Option<Uuid>) -> bool {
        self.source_uuid.is_some() == found_uuid.is_some()
            && self.target_uuid.is_none_or(|uuid| Some(uuid) == found_uuid)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct CappedLimits {
    pub size: i64,
    pub max: Option<i64>,
    /// Whether the source is known to log its evictions, as it does from MongoDB 5.0.
    pub is_eviction_logged: bool,
}
