//! The transition from a restored dump to a target that is in the source's state.

use std::mem;

use bson::doc;

use crate::catalog::command::Command;
use crate::catalog::commands::create_indexes;
use crate::oplog::document_id::DocumentId;
use crate::oplog::namespace::TargetNamespace;
use crate::oplog::raw_doc::find_field;
use crate::target::catalog::Plan;
use crate::target::checkpoint::Checkpoint;
use crate::target::error::{ReplayError, Result};
use crate::target::marks::build_expiry_mark_filter;
use crate::target::metadata::CappedLimits;
use crate::target::state::TargetState;
use crate::target::writer::Writer;

/// Checks that the dump lacked nothing, and runs the work that was deferred until now.
pub(super) fn make_consistent(state: &mut TargetState) -> Result<()> {
    let (mut plan, mut commands) = (Plan::default(), Vec::new());
    for (name, mut metadata) in state.catalog.list_metadata() {
        if metadata.is_missing_from_copy {
            return Err(ReplayError::missing_collection(&name));
        }
        if mem::take(&mut metadata.may_have_expired)
            && !state
                .find_documents(build_expiry_mark_filter(&name), 1)?
                .is_empty()
        {
            return Err(ReplayError::may_have_expired(&name));
        }
        if let Some(limits) = metadata.capped_limits.take_if(|it| !it.is_eviction_logged) {
            commands.extend(plan_evictions(state, &name, limits)?);
        }
        if !metadata.deferred_indexes.is_empty() {
            commands.push(create_indexes(
                &name,
                mem::take(&mut metadata.deferred_indexes),
            ));
        }
        metadata.is_from_entries = false;
        state.catalog.set_metadata(&name, metadata, &mut plan);
        state.catalog.invalidate(&name);
    }
    // They run before the commit, so that an index whose build fails stays deferred.
    state.execute_all(&commands)?;
    state.commit_checkpoint(plan, Checkpoint::mark_consistent)
}

/// The commands that delete what exceeds `limits` and then restore them, for a source that does
/// not log its evictions.
fn plan_evictions(
    state: &mut TargetState,
    name: &TargetNamespace,
    limits: CappedLimits,
) -> Result<Vec<Command>> {
    let Some(collection) = state.find_collection(name)? else {
        return Ok(Vec::new());
    };
    let projection = doc! { "_id": 1, "size": { "$bsonSize": "$$ROOT" } };
    let find =
        doc! { "find": name.collection(), "projection": projection, "hint": { "$natural": -1 } };
    let (mut count, mut size, mut evicted) = (0, 0, Vec::new());
    state
        .session
        .visit_documents(name.database(), find, |document| {
            count += 1;
            size += find_field(document, "size")
                .and_then(|it| it.int32())
                .map_or(0, i64::from);
            if count > 1 && (count > limits.get_max_count() || size > limits.size) {
                evicted.push(document.to_vec());
            }
            true
        })?;
    // Oldest first, so that an interrupted deletion leaves a suffix of the collection.
    let ids = Vec::from_iter(evicted.iter().rev().filter_map(|it| DocumentId::find(it)));
    let writer = Writer::new(name, &collection);
    let deletes = writer.build_deletes(&ids).map(|(command, _)| command);
    Ok(deletes.chain([limits.build_restore(name)]).collect())
}
