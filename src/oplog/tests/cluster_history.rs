//! A generator of a sharded cluster's oplogs, together with the states that the cluster was in.

use std::collections::{BTreeMap, BTreeSet};

use bson::{Document, doc};
use fastrand::Rng;

use super::entries::{
    build_command, build_delete, build_insert, build_transaction_part, build_update, encode_entry,
    to_ts,
};

/// The value of each document of `a.b`, by `_id`.
pub type State = BTreeMap<i32, i32>;

pub struct ClusterHistory {
    pub oplogs: Vec<Vec<Vec<u8>>>,
    /// The new value of each document that changed at a time, or `None` if it was deleted.
    effects: BTreeMap<u64, Vec<(i32, Option<i32>)>>,
    pub end: u64,
}

impl ClusterHistory {
    pub fn get_state(&self, time: u64) -> State {
        let mut state = State::new();
        for &(id, value) in self.effects.range(..=time).flat_map(|(_, effects)| effects) {
            match value {
                Some(value) => state.insert(id, value),
                None => state.remove(&id),
            };
        }
        state
    }
}

/// A transaction that some shard has yet to end.
struct Prepared {
    session: i32,
    commit_time: Option<u64>,
    /// Each such shard, and the time of its prepare entry.
    participants: Vec<(usize, u64)>,
    ids: Vec<i32>,
}

struct Generator<'a> {
    rng: &'a mut Rng,
    history: ClusterHistory,
    /// Each shard has its own clock, so that times repeat across shards.
    clocks: Vec<u64>,
    /// The shard of each document.
    owners: BTreeMap<i32, usize>,
    /// No later write to a document has an earlier time.
    written_at: BTreeMap<i32, u64>,
    locked_ids: BTreeSet<i32>,
    prepared: Vec<Prepared>,
    next_value: i32,
}

/// Plain writes, chunk migrations, and transactions across shards that move documents between them.
/// They are interleaved, and some are split or aborted.
pub fn generate_cluster_history(rng: &mut Rng) -> ClusterHistory {
    let shard_count = rng.usize(1..5);
    let mut generator = Generator {
        history: ClusterHistory {
            oplogs: vec![Vec::new(); shard_count],
            effects: BTreeMap::new(),
            end: 0,
        },
        clocks: vec![0; shard_count],
        owners: BTreeMap::new(),
        written_at: BTreeMap::new(),
        locked_ids: BTreeSet::new(),
        prepared: Vec::new(),
        next_value: 0,
        rng,
    };
    for _ in 0..generator.rng.usize(..80) {
        match generator.rng.u8(..8) {
            0 => generator.move_chunk(),
            1 | 2 => generator.start_transaction(),
            3 | 4 => generator.end_participant(),
            _ => generator.write_document(),
        }
    }
    while !generator.prepared.is_empty() {
        generator.end_participant();
    }
    let end = generator.clocks.iter().max().unwrap() + 1;
    for shard in 0..shard_count {
        generator.log_entry(
            shard,
            end - 1,
            doc! { "op": "n", "ns": "", "o": { "msg": "periodic noop" } },
        );
    }
    ClusterHistory {
        end,
        ..generator.history
    }
}

