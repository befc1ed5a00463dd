//! The rounds of the verification: queueing what has changed, checking it, and reporting.

use std::collections::BTreeSet;
use std::time::Duration;

use bson::Timestamp;

use super::capabilities::Capabilities;
use super::definitions::{Definitions, find_mismatched_names};
use super::documents::DocumentChecker;
use super::feed::{ChangeFeed, create_cursors, read_target_time};
use super::queue::{Check, CheckQueue, Remainder, Suspect, Task};
use super::report::{report_findings, report_suspects};
use super::store::{Cursors, StoredState, remove_differences};
use crate::catalog::listing::list_normalized;
use crate::catalog::spec::Catalog;
use crate::concurrency::Deadline;
use crate::migrate::context::MigrationContext;
use crate::migrate::error::Result;
use crate::migrate::state::{Goal, Stage};
use crate::mongo::change_stream::CHANGE_STREAM_HISTORY_LOST;
use crate::oplog::namespace::{OnSource, OnTarget, SourceNamespace};
use crate::oplog::position::EntryId;

/// The replay is paused during a round, so a round starts no check after this long.
const ROUND_TIME: Duration = Duration::from_secs(1);

pub(in crate::migrate) struct Verifier {
    capabilities: Capabilities,
    cursors: Cursors,
    queue: CheckQueue,
    definitions: Definitions,
    /// The cursors and the number of checks in the stored state.
    stored: Option<(Cursors, usize)>,
    has_warned: bool,
}

impl Verifier {
    /// Resumes from the stored state, or else starts at `position`.
    pub fn open(context: &mut MigrationContext, position: EntryId) -> Result<Verifier> {
        let capabilities = Capabilities::new(
            context.source_feature_version,
            context.target.get_feature_version()?,
        );
        let stored = StoredState::read(context.dir);
        let stored = stored.filter(|it| it.capabilities == capabilities);
        Verifier::start(context, position, capabilities, stored)
    }

    fn start(
        context: &mut MigrationContext,
        position: EntryId,
        capabilities: Capabilities,
        stored: Option<StoredState>,
    ) -> Result<Verifier> {
        let (cursors, checks, matched) = match stored {
            Some(stored) => (stored.cursors, stored.checks, stored.matched),
            None => {
                context.monitor.update(|it| it.verified_fraction = 0.0);
                context.monitor.set_stage(Stage::Verifying);
                (create_cursors(context, position)?, Vec::new(), Vec::new())
            }
        };
        context.unverified_seq = Some(cursors.next_seq);

        let (mut queue, mut definitions) = (CheckQueue::default(), Definitions::default());
        for (name, check) in checks {
            let name = SourceNamespace::from(name.as_str());
            queue.add_check(&name, Check::Definition);
            queue.add_check(&name, check);
        }
        for (name, uuid) in matched {
            let name = SourceNamespace::from(name.as_str());
            queue.add_check(&name, Check::Definition);
            definitions.matched_uuids.insert(name, uuid);
        }
        // The changes to a name that this listing lacks are ignored, until it appears and is scanned.
        let filter = &context.mapper.filter;
        definitions.source = list_normalized(&mut context.source, filter)?.collections;
        definitions
            .source
            .retain(|name, _| filter.selects_data(name));
        for name in definitions.source.keys() {
            if !definitions.matched_uuids.contains_key(name) {
                queue.add_check(name, Check::Definition);
                queue.add_check(name, Check::Scan);
            }
        }
        Ok(Verifier {
            capabilities,
            cursors,
            queue,
            definitions,
            stored: None,
            has_warned: false,
        })
    }

    /// Verifies for about [`ROUND_TIME`] while the source takes writes. The target must have exactly
    /// the entries up to `position`, with no transaction open.
    pub fn run_round(
        &mut self,
        context: &mut MigrationContext,
        position: EntryId,
    ) -> Result<Remainder> {
        self.check_changes(context, position, false)
    }

    /// One round of [`Verifier::check_outstanding`].
    pub fn recheck_once(
        &mut self,
        context: &mut MigrationContext,
        position: EntryId,
    ) -> Result<()> {
        self.check_changes(context, position, true).map(drop)
    }

