//! Reading a deployment's databases, collections, views and indexes.

use std::collections::BTreeSet;

use bson::{Bson, Document, doc};

use super::reader::CatalogReader;
use super::shards::{add_sharding, check_indexes_on_shards};
use super::spec::{
    Catalog, Collection, check_has_buckets, get_index_name, is_view_on_buckets,
    remove_derived_options,
};
use crate::mongo::error::{CommandResult, NAMESPACE_NOT_FOUND, Side, ignore_rejection};
use crate::mongo::session::Session;
use crate::mongo::workers::run_parallel;
use crate::oplog::NamespaceFilter;
use crate::oplog::namespace::{
    BUCKETS_PREFIX, Location, Namespace, NamespaceRef, OnTarget, TargetNamespace, VIEWS,
};
use crate::oplog::raw_doc::RawDoc;

/// Concurrent DDL can make a database seem to have a hidden view.
const MAX_LISTING_ATTEMPTS: usize = 5;

impl CatalogReader for Session {
    fn read_collection(&mut self, name: &TargetNamespace) -> CommandResult<Option<Collection>> {
        let mut found = match find_collection(self, name)? {
            Some(found) if !name.is_server_owned() => {
                add_indexes(self, name, found, Lookup::ByName)?
            }
            found => found,
        };
        if let Some(found) = &mut found {
            found.indexes.append(&mut found.unfinished_indexes);
        }
        Ok(found)
    }

    fn read_database(&mut self, database: &str) -> CommandResult<Catalog<OnTarget>> {
        list_collections(self, database)
    }
}

/// The databases of which `filter` selects any part. With `must_see_all`, it fails for a user who
/// may list only some.
pub(crate) fn list_databases(
    session: &mut Session,
    filter: &NamespaceFilter,
    must_see_all: bool,
) -> CommandResult<Vec<String>> {
    let mut command = doc! { "listDatabases": 1, "nameOnly": true };
    if must_see_all {
        command.insert("authorizedDatabases", false);
    }
    let (reply, mut names) = (session.run_admin(command)?, Vec::new());
    let invalid = || {
        session
            .side
            .permanent_error("its reply to listDatabases is malformed")
    };
    for database in reply.get_docs("databases").ok_or_else(invalid)? {
        let name = database.get_str("name").ok_or_else(invalid)?;
        let namespace = NamespaceRef::parse(name.as_bytes());
        if !namespace.is_internal() && filter.matches_namespace(namespace) {
            names.push(name.to_owned());
        }
    }
    Ok(names)
}

/// What `listCollections` returns for `filter`. It omits users' views on buckets.
pub(crate) fn find_collections<L: Location>(
    session: &mut Session,
    database: &str,
    filter: Document,
) -> CommandResult<Catalog<L>> {
    let mut catalog = Catalog::new();
    for listed in session.find_all(database, doc! { "listCollections": 1, "filter": filter })? {
        let Some(name) = listed.get_str("name") else {
            let reason = format!("a collection of {database:?} has no valid name");
            return Err(session.side.permanent_error(reason));
        };
        let mut collection = Collection {
            uuid: listed.get("info.uuid").and_then(|uuid| uuid.uuid()),
            options: listed.get_doc("options").unwrap_or_default(),
            ..Collection::default()
        };
        // Only an `_id` index of version 1 is a choice that `create` must repeat.
        if let Some(mut index) = listed.get_doc("idIndex")
            && index.get_number("v") == Some(1.0)
        {
            index.remove("ns");
            collection.options.insert_doc("idIndex", &index);
        }
        catalog.insert(Namespace::new(database, name), collection);
    }
    Ok(catalog)
}

pub(crate) fn find_collection<L: Location>(
    session: &mut Session,
    name: &Namespace<L>,
) -> CommandResult<Option<Collection>> {
    let filter = doc! { "name": name.collection() };
    Ok(find_collections(session, name.database(), filter)?.remove(name))
}

/// Every collection and view of `database`, including the views that `listCollections` hides.
fn list_collections<L: Location>(
    session: &mut Session,
    database: &str,
) -> CommandResult<Catalog<L>> {
    for _ in 0..MAX_LISTING_ATTEMPTS {
        let mut catalog = find_collections(session, database, doc! {})?;
        if !catalog.contains_key(&Namespace::new(database, VIEWS)) {
            return Ok(catalog);
        }
        let view_count = catalog.values().filter(|it| it.is_view()).count();
        let Some(definitions) = find_views_on_buckets(session, database, view_count)? else {
            continue;
        };
        for definition in definitions {
            if let Some(name) = definition.get_str("_id").and_then(Namespace::parse)
                && !is_view_on_buckets(&name, &definition)
                && !catalog.contains_key(&name)
            {
                let fields = ["viewOn", "pipeline", "collation"].map(|key| definition.get(key));
                catalog.entry(name).or_default().options = fields.into_iter().flatten().collect();
            }
        }
        return Ok(catalog);
    }
    Err(session.side.permanent_error(format!(
        "the database {database:?} has a view on a system.buckets collection, which \
         listCollections hides: grant the user the action find on {database}.{VIEWS}, or drop the view"
    )))
}

