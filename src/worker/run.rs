//! Calling the handler, on threads or in one task.

use std::future::poll_fn;
use std::panic::AssertUnwindSafe;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::task::Poll;
use std::{iter, thread};

use event_listener::Listener;
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use tracing::{Instrument, Span};

use super::scheduler::Failure;
use super::settings::Settings;
use super::shared::Shared;
use super::upkeep::Upkeep;
use crate::delivery::{catch_panic, describe_panic, find_cause};
use crate::error::Context;
use crate::{BoxError, Error, OwnedRecord, Record, Result};

/// The attempts that one poll of `run_async` finishes before it lets other tasks run.
const ATTEMPTS_PER_POLL: usize = 128;

/// A handler's error that no retry can cure. Its record becomes a dead letter at once, whether or not
/// [`Worker::max_attempts`](crate::Worker::max_attempts) is set.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct PermanentError(#[source] PermanentCause);

/// A wrapper such as `anyhow::Error` hides the type of the error in it, but not that error's source.
#[derive(Debug, thiserror::Error)]
#[error(transparent)]
struct PermanentCause(BoxError);

impl PermanentError {
    /// The message of `cause` becomes the dead letter's reason.
    pub fn new(cause: impl Into<BoxError>) -> PermanentError {
        PermanentError(PermanentCause(cause.into()))
    }
}

#[cold]
fn describe_failure(error: BoxError) -> Failure {
    let mut message = error.to_string();
    for cause in iter::successors(error.source(), |cause| cause.source()) {
        let text = cause.to_string();
        if !message.contains(&text) {
            message = format!("{message}: {text}");
        }
    }
    let is_permanent = find_cause::<PermanentCause>(&error).is_some();
    Failure {
        message,
        is_permanent,
    }
}

/// A started run. Dropping it, as with its future, stops the worker and cancels the running attempts.
struct Run<'a> {
    shared: &'a Shared,
    span: Span,
}

impl Run<'_> {
    /// Returns `None` if a shutdown came first.
    fn start(shared: &Arc<Shared>, settings: Settings) -> Result<Option<Run<'_>>> {
        shared.opener.check_current()?;
        let reject = |reason| Error::InvalidConsumer {
            name: shared.name.clone(),
            reason,
        };
        settings.validate().map_err(reject)?;
        let mut scheduler = shared.scheduler.lock();
        if shared.has_started.swap(true, SeqCst) {
            return Err(reject(
                "a worker runs only once; create another with Spool::worker",
            ));
        }
        if scheduler.is_stopping {
            return Ok(None);
        }
        scheduler.settings = settings;
        if settings.is_synced_only {
            scheduler.source.restrict_to_synced();
        }
        drop(scheduler);

        let span = tracing::error_span!("worker", worker = ?shared.name);
        let (upkeep_shared, upkeep_span) = (shared.clone(), span.clone());
        let spawned = thread::Builder::new()
            .name("worker-upkeep".into())
            .spawn(move || {
                upkeep_span.in_scope(|| Upkeep::new(&upkeep_shared).run());
                upkeep_shared.end_run();
            });
        let run = Run { shared, span };
        spawned
            .context("start a thread for", shared.spool.dir())
            .inspect_err(|_| shared.end_run())?;
        Ok(Some(run))
    }

    fn take_result(&self) -> Result<()> {
        self.shared
            .scheduler
            .lock()
            .fatal_error
            .take()
            .map_or(Ok(()), Err)
    }
}

impl Drop for Run<'_> {
    fn drop(&mut self) {
        let mut scheduler = self.shared.scheduler.lock();
        scheduler.cancel_attempts();
        scheduler.stop();
    }
}

