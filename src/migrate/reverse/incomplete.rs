//! Finding the old deployment's collections that an interrupted round has left incomplete.

use std::collections::{BTreeSet, HashSet};

use super::reversal::Reversal;

use crate::migrate::error::Result;
use crate::oplog::namespace::{STATE_DATABASE, TargetNamespace};
use crate::target::checkpoint::ApplyMode;
use crate::target::marks::{build_stale_mark_filter, parse_stale_mark};
use crate::target::state::TargetState;

/// The collections that may lack documents or indexes which both sides had, because a round removes
/// what it is going to copy again.
pub(in crate::migrate) fn find_incomplete(
    reversal: &Reversal,
    state: &mut TargetState,
) -> Result<BTreeSet<String>> {
    if state.mode() != ApplyMode::InitialSync {
        return Ok(BTreeSet::new());
    }
    let (find, mut marked_uuids) = (
        state
            .state_collection()
            .build_find(build_stale_mark_filter()),
        HashSet::new(),
    );
    state
        .session
        .visit_documents(STATE_DATABASE, find, |mark| {
            marked_uuids.extend(parse_stale_mark(mark).map(|it| it.0));
            true
        })?;
    let mut names: Vec<TargetNamespace> = Vec::new();
    for (name, origin) in state.catalog.iter_origins() {
        let is_marked = origin
            .source_uuid
            .is_some_and(|it| marked_uuids.contains(&it));

        names.extend((is_marked || origin.is_incomplete).then(|| name.clone()));
    }
    // A round drops a collection before it creates the next copy.
    let mapper = reversal.build_mapper();
    let migrated = reversal.record.migrated.iter();
    let migrated = migrated.filter_map(|it| mapper.map_namespace(&it.name.as_str().into()));
    names.extend(migrated.filter(|it| state.catalog.get_metadata(it).origin.is_none()));
    Ok(names
        .iter()
        .map(|it| it.to_logical().as_str().to_owned())
        .collect())
}
