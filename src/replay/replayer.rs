//! The public replayer, and the thread on which its applier runs.

use std::fmt;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use tokio_util::sync::CancellationToken;

use super::applier::Applier;
use super::batcher::EventBatch;
use super::inventory::Inventory;
use super::options::ReplayOptions;
use super::pipeline::Pipeline;
use super::progress::Monitor;
use super::target::Target;
use crate::error::Error;
use crate::log::batch::{Batch, Record};
use crate::mongo::workers::propagate_panic;
use crate::oplog::position::{EntryId, Position};
use crate::target::checkpoint::ApplyMode;
use crate::target::error::{ReplayError, Result};

/// Entries that arrive slowly wait this long for others, to share a transaction on the target.
const FLUSH_INTERVAL: Duration = Duration::from_millis(50);

/// Applies oplog entries, from any source, to a [`Target`].
///
/// Push the entries in order. Those that an earlier run applied are skipped, so the source may
/// start anywhere up to the one that [`Position`] says is needed. Entries are applied in the
/// background, and are known to be on the target only once [`Replayer::flush`] or
/// [`Replayer::finish`] returns, or the [`Monitor`] shows it. A drop abandons the rest.
pub struct Replayer {
    pipeline: Pipeline,
    /// The target's mode when the replayer started.
    pub(crate) initial_mode: ApplyMode,
    /// `None` if the target may have the source's collection UUIDs.
    inventory: Option<Arc<Inventory>>,
    monitor: Monitor,
    /// `None` once it has stopped.
    worker: Option<Worker>,
}

/// How a replay ended.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Finished {
    /// What the target has.
    pub position: Position,
    /// The TTLs that stay disarmed, or that [`Replayer::finish_and_arm_ttls`] has armed.
    pub ttls: usize,
    /// The first entry of each source transaction that had not ended, and so was not applied.
    pub open_transactions: Vec<EntryId>,
}

struct Worker {
    jobs: SyncSender<Job>,
    acknowledgements: Receiver<()>,
    thread: JoinHandle<Result<usize>>,
    cancellation: CancellationToken,
}

enum Job {
    Apply(EventBatch),
    /// It is acknowledged once every earlier job is done.
    Flush,
    Finish {
        arms_ttls: bool,
    },
}

impl ReplayOptions {
    /// Starts a replay of `source`, from the position that is stored for it on the target. Any other
    /// replayer of that source stops at its next commit.
    ///
    /// For a spool, prefer [`ReplayOptions::start_spool`], or call [`ReplayOptions::check_spool`]
    /// first. Otherwise a fault is detected only at the entry that shows it, if at all.
    ///
    /// `source` is any name that stands for one oplog. For a spool, use its
    /// [`id`](crate::Spool::id), as the `replay` command does.
    ///
    /// # Errors
    ///
    /// [`ReplayError::CannotResume`] if the position was reached with another filter.
    pub fn start(&self, mut target: Target, source: &str) -> Result<Replayer> {
        let inventory = self.may_target_be_source().then(|| target.get_inventory());
        let inventory = inventory.transpose()?;
        let applier = Applier::start(self.take_over(target, source)?, self)?;
        let (state, catalog) = (&applier.state, &applier.state.catalog);
        let routes = (state.mode() == ApplyMode::InitialSync).then(|| catalog.build_uuid_map());
        Ok(Replayer {
            pipeline: Pipeline::new(catalog.mapper.clone(), routes, state.position()),
            initial_mode: state.mode(),
            inventory,
            monitor: applier.monitor.clone(),
            worker: Some(Worker::spawn(applier)?),
        })
    }
}

impl Worker {
    fn spawn(mut applier: Applier) -> Result<Worker> {
        // No batch waits in the channel: one is applied while the caller fills the next.
        let (jobs, job_receiver) = mpsc::sync_channel(0);
        let (acknowledger, acknowledgements) = mpsc::sync_channel(1);
        let cancellation = applier.cancellation.clone();
        let thread = thread::Builder::new()
            .name("spool-replay".into())
            .spawn(move || {
                for job in job_receiver {
                    match job {
                        Job::Apply(batch) => applier.apply_batch(&batch)?,
                        Job::Flush => _ = acknowledger.send(()),
                        Job::Finish { arms_ttls } => return applier.finish(arms_ttls),
                    }
                }
                Err(ReplayError::Stopped)
            });
        Ok(Worker {
            jobs,
            acknowledgements,
            thread: thread.map_err(|it| Error::mongo(format!("cannot start a thread: {it}")))?,
            cancellation,
        })
    }
}

impl Replayer {
    /// Takes the next entry. It blocks while the target is a whole batch behind.
    ///
    /// # Errors
    ///
    /// Any error stops the replayer, and may concern an earlier entry.
    pub fn push(&mut self, entry: &[u8]) -> Result<()> {
        self.push_entry(entry, None)
    }

