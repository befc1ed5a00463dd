//! Opening, reading, syncing and closing a spool.

use std::ffi::c_char;
use std::time::Duration;

use oplog_spool::{Compression, Durability, Options, Spool};

use crate::batch::OplogBatch;
use crate::error::{OplogError, guarded};
use crate::future::{Done, OplogFuture};
use crate::pointers::{free, handle, into_handle, output, path};

/// An open spool.
pub struct OplogSpool(pub(crate) Spool);

/// How a spool is opened. Zero is the default for every field.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct OplogOptions {
    /// A put returns only once a power loss cannot take it.
    pub sync_each_put: bool,
    /// Full segments are compressed with LZ4.
    pub compress: bool,
    /// Writes use system calls, and never a memory map.
    pub positioned_writes: bool,
    /// A spool that is absent is an error, and is not created.
    pub must_exist: bool,
    /// How often the background thread syncs. The default is a second.
    pub sync_interval_ms: u64,
    /// The size at which a new segment starts. The default is 64 MiB.
    pub segment_bytes: u64,
    /// A cap on the segments' bytes.
    pub max_bytes: u64,
    /// Consumed records are kept for this long.
    pub retain_ms: u64,
    /// Consumed segments are kept up to this size.
    pub retain_bytes: u64,
}

impl OplogOptions {
    pub(crate) fn translate(self) -> Options {
        let mut options = Options::new()
            .positioned_writes(self.positioned_writes)
            .create(!self.must_exist);
        if self.sync_each_put {
            options = options.durability(Durability::EachCommit);
        }
        if self.compress {
            options = options.compression(Compression::Lz4);
        }
        if self.sync_interval_ms > 0 {
            options = options.sync_interval(Duration::from_millis(self.sync_interval_ms));
        }
        if self.segment_bytes > 0 {
            options = options.segment_size(self.segment_bytes);
        }
        if self.max_bytes > 0 {
            options = options.max_bytes(self.max_bytes);
        }
        if self.retain_ms > 0 {
            options = options.retain_for(Duration::from_millis(self.retain_ms));
        }
        if self.retain_bytes > 0 {
            options = options.retain_bytes(self.retain_bytes);
        }
        options
    }
}

/// A spool's positions and size.
#[repr(C)]
pub struct OplogStats {
    /// The last record that was put, or 0.
    pub write_seq: u64,
    /// The oldest record that is not finished with.
    pub read_seq: u64,
    /// The oldest record that can be read.
    pub oldest_seq: u64,
    /// The last record that a power loss cannot take.
    pub synced_seq: u64,
    /// The number of unread records.
    pub depth: u64,
    /// The bytes allocated to segments.
    pub disk_bytes: u64,
    /// Whether a sync has failed.
    pub sync_failed: bool,
}

/// Opens the spool in `dir`, and recovers it if it was not closed. `options` may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn oplog_spool_open(
    dir: *const c_char,
    options: *const OplogOptions,
    spool: *mut *mut OplogSpool,
) -> *mut OplogError {
    guarded(|| {
        let (dir, options, out) = unsafe { (path(dir)?, options.as_ref(), output(spool)?) };
        let options = options.copied().unwrap_or_default().translate();
        out.write(into_handle(OplogSpool(options.open(dir)?)));
        Ok(())
    })
}

/// Reads the oldest unread records, up to `max` and 16 MiB, and moves nothing. The batch is empty
/// only if the spool is drained.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn oplog_spool_read(
    spool: *const OplogSpool,
    max: usize,
    batch: *mut *mut OplogBatch,
) -> *mut OplogError {
    guarded(|| {
        let (spool, out) = unsafe { (handle(spool)?, output(batch)?) };
        out.write(OplogBatch::of(spool.0.read_batch(max)?));
        Ok(())
    })
}

/// The same from record `seq`, which is unread or retained.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn oplog_spool_read_from(
    spool: *const OplogSpool,
    seq: u64,
    max: usize,
    batch: *mut *mut OplogBatch,
) -> *mut OplogError {
    guarded(|| {
        let (spool, out) = unsafe { (handle(spool)?, output(batch)?) };
        out.write(OplogBatch::of(spool.0.reader(seq)?.read_batch(max)?));
        Ok(())
    })
}

/// Gives the last document that was put, even if it is consumed, as a batch of one record or none.
/// Only the record's `document` is filled in.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn oplog_spool_last_write(
    spool: *const OplogSpool,
    batch: *mut *mut OplogBatch,
) -> *mut OplogError {
    guarded(|| {
        let (spool, out) = unsafe { (handle(spool)?, output(batch)?) };
        out.write(OplogBatch::of_document(spool.0.last_write_data()?));
        Ok(())
    })
}

/// Marks the `count` oldest unread records as finished with, in a spool without named consumers.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn oplog_spool_advance(
    spool: *const OplogSpool,
    count: usize,
) -> *mut OplogError {
    guarded(|| Ok(unsafe { handle(spool) }?.0.advance(count)?))
}

/// Gives the number of unread records.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn oplog_spool_depth(
    spool: *const OplogSpool,
    depth: *mut u64,
) -> *mut OplogError {
    guarded(|| {
        let (spool, out) = unsafe { (handle(spool)?, output(depth)?) };
        // There is no record 0 to wait for, so this only fails if the spool is closed.
        spool.0.wait_synced(0)?;
        out.write(spool.0.depth());
        Ok(())
    })
}

/// Gives its figures. Unlike every other call, this works after a close, and gives the last ones.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn oplog_spool_stats(
    spool: *const OplogSpool,
    stats: *mut OplogStats,
) -> *mut OplogError {
    guarded(|| {
        let (found, out) = unsafe { (handle(spool)?.0.stats(), output(stats)?) };
        out.write(OplogStats {
            write_seq: found.write_seq,
            read_seq: found.read_seq,
            oldest_seq: found.oldest_seq,
            synced_seq: found.synced_seq,
            depth: found.depth,
            disk_bytes: found.disk_bytes,
            sync_failed: found.sync_failed,
        });
        Ok(())
    })
}

/// Blocks until every put, advance and consumer's position so far will survive a power loss.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn oplog_spool_sync(spool: *const OplogSpool) -> *mut OplogError {
    guarded(|| Ok(unsafe { handle(spool) }?.0.sync()?))
}

/// Gives a future that is ready once record `seq` will survive a power loss. All that wait share a sync.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn oplog_spool_synced(
    spool: *const OplogSpool,
    seq: u64,
    future: *mut *mut OplogFuture,
) -> *mut OplogError {
    guarded(|| {
        let (spool, out) = unsafe { (handle(spool)?.0.clone(), output(future)?) };
        out.write(OplogFuture::of(async move {
            spool.synced(seq).await?;
            Ok(Done::Record { shard: 0, seq })
        }));
        Ok(())
    })
}

/// Syncs and closes the spool. Other calls may run meanwhile, and they and all later ones then fail
/// with `OPLOG_CODE_CLOSED`. The handle must still be freed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn oplog_spool_close(spool: *const OplogSpool) -> *mut OplogError {
    guarded(|| Ok(unsafe { handle(spool) }?.0.close()?))
}

/// Like `oplog_spool_close`, but deletes the spool with any unread records.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn oplog_spool_delete(spool: *const OplogSpool) -> *mut OplogError {
    guarded(|| Ok(unsafe { handle(spool) }?.0.delete()?))
}

/// Frees the handle. A spool that is still open is closed once its futures are freed too, but only
/// `oplog_spool_close` can report an error.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn oplog_spool_free(spool: *mut OplogSpool) {
    unsafe { free(spool) }
}
