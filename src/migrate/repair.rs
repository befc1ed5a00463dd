//! Dropping the collections that the user has asked to be copied again.

use super::context::MigrationContext;
use super::error::{MigrateError, Result, format_names};
use super::ownership::{commit_if_large, plan_discard};
use super::verify::store::remove_differences;
use crate::catalog::listing::list_catalog;
use crate::oplog::NamespaceFilter;
use crate::oplog::namespace::OnSource;
use crate::target::catalog::Plan;
use crate::target::checkpoint::Checkpoint;
use crate::target::state::TargetState;

/// Leaves the target in need of an initial sync, unless nothing is requested. It drops only what the
/// migration has created, and nothing at all if one of the names selects nothing.
pub(super) fn discard_requested(
    context: &mut MigrationContext,
    state: &mut TargetState,
) -> Result<()> {
    let (mut names, mapper) = (context.recopied_names.lock(), &context.mapper);
    if names.is_empty() {
        return Ok(());
    }
    let requested = names
        .iter()
        .fold(NamespaceFilter::new(), NamespaceFilter::include);
    let owned = state.catalog.iter_origins();
    let mut owned = Vec::from_iter(
        owned.filter_map(|(name, _)| Some((mapper.unmap_namespace(name)?, name.clone()))),
    );
    let source = list_catalog::<OnSource>(&mut context.source, &mapper.filter, true)?;
    let migrated = source.keys().filter(|it| mapper.filter.selects_data(it));
    let unmatched = requested.find_unmatched(migrated.chain(owned.iter().map(|it| &it.0)));
    if !unmatched.is_empty() {
        let names = format_names(&Vec::from_iter(unmatched.into_iter().map(|it| it.0)));
        let problems = vec![format!("it has nothing to copy again in {names}")];
        return Err(MigrateError::Refused { problems });
    }
    owned.retain(|(name, _)| requested.selects(name));
    state.commit_checkpoint(Plan::default(), Checkpoint::begin_initial_sync)?;
    let mut plan = Plan::default();
    for (_, name) in owned {
        plan_discard(&mut state.catalog, &name, &mut plan);
        commit_if_large(state, &mut plan)?;
    }
    state.commit_plan(&mut plan)?;
    names.clear();
    remove_differences(context.dir);
    Ok(())
}
