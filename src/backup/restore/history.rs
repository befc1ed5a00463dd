//! Deriving the catalog at a later entry from a snapshot's, and the collection that each write
//! belongs to. It does no I/O.

use std::collections::{BTreeMap, HashMap};

use bson::{Timestamp, Uuid};

use crate::backup::manifest::SnapshotManifest;
use crate::catalog::spec::{
    Collection, EXPIRY, apply_index_change, check_has_buckets, get_index_name, is_view_on_buckets,
    remove_derived_options, resolve_key_pattern, restore_id_index,
};
use crate::format::fields;
use crate::migrate::schema_sync::disarm_indexes;
use crate::oplog::assembler::TransactionAssembler;
use crate::oplog::ddl::DdlKind;
use crate::oplog::decoder::Decoder;
use crate::oplog::entry::TransactionPart;
use crate::oplog::event::{EventKind, SourceEvent};
use crate::oplog::merge::selection::find_shard_key;
use crate::oplog::namespace::{SourceNamespace, VIEWS};
use crate::oplog::position::EntryId;
use crate::oplog::raw_doc::RawDoc;
use crate::oplog::subject::{Subject, iterate_operations};
use crate::replay::shard_ddl::{ShardAction, get_shard_state_key, resolve_shard_event};
use crate::target::checkpoint::ApplyMode;
use crate::target::metadata::ShardState;

/// It stays the same through renames, resharding and `movePrimary`. That of a snapshot's collection
/// is its index in the manifest.
pub(super) type CollectionId = u32;

#[derive(Default)]
pub(super) struct TrackedCollection {
    pub id: CollectionId,
    pub definition: Collection,
    /// The `collMod` options that only the server can merge into the definition, in order.
    pub modifications: Vec<RawDoc>,
    /// Why its contents are unknown, if they are.
    pub problem: Option<String>,
    shard_state: ShardState,
}

/// The source's collections and views as of the last entry.
#[derive(Default)]
pub(super) struct CatalogHistory {
    /// They include `system.views`.
    pub collections: BTreeMap<SourceNamespace, TrackedCollection>,
    pub views: BTreeMap<SourceNamespace, RawDoc>,
    next_id: CollectionId,
}

/// Turns a snapshot's entries into writes, each with its collection.
pub(super) struct HistoryReader<'a> {
    manifest: &'a SnapshotManifest,
    /// Up to the snapshot's time, only a write's UUID shows its collection.
    ids_by_uuid: HashMap<Uuid, CollectionId>,
    decoder: Decoder,
    assembler: TransactionAssembler,
    pub catalog: CatalogHistory,
}

impl<'a> HistoryReader<'a> {
    pub fn new(manifest: &'a SnapshotManifest) -> HistoryReader<'a> {
        let (mut catalog, mut ids_by_uuid) = (CatalogHistory::default(), HashMap::new());
        for record in &manifest.collections {
            let tracked =
                catalog.add_collection(record.name.as_str().into(), record.to_definition());
            tracked.shard_state = ShardState::new(Some(record.uuid));
            ids_by_uuid.insert(record.uuid, tracked.id);
        }
        for database in &manifest.view_databases {
            catalog.add_collection(SourceNamespace::new(database, VIEWS), Collection::default());
        }
        let views = manifest.views.iter();
        catalog.views = views
            .map(|it| (it.name.as_str().into(), it.options.clone()))
            .collect();
        HistoryReader {
            manifest,
            ids_by_uuid,
            decoder: Decoder::default(),
            assembler: TransactionAssembler::default(),
            catalog,
        }
    }

    /// Adds the writes that `entry` commits to `writes`, or returns why it is invalid.
    pub fn push_entry(
        &mut self,
        entry: &[u8],
        id: EntryId,
        writes: &mut Vec<(CollectionId, SourceEvent)>,
    ) -> Result<(), String> {
        let events = self.decoder.decode_entry(entry, id)?;
        let assembled = TransactionPart::parse(entry).map_or(Ok(()), |part| {
            self.assembler.assemble_entry(id, &part, events)
        });
        // A transaction that ended by then may have begun before the oplog does.
        if id.ts <= self.manifest.started_ts {
            return Ok(());
        }
        assembled?;
        for event in events.drain(..) {
            let collection = match event.kind {
                EventKind::Ddl(kind) if id.ts > self.manifest.ts => {
                    self.catalog.apply_ddl(&event, kind)?;
                    None
                }
                EventKind::Ddl(_) => None,
                _ if id.ts > self.manifest.ts => self.catalog.route_write(&event),
                _ => route_by_uuid(self.manifest, &self.ids_by_uuid, &event, id.ts),
            };
            writes.extend(collection.map(|collection| (collection, event)));
        }
        if self.manifest.is_sharded && fields::ts(entry) > Some(self.manifest.ts) {
            self.catalog.record_shard_keys(entry);
        }
        Ok(())
    }
}

fn route_by_uuid(
    manifest: &SnapshotManifest,
    ids_by_uuid: &HashMap<Uuid, CollectionId>,
    event: &SourceEvent,
    ts: Timestamp,
) -> Option<CollectionId> {
    let id = *ids_by_uuid.get(&event.source_uuid?)?;
    (ts > manifest.collections[id as usize].since).then_some(id)
}

impl CatalogHistory {
    fn add_collection(
        &mut self,
        name: SourceNamespace,
        definition: Collection,
    ) -> &mut TrackedCollection {
        let tracked = TrackedCollection {
            id: self.next_id,
            definition,
            ..TrackedCollection::default()
        };
        self.next_id += 1;
        self.collections
            .entry(name)
            .insert_entry(tracked)
            .into_mut()
    }

