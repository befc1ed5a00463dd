//! Taking over the migration's state on the target, and creating and discarding its collections.

use bson::{Document, Timestamp, Uuid, doc};

use super::context::{MigrationContext, SOURCE_NAME};
use super::error::{MigrateError, Result};
use crate::catalog::command::Command;
use crate::catalog::commands::{delete_all_documents, drop_collection};
use crate::catalog::spec::{Catalog, Collection};
use crate::format::timestamp::ShowTs;
use crate::mongo::error::{CommandError, NAMESPACE_EXISTS};
use crate::mongo::session::Session;
use crate::mongo::workers::run_parallel;
use crate::oplog::namespace::{OnTarget, TargetNamespace};
use crate::oplog::raw_doc::RawDoc;
use crate::target::balancing::resume_balancing;
use crate::target::catalog::{Plan, TargetCatalog};
use crate::target::checkpoint::Checkpoint;
use crate::target::metadata::{CollectionMetadata, Origin};
use crate::target::reservation::Reservation;
use crate::target::state::TargetState;

const SESSIONS_ID: &str = "sessions";
/// Keeps each transaction far from the server's time limit.
pub(super) const MAX_COMMANDS_PER_COMMIT: usize = 1000;

/// Ends whatever an earlier attempt still runs on the target, and completes its last commit.
pub(super) fn take_over_target(context: &MigrationContext) -> Result<TargetState> {
    let mut state = fence_target(context)?;
    state.repeat_pending()?;
    Ok(state)
}

/// Like [`take_over_target`]. If the target rejects a pending command, this discards that command's
/// collection, which the initial sync copies again.
pub(super) fn recover_target(context: &MigrationContext) -> Result<TargetState> {
    let (mut state, mut plan, mut needs_sync) = (fence_target(context)?, Plan::default(), false);
    for command in state.read_pending()? {
        let Err(error) = command.execute(&mut state.session) else {
            continue;
        };
        // An older deployment is likely to reject the definition again, and must keep its collection.
        let is_definition = ["createIndexes", "collMod"]
            .iter()
            .any(|it| command.body.contains(it));
        if error.is_data_error() && is_definition && context.reversal.is_some() {
            plan_reconcile_subject(&mut state.catalog, &command, &mut plan);
            needs_sync = true;
            continue;
        }
        if error.is_data_error() {
            plan_discard_subject(&mut state.catalog, &command, &mut plan);
        }
        if !error.is_data_error() || plan.count_commands() == 0 {
            return Err(error.into());
        }
        tracing::warn!(
            "the target: {}; that collection is copied again",
            error.reason
        );
    }
    if needs_sync || plan.count_commands() > 0 {
        state.commit_checkpoint(plan, Checkpoint::begin_initial_sync)?;
    }
    Ok(state)
}

fn fence_target(context: &MigrationContext) -> Result<TargetState> {
    let mut state = context
        .build_replay_options()
        .take_over(context.fork_target()?, SOURCE_NAME)?;
    fence_writers(&mut state).map(|()| state)
}

/// Ends what the sessions of [`start_writers`] still run.
pub(crate) fn fence_writers(state: &mut TargetState) -> Result<()> {
    let stored = state.find_documents(doc! { "_id": SESSIONS_ID }, 1)?.pop();
    let ids = stored.and_then(|stored| stored.get_bson("ids"));
    for id in ids.iter().filter_map(|ids| ids.as_array()).flatten() {
        id.as_document()
            .map_or(Ok(()), |id| state.session.kill_session(id))?;
    }
    Ok(())
}

/// Sessions for parallel writes. Their ids are stored, since a write can outlive its process.
pub(crate) fn start_writers(state: &mut TargetState, job_count: usize) -> Result<Vec<Session>> {
    let (writers, mut plan) = (state.session.fork_workers(job_count)?, Plan::default());
    let ids = doc! { "ids": Vec::from_iter(writers.iter().map(Session::id)) };
    plan.state_changes.push(
        state
            .state_collection()
            .build_upsert(SESSIONS_ID, &ids.into()),
    );
    state.commit_plan(&mut plan)?;
    Ok(writers)
}

