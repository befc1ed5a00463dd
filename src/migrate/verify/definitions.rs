//! Reading and comparing options, indexes and views.

use std::collections::{BTreeMap, BTreeSet};

use bson::Uuid;

use super::queue::Problem;
use crate::catalog::command::NIL_UUID;
use crate::catalog::diff::is_equivalent;
use crate::catalog::listing::{
    Lookup, add_indexes, find_collection, list_in_databases, normalize_catalog,
};
use crate::catalog::spec::{
    Catalog, Collection, EXPIRY, get_index_name, has_effective_ttl, remove_derived_options,
};
use crate::compare::expiry::has_ttl;
use crate::compare::report::{DifferenceKind, Findings};
use crate::compare::schema::{VIEW_OPTION, are_comparable, compare_definitions};
use crate::migrate::context::MigrationContext;
use crate::migrate::error::Result;
use crate::mongo::error::{CommandResult, Side};
use crate::mongo::session::Session;
use crate::mongo::workers::{join, run_parallel};
use crate::oplog::NamespaceFilter;
use crate::oplog::mapping::NamespaceMapper;
use crate::oplog::namespace::{Location, Namespace, OnSource, OnTarget, SourceNamespace};
use crate::oplog::raw_doc::RawDoc;

/// What the last check of each name read.
#[derive(Default)]
pub(super) struct Definitions {
    pub source: Catalog<OnSource>,
    /// The names whose documents can be compared.
    comparable: BTreeSet<SourceNamespace>,
    /// The target's collections that have had the source's definition. A view has the nil UUID.
    pub matched_uuids: BTreeMap<SourceNamespace, Uuid>,
}

/// What one side has under the names that were read. Concurrent DDL can cause an error.
struct Reading<L> {
    collections: BTreeMap<Namespace<L>, CommandResult<Option<Collection>>>,
    buckets_without_view: BTreeSet<Namespace<L>>,
}

impl<L: Location> Reading<L> {
    fn read(
        session: &Session,
        filter: &NamespaceFilter,
        names: &[Namespace<L>],
    ) -> CommandResult<Reading<L>> {
        let databases = BTreeSet::from_iter(names.iter().map(|it| it.database().to_owned()));
        let listed = list_in_databases(session, &Vec::from_iter(databases))?;
        let listing = normalize_catalog(listed, filter, session.side)?;
        let (mut workers, lookup) = match session.side {
            Side::Source => (
                session.fork_workers(names.len())?,
                Lookup::for_source(session, Lookup::ByName),
            ),
            Side::Target => (session.fork_command_workers(names.len())?, Lookup::ByName),
        };
        let collections = run_parallel(&mut workers, names, |worker, name| {
            let listed = listing.collections.get(name).cloned();
            match listed.map_or(Ok(None), |it| add_indexes(worker, name, it, lookup)) {
                Err(error) if !error.is_data_error() => Err(error),
                result => Ok((name.clone(), result)),
            }
        })?;
        Ok(Reading {
            collections: collections.into_iter().collect(),
            buckets_without_view: listing.buckets_without_view,
        })
    }

    fn take_collection(&mut self, name: &Namespace<L>) -> CommandResult<Option<Collection>> {
        self.collections.remove(name).unwrap_or(Ok(None))
    }
}

impl Definitions {
    /// The source's definition, if its documents can be compared with the target's.
    pub fn get_comparable(&self, name: &SourceNamespace) -> Option<&Collection> {
        self.source
            .get(name)
            .filter(|_| self.comparable.contains(name))
    }

    /// Whether the source has documents under `name`, as far as is known.
    pub fn has_documents(&self, name: &SourceNamespace) -> bool {
        self.source.get(name).is_some_and(|it| !it.is_view())
    }

    /// The known names that a command on `name`, which can be a database or a time series, covers.
    pub fn list_covered(&self, name: &SourceNamespace) -> Vec<SourceNamespace> {
        let mut names = vec![name.clone(), name.to_buckets()];
        if name.is_database() {
            names = Vec::from_iter(self.source.keys().cloned());
        }
        names.retain(|it| it.database() == name.database() && self.source.contains_key(it));
        names
    }

