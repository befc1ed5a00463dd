//! The thread that delivers a shard's synced events to the sink.

use std::ops::Range;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant, SystemTime};

use bson::Uuid;
use parking_lot::Mutex;

use super::instance::InstanceId;
use super::provenance::Provenance;
use super::queue::Phase;
use super::resubmission::Resubmitter;
use super::shard::Shard;
use super::sink::{Delivery, EventFailure, Hole, Sink};
use crate::concurrency::Deadline;
use crate::delivery::{Backoff, Note, catch_panic, find_cause};
use crate::format::seq_set::SeqSet;
use crate::format::shard_state::{Earlier, ShardState};
use crate::{Batch, BoxError, Error, Spool};

const MAX_RETRY_DELAY: Duration = Duration::from_secs(5);
/// How soon an idle shard notices that it is to ask the sink again.
const IDLE_POLL: Duration = Duration::from_millis(500);
/// Retained events expire only once the sink has been asked about them, so it is asked this often,
/// or as often as they expire.
const MAX_ASK_INTERVAL: Duration = Duration::from_secs(60);
/// The end of a range that takes in every event that is yet to come.
const NO_END: u64 = u64::MAX;

pub(super) struct Deliverer {
    shard: Arc<Shard>,
    sink: Arc<dyn Sink>,
    /// Held through each call to the sink.
    call_lock: Arc<Mutex<()>>,
    provenance: Provenance,
    earlier: Option<Earlier>,
    /// The last event that the sink can have been given, in this run or an earlier one.
    offered_through: u64,
    /// The sink's lost events that have been counted.
    counted_lost: SeqSet,
    max_events: usize,
    backoff: Backoff,
    resubmitter: Resubmitter,
}

impl Deliverer {
    pub fn new(
        shard: Arc<Shard>,
        sink: Arc<dyn Sink>,
        state: &ShardState,
        provenance: Provenance,
        max_events: usize,
    ) -> Deliverer {
        Deliverer {
            shard,
            sink,
            call_lock: call_lock(state.spool_id),
            provenance,
            earlier: state.earlier,
            // Only a directory that this run created has none.
            offered_through: state.offered_through.unwrap_or(0),
            counted_lost: SeqSet::default(),
            max_events,
            backoff: Backoff::up_to(MAX_RETRY_DELAY),
            resubmitter: Resubmitter::new(),
        }
    }

    /// The thread's body. Nothing waits for it: it ends when it finds the shard closed.
    pub fn run(mut self) {
        loop {
            // A spool is closed by a shutdown, or to be reopened.
            if let Err(error) = self.deliver_all(&self.shard.spool())
                && !matches!(error.downcast_ref(), Some(Error::Closed))
                // After a shutdown, the sink's runtime or client may well be gone.
                && self.shard.queue.lock().phase != Phase::Stopped
            {
                self.shard.record_error(&error);
                self.shard.queue.lock().stats.failed_deliveries += 1;
                let last_confirmed_seq = self.shard.stats().last_confirmed_seq;
                tracing::warn!(%error, last_confirmed_seq, "cannot deliver; it will be retried");
            }
            // The next run would submit these again. After an error, the next poll retries.
            let _ = self.resubmitter.remove_finished(&self.shard);
            self.shard.dead_letters.close();
            if !self.shard.pause(&mut self.backoff) {
                return;
            }
        }
    }

    fn deliver_all(&mut self, spool: &Spool) -> Result<(), BoxError> {
        let (instance, first_own_seq) = (
            self.shard.instance,
            self.earlier.map_or(0, |earlier| earlier.last_seq) + 1,
        );
        loop {
            self.shard.must_ask_sink.store(false, SeqCst);
            let asked_at = SystemTime::now();
            self.deliver_shared(spool)?;
            if let Some(seq) = self.skip_confirmed(spool)? {
                self.redeliver(spool, instance, first_own_seq.max(seq + 1)..NO_END)?;
            }
            self.shard.queue.lock().redelivering_seq = None;
            spool.expire_as_of(asked_at);
            self.deliver_range(spool, instance, spool.stats().read_seq..NO_END)?;
        }
    }

