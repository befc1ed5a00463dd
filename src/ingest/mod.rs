//! Takes events off the request path: fixed shards, batched durable commits, and delivery.
//!
//! Events keep their order within one shard of one instance, and no further. A tenant always has
//! the same shard.
//!
//! ```
//! use oplog_spool::ingest::{Delivery, Ingest, IngestOptions};
//!
//! # let dir = tempfile::tempdir()?;
//! let ingest = IngestOptions::new().open_with_sink(&dir, |delivery: &Delivery| {
//!     for event in delivery.events {
//!         println!("{} has {} bytes", delivery.key(event), event.body.len());
//!     }
//!     Ok(())
//! })?;
//!
//! let receipt = ingest.submit("acme", b"alice signed in")?;
//! let durable = receipt.wait()?; // or `receipt.await?`
//! assert_eq!(durable.seq, 1);
//!
//! assert!(ingest.wait_delivered(std::time::Duration::from_secs(60)));
//! let report = ingest.shutdown(Ingest::DEFAULT_BUDGET);
//! assert_eq!(report.shutdown_pending, 0);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod async_sink;
mod dead_letters;
mod delivery;
mod directory;
mod event;
mod holdings;
mod instance;
mod options;
pub(crate) mod provenance;
mod queue;
mod receipt;
pub(crate) mod repair;
mod resubmission;
mod shard;
mod sink;
pub(crate) mod state;
mod stats;

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;
use std::{fmt, thread};

use bson::DateTime;
use parking_lot::Mutex;
use prometheus::Registry;

use self::async_sink::Bridge;
pub use self::async_sink::{AsyncSink, SinkTask};
pub use self::dead_letters::DeadLetter;
use self::delivery::Deliverer;
use self::directory::OpenShard;
pub use self::event::{Event, NewEvent, StoredEvent};
pub use self::instance::InstanceId;
pub use self::options::IngestOptions;
use self::queue::Queue;
pub use self::receipt::{Durable, Receipt, RejectReason, Rejected, Unconfirmed};
use self::shard::Shard;
pub use self::sink::{Delivery, EventError, Hole, Sink};
pub use self::stats::{Rejections, ShardStats};
use crate::concurrency::Deadline;
use crate::delivery::Reserve;
use crate::disk::{Lock, Process};
use crate::format::manifest;
use crate::metrics::Registration;
use crate::{Error, Result};

/// An open ingest directory. Clones are handles to the same one, and dropping the last shuts it
/// down with [`Ingest::DEFAULT_BUDGET`].
#[derive(Clone)]
pub struct Ingest(Arc<Inner>);

struct Inner {
    instance: InstanceId,
    shards: Vec<Arc<Shard>>,
    max_event_bytes: usize,
    lock: Mutex<Option<Lock>>,
    registrations: Mutex<Vec<Registration>>,
    opener: Process,
}

/// How a shutdown ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Shutdown {
    /// The events whose receipts ended as not written or unknown.
    pub shutdown_pending: usize,
    /// The shards whose disk had not answered in time. They close when it does.
    pub unclosed_shards: usize,
    /// The calls to the sink that had not returned. No other begins, and the next run delivers
    /// their events again. In this process, it waits for them first.
    pub running_deliveries: usize,
}

impl IngestOptions {
    /// Opens `dir` with no sink. Events stay in the spools until a later run has one.
    pub fn open(&self, dir: impl AsRef<Path>) -> Result<Ingest> {
        Ingest::start(self, dir.as_ref(), || None)
    }

    /// Opens `dir`, and delivers its events to `sink`, starting with those of earlier runs.
    ///
    /// # Errors
    ///
    /// [`Error::CannotResume`] for another shard count, or a shard that is missing or holds what is
    /// not its own; [`Error::InvalidShardCount`]; and those of [`Options::open`](crate::Options::open).
    pub fn open_with_sink(&self, dir: impl AsRef<Path>, sink: impl Sink) -> Result<Ingest> {
        let sink: Arc<dyn Sink> = Arc::new(sink);
        Ingest::start(self, dir.as_ref(), || Some(sink.clone()))
    }

    /// Like [`IngestOptions::open_with_sink`], for a sink whose calls run on your async runtime.
    /// `spawn` is called here, once for each shard, and must start the task that it is given, as
    /// `tokio::spawn` does. Its result is dropped, so detach the task if that would cancel it.
    pub fn open_with_async_sink<T>(
        &self,
        dir: impl AsRef<Path>,
        sink: impl AsyncSink,
        mut spawn: impl FnMut(SinkTask) -> T,
    ) -> Result<Ingest> {
        let sink = Arc::new(sink);
        Ingest::start(self, dir.as_ref(), || {
            let (bridge, task) = Bridge::new(sink.clone());
            spawn(task);
            Some(Arc::new(bridge))
        })
    }
}

impl Ingest {
    /// The usual time to allow a shutdown: 20 seconds.
    pub const DEFAULT_BUDGET: Duration = Duration::from_secs(20);

