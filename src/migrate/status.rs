//! A migration's progress as other processes see it, in a file of its directory.

use std::path::Path;
use std::time::{Duration, SystemTime};

use bson::DateTime;
use serde::{Deserialize, Serialize};
use tokio_util::sync::CancellationToken;

use super::control::is_running;
use super::error::{MigrateError, Result};
use super::manifest::MigrationManifest;
use super::progress::{Monitor, Progress};
use super::reverse;
use super::state::{MigrationState, Stage};
use super::verify::store::read_differences;
use crate::capture::ShardProgress;
use crate::compare::report::Difference;
use crate::concurrency::Deadline;
use crate::disk::Dir;
use crate::log::slot_file::SlotFile;
use crate::mongo::retry::sleep;

const FILE_NAME: &str = "migration.status";
const PUBLISH_INTERVAL: Duration = Duration::from_secs(1);
/// How soon a new stage is published.
const POLL_INTERVAL: Duration = Duration::from_millis(20);
/// An older status is that of a process that is suspended, or cannot write to its disk.
const MAX_STATUS_AGE: Duration = Duration::from_secs(10);
/// Three such texts must fit in a slot of the file.
const MAX_OUTAGE_BYTES: usize = 1000;

/// What the directory of a migration says about it, whether or not a process is running it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Status {
    /// Whether a process is running the migration.
    pub is_running: bool,
    /// The last progress that was published. It has a lag, an outage or a shard only while it is
    /// running, and only the slowest shard.
    pub progress: Progress,
    /// When that was. It is `None`, and the progress is unknown, if no run has published any.
    pub updated_at: Option<SystemTime>,
    /// What the verification last reported, until a later run finds no difference.
    pub differences: Vec<Difference>,
    is_cutover_interrupted: bool,
}

/// The field names are a stored format.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct StoredProgress {
    updated_at: Option<DateTime>,
    stage: String,
    copied_bytes: u64,
    total_bytes: u64,
    indexed_collections: u64,
    collections_to_index: u64,
    verified_fraction: f64,
    applied_seq: u64,
    backlog: u64,
    lag_seconds: Option<u64>,
    /// The name and the lag in seconds. The file is too small for every shard.
    slowest_shard: Option<(String, u64)>,
    capture_outage: Option<String>,
    outage: Option<String>,
    retries: u64,
}

impl Status {
    /// Reads the status of the migration in `dir`. It changes nothing, and connects to no server.
    ///
    /// # Errors
    ///
    /// [`MigrateError::NoMigration`] if none has been run in the directory.
    pub fn read(dir: impl AsRef<Path>) -> Result<Status> {
        let path = dir.as_ref();
        let Some(manifest) = MigrationManifest::read(path)? else {
            return Err(MigrateError::NoMigration { dir: path.into() });
        };
        let dir = Dir::open(path)?;
        let (is_running, stored) = (is_running(&dir)?, read_stored(&dir));
        let updated_at = stored.updated_at.map(DateTime::to_system_time);
        let mut progress = Progress::from(stored);
        progress.total_bytes = progress.total_bytes.max(manifest.total_bytes);
        let is_finished = manifest.resume_state == MigrationState::Finished;
        if is_finished {
            (progress.stage, progress.cutover_ts) = (Stage::Finished, manifest.cutover_ts);
            progress.is_verified = manifest.is_verified;
        }
        if manifest.is_aborted {
            progress.stage = Stage::Aborted;
        }
        if is_finished || !is_running || manifest.is_aborted {
            (progress.lag, progress.outage, progress.capture_outage) = (None, None, None);
            progress.shards.clear();
        } else if updated_at.is_some_and(|it| it.elapsed().unwrap_or_default() > MAX_STATUS_AGE) {
            let outage = "the process that runs the migration has stopped updating its status";
            (progress.lag, progress.outage) = (None, Some(outage.into()));
        }
        Ok(Status {
            is_running,
            progress,
            updated_at,
            differences: read_differences(&dir),
            is_cutover_interrupted: !is_finished
                && !manifest.is_aborted
                && manifest.resume_state != MigrationState::Recover,
        })
    }

    /// Like [`Status::read`], for the [reversal](super::Migration::reverse) of the migration in `dir`.
    pub fn read_reversal(dir: impl AsRef<Path>) -> Result<Status> {
        Status::read(dir.as_ref().join(reverse::DIRECTORY_NAME))
    }

    /// Whether a cutover would begin at once: the migration is running and in sync, or it was
    /// stopped while it followed the source or cut over. No difference may be outstanding.
    pub fn can_cut_over(&self) -> bool {
        if !self.differences.is_empty() {
            false
        } else if self.is_running {
            self.progress.is_in_sync()
        } else {
            self.is_cutover_interrupted || self.progress.stage == Stage::Following
        }
    }
}

