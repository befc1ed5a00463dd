//! The shards' spools, and the files that say which cluster and shard each belongs to.

use std::path::{Path, PathBuf};

use bson::Timestamp;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::disk::Dir;
use crate::inspect::{SHARDS_DIRECTORY, find_shard_spools};
use crate::log::slot_file::SlotFile;
use crate::source::cluster::Shard;
use crate::{Error, Options, Result, Spool};

const CLUSTER_FILE: &str = "cluster";
const SHARD_FILE: &str = "shard";
const MAX_NAME_CHARS: usize = 40;
/// A shard's entries are consumed within seconds, and each open segment takes memory and disk space.
const SEGMENT_BYTES: u64 = 4 << 20;

/// The field names are a stored format.
#[derive(Serialize, Deserialize)]
pub(super) struct ClusterManifest {
    pub cluster_id: String,
    /// The merged oplog has every change from this time on.
    pub start: Timestamp,
}

/// The field names are a stored format.
#[derive(Serialize, Deserialize)]
pub(super) struct ShardManifest {
    pub name: String,
    host: String,
    /// Where the spool starts while it is empty.
    pub start: Timestamp,
    /// The cluster's `topologyTime` when it was first listed. Only a later list shows a removal.
    pub listed_at: Timestamp,
    /// Whether it has left the cluster, and all of its entries have been merged.
    pub is_retired: bool,
}

impl ClusterManifest {
    pub fn read(directory: &Path) -> Result<Option<ClusterManifest>> {
        read_manifest(directory, CLUSTER_FILE)
    }

    pub fn store(&self, directory: &Path) -> Result<()> {
        store_manifest(directory, CLUSTER_FILE, self)
    }
}

/// The subdirectory of one shard. The caller must have the main spool open, which locks it.
pub(super) struct ShardDirectory {
    path: PathBuf,
    pub manifest: ShardManifest,
}

impl ShardDirectory {
    /// In the order of their creation.
    pub fn list_all(directory: &Path) -> Result<Vec<ShardDirectory>> {
        let mut shards = Vec::new();
        for path in find_shard_spools(directory)? {
            // A crash can have come between creating a spool and its manifest.
            let manifest = read_manifest(&path, SHARD_FILE)?;
            shards.extend(manifest.map(|manifest| ShardDirectory { path, manifest }));
        }
        Ok(shards)
    }

    pub fn create(
        directory: &Path,
        shard: &Shard,
        start: Timestamp,
        listed_at: Timestamp,
    ) -> Result<ShardDirectory> {
        let number = find_shard_spools(directory)?.len();
        let is_safe = |c: &char| c.is_ascii_alphanumeric() || matches!(c, '-' | '_');
        let label = String::from_iter(shard.name.chars().filter(is_safe).take(MAX_NAME_CHARS));
        let created = ShardDirectory {
            path: directory
                .join(SHARDS_DIRECTORY)
                .join(format!("{number:05}-{label}")),
            manifest: ShardManifest {
                name: shard.name.clone(),
                host: shard.host.clone(),
                start,
                listed_at,
                is_retired: false,
            },
        };
        Spool::open(&created.path)?.close()?;
        created.store_manifest().map(|()| created)
    }

    pub fn open_spool(&self, options: &Options) -> Result<Spool> {
        options
            .clone()
            .segment_size(SEGMENT_BYTES)
            .create(false)
            .open(&self.path)
    }

    pub fn get_shard(&self) -> Shard {
        Shard {
            name: self.manifest.name.clone(),
            host: self.manifest.host.clone(),
        }
    }

    /// The stored addresses are needed once the shard is no longer in `config.shards`.
    pub fn update_host(&mut self, host: &str) -> Result<()> {
        if self.manifest.host == host {
            return Ok(());
        }
        self.manifest.host = host.into();
        self.store_manifest()
    }

    pub fn mark_retired(&mut self) -> Result<()> {
        self.manifest.is_retired = true;
        self.store_manifest()
    }

    fn store_manifest(&self) -> Result<()> {
        store_manifest(&self.path, SHARD_FILE, &self.manifest)
    }
}

fn read_manifest<T: DeserializeOwned>(directory: &Path, name: &str) -> Result<Option<T>> {
    let document = SlotFile::read(&Dir::open(directory)?, name)?.filter(|it| !it.is_empty());
    let manifest = document.map(bson::deserialize_from_document).transpose();
    manifest.map_err(|error| Error::corrupt_file(directory.join(name), error))
}

fn store_manifest(directory: &Path, name: &str, manifest: &impl Serialize) -> Result<()> {
    let document = bson::serialize_to_document(manifest).expect("it has only BSON types");
    SlotFile::open(&Dir::open(directory)?, name)?.store(document)
}
