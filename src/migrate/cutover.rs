//! The cutover: applying the last entries, verifying them, and checking that the source is idle.

use std::collections::BTreeMap;
use std::time::Duration;

use bson::Timestamp;

use super::collection_record::{CollectionRecord, CutoverTimes};
use super::context::MigrationContext;
use super::error::{MigrateError, Result};
use super::integrity::{
    find_changed_views, find_diverged_capped, find_lost, has_uncopied_collection,
};
use super::ownership::{plan_discard, take_over_target};
use super::quiescence::{CutoverStart, MIN_IDLE_TIME, check_not_locked, wait_for_transactions};
use super::replication::Replication;
use super::state::{MigrationState, Outcome};
use super::users::{UserCatalog, check_users, copy_users};
use super::verify::queue::Remainder;
use super::write_block::check_write_block;
use crate::catalog::listing::{NormalizedCatalog, list_catalog, list_normalized};
use crate::catalog::spec::Catalog;
use crate::compare::changes::find_changes;
use crate::compare::expiry::find_unexpired_copies;
use crate::concurrency::Deadline;
use crate::mongo::error::Side;
use crate::mongo::retry::sleep;
use crate::mongo::session::Session;
use crate::mongo::workers::join;
use crate::oplog::namespace::{OnSource, OnTarget, SourceNamespace, TargetNamespace};
use crate::target::catalog::{Plan, TargetCatalog};
use crate::target::checkpoint::Checkpoint;
use crate::target::state::load_catalog;

/// Writes are blocked once applying the source's latest entries has taken less than this.
const MAX_CATCH_UP_TIME: Duration = Duration::from_secs(1);
/// The target may be unable to catch up until the writes stop.
const MAX_CATCH_UP_ROUNDS: usize = 5;

/// A second call does nothing.
pub(super) fn mark_cutover_start(context: &mut MigrationContext) -> Result<()> {
    if context.cutover_start.is_none() {
        context.cutover_start = Some(CutoverStart::find(&context.oplog)?);
    }
    Ok(())
}

