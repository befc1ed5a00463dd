//! Reducing one document's snapshot version and writes to its final version. It does no I/O.
//!
//! Both are encoded as sort records, whose keys order them by collection, `_id` and time.

use bson::Timestamp;

use super::document_key::is_same_id;
use crate::format::timestamp::{ShowTs, ts_from_bits, ts_to_bits};
use crate::oplog::document_id::DocumentId;
use crate::oplog::event::{EventKind, SourceEvent};
use crate::oplog::update::apply_update;

/// The position of the first write. Those of a snapshot's documents are lower.
pub(super) const FIRST_WRITE_POSITION: u64 = 1 << 63;

const STORED: u8 = 0;
const INSERT: u8 = 1;
const UPDATE: u8 = 2;
const DELETE: u8 = 3;

/// The value of a document that was read as of `ts`, or at an unknown time.
pub(super) fn encode_stored(document: &[u8], ts: Option<Timestamp>) -> Vec<u8> {
    [
        &[STORED, 0][..],
        &ts.map_or(0, ts_to_bits).to_le_bytes(),
        document,
    ]
    .concat()
}

/// The value of a write to the document `id`, which took effect at `ts`.
pub(super) fn encode_write(event: &SourceEvent, id: DocumentId<'_>, ts: Timestamp) -> Vec<u8> {
    let id_document = id.to_document();
    let (kind, parts): (_, [&[u8]; 2]) = match event.kind {
        EventKind::Insert => (INSERT, [event.body(), &[]]),
        EventKind::Update => (UPDATE, [id_document.as_bytes(), event.body()]),
        _ => (DELETE, [id_document.as_bytes(), &[]]),
    };
    let header = [kind, event.flags.is_idempotent.into()];
    [
        &header[..],
        &ts_to_bits(ts).to_le_bytes(),
        parts[0],
        parts[1],
    ]
    .concat()
}

/// One document, while its records are applied in order.
pub(super) struct DocumentFold {
    /// Until then, the snapshot may lack a document because a later entry deletes it.
    snapshot_ts: Timestamp,
    /// Whether the stored version is of an unknown time up to `snapshot_ts`.
    is_time_unknown: bool,
    /// The stored version has every write up to this time.
    stored_ts: Timestamp,
    /// The error is for a document that exists with unknown contents.
    contents: Option<Result<Vec<u8>, String>>,
    /// That of its stored version or its last insert, which orders a capped collection.
    position: u64,
}

impl DocumentFold {
    pub fn new(snapshot_ts: Timestamp) -> DocumentFold {
        DocumentFold {
            snapshot_ts,
            is_time_unknown: false,
            stored_ts: ts_from_bits(0),
            contents: None,
            position: 0,
        }
    }

    /// The error says why the document is undetermined.
    pub fn apply_record(&mut self, position: u64, value: &[u8]) -> Result<(), String> {
        let (&[kind, is_idempotent, ref ts @ ..], rest) =
            value.split_first_chunk::<10>().expect("it has a header");
        let ts = ts_from_bits(u64::from_le_bytes(*ts));
        let len = u32::from_le_bytes(*rest.first_chunk().expect("it has a document"));
        let ((document, update), is_idempotent) = (rest.split_at(len as usize), is_idempotent == 1);
        let describe = |problem: &str| {
            let id = DocumentId::find(document)
                .and_then(DocumentId::to_bson)
                .unwrap_or_default();
            format!("the entry at {} {problem}, with the _id {id}", ShowTs(ts))
        };
        match kind {
            STORED => {
                (self.stored_ts, self.is_time_unknown) = (ts, ts_to_bits(ts) == 0);
                (self.contents, self.position) = (Some(Ok(document.into())), position);
            }
            _ if ts <= self.stored_ts => {}
            DELETE => self.contents = None,
            INSERT if is_idempotent && self.contents.is_some() => {
                self.contents = Some(Ok(document.into()))
            }
            INSERT
                if self.contents.is_some() && !(self.is_time_unknown && ts <= self.snapshot_ts) =>
            {
                return Err(describe("inserts a second document"));
            }
            INSERT => (self.contents, self.position) = (Some(Ok(document.into())), position),
            _ => {
                let old = match self.contents.take() {
                    // A replacement does not depend on the old version.
                    Some(_) if DocumentId::find(update).is_some() => Ok(document.into()),
                    Some(old) => old,
                    None if is_idempotent => {
                        self.position = position;
                        Ok(document.into())
                    }
                    None => Err(describe("updates a document that the backup lacks")),
                };
                let describe_failure =
                    |error| describe(&format!("fails to update ({error}) a document"));
                let new = old.and_then(|old| apply_update(&old, update).map_err(describe_failure));
                // Later writes would have another key, and miss the document.
                if new.as_ref().is_ok_and(|new| !is_same_id(new, document)) {
                    return Err(describe("changes the type of a document's _id"));
                }
                self.contents = Some(new);
            }
        }
        Ok(())
    }

