//! Ending a migration without a cutover. Each step can be repeated after a failure.

use std::mem;
use std::time::Duration;

use super::collection_record::{CollectionRecord, MigratedCollection};
use super::context::{SOURCE_NAME, get_state_collection};
use super::control::{is_running, open_directory, request_abort};
use super::driver::remove_target_state;
use super::error::{MigrateError, Result};
use super::manifest::MigrationManifest;
use super::ownership::fence_writers;
use super::reverse::find_incomplete;
use super::settings::Settings;
use super::state::MigrationState;
use super::users::remove_copied_users;
use super::write_block::WriteBlock;
use crate::catalog::command::{Command, NIL_UUID};
use crate::catalog::commands::{
    create_indexes, delete_all_documents, detach_view, drop_collection,
};
use crate::catalog::listing::list_catalog;
use crate::catalog::spec::Catalog;
use crate::concurrency::Deadline;
use crate::disk::Dir;
use crate::mongo::error::{CommandResult, ILLEGAL_OPERATION, Side};
use crate::mongo::session::Session;
use crate::mongo::workers::run_parallel;
use crate::oplog::NamespaceFilter;
use crate::oplog::namespace::{OnTarget, TargetNamespace};
use crate::target::catalog::{Plan, TargetCatalog};
use crate::target::reservation::is_placeholder;
use crate::target::state::{TargetState, read_checkpoint};
use crate::{Error, Spool};

/// A run that is stopped during a cutover may try for a minute to lift its write block.
const STOP_TIMEOUT: Duration = Duration::from_secs(90);

/// Returns the names of the collections and views that the migration has created or filled.
pub(super) fn abort_migration(settings: &Settings, drops_collections: bool) -> Result<Vec<String>> {
    // A target that is down must not keep the migration running, or the source blocked.
    let target = match settings.connect_to_same(Side::Target, &read_unfinished(settings)?) {
        Err(error @ (MigrateError::OtherMigration { .. } | MigrateError::Stopped)) => {
            return Err(error);
        }
        result => result,
    };
    let dir = open_directory(&settings.directory)?;
    let (spool, mut manifest) = (stop_other_run(settings, &dir)?, read_unfinished(settings)?);
    manifest.is_aborted = true;
    manifest.store()?;
    let lifted = lift_write_block(settings, &manifest, &dir);
    let names = target.and_then(|it| {
        clean_target(
            settings,
            it,
            &spool,
            manifest.has_adopted_target,
            drops_collections,
        )
    });
    if let Err(error) = lifted {
        let cause = names.err().unwrap_or(MigrateError::Aborted {
            dir: settings.directory.clone(),
        });
        return Err(MigrateError::WritesStillBlocked {
            cause: cause.into(),
            reason: error.to_string(),
        });
    }
    spool.close()?;
    names
}

fn read_unfinished(settings: &Settings) -> Result<MigrationManifest> {
    let dir = settings.directory.clone();
    match MigrationManifest::read(&dir)? {
        None => Err(MigrateError::NoMigration { dir }),
        Some(manifest) if manifest.resume_state >= MigrationState::CleanUp => {
            Err(MigrateError::Finished { dir })
        }
        Some(manifest) => Ok(manifest),
    }
}

/// Returns the spool once this process has its lock.
fn stop_other_run(settings: &Settings, dir: &Dir) -> Result<Spool> {
    let (_request, deadline) = (request_abort(dir)?, Deadline::after(STOP_TIMEOUT));
    loop {
        match settings.open_spool(false) {
            Err(MigrateError::Spool(Error::Locked { .. }))
                if is_running(dir)?
                    && !deadline.has_passed()
                    && !settings.monitor.cancellation.is_cancelled() => {}
            result => return result,
        }
    }
}

fn lift_write_block(settings: &Settings, manifest: &MigrationManifest, dir: &Dir) -> Result<()> {
    let block = WriteBlock { dir: dir.clone() };
    if !block.is_pending() {
        return Ok(());
    }
    settings.connect_to_same(Side::Source, manifest)?;
    block.lift(&settings.source_uri)
}

