//! One shard, and the worker that writes its batches.

use std::fmt::Display;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use bson::Uuid;
use parking_lot::Mutex;

use super::event;
use super::instance::InstanceId;
use super::options::IngestOptions;
use super::provenance::wrong_spool;
use super::queue::{Pending, Phase, Queue, Work};
use super::receipt::Outcome;
use super::state::StateFile;
use super::stats::ShardStats;
use crate::concurrency::{Deadline, Signal, Wakeup};
use crate::delivery::{Backoff, DeadLetterStore, Reserve};
use crate::disk::Dir;
use crate::format::document;
use crate::format::manifest::dead_letters_name;
use crate::format::shard_state::ShardState;
use crate::{Error, Options, Result, Spool};

/// How long a failed write counts against a shard that is given nothing more to write.
const FAILED_WRITE_MEMORY: Duration = Duration::from_secs(5);
/// A flush that takes longer than this costs more than waking its callers does.
const SLOW_FLUSH: Duration = Duration::from_micros(800);

pub(super) struct Shard {
    pub instance: InstanceId,
    pub number: u32,
    pub queue: Mutex<Queue>,
    /// Replaced when the worker reopens it.
    spool: Mutex<Spool>,
    spool_id: Uuid,
    pub reopen_options: Options,
    reserve: Arc<Reserve>,
    pub dead_letters: DeadLetterStore,
    retries_writes: bool,
    /// Whether the sink is to be asked again what it has.
    pub must_ask_sink: AtomicBool,
    /// `None` once the shard is closing, since the file may then be the next run's.
    state: Mutex<Option<StateFile>>,
    pub worker: Arc<Wakeup>,
    /// Notified when the queue shrinks or its phase changes.
    pub room: Signal,
    /// Notified when the phase changes, and when the worker has closed the spool for good.
    pub shutdown: Signal,
    /// Notified when the sink has confirmed events, and when the shard is closed.
    pub confirmed: Signal,
    closed: AtomicBool,
}

impl Shard {
    pub fn new(
        dir: Dir,
        instance: InstanceId,
        number: u32,
        spool: Spool,
        state: StateFile,
        reserve: Arc<Reserve>,
        options: &IngestOptions,
    ) -> Shard {
        let worker = Arc::new(Wakeup::default());
        let reopen_options = options.shard_options(false);
        let dead_letters = DeadLetterStore::new(dir, dead_letters_name(number), &reopen_options);
        Shard {
            dead_letters: dead_letters.with_reserve(reserve.clone()),
            reserve,
            instance,
            number,
            queue: Mutex::new(Queue::new(number, options, worker.clone())),
            spool: Mutex::new(spool),
            reopen_options,
            retries_writes: options.retries_writes,
            must_ask_sink: AtomicBool::new(false),
            spool_id: state.state().spool_id,
            state: Mutex::new(Some(state)),
            worker,
            room: Signal::default(),
            shutdown: Signal::default(),
            confirmed: Signal::default(),
            closed: AtomicBool::new(false),
        }
    }

    pub fn spool(&self) -> Spool {
        self.spool.lock().clone()
    }

    pub fn update_state(&self, change: impl FnOnce(&mut ShardState)) -> Result<()> {
        self.state
            .lock()
            .as_mut()
            .ok_or(Error::Closed)?
            .update(change)
    }

    pub fn stats(&self) -> ShardStats {
        let spool = self.spool().stats();
        let queue = self.queue.lock();
        let next_seq = queue
            .redelivering_seq
            .map_or(spool.read_seq, |seq| seq.min(spool.read_seq));
        let cannot_write = queue
            .write_failed_at
            .is_some_and(|at| at.elapsed() < FAILED_WRITE_MEMORY);
        ShardStats {
            undelivered_events: spool.write_seq + 1 - next_seq,
            last_confirmed_seq: next_seq - 1,
            delivery_time: queue
                .in_sink_since
                .map_or(Duration::ZERO, |at| at.elapsed()),
            cannot_write,
            is_at_cap: cannot_write && queue.stats.is_at_cap,
            is_closing: queue.phase != Phase::Open,
            disk_bytes: spool.disk_bytes,
            sync_failed: spool.sync_failed,
            ..queue.stats.clone()
        }
    }

    pub fn record_error(&self, error: &dyn Display) {
        self.queue.lock().stats.last_error = Some(error.to_string());
    }

