//! Which documents a collection's TTLs have expired, so that its server may delete them at any time.

use std::collections::HashSet;

use bson::{DateTime, doc};

use crate::catalog::listing::{Lookup, add_indexes, find_collection};
use crate::catalog::spec::{Collection, EXPIRY, has_effective_ttl, remove_derived_options};
use crate::mongo::error::CommandResult;
use crate::mongo::query::build_finds;
use crate::mongo::session::Session;
use crate::oplog::document_id::DocumentId;
use crate::oplog::mapping::NamespaceMapper;
use crate::oplog::namespace::{Namespace, SourceNamespace};
use crate::oplog::raw_doc::RawDoc;

/// The documents that count as expired are those that expired in this period.
#[derive(Clone, Copy)]
pub(super) struct ExpiryPeriod {
    pub start: Option<DateTime>,
    pub end: DateTime,
}

/// The options and the indexes of `collection` that define a TTL.
fn iterate_ttls(collection: &Collection) -> impl Iterator<Item = &RawDoc> {
    let specs = [&collection.options].into_iter().chain(&collection.indexes);
    specs.filter(|spec| has_effective_ttl(spec))
}

pub(crate) fn has_ttl(collection: &Collection) -> bool {
    iterate_ttls(collection).next().is_some()
}

/// The filter for the documents that `ttl` expired in `period`.
fn build_expiry_filter(collection: &Collection, ttl: &RawDoc, period: ExpiryPeriod) -> RawDoc {
    let key = ttl.get_doc("key").unwrap_or_default();
    let field = match (
        collection.options.get_str("timeseries.timeField"),
        key.fields().next(),
    ) {
        // A bucket has expired once its newest measurement has.
        (Some(time_field), _) => format!("control.max.{time_field}"),
        (None, Some(indexed)) => String::from_utf8_lossy(indexed.key).into(),
        (None, None) => "_id".into(),
    };
    let millis = (ttl.get_number(EXPIRY).unwrap_or_default() * 1000.0) as i64;
    let expired_by = |time: DateTime| {
        doc! { &field: { "$lte": DateTime::from_millis(time.timestamp_millis().saturating_sub(millis)) } }
    };
    let partial_filter = ttl.get_doc("partialFilterExpression").unwrap_or_default();
    let mut conditions = vec![expired_by(period.end).into(), partial_filter];
    conditions.extend(
        period
            .start
            .map(|start| doc! { "$nor": [expired_by(start)] }.into()),
    );
    let mut filter = RawDoc::default();
    filter.insert_docs("$and", &conditions);
    filter
}

/// Those of `ids` that the server has, and that the TTLs of `collection` did not expire in `period`.
/// Each is a document of its `_id` alone.
pub(super) fn find_unexpired<L>(
    session: &mut Session,
    name: &Namespace<L>,
    collection: &Collection,
    ids: &[DocumentId<'_>],
    period: ExpiryPeriod,
) -> CommandResult<Vec<RawDoc>> {
    let mut find_ids = |options: RawDoc, filter: RawDoc| {
        let head = RawDoc::from(doc! { "find": name.collection(), "projection": { "_id": 1 } });
        let mut found = Vec::new();
        for find in build_finds(
            &head.concat(&options),
            &filter,
            ids,
            collection.is_clustered(),
        ) {
            found.extend(session.find_all(name.database(), find)?);
        }
        CommandResult::Ok(found)
    };
    let mut expired = HashSet::new();
    for ttl in iterate_ttls(collection) {
        let mut options = RawDoc::default();
        // A partial filter is evaluated under the index's collation, not the collection's.
        if ttl
            .get_doc("partialFilterExpression")
            .is_some_and(|it| !it.is_empty())
        {
            let simple = doc! { "locale": "simple" }.into();
            options.insert_doc("collation", &ttl.get_doc("collation").unwrap_or(simple));
        }
        let found = find_ids(options, build_expiry_filter(collection, ttl, period))?;
        expired.extend(found.into_iter().map(|id| id.into_buf().into_bytes()));
    }
    let mut existing = find_ids(RawDoc::default(), RawDoc::default())?;
    existing.retain(|id| !expired.contains(id.as_bytes()));
    Ok(existing)
}

/// Those of `ids`, which the source has deleted, that its TTLs cannot have, or `None` if it has no TTL.
/// An entry does not say who deleted, but the target has not applied these deletes, and so still has
/// each document that was not expired.
pub(crate) fn find_unexpired_copies(
    source: &mut Session,
    target: &mut Session,
    mapper: &NamespaceMapper,
    name: &SourceNamespace,
    ids: &[DocumentId<'_>],
) -> CommandResult<Option<Vec<RawDoc>>> {
    let (Some(target_name), Some(mut listed)) =
        (mapper.map_namespace(name), find_collection(source, name)?)
    else {
        return Ok(None);
    };
    remove_derived_options(&mut listed.options);
    let Some(collection) = add_indexes(source, name, listed, Lookup::ByName)?.filter(has_ttl)
    else {
        return Ok(None);
    };
    let (start, end) = (None, source.get_server_time()?);
    find_unexpired(
        target,
        &target_name,
        &collection,
        ids,
        ExpiryPeriod { start, end },
    )
    .map(Some)
}
