//! The public entry point of a restore.

mod document_key;
mod fold;
mod history;
mod load;
mod plan;
mod progress;
mod sorter;
mod target;

use std::fmt;
use std::num::NonZero;
use std::path::{Path, PathBuf};
use std::time::Duration;

use bson::Timestamp;

use self::plan::{ExpectedState, RestorePoint, wait_for_index};
pub use self::progress::{RestoreProgress, RestoreStage, RestoreSummary};
use self::target::RestoreTarget;
use super::error::{BackupError, Result};
use super::monitor::Monitor;
use super::repository::Repository;
use crate::migrate::preflight::{check_access, check_versions};
use crate::migrate::privileges::find_user_privilege_problem;
use crate::migrate::users::count_missing_users;
use crate::mongo::error::Side;
use crate::mongo::load_limits::LoadLimits;
use crate::mongo::retry::RetryPolicy;
use crate::mongo::session::Session;
use crate::oplog::mapping::NamespaceMapper;
use crate::{NamespaceFilter, NamespaceRenames};

/// How long an outage of the target or of the object store may last.
const RETRY_TIMEOUT: Duration = Duration::from_mins(5);

/// Gives a replica set or a sharded cluster what the source of a [`Backup`](super::Backup) held at
/// one moment. It changes no collection that exists, so the target may be the source itself.
#[must_use]
pub struct Restore {
    location: PathBuf,
    target_uri: String,
    ts: Option<Timestamp>,
    snapshot_name: Option<String>,
    mapper: NamespaceMapper,
    includes_users: bool,
    limits: LoadLimits,
    monitor: Monitor<RestoreProgress>,
}

/// A restore that has passed its checks, and has written nothing yet.
#[must_use]
pub struct RestorePlan {
    summary: RestoreSummary,
    point: RestorePoint,
    expected: ExpectedState,
    target: RestoreTarget,
    monitor: Monitor<RestoreProgress>,
}

impl Restore {
    /// A restore of the backup at `location`, which is a directory or an `s3://` URL. That backup
    /// may be running. No error quotes the URI's password.
    pub fn new(location: impl AsRef<Path>, target_uri: &str) -> Restore {
        Restore {
            location: location.as_ref().into(),
            target_uri: target_uri.into(),
            ts: None,
            snapshot_name: None,
            mapper: NamespaceMapper::default(),
            includes_users: false,
            limits: LoadLimits::default(),
            monitor: Monitor::default(),
        }
    }

    /// Restores the writes up to `ts`, inclusive. The default is the newest restorable moment, or
    /// that of an unfinished restore.
    pub fn to_ts(mut self, ts: Timestamp) -> Restore {
        self.ts = Some(ts);
        self
    }

    /// Starts from the snapshot `name`, such as an older one when the newest is damaged. The default
    /// is the newest that has the time.
    pub fn snapshot(mut self, name: impl Into<String>) -> Restore {
        self.snapshot_name = Some(name.into());
        self
    }

    /// Restores only what `filter` takes, by the names that the source had at the restored time.
    pub fn filter(mut self, filter: NamespaceFilter) -> Restore {
        self.mapper.filter = filter;
        self
    }

    /// Gives databases and collections other names on the target.
    pub fn renames(mut self, renames: NamespaceRenames) -> Restore {
        self.mapper.renames = renames;
        self
    }

    /// Sets whether it creates the users and roles of the selected databases, as the snapshot has
    /// them. It replaces none that the target has. By default it creates none.
    pub fn users(mut self, includes_users: bool) -> Restore {
        self.includes_users = includes_users;
        self
    }

    /// Sets how many files are loaded, and collections indexed, at a time. The default is 8.
    pub fn parallelism(mut self, worker_count: NonZero<u8>) -> Restore {
        self.limits.max_workers = worker_count.get().into();
        self
    }

    /// A handle for other threads, to watch it and to stop it.
    pub fn monitor(&self) -> Monitor<RestoreProgress> {
        self.monitor.clone()
    }

    /// Chooses the snapshot, reads the oplog, and checks the backup and the target. It writes nothing.
    ///
    /// # Errors
    ///
    /// [`BackupError::NotRestorable`] if the backup does not cover the time, and
    /// [`BackupError::Damaged`] if it lacks a file. [`BackupError::Rejected`] if a name of the filter
    /// matches nothing, or exists on the target.
    pub fn plan(self) -> Result<RestorePlan, BackupError> {
        self.monitor.map_cancellation(self.build_plan())
    }

