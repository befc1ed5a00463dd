//! Giving space back: writing `meta`, and removing the segments that are finished with.
//!
//! A segment is removed only once the durable cursor has passed it. The one with the last synced
//! record stays until `meta` has retired it, since it has that record's only copy.

use std::sync::Arc;

use super::appender::Appender;
use super::compression_queue::CompressionQueue;
use super::counters::Operation;
use super::last_record::LastRecord;
use super::reading::Reading;
use super::retention::Retention;
use super::segments::{Segment, Segments};
use super::status::Status;
use super::syncer::Syncer;
use crate::concurrency::Closable;
use crate::disk::Dir;
use crate::error::{Error, Result};
use crate::format::meta::Meta;
use crate::log::directory;

/// How much to give back, from the least to the most.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Extent {
    ConsumedSegments,
    /// Also the newest segment and the spare, if the spool is drained.
    AllIfDrained,
    /// Also the tail's unused space, with `meta` left exact.
    ForClose,
}

/// What the durable `meta` says, and when it was written.
pub(super) struct Checkpointed {
    pub first_segment: u64,
    pub next_segment: u64,
    /// What the next one must list.
    pub consumers: Vec<String>,
    pub have_consumers_changed: bool,
}

pub(super) struct Reclaimer {
    pub checkpointed: Closable<Checkpointed>,
    pub status: Arc<Status>,
    pub segments: Arc<Segments>,
    pub reading: Arc<Reading>,
    pub last_record: Arc<LastRecord>,
    pub compression: Arc<CompressionQueue>,
    pub appender: Arc<Appender>,
    pub syncer: Arc<Syncer>,
    pub retention: Retention,
}

impl Reclaimer {
    /// Whether a segment is consumed, and not retained.
    pub fn has_finished_segment(&self) -> bool {
        self.segments.oldest_end_seq() <= self.status.oldest_seq()
    }

    /// For a put that found no room: frees what is finished with, if anything is.
    pub fn free_finished(&self) -> Result<()> {
        if self.has_finished_segment() || self.status.keeps_nothing() {
            self.sync_and_shrink()?;
        }
        Ok(())
    }

    /// Writes `meta` with these consumers. After a failure, the next checkpoint does.
    pub fn list_consumers(&self, names: Vec<String>) -> Result<()> {
        // A checkpoint needs the durable positions of this run, and may need the room.
        let synced = self.sync_and_reclaim();
        self.checkpointed.with(|last| {
            (last.consumers, last.have_consumers_changed) = (names, true);
            synced?;
            self.checkpoint(&self.segments.files()?.dir, last, Extent::ConsumedSegments)
        })
    }

    /// Makes every put and advance so far durable, and removes the segments that are consumed.
    pub fn sync_and_reclaim(&self) -> Result<()> {
        self.run(Extent::ConsumedSegments)
    }

    /// The same, and if the spool is drained, gives back all of its space.
    pub fn sync_and_shrink(&self) -> Result<()> {
        self.run(Extent::AllIfDrained)
    }

    /// The same, and leaves `meta` exact and no space preallocated.
    pub fn sync_for_close(&self) -> Result<()> {
        self.run(Extent::ForClose)
    }

    /// Runs `replace`, which may rename a file over the segment's, unless the segment has been
    /// removed. It is not removed meanwhile, or the rename would bring it back.
    pub fn unless_removed(
        &self,
        segment: &Segment,
        replace: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        self.checkpointed.with(|_| {
            if segment.is_superseded() {
                return Ok(());
            }
            replace()
        })
    }

    pub fn close(&self) {
        self.checkpointed.close();
    }

    fn run(&self, extent: Extent) -> Result<()> {
        self.syncer.sync_all()?;
        self.retention.expire();
        // Everything is durable now. What follows only saves space, and time at the next open.
        let tidied = self.checkpointed.with(|last| self.tidy(last, extent));
        match tidied {
            Ok(()) | Err(Error::Full { .. }) => Ok(()),
            Err(error @ (Error::Closed | Error::SyncFailed { .. })) => Err(error),
            Err(error) => {
                tracing::warn!(%error, "cannot checkpoint or reclaim; it will be tried again");
                self.status.counters.count_error(Operation::Upkeep, &error);
                if extent == Extent::ForClose {
                    return Err(error);
                }
                Ok(())
            }
        }
    }

    fn tidy(&self, last: &mut Checkpointed, extent: Extent) -> Result<()> {
        let dir = self.segments.files()?.dir;
        // Removing comes first too, as it may free the space that `meta` needs.
        let removed = self.remove_finished(&dir, last);
        self.checkpoint(&dir, last, extent)?;
        removed?;
        self.remove_finished(&dir, last)?;
        if extent >= Extent::AllIfDrained {
            self.appender.release_spare()?;
        }
        Ok(())
    }

    /// Writes `meta` if a segment has been started since it was last written, or `extent` needs it.
    fn checkpoint(&self, dir: &Dir, last: &mut Checkpointed, extent: Extent) -> Result<()> {
        let durable = self.syncer.durable();
        let mut first_segment = last.first_segment;
        if extent >= Extent::AllIfDrained
            && let Some(next_segment) = self
                .appender
                .seal_if_drained(durable.read_seq.min(self.status.oldest_seq()))?
        {
            first_segment = next_segment;
        }
        if extent == Extent::ForClose {
            self.appender.seal()?;
        }
        let retires_all = first_segment > last.first_segment;
        let next_segment = self.appender.next_segment()?;
        let is_outdated = next_segment != last.next_segment || last.have_consumers_changed;
        if !retires_all && !is_outdated && extent != Extent::ForClose {
            return Ok(());
        }

        let meta = Meta {
            id: durable.id,
            write_seq: durable.synced_seq,
            read_seq: durable.read_seq,
            first_segment,
            first_plain: self.compression.first_plain(),
            consumers: last.consumers.clone(),
            last_write_data: self.last_record.load_and_keep(durable.synced_seq)?,
        };
        match directory::replace_meta(dir, &meta) {
            Err(full @ Error::Full { .. }) if retires_all => {
                if !self.appender.replace_meta_with_spare(dir, &meta)? {
                    return Err(full);
                }
            }
            replaced => replaced?,
        }
        self.status.run_sync(|| dir.sync())?;
        (last.first_segment, last.next_segment) = (first_segment, next_segment);
        last.have_consumers_changed = false;
        if extent == Extent::ForClose {
            let last_len = meta.last_write_data.map_or(0, |record| record.len());
            self.appender.shrink_spare(last_len)?;
        }
        Ok(())
    }

    fn remove_finished(&self, dir: &Dir, last: &Checkpointed) -> Result<()> {
        let durable = self.syncer.durable();
        while let Some(oldest) = self.segments.oldest() {
            let needed_seq = durable.read_seq.min(durable.synced_seq);
            let is_passed = oldest.end_seq() <= needed_seq.min(self.status.oldest_seq());
            if !is_passed && oldest.name.number >= last.first_segment {
                break;
            }
            oldest.supersede();
            dir.remove(oldest.name)?;
            // An idle reader would otherwise keep the file's space.
            self.reading.close_segments(|name| name == oldest.name);
            self.segments.pop_oldest();
            self.status.publish_room();
            tracing::debug!(file = ?dir.join(oldest.name), "reclaimed a segment");
        }
        Ok(())
    }
}
