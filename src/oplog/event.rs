//! The unit that flows through the pipeline: one write or one DDL operation.

use bson::Uuid;

use super::ddl::DdlKind;
use super::document_id::DocumentId;
use super::namespace::{Namespace, OnSource, OnTarget};
use super::position::{EntryId, Position};
use super::raw_doc::RawDoc;
use crate::format::fields::Fields;

pub(crate) type SourceEvent = ChangeEvent<OnSource>;
pub(crate) type TargetEvent = ChangeEvent<OnTarget>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum EventKind {
    Insert,
    Update,
    Delete,
    Ddl(DdlKind),
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct EventFlags {
    /// The operation, or an `applyOps` around it, has `fromMigrate: true`.
    pub is_from_migrate: bool,
    /// It is part of an `applyOps` command, so its document may or may not exist: an insert or an
    /// update is an upsert, and a delete may match nothing.
    pub is_idempotent: bool,
    /// It has `o2`, which an insert has only from MongoDB 6.0.
    pub has_document_key: bool,
    /// It is from a cluster's merged oplog, where several shards may log the same DDL, and may each
    /// have a document with the same `_id`.
    pub is_merged: bool,
    /// It must not be applied, and its document must be copied again instead.
    pub is_stale: bool,
}

#[derive(Clone, Debug)]
pub(crate) struct ChangeEvent<L> {
    pub kind: EventKind,
    /// The collection, view or database that it changes.
    pub namespace: Namespace<L>,
    /// The destination of a rename.
    pub new_namespace: Option<Namespace<L>>,
    /// The body, followed for an update by its `o2`, in one allocation.
    pub(super) bytes: Box<[u8]>,
    pub(super) body_len: usize,
    pub source_uuid: Option<Uuid>,
    pub flags: EventFlags,
    /// The entry that contains it. The batcher replaces it with the entry that commits it.
    pub entry: EntryId,
    /// The position once it is applied. The batcher assigns it.
    pub position: Position,
}

impl<L> ChangeEvent<L> {
    /// The `o` of a write, or the arguments of a DDL operation.
    pub fn body(&self) -> &[u8] {
        &self.bytes[..self.body_len]
    }

    pub fn to_arguments(&self) -> RawDoc {
        Fields::of(self.body()).collect()
    }

    pub fn find_id(&self) -> Option<DocumentId<'_>> {
        match self.kind {
            EventKind::Update => DocumentId::find(&self.bytes[self.body_len..]),
            _ => DocumentId::find(self.body()),
        }
    }

    pub fn memory_size(&self) -> usize {
        self.bytes.len() + size_of::<Self>()
    }

    pub fn is_ddl(&self) -> bool {
        matches!(self.kind, EventKind::Ddl(_))
    }

    /// Whether a reader of the target may see the state between this event and the next.
    pub fn ends_transaction(&self) -> bool {
        self.position.operations == 0
    }

    /// Replaces the arguments of a DDL operation.
    pub(super) fn set_arguments(&mut self, arguments: &RawDoc) {
        self.bytes = arguments.as_bytes().into();
        self.body_len = self.bytes.len();
    }

    pub(super) fn relocate<M>(
        self,
        namespace: Namespace<M>,
        new_namespace: Option<Namespace<M>>,
    ) -> ChangeEvent<M> {
        ChangeEvent {
            kind: self.kind,
            namespace,
            new_namespace,
            bytes: self.bytes,
            body_len: self.body_len,
            source_uuid: self.source_uuid,
            flags: self.flags,
            entry: self.entry,
            position: self.position,
        }
    }
}
