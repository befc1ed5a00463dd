//! The checks that run before a migration writes anything.

use std::collections::BTreeSet;
use std::path::Path;

use bson::doc;

use super::compatibility::find_incompatibilities;
use super::error::{MigrateError, Result, format_names};
use super::presharded::{find_presharded, find_presharding_problem};
use super::privileges::{find_privilege_problem, find_sharding_privilege_problem};
use crate::Error;
use crate::catalog::listing::{Lookup, list_catalog, list_normalized, read_definitions, read_size};
use crate::catalog::spec::{Catalog, map_catalog};
use crate::disk::Dir;
use crate::inspect::Snapshot;
use crate::mongo::error::{Side, ignore_rejection};
use crate::mongo::probes::Version;
use crate::mongo::session::Session;
use crate::mongo::workers::run_parallel;
use crate::oplog::NamespaceFilter;
use crate::oplog::mapping::{ISOLATION_RULE, NamespaceMapper};
use crate::oplog::namespace::{OnSource, OnTarget, TargetNamespace, VIEWS};
use crate::replay::ReplayError;
use crate::source::deployment::{Deployment, Source};
use crate::source::oplog::Oplog;

/// The spool needs this much to start. How much it needs later depends on the source's writes.
const MIN_FREE_BYTES: u64 = 256 << 20;
/// It is the first of [`Summary::not_copied`], unless they are copied.
pub(super) const USERS_AND_ROLES: &str = "users and roles";
const NOT_COPIED: [&str; 4] = [
    USERS_AND_ROLES,
    "server settings",
    "search indexes",
    "the databases admin, config, local, oplog_spool and __mdb_internal_*",
];

/// What a migration that has passed its checks is going to do.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Summary {
    /// The source's release, such as `7.0`.
    pub source_version: String,
    /// The target's release.
    pub target_version: String,
    /// How many collections it copies.
    pub collections: usize,
    /// How many views it copies.
    pub views: usize,
    /// The size of their documents, as the source estimates it.
    pub bytes: u64,
    /// The free space on the spool's disk.
    pub free_bytes: u64,
    /// What it does not copy, each in a few words.
    pub not_copied: Vec<String>,
    /// The names that the filter includes and the source does not have at present.
    pub unmatched: Vec<String>,
    /// How many users and roles its cutover would copy at present, if it is to copy them.
    pub users_and_roles: Option<usize>,
}

fn reject_any(problems: impl IntoIterator<Item = String>) -> Result<()> {
    let problems = Vec::from_iter(problems);
    problems
        .is_empty()
        .ok_or(MigrateError::Refused { problems })
}

/// The checks that every run makes on each deployment.
pub(crate) fn check_access<const N: usize>(
    sessions: [&mut Session; N],
    mapper: &NamespaceMapper,
) -> Result<()> {
    let (mut problems, mut is_unauthorized) = (Vec::new(), false);
    for session in sessions {
        let side = session.side;
        let filter = &match side {
            Side::Source => mapper.filter.clone(),
            Side::Target => mapper.build_target_filter(),
        };
        problems.extend(find_topology_problem(session));
        problems.extend(
            session
                .find_shard_problem(filter)?
                .map(|it| format!("the {side}: {it}")),
        );
        let missing_privilege = find_privilege_problem(session, filter)?;
        is_unauthorized |= missing_privilege.is_some();
        problems.extend(missing_privilege);
    }
    if is_unauthorized {
        return Err(MigrateError::Unauthorized { problems });
    }
    reject_any(problems)
}

fn find_topology_problem(session: &Session) -> Option<String> {
    let standalone_source = "the source is a standalone server, which has no oplog: start it with \
                             --replSet, as a replica set of one member";
    session.client.is_standalone().then(|| match session.side {
        Side::Source => standalone_source.into(),
        Side::Target => ReplayError::Standalone.to_string(),
    })
}

