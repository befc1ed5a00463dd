//! What a reversal knows of the migration that it reverses.

use std::path::Path;

use bson::Timestamp;

use crate::migrate::collection_record::{CollectionRecord, CutoverTimes};
use crate::migrate::control::open_directory;
use crate::migrate::error::{MigrateError, Result, format_names};
use crate::migrate::manifest::MigrationManifest;
use crate::migrate::state::MigrationState;
use crate::migrate::write_block::WriteBlock;
use crate::mongo::change_stream::increment_timestamp;
use crate::oplog::NamespaceFilter;
use crate::oplog::mapping::NamespaceMapper;

/// The reversal's directory, inside that of the migration.
pub(in crate::migrate) const DIRECTORY_NAME: &str = "reverse";

/// Every field is as the reversed migration has it, so its source is the old deployment.
pub(in crate::migrate) struct Reversal {
    pub(super) manifest: MigrationManifest,
    pub(super) mapper: NamespaceMapper,
    pub(super) record: CollectionRecord,
    pub(super) times: CutoverTimes,
    pub(super) cutover_ts: Timestamp,
    pub(super) write_block: WriteBlock,
    /// The URI of the old deployment, and the login for the shards of either.
    pub(super) old_uri: String,
    pub(super) shard_credentials: Option<String>,
}

impl Reversal {
    pub fn read(
        directory: &Path,
        manifest: MigrationManifest,
        mapper: NamespaceMapper,
        (old_uri, shard_credentials): (String, Option<String>),
    ) -> Result<Reversal> {
        let reject = |reason: &str| MigrateError::OtherMigration {
            dir: directory.into(),
            reason: format!("holds a migration that cannot be reversed, because {reason}"),
        };
        if manifest.resume_state != MigrationState::Finished {
            return Err(reject("its cutover has not been completed"));
        }
        let dir = open_directory(directory)?;
        let record = CollectionRecord::read(&dir)?.unwrap_or_default();
        let (Some(times), Some(cutover_ts)) = (record.cutover, manifest.cutover_ts) else {
            return Err(reject(
                "its cutover stored no list of its collections: it ran with release 0.2.0, or on a full disk",
            ));
        };
        if !record.foreign.is_empty() {
            let names = format_names(&Vec::from_iter(record.foreign.iter().cloned()));
            tracing::warn!(
                "the reversal leaves out what the new deployment had of its own at the cutover: {names}"
            );
        }
        Ok(Reversal {
            manifest,
            mapper,
            record,
            times,
            cutover_ts,
            write_block: WriteBlock { dir },
            old_uri,
            shard_credentials,
        })
    }

    /// The reversal's own mapper. What the new deployment had of its own at the cutover stays there.
    pub fn build_mapper(&self) -> NamespaceMapper {
        let mut mapper = self.mapper.to_inverse();
        mapper.filter = self
            .record
            .foreign
            .iter()
            .fold(mapper.filter, NamespaceFilter::exclude);
        mapper
    }

    /// An estimate of the data's size.
    pub fn get_total_bytes(&self) -> u64 {
        self.manifest.total_bytes
    }

    /// The first time of the new deployment whose entries the old one lacks.
    pub fn get_start_ts(&self) -> Timestamp {
        increment_timestamp(self.times.target_ts)
    }
}
