//! The settings of a replay.

use std::time::Duration;

use bson::Timestamp;

use super::target::Target;
use crate::oplog::mapping::NamespaceMapper;
use crate::oplog::namespace::TargetNamespace;
use crate::oplog::{NamespaceFilter, NamespaceRenames};
use crate::target::catalog::{Plan, TargetCatalog};
use crate::target::error::{ReplayError, Result};
use crate::target::state::TargetState;
use crate::target::state_collection::StateCollection;

/// Settings for a [`Replayer`](super::Replayer).
#[derive(Clone, Debug)]
#[must_use]
pub struct ReplayOptions {
    pub(crate) mapper: NamespaceMapper,
    pub(super) copy_ended: Option<Timestamp>,
    pub(super) restart: bool,
    pub(super) retry_for: Duration,
    pub(super) target_is_snapshot: bool,
    pub(super) delay: Duration,
    pub(crate) state_collection: StateCollection,
    /// Whether the source logs the evictions of capped collections, if that is known.
    pub(crate) is_eviction_logged: Option<bool>,
    /// The target's collections that the entries are known to change.
    pub(super) changed_collections: Vec<TargetNamespace>,
}

impl Default for ReplayOptions {
    fn default() -> ReplayOptions {
        ReplayOptions {
            mapper: NamespaceMapper::default(),
            copy_ended: None,
            restart: false,
            retry_for: Duration::from_secs(300),
            target_is_snapshot: false,
            delay: Duration::ZERO,
            state_collection: StateCollection::Shared,
            is_eviction_logged: None,
            changed_collections: Vec::new(),
        }
    }
}

impl ReplayOptions {
    /// The default settings.
    pub fn new() -> ReplayOptions {
        ReplayOptions::default()
    }

    /// Applies only what `filter` takes. It is stored with the position, and a later run must give
    /// the same. The databases `admin`, `config` and `local` are never written.
    pub fn filter(mut self, filter: NamespaceFilter) -> ReplayOptions {
        self.mapper.filter = filter;
        self
    }

    /// Gives databases and collections other names on the target. The filter still selects by the
    /// source's names. The renames are stored with the position, and a later run must give the same.
    ///
    /// The target may be the source itself if every name that the filter includes is renamed, and no
    /// new name overlaps an included one.
    pub fn renames(mut self, renames: NamespaceRenames) -> ReplayOptions {
        self.mapper.renames = renames;
        self
    }

    /// Declares that the target is a copy of the source that was made while that took writes, and that
    /// the copy had ended by `ts`. Up to then, documents may be missing or ahead of their entries.
    /// After it, and by default always, either is an error. It is stored with the position.
    pub fn copy_ended(mut self, ts: Timestamp) -> ReplayOptions {
        self.copy_ended = Some(ts);
        self
    }

    /// Discards the stored position, filter and renames. The target keeps what was applied, so up to the old
    /// position it counts as a copy that is ahead. The default is `false`.
    pub fn restart(mut self, restart: bool) -> ReplayOptions {
        self.restart = restart;
        self
    }

    /// Sets how long to retry through a failover or an outage. The default is five minutes.
    pub fn retry_for(mut self, time: Duration) -> ReplayOptions {
        self.retry_for = time;
        self
    }

    /// Allows a target that has the source's collection UUIDs or oplog entries, as a restored volume
    /// snapshot does. The default is `false`, because the source itself looks the same.
    pub fn target_is_snapshot(mut self, is_snapshot: bool) -> ReplayOptions {
        self.target_is_snapshot = is_snapshot;
        self
    }

    /// Has [`ReplayOptions::start_spool`] apply no entry until it is `delay` old, by its `ts` and this
    /// machine's clock. Every selected TTL is then disarmed at the start. The default is no delay.
    pub fn delay(mut self, delay: Duration) -> ReplayOptions {
        self.delay = delay;
        self
    }

    /// Gives the target's TTLs and capped collections the source's settings, and applies no entry.
    /// It stops any running replayer of `source`. Returns how many TTLs it has armed.
    ///
    /// Use it after a replay has failed, since a replayer that finishes does this itself.
    pub fn arm_ttls(&self, target: Target, source: &str) -> Result<usize> {
        let mut state = self.take_over(target, source)?;
        let mut rejected = state.read_pending()?;
        match state.execute_all(&rejected) {
            Ok(()) => rejected.clear(),
            Err(ReplayError::Entry { .. }) => {}
            Err(error) => return Err(error),
        }
        let ttl_count = state.catalog.count_disarmed_ttls();
        let mut plan = state.plan_restore_settings(true)?;
        let commands = plan.commands.clone();
        // The rejected commands stay stored for a later replay, and may need the metadata.
        if !rejected.is_empty() {
            plan.state_changes.clear();
            plan.commands.extend_from_slice(&rejected);
        }
        state.store_plan(state.checkpoint.clone(), plan)?;
        state.execute_all(&commands)?;
        let plan = Plan {
            commands: rejected,
            ..Plan::default()
        };
        state.store_plan(state.checkpoint.clone(), plan)?;
        Ok(ttl_count)
    }

    pub(crate) fn create_catalog(&self) -> TargetCatalog {
        TargetCatalog::new(self.state_collection.clone(), self.mapper.clone())
    }

    pub(crate) fn take_over(&self, target: Target, source: &str) -> Result<TargetState> {
        TargetState::take_over(target.session, self.create_catalog(), source, self.restart)
    }

    /// Whether the target must be checked not to be the source. A job that manages its collections
    /// has compared the two deployments itself.
    pub(super) fn may_target_be_source(&self) -> bool {
        matches!(self.state_collection, StateCollection::Shared)
            && !self.target_is_snapshot
            && !self.mapper.is_isolated()
    }
}
