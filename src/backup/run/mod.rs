//! The public entry point of a backup, and the threads that it consists of.

mod directory;
mod progress;
mod retention;
mod scanner;
mod scheduler;
mod settings;
mod snapshot;
mod snapshot_writer;
mod upload;

use std::num::NonZero;
use std::path::Path;
use std::time::Duration;
use std::{fmt, thread};

use self::directory::BackupDirectory;
pub use self::progress::BackupProgress;
use self::scanner::scan_oplog;
use self::scheduler::run_schedule;
use self::settings::BackupSettings;
use self::snapshot::SnapshotSource;
use self::upload::Uploader;
use super::bucket::Bucket;
use super::error::{BackupError, Result};
use super::index::OplogRecord;
use super::monitor::Monitor;
use crate::capture::Capturer;
use crate::mongo::load_limits::LoadLimits;
use crate::mongo::workers::{join, propagate_panic};
use crate::oplog::mapping::NamespaceMapper;
use crate::{Error, NamespaceFilter, Spool};

/// Keeps the oplog of a replica set or a sharded cluster, and takes a snapshot at each interval, so
/// that a [`Restore`](super::Restore) can go to any moment in between.
#[must_use]
pub struct Backup {
    settings: BackupSettings,
    monitor: Monitor<BackupProgress>,
}

impl Backup {
    /// A backup into `dir`, which is created if it is absent. Nothing happens until it is run. The
    /// URI is not stored, and no error quotes its password.
    pub fn new(dir: impl AsRef<Path>, source_uri: &str) -> Backup {
        let settings = BackupSettings {
            directory: dir.as_ref().into(),
            source_uri: source_uri.into(),
            shard_credentials: None,
            mapper: NamespaceMapper::default(),
            includes_users: false,
            snapshot_interval: Duration::from_hours(24),
            retention: None,
            upload_url: None,
            upload_interval: Duration::from_secs(10),
            limits: LoadLimits::default(),
        };
        Backup {
            settings,
            monitor: Monitor::default(),
        }
    }

    /// Makes only what `filter` takes restorable. The oplog is still kept whole. Every run with the
    /// same directory must give the same filter.
    pub fn filter(mut self, filter: NamespaceFilter) -> Backup {
        self.settings.mapper.filter = filter;
        self
    }

    /// Sets whether each snapshot has the users and roles of the selected databases, with their
    /// credentials. By default it does not.
    pub fn users(mut self, includes_users: bool) -> Backup {
        self.settings.includes_users = includes_users;
        self
    }

    /// Sets the `user:password` with which it logs in to the shards of a sharded cluster. By default
    /// they get the credentials of the source's URI.
    pub fn shard_credentials(mut self, credentials: impl Into<String>) -> Backup {
        self.settings.shard_credentials = Some(credentials.into());
        self
    }

    /// Sets the time between the starts of two snapshots. The default is 24 hours.
    pub fn snapshot_interval(mut self, interval: Duration) -> Backup {
        self.settings.snapshot_interval = interval;
        self
    }

    /// Deletes what is needed only for moments more than `retention` before the newest one. By
    /// default nothing is deleted.
    pub fn retention(mut self, retention: Duration) -> Backup {
        self.settings.retention = Some(retention);
        self
    }

    /// Keeps a copy at `url`, which has the form `s3://bucket/prefix`. The endpoint and the
    /// credentials come from the `AWS_` environment variables.
    pub fn upload(mut self, url: impl Into<String>) -> Backup {
        self.settings.upload_url = Some(url.into());
        self
    }

    /// Sets how often new entries are uploaded. The default is 10 seconds.
    pub fn upload_interval(mut self, interval: Duration) -> Backup {
        self.settings.upload_interval = interval;
        self
    }

    /// Limits the bytes of documents that a snapshot reads each second. The capture of the oplog is
    /// not limited. By default nothing is.
    pub fn max_copy_rate(mut self, bytes_per_second: NonZero<u64>) -> Backup {
        self.settings.limits.set_max_rate(bytes_per_second);
        self
    }

    /// Sets how many ranges a snapshot reads at a time. The default is 8.
    pub fn parallelism(mut self, worker_count: NonZero<u8>) -> Backup {
        self.settings.limits.max_workers = worker_count.get().into();
        self
    }

    /// A handle for other threads, to watch it and to stop it.
    pub fn monitor(&self) -> Monitor<BackupProgress> {
        self.monitor.clone()
    }

