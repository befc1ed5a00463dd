//! Turning one DDL event into idempotent commands.
//!
//! The planner detects whatever makes an event invalid for this target before anything is
//! committed. The commands can then treat "already done" as success.

use super::index_planner::IndexPlanner;
use super::shard_ddl::{
    PREMATURE_BUILD_CODES, ShardAction, get_shard_state_key, resolve_shard_event,
};
use crate::catalog::commands::{
    create_collection, create_system_views, create_without_indexes, drop_database, drop_index,
    get_default_index_name, modify_collection, modify_view,
};
use crate::catalog::diff::is_equivalent;
use crate::catalog::reader::CatalogReader;
use crate::catalog::spec::{
    Collection, check_has_buckets, get_index_name, is_view_on_buckets, remove_derived_options,
    restore_id_index,
};
use crate::oplog::ddl::DdlKind;
use crate::oplog::event::{EventKind, TargetEvent};
use crate::oplog::mapping::SOURCE_DATABASE_KEY;
use crate::oplog::namespace::{TargetNamespace, VIEWS};
use crate::oplog::raw_doc::RawDoc;
use crate::target::catalog::{Plan, TargetCatalog};
use crate::target::checkpoint::ApplyMode;
use crate::target::error::{ReplayError, Result};
use crate::target::metadata::{CollectionMetadata, Origin, ShardState};
use crate::target::reservation::Reservation;
use crate::target::ttl::{disarm_options, relaxes_running_ttl};

const INVALID_OPTIONS: i32 = 72;

#[derive(Debug, Default)]
pub(super) struct DdlPlan {
    pub plan: Plan,
    /// A managed collection or view to create. Its commands follow those of `plan`.
    pub reservation: Option<Reservation>,
}

/// After an error, `catalog` may have changes that no plan commits.
pub(super) fn plan_ddl(
    event: &TargetEvent,
    mode: ApplyMode,
    catalog: &mut TargetCatalog,
    reader: &mut impl CatalogReader,
) -> Result<DdlPlan> {
    let mut planner = DdlPlanner {
        event,
        name: &event.namespace,
        mode,
        catalog,
        reader,
        plan: Plan::default(),
        reservation: None,
    };
    match event.flags.is_merged {
        true => planner.plan_shard_event()?,
        false => planner.plan_event(event.to_arguments())?,
    }
    let DdlPlanner {
        plan, reservation, ..
    } = planner;
    Ok(DdlPlan { plan, reservation })
}

fn get_source_database(arguments: &RawDoc) -> &str {
    arguments
        .get_str(SOURCE_DATABASE_KEY)
        .expect("the mapper has set it")
}

struct DdlPlanner<'a, R> {
    event: &'a TargetEvent,
    name: &'a TargetNamespace,
    mode: ApplyMode,
    catalog: &'a mut TargetCatalog,
    reader: &'a mut R,
    plan: Plan,
    reservation: Option<Reservation>,
}

