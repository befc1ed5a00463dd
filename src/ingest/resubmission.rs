//! Submitting a shard's resubmitted dead letters as new events.
//!
//! A sink may rely on each shard's numbers rising, so an event cannot come back under its old key.

use std::time::Duration;

use super::event::{NewEvent, StoredEvent};
use super::receipt::{Receipt, RejectReason};
use super::shard::Shard;
use crate::Result;
use crate::concurrency::Deadline;
use crate::delivery::{LetterSet, Note, StoredLetter};
use crate::format::manifest::hash_of;

const POLL_INTERVAL: Duration = Duration::from_millis(250);
/// A write can wait for space that only delivery frees, so the wait for it is bounded.
const WRITE_TIMEOUT: Duration = Duration::from_millis(100);

pub(super) struct Resubmitter {
    next_poll: Deadline,
    /// Letters whose new events are queued.
    queued: Vec<(StoredLetter, Receipt)>,
    /// Letters whose new events are durable, and that are still to be removed.
    finished: LetterSet,
}

impl Resubmitter {
    pub fn new() -> Resubmitter {
        Resubmitter {
            next_poll: Deadline::after(Duration::ZERO),
            queued: Vec::new(),
            finished: LetterSet::default(),
        }
    }

    /// Resubmits one batch of letters, if a poll is due.
    pub fn poll_letters(&mut self, shard: &Shard) {
        if !self.next_poll.has_passed() {
            return;
        }
        let delay = match self.resubmit_batch(shard) {
            Ok(true) => Duration::ZERO,
            Ok(false) => POLL_INTERVAL,
            Err(error) => {
                tracing::warn!(%error, "cannot resubmit dead letters; it will be retried");
                shard.record_error(&error);
                POLL_INTERVAL * 20
            }
        };
        self.next_poll = Deadline::after(delay);
    }

    /// Returns whether it has removed any letter.
    fn resubmit_batch(&mut self, shard: &Shard) -> Result<bool> {
        if self.queued.is_empty() && self.finished.is_empty() {
            self.queue_letters(shard)?;
        }
        self.remove_finished(shard)
    }

    fn queue_letters(&mut self, shard: &Shard) -> Result<()> {
        for letter in shard.dead_letters.load_resubmitted(&self.finished)? {
            let record = letter.record.as_ref().map(|record| record.bytes());
            let pushed = record.and_then(StoredEvent::parse).map(|event| {
                let tenant = (event.tenant_id, hash_of(event.tenant_id));
                let StoredEvent {
                    body,
                    idempotency_key,
                    ..
                } = event;
                shard.queue.lock().push(
                    event.time,
                    tenant,
                    &[NewEvent {
                        body,
                        idempotency_key,
                    }],
                )
            });
            let reason = match pushed {
                Some(Ok(receipt)) => {
                    self.queued.push((letter, receipt));
                    continue;
                }
                Some(Err(RejectReason::TooLarge)) => "it exceeds the shard's max_event_bytes",
                // The queue is full or closed, so the rest stays resubmitted.
                Some(Err(_)) => break,
                None => "it is not an event",
            };
            let reason = format!("cannot resubmit it: {reason}");
            let mut note = Note::new(letter.note.instance, letter.note.seqs.clone(), &reason);
            note.replaces = Some(letter.store_seqs.start);
            shard.dead_letters.add_letter(&note, record)?;
            self.finished.insert(&letter);
        }
        Ok(())
    }

    /// Removes the letters whose events are durable, and returns whether there were any. Those whose
    /// write failed stay resubmitted.
    pub fn remove_finished(&mut self, shard: &Shard) -> Result<bool> {
        let deadline = Deadline::after(WRITE_TIMEOUT);
        self.queued.retain(|(letter, receipt)| {
            let outcome = receipt.wait_timeout(deadline.remaining());
            if let Some(Ok(_)) = outcome {
                self.finished.insert(letter);
            }
            outcome.is_none()
        });
        if self.finished.is_empty() {
            return Ok(false);
        }
        shard.dead_letters.remove_letters(&self.finished)?;
        self.finished = LetterSet::default();
        Ok(true)
    }
}