    /// Runs until [`Monitor::stop`] is called, and then returns `Ok`. It resumes from where any
    /// earlier run ended, and retries through any outage of the source, the disk or the object store.
    ///
    /// # Errors
    ///
    /// [`BackupError::Conflict`] if the directory or the URL belongs to another backup, and
    /// [`BackupError::Rejected`] if the source cannot be backed up.
    pub fn run(self) -> Result<(), BackupError> {
        match self.monitor.map_cancellation(self.run_until_stopped()) {
            Err(BackupError::Stopped) => Ok(()),
            result => result,
        }
    }

    fn run_until_stopped(&self) -> Result<()> {
        let monitor = self.monitor.fork();
        let bucket = self
            .settings
            .upload_url
            .as_ref()
            .map(|url| Bucket::open(url, &monitor.cancellation));
        let (bucket, mut session) = (bucket.transpose()?, self.settings.connect(&monitor)?);
        self.settings.check_source(&mut session)?;
        let directory = BackupDirectory::open(&self.settings, session.get_identity()?, &monitor)?;
        drop(session);
        let upload = || {
            let Some(bucket) = bucket else {
                return Ok(());
            };
            let _stop_guard = monitor.cancellation.drop_guard_ref();
            monitor.map_cancellation(
                Uploader::new(bucket, &directory).run(self.settings.upload_interval, &monitor),
            )
        };
        let capture = || {
            let _stop_guard = monitor.cancellation.drop_guard_ref();
            monitor.map_cancellation(self.follow_source(&directory, &monitor))
        };
        let (uploaded, captured) = join(upload, capture);
        find_cause([uploaded, captured])
    }

    /// Starts a new oplog after each gap in the source's.
    fn follow_source(
        &self,
        directory: &BackupDirectory,
        monitor: &Monitor<BackupProgress>,
    ) -> Result<()> {
        loop {
            let spool = directory.open_spool()?;
            let (result, closed) = (
                self.run_oplog(directory, &spool, &monitor.fork()),
                spool.close(),
            );
            let cause = match &result {
                Err(BackupError::Spool(Error::Rollover { .. })) => {
                    "the source's oplog has rolled over entries that were not captured"
                }
                Err(BackupError::Spool(Error::Rollback { .. })) => {
                    "the source has rolled back entries that were captured"
                }
                // An empty spool would meet the same error again.
                Err(BackupError::Spool(Error::CannotResume { .. }))
                    if spool.stats().write_seq > 0 =>
                {
                    "the cluster's shards have changed in a way that the capture cannot follow"
                }
                _ => return result.and(Ok(closed?)),
            };
            closed?;
            directory.update_index(|index| {
                let number = index.get_current_oplog().number + 1;
                index.oplogs.push(OplogRecord::new(number));
            })?;
            monitor.update(|progress| progress.record_gap(cause));
        }
    }

    /// Runs the capture, the scanner and the snapshots. The first to end stops the others.
    fn run_oplog(
        &self,
        directory: &BackupDirectory,
        spool: &Spool,
        monitor: &Monitor<BackupProgress>,
    ) -> Result<()> {
        let session = progress::retry_operation(monitor, || self.settings.connect(monitor))?;
        let oplog = self.settings.open_oplog(&session)?;
        let capturer = Capturer::new(oplog.clone(), spool);
        let capture_monitor = capturer.monitor();
        let mut source = SnapshotSource {
            session,
            oplog,
            spool,
            settings: &self.settings,
            monitor,
        };
        let run_part = |part: &mut dyn FnMut() -> Result<()>| {
            let _stop_guard = monitor.cancellation.drop_guard_ref();
            monitor.map_cancellation(part())
        };
        thread::scope(|scope| {
            let capture = scope.spawn(|| {
                let _stop_guard = monitor.cancellation.drop_guard_ref();
                monitor.map_cancellation(capturer.run().map(drop).map_err(Into::into))
            });
            let scanner = scope.spawn(|| {
                run_part(&mut || scan_oplog(spool, directory, &capture_monitor, monitor))
            });
            let scheduled = run_part(&mut || run_schedule(&mut source, directory));
            find_cause([
                propagate_panic(capture.join()),
                propagate_panic(scanner.join()),
                scheduled,
            ])
        })
    }
}

/// The failure that has stopped the other threads.
fn find_cause<const N: usize>(results: [Result<()>; N]) -> Result<()> {
    let mut errors = results.into_iter().filter_map(Result::err);
    Err(errors
        .find(|it| !matches!(it, BackupError::Stopped))
        .unwrap_or(BackupError::Stopped))
}

impl fmt::Debug for Backup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Backup");
        fields
            .field("dir", &self.settings.directory)
            .finish_non_exhaustive()
    }
}
