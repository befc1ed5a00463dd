//! Named consumers.

use std::ffi::{c_char, c_void};
use std::sync::Arc;

use async_lock::{Mutex, MutexGuard};
use oplog_spool::{Acker, Consumer};

use crate::batch::{OplogBatch, OplogBytes};
use crate::error::{OplogCode, OplogError, Result, guarded};
use crate::future::{Done, OplogFuture};
use crate::pointers::{c_string, free, handle, into_handle, output, utf8, write_if_wanted};
use crate::spool::OplogSpool;

/// A named consumer's one handle.
pub struct OplogConsumer {
    /// `None` once it is closed.
    consumer: Arc<Mutex<Option<Consumer>>>,
    acker: Acker,
}

fn open(consumer: &mut Option<Consumer>) -> Result<&mut Consumer> {
    let closed = || OplogError::new(OplogCode::Closed, "the consumer is closed");
    consumer.as_mut().ok_or_else(closed)
}

impl OplogConsumer {
    fn lock(&self) -> Result<MutexGuard<'_, Option<Consumer>>> {
        let busy = || OplogError::new(OplogCode::Busy, "the consumer has a read under way");
        self.consumer.try_lock().ok_or_else(busy)
    }
}

unsafe fn consumer_name<'a>(name: *const c_char) -> Result<&'a str> {
    utf8(unsafe { c_string(name) }?, "the consumer's name")
}

/// Gives the consumer of this name, which is made at the oldest unread record if there is none. With
/// `synced_only`, it sees only records whose numbers no power loss can give out again.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn oplog_spool_consumer(
    spool: *const OplogSpool,
    name: *const c_char,
    synced_only: bool,
    consumer: *mut *mut OplogConsumer,
) -> *mut OplogError {
    guarded(|| {
        let (spool, name, out) =
            unsafe { (handle(spool)?, consumer_name(name)?, output(consumer)?) };
        let mut consumer = spool.0.consumer(name)?;
        if synced_only {
            consumer = consumer.synced_only();
        }
        let (acker, consumer) = (consumer.acker(), Arc::new(Mutex::new(Some(consumer))));
        out.write(into_handle(OplogConsumer { consumer, acker }));
        Ok(())
    })
}

/// Calls `visit` with each named consumer's name, its position and its lag, before it returns.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn oplog_spool_consumers(
    spool: *const OplogSpool,
    visit: Option<
        unsafe extern "C" fn(context: *mut c_void, name: OplogBytes, position: u64, lag: u64),
    >,
    context: *mut c_void,
) -> *mut OplogError {
    guarded(|| {
        let visit = visit.ok_or_else(|| OplogError::invalid("the function is NULL"))?;
        for consumer in unsafe { handle(spool) }?.0.consumers()? {
            let name = OplogBytes::of(consumer.name.as_bytes());
            unsafe { visit(context, name, consumer.position, consumer.lag) };
        }
        Ok(())
    })
}

/// Removes a consumer that has no open handle, and says whether there was one unless `existed` is NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn oplog_spool_remove_consumer(
    spool: *const OplogSpool,
    name: *const c_char,
    existed: *mut bool,
) -> *mut OplogError {
    guarded(|| {
        let (spool, name) = unsafe { (handle(spool)?, consumer_name(name)?) };
        unsafe { write_if_wanted(existed, spool.0.remove_consumer(name)?) };
        Ok(())
    })
}

/// Reads the next records, up to `max` and 16 MiB, and moves past them in memory. The batch is empty
/// if there are none. This and the calls that move the consumer fail with `OPLOG_CODE_BUSY` while
/// another read is under way.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn oplog_consumer_read(
    consumer: *const OplogConsumer,
    max: usize,
    batch: *mut *mut OplogBatch,
) -> *mut OplogError {
    guarded(|| {
        let (mut consumer, out) = unsafe { (handle(consumer)?.lock()?, output(batch)?) };
        out.write(OplogBatch::of(open(&mut consumer)?.read_batch(max)?));
        Ok(())
    })
}

/// Gives a future for such a read, which waits for a record. Freeing it early loses nothing.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn oplog_consumer_read_when_ready(
    consumer: *const OplogConsumer,
    max: usize,
    future: *mut *mut OplogFuture,
) -> *mut OplogError {
    guarded(|| {
        let (consumer, out) = unsafe { (handle(consumer)?.consumer.clone(), output(future)?) };
        out.write(OplogFuture::of(async move {
            let mut consumer = consumer.lock().await;
            let read = open(&mut consumer)?.read_batch_async(max);
            Ok(Done::Batch(read.await?))
        }));
        Ok(())
    })
}

/// Acknowledges `count` records from `first_seq`, in any order and from any thread.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn oplog_consumer_ack(
    consumer: *const OplogConsumer,
    first_seq: u64,
    count: u64,
) -> *mut OplogError {
    guarded(|| {
        let end = first_seq
            .checked_add(count)
            .ok_or_else(|| OplogError::invalid("there is no such record"))?;
        Ok(unsafe { handle(consumer) }?
            .acker
            .ack_range(first_seq..end)?)
    })
}

/// Goes back to its first record that is not acknowledged.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn oplog_consumer_rewind(consumer: *const OplogConsumer) -> *mut OplogError {
    guarded(|| Ok(open(&mut *unsafe { handle(consumer) }?.lock()?)?.rewind()?))
}

/// Gives up the records before `seq` that it has not read, such as those of a hole.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn oplog_consumer_skip_to(
    consumer: *const OplogConsumer,
    seq: u64,
) -> *mut OplogError {
    guarded(|| Ok(open(&mut *unsafe { handle(consumer) }?.lock()?)?.skip_to(seq)?))
}

/// Ends its reading, and frees the name for another handle. What it has read can still be acknowledged.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn oplog_consumer_close(consumer: *const OplogConsumer) -> *mut OplogError {
    guarded(|| {
        let mut consumer = unsafe { handle(consumer) }?.lock()?;
        open(&mut consumer)?;
        *consumer = None;
        Ok(())
    })
}

/// Frees the handle, which closes it once its futures are freed too. The consumer stays in the spool.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn oplog_consumer_free(consumer: *mut OplogConsumer) {
    unsafe { free(consumer) }
}
