//! Finding what the source has and the target's version does not support, before anything is written.

use std::collections::BTreeSet;

use bson::{Document, doc};

use super::error::format_names;
use crate::catalog::listing::list_databases;
use crate::catalog::spec::{Catalog, Collection, EXPIRY, has_effective_ttl};
use crate::mongo::error::{CommandResult, ignore_rejection};
use crate::mongo::probes::Version;
use crate::mongo::session::Session;
use crate::oplog::NamespaceFilter;
use crate::oplog::namespace::{OnTarget, STATE_DATABASE, TargetNamespace};
use crate::oplog::raw_doc::RawDoc;

const INCOMPATIBLE_COLLATION_VERSION: i32 = 161;
const BUCKETS_ACCESS_BLOCKED: i32 = 491;

/// Each problem names its collections and a remedy.
pub(crate) fn find_incompatibilities(
    collections: &Catalog<OnTarget>,
    target: &mut Session,
) -> CommandResult<Vec<String>> {
    let version = target.get_version()?;
    let mut problems = find_case_conflicts(collections, target)?;
    let mut reject = |is_affected: &dyn Fn(&TargetNamespace, &Collection) -> bool,
                      problem: &str| {
        let affected = collections
            .iter()
            .filter(|(name, collection)| is_affected(name, collection));
        let names: Vec<_> = affected
            .map(|(name, _)| name.to_logical().as_str().to_owned())
            .collect();
        if !names.is_empty() {
            problems.push(format!("{}: {problem}", format_names(&names)));
        }
    };
    if version < Version(5, 0, 7) {
        reject(
            &|_, it| it.is_capped(),
            "a capped collection needs a target that can delete from it: upgrade the target to \
             MongoDB 5.0.7 or later",
        );
    }
    reject(
        &|_, it| it.indexes.iter().any(has_compound_ttl),
        "an index on several fields, or a text index, has expireAfterSeconds, which has no effect \
         and which the target rejects: create it again without that option",
    );
    if (Version(5, 1, 0)..Version(7, 1, 0)).contains(&version) {
        reject(
            &|_, it| it.is_capped() && it.indexes.iter().any(has_effective_ttl),
            "the target allows no TTL index on a capped collection: drop that index, or use a \
             target of MongoDB 8.0 or later",
        );
    }
    if version >= Version(6, 1, 0) {
        reject(
            &|_, it| it.options.is_true("recordPreImages"),
            "the target has no option recordPreImages: run collMod with recordPreImages: false on \
             the source",
        );
    }
    if collections.keys().any(TargetNamespace::is_buckets)
        && has_viewless_time_series(target, version)?
    {
        reject(
            &|name, _| name.is_buckets(),
            "the target stores a time series without system.buckets, as MongoDB 9.0 does, which is \
             not supported: use an older target, or exclude the time series",
        );
    }
    let versions: BTreeSet<_> = collections
        .values()
        .flat_map(list_collation_versions)
        .collect();
    for icu_version in versions {
        let find =
            doc! { "find": "probe", "collation": { "locale": "en", "version": icu_version } };
        if is_rejected_with(target, find, INCOMPATIBLE_COLLATION_VERSION)? {
            reject(
                &|_, it| list_collation_versions(it).contains(&icu_version),
                &format!(
                    "the target lacks the collation version {icu_version:?}: use a target that is \
                     built with that version of ICU, or exclude these collections"
                ),
            );
        }
    }
    Ok(problems)
}

/// A server rejects a database whose name differs only in case from one that it has.
fn find_case_conflicts(
    collections: &Catalog<OnTarget>,
    target: &mut Session,
) -> CommandResult<Vec<String>> {
    let databases: BTreeSet<_> = collections.keys().map(TargetNamespace::database).collect();
    let mut problems = Vec::new();
    for existing in list_databases(target, &NamespaceFilter::new(), false)? {
        for database in &databases {
            if **database != existing && database.eq_ignore_ascii_case(&existing) {
                problems.push(format!(
                    "the source's database {database:?} differs only in case from the target's \
                     {existing:?}: drop the target's, or exclude the source's"
                ));
            }
        }
    }
    Ok(problems)
}

fn has_compound_ttl(index: &RawDoc) -> bool {
    let key = index.get_doc("key").unwrap_or_default();
    index.contains(EXPIRY) && key.fields().count() > 1
}

fn list_collation_versions(collection: &Collection) -> Vec<&str> {
    let specs = [&collection.options].into_iter().chain(&collection.indexes);
    specs
        .filter_map(|it| it.get_str("collation.version"))
        .collect()
}

fn has_viewless_time_series(target: &mut Session, version: Version) -> CommandResult<bool> {
    const FLAG: &str = "featureFlagCreateViewlessTimeseriesCollections";
    if let Some(flag) = target.get_parameter(FLAG)?.get_doc(FLAG) {
        let key = if flag.contains("currentlyEnabled") {
            "currentlyEnabled"
        } else {
            "value"
        };
        return Ok(flag.is_true(key));
    }
    let find = doc! { "find": "system.buckets.probe" };
    Ok(version >= Version(9, 0, 0) || is_rejected_with(target, find, BUCKETS_ACCESS_BLOCKED)?)
}

/// Whether the target answers `find`, on a collection that need not exist, with the error `code`.
fn is_rejected_with(target: &mut Session, find: Document, code: i32) -> CommandResult<bool> {
    // `mongos` itself answers for a database that does not exist.
    let database = if target.client.is_sharded {
        "admin"
    } else {
        STATE_DATABASE
    };
    match target.find_all(database, find) {
        Err(error) if error.has_code(&[code]) => Ok(true),
        result => ignore_rejection(result).map(|_| false),
    }
}
