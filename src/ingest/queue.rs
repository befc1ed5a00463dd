//! A shard's accepted events, in batches, until their outcome is known. Nothing here does I/O.

use std::collections::VecDeque;
use std::mem;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bson::DateTime;

use super::event::{self, NewEvent};
use super::holdings::{Holdings, Share, is_too_much};
use super::options::IngestOptions;
use super::receipt::{Outcome, Receipt, RejectReason, Ticket};
use super::stats::ShardStats;
use crate::concurrency::{Deadline, Wakeup};

/// A batch closes at this size too, which keeps buffers small enough to reuse.
const BATCH_BYTES: usize = 256 << 10;
const SPARE_BUFFERS: usize = 4;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Phase {
    Open,
    /// The entrance is closed.
    Draining,
    /// Nothing more is written.
    Stopped,
}

pub(super) struct Pending {
    pub events: Vec<u8>,
    pub count: usize,
    pub ticket: Arc<Ticket>,
    /// Whose the events are. A tenant has one for each run of its events.
    shares: Vec<Share>,
    opened: DateTime,
    due: Deadline,
}

pub(super) enum Work {
    Write(Vec<Pending>),
    Wait(Deadline),
    Exit,
}

pub(super) struct Queue {
    options: IngestOptions,
    put_bytes: usize,
    worker: Arc<Wakeup>,
    pub phase: Phase,
    /// When the running call to the sink began. None begins once the phase is `Stopped`.
    pub in_sink_since: Option<Instant>,
    /// When the last write failed, unless one has succeeded since.
    pub write_failed_at: Option<Instant>,
    /// The next event that the sink is to get again, while there is one.
    pub redelivering_seq: Option<u64>,
    holdings: Holdings,
    /// Only the last can take more events.
    waiting: VecDeque<Pending>,
    /// The batches that the worker has, with their counts.
    writing: Vec<(Arc<Ticket>, usize)>,
    /// The worker's last outcomes. It announces them outside the lock, and a shutdown may come first.
    announcing: Vec<(Arc<Ticket>, Outcome)>,
    spare_buffers: Vec<Vec<u8>>,
    pub stats: ShardStats,
}

impl Queue {
    pub fn new(shard: u32, options: &IngestOptions, worker: Arc<Wakeup>) -> Queue {
        Queue {
            put_bytes: options.put_bytes(),
            options: options.clone(),
            worker,
            phase: Phase::Open,
            in_sink_since: None,
            write_failed_at: None,
            redelivering_seq: None,
            holdings: Holdings::default(),
            waiting: VecDeque::new(),
            writing: Vec::new(),
            announcing: Vec::new(),
            spare_buffers: Vec::new(),
            stats: ShardStats {
                shard,
                ..ShardStats::default()
            },
        }
    }

