//! Writing all that the shards committed at one time as one transaction of the merged oplog.

use std::collections::HashMap;
use std::iter;
use std::sync::LazyLock;

use bson::spec::ElementType;
use bson::{Timestamp, doc};

use super::shard_stream::Change;
use crate::format::builder::Builder;
use crate::format::document::stated_len;
use crate::format::fields::{self, Field, Fields};
use crate::format::timestamp::ts_to_bits;
use crate::oplog::document_id::DocumentId;
use crate::oplog::entry::{PART_KEY, SHARDS_KEY, find_part_number};
use crate::oplog::raw_doc::{RawDoc, find_field};
use crate::oplog::subject::{get_body, get_text};

/// MongoDB splits its own transactions at this size.
const MAX_PART_BYTES: usize = 16 << 20;

/// With a session, an `applyOps` is a transaction, and not a user's command.
static TRANSACTION_HEAD: LazyLock<RawDoc> =
    LazyLock::new(|| doc! { "op": "c", "ns": "admin.$cmd", "lsid": {} }.into());

pub(super) struct Encoder {
    /// That of the last entry.
    pub last_ts: Timestamp,
    /// How many parts of the next transaction an earlier run has stored.
    stored_part_count: i32,
    /// For each shard, a document with the field [`SHARDS_KEY`] that names only that shard.
    suffixes: Vec<RawDoc>,
    pub max_part_bytes: usize,
}

impl Encoder {
    /// Returns `None` unless `last_entry` is an entry of a merged oplog.
    pub fn resume_after(last_entry: &[u8]) -> Option<Encoder> {
        find_field(last_entry, SHARDS_KEY)?;
        Some(Encoder {
            last_ts: fields::ts(last_entry)?,
            stored_part_count: find_part_number(last_entry).unwrap_or(0),
            suffixes: Vec::new(),
            max_part_bytes: MAX_PART_BYTES,
        })
    }

    pub fn add_shard(&mut self, name: &str) {
        self.suffixes.push(doc! { SHARDS_KEY: [name] }.into());
    }

    /// Returns `false` if the last entry must stay the last, to show how many parts are stored.
    pub fn encode_no_op(&mut self, ts: Timestamp, output: &mut Vec<Vec<u8>>) -> bool {
        if self.stored_part_count == 0 && ts > self.last_ts {
            output.push(build_no_op(ts));
            self.last_ts = ts;
        }
        self.stored_part_count == 0
    }

    /// `changes` have one `ts`, and each has operations.
    pub fn encode_changes(&mut self, changes: &mut [Change], output: &mut Vec<Vec<u8>>) {
        let ts = changes[0].ts;
        match changes {
            [change] if change.is_whole_entry => {
                let entry = std::mem::take(&mut change.operations);
                output.push(append_fields(entry, &self.suffixes[change.shard_index]));
            }
            _ => self.encode_transaction(changes, output),
        }
        (self.last_ts, self.stored_part_count) = (ts, 0);
    }

    fn encode_transaction(&self, changes: &[Change], output: &mut Vec<Vec<u8>>) {
        let operations = order_operations(changes);
        let (mut remaining, mut number) = (&operations[..], 1);
        while !remaining.is_empty() {
            let (mut count, mut bytes) = (1, remaining[0].len());
            while count < remaining.len() && bytes + remaining[count].len() < self.max_part_bytes {
                (count, bytes) = (count + 1, bytes + remaining[count].len() + 8);
            }
            let mut entry = Builder::with_capacity(bytes + 256);
            TRANSACTION_HEAD.fields().for_each(|it| entry.field(it));
            entry.open(ElementType::EmbeddedDocument, b"o");
            entry.open(ElementType::Array, b"applyOps");
            for (index, operation) in remaining[..count].iter().enumerate() {
                entry.element(index, ElementType::EmbeddedDocument, operation);
            }
            entry.close();
            remaining = &remaining[count..];
            if remaining.is_empty() {
                if number > 1 {
                    write_fields(&mut entry, doc! { "count": operations.len() as i64 });
                }
                entry.close();
                let (kind, value) = (
                    ElementType::Timestamp,
                    &ts_to_bits(changes[0].ts).to_le_bytes(),
                );
                entry.field(Field {
                    kind,
                    key: b"ts",
                    value,
                });
            } else {
                write_fields(&mut entry, doc! { "partialTxn": true });
                entry.close();
                write_fields(&mut entry, doc! { "ts": self.last_ts, PART_KEY: number });
            }
            if number > 1 {
                write_fields(&mut entry, doc! { "prevOpTime": { "ts": self.last_ts } });
            }
            self.write_shard_names(changes, &mut entry);
            if number > self.stored_part_count {
                output.push(entry.finish());
            }
            number += 1;
        }
    }