    /// Opens `dir` with the default [`IngestOptions`] and no sink, creating it if it is absent.
    pub fn open(dir: impl AsRef<Path>) -> Result<Ingest> {
        IngestOptions::new().open(dir)
    }

    fn start(
        options: &IngestOptions,
        dir: &Path,
        mut next_sink: impl FnMut() -> Option<Arc<dyn Sink>>,
    ) -> Result<Ingest> {
        let directory = directory::open(options, dir)?;
        let spool_options = options.shard_options(false);
        let opened_dir = spool_options.open_dir(dir)?;
        let reserve = Arc::new(Reserve::new(
            opened_dir.clone(),
            "reserve".into(),
            directory.shards.len(),
            spool_options.segment_limit(),
        ));
        let mut inner = Inner {
            instance: directory.instance,
            shards: Vec::new(),
            max_event_bytes: options.put_bytes().saturating_sub(event::OVERHEAD),
            lock: Mutex::new(Some(directory.lock)),
            registrations: Mutex::default(),
            opener: Process::current(),
        };
        let failed = |cause| Error::Io {
            action: "start a thread for",
            path: dir.into(),
            cause,
        };
        for OpenShard {
            spool,
            state: state_file,
            provenance,
        } in directory.shards
        {
            let (number, state) = (provenance.shard, state_file.state().clone());
            let shard = Arc::new(Shard::new(
                opened_dir.clone(),
                inner.instance,
                number,
                spool,
                state_file,
                reserve.clone(),
                options,
            ));
            let worker = shard.clone();
            spawn("ingest", &shard, move || worker.run_worker()).map_err(failed)?;
            inner.shards.push(shard.clone());
            if let Some(sink) = next_sink() {
                let deliverer = Deliverer::new(
                    shard.clone(),
                    sink,
                    &state,
                    provenance,
                    options.batch_events,
                );
                spawn("deliver", &shard, || deliverer.run()).map_err(failed)?;
            }
        }
        Ok(Ingest(Arc::new(inner)))
    }

    /// The ID in the keys of the events that this run takes.
    pub fn instance(&self) -> InstanceId {
        self.0.instance
    }

    /// A tenant's shard: the 32-bit FNV-1a hash of its ID's UTF-8 bytes, modulo the shard count.
    pub fn shard_of(&self, tenant_id: &str) -> u32 {
        manifest::shard_of(tenant_id, self.0.shards.len() as u32)
    }

    /// The most bytes that a tenant ID and a body may have together.
    pub fn max_event_bytes(&self) -> usize {
        self.0.max_event_bytes
    }

    /// Queues an event in memory, and returns at once.
    ///
    /// # Errors
    ///
    /// [`Rejected`], with the event, if its shard's queue is full, it is too large, or a shutdown
    /// has begun.
    pub fn submit(&self, tenant_id: &str, body: &[u8]) -> Result<Receipt, Rejected> {
        self.submit_timeout(tenant_id, body, Duration::ZERO)
    }

    /// Like [`Ingest::submit`], but blocks for up to `timeout` while the queue is full.
    pub fn submit_timeout(
        &self,
        tenant_id: &str,
        body: &[u8],
        timeout: Duration,
    ) -> Result<Receipt, Rejected> {
        let idempotency_key = None;
        self.queue_events(
            tenant_id,
            &[NewEvent {
                body,
                idempotency_key,
            }],
            timeout,
        )
    }