    /// Like [`Replayer::push`], for a spool's record. Its number goes into the position, and a gap
    /// in the numbers is rejected.
    pub fn push_record(&mut self, record: Record<'_>) -> Result<()> {
        self.push_entry(record.bytes(), Some(record.seq()))
    }

    fn push_entry(&mut self, entry: &[u8], seq: Option<u64>) -> Result<()> {
        if self.worker.is_none() {
            return Err(ReplayError::Stopped);
        }
        let result = match (self.pipeline.push_entry(entry, seq), &self.inventory) {
            (Ok(events), Some(known)) => events
                .iter()
                .try_for_each(|it| known.check_uuid(it.source_uuid)),
            (Ok(_), None) => Ok(()),
            // Every entry before an invalid one is applied.
            (Err(error), _) => self.flush().and(Err(error)),
        };
        if result.is_err() {
            self.stop_worker();
        } else if self.pipeline.batcher.is_full() {
            self.send_batch()?;
        }
        result
    }

    /// Pushes each batch that `read_batch` returns until `None`, and then flushes. `read_batch` gets
    /// the target's position, and returns an empty batch whenever the spool has nothing more yet.
    /// `admit_record` may wait before each record, and returns `false` to end there.
    pub(crate) fn push_batches<E: From<ReplayError>>(
        &mut self,
        mut read_batch: impl FnMut(Position) -> Result<Option<Batch>, E>,
        mut admit_record: impl FnMut(&mut Replayer, Record<'_>) -> Result<bool>,
    ) -> Result<Position, E> {
        let mut flushed_at = Instant::now();
        loop {
            let batch = match read_batch(self.monitor.progress().position) {
                Ok(Some(batch)) => batch,
                end => {
                    let position = self.flush()?;
                    return end.map(|_| position);
                }
            };
            for record in &batch {
                if !admit_record(self, record)? {
                    return Ok(self.flush()?);
                }
                self.push_record(record)?;
            }
            if batch.is_empty() && flushed_at.elapsed() >= FLUSH_INTERVAL {
                self.flush()?;
                flushed_at = Instant::now();
            }
        }
    }

    /// Returns once a majority of the target has every entry so far, apart from the transactions
    /// that are still open. Call it whenever the source has nothing more for now.
    pub fn flush(&mut self) -> Result<Position> {
        self.send_batch()?;
        self.send_job(Job::Flush)?;
        match self
            .worker
            .as_ref()
            .map(|worker| worker.acknowledgements.recv())
        {
            Some(Ok(())) => Ok(self.monitor.progress().position),
            _ => Err(self.stop_worker()),
        }
    }

    /// Flushes, and ends the replay. The target's TTLs stay disarmed, so that a later run can resume.
    ///
    /// # Errors
    ///
    /// [`ReplayError::NotConsistent`] if the entries have not reached the end of the copy.
    pub fn finish(self) -> Result<Finished> {
        self.finish_worker(false)
    }

    /// Like [`Replayer::finish`], and then gives the target's TTLs the source's settings. Do this
    /// when the target is about to be used.
    pub fn finish_and_arm_ttls(self) -> Result<Finished> {
        self.finish_worker(true)
    }

    /// A handle to its progress, for other threads.
    pub fn monitor(&self) -> Monitor {
        self.monitor.clone()
    }

    fn finish_worker(mut self, arms_ttls: bool) -> Result<Finished> {
        self.send_batch()?;
        self.send_job(Job::Finish { arms_ttls })?;
        let worker = self.worker.take().ok_or(ReplayError::Stopped)?;
        Ok(Finished {
            ttls: propagate_panic(worker.thread.join())?,
            position: self.monitor.progress().position,
            open_transactions: self.pipeline.list_open_transactions(),
        })
    }

    fn send_batch(&mut self) -> Result<()> {
        match self.pipeline.batcher.take_batch() {
            Some(batch) => self.send_job(Job::Apply(batch)),
            None => Ok(()),
        }
    }

    fn send_job(&mut self, job: Job) -> Result<()> {
        match self.worker.as_ref().map(|worker| worker.jobs.send(job)) {
            Some(Ok(())) => Ok(()),
            _ => Err(self.stop_worker()),
        }
    }

    /// Waits for the worker to end, and returns why it did.
    fn stop_worker(&mut self) -> ReplayError {
        let Some(worker) = self.worker.take() else {
            return ReplayError::Stopped;
        };
        worker.cancellation.cancel();
        drop(worker.jobs);
        propagate_panic(worker.thread.join())
            .err()
            .unwrap_or(ReplayError::Stopped)
    }
}

impl Drop for Replayer {
    fn drop(&mut self) {
        if !thread::panicking() {
            self.stop_worker();
        }
    }
}

impl fmt::Debug for Replayer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Replayer")
            .field(&self.monitor.progress())
            .finish()
    }
}