    /// Reads `names` on both sides, and returns those that have a problem.
    pub fn compare_names(
        &mut self,
        context: &MigrationContext,
        names: &[SourceNamespace],
    ) -> Result<BTreeMap<SourceNamespace, Problem>> {
        let (mapper, source, target) = (&context.mapper, &context.source, &context.target);
        let target_names = Vec::from_iter(names.iter().filter_map(|it| mapper.map_namespace(it)));
        let (source, target) = join(
            || Reading::read(source, &mapper.filter, names),
            || Reading::read(target, &mapper.build_target_filter(), &target_names),
        );
        let (mut source, mut target, mut problems) = (source?, target?, BTreeMap::new());
        let mut target_only = Vec::new();
        for target_name in &target_names {
            let name = mapper.unmap_namespace(target_name).expect("it was mapped");
            self.comparable.remove(&name);
            let (expected, found) = match (
                source.take_collection(&name),
                target.take_collection(target_name),
            ) {
                (Ok(expected), Ok(found)) => (expected, found),
                (Err(error), _) | (_, Err(error)) => {
                    problems.insert(name, Problem::Rejection(error));
                    continue;
                }
            };
            let found_uuid = found.as_ref().map(|it| it.uuid.unwrap_or(NIL_UUID));
            if self.matched_uuids.get(&name) != found_uuid.as_ref() {
                self.matched_uuids.remove(&name);
            }
            let Some(mut expected) = expected else {
                self.source.remove(&name);
                target_only.extend(found.map(|found| (name, target_name, found)));
                continue;
            };
            // The replay reports a view that cannot be mapped, once it reaches that entry.
            if let Ok(options) = mapper.map_options(&name, &expected.options) {
                expected.options = options;
            }
            let found = found.map(|it| assume_restored(&expected, it));
            let mut findings =
                compare_definitions(target_name.as_str(), Some(&expected), found.as_ref());
            // The source lacks the view while `$out` runs, and the cutover checks that it has one.
            if target.buckets_without_view.contains(target_name)
                && !source.buckets_without_view.contains(&name)
            {
                findings.add_part(target_name.as_str(), DifferenceKind::Options, VIEW_OPTION);
            }
            if found.is_some_and(|it| are_comparable(&expected, &it)) {
                self.comparable.insert(name.clone());
            }
            self.source.insert(name.clone(), expected);
            if findings.is_empty() {
                self.matched_uuids
                    .extend(found_uuid.map(|uuid| (name, uuid)));
            } else {
                problems.insert(name, Problem::Differences(findings));
            }
        }

        // The target may have collections of its own, and only the migration's can be left over.
        if !target_only.is_empty() {
            let catalog = context.load_catalog()?;
            for (name, target_name, found) in target_only {
                // Old servers cannot drop `system.js`, so the migration leaves it empty.
                let was_matched =
                    self.matched_uuids.contains_key(&name) && !name.is_stored_functions();
                if was_matched || catalog.may_change(target_name, found.uuid) {
                    let findings = compare_definitions(target_name.as_str(), None, Some(&found));
                    problems.insert(name, Problem::Differences(findings));
                }
            }
        }
        Ok(problems)
    }

    /// Compares the collections that have a TTL or a size limit, which the cutover has restored.
    pub fn compare_restored(
        &self,
        target: &Session,
        mapper: &NamespaceMapper,
    ) -> CommandResult<Findings> {
        let mut jobs = Vec::new();
        for (name, expected) in &self.source {
            if has_ttl(expected) || expected.is_capped() {
                jobs.extend(mapper.map_namespace(name).map(|name| (name, expected)));
            }
        }
        let mut workers = target.fork_command_workers(jobs.len())?;
        let results = run_parallel(&mut workers, &jobs, |worker, (name, expected)| {
            // Restoring only an index changes no option, so that saves a round trip.
            let mut listed = Some(Collection {
                indexes: Vec::new(),
                ..(*expected).clone()
            });
            if expected.is_capped() || expected.options.contains(EXPIRY) {
                listed = find_collection(worker, name)?;
            }
            let found = match listed {
                Some(mut listed) => {
                    remove_derived_options(&mut listed.options);
                    add_indexes(worker, name, listed, Lookup::ByName)?
                }
                None => None,
            };
            CommandResult::Ok(compare_definitions(
                name.as_str(),
                Some(expected),
                found.as_ref(),
            ))
        })?;
        Ok(results.into_iter().collect())
    }
}

/// The names that one listing lacks or has with other options, among those of `source`.
pub(super) fn find_mismatched_names(
    source: &Catalog<OnSource>,
    target: &Catalog<OnTarget>,
    mapper: &NamespaceMapper,
) -> Vec<SourceNamespace> {
    let mut names = Vec::new();
    for (name, expected) in source.iter().filter(|it| mapper.filter.selects_data(it.0)) {
        let found = mapper.map_namespace(name).and_then(|it| target.get(&it));
        let is_equal = found.is_some_and(|found| {
            let mut options = assume_restored(expected, found.clone()).options;
            remove_derived_options(&mut options);
            mapper
                .map_options(name, &expected.options)
                .is_ok_and(|it| is_equivalent(&it, &options))
        });
        names.extend((!is_equal).then(|| name.clone()));
    }
    names
}

/// Gives `found` the TTLs and the size limits of `expected`, which it lacks until the cutover.
fn assume_restored(expected: &Collection, mut found: Collection) -> Collection {
    let copy_field = |from: &RawDoc, to: &mut RawDoc, key| match from.get(key) {
        Some(field) => to.insert_field(field),
        None => drop(to.remove(key)),
    };
    if expected.options.contains(EXPIRY) {
        copy_field(&expected.options, &mut found.options, EXPIRY);
    }
    if expected.is_capped() && found.is_capped() {
        copy_field(&expected.options, &mut found.options, "size");
        copy_field(&expected.options, &mut found.options, "max");
    }
    // A cluster's first shard to complete an index may do so before the others have begun.
    if expected.sharding.is_some() {
        let unfinished = expected.unfinished_indexes.iter().map(get_index_name);
        found
            .indexes
            .retain(|it| !unfinished.clone().any(|name| name == get_index_name(it)));
    }
    for index in &mut found.indexes {
        if let Some(original) = expected.find_index(get_index_name(index))
            && has_effective_ttl(original)
        {
            copy_field(original, index, EXPIRY);
        }
    }
    found
}
