//! What a migration was configured with, and opening its directory and its connections.

use std::path::PathBuf;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use super::error::{MigrateError, Result};
use super::manifest::MigrationManifest;
use super::preflight::check_access;
use super::progress::Monitor;
use super::reverse::{self, Reversal};
use super::state::{CutoverOptions, Goal, MigrationState};
use crate::concurrency::Deadline;
use crate::mongo::error::Side;
use crate::mongo::load_limits::LoadLimits;
use crate::mongo::session::Session;
use crate::oplog::mapping::NamespaceMapper;
use crate::source::deployment::Source;
use crate::{Compression, Error, Options, Spool};

/// How long to wait for a run that is stopping, and still has the directory's lock.
const LOCK_TIMEOUT: Duration = Duration::from_secs(3);
/// It is short because each wait is part of the cutover's downtime.
const POLL_INTERVAL: Duration = Duration::from_millis(2);

#[derive(Clone)]
pub(super) struct Settings {
    pub directory: PathBuf,
    pub source_uri: String,
    pub target_uri: String,
    /// `user:password` for the source's shards.
    pub shard_credentials: Option<String>,
    pub mapper: NamespaceMapper,
    pub compression: Compression,
    /// The rate applies only to the source.
    pub limits: LoadLimits,
    pub finish_retry_time: Duration,
    pub cutover: CutoverOptions,
    /// The databases and collections to copy again.
    pub recopied_names: Vec<String>,
    /// The migration that this one reverses, if any.
    pub reversal: Option<Arc<Reversal>>,
    /// Stopping it ends every connection that was opened through these settings.
    pub monitor: Monitor,
}

impl Settings {
    /// A copy that can be stopped without stopping this one.
    pub fn fork(&self) -> Settings {
        Settings {
            monitor: self.monitor.fork(),
            ..self.clone()
        }
    }

    /// The settings of the reversal of this migration, which must be finished.
    pub fn to_reversal(&self) -> Result<Settings> {
        let forward = Settings {
            recopied_names: Vec::new(),
            ..self.clone()
        };
        let manifest = forward.require_manifest(Goal::Cutover)?;
        let login = (forward.source_uri, forward.shard_credentials);
        let reversal = Reversal::read(&self.directory, manifest, forward.mapper, login)?;
        Ok(Settings {
            directory: self.directory.join(reverse::DIRECTORY_NAME),
            source_uri: self.target_uri.clone(),
            target_uri: self.source_uri.clone(),
            mapper: reversal.build_mapper(),
            reversal: Some(reversal.into()),
            ..self.clone()
        })
    }

    pub fn read_manifest(&self, goal: Goal) -> Result<Option<MigrationManifest>> {
        let dir = self.directory.clone();
        let recopies = !self.recopied_names.is_empty();
        let must_write = goal == Goal::Replicate || recopies;
        match MigrationManifest::read(&dir)? {
            // A reversal can begin with its cutover, since it has nothing to copy.
            None if (goal == Goal::Cutover && self.reversal.is_none()) || recopies => {
                Err(MigrateError::NoMigration { dir })
            }
            None => Ok(None),
            Some(manifest) if manifest.is_aborted => Err(MigrateError::Aborted { dir }),
            Some(manifest) if must_write && manifest.resume_state != MigrationState::Recover => {
                Err(MigrateError::Finished { dir })
            }
            Some(manifest) => manifest.check_mapper(&self.mapper).map(|()| Some(manifest)),
        }
    }

    pub fn require_manifest(&self, goal: Goal) -> Result<MigrationManifest> {
        let dir = self.directory.clone();
        self.read_manifest(goal)?
            .ok_or(MigrateError::NoMigration { dir })
    }

    pub fn connect(&self, side: Side) -> Result<Session> {
        let uri = match side {
            Side::Source => &self.source_uri,
            Side::Target => &self.target_uri,
        };
        let mut session = Session::connect(side, uri, self.monitor.cancellation.clone())?;
        match side {
            Side::Source => session.limits = self.limits.clone(),
            Side::Target => session.limits.max_workers = self.limits.max_workers,
        }
        Ok(session)
    }

    /// Connects to a side of a migration that has begun.
    pub fn reconnect(&self, side: Side, manifest: &MigrationManifest) -> Result<Session> {
        let mut session = self.connect(side)?;
        check_access([&mut session], &self.mapper)?;
        manifest.check_identity(&mut session)?;
        Ok(session)
    }

    /// Like [`Settings::reconnect`], where the session is not going to be used.
    pub fn connect_to_same(&self, side: Side, manifest: &MigrationManifest) -> Result<Session> {
        let mut session = self.connect(side)?;
        manifest.check_identity(&mut session).map(|()| session)
    }

    pub fn open_oplog(&self, source: &Session) -> Result<Source> {
        let oplog = Source::new(source.client.clone(), self.shard_credentials.as_deref());
        Ok(oplog.map_err(|error| Side::Source.wrap_error(error))?)
    }

    pub fn build_spool_options(&self) -> Options {
        Options::new().compression(self.compression)
    }

    pub fn open_spool(&self, create: bool) -> Result<Spool> {
        let options = self.build_spool_options().create(create);
        let deadline = Deadline::after(LOCK_TIMEOUT);
        loop {
            match options.open(&self.directory) {
                Err(Error::Locked { .. }) if !deadline.has_passed() => thread::sleep(POLL_INTERVAL),
                result => return Ok(result?),
            }
        }
    }
}
