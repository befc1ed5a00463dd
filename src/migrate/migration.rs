//! The public entry point of a migration: its options, and the attempts that a run consists of.

use std::num::NonZero;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, thread};

use prometheus::Registry;
use tokio_util::sync::CancellationToken;

use super::abort::abort_migration;
use super::attempt::{Attempt, Resources};
use super::control::{RequestListener, is_running, open_directory};
use super::error::{MigrateError, Result};
use super::finished::recheck_finished;
use super::manifest::MigrationManifest;
use super::preflight::{
    Summary, USERS_AND_ROLES, check_access, check_contents, check_distinct, check_has_no_records,
    check_shards,
};
use super::progress::Monitor;
use super::remote::request_cutover;
use super::reverse::check_reversal;
use super::settings::Settings;
use super::state::{CutoverOptions, Goal, MigrationState, Stage};
use super::status::StatusPublisher;
use super::users::check_users;
use super::watchdog::watch_abort;
use super::write_block::WriteBlock;
use crate::mongo::error::Side;
use crate::mongo::load_limits::LoadLimits;
use crate::mongo::session::Session;
use crate::mongo::workers::propagate_panic;
use crate::oplog::mapping::NamespaceMapper;
use crate::oplog::{NamespaceFilter, NamespaceRenames};
use crate::{Compression, Error, Spool};

/// Moves a replica set or a sharded cluster to another deployment while it takes writes.
///
/// [`Migration::run`] copies the source and keeps the target up to date. Once writes to the
/// source have stopped, [`Migration::finish`] makes the target ready for use. Either
/// resumes from where any earlier call with the same directory ended, however that ended.
#[must_use]
pub struct Migration {
    settings: Settings,
    registry: Option<Registry>,
}

impl Migration {
    /// A migration that keeps its spool in `dir`. Nothing happens until it is run. No error quotes
    /// a URI's password, and neither URI is stored.
    pub fn new(dir: impl AsRef<Path>, source_uri: &str, target_uri: &str) -> Migration {
        let settings = Settings {
            directory: dir.as_ref().into(),
            source_uri: source_uri.into(),
            target_uri: target_uri.into(),
            shard_credentials: None,
            mapper: NamespaceMapper::default(),
            compression: Compression::None,
            limits: LoadLimits::default(),
            finish_retry_time: Duration::from_secs(60),
            cutover: CutoverOptions {
                blocks_writes: false,
                verifies: true,
                copies_users: false,
            },
            recopied_names: Vec::new(),
            reversal: None,
            monitor: Monitor::default(),
        };
        Migration {
            settings,
            registry: None,
        }
    }

    /// Moves only what `filter` takes. Every run with the same directory must give the same.
    pub fn filter(mut self, filter: NamespaceFilter) -> Migration {
        self.settings.mapper.filter = filter;
        self
    }

    /// Gives databases and collections other names on the target. The filter still selects by the
    /// source's names, and every run with the same directory must give the same renames.
    ///
    /// The target may be the source itself if every name that the filter includes is renamed, and no
    /// new name overlaps an included one.
    pub fn renames(mut self, renames: NamespaceRenames) -> Migration {
        self.settings.mapper.renames = renames;
        self
    }

    /// Sets the `user:password` with which it logs in to the shards of a source that is a sharded
    /// cluster. By default they get the credentials of the source's URI.
    pub fn shard_credentials(mut self, credentials: impl Into<String>) -> Migration {
        self.settings.shard_credentials = Some(credentials.into());
        self
    }

    /// Sets how the spool is compressed. By default it is not.
    pub fn compression(mut self, compression: Compression) -> Migration {
        self.settings.compression = compression;
        self
    }

    /// Limits the bytes of documents that the copy and the verification together read from the source
    /// each second. The capture of the oplog is not limited. By default nothing is.
    pub fn max_copy_rate(mut self, bytes_per_second: NonZero<u64>) -> Migration {
        self.settings.limits.set_max_rate(bytes_per_second);
        self
    }

    /// Sets how many ranges are copied or verified, and collections indexed, at a time. Each takes a
    /// connection to either side. The default is 8.
    pub fn parallelism(mut self, worker_count: NonZero<u8>) -> Migration {
        self.settings.limits.max_workers = worker_count.get().into();
        self
    }

    /// Registers the spool's series in `registry` while the migration runs.
    pub fn metrics(mut self, registry: &Registry) -> Migration {
        self.registry = Some(registry.clone());
        self
    }

