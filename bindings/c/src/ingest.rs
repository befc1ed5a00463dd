//! Ingest: taking events off the request path.

use std::ffi::c_char;
use std::time::Duration;

use oplog_spool::ingest::{Ingest, IngestOptions};

use crate::error::{OplogCode, OplogError, guarded};
use crate::future::{Done, OplogFuture};
use crate::pointers::{free, handle, into_handle, items, output, path, utf8, write_if_wanted};
use crate::sink::{ForeignSink, OplogSink};
use crate::spool::OplogOptions;

/// An open ingest directory.
pub struct OplogIngest(pub(crate) Ingest);

/// How an ingest directory is opened. Zero is the default for every field, and bounds are for each shard.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct OplogIngestOptions {
    /// The number of shards. By default a new directory gets 8, and an old one keeps its own.
    pub shards: u32,
    /// An event that cannot be written, as on a full disk, fails at once and is not tried again.
    pub fail_when_full: bool,
    /// The most events that are accepted and not yet synced. The default is 32,768.
    pub queue_events: usize,
    /// The most bytes that those take. The default is 8 MiB.
    pub queue_bytes: usize,
    /// The most events in a batch, as written and as delivered. The default is 256.
    pub batch_events: usize,
    /// The options of each shard's spool.
    pub spool: OplogOptions,
}

impl OplogIngestOptions {
    fn translate(self) -> IngestOptions {
        let mut options = IngestOptions::new()
            .retry_writes(!self.fail_when_full)
            .spool(self.spool.translate());
        if self.shards > 0 {
            options = options.shards(self.shards);
        }
        if self.queue_events > 0 {
            options = options.queue_events(self.queue_events);
        }
        if self.queue_bytes > 0 {
            options = options.queue_bytes(self.queue_bytes);
        }
        if self.batch_events > 0 {
            options = options.batch_events(self.batch_events);
        }
        options
    }
}

/// An ingest directory's figures, over all of its shards. Totals count from when it was opened.
#[repr(C)]
#[derive(Default)]
pub struct OplogIngestStats {
    /// Events that are accepted and not yet synced.
    pub queued_events: u64,
    /// Synced events that the sink has not confirmed.
    pub undelivered_events: u64,
    /// Attempts to write that failed.
    pub failed_batches: u64,
    /// Accepted events that were not stored, with `fail_when_full`.
    pub unwritten_events: u64,
    /// Attempts to deliver that failed.
    pub failed_deliveries: u64,
    /// Events that were set aside.
    pub dead_letters: u64,
    /// The bytes allocated to segments.
    pub disk_bytes: u64,
    /// How long the oldest call to the sink that is under way has taken.
    pub delivery_ms: u64,
}

/// How a shutdown ended.
#[repr(C)]
pub struct OplogShutdownReport {
    /// Accepted events that are not written, or whose outcome is unknown.
    pub pending_events: usize,
    /// Shards whose disk had not responded in time. They close when it does.
    pub unclosed_shards: usize,
    /// Calls to the sink that had not returned. The next run delivers their events again.
    pub running_deliveries: usize,
}

/// Opens the ingest directory `dir`. `options` may be NULL. So may `sink`, and events then stay until a
/// later run has one.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn oplog_ingest_open(
    dir: *const c_char,
    options: *const OplogIngestOptions,
    sink: *const OplogSink,
    ingest: *mut *mut OplogIngest,
) -> *mut OplogError {
    guarded(|| {
        // First, so that it is released whatever fails.
        let sink = unsafe { sink.as_ref() }.copied().map(ForeignSink);
        let (dir, options, out) = unsafe { (path(dir)?, options.as_ref(), output(ingest)?) };
        let options = options.copied().unwrap_or_default().translate();
        let opened = match sink {
            Some(sink) if sink.0.deliver.is_none() => {
                return Err(OplogError::invalid("the sink's deliver is NULL"));
            }
            Some(sink) => options.open_with_sink(dir, sink)?,
            None => options.open(dir)?,
        };
        out.write(into_handle(OplogIngest(opened)));
        Ok(())
    })
}

