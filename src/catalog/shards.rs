//! Reading how a sharded cluster distributes a collection, and what each shard has of it.

use std::collections::BTreeMap;

use bson::doc;

use super::spec::{Collection, Sharding, get_index_name};
use crate::mongo::error::{CommandResult, ignore_rejection};
use crate::mongo::probes::Version;
use crate::mongo::session::Session;
use crate::oplog::NamespaceFilter;
use crate::oplog::namespace::{Namespace, SourceNamespace};

/// Returns `false` if the config server has another collection under `name`, as it does while a
/// resharding or a rename commits. A user who may not read `config` sees no sharding.
pub(super) fn add_sharding<L>(
    session: &mut Session,
    name: &Namespace<L>,
    collection: &mut Collection,
) -> CommandResult<bool> {
    let find = doc! { "find": "collections", "filter": { "_id": name.as_str() } };
    let found = ignore_rejection(session.find_all("config", find))?.unwrap_or_default();
    let Some(entry) = found.first() else {
        return Ok(true);
    };
    // From MongoDB 8.0, an unsharded collection that has been moved has an entry too.
    if !entry.is_true("unsplittable") {
        collection.sharding = entry.get_doc("key").map(|key| Sharding {
            key,
            is_balanced: !entry.is_true("noBalance"),
        });
    }
    Ok(entry.get("uuid").and_then(|it| it.uuid()) == collection.uuid)
}

/// `listIndexes` asks only one shard. This counts an index as unfinished until every shard that
/// owns a chunk has completed it.
pub(super) fn check_indexes_on_shards<L>(
    session: &mut Session,
    name: &Namespace<L>,
    collection: &mut Collection,
) -> CommandResult<()> {
    let fields = doc! { "indexes": "$md.indexes" };
    let pipeline = bson::bson!([{ "$listCatalog": {} }, { "$project": fields }]);
    let command = doc! { "aggregate": name.collection(), "pipeline": pipeline, "cursor": {} };
    let parts = session.find_all(name.database(), command)?;
    let mut ready_counts = BTreeMap::new();
    for index in parts
        .iter()
        .flat_map(|it| it.get_docs("indexes").unwrap_or_default())
    {
        let spec = index.get_doc("spec").unwrap_or_default();
        let entry = ready_counts.entry(get_index_name(&spec).to_owned());
        entry.or_insert((spec, 0)).1 += usize::from(index.is_true("ready"));
    }
    for (index, (spec, ready_count)) in ready_counts {
        if ready_count < parts.len() && index != "_id_" {
            collection.indexes.retain(|it| get_index_name(it) != index);
            collection
                .unfinished_indexes
                .retain(|it| get_index_name(it) != index);
            collection.unfinished_indexes.push(spec);
        }
    }
    Ok(())
}

/// Fails transiently while two shards have different collections under one selected name. Before
/// MongoDB 8.0, only the `create` of such a clone shows that the original's drop is no user's, so a
/// replay must not begin between the two.
pub(crate) fn check_no_clone(source: &mut Session, filter: &NamespaceFilter) -> CommandResult<()> {
    if ignore_rejection(source.get_feature_version())? >= Some(Version::V8_0) {
        return Ok(());
    }
    let pipeline = bson::bson!([
        { "$listCatalog": {} },
        { "$match": { "md.options.uuid": { "$exists": true } } },
        { "$group": { "_id": "$ns", "uuids": { "$addToSet": "$md.options.uuid" } } },
        { "$match": { "uuids.1": { "$exists": true } } },
    ]);
    let command = doc! { "aggregate": 1, "pipeline": pipeline, "cursor": {} };
    let groups = source.find_all("admin", command)?;
    let mut names = groups
        .iter()
        .filter_map(|it| SourceNamespace::parse(it.get_str("_id")?));
    match names.find(|name| filter.selects(name)) {
        Some(name) => Err(source.side.transient_error(format!(
            "two shards have different collections under {name:?}. If no movePrimary is running, \
             drop what a failed one has left on its recipient"
        ))),
        None => Ok(()),
    }
}