    /// Queues what only a cutover can verify, given a listing of each side and the names of the
    /// migration's collections. Returns whether any check is queued.
    pub fn prepare_cutover(
        &mut self,
        context: &MigrationContext,
        (source, target): (&Catalog<OnSource>, &Catalog<OnTarget>),
        owned: impl Iterator<Item = SourceNamespace>,
    ) -> bool {
        for suspect in self.queue.take_suspects(|_| true) {
            self.queue.add_check(&suspect.task.name, suspect.task.check);
        }
        let mismatched = find_mismatched_names(source, target, &context.mapper);
        for name in owned
            .filter(|it| !source.contains_key(it))
            .chain(mismatched)
        {
            self.queue.add_check(&name, Check::Definition);
        }
        for (name, collection) in source
            .iter()
            .filter(|it| context.mapper.filter.selects_data(it.0))
        {
            let is_deferred = self.capabilities.is_deferred(name, collection);
            // A listing can have shown a drop that the source has rolled back since.
            let is_known = self.definitions.source.contains_key(name);
            if is_deferred || !is_known || !self.capabilities.has_expanded_events {
                self.queue.add_check(name, Check::Definition);
            }
            if is_deferred {
                self.queue.add_check(name, Check::Scan);
            }
        }
        !self.queue.list_pending().is_empty()
    }

    /// Runs every outstanding check. Its failures count only if the source has been idle since
    /// `position`, so call [`Verifier::report_failures`] once that is known.
    pub fn check_outstanding(
        &mut self,
        context: &mut MigrationContext,
        position: EntryId,
    ) -> Result<()> {
        while matches!(
            self.check_changes(context, position, true)?,
            Remainder::Scans | Remainder::Changes
        ) {}
        Ok(())
    }

    pub fn report_failures(&mut self, context: &MigrationContext) -> Result<()> {
        report_suspects(context, self.queue.take_suspects(|_| true))?;
        remove_differences(context.dir);
        Ok(())
    }

    /// Call it once the cutover has restored the target's TTLs and size limits.
    pub fn check_restored(&self, context: &MigrationContext) -> Result<()> {
        let findings = self
            .definitions
            .compare_restored(&context.target, &context.mapper)?;
        report_findings(context, findings)
    }

    fn check_changes(
        &mut self,
        context: &mut MigrationContext,
        position: EntryId,
        is_source_idle: bool,
    ) -> Result<Remainder> {
        self.queue.begin_round();
        let target_ts = read_target_time(context)?;
        let Some(is_caught_up) = self.queue_changes(context, position, target_ts)? else {
            tracing::warn!(
                "the verification starts again, because the changes to recheck are no longer kept"
            );
            *self = Verifier::start(context, position, self.capabilities, None)?;
            return Ok(Remainder::Scans);
        };
        let mut retries = Vec::new();
        if is_caught_up && !is_source_idle {
            let is_unexplained = |it: &Suspect| it.horizon.is_some_and(|ts| ts <= position.ts);
            report_suspects(
                context,
                self.queue
                    .take_suspects(|it| is_unexplained(it) && it.task.is_retry),
            )?;
            for suspect in self.queue.take_suspects(is_unexplained) {
                retries.push(Task {
                    is_retry: true,
                    ..suspect.task
                });
            }
        }
        let definition_retries = retries.extract_if(.., |it| matches!(it.check, Check::Definition));
        self.check_definitions(context, definition_retries.collect(), is_source_idle)?;

        let checker = DocumentChecker {
            definitions: &self.definitions,
            capabilities: self.capabilities,
            source_ts: position.ts,
            target_ts,
            is_source_idle,
            is_caught_up,
            deadline: Deadline::after(ROUND_TIME),
        };
        let remainder = checker.run_queue(context, &mut self.queue, retries)?;
        if !is_source_idle && self.queue.iter_suspects().any(|it| it.horizon.is_none()) {
            let newest = context.oplog.find_newest_op_time()?.ts;
            self.queue
                .iter_suspects()
                .for_each(|it| _ = it.horizon.get_or_insert(newest));
        }
        self.store_progress(context);
        match remainder {
            Remainder::Nothing => {
                remove_differences(context.dir);
                if context.monitor.progress().stage == Stage::Verifying {
                    context.monitor.set_stage(Stage::Following);
                }
            }
            Remainder::Scans if context.goal == Goal::Cutover => {
                context.monitor.set_stage(Stage::Verifying)
            }
            _ => {}
        }
        Ok(remainder)
    }

