//! The fifth stage: reducing a run of writes to the final state of each document.

use std::borrow::Cow;
use std::collections::HashMap;

use super::modifiers::convert_to_modifiers;
use crate::mongo::query::MAX_DOCUMENT_LEN;
use crate::oplog::document_id::{DocumentId, describe_duplicate_id, starts_with_id};
use crate::oplog::event::{EventKind, TargetEvent};
use crate::oplog::namespace::TargetNamespace;
use crate::oplog::raw_doc::find_field;
use crate::oplog::update::apply_update;
use crate::target::checkpoint::ApplyMode;

/// Why the writes to a document cannot be applied.
#[derive(Debug)]
pub(super) enum Conflict {
    /// The entries contradict each other.
    Contradiction(String),
    /// The entries do not determine the document's bytes, so only a new copy of it can.
    Undetermined(String),
}

#[derive(Debug)]
pub(super) enum DocumentState<'a> {
    Deleted,
    Known(Cow<'a, [u8]>),
    /// It is stale, and stays as it is until it is copied again.
    Unchanged,
    /// These updates need the target's version of the document.
    Unresolved(Vec<&'a [u8]>),
    /// The target applies these `$set` and `$unset` modifiers itself.
    Modified(Vec<u8>),
}

#[derive(Debug)]
pub(super) struct DocumentChange<'a> {
    pub id: DocumentId<'a>,
    /// Whether the source had the document before the run.
    pub existed: bool,
    /// Whether its first write is idempotent, so that `existed` may be wrong.
    pub is_presence_unknown: bool,
    /// The index of its last insert in the run, which decides its order in a capped collection.
    pub inserted_at: Option<usize>,
    pub state: DocumentState<'a>,
}

/// One collection's part of a run.
#[derive(Debug)]
pub(super) struct CollectionChanges<'a> {
    pub namespace: &'a TargetNamespace,
    /// In the order of their first writes.
    pub documents: Vec<DocumentChange<'a>>,
    /// The documents that are to be copied again. `None` unless the mode allows that.
    pub stale_ids: Option<Vec<DocumentId<'a>>>,
    /// See [`EventFlags::is_merged`](crate::oplog::event::EventFlags::is_merged).
    pub is_merged: bool,
    index_by_id: HashMap<DocumentId<'a>, usize>,
}

pub(super) fn coalesce_run(
    run: &[TargetEvent],
    mode: ApplyMode,
) -> Result<Vec<CollectionChanges<'_>>, Conflict> {
    let (mut collections, mut index_by_name) = (Vec::new(), HashMap::new());
    for (run_index, event) in run.iter().enumerate() {
        let index = *index_by_name
            .entry(&event.namespace)
            .or_insert(collections.len());
        if index == collections.len() {
            collections.push(CollectionChanges {
                namespace: &event.namespace,
                documents: Vec::new(),
                stale_ids: (mode == ApplyMode::InitialSync).then(Vec::new),
                is_merged: false,
                index_by_id: HashMap::new(),
            });
        }
        collections[index].add_event(event, run_index, mode)?;
    }
    Ok(collections)
}

impl<'a> CollectionChanges<'a> {
    fn add_event(
        &mut self,
        event: &'a TargetEvent,
        run_index: usize,
        mode: ApplyMode,
    ) -> Result<(), Conflict> {
        let id = event.find_id().expect("the mapper checked it");
        let index = *self.index_by_id.entry(id).or_insert(self.documents.len());
        if index == self.documents.len() {
            self.documents.push(DocumentChange {
                id,
                existed: event.kind != EventKind::Insert,
                is_presence_unknown: event.flags.is_idempotent,
                inserted_at: None,
                state: match event.kind {
                    EventKind::Insert => DocumentState::Deleted,
                    _ => DocumentState::Unresolved(Vec::new()),
                },
            });
        }
        self.is_merged |= event.flags.is_merged;
        if event.flags.is_stale && self.mark_stale(index) {
            return Ok(());
        }
        let result = self.documents[index].apply_event(event, run_index, mode);
        result.or_else(|conflict| self.mark_stale(index).ok_or(conflict))
    }

    /// Returns `false` if the mode cannot copy a document again.
    fn mark_stale(&mut self, index: usize) -> bool {
        if let Some(stale_ids) = &mut self.stale_ids {
            self.documents[index].state = DocumentState::Deleted;
            stale_ids.push(self.documents[index].id);
        }
        self.stale_ids.is_some()
    }

    /// Returns `false` if the mode cannot copy a document again.
    pub fn mark_ids_stale(&mut self, ids: &[DocumentId<'a>]) -> bool {
        ids.iter().all(|id| self.mark_stale(self.index_by_id[id]))
    }

    /// The `_id`s of the documents that are unresolved, or of all the others.
    pub fn list_ids(&self, is_unresolved: bool) -> Vec<DocumentId<'a>> {
        let changes = self.documents.iter();
        let selected = changes.filter(|it| it.is_unresolved() == is_unresolved);
        selected.map(|change| change.id).collect()
    }

