//! Creating the indexes and views of a target whose documents are consistent. TTLs and the limits
//! of capped collections stay off until the cutover.

use parking_lot::Mutex;

use super::error::Result;
use super::ownership::{
    build_origin, commit_if_large, create_collections, name_entry, reserve_name, start_writers,
};
use super::schema_sync::{disarm_indexes, drop_other_indexes};
use super::sharding::drop_temporary_index;
use super::snapshot::CatalogSnapshot;
use crate::catalog::commands::{create_indexes, create_system_views};
use crate::catalog::reader::CatalogReader;
use crate::catalog::spec::get_index_name;
use crate::mongo::error::{CommandResult, Side};
use crate::mongo::workers::run_parallel;
use crate::oplog::namespace::{TargetNamespace, VIEWS};
use crate::target::capped::has_lifted_limits;
use crate::target::catalog::Plan;
use crate::target::checkpoint::Checkpoint;
use crate::target::metadata::{CappedLimits, Origin, ShardState};
use crate::target::state::TargetState;

/// `report` gets the number of collections that have their indexes, and of those that need any.
pub(crate) fn build_indexes(
    snapshot: &CatalogSnapshot,
    state: &mut TargetState,
    report: impl Fn((u64, u64)) + Sync,
) -> Result<()> {
    let (mut plan, mut jobs) = (Plan::default(), Vec::new());
    let names = Vec::from_iter(snapshot.collections.values().map(|it| &it.name));
    let mut readers = state.session.fork_command_workers(names.len())?;
    let existing = run_parallel(&mut readers, &names, |reader, name| {
        reader.read_collection(name)
    })?;
    drop(readers);
    for ((&uuid, expected), found) in snapshot.collections.iter().zip(existing) {
        let (name, definition) = (&expected.name, &expected.definition);
        let Some(found) = found.filter(|found| state.catalog.may_change(name, found.uuid)) else {
            return Err(Side::Target
                .transient_error(format!("{name:?} has been dropped"))
                .into());
        };
        let (indexes, mut metadata) = disarm_indexes(definition);
        let unfinished = definition.unfinished_indexes.iter().map(get_index_name);
        metadata.origin = Some(Origin {
            source_uuid: Some(uuid),
            options_as_of: Some(snapshot.ts),
            unfinished_indexes: unfinished.map(String::from).collect(),
            created_at: expected.source.created_at,
            target_uuid: found.uuid,
            ..state
                .catalog
                .get_metadata(name)
                .origin
                .clone()
                .unwrap_or_default()
        });
        metadata.shard_state = ShardState::new(snapshot.is_from_cluster.then_some(uuid));
        if has_lifted_limits(&found.options) {
            metadata.capped_limits = CappedLimits::from_options(&definition.options, true);
        }
        let mut commands = drop_other_indexes(name, &found, &indexes);
        // An existing index may still be building, and this waits for it.
        commands.extend((!indexes.is_empty()).then(|| create_indexes(name, indexes)));
        commands.extend(drop_temporary_index(name, definition, &found));
        jobs.extend((!commands.is_empty()).then_some((commands, expected.source.changed_at)));
        state.catalog.set_metadata(name, metadata, &mut plan);
        commit_if_large(state, &mut plan)?;
    }
    state.commit_plan(&mut plan)?;
    let (indexed_count, job_count) = (Mutex::new(0), jobs.len() as u64);
    report((0, job_count));
    create_views(snapshot, state)?;

    run_parallel(
        &mut start_writers(state, jobs.len())?,
        &jobs,
        |writer, (commands, changed_at)| {
            let result = commands.iter().try_for_each(|it| it.execute(writer));
            result.map_err(|error| name_entry(error, *changed_at))?;
            let mut count = indexed_count.lock();
            *count += 1;
            report((*count, job_count));
            CommandResult::Ok(())
        },
    )?;
    for (name, mut metadata) in state.catalog.list_metadata() {
        if let Some(origin) = &mut metadata.origin {
            origin.is_incomplete = false;
        }
        state.catalog.set_metadata(&name, metadata, &mut plan);
        commit_if_large(state, &mut plan)?;
    }
    Ok(state.commit_checkpoint(plan, Checkpoint::mark_consistent)?)
}

fn create_views(snapshot: &CatalogSnapshot, state: &mut TargetState) -> Result<()> {
    let (mut jobs, mut plan) = (Vec::new(), Plan::default());
    for (name, definition) in &snapshot.views {
        if state.catalog.get_metadata(name).origin.is_none() {
            let origin = build_origin(None, snapshot.ts);
            jobs.push((reserve_name(state, name, definition, origin), Vec::new()));
        }
    }
    create_collections(state, &jobs)?;
    for database in &snapshot.view_databases {
        let name = TargetNamespace::new(database, VIEWS);
        // What earlier entries showed about a `movePrimary` is out of date.
        state.catalog.remove_metadata(&name, &mut plan);
        if state.session.read_collection(&name)?.is_none() {
            plan.commands.extend(create_system_views(database));
        }
    }
    Ok(state.commit_plan(&mut plan)?)
}