    /// Returns whether it has queued all changes of both sides, or `None` if some are lost.
    fn queue_changes(
        &mut self,
        context: &MigrationContext,
        position: EntryId,
        target_ts: Timestamp,
    ) -> Result<Option<bool>> {
        let Cursors {
            next_seq,
            target_starts,
        } = &mut self.cursors;
        if *next_seq < context.spool.stats().read_seq {
            return Ok(None);
        }
        let feed = ChangeFeed {
            queue: (&mut self.queue).into(),
            definitions: &self.definitions,
            mapper: &context.mapper,
            deadline: Deadline::after(ROUND_TIME),
        };
        let has_source = feed.read_source(&context.spool, next_seq, position)?;
        let is_expanded = self.capabilities.has_expanded_events;
        match feed.read_target(&context.target, target_starts, target_ts, is_expanded) {
            Err(error) if error.has_code(&[CHANGE_STREAM_HISTORY_LOST]) => Ok(None),
            has_target => Ok(Some(has_target? && has_source)),
        }
    }

    fn check_definitions(
        &mut self,
        context: &MigrationContext,
        mut tasks: Vec<Task>,
        is_source_idle: bool,
    ) -> Result<()> {
        tasks.extend(
            self.queue
                .take_tasks(|_, check| matches!(check, Check::Definition)),
        );
        let names = Vec::from_iter(BTreeSet::from_iter(tasks.iter().map(|it| it.name.clone())));
        let mut unknown = names.clone();
        unknown.retain(|name| !self.definitions.has_documents(name));
        let mut problems = self.definitions.compare_names(context, &names)?;
        for name in unknown
            .iter()
            .filter(|it| self.definitions.has_documents(it))
        {
            self.queue.add_check(name, Check::Scan);
        }
        let failed = BTreeSet::from_iter(problems.keys().cloned());
        for task in tasks {
            if let Some(problem) = problems.remove(&task.name) {
                self.queue.add_suspect(Suspect {
                    task,
                    problem,
                    is_unpaired: false,
                    horizon: None,
                });
            }
        }
        // Whatever gives such a name documents to check, an entry or a cutover, queues a new scan.
        self.queue
            .take_tasks(|name, _| match self.definitions.source.get(name) {
                Some(it) => {
                    it.is_view() || (!is_source_idle && self.capabilities.is_deferred(name, it))
                }
                None => names.binary_search(name).is_ok() && !failed.contains(name),
            });
        Ok(())
    }

    fn store_progress(&mut self, context: &mut MigrationContext) {
        if let Some(bytes) = self.queue.count_unscanned_bytes() {
            let total_bytes = context.manifest.total_bytes.max(bytes).max(1);
            let fraction = 1.0 - bytes as f64 / total_bytes as f64;
            context.monitor.update(|it| it.verified_fraction = fraction);
        }
        context.unverified_seq = Some(self.cursors.next_seq);

        let checks = self.queue.list_checks();
        let summary = Some((self.cursors.clone(), checks.len()));
        if checks.is_empty() && self.stored == summary {
            return;
        }
        let checks = checks
            .into_iter()
            .map(|(name, check)| (name.as_str().into(), check));
        let state = StoredState {
            capabilities: self.capabilities,
            cursors: self.cursors.clone(),
            checks: checks.collect(),
            matched: self
                .definitions
                .matched_uuids
                .iter()
                .map(|(name, uuid)| (name.as_str().into(), *uuid))
                .collect(),
        };
        match state.write(context.dir) {
            Ok(()) => self.stored = summary,
            Err(_) if self.has_warned => {}
            Err(error) => {
                tracing::warn!("the verification's progress was not stored: {error}");
                self.has_warned = true;
            }
        }
    }
}
