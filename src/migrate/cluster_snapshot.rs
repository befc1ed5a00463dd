//! A sharded cluster's collections, views and indexes as they were at one time.
//!
//! Its entries do not determine a collection's UUID, which resharding and `movePrimary` change. So
//! nothing is derived from them: whatever had DDL while it was being listed is listed again.

use std::collections::{BTreeSet, HashMap};
use std::time::Duration;

use bson::{Timestamp, Uuid};

use super::error::{Result, format_names};
use super::snapshot::{CatalogSnapshot, Listing};
use super::spool_reader::SpoolReader;
use crate::catalog::listing::{
    Lookup, list_in_databases, list_normalized, normalize_catalog, read_definitions,
};
use crate::catalog::shards::check_no_clone;
use crate::catalog::spec::Catalog;
use crate::concurrency::Deadline;
use crate::format::fields::Fields;
use crate::mongo::error::Side;
use crate::mongo::retry::sleep;
use crate::mongo::session::Session;
use crate::oplog::NamespaceFilter;
use crate::oplog::ddl::Ddl;
use crate::oplog::mapping::NamespaceMapper;
use crate::oplog::merge::selection::find_shard_key;
use crate::oplog::namespace::{OnSource, SourceNamespace};
use crate::oplog::raw_doc::RawDoc;
use crate::oplog::subject::{Subject, iterate_operations};
use crate::source::deployment::Source;

/// DDL takes several steps on a cluster, and is given this long to end.
const RETRY_INTERVAL: Duration = Duration::from_millis(20);
const MAX_RETRY_TIME: Duration = Duration::from_secs(30);

#[derive(Default)]
struct ClusterListing {
    catalog: Catalog<OnSource>,
    /// Those of the selected collections that are not known to be out of date.
    definitions: Catalog<OnSource>,
    /// The time of each collection's last DDL, if the spool still has that entry.
    changed_at: HashMap<Uuid, Timestamp>,
    /// The config server may show a new shard key later than the oplog does.
    shard_keys: HashMap<Uuid, RawDoc>,
}

pub(super) fn take_cluster_snapshot(
    mut reader: SpoolReader,
    source: &mut Session,
    oplog: &Source,
    mapper: &NamespaceMapper,
) -> Result<CatalogSnapshot> {
    let filter = &mapper.filter;
    let mut listed_after = oplog.find_newest_op_time()?;
    let mut listing = ClusterListing {
        catalog: list_normalized(source, filter)?.collections,
        ..ClusterListing::default()
    };
    let mut deadline = None;
    loop {
        check_no_clone(source, filter)?;
        let mut missing = listing.catalog.clone();
        missing.retain(|name, _| !listing.definitions.contains_key(name));
        listing.definitions.extend(read_definitions(
            source,
            &missing,
            filter,
            Lookup::OnAllShards,
        )?);
        let newest = oplog.find_newest_op_time()?;
        // A replaced primary may have shown DDL that has been rolled back since.
        if newest.term != listed_after.term {
            return Err(Side::Source
                .transient_error("a shard elected a new primary, or was added or removed")
                .into());
        }
        let mut outdated = listing.scan_entries(&mut reader, filter, listed_after.ts, newest.ts)?;
        let is_undefined = |name: &&SourceNamespace| {
            filter.selects_data(name) && !listing.definitions.contains_key(name)
        };
        outdated.extend(listing.catalog.keys().filter(is_undefined).cloned());
        if outdated.is_empty() {
            let snapshot = listing.into_listing().into_snapshot(newest.ts, mapper)?;
            return Ok(CatalogSnapshot {
                is_from_cluster: true,
                ..snapshot
            });
        }
        if deadline
            .get_or_insert(Deadline::after(MAX_RETRY_TIME))
            .has_passed()
        {
            return Err(Side::Source.transient_error(format!(
                "the definition of {} keeps changing, or its shards and config server disagree on it: \
                 pause its DDL for a second, or run checkMetadataConsistency",
                format_names(&Vec::from_iter(outdated.iter().map(|it| it.as_str().to_owned())))
            )).into());
        }
        sleep(&source.client.runtime.cancellation, RETRY_INTERVAL);
        listed_after = newest;
        listing.refresh_names(source, filter, &outdated)?;
    }
}

impl ClusterListing {
    /// Reads the spool up to `end`, and returns the names that may have changed after `start`.
    fn scan_entries(
        &mut self,
        reader: &mut SpoolReader,
        filter: &NamespaceFilter,
        start: Timestamp,
        end: Timestamp,
    ) -> Result<BTreeSet<SourceNamespace>> {
        let mut outdated = BTreeSet::new();
        while let Some(batch) = reader.read_batch(Some(end), |_| false)? {
            for entry in &batch {
                let ts = entry.ts().unwrap_or(end);
                for (operation, subject) in iterate_operations(entry.bytes()) {
                    let names = self.observe_operation(operation, &subject, ts, ts > start);
                    outdated.extend(
                        names
                            .into_iter()
                            .filter(|it| ts > start && filter.selects(it)),
                    );
                }
            }
        }
        Ok(outdated)
    }

    /// Returns the names whose listing `operation` makes doubtful if it `is_recent`.
    fn observe_operation(
        &mut self,
        operation: &[u8],
        subject: &Subject<'_>,
        ts: Timestamp,
        is_recent: bool,
    ) -> Vec<SourceNamespace> {
        let get_uuid = || Fields::of(operation).get(b"ui")?.uuid();
        if let Some(ddl) = Ddl::parse(operation, subject) {
            self.changed_at.extend(get_uuid().map(|uuid| (uuid, ts)));
            return [Some(ddl.namespace), ddl.new_namespace]
                .into_iter()
                .flatten()
                .map(Into::into)
                .collect();
        }
        if let Some(key) = find_shard_key(operation) {
            self.shard_keys.extend(get_uuid().map(|uuid| (uuid, key)));
        } else if let (&Subject::One(name), true) = (subject, is_recent) {
            // Before MongoDB 7.0, a clone can take writes before the original is dropped.
            let name = SourceNamespace::from(name);
            if self.catalog.get(&name).and_then(|it| it.uuid) != get_uuid() {
                return vec![name];
            }
        }
        Vec::new()
    }

    /// Lists the databases of `names` again, and forgets each definition that may have changed.
    fn refresh_names(
        &mut self,
        source: &Session,
        filter: &NamespaceFilter,
        names: &BTreeSet<SourceNamespace>,
    ) -> Result<()> {
        let databases = BTreeSet::from_iter(names.iter().map(|it| it.database().to_owned()));
        let listed = list_in_databases(source, &Vec::from_iter(databases.clone()))?;
        self.catalog
            .retain(|name, _| !databases.contains(name.database()));
        self.catalog
            .extend(normalize_catalog(listed, filter, Side::Source)?.collections);
        self.definitions.retain(|name, definition| {
            !names.contains(name)
                && self
                    .catalog
                    .get(name)
                    .is_some_and(|it| it.uuid == definition.uuid)
        });
        Ok(())
    }

    fn into_listing(mut self) -> Listing {
        let mut listing = Listing::default();
        for (name, listed) in self.catalog {
            let Some(uuid) = listed.uuid else {
                listing.views.insert(name, listed.options);
                continue;
            };
            if let Some(mut definition) = self.definitions.remove(&name) {
                if let Some(key) = self.shard_keys.remove(&uuid) {
                    definition.sharding.get_or_insert_default().key = key;
                }
                listing.definitions.insert(uuid, definition);
            }
            listing.set_name(uuid, name).changed_at = self.changed_at.get(&uuid).copied();
        }
        listing
    }
}
