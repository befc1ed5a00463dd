//! Telling a submitter what became of an event.

use std::fmt;
use std::future::{Future, IntoFuture};
use std::pin::Pin;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use super::event::{Event, StoredEvent};
use crate::concurrency::{Deadline, Signal, Wakeup};

/// Where a synced event is. With the instance ID, this is its idempotence key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize)]
#[non_exhaustive]
pub struct Durable {
    /// Its shard.
    pub shard: u32,
    /// Its number in that shard.
    pub seq: u64,
}

/// Why an accepted event is not known to be durable.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Unconfirmed {
    /// A shutdown ran out of time first, or the write failed and is [not
    /// retried](super::IngestOptions::retry_writes). The event is not stored, and is safe to submit again.
    #[error("the event was not written: its shard has no room, or is shutting down")]
    NotWritten(Event),
    /// Its sync failed, or had not returned at the end of a shutdown. It may yet be delivered.
    #[error("the outcome is unknown: the event's sync failed or did not finish")]
    Unknown,
}

/// An event that was not accepted, and why.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the event is rejected: {reason}")]
#[non_exhaustive]
pub struct Rejected {
    /// Why.
    pub reason: RejectReason,
    /// The event.
    pub event: Event,
}

impl Rejected {
    /// Whether the same event may be accepted later by the same instance.
    pub fn is_retryable(&self) -> bool {
        self.reason.is_retryable()
    }
}

/// Why an event was not accepted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum RejectReason {
    /// The shard's queue holds as many events as it may, in all or for this tenant.
    #[error("the shard's queue is full of events; retry later")]
    TooManyEvents,
    /// The shard's queue holds as many bytes as it may, in all or for this tenant.
    #[error("the shard's queue is full of bytes; retry later")]
    TooManyBytes,
    /// It is over [`Ingest::max_event_bytes`](super::Ingest::max_event_bytes).
    #[error("it is too large")]
    TooLarge,
    /// A shutdown has begun, or the sink has shown the directory to be a copy that must be reopened.
    #[error("the instance is shutting down")]
    ShuttingDown,
    /// The caller is a forked child of the process that opened the directory.
    #[error("this process is a fork of the one that opened the directory; open it after forking")]
    Forked,
    /// A batch has no events.
    #[error("the batch has no events")]
    EmptyBatch,
}

impl RejectReason {
    pub(super) fn is_retryable(self) -> bool {
        matches!(
            self,
            RejectReason::TooManyEvents | RejectReason::TooManyBytes
        )
    }
}

/// What became of a batch.
#[derive(Clone)]
pub(super) enum Outcome {
    Durable {
        first_seq: u64,
    },
    /// With its events.
    NotWritten(Vec<u8>),
    Unknown,
}

/// One batch's outcome, which all of its receipts share.
pub(super) struct Ticket {
    shard: u32,
    outcome: OnceLock<Outcome>,
    resolved: Signal,
    hurried: AtomicBool,
    /// The threads that are blocked on the outcome, or have yet to wake to it.
    blocked: AtomicUsize,
    all_woke: Signal,
    worker: Arc<Wakeup>,
}

impl Ticket {
    pub fn new(shard: u32, worker: Arc<Wakeup>) -> Ticket {
        Ticket {
            shard,
            outcome: OnceLock::new(),
            resolved: Signal::default(),
            hurried: AtomicBool::new(false),
            blocked: AtomicUsize::new(0),
            all_woke: Signal::default(),
            worker,
        }
    }

    /// The first outcome stands.
    pub fn resolve(&self, outcome: Outcome) {
        let _ = self.outcome.set(outcome);
        self.resolved.notify_fenced();
    }

    /// Waits for the threads that were blocked on the outcome to go on.
    pub fn wait_until_all_woke(&self, deadline: Deadline) {
        let none_is_blocked = || (self.blocked.load(SeqCst) == 0).then_some(());
        self.all_woke.wait(deadline, none_is_blocked);
    }

