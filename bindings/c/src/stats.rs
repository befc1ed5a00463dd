//! The figures of a spool, a shard and a worker.

use std::ffi::c_char;
use std::time::Duration;

use crate::error::{OplogError, guarded};
use crate::ingest::OplogIngest;
use crate::pointers::{handle, output};
use crate::spool::OplogSpool;
use crate::worker::OplogWorker;

/// The size of each `last_error`. It is UTF-8 that ends in a NUL, is cut to fit, and is empty if
/// nothing has failed.
pub const OPLOG_MESSAGE_CAPACITY: usize = 1024;

/// A spool's figures beyond those of `OplogStats`. Totals count from when it was opened.
#[repr(C)]
pub struct OplogSpoolDetails {
    /// The cap on the segments' bytes, or 0.
    pub max_bytes: u64,
    /// The number of segment files.
    pub segments: u64,
    /// Records that were put.
    pub records_written: u64,
    /// Records that reads have returned.
    pub records_read: u64,
    /// Puts that failed for lack of free space.
    pub full_puts: u64,
    /// Puts that are waiting for free space.
    pub waiting_puts: u64,
    /// Syncs of new records.
    pub syncs: u64,
    /// The time that those took.
    pub sync_time_ns: u64,
    /// Puts that failed.
    pub put_errors: u64,
    /// Reads that failed.
    pub read_errors: u64,
    /// Advances and acknowledgements that failed.
    pub advance_errors: u64,
    /// Syncs that failed.
    pub sync_errors: u64,
    /// Checkpoints and removals of segments that failed, and are retried.
    pub upkeep_errors: u64,
    /// The unread records' size on the disk, or 0 after a close.
    pub unread_bytes: u64,
    /// How long ago the oldest unread record was put, or 0 after a close.
    pub oldest_age_ns: u64,
    /// The disk's free space, or -1 if it is not known.
    pub free_bytes: i64,
    /// The message of the last failure.
    pub last_error: [c_char; OPLOG_MESSAGE_CAPACITY],
}

/// One shard's state. Totals count from when the directory was opened.
#[repr(C)]
pub struct OplogShardStats {
    /// The shard's number.
    pub shard: u32,
    /// A write has failed in the last five seconds, as on a full disk, and none has succeeded since.
    pub cannot_write: bool,
    /// `cannot_write` is due to `max_bytes`, and not to the disk.
    pub is_at_cap: bool,
    /// A sync has failed, and the shard stores nothing until it has reopened its directory.
    pub sync_failed: bool,
    /// It rejects every event, because a shutdown has begun or the directory is a copy.
    pub is_closing: bool,
    /// Events that are accepted and not yet synced.
    pub queued_events: u64,
    /// Their size as stored.
    pub queued_bytes: u64,
    /// Writes that were synced.
    pub flushes: u64,
    /// The time that those took.
    pub flush_time_ns: u64,
    /// Attempts to write a batch that failed.
    pub failed_batches: u64,
    /// Accepted events that were not stored, with `fail_when_full`.
    pub unwritten_events: u64,
    /// The first event of the last batch that this run synced, or 0.
    pub last_batch_id: u64,
    /// The last event that the sink has confirmed, or 0.
    pub last_confirmed_seq: u64,
    /// Synced events that it has not confirmed.
    pub undelivered_events: u64,
    /// Attempts to deliver that failed, in the sink or on an unreadable event.
    pub failed_deliveries: u64,
    /// How long the running call to the sink has taken, or 0.
    pub delivery_time_ns: u64,
    /// Events that were set aside.
    pub dead_letters: u64,
    /// Events that were delivered again because the sink had lost them.
    pub redelivered_events: u64,
    /// Events that the sink lost after it confirmed them, and that were no longer retained.
    pub lost_events: u64,
    /// Events that were rejected at the queue's bound in events.
    pub rejected_too_many_events: u64,
    /// Events that were rejected at its bound in bytes.
    pub rejected_too_many_bytes: u64,
    /// Events that were rejected because they can never fit.
    pub rejected_too_large: u64,
    /// Events that were rejected while `is_closing` was set.
    pub rejected_shutting_down: u64,
    /// The bytes allocated to segments.
    pub disk_bytes: u64,
    /// Events that a shutdown left not written or unknown.
    pub shutdown_pending: u64,
    /// The message of the last failure to write, reopen or deliver.
    pub last_error: [c_char; OPLOG_MESSAGE_CAPACITY],
}

/// A worker's state. Totals count from when it was created.
#[repr(C)]
pub struct OplogWorkerStats {
    /// Attempts that succeeded.
    pub successes: u64,
    /// Attempts that failed.
    pub failures: u64,
    /// Attempts of the previous run that never returned.
    pub interruptions: u64,
    /// Records that were set aside.
    pub dead_letters: u64,
    /// Handlers that are running.
    pub running_handlers: u64,
    /// Records that wait for their next attempt.
    pub retrying_records: u64,
    /// Records that are neither handled nor set aside.
    pub unfinished_records: u64,
    /// How long the oldest running handler has taken, to within half a second.
    pub handler_time_ns: u64,
    /// The message of the last failure, whether of the handler or of the spool.
    pub last_error: [c_char; OPLOG_MESSAGE_CAPACITY],
}