    /// Sets how long [`Migration::finish`] retries while a side fails. The default is a minute.
    pub fn finish_retry_time(mut self, time: Duration) -> Migration {
        self.settings.finish_retry_time = time;
        self
    }

    /// Sets whether [`Migration::finish`] makes the whole source reject user writes before it applies
    /// the last entries. The block stays after a success, and is lifted after a failure. By default
    /// writes are not blocked.
    pub fn block_writes(mut self, blocks_writes: bool) -> Migration {
        self.settings.cutover.blocks_writes = blocks_writes;
        self
    }

    /// Sets whether the target is compared with the source, as it is by default. A cutover follows
    /// the setting of whoever calls [`Migration::finish`], so give both calls the same.
    pub fn verify(mut self, verifies: bool) -> Migration {
        self.settings.cutover.verifies = verifies;
        self
    }

    /// Has this run first drop the target's copy of `name`, which is `db` or `db.collection`, and
    /// copy it again. That repairs a [`MigrateError::Different`]. It may be called several times.
    pub fn recopy(mut self, name: impl Into<String>) -> Migration {
        self.settings.recopied_names.push(name.into());
        self
    }

    /// Sets whether the cutover copies the users and roles of the selected databases, with their
    /// credentials. It replaces none that the target has. It does so if either the last
    /// [`Migration::run`] or [`Migration::finish`] asks for that, and by default does not.
    pub fn users(mut self, copies_users: bool) -> Migration {
        self.settings.cutover.copies_users = copies_users;
        self
    }

    /// Turns a finished migration into its reversal, which replicates what the target has taken since
    /// the cutover to the old source, with no copy. Call it after the filter, the renames and the
    /// shard credentials have been set as the migration had them.
    ///
    /// The reversal is run, finished and aborted like any migration, and calls the new deployment its
    /// source. It lifts the cutover's write block, and stops the old source's TTLs until it ends.
    ///
    /// # Errors
    ///
    /// [`MigrateError::OtherMigration`] unless the migration in the directory is finished. Its first
    /// run fails with [`MigrateError::WritesAfterCutover`] if the old source has taken a write since.
    pub fn reverse(mut self) -> Result<Migration> {
        self.settings = self.settings.to_reversal()?;
        Ok(self)
    }

    /// Ends an unfinished migration for good. It stops any process that is running it, lifts its write
    /// block, and removes its state from the target. It needs no filter and no renames, and can be
    /// repeated.
    ///
    /// Returns the collections and views that the migration has created or filled on the target. They
    /// get their TTLs, size limits and balancing, or with `drops_collections` are dropped. One that the
    /// user has sharded in advance is only emptied. A reversal returns none.
    ///
    /// # Errors
    ///
    /// [`MigrateError::Finished`] after a cutover, and [`MigrateError::Refused`] if a reversal is to
    /// drop its collections. [`MigrateError::AbortIncomplete`] if a reversal was copying data again.
    pub fn abort(self, drops_collections: bool) -> Result<Vec<String>> {
        let is_reversal = self.settings.reversal.is_some();
        if is_reversal && drops_collections {
            let problems = vec!["a reversal never drops the old source's collections".into()];
            return Err(MigrateError::Refused { problems });
        }
        let names = abort_migration(&self.settings, drops_collections)?;
        self.settings.monitor.set_stage(Stage::Aborted);
        Ok(if is_reversal { Vec::new() } else { names })
    }

    /// A handle for other threads, to watch it and to stop it.
    pub fn monitor(&self) -> Monitor {
        self.settings.monitor.clone()
    }

    /// Makes the checks that [`Migration::run`] begins with, and writes nothing. There is no summary
    /// for a migration that has already begun, or for a reversal.
    ///
    /// # Errors
    ///
    /// [`MigrateError::Refused`] or [`MigrateError::Unauthorized`] lists what is wrong.
    pub fn check(&self) -> Result<Option<Summary>> {
        let Some(manifest) = self.settings.read_manifest(Goal::Replicate)? else {
            let (mut source, mut target) = (
                self.settings.connect(Side::Source)?,
                self.settings.connect(Side::Target)?,
            );
            return check_new(&self.settings, &mut source, &mut target);
        };
        let mut source = self.settings.reconnect(Side::Source, &manifest)?;
        check_shards(
            &self.settings.open_oplog(&source)?,
            &self.settings.mapper.filter,
        )?;
        check_distinct(
            &mut source,
            &mut self.settings.reconnect(Side::Target, &manifest)?,
            &self.settings.mapper,
        )?;
        Ok(None)
    }