    /// A collection that is not tracked is outside the backup's filter, or came with a new shard.
    fn get_or_add_unknown(&mut self, name: &SourceNamespace) -> &mut TrackedCollection {
        if !self.collections.contains_key(name) {
            let problem = format!("it comes from {name:?}, which the snapshot does not have");
            self.add_collection(name.clone(), Collection::default())
                .problem = Some(problem);
        }
        self.collections
            .get_mut(name)
            .expect("it has just been added")
    }

    fn route_write(&mut self, event: &SourceEvent) -> Option<CollectionId> {
        if event.namespace.as_ref().is_internal() {
            return None;
        }
        let tracked = self.get_or_add_unknown(&event.namespace);
        tracked.shard_state.record_write(event.source_uuid);
        Some(tracked.id)
    }

    fn record_shard_keys(&mut self, entry: &[u8]) {
        for (operation, subject) in iterate_operations(entry) {
            if let Subject::One(name) = subject
                && let Some(key) = find_shard_key(operation)
                && let Some(tracked) = self.collections.get_mut(&SourceNamespace::from(name))
            {
                tracked.definition.sharding.get_or_insert_default().key = key;
            }
        }
    }

    fn apply_ddl(&mut self, event: &SourceEvent, kind: DdlKind) -> Result<(), String> {
        let names = [Some(&event.namespace), event.new_namespace.as_ref()];
        if names
            .into_iter()
            .flatten()
            .all(|it| it.as_ref().is_internal())
        {
            return Ok(());
        }
        match event.flags.is_merged {
            true => self.apply_shard_ddl(event, kind),
            false => self.apply_command(event, kind),
        }
    }

    /// Each shard logs its own part of a command, and some log data that only moves.
    fn apply_shard_ddl(&mut self, event: &SourceEvent, kind: DdlKind) -> Result<(), String> {
        let name = get_shard_state_key(event);
        let destination = event
            .new_namespace
            .as_ref()
            .and_then(|it| self.collections.get(it));
        // A second shard's `convertToCapped` renames its empty copy over the first one's result.
        if destination.is_some_and(|it| it.shard_state.live_uuid == event.source_uuid) {
            self.collections.remove(&name);
            return Ok(());
        }
        let Some(tracked) = self.collections.get_mut(&name) else {
            return match kind {
                DdlKind::DropDatabase | DdlKind::Relocate => Ok(()),
                _ => self.apply_command(event, kind),
            };
        };
        let (indexes, mut metadata) = disarm_indexes(&tracked.definition);
        let found = Collection {
            indexes,
            ..tracked.definition.clone()
        };
        metadata.shard_state = tracked.shard_state.clone();
        let action =
            resolve_shard_event(event, ApplyMode::Replication, Some(&found), &mut metadata);
        tracked.shard_state = metadata.shard_state;
        if let (DdlKind::Relocate, Some(sharding)) = (kind, &mut tracked.definition.sharding)
            && let Some(key) = event.to_arguments().get_doc("shardKey")
        {
            sharding.key = key;
        }
        match action {
            Ok(ShardAction::Skip | ShardAction::DropDatabaseIfEmpty) => {}
            Ok(ShardAction::Apply | ShardAction::Create) => self.apply_command(event, kind)?,
            Ok(ShardAction::ChangeIndexes { dropped, created }) => {
                dropped.iter().for_each(|index| tracked.drop_index(index));
                created
                    .into_iter()
                    .for_each(|index| tracked.add_index(index));
            }
            Err(_) => {
                tracked.problem = Some(format!(
                    "{} may be its drop, or the end of a movePrimary",
                    event.entry
                ));
            }
        }
        Ok(())
    }