    /// Delivers what a copy of a directory shares with its original, under the original's ID.
    fn deliver_shared(&mut self, spool: &Spool) -> Result<(), BoxError> {
        let is_stored = |last_seq| spool.stats().oldest_seq <= last_seq;
        let Some(earlier) = self.earlier.filter(|earlier| is_stored(earlier.last_seq)) else {
            return Ok(());
        };
        let (instance, end) = (
            InstanceId::from_stored(earlier.instance),
            earlier.last_seq + 1,
        );
        if let Some(seq) = self.last_confirmed(instance)? {
            // Its later events under that ID came from the original directory.
            let next_seq = seq.min(earlier.last_seq) + 1;
            spool.advance_to(next_seq)?;
            self.redeliver(spool, instance, next_seq..end)?;
        }
        self.deliver_range(spool, instance, spool.stats().read_seq..end)
    }

    /// Passes the events that the sink says it has, if it can have had them from here. Returns the
    /// last of them.
    fn skip_confirmed(&mut self, spool: &Spool) -> Result<Option<u64>, BoxError> {
        let confirmed = self.last_confirmed(self.shard.instance)?;
        if let Some(seq) = confirmed.filter(|&seq| seq > self.offered_through) {
            return Err(self.stop_as_copy(seq));
        }
        // From here on, the next run must reckon that the sink has any event.
        self.shard
            .update_state(|state| state.offered_through = None)?;
        if let Some(seq) = confirmed {
            spool.advance_to(seq + 1)?;
        }
        Ok(confirmed)
    }

    /// Delivers again those of `seqs` that the sink has confirmed, as far as they are retained.
    fn redeliver(
        &mut self,
        spool: &Spool,
        instance: InstanceId,
        seqs: Range<u64>,
    ) -> Result<(), BoxError> {
        let stats = spool.stats();
        let (mut seq, end) = (seqs.start, seqs.end.min(stats.read_seq));
        if seq >= end || !self.call_sink(|sink| Ok(sink.wants_lost_events()))?? {
            return Ok(());
        }
        // The sink never had the dead letters.
        let store = &self.shard.dead_letters;
        let set_aside = store.find_set_aside(Uuid::from_bytes(instance.0), seq)?;
        // An empty one at the end has the loop deliver what follows the last.
        for skipped in set_aside.iter().chain(Some(end..end)) {
            let lost = seq..skipped.start.min(end);
            if !lost.is_empty() {
                let (first, last, retained_from) = (lost.start, lost.end - 1, stats.oldest_seq);
                tracing::warn!(
                    first,
                    last,
                    retained_from,
                    "the sink has lost events that it confirmed"
                );
                self.count_lost(lost.start..lost.end.min(stats.oldest_seq));
                self.deliver_range(spool, instance, lost.start.max(stats.oldest_seq)..lost.end)?;
            }
            seq = seq.max(skipped.end);
        }
        Ok(())
    }

    /// Counts events that neither the sink nor the shard has. Each answer of the sink can name them again.
    fn count_lost(&mut self, seqs: Range<u64>) {
        let mut uncounted = SeqSet::default();
        uncounted.insert(seqs.clone());
        uncounted.subtract(&self.counted_lost);
        self.counted_lost.insert(seqs);
        let count: u64 = uncounted.iter().map(|seqs| seqs.end - seqs.start).sum();
        self.shard.queue.lock().stats.lost_events += count;
    }

    /// When to ask the sink again, so that retained events can expire.
    fn schedule_next_ask(&self) -> Deadline {
        match self.shard.reopen_options.get_retention_time() {
            Some(time) if time < Duration::MAX => {
                Deadline::after(time.clamp(IDLE_POLL, MAX_ASK_INTERVAL))
            }
            _ => Deadline::after(Duration::MAX),
        }
    }