    pub fn log_pending(&self) {
        let (instance, shard) = (self.instance, self.number);
        let shutdown_pending = self.queue.lock().stats.shutdown_pending;
        if shutdown_pending > 0 {
            tracing::warn!(%instance, shard, shutdown_pending, "events are not written or unknown");
        }
    }

    pub fn is_closed(&self) -> bool {
        self.closed.load(SeqCst)
    }

    /// Events pass from the queue to the spool, so the two are awaited in that order.
    pub fn wait_delivered(&self, deadline: Deadline) -> bool {
        let written = || (self.stats().queued_events == 0).then_some(());
        let delivered = || {
            // In this order: a letter is removed only after its new event is written.
            let resubmitted = self.dead_letters.read_resubmitted();
            let is_delivered = resubmitted.is_ok_and(|letters| letters.is_empty())
                && self.stats().undelivered_events == 0;
            (is_delivered || self.is_closed()).then_some(is_delivered)
        };
        self.room.wait(deadline, written).is_some()
            && self.confirmed.wait(deadline, delivered) == Some(true)
            // A shutdown also empties the queue, by handing its events back.
            && self.stats().shutdown_pending == 0
    }

    pub fn close_entrance(&self) {
        self.update_phase(|queue| queue.phase = queue.phase.max(Phase::Draining));
    }

    /// Changes the queue for a shutdown, and wakes all that may care.
    pub fn update_phase(&self, change: impl FnOnce(&mut Queue)) {
        change(&mut self.queue.lock());
        self.worker.wake();
        self.room.notify();
        self.shutdown.notify();
    }

    /// Waits before another attempt, and says whether one is still of any use.
    pub fn pause(&self, backoff: &mut Backoff) -> bool {
        let is_over = || {
            let queue = self.queue.lock();
            let is_drained = queue.phase == Phase::Draining && queue.stats.queued_events == 0;
            (is_drained || queue.phase == Phase::Stopped).then_some(())
        };
        self.shutdown
            .wait(backoff.record_failure(), is_over)
            .is_none()
    }

    /// The worker's thread.
    pub fn run_worker(&self) {
        let mut spool = self.spool();
        let mut retry: Option<Backoff> = None;
        loop {
            if spool.stats().sync_failed {
                let Some(reopened) = self.reopen(&spool) else {
                    break;
                };
                spool = reopened;
            }
            // After a failure, one batch at a time: it may fit where several do not.
            let work = self
                .queue
                .lock()
                .next_work(if retry.is_some() { 1 } else { usize::MAX });
            match work {
                Work::Exit => break,
                Work::Wait(deadline) => self.worker.wait(deadline),
                Work::Write(batches) => match self.write(&spool, batches) {
                    Ok(()) => retry = None,
                    Err(_) if !self.retries_writes => retry = Some(Backoff::up_to(Duration::ZERO)),
                    Err(error) => {
                        if retry.is_none() {
                            let ShardStats {
                                failed_batches,
                                queued_events,
                                ..
                            } = self.stats();
                            tracing::warn!(%error, failed_batches, queued_events, "cannot write a batch; it is kept and will be retried");
                        }
                        self.pause(retry.get_or_insert(Backoff::up_to(Duration::from_millis(200))));
                    }
                },
            }
        }
        self.close(&spool);
    }

    fn close(&self, spool: &Spool) {
        // After a failed sync, the next open may find more events than these.
        let (state, stats) = (self.state.lock().take(), spool.stats());
        if let Some(mut state) = state.filter(|_| !stats.sync_failed)
            && let Err(error) = state.update(|state| state.closed_at = Some(stats.write_seq))
        {
            tracing::error!(%error, "cannot store where the shard ends");
        }
        match spool.close() {
            Ok(()) | Err(Error::Closed) => {}
            Err(error) => tracing::error!(%error, "cannot close the shard cleanly"),
        }
        self.dead_letters.close();
        self.closed.store(true, SeqCst);
        self.confirmed.notify();
        self.shutdown.notify();
    }

