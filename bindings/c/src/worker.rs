//! A worker whose handler is a C function.

use std::ffi::c_char;
use std::time::Duration;

use oplog_spool::{BoxError, PermanentError, Worker};

use crate::batch::OplogRecord;
use crate::error::{OplogError, guarded};
use crate::pointers::{c_string, free, handle, into_handle, output, utf8};
use crate::sink::OplogReply;
use crate::spool::OplogSpool;

/// A named consumer that calls a handler for each record, with retries and dead letters.
pub struct OplogWorker(pub(crate) Worker);

/// How a worker runs. Zero is the default for every field.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct OplogWorkerOptions {
    /// A record becomes a dead letter after this many failed attempts. By default there is no limit.
    pub max_attempts: u32,
    /// How many records are in progress at once, up to 1,024. The default is 1, which keeps their order.
    pub concurrency: u32,
    /// The delay after a record's first failure, which doubles with each further one. The default is 100.
    pub initial_backoff_ms: u64,
    /// The longest delay. The default is a minute.
    pub max_backoff_ms: u64,
    /// It sees only records whose numbers no power loss can give out again.
    pub synced_only: bool,
}

impl OplogWorkerOptions {
    fn apply_to(self, mut worker: Worker) -> Worker {
        if self.max_attempts > 0 {
            worker = worker.max_attempts(self.max_attempts);
        }
        if self.synced_only {
            worker = worker.synced_only();
        }
        let get_delay = |milliseconds, default| match milliseconds {
            0 => default,
            _ => Duration::from_millis(milliseconds),
        };
        worker
            .concurrency(self.concurrency.max(1) as usize)
            .backoff(
                get_delay(self.initial_backoff_ms, Worker::DEFAULT_INITIAL_DELAY),
                get_delay(self.max_backoff_ms, Worker::DEFAULT_MAX_DELAY),
            )
    }
}

/// What a worker's shutdown has left.
#[repr(C)]
pub struct OplogWorkerReport {
    /// Handlers that had not returned at the timeout.
    pub running_handlers: usize,
    /// Records that are left for the next run.
    pub unfinished_records: u64,
}

/// Gives the worker of the consumer `name`, which is created if there is none. `options` may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn oplog_spool_worker(
    spool: *const OplogSpool,
    name: *const c_char,
    options: *const OplogWorkerOptions,
    worker: *mut *mut OplogWorker,
) -> *mut OplogError {
    guarded(|| {
        let (spool, name, options, out) = unsafe {
            (
                handle(spool)?,
                c_string(name)?,
                options.as_ref(),
                output(worker)?,
            )
        };
        let worker = spool.0.worker(utf8(name, "the worker's name")?)?;
        let worker = options.copied().unwrap_or_default().apply_to(worker);
        out.write(into_handle(OplogWorker(worker)));
        Ok(())
    })
}

/// Calls `handler` for each record, on this thread and `concurrency - 1` others, until the spool is
/// closed or the worker is shut down. A worker runs only once. The record is valid only during the call.
/// The handler reports a failure with `oplog_reply_fail`, where `is_final` sets the record aside at once.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn oplog_worker_run(
    worker: *const OplogWorker,
    handler: Option<
        unsafe extern "C" fn(context: usize, record: *const OplogRecord, reply: *mut OplogReply),
    >,
    context: usize,
) -> *mut OplogError {
    guarded(|| {
        let handler = handler.ok_or_else(|| OplogError::invalid("the handler is NULL"))?;
        Ok(unsafe { handle(worker) }?.0.run(|record| {
            let mut reply = OplogReply::default();
            unsafe { handler(context, &OplogRecord::of(record), &mut reply) };
            match reply.failure {
                None => Ok(()),
                Some(failure) if failure.is_final => {
                    Err(PermanentError::new(failure.message).into())
                }
                Some(failure) => Err(BoxError::from(failure.message)),
            }
        })?)
    })
}

/// Blocks for up to `timeout_ms` until every record is handled or set aside, and says whether that is
/// so. It returns early when the run ends.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn oplog_worker_wait_until_idle(
    worker: *const OplogWorker,
    timeout_ms: u64,
    is_idle: *mut bool,
) -> *mut OplogError {
    guarded(|| {
        let (worker, out) = unsafe { (handle(worker)?, output(is_idle)?) };
        out.write(worker.0.wait_until_idle(Duration::from_millis(timeout_ms)));
        Ok(())
    })
}

/// Starts no more attempts, and blocks for up to `timeout_ms` until the running handlers have returned
/// and their outcomes are stored. Call it before closing the spool.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn oplog_worker_shutdown(
    worker: *const OplogWorker,
    timeout_ms: u64,
    report: *mut OplogWorkerReport,
) -> *mut OplogError {
    guarded(|| {
        let (worker, out) = unsafe { (handle(worker)?, output(report)?) };
        let shutdown = worker.0.shutdown(Duration::from_millis(timeout_ms));
        out.write(OplogWorkerReport {
            running_handlers: shutdown.running_handlers,
            unfinished_records: shutdown.unfinished_records,
        });
        Ok(())
    })
}

/// Frees the handle, once `oplog_worker_run` has returned. Until then it keeps its spool open.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn oplog_worker_free(worker: *mut OplogWorker) {
    unsafe { free(worker) }
}
