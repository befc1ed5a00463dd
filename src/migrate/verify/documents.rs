//! Running the checks of documents in parallel.

use std::mem;
use std::time::Duration;

use bson::{Timestamp, doc};

use super::capabilities::Capabilities;
use super::definitions::Definitions;
use super::queue::{Check, CheckQueue, OwnedId, Problem, Remainder, Suspect, Task};
use crate::compare::documents::{CollectionPair, DocumentComparer, Tally};
use crate::concurrency::Deadline;
use crate::copy::partitioner::partition_collection;
use crate::migrate::context::MigrationContext;
use crate::mongo::error::{CommandError, CommandResult, SNAPSHOT_LOST_CODES};
use crate::mongo::workers::run_parallel;
use crate::oplog::mapping::NamespaceMapper;
use crate::oplog::namespace::SourceNamespace;

/// A range that takes longer is continued in another round, with a newer snapshot.
const MAX_RANGE_TIME: Duration = Duration::from_secs(3);

/// What the checks of one round have in common.
pub(super) struct DocumentChecker<'a> {
    pub definitions: &'a Definitions,
    pub capabilities: Capabilities,
    /// The replay's position.
    pub source_ts: Timestamp,
    /// A time after the replay's last write.
    pub target_ts: Timestamp,
    /// Whether the source takes no writes, apart from its TTLs' deletes.
    pub is_source_idle: bool,
    /// Whether every change up to those two times has been queued.
    pub is_caught_up: bool,
    /// No task starts after it, apart from the first.
    pub deadline: Deadline,
}

/// What a task leaves to do.
struct TaskResult {
    remaining: Vec<Check>,
    suspect: Option<Suspect>,
}