/// Returns `None` if there may be a hidden view whose definition the user cannot read.
fn find_views_on_buckets(
    session: &mut Session,
    database: &str,
    listed_view_count: usize,
) -> CommandResult<Option<Vec<RawDoc>>> {
    let on_buckets = doc! { "$regex": format!("^{}", BUCKETS_PREFIX.replace('.', r"\.")) };
    let find = doc! { "find": VIEWS, "filter": { "viewOn": &on_buckets } };
    if let Some(definitions) = ignore_rejection(session.find_all(database, find))? {
        return Ok(Some(definitions));
    }
    // No built-in role may read that collection. `$listCatalog` needs MongoDB 6.0 and scans every
    // database, so it is used only if the count shows that a view is hidden.
    if count_views(session, database)? == Some(listed_view_count as f64) {
        return Ok(Some(Vec::new()));
    }
    let select = doc! { "$match": { "db": database, "viewOn": on_buckets } };
    let command =
        doc! { "aggregate": 1, "pipeline": [{ "$listCatalog": {} }, select], "cursor": {} };
    ignore_rejection(session.find_all("admin", command))
}

/// The role `backup` may run only the first command, and `dbAdmin` only the second.
fn count_views(session: &mut Session, database: &str) -> CommandResult<Option<f64>> {
    let stage = doc! { "$collStats": { "count": {} } };
    let command = doc! { "aggregate": VIEWS, "pipeline": [stage], "cursor": {} };
    if let Some(stats) = ignore_rejection(session.find_all(database, command))? {
        return Ok(stats.first().and_then(|stats| stats.get_number("count")));
    }
    let stats = ignore_rejection(session.run_command(database, doc! { "dbStats": 1 }))?;
    Ok(stats.and_then(|stats| stats.get_number("views")))
}

/// Everything in the databases of which `filter` selects any part, as the server lists it.
pub(crate) fn list_catalog<L: Location>(
    session: &mut Session,
    filter: &NamespaceFilter,
    must_see_all: bool,
) -> CommandResult<Catalog<L>> {
    let databases = list_databases(session, filter, must_see_all)?;
    list_in_databases(session, &databases)
}

/// Everything in `databases`, which are listed in parallel.
pub(crate) fn list_in_databases<L: Location>(
    session: &Session,
    databases: &[String],
) -> CommandResult<Catalog<L>> {
    let mut workers = session.fork_workers(databases.len())?;
    let catalogs = run_parallel(&mut workers, databases, |worker, database| {
        list_collections(worker, database)
    })?;
    Ok(catalogs.into_iter().flatten().collect())
}

/// A listing in which a time series is only its buckets, and options are as `create` takes them.
pub(crate) struct NormalizedCatalog<L> {
    pub collections: Catalog<L>,
    /// The selected time series that lack their view, and so cannot be queried.
    pub buckets_without_view: BTreeSet<Namespace<L>>,
}

pub(crate) fn list_normalized<L: Location>(
    session: &mut Session,
    filter: &NamespaceFilter,
) -> CommandResult<NormalizedCatalog<L>> {
    normalize_catalog(list_catalog(session, filter, true)?, filter, session.side)
}

pub(crate) fn normalize_catalog<L: Location>(
    mut collections: Catalog<L>,
    filter: &NamespaceFilter,
    side: Side,
) -> CommandResult<NormalizedCatalog<L>> {
    let views = collections.extract_if(.., |name, found| found.is_time_series_view(name));
    let viewed_buckets = BTreeSet::from_iter(views.map(|(name, _)| name.to_buckets()));
    let mut buckets_without_view = BTreeSet::new();
    for (name, found) in &mut collections {
        if filter.selects_data(name) {
            check_has_buckets(name, &found.options).map_err(|it| side.permanent_error(it))?;
            if name.is_buckets() && !viewed_buckets.contains(name) {
                buckets_without_view.insert(name.clone());
            }
            remove_derived_options(&mut found.options);
        }
    }
    Ok(NormalizedCatalog {
        collections,
        buckets_without_view,
    })
}

