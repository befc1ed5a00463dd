//! Finding the events of an ingest directory, which may be in use.

use std::path::{Path, PathBuf};

use super::dead_letters::Owner;
use crate::disk::Dir;
use crate::format::manifest::{self, shard_name};
use crate::format::shard_state::ShardState;
use crate::ingest::provenance::Provenance;
use crate::ingest::repair::IngestFiles;
use crate::ingest::{DeadLetter, InstanceId, StoredEvent, state};
use crate::{Error, Options, Record, Result};

/// A read-only view of an ingest directory. It takes no lock, and changes nothing.
#[derive(Clone, Debug)]
pub struct IngestView {
    dir: Dir,
    instance: InstanceId,
    shards: u32,
}

impl IngestView {
    /// # Errors
    ///
    /// [`Error::CannotResume`] if `dir` is not an ingest directory, and [`Error::Corrupt`] if one of
    /// its own files is damaged.
    pub fn open(dir: impl AsRef<Path>) -> Result<IngestView> {
        let path = dir.as_ref();
        let files = IngestFiles::read(path)?.ok_or_else(|| Error::CannotResume {
            reason: format!("{path:?} is not an ingest directory"),
        })?;
        if let Some(damage) = files.damage.into_iter().next() {
            return Err(damage);
        }
        Ok(IngestView {
            dir: Dir::open(path)?,
            instance: files.instance.unwrap_or_default(),
            shards: files.shards.len() as u32,
        })
    }

    /// The number of shards.
    pub fn shards(&self) -> u32 {
        self.shards
    }

    /// The shard that has a tenant's events.
    pub fn shard_of(&self, tenant_id: &str) -> u32 {
        manifest::shard_of(tenant_id, self.shards)
    }

    /// A shard's spool, for a [`Snapshot`](super::Snapshot).
    pub fn shard_dir(&self, shard: u32) -> PathBuf {
        self.dir.join(shard_name(shard))
    }

    /// What tells a shard's events and their keys, as things stand now. A run that starts later may
    /// give the events after these another instance ID.
    pub fn keys(&self, shard: u32) -> Result<ShardKeys> {
        let state = state::read(&self.dir, shard)?;
        let imported = state.as_ref().map(|state| state.imported.clone());
        Ok(ShardKeys {
            state,
            instance: self.instance,
            provenance: Provenance {
                shard,
                shard_count: self.shards,
                imported: imported.unwrap_or_default(),
            },
        })
    }

    /// A shard's dead letters, oldest first. Iteration continues after an error for damaged or
    /// missing records. [`DeadLetters`](super::DeadLetters) also resubmits and purges them.
    pub fn dead_letters(&self, shard: u32) -> Result<impl Iterator<Item = Result<DeadLetter>>> {
        let letters = Owner::Shard(shard).list_letters(&self.dir, &Options::new())?;
        Ok(letters.map(|pair| pair.map(|(letter, _)| letter)))
    }
}

/// Tells the events in one shard's records, and the instance ID in the key of each.
#[derive(Clone, Debug)]
pub struct ShardKeys {
    /// `None` in a directory that version 0.1.0 wrote.
    state: Option<ShardState>,
    instance: InstanceId,
    provenance: Provenance,
}

impl ShardKeys {
    /// The event in a record, unless that is not one which the shard took itself.
    pub fn event<'a>(&self, record: Record<'a>) -> Option<StoredEvent<'a>> {
        self.provenance.event(record)
    }

    /// The key that the sink is given with event `seq`.
    pub fn key(&self, seq: u64) -> String {
        let stored = self.state.as_ref().map(|state| match state.earlier {
            Some(earlier) if seq <= earlier.last_seq => earlier.instance,
            _ => state.instance,
        });
        stored
            .map_or(self.instance, InstanceId::from_stored)
            .key(self.provenance.shard, seq)
    }
}
