//! The last stage: applying batches to the target, through transient failures.

use std::collections::BTreeMap;
use std::{mem, slice};

use tokio_util::sync::CancellationToken;

use super::batcher::EventBatch;
use super::consistency::make_consistent;
use super::ddl_planner::{DdlPlan, plan_ddl};
use super::inventory::explain_shared_uuid;
use super::options::ReplayOptions;
use super::progress::Monitor;
use super::runs::{RunLimiter, is_single_transaction, truncate_for_capped};
use super::safeguards::{Access, Safeguards, defer_constraints};
use super::sharding::truncate_at_data_move;
use super::write_planner::WriteMethod;
use super::write_transaction::{RunError, apply_run};
use crate::mongo::retry::RetryPolicy;
use crate::oplog::ddl::DdlKind;
use crate::oplog::event::{EventKind, TargetEvent};
use crate::oplog::namespace::{TargetNamespace, VIEWS};
use crate::oplog::position::Position;
use crate::target::catalog::Plan;
use crate::target::checkpoint::{ApplyMode, Checkpoint};
use crate::target::error::{ReplayError, Result};
use crate::target::metadata::ShardState;
use crate::target::state::{TargetState, load_catalog};

pub(super) struct Applier {
    pub state: TargetState,
    pub monitor: Monitor,
    /// Ends the retries.
    pub cancellation: CancellationToken,
    options: ReplayOptions,
    safeguards: Safeguards,
    limiter: RunLimiter,
}

impl Applier {
    pub fn start(mut state: TargetState, options: &ReplayOptions) -> Result<Applier> {
        let mut applier = Applier {
            safeguards: Safeguards::new(&mut state, options)?,
            cancellation: state.session.client.runtime.cancellation.child_token(),
            state,
            monitor: Monitor::default(),
            options: options.clone(),
            limiter: RunLimiter::new(),
        };
        applier.run_with_retries(Applier::prepare_target)?;
        Ok(applier)
    }

    /// Repeats `step`, which must resume from the stored position, through transient failures.
    fn run_with_retries(&mut self, mut step: impl FnMut(&mut Applier) -> Result<()>) -> Result<()> {
        let (monitor, mut is_retry) = (self.monitor.clone(), false);
        let policy = RetryPolicy::new(self.options.retry_for, &self.cancellation);
        let attempt = |policy: &mut RetryPolicy| {
            let start = self.state.position();
            let mut result = Ok(());
            if mem::replace(&mut is_retry, true) {
                result = self.state.reconnect();
            }
            result = result.and_then(|()| step(self));
            if self.state.position() != start {
                policy.reset();
            }
            result
        };
        policy.retry_operation(attempt, |error| monitor.record_failure(error))?;
        self.monitor.record_progress(self.state.position(), 0);
        Ok(())
    }

    fn prepare_target(&mut self) -> Result<()> {
        let (state, options) = (&mut self.state, &self.options);
        match state.repeat_pending() {
            // A restart is the way past a command that the target always rejects.
            Err(ReplayError::Entry { .. }) if options.restart => {}
            result => result?,
        }
        let (mut new, mut plan) = (state.checkpoint.clone(), Plan::default());
        if options.restart {
            new.restart(options.mapper.to_string(), options.copy_ended);
            // The target may have been restored since.
            for (name, mut metadata) in state.catalog.list_metadata() {
                (metadata.is_missing_from_copy, metadata.ttl_ran_until) = (false, None);
                state.catalog.set_metadata(&name, metadata, &mut plan);
            }
        } else if let Some(end) = options.copy_ended {
            new.set_dump_end(end);
        }
        // It describes the source as of the position, which another replay may have stored.
        if new.position.applied.is_none() {
            for (name, mut metadata) in state.catalog.list_metadata() {
                metadata.shard_state = ShardState::default();
                state.catalog.set_metadata(&name, metadata, &mut plan);
            }
        }
        if options.restart || new != state.checkpoint || plan.count_commands() > 0 {
            state.commit_checkpoint(plan, |checkpoint| *checkpoint = new)?;
        }
        // A TTL must not delete what a later entry renews, however long it takes to reach it.
        for name in &options.changed_collections {
            self.safeguards
                .prepare_collection(state, name, Access::Definition)?;
        }
        Ok(())
    }

    pub fn apply_batch(&mut self, batch: &EventBatch) -> Result<()> {
        self.run_with_retries(|applier| applier.apply_remaining(batch))
    }

