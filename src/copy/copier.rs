//! Copying ranges from the source to the target in parallel.
//!
//! Any version of a document from after the replay's position suffices, since the entries that
//! follow bring it up to date. So an interrupted range is copied over what it left, and keeps that.

use std::cmp::Reverse;
use std::collections::HashSet;

use bson::{Timestamp, doc};
use futures_lite::future::block_on;
use tokio::sync::Semaphore;

use super::scan::{RangeScan, ScanStep, SourceRange};
use crate::catalog::command::Command;
use crate::catalog::commands::delete_all_documents;
use crate::mongo::error::{CommandResult, Side, ignore_rejection};
use crate::mongo::query::build_finds;
use crate::mongo::session::Session;
use crate::mongo::workers::run_parallel;
use crate::oplog::document_id::{DocumentId, starts_with_id};
use crate::oplog::raw_doc::RawDoc;
use crate::target::writer::Writer;

pub(crate) struct CopyJob<'a> {
    pub source: SourceRange<'a>,
    pub writer: Writer<'a>,
    /// It records on the target that the range is complete.
    pub completion: Command,
}

/// Reads the source as of `after` or later, and calls `report` with each number of copied bytes. A
/// job whose collection seems to be gone is not completed, since a drop can still be rolled back.
pub(crate) fn copy_ranges(
    mut jobs: Vec<CopyJob<'_>>,
    source: &Session,
    mut targets: Vec<Session>,
    after: Timestamp,
    report: &(dyn Fn(u64) + Sync),
) -> CommandResult<()> {
    // The largest start first, so that the workers end together.
    jobs.sort_by_key(|job| Reverse(job.source.range.bytes));
    let insert_permits = Semaphore::new(
        targets
            .first_mut()
            .map_or(Ok(0), choose_insert_concurrency)?,
    );
    let mut copiers = Vec::new();
    for target in targets {
        let mut source = source.fork()?;
        source.use_read_preference();
        copiers.push(Copier {
            source,
            target,
            after,
            insert_permits: &insert_permits,
            report,
            unreported_bytes: 0,
        });
    }
    run_parallel(&mut copiers, &jobs, |copier, job| {
        copier
            .copy_range(job)
            .map_err(|error| error.with_namespace(job.source.name))
    })?;
    Ok(())
}

/// Inserts all append to the oplog, so more of them than the target has cores only contend for its
/// locks. The least roles may not read the number of cores.
pub(crate) fn choose_insert_concurrency(target: &mut Session) -> CommandResult<usize> {
    let host = ignore_rejection(target.run_admin(doc! { "hostInfo": 1 }))?;
    match host.and_then(|host| host.get_number("system.numCores")) {
        Some(cores) if !target.client.is_sharded => Ok((cores as usize).max(2)),
        _ => Ok(target.limits.max_workers),
    }
}

struct Copier<'a> {
    source: Session,
    target: Session,
    after: Timestamp,
    insert_permits: &'a Semaphore,
    report: &'a (dyn Fn(u64) + Sync),
    /// What the current range may still add to the progress.
    unreported_bytes: u64,
}

impl Copier<'_> {
    fn copy_range(&mut self, job: &CopyJob<'_>) -> CommandResult<()> {
        let mut scan = RangeScan::new(&job.source, &self.source, self.after);
        self.unreported_bytes = job.source.range.bytes;
        loop {
            match scan.read_next(&mut self.source)? {
                ScanStep::Start if job.writer.is_capped => {
                    delete_all_documents(job.writer.namespace).execute(&mut self.target)?;
                }
                ScanStep::Start => {}
                ScanStep::Batch(batch) => {
                    let documents = Vec::from_iter(batch.iter());
                    let permit =
                        block_on(self.insert_permits.acquire()).expect("it is never closed");
                    insert_missing(&mut self.target, &job.writer, &documents)?;
                    drop(permit);
                    self.report_bytes(documents.iter().map(|it| it.len() as u64).sum());
                }
                ScanStep::Complete => {
                    self.report_bytes(u64::MAX);
                    return job.completion.execute(&mut self.target);
                }
                ScanStep::Abandoned => return Ok(()),
            }
        }
    }

    fn report_bytes(&mut self, bytes: u64) {
        let bytes = bytes.min(self.unreported_bytes);
        self.unreported_bytes -= bytes;
        (self.report)(bytes);
    }
}

/// Inserts whichever of the source's `documents` the target lacks.
pub(crate) fn insert_missing(
    target: &mut Session,
    writer: &Writer<'_>,
    documents: &[&[u8]],
) -> CommandResult<()> {
    if let Some(document) = documents.iter().find(|it| !starts_with_id(it)) {
        let id = DocumentId::find(document).and_then(DocumentId::to_bson);
        return Err(Side::Source.permanent_error(format!(
            "the first field of the document {} of {:?} is not _id, and the target would reorder \
             its fields: replace each such document with itself on the source, which moves _id to \
             the front",
            id.unwrap_or_default(),
            writer.namespace
        )));
    }
    insert_documents(target, writer, documents)
}

/// Like [`insert_missing`], and lets the target move each `_id` to the front.
pub(crate) fn insert_documents(
    target: &mut Session,
    writer: &Writer<'_>,
    documents: &[&[u8]],
) -> CommandResult<()> {
    let mut remaining = documents;
    for (insert, count) in writer.build_inserts(documents, false) {
        remaining = &remaining[count..];
        // A duplicate-key error costs the server more than a lookup does.
        if insert.fetch_reply(target)?.contains("writeErrors") {
            let missing = find_missing(target, writer, remaining)?;
            for (insert, _) in writer.build_inserts(&missing, false) {
                insert.execute(target)?;
            }
            break;
        }
    }
    let repairs = writer.build_timestamp_repairs(documents.iter().copied());
    repairs.iter().try_for_each(|(it, _)| it.execute(target))
}

/// Those of `documents` whose `_id` a majority of the target does not have.
fn find_missing<'a>(
    target: &mut Session,
    writer: &Writer<'_>,
    documents: &[&'a [u8]],
) -> CommandResult<Vec<&'a [u8]>> {
    let ids = Vec::from_iter(documents.iter().filter_map(|it| DocumentId::find(it)));
    let head = RawDoc::from(doc! {
        "find": writer.namespace.collection(),
        "projection": { "_id": 1 },
        "readConcern": { "level": "majority" },
    });
    let mut found = Vec::new();
    for find in build_finds(&head, &RawDoc::default(), &ids, writer.is_clustered) {
        found.extend(target.find_all(writer.namespace.database(), find)?);
    }
    let existing: HashSet<_> = found
        .iter()
        .map(|it| DocumentId::find(it.as_bytes()))
        .collect();
    let mut missing = documents.to_vec();
    missing.retain(|it| !existing.contains(&DocumentId::find(it)));
    Ok(missing)
}
