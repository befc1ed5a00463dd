//! The loop that merges the shards' spools into the main one, and consumes them.

use std::collections::BTreeSet;
use std::mem;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use bson::Timestamp;
use parking_lot::Mutex;

use super::clock::{ObservedClock, TargetClock};
use super::directory::ShardDirectory;
use super::shard::ShardCapture;
use super::start::open_merged_oplog;
use super::status::add_shard_statuses;
use super::topology::{Listing, watch_topology};
use crate::capture::error::{CaptureError, Result};
use crate::capture::progress::{CaptureOutcome, Monitor};
use crate::capture::range::{Bounds, retry_request};
use crate::capture::writer::SpoolWriter;
use crate::concurrency::Deadline;
use crate::mongo::workers::propagate_panic;
use crate::oplog::merge::merger::Merger;
use crate::source::cluster::Cluster;
use crate::{Error, Options};

/// It is short because it is part of a cutover's downtime.
const POLL_INTERVAL: Duration = Duration::from_millis(3);
/// How often idle shards are made to log a no-op while another shard's change waits for them.
const BUSY_TICK_INTERVAL: Duration = Duration::from_millis(50);
/// The same while nothing waits, so that the lag is known.
const IDLE_TICK_INTERVAL: Duration = Duration::from_millis(500);
const CHECKPOINT_INTERVAL: Duration = Duration::from_millis(500);
/// How often a backlog of merged entries is synced.
const SYNC_INTERVAL: Duration = Duration::from_millis(50);
const STATUS_INTERVAL: Duration = Duration::from_millis(10);

/// It ends every connection of `cluster` before it returns.
pub(in crate::capture) fn capture_cluster(
    cluster: &Arc<Cluster>,
    writer: SpoolWriter,
    shard_options: Options,
    bounds: Bounds,
) -> Result<CaptureOutcome> {
    let (monitor, resumed_after) = (writer.monitor.clone(), writer.spool.last_write_ts()?);
    monitor.update(|it| (it.resumed_after, it.last_ts) = (resumed_after, resumed_after));
    let result = ClusterTransfer::open(cluster, writer, shard_options, bounds);
    let mut transfer = match result {
        Err(CaptureError::Spool(Error::Mongo { .. })) if monitor.cancellation.is_cancelled() => {
            return Ok(CaptureOutcome::Stopped);
        }
        transfer => transfer?,
    };
    let (clock, merged_ts) = (transfer.clock.clone(), transfer.start_ts);
    let (listings, router) = (Mutex::new(Vec::new()), transfer.router_monitor.clone());
    let result = thread::scope(|scope| {
        let _stop_guard = monitor.cancellation.drop_guard_ref();
        let mut watcher =
            Some(scope.spawn(|| watch_topology(cluster, &clock, merged_ts, &listings, &router)));
        transfer.run(|| match watcher.take_if(|it| it.is_finished()) {
            Some(thread) if !monitor.cancellation.is_cancelled() => {
                propagate_panic(thread.join()).map(|()| Vec::new())
            }
            _ => Ok(mem::take(&mut *listings.lock())),
        })
    });
    let closed = Vec::from_iter(transfer.shards.iter_mut().map(ShardCapture::close));
    closed
        .into_iter()
        .try_fold(result?, |outcome, closed| closed.map(|()| outcome))
}

struct ClusterTransfer {
    cluster: Arc<Cluster>,
    writer: SpoolWriter,
    shard_options: Options,
    merger: Merger,
    end: Option<Timestamp>,
    shards: Vec<ShardCapture>,
    retired_names: BTreeSet<String>,
    /// That of the thread that lists the shards.
    router_monitor: Monitor,
    /// Every shard that was added by this time is captured. `None` before the first listing.
    listed_ts: Option<Timestamp>,
    clock: Arc<TargetClock>,
    cluster_time: ObservedClock,
    /// The main spool's last entry when this run began.
    start_ts: Timestamp,
    ticked_at: Instant,
    /// The retries of the shards that have been retired.
    retired_retries: u64,
}

