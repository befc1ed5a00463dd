//! The source's collections, views and indexes as they were at one entry of its oplog.
//!
//! A listing takes many requests, and DDL can come between any two. So the spool is read up to an
//! entry that is later than the listing. An entry that names, drops or fully defines something is
//! applied to the listing, which is correct whether or not the listing had seen it. A collection
//! that changed in any other way is listed again, until no such change has come meanwhile.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use bson::{Timestamp, Uuid, doc};

use super::error::{MigrateError, Result};
use super::spool_reader::SpoolReader;
use crate::catalog::listing::{
    Lookup, add_indexes, find_collections, list_normalized, read_definitions,
};
use crate::catalog::spec::{Collection, is_view_on_buckets, remove_derived_options};
use crate::mongo::error::Side;
use crate::mongo::session::Session;
use crate::oplog::NamespaceFilter;
use crate::oplog::ddl::{Ddl, DdlKind, iterate_ddl};
use crate::oplog::mapping::NamespaceMapper;
use crate::oplog::namespace::{OnSource, SourceNamespace, TargetNamespace, VIEWS};
use crate::oplog::raw_doc::RawDoc;
use crate::source::deployment::Source;

/// What the target must have, to equal the source at the entry `ts`.
pub(crate) struct CatalogSnapshot {
    pub ts: Timestamp,
    pub is_from_cluster: bool,
    /// By the source's UUID.
    pub collections: HashMap<Uuid, ExpectedCollection>,
    pub views: BTreeMap<TargetNamespace, RawDoc>,
    /// The databases that have `system.views`, even if it is empty.
    pub view_databases: BTreeSet<String>,
}

pub(crate) struct ExpectedCollection {
    pub name: TargetNamespace,
    pub definition: Collection,
    pub source: SourceCollection,
}

pub(crate) struct SourceCollection {
    pub name: SourceNamespace,
    /// When it was created, if the spool still has that entry.
    pub created_at: Option<Timestamp>,
    /// When its options or indexes last changed, likewise.
    pub changed_at: Option<Timestamp>,
}

#[derive(Default)]
pub(crate) struct Listing {
    collections: HashMap<Uuid, SourceCollection>,
    /// The definitions that are not known to be out of date.
    pub definitions: HashMap<Uuid, Collection>,
    pub views: BTreeMap<SourceNamespace, RawDoc>,
}

pub(super) fn take_snapshot(
    mut reader: SpoolReader,
    source: &mut Session,
    oplog: &Source,
    mapper: &NamespaceMapper,
) -> Result<CatalogSnapshot> {
    let (filter, term) = (&mapper.filter, oplog.find_newest_op_time()?.term);
    let mut listing = Listing::read(source, filter)?;
    loop {
        let newest = oplog.find_newest_op_time()?;
        // A replaced primary may have shown DDL that has been rolled back since.
        if newest.term != term {
            return Err(Side::Source
                .transient_error("it elected a new primary")
                .into());
        }
        while let Some(batch) = reader.read_batch(Some(newest.ts), |_| false)? {
            for entry in &batch {
                iterate_ddl(entry.bytes())
                    .try_for_each(|ddl| listing.apply_ddl(&ddl, entry.ts()))?;
            }
        }
        if !listing.refresh_definitions(source, filter)? {
            return listing.into_snapshot(newest.ts, mapper);
        }
    }
}

impl Listing {
    fn read(source: &mut Session, filter: &NamespaceFilter) -> Result<Listing> {
        let (mut listing, catalog) = (
            Listing::default(),
            list_normalized(source, filter)?.collections,
        );
        let definitions = read_definitions(source, &catalog, filter, Lookup::ByUuid)?.into_values();
        listing.definitions = definitions.filter_map(|it| Some((it.uuid?, it))).collect();
        for (name, listed) in catalog {
            match listed.uuid {
                Some(uuid) => _ = listing.set_name(uuid, name),
                None => _ = listing.views.insert(name, listed.options),
            }
        }
        Ok(listing)
    }

