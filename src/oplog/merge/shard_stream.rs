//! One shard's entries, reordered by the times at which they took effect.

use std::collections::VecDeque;

use bson::Timestamp;

use super::selection::select_operations;
use crate::format::fields;
use crate::format::timestamp::decrement_ts;
use crate::oplog::entry::TransactionPart;
use crate::oplog::position::EntryId;
use crate::oplog::raw_doc::find_field;
use crate::oplog::transaction::OpenTransactions;

/// Leaves capacity for the field that the encoder appends, so that it need not reallocate.
const SPARE_CAPACITY: usize = 64;

/// What one shard committed at one time.
pub(super) struct Change {
    pub ts: Timestamp,
    pub shard_index: usize,
    /// BSON documents, back to back.
    pub operations: Vec<u8>,
    /// Whether `operations` is one entry of the shard, unchanged.
    pub is_whole_entry: bool,
    first_seq: u64,
}

impl Change {
    fn get_memory_size(&self) -> usize {
        self.operations.capacity() + size_of::<Change>()
    }
}

struct Transaction {
    first_seq: u64,
    operations: Vec<u8>,
    prepared_at: Option<Timestamp>,
    /// Whether the stream began after its first entry.
    lacks_start: bool,
    /// Whether its outcome was seen ahead of the stream, so that only that entry remains.
    is_resolved: bool,
}

pub(super) struct ShardStream {
    pub name: String,
    index: usize,
    /// The last entry that was pushed.
    read_ts: Timestamp,
    next_seq: u64,
    /// That entry, or else the first that is going to be pushed.
    last_seq: u64,
    /// The shard left the cluster then, so later entries are not the cluster's.
    end_ts: Option<Timestamp>,
    open: OpenTransactions<Transaction>,
    /// Ordered by `ts`, and then by `first_seq`, so that the order does not depend on when an outcome
    /// was seen.
    changes: VecDeque<Change>,
    pub buffered_bytes: usize,
}

impl ShardStream {
    /// Changes up to `merged_ts` are in the merged oplog already, here and in the other methods.
    pub fn new(name: &str, index: usize, next_seq: u64, merged_ts: Timestamp) -> ShardStream {
        ShardStream {
            name: name.into(),
            index,
            read_ts: merged_ts,
            next_seq,
            last_seq: next_seq,
            end_ts: None,
            open: OpenTransactions::default(),
            changes: VecDeque::new(),
            buffered_bytes: 0,
        }
    }

    pub fn push_entry(&mut self, bytes: &[u8], merged_ts: Timestamp) -> Result<(), String> {
        let (seq, name) = (self.next_seq, &self.name);
        let ts = fields::ts(bytes)
            .ok_or_else(|| format!("record {seq} of the shard {name:?} has no `ts`"))?;
        (self.read_ts, self.last_seq, self.next_seq) = (self.read_ts.max(ts), seq, seq + 1);
        let entry = EntryId { ts, seq: Some(seq) };
        let result = match TransactionPart::parse(bytes) {
            Some(part) => self.push_part(bytes, ts, &part, merged_ts),
            None => self.push_single(bytes, ts, merged_ts),
        };
        result.map_err(|reason| format!("{entry}, of the shard {:?}: {reason}", self.name))
    }

    fn push_single(
        &mut self,
        bytes: &[u8],
        ts: Timestamp,
        merged_ts: Timestamp,
    ) -> Result<(), String> {
        let mut operations = Vec::with_capacity(bytes.len() + SPARE_CAPACITY);
        select_operations(bytes, &mut operations)?;
        if !operations.is_empty() && ts > merged_ts {
            self.insert_change(Change {
                ts,
                shard_index: self.index,
                is_whole_entry: operations == bytes,
                operations,
                first_seq: self.last_seq,
            });
        }
        Ok(())
    }

    fn push_part(
        &mut self,
        bytes: &[u8],
        ts: Timestamp,
        part: &TransactionPart<'_>,
        merged_ts: Timestamp,
    ) -> Result<(), String> {
        let mut transaction = match self.open.remove(part.session) {
            Some(open) if part.is_continuation && part.previous == Some(open.latest) => open.state,
            _ => Transaction {
                first_seq: self.last_seq,
                operations: Vec::new(),
                prepared_at: None,
                lacks_start: part.is_continuation,
                is_resolved: false,
            },
        };
        if part.is_abort || transaction.is_resolved {
            return Ok(());
        }
        select_operations(bytes, &mut transaction.operations)?;
        if part.is_last {
            return self.commit_transaction(transaction, get_commit_ts(bytes, ts), merged_ts);
        }
        transaction.prepared_at = part.is_prepare.then_some(ts);
        self.open.insert(part.session, ts, ts, transaction);
        Ok(())
    }

