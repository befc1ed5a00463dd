//! Making the old deployment's collections the reversal's own, as if it had copied them.

use super::checks::check_reversal;
use super::reversal::Reversal;
use crate::catalog::listing::{Lookup, list_normalized, read_definitions};
use crate::migrate::context::{MigrationContext, SOURCE_NAME, get_state_collection};
use crate::migrate::error::Result;
use crate::migrate::late_writes::LateWrites;
use crate::migrate::ownership::take_over_target;
use crate::migrate::parallel_plan::commit_in_parallel;
use crate::mongo::error::Side;
use crate::target::capped::has_lifted_limits;
use crate::target::catalog::Plan;
use crate::target::checkpoint::Checkpoint;
use crate::target::marks::MarkSet;
use crate::target::metadata::{CappedLimits, Origin};
use crate::target::state::{TargetState, read_checkpoint};
use crate::target::ttl::disarm_collection;

/// Leaves the target in need of a round of the initial sync, with nothing to copy but what its TTLs
/// have deleted since the cutover. It can be repeated until the manifest records that it is done.
pub(in crate::migrate) fn adopt_target(
    context: &mut MigrationContext,
    reversal: &Reversal,
) -> Result<()> {
    let collection = get_state_collection(&context.spool);
    // Later, the reversal's own DDL would count as a write.
    if read_checkpoint(&mut context.target, &collection, SOURCE_NAME)?.is_none() {
        check_reversal(
            reversal,
            (&mut context.source, &context.oplog),
            &mut context.target,
        )?;
    }
    if reversal.write_block.is_owned() {
        reversal.write_block.lift(&reversal.old_uri)?;
        tracing::warn!(
            "the cutover's write block is lifted, so let nothing else write to the old source"
        );
    }
    let mut state = take_over_target(context)?;
    state.commit_checkpoint(Plan::default(), Checkpoint::begin_initial_sync)?;
    adopt_collections(context, reversal, &mut state)?;
    mark_deleted_documents(reversal, &mut state)?;
    context.manifest.has_adopted_target = true;
    context.manifest.store()
}

/// It also disarms their TTLs and lifts their size limits.
fn adopt_collections(
    context: &mut MigrationContext,
    reversal: &Reversal,
    state: &mut TargetState,
) -> Result<()> {
    let (filter, can_lift_limits) = (&reversal.mapper.filter, context.can_lift_limits()?);
    let listed = list_normalized(&mut state.session, filter)?.collections;
    let (existing, mut plans) = (
        read_definitions(&state.session, &listed, filter, Lookup::ByName)?,
        Vec::new(),
    );
    for migrated in &reversal.record.migrated {
        let Some(name) = context.mapper.map_namespace(&migrated.name.as_str().into()) else {
            continue;
        };
        // The initial sync copies a collection that is missing.
        let Some(found) = existing
            .get(&name)
            .filter(|it| it.is_view() == migrated.uuid.is_none())
        else {
            continue;
        };
        let (mut metadata, mut plan) = (state.catalog.get_metadata(&name).clone(), Plan::default());
        metadata.origin = Some(Origin {
            source_uuid: migrated.uuid,
            target_uuid: found.uuid,
            is_presharded: found.sharding.is_some(),
            is_adopted: true,
            ..Origin::default()
        });
        plan.commands
            .extend(disarm_collection(&name, found, &mut metadata));
        if let Some(limits) = CappedLimits::from_options(&found.options, true)
            && can_lift_limits
            && !has_lifted_limits(&found.options)
        {
            metadata.capped_limits = Some(limits);
            plan.commands.push(limits.build_lift(&name));
        }
        state.catalog.set_metadata(&name, metadata, &mut plan);
        plans.push((plan, None));
    }
    commit_in_parallel(state, plans)
}

/// The new deployment may have renewed any document that expired on the old one. This also fails for a
/// write that the old one has taken since the checks, as it can have after a kill.
fn mark_deleted_documents(reversal: &Reversal, state: &mut TargetState) -> Result<()> {
    let (oplog, start) = (
        reversal.open_old_oplog(&state.session)?,
        reversal.times.source_ts,
    );
    let writes = LateWrites::scan(&oplog, &reversal.mapper.filter, start, |batch| {
        let metadata = state.catalog.get_metadata(&batch.name.as_str().into());
        let Some(uuid) = metadata
            .get_source_uuid()
            .filter(|_| metadata.count_ttls() > 0)
        else {
            return Ok(false);
        };
        let state_changes = MarkSet::Stale(uuid).build_inserts(state.state_collection(), batch.ids);
        state.commit_plan(&mut Plan {
            state_changes,
            ..Plan::default()
        })?;
        Ok(true)
    })?;
    // Disarming the TTLs has changed definitions.
    if writes.has_data_change {
        writes.check_none(reversal.cutover_ts)?;
    }
    writes.check_complete(Side::Target)
}
