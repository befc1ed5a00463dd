//! Giving the collections on a sharded target the source's shard keys, and splitting them in advance.

use std::time::Duration;

use bson::doc;
use parking_lot::Mutex;

use super::error::Result;
use super::ownership::{commit_if_large, start_writers};
use super::snapshot::{CatalogSnapshot, ExpectedCollection};
use crate::catalog::command::Command;
use crate::catalog::commands::{create_indexes, drop_index};
use crate::catalog::listing::is_collection_empty;
use crate::catalog::reader::CatalogReader;
use crate::catalog::spec::{Collection, EXPIRY, can_serve_shard_key, get_index_name, is_id_key};
use crate::format::fields::Field;
use crate::mongo::error::{CommandResult, ignore_rejection};
use crate::mongo::retry::RetryPolicy;
use crate::mongo::session::Session;
use crate::mongo::workers::run_parallel;
use crate::oplog::namespace::TargetNamespace;
use crate::oplog::raw_doc::RawDoc;
use crate::target::balancing::pause_balancing;
use crate::target::catalog::Plan;
use crate::target::metadata::Origin;
use crate::target::state::TargetState;

/// It serves the shard key until the source's own index for that has been built.
const TEMPORARY_INDEX: &str = "oplog_spool_shard_key";
const SAMPLES_PER_SHARD: usize = 100;
/// How long to wait for the balancer's migrations of other collections.
const MOVE_TIMEOUT: Duration = Duration::from_secs(30);

/// The shard key that the copy of `expected` is to have. A time series stays unsharded.
pub(super) fn get_shard_key(expected: &ExpectedCollection) -> Option<&RawDoc> {
    let sharding = expected.definition.sharding.as_ref();
    Some(&sharding.filter(|_| !expected.name.is_buckets())?.key)
}

/// Shards each of the migration's collections that is sharded only on the source, and keeps the
/// balancer away from all that are sharded. Only a `source` has samples to split them by.
pub(crate) fn shard_collections(
    snapshot: &CatalogSnapshot,
    state: &mut TargetState,
    source: Option<&Session>,
) -> Result<()> {
    let mut jobs = Vec::new();
    for expected in snapshot.collections.values() {
        let origin = state.catalog.get_metadata(&expected.name).origin.as_ref();
        let is_pending = |it: &Origin| {
            !it.is_balancing_paused
                && (it.is_presharded || (!it.is_adopted && get_shard_key(expected).is_some()))
        };
        jobs.extend(origin.is_some_and(is_pending).then_some(expected));
    }
    if jobs.is_empty() {
        return Ok(());
    }
    let mut workers = start_writers(state, jobs.len())?;
    // A shard takes part in one chunk migration at a time.
    let move_lock = Mutex::new(());
    let results = run_parallel(&mut workers, &jobs, |target, expected| {
        let found = target.read_collection(&expected.name)?.unwrap_or_default();
        if let (None, Some(key)) = (&found.sharding, get_shard_key(expected)) {
            shard_collection(target, expected, key)?;
            if let Some(source) = source {
                split_collection(target, &mut source.fork()?, expected, key, &move_lock)?;
            }
        }
        CommandResult::Ok(found.sharding.is_none_or(|it| it.is_balanced))
    })?;
    let mut plan = Plan::default();
    for (expected, _) in jobs
        .iter()
        .zip(results)
        .filter(|(_, is_balanced)| *is_balanced)
    {
        let mut metadata = state.catalog.get_metadata(&expected.name).clone();
        let origin = metadata.origin.get_or_insert_default();
        origin.is_balancing_paused = true;
        plan.commands.push(pause_balancing(origin.target_uuid));
        state
            .catalog
            .set_metadata(&expected.name, metadata, &mut plan);
        commit_if_large(state, &mut plan)?;
    }
    Ok(state.commit_plan(&mut plan)?)
}

fn shard_collection(
    target: &mut Session,
    expected: &ExpectedCollection,
    key: &RawDoc,
) -> CommandResult<()> {
    let (name, definition) = (&expected.name, &expected.definition);
    // A unique index could reject documents that the copy has read at different times.
    let mut index = match definition
        .indexes
        .iter()
        .find(|it| definition.is_shard_key_index(it))
    {
        Some(index) => index.clone(),
        None => build_temporary_index(key),
    };
    if !is_id_key(key) {
        index.remove(EXPIRY);
        create_indexes(name, vec![index]).execute(target)?;
    }
    let mut command = RawDoc::from(
        doc! { "shardCollection": name.as_str(), "collation": { "locale": "simple" } },
    );
    command.insert_doc("key", key);
    Command::new("admin", command).execute(target)
}

