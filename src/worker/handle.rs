//! The worker's public API.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use prometheus::Registry;

use super::run::{run_in_task, run_on_threads};
use super::settings::{self, Settings};
use super::shared::Shared;
use super::stats::{WorkerShutdown, WorkerStats};
use crate::concurrency::Deadline;
use crate::delivery::Backoff;
use crate::metrics::Registration;
use crate::{BoxError, OwnedRecord, Record, Result, Spool};

/// A named consumer that calls a handler for each record. It acknowledges the record when the handler
/// succeeds, and otherwise retries it with exponential backoff. Made by [`Spool::worker`].
///
/// Delivery is at least once. Clones are handles to the same worker, such as for
/// [`Worker::shutdown`], and each keeps the spool open. `docs/worker.md` is its guide.
///
/// ```
/// # use std::time::Duration;
/// # let dir = tempfile::tempdir()?;
/// let spool = oplog_spool::Spool::open(&dir)?;
/// let worker = spool.worker("mailer")?.max_attempts(5).concurrency(8);
/// spool.put_bytes(b"Welcome, Ada")?;
///
/// let runner = worker.clone();
/// let thread = std::thread::spawn(move || runner.run(|record| send_mail(record.payload())));
/// assert!(worker.wait_until_idle(Duration::from_secs(60)));
/// spool.close()?;
/// thread.join().unwrap()?;
/// # fn send_mail(_: Option<&[u8]>) -> std::io::Result<()> { Ok(()) }
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone)]
pub struct Worker {
    shared: Arc<Shared>,
    settings: Settings,
}

impl Spool {
    /// The worker of the consumer `name`, which is created as by [`Spool::consumer`] if there is none.
    /// The name is in use until the worker has stopped, or its last handle is dropped.
    ///
    /// # Errors
    ///
    /// Those of [`Spool::consumer`]. The first call for a name also needs 80 KiB of free space.
    pub fn worker(&self, name: &str) -> Result<Worker> {
        Ok(Worker {
            shared: Arc::new(Shared::open(self, name)?),
            settings: Settings::default(),
        })
    }
}

impl Worker {
    /// The default `initial_delay` of [`Worker::backoff`]: 100 ms.
    pub const DEFAULT_INITIAL_DELAY: Duration = settings::DEFAULT_INITIAL_DELAY;
    /// Its default `max_delay`: one minute.
    pub const DEFAULT_MAX_DELAY: Duration = settings::DEFAULT_MAX_DELAY;

    /// Makes a record a dead letter after `attempts` failed attempts, counted across restarts. By
    /// default there is no limit.
    ///
    /// An attempt during which the process ends counts only if the record then ends it again, running
    /// alone. So that takes at least two attempts.
    #[must_use]
    pub fn max_attempts(mut self, attempts: u32) -> Worker {
        self.settings.max_attempts = Some(attempts);
        self
    }

    /// Sets how many records are in progress at once, from 1 to 1,024. A record that waits for a retry
    /// is in progress. The default is 1, which keeps the records' order.
    #[must_use]
    pub fn concurrency(mut self, records: usize) -> Worker {
        self.settings.concurrency = records;
        self
    }

    /// Sets the delay after a record's first failure, which doubles with each further one up to
    /// `max_delay`.
    #[must_use]
    pub fn backoff(mut self, initial_delay: Duration, max_delay: Duration) -> Worker {
        self.settings.backoff = Backoff::new(initial_delay, max_delay);
        self
    }

    /// As [`Consumer::synced_only`](crate::Consumer::synced_only). Use it if a record's sequence number
    /// is its idempotency key.
    #[must_use]
    pub fn synced_only(mut self) -> Worker {
        self.settings.is_synced_only = true;
        self
    }

