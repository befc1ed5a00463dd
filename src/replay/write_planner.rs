//! Choosing the commands that give one collection's documents their coalesced state.

use super::coalescer::{CollectionChanges, DocumentChange, DocumentState};
use crate::catalog::command::Command;
use crate::catalog::spec::Collection;
use crate::format::fields::Fields;
use crate::oplog::document_id::DocumentId;
use crate::oplog::namespace::TargetNamespace;
use crate::target::catalog::TargetCatalog;
use crate::target::checkpoint::ApplyMode;
use crate::target::writer::{Write, Writer};

/// From this size, the cost of a write is mostly that of its bytes.
const LARGE_DOCUMENT_LEN: usize = 4096;

/// How to give an existing document new contents.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum WriteMethod {
    /// Whichever is faster for the collection.
    Fastest,
    /// Delete all and then insert all, so that a unique index sees only the final state.
    DeleteAndInsert,
}

pub(super) struct PlannedWrite {
    pub command: Command,
    /// How many documents it must match, if the target is in the source's state.
    pub expected_count: Option<usize>,
}

pub(super) struct WritePlanner<'a> {
    pub writer: Writer<'a>,
    /// Whether it may send an update. A rejected one must be repeatable as a delete and an insert.
    pub may_update: bool,
    /// Whether the target's documents are known to exist exactly where the source's did.
    is_presence_known: bool,
    has_indexes: bool,
    /// A TTL may have deleted a document before the replay disarmed it.
    has_ttl: bool,
    /// Whether the target may accept a second document with the same `_id`.
    may_repeat_ids: bool,
    /// Whether an insert replaces any document with its `_id`, although the target can only have
    /// one if two shards do.
    may_replace_duplicate: bool,
}

impl<'a> WritePlanner<'a> {
    /// `name` must have been looked up in `catalog`.
    pub fn new(
        name: &'a TargetNamespace,
        catalog: &TargetCatalog,
        mode: ApplyMode,
        method: WriteMethod,
    ) -> Self {
        let absent = Collection::default();
        let collection = catalog.get_cached(name).unwrap_or(&absent);
        let (writer, metadata) = (Writer::new(name, collection), catalog.get_metadata(name));
        let is_presence_known = mode.is_consistent() && writer.is_transactional();
        WritePlanner {
            writer,
            may_update: is_presence_known && method == WriteMethod::Fastest,
            is_presence_known,
            has_indexes: !collection.indexes.is_empty(),
            has_ttl: metadata.count_ttls() > 0,
            may_replace_duplicate: mode == ApplyMode::InitialSync
                && metadata.was_consistent()
                && metadata.origin.as_ref().is_some_and(|it| it.may_repeat_ids),
            may_repeat_ids: catalog.is_sharded
                && (collection.sharding.is_none() || collection.may_repeat_ids()),
        }
    }

    /// The `_id`s that a cluster's shard has inserted, and that another shard may already have
    /// without any planned write failing.
    pub fn list_unchecked_inserts<'b>(
        &self,
        changes: &CollectionChanges<'b>,
    ) -> Vec<DocumentId<'b>> {
        if !changes.is_merged || !(self.is_presence_known || self.may_replace_duplicate) {
            return Vec::new();
        }
        let is_unchecked = |change: &&DocumentChange<'_>| {
            !change.existed
                && (self.may_repeat_ids
                    || self.may_replace_duplicate
                    || matches!(change.state, DocumentState::Deleted))
        };
        changes
            .documents
            .iter()
            .filter(is_unchecked)
            .map(|it| it.id)
            .collect()
    }

    /// It skips unresolved documents, which the target lacks. For a collection that is not
    /// transactional, the commands are idempotent as a sequence.
    pub fn plan_writes(&self, changes: &CollectionChanges<'_>) -> Vec<PlannedWrite> {
        let (writer, mut deletes, mut optional_deletes) = (&self.writer, Vec::new(), Vec::new());
        let (mut updates, mut upserts, mut inserts) = (Vec::new(), Vec::new(), Vec::new());
        for change in &changes.documents {
            match &change.state {
                DocumentState::Unresolved(_) | DocumentState::Unchanged => {}
                DocumentState::Modified(modifiers) => updates.push((change.id, &modifiers[..])),
                DocumentState::Known(document)
                    if change.is_presence_unknown && writer.is_capped =>
                {
                    upserts.push((change.id, &**document));
                }
                DocumentState::Known(document) if self.should_replace(change, document) => {
                    updates.push((change.id, &**document));
                }
                state => {
                    let may_have_expired = change.existed && self.has_ttl;
                    if !self.is_presence_known || change.is_presence_unknown || may_have_expired {
                        optional_deletes.push(change.id);
                    } else if change.existed {
                        deletes.push(change.id);
                    }
                    if let DocumentState::Known(document) = state {
                        inserts.push((change.inserted_at, &**document));
                    }
                }
            }
        }
        if writer.is_capped {
            inserts.sort_by_key(|&(inserted_at, _)| inserted_at);
        }
        let inserts = Vec::from_iter(inserts.into_iter().map(|(_, document)| document));
        let written = updates.iter().chain(&upserts).map(|update| update.1);
        let repairs = writer.build_timestamp_repairs(written.chain(inserts.iter().copied()));

        let checked = |(command, count): Write| PlannedWrite {
            command,
            expected_count: self.is_presence_known.then_some(count),
        };
        let unchecked = |(command, _): Write| PlannedWrite {
            command,
            expected_count: None,
        };
        let mut writes = Vec::from_iter(writer.build_deletes(&optional_deletes).map(unchecked));
        writes.extend(writer.build_deletes(&deletes).map(checked));
        writes.extend(
            writer
                .build_updates(&updates, false)
                .into_iter()
                .map(checked),
        );
        writes.extend(
            writer
                .build_updates(&upserts, true)
                .into_iter()
                .map(checked),
        );
        writes.extend(
            writer
                .build_inserts(&inserts, writer.is_transactional())
                .map(checked),
        );
        writes.extend(repairs.into_iter().map(unchecked));
        writes
    }

    fn should_replace(&self, change: &DocumentChange<'_>, document: &[u8]) -> bool {
        if !change.existed || change.is_presence_unknown || change.inserted_at.is_some() {
            return false;
        }
        let is_faster = self.has_indexes || document.len() >= LARGE_DOCUMENT_LEN;
        // The server rejects those in a replacement.
        let has_dollar_key = || Fields::of(document).any(|field| field.key.starts_with(b"$"));
        // A delete would move a capped collection's document to its end.
        self.writer.is_capped || (is_faster && self.may_update && !has_dollar_key())
    }
}