    /// The tenant is given by its ID, and the hash of that.
    #[inline]
    pub fn push(
        &mut self,
        now: DateTime,
        (tenant_id, tenant): (&str, u32),
        events: &[NewEvent<'_>],
    ) -> Result<Receipt, RejectReason> {
        let count = events.len();
        let size = events
            .iter()
            .map(|event| event.get_stored_len(tenant_id))
            .sum();
        self.admit(tenant, count, size).inspect_err(|reason| {
            // Only a write makes room.
            if let Some(batch) = self.waiting.back().filter(|_| reason.is_retryable()) {
                batch.ticket.hurry();
            }
        })?;
        let batch_bytes = BATCH_BYTES.min(self.put_bytes);
        let fits = |batch: &Pending| {
            batch.count + count <= self.options.batch_events
                && batch.events.len() + size <= batch_bytes
                && now.saturating_duration_since(batch.opened) < self.options.batch_delay
        };
        if !self.waiting.back().is_some_and(fits) {
            self.open_batch(now);
        }
        let batch = self.waiting.back_mut().expect("a batch is open");
        let receipt = Receipt {
            ticket: batch.ticket.clone(),
            index: batch.count as u32,
            offset: batch.events.len() as u32,
        };
        for event in events {
            event::encode(&mut batch.events, now, tenant_id, event);
        }
        batch.count += count;
        match batch.shares.last_mut() {
            Some(share) if share.tenant == tenant => {
                (share.events, share.bytes) = (share.events + count, share.bytes + size)
            }
            _ => batch.shares.push(Share {
                tenant,
                events: count,
                bytes: size,
            }),
        }
        self.stats.queued_events += count;
        self.stats.queued_bytes += size;
        if batch.count >= self.options.batch_events
            || self.stats.queued_events == self.options.queue_events
        {
            batch.ticket.hurry();
        }
        Ok(receipt)
    }

    /// Counts `count` events of `size` bytes in all as their tenant's, or says why not.
    #[inline]
    fn admit(&mut self, tenant: u32, count: usize, size: usize) -> Result<(), RejectReason> {
        let events_left = self.options.queue_events - self.stats.queued_events;
        let bytes_left = self.options.queue_bytes - self.stats.queued_bytes;
        if size > self.put_bytes || count > self.options.queue_events {
            return Err(RejectReason::TooLarge);
        } else if self.phase != Phase::Open {
            return Err(RejectReason::ShuttingDown);
        } else if count > events_left {
            return Err(RejectReason::TooManyEvents);
        } else if size > bytes_left {
            return Err(RejectReason::TooManyBytes);
        }
        let held = self.holdings.of(tenant);
        if is_too_much(held.events, events_left) {
            return Err(RejectReason::TooManyEvents);
        } else if is_too_much(held.bytes, bytes_left) {
            return Err(RejectReason::TooManyBytes);
        }
        (held.events, held.bytes) = (held.events + count, held.bytes + size);
        Ok(())
    }

    fn free_room_of(&mut self, batch: &Pending) {
        self.stats.queued_events -= batch.count;
        for &share in &batch.shares {
            self.stats.queued_bytes -= share.bytes;
            self.holdings.release(share);
        }
    }

    fn open_batch(&mut self, now: DateTime) {
        // The bound in bytes counts events, so a waiting batch keeps little room beyond them.
        if let Some(last) = self
            .waiting
            .back_mut()
            .filter(|last| last.events.capacity() > last.events.len() + last.events.len() / 8)
        {
            last.events.shrink_to_fit();
        }
        self.waiting.push_back(Pending {
            events: self.spare_buffers.pop().unwrap_or_default(),
            count: 0,
            ticket: Arc::new(Ticket::new(self.stats.shard, self.worker.clone())),
            shares: Vec::new(),
            opened: now,
            due: Deadline::after(self.options.batch_delay),
        });
        self.worker.wake();
    }

    /// What the worker should do next. It gets up to `max_batches`, to write with one sync.
    pub fn next_work(&mut self, max_batches: usize) -> Work {
        let Some(first) = self.waiting.front() else {
            return match self.phase {
                Phase::Open => Work::Wait(Deadline::after(Duration::MAX)),
                _ => Work::Exit,
            };
        };
        let is_open = self.phase == Phase::Open && self.waiting.len() == 1;
        if is_open && !first.ticket.is_hurried() && !first.due.has_passed() {
            return Work::Wait(first.due);
        }
        let mut bytes = 0;
        let fitting = self.waiting.iter().take(max_batches).take_while(|batch| {
            bytes += batch.events.len();
            bytes <= self.put_bytes
        });
        let count = fitting.count();
        let batches: Vec<_> = self.waiting.drain(..count).collect();
        self.writing.extend(
            batches
                .iter()
                .map(|batch| (batch.ticket.clone(), batch.count)),
        );
        Work::Write(batches)
    }

    /// Frees the room of batches that the worker is done with, leaving their tickets to it.
    pub fn release(&mut self, batches: &mut [Pending], outcomes: &[Outcome]) {
        if mem::take(&mut self.writing).is_empty() {
            // A shutdown gave up on them, and has counted them.
            return;
        }
        self.announcing.clear();
        for (batch, outcome) in batches.iter_mut().zip(outcomes) {
            self.announcing
                .push((batch.ticket.clone(), outcome.clone()));
            self.free_room_of(batch);
            if self.phase != Phase::Open && !matches!(outcome, Outcome::Durable { .. }) {
                self.stats.shutdown_pending += batch.count;
            }
            if self.spare_buffers.len() < SPARE_BUFFERS
                && batch.events.capacity() <= 2 * BATCH_BYTES
            {
                batch.events.clear();
                self.spare_buffers.push(mem::take(&mut batch.events));
            }
        }
    }

    /// Takes back batches of which nothing was written, to be tried again first.
    pub fn give_back(&mut self, batches: Vec<Pending>) {
        if !mem::take(&mut self.writing).is_empty() {
            batches
                .into_iter()
                .rev()
                .for_each(|batch| self.waiting.push_front(batch));
        }
        if self.phase == Phase::Stopped {
            self.stop();
        }
    }

    /// Ends the draining: the events that still wait go back to their submitters.
    pub fn stop(&mut self) {
        self.phase = Phase::Stopped;
        while let Some(batch) = self.waiting.pop_front() {
            self.free_room_of(&batch);
            self.stats.shutdown_pending += batch.count;
            batch.ticket.resolve(Outcome::NotWritten(batch.events));
        }
    }

    /// Gives up on a write that has not returned. After this, every ticket is resolved.
    pub fn abandon(&mut self) {
        for (ticket, outcome) in self.announcing.drain(..) {
            ticket.resolve(outcome);
        }
        for (ticket, count) in self.writing.drain(..) {
            self.stats.shutdown_pending += count;
            ticket.resolve(Outcome::Unknown);
        }
        (self.stats.queued_events, self.stats.queued_bytes) = (0, 0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn create_event(body: &[u8]) -> [NewEvent<'_>; 1] {
        [NewEvent {
            body,
            idempotency_key: None,
        }]
    }

    fn queue(options: IngestOptions) -> Queue {
        Queue::new(0, &options, Arc::default())
    }

    #[test]
    fn the_buffers_of_a_full_queue_stay_near_its_bound() {
        const BOUND: usize = 8 << 20;
        for seed in 0..8 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let options = IngestOptions::new().queue_events(usize::MAX);
            let mut queue = queue(options.queue_bytes(BOUND).batch_events(rng.usize(1..400)));
            let body = vec![0; rng.usize(..4000)];
            let mut push = || {
                queue.push(
                    DateTime::MIN,
                    ("t", 0),
                    &create_event(&body[..rng.usize(..=body.len())]),
                )
            };
            while push().is_ok() {}
            let buffers = queue.waiting.iter().map(|batch| batch.events.capacity());
            let held: usize = buffers.sum();
            assert!(
                held <= BOUND + BOUND / 8 + BATCH_BYTES,
                "seed {seed}: {held}"
            );
        }
    }

    #[test]
    fn a_shutdown_announces_an_outcome_that_the_worker_has_yet_to() {
        let mut queue = queue(IngestOptions::new().batch_events(1));
        let receipt = queue
            .push(DateTime::MIN, ("t", 0), &create_event(b""))
            .unwrap();
        let Work::Write(mut batches) = queue.next_work(1) else {
            panic!("a full batch is due");
        };
        queue.release(&mut batches, &[Outcome::Durable { first_seq: 7 }]);
        queue.stop();
        queue.abandon();
        assert_eq!(receipt.outcome().unwrap().unwrap().seq, 7);
        assert_eq!(queue.stats.shutdown_pending, 0);
    }
}
