//! Dropping expired entries from the spool, never inside a transaction.

use std::time::Duration;

use crate::oplog::CutTransactions;
use crate::{Error, Reader, Result, Spool};

/// Keeps a long backlog of expired entries from delaying the capture.
const RECORDS_PER_STEP: usize = 100_000;

pub(super) struct RetentionWindow {
    length: Duration,
    spool: Spool,
    /// At the first entry that is not known to be expired.
    reader: Reader,
    /// That entry's time, if it has been seen.
    next_seconds: u64,
    transactions: CutTransactions,
}

impl RetentionWindow {
    pub fn new(spool: &Spool, length: Duration) -> Result<RetentionWindow> {
        let reader = spool.reader(spool.stats().read_seq)?;
        Ok(RetentionWindow {
            length,
            spool: spool.clone(),
            reader: reader.max_batch_bytes(1 << 20),
            next_seconds: 0,
            transactions: CutTransactions::default(),
        })
    }

    /// Whether every entry is expired, and yet none can be dropped until a transaction has ended.
    pub fn is_blocked(&self) -> bool {
        self.reader.position() > self.spool.stats().write_seq
            && !self.transactions.without_end().is_empty()
    }

    /// Drops some of the entries that are expired at `now`, which is in seconds by the source's
    /// clock. Returns whether there may be more.
    pub fn drop_expired(&mut self, now: u64) -> Result<bool> {
        let first_kept_second = now.saturating_sub(self.length.as_secs());
        let (start, mut first_kept_seq) = (self.reader.position(), 0);
        let is_within_step = |reader: &Reader| reader.position() - start < RECORDS_PER_STEP as u64;
        while self.next_seconds < first_kept_second && is_within_step(&self.reader) {
            let batch = match self.reader.read_batch(RECORDS_PER_STEP) {
                // They are dropped with the next entry that is expired, and may have ended any transaction.
                Err(Error::Gap { seqs, .. } | Error::Corrupt { seqs, .. }) if !seqs.is_empty() => {
                    self.reader.seek(seqs.end)?;
                    self.transactions = CutTransactions::default();
                    continue;
                }
                batch => batch?,
            };
            if batch.is_empty() {
                break;
            }
            for entry in &batch {
                self.next_seconds = entry.ts().map_or(0, |ts| ts.time.into());
                if self.next_seconds >= first_kept_second {
                    self.reader.seek(entry.seq())?;
                    break;
                }
                self.transactions.observe(entry.bytes());
                if self.transactions.without_end().is_empty() {
                    first_kept_seq = entry.seq() + 1;
                }
            }
        }
        self.spool.discard_before(first_kept_seq)?;
        Ok(!is_within_step(&self.reader))
    }
}

#[cfg(test)]
mod tests {
    use bson::{Document, Timestamp, doc};

    use super::*;

    fn entry(time: u32, o: Option<Document>) -> Document {
        let (ts, op) = (
            Timestamp { time, increment: 1 },
            if o.is_some() { "c" } else { "n" },
        );
        doc! { "op": op, "lsid": { "id": 1 }, "o": o.unwrap_or_default(), "ts": ts }
    }

    #[test]
    fn expired_entries_are_dropped_whether_read_or_not_and_never_inside_a_transaction() {
        let dir = tempfile::tempdir().unwrap();
        let spool = Spool::open(&dir).unwrap();
        let idle = spool.consumer("idle").unwrap();
        let (prepare, commit) = (
            doc! { "applyOps": [], "prepare": true },
            doc! { "commitTransaction": 1 },
        );
        let bodies = [None, None, Some(prepare), None, Some(commit), None];
        for (time, body) in (1..).zip(bodies) {
            spool.put_value(&entry(time * 100, body)).unwrap();
        }
        let mut window = RetentionWindow::new(&spool, Duration::from_secs(1000)).unwrap();
        for (now, first) in [
            (0, 1),
            (1100, 1),
            (1101, 2),
            (1401, 3),
            (1500, 3),
            (1501, 6),
            (9000, 7),
        ] {
            assert!(!window.drop_expired(now).unwrap());
            assert_eq!(
                (spool.stats().read_seq, idle.position()),
                (first, first),
                "at {now}"
            );
        }
        assert!(!window.is_blocked());
        spool
            .put_value(&entry(700, Some(doc! { "applyOps": [], "prepare": true })))
            .unwrap();
        window.drop_expired(9000).unwrap();
        assert!(window.is_blocked());
    }
}
