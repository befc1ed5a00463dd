//! A migration's state machine. Every transition is in [`MigrationState::advance`].

use std::fmt;

use serde::{Deserialize, Serialize};

/// What a migration is doing. After a restart or some kinds of DDL, it can go back a few stages.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Stage {
    /// Connecting, and checking both sides.
    #[default]
    Checking,
    /// Copying documents.
    Copying,
    /// Replaying the writes that the source took during the copy.
    CatchingUp,
    /// Building indexes.
    Indexing,
    /// Comparing every document with the source's, while replaying.
    Verifying,
    /// Replaying each entry as it arrives.
    Following,
    /// The target has everything, and is ready for use.
    Finished,
    /// It has been ended without a cutover, and cannot resume.
    Aborted,
}

impl fmt::Display for Stage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Stage::Checking => "checking",
            Stage::Copying => "copying",
            Stage::CatchingUp => "catching up",
            Stage::Indexing => "indexing",
            Stage::Verifying => "verifying",
            Stage::Following => "following",
            Stage::Finished => "finished",
            Stage::Aborted => "aborted",
        })
    }
}

/// The next step of a migration. Only the states that a run can resume in are stored, under the
/// names of the stored format.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) enum MigrationState {
    /// Complete the last commit on the target, and read whether the target is consistent.
    #[serde(rename = "Running")]
    Recover,
    /// Give the target the collections that the source had at one recent entry.
    SyncSchema,
    /// Copy the collections that are older than the spool.
    Copy,
    /// Apply the writes up to that entry, by UUID, over documents that may be ahead.
    CatchUp,
    /// Copy the stale documents again, as of that entry.
    Recopy,
    /// Create the indexes and the views. The target is then consistent.
    BuildIndexes,
    /// Like `Replicate`, until every collection has been compared with the source's.
    Verify,
    /// Apply each entry as it arrives, and recheck what has changed.
    Replicate,
    /// Apply the last entries, verify what is outstanding, and check that the source is idle.
    Cutover,
    /// Repeat the checks of `Cutover` and apply nothing, because TTLs may already be deleting.
    #[serde(rename = "Arming")]
    RecheckCutover,
    /// Give the target's TTLs the source's settings, and verify them.
    ArmTtls,
    /// Remove the migration's state from the target.
    #[serde(rename = "Complete")]
    CleanUp,
    #[serde(rename = "Removed")]
    Finished,
}

/// Where a run is to end. A request from another process changes it to `Cutover`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Goal {
    Replicate,
    Cutover,
}

/// The options of whichever process asks for the cutover.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct CutoverOptions {
    /// Whether it makes the source reject writes.
    pub blocks_writes: bool,
    /// Whether the target is verified. It also applies to a run before its cutover.
    pub verifies: bool,
    /// Whether it copies users and roles.
    #[serde(default)]
    pub copies_users: bool,
}

/// How a step ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub(super) enum Outcome {
    Completed,
    /// Only a new round of the initial sync can make or keep the target consistent.
    NeedsSync,
    /// Ranges remain to be copied.
    NeedsCopy,
    /// The cutover's checks have passed, and TTLs are disarmed.
    NeedsArming,
    /// It failed in a way that the next attempt may get past.
    Failed,
}

impl MigrationState {
    /// # Panics
    ///
    /// If the step of this state cannot have `outcome`.
    pub fn advance(self, outcome: Outcome, goal: Goal) -> MigrationState {
        use MigrationState::*;
        match (self, outcome) {
            (_, Outcome::Failed) => self.to_resume_state(),
            (Recover | Recopy | Verify | Replicate | Cutover, Outcome::NeedsSync) => SyncSchema,
            (SyncSchema, Outcome::NeedsCopy) => Copy,
            // The copy may have taken hours, so the schema is synchronized at a later entry.
            (Copy, Outcome::Completed) => SyncSchema,
            (SyncSchema, Outcome::Completed) => CatchUp,
            (CatchUp, Outcome::Completed) => Recopy,
            (Recopy, Outcome::Completed) => BuildIndexes,
            (Recover | BuildIndexes, Outcome::Completed) if goal == Goal::Cutover => Cutover,
            (Recover | BuildIndexes, Outcome::Completed) => Verify,
            // Another process has requested it.
            (Verify | Replicate, Outcome::Completed) if goal == Goal::Cutover => Cutover,
            (Verify, Outcome::Completed) => Replicate,
            (Cutover | RecheckCutover, Outcome::NeedsArming) => ArmTtls,
            (Cutover | RecheckCutover | ArmTtls, Outcome::Completed) => CleanUp,
            (CleanUp, Outcome::Completed) => Finished,
            _ => unreachable!("{self:?} cannot end with {outcome:?}"),
        }
    }

