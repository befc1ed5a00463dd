//! Replaying the spool into the target, pausing to verify it, and consuming what is done with.

use std::time::Duration;

use bson::Timestamp;

use super::context::{MigrationContext, SOURCE_NAME};
use super::error::Result;
use super::progress::Progress;
use super::quiescence::CutoverStart;
use super::spool_reader::SpoolReader;
use super::state::{Goal, Outcome, Stage};
use super::verify::queue::Remainder;
use super::verify::verifier::Verifier;
use crate::concurrency::Deadline;
use crate::oplog::ddl::{Ddl, DdlKind, iterate_ddl};
use crate::oplog::mapping::NamespaceMapper;
use crate::oplog::merge::selection::{RESHARDED_KEY, find_shard_key};
use crate::oplog::namespace::SourceNamespace;
use crate::oplog::position::EntryId;
use crate::oplog::subject::{Subject, iterate_operations};
use crate::oplog::{NamespaceFilter, is_command};
use crate::replay::{Position, Replayer};
use crate::target::checkpoint::ApplyMode;

/// How long the replay runs between two rounds of rechecks. A cutover has this much left to verify.
const RECHECK_INTERVAL: Duration = Duration::from_millis(500);
/// The same for a round that has to wait for the source's next entries.
const RETRY_INTERVAL: Duration = Duration::from_millis(50);

/// A replayer, its position in the spool, and its verification.
pub(super) struct Replication {
    replayer: Replayer,
    reader: SpoolReader,
    /// `None` until it is first needed.
    verifier: Option<Verifier>,
}

impl Replication {
    pub fn start(context: &MigrationContext) -> Result<Replication> {
        let options = context.build_replay_options();
        let replayer = options.start(context.fork_target()?, SOURCE_NAME)?;
        context.monitor.attach_replay(replayer.monitor());
        let reader = context.open_spool_reader()?;
        Ok(Replication {
            replayer,
            reader,
            verifier: None,
        })
    }

    pub fn get_position(&self) -> Position {
        self.replayer.monitor().progress().position
    }

    /// Returns once the target has every entry up to `end`, or every entry before one that needs a
    /// new round of the initial sync.
    pub fn replay_until(&mut self, context: &MigrationContext, end: Timestamp) -> Result<Outcome> {
        self.replay_spool(context, Some(end), |_| Ok(false))
    }

    /// Applies each entry as it arrives. It is `Completed` once a cutover has been requested, and
    /// then changes the goal. With `is_first_pass`, it also is once nothing is left to verify.
    pub fn follow_source(
        &mut self,
        context: &mut MigrationContext,
        is_first_pass: bool,
    ) -> Result<Outcome> {
        let mut interval = RECHECK_INTERVAL;
        if is_first_pass {
            context.monitor.set_stage(Stage::Verifying);
            interval = Duration::ZERO;
        }
        loop {
            let outcome = self.replay_interval(context, interval)?;
            if outcome == Outcome::NeedsSync || context.goal == Goal::Cutover {
                return Ok(outcome);
            }
            interval = match self.verify_round(context)? {
                Some(Remainder::Nothing) if is_first_pass => return Ok(Outcome::Completed),
                Some(Remainder::Nothing) => RECHECK_INTERVAL,
                Some(Remainder::Scans | Remainder::Changes) => Duration::ZERO,
                Some(Remainder::Suspects) | None => RETRY_INTERVAL,
            };
        }
    }

    /// Replays until a cutover is requested. To verify, it also stops once `interval` has passed and
    /// it has applied the entries that the spool has now.
    fn replay_interval(
        &mut self,
        context: &mut MigrationContext,
        interval: Duration,
    ) -> Result<Outcome> {
        let (last_seq, deadline) = (context.spool.stats().write_seq, Deadline::after(interval));
        let (mut request, mut start) = (None, None);
        let outcome = self.replay_spool(context, None, |next_seq| {
            request = context.listener.accept_request();
            // The source is then observed while the target takes the last entries.
            if request.is_some_and(|it| !it.blocks_writes) {
                start = Some(CutoverStart::find(&context.oplog)?);
            }
            let is_round_due =
                context.options.verifies && next_seq > last_seq && deadline.has_passed();
            Ok(request.is_some() || is_round_due)
        });
        if let Some(options) = request {
            (context.goal, context.options, context.cutover_start) =
                (Goal::Cutover, options, start);
        }
        outcome
    }

    /// Verifies for about a second under writes. Returns `None` if the replay must go on first.
    pub fn verify_round(&mut self, context: &mut MigrationContext) -> Result<Option<Remainder>> {
        if context.monitor.progress().lag > Some(Progress::MAX_VERIFICATION_LAG) {
            return Ok(None);
        }
        let Some((verifier, position)) = self.get_verifier(context)? else {
            return Ok(None);
        };
        verifier.run_round(context, position).map(Some)
    }

