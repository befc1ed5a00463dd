//! Giving the target the collections of a [`CatalogSnapshot`], with their names and options.
//!
//! Each step compares the expected state with the actual one, so it can be repeated after a failure.

use std::collections::{BTreeSet, HashMap};

use bson::doc;

use super::error::{MigrateError, Result};
use super::ownership::{
    build_origin, commit_if_large, create_collections, find_owned, format_range_id, plan_discard,
    plan_drop_collection, plan_release, reserve_name,
};
use super::parallel_plan::commit_in_parallel;
use super::presharded::{find_presharded, find_presharding_problem};
use super::sharding::{create_temporary_index, get_shard_key};
use super::snapshot::CatalogSnapshot;
use crate::catalog::command::Command;
use crate::catalog::commands::{drop_collection, drop_database, drop_index, modify_collection};
use crate::catalog::diff::{find_differing_keys, is_equivalent};
use crate::catalog::listing::{find_collections, list_catalog};
use crate::catalog::reader::CatalogReader;
use crate::catalog::spec::{
    Catalog, Collection, EXPIRY, get_index_name, is_same_key, remove_derived_options,
};
use crate::copy::partitioner::partition_collection;
use crate::mongo::session::Session;
use crate::mongo::workers::run_parallel;
use crate::oplog::namespace::{OnTarget, TargetNamespace, VIEWS};
use crate::oplog::raw_doc::RawDoc;
use crate::target::capped::lift_limits;
use crate::target::catalog::Plan;
use crate::target::metadata::{CollectionMetadata, Origin};
use crate::target::reservation::is_placeholder;
use crate::target::state::TargetState;
use crate::target::ttl::disarm_index;

pub(crate) struct SchemaReconciler<'a> {
    pub snapshot: &'a CatalogSnapshot,
    pub state: &'a mut TargetState,
    /// The source logs what a capped collection evicts, and the target can change its limits.
    pub can_lift_limits: bool,
}