impl DocumentChecker<'_> {
    /// Runs `retries`, and then the checks of `queue`, until the deadline.
    pub fn run_queue(
        &self,
        context: &MigrationContext,
        queue: &mut CheckQueue,
        mut retries: Vec<Task>,
    ) -> CommandResult<Remainder> {
        for task in retries.extract_if(.., |it| !self.is_ready(&it.name, &it.check)) {
            queue.add_check(&task.name, task.check);
        }
        // Scans are partitioned first, so that their ranges can follow in the same round.
        let is_early = |check: &Check| matches!(check, Check::Ids(_) | Check::Scan);
        retries
            .extend(queue.take_tasks(|name, check| is_early(check) && self.is_ready(name, check)));
        self.run_tasks(context, queue, &retries)?;
        let tasks = queue.take_tasks(|name, check| !is_early(check) && self.is_ready(name, check));
        self.run_tasks(context, queue, &tasks)?;
        Ok(self.find_remainder(queue))
    }

    /// A change that has not been queued yet may make a scan obsolete.
    fn is_ready(&self, name: &SourceNamespace, check: &Check) -> bool {
        (self.is_caught_up || matches!(check, Check::Ids(_)))
            && self.definitions.get_comparable(name).is_some()
    }

    fn find_remainder(&self, queue: &CheckQueue) -> Remainder {
        let mut remainder = match (self.is_caught_up, queue.has_unexplained_suspect()) {
            (false, _) => Remainder::Changes,
            (true, true) => Remainder::Suspects,
            (true, false) => Remainder::Nothing,
        };
        for (name, check) in queue.list_pending() {
            match check {
                _ if self.definitions.get_comparable(name).is_none() => {}
                Check::Scan | Check::Range(_) => return Remainder::Scans,
                // Under writes, an order that cannot be read from a snapshot waits for the cutover.
                Check::Order(_) if !self.deadline.has_passed() => {}
                _ => remainder = Remainder::Changes,
            }
        }
        remainder
    }

    /// Adds to `queue` whatever `tasks` leave to do.
    fn run_tasks(
        &self,
        context: &MigrationContext,
        queue: &mut CheckQueue,
        tasks: &[Task],
    ) -> CommandResult<()> {
        let mut comparers = Vec::new();
        for mut source in context.source.fork_workers(tasks.len())? {
            source.use_read_preference();
            comparers.push(DocumentComparer {
                source,
                target: context.target.fork()?,
                find_options: Default::default(),
                // Only at a cutover can a side have deleted expired documents that the other has.
                ttl_monitors: [Some(self.is_source_idle); 2],
                tally: Tally::default(),
            });
        }
        let (mapper, jobs) = (&context.mapper, Vec::from_iter(tasks.iter().enumerate()));
        let results = run_parallel(&mut comparers, &jobs, |comparer, &(index, task)| {
            if index > 0 && self.deadline.has_passed() {
                let remaining = vec![task.check.clone()];
                return Ok(TaskResult {
                    remaining,
                    suspect: None,
                });
            }
            self.run_task(comparer, mapper, task)
        })?;
        for (task, result) in tasks.iter().zip(results) {
            for check in result.remaining {
                queue.add_check(&task.name, check);
            }
            if let Some(suspect) = result.suspect {
                queue.add_suspect(suspect);
            }
        }
        Ok(())
    }

    fn run_task(
        &self,
        comparer: &mut DocumentComparer,
        mapper: &NamespaceMapper,
        task: &Task,
    ) -> CommandResult<TaskResult> {
        let pair = CollectionPair {
            source_name: &task.name,
            target_name: mapper.map_namespace(&task.name).expect("it is selected"),
            collection: &self.definitions.source[&task.name],
        };
        let mut is_paired =
            !self.is_source_idle && self.capabilities.can_read_snapshot(pair.collection);
        let mut result = self.run_check(comparer, &pair, &task.check, is_paired);
        // The source keeps little history, or is before 7.0 and has changed the collection's indexes.
        let is_lost = |error: &_| CommandError::has_code(error, &SNAPSHOT_LOST_CODES);
        if is_paired && result.as_ref().is_err_and(is_lost) {
            is_paired = false;
            result = self.run_check(comparer, &pair, &task.check, is_paired);
        }
        let tally = mem::take(&mut comparer.tally);
        let (mut check, mut remaining) = (task.check.clone(), Vec::new());
        let problem = match result {
            Err(error) if error.is_data_error() => Problem::Rejection(error),
            Err(error) => return Err(error),
            // If this cutover fails, the next must compare the order again.
            Ok(rest)
                if self.is_source_idle && matches!(check, Check::Order(_)) && !rest.is_empty() =>
            {
                Problem::Inconclusive
            }
            Ok(remaining) if tally.findings.is_empty() => {
                return Ok(TaskResult {
                    remaining,
                    suspect: None,
                });
            }
            Ok(rest) => {
                if let Some(ids) = tally.list_differing_ids() {
                    check = Check::Ids(ids.into_iter().map(OwnedId::from).collect());
                    remaining = rest;
                }
                Problem::Differences(tally.findings)
            }
        };
        let suspect = Suspect {
            task: Task {
                name: task.name.clone(),
                check,
                is_retry: task.is_retry,
            },
            problem,
            is_unpaired: !is_paired,
            horizon: None,
        };
        Ok(TaskResult {
            remaining,
            suspect: Some(suspect),
        })
    }

    /// Returns the checks that remain of it. Unless `is_paired`, it reads the source as it is now.
    fn run_check(
        &self,
        comparer: &mut DocumentComparer,
        pair: &CollectionPair<'_>,
        check: &Check,
        is_paired: bool,
    ) -> CommandResult<Vec<Check>> {
        let read_after = |ts| doc! { "level": "majority", "afterClusterTime": ts };
        let source_concern = match is_paired {
            true => doc! { "level": "snapshot", "atClusterTime": self.source_ts },
            false => read_after(self.source_ts),
        };
        comparer.find_options =
            [source_concern, read_after(self.target_ts)].map(|it| doc! { "readConcern": it });
        comparer.tally = Tally::default();
        let mut remaining = Vec::new();
        match check {
            Check::Definition => unreachable!("it is no check of documents"),
            Check::Scan => {
                let ranges =
                    partition_collection(&mut comparer.source, pair.source_name, pair.collection)?;
                remaining.extend(ranges.into_iter().map(Check::Range));
                remaining.extend(
                    pair.collection
                        .is_capped()
                        .then_some(Check::Order(i64::MAX)),
                );
            }
            Check::Range(range) => {
                let rest = comparer.compare_range(pair, range, Deadline::after(MAX_RANGE_TIME))?;
                remaining.extend(rest.map(Check::Range));
            }
            Check::Ids(ids) => {
                comparer
                    .compare_ids(pair, &Vec::from_iter(ids.iter().filter_map(OwnedId::as_id)))?;
            }
            Check::Order(depth) => {
                // Other checks report the documents that one side lacks, and the order must wait.
                let is_known =
                    (is_paired || self.is_source_idle) && comparer.compare_order(pair, *depth)?;
                remaining.extend((!is_known).then(|| check.clone()));
            }
        }
        Ok(remaining)
    }
}