    /// Has the batch written now, and counts this thread as blocked while it is in `wait`.
    fn block<T>(&self, wait: impl FnOnce() -> T) -> T {
        if self.outcome.get().is_some() {
            return wait();
        }
        self.blocked.fetch_add(1, SeqCst);
        self.hurry();
        let waited = wait();
        if self.blocked.fetch_sub(1, SeqCst) == 1 {
            self.all_woke.notify();
        }
        waited
    }

    pub fn is_hurried(&self) -> bool {
        self.hurried.load(SeqCst)
    }

    /// Has the batch written now: someone waits for it, or no more events can join it.
    pub fn hurry(&self) {
        if self.outcome.get().is_none() && !self.is_hurried() && !self.hurried.swap(true, SeqCst) {
            self.worker.wake();
        }
    }
}

/// Resolves once its event is synced. Wait on it, or `.await` it on any runtime. Dropping it does
/// not withdraw the event.
#[derive(Clone)]
pub struct Receipt {
    pub(super) ticket: Arc<Ticket>,
    /// The event's place in its batch, by count and by byte.
    pub(super) index: u32,
    pub(super) offset: u32,
}

impl Receipt {
    /// Blocks until the outcome is known.
    pub fn wait(&self) -> Result<Durable, Unconfirmed> {
        self.interpret(self.ticket.block(|| self.ticket.outcome.wait()))
    }

    /// Like [`Receipt::wait`], but returns `None` after `timeout`.
    pub fn wait_timeout(&self, timeout: Duration) -> Option<Result<Durable, Unconfirmed>> {
        let (ticket, deadline) = (&self.ticket, Deadline::after(timeout));
        ticket.block(|| ticket.resolved.wait(deadline, || self.outcome()))
    }

    /// The outcome, if it is known yet.
    pub fn outcome(&self) -> Option<Result<Durable, Unconfirmed>> {
        Some(self.interpret(self.ticket.outcome.get()?))
    }

    fn interpret(&self, outcome: &Outcome) -> Result<Durable, Unconfirmed> {
        match outcome {
            Outcome::Durable { first_seq } => Ok(Durable {
                shard: self.ticket.shard,
                seq: first_seq + u64::from(self.index),
            }),
            Outcome::NotWritten(events) => {
                let event =
                    StoredEvent::parse(&events[self.offset as usize..]).expect("we encoded it");
                Err(Unconfirmed::NotWritten(Event::new(
                    event.tenant_id,
                    event.body,
                )))
            }
            Outcome::Unknown => Err(Unconfirmed::Unknown),
        }
    }
}

impl IntoFuture for Receipt {
    type Output = Result<Durable, Unconfirmed>;
    type IntoFuture = Pin<Box<dyn Future<Output = Self::Output> + Send>>;

    fn into_future(self) -> Self::IntoFuture {
        self.ticket.hurry();
        Box::pin(async move { self.ticket.resolved.wait_async(|| self.outcome()).await })
    }
}

impl fmt::Debug for Receipt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Receipt").field(&self.outcome()).finish()
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;
    use std::thread;

    use super::*;

    #[test]
    fn the_worker_waits_for_a_blocked_caller_but_not_past_its_deadline() {
        let (ticket, has_woken) = (&Ticket::new(0, Arc::default()), &AtomicBool::new(false));
        let (go_on, told_to_go_on) = mpsc::channel();
        thread::scope(|scope| {
            scope.spawn(move || {
                ticket.block(|| {
                    told_to_go_on.recv().unwrap();
                    thread::sleep(Duration::from_millis(20));
                    has_woken.store(true, SeqCst);
                });
            });
            while !ticket.is_hurried() {
                thread::yield_now();
            }
            ticket.wait_until_all_woke(Deadline::after(Duration::from_millis(1)));
            go_on.send(()).unwrap();
            ticket.wait_until_all_woke(Deadline::NEVER);
            assert!(has_woken.load(SeqCst));
        });
    }
}