    fn apply_remaining(&mut self, batch: &EventBatch) -> Result<()> {
        loop {
            let position = self.state.position();
            let events = batch.get_unapplied(position);
            let is_past_dump = |end| match events.first() {
                Some(next) => next.entry.ts > end,
                None => position.applied_ts() >= Some(end),
            };
            if matches!(self.state.mode(), ApplyMode::OverDump { end } if is_past_dump(end)) {
                make_consistent(&mut self.state)?;
            } else if let Some(next) = events.first() {
                let result = match next.kind {
                    EventKind::Ddl(kind) => self.apply_ddl(next, kind),
                    _ => self.apply_writes(events, batch.end),
                };
                result.map_err(|error| error.with_entry(next.entry))?;
            } else if batch.end.is_after(&position) {
                self.commit_position(batch.end, Plan::default())?;
            } else {
                return self.state.clear_pending();
            }
            let position = self.state.position();
            let applied_count = events.len() - batch.get_unapplied(position).len();
            self.monitor.record_progress(position, applied_count);
        }
    }

    fn commit_position(&mut self, position: Position, plan: Plan) -> Result<()> {
        self.state
            .commit_checkpoint(plan, |it| it.position = position)
    }

    fn apply_ddl(&mut self, event: &TargetEvent, kind: DdlKind) -> Result<()> {
        let (name, is_managed) = (&event.namespace, self.state.mode().is_managed());
        if !is_managed {
            truncate_at_data_move(slice::from_ref(event), &self.state.catalog)?;
        }
        let changes_collection = !name.is_database()
            && !kind.is_view_write()
            && name.collection() != VIEWS
            && !matches!(kind, DdlKind::Drop | DdlKind::Rename | DdlKind::Relocate);
        if changes_collection && kind != DdlKind::Create {
            self.check_was_copied(event)?;
        }
        if changes_collection {
            self.prepare_collection(event, Access::Definition)?;
        }
        let plan = match self.plan_and_reserve(event) {
            Ok(plan) => plan,
            // An initial sync compares the two catalogs, and so needs no DDL event.
            Err(error) if is_managed && !error.is_retryable() && !name.is_database() => {
                let is_unusable = changes_collection && matches!(error, ReplayError::Entry { .. });
                self.request_initial_sync(is_unusable.then_some(name))?;
                return Err(error);
            }
            Err(error) => return Err(error),
        };
        // Inside a split entry, the stored position names the previous one.
        match self.commit_position(event.position, plan) {
            Err(ReplayError::Entry { reason, .. }) => {
                Err(ReplayError::invalid_entry(event.entry, reason))
            }
            result => result,
        }
    }

    fn plan_and_reserve(&mut self, event: &TargetEvent) -> Result<Plan> {
        let mode = self.state.mode();
        let TargetState {
            session, catalog, ..
        } = &mut self.state;
        let DdlPlan {
            mut plan,
            reservation,
        } = plan_ddl(event, mode, catalog, session)?;
        if let Some(reservation) = reservation {
            let Some(created) =
                reservation.create_placeholder(session, &catalog.state_collection)?
            else {
                return Err(ReplayError::name_taken(
                    event.entry,
                    &event.namespace.to_logical(),
                ));
            };
            reservation.plan_finish(created.uuid, catalog, &mut plan);
        }
        Ok(plan)
    }

    /// Switches to [`ApplyMode::InitialSync`], so that the caller can get past an entry by copying
    /// what it changed. It drops the collection `discarded` for that.
    fn request_initial_sync(&mut self, discarded: Option<&TargetNamespace>) -> Result<()> {
        let (state, mut plan) = (&mut self.state, Plan::default());
        load_catalog(&mut state.session, &mut state.catalog)?;
        let is_presharded = |name| {
            state
                .catalog
                .get_metadata(name)
                .origin
                .as_ref()
                .is_some_and(|it| it.is_presharded)
        };
        if let Some(name) = discarded.filter(|name| !is_presharded(name)) {
            state.catalog.plan_drop(name, &mut plan);
        }
        state.commit_checkpoint(plan, Checkpoint::begin_initial_sync)
    }

    fn prepare_collection(&mut self, event: &TargetEvent, access: Access) -> Result<()> {
        let name = &event.namespace;
        // This finds a collection that the source has created since the replay began.
        if self.options.may_target_be_source()
            && event.source_uuid.is_some()
            && self
                .state
                .find_collection(name)?
                .is_some_and(|it| it.uuid == event.source_uuid)
        {
            return Err(explain_shared_uuid(name));
        }
        self.safeguards
            .prepare_collection(&mut self.state, name, access)
    }

    /// `addShard` adopts the new shard's collections, and no entry has their documents.
    fn check_was_copied(&mut self, event: &TargetEvent) -> Result<()> {
        let name = &event.namespace;
        if !event.flags.is_merged
            || self.state.mode() != ApplyMode::Replication
            || self.state.catalog.get_metadata(name).origin.is_some()
        {
            return Ok(());
        }
        self.request_initial_sync(None)?;
        Err(ReplayError::invalid_entry(
            event.entry,
            format!("{name:?} has not been copied"),
        ))
    }

