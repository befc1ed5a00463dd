//! Oplog entries for tests, and a generator of histories with a known result.

use bson::{Document, Timestamp, doc};
use fastrand::Rng;

use crate::oplog::decoder::Decoder;
use crate::oplog::event::{ChangeEvent, SourceEvent};
use crate::oplog::position::EntryId;

pub const SEED_COUNT: u64 = 300;

pub fn to_ts(seq: u64) -> Timestamp {
    Timestamp {
        time: 1_700_000_000,
        increment: seq as u32,
    }
}

pub fn to_entry_id(seq: u64) -> EntryId {
    EntryId {
        ts: to_ts(seq),
        seq: Some(seq),
    }
}

pub fn build_insert(namespace: &str, document: Document) -> Document {
    doc! { "op": "i", "ns": namespace, "o": document }
}

pub fn build_update(namespace: &str, id: i32, update: Document) -> Document {
    doc! { "op": "u", "ns": namespace, "o": update, "o2": { "_id": id } }
}

pub fn build_delete(namespace: &str, id: i32) -> Document {
    doc! { "op": "d", "ns": namespace, "o": { "_id": id } }
}

pub fn build_command(database: &str, command: Document) -> Document {
    doc! { "op": "c", "ns": format!("{database}.$cmd"), "o": command }
}

/// An entry of the transaction in `session`, whose previous entry is `previous_seq` unless that is 0.
pub fn build_transaction_part(session: i32, previous_seq: u64, command: Document) -> Document {
    let mut previous = to_ts(previous_seq);
    previous.time *= u32::from(previous_seq > 0);
    let mut entry = build_command("admin", command);
    entry.extend(doc! { "lsid": { "id": session }, "prevOpTime": { "ts": previous } });
    entry
}

pub fn encode_entry(mut entry: Document, seq: u64) -> Vec<u8> {
    entry.insert("ts", to_ts(seq));
    entry.to_vec().unwrap()
}

pub fn decode_entry(entry: Document, seq: u64) -> Result<Vec<SourceEvent>, String> {
    let (mut decoder, bytes) = (Decoder::default(), encode_entry(entry, seq));
    decoder.decode_entry(&bytes, to_entry_id(seq)).cloned()
}

pub fn parse_body<L>(event: &ChangeEvent<L>) -> Document {
    Document::from_reader(event.body()).unwrap()
}

/// The `_id`s of inserts that [`generate_history`] has made.
pub fn list_ids<'a, L: 'a>(events: impl IntoIterator<Item = &'a ChangeEvent<L>>) -> Vec<i32> {
    let get_id = |event| parse_body(event).get_i32("_id").unwrap();
    events.into_iter().map(get_id).collect()
}

/// An entry, and what a correct reader knows after it.
pub struct GeneratedEntry {
    pub seq: u64,
    pub bytes: Vec<u8>,
    /// The `_id`s of the inserts that take effect with it, in order.
    pub committed_ids: Vec<i32>,
    /// The first entry of the oldest transaction that is open after it.
    pub oldest_open_seq: Option<u64>,
}

#[derive(Default)]
struct ModelTransaction {
    first_seq: u64,
    last_seq: u64,
    ids: Vec<i32>,
    is_prepared: bool,
}

/// Inserts into `a.b` with distinct `_id`s: plain ones, and interleaved transactions of three
/// sessions that are small, split, prepared or aborted.
pub fn generate_history(rng: &mut Rng) -> Vec<GeneratedEntry> {
    let (mut history, mut next_id) = (Vec::new(), 0);
    let mut sessions: [Option<ModelTransaction>; 3] = Default::default();
    for seq in 1..rng.u64(2..60) {
        let ids = Vec::from_iter(next_id..next_id + rng.i32(1..4));
        next_id += ids.len() as i32;
        let inserts = Vec::from_iter(ids.iter().map(|id| build_insert("a.b", doc! { "_id": id })));
        let (session, mut committed_ids) = (rng.usize(..=sessions.len()), Vec::new());
        let entry = match sessions.get_mut(session) {
            None if rng.bool() => doc! { "op": "n", "ns": "", "o": { "msg": "periodic noop" } },
            None => {
                committed_ids.push(ids[0]);
                inserts[0].clone()
            }
            Some(slot) => {
                let mut open = slot.take().unwrap_or_default();
                let previous_seq = open.last_seq;
                let command = match (open.is_prepared, rng.u8(..3)) {
                    (true, 0) => doc! { "abortTransaction": 1 },
                    (true, _) => {
                        committed_ids = open.ids;
                        doc! { "commitTransaction": 1 }
                    }
                    (false, 0) => {
                        committed_ids = [open.ids, ids].concat();
                        let mut command = doc! { "applyOps": inserts };
                        if previous_seq > 0 {
                            command.insert("count", committed_ids.len() as i32);
                        }
                        command
                    }
                    (false, choice) => {
                        open.first_seq = if previous_seq == 0 {
                            seq
                        } else {
                            open.first_seq
                        };
                        (open.last_seq, open.is_prepared) = (seq, choice == 1);
                        open.ids.extend(ids);
                        *slot = Some(open);
                        doc! { "applyOps": inserts, if choice == 1 { "prepare" } else { "partialTxn" }: true }
                    }
                };
                build_transaction_part(session as i32, previous_seq, command)
            }
        };
        history.push(GeneratedEntry {
            seq,
            bytes: encode_entry(entry, seq),
            committed_ids,
            oldest_open_seq: sessions.iter().flatten().map(|open| open.first_seq).min(),
        });
    }
    history
}
