//! Choosing the record that runs next, and acting on each outcome. Nothing here waits for a sync.
//!
//! A record is *active* from its first attempt until it is handled or set aside, and at most
//! `concurrency` records are active. So a concurrency of 1 keeps the order, and an outage of the
//! handler's target does not use up the attempts of the whole backlog.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::attempts::AttemptTable;
use super::isolation::Isolation;
use super::notifier::Notifier;
use super::settings::Settings;
use super::source::Source;
use super::stats::WorkerStats;
use crate::concurrency::Wakeup;
use crate::delivery::{LetterSet, Note, StoredLetter};
use crate::format::attempts::{AttemptState, RecordKey, SLOT_COUNT, Suspicion};
use crate::{Error, OwnedRecord, Result, Spool};

/// An active record.
pub(super) struct Job {
    pub record: OwnedRecord,
    slot_index: usize,
    /// The dead letter of a resubmitted record.
    letter: Option<Box<StoredLetter>>,
}

/// Why an attempt failed.
pub(super) struct Failure {
    pub message: String,
    pub is_permanent: bool,
}

/// A record that is to be set aside.
pub(super) struct Rejection {
    pub job: Job,
    pub note: Note,
}

pub(super) struct Scheduler {
    pub settings: Settings,
    pub source: Source,
    pub table: AttemptTable,
    /// It holds the totals. [`Scheduler::get_stats`] adds the rest.
    pub totals: WorkerStats,
    spool: Spool,
    notifier: Arc<Notifier>,
    upkeep: Arc<Wakeup>,

    active_count: usize,
    /// Active records whose dead letters cannot be stored at present.
    pub blocked_count: usize,
    /// For each slot whose handler runs, the upkeep thread's last time before it started.
    started_at: Vec<Option<Instant>>,
    coarse_time: Instant,
    /// Active records whose next attempt is due.
    ready: VecDeque<Job>,
    retries: BTreeMap<(Instant, usize), Job>,
    pub rejections: Vec<Rejection>,

    /// Resubmitted letters that are not yet active.
    pub resubmitted: VecDeque<StoredLetter>,
    active_letter_count: usize,
    /// Resubmitted letters that are to be removed, and their slots.
    pub finished_letters: (LetterSet, Vec<usize>),

    /// The CRC of each record that an earlier run set aside, and may not have finished.
    pub set_aside: BTreeMap<RecordKey, u32>,
    pub isolation: Isolation,
    /// Whether the next attempt waits because it, or another, is a suspect's.
    pub awaits_isolation: bool,
    /// Set by a failed read, until the upkeep thread's next poll.
    pub is_read_paused: bool,
    pub is_stopping: bool,
    pub fatal_error: Option<Error>,
}

impl Scheduler {
    pub fn new(
        spool: Spool,
        source: Source,
        table: AttemptTable,
        notifier: Arc<Notifier>,
        upkeep: Arc<Wakeup>,
    ) -> Scheduler {
        Scheduler {
            settings: Settings::default(),
            source,
            table,
            totals: WorkerStats::default(),
            spool,
            notifier,
            upkeep,
            active_count: 0,
            blocked_count: 0,
            started_at: vec![None; SLOT_COUNT],
            coarse_time: Instant::now(),
            ready: VecDeque::new(),
            retries: BTreeMap::new(),
            rejections: Vec::new(),
            resubmitted: VecDeque::new(),
            active_letter_count: 0,
            finished_letters: Default::default(),
            set_aside: BTreeMap::new(),
            isolation: Isolation::new(),
            awaits_isolation: false,
            is_read_paused: false,
            is_stopping: false,
            fatal_error: None,
        }
    }

    pub fn get_stats(&self) -> WorkerStats {
        let unread_count = self.source.count_unread(self.spool.stats().write_seq);
        let held_count =
            self.table.count_unfinished() + self.active_letter_count + self.resubmitted.len();
        let oldest_start = self.started_at.iter().flatten().min();
        WorkerStats {
            running_handlers: self.isolation.count_running(),
            retrying_records: self.retries.len() + self.ready.len(),
            unfinished_records: unread_count + held_count as u64,
            handler_time: oldest_start.map_or(Duration::ZERO, Instant::elapsed),
            ..self.totals.clone()
        }
    }

    /// Starts no more attempts.
    pub fn stop(&mut self) {
        self.is_stopping = true;
        self.notifier.notify_all();
        self.upkeep.wake();
    }

