//! The manifest of one snapshot: its definitions, and its files. The field names are a stored format.

use bson::{Timestamp, Uuid};
use serde::{Deserialize, Serialize};

use crate::catalog::spec::{Collection, Sharding};
use crate::migrate::users::UserCatalog;
use crate::mongo::probes::Version;
use crate::oplog::raw_doc::RawDoc;

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct SnapshotManifest {
    /// That of its directory.
    pub name: String,
    pub server_version: Version,
    pub feature_version: Version,
    pub is_sharded: bool,
    /// Every document was read as of this entry or a later one.
    pub started_ts: Timestamp,
    /// The definitions are those at this entry, and no document is later.
    pub ts: Timestamp,
    pub collections: Vec<CollectionRecord>,
    pub views: Vec<ViewRecord>,
    /// The databases that have `system.views`, even if it is empty.
    pub view_databases: Vec<String>,
    pub users: Option<UserCatalog>,
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct CollectionRecord {
    pub name: String,
    pub uuid: Uuid,
    pub options: RawDoc,
    pub indexes: Vec<RawDoc>,
    pub shard_key: Option<RawDoc>,
    /// The files have the effect of every write up to this entry.
    pub since: Timestamp,
    /// A capped collection's are in its order.
    pub files: Vec<FileRecord>,
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct ViewRecord {
    pub name: String,
    pub options: RawDoc,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct FileRecord {
    pub number: u32,
    /// The time as of which its documents were read. A capped collection's have no single time.
    pub ts: Option<Timestamp>,
    pub document_count: u64,
    pub document_bytes: u64,
    pub stored_bytes: u64,
    /// The CRC-32 of the stored bytes.
    pub checksum: u32,
}

impl SnapshotManifest {
    pub fn iter_files(&self) -> impl Iterator<Item = &FileRecord> + Clone {
        self.collections.iter().flat_map(|it| &it.files)
    }
}

impl CollectionRecord {
    pub fn to_definition(&self) -> Collection {
        Collection {
            uuid: Some(self.uuid),
            options: self.options.clone(),
            indexes: self.indexes.clone(),
            unfinished_indexes: Vec::new(),
            sharding: self.shard_key.clone().map(|key| Sharding {
                key,
                is_balanced: true,
            }),
        }
    }
}

impl FileRecord {
    pub fn format_name(&self) -> String {
        format!("{:06}.bson.zst", self.number)
    }
}
