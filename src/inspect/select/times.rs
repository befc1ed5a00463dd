//! Turning bounds on `ts` into bounds on sequence numbers.
//!
//! A spool takes any document, and nothing that it stores says whether its timestamps rise. So a
//! bisection could give the wrong records, and the search reads every one.

use std::ops::{Range, RangeInclusive};

use bson::Timestamp;

use super::intact::read_intact;
use crate::format::timestamp::ts_from_bits;
use crate::inspect::snapshot::Snapshot;
use crate::{Error, Result};

#[derive(Debug)]
pub(super) struct TimeSearch {
    from: Timestamp,
    to: Timestamp,
    /// The first record that has not been looked at.
    next_seq: u64,
    previous: Option<Timestamp>,
    /// The earliest and the latest `ts` seen.
    pub span: Option<RangeInclusive<Timestamp>>,
    /// The records within the bounds, and any unreadable ones next to them that may be. It ends at
    /// `u64::MAX` until the upper bound is reached.
    pub found: Range<u64>,
}

impl TimeSearch {
    /// A search from record `start`, or `None` if there is no bound.
    pub fn new(from: Option<Timestamp>, to: Option<Timestamp>, start: u64) -> Option<TimeSearch> {
        from.or(to)?;
        Some(TimeSearch {
            from: from.unwrap_or(ts_from_bits(0)),
            to: to.unwrap_or(ts_from_bits(u64::MAX)),
            next_seq: start,
            previous: None,
            span: None,
            found: start..u64::MAX,
        })
    }

    /// Looks at the records before `end` that it has not yet seen.
    pub fn scan(&mut self, snapshot: &mut Snapshot, end: u64) -> Result<()> {
        while let Some(batch) = read_intact(snapshot, self.next_seq..end)? {
            for record in &batch {
                self.observe(record.seq(), record.ts())?;
            }
            self.next_seq = batch.seqs().end;
        }
        self.next_seq = self.next_seq.max(end);

        // A drained spool keeps its last record, which can show that the range has not begun.
        let summary = snapshot.summary();
        if summary.oldest_seq > summary.write_seq
            && summary.last_write_ts.is_some_and(|ts| ts < self.from)
        {
            self.observe(summary.write_seq, summary.last_write_ts)?;
        }
        Ok(())
    }

    fn observe(&mut self, seq: u64, ts: Option<Timestamp>) -> Result<()> {
        let index = seq as usize;
        let Some(ts) = ts else {
            let reason = "it has no top-level ts of type timestamp".into();
            return Err(Error::InvalidEntry { index, reason });
        };
        let previous = self.previous.replace(ts);
        // A fall that is wholly before the range, or wholly after it, changes nothing.
        if let Some(previous) = previous
            && ts < previous
            && previous >= self.from
            && ts <= self.to
        {
            return Err(Error::OutOfOrder {
                index,
                ts,
                previous,
            });
        }
        let (earliest, latest) = self.span.take().map_or((ts, ts), |span| span.into_inner());
        self.span = Some(earliest.min(ts)..=latest.max(ts));

        if ts < self.from {
            self.found.start = seq + 1;
        } else if ts == self.from && previous != Some(ts) {
            self.found.start = seq;
        }
        if ts == self.to {
            self.found.end = seq + 1;
        } else if ts > self.to {
            self.found.end = self.found.end.min(seq);
        }
        Ok(())
    }
}