    /// Stops at an error of the spool or the attempts file. A closed spool is the normal end.
    #[inline]
    pub fn stop_on_error<T>(&mut self, result: Result<T>) -> Option<T> {
        let error = match result {
            Ok(value) => return Some(value),
            Err(error) => error,
        };
        if !matches!(error, Error::Closed) {
            self.totals.last_error = Some(error.to_string());
            self.fatal_error.get_or_insert(error);
        }
        self.stop();
        None
    }

    /// Starts an attempt, if one can start now.
    #[inline]
    pub fn start_attempt(&mut self) -> Option<Job> {
        let started = self.try_start_attempt();
        self.stop_on_error(started).flatten()
    }

    /// Whether another attempt may be able to start at once.
    #[inline]
    pub fn has_capacity(&self) -> bool {
        !self.ready.is_empty() || self.active_count < self.settings.concurrency
    }

    #[inline]
    fn try_start_attempt(&mut self) -> Result<Option<Job>> {
        let was_waiting = std::mem::take(&mut self.awaits_isolation);
        while !self.is_stopping && !self.isolation.is_suspect_running() {
            let job = match self.ready.pop_front() {
                Some(job) => job,
                None if let Some(job) = self.admit_record()? => job,
                None => {
                    self.isolation.release_permit();
                    break;
                }
            };
            let slot = *self.table.get_slot(job.slot_index);
            // Without a limit, it does not matter which record caused a crash.
            let is_suspect =
                slot.suspicion != Suspicion::None && self.settings.max_attempts.is_some();
            if slot.state == AttemptState::Finished || self.is_settled(slot.key, job.record.bytes())
            {
                self.finish_job(job)?;
            } else if slot.suspicion == Suspicion::Confirmed
                && self.settings.is_exhausted(slot.attempts)
            {
                self.reject_job(job, "the process ended while the handler ran");
            } else if self.isolation.try_start_handler(is_suspect) {
                let stored =
                    self.table
                        .start_attempt(job.slot_index, job.record.bytes(), is_suspect);
                stored.inspect_err(|_| self.isolation.end_handler())?;
                self.started_at[job.slot_index] = Some(self.coarse_time);
                return Ok(Some(job));
            } else {
                self.ready.push_front(job);
                self.awaits_isolation = true;
                if !was_waiting {
                    self.upkeep.wake();
                }
                break;
            }
        }
        Ok(None)
    }

    /// Whether a record has been discarded, or set aside by an earlier run.
    #[inline]
    fn is_settled(&mut self, key: RecordKey, record: &[u8]) -> bool {
        let checksum = self.set_aside.remove(&key);
        (key.letter_seq == 0 && key.seq < self.source.acker.get_position())
            || checksum.is_some_and(|checksum| checksum == crc32fast::hash(record))
    }

    /// Makes the next record active. Resubmitted ones are older, so they come first.
    #[inline]
    fn admit_record(&mut self) -> Result<Option<Job>> {
        // Handling resubmitted letters is what frees space in a store that is full.
        let exempt_count = if self.resubmitted.is_empty() {
            0
        } else {
            self.blocked_count
        };
        if self.active_count >= self.settings.concurrency + exempt_count
            || !self.table.has_free_slot()
        {
            return Ok(None);
        }
        let mut letter = self.resubmitted.pop_front().map(Box::new);
        let (record, letter_seq, finished_end) = if let Some(letter) = &mut letter {
            self.active_letter_count += 1;
            let record = letter
                .record
                .take()
                .expect("only a letter with a record is loaded");
            (record, letter.store_seqs.start, 0)
        } else if let Some(record) = self.read_record()? {
            (record, 0, self.source.skip_finished()?)
        } else {
            return Ok(None);
        };
        let key = RecordKey {
            letter_seq,
            seq: record.seq(),
        };
        self.active_count += 1;
        Ok(Some(Job {
            slot_index: self.table.admit_record(key, record.bytes(), finished_end),
            record,
            letter,
        }))
    }

    /// Damage ends the run only once the records before it are finished, so that it can be skipped.
    #[inline]
    fn read_record(&mut self) -> Result<Option<OwnedRecord>> {
        if self.is_read_paused {
            return Ok(None);
        }
        match self.source.read_record() {
            Err(error)
                if !matches!(error, Error::Closed)
                    && (error.is_retryable() || self.active_count > 0) =>
            {
                self.totals.last_error = Some(error.to_string());
                self.is_read_paused = true;
                Ok(None)
            }
            read => read,
        }
    }

    #[inline]
    pub fn finish_attempt(&mut self, job: Job, outcome: Result<(), Failure>) {
        self.started_at[job.slot_index] = None;
        self.isolation.end_handler();
        let stored = match outcome {
            Ok(()) => {
                self.totals.successes += 1;
                self.finish_job(job)
            }
            Err(failure) => self.fail_job(job, failure),
        };
        self.stop_on_error(stored);
        if self.is_stopping {
            self.upkeep.wake();
        }
    }

