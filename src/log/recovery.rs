//! Opening: turns whatever a crash left into a log that is wholly on the disk.
//!
//! `survey` decides where the log ends, and this makes it so.

use std::ops::Range;

use super::cursor_file::{self, Reopened};
use super::directory::{self, Found};
use super::names::{CURSOR, META};
use super::retention_mark;
use super::segment_files::SegmentFiles;
use super::survey::{End, Survey};
use super::torn_tail::{Remains, TornTail};
use crate::disk::{Dir, Mode};
use crate::error::{Error, Result};
use crate::format::cursor::Slot;
use crate::format::meta::Meta;
use crate::format::segment::SegmentName;

/// What opening a spool found, and what it did about it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Recovery {
    /// Whether there was no spool, so that this one is new.
    pub created: bool,
    /// Whether the last process to open it also closed it. True of a new spool.
    pub closed_cleanly: bool,
    /// Whole records that were found past the last known sync, and kept.
    pub adopted_records: u64,
    /// What was cut from the end.
    pub torn_tail: Option<TornTail>,
    /// The stored `read_seq`, if it lay past the end and was pulled back.
    pub read_seq_pulled_back_from: Option<u64>,
}

/// A spool that is consistent and synced. Each segment ends with a whole batch.
pub(crate) struct Recovered {
    pub files: SegmentFiles,
    /// Oldest first, with their lengths. Some may be retired, and still to be removed.
    pub segments: Vec<(SegmentName, u64)>,
    pub cursor: Reopened,
    /// Those that are not removed, in the order of their names.
    pub consumers: Vec<(String, Reopened)>,
    pub retention_mark: Option<u64>,
    /// The oldest record that is unread, or retained by that mark.
    pub oldest_seq: u64,
    pub meta: Meta,
    pub end: End,
    pub report: Recovery,
}

/// Recovers the spool in `dir`, whose lock the caller holds. A refusal changes nothing.
pub(crate) fn recover(dir: &Dir, may_create: bool) -> Result<Recovered> {
    dir.adopt_owner_of(META);
    let (meta, created) = find_or_create(dir, may_create)?;
    let survey = Survey::read(dir, meta)?;
    let end = survey.judge()?;

    directory::remove_temporaries(dir)?;
    let torn_tail = save_torn_tail(&survey, &end)?;
    let (kept, past_the_end) = survey.split_at(&end);
    for name in past_the_end {
        dir.remove(name)?;
    }
    // This runs even when there seems to be nothing to do. The page cache may be ahead of the
    // disk, after a kill in an earlier recovery or a failed sync, and that cannot be seen from here.
    for (name, unsynced) in &end.unsynced {
        cut_and_sync(dir, *name, unsynced.clone(), survey.stored.closed)?;
    }
    dir.sync()?;

    let stored = survey.stored;
    let slot = Slot {
        read_seq: stored.read_seq.min(end.write_seq + 1),
        synced_seq: end.write_seq,
        closed: false,
        ..stored
    };
    let cursor = cursor_file::reopen(dir, CURSOR, &survey.slots, slot)?;
    directory::remove_unlisted_consumers(dir, &survey.meta)?;
    let mut consumers = Vec::new();
    for consumer in &survey.consumers {
        // For a removed one, this makes sure that the mark is on the disk.
        let file = consumer.reopen(dir, end.write_seq)?;
        if !consumer.slot.closed {
            consumers.push((consumer.name.clone(), file));
        }
    }

    let report = Recovery {
        created,
        closed_cleanly: created || stored.closed,
        adopted_records: end.write_seq - stored.synced_seq,
        torn_tail,
        read_seq_pulled_back_from: (stored.read_seq > slot.read_seq).then_some(stored.read_seq),
    };
    report.log(dir, &slot);
    let mut segments = Vec::new();
    for &name in survey.retired.iter().chain(kept) {
        segments.push((name, dir.file_len(name)?));
    }
    let retention_mark = retention_mark::find(dir)?;
    let oldest_seq = survey.oldest_retained(retention_mark, slot.read_seq);
    if let Some((mark, first_segment)) = retention_mark.zip(survey.segments.first()) {
        let seqs = mark.max(first_segment.first_seq)..oldest_seq;
        retention_mark::log_discarded(dir, seqs, "a segment is missing");
    }
    Ok(Recovered {
        retention_mark,
        oldest_seq,
        files: survey.files,
        consumers,
        segments,
        cursor,
        meta: survey.meta,
        end,
        report,
    })
}

