//! The in-memory view of the target: cached definitions, and each collection's metadata.

use std::collections::{BTreeMap, HashMap};
use std::sync::LazyLock;

use bson::{Uuid, doc};

use super::error::{ReplayError, Result};
use super::metadata::{CollectionMetadata, Origin};
use super::state_collection::StateCollection;
use crate::catalog::command::Command;
use crate::catalog::commands::{
    delete_all_documents, detach_view, drop_collection, rename_collection,
};
use crate::catalog::reader::CatalogReader;
use crate::catalog::spec::Collection;
use crate::mongo::error::ILLEGAL_OPERATION;
use crate::oplog::mapping::{NamespaceMapper, Route, UuidMap};
use crate::oplog::namespace::TargetNamespace;
use crate::oplog::raw_doc::RawDoc;

pub(super) const METADATA_PREFIX: &str = "notes ";

static NO_METADATA: LazyLock<CollectionMetadata> = LazyLock::new(Default::default);

/// The commands of one step that is no ordinary write.
#[derive(Debug, Default)]
pub(crate) struct Plan {
    /// They change the state collection, in the checkpoint's transaction.
    pub state_changes: Vec<Command>,
    /// They are stored in that transaction and run after it, so each must be idempotent.
    pub commands: Vec<Command>,
}

impl Plan {
    pub fn count_commands(&self) -> usize {
        self.state_changes.len() + self.commands.len()
    }
}

/// It is valid only while every plan that it has contributed to is committed.
#[derive(Default)]
pub(crate) struct TargetCatalog {
    pub state_collection: StateCollection,
    pub mapper: NamespaceMapper,
    /// Whether the target is a sharded cluster.
    pub is_sharded: bool,
    cache: HashMap<TargetNamespace, Collection>,
    metadata: BTreeMap<TargetNamespace, CollectionMetadata>,
}

impl TargetCatalog {
    pub fn new(state_collection: StateCollection, mapper: NamespaceMapper) -> TargetCatalog {
        TargetCatalog {
            state_collection,
            mapper,
            ..TargetCatalog::default()
        }
    }

    /// Clears the cache, and replaces the metadata with that in the stored `documents`.
    pub fn load_metadata(&mut self, documents: &[RawDoc]) -> Result<()> {
        self.cache.clear();
        self.metadata.clear();
        for document in documents {
            let id = document.get_str("_id").unwrap_or_default();
            let name = id
                .strip_prefix(METADATA_PREFIX)
                .and_then(TargetNamespace::parse);
            let metadata = bson::deserialize_from_slice(document.as_bytes());
            self.metadata.insert(
                name.ok_or_else(|| ReplayError::invalid_state(format!("invalid _id {id:?}")))?,
                metadata.map_err(ReplayError::invalid_state)?,
            );
        }
        Ok(())
    }

    pub fn get_cached(&self, name: &TargetNamespace) -> Option<&Collection> {
        self.cache.get(name)
    }

    /// Reads through the cache. It must not be called inside a transaction.
    pub fn find_collection(
        &mut self,
        reader: &mut impl CatalogReader,
        name: &TargetNamespace,
    ) -> Result<Option<Collection>> {
        if !self.cache.contains_key(name)
            && let Some(found) = reader.read_collection(name)?
        {
            self.cache.insert(name.clone(), found);
        }
        Ok(self.cache.get(name).cloned())
    }

    /// Call it for each collection that a plan changes.
    pub fn invalidate(&mut self, name: &TargetNamespace) {
        // A time series and its buckets change together.
        let logical = name.to_logical();
        self.cache.remove(&logical.to_buckets());
        self.cache.remove(&logical);
    }

    pub fn get_metadata(&self, name: &TargetNamespace) -> &CollectionMetadata {
        self.metadata.get(name).unwrap_or(&NO_METADATA)
    }

    /// A copy of the metadata of each selected collection that has any.
    pub fn list_metadata(&self) -> Vec<(TargetNamespace, CollectionMetadata)> {
        let mut selected = Vec::from_iter(self.metadata.clone());
        selected.retain(|(name, _)| self.mapper.selects_target(name));
        selected
    }