    fn apply_command(&mut self, event: &SourceEvent, kind: DdlKind) -> Result<(), String> {
        let (name, arguments) = (&event.namespace, event.to_arguments());
        let missing = |field| format!("its command on {name:?} has no field `{field}`");
        match kind {
            DdlKind::Create => self.create_collection(event, arguments),
            DdlKind::Rename => {
                let new_name = event.new_namespace.clone().ok_or_else(|| missing("to"))?;
                self.get_or_add_unknown(name);
                let tracked = self
                    .collections
                    .remove(name)
                    .expect("it has just been added");
                self.collections.insert(new_name, tracked);
            }
            DdlKind::Drop => _ = self.collections.remove(name),
            DdlKind::DropAllViews | DdlKind::DropDatabase => {
                let is_dropped = |it: &SourceNamespace| {
                    kind == DdlKind::DropDatabase || it.collection() == VIEWS
                };
                self.collections
                    .retain(|it, _| it.database() != name.database() || !is_dropped(it));
                self.views.retain(|it, _| it.database() != name.database());
            }
            DdlKind::CreateView | DdlKind::ModifyView | DdlKind::DropView => {
                self.views.remove(name);
                if kind != DdlKind::DropView && !is_view_on_buckets(name, &arguments) {
                    arguments
                        .get_str("viewOn")
                        .ok_or_else(|| missing("viewOn"))?;
                    self.views.insert(name.clone(), arguments);
                }
            }
            // A view's `collMod` is also logged as a write to `system.views`.
            DdlKind::Modify if self.views.contains_key(name) => {}
            DdlKind::Modify => self.get_or_add_unknown(name).modify(arguments),
            DdlKind::CreateIndex => self.get_or_add_unknown(name).add_index(arguments),
            DdlKind::CommitIndexBuild => {
                for index in arguments
                    .get_docs("indexes")
                    .ok_or_else(|| missing("indexes"))?
                {
                    self.get_or_add_unknown(name).add_index(index);
                }
            }
            DdlKind::DropIndex => {
                let index = arguments.get_str("index").ok_or_else(|| missing("index"))?;
                self.get_or_add_unknown(name).drop_index(index);
            }
            DdlKind::StartIndexBuild
            | DdlKind::AbortIndexBuild
            | DdlKind::Check
            | DdlKind::Relocate => {}
            DdlKind::Unknown => {
                let key = arguments.fields().next().map_or(&[][..], |first| first.key);
                let problem = format!(
                    "{} has the unknown command \"{}\"",
                    event.entry,
                    key.escape_ascii()
                );
                self.get_or_add_unknown(name).problem = Some(problem);
            }
        }
        Ok(())
    }

    fn create_collection(&mut self, event: &SourceEvent, mut options: RawDoc) {
        let problem = check_has_buckets(&event.namespace, &options).err();
        restore_id_index(&mut options);
        remove_derived_options(&mut options);
        let definition = Collection {
            uuid: event.source_uuid,
            options,
            ..Collection::default()
        };
        let tracked = self.add_collection(event.namespace.clone(), definition);
        (tracked.problem, tracked.shard_state) = (problem, ShardState::new(event.source_uuid));
    }
}

impl TrackedCollection {
    fn add_index(&mut self, mut index: RawDoc) {
        index.remove("ns");
        self.drop_index(get_index_name(&index));
        self.definition.indexes.push(index);
    }

    fn drop_index(&mut self, name: &str) {
        self.definition
            .indexes
            .retain(|it| name != "*" && get_index_name(it) != name);
    }

    /// Applies what the restore must know before it creates the collection, and defers the rest.
    fn modify(&mut self, mut change: RawDoc) {
        let Collection {
            options, indexes, ..
        } = &mut self.definition;
        if let Some(mut index_change) = change.get_doc("index") {
            resolve_key_pattern(&mut index_change, indexes.iter());
            if let Some(index) = indexes
                .iter_mut()
                .find(|it| get_index_name(it) == get_index_name(&index_change))
            {
                apply_index_change(index, &index_change);
            }
        }
        for (key, option) in [
            (EXPIRY, EXPIRY),
            ("cappedSize", "size"),
            ("cappedMax", "max"),
        ] {
            match change.get(key) {
                Some(off) if off.text().is_some() => _ = options.remove(option),
                Some(field) => options.insert_field(fields::Field {
                    key: option.as_bytes(),
                    ..field
                }),
                None => {}
            }
            change.remove(key);
        }
        change.remove("index");
        self.modifications
            .extend((!change.is_empty()).then_some(change));
    }
}