    /// Writes and syncs batches. After an error they are back in the queue.
    fn write(&self, spool: &Spool, mut batches: Vec<Pending>) -> Result<(), Error> {
        let started = Instant::now();
        // This thread is the spool's only writer, so it knows the numbers in advance.
        let stats = spool.stats();
        let mut next_seq = stats.write_seq + 1;
        let mut first_seqs = Vec::with_capacity(batches.len());
        for batch in &mut batches {
            event::number(&mut batch.events, next_seq);
            first_seqs.push(next_seq);
            next_seq += batch.count as u64;
        }
        let events: Vec<_> = batches
            .iter()
            .flat_map(|batch| document::split(&batch.events))
            .collect();
        let count = events.len();
        let written = self
            .reserve
            .run_shard_write(self.number, stats.disk_bytes, || spool.put_batch(&events));

        let (flush_time, last_batch_id) = (started.elapsed(), first_seqs[first_seqs.len() - 1]);
        let is_durable = written.is_ok();
        let outcome = |(batch, first_seq): (&Pending, u64)| match &written {
            Ok(_) => Outcome::Durable { first_seq },
            Err(Error::SyncFailed { .. }) => Outcome::Unknown,
            // Any other failure leaves no trace on the disk.
            Err(_) => Outcome::NotWritten(batch.events.clone()),
        };
        let is_unwritten = !matches!(written, Ok(_) | Err(Error::SyncFailed { .. }));
        let is_kept = is_unwritten && (self.retries_writes || batches.len() > 1);

        let mut queue = self.queue.lock();
        let had_failed = queue.write_failed_at.take().is_some();
        if let Err(error) = &written {
            queue.stats.failed_batches += batches.len() as u64;
            queue.write_failed_at = Some(Instant::now());
            queue.stats.last_error = Some(error.to_string());
            queue.stats.is_at_cap = matches!(
                error,
                Error::Full {
                    max_bytes: Some(_),
                    ..
                }
            );
            if is_kept {
                queue.give_back(batches);
                return written.map(drop);
            }
            if is_unwritten {
                queue.stats.unwritten_events += count as u64;
                if !had_failed {
                    tracing::warn!(%error, "cannot write a batch, so its events are handed back");
                }
            }
        } else {
            queue.stats.flushes += 1;
            queue.stats.flush_time += flush_time;
            queue.stats.last_batch_id = last_batch_id;
        }
        let outcomes: Vec<_> = batches.iter().zip(first_seqs).map(outcome).collect();
        queue.release(&mut batches, &outcomes);
        let queued_events = queue.stats.queued_events;
        // The callers that wake will want this lock at once.
        drop(queue);

        for (batch, outcome) in batches.iter().zip(outcomes) {
            batch.ticket.resolve(outcome);
        }
        self.room.notify();
        tracing::trace!(
            count,
            is_durable,
            last_batch_id,
            queued_events,
            ?flush_time,
            "flushed"
        );
        // Most callers that waited are back at once with another event. A slow sync that started
        // without them would split the callers into two groups, each served half as often.
        if let [only] = &batches[..]
            && flush_time > SLOW_FLUSH
        {
            only.ticket.wait_until_all_woke(Deadline::after(flush_time));
        }
        Ok(())
    }

    /// Replaces a spool whose sync has failed, unless a shutdown comes first.
    fn reopen(&self, failed: &Spool) -> Option<Spool> {
        // The failure has been logged, and closing releases the lock all the same.
        let _ = failed.close();
        let mut backoff = Backoff::up_to(Duration::from_secs(5));
        while self.pause(&mut backoff) {
            match self.open_again(failed) {
                Ok(spool) => {
                    tracing::info!("reopened the shard");
                    *self.spool.lock() = spool.clone();
                    return Some(spool);
                }
                Err(error) => {
                    tracing::error!(%error, "cannot reopen the shard; it will be retried");
                    if !self.retries_writes {
                        self.hand_back_queued(failed);
                    }
                    self.record_error(&error);
                }
            }
        }
        None
    }

    /// Resolves the queued events as not written, by offering them to the spool `closed`.
    fn hand_back_queued(&self, closed: &Spool) {
        loop {
            let Work::Write(batches) = self.queue.lock().next_work(1) else {
                return;
            };
            // A single batch is resolved whatever the error is.
            let _ = self.write(closed, batches);
        }
    }

    /// The path may lead to another spool by now, if the directory was moved or replaced.
    fn open_again(&self, failed: &Spool) -> Result<Spool> {
        let spool = self.reopen_options.open(failed.dir())?;
        if spool.id() != self.spool_id {
            return Err(wrong_spool(spool.dir()));
        }
        Ok(spool)
    }
}
