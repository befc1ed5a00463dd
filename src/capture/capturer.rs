//! The public entry point of a capture.

use std::time::Duration;

use bson::Timestamp;

use super::cluster::capture_cluster;
use super::error::Result;
use super::progress::{CaptureOutcome, Monitor};
use super::range::Until;
use super::transfer::capture_replica_set;
use super::writer::SpoolWriter;
use crate::source::deployment::{Deployment, Source};
use crate::{Options, Spool};

/// Stores majority-committed oplog entries in a spool, with none missing or repeated. It resumes
/// after the spool's last entry, and retries through any outage or full disk.
///
/// For a sharded cluster, the spool gets the shards' merged oplog, and its directory also has a
/// spool for each shard's entries until they are merged.
#[derive(Debug)]
#[must_use]
pub struct Capturer {
    source: Source,
    spool: Spool,
    shard_options: Options,
    from: Option<Timestamp>,
    until: Option<Until>,
    retention: Option<Duration>,
    monitor: Monitor,
}

impl Capturer {
    /// Nothing happens until it is run. `source` can also be an [`Oplog`](crate::persister::Oplog).
    pub fn new(source: impl Into<Source>, spool: &Spool) -> Capturer {
        let (source, mut monitor): (Source, _) = (source.into(), Monitor::default());
        monitor.cancellation = source.client().runtime.cancellation.clone();
        monitor.update(|progress| progress.member = source.member().into());
        Capturer {
            source,
            spool: spool.clone(),
            shard_options: Options::new(),
            from: None,
            until: None,
            retention: None,
            monitor,
        }
    }

    /// Sets how the spools of a cluster's shards are opened, apart from their segment size.
    pub fn shard_options(mut self, options: Options) -> Capturer {
        self.shard_options = options;
        self
    }

    /// Starts an empty spool as [`Start::At`](crate::persister::Start::At) does. The default is
    /// [`Oplog::start_for_copy`](crate::persister::Oplog::start_for_copy), or a cluster's present time. A spool that has entries must already reach back to `ts`.
    pub fn start_at(mut self, ts: Timestamp) -> Capturer {
        self.from = Some(ts);
        self
    }

    /// Sets the last entry. By default it runs until [`Monitor::stop`].
    pub fn stop_at(mut self, until: Until) -> Capturer {
        self.until = Some(until);
        self
    }

    /// Drops entries, read or not, once they are this old by the source's clock. By default it
    /// drops none.
    pub fn retention(mut self, retention: Duration) -> Capturer {
        self.retention = Some(retention);
        self
    }

    /// A handle for other threads, to watch it and to stop it.
    pub fn monitor(&self) -> Monitor {
        self.monitor.clone()
    }

    /// Sync or close the spool afterwards.
    pub fn run(self) -> Result<CaptureOutcome> {
        let writer = SpoolWriter::new(self.spool, self.monitor, self.retention)?;
        let bounds = (self.from, self.until);
        match self.source.0 {
            Deployment::ReplicaSet(oplog) => capture_replica_set(oplog, writer, bounds),
            Deployment::Cluster(cluster) => {
                capture_cluster(&cluster, writer, self.shard_options, bounds)
            }
        }
    }
}