    /// Copies and follows until [`Monitor::stop`] is called, and then returns `Ok`. It retries through any
    /// outage of either side. The target is not ready for use until [`Migration::finish`].
    ///
    /// If a process calls that meanwhile, this one performs the cutover. After a success it returns
    /// `Ok` in [`Stage::Finished`], and after any failure but a difference it follows the source again.
    ///
    /// # Errors
    ///
    /// [`MigrateError::Different`] as soon as the verification has confirmed a difference.
    pub fn run(self) -> Result<()> {
        match self.run_until(Goal::Replicate) {
            Err(MigrateError::Stopped) => Ok(()),
            result => result,
        }
    }

    /// Applies all that the source has, verifies what is outstanding, arms the target's TTLs, and
    /// removes the migration's own state from the target. Once it has returned `Ok`, it changes
    /// nothing more, and only checks that the source has taken no write since.
    /// [`Progress::cutover_ts`](super::Progress::cutover_ts) then
    /// has the time of the cutover.
    ///
    /// If [`Migration::run`] is active in the directory, in any process, this asks it for the cutover
    /// and waits for the result.
    ///
    /// # Errors
    ///
    /// [`MigrateError::SourceBusy`] if the source took writes meanwhile, other than deletes of
    /// expired documents. [`MigrateError::NoMigration`] if none has been run in the directory.
    /// [`MigrateError::TargetChanged`] if the target has lost a collection, and
    /// [`MigrateError::Different`] if it differs from the source in any other way.
    /// [`MigrateError::WritesAfterCutover`] from a repeated call.
    pub fn finish(self) -> Result<()> {
        if !self.delegate_cutover()? {
            match self.run_until(Goal::Cutover) {
                // A run that was still opening the spool takes requests by now.
                Err(MigrateError::Spool(Error::Locked { .. })) if self.delegate_cutover()? => {}
                result => result?,
            }
        }
        self.settings.monitor.set_stage(Stage::Finished);
        Ok(())
    }

    /// Returns whether another run has finished the migration at this one's request.
    fn delegate_cutover(&self) -> Result<bool> {
        let Some(manifest) = self.settings.read_manifest(Goal::Cutover)? else {
            return Ok(false);
        };
        Ok(self.settings.recopied_names.is_empty()
            && is_running(&open_directory(&self.settings.directory)?)?
            && request_cutover(&self.settings, &manifest)?)
    }

    fn run_until(&self, goal: Goal) -> Result<()> {
        let locked = match self.settings.read_manifest(goal)? {
            Some(manifest) if manifest.resume_state >= MigrationState::CleanUp => {
                return recheck_finished(&self.settings);
            }
            Some(_) => self.settings.open_spool(false).map(|spool| (spool, None)),
            None => self.create_new().map(|(spool, it)| (spool, Some(it))),
        };
        let (spool, attempt) = self.settings.monitor.map_cancellation(locked)?;
        let (result, closed) = (self.run_locked(goal, &spool, attempt), spool.close());
        result.and(Ok(closed?))
    }

    /// Runs while other processes can read the status and request a cutover. A new migration has
    /// its `first_attempt` connected already.
    fn run_locked(&self, goal: Goal, spool: &Spool, first_attempt: Option<Attempt>) -> Result<()> {
        // No other run can change the manifest now.
        let (manifest, dir) = (
            self.settings.require_manifest(goal)?,
            open_directory(&self.settings.directory)?,
        );
        self.settings
            .monitor
            .update(|it| it.total_bytes = manifest.total_bytes);
        let publisher = StatusPublisher::start(dir.clone(), &self.settings.monitor);
        let resources = Resources {
            spool: spool.clone(),
            listener: RequestListener::start(dir.clone())?,
            write_block: WriteBlock { dir: dir.clone() },
            recopied_names: self.settings.recopied_names.clone().into(),
            dir,
        };
        let end = CancellationToken::new();
        let run = || {
            let attempt = first_attempt.map_or_else(|| self.connect_attempt(&manifest), Ok);
            let attempt = self.settings.monitor.map_cancellation(attempt)?;
            if let Some(registry) = &self.registry {
                spool.register_metrics(registry, attempt.source.client.get_name(), "incr")?;
            }
            self.run_attempts(goal, &resources, attempt)
        };
        thread::scope(|scope| {
            let end_guard = end.drop_guard_ref();
            scope.spawn(|| publisher.run(&end));
            let watcher = scope.spawn(|| watch_abort(&self.settings.monitor, &resources.dir, &end));
            let result = run();
            drop(end_guard);
            match (result, propagate_panic(watcher.join())) {
                (Err(MigrateError::Stopped), true) => Err(MigrateError::Aborted {
                    dir: self.settings.directory.clone(),
                }),
                (result, _) => result,
            }
        })?;
        self.settings.monitor.set_stage(Stage::Finished);
        Ok(())
    }

