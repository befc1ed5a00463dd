//! Streaming a chosen range of a spool's records.

mod intact;
mod times;

use std::ops::{Range, RangeInclusive};
use std::thread;
use std::time::Duration;

use bson::Timestamp;

use self::intact::read_intact;
use self::times::TimeSearch;
use super::snapshot::{Snapshot, Summary};
use crate::oplog::NamespaceFilter;
use crate::oplog::ddl::is_ddl;
use crate::{Batch, Error, Record, Result};

/// Another process writes the spool, and announces nothing.
const POLL: Duration = Duration::from_millis(100);

/// Which records to stream. Every bound is inclusive, and the default is all the unread ones.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Selection {
    /// Start at the oldest retained record. `from_seq` and `from_ts` reach those by themselves.
    pub retained: bool,
    /// The first record.
    pub from_seq: Option<u64>,
    /// The last record.
    pub to_seq: Option<u64>,
    /// The earliest `ts`.
    pub from_ts: Option<Timestamp>,
    /// The latest `ts`.
    pub to_ts: Option<Timestamp>,
    /// Only entries that change this `db` or `db.collection`: writes, commands such as `drop`, and
    /// entries of transactions that hold either.
    pub namespace: Option<String>,
    /// Only entries that change something which this takes.
    pub filter: NamespaceFilter,
    /// Only entries that create, change, rename or drop a database, a collection, a view or an index.
    pub only_ddl: bool,
    /// Start this many matching records before the end.
    pub tail: Option<u64>,
    /// Wait for more records, and see only synced ones.
    pub follow: bool,
    /// Continue with the next intact record after an [`Error::Corrupt`] that names lost records.
    pub skip_damage: bool,
}

impl Selection {
    /// Whether a streamed record is one of those that are chosen.
    pub fn matches(&self, record: Record<'_>) -> bool {
        let is_in = |chosen| {
            NamespaceFilter::new()
                .include(chosen)
                .matches(record.bytes())
        };
        self.namespace.as_ref().is_none_or(is_in)
            && self.filter.matches(record.bytes())
            && (!self.only_ddl || is_ddl(record.bytes()))
    }

    /// The first record that is looked at, in a spool with this summary.
    pub fn start_in(&self, summary: &Summary) -> u64 {
        match self.from_seq {
            Some(seq) => seq.max(1),
            None if self.retained || self.from_ts.is_some() => summary.oldest_seq,
            None => summary.read_seq,
        }
    }

    fn takes_every_record(&self) -> bool {
        self.namespace.is_none() && self.filter.takes_everything() && !self.only_ddl
    }
}

/// The batches of a [`Selection`], to be filtered with [`Selection::matches`].
///
/// An empty batch means that it is waiting for more. After a [`Error::Gap`] or an
/// [`Error::Reclaimed`], it goes on past the records that are missing; after any other error, it
/// ends, unless [`Selection::skip_damage`] applies. If opening the spool would fail, that error comes last.
#[derive(Debug)]
pub struct Selected {
    snapshot: Snapshot,
    selection: Selection,
    /// What is left to stream.
    seqs: Range<u64>,
    times: Option<TimeSearch>,
    /// Whether records that the consumer takes first are missed. Until then, "the unread records"
    /// start wherever the consumer is.
    is_start_fixed: bool,
    has_met_gap: bool,
    is_idle: bool,
}

impl Snapshot {
    /// Finds the records of `selection`. A bound on `ts` makes it read every record within the
    /// bounds on sequence numbers, and without one it scans no backlog.
    ///
    /// # Errors
    ///
    /// [`Error::Reclaimed`] if `from_seq` is consumed and not retained. With a bound on `ts`,
    /// [`Error::InvalidEntry`] if a record has none, and [`Error::OutOfOrder`] if `ts` falls into,
    /// within or across the range. The `index` of either is the record's sequence number.
    pub fn select(self, selection: Selection) -> Result<Selected> {
        let (start, read_seq) = (
            selection.start_in(self.summary()),
            self.summary().oldest_seq,
        );
        if start < read_seq {
            return Err(Error::Reclaimed {
                seq: start,
                read_seq,
            });
        }
        let end = selection
            .to_seq
            .map_or(u64::MAX, |seq| seq.saturating_add(1));
        let mut selected = Selected {
            snapshot: self,
            seqs: start..end,
            times: TimeSearch::new(selection.from_ts, selection.to_ts, start),
            is_start_fixed: selection.from_seq.is_some() || selection.from_ts.is_some(),
            selection,
            has_met_gap: false,
            is_idle: false,
        };
        selected.apply_time_bounds()?;
        if let Some(count) = selected.selection.tail {
            selected.seqs.start = selected.find_tail(count)?;
        }
        Ok(selected)
    }
}