impl Generator<'_> {
    /// Returns the entry's time, which is later than `after`.
    fn log_entry(&mut self, shard: usize, after: u64, entry: Document) -> u64 {
        let time = self.clocks[shard].max(after) + 1;
        self.clocks[shard] = time;
        self.history.oplogs[shard].push(encode_entry(entry, time));
        time
    }

    fn pick_shard(&mut self) -> usize {
        self.rng.usize(..self.clocks.len())
    }

    fn pick_unlocked_id(&mut self) -> Option<i32> {
        Some(self.rng.i32(0..8)).filter(|id| !self.locked_ids.contains(id))
    }

    fn get_write_time(&self, id: i32) -> u64 {
        self.written_at.get(&id).copied().unwrap_or(0)
    }

    /// Changes the document `id` in `owners`. Returns the shard, its operation and the new value.
    fn build_write(
        &mut self,
        id: i32,
        owners: &mut BTreeMap<i32, usize>,
    ) -> (usize, Document, Option<i32>) {
        self.next_value += 1;
        let (document, value) = (
            doc! { "_id": id, "value": self.next_value },
            Some(self.next_value),
        );
        match owners.get(&id).copied() {
            Some(shard) if self.rng.bool() => (shard, build_update("a.b", id, document), value),
            Some(_) => (owners.remove(&id).unwrap(), build_delete("a.b", id), None),
            None => (
                *owners.entry(id).or_insert(self.pick_shard()),
                build_insert("a.b", document),
                value,
            ),
        }
    }

    fn write_document(&mut self) {
        let Some(id) = self.pick_unlocked_id() else {
            return;
        };
        let mut owners = self.owners.clone();
        let (shard, operation, value) = self.build_write(id, &mut owners);
        let time = self.log_entry(shard, self.get_write_time(id), operation);
        self.history
            .effects
            .entry(time)
            .or_default()
            .push((id, value));
        self.written_at.insert(id, time);
        self.owners = owners;
    }

    fn move_chunk(&mut self) {
        let id = self
            .pick_unlocked_id()
            .filter(|id| self.owners.contains_key(id));
        let Some(id) = id else { return };
        let recipient = self.pick_shard();
        let donor = self.owners.insert(id, recipient).unwrap();
        let mut clone = build_command(
            "admin",
            doc! { "applyOps": [build_insert("a.b", doc! { "_id": id })] },
        );
        let mut cleanup = build_delete("a.b", id);
        clone.insert("fromMigrate", true);
        cleanup.insert("fromMigrate", true);
        let time = self.log_entry(recipient, self.get_write_time(id), clone);
        self.log_entry(donor, time, cleanup);
        self.log_entry(
            donor,
            time,
            build_insert("config.rangeDeletions", doc! { "_id": id }),
        );
        self.written_at.insert(id, time);
    }

    fn start_transaction(&mut self) {
        let (mut owners, mut effects) = (self.owners.clone(), Vec::new());
        let mut operations: BTreeMap<usize, Vec<Document>> = BTreeMap::new();
        // Few `_id`s, so that a document is often deleted and inserted several times.
        let ids = Vec::from_iter(
            [self.pick_unlocked_id(), self.pick_unlocked_id()]
                .into_iter()
                .flatten(),
        );
        for _ in 0..self.rng.usize(1..8) * usize::from(!ids.is_empty()) {
            let id = ids[self.rng.usize(..ids.len())];
            let (shard, operation, value) = self.build_write(id, &mut owners);
            operations.entry(shard).or_default().push(operation);
            effects.push((id, value));
        }
        let (session, after) = (
            self.next_value,
            ids.iter().map(|&id| self.get_write_time(id)).max(),
        );
        let mut participants = Vec::new();
        for (shard, mut operations) in operations {
            let (after, mut previous) = (after.unwrap(), 0);
            if operations.len() > 1 && self.rng.bool() {
                let part = doc! { "applyOps": [operations.remove(0)], "partialTxn": true };
                previous = self.log_entry(shard, after, build_transaction_part(session, 0, part));
            }
            let prepare = build_transaction_part(
                session,
                previous,
                doc! { "applyOps": operations, "prepare": true },
            );
            participants.push((shard, self.log_entry(shard, after, prepare)));
        }
        let Some(prepared_at) = participants.iter().map(|it| it.1).max() else {
            return;
        };
        let commit_time = (self.rng.u8(..5) > 0).then_some(prepared_at);
        if commit_time.is_some() {
            self.history
                .effects
                .entry(prepared_at)
                .or_default()
                .extend(effects);
            self.written_at
                .extend(ids.iter().map(|&id| (id, prepared_at)));
            self.owners = owners;
        }
        self.locked_ids.extend(&ids);
        self.prepared.push(Prepared {
            session,
            commit_time,
            participants,
            ids,
        });
    }

    fn end_participant(&mut self) {
        if self.prepared.is_empty() {
            return;
        }
        let mut transaction = self
            .prepared
            .swap_remove(self.rng.usize(..self.prepared.len()));
        let (shard, prepared_at) = transaction.participants.pop().unwrap();
        let command = match transaction.commit_time {
            Some(time) => doc! { "commitTransaction": 1, "commitTimestamp": to_ts(time) },
            None => doc! { "abortTransaction": 1 },
        };
        let entry = build_transaction_part(transaction.session, prepared_at, command);
        self.log_entry(shard, transaction.commit_time.unwrap_or(0), entry);
        if transaction.participants.is_empty() {
            self.locked_ids.retain(|id| !transaction.ids.contains(id));
        } else {
            self.prepared.push(transaction);
        }
    }
}
