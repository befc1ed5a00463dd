//! Marks on single documents of a copy, stored in the state collection.
//!
//! A *stale* mark asks an initial sync to copy a document again, because updates cannot be trusted
//! to bring a version that may be ahead to the source's bytes.
//!
//! An *expiry* mark detects a document that a restored dump lost to its own TTL. A dump may lack a
//! document that an entry updates only if a later entry deletes or replaces it, which removes the
//! mark. So a mark that remains once the target is consistent is a lost document.

use bson::spec::{BinarySubtype, ElementType};
use bson::{Binary, Bson, Document, Uuid, doc};

use super::state_collection::StateCollection;
use crate::catalog::command::Command;
use crate::mongo::query::split_batches;
use crate::oplog::document_id::DocumentId;
use crate::oplog::namespace::TargetNamespace;

const MAX_MARKS_PER_COMMAND: usize = 10_000;
/// An upper bound on a statement's size without the `_id`: a namespace has at most 255 bytes.
const STATEMENT_OVERHEAD: usize = 384;

/// The set of marks that belongs to one collection.
#[derive(Clone, Copy)]
pub(crate) enum MarkSet<'a> {
    /// With the collection's UUID on the source.
    Stale(Uuid),
    Expiry(&'a TargetNamespace),
}

impl MarkSet<'_> {
    /// The `_id` of the mark on the document `id`.
    fn encode_mark(self, id: &DocumentId<'_>) -> Bson {
        let to_binary = |prefix: &[u8]| Binary {
            subtype: BinarySubtype::Generic,
            bytes: [prefix, &[id.kind as u8], id.value].concat(),
        };
        match self {
            MarkSet::Stale(uuid) => to_binary(&uuid.bytes()).into(),
            MarkSet::Expiry(name) => doc! { "expired": name.as_str(), "id": to_binary(&[]) }.into(),
        }
    }

    fn encode_batches(self, ids: &[DocumentId<'_>]) -> Vec<Vec<Bson>> {
        let get_size = |id: &DocumentId<'_>| id.value.len() + STATEMENT_OVERHEAD;
        let batches = split_batches(ids, MAX_MARKS_PER_COMMAND, get_size);
        let encode = |ids: &[DocumentId<'_>]| ids.iter().map(|id| self.encode_mark(id)).collect();
        batches.map(encode).collect()
    }

    pub fn build_inserts(self, state: &StateCollection, ids: &[DocumentId<'_>]) -> Vec<Command> {
        let to_upsert = |mark| doc! { "q": { "_id": mark }, "u": {}, "upsert": true }.into();
        let build = |marks: Vec<Bson>| {
            state.build_update(&Vec::from_iter(marks.into_iter().map(to_upsert)))
        };
        self.encode_batches(ids).into_iter().map(build).collect()
    }

    pub fn build_deletes(self, state: &StateCollection, ids: &[DocumentId<'_>]) -> Vec<Command> {
        let build = |marks| state.build_delete(doc! { "_id": { "$in": marks } });
        self.encode_batches(ids).into_iter().map(build).collect()
    }
}

pub(crate) fn build_expiry_mark_filter(name: &TargetNamespace) -> Document {
    doc! { "_id.expired": name.as_str() }
}

pub(crate) fn build_stale_mark_filter() -> Document {
    doc! { "_id": { "$type": "binData" } }
}

/// The source collection and the document that the stored stale `mark` names.
pub(crate) fn parse_stale_mark(mark: &[u8]) -> Option<(Uuid, DocumentId<'_>)> {
    // A binary value starts with its length and subtype.
    let (uuid, rest) = DocumentId::find(mark)?
        .value
        .get(5..)?
        .split_first_chunk()?;
    let (&kind, value) = rest.split_first()?;
    let kind = ElementType::from(kind)?;
    Some((Uuid::from_bytes(*uuid), DocumentId { kind, value }))
}
