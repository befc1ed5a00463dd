//! Interleaving the shards' changes by time, up to the time that all shards have reached.

use bson::Timestamp;

use super::encoder::{Encoder, build_no_op};
use super::shard_stream::ShardStream;
use crate::format::timestamp::decrement_ts;

/// Its entries with operations depend only on the shards' oplogs, and not on the order in which
/// those arrive. After each of them, the merged oplog gives a state that the cluster was in.
pub(crate) struct Merger {
    shards: Vec<ShardStream>,
    encoder: Encoder,
    /// Every change up to this time has been output.
    merged_ts: Timestamp,
}

impl Merger {
    /// The first entry of a merged oplog that has the changes after `ts`.
    pub fn build_first_entry(ts: Timestamp) -> Vec<u8> {
        build_no_op(ts)
    }

    /// Returns `None` unless `last_entry` is an entry of a merged oplog.
    pub fn resume_after(last_entry: &[u8]) -> Option<Merger> {
        let encoder = Encoder::resume_after(last_entry)?;
        Some(Merger {
            shards: Vec::new(),
            merged_ts: encoder.last_ts,
            encoder,
        })
    }

    #[cfg(test)]
    pub fn set_max_part_bytes(&mut self, bytes: usize) {
        self.encoder.max_part_bytes = bytes;
    }

    /// Returns the shard's index. Every run must add the shards in the same order, and `next_seq`
    /// numbers the first entry that it is going to push.
    pub fn add_shard(&mut self, name: &str, next_seq: u64) -> usize {
        let index = self.shards.len();
        self.shards
            .push(ShardStream::new(name, index, next_seq, self.merged_ts));
        self.encoder.add_shard(name);
        index
    }

    /// Takes a shard's next entry. The error names an entry that is invalid.
    pub fn push_entry(&mut self, shard: usize, entry: &[u8]) -> Result<(), String> {
        self.shards[shard].push_entry(entry, self.merged_ts)
    }

    /// Takes an entry that has yet to be pushed, in case it ends a prepared transaction. So the
    /// entries in between need not be held in memory.
    pub fn resolve_outcome(&mut self, shard: usize, entry: &[u8]) -> Result<(), String> {
        self.shards[shard].resolve_outcome(entry, self.merged_ts)
    }

    /// Ignores what `shard` logs after `end_ts`, and stops waiting for it there.
    pub fn remove_shard(&mut self, shard: usize, end_ts: Timestamp) {
        self.shards[shard].set_end(end_ts);
    }

    /// Appends the entries that no shard can still precede to `output`. `limit` is a time up to
    /// which every shard of the cluster is known to have been added.
    pub fn drain_entries(&mut self, limit: Timestamp, output: &mut Vec<Vec<u8>>) {
        let watermarks = self.shards.iter().filter_map(ShardStream::get_watermark);
        let watermark = watermarks.fold(limit, Timestamp::min);
        if watermark <= self.merged_ts {
            return;
        }
        let mut changes = Vec::new();
        for shard in &mut self.shards {
            shard.take_changes(watermark, &mut changes);
        }
        changes.retain(|it| !it.operations.is_empty());
        changes.sort_by_key(|it| it.ts);
        for simultaneous in changes.chunk_by_mut(|a, b| a.ts == b.ts) {
            self.encoder.encode_changes(simultaneous, output);
        }
        self.merged_ts = watermark;
    }

    /// Makes the last entry show [`Merger::get_merged_ts`], with a no-op if need be. Once that entry
    /// is durable, each shard can resume from its returned record number.
    pub fn create_checkpoint(&mut self, output: &mut Vec<Vec<u8>>) -> Option<Vec<u64>> {
        let is_possible = self.encoder.encode_no_op(self.merged_ts, output);
        is_possible.then(|| {
            self.shards
                .iter()
                .map(ShardStream::find_resume_seq)
                .collect()
        })
    }

    pub fn get_merged_ts(&self) -> Timestamp {
        self.merged_ts
    }

    /// The time that every shard must reach for all pushed changes to be output.
    pub fn find_newest_change_ts(&self) -> Option<Timestamp> {
        self.shards
            .iter()
            .filter_map(ShardStream::get_newest_change_ts)
            .max()
    }

    /// The memory that the committed changes of `shard` take while they wait for other shards.
    pub fn get_buffered_bytes(&self, shard: usize) -> usize {
        self.shards[shard].buffered_bytes
    }

    /// The time of the oldest prepared transaction of `shard` whose outcome is unknown.
    pub fn find_oldest_prepare(&self, shard: usize) -> Option<Timestamp> {
        self.shards[shard].find_oldest_prepare()
    }

    /// Whether the merge has got as far as a prepared transaction of `shard` allows.
    pub fn is_blocked_by_prepare(&self, shard: usize) -> bool {
        self.find_oldest_prepare(shard)
            .is_some_and(|ts| decrement_ts(ts) <= self.merged_ts)
    }

    /// Whether `shard` has been removed, and all of its changes have been output.
    pub fn is_finished(&self, shard: usize) -> bool {
        self.shards[shard].is_finished()
    }
}
