//! How a spool is opened.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use crate::disk::{Dir, Disk, OsDisk};
use crate::error::Result;

const MAX_SEGMENT_SIZE: u64 = 1 << 30;

/// Retention by size makes segments smaller, but not smaller than this.
const LEAST_RETAINED_SEGMENT: u64 = 256 << 10;

/// Consumed records stay until either limit is reached.
#[derive(Clone, Copy, Debug)]
pub(super) struct RetentionLimits {
    pub time: Duration,
    pub bytes: u64,
}

impl RetentionLimits {
    pub const NONE: RetentionLimits = RetentionLimits {
        time: Duration::MAX,
        bytes: u64::MAX,
    };
}

/// What a put has achieved when it returns.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Durability {
    /// The record survives the death of the process. It survives a power loss after the next
    /// background sync, [`sync`](crate::Spool::sync) or [`close`](crate::Spool::close).
    #[default]
    Background,
    /// The record survives a power loss. Concurrent puts share one sync, and reads see only
    /// synced records.
    EachCommit,
}

/// How segments are stored once they are full. Any spool can be read, whatever this says.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Compression {
    /// As they were written.
    #[default]
    None,
    /// Rewritten in LZ4 blocks by three background threads. An oplog shrinks to under a third.
    ///
    /// A writer that outruns them is held back. [`close`](crate::Spool::close) compresses whatever is left,
    /// including the backlog of earlier runs. A segment stays plain if it does not shrink, or
    /// if the disk has less than twice its size free.
    Lz4,
}

/// Settings for opening a spool. None is stored, so each may differ from one open to the next.
///
/// ```
/// use oplog_spool::{Durability, Options};
///
/// # let dir = tempfile::tempdir()?;
/// let spool = Options::new()
///     .durability(Durability::EachCommit)
///     .max_bytes(10 << 30)
///     .open(&dir)?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Options {
    pub(super) durability: Durability,
    pub(super) compression: Compression,
    pub(super) sync_interval: Duration,
    segment_size: u64,
    pub(crate) max_bytes: Option<u64>,
    pub(super) retention: Option<RetentionLimits>,
    /// For a tool, which knows no limits and must not drop what the spool's own program retains.
    pub(super) retains_as_found: bool,
    /// Whether retention's time limit is measured only up to [`Spool::expire_as_of`](crate::Spool::expire_as_of).
    pub(super) expires_on_request: bool,
    pub(crate) positioned_writes: bool,
    pub(crate) create: bool,
    disk: Arc<dyn Disk>,
    /// Simulations turn the threads off, and run their steps themselves.
    pub(super) background_threads: bool,
}

impl Default for Options {
    fn default() -> Options {
        Options {
            durability: Durability::default(),
            compression: Compression::default(),
            sync_interval: Duration::from_secs(1),
            segment_size: 64 << 20,
            max_bytes: None,
            retention: None,
            retains_as_found: false,
            expires_on_request: false,
            positioned_writes: false,
            create: true,
            disk: Arc::new(OsDisk),
            background_threads: true,
        }
    }
}

impl Options {
    /// The default settings.
    pub fn new() -> Options {
        Options::default()
    }

    /// Sets what a put has achieved when it returns. The default is [`Durability::Background`].
    pub fn durability(mut self, durability: Durability) -> Options {
        self.durability = durability;
        self
    }

    /// Sets how full segments are stored. The default is [`Compression::None`].
    pub fn compression(mut self, compression: Compression) -> Options {
        self.compression = compression;
        self
    }

    /// Sets how often the background thread syncs, while there is something to sync. The default
    /// is one second, and the least is a millisecond.
    pub fn sync_interval(mut self, interval: Duration) -> Options {
        self.sync_interval = interval.max(Duration::from_millis(1));
        self
    }

    /// Sets the size at which a new segment file starts; space is reclaimed a segment at a time.
    /// The default is 64 MiB, and the most is 1 GiB. A larger batch gets a segment to itself.
    ///
    /// At most 16 segments hold unsynced records. A put that needs another waits for a sync.
    pub fn segment_size(mut self, bytes: u64) -> Options {
        self.segment_size = bytes.min(MAX_SEGMENT_SIZE);
        self
    }

