//! Rejecting the entries with which a sharded cluster moves data between its shards.
//!
//! They are not user writes. Applied to one target, a donor's deletes would remove the documents
//! that the recipient now has.

use crate::oplog::event::{EventKind, TargetEvent};
use crate::oplog::merge::selection::is_resharding_collection;
use crate::target::catalog::TargetCatalog;
use crate::target::error::{ReplayError, Result};

/// The part of `events` before the first entry that moves data. It fails if that entry is first.
pub(super) fn truncate_at_data_move<'a>(
    events: &'a [TargetEvent],
    catalog: &TargetCatalog,
) -> Result<&'a [TargetEvent]> {
    for event in events {
        let name = &event.namespace;
        let cause = if is_resharding_collection(name.as_ref()) {
            "it belongs to a resharding"
        } else if event.flags.is_from_migrate
            && !event.flags.is_merged
            && !is_local_clone(event, catalog)
        {
            "it has fromMigrate: true, so it belongs to a chunk migration or to movePrimary"
        } else {
            continue;
        };
        if events[0].entry.ts < event.entry.ts {
            return Ok(&events[..events.partition_point(|it| it.entry.ts < event.entry.ts)]);
        }
        let reason = format!(
            "{cause}, on {name:?}. The oplog of a shard cannot be replayed across such a move of data: capture the whole cluster through a mongos"
        );
        return Err(ReplayError::invalid_entry(event.entry, reason));
    }
    Ok(events)
}

/// A replica set also sets `fromMigrate` on the inserts of `convertToCapped` and
/// `cloneCollectionAsCapped`, and before 6.0 on those of a rename to another database.
fn is_local_clone(event: &TargetEvent, catalog: &TargetCatalog) -> bool {
    let (name, collection) = (&event.namespace, event.namespace.collection());
    let is_rename_copy = collection.starts_with("tmp") && collection.ends_with(".renameCollection");
    let is_capped = catalog.get_cached(name).is_some_and(|it| it.is_capped());
    event.kind == EventKind::Insert
        && (is_capped || is_rename_copy || catalog.get_metadata(name).is_missing_from_copy)
}