/// Gives each shard an equal range of a sample of the source. The server does that itself for a key
/// that begins with a hash. A rejection, as under the target's zones, only leaves the layout uneven.
fn split_collection(
    target: &mut Session,
    source: &mut Session,
    expected: &ExpectedCollection,
    key: &RawDoc,
    move_lock: &Mutex<()>,
) -> CommandResult<()> {
    let (name, is_hashed) = (&expected.name, key.fields().any(|it| it.text().is_some()));

    // Moving a chunk with documents would leave orphans.
    if is_hashed || !is_collection_empty(target, name)? {
        return Ok(());
    }
    let recipients = list_recipients(target, name)?;
    let bounds = ignore_rejection(sample_bounds(source, expected, key, recipients.len() + 1))?
        .unwrap_or_default();
    let mut commands = Vec::new();
    for bound in &bounds {
        let mut split = RawDoc::from(doc! { "split": name.as_str() });
        split.insert_doc("middle", bound);
        commands.push(split);
    }
    for (bound, shard) in bounds.iter().zip(recipients) {
        let mut command = RawDoc::from(doc! { "moveChunk": name.as_str(), "to": shard });
        command.insert_doc("find", bound);
        commands.push(command);
    }
    let _guard = move_lock.lock();
    for command in commands {
        let policy = RetryPolicy::new(MOVE_TIMEOUT, &target.client.runtime.cancellation);
        let send = |_: &mut RetryPolicy| target.run_command("admin", command.clone());
        if let Err(error) = policy.retry_operation(send, |error| error.is_transient) {
            tracing::warn!(
                "{name:?} was not split over all shards of the target: {}",
                error.reason
            );
            break;
        }
    }
    Ok(())
}

/// The shards that may take chunks, apart from the primary shard, which has the first.
fn list_recipients(target: &mut Session, name: &TargetNamespace) -> CommandResult<Vec<String>> {
    let find = doc! { "find": "databases", "filter": { "_id": name.database() } };
    let database = target.find_all("config", find)?.pop().unwrap_or_default();
    let filter =
        doc! { "_id": { "$ne": database.get_str("primary") }, "draining": { "$ne": true } };
    let shards = target.find_all("config", doc! { "find": "shards", "filter": filter })?;
    Ok(shards
        .iter()
        .filter_map(|it| Some(it.get_str("_id")?.into()))
        .collect())
}

/// Distinct values of the shard key that divide the source's documents into `range_count` parts.
fn sample_bounds(
    source: &mut Session,
    expected: &ExpectedCollection,
    key: &RawDoc,
    range_count: usize,
) -> CommandResult<Vec<RawDoc>> {
    let (mut projection, mut order) = (doc! { "_id": 0 }, doc! {});
    for (index, field) in key.fields().enumerate() {
        let path = format!("${}", String::from_utf8_lossy(field.key));
        projection.insert(format!("k{index}"), doc! { "$ifNull": [path, null] });
        order.insert(format!("k{index}"), 1);
    }
    let (name, size) = (
        &expected.source.name,
        (range_count * SAMPLES_PER_SHARD) as i32,
    );
    let command = doc! {
        "aggregate": name.collection(),
        "pipeline": [{ "$sample": { "size": size } }, { "$project": projection }, { "$sort": order }],
        "collation": { "locale": "simple" },
        "cursor": {},
    };
    let (samples, mut bounds) = (source.find_all(name.database(), command)?, Vec::new());
    for sample in
        (1..range_count).filter_map(|part| samples.get(part * samples.len() / range_count))
    {
        let fields = key.fields().zip(sample.fields());
        bounds.push(
            fields
                .map(|(field, value)| Field {
                    key: field.key,
                    ..value
                })
                .collect(),
        );
    }
    bounds.dedup();
    Ok(bounds)
}

fn build_temporary_index(key: &RawDoc) -> RawDoc {
    let mut index = RawDoc::from(doc! { "name": TEMPORARY_INDEX });
    index.insert_doc("key", key);
    index
}

/// Lets the other indexes of the sharded collection `found` be dropped, if one of them is all that
/// serves its shard key.
pub(super) fn create_temporary_index(
    name: &TargetNamespace,
    found: &Collection,
) -> Option<Command> {
    let key = &found.sharding.as_ref()?.key;
    let is_served = is_id_key(key) || found.indexes.iter().any(|it| found.is_shard_key_index(it));
    (!is_served).then(|| create_indexes(name, vec![build_temporary_index(key)]))
}

/// Call it once the source's indexes have been built.
pub(super) fn drop_temporary_index(
    name: &TargetNamespace,
    expected: &Collection,
    found: &Collection,
) -> Option<Command> {
    let key = &found.sharding.as_ref()?.key;
    let is_replaced = expected
        .indexes
        .iter()
        .any(|it| can_serve_shard_key(it, key));
    let index = found.find_index(TEMPORARY_INDEX).filter(|_| is_replaced)?;
    Some(drop_index(name, get_index_name(index)))
}