    /// Like [`Ingest::submit`], for events that are stored all or none, under consecutive numbers. The
    /// receipt has the first one's number, and an error hands back only the first one.
    ///
    /// # Errors
    ///
    /// Also [`RejectReason::TooLarge`] for more events or bytes than a shard's queue holds, and
    /// [`RejectReason::EmptyBatch`].
    pub fn submit_batch(
        &self,
        tenant_id: &str,
        events: &[NewEvent<'_>],
    ) -> Result<Receipt, Rejected> {
        self.queue_events(tenant_id, events, Duration::ZERO)
    }

    #[inline]
    fn queue_events(
        &self,
        tenant_id: &str,
        events: &[NewEvent<'_>],
        timeout: Duration,
    ) -> Result<Receipt, Rejected> {
        let Some(&NewEvent { body, .. }) = events.first() else {
            let (reason, event) = (RejectReason::EmptyBatch, Event::new(tenant_id, &[]));
            return Err(Rejected { reason, event });
        };
        if !self.0.opener.is_current() {
            let (reason, event) = (RejectReason::Forked, Event::new(tenant_id, body));
            return Err(Rejected { reason, event });
        }
        let hash = manifest::hash_of(tenant_id);
        let shard = &self.0.shards[hash as usize % self.0.shards.len()];
        let push = || {
            let now = DateTime::now();
            shard.queue.lock().push(now, (tenant_id, hash), events)
        };
        let is_final = |pushed: &Result<_, RejectReason>| {
            !pushed.as_ref().is_err_and(|reason| reason.is_retryable())
        };
        let mut pushed = push();
        if !is_final(&pushed) && !timeout.is_zero() {
            let retry = || Some(push()).filter(is_final);
            pushed = shard
                .room
                .wait(Deadline::after(timeout), retry)
                .unwrap_or(pushed);
        }
        pushed.map_err(|reason| {
            shard.queue.lock().stats.rejections.count(reason, events.len());
            tracing::debug!(instance = %shard.instance, shard = shard.number, ?reason, "rejected an event");
            Rejected { reason, event: Event::new(tenant_id, body) }
        })
    }

    /// Has each shard ask the sink for [`Sink::last_confirmed`] before its next delivery, or soon if
    /// it is idle. Call it when the sink may have lost events, as after a reconnection.
    pub fn ask_sink_again(&self) {
        for shard in &self.0.shards {
            shard.must_ask_sink.store(true, SeqCst);
        }
    }

    /// Each shard's figures, in order.
    pub fn stats(&self) -> Vec<ShardStats> {
        self.0.shards.iter().map(|shard| shard.stats()).collect()
    }

    /// Adds the `ingest_*` series to `registry`, by instance and shard. They stay through a
    /// shutdown, until the last handle is dropped. `docs/metrics.md` lists them.
    pub fn register_metrics(&self, registry: &Registry) -> Result<()> {
        self.0.opener.check_current()?;
        let shards = self.0.shards.clone();
        let sample = move || {
            shards
                .iter()
                .flat_map(|shard| shard.stats().samples(shard.instance))
                .collect()
        };
        let registration = Registration::new(registry, sample)?;
        self.0.registrations.lock().push(registration);
        Ok(())
    }

    /// Blocks until no event is queued, resubmitted or awaits the sink, and says whether that came before
    /// `timeout` and before a shutdown. Stop submitting first.
    #[must_use]
    pub fn wait_delivered(&self, timeout: Duration) -> bool {
        let deadline = Deadline::after(timeout);
        let mut shards = self.0.shards.iter();
        self.0.opener.is_current() && shards.all(|shard| shard.wait_delivered(deadline))
    }

    /// Closes the entrance, writes and syncs the queues, and closes the files, within `budget`.
    ///
    /// Writing stops with a tenth of the budget left. It never waits for the sink: what that has
    /// not confirmed is delivered by the next run, unless [`Ingest::wait_delivered`] comes first.
    /// When it returns, every receipt is resolved. In a forked child it does nothing, and reports
    /// every shard as unclosed.
    pub fn shutdown(&self, budget: Duration) -> Shutdown {
        self.0.shutdown(budget)
    }
}

impl Inner {
    fn shutdown(&self, budget: Duration) -> Shutdown {
        if !self.opener.is_current() {
            return Shutdown {
                shutdown_pending: 0,
                unclosed_shards: self.shards.len(),
                running_deliveries: 0,
            };
        }
        // The last hundredth is for resolving receipts and returning.
        let deadlines = [budget - budget / 10, budget - budget / 100].map(Deadline::after);
        self.shards.iter().for_each(|shard| shard.close_entrance());
        for (deadline, give_up) in deadlines.into_iter().zip([Queue::stop, Queue::abandon]) {
            for shard in &self.shards {
                shard
                    .shutdown
                    .wait(deadline, || shard.is_closed().then_some(()));
            }
            self.shards
                .iter()
                .for_each(|shard| shard.update_phase(give_up));
        }
        let report = Shutdown {
            shutdown_pending: self
                .shards
                .iter()
                .map(|shard| shard.stats().shutdown_pending)
                .sum(),
            unclosed_shards: self
                .shards
                .iter()
                .filter(|shard| !shard.is_closed())
                .count(),
            running_deliveries: self
                .shards
                .iter()
                .filter(|shard| shard.queue.lock().in_sink_since.is_some())
                .count(),
        };
        if self.lock.lock().take().is_some() {
            self.shards.iter().for_each(|shard| shard.log_pending());
            let Shutdown {
                shutdown_pending,
                unclosed_shards,
                running_deliveries,
            } = report;
            tracing::info!(instance = %self.instance, shutdown_pending, unclosed_shards, running_deliveries, "shut down");
        }
        report
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        if !self.opener.is_current() {
            // The registry's lock may have been held at the fork.
            std::mem::forget(std::mem::take(self.registrations.get_mut()));
        } else if self.lock.get_mut().is_some() {
            self.shutdown(Ingest::DEFAULT_BUDGET);
        }
    }
}

impl fmt::Debug for Ingest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Ingest").field(&self.instance()).finish()
    }
}

/// Starts a thread whose log lines carry the instance and the shard.
fn spawn(role: &str, shard: &Shard, run: impl FnOnce() + Send + 'static) -> std::io::Result<()> {
    let span = tracing::error_span!("ingest", instance = %shard.instance, shard = shard.number);
    let builder = thread::Builder::new().name(format!("{role}-{}", shard.number));
    builder.spawn(move || span.in_scope(run)).map(drop)
}
