//! A shard's figures, and their Prometheus series.

use std::time::Duration;

use super::instance::InstanceId;
use super::receipt::RejectReason;
use crate::metrics::Sample;

/// One shard's figures. Totals count from when the directory was opened.
#[derive(Clone, Debug, Default, PartialEq, Eq, serde::Serialize)]
#[non_exhaustive]
pub struct ShardStats {
    /// The shard's number.
    pub shard: u32,
    /// Events that are accepted and not yet synced.
    pub queued_events: usize,
    /// Their size as stored.
    pub queued_bytes: usize,
    /// Writes that were synced. Several batches may share one.
    pub flushes: u64,
    /// The time that those took.
    pub flush_time: Duration,
    /// Attempts to write a batch that failed.
    pub failed_batches: u64,
    /// Attempts to deliver that failed.
    pub failed_deliveries: u64,
    /// How long the call to the sink that is under way has taken, or zero.
    pub delivery_time: Duration,
    /// Events that the sink rejected for good, or passed as a hole.
    pub dead_letters: u64,
    /// Events that were delivered again because the sink had lost them.
    pub redelivered_events: u64,
    /// Events that the sink has lost, and that were no longer retained.
    pub lost_events: u64,
    /// Events that were handed back because their write failed, and is not retried.
    pub unwritten_events: u64,
    /// Whether a write has failed in the last five seconds, as on a full disk, and none has succeeded since.
    pub cannot_write: bool,
    /// Whether `cannot_write` is due to the shard's `max_bytes`, and not to the disk.
    pub is_at_cap: bool,
    /// Whether it rejects every event, after a shutdown has begun or its directory has proved a copy.
    pub is_closing: bool,
    /// Events that were not accepted.
    pub rejections: Rejections,
    /// The `batch_id` of the last batch synced in this run, or 0.
    pub last_batch_id: u64,
    /// The last event that the sink has confirmed, or 0.
    pub last_confirmed_seq: u64,
    /// Synced events that it has not confirmed, or is to get again.
    pub undelivered_events: u64,
    /// The bytes allocated to the shard's segments.
    pub disk_bytes: u64,
    /// Whether a sync has failed, and the shard is not yet reopened.
    pub sync_failed: bool,
    /// Events that a shutdown left not written or unknown.
    pub shutdown_pending: usize,
    /// The message of the last failure to write, reopen or deliver.
    pub last_error: Option<String>,
}

/// Rejected events, by [`RejectReason`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize)]
#[non_exhaustive]
pub struct Rejections {
    /// The queue was at its bound in events.
    pub too_many_events: u64,
    /// The queue was at its bound in bytes.
    pub too_many_bytes: u64,
    /// The event could never fit.
    pub too_large: u64,
    /// A shutdown had begun.
    pub shutting_down: u64,
}

impl Rejections {
    pub(super) fn count(&mut self, reason: RejectReason, event_count: usize) {
        *match reason {
            RejectReason::TooManyEvents => &mut self.too_many_events,
            RejectReason::TooManyBytes => &mut self.too_many_bytes,
            RejectReason::TooLarge => &mut self.too_large,
            RejectReason::ShuttingDown | RejectReason::Forked => &mut self.shutting_down,
            RejectReason::EmptyBatch => return,
        } += event_count as u64;
    }
}

impl ShardStats {
    /// The label is `instance_id`, since Prometheus keeps `instance` for the address it scrapes.
    #[rustfmt::skip]
    pub(super) fn samples(&self, instance: InstanceId) -> Vec<Sample> {
        let Rejections { too_many_events, too_many_bytes, too_large, shutting_down } = self.rejections;
        let rejections = [
            ("too_many_events", too_many_events), ("too_many_bytes", too_many_bytes),
            ("too_large", too_large), ("shutting_down", shutting_down),
        ].map(|(reason, count)| Sample::count("ingest_rejections_total", "Events not accepted.", count).label("reason", reason));
        let figures = [
            Sample::count("ingest_queue_events", "Events accepted and not yet synced.", self.queued_events as u64),
            Sample::count("ingest_queue_bytes", "The size of those events.", self.queued_bytes as u64),
            Sample::count("ingest_flushes_total", "Synced writes.", self.flushes),
            Sample::new("ingest_flush_seconds_total", "Time spent in them.", self.flush_time.as_secs_f64()),
            Sample::count("ingest_failed_batches_total", "Failed attempts to write a batch.", self.failed_batches),
            Sample::count("ingest_failed_deliveries_total", "Failed attempts to deliver.", self.failed_deliveries),
            Sample::new("ingest_delivery_seconds", "How long the running call to the sink has taken.", self.delivery_time.as_secs_f64()),
            Sample::count("ingest_dead_letters_total", "Events that were set aside.", self.dead_letters),
            Sample::count("ingest_redelivered_total", "Events that the sink lost and got again.", self.redelivered_events),
            Sample::count("ingest_lost_events_total", "Events that the sink lost and that were not retained.", self.lost_events),
            Sample::count("ingest_unwritten_total", "Events handed back after a failed write.", self.unwritten_events),
            Sample::count("ingest_last_batch_id", "The last batch synced.", self.last_batch_id),
            Sample::count("ingest_last_confirmed_seq", "The last event that the sink confirmed.", self.last_confirmed_seq),
            Sample::count("ingest_undelivered_events", "Synced events that it has not confirmed.", self.undelivered_events),
            Sample::count("ingest_disk_bytes", "Bytes allocated to segments.", self.disk_bytes),
            Sample::count("ingest_sync_failed", "1 from a failed sync until the reopen.", self.sync_failed.into()),
            Sample::count("ingest_shutdown_pending", "Events that a shutdown left not written or unknown.", self.shutdown_pending as u64),
        ];
        let samples = figures.into_iter().chain(rejections);
        samples.map(|sample| sample.label("instance_id", instance).label("shard", self.shard)).collect()
    }
}