impl<R: CatalogReader> DdlPlanner<'_, R> {
    fn plan_shard_event(&mut self) -> Result<()> {
        let name = &get_shard_state_key(self.event);
        let destination = self
            .event
            .new_namespace
            .as_ref()
            .map(|it| self.catalog.get_metadata(it));
        // A second shard's `convertToCapped` renames its empty copy over the first one's result.
        if destination.is_some_and(|it| it.shard_state.live_uuid == self.event.source_uuid) {
            self.catalog.plan_drop(name, &mut self.plan);
            return Ok(());
        }
        let (mut metadata, mut found) = (self.catalog.get_metadata(name).clone(), None);
        if !name.is_database() {
            found = self.catalog.find_collection(self.reader, name)?;
        }
        // Another client's collection is not a copy of the source's.
        found.take_if(|it| !name.is_server_owned() && !self.catalog.may_change(name, it.uuid));
        let action = resolve_shard_event(self.event, self.mode, found.as_ref(), &mut metadata);
        let action = action.map_err(|reason| self.reject(reason))?;
        self.catalog.set_metadata(name, metadata, &mut self.plan);
        match action {
            ShardAction::Skip => {}
            ShardAction::Create if !self.catalog.mapper.selects_target(name) => {}
            ShardAction::Create | ShardAction::Apply => {
                self.catalog.invalidate(name);
                self.plan_event(self.event.to_arguments())?;
            }
            ShardAction::ChangeIndexes { dropped, created } => {
                self.plan_indexes(|planner| {
                    dropped.iter().for_each(|index| planner.drop_index(index));
                    if !created.is_empty() {
                        planner.create_indexes(created);
                    }
                })?;
                for command in &mut self.plan.commands {
                    command.ignored_codes.extend(PREMATURE_BUILD_CODES);
                }
            }
            ShardAction::DropDatabaseIfEmpty => {
                let arguments = self.event.to_arguments();
                for database in self
                    .catalog
                    .mapper
                    .list_target_databases(get_source_database(&arguments))
                {
                    self.plan_drop_database(&database);
                }
            }
        }
        Ok(())
    }

    fn plan_event(&mut self, arguments: RawDoc) -> Result<()> {
        let (EventKind::Ddl(kind), name) = (self.event.kind, self.name) else {
            unreachable!("writes are coalesced");
        };
        let missing = |field| format!("its command on {name:?} has no field `{field}`");
        match kind {
            DdlKind::Create if name.collection() == VIEWS => {
                self.plan
                    .commands
                    .extend(create_system_views(name.database()));
            }
            DdlKind::Create => self.plan_create(arguments)?,
            DdlKind::Modify => self.plan_modify(arguments)?,
            DdlKind::Rename => self.plan_rename(&arguments)?,
            DdlKind::Drop => self.catalog.plan_drop(name, &mut self.plan),
            DdlKind::DropAllViews => self.plan_drop_all(&arguments, true)?,
            DdlKind::DropDatabase if name.as_str() != "admin" => {
                self.plan_drop_all(&arguments, false)?
            }
            DdlKind::CreateIndex => self.plan_indexes(|it| it.create_indexes(vec![arguments]))?,
            DdlKind::StartIndexBuild => self.record_index_build(&arguments, true),
            DdlKind::AbortIndexBuild => self.record_index_build(&arguments, false),
            DdlKind::CommitIndexBuild => {
                self.record_index_build(&arguments, false);
                let indexes = arguments.get_docs("indexes");
                let indexes = indexes.ok_or_else(|| self.reject(missing("indexes")))?;
                self.plan_indexes(|planner| planner.create_indexes(indexes))?;
            }
            DdlKind::DropIndex => {
                let index = arguments.get_str("index");
                let index = index.ok_or_else(|| self.reject(missing("index")))?;
                self.plan_indexes(|planner| planner.drop_index(index))?;
            }
            DdlKind::CreateView | DdlKind::ModifyView | DdlKind::DropView => {
                self.plan_view(kind, &arguments)?;
            }
            DdlKind::Check | DdlKind::Relocate => {}
            DdlKind::DropDatabase => return Err(self.reject("it drops the database admin")),
            DdlKind::Unknown => {
                let key = arguments.fields().next().map_or(&[][..], |first| first.key);
                let command = String::from_utf8_lossy(key);
                return Err(
                    self.reject(format!("its command on {name:?}, {command:?}, is unknown"))
                );
            }
        }
        Ok(())
    }

    fn reject(&self, reason: impl Into<String>) -> ReplayError {
        ReplayError::invalid_entry(self.event.entry, reason)
    }

    /// Looks up a collection that the plan changes, and checks that the replay may change it.
    fn find_for_change(&mut self, name: &TargetNamespace) -> Result<Option<Collection>> {
        let found = self.catalog.find_collection(self.reader, name)?;
        self.catalog.invalidate(name);
        if found
            .as_ref()
            .is_some_and(|it| !self.catalog.may_change(name, it.uuid))
        {
            return Err(ReplayError::name_taken(self.event.entry, name));
        }
        Ok(found)
    }

    /// A cutover must wait for the source's index builds.
    fn record_index_build(&mut self, arguments: &RawDoc, is_running: bool) {
        let mut metadata = self.catalog.get_metadata(self.name).clone();
        if let Some(origin) = &mut metadata.origin {
            for index in arguments
                .get_docs("indexes")
                .iter()
                .flatten()
                .map(get_index_name)
            {
                origin.unfinished_indexes.retain(|other| other != index);
                origin
                    .unfinished_indexes
                    .extend(is_running.then(|| index.into()));
            }
        }
        self.catalog
            .set_metadata(self.name, metadata, &mut self.plan);
    }

    fn plan_indexes(&mut self, change: impl FnOnce(&mut IndexPlanner<'_>)) -> Result<()> {
        let name = self.name;
        let found = self.find_for_change(name)?.unwrap_or_default();
        let mut metadata = self.catalog.get_metadata(name).clone();
        change(&mut IndexPlanner {
            name,
            found: &found,
            metadata: &mut metadata,
            plan: &mut self.plan,
            is_consistent: self.mode.is_consistent(),
        });
        if relaxes_running_ttl(
            self.catalog.get_metadata(name),
            &metadata,
            self.event.entry.ts,
        ) {
            return Err(ReplayError::may_have_expired(name));
        }
        self.catalog.set_metadata(name, metadata, &mut self.plan);
        Ok(())
    }

    fn plan_create(&mut self, mut options: RawDoc) -> Result<()> {
        let name = self.name;
        check_has_buckets(name, &options).map_err(|reason| self.reject(reason))?;
        restore_id_index(&mut options);
        // Before MongoDB 8.0, the server derives buckets only from a time series' own name. Those
        // that `$out` fills have no view, so they are created exactly as the entry defines them.
        let mut created = name.to_logical();
        if name.is_buckets() && options.remove("temp") {
            created = name.clone();
        } else {
            remove_derived_options(&mut options);
        }
        let mut metadata = CollectionMetadata {
            is_from_entries: !self.mode.is_consistent(),
            shard_state: ShardState::new(
                self.event
                    .source_uuid
                    .filter(|_| self.event.flags.is_merged),
            ),
            ..CollectionMetadata::default()
        };
        disarm_options(&mut options, &mut metadata);

        // A reservation checks for itself whether a `system.` name is free.
        let is_reserved =
            self.mode.is_managed() && (name.is_buckets() || name.is_stored_functions());
        if !is_reserved && let Some(found) = self.find_for_change(name)? {
            // The user has created it in advance, as a sharded one must be.
            if self.mode == ApplyMode::Consistent && found.has_options(&options) {
                metadata.index_expiries = self.catalog.get_metadata(name).index_expiries.clone();
                self.catalog.set_metadata(name, metadata, &mut self.plan);
                return Ok(());
            }
            if self.mode.is_consistent() {
                return Err(self.reject(format!(
                    "the target has {name:?} already, with other options"
                )));
            }
            // The following entries hold all of this collection, and the copy may have a later one.
            self.catalog.plan_drop(name, &mut self.plan);
        }
        self.plan_new_collection(&created, &options, metadata);
        Ok(())
    }

    /// `created` is the name that `create` takes.
    fn plan_new_collection(
        &mut self,
        created: &TargetNamespace,
        options: &RawDoc,
        mut metadata: CollectionMetadata,
    ) {
        self.catalog.invalidate(self.name);
        if !self.mode.is_managed() {
            self.plan
                .commands
                .extend(create_without_indexes(created, options));
            return self
                .catalog
                .set_metadata(self.name, metadata, &mut self.plan);
        }
        let is_view = self.event.kind != EventKind::Ddl(DdlKind::Create);
        metadata.origin = Some(Origin {
            source_uuid: self.event.source_uuid.filter(|_| !is_view),
            ..Origin::default()
        });
        let state = &self.catalog.state_collection;
        self.reservation = Some(Reservation::new(
            state, self.name, created, options, metadata,
        ));
    }

    /// Drops the selected collections and views of the source's database, or only its views.
    fn plan_drop_all(&mut self, arguments: &RawDoc, is_views_only: bool) -> Result<()> {
        let (source_database, mapper) =
            (get_source_database(arguments), self.catalog.mapper.clone());
        let is_affected = |name: &TargetNamespace| {
            let source = mapper.unmap_namespace(name);
            source.is_some_and(|it| it.database() == source_database)
        };
        for database in mapper.list_target_databases(source_database) {
            let mut is_emptied = !is_views_only;
            let mut existing = Vec::from_iter(self.reader.read_database(&database)?);
            existing.retain(|(name, _)| !name.is_server_owned());
            existing.sort_by_key(|(_, found)| found.is_view());
            for (name, found) in existing {
                let is_owned = is_affected(&name) && self.catalog.may_change(&name, found.uuid);
                if !is_owned || (is_views_only && !found.is_view()) {
                    is_emptied = false;
                } else if found.is_view() && !found.is_time_series_view(&name) {
                    self.catalog.plan_drop_view(&name, &mut self.plan);
                } else {
                    self.catalog.plan_drop(&name, &mut self.plan);
                }
            }
            if is_emptied {
                self.plan_drop_database(&database);
            }
        }
        // A collection that the copy lacks can have metadata too.
        for (name, _) in self.catalog.list_metadata() {
            if !is_views_only && is_affected(&name) {
                self.catalog.remove_metadata(&name, &mut self.plan);
            }
        }
        Ok(())
    }

    fn plan_drop_database(&mut self, database: &str) {
        if self.catalog.mapper.may_drop_database(database) {
            self.plan.commands.push(drop_database(database));
        }
    }

    fn plan_rename(&mut self, arguments: &RawDoc) -> Result<()> {
        let (from, is_consistent) = (self.name, self.mode.is_consistent());
        let Some(to) = self
            .event
            .new_namespace
            .as_ref()
            .filter(|to| *to != from && !to.is_database())
        else {
            return Err(self.reject(format!("its rename of {from:?} has no new name")));
        };
        if !is_consistent && !self.catalog.get_metadata(from).is_from_entries {
            return Err(self.reject(format!(
                "{from:?} was renamed before the copy had ended, so the copy may have missed it. Make \
                 a new copy, or if this one began after the rename, restart from the next entry"
            )));
        }
        // Another client may have replaced a cached collection.
        self.catalog.invalidate(from);
        self.catalog.invalidate(to);
        if self.find_for_change(from)?.is_none() {
            return Err(self.reject(format!("the target has no {from:?} to rename")));
        }
        // It is the UUID of the replaced collection, or else a boolean.
        let drops_target = arguments
            .get("dropTarget")
            .is_some_and(|it| it.value != [0]);
        let replaces = self.find_for_change(to)?.is_some();
        if replaces && is_consistent && !drops_target {
            return Err(ReplayError::name_taken(self.event.entry, to));
        }
        self.catalog.plan_rename(from, to, replaces, &mut self.plan);
        Ok(())
    }

    fn plan_modify(&mut self, mut change: RawDoc) -> Result<()> {
        let (name, is_consistent) = (self.name, self.mode.is_consistent());
        let exists = self.catalog.find_collection(self.reader, name)?.is_some();
        if !exists && is_consistent {
            return Err(self.reject(format!("the target has no {name:?} to modify")));
        }
        self.plan_indexes(|planner| {
            disarm_options(&mut change, planner.metadata);
            if let Some(limits) = &mut planner.metadata.capped_limits {
                limits.extract_change(&mut change);
            }
            match change
                .get_doc("index")
                .map(|index| planner.modify_index(index))
            {
                Some(Some(index)) => change.insert_doc("index", &index),
                Some(None) => _ = change.remove("index"),
                None => {}
            }
        })?;
        if exists && !change.is_empty() {
            // A copy may have a later setting, such as a granularity, that cannot be reverted.
            let codes: &[i32] = if is_consistent {
                &[]
            } else {
                &[INVALID_OPTIONS]
            };
            self.plan
                .commands
                .push(modify_collection(name, change).ignore_codes(codes));
        }
        Ok(())
    }

    /// Only the server may write to `system.views`, so each such write becomes a command.
    fn plan_view(&mut self, kind: DdlKind, definition: &RawDoc) -> Result<()> {
        let (name, is_consistent) = (self.name, self.mode.is_consistent());
        if name.collection() == VIEWS
            || (kind != DdlKind::DropView && !definition.contains("viewOn"))
        {
            return Err(self.reject("it does not contain a view's whole definition"));
        }
        self.catalog.invalidate(name);
        let found = self.reader.read_collection(name)?;
        let buckets = self.reader.read_collection(&name.to_buckets())?;
        if is_view_on_buckets(name, definition) {
            return self.plan_time_series_view(found, buckets);
        }
        // Dropping a time series' view would drop its buckets, which have an entry of their own.
        if kind == DdlKind::DropView && buckets.is_some() {
            self.catalog.remove_metadata(name, &mut self.plan);
            return Ok(());
        }
        if let Some(found) = found.as_ref().filter(|_| is_consistent) {
            let is_another =
                kind == DdlKind::CreateView && !is_equivalent(&found.options, definition);
            if !found.is_view() || (is_another && !self.mode.is_managed()) {
                return Err(ReplayError::name_taken(self.event.entry, name));
            }
        }
        // `found` misses a view on buckets, so these steps do not depend on its presence.
        if kind == DdlKind::DropView || !is_consistent {
            // A copy may have a later collection or time series of this name.
            if found.is_some_and(|found| !found.options.contains("viewOn")) {
                self.catalog.plan_drop(name, &mut self.plan);
            } else {
                self.catalog.plan_drop_view(name, &mut self.plan);
            }
        }
        if kind == DdlKind::ModifyView && is_consistent {
            let uuid = self.catalog.get_metadata(name).get_required_uuid();
            self.plan
                .commands
                .push(modify_view(name, definition).require_uuid(uuid));
        } else if kind != DdlKind::DropView {
            self.plan_new_collection(name, definition, CollectionMetadata::default());
        }
        Ok(())
    }

    /// The server maintains a time series' view itself. It is missing only where `$out` has renamed
    /// the buckets, and creating the time series adds it.
    fn plan_time_series_view(
        &mut self,
        found: Option<Collection>,
        buckets: Option<Collection>,
    ) -> Result<()> {
        let name = self.name;
        match (found, buckets) {
            (Some(found), _) if !found.options.contains("timeseries") && self.mode.is_managed() => {
                return Err(ReplayError::name_taken(self.event.entry, name));
            }
            (None, Some(mut buckets)) => {
                remove_derived_options(&mut buckets.options);
                self.plan
                    .commands
                    .push(create_collection(name, &buckets.options));
                let added_index = get_default_index_name(&buckets.options);
                if let Some(index) = added_index.filter(|it| buckets.find_index(it).is_none()) {
                    self.plan
                        .commands
                        .push(drop_index(&name.to_buckets(), &index));
                }
            }
            _ => {}
        }
        Ok(())
    }
}