impl From<StoredProgress> for Progress {
    fn from(stored: StoredProgress) -> Progress {
        use Stage::{CatchingUp, Copying, Following, Indexing, Verifying};
        let mut stages = [Copying, CatchingUp, Indexing, Verifying, Following].into_iter();
        let stage = stages.find(|stage| stage.to_string() == stored.stage);
        Progress {
            stage: stage.unwrap_or_default(),
            copied_bytes: stored.copied_bytes,
            total_bytes: stored.total_bytes,
            indexed_collections: stored.indexed_collections,
            collections_to_index: stored.collections_to_index,
            verified_fraction: stored.verified_fraction,
            applied_seq: stored.applied_seq,
            backlog: stored.backlog,
            lag: stored.lag_seconds.map(Duration::from_secs),
            shards: Vec::from_iter(stored.slowest_shard.map(|(name, seconds)| ShardProgress {
                name,
                lag: Duration::from_secs(seconds),
            })),
            capture_outage: stored.capture_outage,
            outage: stored.outage,
            retries: stored.retries,
            ..Progress::default()
        }
    }
}

impl From<Progress> for StoredProgress {
    fn from(progress: Progress) -> StoredProgress {
        let truncate = |text: String| text[..text.floor_char_boundary(MAX_OUTAGE_BYTES)].into();
        StoredProgress {
            updated_at: Some(DateTime::now()),
            slowest_shard: progress
                .shards
                .first()
                .map(|it| (truncate(it.name.clone()), it.lag.as_secs())),
            stage: progress.stage.to_string(),
            copied_bytes: progress.copied_bytes,
            total_bytes: progress.total_bytes,
            indexed_collections: progress.indexed_collections,
            collections_to_index: progress.collections_to_index,
            verified_fraction: progress.verified_fraction,
            applied_seq: progress.applied_seq,
            backlog: progress.backlog,
            lag_seconds: progress.lag.map(|lag| lag.as_secs()),
            capture_outage: progress.capture_outage.map(truncate),
            outage: progress.outage.map(truncate),
            retries: progress.retries,
        }
    }
}

/// No migration depends on the file, so a damaged one counts as absent.
fn read_stored(dir: &Dir) -> StoredProgress {
    let document = SlotFile::read(dir, FILE_NAME).ok().flatten();
    let stored = document.and_then(|it| bson::deserialize_from_document(it).ok());
    stored.unwrap_or_default()
}

pub(super) struct StatusPublisher {
    dir: Dir,
    monitor: Monitor,
    file: Option<SlotFile>,
    has_warned: bool,
}

impl StatusPublisher {
    /// Replaces the previous run's status, and carries its counts over to `monitor`.
    pub fn start(dir: Dir, monitor: &Monitor) -> StatusPublisher {
        let previous = read_stored(&dir);
        if previous.updated_at.is_none() {
            dir.discard(FILE_NAME);
        }
        monitor.update(|progress| {
            progress.copied_bytes = previous.copied_bytes;
            progress.verified_fraction = previous.verified_fraction;
            progress.applied_seq = previous.applied_seq;
            progress.total_bytes = progress.total_bytes.max(previous.total_bytes);
        });
        let mut publisher = StatusPublisher {
            dir,
            monitor: monitor.clone(),
            file: None,
            has_warned: false,
        };
        publisher.publish(monitor.progress());
        publisher
    }

    /// Publishes at each interval and each change of stage, and once more after `end` is cancelled.
    pub fn run(mut self, end: &CancellationToken) {
        let (mut published, mut deadline) = (None, Deadline::after(PUBLISH_INTERVAL));
        while !end.is_cancelled() {
            let progress = self.monitor.progress();
            let current = Some((progress.stage, progress.is_in_sync()));
            if current != published || deadline.has_passed() {
                self.publish(progress);
                (published, deadline) = (current, Deadline::after(PUBLISH_INTERVAL));
            }
            sleep(end, POLL_INTERVAL);
        }
        self.publish(self.monitor.progress());
    }

    fn publish(&mut self, progress: Progress) {
        if let Err(error) = self.store(progress.into())
            && !std::mem::replace(&mut self.has_warned, true)
        {
            tracing::warn!("the migration's status was not stored: {error}");
        }
    }

    fn store(&mut self, stored: StoredProgress) -> crate::Result<()> {
        let file = match &mut self.file {
            Some(file) => file,
            empty => empty.insert(SlotFile::open(&self.dir, FILE_NAME)?),
        };
        file.store(bson::serialize_to_document(&stored).expect("its numbers fit"))
    }
}
