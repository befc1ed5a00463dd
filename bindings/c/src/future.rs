//! Calls that wait without taking a thread.

use std::pin::Pin;
use std::ptr;
use std::task::{Context, Poll, Waker};

use oplog_spool::Batch;
use parking_lot::Mutex;

use crate::batch::OplogBatch;
use crate::error::{OplogError, Result, guarded};
use crate::pointers::{free, handle, into_handle, output};
use crate::waker::{OplogWaiter, deadline_after};

pub enum Done {
    Record { shard: u32, seq: u64 },
    Batch(Batch),
}

type Work = Pin<Box<dyn Future<Output = Result<Done>> + Send>>;

/// A call that may have to wait. It does its work only while it is polled or waited for, and gives
/// its result once. Freeing it earlier cancels it.
pub struct OplogFuture(Mutex<Option<Work>>);

/// What a future has come to.
#[repr(C)]
pub struct OplogOutcome {
    /// Whether it has ended. If not, the other fields are zero.
    pub is_ready: bool,
    /// An event's shard.
    pub shard: u32,
    /// A record's or an event's sequence number.
    pub seq: u64,
    /// A read's records, which the caller frees, or else NULL.
    pub batch: *mut OplogBatch,
}

impl OplogFuture {
    pub(crate) fn of(
        work: impl Future<Output = Result<Done>> + Send + 'static,
    ) -> *mut OplogFuture {
        into_handle(OplogFuture(Mutex::new(Some(Box::pin(work)))))
    }

    fn poll(&self, waker: &Waker) -> Result<OplogOutcome> {
        let mut slot = self.0.lock();
        // It is taken out meanwhile, so that one which panics is not polled again.
        let mut work = slot
            .take()
            .ok_or_else(|| OplogError::invalid("the future has ended"))?;
        let (is_ready, shard, seq, batch) =
            match work.as_mut().poll(&mut Context::from_waker(waker))? {
                Poll::Ready(Done::Record { shard, seq }) => (true, shard, seq, ptr::null_mut()),
                Poll::Ready(Done::Batch(batch)) => (true, 0, 0, OplogBatch::of(batch)),
                Poll::Pending => {
                    *slot = Some(work);
                    (false, 0, 0, ptr::null_mut())
                }
            };
        Ok(OplogOutcome {
            is_ready,
            shard,
            seq,
            batch,
        })
    }
}

/// Blocks until the future has ended, or for `timeout_ms` unless that is negative. It returns the
/// error of the future's own call, if that fails.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn oplog_future_wait(
    future: *const OplogFuture,
    timeout_ms: i64,
    outcome: *mut OplogOutcome,
) -> *mut OplogError {
    guarded(|| {
        let (future, out) = unsafe { (handle(future)?, output(outcome)?) };
        let (waiter, deadline) = (OplogWaiter::default(), deadline_after(timeout_ms));
        loop {
            let outcome = future.poll(&waiter.waker(0))?;
            if outcome.is_ready || waiter.take(usize::MAX, deadline).is_empty() {
                out.write(outcome);
                return Ok(());
            }
        }
    })
}

/// The same without blocking. If it has not ended, `waiter` gets `token` once it is worth polling again.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn oplog_future_poll(
    future: *const OplogFuture,
    waiter: *const OplogWaiter,
    token: u64,
    outcome: *mut OplogOutcome,
) -> *mut OplogError {
    guarded(|| {
        let (future, waiter, out) = unsafe { (handle(future)?, handle(waiter)?, output(outcome)?) };
        out.write(future.poll(&waiter.waker(token))?);
        Ok(())
    })
}

/// Frees a future, and cancels it if it has not ended.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn oplog_future_free(future: *mut OplogFuture) {
    unsafe { free(future) }
}
