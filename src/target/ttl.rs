//! Keeping TTLs disarmed. The source's TTL deletes are in its oplog, and the target's own would
//! remove documents that later entries renew.
//!
//! A disarmed index has no `expireAfterSeconds`. Even the largest value would expire old dates.

use std::mem;

use bson::{Bson, Timestamp, doc};

use super::catalog::{Plan, TargetCatalog};
use super::error::Result;
use super::metadata::CollectionMetadata;
use crate::catalog::command::Command;
use crate::catalog::commands::{create_indexes, drop_index, modify_collection};
use crate::catalog::reader::CatalogReader;
use crate::catalog::spec::{
    Collection, EXPIRY, MAX_EXPIRY, can_serve_shard_key, get_index_name, has_effective_ttl,
};
use crate::mongo::error::{INDEX_NOT_FOUND, NAMESPACE_NOT_FOUND};
use crate::oplog::namespace::TargetNamespace;
use crate::oplog::raw_doc::RawDoc;

/// The source's TTL monitor may run this much later than the target's.
const MONITOR_DELAY_SECONDS: i64 = 120;
const SUBSTITUTE_INDEX: &str = "oplog_spool_substitute";

/// Moves the TTL of an index specification, or of a `collMod` of one, into `metadata`.
pub(crate) fn disarm_index(index: &mut RawDoc, metadata: &mut CollectionMetadata) {
    if let Some(seconds) = index.get_bson(EXPIRY)
        && has_effective_ttl(index)
    {
        let name = get_index_name(index);
        metadata.remove_index_expiry(name);
        metadata.index_expiries.push((name.into(), seconds));
        index.remove(EXPIRY);
    }
}

/// Moves the TTL of a `create` or a `collMod` into `metadata`.
pub(crate) fn disarm_options(options: &mut RawDoc, metadata: &mut CollectionMetadata) {
    match options.get_bson(EXPIRY) {
        Some(Bson::String(_off)) => metadata.expiry = None,
        Some(seconds) => metadata.expiry = Some(seconds),
        None => {}
    }
    options.remove(EXPIRY);
}

/// The commands that disarm the TTLs of an existing collection, such as one of a restored dump.
pub(crate) fn disarm_collection(
    name: &TargetNamespace,
    found: &Collection,
    metadata: &mut CollectionMetadata,
) -> Vec<Command> {
    let mut commands = Vec::new();
    if let Some(seconds) = found.options.get_bson(EXPIRY) {
        metadata.expiry = Some(seconds);
        commands.push(modify_collection(name, doc! { EXPIRY: "off" }));
    }
    for mut index in found
        .indexes
        .iter()
        .filter(|it| has_effective_ttl(it))
        .cloned()
    {
        // Release 0.2.0 gave a disarmed index this value, and stored the source's in `metadata`.
        if index.get_number(EXPIRY) == Some(MAX_EXPIRY)
            && metadata.find_index_expiry(get_index_name(&index)).is_some()
        {
            index.remove(EXPIRY);
        }
        disarm_index(&mut index, metadata);
        // No command removes an index's TTL, and a cluster keeps the last index of a shard key.
        let sharding = found
            .sharding
            .as_ref()
            .filter(|it| can_serve_shard_key(&index, &it.key));
        commands
            .extend(sharding.map(|it| create_indexes(name, vec![build_substitute_index(&it.key)])));
        commands.extend(rebuild_index(name, index));
        commands.extend(sharding.map(|_| drop_index(name, SUBSTITUTE_INDEX)));
    }
    commands
}

/// Whether the entry at `ts` raises or removes a TTL that was still running on the target then. The
/// target may have deleted documents that the source keeps, and no later entry need show that.
pub(crate) fn relaxes_running_ttl(
    before: &CollectionMetadata,
    after: &CollectionMetadata,
    ts: Timestamp,
) -> bool {
    let to_seconds = |value: &Bson| RawDoc::from(doc! { EXPIRY: value }).get_number(EXPIRY);
    let is_relaxed =
        |old: &Bson, new: Option<&Bson>| new.is_none_or(|new| to_seconds(new) > to_seconds(old));
    let mut indexes = before.index_expiries.iter();
    before.ttl_ran_until >= Some(i64::from(ts.time) - MONITOR_DELAY_SECONDS)
        && (before
            .expiry
            .iter()
            .any(|old| is_relaxed(old, after.expiry.as_ref()))
            || indexes.any(|(index, old)| is_relaxed(old, after.find_index_expiry(index))))
}

/// An index that serves `shard_key`, and conflicts with no other.
fn build_substitute_index(shard_key: &RawDoc) -> RawDoc {
    let mut index = RawDoc::from(doc! { "name": SUBSTITUTE_INDEX });
    index.insert_doc(
        "key",
        &shard_key.concat(&doc! { SUBSTITUTE_INDEX: 1 }.into()),
    );
    index
}

fn rebuild_index(name: &TargetNamespace, index: RawDoc) -> [Command; 2] {
    let drop = drop_index(name, get_index_name(&index));
    [drop, create_indexes(name, vec![index])]
}

/// Plans to give every disarmed TTL the source's setting. `can_convert` says whether the target's
/// `collMod` can turn a plain index into a TTL index.
pub(crate) fn plan_arm_ttls(
    catalog: &mut TargetCatalog,
    reader: &mut impl CatalogReader,
    can_convert: bool,
    plan: &mut Plan,
) -> Result<()> {
    for (name, mut metadata) in catalog.list_metadata() {
        if metadata.count_ttls() == 0 {
            continue;
        }
        (metadata.was_armed, metadata.ttl_ran_until) = (true, None);
        catalog.invalidate(&name);
        // Another client may have dropped the collection or an index. So if the target rejects a
        // command, dropping its subject lets a later run continue.
        let modify = |change| {
            modify_collection(&name, change).ignore_codes(&[NAMESPACE_NOT_FOUND, INDEX_NOT_FOUND])
        };
        if let Some(seconds) = metadata.expiry.take() {
            plan.commands.push(modify(doc! { EXPIRY: seconds }));
        }
        for (index, seconds) in mem::take(&mut metadata.index_expiries) {
            let mut deferred = metadata.deferred_indexes.iter().map(get_index_name);
            if deferred.any(|deferred| deferred == index) {
                metadata.index_expiries.push((index, seconds));
                continue;
            }
            // The server cannot modify an index of a time series.
            if can_convert && !name.is_buckets() {
                plan.commands
                    .push(modify(doc! { "index": { "name": index, EXPIRY: seconds } }));
            } else if let Some(found) = reader.read_collection(&name)?
                && let Some(mut spec) = found.find_index(&index).cloned()
            {
                spec.insert(EXPIRY, seconds);
                plan.commands.extend(rebuild_index(&name, spec));
            }
        }
        catalog.set_metadata(&name, metadata, plan);
    }
    Ok(())
}
