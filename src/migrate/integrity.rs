//! Checking that the target still has the collections that the migration created.

use bson::doc;

use super::context::MigrationContext;
use super::error::Result;
use super::ownership::find_owned;
use crate::catalog::diff::is_equivalent;
use crate::catalog::spec::Catalog;
use crate::oplog::mapping::NamespaceMapper;
use crate::oplog::namespace::{OnSource, OnTarget, TargetNamespace};
use crate::target::capped::has_lifted_limits;
use crate::target::catalog::TargetCatalog;

/// The collections and views that another client has dropped or replaced.
pub(crate) fn find_lost(catalog: &TargetCatalog, existing: &Catalog<OnTarget>) -> Vec<String> {
    let mut lost = Vec::new();
    for (name, origin) in catalog.iter_origins() {
        if catalog.mapper.selects_target(name) && find_owned(existing, name, origin).is_none() {
            lost.push(name.to_logical().as_str().to_owned());
        }
    }
    lost
}

/// Whether `source` has a selected collection or view that the migration has not created.
pub(super) fn has_uncopied_collection(catalog: &TargetCatalog, source: &Catalog<OnSource>) -> bool {
    let selected = source
        .keys()
        .filter(|it| catalog.mapper.filter.selects_data(it));
    let mut names = selected.map(|name| catalog.mapper.map_namespace(name));
    names.any(|name| name.is_none_or(|it| catalog.get_metadata(&it).origin.is_none()))
}

/// The source's views that have another definition on the target. A view has no UUID to show that
/// it has been replaced.
pub(super) fn find_changed_views(
    source: &Catalog<OnSource>,
    existing: &Catalog<OnTarget>,
    mapper: &NamespaceMapper,
) -> Vec<String> {
    let mut changed = Vec::new();
    for (name, view) in source.iter().filter(|(_, it)| it.is_view()) {
        if mapper.filter.selects(name)
            && let Ok((name, options)) = mapper.map_definition(name, &view.options)
            && !existing
                .get(&name)
                .is_some_and(|it| is_equivalent(&it.options, &options))
        {
            changed.push(name.as_str().to_owned());
        }
    }
    changed
}

/// The capped collections that evict by themselves on the target, and that start with another
/// document than on the source. That happens where a limit cannot be lifted.
pub(super) fn find_diverged_capped(
    context: &mut MigrationContext,
    catalog: &TargetCatalog,
    existing: &Catalog<OnTarget>,
) -> Result<Vec<TargetNamespace>> {
    let find_oldest = |name| doc! { "find": name, "projection": { "_id": 1 }, "limit": 1 };
    let mut diverged = Vec::new();
    for (name, origin) in catalog.iter_origins() {
        if let Some(found) = find_owned(existing, name, origin)
            && found.is_capped()
            && !has_lifted_limits(&found.options)
            && !found.is_clustered()
            && let Some(source) = context.mapper.unmap_namespace(name)
            && context.source.find_all(
                source.database(),
                find_oldest(source.collection().to_owned()),
            )? != context
                .target
                .find_all(name.database(), find_oldest(name.collection().to_owned()))?
        {
            diverged.push(name.clone());
        }
    }
    Ok(diverged)
}
