//! Comparing two deployments, collection by collection.

use super::activity::{WriteMark, find_write_since};
use super::documents::{CollectionPair, DocumentComparer, Tally};
use super::report::Comparison;
use super::schema::{VIEW_OPTION, are_comparable, compare_schemas};
use crate::catalog::listing::{Lookup, list_normalized, read_definitions};
use crate::catalog::spec::{Catalog, map_catalog};
use crate::concurrency::Deadline;
use crate::copy::partitioner::partition_collection;
use crate::mongo::error::{CommandResult, Side};
use crate::mongo::session::Session;
use crate::mongo::workers::run_parallel;
use crate::oplog::NamespaceFilter;
use crate::oplog::mapping::{ISOLATION_RULE, NamespaceMapper};
use crate::oplog::namespace::{Location, OnSource, OnTarget};

/// Takes the bytes that have just been compared, and an estimate of the total.
pub(crate) type ProgressCallback = dyn Fn(u64, u64) + Send + Sync;

/// One side, as it was when the comparison began.
struct Deployment<L> {
    session: Session,
    is_ttl_monitor_enabled: Option<bool>,
    mark: WriteMark,
    catalog: Catalog<L>,
}

impl<L: Location> Deployment<L> {
    fn read(mut session: Session, filter: &NamespaceFilter) -> CommandResult<Deployment<L>> {
        if let Some(problem) = session.find_shard_problem(filter)? {
            return Err(session.side.permanent_error(problem));
        }
        Ok(Deployment {
            is_ttl_monitor_enabled: session.is_ttl_monitor_enabled()?,
            mark: WriteMark::read(&mut session)?,
            catalog: read_catalog(&mut session, filter)?,
            session,
        })
    }

    /// Describes a change since the comparison began, if there has been one.
    fn find_change(&mut self, filter: &NamespaceFilter) -> CommandResult<Option<(Side, String)>> {
        // A change stream does not show every kind of DDL.
        let findings = compare_schemas(&self.catalog, &read_catalog(&mut self.session, filter)?);
        let change = match findings.into_differences().first() {
            Some(difference) => Some(format!("it changed {:?}", difference.namespace)),
            None => find_write_since(&mut self.session, &self.mark, filter, &self.catalog)?,
        };
        Ok(change.map(|change| (self.session.side, change)))
    }
}

fn read_catalog<L: Location>(
    session: &mut Session,
    filter: &NamespaceFilter,
) -> CommandResult<Catalog<L>> {
    let listing = list_normalized(session, filter)?;
    let mut catalog = read_definitions(session, &listing.collections, filter, Lookup::ByName)?;
    for name in &listing.buckets_without_view {
        if let Some(buckets) = catalog.get_mut(name) {
            buckets.options.insert(VIEW_OPTION, false);
        }
    }
    Ok(catalog)
}

pub(crate) fn compare_deployments(
    source: Session,
    target: Session,
    mapper: &NamespaceMapper,
    report: &ProgressCallback,
) -> CommandResult<Comparison> {
    let (filter, target_filter) = (&mapper.filter, &mapper.build_target_filter());
    let (mut source, mut target) = (
        Deployment::read(source, filter)?,
        Deployment::read(target, target_filter)?,
    );
    if !mapper.is_isolated() && target.session.is_same_deployment(&mut source.session)? {
        return Err(Side::Target.permanent_error(format!(
            "it is the same deployment as the source: {ISOLATION_RULE}"
        )));
    }
    let mut actual = target.catalog.clone();
    actual.retain(|name, _| mapper.selects_target(name));
    if source.catalog.is_empty()
        && actual.is_empty()
        && filter.list_included_databases().next().is_some()
    {
        let reason = format!("neither it nor the target has anything that {filter} takes");
        return Err(Side::Source.permanent_error(reason));
    }
    let (expected, problems) = map_catalog(&source.catalog, mapper);
    if let Some(problem) = mapper
        .find_unselected_rule()
        .or(problems.into_iter().next())
    {
        return Err(Side::Source.permanent_error(problem));
    }
    let mut comparison = Comparison::default();
    for (_, collection) in expected
        .iter()
        .filter(|(name, _)| target.catalog.contains_key(name))
    {
        comparison.views += u64::from(collection.is_view());
        comparison.collections += u64::from(!collection.is_view());
    }
    let mut findings = compare_schemas(&expected, &actual);
    let result = compare_documents(&mut source, &target, mapper, report);
    comparison.changed.extend(source.find_change(filter)?);
    comparison
        .changed
        .extend(target.find_change(target_filter)?);
    let tallies = match result {
        // A drop or a rename ends a cursor with an error.
        Err(_) if !comparison.changed.is_empty() => Vec::new(),
        result => result?,
    };
    for tally in tallies {
        comparison.documents += tally.document_count;
        comparison.expired += tally.expired_count;
        findings.merge(tally.findings);
    }
    comparison.differences = findings.into_differences();
    Ok(comparison)
}

/// Returns what each worker found.
fn compare_documents(
    source: &mut Deployment<OnSource>,
    target: &Deployment<OnTarget>,
    mapper: &NamespaceMapper,
    report: &ProgressCallback,
) -> CommandResult<Vec<Tally>> {
    let mut jobs = Vec::new();
    for (source_name, collection) in &source.catalog {
        if let Some(target_name) = mapper.map_namespace(source_name)
            && let Some(found) = target.catalog.get(&target_name)
            && are_comparable(collection, found)
        {
            for range in partition_collection(&mut source.session, source_name, collection)? {
                let target_name = target_name.clone();
                jobs.push((
                    CollectionPair {
                        source_name,
                        target_name,
                        collection,
                    },
                    range,
                ));
            }
        }
    }
    let (total_bytes, mut workers) = (jobs.iter().map(|(_, range)| range.bytes).sum(), Vec::new());
    for session in source.session.fork_workers(jobs.len())? {
        workers.push(DocumentComparer {
            source: session,
            target: target.session.fork()?,
            find_options: Default::default(),
            ttl_monitors: [source.is_ttl_monitor_enabled, target.is_ttl_monitor_enabled],
            tally: Tally::default(),
        });
    }
    run_parallel(&mut workers, &jobs, |worker, (pair, range)| {
        worker.compare_range(pair, range, Deadline::NEVER)?;
        // A capped collection is one range.
        if pair.collection.is_capped() {
            worker.compare_order(pair, i64::MAX)?;
        }
        report(range.bytes, total_bytes);
        CommandResult::Ok(())
    })?;
    Ok(workers.into_iter().map(|worker| worker.tally).collect())
}