impl ClusterTransfer {
    fn open(
        cluster: &Arc<Cluster>,
        writer: SpoolWriter,
        shard_options: Options,
        bounds: Bounds,
    ) -> Result<ClusterTransfer> {
        let (merger, end) = open_merged_oplog(cluster, &writer.spool, bounds, &writer.monitor)?;
        let time = retry_request(&writer.monitor, || Ok(cluster.read_time()?))?;
        Ok(ClusterTransfer {
            cluster: cluster.clone(),
            router_monitor: writer.monitor.create_child(),
            writer,
            shard_options,
            start_ts: merger.get_merged_ts(),
            merger,
            end,
            shards: Vec::new(),
            retired_names: BTreeSet::new(),
            listed_ts: None,
            clock: Arc::new(TargetClock::new(time.clone())),
            cluster_time: ObservedClock::new(time),
            ticked_at: Instant::now(),
            retired_retries: 0,
        })
    }

    fn run(
        &mut self,
        mut take_listings: impl FnMut() -> crate::Result<Vec<Listing>>,
    ) -> Result<CaptureOutcome> {
        let (mut checkpoint_due, mut status_due) = (
            Deadline::after(CHECKPOINT_INTERVAL),
            Deadline::after(Duration::ZERO),
        );
        let (mut has_unsynced, mut sync_due) = (true, Deadline::after(SYNC_INTERVAL));
        while !self.writer.monitor.cancellation.is_cancelled() {
            for listing in take_listings()? {
                self.apply_listing(listing)?;
            }
            let (mut has_read, mut entries) = (false, Vec::new());
            for shard in &mut self.shards {
                has_read |= shard.feed_merger(&mut self.merger)?;
            }
            let (previous_ts, awaited_ts) =
                (self.merger.get_merged_ts(), *self.cluster.awaited_ts.lock());
            if let Some(listed_ts) = self.listed_ts {
                self.merger.drain_entries(
                    self.end.map_or(listed_ts, |it| it.min(listed_ts)),
                    &mut entries,
                );
            }
            let merged_ts = self.merger.get_merged_ts();
            let is_at_end = self.end.is_some_and(|end| merged_ts >= end);
            let is_checkpoint = is_at_end || checkpoint_due.has_passed();
            // Only an entry shows a reader of the spool how far the merge has got.
            let is_awaited =
                merged_ts > previous_ts && self.writer.spool.last_write_ts()? < Some(awaited_ts);
            let resume_seqs =
                (is_checkpoint || is_awaited).then(|| self.merger.create_checkpoint(&mut entries));
            if !self.writer.put_entries(&entries)? {
                break;
            }
            // The numbers of merged records depend on timing, so readers wait until they are synced.
            has_unsynced |= !entries.is_empty();
            if has_unsynced && (!has_read || is_awaited || sync_due.has_passed()) {
                self.writer.spool.sync()?;
                (has_unsynced, sync_due) = (false, Deadline::after(SYNC_INTERVAL));
            }
            if let Some(resume_seqs) = resume_seqs.flatten().filter(|_| is_checkpoint) {
                self.consume_shards(&resume_seqs)?;
                checkpoint_due = Deadline::after(CHECKPOINT_INTERVAL);
            }
            if is_at_end || status_due.has_passed() {
                self.publish_status()?;
                status_due = Deadline::after(STATUS_INTERVAL);
            }
            if is_at_end {
                while self.writer.drop_expired_entries()? {}
                return Ok(CaptureOutcome::Completed);
            }
            self.writer.drop_expired_entries()?;
            self.advance_clock(awaited_ts);
            if !has_read && merged_ts == previous_ts {
                thread::sleep(POLL_INTERVAL);
            }
        }
        Ok(CaptureOutcome::Stopped)
    }

