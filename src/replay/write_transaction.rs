//! One attempt to apply a run of writes, as one transaction on the target.

use super::coalescer::{CollectionChanges, Conflict, coalesce_run};
use super::runs::is_single_transaction;
use super::write_planner::{WriteMethod, WritePlanner};
use crate::catalog::command::Command;
use crate::mongo::error::CommandError;
use crate::mongo::query::{MAX_STATEMENTS, build_finds};
use crate::mongo::session::Session;
use crate::oplog::document_id::{DocumentId, describe_duplicate_id};
use crate::oplog::event::TargetEvent;
use crate::oplog::namespace::TargetNamespace;
use crate::oplog::position::Position;
use crate::oplog::raw_doc::RawDoc;
use crate::target::catalog::TargetCatalog;
use crate::target::checkpoint::ApplyMode;
use crate::target::error::ReplayError;
use crate::target::marks::MarkSet;
use crate::target::state::TargetState;

/// A run is halved if the documents that it reads exceed this.
const MAX_FETCHED_BYTES: usize = 24 << 20;
/// The same for a single source transaction, which is split only as a last resort.
const MAX_FETCHED_BYTES_PER_TRANSACTION: usize = 64 << 20;
/// The codes for a transaction that is too large or too slow.
const TOO_LARGE_CODES: [i32; 3] = [257, 290, 388];

/// Why an attempt failed. The target has none of its writes, unless it is `Other`.
pub(super) enum RunError {
    /// The server rejected a write to this collection.
    Rejected(String, TargetNamespace),
    /// The target is not in the state that a write expects.
    Mismatch(String),
    /// See [`Conflict::Undetermined`].
    Undetermined(String),
    TooLarge(String),
    /// A failure that no single entry causes.
    Other(ReplayError),
}

impl From<ReplayError> for RunError {
    fn from(error: ReplayError) -> RunError {
        RunError::Other(error)
    }
}

impl From<CommandError> for RunError {
    fn from(error: CommandError) -> RunError {
        if error.has_code(&TOO_LARGE_CODES) {
            return RunError::TooLarge(error.reason);
        }
        RunError::Other(error.into())
    }
}

impl From<Conflict> for RunError {
    fn from(conflict: Conflict) -> RunError {
        match conflict {
            Conflict::Contradiction(reason) => RunError::Mismatch(reason),
            Conflict::Undetermined(reason) => RunError::Undetermined(reason),
        }
    }
}

impl RunError {
    fn from_write(error: CommandError, name: &TargetNamespace) -> RunError {
        if !error.is_data_error() || error.has_code(&TOO_LARGE_CODES) {
            return error.into();
        }
        RunError::Rejected(error.reason, name.clone())
    }

    fn missing_document(name: &TargetNamespace) -> RunError {
        RunError::Mismatch(format!(
            "it changes a document that the target's {name:?} lacks, so the target is not in the \
             state that the source was in. If it is a restored dump, give the time at which the dump ended"
        ))
    }
}

/// Commits `run` together with the position `end`. Each of its collections must have been looked up.
pub(super) fn apply_run(
    state: &mut TargetState,
    run: &[TargetEvent],
    end: Position,
    method: WriteMethod,
) -> Result<(), RunError> {
    let (mode, mut new) = (state.mode(), state.checkpoint.clone());
    new.position = end;
    let mut resolver = Resolver {
        is_consistent: mode.is_consistent(),
        remaining_bytes: MAX_FETCHED_BYTES,
    };
    if is_single_transaction(run) {
        resolver.remaining_bytes = MAX_FETCHED_BYTES_PER_TRANSACTION;
    }
    let mut collections = Vec::new();
    for mut changes in coalesce_run(run, mode)? {
        if is_dropped_later(changes.namespace, &state.catalog, mode) {
            continue;
        }
        let planner = WritePlanner::new(changes.namespace, &state.catalog, mode, method);
        // A capped collection would lose its order, so its documents are kept if at all possible.
        if mode == ApplyMode::InitialSync && !planner.writer.is_capped {
            changes.mark_inexact_updates();
        }
        // Only the checkpoint's owner writes to the target, and the commit checks that ownership.
        if !planner.writer.is_transactional() {
            resolver.resolve_updates(&mut state.session, &planner, &mut changes)?;
        }
        collections.push((planner, changes));
    }

    let pending = state.commit_transaction(new, |session, catalog| {
        let mut pending = Vec::new();
        for (planner, mut changes) in collections {
            let (name, is_transactional) = (changes.namespace, planner.writer.is_transactional());
            // Outside a transaction, a read could miss what a slow shard is still committing.
            if is_transactional {
                resolver.resolve_updates(session, &planner, &mut changes)?;
                check_duplicates(session, &planner, &mut changes)?;
            }
            for command in plan_marks(&changes, catalog) {
                session.run_command(&command.database, command.body)?;
            }
            for write in planner.plan_writes(&changes) {
                if !is_transactional {
                    pending.push(write.command);
                    continue;
                }
                let reply = session.run_command(&write.command.database, write.command.body);
                let count = reply
                    .map_err(|it| RunError::from_write(it, name))?
                    .get_number("n");
                if write
                    .expected_count
                    .is_some_and(|it| count != Some(it as f64))
                {
                    return Err(RunError::missing_document(name));
                }
            }
        }
        Ok(pending)
    })?;
    Ok(state.execute_all(&pending)?)
}