    /// The state in which a run resumes if this one is interrupted. It is stored before the step.
    pub fn to_resume_state(self) -> MigrationState {
        match self {
            Self::RecheckCutover | Self::ArmTtls => Self::RecheckCutover,
            Self::CleanUp | Self::Finished => self,
            _ => Self::Recover,
        }
    }

    /// `None` if the previous stage continues.
    pub fn to_stage(self) -> Option<Stage> {
        match self {
            Self::Copy => Some(Stage::Copying),
            Self::CatchUp => Some(Stage::CatchingUp),
            Self::BuildIndexes => Some(Stage::Indexing),
            Self::Replicate | Self::Cutover => Some(Stage::Following),
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;
    use std::panic::catch_unwind;

    use super::MigrationState::*;
    use super::*;

    /// Every state that can be reached from `start` without entering `excluded`.
    fn explore(
        start: MigrationState,
        goal: Goal,
        excluded: &[MigrationState],
    ) -> BTreeSet<MigrationState> {
        use Outcome::*;
        let (mut reached, mut stack) = (BTreeSet::new(), vec![start]);
        while let Some(state) = stack.pop() {
            if !excluded.contains(&state) && reached.insert(state) {
                let outcomes = [Completed, NeedsSync, NeedsCopy, NeedsArming, Failed];
                stack.extend(
                    outcomes
                        .iter()
                        .flat_map(|&it| catch_unwind(|| state.advance(it, goal))),
                );
            }
        }
        reached
    }

    #[test]
    fn a_run_that_only_replicates_never_cuts_over() {
        let expected = [
            Recover,
            SyncSchema,
            Copy,
            CatchUp,
            Recopy,
            BuildIndexes,
            Verify,
            Replicate,
        ];
        assert_eq!(explore(Recover, Goal::Replicate, &[]), expected.into());
        assert!(!explore(Recover, Goal::Replicate, &[Verify]).contains(&Replicate));
    }

    #[test]
    fn a_cutover_follows_every_step_of_the_initial_sync_unless_the_target_is_consistent() {
        assert!(explore(SyncSchema, Goal::Cutover, &[Recover]).contains(&Finished));
        for skipped in [CatchUp, Recopy, BuildIndexes, Cutover, CleanUp] {
            let reached = explore(SyncSchema, Goal::Cutover, &[Recover, skipped]);
            assert!(!reached.contains(&Finished), "{skipped:?}");
        }
    }

    #[test]
    fn a_requested_cutover_makes_its_checks() {
        assert!(explore(Replicate, Goal::Cutover, &[]).contains(&Finished));
        assert!(!explore(Replicate, Goal::Cutover, &[Cutover]).contains(&Finished));
    }

    #[test]
    fn no_entry_is_applied_once_arming_has_begun() {
        let expected = [RecheckCutover, ArmTtls, CleanUp, Finished];
        assert_eq!(explore(ArmTtls, Goal::Cutover, &[]), expected.into());
    }

    #[test]
    fn every_state_is_stored_under_a_released_name() {
        let mut names = BTreeSet::new();
        for state in explore(Recover, Goal::Cutover, &[]) {
            let stored = bson::serialize_to_bson(&state.to_resume_state()).unwrap();
            names.insert(stored.as_str().unwrap().to_owned());
        }
        assert_eq!(
            Vec::from_iter(names),
            ["Arming", "Complete", "Removed", "Running"]
        );
    }
}
