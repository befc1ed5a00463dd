//! One round of the initial sync, which makes the target consistent from any state.
//!
//! A round never replays DDL. All of its progress is stored on the target, so after any failure a
//! new round continues.

use std::time::{Duration, Instant};

use bson::doc;

use super::context::MigrationContext;
use super::error::{MigrateError, Result};
use super::index_build::build_indexes;
use super::ownership::{build_range_filter, start_writers, take_over_target};
use super::recopy::{SnapshotReader, recopy_stale_documents};
use super::replication::Replication;
use super::schema_sync::SchemaReconciler;
use super::sharding::shard_collections;
use super::snapshot::CatalogSnapshot;
use super::source_catalog::read_catalog;
use super::state::Outcome;
use crate::copy::copier::{CopyJob, copy_ranges};
use crate::copy::scan::{SourceRange, is_collection_gone, is_cursor_lost};
use crate::mongo::error::Side;
use crate::mongo::probes::Version;
use crate::mongo::retry::sleep;
use crate::oplog::raw_doc::RawDoc;
use crate::target::catalog::Plan;
use crate::target::checkpoint::Checkpoint;
use crate::target::state::TargetState;
use crate::target::state_collection::StateCollection;
use crate::target::writer::Writer;

/// A source that cannot be read as it was this long ago keeps too little history for any round.
const MIN_SNAPSHOT_HISTORY: Duration = Duration::from_secs(1);
/// A round that must wait for the source to change is not repeated faster than this.
const MIN_ROUND_INTERVAL: Duration = Duration::from_millis(100);

pub(super) struct Round {
    state: TargetState,
    snapshot: CatalogSnapshot,
    snapshot_taken_at: Instant,
}

impl Round {
    /// `previous` is a round that did not make the target consistent.
    pub fn start(context: &mut MigrationContext, previous: Option<Round>) -> Result<Round> {
        if let Some(elapsed) = previous.map(|round| round.snapshot_taken_at.elapsed()) {
            sleep(
                &context.monitor.cancellation,
                MIN_ROUND_INTERVAL.saturating_sub(elapsed),
            );
        }
        let mut state = take_over_target(context)?;
        state.commit_checkpoint(Plan::default(), Checkpoint::begin_initial_sync)?;
        let reader = context.open_spool_reader()?;
        let snapshot = read_catalog(reader, &mut context.source, &context.oplog, &context.mapper)?;
        Ok(Round {
            state,
            snapshot,
            snapshot_taken_at: Instant::now(),
        })
    }

    pub fn sync_schema(&mut self, context: &mut MigrationContext) -> Result<Outcome> {
        let reconciler = SchemaReconciler {
            snapshot: &self.snapshot,
            state: &mut self.state,
            can_lift_limits: context.can_lift_limits()?,
        };
        reconciler.reconcile_schema(Some(&context.source))?;
        if context.target.client.is_sharded {
            shard_collections(&self.snapshot, &mut self.state, Some(&context.source))?;
        }
        let jobs = load_copy_jobs(&self.snapshot, &mut self.state)?;
        let remaining_bytes: u64 = jobs.iter().map(|job| job.source.range.bytes).sum();
        context.monitor.update(|progress| {
            progress.total_bytes = progress.total_bytes.max(remaining_bytes);
            progress.copied_bytes = progress.total_bytes - remaining_bytes;
        });
        Ok(if jobs.is_empty() {
            Outcome::Completed
        } else {
            Outcome::NeedsCopy
        })
    }

    pub fn copy_documents(&mut self, context: &MigrationContext) -> Result<Outcome> {
        let (jobs, monitor) = (
            load_copy_jobs(&self.snapshot, &mut self.state)?,
            &context.monitor,
        );
        let writers = start_writers(&mut self.state, jobs.len())?;
        let report = |bytes| monitor.update(|progress| progress.copied_bytes += bytes);
        copy_ranges(jobs, &context.source, writers, self.snapshot.ts, &report)?;
        Ok(Outcome::Completed)
    }

    pub fn catch_up(&mut self, context: &MigrationContext) -> Result<Outcome> {
        Replication::start(context)?.replay_until(context, self.snapshot.ts)
    }

    pub fn recopy_documents(&mut self, context: &mut MigrationContext) -> Result<Outcome> {
        self.state = take_over_target(context)?;
        let reader = SnapshotReader {
            source: &mut context.source,
            ts: self.snapshot.ts,
            needs_transaction: context.source_feature_version < Version::V5_0,
        };
        match recopy_stale_documents(&self.snapshot, &mut self.state, reader) {
            Err(MigrateError::Server { code, reason, .. })
                if is_cursor_lost(code) || is_collection_gone(code) =>
            {
                if self.snapshot_taken_at.elapsed() > MIN_SNAPSHOT_HISTORY {
                    return Ok(Outcome::NeedsSync);
                }
                Err(Side::Source.transient_error(format!(
                    "it cannot be read as it was a moment ago ({reason}): if this persists, raise \
                     its minSnapshotHistoryWindowInSeconds"
                )).into())
            }
            result => result,
        }
    }

    pub fn build_indexes(mut self, context: &MigrationContext) -> Result<Outcome> {
        let report = |counts| {
            context
                .monitor
                .update(|it| (it.indexed_collections, it.collections_to_index) = counts);
        };
        build_indexes(&self.snapshot, &mut self.state, report)?;
        Ok(Outcome::Completed)
    }
}

fn load_copy_jobs<'a>(
    snapshot: &'a CatalogSnapshot,
    state: &mut TargetState,
) -> Result<Vec<CopyJob<'a>>> {
    let ranges = state.find_documents(build_range_filter(None), 0)?;
    let jobs = ranges
        .iter()
        .map(|it| parse_copy_job(it, snapshot, state.state_collection()));
    let jobs = jobs.collect::<Option<_>>();
    Ok(jobs.ok_or_else(|| Side::Target.permanent_error("a stored range is malformed"))?)
}

fn parse_copy_job<'a>(
    stored: &RawDoc,
    snapshot: &'a CatalogSnapshot,
    state: &StateCollection,
) -> Option<CopyJob<'a>> {
    let source_uuid = stored.get("collection")?.uuid()?;
    let expected = snapshot.collections.get(&source_uuid)?;
    Some(CopyJob {
        source: SourceRange {
            name: &expected.source.name,
            uuid: source_uuid,
            definition: &expected.definition,
            range: bson::deserialize_from_slice(stored.as_bytes()).ok()?,
        },
        writer: Writer::new(&expected.name, &expected.definition),
        completion: state.build_delete(doc! { "_id": stored.get_str("_id")? }),
    })
}