    fn write_shard_names(&self, changes: &[Change], entry: &mut Builder) {
        entry.open(ElementType::Array, SHARDS_KEY.as_bytes());
        for (index, same_shard) in changes
            .chunk_by(|a, b| a.shard_index == b.shard_index)
            .enumerate()
        {
            let names = self.suffixes[same_shard[0].shard_index].fields();
            for name in names.flat_map(|array| Fields::of(array.value)) {
                entry.element(index, name.kind, name.value);
            }
        }
        entry.close();
    }
}

/// An entry that only shows that the merged oplog is complete up to `ts`.
pub(super) fn build_no_op(ts: Timestamp) -> Vec<u8> {
    let entry = doc! { "op": "n", "ns": "", "o": { "msg": "merged" }, "ts": ts, SHARDS_KEY: [] };
    RawDoc::from(entry).into_buf().into_bytes()
}

fn write_fields(entry: &mut Builder, fields: bson::Document) {
    RawDoc::from(fields).fields().for_each(|it| entry.field(it));
}

fn append_fields(mut document: Vec<u8>, fields: &RawDoc) -> Vec<u8> {
    document.pop();
    document.extend_from_slice(&fields.as_bytes()[4..]);
    let len = document.len() as u32;
    document[..4].copy_from_slice(&len.to_le_bytes());
    document
}

fn split_documents(mut bytes: &[u8]) -> impl Iterator<Item = &[u8]> + Clone {
    iter::from_fn(move || bytes.split_off(..stated_len(bytes)?))
}

/// A document that changes its shard key is deleted on one shard and inserted on another, perhaps
/// several times in one transaction. A shard's operations on it form *spans*, which each end at a
/// delete. The span that finds it present must come first, and the one that leaves it present last.
fn order_operations(changes: &[Change]) -> Vec<&[u8]> {
    const FINDS_PRESENT: u8 = 0;
    const INSERTS_AND_DELETES: u8 = 1;
    const LEAVES_PRESENT: u8 = 2;
    let operations = changes
        .iter()
        .flat_map(|it| split_documents(&it.operations));
    let is_delete = |operation| get_text(operation, b"op") == Some(b"d");
    if changes.len() == 1 || !operations.clone().any(is_delete) {
        return operations.collect();
    }
    let mut ranked: Vec<(u8, &[u8])> = Vec::new();
    for change in changes {
        // For each document that this shard has inserted, the indexes of its current span.
        let mut spans: HashMap<_, Vec<usize>> = HashMap::new();
        for operation in split_documents(&change.operations) {
            let op = get_text(operation, b"op").unwrap_or_default();
            let key_document = match op {
                b"u" => find_field(operation, "o2").map_or(&[][..], |it| it.value),
                _ => get_body(operation),
            };
            let key = (get_text(operation, b"ns"), DocumentId::find(key_document));
            let mut rank = FINDS_PRESENT;
            if op == b"i" || spans.contains_key(&key) {
                spans.entry(key).or_default().push(ranked.len());
                rank = LEAVES_PRESENT;
            }
            ranked.push((rank, operation));
            if op == b"d" {
                for index in spans.remove(&key).unwrap_or_default() {
                    ranked[index].0 = INSERTS_AND_DELETES;
                }
            }
        }
    }
    ranked.sort_by_key(|&(rank, _)| rank);
    ranked.into_iter().map(|(_, operation)| operation).collect()
}