    /// The position and the final version, unless the document does not exist.
    pub fn finish(self) -> Result<Option<(u64, Vec<u8>)>, String> {
        Ok(self
            .contents
            .transpose()?
            .map(|document| (self.position, document)))
    }
}

#[cfg(test)]
mod tests {
    use bson::{Document, doc};
    use fastrand::Rng;

    use super::*;
    use crate::oplog::tests::entries::{
        build_delete, build_insert, build_update, decode_entry, to_ts,
    };

    /// Folds `entries`, which have the times from 1, over a version that was read at `read_seq`.
    fn fold_entries(
        (stored, read_seq): (Option<&Document>, Option<u64>),
        entries: &[Document],
        snapshot_seq: u64,
    ) -> Result<Option<Vec<u8>>, String> {
        let mut fold = DocumentFold::new(to_ts(snapshot_seq));
        if let Some(stored) = stored {
            fold.apply_record(
                0,
                &encode_stored(&stored.to_vec().unwrap(), read_seq.map(to_ts)),
            )?;
        }
        for (seq, entry) in (1..).zip(entries) {
            let event = decode_entry(entry.clone(), seq)?.remove(0);
            let value = encode_write(&event, event.find_id().unwrap(), to_ts(seq));
            fold.apply_record(FIRST_WRITE_POSITION + seq, &value)?;
        }
        Ok(fold.finish()?.map(|it| it.1))
    }

    /// Changes `version`, and returns the entry for that.
    fn generate_write(version: &mut Option<Document>, rng: &mut Rng) -> Document {
        let (field, value) = (rng.char('a'..='c').to_string(), rng.i32(..));
        let Some(document) = version else {
            return build_insert(
                "a.b",
                version.insert(doc! { "_id": 1, field: value }).clone(),
            );
        };
        let diff = match (rng.u8(..6), document.contains_key(&field)) {
            (0, _) => {
                *version = None;
                return build_delete("a.b", 1);
            }
            (1, _) => {
                return build_update(
                    "a.b",
                    1,
                    version.insert(doc! { "_id": 1, field: value }).clone(),
                );
            }
            (2, true) => {
                document.remove(&field);
                doc! { "d": { field: false } }
            }
            (_, is_present) => {
                document.insert(&field, value);
                doc! { (if is_present { "u" } else { "i" }): { field: value } }
            }
        };
        build_update("a.b", 1, doc! { "$v": 2, "diff": diff })
    }

    #[test]
    fn the_result_is_the_last_version_whenever_the_document_was_read() {
        for seed in 0..3000 {
            let mut rng = Rng::with_seed(seed);
            let mut version = rng.bool().then(|| doc! { "_id": 1, "a": 0 });
            let (mut versions, mut entries) = (vec![version.clone()], Vec::new());
            for _ in 0..rng.u8(..12) {
                entries.push(generate_write(&mut version, &mut rng));
                versions.push(version.clone());
            }
            let snapshot_seq = rng.u64(..versions.len() as u64);
            let read_seq = rng.u64(..=snapshot_seq);
            let (stored, expected) = (
                versions[read_seq as usize].as_ref(),
                version.map(|it| it.to_vec().unwrap()),
            );
            for time in [Some(read_seq), None] {
                assert_eq!(
                    fold_entries((stored, time), &entries, snapshot_seq),
                    Ok(expected.clone()),
                    "seed {seed}"
                );
            }
        }
    }

    #[test]
    fn a_second_document_or_an_update_of_a_missing_one_is_an_error() {
        let document = doc! { "_id": 1 };
        let insert = [build_insert("a.b", document.clone())];
        let update = [build_update(
            "a.b",
            1,
            doc! { "$v": 2, "diff": { "i": { "a": 1 } } },
        )];
        let duplicate = fold_entries((Some(&document), Some(0)), &insert, 1).unwrap_err();
        assert!(
            duplicate.contains("a second document, with the _id 1"),
            "{duplicate}"
        );
        let missing = fold_entries((None, None), &update, 1).unwrap_err();
        assert!(missing.contains("that the backup lacks"), "{missing}");
    }
}