impl Selected {
    /// How many records are left at most, unless it follows.
    pub fn remaining(&self) -> u64 {
        self.visible_end().saturating_sub(self.seqs.start)
    }

    /// The earliest and the latest `ts` that the search for a time range has seen, if it has seen
    /// any. Where a bound lies outside these, the spool may hold only part of the range.
    pub fn ts_span(&self) -> Option<RangeInclusive<Timestamp>> {
        self.times.as_ref()?.span.clone()
    }

    fn visible_end(&self) -> u64 {
        let summary = self.snapshot.summary();
        let last = if self.selection.follow {
            summary.synced_seq
        } else {
            summary.write_seq
        };
        self.seqs.end.min(last + 1)
    }

    /// Narrows what is left by the timestamps of the records that have become visible.
    fn apply_time_bounds(&mut self) -> Result<()> {
        let end = self.visible_end();
        if let Some(times) = &mut self.times {
            times.scan(&mut self.snapshot, end)?;
            self.seqs.start = self.seqs.start.max(times.found.start);
            self.seqs.end = self.seqs.end.min(times.found.end);
        }
        Ok(())
    }

    fn find_tail(&mut self, mut count: u64) -> Result<u64> {
        const STRIDE: u64 = 10_000;
        let mut end = self.visible_end();
        if self.selection.takes_every_record() {
            return Ok(end.saturating_sub(count).max(self.seqs.start));
        }
        while count > 0 && end > self.seqs.start {
            let start = end.saturating_sub(STRIDE).max(self.seqs.start);
            let (mut seq, mut matching) = (start, Vec::new());
            while let Some(batch) = read_intact(&mut self.snapshot, seq..end)? {
                for record in &batch {
                    if self.selection.matches(record) {
                        matching.push(record.seq());
                    }
                }
                seq = batch.seqs().end;
            }
            if let Some(index) = matching.len().checked_sub(count as usize) {
                return Ok(matching[index]);
            }
            (count, end) = (count - matching.len() as u64, start);
        }
        Ok(end.max(self.seqs.start))
    }

    fn advance(&mut self) -> Result<Option<Batch>> {
        loop {
            let seqs = self.seqs.start..self.visible_end();
            if seqs.is_empty() {
                return self.wait_or_end();
            }
            self.is_idle = false;
            match self.snapshot.read(seqs) {
                Err(Error::Reclaimed { read_seq, .. }) if !self.is_start_fixed => {
                    self.seqs.start = read_seq;
                }
                Err(error) => return Err(error),
                Ok(batch) => {
                    self.seqs.start = batch.seqs().end;
                    self.is_start_fixed = true;
                    return Ok(Some(batch));
                }
            }
        }
    }

    fn wait_or_end(&mut self) -> Result<Option<Batch>> {
        // A gap that has been reported may be all that the refusal has to say.
        let is_news = |error: &Error| !(self.has_met_gap && matches!(error, Error::Gap { .. }));
        if let Some(refusal) = self.snapshot.take_refusal().filter(is_news) {
            return Err(refusal);
        }
        if !self.selection.follow || self.seqs.is_empty() {
            return Ok(None);
        }
        self.is_start_fixed = true;
        if std::mem::replace(&mut self.is_idle, true) {
            thread::sleep(POLL);
        }
        self.snapshot.refresh()?;
        self.apply_time_bounds()?;
        Ok(Some(Batch::starting_at(
            self.seqs.start,
            self.snapshot.compute_origin(),
        )))
    }
}

impl Iterator for Selected {
    type Item = Result<Batch>;

    fn next(&mut self) -> Option<Result<Batch>> {
        let next = self.advance().transpose()?;
        match &next {
            Ok(_) => {}
            Err(Error::Gap { seqs, .. }) => {
                self.seqs.start = self.seqs.start.max(seqs.end);
                self.has_met_gap = true;
            }
            Err(Error::Corrupt { seqs, .. })
                if self.selection.skip_damage && seqs.end > self.seqs.start =>
            {
                self.seqs.start = seqs.end
            }
            Err(Error::Reclaimed { read_seq, .. }) => self.seqs.start = *read_seq,
            Err(_) => {
                self.seqs.end = 0;
                self.snapshot.take_refusal();
            }
        }
        Some(next)
    }
}
