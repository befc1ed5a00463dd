//! What a migration stores in its directory beside the spool. It holds no address and no password.

use std::path::{Path, PathBuf};

use bson::Timestamp;
use serde::{Deserialize, Serialize};

use super::error::{MigrateError, Result};
use super::state::MigrationState;
use crate::Error;
use crate::disk::Dir;
use crate::log::slot_file::SlotFile;
use crate::mongo::error::Side;
use crate::mongo::session::Session;
use crate::oplog::mapping::NamespaceMapper;

const FILE_NAME: &str = "migration";
/// The file is small, so a longer filter is stored as its prefix and its checksum.
const MAX_FILTER_CHARS: usize = 500;

/// The field names are a stored format.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct MigrationManifest {
    #[serde(rename = "phase")]
    pub resume_state: MigrationState,
    /// The size of the source's data when the migration began.
    pub total_bytes: u64,
    /// The source's last entry that the cutover checked. Release 0.2.0 did not store it.
    pub cutover_ts: Option<Timestamp>,
    /// Whether the cutover has verified the target.
    #[serde(default)]
    pub is_verified: bool,
    /// Whether the cutover is to copy users and roles, or has.
    #[serde(default)]
    pub copies_users: bool,
    #[serde(default)]
    pub is_aborted: bool,
    /// Whether a reversal has recorded its target's collections as its own.
    #[serde(default)]
    pub has_adopted_target: bool,
    source: String,
    target: String,
    /// The filter and the renames.
    filter: String,
    #[serde(skip)]
    directory: PathBuf,
}

impl MigrationManifest {
    pub fn new(
        directory: &Path,
        [source, target]: [&mut Session; 2],
        mapper: &NamespaceMapper,
        total_bytes: u64,
    ) -> Result<MigrationManifest> {
        Ok(MigrationManifest {
            resume_state: MigrationState::Recover,
            total_bytes,
            cutover_ts: None,
            is_verified: false,
            copies_users: false,
            is_aborted: false,
            has_adopted_target: false,
            source: source.get_identity()?,
            target: target.get_identity()?,
            filter: abbreviate_mapper(mapper),
            directory: directory.into(),
        })
    }

    /// It changes nothing, and takes no lock.
    pub fn read(directory: &Path) -> Result<Option<MigrationManifest>> {
        if !directory.is_dir() {
            return Ok(None);
        }
        let document = SlotFile::read(&Dir::open(directory)?, FILE_NAME)?;
        let Some(document) = document.filter(|document| !document.is_empty()) else {
            return Ok(None);
        };
        let mut manifest: MigrationManifest = bson::deserialize_from_document(document)
            .map_err(|error| Error::corrupt_file(directory.join(FILE_NAME), error))?;
        manifest.directory = directory.into();
        Ok(Some(manifest))
    }

    /// The caller must have the directory's spool open, which locks it.
    pub fn store(&self) -> Result<()> {
        let document = bson::serialize_to_document(self).expect("its size fits");
        Ok(SlotFile::open(&Dir::open(&self.directory)?, FILE_NAME)?.store(document)?)
    }

    /// Call it before the step of `state` runs.
    pub fn record_state(&mut self, state: MigrationState) -> Result<()> {
        if self.resume_state == state.to_resume_state() {
            return Ok(());
        }
        let mut new = self.clone();
        new.resume_state = state.to_resume_state();
        new.store().map(|()| *self = new)
    }

    pub fn check_mapper(&self, mapper: &NamespaceMapper) -> Result<()> {
        if abbreviate_mapper(mapper) == self.filter {
            return Ok(());
        }
        self.reject(format!("{}, and this run has {mapper}", self.filter))
    }

    pub fn check_identity(&self, session: &mut Session) -> Result<()> {
        self.check_identity_as(session.side, session)
    }

    /// Fails unless `session` is on the deployment that is this migration's `side`.
    pub fn check_identity_as(&self, side: Side, session: &mut Session) -> Result<()> {
        let found = session.get_identity()?;
        let stored = match side {
            Side::Source => &self.source,
            Side::Target => &self.target,
        };
        if found == *stored {
            return Ok(());
        }
        self.reject(format!(
            "another {side}, {stored:?}, and this is {found:?}: correct the URI, or use a new directory"
        ))
    }

    fn reject(&self, difference: String) -> Result<()> {
        Err(MigrateError::OtherMigration {
            dir: self.directory.clone(),
            reason: format!("holds a migration with {difference}"),
        })
    }
}

fn abbreviate_mapper(mapper: &NamespaceMapper) -> String {
    let text = mapper.to_string();
    let checksum = crc32fast::hash(text.as_bytes());
    match text.char_indices().nth(MAX_FILTER_CHARS) {
        Some((end, _)) => format!("{}... ({checksum:08x})", &text[..end]),
        None => text,
    }
}