    /// Caps the bytes allocated to segments, past which puts fail with [`Full`](crate::Error::Full).
    /// There is no cap by default. A drained spool takes any batch that fits under the cap.
    ///
    /// The metadata comes on top: 24 KiB, a copy of the last record, and room for a copy of the
    /// largest. So does the compressed copy of a segment, while it is being written.
    pub fn max_bytes(mut self, bytes: u64) -> Options {
        self.max_bytes = Some(bytes);
        self
    }

    /// Keeps records for this long after they are consumed, so that a [`Reader`](crate::Reader) or
    /// `oplog-spool dump` can go back to them. By default none are kept.
    ///
    /// They go a segment at a time, so some stay longer. They go sooner when a put needs their room,
    /// under [`max_bytes`](Options::max_bytes) or on the disk, or at [`Options::retain_bytes`].
    pub fn retain_for(mut self, time: Duration) -> Options {
        self.retention.get_or_insert(RetentionLimits::NONE).time = time;
        self
    }

    /// Keeps the newest consumed segments, up to this many bytes. Otherwise it is like
    /// [`Options::retain_for`], and with both, the limit that is reached first applies.
    pub fn retain_bytes(mut self, bytes: u64) -> Options {
        self.retention.get_or_insert(RetentionLimits::NONE).bytes = bytes;
        self
    }

    pub(crate) fn without_retention(mut self) -> Options {
        self.retention = None;
        self
    }

    pub(crate) fn expiring_on_request(mut self) -> Options {
        self.expires_on_request = true;
        self
    }

    pub(crate) fn get_retention_time(&self) -> Option<Duration> {
        self.retention.map(|limits| limits.time)
    }

    pub(crate) fn retaining_as_found(mut self) -> Options {
        self.retains_as_found = true;
        self
    }

    /// Writes with system calls, even where the faster memory map is safe from a full disk. Then a
    /// file system that shuts down gives a put or an advance an error, and never SIGBUS. The
    /// default is `false`.
    pub fn positioned_writes(mut self, positioned: bool) -> Options {
        self.positioned_writes = positioned;
        self
    }

    /// Sets whether a missing spool is created. The default is `true`. With `false`, a volume
    /// that is not mounted is [`NotFound`](crate::Error::NotFound) and not an empty queue.
    pub fn create(mut self, create: bool) -> Options {
        self.create = create;
        self
    }

    /// Options for the present process of a simulation, which runs the background work itself.
    #[cfg(any(test, fuzzing))]
    pub(crate) fn simulated(sim: &crate::disk::sim::Sim) -> Options {
        Options {
            disk: sim.disk(),
            background_threads: false,
            ..Options::new()
        }
    }

    #[cfg(test)]
    pub(crate) fn with_background_threads(mut self) -> Options {
        self.background_threads = true;
        self
    }

    /// Opens a directory that exists, on the disk that these options use.
    pub(crate) fn open_dir(&self, path: &Path) -> Result<Dir> {
        Dir::open_on(self.disk.clone(), path)
    }

    /// Opens a directory, after creating it if need be.
    pub(crate) fn create_dir(&self, path: &Path) -> Result<Dir> {
        Dir::create_on(self.disk.clone(), path)
    }

    /// Opens a directory, creating it only if these options create spools.
    pub(crate) fn open_or_create_dir(&self, path: &Path) -> Result<Dir> {
        if self.create {
            self.create_dir(path)
        } else {
            self.open_dir(path)
        }
    }

    /// A capped spool has several segments, so that room returns before it is wholly drained.
    /// So does what is retained, so that it does not all go at once.
    pub(crate) fn segment_limit(&self) -> u64 {
        let share_of_cap = self.max_bytes.map_or(u64::MAX, |cap| cap / 4);
        let retained = self.retention.map_or(u64::MAX, |limits| limits.bytes);
        let share_of_retained = (retained / 4).max(LEAST_RETAINED_SEGMENT);
        self.segment_size.min(share_of_cap).min(share_of_retained)
    }

    pub(super) fn syncs_each_commit(&self) -> bool {
        self.durability == Durability::EachCommit
    }
}