    /// Keeps new events from taking numbers that the sink has seen, until the next open has
    /// changed the instance ID.
    fn stop_as_copy(&self, sink_has: u64) -> BoxError {
        let offered_through = self.offered_through;
        let stored = self.shard.update_state(|state| {
            state.is_copy = true;
            state.offered_through = Some(offered_through);
        });
        self.shard.close_entrance();
        match stored {
            Ok(()) => format!(
                "the sink has event {sink_has}, but was given none after {offered_through}: this \
                 directory is a copy or a restored backup. Open it again, and it delivers its \
                 events under a new instance ID"
            )
            .into(),
            Err(error) => error.into(),
        }
    }

    /// Delivers these events, and waits for those that are not yet written. With [`NO_END`], it
    /// returns when the sink is to be asked again.
    fn deliver_range(
        &mut self,
        spool: &Spool,
        instance: InstanceId,
        seqs: Range<u64>,
    ) -> Result<(), BoxError> {
        if seqs.is_empty() {
            return Ok(());
        }
        let is_again = seqs.start < spool.stats().read_seq;
        let mut reader = spool.reader(seqs.start)?.synced_only();
        let (mut seq, next_ask) = (seqs.start, self.schedule_next_ask());
        while seq < seqs.end {
            self.resubmitter.poll_letters(&self.shard);
            self.shard.dead_letters.close_if_due();
            if is_again {
                self.shard.queue.lock().redelivering_seq = Some(seq);
            }
            self.shard.confirmed.notify_fenced();
            reader.seek(seq)?;
            let count = (seqs.end - seq).min(self.max_events as u64);
            let read = reader.read_batch_timeout(count as usize, IDLE_POLL);
            let is_ask_due = || next_ask.has_passed() && spool.stats().oldest_seq < seq;
            if seqs.end == NO_END && (self.shard.must_ask_sink.load(SeqCst) || is_ask_due()) {
                break;
            }
            let next_seq = match read {
                Ok(batch) if batch.is_empty() => continue,
                Ok(batch) => self.deliver_batch(spool, instance, &batch, is_again)?,
                // The sink once confirmed these, so they must not hold up new events.
                Err(Error::Gap { seqs: lost, .. } | Error::Corrupt { seqs: lost, .. })
                    if is_again && lost.end > seq =>
                {
                    let end = lost.end.min(seqs.end);
                    tracing::warn!(
                        first = seq,
                        last = end - 1,
                        "retained events are unreadable"
                    );
                    self.count_lost(seq..end);
                    end
                }
                Err(gap @ Error::Gap { .. }) => self.pass_hole(instance, seq, gap)?,
                Err(error) => return Err(error.into()),
            };
            spool.advance_to(next_seq)?;
            seq = next_seq;
            self.backoff.reset();
        }
        Ok(())
    }

    /// Returns the first event that is not finished with.
    fn deliver_batch(
        &mut self,
        spool: &Spool,
        instance: InstanceId,
        batch: &Batch,
        is_again: bool,
    ) -> Result<u64, BoxError> {
        let own = batch
            .iter()
            .map_while(|record| self.provenance.event(record));
        let events: Vec<_> = own.collect();
        let seqs = batch.seqs().start..batch.seqs().start + events.len() as u64;
        match (events.is_empty(), is_again) {
            (false, _) => {}
            // An operator has given it up.
            (true, true) => return Ok(seqs.start + 1),
            (true, false) => {
                return Err(
                    format!("record {} is not an event that this shard took", seqs.start).into(),
                );
            }
        }
        self.offered_through = self.offered_through.max(seqs.end - 1);
        let delivery = Delivery {
            instance,
            shard: self.shard.number,
            events: &events,
        };
        let error = self.call_sink(|sink| sink.deliver(&delivery))?.err();
        let of_event = error.as_ref().and_then(find_cause::<EventFailure>);
        let of_event = of_event.filter(|error| seqs.contains(&error.seq));
        let taken_end = match (&error, of_event) {
            (None, _) => seqs.end,
            (_, Some(error)) => error.seq,
            _ => seqs.start,
        };
        spool.advance_to(taken_end)?;
        if is_again {
            self.shard.queue.lock().stats.redelivered_events += taken_end - seqs.start;
        }
        match (&error, of_event) {
            (None, _) => Ok(taken_end),
            (_, Some(rejection)) if rejection.is_final => {
                let record = batch.iter().nth((taken_end - seqs.start) as usize);
                let (seqs, reason) = (taken_end..taken_end + 1, rejection.cause.to_string());
                self.set_aside(instance, seqs, &reason, record.map(|record| record.bytes()))
            }
            (Some(error), _) => {
                if taken_end > seqs.start {
                    self.backoff.reset();
                }
                Err(failure_of_sink(error))
            }
        }
    }

