//! Lifting the limits of capped collections, so that the target evicts nothing by itself.
//!
//! From MongoDB 5.0 the source logs each eviction as a delete. The target's own evictions would
//! differ from those over a copy that is ahead, and after a crash that leaves its size count stale.

use bson::doc;

use super::catalog::{Plan, TargetCatalog};
use super::metadata::CappedLimits;
use crate::catalog::command::Command;
use crate::catalog::commands::modify_collection;
use crate::mongo::error::NAMESPACE_NOT_FOUND;
use crate::oplog::namespace::TargetNamespace;
use crate::oplog::raw_doc::RawDoc;

/// The largest `size` that a server accepts.
const UNLIMITED_SIZE: i64 = 1 << 50;
/// The `max` that a server reports once that limit is removed.
const UNLIMITED_COUNT: i64 = i32::MAX as i64;

impl CappedLimits {
    /// Returns `None` if `options` are not those of a capped collection.
    pub fn from_options(options: &RawDoc, is_eviction_logged: bool) -> Option<CappedLimits> {
        let get = |key| options.get_number(key).map(|number| number as i64);
        options.is_true("capped").then(|| CappedLimits {
            size: get("size").unwrap_or(UNLIMITED_SIZE),
            max: get("max"),
            is_eviction_logged,
        })
    }

    pub fn is_unlimited(&self) -> bool {
        self.size >= UNLIMITED_SIZE && self.get_max_count() >= UNLIMITED_COUNT
    }

    pub fn get_max_count(&self) -> i64 {
        self.max.filter(|&max| max > 0).unwrap_or(UNLIMITED_COUNT)
    }

    /// Moves the limits of a `collMod` from `change` into `self`.
    pub fn extract_change(&mut self, change: &mut RawDoc) {
        let get = |key| change.get_number(key).map(|number| number as i64);
        self.size = get("cappedSize").unwrap_or(self.size);
        self.max = get("cappedMax").or(self.max);
        self.is_eviction_logged |= change.remove("cappedSize") | change.remove("cappedMax");
    }

    pub fn build_lift(mut self, name: &TargetNamespace) -> Command {
        (self.size, self.max) = (UNLIMITED_SIZE, self.max.map(|_| 0));
        self.build_restore(name)
    }

    pub fn build_restore(self, name: &TargetNamespace) -> Command {
        let mut change = doc! { "cappedSize": self.size };
        // A `max` that has once been set stays in the options.
        if let Some(max) = self.max {
            change.insert("cappedMax", max);
        }
        modify_collection(name, change).ignore_codes(&[NAMESPACE_NOT_FOUND])
    }
}

/// Whether `options` are those of a capped collection that has no effective limit.
pub(crate) fn has_lifted_limits(options: &RawDoc) -> bool {
    CappedLimits::from_options(options, true).is_some_and(|limits| limits.is_unlimited())
}

/// Lifts the limits in the options of a `create`.
pub(crate) fn lift_limits(options: &mut RawDoc) {
    if options.is_true("capped") {
        options.insert("size", UNLIMITED_SIZE);
        options.remove("max");
    }
}

/// Plans to restore every lifted limit. The server enforces a limit only at the next insert.
pub(crate) fn plan_restore_limits(catalog: &mut TargetCatalog, plan: &mut Plan) {
    for (name, mut metadata) in catalog.list_metadata() {
        if let Some(limits) = metadata.capped_limits.take() {
            plan.commands.push(limits.build_restore(&name));
            catalog.set_metadata(&name, metadata, plan);
            catalog.invalidate(&name);
        }
    }
}
