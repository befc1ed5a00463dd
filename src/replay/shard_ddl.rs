//! Deciding what one shard's DDL means for its cluster as a whole.
//!
//! Each shard logs its own part of a command, and some shards log drops and creates for data that
//! only moves. What earlier entries have shown is in the collection's [`ShardState`].

use bson::Uuid;

use crate::catalog::diff::is_equivalent;
use crate::catalog::spec::{
    Collection, EXPIRY, can_serve_shard_key, get_index_name, is_id_key, is_unique_index,
    remove_derived_options,
};
use crate::oplog::ddl::DdlKind;
use crate::oplog::event::{ChangeEvent, EventKind};
use crate::oplog::merge::selection::RESHARDED_KEY;
use crate::oplog::namespace::{Namespace, VIEWS};
use crate::oplog::raw_doc::RawDoc;
use crate::target::checkpoint::ApplyMode;
use crate::target::metadata::{CollectionMetadata, IndexBuild, ShardState};
use crate::target::ttl::{disarm_index, disarm_options};

/// A shard without documents completes an index at once, perhaps before the others have begun. If
/// their documents then fail the target's build with one of these codes, their own builds either
/// abort or commit later. They are a duplicate key, parallel arrays, an invalid shape, an array under
/// a hashed key, and two invalid text languages.
pub(super) const PREMATURE_BUILD_CODES: [i32; 6] = [11000, 171, 16755, 16766, 17261, 17262];

#[derive(Debug, PartialEq)]
pub(crate) enum ShardAction {
    Skip,
    /// As for a replica set's event.
    Apply,
    /// The same, for a `create`.
    Create,
    ChangeIndexes {
        dropped: Vec<String>,
        created: Vec<RawDoc>,
    },
    /// Each of the database's collections has a drop of its own.
    DropDatabaseIfEmpty,
}

/// The name whose metadata `event` reads and changes.
pub(crate) fn get_shard_state_key<L: Clone>(event: &ChangeEvent<L>) -> Namespace<L> {
    match event.kind {
        EventKind::Ddl(DdlKind::DropAllViews) => event.namespace.with_collection(VIEWS),
        _ => event.namespace.clone(),
    }
}

/// `found` is the target's copy of that name, and `metadata` is updated. The error says why the
/// entries do not determine the action.
pub(crate) fn resolve_shard_event<L>(
    event: &ChangeEvent<L>,
    mode: ApplyMode,
    found: Option<&Collection>,
    metadata: &mut CollectionMetadata,
) -> Result<ShardAction, String> {
    let (EventKind::Ddl(kind), uuid) = (event.kind, event.source_uuid) else {
        unreachable!("writes are coalesced");
    };
    let arguments = event.to_arguments();
    match (kind, found) {
        (DdlKind::Create, None) => {
            metadata.shard_state = ShardState::default();
            Ok(ShardAction::Create)
        }
        (DdlKind::Create, Some(found)) => resolve_repeated_create(event, mode, found, metadata),
        (DdlKind::Relocate, Some(found)) => {
            record_relocation(uuid, arguments.is_true(RESHARDED_KEY), metadata);
            let index = arguments
                .get_doc("shardKey")
                .and_then(|key| derive_shard_key_index(&key, found, metadata));
            Ok(
                index.map_or(ShardAction::Skip, |it| ShardAction::ChangeIndexes {
                    dropped: Vec::new(),
                    created: vec![it],
                }),
            )
        }
        (DdlKind::Drop | DdlKind::DropAllViews, Some(_)) => resolve_drop(event, mode, metadata),
        (DdlKind::DropDatabase, _) => Ok(ShardAction::DropDatabaseIfEmpty),
        (
            DdlKind::CreateIndex
            | DdlKind::StartIndexBuild
            | DdlKind::CommitIndexBuild
            | DdlKind::AbortIndexBuild
            | DdlKind::DropIndex,
            Some(found),
        ) => Ok(resolve_index_event(kind, arguments, found, metadata)),
        _ => Ok(ShardAction::Apply),
    }
}

/// It is the start of a `movePrimary`, unless the user has created the target's collection.
fn resolve_repeated_create<L>(
    event: &ChangeEvent<L>,
    mode: ApplyMode,
    found: &Collection,
    metadata: &mut CollectionMetadata,
) -> Result<ShardAction, String> {
    let (name, live_uuid) = (&event.namespace, metadata.shard_state.live_uuid);
    if live_uuid.is_none() && mode == ApplyMode::Consistent && !found.is_capped() {
        let mut options = event.to_arguments();
        remove_derived_options(&mut options);
        disarm_options(&mut options, metadata);
        if !found.has_options(&options) {
            return Err(format!(
                "the target has {name:?} already, with other options"
            ));
        }
    }
    // A sharded collection keeps its UUID.
    if event.source_uuid != live_uuid {
        metadata.shard_state.clone_uuid = event.source_uuid;
    }
    Ok(ShardAction::Skip)
}

/// Records a resharding that gave the collection `uuid`, or else a marked drop of `uuid`.
fn record_relocation(uuid: Option<Uuid>, is_resharded: bool, metadata: &mut CollectionMetadata) {
    let ShardState {
        live_uuid,
        clone_uuid,
        ..
    } = metadata.shard_state;
    if is_resharded {
        metadata.set_live_uuid(uuid);
    } else if uuid == clone_uuid {
        metadata.shard_state.clone_uuid = None;
    } else if live_uuid.is_none() || uuid == live_uuid {
        // Without a known clone, either a user's drop follows, or the clone's create was marked.
        metadata.set_live_uuid(clone_uuid);
    }
}