/// Queues an event in memory, and returns at once. The tenant's ID is UTF-8. Unless `future` is NULL,
/// it gives a future that is ready once the event is synced. Freeing that does not withdraw the event.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn oplog_ingest_submit(
    ingest: *const OplogIngest,
    tenant: *const c_char,
    tenant_len: usize,
    body: *const u8,
    body_len: usize,
    future: *mut *mut OplogFuture,
) -> *mut OplogError {
    guarded(|| {
        let (ingest, tenant, body) = unsafe {
            (
                handle(ingest)?,
                items(tenant.cast(), tenant_len)?,
                items(body, body_len)?,
            )
        };
        let receipt = ingest.0.submit(utf8(tenant, "the tenant's ID")?, body)?;
        if !future.is_null() {
            let synced = OplogFuture::of(async move {
                let durable = receipt.await?;
                Ok(Done::Record {
                    shard: durable.shard,
                    seq: durable.seq,
                })
            });
            unsafe { write_if_wanted(future, synced) };
        }
        Ok(())
    })
}

/// Blocks for up to `timeout_ms` until no event is queued or awaits the sink, and says whether none does.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn oplog_ingest_wait_delivered(
    ingest: *const OplogIngest,
    timeout_ms: u64,
    is_delivered: *mut bool,
) -> *mut OplogError {
    guarded(|| {
        let (ingest, out) = unsafe { (&handle(ingest)?.0, output(is_delivered)?) };
        let has_all = ingest.wait_delivered(Duration::from_millis(timeout_ms));
        if !has_all && ingest.stats().iter().any(|shard| shard.is_closing) {
            return Err(OplogError::new(
                OplogCode::Closed,
                "it is shutting down with events undelivered",
            ));
        }
        out.write(has_all);
        Ok(())
    })
}

/// Has each shard ask the sink's `last_confirmed` again, as after a reconnection.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn oplog_ingest_ask_sink_again(
    ingest: *const OplogIngest,
) -> *mut OplogError {
    guarded(|| unsafe { handle(ingest) }.map(|ingest| ingest.0.ask_sink_again()))
}

/// Gives its figures, even after a shutdown.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn oplog_ingest_stats(
    ingest: *const OplogIngest,
    stats: *mut OplogIngestStats,
) -> *mut OplogError {
    guarded(|| {
        let (ingest, out) = unsafe { (handle(ingest)?, output(stats)?) };
        let all = out.write(OplogIngestStats::default());
        for shard in ingest.0.stats() {
            all.queued_events += shard.queued_events as u64;
            all.undelivered_events += shard.undelivered_events;
            all.failed_batches += shard.failed_batches;
            all.unwritten_events += shard.unwritten_events;
            all.failed_deliveries += shard.failed_deliveries;
            all.dead_letters += shard.dead_letters;
            all.disk_bytes += shard.disk_bytes;
            all.delivery_ms = all.delivery_ms.max(shard.delivery_time.as_millis() as u64);
        }
        Ok(())
    })
}

/// Stops taking events, syncs those that are queued and closes the files, within `budget_ms`. It fails
/// with `OPLOG_CODE_UNKNOWN` if that left an event unconfirmed or a shard open. It never waits for the
/// sink, and the next run delivers what is left.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn oplog_ingest_shutdown(
    ingest: *const OplogIngest,
    budget_ms: u64,
) -> *mut OplogError {
    guarded(|| {
        let report = unsafe { handle(ingest) }?
            .0
            .shutdown(Duration::from_millis(budget_ms));
        let (events, shards) = (report.shutdown_pending, report.unclosed_shards);
        if events > 0 || shards > 0 {
            let message = format!(
                "the shutdown left {events} events unconfirmed and {shards} shards unclosed"
            );
            return Err(OplogError::new(OplogCode::Unknown, message));
        }
        Ok(())
    })
}

/// Like `oplog_ingest_shutdown`, but writes what is left to `report` instead of failing.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn oplog_ingest_shutdown_with_report(
    ingest: *const OplogIngest,
    budget_ms: u64,
    report: *mut OplogShutdownReport,
) -> *mut OplogError {
    guarded(|| {
        let (ingest, out) = unsafe { (handle(ingest)?, output(report)?) };
        let shutdown = ingest.0.shutdown(Duration::from_millis(budget_ms));
        out.write(OplogShutdownReport {
            pending_events: shutdown.shutdown_pending,
            unclosed_shards: shutdown.unclosed_shards,
            running_deliveries: shutdown.running_deliveries,
        });
        Ok(())
    })
}

/// Frees the handle, after a shutdown of up to 20 seconds if there has been none.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn oplog_ingest_free(ingest: *mut OplogIngest) {
    unsafe { free(ingest) }
}