    /// Returns the event after the hole at `seq`, if the sink agrees to go on there.
    fn pass_hole(&mut self, instance: InstanceId, seq: u64, gap: Error) -> Result<u64, BoxError> {
        let seqs = match &gap {
            Error::Gap { seqs, .. } if seqs.end > seq => seq..seqs.end,
            _ => return Err(gap.into()),
        };
        let shard = self.shard.number;
        let hole = Hole {
            instance,
            shard,
            seqs,
        };
        let passes = self.call_sink(|sink| sink.passes_hole(&hole))?;
        if !passes.map_err(|error| failure_of_sink(&error))? {
            return Err(gap.into());
        }
        self.set_aside(instance, hole.seqs, &gap.to_string(), None)
    }

    /// Returns the event after those that it has set aside.
    fn set_aside(
        &self,
        instance: InstanceId,
        seqs: Range<u64>,
        reason: &str,
        event: Option<&[u8]>,
    ) -> Result<u64, BoxError> {
        let note = Note::new(Uuid::from_bytes(instance.0), seqs.clone(), reason);
        let added = self.shard.dead_letters.add_letter(&note, event);
        added.map_err(|error| format!("cannot store a dead letter: {error}"))?;
        self.shard.queue.lock().stats.dead_letters += seqs.end - seqs.start;
        let (first, last) = (seqs.start, seqs.end - 1);
        tracing::warn!(first, last, ?reason, "set events aside as a dead letter");
        Ok(seqs.end)
    }

    fn last_confirmed(&self, instance: InstanceId) -> Result<Option<u64>, BoxError> {
        let answer = self.call_sink(|sink| sink.last_confirmed(instance, self.shard.number))?;
        answer.map_err(|error| failure_of_sink(&error))
    }

    /// Makes a call, unless a shutdown has ended. So its report counts every call that outlives it.
    /// The inner result is the sink's own.
    fn call_sink<T>(
        &self,
        call: impl FnOnce(&dyn Sink) -> Result<T, BoxError>,
    ) -> Result<Result<T, BoxError>, BoxError> {
        let _only_call = self.call_lock.lock();
        let mut queue = self.shard.queue.lock();
        if queue.phase == Phase::Stopped {
            return Err(Error::Closed.into());
        }
        queue.in_sink_since = Some(Instant::now());
        drop(queue);
        let outcome = catch_panic("sink", || call(&*self.sink));
        self.shard.queue.lock().in_sink_since = None;
        outcome
    }
}

/// A sink may write to a spool of its own, whose errors must not pass for the shard's.
fn failure_of_sink(error: &BoxError) -> BoxError {
    format!("the sink failed: {error}").into()
}

/// The lock that every run in this process takes to call the sink for one spool. A call can outlast
/// a shutdown, and the next run must not overtake it.
fn call_lock(spool_id: Uuid) -> Arc<Mutex<()>> {
    static LOCKS: Mutex<Vec<(Uuid, Weak<Mutex<()>>)>> = Mutex::new(Vec::new());
    let mut locks = LOCKS.lock();
    locks.retain(|(_, lock)| lock.strong_count() > 0);
    let existing = locks.iter().find(|(id, _)| *id == spool_id);
    if let Some(lock) = existing.and_then(|(_, lock)| lock.upgrade()) {
        return lock;
    }
    let lock = Arc::default();
    locks.push((spool_id, Arc::downgrade(&lock)));
    lock
}