/// Takes a consistent target through the cutover. `retained` has the replayer that was following
/// the source, if any. With [`Outcome::NeedsArming`], it is left with the one that must arm the TTLs.
pub(super) fn run_cutover(
    context: &mut MigrationContext,
    retained: &mut Option<Replication>,
) -> Result<Outcome> {
    if context.options.copies_users && !context.manifest.copies_users {
        check_users(&mut context.source, &mut context.target, &context.mapper)?;
    }
    if context.options.blocks_writes
        && context.mapper.is_isolated()
        && context.source.is_same_deployment(&mut context.target)?
    {
        let reason = "it is also the target, so a write block would reject the last entries too";
        return Err(Side::Source.permanent_error(reason).into());
    }
    let mut replication = retained
        .take()
        .map_or_else(|| Replication::start(context), Ok)?;
    if context.options.blocks_writes
        && context.cutover_start.is_none()
        && block_writes(context, &mut replication)? == Outcome::NeedsSync
    {
        return Ok(Outcome::NeedsSync);
    }
    if may_apply_entries(context) {
        mark_cutover_start(context)?;
    }
    let start = context.cutover_start.filter(|_| may_apply_entries(context));
    let idle_deadline = start.map_or(Deadline::after(MIN_IDLE_TIME), |it| it.idle_deadline);
    let start = start.map(|it| it.ts);
    if let Some(start) = start {
        // The initial sync may have gone further than the start.
        let end = start.max(replication.get_position().applied_ts().unwrap_or(start));
        if replication.replay_until(context, end)? == Outcome::NeedsSync {
            return Ok(Outcome::NeedsSync);
        }
    }
    let position = replication.get_position();
    if let Some(first) = position.oldest_open {
        return Err(explain_busy(
            context,
            format!("it has not ended the transaction from {first}"),
        ));
    }
    let (reader, mut verification) = (
        CatalogsReader::new(context)?,
        replication.get_verifier(context)?,
    );
    if verification.is_none() && context.options.verifies {
        return Err(explain_busy(
            context,
            "the target has only a part of its last entry".into(),
        ));
    }
    let (catalogs, rechecked) = join(
        || reader.read_catalogs(),
        || {
            verification
                .as_mut()
                .map_or(Ok(()), |(it, position)| it.recheck_once(context, *position))
        },
    );
    let Catalogs {
        catalog,
        existing,
        source,
        target_ts,
    } = catalogs?;
    check_no_index_build(context, &catalog)?;
    check_unchanged(find_lost(&catalog, &existing))?;
    // `addShard` adopts the new shard's databases, and no entry has their contents.
    if context.source.client.is_sharded
        && may_apply_entries(context)
        && has_uncopied_collection(&catalog, &source.collections)
    {
        check_idle_since(context, start)?;
        return Ok(Outcome::NeedsSync);
    }
    rechecked?;
    if let Some((verifier, position)) = &mut verification {
        let owned = catalog.iter_origins();
        let owned = owned.filter_map(|(name, _)| context.mapper.unmap_namespace(name));
        if verifier.prepare_cutover(context, (&source.collections, &existing), owned) {
            verifier.check_outstanding(context, *position)?;
        }
    }

    sleep(&context.monitor.cancellation, idle_deadline.remaining());
    wait_for_transactions(&context.oplog)?;
    // Another client may have written to the target meanwhile.
    if let Some((verifier, position)) = &mut verification {
        verifier.check_outstanding(context, *position)?;
    }
    let cutover_ts = check_idle_since(context, start.or(position.applied_ts()))?;
    // The target has these with their views, since only `$out` creates them otherwise.
    if let Some(buckets) = source.buckets_without_view.first() {
        return Err(Side::Source.permanent_error(format!(
            "{buckets:?} lacks the view of its time series: drop it, or add the view by running \
             create for {:?} with its timeseries options",
            buckets.to_logical()
        )).into());
    }
    if may_apply_entries(context) {
        let diverged = find_diverged_capped(context, &catalog, &existing)?;
        if !diverged.is_empty() {
            drop(replication);
            return discard_diverged(context, diverged);
        }
    }
    if let Some((verifier, _)) = verification {
        verifier.report_failures(context)?;
    }
    check_unchanged(find_changed_views(
        &source.collections,
        &existing,
        &context.mapper,
    ))?;

    if context.options.copies_users || context.manifest.copies_users {
        copy_users(
            &UserCatalog::read(&mut context.source, &context.mapper)?,
            &mut context.target,
            &context.mapper,
            &catalog.state_collection,
        )?;
        context.manifest.copies_users = true;
    }
    // After an interruption, the target's TTLs may have deleted since the times that were stored.
    if may_apply_entries(context) {
        let times = position
            .applied_ts()
            .zip(target_ts)
            .map(|(source_ts, target_ts)| CutoverTimes {
                source_ts,
                target_ts,
            });
        if let Err(error) = CollectionRecord::new(&catalog, &existing, times).store(context.dir) {
            tracing::warn!("the migration will not be reversible: {error}");
        }
    }
    context.manifest.cutover_ts = Some(cutover_ts);
    if catalog.count_disarmed_ttls() > 0 {
        *retained = Some(replication);
        return Ok(Outcome::NeedsArming);
    }
    replication.finish(context)
}

struct Catalogs {
    /// What the migration has stored on the target.
    catalog: TargetCatalog,
    existing: Catalog<OnTarget>,
    source: NormalizedCatalog<OnSource>,
    /// The time of the target's last write.
    target_ts: Option<Timestamp>,
}

/// Reads all of [`Catalogs`] at the same time.
struct CatalogsReader {
    catalog: TargetCatalog,
    source: Session,
    target: Session,
}

impl CatalogsReader {
    fn new(context: &MigrationContext) -> Result<CatalogsReader> {
        Ok(CatalogsReader {
            catalog: context.build_replay_options().create_catalog(),
            source: context.source.fork()?,
            target: context.target.fork()?,
        })
    }

    fn read_catalogs(mut self) -> Result<Catalogs> {
        let (mapper, mut session) = (self.catalog.mapper.clone(), self.target.fork()?);
        let list_both = || {
            join(
                || list_catalog(&mut self.target, &mapper.build_target_filter(), false),
                || list_normalized(&mut self.source, &mapper.filter),
            )
        };
        let load = || -> Result<_> {
            load_catalog(&mut session, &mut self.catalog)?;
            Ok(session.read_write_time()?)
        };
        let ((existing, source), target_ts) = join(list_both, load);
        Ok(Catalogs {
            target_ts: target_ts?,
            catalog: self.catalog,
            existing: existing?,
            source: source?,
        })
    }
}

