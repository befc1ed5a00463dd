//! The thread that times a worker's retries, stores its dead letters and loads resubmitted ones.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::scheduler::Rejection;
use super::shared::Shared;
use crate::concurrency::Deadline;
use crate::delivery::{Backoff, LetterSet};
use crate::{Error, Result};

/// How soon it notices resubmitted letters, and a close while every active record waits for a retry.
const POLL_INTERVAL: Duration = Duration::from_millis(250);
const ISOLATION_POLL_INTERVAL: Duration = Duration::from_millis(5);
const MAX_STORE_RETRY_DELAY: Duration = Duration::from_secs(5);

pub(super) struct Upkeep<'a> {
    shared: &'a Shared,
    /// Records whose dead letters are not yet stored.
    rejections: VecDeque<Rejection>,
    /// The resubmitted letters that the scheduler has, or has finished.
    loaded_letters: LetterSet,
    next_poll: Deadline,
    add_backoff: Backoff,
    resubmit_backoff: Backoff,
}

impl Upkeep<'_> {
    pub fn new(shared: &Shared) -> Upkeep<'_> {
        Upkeep {
            shared,
            rejections: VecDeque::new(),
            loaded_letters: LetterSet::default(),
            next_poll: Deadline::after(Duration::ZERO),
            add_backoff: Backoff::up_to(MAX_STORE_RETRY_DELAY),
            resubmit_backoff: Backoff::up_to(MAX_STORE_RETRY_DELAY),
        }
    }

    /// Returns once the worker is stopping, no handler runs and everything is stored.
    pub fn run(mut self) {
        loop {
            let is_poll_due = self.next_poll.has_passed();
            if is_poll_due {
                self.poll_spool();
            }
            let mut scheduler = self.shared.scheduler.lock();
            self.rejections.extend(scheduler.rejections.drain(..));
            if scheduler.is_stopping && scheduler.isolation.count_running() == 0 {
                break;
            }
            drop(scheduler);
            if self.add_backoff.is_due() {
                let stored = self.store_dead_letters();
                handle_store_result(self.shared, stored, &mut self.add_backoff);
            }
            if self.resubmit_backoff.is_due() {
                let updated = self.update_resubmitted(is_poll_due);
                handle_store_result(self.shared, updated, &mut self.resubmit_backoff);
            }
            self.shared.dead_letters.close_if_due();
            self.shared.upkeep.wait(self.release_retries());
        }
        self.store_final_state();
    }

    fn poll_spool(&mut self) {
        self.next_poll = Deadline::after(POLL_INTERVAL);
        let stats = self.shared.spool.stats();
        let mut scheduler = self.shared.scheduler.lock();
        scheduler.is_read_paused = false;
        scheduler.source.acker.update_read_seq();
        // The file system may have shut down, and a store through a map would then raise SIGBUS.
        if stats.sync_failed {
            scheduler.table.unmap_file();
        }
        let is_open = scheduler.check_open();
        let stored = is_open.and_then(|()| scheduler.table.store_finished_ends(stats.synced_seq));
        scheduler.stop_on_error(stored);
    }

    /// Lets the handlers take whatever has become ready, and returns when to do so again.
    fn release_retries(&self) -> Deadline {
        let mut scheduler = self.shared.scheduler.lock();
        scheduler.blocked_count = self.rejections.len();
        let (now, mut deadline) = (Instant::now(), self.next_poll);
        if let Some(due) = scheduler.advance_time(now) {
            deadline = deadline.min(Deadline::after(due - now));
        }
        let is_open = scheduler.check_open();
        if is_open.is_err() && !scheduler.is_stopping {
            scheduler.stop_on_error(is_open);
        }
        if scheduler.awaits_isolation {
            deadline = deadline.min(Deadline::after(ISOLATION_POLL_INTERVAL));
        }
        drop(scheduler);
        self.shared.notifier.notify_one();
        self.shared.progress.notify();
        deadline
    }

    fn update_resubmitted(&mut self, is_poll_due: bool) -> Result<()> {
        if is_poll_due && !self.loaded_letters.is_empty() {
            let pending = self.shared.dead_letters.read_resubmitted()?;
            let mut scheduler = self.shared.scheduler.lock();
            let withdrawn = scheduler.withdraw_letters(&pending);
            self.loaded_letters
                .subtract(&scheduler.stop_on_error(withdrawn).unwrap_or_default());
        }
        let scheduler = self.shared.scheduler.lock();
        let can_load = scheduler.resubmitted.is_empty() && !scheduler.is_stopping;
        let has_finished_batch = can_load && !scheduler.finished_letters.0.is_empty();
        drop(scheduler);
        if !is_poll_due && !has_finished_batch {
            return Ok(());
        }
        self.remove_finished_letters()?;
        if can_load {
            let letters = self
                .shared
                .dead_letters
                .load_resubmitted(&self.loaded_letters)?;
            for letter in &letters {
                self.loaded_letters.insert(letter);
            }
            self.shared.scheduler.lock().resubmitted.extend(letters);
        }
        Ok(())
    }

    fn store_dead_letters(&mut self) -> Result<()> {
        while let Some(Rejection { job, note }) = self.rejections.front() {
            let seq = job.record.seq();
            // Otherwise a power loss could give the letter's `seq` to another record.
            self.shared
                .spool
                .wait_synced(seq.min(self.shared.spool.stats().write_seq))?;
            self.shared
                .dead_letters
                .add_letter(note, Some(job.record.bytes()))?;
            tracing::warn!(seq, attempts = note.attempts, reason = ?note.reason, "set a record aside as a dead letter");

            let job = self.rejections.pop_front().expect("it is the front").job;
            let mut scheduler = self.shared.scheduler.lock();
            scheduler.totals.dead_letters += 1;
            scheduler.blocked_count = scheduler.blocked_count.saturating_sub(1);
            let finished = scheduler.finish_job(job);
            scheduler.stop_on_error(finished);
            self.shared.notifier.notify_one();
        }
        Ok(())
    }

    fn remove_finished_letters(&mut self) -> Result<()> {
        let (letters, slot_indexes) = self.shared.scheduler.lock().finished_letters.clone();
        if letters.is_empty() {
            return Ok(());
        }
        self.shared.dead_letters.remove_letters(&letters)?;
        self.loaded_letters.subtract(&letters);
        let mut scheduler = self.shared.scheduler.lock();
        scheduler.finished_letters.0.subtract(&letters);
        scheduler.finished_letters.1.drain(..slot_indexes.len());
        scheduler.check_open()?;
        slot_indexes
            .into_iter()
            .try_for_each(|index| scheduler.table.clear_slot(index))
    }

    /// Whatever fails here is only done again by the next run.
    fn store_final_state(&mut self) {
        let stored = self
            .store_dead_letters()
            .and(self.remove_finished_letters());
        handle_store_result(self.shared, stored, &mut self.add_backoff);
        self.shared.dead_letters.close();

        let last_finished = self.shared.scheduler.lock().table.find_last_finished();
        if let Some(seq) = last_finished
            && self.shared.spool.wait_synced(seq).is_ok()
        {
            self.poll_spool();
        }
    }
}

fn handle_store_result(shared: &Shared, result: Result<()>, backoff: &mut Backoff) {
    match result {
        Ok(()) => backoff.reset(),
        Err(Error::Closed) => shared.scheduler.lock().stop(),
        // Only reopening the spool can sync the record.
        Err(Error::SyncFailed { .. }) if shared.spool.stats().sync_failed => {
            shared.scheduler.lock().stop_on_error(result);
        }
        Err(error) => {
            tracing::warn!(%error, "cannot update the dead letters; it will be retried");
            shared.scheduler.lock().totals.last_error = Some(error.to_string());
            backoff.record_failure();
        }
    }
}
