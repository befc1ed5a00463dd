//! Running the step of each [`MigrationState`], until the migration is finished or fails.

use super::context::{MigrationContext, get_state_collection};
use super::cutover::{mark_cutover_start, run_cutover};
use super::error::{MigrateError, Result, format_names};
use super::initial_sync::Round;
use super::integrity::find_lost;
use super::ownership::recover_target;
use super::repair::discard_requested;
use super::replication::Replication;
use super::reverse::adopt_target;
use super::state::{Goal, MigrationState, Outcome, Stage};
use super::users::{check_users, remove_copied_users};
use super::write_block::check_write_block;
use crate::Spool;
use crate::catalog::commands::drop_collection;
use crate::catalog::listing::list_catalog;
use crate::mongo::session::Session;
use crate::replay::ReplayError;
use crate::target::checkpoint::ApplyMode;

/// What one step leaves for the next.
#[derive(Default)]
struct Driver {
    round: Option<Round>,
    replication: Option<Replication>,
    /// The last entry that could not be applied. The same failure twice ends the run.
    entry_error: Option<ReplayError>,
}

/// Starts in the stored resume state, and returns `Ok` only in [`MigrationState::Finished`].
pub(super) fn run_state_machine(context: &mut MigrationContext) -> Result<()> {
    let (mut state, mut driver) = (context.manifest.resume_state, Driver::default());
    if context.goal == Goal::Replicate {
        record_user_option(context)?;
    }
    if context.options.blocks_writes {
        check_write_block(&mut context.source)?;
    } else if context.goal == Goal::Cutover && state == MigrationState::Recover {
        mark_cutover_start(context)?;
    }
    context.monitor.update(|progress| progress.is_ready = true);
    while state != MigrationState::Finished {
        let outcome = driver
            .run_step(state, context)
            .or_else(|it| driver.handle_error(state, it))?;
        state = state.advance(outcome, context.goal);
        if state.to_resume_state() != MigrationState::Recover {
            context.listener.commit_request();
        }
        context.manifest.record_state(state)?;
        // A cutover that interrupts the first pass has yet to complete it.
        let is_verifying =
            context.options.verifies && context.monitor.progress().stage == Stage::Verifying;
        if let Some(stage) = state
            .to_stage()
            .filter(|_| state != MigrationState::Cutover || !is_verifying)
        {
            context.monitor.set_stage(stage);
        }
    }
    let manifest = &context.manifest;
    context
        .monitor
        .update(|it| (it.cutover_ts, it.is_verified) = (manifest.cutover_ts, manifest.is_verified));
    Ok(())
}

/// The cutover copies users if the last run before it asked for that, or if it asks itself.
fn record_user_option(context: &mut MigrationContext) -> Result<()> {
    match (context.manifest.copies_users, context.options.copies_users) {
        (false, true) => {
            _ = check_users(&mut context.source, &mut context.target, &context.mapper)?
        }
        (true, false) => tracing::warn!(
            "the cutover no longer copies users, since this run does not ask for that"
        ),
        _ => return Ok(()),
    }
    context.manifest.copies_users = context.options.copies_users;
    context.manifest.store()
}

impl Driver {
    fn run_step(
        &mut self,
        state: MigrationState,
        context: &mut MigrationContext,
    ) -> Result<Outcome> {
        const NO_ROUND: &str = "SyncSchema has started a round";
        let round = self.round.as_mut();
        match state {
            MigrationState::Recover => self.recover(context),
            MigrationState::SyncSchema => {
                let round = Round::start(context, self.round.take())?;
                self.round.insert(round).sync_schema(context)
            }
            MigrationState::Copy => round.expect(NO_ROUND).copy_documents(context),
            MigrationState::CatchUp => round.expect(NO_ROUND).catch_up(context),
            MigrationState::Recopy => round.expect(NO_ROUND).recopy_documents(context),
            MigrationState::BuildIndexes => {
                self.round.take().expect(NO_ROUND).build_indexes(context)
            }
            MigrationState::Verify if !context.options.verifies => {
                context.monitor.update(|it| it.verified_fraction = 0.0);
                Ok(Outcome::Completed)
            }
            MigrationState::Verify | MigrationState::Replicate => {
                let retained = self.replication.take();
                let mut replication = retained.map_or_else(|| Replication::start(context), Ok)?;
                let outcome =
                    replication.follow_source(context, state == MigrationState::Verify)?;
                if outcome == Outcome::Completed {
                    self.replication = Some(replication);
                }
                Ok(outcome)
            }
            MigrationState::Cutover | MigrationState::RecheckCutover => {
                run_cutover(context, &mut self.replication)
            }
            MigrationState::ArmTtls => {
                let replication = self.replication.take();
                replication
                    .expect("the cutover has left one")
                    .finish(context)
            }
            MigrationState::CleanUp => remove_target_state(&context.spool, &mut context.target),
            MigrationState::Finished => unreachable!("it has no step"),
        }
    }

    /// The initial sync may get past an entry by copying what it changed, and the source may have
    /// given up a taken name since.
    fn handle_error(&mut self, state: MigrationState, error: MigrateError) -> Result<Outcome> {
        let MigrateError::Replay(
            error @ (ReplayError::Entry { .. } | ReplayError::NameTaken { .. }),
        ) = error
        else {
            return Err(error);
        };
        let is_repeated = self
            .entry_error
            .as_ref()
            .is_some_and(|it| it.to_string() == error.to_string());
        if is_repeated || state.to_resume_state() != MigrationState::Recover {
            return Err(error.into());
        }
        (self.entry_error, self.round) = (Some(error), None);
        Ok(Outcome::Failed)
    }

    fn recover(&self, context: &mut MigrationContext) -> Result<Outcome> {
        if let Some(reversal) = context
            .reversal
            .filter(|_| !context.manifest.has_adopted_target)
        {
            adopt_target(context, reversal)?;
        }
        let mut state = recover_target(context)?;
        remove_copied_users(&mut state.session, &state.catalog.state_collection)?;
        discard_requested(context, &mut state)?;
        if state.position().applied.is_none() || state.mode() == ApplyMode::InitialSync {
            if let Some(error @ ReplayError::Entry { .. }) = &self.entry_error {
                tracing::warn!("{error}; what it changed is copied again");
            }
            return Ok(Outcome::NeedsSync);
        }
        // A cutover reports lost collections instead, since a copy would prolong the downtime.
        if context.goal == Goal::Replicate {
            let filter = context.mapper.build_target_filter();
            let existing = list_catalog(&mut context.target, &filter, false)?;
            let lost = find_lost(&state.catalog, &existing);
            if !lost.is_empty() {
                tracing::warn!(
                    "the target has lost {}; each is copied again",
                    format_names(&lost)
                );
                return Ok(Outcome::NeedsSync);
            }
        }
        Ok(Outcome::Completed)
    }
}

/// The step of [`MigrationState::CleanUp`], which needs no source.
pub(super) fn remove_target_state(spool: &Spool, target: &mut Session) -> Result<Outcome> {
    drop_collection(&get_state_collection(spool).to_namespace()).execute(target)?;
    Ok(Outcome::Completed)
}
