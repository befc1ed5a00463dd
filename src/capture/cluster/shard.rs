//! One shard's capture: its threads, and its removal from the cluster.

use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use bson::Timestamp;
use parking_lot::Mutex;

use super::clock::TargetClock;
use super::directory::ShardDirectory;
use super::feed::ShardFeed;
use crate::capture::error::{CaptureError, Result};
use crate::capture::progress::Monitor;
use crate::capture::transfer::capture_replica_set;
use crate::capture::writer::SpoolWriter;
use crate::mongo::error::{CommandError, CommandResult, Side};
use crate::mongo::retry::RetryPolicy;
use crate::mongo::workers::{join, propagate_panic};
use crate::oplog::merge::merger::Merger;
use crate::source::cluster::{Cluster, Shard};
use crate::source::oplog::Oplog;
use crate::{Error, Options, Spool};

pub(super) struct ShardCapture {
    pub directory: ShardDirectory,
    pub feed: ShardFeed,
    pub monitor: Monitor,
    removal: Arc<Mutex<Option<Timestamp>>>,
    /// `None` once it has been joined.
    thread: Option<JoinHandle<Result<()>>>,
}

impl ShardCapture {
    /// Stopping `parent` stops it too.
    pub fn start(
        directory: ShardDirectory,
        options: &Options,
        (cluster, clock): (&Arc<Cluster>, &Arc<TargetClock>),
        merger: &mut Merger,
        parent: &Monitor,
    ) -> Result<ShardCapture> {
        let (spool, monitor) = (directory.open_spool(options)?, parent.create_child());
        let feed = ShardFeed::new(&directory.manifest.name, spool.clone(), merger)?;
        let worker = ShardWorker {
            shard: directory.get_shard(),
            start: directory.manifest.start,
            cluster: cluster.clone(),
            clock: clock.clone(),
            spool,
            monitor: monitor.clone(),
            removal: Arc::default(),
        };
        let removal = worker.removal.clone();
        let thread = thread::Builder::new()
            .name("spool-shard".into())
            .spawn(move || worker.run());
        Ok(ShardCapture {
            thread: Some(
                thread.map_err(|it| Error::mongo(format!("cannot start a thread: {it}")))?,
            ),
            directory,
            feed,
            monitor,
            removal,
        })
    }

    pub fn get_name(&self) -> &str {
        &self.directory.manifest.name
    }

    /// The time up to which it must still be read, if it has left the cluster.
    pub fn get_removal_ts(&self) -> Option<Timestamp> {
        *self.removal.lock()
    }

    pub fn record_removal(&self, ts: Timestamp) {
        self.removal.lock().get_or_insert(ts);
    }

    /// Passes a batch of entries to `merger`, and returns whether there was any.
    pub fn feed_merger(&mut self, merger: &mut Merger) -> Result<bool> {
        if let Some(thread) = self.thread.take_if(|it| it.is_finished()) {
            propagate_panic(thread.join())?;
        }
        if let Some(ts) = self.get_removal_ts() {
            merger.remove_shard(self.feed.index, ts);
        }
        Ok(self.feed.feed_merger(merger)?)
    }

    /// Ends its threads and closes its spool.
    pub fn close(&mut self) -> Result<()> {
        self.monitor.stop();
        let result = self
            .thread
            .take()
            .map_or(Ok(()), |it| propagate_panic(it.join()));
        result.and(Ok(self.feed.spool.close()?))
    }
}

struct ShardWorker {
    shard: Shard,
    start: Timestamp,
    cluster: Arc<Cluster>,
    clock: Arc<TargetClock>,
    spool: Spool,
    monitor: Monitor,
    removal: Arc<Mutex<Option<Timestamp>>>,
}

impl ShardWorker {
    fn run(self) -> Result<()> {
        let from = self
            .spool
            .last_write_data()?
            .is_none()
            .then_some(self.start);
        let oplog = match self.connect_with_retries(from.is_some()) {
            Err(_) if self.monitor.cancellation.is_cancelled() => return Ok(()),
            result => result.map_err(Error::from)?,
        };
        let mut writer = SpoolWriter::new(self.spool.clone(), self.monitor.clone(), None)?;
        writer.leaves_reserve = true;
        let capture = || {
            let _stop_guard = self.monitor.cancellation.drop_guard_ref();
            capture_replica_set(oplog.clone(), writer, (from, None))
        };
        match join(|| self.follow_clock(&oplog), capture).1 {
            Err(CaptureError::Spool(error @ Error::Mongo { .. })) => {
                let error = Side::Source.wrap_error(error);
                Err(Error::from(self.cluster.explain_shard_error(&self.shard, error)).into())
            }
            Err(error) => {
                tracing::warn!("the capture of the shard {:?} has failed", self.shard.name);
                Err(error)
            }
            Ok(_) => Ok(()),
        }
    }

    /// A new shard may not have the user yet, and the other shards must be captured meanwhile.
    fn connect_with_retries(&self, is_new: bool) -> CommandResult<Oplog> {
        let report = |error: &CommandError| {
            self.monitor.update(|progress| {
                progress.outage = Some(error.reason.clone());
                progress.retries += 1;
            });
            is_new || error.is_transient
        };
        let policy = RetryPolicy::new(Duration::MAX, &self.monitor.cancellation);
        policy.retry_operation(|_| self.cluster.connect_shard(&self.shard), report)
    }

    /// An idle shard would hold the merge back until its periodic no-op, which also makes a
    /// failure here harmless.
    fn follow_clock(&self, oplog: &Oplog) {
        let mut requested_ts = None;
        while !self.monitor.cancellation.is_cancelled() {
            let Some(time) = self.clock.wait_until_after(requested_ts) else {
                continue;
            };
            requested_ts = Some(time.ts);
            if self.removal.lock().is_some() {
                // It no longer follows the cluster's time, and can get no more of its writes.
                if let Ok(newest) = oplog.find_newest_op_time() {
                    let mut removal = self.removal.lock();
                    *removal = removal.min(Some(newest.ts));
                    return;
                }
            } else if self.monitor.progress().last_ts < requested_ts {
                _ = oplog.advance_to(&time);
            }
        }
    }
}