    /// Takes back the running attempts, whose futures have been dropped.
    pub fn cancel_attempts(&mut self) {
        for index in 0..SLOT_COUNT {
            if self.started_at[index].take().is_some() {
                self.isolation.end_handler();
                let cancelled = self
                    .check_open()
                    .and_then(|()| self.table.cancel_attempt(index));
                self.stop_on_error(cancelled);
            }
        }
    }

    /// After a close, the attempts file may belong to the next run.
    pub fn check_open(&self) -> Result<()> {
        self.source.acker.ack_range(0..0)
    }

    #[cold]
    fn fail_job(
        &mut self,
        job: Job,
        Failure {
            message,
            is_permanent,
        }: Failure,
    ) -> Result<()> {
        self.totals.failures += 1;
        self.totals.last_error = Some(message.clone());
        self.check_open()?;
        self.table
            .fail_attempt(job.slot_index, job.record.bytes())?;
        let attempts = self.table.get_slot(job.slot_index).attempts;
        if is_permanent || self.settings.is_exhausted(attempts) {
            self.reject_job(job, &message);
            return Ok(());
        }
        // A century stands for a delay that is too long for the clock.
        let delay = self
            .settings
            .backoff
            .get_delay(attempts)
            .min(Duration::from_hours(876_000));
        tracing::warn!(seq = job.record.seq(), attempts, ?delay, error = ?message, "the handler failed; it will be retried");
        self.retries
            .insert((Instant::now() + delay, job.slot_index), job);
        self.upkeep.wake();
        Ok(())
    }

    fn reject_job(&mut self, job: Job, reason: &str) {
        let seq = job.record.seq();
        let mut note = Note::new(self.spool.id(), seq..seq + 1, reason);
        note.attempts = Some(self.table.get_slot(job.slot_index).attempts);
        note.replaces = job.letter.as_ref().map(|letter| letter.store_seqs.start);
        self.rejections.push(Rejection { job, note });
        self.upkeep.wake();
    }

    /// Ends a record that is handled or set aside.
    #[inline]
    pub fn finish_job(&mut self, job: Job) -> Result<()> {
        self.active_count -= 1;
        let Some(letter) = job.letter else {
            self.source.acknowledge(job.record.seq())?;
            return self
                .table
                .finish_record(job.slot_index, self.spool.get_synced_seq());
        };
        self.active_letter_count -= 1;
        self.finished_letters.0.insert(&letter);
        self.finished_letters.1.push(job.slot_index);
        if self.resubmitted.is_empty() {
            self.upkeep.wake();
        }
        self.check_open()?;
        self.table.finish_resubmitted(job.slot_index)
    }

    /// Drops the resubmitted letters that are not running and not in `pending`, as after a purge, and
    /// returns them. They do not count as finished, since they may only have lost their marker file.
    pub fn withdraw_letters(&mut self, pending: &LetterSet) -> Result<LetterSet> {
        let mut withdrawn = LetterSet::default();
        let mut withdraw = |letter: &StoredLetter| {
            let is_withdrawn = !pending.contains(letter);
            if is_withdrawn {
                withdrawn.insert(letter);
            }
            is_withdrawn
        };
        self.resubmitted.retain(|letter| !withdraw(letter));
        let mut withdraw_job = |job: &Job| job.letter.as_deref().is_some_and(&mut withdraw);
        let (mut jobs, ready): (VecDeque<_>, _) = self.ready.drain(..).partition(&mut withdraw_job);
        self.ready = ready;
        jobs.extend(
            self.retries
                .extract_if(.., |_, job| withdraw_job(job))
                .map(|(_, job)| job),
        );
        for job in jobs {
            self.active_count -= 1;
            self.active_letter_count -= 1;
            self.check_open()?;
            self.table.clear_slot(job.slot_index)?;
        }
        Ok(withdrawn)
    }

    /// Makes the retries that are due at `now` ready, and returns the time of the next one.
    pub fn advance_time(&mut self, now: Instant) -> Option<Instant> {
        self.coarse_time = now;
        while let Some(first) = self.retries.first_entry()
            && first.key().0 <= now
        {
            self.ready.push_back(first.remove());
        }
        self.retries.first_key_value().map(|(&(due, _), _)| due)
    }

    /// Frees the worker's name and the records that it holds. Its figures stay.
    pub fn release(&mut self) {
        self.isolation.release_permit();
        self.source.close();
        self.ready.clear();
        self.retries.clear();
        self.rejections.clear();
        self.table.unmap_file();
    }
}