    /// Marks the documents whose updates are exact only over the version that they were made for.
    pub fn mark_inexact_updates(&mut self) {
        let is_diff = |update: &&[u8]| find_field(update, "diff").is_some();
        for index in 0..self.documents.len() {
            if let DocumentState::Unresolved(updates) = &self.documents[index].state
                && (self.namespace.is_buckets() || !updates.iter().all(is_diff))
            {
                self.mark_stale(index);
                // An old bucket violates no unique index, and has its earlier measurements.
                if self.namespace.is_buckets() {
                    self.documents[index].state = DocumentState::Unchanged;
                }
            }
        }
    }

    /// Leaves a single update to the target where that is exact. Several are faster as one write.
    pub fn convert_single_updates(&mut self) {
        for change in &mut self.documents {
            if let DocumentState::Unresolved(updates) = &change.state
                && !change.is_presence_unknown
                && let [update] = updates[..]
                && let Some(modifiers) = convert_to_modifiers(update)
            {
                change.state = DocumentState::Modified(modifiers);
            }
        }
    }

    /// Applies the unresolved updates of the document `id`, if any, to the target's version `stored`.
    pub fn resolve_document(&mut self, id: DocumentId<'_>, stored: &[u8]) -> Result<(), Conflict> {
        let index_by_id: &HashMap<DocumentId<'_>, usize> = &self.index_by_id;
        let Some(&index) = index_by_id.get(&id) else {
            return Ok(());
        };
        let DocumentState::Unresolved(updates) = &self.documents[index].state else {
            return Ok(());
        };
        match patch_document(self.namespace, stored, updates) {
            Ok(document) if document.len() > MAX_DOCUMENT_LEN && self.mark_stale(index) => {}
            Ok(document) => self.documents[index].state = DocumentState::Known(document.into()),
            Err(conflict) => self.mark_stale(index).ok_or(conflict)?,
        }
        Ok(())
    }

    /// Creates the documents that an upsert did not find on the target.
    pub fn resolve_upserts(&mut self) -> Result<(), Conflict> {
        for index in 0..self.documents.len() {
            let change = &self.documents[index];
            if change.is_presence_unknown && change.is_unresolved() {
                self.resolve_document(change.id, change.id.to_document().as_bytes())?;
            }
        }
        Ok(())
    }
}

impl<'a> DocumentChange<'a> {
    fn is_unresolved(&self) -> bool {
        matches!(self.state, DocumentState::Unresolved(_))
    }

    fn apply_event(
        &mut self,
        event: &'a TargetEvent,
        run_index: usize,
        mode: ApplyMode,
    ) -> Result<(), Conflict> {
        let (name, body, is_insert) = (
            &event.namespace,
            event.body(),
            event.kind == EventKind::Insert,
        );
        let exists = !matches!(self.state, DocumentState::Deleted);
        if event.flags.is_idempotent {
            if event.kind == EventKind::Update && !exists {
                let empty = self.id.to_document().into_buf().into_bytes();
                (self.state, self.inserted_at) =
                    (DocumentState::Known(empty.into()), Some(run_index));
            }
        } else if exists && is_insert && event.flags.is_merged {
            return Err(Conflict::Undetermined(describe_duplicate_id(
                name.as_str(),
                self.id,
            )));
        } else if mode.is_consistent() && exists == is_insert {
            let reason =
                format!("it contradicts an earlier write to the same document of {name:?}");
            return Err(Conflict::Contradiction(reason));
        } else if mode.is_managed() && is_insert && !starts_with_id(body) {
            let reason =
                format!("it inserts a document into {name:?} whose first field is not _id");
            return Err(Conflict::Undetermined(reason));
        }
        match (event.kind, &mut self.state) {
            (EventKind::Insert, state) => {
                *state = DocumentState::Known(body.into());
                self.inserted_at = Some(run_index);
            }
            (EventKind::Delete, state) => *state = DocumentState::Deleted,
            (_, DocumentState::Deleted) => {}
            // A replacement.
            (_, state) if DocumentId::find(body).is_some() => {
                *state = DocumentState::Known(body.into())
            }
            (_, DocumentState::Known(document)) => {
                *document = update_document(name, document, body)?.into()
            }
            (_, DocumentState::Unresolved(updates)) => updates.push(body),
            (_, DocumentState::Modified(_) | DocumentState::Unchanged) => {
                unreachable!("updates are converted after coalescing")
            }
        }
        Ok(())
    }
}

fn update_document(
    name: &TargetNamespace,
    document: &[u8],
    update: &[u8],
) -> Result<Vec<u8>, Conflict> {
    let updated = apply_update(document, update);
    updated
        .map_err(|error| Conflict::Undetermined(format!("its update of {name:?} failed: {error}")))
}

fn patch_document(
    name: &TargetNamespace,
    stored: &[u8],
    updates: &[&[u8]],
) -> Result<Vec<u8>, Conflict> {
    let (mut document, is_bucket) = (Cow::Borrowed(stored), name.is_buckets());
    for update in updates {
        if !(is_bucket && has_appended_measurements(&document, update)) {
            document = update_document(name, &document, update)?.into();
        }
    }
    Ok(document.into_owned())
}

/// Whether a bucket, from a copy that is ahead, has what `update` appends. Patching its columns
/// would leave them partly old and partly new, which the server rejects.
fn has_appended_measurements(bucket: &[u8], update: &[u8]) -> bool {
    let get_count = |document, path| find_field(document, path)?.int32();
    let new_count = get_count(update, "diff.scontrol.u.count");
    new_count.is_some() && new_count <= get_count(bucket, "control.count")
}