    /// Begins another attempt after each requested cutover that fails.
    fn run_attempts(&self, goal: Goal, resources: &Resources, mut attempt: Attempt) -> Result<()> {
        loop {
            let result = attempt.run(goal, resources);
            if goal == Goal::Replicate && !resources.listener.has_accepted() {
                return result;
            }
            let Err(error) = resources
                .write_block
                .end_cutover(&self.settings, goal, result)
            else {
                return Ok(());
            };
            // After a stop, the requester gets no reply and does the cutover itself.
            if goal == Goal::Cutover || self.settings.monitor.cancellation.is_cancelled() {
                return Err(error);
            }
            resources.listener.reject_request(&error);
            // Some differences only a cutover finds, and `recopy` needs this run to have ended.
            if matches!(error, MigrateError::Different { .. }) {
                return Err(error);
            }
            let manifest = match self.settings.require_manifest(Goal::Replicate) {
                Err(MigrateError::Finished { .. }) => {
                    let cause = error.into();
                    return Err(MigrateError::CutoverInterrupted { cause });
                }
                result => result?,
            };
            tracing::warn!("the migration continues without a cutover: {error}");
            self.settings.monitor.set_stage(Stage::Checking);
            let connected = self
                .settings
                .monitor
                .retry_operation(|| self.connect_attempt(&manifest));
            attempt = self.settings.monitor.map_cancellation(connected)?;
        }
    }

    fn connect_attempt(&self, manifest: &MigrationManifest) -> Result<Attempt> {
        let settings = self.settings.fork();
        Ok(Attempt {
            source: settings.reconnect(Side::Source, manifest)?,
            target: None,
            manifest: manifest.clone(),
            settings,
        })
    }

    fn create_new(&self) -> Result<(Spool, Attempt)> {
        let settings = self.settings.fork();
        let (directory, mapper) = (&settings.directory, &settings.mapper);
        let (mut source, mut target) = (
            settings.connect(Side::Source)?,
            settings.connect(Side::Target)?,
        );
        let summary = check_new(&settings, &mut source, &mut target)?;
        let total_bytes = match &settings.reversal {
            Some(reversal) => reversal.get_total_bytes(),
            None => summary.as_ref().map_or(0, |it| it.bytes),
        };
        let mut manifest =
            MigrationManifest::new(directory, [&mut source, &mut target], mapper, total_bytes)?;
        manifest.copies_users = settings.cutover.copies_users;
        let (spool, dir) = (settings.open_spool(true)?, directory.clone());
        // Another run may have begun before this one had the lock.
        if MigrationManifest::read(directory)?.is_some() {
            return Err(Error::Locked { dir }.into());
        }
        manifest.store()?;
        settings
            .monitor
            .update(|it| it.summary = summary.map(Arc::new));
        Ok((
            spool,
            Attempt {
                settings,
                manifest,
                source,
                target: Some(target),
            },
        ))
    }
}

impl fmt::Debug for Migration {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Migration");
        fields
            .field("dir", &self.settings.directory)
            .field("filter", &self.settings.mapper.filter)
            .finish_non_exhaustive()
    }
}

/// Returns `None` for a reversal, which copies nothing.
fn check_new(
    settings: &Settings,
    source: &mut Session,
    target: &mut Session,
) -> Result<Option<Summary>> {
    let (directory, mapper) = (&settings.directory, &settings.mapper);
    check_has_no_records(directory)?;
    check_access([source, target], mapper)?;
    let oplog = settings.open_oplog(source)?;
    check_shards(&oplog, &mapper.filter)?;
    let mut summary = match &settings.reversal {
        Some(reversal) => check_reversal(reversal, (source, &oplog), target).map(|()| None)?,
        None => Some(check_contents(directory, source, target, mapper)?),
    };
    if settings.cutover.copies_users {
        let count = check_users(source, target, mapper)?;
        if let Some(summary) = &mut summary {
            summary.users_and_roles = Some(count);
            summary.not_copied.retain(|it| it != USERS_AND_ROLES);
        }
    }
    Ok(summary)
}