/// Blocks the source's writes once the target has nearly caught up, since the application is down
/// from then on.
fn block_writes(context: &mut MigrationContext, replication: &mut Replication) -> Result<Outcome> {
    check_write_block(&mut context.source)?;
    check_not_locked(&context.oplog)?;
    let mut round_count = 0;
    while round_count < MAX_CATCH_UP_ROUNDS && may_apply_entries(context) {
        let deadline = Deadline::after(MAX_CATCH_UP_TIME);
        let newest = context.oplog.find_newest_op_time()?.ts;
        if replication.replay_until(context, newest)? == Outcome::NeedsSync {
            return Ok(Outcome::NeedsSync);
        }
        match replication.verify_round(context)? {
            // A scan would prolong the downtime, so any number of rounds may be spent on one.
            Some(Remainder::Scans) => {}
            Some(Remainder::Nothing) | None if !deadline.has_passed() => break,
            _ => round_count += 1,
        }
    }
    // The block would abort an index build.
    check_no_index_build(context, &context.load_catalog()?)?;
    context
        .write_block
        .set(&mut context.source, &context.oplog)?;
    Ok(Outcome::Completed)
}

fn check_no_index_build(context: &MigrationContext, catalog: &TargetCatalog) -> Result<()> {
    for (name, origin) in catalog.iter_origins() {
        if let Some(index) = origin.unfinished_indexes.first() {
            let activity = match context.source.client.is_sharded {
                true => format!(
                    "it is building the index {index:?} of {name:?}, or only some of its shards have that index"
                ),
                false => format!("it is building the index {index:?} of {name:?}"),
            };
            return Err(explain_busy(context, activity));
        }
    }
    Ok(())
}

/// Once TTLs may be deleting on the target, no entry can be applied.
fn may_apply_entries(context: &MigrationContext) -> bool {
    context.manifest.resume_state == MigrationState::Recover
}

fn check_unchanged(names: Vec<String>) -> Result<()> {
    names
        .is_empty()
        .ok_or(MigrateError::TargetChanged { names })
}

fn explain_busy(context: &MigrationContext, activity: String) -> MigrateError {
    let advice = if may_apply_entries(context) {
        "Stop all that writes to it, and finish the migration again"
    } else {
        "The target's TTLs were already being armed, so it can take no more entries: empty it, and \
         begin a new migration"
    };
    let reason = format!("{activity}. {advice}");
    MigrateError::SourceBusy { reason }
}

/// Has the initial sync copy these capped collections again, at most once in a run.
fn discard_diverged(
    context: &mut MigrationContext,
    names: Vec<TargetNamespace>,
) -> Result<Outcome> {
    let (mut state, mut plan) = (take_over_target(context)?, Plan::default());
    for name in names {
        let problem =
            format!("its capped collection {name:?} has evicted other documents than the source's");
        plan_discard(&mut state.catalog, &name, &mut plan);
        if !context.diverged_names.insert(name) {
            return Err(Side::Target.permanent_error(problem).into());
        }
        tracing::warn!("the target: {problem}; that collection is copied again");
    }
    state.commit_checkpoint(plan, Checkpoint::begin_initial_sync)?;
    Ok(Outcome::NeedsSync)
}

/// Fails unless the source's only changes after `since` are deletes of expired documents, which the
/// target's own TTLs will repeat. Returns the source's newest entry.
fn check_idle_since(context: &mut MigrationContext, since: Option<Timestamp>) -> Result<Timestamp> {
    let (newest, mut reader) = (
        context.oplog.find_newest_op_time()?.ts,
        context.open_spool_reader()?,
    );
    while let Some(batch) = reader.read_batch(Some(newest), |_| false)? {
        let mut deletes: BTreeMap<SourceNamespace, Vec<_>> = BTreeMap::new();
        for entry in batch.iter().filter(|entry| entry.ts() > since) {
            for change in find_changes(entry.bytes(), &context.mapper.filter) {
                let (Some(name), Some(id)) = (change.namespace, change.deleted_id) else {
                    return Err(explain_busy(
                        context,
                        format!("{} meanwhile", change.describe()),
                    ));
                };
                deletes.entry(name.into()).or_default().push(id);
            }
        }
        for (name, ids) in deletes {
            let unexpired = find_unexpired_copies(
                &mut context.source,
                &mut context.target,
                &context.mapper,
                &name,
                &ids,
            )?;
            if unexpired.is_none_or(|it| !it.is_empty()) {
                return Err(explain_busy(
                    context,
                    format!("it deleted from {name:?} meanwhile"),
                ));
            }
        }
    }
    Ok(newest)
}