    /// Also returns the last applied entry. It is `None` if verification is off, or if the target
    /// is not in a state that the source was in. Call it only while no entry is being applied.
    pub fn get_verifier(
        &mut self,
        context: &mut MigrationContext,
    ) -> Result<Option<(&mut Verifier, EntryId)>> {
        let position = self.get_position();
        let is_whole = position.oldest_open.is_none() && position.operations == 0;
        let Some(applied) = position
            .applied
            .filter(|_| is_whole && context.options.verifies)
        else {
            return Ok(None);
        };
        let verifier = match &mut self.verifier {
            Some(verifier) => verifier,
            empty => empty.insert(Verifier::open(context, applied)?),
        };
        Ok(Some((verifier, applied)))
    }

    /// Restores the target's TTLs and size limits, after a cutover's checks have passed.
    pub fn finish(self, context: &mut MigrationContext) -> Result<Outcome> {
        self.replayer.finish_and_arm_ttls()?;
        let verifier = self.verifier.filter(|_| context.options.verifies);
        if let Some(verifier) = &verifier {
            verifier.check_restored(context)?;
        }
        context.manifest.is_verified = verifier.is_some();
        Ok(Outcome::Completed)
    }

    /// `should_stop` gets the next record's number.
    fn replay_spool(
        &mut self,
        context: &MigrationContext,
        end: Option<Timestamp>,
        mut should_stop: impl FnMut(u64) -> Result<bool>,
    ) -> Result<Outcome> {
        let applies_ddl = self.replayer.initial_mode == ApplyMode::Replication;
        let follows_shard_keys =
            context.source.client.is_sharded && context.target.client.is_sharded;
        let resumed_ts = self.get_position().applied_ts();
        let (reader, mut is_blocked) = (&mut self.reader, false);
        let read_batch = |position| {
            consume_applied(context, position, reader.next_seq())?;
            if should_stop(reader.next_seq())? {
                return Ok(None);
            }
            reader.read_batch(end, |entry| {
                let (bytes, filter) = (entry.bytes(), &context.mapper.filter);
                is_blocked = applies_ddl
                    && (has_unreplayable_rename(bytes, filter)
                        || has_unmappable_ddl(bytes, &context.mapper)
                        || (follows_shard_keys && changes_shard_key(bytes, filter)))
                    && entry.ts() > resumed_ts;
                is_blocked
            })
        };
        let position = self.replayer.push_batches(read_batch, |_, _| Ok(true))?;
        consume_applied(context, position, reader.next_seq())?;
        Ok(if is_blocked {
            Outcome::NeedsSync
        } else {
            Outcome::Completed
        })
    }
}

fn consume_applied(
    context: &MigrationContext,
    position: Position,
    next_read_seq: u64,
) -> Result<()> {
    // The cutover must still see every entry that came after it began.
    if context
        .cutover_start
        .is_some_and(|start| position.applied_ts() > Some(start.ts))
    {
        return Ok(());
    }
    // After a power loss, the target can have entries that the spool has yet to fetch again.
    let mut first_needed = position.next_seq().unwrap_or(0).min(next_read_seq);
    // Without free space the capture would wait forever, so the verification must start again.
    if let Some(seq) = context.unverified_seq
        && seq < first_needed
        && !context.monitor.is_spool_full()
    {
        first_needed = seq;
    }
    if first_needed > context.spool.stats().read_seq {
        context.spool.advance_to(first_needed)?;
    }
    Ok(())
}

/// Whether `entry` renames a collection into or out of the filter, or renames a time series, which
/// the least roles cannot do. `$out` does either.
fn has_unreplayable_rename(entry: &[u8], filter: &NamespaceFilter) -> bool {
    is_command(entry)
        && iterate_ddl(entry).any(|ddl| {
            let from = SourceNamespace::from(ddl.namespace);
            ddl.new_namespace
                .map(SourceNamespace::from)
                .is_some_and(|to| {
                    let is_selected = filter.selects(&to);
                    is_selected != filter.selects(&from) || (is_selected && to.is_buckets())
                })
        })
}

/// Whether `entry` defines a selected collection or view that the renames cannot map. A replay could
/// never pass it, whereas an initial sync can once the source no longer has that definition.
fn has_unmappable_ddl(entry: &[u8], mapper: &NamespaceMapper) -> bool {
    !mapper.renames.is_empty()
        && iterate_ddl(entry).any(|ddl| {
            let name = SourceNamespace::from(ddl.new_namespace.unwrap_or(ddl.namespace));
            let arguments = ddl.parse_arguments().unwrap_or_default();
            !name.is_database()
                && mapper.filter.selects_data(&name)
                && mapper.map_definition(&name, &arguments).is_err()
        })
}

/// Whether `entry` shards or reshards a selected collection, or refines its shard key.
fn changes_shard_key(entry: &[u8], filter: &NamespaceFilter) -> bool {
    iterate_operations(entry).any(|(operation, subject)| {
        let is_change = match Ddl::parse(operation, &subject) {
            Some(ddl) => {
                ddl.kind == DdlKind::Relocate
                    && ddl
                        .parse_arguments()
                        .is_ok_and(|it| it.is_true(RESHARDED_KEY))
            }
            None => find_shard_key(operation).is_some(),
        };
        is_change && matches!(subject, Subject::One(name) if filter.matches_namespace(name))
    })
}
