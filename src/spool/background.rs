//! The thread that syncs on a timer, reclaims space, and does what callers that must not block ask.

use std::sync::Arc;
use std::time::Duration;

use super::appender::{Appender, MAX_UNSYNCED_SEGMENTS};
use super::backlog::BacklogMeter;
use super::compression_queue::CompressionQueue;
use super::reclaimer::Reclaimer;
use super::segments::Segments;
use super::status::Status;
use super::syncer::Syncer;
use crate::concurrency::{DISK_RETRY, Deadline};
use crate::error::Result;

/// A spool that is drained at two looks this far apart gives back its space.
const LOOK_INTERVAL: Duration = Duration::from_secs(1);
/// It keeps up to this much, so that a light load does not start a segment every other second.
const KEPT_WHEN_DRAINED: u64 = 768 << 10;

pub(super) struct Background {
    pub sync_interval: Duration,
    pub status: Arc<Status>,
    pub segments: Arc<Segments>,
    pub backlog: Arc<BacklogMeter>,
    pub compression: Arc<CompressionQueue>,
    pub appender: Arc<Appender>,
    pub syncer: Arc<Syncer>,
    pub reclaimer: Arc<Reclaimer>,
}

impl Background {
    /// Runs until the spool is closed, or a sync fails.
    pub fn run(&self) {
        let mut next_sync = Deadline::after(self.sync_interval);
        let mut next_look = Deadline::after(LOOK_INTERVAL);
        let mut was_drained = false;
        let mut next_try_for_room = None;
        while self.status.check_writable().is_ok() {
            let sync_is_due = next_sync.has_passed();
            if sync_is_due {
                next_sync = Deadline::after(self.sync_interval);
            }
            let mut has_stayed_drained = false;
            if next_look.has_passed() {
                next_look = Deadline::after(LOOK_INTERVAL);
                self.backlog.look();
                let is_drained = self.status.keeps_nothing();
                has_stayed_drained = was_drained && is_drained;
                was_drained = is_drained;
            }
            self.step(sync_is_due, has_stayed_drained);

            if next_try_for_room
                .take_if(|at: &mut Deadline| at.has_passed())
                .is_some()
            {
                self.status.publish_room();
            }
            if self.status.is_room_wanted() {
                next_try_for_room.get_or_insert(Deadline::after(DISK_RETRY));
            }
            let next = next_sync.min(next_look);
            self.status
                .background
                .wait(next.min(next_try_for_room.unwrap_or(next)));
        }
    }

    pub fn step(&self, sync_is_due: bool, has_stayed_drained: bool) {
        // A failed sync is logged and counted where it happens, and the next put or sync meets it.
        // Anything else is tried again at the next step.
        let _ = self.try_step(sync_is_due, has_stayed_drained);
    }

    fn try_step(&self, sync_is_due: bool, has_stayed_drained: bool) -> Result<()> {
        self.syncer.sync_through(self.status.wanted_synced_seq())?;
        self.reclaimer.retention.expire();
        if self.status.is_room_wanted() {
            self.make_room()?;
        }
        if has_stayed_drained
            && self.segments.disk_bytes() + self.appender.spare_bytes()? > KEPT_WHEN_DRAINED
        {
            return self.reclaimer.sync_and_shrink();
        }
        if sync_is_due || self.reclaimer.has_finished_segment() || self.should_sync_early()? {
            return self.reclaimer.sync_and_reclaim();
        }
        Ok(())
    }

    /// Removing a segment tells the waiting puts, and they ask again if it was not enough.
    fn make_room(&self) -> Result<()> {
        if !self.reclaimer.has_finished_segment() {
            self.reclaimer.retention.give_up_oldest();
        }
        self.reclaimer.free_finished()
    }

    fn should_sync_early(&self) -> Result<bool> {
        // A segment that is about to be compressed is best not written plain first.
        let writes_behind = self.syncer.is_long_backlog() && !self.compression.is_enabled();
        // Half-way to the bound, a sync can be done before the writer has to wait for it.
        let sealed = self.appender.unsynced_sealed_segments()?;
        Ok(sealed >= MAX_UNSYNCED_SEGMENTS / 2 || (sealed > 0 && writes_behind))
    }
}