impl SchemaReconciler<'_> {
    /// A new collection that needs a copy is left empty. The ranges of its `source` are stored, if
    /// that is a server.
    pub fn reconcile_schema(mut self, source: Option<&Session>) -> Result<()> {
        let existing = self.list_target()?;
        for (name, found) in &existing {
            if is_placeholder(self.state.state_collection(), name, found) {
                drop_collection(&name.to_logical()).execute(&mut self.state.session)?;
            }
        }
        self.drop_obsolete(&existing)?;
        self.rename_collections()?;
        self.modify_options()?;
        self.create_missing(source)?;
        self.record_shard_keys()
    }

    fn list_target(&mut self) -> Result<Catalog<OnTarget>> {
        let TargetState {
            session, catalog, ..
        } = self.state;
        Ok(list_catalog(
            session,
            &catalog.mapper.build_target_filter(),
            false,
        )?)
    }

    /// The options that a collection has until the cutover.
    fn derive_copy_options(&self, expected: &Collection) -> RawDoc {
        let mut options = expected.options.clone();
        options.remove(EXPIRY);
        if self.can_lift_limits {
            lift_limits(&mut options);
        }
        options
    }

    /// Whether the migration's collection or view `found` can become the one that the source has.
    fn is_reusable(&self, name: &TargetNamespace, found: &Collection, origin: &Origin) -> bool {
        let Some(uuid) = origin.source_uuid else {
            let definition = self.snapshot.views.get(name);
            return definition.is_some_and(|it| is_equivalent(it, &found.options));
        };
        let known_ts = origin.options_as_of.max(self.state.position().applied_ts());
        self.snapshot
            .collections
            .get(&uuid)
            .is_some_and(|expected| {
                // The least roles cannot rename a time series.
                expected.source.created_at <= known_ts
                    && (expected.name == *name || !name.is_buckets())
            })
    }

    /// Whether the migration's collection `name` has the source's shard key, or can be given it.
    fn has_shard_key(&mut self, name: &TargetNamespace, origin: &Origin) -> Result<bool> {
        let expected = origin
            .source_uuid
            .and_then(|it| self.snapshot.collections.get(&it));
        let Some(expected) =
            expected.filter(|_| origin.is_balancing_paused && !origin.is_presharded)
        else {
            return Ok(true);
        };
        let found = self
            .state
            .session
            .read_collection(name)?
            .and_then(|it| it.sharding);
        Ok(found.is_none_or(|found| {
            get_shard_key(expected).is_some_and(|key| is_same_key(key, &found.key))
        }))
    }

    /// The replay's routes are derived from the stored metadata.
    fn record_shard_keys(&mut self) -> Result<()> {
        let mut plan = Plan::default();
        for expected in self.snapshot.collections.values() {
            let mut metadata = self.state.catalog.get_metadata(&expected.name).clone();
            if let Some(origin) = &mut metadata.origin {
                origin.may_repeat_ids = expected.definition.may_repeat_ids();
            }
            self.state
                .catalog
                .set_metadata(&expected.name, metadata, &mut plan);
            commit_if_large(self.state, &mut plan)?;
        }
        Ok(self.state.commit_plan(&mut plan)?)
    }

    fn drop_obsolete(&mut self, existing: &Catalog<OnTarget>) -> Result<()> {
        let origins = self.state.catalog.iter_origins();
        let origins = Vec::from_iter(origins.map(|(name, origin)| (name.clone(), origin.clone())));
        let (mut plan, mut databases) = (Plan::default(), BTreeSet::new());
        let expected_names =
            BTreeSet::from_iter(self.snapshot.collections.values().map(|it| &it.name));
        for (name, origin) in origins {
            match find_owned(existing, &name, &origin) {
                Some(found)
                    if self.is_reusable(&name, found, &origin)
                        && self.has_shard_key(&name, &origin)? =>
                {
                    continue;
                }
                // The source has dropped its own.
                Some(_) if origin.is_presharded && !expected_names.contains(&name) => {
                    plan_drop_collection(&mut self.state.catalog, &name, &mut plan)
                }
                Some(_) => plan_discard(&mut self.state.catalog, &name, &mut plan),
                None => plan_release(&mut self.state.catalog, &name, &mut plan),
            }
            databases.insert(name.database().to_owned());
            commit_if_large(self.state, &mut plan)?;
        }
        self.state.commit_plan(&mut plan)?;
        // Only a drop of its database removes an empty `system.views`.
        for database in databases.difference(&self.snapshot.view_databases) {
            let remaining = find_collections(&mut self.state.session, database, doc! {})?;
            if remaining
                .into_keys()
                .eq([TargetNamespace::new(database, VIEWS)])
                && self.state.catalog.mapper.may_drop_database(database)
            {
                drop_database(database).execute(&mut self.state.session)?;
            }
        }
        Ok(())
    }

    fn rename_collections(&mut self) -> Result<()> {
        let mut routes = self.state.catalog.build_uuid_map();
        for (uuid, expected) in &self.snapshot.collections {
            let Some(route) = routes
                .remove(uuid)
                .filter(|it| it.namespace != expected.name)
            else {
                continue;
            };
            // The collection that has the new name is to be renamed too, perhaps to this one's name.
            if let Some(other) = self
                .state
                .catalog
                .get_metadata(&expected.name)
                .get_source_uuid()
            {
                let temporary = expected
                    .name
                    .with_collection(&format!("tmp.oplog_spool.{other}"));
                self.rename_collection(&expected.name, &temporary)?;
                routes
                    .entry(other)
                    .and_modify(|it| it.namespace = temporary);
            }
            self.rename_collection(&route.namespace, &expected.name)?;
        }
        Ok(())
    }

    /// Each is committed alone, since two that reuse a name would not be idempotent together.
    fn rename_collection(&mut self, from: &TargetNamespace, to: &TargetNamespace) -> Result<()> {
        for name in BTreeSet::from([to, &to.to_logical()]) {
            if self.state.session.read_collection(name)?.is_some() {
                return Err(MigrateError::name_taken(to));
            }
        }
        let mut plan = Plan::default();
        self.state.catalog.plan_rename(from, to, false, &mut plan);
        Ok(self.state.commit_plan(&mut plan)?)
    }

    fn modify_options(&mut self) -> Result<()> {
        let mut changed = Vec::new();
        for (name, origin) in self.state.catalog.iter_origins() {
            let expected = origin
                .source_uuid
                .map(|uuid| &self.snapshot.collections[&uuid]);
            changed.extend(
                expected
                    .filter(|it| it.source.changed_at > origin.options_as_of)
                    .map(|it| (name.clone(), it)),
            );
        }
        let mut readers = self.state.session.fork_command_workers(changed.len())?;
        let existing = run_parallel(&mut readers, &changed, |reader, (name, _)| {
            reader.read_collection(name)
        })?;
        let mut plans = Vec::new();
        for ((name, expected), found) in changed.iter().zip(existing) {
            let (found, mut plan) = (found.unwrap_or_default(), Plan::default());
            if let Some(change) = diff_options(
                &found.options,
                &self.derive_copy_options(&expected.definition),
            ) {
                // An index that the source dropped for a while may reject what the source accepted
                // then. The replay works around that, but only inside a transaction.
                let (mut kept, _) = disarm_indexes(&expected.definition);
                kept.retain(|_| !found.is_capped());
                plan.commands
                    .extend(drop_other_indexes(name, &found, &kept));
                plan.commands
                    .extend((!change.is_empty()).then(|| modify_collection(name, change)));
                let mut metadata = self.state.catalog.get_metadata(name).clone();
                let origin = metadata.origin.get_or_insert_default();
                origin.options_as_of = Some(self.snapshot.ts);
                origin.is_incomplete |= found.is_capped() && !found.indexes.is_empty();
                self.state.catalog.set_metadata(name, metadata, &mut plan);
            } else {
                plan_discard(&mut self.state.catalog, name, &mut plan);
            }
            plans.push((plan, expected.source.changed_at));
        }
        commit_in_parallel(self.state, plans)
    }

    fn create_missing(&mut self, source: Option<&Session>) -> Result<()> {
        let routes = self.state.catalog.build_uuid_map();
        let mut missing = Vec::from_iter(&self.snapshot.collections);
        missing.retain(|(uuid, _)| !routes.contains_key(uuid));
        if missing.is_empty() {
            return Ok(());
        }
        let existing = self.list_target()?;
        let mut presharded = HashMap::new();
        for &(uuid, expected) in &missing {
            let name = &expected.name;
            let is_taken = existing.contains_key(name) || existing.contains_key(&name.to_logical());
            // An empty `system.js` may be left from an earlier attempt, which its reservation checks.
            if is_taken && !name.is_stored_functions() {
                let found = find_presharded(&mut self.state.session, name)?;
                let found = found.ok_or_else(|| MigrateError::name_taken(name))?;
                if let Some(problem) = find_presharding_problem(name, &expected.definition, &found)
                {
                    return Err(MigrateError::Refused {
                        problems: vec![problem],
                    });
                }
                presharded.insert(*uuid, found);
            }
        }
        let (applied_ts, mut partitions) = (
            self.state.position().applied_ts(),
            vec![Vec::new(); missing.len()],
        );
        if let Some(source) = source {
            let mut readers = source.fork_workers(missing.len())?;
            partitions = run_parallel(&mut readers, &missing, |reader, (_, expected)| {
                // The entries that remain to be replayed hold all of it.
                if expected.source.created_at > applied_ts {
                    return Ok(Vec::new());
                }
                partition_collection(reader, &expected.source.name, &expected.definition)
            })?;
        }

        let mut jobs = Vec::new();
        for ((&uuid, expected), ranges) in missing.into_iter().zip(partitions) {
            let mut origin = build_origin(Some(uuid), self.snapshot.ts);
            (origin.created_at, origin.is_incomplete) = (expected.source.created_at, true);
            let (options, mut upserts) =
                (self.derive_copy_options(&expected.definition), Vec::new());
            for (index, range) in ranges.iter().enumerate() {
                let (id, mut stored) =
                    (format_range_id(uuid, index), RawDoc::serialize_from(range));
                stored.insert("collection", uuid);
                upserts.push(self.state.state_collection().build_upsert(&id, &stored));
            }
            if let Some(found) = presharded.remove(&uuid) {
                self.adopt_collection(&expected.name, &found, &options, origin, upserts)?;
                continue;
            }
            jobs.push((
                reserve_name(self.state, &expected.name, &options, origin),
                upserts,
            ));
        }
        create_collections(self.state, &jobs)
    }

    /// Takes over the presharded collection `found`, and commits `state_changes` with that.
    fn adopt_collection(
        &mut self,
        name: &TargetNamespace,
        found: &Collection,
        options: &RawDoc,
        mut origin: Origin,
        state_changes: Vec<Command>,
    ) -> Result<()> {
        (origin.target_uuid, origin.is_presharded) = (found.uuid, true);
        // An index could reject the copy's documents, and a TTL could delete them.
        let mut plan = Plan {
            state_changes,
            commands: Vec::from_iter(create_temporary_index(name, found)),
        };
        plan.commands.extend(drop_other_indexes(name, found, &[]));
        let mut change = diff_options(&found.options, options).unwrap_or_default();
        if found.options.contains(EXPIRY) {
            change.insert(EXPIRY, "off");
        }
        plan.commands
            .extend((!change.is_empty()).then(|| modify_collection(name, change)));
        let metadata = CollectionMetadata {
            origin: Some(origin),
            ..CollectionMetadata::default()
        };
        self.state.catalog.set_metadata(name, metadata, &mut plan);
        Ok(self.state.commit_plan(&mut plan)?)
    }
}

