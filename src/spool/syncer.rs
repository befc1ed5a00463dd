//! Making records and the cursor durable.
//!
//! It holds no lock that a put, a read or an advance takes while it waits for the disk.

use std::sync::Arc;
use std::time::Instant;

use super::appender::{Appender, Unsynced};
use super::cursor::Cursor;
use super::group_commit::{GroupCommit, Request};
use super::options::Options;
use super::segments::Segments;
use super::status::Status;
use crate::concurrency::{Closable, Mutex};
use crate::disk::{Dir, FileId};
use crate::error::{Error, Result};
use crate::format::cursor::Slot;
use crate::log::cursor_file::DurableSlots;
use crate::log::names::{CURSOR, META};

/// Past this many bytes, records will not be read while they are cached. Sealed segments are then
/// synced at once and dropped from the cache, which speeds a long fill but would slow a burst.
const LONG_BACKLOG: u64 = 768 << 20;

pub(super) struct Syncer {
    groups: GroupCommit,
    /// The leader of the running group holds this throughout.
    slots: Closable<DurableSlots>,
    /// What those slots have on the disk.
    durable: Mutex<Slot>,
    cursor_id: FileId,
    syncs_each_commit: bool,
    status: Arc<Status>,
    segments: Arc<Segments>,
    cursor: Arc<Cursor>,
    appender: Arc<Appender>,
}

impl Syncer {
    pub fn new(
        (slots, durable): (DurableSlots, Slot),
        options: &Options,
        status: Arc<Status>,
        segments: Arc<Segments>,
        cursor: Arc<Cursor>,
        appender: Arc<Appender>,
    ) -> Result<Syncer> {
        Ok(Syncer {
            groups: GroupCommit::default(),
            cursor_id: slots.file_id()?,
            slots: Closable::new(slots),
            durable: Mutex::new(durable),
            syncs_each_commit: options.syncs_each_commit(),
            status,
            segments,
            cursor,
            appender,
        })
    }

    /// Returns once record `seq`, which has been appended, is on the disk.
    pub fn sync_through(&self, seq: u64) -> Result<()> {
        let is_synced = || self.status.synced_seq() >= seq;
        if is_synced() {
            return Ok(());
        }
        let with_cursor = false;
        match self.run(Request { seq, with_cursor }) {
            // A close has synced the record meanwhile, or only the group's cursor failed.
            Err(_) if is_synced() => Ok(()),
            result => result,
        }
    }

    /// Returns once every put, advance and acknowledgement so far is on the disk.
    pub fn sync_all(&self) -> Result<()> {
        let (seq, with_cursor) = (self.status.write_seq(), true);
        self.run(Request { seq, with_cursor })
    }

    /// The positions that a power loss cannot lower.
    pub fn durable(&self) -> Slot {
        *self.durable.lock()
    }

    pub fn is_long_backlog(&self) -> bool {
        self.segments.disk_bytes() > LONG_BACKLOG
    }

    /// It waits for a sync that is under way.
    pub fn close(&self) {
        self.slots.close();
    }

    fn run(&self, request: Request) -> Result<()> {
        self.groups.run(request, |request| {
            self.slots.with(|slots| {
                // An earlier group may have taken along all that this one was for.
                if request.with_cursor || request.seq > self.status.synced_seq() {
                    self.sync_records(request.with_cursor)?;
                }
                if request.with_cursor {
                    self.sync_cursor(slots)?;
                }
                Ok(())
            })
        })
    }

    /// Syncs every record that has been appended.
    fn sync_records(&self, is_thorough: bool) -> Result<()> {
        let dir = self.segments.files()?.dir;
        let work = self.appender.take_unsynced()?;
        let has_records = work.seq > self.status.synced_seq();
        if has_records {
            self.sync_files(&dir, &work)?;
        }
        match self.check_in_place(&dir, &work, is_thorough) {
            Ok(()) => {}
            // A path that cannot be looked up now may be fine, and no record is waiting for it.
            Err(error @ Error::Io { .. }) if !has_records => return Err(error),
            Err(error) => return Err(self.status.fail(error)),
        }
        if !has_records {
            return Ok(());
        }

        // It is only a lower bound, so the records are no less safe if it cannot be stored.
        if let Err(error) = self.cursor.note_synced(work.seq) {
            tracing::warn!(%error, "cannot note the synced position");
        }
        if self.syncs_each_commit {
            self.status.publish_written(work.seq);
        }
        self.status.publish_synced(work.seq);
        // The tail may have been sealed during the sync.
        self.appender.release_synced()
    }

    fn sync_files(&self, dir: &Dir, work: &Unsynced) -> Result<()> {
        let started = Instant::now();
        for sealed in &work.sealed {
            self.status.run_sync(|| sealed.file.sync())?;
            if self.is_long_backlog() {
                sealed.file.evict();
            }
        }
        if let Some(tail) = &work.tail {
            self.status.run_sync(|| tail.file.sync())?;
        }
        if work.has_new_files {
            self.status.run_sync(|| dir.sync())?;
        }
        let counters = &self.status.counters;
        counters.syncs.add(1);
        counters.sync_nanos.add(started.elapsed().as_nanos() as u64);
        Ok(())
    }

    /// A sync succeeds even for a file that has been removed, or whose volume has been detached. So
    /// before any record is confirmed, this checks that a reopen would find it.
    fn check_in_place(&self, dir: &Dir, work: &Unsynced, is_thorough: bool) -> Result<()> {
        // For speed, a commit to a tail that an earlier sync found looks for nothing else. Whatever
        // takes the directory or all that is in it takes that file too.
        if is_thorough || work.has_new_files || work.tail.is_none() {
            dir.check_holds(CURSOR, Some(self.cursor_id))?;
            dir.check_holds(META, None)?;
        }
        for written in work.sealed.iter().chain(&work.tail) {
            match dir.check_holds(written.segment.name, Some(written.id)) {
                Err(Error::Displaced { .. }) if written.segment.is_superseded() => {
                    dir.check_in_place()?;
                }
                found => found?,
            }
        }
        Ok(())
    }

    fn sync_cursor(&self, slots: &mut DurableSlots) -> Result<()> {
        self.cursor.follow_consumers()?;
        let (stored, synced_seq) = (self.durable(), self.status.synced_seq());
        let slot = Slot {
            read_seq: self.status.read_seq().min(synced_seq + 1),
            synced_seq,
            ..stored
        };
        if slot != stored {
            slots.write(slot)?;
            self.status.run_sync(|| slots.sync())?;
            *self.durable.lock() = slot;
        }
        for consumer in self.cursor.consumers() {
            consumer.sync(slot)?;
        }
        Ok(())
    }
}
