//! Preparing a collection of the target, so that it changes only as the entries say.

use bson::DateTime;

use super::index_planner::IndexPlanner;
use super::options::ReplayOptions;
use crate::catalog::spec::Collection;
use crate::mongo::error::Side;
use crate::mongo::probes::Version;
use crate::oplog::namespace::TargetNamespace;
use crate::target::catalog::Plan;
use crate::target::checkpoint::ApplyMode;
use crate::target::error::{ReplayError, Result};
use crate::target::marks::build_expiry_mark_filter;
use crate::target::metadata::{CappedLimits, CollectionMetadata};
use crate::target::state::TargetState;
use crate::target::ttl::disarm_collection;

/// What the next events do to a collection.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Access {
    /// They change its definition, or have not been read yet.
    Definition,
    Writes {
        /// Whether they show that the source logs the evictions of capped collections.
        is_eviction_logged: bool,
    },
}

pub(super) struct Safeguards {
    /// Whether the target started as a dump, which must have every collection.
    is_from_dump: bool,
    is_eviction_logged: Option<bool>,
    can_lift_limits: bool,
}

/// One collection, while its plan is made.
struct Preparation<'a> {
    name: &'a TargetNamespace,
    found: Collection,
    metadata: CollectionMetadata,
    plan: Plan,
}

impl Safeguards {
    pub fn new(state: &mut TargetState, options: &ReplayOptions) -> Result<Safeguards> {
        Ok(Safeguards {
            is_from_dump: options.copy_ended.is_some() || state.checkpoint.is_dump,
            is_eviction_logged: options.is_eviction_logged,
            can_lift_limits: state.session.get_feature_version()? >= Version::V6_0,
        })
    }

    /// Makes the collection `name` ready for `access`, and leaves its definition in the cache.
    pub fn prepare_collection(
        &self,
        state: &mut TargetState,
        name: &TargetNamespace,
        access: Access,
    ) -> Result<()> {
        let (found, mode) = (state.find_collection(name)?, state.mode());
        let mut step = Preparation {
            name,
            found: Collection::default(),
            metadata: state.catalog.get_metadata(name).clone(),
            plan: Plan::default(),
        };
        match found {
            Some(found) if found.is_view() && !mode.is_managed() => {}
            Some(found) if state.catalog.may_change(name, found.uuid) => {
                if let Some(origin) = &mut step.metadata.origin {
                    origin.target_uuid = found.uuid;
                }
                step.found = found;
                disarm_ttls(state, &mut step)?;
                if let Access::Writes { is_eviction_logged } = access {
                    self.prepare_capped(&mut step, mode, is_eviction_logged)?;
                }
            }
            // The DDL planner reports a missing collection, or a name that is taken.
            _ if access == Access::Definition => {}
            _ if found.is_some() || step.metadata.origin.is_some() => {
                return Err(Side::Target.permanent_error(format!(
                    "{name:?} has been dropped or replaced by another client. Drop it if it exists, \
                     and run the command again to copy it"
                )).into());
            }
            // An insert would create the collection, without the documents that the source has.
            _ if !mode.is_consistent() => {
                step.metadata.is_missing_from_copy |= self.is_from_dump || name.is_buckets();
            }
            _ if self.is_from_dump => return Err(ReplayError::missing_collection(name)),
            _ => {}
        }
        state
            .catalog
            .set_metadata(name, step.metadata, &mut step.plan);
        if step.plan.count_commands() > 0 {
            state.commit_plan(&mut step.plan)?;
            state.catalog.invalidate(name);
            state.find_collection(name)?;
        }
        Ok(())
    }

    fn prepare_capped(
        &self,
        step: &mut Preparation<'_>,
        mode: ApplyMode,
        is_eviction_seen: bool,
    ) -> Result<()> {
        let (name, is_logged) = (
            step.name,
            self.is_eviction_logged.unwrap_or(is_eviction_seen),
        );
        let Some(limits) = CappedLimits::from_options(&step.found.options, is_logged) else {
            return Ok(());
        };
        let is_over_dump = matches!(mode, ApplyMode::OverDump { .. });
        if limits.is_unlimited() {
            if let Some(stored) = &mut step.metadata.capped_limits {
                stored.is_eviction_logged |= is_logged;
            }
        } else if self.can_lift_limits && (is_logged || is_over_dump) {
            step.metadata.capped_limits = Some(limits);
            step.plan.commands.push(limits.build_lift(name));
        } else if is_logged && is_over_dump {
            return Err(Side::Target.permanent_error(format!(
                "the capped collection {name:?} could evict documents of the dump that the source \
                 kept: use a target with featureCompatibilityVersion 6.0 or later"
            )).into());
        }
        // Its writes run after their commit, when an index that rejects one can no longer be dropped.
        if !mode.is_consistent() {
            step.plan_indexes().defer_all();
        }
        Ok(())
    }
}

impl Preparation<'_> {
    fn plan_indexes(&mut self) -> IndexPlanner<'_> {
        IndexPlanner {
            name: self.name,
            found: &self.found,
            metadata: &mut self.metadata,
            plan: &mut self.plan,
            is_consistent: false,
        }
    }
}

/// Defers the indexes that may have rejected a write over a copy. Returns whether there were any.
pub(super) fn defer_constraints(state: &mut TargetState, name: &TargetNamespace) -> Result<bool> {
    let mut step = Preparation {
        name,
        found: state.find_collection(name)?.unwrap_or_default(),
        metadata: state.catalog.get_metadata(name).clone(),
        plan: Plan::default(),
    };
    step.plan_indexes().defer_constraints();
    state
        .catalog
        .set_metadata(name, step.metadata, &mut step.plan);
    state.catalog.invalidate(name);
    state.commit_plan(&mut step.plan)?;
    Ok(!step.found.indexes.is_empty())
}

fn disarm_ttls(state: &mut TargetState, step: &mut Preparation<'_>) -> Result<()> {
    let (metadata, mode) = (&mut step.metadata, state.mode());
    let was_running = metadata.count_ttls() == 0;
    let commands = disarm_collection(step.name, &step.found, metadata);
    if !commands.is_empty() && !mode.is_managed() {
        let is_monitor_enabled = state.session.is_ttl_monitor_enabled()?;
        let has_started = state.position().applied.is_some();
        let is_late = !mode.is_consistent() || (has_started && !metadata.was_armed);
        if is_late && was_running && is_monitor_enabled != Some(false) {
            metadata.ttl_ran_until = Some(DateTime::now().timestamp_millis() / 1000);
        }
        // A dump may lack any document, so one that expired there would be lost without an error.
        if !mode.is_consistent() {
            if was_running && is_monitor_enabled == Some(true) {
                return Err(ReplayError::may_have_expired(step.name));
            }
            metadata.may_have_expired = true;
            let clear_marks = state
                .state_collection()
                .build_delete(build_expiry_mark_filter(step.name));
            step.plan.state_changes.push(clear_marks);
        }
    }
    step.plan.commands.extend(commands);
    Ok(())
}