/// A collection's indexes with their TTLs disarmed, and the metadata that says how to arm them.
pub(crate) fn disarm_indexes(expected: &Collection) -> (Vec<RawDoc>, CollectionMetadata) {
    let (mut indexes, mut metadata) = (expected.indexes.clone(), CollectionMetadata::default());
    for index in &mut indexes {
        disarm_index(index, &mut metadata);
    }
    metadata.expiry = expected.options.get_bson(EXPIRY);
    (indexes, metadata)
}

pub(super) fn drop_other_indexes(
    name: &TargetNamespace,
    found: &Collection,
    kept: &[RawDoc],
) -> Vec<Command> {
    let is_obsolete = |index: &&RawDoc| {
        !kept.iter().any(|kept| is_equivalent(kept, index)) && !found.is_shard_key_index(index)
    };
    let obsolete = found.indexes.iter().filter(is_obsolete).map(get_index_name);
    obsolete.map(|index| drop_index(name, index)).collect()
}

/// The `collMod` that turns the options `found` into `expected`, or `None` if no command can.
fn diff_options(found: &RawDoc, expected: &RawDoc) -> Option<RawDoc> {
    let (mut found, mut change) = (found.clone(), RawDoc::default());
    remove_derived_options(&mut found);
    for key in find_differing_keys(&found, expected) {
        match (key, expected.get(key)) {
            ("idIndex" | EXPIRY, _) => {}
            ("validator", None) => change.insert(key, doc! {}),
            ("recordPreImages", None) => change.insert(key, false),
            ("changeStreamPreAndPostImages", None) => change.insert(key, doc! { "enabled": false }),
            ("validator" | "validationLevel" | "validationAction", Some(field))
            | ("recordPreImages" | "changeStreamPreAndPostImages", Some(field)) => {
                change.insert_field(field)
            }
            ("size", _) => change.insert("cappedSize", expected.get_bson(key)?),
            ("max", _) => change.insert("cappedMax", expected.get_bson(key).unwrap_or(0.into())),
            ("timeseries", _) => {
                let mut series = expected.get_doc(key)?;
                series.remove("timeField");
                series.remove("metaField");
                if series.contains("granularity") {
                    series.remove("bucketMaxSpanSeconds");
                }
                change.insert_doc(key, &series);
            }
            _ => return None,
        }
    }
    Some(change)
}