/// Returns the spool's `meta`, and whether it is new.
fn find_or_create(dir: &Dir, may_create: bool) -> Result<(Meta, bool)> {
    match directory::identify(dir)? {
        Found::Spool(meta) => return Ok((meta, false)),
        Found::Nothing => {}
        Found::Deleted => {
            tracing::info!(dir = ?dir.path(), "finishing an interrupted delete");
            directory::finish_delete(dir)?;
        }
    }
    if !may_create {
        let dir = dir.path().into();
        return Err(Error::NotFound { dir });
    }
    Ok((directory::create(dir)?, true))
}

/// Describes what is about to be cut, and sets aside the intact records in it.
fn save_torn_tail(survey: &Survey, end: &End) -> Result<Option<TornTail>> {
    let remains = Remains::find(survey, end)?;
    let Some(torn_tail) = remains.torn_tail() else {
        return Ok(None);
    };
    let set_aside = match remains.set_aside() {
        // No sync is known to have confirmed these records, and a full disk must still open.
        Err(Error::Full { .. }) => None,
        set_aside => set_aside?,
    };
    Ok(Some(TornTail {
        set_aside,
        ..torn_tail
    }))
}

/// Cuts a segment at the end of `unsynced`, and puts the bytes up to there on the disk.
fn cut_and_sync(
    dir: &Dir,
    name: SegmentName,
    unsynced: Range<u64>,
    was_closed: bool,
) -> Result<()> {
    let file = dir.open_file(name, Mode::Write)?;
    // A close syncs every record that a read could have seen. Without one, a batch that is still
    // alive may have mapped the bytes that are about to change, so it keeps the old file.
    if !was_closed && dir.is_mapped_elsewhere()? {
        match dir.replace_with(&name.to_string(), |copy| {
            copy.copy_from(&file, 0..unsynced.end)
        }) {
            // A full disk must open if it can. With only zeros to cut, every byte keeps its value.
            Err(Error::Full { .. }) if file.written_past(unsynced.end)? == 0 => {}
            copied => return copied,
        }
    }
    file.truncate(unsynced.end)?;
    // A failed sync leaves pages cached but marked clean, and only a write makes the next sync
    // look at them again. Cutting zeroes the rest of the last page, so that page is written too,
    // by way of the last synced byte, even if it holds no unsynced record.
    if !was_closed || !unsynced.is_empty() {
        file.copy_from(&file, unsynced.start.saturating_sub(1)..unsynced.end)?;
    }
    file.sync()
}

impl Recovery {
    fn log(&self, dir: &Dir, slot: &Slot) {
        let (dir, read_seq, write_seq) = (dir.path(), slot.read_seq, slot.synced_seq);
        if let Some(torn) = &self.torn_tail {
            let (file, offset, bytes) = (&torn.file, torn.offset, torn.bytes);
            tracing::warn!(?file, offset, bytes, write_seq, "cut a torn tail");
            let records = torn.intact_records;
            if let Some(file) = &torn.set_aside {
                tracing::warn!(?file, records, "set aside the intact records that were cut");
            } else if records > 0 {
                tracing::error!(
                    ?dir,
                    records,
                    "no room to keep the intact records that were cut"
                );
            }
        }
        if let Some(from) = self.read_seq_pulled_back_from {
            tracing::warn!(?dir, from, read_seq, "pulled the cursor back to the end");
        }
        if self.closed_cleanly {
            tracing::debug!(?dir, read_seq, write_seq, self.created, "opened the spool");
        } else {
            let adopted = self.adopted_records;
            tracing::info!(?dir, read_seq, write_seq, adopted, "recovered the spool");
        }
    }
}