    /// Calls `handler` for each record, on this thread and `concurrency - 1` others. An error or a panic
    /// is a failed attempt. It returns once the spool is closed or the worker is shut down, and the
    /// running handlers have returned.
    ///
    /// # Errors
    ///
    /// [`Error::InvalidConsumer`](crate::Error::InvalidConsumer) for a setting that is out of range, or a
    /// second run. [`Error::Corrupt`](crate::Error::Corrupt) or [`Error::Gap`](crate::Error::Gap) at lost
    /// records, once those before them are finished. Any error of storing an outcome.
    pub fn run<E: Into<BoxError>>(
        &self,
        handler: impl Fn(Record<'_>) -> Result<(), E> + Sync,
    ) -> Result<()> {
        run_on_threads(&self.shared, self.settings, |record| {
            handler(record).map_err(Into::into)
        })
    }

    /// Like [`Worker::run`], on any async runtime. The handlers run concurrently in the calling task.
    /// Dropping the future stops the worker and cancels them, and their attempts do not count.
    pub async fn run_async<E, F>(&self, handler: impl FnMut(OwnedRecord) -> F) -> Result<()>
    where
        E: Into<BoxError>,
        F: Future<Output = Result<(), E>>,
    {
        run_in_task(&self.shared, self.settings, handler).await
    }

    /// Starts no more attempts, and blocks for up to `timeout` until the running handlers have returned
    /// and their outcomes are stored. Call it before closing the spool, or their records come again.
    ///
    /// In async code, pass [`Duration::ZERO`], and then await [`Worker::run_async`] with a timeout.
    pub fn shutdown(&self, timeout: Duration) -> WorkerShutdown {
        let shared = &self.shared;
        if shared.opener.is_current() {
            let mut scheduler = shared.scheduler.lock();
            scheduler.stop();
            let has_started = shared.has_started.load(SeqCst);
            drop(scheduler);
            if !has_started {
                shared.end_run();
            }
            shared.progress.wait(Deadline::after(timeout), || {
                shared.has_ended().then_some(())
            });
        }
        let stats = self.stats();
        WorkerShutdown {
            running_handlers: stats.running_handlers,
            unfinished_records: stats.unfinished_records,
        }
    }

    /// Blocks until every record, including resubmitted ones, is handled or set aside. It returns
    /// `false` if `timeout` or the end of the run comes first.
    #[must_use]
    pub fn wait_until_idle(&self, timeout: Duration) -> bool {
        let shared = &self.shared;
        let check_idle = || {
            let has_ended = shared.has_ended();
            let is_idle = self.stats().unfinished_records == 0
                && shared
                    .dead_letters
                    .read_resubmitted()
                    .is_ok_and(|letters| letters.is_empty());
            (is_idle || has_ended).then_some(is_idle)
        };
        shared.opener.is_current()
            && shared.progress.wait(Deadline::after(timeout), check_idle) == Some(true)
    }

    /// Its name.
    pub fn name(&self) -> &str {
        &self.shared.name
    }

    /// Its figures, also after it has stopped. In a forked child they are all zero.
    pub fn stats(&self) -> WorkerStats {
        if !self.shared.opener.is_current() {
            return WorkerStats::default();
        }
        self.shared.scheduler.lock().get_stats()
    }

    /// Adds the `spool_worker_*` series to `registry`, labelled with `spool_name` and the worker's name,
    /// until it stops. `docs/metrics.md` lists them.
    ///
    /// # Errors
    ///
    /// [`Error::Metrics`](crate::Error::Metrics) if that registry has a worker with the same labels.
    pub fn register_metrics(&self, registry: &Registry, spool_name: &str) -> Result<()> {
        self.shared.opener.check_current()?;
        let (scheduler, spool_name, name) = (
            self.shared.scheduler.clone(),
            spool_name.to_owned(),
            self.name().to_owned(),
        );
        let get_samples = move || scheduler.lock().get_stats().get_samples(&spool_name, &name);
        let mut registrations = self.shared.registrations.lock();
        if !self.shared.has_ended() {
            registrations.push(Registration::new(registry, get_samples)?);
        }
        Ok(())
    }
}

impl fmt::Debug for Worker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut worker = f.debug_struct("Worker");
        worker
            .field("name", &self.name())
            .field("settings", &self.settings);
        worker.finish_non_exhaustive()
    }
}