    /// Takes an entry from ahead of the stream, and uses it only if it ends a prepared transaction.
    pub fn resolve_outcome(&mut self, bytes: &[u8], merged_ts: Timestamp) -> Result<(), String> {
        let (Some(part), Some(ts)) = (TransactionPart::parse(bytes), fields::ts(bytes)) else {
            return Ok(());
        };
        let Some(open) = self.open.get_mut(part.session) else {
            return Ok(());
        };
        if open.prepared_at.is_none() || open.prepared_at != part.previous {
            return Ok(());
        }
        let transaction = Transaction {
            operations: std::mem::take(&mut open.operations),
            ..*open
        };
        (open.prepared_at, open.is_resolved) = (None, true);
        if part.is_abort {
            return Ok(());
        }
        self.commit_transaction(transaction, get_commit_ts(bytes, ts), merged_ts)
    }

    fn commit_transaction(
        &mut self,
        transaction: Transaction,
        ts: Timestamp,
        merged_ts: Timestamp,
    ) -> Result<(), String> {
        if ts <= merged_ts {
            return Ok(());
        }
        if transaction.lacks_start {
            return Err("it commits a transaction whose first entries were not captured".into());
        }
        // Even without operations it is queued, so that its entries are kept until it is merged.
        self.insert_change(Change {
            ts,
            shard_index: self.index,
            operations: transaction.operations,
            is_whole_entry: false,
            first_seq: transaction.first_seq,
        });
        Ok(())
    }

    fn insert_change(&mut self, change: Change) {
        if self.end_ts.is_some_and(|end| change.ts > end) {
            return;
        }
        self.buffered_bytes += change.get_memory_size();
        let is_earlier = |it: &Change| (it.ts, it.first_seq) < (change.ts, change.first_seq);
        if self.changes.back().is_none_or(is_earlier) {
            self.changes.push_back(change);
        } else {
            let index = self.changes.partition_point(is_earlier);
            self.changes.insert(index, change);
        }
    }

    pub fn set_end(&mut self, end_ts: Timestamp) {
        self.end_ts = Some(end_ts);
        while let Some(change) = self.changes.pop_back_if(|it| it.ts > end_ts) {
            self.buffered_bytes -= change.get_memory_size();
        }
    }

    /// Whether it has left the cluster, and all of its changes have been taken.
    pub fn is_finished(&self) -> bool {
        self.get_watermark().is_none() && self.changes.is_empty()
    }

    pub fn find_oldest_prepare(&self) -> Option<Timestamp> {
        self.open.iter().filter_map(|it| it.prepared_at).min()
    }

    /// No later entry can take effect at this time or before. `None` if no later entry matters.
    pub fn get_watermark(&self) -> Option<Timestamp> {
        // A transaction commits no earlier than it was prepared.
        let before_prepare = self.find_oldest_prepare().map(decrement_ts);
        let watermark = before_prepare.map_or(self.read_ts, |it| it.min(self.read_ts));
        self.end_ts
            .is_none_or(|end| watermark < end)
            .then_some(watermark)
    }

    pub fn get_newest_change_ts(&self) -> Option<Timestamp> {
        self.changes.back().map(|it| it.ts)
    }

    /// Moves the changes up to `watermark` to `output`.
    pub fn take_changes(&mut self, watermark: Timestamp, output: &mut Vec<Change>) {
        while let Some(change) = self.changes.pop_front_if(|it| it.ts <= watermark) {
            self.buffered_bytes -= change.get_memory_size();
            output.push(change);
        }
    }

    /// The first record from which the changes that have not been taken can be read again. The
    /// last entry is always read again, since it shows how far the shard has got.
    pub fn find_resume_seq(&self) -> u64 {
        let open = self.open.iter().filter(|it| !it.is_resolved);
        let seqs = self.changes.iter().map(|it| it.first_seq);
        seqs.chain(open.map(|it| it.first_seq))
            .min()
            .unwrap_or(self.last_seq)
    }
}

/// Each shard logs the commit of a prepared transaction later, and at another time.
fn get_commit_ts(entry: &[u8], entry_ts: Timestamp) -> Timestamp {
    let field = find_field(entry, "o.commitTimestamp");
    field.and_then(|it| it.timestamp()).unwrap_or(entry_ts)
}