/// Checks that every shard of a source that is a cluster can be read.
pub(crate) fn check_shards(source: &Source, filter: &NamespaceFilter) -> Result<()> {
    let Deployment::Cluster(cluster) = &source.0 else {
        return Ok(());
    };
    let check_privileges =
        |oplog: &Oplog| match find_privilege_problem(&mut oplog.start_session()?, filter)? {
            Some(problem) => Err(Side::Source.permanent_error(problem)),
            None => Ok(()),
        };
    let errors = cluster.find_problems(check_privileges)?;
    let is_unauthorized = errors.iter().any(|it| !it.is_transient);
    let problems = Vec::from_iter(errors.into_iter().map(|it| it.reason));
    if is_unauthorized {
        return Err(MigrateError::Unauthorized { problems });
    }
    reject_any(problems)
}

/// Fails if the migration could read its own writes.
pub(super) fn check_distinct(
    source: &mut Session,
    target: &mut Session,
    mapper: &NamespaceMapper,
) -> Result<()> {
    let has_conflict = !mapper.is_isolated() && source.is_same_deployment(target)?;
    reject_any(
        has_conflict.then(|| {
            format!("the source and the target are the same deployment: {ISOLATION_RULE}")
        }),
    )
}

/// Rejects a target that is older than the source's `release` and `feature_version`.
pub(crate) fn check_versions(
    release: Version,
    feature_version: Version,
    target: &mut Session,
) -> Result<()> {
    let (old, new) = (
        release.without_patch(),
        target.get_version()?.without_patch(),
    );
    reject_any(
        (new < old).then(|| {
            format!("the target is MongoDB {new}, which is older than the source's {old}")
        }),
    )?;
    let (old, new) = (feature_version, target.get_feature_version()?);
    reject_any((new < old).then(|| {
        format!(
            "the target's featureCompatibilityVersion is {new}, which is older than the source's \
             {old}: raise it with setFeatureCompatibilityVersion"
        )
    }))
}

/// The checks of a new migration's versions, collections and free space.
pub(super) fn check_contents(
    directory: &Path,
    source: &mut Session,
    target: &mut Session,
    mapper: &NamespaceMapper,
) -> Result<Summary> {
    let filter = &mapper.filter;
    let names_views = filter.names_system_views();
    reject_any(
        names_views.then(|| format!("the filter names {VIEWS}: name the views themselves")),
    )?;
    reject_any(mapper.find_unselected_rule())?;
    check_distinct(source, target, mapper)?;
    // The driver rejects a source before 4.4.
    let source_version = source.get_version()?;
    check_versions(source_version, source.get_feature_version()?, target)?;

    let listed: Catalog<OnSource> = list_normalized(source, filter)?.collections;
    let selected = read_definitions(
        source,
        &listed,
        filter,
        Lookup::for_source(source, Lookup::ByUuid),
    )?;
    let collections = Vec::from_iter(selected.iter().filter(|(_, it)| !it.is_view()));
    let mut workers = source.fork_workers(collections.len())?;
    let sizes = run_parallel(&mut workers, &collections, |worker, (name, _)| {
        read_size(worker, name)
    })?;
    let mut not_copied = Vec::from(NOT_COPIED.map(String::from));
    for name in listed.keys().filter(|name| name.is_server_owned()) {
        not_copied.extend(
            (filter.selects(name) && name.collection() != VIEWS).then(|| format!("{name:?}")),
        );
    }
    let unmatched = filter.find_unmatched(selected.keys()).into_iter();
    let existing_directory = directory.ancestors().find(|path| path.is_dir());
    let summary = Summary {
        source_version: source_version.to_string(),
        target_version: target.get_version()?.to_string(),
        collections: collections.len(),
        views: selected.len() - collections.len(),
        bytes: sizes.iter().map(|size| size.bytes).sum(),
        free_bytes: Dir::open(existing_directory.unwrap_or(Path::new(".")))?.free_space()?,
        not_copied,
        unmatched: unmatched.map(|(name, _)| name).collect(),
        users_and_roles: None,
    };

    let ((expected, mut problems), target_filter) =
        (map_catalog(&selected, mapper), mapper.build_target_filter());
    let (conflicts, has_presharded) = find_name_conflicts(target, &expected, &target_filter)?;
    problems.extend(conflicts);
    // A misspelled rule would put the data under its old name.
    for (name, _) in mapper
        .build_renamed_filter()
        .find_unmatched(selected.keys())
    {
        problems.push(format!("the source has no {name:?} to rename"));
    }
    if target.client.is_sharded
        && (source.client.is_sharded || has_presharded)
        && let Some(problem) = find_sharding_privilege_problem(target, &target_filter)?
    {
        return Err(MigrateError::Unauthorized {
            problems: vec![problem],
        });
    }
    problems.extend(find_incompatibilities(&expected, target)?);
    if selected.is_empty() && !summary.unmatched.is_empty() {
        problems.push(format!("the source has nothing that {filter} takes"));
    }
    if summary.free_bytes < MIN_FREE_BYTES {
        let (free, needed) = (summary.free_bytes >> 20, MIN_FREE_BYTES >> 20);
        problems.push(format!(
            "the disk of {directory:?} has {free} MiB free, and the spool needs at least {needed} MiB"
        ));
    }
    let stored_bytes: u64 = sizes.iter().map(|size| size.stored_bytes).sum();
    if let Some(free) = read_free_bytes(target)?.filter(|&free| free < stored_bytes) {
        let (free, needed) = (free >> 20, stored_bytes >> 20);
        problems.push(format!(
            "the target's disk has {free} MiB free, and the copy needs about {needed} MiB"
        ));
    }
    reject_any(problems).map(|()| summary)
}

