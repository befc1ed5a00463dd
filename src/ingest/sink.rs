//! What the user supplies to receive events.

use std::ops::Range;

use super::event::StoredEvent;
use super::instance::InstanceId;
use crate::BoxError;

/// Where events go once they are synced. A closure over a [`Delivery`] is one.
///
/// Each shard makes one call at a time, from its own thread, and it may block. It can get an event more than
/// once, and should then have the same effect as for once: see [`Delivery::key`].
pub trait Sink: Send + Sync + 'static {
    /// Takes the next events of one shard. `Ok` confirms them all, and they leave the spool.
    /// After an error or a panic they are delivered again, with backoff, unless the error is an
    /// [`EventError`], which confirms those before its own event.
    fn deliver(&self, delivery: &Delivery<'_>) -> Result<(), BoxError>;

    /// The last `seq` that the sink already has of that instance's shard, if it knows. It is asked
    /// at the start, after each failure and after [`Ingest::ask_sink_again`](super::Ingest::ask_sink_again).
    /// While the spool retains events for a time, it is also asked before those expire.
    /// Events up to it are skipped, and later ones that the spool retains are delivered again.
    fn last_confirmed(&self, instance: InstanceId, shard: u32) -> Result<Option<u64>, BoxError> {
        let _ = (instance, shard);
        Ok(None)
    }

    /// Whether an answer of [`Sink::last_confirmed`] that has gone back means that events were lost.
    /// It does not for a sink that forgets the events which its own consumers have had.
    fn wants_lost_events(&self) -> bool {
        true
    }

    /// Asked when the next events are lost, as after a repair. With `true`, the hole is noted among
    /// the dead letters, and delivery goes on after it. Otherwise it is asked again, with backoff.
    fn passes_hole(&self, hole: &Hole) -> Result<bool, BoxError> {
        let _ = hole;
        Ok(false)
    }
}

impl<F> Sink for F
where
    F: Fn(&Delivery<'_>) -> Result<(), BoxError> + Send + Sync + 'static,
{
    fn deliver(&self, delivery: &Delivery<'_>) -> Result<(), BoxError> {
        self(delivery)
    }
}

/// Consecutive events of one shard. Small written batches are delivered together.
#[derive(Clone, Copy, Debug)]
pub struct Delivery<'a> {
    /// The ID in their keys. Events that a copied directory shares with its original keep the
    /// original's, and not [`Ingest::instance`](super::Ingest::instance).
    pub instance: InstanceId,
    /// Their shard.
    pub shard: u32,
    /// At least one event, in order.
    pub events: &'a [StoredEvent<'a>],
}

impl Delivery<'_> {
    /// An event's idempotence key, `<instance>-<shard>-<seq>`, which no other event ever has.
    pub fn key(&self, event: &StoredEvent<'_>) -> String {
        self.instance.key(self.shard, event.seq)
    }
}

/// Consecutive events that a shard has lost.
#[derive(Clone, Debug)]
pub struct Hole {
    /// The ID in their keys.
    pub instance: InstanceId,
    /// Their shard.
    pub shard: u32,
    /// Their numbers.
    pub seqs: Range<u64>,
}

/// A sink's error for one event of a delivery. It confirms the events before that one.
#[derive(Debug, thiserror::Error)]
#[error("event {}: {}", .0.seq, .0.cause)]
pub struct EventError(#[source] EventFailure);

/// A wrapper such as `anyhow::Error` hides the type of the error in it, but not that error's source.
#[derive(Debug, thiserror::Error)]
#[error("{cause}")]
pub(super) struct EventFailure {
    pub seq: u64,
    pub is_final: bool,
    pub cause: BoxError,
}

impl EventError {
    /// The event is delivered again, with backoff.
    pub fn retry(event: &StoredEvent<'_>, cause: impl Into<BoxError>) -> EventError {
        EventError(EventFailure {
            seq: event.seq,
            is_final: false,
            cause: cause.into(),
        })
    }

    /// The sink will never take the event. It becomes a [`DeadLetter`](super::DeadLetter) with this
    /// reason, and delivery goes on at once, so the sink sees a gap in `seq`.
    pub fn reject(event: &StoredEvent<'_>, reason: impl Into<BoxError>) -> EventError {
        EventError(EventFailure {
            is_final: true,
            ..EventError::retry(event, reason).0
        })
    }
}