    fn apply_listing(&mut self, listing: Listing) -> Result<()> {
        let (path, changed_at) = (self.writer.spool.dir().to_owned(), listing.get_change_ts());
        let mut directories = Vec::new();
        if self.listed_ts.is_none() {
            directories = ShardDirectory::list_all(&path)?;
            let retired = directories.extract_if(.., |it| it.manifest.is_retired);
            self.retired_names
                .extend(retired.map(|it| it.manifest.name));
        }
        let captured = self
            .shards
            .iter()
            .map(|it| &it.directory)
            .chain(&directories);
        listing.check_removals(
            &captured.map(|it| it.manifest.name.clone()).collect(),
            &self.retired_names,
        )?;
        for listed in &listing.shards {
            let running = self
                .shards
                .iter_mut()
                .filter(|it| it.get_removal_ts().is_none());
            let mut existing = running.map(|it| &mut it.directory).chain(&mut directories);
            if let Some(directory) = existing.find(|it| it.manifest.name == listed.shard.name) {
                directory.update_host(&listed.shard.host)?;
                continue;
            }
            let merged_ts = self.merger.get_merged_ts();
            let start = listing
                .find_join_ts(listed)
                .map_or(merged_ts, |it| it.max(merged_ts));
            directories.push(ShardDirectory::create(
                &path,
                &listed.shard,
                start,
                changed_at,
            )?);
        }
        for directory in directories {
            let (options, parent) = (&self.shard_options, &self.writer.monitor);
            let handles = (&self.cluster, &self.clock);
            self.shards.push(ShardCapture::start(
                directory,
                options,
                handles,
                &mut self.merger,
                parent,
            )?);
        }
        for shard in &self.shards {
            let is_listed = listing
                .shards
                .iter()
                .any(|it| it.shard.name == shard.get_name());
            if !is_listed && changed_at > shard.directory.manifest.listed_at {
                shard.record_removal(listing.find_removal_ts(shard.get_name()));
            }
        }
        self.listed_ts = Some(listing.time);
        Ok(())
    }

    /// Frees what the main spool has durably, and retires the removed shards that it has all of.
    fn consume_shards(&mut self, resume_seqs: &[u64]) -> Result<()> {
        self.writer.spool.sync()?;
        for feed in self.shards.iter().map(|it| &it.feed) {
            if resume_seqs[feed.index] > feed.spool.stats().read_seq {
                feed.spool.advance_to(resume_seqs[feed.index])?;
            }
        }
        for mut shard in self
            .shards
            .extract_if(.., |it| self.merger.is_finished(it.feed.index))
        {
            self.retired_retries += shard.monitor.progress().retries;
            shard.close()?;
            shard.directory.mark_retired()?;
            self.cluster.disconnect_shard(shard.get_name());
            let name = shard.get_name();
            self.retired_names.insert(name.into());
            tracing::warn!(
                "the removed shard {name:?} has been read to its end, and may be shut down"
            );
        }
        Ok(())
    }

    /// Asks the idle shards and the config server to reach the cluster's time, when that is due.
    fn advance_clock(&mut self, awaited_ts: Timestamp) {
        let target_ts = self.clock.get_ts();
        let interval = if awaited_ts > target_ts {
            Duration::ZERO
        } else if self.merger.find_newest_change_ts() > Some(target_ts) {
            BUSY_TICK_INTERVAL
        } else {
            IDLE_TICK_INTERVAL
        };
        if self.ticked_at.elapsed() >= interval && self.cluster_time.time.ts > target_ts {
            self.clock.advance_to(&self.cluster_time.time);
            self.ticked_at = Instant::now();
        }
    }

    fn publish_status(&mut self) -> Result<()> {
        let statuses = Vec::from_iter(self.shards.iter().map(|it| it.monitor.progress()));
        for time in statuses.iter().filter_map(|it| it.cluster_time.as_ref()) {
            self.cluster_time.observe_time(time);
        }
        let (spool, previous) = (&self.writer.spool, self.writer.monitor.progress());
        let mut progress = self.router_monitor.progress();
        progress.retries += self.retired_retries;
        add_shard_statuses(
            &mut progress,
            &self.shards,
            &statuses,
            &self.merger,
            &self.cluster_time,
        );
        (progress.member, progress.resumed_after) = (previous.member, previous.resumed_after);
        (progress.last_ts, progress.write_seq) = (spool.last_write_ts()?, spool.stats().write_seq);
        progress.set_lag(Some(
            self.cluster_time.measure_lag(self.merger.get_merged_ts()),
        ));
        progress.ready_at = previous.ready_at;
        // The cluster's start is durable, and each shard's spool is known to continue from there.
        if self.listed_ts.is_some() && statuses.iter().all(|it| it.ready_at.is_some()) {
            progress.ready_at = Some(self.start_ts);
        }
        let is_up =
            progress.ready_at.is_some() && progress.is_connected && progress.stall.is_none();
        let now = Duration::from_secs(self.cluster_time.time.ts.time.into());
        self.writer.set_source_clock(is_up.then_some(now));
        self.writer.monitor.update(|it| *it = progress);
        Ok(())
    }
}