    fn build_plan(&self) -> Result<RestorePlan> {
        let cancellation = &self.monitor.cancellation;
        let repository = Repository::open(&self.location, cancellation)?;
        let index = wait_for_index(&repository, self.ts, cancellation)?;
        let mut session = Session::connect(Side::Target, &self.target_uri, cancellation.clone())?;
        session.limits = self.limits.clone();
        check_access([&mut session], &self.mapper)?;
        let mut target = RestoreTarget::new(session, index.id, self.mapper.clone());
        let (unfinished, mut request) = (
            target.find_unfinished()?,
            (self.ts, self.snapshot_name.as_deref()),
        );
        if let Some(unfinished) = &unfinished {
            let (ts, name) = (unfinished.plan.ts, unfinished.plan.snapshot.as_str());
            if request.0.is_some_and(|it| it != ts) || request.1.is_some_and(|it| it != name) {
                return Err(unfinished.reject("this run asks for another"));
            }
            if !index.snapshots.iter().any(|it| it.format_name() == name) {
                return Err(unfinished.reject("that snapshot has expired"));
            }
            request = (Some(ts), Some(name));
        }
        let point = RestorePoint::choose(repository, &index, request, cancellation)?;
        check_versions(
            point.manifest.server_version,
            point.manifest.feature_version,
            &mut target.session,
        )?;
        let expected = point.derive_state(&self.mapper)?;
        let files = point.list_files(&expected);
        point
            .repository
            .check_sizes(&point.snapshot, files.iter().map(|it| it.1))?;
        if unfinished.is_none() {
            let problems = target.find_problems(&expected)?;
            problems
                .is_empty()
                .ok_or(BackupError::Rejected { problems })?;
        }
        let summary = RestoreSummary {
            ts: point.ts,
            snapshot: point.snapshot.to_summary(),
            collections: expected.catalog.collections.len(),
            views: expected.catalog.views.len(),
            document_bytes: files.iter().map(|it| it.1.document_bytes).sum(),
            write_count: expected.write_count,
            users_and_roles: self
                .includes_users
                .then(|| check_users(&point, &mut target))
                .transpose()?,
            is_resumed: unfinished.is_some(),
        };
        Ok(RestorePlan {
            summary,
            point,
            expected,
            target,
            monitor: self.monitor.clone(),
        })
    }
}

/// Returns how many users and roles the restore would create.
fn check_users(point: &RestorePoint, target: &mut RestoreTarget) -> Result<usize> {
    let Some(users) = &point.manifest.users else {
        let name = &point.manifest.name;
        return Err(BackupError::reject(format!(
            "the snapshot {name:?} was taken without users and roles"
        )));
    };
    if let Some(problem) = find_user_privilege_problem(&mut target.session)? {
        return Err(BackupError::reject(problem));
    }
    Ok(count_missing_users(
        users,
        &mut target.session,
        &target.mapper,
    )?)
}

impl RestorePlan {
    /// What it is going to do.
    pub fn summary(&self) -> &RestoreSummary {
        &self.summary
    }

    /// Restores, and returns the number of documents. It retries through an outage of up to five
    /// minutes. After any error, a restore with the same settings resumes.
    ///
    /// Changed documents are sorted in anonymous files in [`std::env::temp_dir`].
    pub fn run(mut self) -> Result<u64, BackupError> {
        let (monitor, target) = (&self.monitor, &mut self.target);
        let users = self
            .point
            .manifest
            .users
            .as_ref()
            .filter(|_| self.summary.users_and_roles.is_some());
        if !self.summary.is_resumed {
            retry_step(monitor, || target.discard_state())?;
        }
        let count = retry_step(monitor, || {
            target.write_state(&self.point, &self.expected, users, monitor)
        })?;
        retry_step(monitor, || target.drop_state()).map(|()| count)
    }
}

fn retry_step<T>(
    monitor: &Monitor<RestoreProgress>,
    mut step: impl FnMut() -> Result<T>,
) -> Result<T> {
    let mut furthest = [0; 3];
    let attempt = |policy: &mut RetryPolicy| {
        let (result, progress) = (step(), monitor.progress());
        let reached = [
            progress.loaded_bytes,
            progress.applied_writes,
            progress.indexed_collections,
        ];
        if reached > furthest {
            furthest = reached;
            policy.reset();
        }
        result
    };
    let should_retry = |error: &BackupError| {
        monitor
            .update(|progress| progress.outage = error.is_retryable().then(|| error.to_string()));
        error.is_retryable()
    };
    let policy = RetryPolicy::new(RETRY_TIMEOUT, &monitor.cancellation);
    monitor.map_cancellation(policy.retry_operation(attempt, should_retry))
}

impl fmt::Debug for Restore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Restore");
        fields
            .field("location", &self.location)
            .field("ts", &self.ts)
            .finish_non_exhaustive()
    }
}

impl fmt::Debug for RestorePlan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("RestorePlan").field(&self.summary).finish()
    }
}