    /// Prepares the collections of the next run of `events`, and returns that run.
    fn prepare_run<'a>(&mut self, events: &'a [TargetEvent]) -> Result<&'a [TargetEvent]> {
        let mut run = self.limiter.select_run(events, self.state.mode());
        // A delete from a capped collection, and an insert with `o2`, need a source of 5.0 or later.
        let shows_logged_evictions = |write: &TargetEvent| {
            write.kind == EventKind::Delete
                || (write.kind == EventKind::Insert && write.flags.has_document_key)
        };
        let mut collections = BTreeMap::new();
        for writes in run.chunk_by(|one, next| one.namespace == next.namespace) {
            let collection = collections
                .entry(&writes[0].namespace)
                .or_insert((&writes[0], &writes[0], false));
            collection.1 = &writes[writes.len() - 1];
            collection.2 |= writes.iter().any(shows_logged_evictions);
        }
        let mut plan = Plan::default();
        for (first_write, last_write, is_eviction_logged) in collections.into_values() {
            self.check_was_copied(first_write)?;
            self.prepare_collection(first_write, Access::Writes { is_eviction_logged })?;
            if last_write.flags.is_merged && self.state.mode() != ApplyMode::InitialSync {
                let (name, catalog) = (&last_write.namespace, &mut self.state.catalog);
                let mut metadata = catalog.get_metadata(name).clone();
                metadata.shard_state.record_write(last_write.source_uuid);
                catalog.set_metadata(name, metadata, &mut plan);
            }
        }
        self.state.commit_plan(&mut plan)?;
        if !self.state.mode().is_managed() {
            run = truncate_at_data_move(run, &self.state.catalog)?;
        }
        Ok(truncate_for_capped(run, &self.state.catalog))
    }

    /// Applies a run of the writes that `events` starts with, or else prepares another attempt.
    fn apply_writes(&mut self, events: &[TargetEvent], batch_end: Position) -> Result<()> {
        let (run, mode) = (self.prepare_run(events)?, self.state.mode());
        let (entry, mut end) = (run[0].entry, run[run.len() - 1].position);
        if run.len() == events.len() {
            end = batch_end;
        }
        let mut result = apply_run(&mut self.state, run, end, WriteMethod::Fastest);
        // `mongos` may route a replacement by its new shard key, and so miss the document.
        let may_be_misrouted =
            self.state.catalog.is_sharded && matches!(result, Err(RunError::Mismatch(_)));
        if matches!(result, Err(RunError::Rejected(..))) || may_be_misrouted {
            result = apply_run(&mut self.state, run, end, WriteMethod::DeleteAndInsert);
        }
        match result {
            Ok(()) => self.limiter.record_success(),
            Err(RunError::Other(error)) => {
                // A transaction that is too slow or too large can look like any transient failure.
                self.limiter.record_failure(run);
                return Err(error);
            }
            Err(RunError::Rejected(_, name))
                if !mode.is_consistent() && defer_constraints(&mut self.state, &name)? => {}
            // Bisection finds the entry at fault, with every earlier one applied.
            Err(_) if !is_single_transaction(run) => self.limiter.record_failure(run),
            Err(RunError::TooLarge(_)) if run.len() > 1 => {
                tracing::warn!(%entry, "a transaction is too large for the target, so it is applied in parts");
                self.limiter.split_transaction(run);
            }
            Err(RunError::Undetermined(reason)) if mode.is_managed() => {
                self.request_initial_sync(None)?;
                return Err(ReplayError::invalid_entry(entry, reason));
            }
            // A shard enforces the uniqueness of `_id`s and keys only among its own documents.
            Err(RunError::Rejected(reason, _))
                if mode == ApplyMode::Replication && run[0].flags.is_merged =>
            {
                self.request_initial_sync(None)?;
                return Err(ReplayError::invalid_entry(entry, reason));
            }
            Err(
                RunError::Rejected(reason, _)
                | RunError::Mismatch(reason)
                | RunError::Undetermined(reason)
                | RunError::TooLarge(reason),
            ) => return Err(ReplayError::invalid_entry(entry, reason)),
        }
        Ok(())
    }

    /// Checks that the target is consistent. Returns how many TTLs were disarmed until now.
    pub fn finish(&mut self, arms_ttls: bool) -> Result<usize> {
        if let Some(copy_ended) = self.state.checkpoint.copy_ended {
            return Err(ReplayError::NotConsistent { copy_ended });
        }
        let ttl_count = self.state.catalog.count_disarmed_ttls();
        self.run_with_retries(|applier| {
            let mut plan = applier.state.plan_restore_settings(arms_ttls)?;
            // No entry is applied to managed collections once their TTLs are being armed, and their
            // state is dropped next, with these commands.
            if arms_ttls && ttl_count > 0 && applier.state.mode().is_managed() {
                return applier.state.run_final_plan(plan);
            }
            applier.state.commit_plan(&mut plan)?;
            applier.state.clear_pending()
        })?;
        Ok(ttl_count)
    }
}
