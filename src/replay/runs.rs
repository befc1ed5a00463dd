//! Selecting a *run*: the consecutive writes of a batch that become one transaction on the target.

use std::collections::{HashMap, HashSet};

use bson::spec::ElementType;

use crate::catalog::spec::is_unique_index;
use crate::oplog::event::{EventKind, TargetEvent};
use crate::oplog::position::EntryId;
use crate::target::capped::has_lifted_limits;
use crate::target::catalog::TargetCatalog;
use crate::target::checkpoint::ApplyMode;

/// Adapts the length of a run to the target: it halves at a failure, and grows at a success.
pub(super) struct RunLimiter {
    max_len: usize,
    /// A source transaction that the target cannot commit at once.
    split_entry: Option<EntryId>,
}

impl RunLimiter {
    pub fn new() -> RunLimiter {
        RunLimiter {
            max_len: usize::MAX,
            split_entry: None,
        }
    }

    /// The writes that `events` starts with, up to the limit, a DDL event or the end of the dump.
    pub fn select_run<'a>(&self, events: &'a [TargetEvent], mode: ApplyMode) -> &'a [TargetEvent] {
        let is_barrier = |event: &TargetEvent| {
            event.is_ddl() || matches!(mode, ApplyMode::OverDump { end } if event.entry.ts > end)
        };
        let writes = &events[..events.iter().position(is_barrier).unwrap_or(events.len())];
        if self.split_entry == Some(events[0].entry) {
            let entry_len = writes.partition_point(|event| event.entry == events[0].entry);
            return &writes[..entry_len.min(self.max_len)];
        }
        // A source transaction is not split, even if it exceeds the limit.
        let limited = &writes[..writes.len().min(self.max_len)];
        let last = limited.iter().rposition(TargetEvent::ends_transaction);
        let last = last.or_else(|| writes.iter().position(TargetEvent::ends_transaction));
        &writes[..last.map_or(writes.len(), |last| last + 1)]
    }

    pub fn record_success(&mut self) {
        self.max_len = self.max_len.saturating_add(self.max_len / 4 + 1);
    }

    pub fn record_failure(&mut self, run: &[TargetEvent]) {
        self.max_len = (run.len() / 2).max(1);
    }

    /// Allows the source transaction `run` to be applied in parts.
    pub fn split_transaction(&mut self, run: &[TargetEvent]) {
        self.split_entry = Some(run[0].entry);
        self.record_failure(run);
    }
}

pub(super) fn is_single_transaction(run: &[TargetEvent]) -> bool {
    run[0].entry == run[run.len() - 1].entry
}

/// The longest prefix of `run` whose writes to capped collections can be coalesced.
///
/// An update is applied alone if the collection has a unique index: it runs after the commit, when
/// that index can no longer be avoided. If the target evicts by itself, sizes decide what it evicts,
/// so an update must not move before an insert.
///
/// Before 5.0, evictions are not logged, so an `_id` can be inserted twice with no delete. The second
/// insert starts a new run, which first deletes whatever the server treats as the same `_id`.
pub(super) fn truncate_for_capped<'a>(
    run: &'a [TargetEvent],
    catalog: &TargetCatalog,
) -> &'a [TargetEvent] {
    let (mut present, mut id_types) = (HashSet::new(), HashMap::new());
    for (index, event) in run.iter().enumerate() {
        let name = &event.namespace;
        let Some(collection) = catalog.get_cached(name).filter(|it| it.is_capped()) else {
            continue;
        };
        let id = event.find_id().expect("the mapper checked it");
        let must_truncate = match event.kind {
            EventKind::Insert if !event.flags.is_idempotent => {
                // The server can treat `_id`s as equal whose bytes differ, such as 1 and 1.0.
                let has_equivalents = match id.kind {
                    ElementType::String => collection.options.contains("collation"),
                    kind => matches!(
                        kind,
                        ElementType::EmbeddedDocument | ElementType::Decimal128
                    ),
                };
                let previous_type = id_types.insert(name, id.kind);
                let may_repeat = previous_type.is_some_and(|it| has_equivalents || it != id.kind);
                let limits = catalog.get_metadata(name).capped_limits;
                let is_unlogged = limits.is_some_and(|it| !it.is_eviction_logged);
                !present.insert((name, id)) || (may_repeat && is_unlogged)
            }
            EventKind::Delete => {
                present.remove(&(name, id));
                false
            }
            EventKind::Update if !event.flags.is_idempotent => {
                present.insert((name, id));
                let may_evict =
                    id_types.contains_key(name) && !has_lifted_limits(&collection.options);
                may_evict || collection.indexes.iter().any(is_unique_index)
            }
            _ => true,
        };
        if must_truncate {
            return &run[..index.max(1)];
        }
    }
    run
}