/// Call it between the parts of a plan that need not be committed together.
pub(super) fn commit_if_large(state: &mut TargetState, plan: &mut Plan) -> Result<()> {
    if plan.count_commands() >= MAX_COMMANDS_PER_COMMIT {
        state.commit_plan(plan)?;
    }
    Ok(())
}

/// The origin of a collection, or of a view, that has the source's options as of `ts`.
pub(super) fn build_origin(source_uuid: Option<Uuid>, ts: Timestamp) -> Origin {
    Origin {
        source_uuid,
        options_as_of: Some(ts),
        ..Origin::default()
    }
}

pub(super) fn reserve_name(
    state: &TargetState,
    name: &TargetNamespace,
    options: &RawDoc,
    origin: Origin,
) -> Reservation {
    let metadata = CollectionMetadata {
        origin: Some(origin),
        ..CollectionMetadata::default()
    };
    Reservation::new(
        state.state_collection(),
        name,
        &name.to_logical(),
        options,
        metadata,
    )
}

/// Creates collections or views in parallel. Each has state changes to commit with its ownership.
pub(super) fn create_collections(
    state: &mut TargetState,
    mut jobs: &[(Reservation, Vec<Command>)],
) -> Result<()> {
    if jobs.is_empty() {
        return Ok(());
    }
    let (mut writers, state_collection) = (
        start_writers(state, jobs.len())?,
        state.state_collection().clone(),
    );
    while !jobs.is_empty() {
        let mut command_count = 0;
        let last = jobs.iter().position(|(_, state_changes)| {
            command_count += 1 + state_changes.len();
            command_count >= MAX_COMMANDS_PER_COMMIT
        });
        let batch;
        (batch, jobs) = jobs.split_at(last.map_or(jobs.len(), |last| last + 1));
        let placeholders = run_parallel(&mut writers, batch, |writer, (reservation, _)| {
            let (name, created) = (
                &reservation.namespace,
                reservation.create_placeholder(writer, &state_collection),
            );
            let created_at = reservation
                .metadata
                .origin
                .as_ref()
                .and_then(|it| it.created_at);
            let created = created.map_err(|error| {
                name_entry(error, created_at).with_namespace(&name.to_logical())
            })?;
            created.ok_or_else(|| MigrateError::name_taken(name))
        })?;
        let mut plan = Plan::default();
        for ((reservation, state_changes), placeholder) in batch.iter().zip(placeholders) {
            reservation.plan_finish(placeholder.uuid, &mut state.catalog, &mut plan);
            plan.state_changes.extend_from_slice(state_changes);
        }
        state.store_plan(state.checkpoint.clone(), plan)?;
        run_parallel(&mut writers, batch, |writer, (reservation, _)| {
            let mut commands = reservation.finish_commands.iter();
            match commands.try_for_each(|command| command.execute(writer)) {
                Err(error) if error.has_code(&[NAMESPACE_EXISTS]) => {
                    // The rename of the placeholder lost a race, and the user may not run this again.
                    drop_collection(&reservation.placeholder).execute(writer)?;
                    Err(MigrateError::name_taken(&reservation.namespace))
                }
                result => Ok(result?),
            }
        })?;
    }
    Ok(())
}

/// Adds the source's entry that last changed the definition which the target has rejected.
pub(super) fn name_entry(error: CommandError, ts: Option<Timestamp>) -> CommandError {
    match ts.filter(|_| error.is_data_error()) {
        Some(ts) => error.with_context(&format!(
            "it rejects the definition of the source's entry {}",
            ShowTs(ts)
        )),
        None => error,
    }
}

/// Plans to drop the collection `name`, even if it is presharded.
pub(super) fn plan_drop_collection(
    catalog: &mut TargetCatalog,
    name: &TargetNamespace,
    plan: &mut Plan,
) {
    plan_remove_ranges(catalog, name, plan);
    catalog.plan_drop(name, plan);
}