pub(super) fn run_on_threads(
    shared: &Arc<Shared>,
    settings: Settings,
    handler: impl Fn(Record<'_>) -> Result<(), BoxError> + Sync,
) -> Result<()> {
    let Some(run) = Run::start(shared, settings)? else {
        return Ok(());
    };
    let run_handlers = || run.span.in_scope(|| run_handlers(shared, &handler));
    thread::scope(|scope| {
        for _ in 1..settings.concurrency {
            let spawned = thread::Builder::new()
                .name("worker".into())
                .spawn_scoped(scope, run_handlers);
            let spawned = spawned.context("start a thread for", shared.spool.dir());
            if shared.scheduler.lock().stop_on_error(spawned).is_none() {
                break;
            }
        }
        run_handlers();
    });
    shared.progress.wait_until(|| shared.has_ended());
    run.take_result()
}

/// One thread's loop, which ends when the worker stops.
fn run_handlers(shared: &Shared, handler: impl Fn(Record<'_>) -> Result<(), BoxError>) {
    let mut listener = None;
    let mut scheduler = shared.scheduler.lock();
    loop {
        if let Some(job) = scheduler.start_attempt() {
            let has_capacity = scheduler.has_capacity();
            drop(scheduler);
            // Dropping a listener passes its notification on.
            listener = None;
            if has_capacity {
                shared.notifier.threads.notify(1);
            }
            let outcome = catch_panic("handler", || handler(job.record.as_record()));
            let outcome = outcome.flatten().map_err(describe_failure);
            scheduler = shared.scheduler.lock();
            scheduler.finish_attempt(job, outcome);
        } else if scheduler.is_stopping {
            return;
        } else if let Some(listener) = listener.take() {
            drop(scheduler);
            shared.progress.notify();
            Listener::wait(listener);
            scheduler = shared.scheduler.lock();
        } else {
            // A put takes no lock of the worker's, so the check is repeated with a listener.
            listener = Some(shared.notifier.threads.listen());
        }
    }
}

pub(super) async fn run_in_task<E, F>(
    shared: &Arc<Shared>,
    settings: Settings,
    mut handler: impl FnMut(OwnedRecord) -> F,
) -> Result<()>
where
    E: Into<BoxError>,
    F: Future<Output = Result<(), E>>,
{
    let Some(run) = Run::start(shared, settings)? else {
        return Ok(());
    };
    // Declared after `run`, so that the handlers are dropped before their attempts are cancelled.
    let mut attempts = FuturesUnordered::new();
    let (mut started, mut finished) = (Vec::new(), Vec::new());
    let mut spare_box: Option<Pin<Box<_>>> = None;
    let run_attempts = poll_fn(|context| {
        shared.notifier.task.register(context.waker());
        let mut attempt_count = 0;
        loop {
            let mut scheduler = shared.scheduler.lock();
            for (job, outcome) in finished.drain(..) {
                scheduler.finish_attempt(job, outcome);
                attempt_count += 1;
            }
            if attempt_count >= ATTEMPTS_PER_POLL {
                context.waker().wake_by_ref();
                return Poll::Pending;
            }
            started.extend(iter::from_fn(|| scheduler.start_attempt()));
            drop(scheduler);

            for job in started.drain(..) {
                let called = catch_panic("handler", || handler(job.record.clone()));
                let future = async { (job, await_handler(called).await.map_err(describe_failure)) };
                // A handler that does not wait needs no allocation, and no entry in `attempts`.
                let mut attempt = match spare_box.take() {
                    Some(mut attempt) => {
                        Pin::set(&mut attempt, future);
                        attempt
                    }
                    None => Box::pin(future),
                };
                match attempt.poll_unpin(context) {
                    Poll::Ready(output) => {
                        finished.push(output);
                        spare_box = Some(attempt);
                    }
                    Poll::Pending => attempts.push(attempt),
                }
            }
            while !attempts.is_empty()
                && let Poll::Ready(Some(output)) = attempts.poll_next_unpin(context)
            {
                finished.push(output);
            }
            if finished.is_empty() {
                shared.progress.notify();
                return if shared.has_ended() {
                    Poll::Ready(())
                } else {
                    Poll::Pending
                };
            }
        }
    });
    run_attempts.instrument(run.span.clone()).await;
    run.take_result()
}

async fn await_handler<E: Into<BoxError>>(
    started: Result<impl Future<Output = Result<(), E>>, BoxError>,
) -> Result<(), BoxError> {
    match AssertUnwindSafe(started?).catch_unwind().await {
        Ok(outcome) => outcome.map_err(Into::into),
        Err(payload) => Err(describe_panic("handler", &*payload)),
    }
}