/// The index that a resharding builds for `key`, unless the collection has one that can serve it.
fn derive_shard_key_index(
    key: &RawDoc,
    found: &Collection,
    metadata: &CollectionMetadata,
) -> Option<RawDoc> {
    let mut indexes = metadata.deferred_indexes.iter().chain(&found.indexes);
    if is_id_key(key) || indexes.any(|it| can_serve_shard_key(it, key)) {
        return None;
    }
    let mut parts = Vec::new();
    for field in key.fields() {
        parts.extend([field.key, field.text().unwrap_or(b"1")].map(String::from_utf8_lossy));
    }
    let mut index = RawDoc::from(bson::doc! { "v": 2 });
    index.insert_doc("key", key);
    index.insert("name", parts.join("_"));
    Some(index)
}

/// Before MongoDB 8.0, `movePrimary` does not mark its drop of the original, or of the clone after a
/// failure. A resharding does not mark its drop of a copy that a shard without chunks has kept.
fn resolve_drop<L>(
    event: &ChangeEvent<L>,
    mode: ApplyMode,
    metadata: &mut CollectionMetadata,
) -> Result<ShardAction, String> {
    let ShardState {
        live_uuid,
        clone_uuid,
        ..
    } = metadata.shard_state;
    let (name, uuid) = (&event.namespace, event.source_uuid);
    let is_clone = uuid == clone_uuid;
    // Only a sharded collection's clone has the UUID of the original.
    if is_clone && live_uuid.is_none() && !name.is_database() {
        if !mode.is_consistent() {
            return Ok(ShardAction::Apply);
        }
        return Err(format!(
            "it drops {name:?}, which an earlier entry created although the target had it, so it is \
             either a user's drop or the end of a failed movePrimary. If the source has lost that \
             collection, drop it on the target and run the replay again. Otherwise restart the replay \
             after this entry"
        ));
    }
    if clone_uuid.is_none() && (live_uuid.is_none() || uuid == live_uuid) {
        metadata.shard_state = ShardState::default();
        return Ok(ShardAction::Apply);
    }
    record_relocation(uuid, false, metadata);
    Ok(ShardAction::Skip)
}

/// An index is built once no shard is building it, unless one has failed to.
fn resolve_index_event(
    kind: DdlKind,
    arguments: RawDoc,
    found: &Collection,
    metadata: &mut CollectionMetadata,
) -> ShardAction {
    let build_uuid = arguments.get("indexBuildUUID").and_then(|it| it.uuid());
    let indexes = match kind {
        DdlKind::CreateIndex => vec![arguments],
        DdlKind::DropIndex => Vec::from_iter(arguments.get_doc("spec")),
        _ => arguments.get_docs("indexes").unwrap_or_default(),
    };
    let (mut dropped, mut created) = (Vec::new(), Vec::new());
    for index in indexes {
        let name = get_index_name(&index).to_owned();
        // A shard without chunks misses index DDL, and later drops its outdated indexes.
        let is_outdated = is_other_definition(&index, found, metadata);
        let builds = &mut metadata.shard_state.index_builds;
        let is_own = |it: &mut IndexBuild| it.build_uuid == build_uuid && it.name == name;
        let has_failed = builds
            .extract_if(.., is_own)
            .any(|it| it.has_failed_elsewhere);
        let is_building = builds.iter().any(|it| it.name == name);
        match kind {
            DdlKind::StartIndexBuild => {
                // Until its commit, this shard may accept writes that the index would reject.
                if is_unique_index(&index) && found.find_index(&name).is_some() && !is_outdated {
                    dropped.push(name.clone());
                }
                let has_failed_elsewhere = builds
                    .iter()
                    .any(|it| it.name == name && it.has_failed_elsewhere);
                builds.push(IndexBuild {
                    build_uuid,
                    name: name.clone(),
                    has_failed_elsewhere,
                });
            }
            DdlKind::AbortIndexBuild | DdlKind::DropIndex if !is_outdated => {
                for other in builds.iter_mut().filter(|it| it.name == name) {
                    other.has_failed_elsewhere = true;
                }
                dropped.push(name.clone());
            }
            DdlKind::CreateIndex | DdlKind::CommitIndexBuild if !has_failed && !is_building => {
                created.push(index);
            }
            _ => {}
        }
        if let Some(origin) = &mut metadata.origin {
            origin.unfinished_indexes.retain(|other| *other != name);
            if is_building || kind == DdlKind::StartIndexBuild {
                origin.unfinished_indexes.push(name);
            }
        }
    }
    ShardAction::ChangeIndexes { dropped, created }
}

/// Whether the target has an index with the name of `index`, and another definition.
fn is_other_definition(index: &RawDoc, found: &Collection, metadata: &CollectionMetadata) -> bool {
    let name = get_index_name(index);
    let mut indexes = metadata.deferred_indexes.iter().chain(&found.indexes);
    let Some(existing) = indexes.find(|it| get_index_name(it) == name) else {
        return false;
    };
    let (mut index, mut disarmed) = (index.clone(), CollectionMetadata::default());
    disarm_index(&mut index, &mut disarmed);
    let get_seconds = |metadata: &CollectionMetadata| {
        let seconds = metadata.find_index_expiry(name)?;
        RawDoc::from(bson::doc! { EXPIRY: seconds }).get_number(EXPIRY)
    };
    !is_equivalent(existing, &index) || get_seconds(&disarmed) != get_seconds(metadata)
}