/// Plans to drop a collection or a view that the migration has created, or to empty a presharded one.
pub(super) fn plan_discard(catalog: &mut TargetCatalog, name: &TargetNamespace, plan: &mut Plan) {
    let origin = catalog
        .get_metadata(name)
        .origin
        .clone()
        .unwrap_or_default();
    if origin.is_presharded {
        // The user's shard key and chunks stay, for the next copy.
        plan.commands
            .push(delete_all_documents(name).require_uuid(origin.target_uuid));
        plan.commands.extend(
            origin
                .is_balancing_paused
                .then(|| resume_balancing(origin.target_uuid)),
        );
        plan_release(catalog, name, plan);
    } else if plan_remove_ranges(catalog, name, plan) {
        catalog.plan_drop(name, plan);
    } else {
        catalog.plan_drop_view(name, plan);
    }
}

/// Plans to release the ownership of `name`, whose collection is gone or another client's.
pub(super) fn plan_release(catalog: &mut TargetCatalog, name: &TargetNamespace, plan: &mut Plan) {
    plan_remove_ranges(catalog, name, plan);
    catalog.remove_metadata(name, plan);
}

/// Returns whether `name` is a managed collection, and not a view.
fn plan_remove_ranges(catalog: &TargetCatalog, name: &TargetNamespace, plan: &mut Plan) -> bool {
    let uuid = catalog.get_metadata(name).get_source_uuid();
    let delete = uuid.map(|_| {
        catalog
            .state_collection
            .build_delete(build_range_filter(uuid))
    });
    plan.state_changes.extend(delete);
    uuid.is_some()
}

/// Has the next round compare the options of the collection that `rejected` was to change.
fn plan_reconcile_subject(catalog: &mut TargetCatalog, rejected: &Command, plan: &mut Plan) {
    let names = rejected
        .get_namespace()
        .map(|it| [it.to_logical().to_buckets(), it.to_logical()]);
    for name in names.iter().flatten() {
        let mut metadata = catalog.get_metadata(name).clone();
        if let Some(origin) = &mut metadata.origin {
            origin.options_as_of = None;
        }
        catalog.set_metadata(name, metadata, plan);
    }
}

fn plan_discard_subject(catalog: &mut TargetCatalog, rejected: &Command, plan: &mut Plan) {
    let Some(name) = rejected.get_namespace() else {
        return;
    };
    if let Some(new_name) = rejected.body.get_str("to").and_then(TargetNamespace::parse) {
        // The metadata has moved to the new name, and the collection has not.
        let uuid = catalog.get_metadata(&new_name).get_required_uuid();
        plan.commands
            .push(drop_collection(&name).require_uuid(uuid));
        plan_release(catalog, &new_name, plan);
    } else {
        // A command names a time series, and the metadata names its buckets.
        plan_discard(catalog, &name.to_logical().to_buckets(), plan);
        plan_discard(catalog, &name.to_logical(), plan);
    }
}

/// What the target has under `name`, if that is still the migration's collection or view.
pub(crate) fn find_owned<'a>(
    existing: &'a Catalog<OnTarget>,
    name: &TargetNamespace,
    origin: &Origin,
) -> Option<&'a Collection> {
    let found = existing.get(name);
    found.filter(|it| origin.matches_uuid(it.uuid) && !it.is_time_series_view(name))
}

/// The `_id` under which a range is stored until it has been copied.
pub(super) fn format_range_id(source_uuid: Uuid, index: usize) -> String {
    format!("range {source_uuid} {index:06}")
}

/// A filter for the stored ranges of one collection, or of all.
pub(super) fn build_range_filter(source_uuid: Option<Uuid>) -> Document {
    let uuid = source_uuid.map(|it| it.to_string()).unwrap_or_default();
    doc! { "_id": { "$regex": format!("^range {uuid}") } }
}
