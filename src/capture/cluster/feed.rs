//! Passing one shard's spool to the merger, in bounded memory.

use crate::format::timestamp::ts_from_bits;
use crate::oplog::merge::merger::Merger;
use crate::{Error, Reader, Result, Spool};

/// A shard that is ahead of the others waits in its spool once this much of it is in memory.
const MAX_BUFFERED_BYTES: usize = 256 << 10;
const MAX_BATCH_BYTES: usize = 128 << 10;

pub(super) struct ShardFeed {
    /// The merger's.
    pub index: usize,
    pub spool: Spool,
    reader: Reader,
    /// It runs ahead of `reader`, to find the outcomes of prepared transactions.
    scout: Reader,
    /// Whether `reader` has moved since, and may have passed new prepares.
    is_scout_outdated: bool,
}

impl ShardFeed {
    pub fn new(name: &str, spool: Spool, merger: &mut Merger) -> Result<ShardFeed> {
        let next_seq = spool.stats().read_seq;
        Ok(ShardFeed {
            reader: spool.reader(next_seq)?.max_batch_bytes(MAX_BATCH_BYTES),
            scout: spool.reader(next_seq)?.max_batch_bytes(MAX_BATCH_BYTES),
            index: merger.add_shard(name, next_seq),
            spool,
            is_scout_outdated: true,
        })
    }

    /// Passes a batch of entries to `merger`, and returns whether there was any.
    pub fn feed_merger(&mut self, merger: &mut Merger) -> Result<bool> {
        let invalid = |reason| Error::CannotResume { reason };
        if merger.get_buffered_bytes(self.index) < MAX_BUFFERED_BYTES {
            let batch = self.reader.read_batch(usize::MAX)?;
            for record in &batch {
                merger
                    .push_entry(self.index, record.bytes())
                    .map_err(invalid)?;
            }
            self.is_scout_outdated |= !batch.is_empty();
            return Ok(!batch.is_empty());
        }
        if !merger.is_blocked_by_prepare(self.index) {
            return Ok(false);
        }
        if std::mem::take(&mut self.is_scout_outdated) {
            self.scout.seek(self.reader.position())?;
        }
        let batch = self.scout.read_batch(usize::MAX)?;
        for record in &batch {
            merger
                .resolve_outcome(self.index, record.bytes())
                .map_err(invalid)?;
        }
        Ok(!batch.is_empty())
    }

    /// Whether the merger has seen every entry that the spool has, at least for its outcomes.
    pub fn is_read_to_end(&self) -> bool {
        self.reader.position().max(self.scout.position()) > self.spool.stats().write_seq
    }
}

/// For benchmarks: merges the unread entries of named shards' spools as a capture does, as far as
/// all of them reach, and calls `consume` with each batch of merged entries.
#[doc(hidden)]
pub fn merge_spools(shards: &[(String, Spool)], mut consume: impl FnMut(&[Vec<u8>])) -> Result<()> {
    let first_entry = Merger::build_first_entry(ts_from_bits(0));
    let mut merger = Merger::resume_after(&first_entry).expect("it is a merged entry");
    let mut feeds = Vec::new();
    for (name, spool) in shards {
        feeds.push(ShardFeed::new(name, spool.clone(), &mut merger)?);
    }
    loop {
        let (mut has_read, mut entries) = (false, Vec::new());
        for feed in &mut feeds {
            has_read |= feed.feed_merger(&mut merger)?;
        }
        merger.drain_entries(ts_from_bits(u64::MAX), &mut entries);
        if !has_read && entries.is_empty() {
            return Ok(());
        }
        consume(&entries);
    }
}

#[cfg(test)]
mod tests {
    use bson::doc;

    use super::*;
    use crate::format::fields;
    use crate::oplog::tests::entries::{build_insert, build_transaction_part, encode_entry, to_ts};

    #[test]
    fn a_backlog_behind_a_prepared_transaction_waits_in_the_spool() {
        const COMMIT_SEQ: u64 = 5000;
        let directory = tempfile::tempdir().unwrap();
        let spool = Spool::open(&directory).unwrap();
        let insert = build_insert("a.b", doc! { "_id": 1, "text": "x".repeat(1000) });
        for seq in 1..=COMMIT_SEQ {
            let entry = match seq {
                1 => build_transaction_part(1, 0, doc! { "applyOps": [&insert], "prepare": true }),
                COMMIT_SEQ => build_transaction_part(
                    1,
                    1,
                    doc! { "commitTransaction": 1, "commitTimestamp": to_ts(1) },
                ),
                _ => insert.clone(),
            };
            spool.put(&encode_entry(entry, seq)).unwrap();
        }
        let mut merger = Merger::resume_after(&Merger::build_first_entry(to_ts(0))).unwrap();
        let (mut feed, mut entries) =
            (ShardFeed::new("a", spool, &mut merger).unwrap(), Vec::new());
        while feed.feed_merger(&mut merger).unwrap() {
            assert!(merger.get_buffered_bytes(feed.index) < 2 * MAX_BUFFERED_BYTES);
            merger.drain_entries(to_ts(COMMIT_SEQ), &mut entries);
        }
        let times = entries.iter().map(|entry| fields::ts(entry).unwrap());
        assert!(times.eq((1..COMMIT_SEQ).map(to_ts)));
    }
}
