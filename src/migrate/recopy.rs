//! Copying again, as of the position, the documents that the replay has marked as stale.

use std::collections::HashMap;
use std::time::UNIX_EPOCH;

use bson::{Timestamp, Uuid, doc};

use super::error::Result;
use super::ownership::{plan_discard, start_writers};
use super::snapshot::CatalogSnapshot;
use super::state::Outcome;
use crate::copy::copier::insert_missing;
use crate::copy::duplicates::DuplicateDetector;
use crate::copy::reader::build_find_head;
use crate::mongo::error::{CommandResult, Side};
use crate::mongo::query::build_finds;
use crate::mongo::session::Session;
use crate::oplog::document_id::DocumentId;
use crate::oplog::raw_doc::RawDoc;
use crate::target::catalog::Plan;
use crate::target::marks::{MarkSet, build_stale_mark_filter, parse_stale_mark};
use crate::target::state::TargetState;
use crate::target::writer::Writer;

const MARKS_PER_BATCH: i32 = 1000;

/// Reads the source as it was at one entry.
pub(super) struct SnapshotReader<'a> {
    pub source: &'a mut Session,
    pub ts: Timestamp,
    /// Before MongoDB 5.0, only a transaction can read at a past time.
    pub needs_transaction: bool,
}

/// It is `Completed` once the target has every document as it was at the snapshot's entry.
pub(super) fn recopy_stale_documents(
    snapshot: &CatalogSnapshot,
    state: &mut TargetState,
    mut reader: SnapshotReader<'_>,
) -> Result<Outcome> {
    let mut target = start_writers(state, 1)?.remove(0);
    loop {
        let marks = state.find_documents(build_stale_mark_filter(), MARKS_PER_BATCH)?;
        if marks.is_empty() {
            return Ok(Outcome::Completed);
        }
        for (uuid, ids) in group_by_collection(&marks)? {
            let mut plan = Plan::default();
            plan.state_changes
                .extend(MarkSet::Stale(uuid).build_deletes(state.state_collection(), &ids));
            if let Some(expected) = snapshot.collections.get(&uuid) {
                let (name, writer) = (
                    &expected.source.name,
                    Writer::new(&expected.name, &expected.definition),
                );
                if writer.is_capped {
                    // The documents have lost their order, so the next round copies all of them.
                    plan_discard(&mut state.catalog, &expected.name, &mut plan);
                    state.commit_plan(&mut plan)?;
                    return Ok(Outcome::NeedsSync);
                }
                // A prepared transaction can be visible as of a time before its commit entry.
                if state.position().oldest_open.is_some() && !name.is_buckets() {
                    return Ok(Outcome::NeedsSync);
                }
                writer
                    .build_deletes(&ids)
                    .try_for_each(|(it, _)| it.execute(&mut target))?;
                let mut head = build_find_head(reader.source, name, uuid);
                head.extend(doc! { "sort": { "_id": 1 }, "singleBatch": true, "batchSize": MARKS_PER_BATCH });
                for find in build_finds(&head.into(), &RawDoc::default(), &ids, writer.is_clustered)
                {
                    let mut detector =
                        DuplicateDetector::new(reader.source, name, &expected.definition)?;
                    let insert = |documents: &[&[u8]]| {
                        detector.check_batch(documents)?;
                        insert_missing(&mut target, &writer, documents)
                    };
                    let result = reader.read_all(name.database(), &find, insert);
                    result.map_err(|error| error.with_namespace(name))?;
                }
            }
            plan.state_changes
                .iter()
                .try_for_each(|it| it.execute(&mut target))?;
        }
    }
}

fn group_by_collection(marks: &[RawDoc]) -> CommandResult<HashMap<Uuid, Vec<DocumentId<'_>>>> {
    let mut ids_by_uuid: HashMap<_, Vec<_>> = HashMap::new();
    for mark in marks {
        let Some((uuid, id)) = parse_stale_mark(mark.as_bytes()) else {
            return Err(Side::Target.permanent_error("a stored stale mark is malformed"));
        };
        ids_by_uuid.entry(uuid).or_default().push(id);
    }
    Ok(ids_by_uuid)
}

impl SnapshotReader<'_> {
    /// Calls `consume` with all that a sorted, single-batch `find` matches. It repeats the query and
    /// keeps no cursor, because the driver cannot start a transaction at a given time.
    fn read_all(
        &mut self,
        database: &str,
        find: &RawDoc,
        mut consume: impl FnMut(&[&[u8]]) -> CommandResult<()>,
    ) -> CommandResult<()> {
        let mut skip = 0;
        loop {
            let concern = doc! { "level": "snapshot", "atClusterTime": self.ts };
            let mut options = doc! { "skip": skip, "readConcern": concern };
            // A session's transactions need rising numbers, and the driver starts none on the source.
            let number = UNIX_EPOCH.elapsed().unwrap_or_default().as_micros() as i64;
            if self.needs_transaction {
                options.extend(
                    doc! { "txnNumber": number, "autocommit": false, "startTransaction": true },
                );
            }
            let mut cursor = self
                .source
                .open_cursor(database, find.concat(&options.into()))?;
            let batch = self.source.fetch_batch(&mut cursor)?;
            if self.needs_transaction {
                let abort =
                    doc! { "abortTransaction": 1, "txnNumber": number, "autocommit": false };
                self.source.run_admin(abort)?;
            }
            let documents = Vec::from_iter(batch.iter().flat_map(|batch| batch.iter()));
            if documents.is_empty() {
                return Ok(());
            }
            consume(&documents)?;
            self.source
                .throttle_read(documents.iter().map(|it| it.len()).sum());
            skip += documents.len() as i64;
        }
    }
}