    pub fn count_disarmed_ttls(&self) -> usize {
        let selected = self.list_metadata().into_iter();
        selected.map(|(_, metadata)| metadata.count_ttls()).sum()
    }

    /// The managed collections and views.
    pub fn iter_origins(&self) -> impl Iterator<Item = (&TargetNamespace, &Origin)> {
        let all = self.metadata.iter();
        all.filter_map(|(name, metadata)| Some((name, metadata.origin.as_ref()?)))
    }

    pub fn build_uuid_map(&self) -> UuidMap {
        let mut routes = UuidMap::new();
        for (name, origin) in self.iter_origins() {
            let route = Route {
                namespace: name.clone(),
                created_at: origin.created_at,
                may_repeat_ids: origin.may_repeat_ids && !self.get_metadata(name).was_consistent(),
            };
            routes.extend(origin.source_uuid.map(|uuid| (uuid, route)));
        }
        routes
    }

    /// Whether the replay may change what the target has under `name`, whose UUID is `found_uuid`.
    pub fn may_change(&self, name: &TargetNamespace, found_uuid: Option<Uuid>) -> bool {
        match (&self.state_collection, &self.get_metadata(name).origin) {
            (StateCollection::Shared, _) => true,
            (_, origin) => origin
                .as_ref()
                .is_some_and(|it| it.matches_uuid(found_uuid)),
        }
    }

    /// Adds `command` to `plan`, unless `name` is not the replay's to change.
    fn plan_if_owned(&self, name: &TargetNamespace, command: Command, plan: &mut Plan) {
        let metadata = self.get_metadata(name);
        if metadata.origin.is_some() || matches!(self.state_collection, StateCollection::Shared) {
            plan.commands
                .push(command.require_uuid(metadata.get_required_uuid()));
        }
    }

    pub fn plan_drop(&mut self, name: &TargetNamespace, plan: &mut Plan) {
        let mut drop = drop_collection(name);
        // Old servers drop `system.js` only with its database, and an empty one is as good as none.
        if name.is_stored_functions() {
            self.plan_if_owned(name, delete_all_documents(name), plan);
            drop = drop.ignore_codes(&[ILLEGAL_OPERATION]);
        }
        self.plan_if_owned(name, drop, plan);
        self.remove_metadata(name, plan);
        self.invalidate(name);
    }

    /// Like [`TargetCatalog::plan_drop`], for a user's view.
    pub fn plan_drop_view(&mut self, name: &TargetNamespace, plan: &mut Plan) {
        self.plan_if_owned(name, detach_view(name), plan);
        self.plan_drop(name, plan);
    }

    pub fn plan_rename(
        &mut self,
        from: &TargetNamespace,
        to: &TargetNamespace,
        replaces: bool,
        plan: &mut Plan,
    ) {
        self.plan_if_owned(from, rename_collection(from, to, replaces), plan);
        let mut metadata = self.get_metadata(from).clone();
        // A rename to another database copies the collection, and assigns a new UUID.
        if let Some(origin) = &mut metadata.origin
            && from.database() != to.database()
        {
            origin.target_uuid = None;
        }
        self.remove_metadata(from, plan);
        self.set_metadata(to, metadata, plan);
    }

    pub fn set_metadata(
        &mut self,
        name: &TargetNamespace,
        new: CollectionMetadata,
        plan: &mut Plan,
    ) {
        if new == *self.get_metadata(name) {
            return;
        }
        let (id, state) = (
            format!("{METADATA_PREFIX}{}", name.as_str()),
            &self.state_collection,
        );
        if new == *NO_METADATA {
            plan.state_changes
                .push(state.build_delete(doc! { "_id": id }));
            self.metadata.remove(name);
        } else {
            let document = RawDoc::serialize_from(&new);
            plan.state_changes.push(state.build_upsert(&id, &document));
            self.metadata.insert(name.clone(), new);
        }
    }

    pub fn remove_metadata(&mut self, name: &TargetNamespace, plan: &mut Plan) {
        self.set_metadata(name, CollectionMetadata::default(), plan);
    }
}