fn to_nanoseconds(duration: Duration) -> u64 {
    duration.as_nanos().try_into().unwrap_or(u64::MAX)
}

fn to_message_array(message: Option<&str>) -> [c_char; OPLOG_MESSAGE_CAPACITY] {
    let message = message.unwrap_or_default().replace('\0', "\\0");
    let bytes = &message.as_bytes()[..message.floor_char_boundary(OPLOG_MESSAGE_CAPACITY - 1)];
    let mut array = [0; OPLOG_MESSAGE_CAPACITY];
    for (element, &byte) in array.iter_mut().zip(bytes) {
        *element = byte as c_char;
    }
    array
}

/// Gives the rest of a spool's figures, also after a close. It asks the file system for its free space.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn oplog_spool_get_details(
    spool: *const OplogSpool,
    details: *mut OplogSpoolDetails,
) -> *mut OplogError {
    guarded(|| {
        let (spool, out) = unsafe { (&handle(spool)?.0, output(details)?) };
        let (stats, backlog) = (spool.stats(), spool.backlog().unwrap_or_default());
        out.write(OplogSpoolDetails {
            max_bytes: stats.max_bytes.unwrap_or(0),
            segments: stats.segments as u64,
            records_written: stats.records_written,
            records_read: stats.records_read,
            full_puts: stats.full_puts,
            waiting_puts: stats.waiting_puts,
            syncs: stats.syncs,
            sync_time_ns: to_nanoseconds(stats.sync_time),
            put_errors: stats.errors.put,
            read_errors: stats.errors.read,
            advance_errors: stats.errors.advance,
            sync_errors: stats.errors.sync,
            upkeep_errors: stats.errors.upkeep,
            unread_bytes: backlog.unread_bytes,
            oldest_age_ns: to_nanoseconds(backlog.oldest_age),
            free_bytes: backlog
                .free_bytes
                .map_or(-1, |bytes| bytes.try_into().unwrap_or(i64::MAX)),
            last_error: to_message_array(stats.last_error.as_deref()),
        });
        Ok(())
    })
}

/// Writes the number of shards to `shard_count`, and the state of the first `capacity` of them to
/// the array `shards`, which may be NULL if `capacity` is 0.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn oplog_ingest_get_shard_stats(
    ingest: *const OplogIngest,
    shards: *mut OplogShardStats,
    capacity: usize,
    shard_count: *mut usize,
) -> *mut OplogError {
    guarded(|| {
        let (all, out) = unsafe { (handle(ingest)?.0.stats(), output(shard_count)?) };
        for (index, stats) in all.iter().take(capacity).enumerate() {
            // A NULL array fails at index 0, before any write.
            unsafe { output(shards.wrapping_add(index)) }?.write(OplogShardStats {
                shard: stats.shard,
                cannot_write: stats.cannot_write,
                is_at_cap: stats.is_at_cap,
                sync_failed: stats.sync_failed,
                is_closing: stats.is_closing,
                queued_events: stats.queued_events as u64,
                queued_bytes: stats.queued_bytes as u64,
                flushes: stats.flushes,
                flush_time_ns: to_nanoseconds(stats.flush_time),
                failed_batches: stats.failed_batches,
                unwritten_events: stats.unwritten_events,
                last_batch_id: stats.last_batch_id,
                last_confirmed_seq: stats.last_confirmed_seq,
                undelivered_events: stats.undelivered_events,
                failed_deliveries: stats.failed_deliveries,
                delivery_time_ns: to_nanoseconds(stats.delivery_time),
                dead_letters: stats.dead_letters,
                redelivered_events: stats.redelivered_events,
                lost_events: stats.lost_events,
                rejected_too_many_events: stats.rejections.too_many_events,
                rejected_too_many_bytes: stats.rejections.too_many_bytes,
                rejected_too_large: stats.rejections.too_large,
                rejected_shutting_down: stats.rejections.shutting_down,
                disk_bytes: stats.disk_bytes,
                shutdown_pending: stats.shutdown_pending as u64,
                last_error: to_message_array(stats.last_error.as_deref()),
            });
        }
        out.write(all.len());
        Ok(())
    })
}

/// Gives a worker's figures, also after it has stopped.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn oplog_worker_get_stats(
    worker: *const OplogWorker,
    stats: *mut OplogWorkerStats,
) -> *mut OplogError {
    guarded(|| {
        let (stats, out) = unsafe { (handle(worker)?.0.stats(), output(stats)?) };
        out.write(OplogWorkerStats {
            successes: stats.successes,
            failures: stats.failures,
            interruptions: stats.interruptions,
            dead_letters: stats.dead_letters,
            running_handlers: stats.running_handlers as u64,
            retrying_records: stats.retrying_records as u64,
            unfinished_records: stats.unfinished_records,
            handler_time_ns: to_nanoseconds(stats.handler_time),
            last_error: to_message_array(stats.last_error.as_deref()),
        });
        Ok(())
    })
}

#[test]
fn long_message_is_cut_at_a_character() {
    let array = to_message_array(Some(&"é".repeat(600)));
    let message = unsafe { std::ffi::CStr::from_ptr(array.as_ptr()) };
    assert_eq!(message.to_str(), Ok(&*"é".repeat(511)));
}