/// Fails, or has the inserted documents copied again, if the target already has one of their `_id`s.
fn check_duplicates(
    session: &mut Session,
    planner: &WritePlanner<'_>,
    changes: &mut CollectionChanges<'_>,
) -> Result<(), RunError> {
    let (name, ids) = (changes.namespace, planner.list_unchecked_inserts(changes));
    let head = bson::doc! { "find": name.collection(), "projection": { "_id": 1 }, "limit": 1 };
    for find in build_finds(
        &head.into(),
        &RawDoc::default(),
        &ids,
        planner.writer.is_clustered,
    ) {
        let found = session
            .find_all(name.database(), find)?
            .pop()
            .unwrap_or_default();
        if let Some(id) = DocumentId::find(found.as_bytes()) {
            let reason = describe_duplicate_id(name.as_str(), id);
            return changes
                .mark_ids_stale(&ids)
                .ok_or(RunError::Undetermined(reason));
        }
    }
    Ok(())
}

/// A copy may lack a collection, or have a view under its name. A later entry then drops it.
fn is_dropped_later(name: &TargetNamespace, catalog: &TargetCatalog, mode: ApplyMode) -> bool {
    let is_absent = catalog
        .get_cached(name)
        .map_or(name.is_buckets(), |it| it.is_view());
    (is_absent && !mode.is_consistent()) || catalog.get_metadata(name).is_missing_from_copy
}

fn plan_marks(changes: &CollectionChanges<'_>, catalog: &TargetCatalog) -> Vec<Command> {
    let (state, metadata) = (
        &catalog.state_collection,
        catalog.get_metadata(changes.namespace),
    );
    let mut commands = Vec::new();
    if let (Some(ids), Some(uuid)) = (&changes.stale_ids, metadata.get_source_uuid()) {
        commands = MarkSet::Stale(uuid).build_inserts(state, ids);
    } else if metadata.may_have_expired {
        let marks = MarkSet::Expiry(changes.namespace);
        commands = marks.build_inserts(state, &changes.list_ids(true));
        commands.extend(marks.build_deletes(state, &changes.list_ids(false)));
    }
    commands
}

/// Reads the documents that have only updates, within a memory budget.
struct Resolver {
    is_consistent: bool,
    remaining_bytes: usize,
}

impl Resolver {
    fn resolve_updates(
        &mut self,
        session: &mut Session,
        planner: &WritePlanner<'_>,
        changes: &mut CollectionChanges<'_>,
    ) -> Result<(), RunError> {
        if planner.may_update {
            changes.convert_single_updates();
        }
        let (name, ids) = (changes.namespace, changes.list_ids(true));
        let head = bson::doc! { "find": name.collection(), "batchSize": MAX_STATEMENTS as i32 };
        let classify = |error| RunError::from_write(error, name);
        for find in build_finds(
            &head.into(),
            &RawDoc::default(),
            &ids,
            planner.writer.is_clustered,
        ) {
            let mut cursor = session
                .open_cursor(name.database(), find)
                .map_err(classify)?;
            while let Some(batch) = session.fetch_batch(&mut cursor).map_err(classify)? {
                for document in batch.iter() {
                    let remaining = self.remaining_bytes.checked_sub(document.len());
                    let too_large =
                        || RunError::TooLarge("its documents need too much memory".into());
                    self.remaining_bytes = remaining.ok_or_else(too_large)?;
                    // The server also finds 1.0 for 1, which only a single `_id` can be matched to.
                    let id = if let [id] = ids[..] {
                        Some(id)
                    } else {
                        DocumentId::find(document)
                    };
                    id.map_or(Ok(()), |id| changes.resolve_document(id, document))?;
                }
            }
        }
        changes.resolve_upserts()?;
        if self.is_consistent && !changes.list_ids(true).is_empty() {
            return Err(RunError::missing_document(name));
        }
        Ok(())
    }
}
