//! Reading both sides' changes, and queueing a check for each.

use std::collections::BTreeSet;

use bson::Timestamp;
use parking_lot::Mutex;

use super::changes::{Change, visit_entry, visit_event};
use super::definitions::Definitions;
use super::queue::{Activity, Check, CheckQueue};
use super::store::Cursors;
use crate::Spool;
use crate::concurrency::Deadline;
use crate::migrate::context::MigrationContext;
use crate::migrate::error::Result;
use crate::mongo::change_stream::{ChangeStream, increment_timestamp};
use crate::mongo::error::{CommandResult, Side};
use crate::mongo::session::Session;
use crate::mongo::workers::run_parallel;
use crate::oplog::mapping::NamespaceMapper;
use crate::oplog::namespace::{NamespaceRef, SourceNamespace, TargetNamespace};
use crate::oplog::position::EntryId;

const MAX_BATCH_RECORDS: u64 = 1000;

/// The changes of one round. It reads at least a batch of each side, so that no backlog is stuck.
pub(super) struct ChangeFeed<'a> {
    pub queue: Mutex<&'a mut CheckQueue>,
    pub definitions: &'a Definitions,
    pub mapper: &'a NamespaceMapper,
    pub deadline: Deadline,
}

impl ChangeFeed<'_> {
    fn should_pause(&self) -> bool {
        self.queue.lock().is_full() || self.deadline.has_passed()
    }

    /// Advances `next_seq`, and returns whether that has passed `position`.
    pub fn read_source(
        &self,
        spool: &Spool,
        next_seq: &mut u64,
        position: EntryId,
    ) -> Result<bool> {
        // After a power loss, the target can have entries that the spool has yet to fetch again.
        let last_seq = get_seq(position).min(spool.stats().write_seq);
        if *next_seq <= last_seq {
            let mut reader = spool.reader(*next_seq)?;
            loop {
                let count = MAX_BATCH_RECORDS.min(last_seq + 1 - *next_seq);
                for record in &reader.read_batch(count as usize)? {
                    visit_entry(record.bytes(), |name, change| {
                        let name = SourceNamespace::from(name);
                        if self.mapper.filter.selects_data(&name) {
                            self.queue_change(Side::Source, name, change);
                        }
                    });
                }
                *next_seq = reader.position();
                if *next_seq > last_seq || self.should_pause() {
                    break;
                }
            }
        }
        Ok(*next_seq > get_seq(position))
    }

    /// Advances the start of each database's stream, and returns whether all have passed `end`.
    pub fn read_target(
        &self,
        target: &Session,
        starts: &mut Vec<(String, Timestamp)>,
        end: Timestamp,
        is_expanded: bool,
    ) -> CommandResult<bool> {
        let mut workers = target.fork_workers(starts.len())?;
        *starts = run_parallel(&mut workers, starts, |worker, (database, start)| {
            if *start > end {
                return Ok((database.clone(), *start));
            }
            let scope = Some(database.as_str()).filter(|it| !it.is_empty());
            // `mongos` withholds an event until every shard has passed its time, so the previous
            // stream may have ended without one at its last time.
            let overlap = u32::from(worker.client.is_sharded);
            let first = Timestamp {
                increment: start.increment.saturating_sub(overlap),
                ..*start
            };
            let mut stream = ChangeStream::new(scope, [first, end], is_expanded);
            while let Some(batch) = stream.read_batch(worker)? {
                for event in batch.iter() {
                    visit_event(event, |name, change| {
                        self.queue_target_change(name.into(), change);
                    });
                }
                if stream.next_ts > *start && self.should_pause() {
                    break;
                }
            }
            CommandResult::Ok((database.clone(), stream.next_ts))
        })?;
        Ok(starts.iter().all(|(_, start)| *start > end))
    }

    fn queue_target_change(&self, name: TargetNamespace, change: Change<'_>) {
        if name.is_database() {
            for database in self
                .mapper
                .to_inverse()
                .list_target_databases(name.as_str())
            {
                self.queue_change(Side::Target, database.as_str().into(), change);
            }
        } else if let Some(name) = self.mapper.unmap_namespace(&name) {
            self.queue_change(Side::Target, name, change);
        }
    }

    fn queue_change(&self, side: Side, name: SourceNamespace, change: Change<'_>) {
        let mut queue = self.queue.lock();
        if let Change::Document(id) = change {
            let Some(collection) = self
                .definitions
                .source
                .get(&name)
                .filter(|it| !it.is_view())
            else {
                return;
            };
            if side == Side::Source {
                queue.record_activity(&name, Activity::Writes);
            }
            queue.add_id(&name, id.into());
            if collection.is_capped() {
                queue.add_check(&name, Check::Order(1));
            }
            return;
        }
        // On the target, a name that the source lacks is another client's, or is a temporary one.
        let mut names = self.definitions.list_covered(&name);
        if side == Side::Source && !name.is_database() {
            names.push(name);
        }
        for name in names {
            if side == Side::Source {
                queue.record_activity(&name, Activity::Ddl);
            }
            queue.add_check(&name, Check::Definition);
            if change == Change::Collection {
                queue.add_check(&name, Check::Scan);
            }
        }
    }
}

/// Cursors for the changes after `position`, and after the target's last write.
pub(super) fn create_cursors(context: &mut MigrationContext, position: EntryId) -> Result<Cursors> {
    let start = increment_timestamp(read_target_time(context)?);
    // A user who migrates some databases need not have a role on the others.
    let filter = context.mapper.build_target_filter();
    let mut databases = BTreeSet::from_iter(filter.list_included_databases());
    // `$external` has only users.
    databases.retain(|it| !NamespaceRef::parse(it.as_bytes()).is_internal() && *it != "$external");
    if databases.is_empty() {
        databases.insert("");
    }
    Ok(Cursors {
        next_seq: get_seq(position) + 1,
        target_starts: databases.into_iter().map(|it| (it.into(), start)).collect(),
    })
}

fn get_seq(position: EntryId) -> u64 {
    position.seq.expect("a migration replays a spool")
}

pub(super) fn read_target_time(context: &mut MigrationContext) -> Result<Timestamp> {
    let time = context.target.read_write_time()?;
    Ok(time
        .ok_or_else(|| Side::Target.transient_error("its isMaster has no field `operationTime`"))?)
}