/// Another program's records would be consumed as if the target had them.
pub(super) fn check_has_no_records(directory: &Path) -> Result<()> {
    match Snapshot::open(directory) {
        Ok(spool) if spool.summary().write_seq > 0 => Err(MigrateError::OtherMigration {
            dir: directory.into(),
            reason: "holds a spool that is no migration's: use a new directory".into(),
        }),
        Ok(_) | Err(Error::NotFound { .. }) => Ok(()),
        Err(error) => Err(error.into()),
    }
}

/// Also returns whether the target has a presharded collection, which is no conflict.
pub(crate) fn find_name_conflicts(
    target: &mut Session,
    mapped: &Catalog<OnTarget>,
    filter: &NamespaceFilter,
) -> Result<(Vec<String>, bool)> {
    let existing = list_catalog::<OnTarget>(target, filter, false)?;
    let existing = BTreeSet::from_iter(existing.keys().map(TargetNamespace::to_logical));
    let (mut problems, mut conflicts, mut has_presharded) = (Vec::new(), Vec::new(), false);
    for (name, expected) in mapped
        .iter()
        .filter(|it| existing.contains(&it.0.to_logical()))
    {
        match find_presharded(target, name)? {
            Some(found) => {
                problems.extend(find_presharding_problem(name, expected, &found));
                has_presharded = true;
            }
            None => conflicts.push(name.to_logical().as_str().to_owned()),
        }
    }
    if !conflicts.is_empty() {
        conflicts.sort_unstable();
        let exception = match target.client.is_sharded {
            true => {
                ". An empty, sharded collection is accepted if the target's user has the role clusterManager"
            }
            false => "",
        };
        problems.push(format!(
            "the target already has {}: drop what it has of the source's, or exclude that{exception}",
            format_names(&conflicts)
        ));
    }
    Ok((problems, has_presharded))
}

/// `None` if the target does not report it. Through `mongos`, it would be the config server's.
fn read_free_bytes(target: &mut Session) -> Result<Option<u64>> {
    if target.client.is_sharded {
        return Ok(None);
    }
    let stats = ignore_rejection(target.run_admin(doc! { "dbStats": 1 }))?.unwrap_or_default();
    let get = |key| stats.get_number(key).filter(|&bytes| bytes > 0.0);
    let sizes = get("fsTotalSize").zip(get("fsUsedSize"));
    Ok(sizes.map(|(total, used)| (total - used) as u64))
}