    pub fn set_name(&mut self, uuid: Uuid, name: SourceNamespace) -> &mut SourceCollection {
        let collection = self.collections.entry(uuid).or_insert(SourceCollection {
            name: name.clone(),
            created_at: None,
            changed_at: None,
        });
        collection.name = name;
        collection
    }

    fn apply_ddl(&mut self, ddl: &Ddl<'_>, ts: Option<Timestamp>) -> Result<()> {
        let name = SourceNamespace::from(ddl.new_namespace.unwrap_or(ddl.namespace));
        let arguments = ddl.parse_arguments().map_err(|reason| {
            Side::Source.permanent_error(format!("an entry on {name:?} is invalid: {reason}"))
        })?;
        if ddl.kind.is_view_write() {
            self.views.remove(&name);
            if arguments.contains("viewOn") && !is_view_on_buckets(&name, &arguments) {
                self.views.insert(name, arguments);
            }
            return Ok(());
        }
        let Some(uuid) = ddl.get_uuid() else {
            return Ok(());
        };
        match ddl.kind {
            DdlKind::Rename => {
                let replaced = arguments.get("dropTarget").and_then(|it| it.uuid());
                replaced.map(|replaced| self.collections.remove(&replaced));
                self.set_name(uuid, name);
                return Ok(());
            }
            DdlKind::Drop => _ = self.collections.remove(&uuid),
            DdlKind::DropAllViews => {
                self.collections.remove(&uuid);
                self.views
                    .retain(|view, _| view.database() != name.database());
            }
            DdlKind::Create => self.set_name(uuid, name).created_at = ts,
            _ => self.set_name(uuid, name).changed_at = ts,
        }
        self.definitions.remove(&uuid);
        Ok(())
    }

    /// Reads each missing definition. Returns whether any was missing.
    fn refresh_definitions(
        &mut self,
        source: &mut Session,
        filter: &NamespaceFilter,
    ) -> Result<bool> {
        let mut was_missing = false;
        for (&uuid, SourceCollection { name, .. }) in &self.collections {
            if self.definitions.contains_key(&uuid) || !filter.selects_data(name) {
                continue;
            }
            was_missing = true;
            let by_uuid = doc! { "info.uuid": uuid };
            for (name, mut listed) in
                find_collections::<OnSource>(source, name.database(), by_uuid)?
            {
                remove_derived_options(&mut listed.options);
                let definition = add_indexes(source, &name, listed, Lookup::ByUuid)?;
                self.definitions.extend(definition.map(|it| (uuid, it)));
            }
        }
        Ok(was_missing)
    }

    /// Fails if a selected collection or view cannot be given its name on the target.
    pub fn into_snapshot(
        mut self,
        ts: Timestamp,
        mapper: &NamespaceMapper,
    ) -> Result<CatalogSnapshot> {
        let reject = |reason| MigrateError::RenameConflict { reason };
        let mut snapshot = CatalogSnapshot {
            ts,
            is_from_cluster: false,
            collections: HashMap::new(),
            views: BTreeMap::new(),
            view_databases: BTreeSet::new(),
        };
        for (name, options) in self
            .views
            .iter()
            .filter(|it| mapper.filter.selects_data(it.0))
        {
            let (name, options) = mapper.map_definition(name, options).map_err(reject)?;
            snapshot.views.insert(name, options);
        }
        for (uuid, source) in self.collections {
            if source.name.collection() == VIEWS {
                let name = mapper.map_namespace(&source.name);
                snapshot
                    .view_databases
                    .extend(name.map(|it| it.database().into()));
            } else if mapper.filter.selects_data(&source.name)
                && let Some(definition) = self.definitions.remove(&uuid)
            {
                let name = mapper.rename_namespace(&source.name).map_err(reject)?;
                snapshot.collections.insert(
                    uuid,
                    ExpectedCollection {
                        name,
                        definition,
                        source,
                    },
                );
            }
        }
        Ok(snapshot)
    }
}