/// How `listIndexes` addresses a collection. Only the source's role may use a UUID.
#[derive(Clone, Copy)]
pub(crate) enum Lookup {
    ByName,
    ByUuid,
    /// By name through a `mongos`, with an index unfinished until every shard has it.
    OnAllShards,
}

impl Lookup {
    /// `mongos` takes no UUID, so `on_replica_set` applies only to a replica set.
    pub fn for_source(source: &Session, on_replica_set: Lookup) -> Lookup {
        if source.client.is_sharded {
            Lookup::OnAllShards
        } else {
            on_replica_set
        }
    }
}

/// Returns `None` if `collection` has just been dropped or renamed.
pub(crate) fn add_indexes<L>(
    session: &mut Session,
    name: &Namespace<L>,
    mut collection: Collection,
    lookup: Lookup,
) -> CommandResult<Option<Collection>> {
    let address = match (collection.uuid, lookup) {
        (None, _) => return Ok(Some(collection)),
        (Some(uuid), Lookup::ByUuid) => Bson::from(uuid),
        (Some(_), _) => name.collection().into(),
    };
    let command = doc! { "listIndexes": address, "includeBuildUUIDs": true };
    let indexes = match session.find_all(name.database(), command) {
        Err(error) if error.has_code(&[NAMESPACE_NOT_FOUND]) => return Ok(None),
        result => result.map_err(|error| error.with_namespace(name))?,
    };
    for mut index in indexes {
        index.remove("ns");
        if let Some(unfinished) = index.get_doc("spec") {
            collection.unfinished_indexes.push(unfinished);
        } else if get_index_name(&index) != "_id_" && !index.contains("clustered") {
            collection.indexes.push(index);
        }
    }
    if session.client.is_sharded {
        let is_current = add_sharding(session, name, &mut collection)?;
        if matches!(lookup, Lookup::OnAllShards) {
            if !is_current {
                return Ok(None);
            }
            if collection.sharding.is_some() {
                check_indexes_on_shards(session, name, &mut collection)?;
            }
        }
    }
    Ok(Some(collection))
}

/// The user data of `catalog` that `filter` selects, with its indexes, which are read in parallel.
pub(crate) fn read_definitions<L: Location>(
    session: &Session,
    catalog: &Catalog<L>,
    filter: &NamespaceFilter,
    lookup: Lookup,
) -> CommandResult<Catalog<L>> {
    let jobs = Vec::from_iter(catalog.iter().filter(|(name, _)| filter.selects_data(name)));
    let mut workers = session.fork_workers(jobs.len())?;
    let definitions = run_parallel(&mut workers, &jobs, |worker, &(name, listed)| {
        let definition = add_indexes(worker, name, listed.clone(), lookup)?;
        CommandResult::Ok(definition.map(|definition| (name.clone(), definition)))
    })?;
    Ok(definitions.into_iter().flatten().collect())
}

pub(crate) fn is_collection_empty<L>(
    session: &mut Session,
    name: &Namespace<L>,
) -> CommandResult<bool> {
    let find = doc! { "find": name.collection(), "projection": { "_id": 1 }, "limit": 1 };
    Ok(session.find_all(name.database(), find)?.is_empty())
}

/// The server's estimate of a collection's size.
#[derive(Clone, Copy, Default)]
pub(crate) struct CollectionSize {
    pub bytes: u64,
    pub document_count: u64,
    /// The disk space of its documents and indexes.
    pub stored_bytes: u64,
}

/// A collection that has just been dropped or renamed counts as empty.
pub(crate) fn read_size<L>(
    session: &mut Session,
    name: &Namespace<L>,
) -> CommandResult<CollectionSize> {
    let fields = doc! {
        "bytes": "$storageStats.size",
        "count": { "$ifNull": ["$storageStats.count", "$storageStats.timeseries.bucketCount"] },
        // Space that deletes have freed is not copied.
        "data": { "$min": ["$storageStats.size", "$storageStats.storageSize"] },
        "indexes": { "$min": ["$storageStats.size", "$storageStats.totalIndexSize"] },
    };
    let pipeline = bson::bson!([{ "$collStats": { "storageStats": {} } }, { "$project": fields }]);
    let command = doc! { "aggregate": name.collection(), "pipeline": pipeline, "cursor": {} };
    let mut size = CollectionSize::default();
    // Through `mongos`, each shard replies.
    for part in ignore_rejection(session.find_all(name.database(), command))?.unwrap_or_default() {
        let get = |key| part.get_number(key).unwrap_or_default() as u64;
        size.bytes += get("bytes");
        size.document_count += get("count");
        size.stored_bytes += get("data") + get("indexes");
    }
    Ok(size)
}