fn clean_target(
    settings: &Settings,
    mut target: Session,
    spool: &Spool,
    has_adopted_target: bool,
    drops_collections: bool,
) -> Result<Vec<String>> {
    let (collection, dir, mut state) = (
        get_state_collection(spool),
        open_directory(&settings.directory)?,
        None,
    );
    if read_checkpoint(&mut target, &collection, SOURCE_NAME)?.is_some() {
        // Without a filter it covers all that the migration has, whatever options that had.
        let catalog = TargetCatalog::new(collection.clone(), Default::default());
        let state = state.insert(TargetState::take_over(
            target.fork()?,
            catalog,
            SOURCE_NAME,
            true,
        )?);
        let existing = complete_last_commit(state)?;
        let mut record = CollectionRecord::new(&state.catalog, &existing, None);
        if let Some(reversal) = settings.reversal.as_ref().filter(|_| has_adopted_target) {
            record.incomplete = find_incomplete(reversal, state)?;
        }
        record.store(&dir)?;
        remove_copied_users(&mut target, &collection)?;
    }
    let mut record = CollectionRecord::read(&dir)?.unwrap_or_default();
    // Without the state, nothing shows that a presharded collection still has only this migration's data.
    let (kept, dropped): (Vec<_>, Vec<_>) = record
        .migrated
        .iter()
        .partition(|it| it.is_presharded && state.is_none());
    let (names, mut kept_names) = (list_names(&record.migrated), Vec::new());
    if drops_collections && !record.is_dropped {
        drop_collections(&target, &dropped)?;
        (kept_names, record.is_dropped) = (list_names(kept), true);
        record.store(&dir)?;
    }
    if let Some(state) = &mut state {
        restore_settings(state)?;
    }
    _ = remove_target_state(spool, &mut target)?;
    check_complete(
        kept_names,
        "were sharded in advance, and must be emptied by hand after an earlier abort",
    )?;
    let reason = "may lack documents or indexes that it was copying again: compare them with the new deployment";
    check_complete(record.incomplete.into_iter().collect(), reason).map(|()| names)
}

fn list_names<'a>(collections: impl IntoIterator<Item = &'a MigratedCollection>) -> Vec<String> {
    let names = collections
        .into_iter()
        .map(|it| TargetNamespace::from(it.name.as_str()));
    names
        .map(|it| it.to_logical().as_str().to_owned())
        .collect()
}

fn check_complete(names: Vec<String>, reason: &str) -> Result<()> {
    names.is_empty().ok_or(MigrateError::AbortIncomplete {
        names,
        reason: reason.into(),
    })
}

/// It also drops the placeholders, and returns what the target has then.
fn complete_last_commit(state: &mut TargetState) -> Result<Catalog<OnTarget>> {
    fence_writers(state)?;
    for command in state.read_pending()? {
        execute_or_warn(&command, &mut state.session)?;
    }
    state.clear_pending()?;
    let mut existing = list_catalog(&mut state.session, &NamespaceFilter::new(), false)?;
    let collection = state.state_collection().clone();
    for (name, _) in existing.extract_if(.., |name, found| is_placeholder(&collection, name, found))
    {
        drop_collection(&name.to_logical()).execute(&mut state.session)?;
    }
    Ok(existing)
}

/// A command that the target's data makes it reject would fail every abort.
fn execute_or_warn(command: &Command, target: &mut Session) -> CommandResult<()> {
    match command.execute(target) {
        Err(error) if error.is_data_error() => {
            tracing::warn!(
                "the target: {}; the abort continues without that",
                error.reason
            );
            Ok(())
        }
        result => result,
    }
}

/// A collection that another client has since created under one of the names is left alone.
fn drop_collections(target: &Session, collections: &[&MigratedCollection]) -> CommandResult<()> {
    let mut workers = target.fork_command_workers(collections.len())?;
    run_parallel(&mut workers, collections, |worker, collection| {
        let (name, mut commands) = (TargetNamespace::from(collection.name.as_str()), Vec::new());
        if collection.uuid.is_none() {
            commands.push(detach_view(&name));
        } else if collection.is_presharded || name.is_stored_functions() {
            commands.push(delete_all_documents(&name));
        }
        // Old servers drop `system.js` only with its database.
        let codes: &[i32] = if name.is_stored_functions() {
            &[ILLEGAL_OPERATION]
        } else {
            &[]
        };
        commands.extend(
            (!collection.is_presharded).then(|| drop_collection(&name).ignore_codes(codes)),
        );
        let uuid = collection.uuid.or(Some(NIL_UUID));
        commands
            .into_iter()
            .try_for_each(|it| it.require_uuid(uuid).execute(worker))
    })?;
    Ok(())
}

/// Gives the remaining collections their deferred indexes, TTLs, size limits and balancing.
fn restore_settings(state: &mut TargetState) -> Result<()> {
    let existing = list_catalog(&mut state.session, &NamespaceFilter::new(), false)?;
    let mut plan = Plan::default();
    for (name, mut metadata) in state.catalog.list_metadata() {
        if !existing
            .get(&name)
            .is_some_and(|it| state.catalog.may_change(&name, it.uuid))
        {
            metadata = Default::default();
        }
        for index in mem::take(&mut metadata.deferred_indexes) {
            execute_or_warn(&create_indexes(&name, vec![index]), &mut state.session)?;
        }
        // The state is dropped next, so this is not committed.
        state.catalog.set_metadata(&name, metadata, &mut plan);
    }
    let plan = state.plan_restore_settings(true)?;
    Ok(state.run_final_plan(plan)?)
}
