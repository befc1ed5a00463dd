//! Reading one range of a collection to its end, through lost cursors.

use bson::{Timestamp, Uuid, doc};

use super::duplicates::DuplicateDetector;
use super::partitioner::{IdRange, to_bound};
use super::reader::{RangeReader, build_find_head};
use crate::catalog::spec::Collection;
use crate::mongo::error::{
    COLLECTION_UUID_MISMATCH, CommandResult, NAMESPACE_NOT_FOUND, SNAPSHOT_LOST_CODES,
};
use crate::mongo::session::{DocumentBatch, Session};
use crate::oplog::namespace::SourceNamespace;

/// The codes for a cursor that a capped collection's writes have overtaken, or that a rename or a
/// drop has ended.
const CURSOR_LOST_CODES: [i32; 2] = [136, 175];
/// After this many lost cursors, the range is left for a later attempt.
const MAX_RETRIES_WITHOUT_PROGRESS: u32 = 20;

/// Whether a read that failed with `code` may succeed at a later time.
pub(crate) fn is_cursor_lost(code: Option<i32>) -> bool {
    code.is_some_and(|it| CURSOR_LOST_CODES.contains(&it) || SNAPSHOT_LOST_CODES.contains(&it))
}

pub(crate) fn is_collection_gone(code: Option<i32>) -> bool {
    matches!(code, Some(NAMESPACE_NOT_FOUND | COLLECTION_UUID_MISMATCH))
}

pub(crate) struct SourceRange<'a> {
    pub name: &'a SourceNamespace,
    /// The collection is read by UUID, so that a rename cannot substitute another.
    pub uuid: Uuid,
    pub definition: &'a Collection,
    pub range: IdRange,
}

pub(crate) enum ScanStep {
    /// The next batch begins at the start of the range.
    Start,
    /// After a lost cursor, it may begin with the last document of the previous batch.
    Batch(DocumentBatch),
    Complete,
    /// The collection seems to be gone, or its cursors keep getting lost.
    Abandoned,
}

pub(crate) struct RangeScan<'a> {
    job: &'a SourceRange<'a>,
    remaining: IdRange,
    after: Timestamp,
    is_snapshot: bool,
    /// That order is faster, but a lost cursor cannot resume in it.
    is_natural_order: bool,
    is_at_start: bool,
    retry_count: u32,
    /// In documents.
    max_reply_len: i32,
    /// Whether the current cursor has moved the start of `remaining`.
    has_advanced: bool,
    cursor: Option<(RangeReader, DuplicateDetector<'a>)>,
}

impl<'a> RangeScan<'a> {
    /// It reads `source` as of `after` or later.
    pub fn new(job: &'a SourceRange<'a>, source: &Session, after: Timestamp) -> RangeScan<'a> {
        let is_whole = job.range.min.is_none() && job.range.max.is_none();
        let remaining = job.range.limit_replies(&source.limits);
        RangeScan {
            job,
            max_reply_len: remaining.documents_per_reply,
            remaining,
            after,
            // Only a snapshot sees a document exactly once while it moves from shard to shard.
            is_snapshot: source.client.is_sharded && !job.definition.is_capped(),
            is_natural_order: is_whole && !job.definition.may_repeat_ids(),
            is_at_start: true,
            retry_count: 0,
            has_advanced: false,
            cursor: None,
        }
    }

    /// Has each batch read at one timestamp, unless the collection is capped.
    pub fn use_snapshots(mut self) -> RangeScan<'a> {
        self.is_snapshot = !self.job.definition.is_capped();
        self
    }

    /// Every call must pass the same `source`.
    pub fn read_next(&mut self, source: &mut Session) -> CommandResult<ScanStep> {
        while self.retry_count < MAX_RETRIES_WITHOUT_PROGRESS {
            if std::mem::take(&mut self.is_at_start) {
                return Ok(ScanStep::Start);
            }
            match self.read_batch(source) {
                Ok(batch) => return Ok(batch.map_or(ScanStep::Complete, ScanStep::Batch)),
                Err(error) if is_cursor_lost(error.code) => self.prepare_retry(),
                Err(error) if is_collection_gone(error.code) => break,
                Err(error) => return Err(error),
            }
        }
        Ok(ScanStep::Abandoned)
    }

    fn prepare_retry(&mut self) {
        let is_capped = self.job.definition.is_capped();
        (self.is_at_start, self.is_natural_order) = (self.is_natural_order, is_capped);
        (self.cursor, self.retry_count) = (None, self.retry_count + 1);
        let documents_per_reply = &mut self.remaining.documents_per_reply;
        if std::mem::take(&mut self.has_advanced) {
            self.retry_count = 0;
            // Otherwise one burst of renames would slow the rest of the range.
            *documents_per_reply = documents_per_reply
                .saturating_mul(2)
                .min(self.max_reply_len);
        } else if is_capped {
            // Larger replies outrun the source's writer sooner.
            *documents_per_reply = i32::MAX;
        } else {
            // A smaller reply is more likely to complete before the next rename.
            *documents_per_reply = (*documents_per_reply / 2).max(2);
        }
    }

    fn read_batch(&mut self, source: &mut Session) -> CommandResult<Option<DocumentBatch>> {
        if self.cursor.is_none() {
            let detector = DuplicateDetector::new(source, self.job.name, self.job.definition)?;
            self.cursor = Some((self.build_reader(source), detector));
        }
        let (reader, detector) = self.cursor.as_mut().expect("it has just been set");
        let Some(batch) = reader.read_batch(source)? else {
            return Ok(None);
        };
        let documents = Vec::from_iter(batch.iter());
        detector.check_batch(&documents)?;
        if let Some(last) = documents.last().filter(|_| !self.is_natural_order) {
            let bound = to_bound(last);
            self.has_advanced |= bound != self.remaining.min;
            self.remaining.min = bound;
        }
        Ok(Some(batch))
    }

    fn build_reader(&self, source: &Session) -> RangeReader {
        let level = if self.is_snapshot {
            "snapshot"
        } else {
            "majority"
        };
        let mut head = build_find_head(source, self.job.name, self.job.uuid);
        head.insert(
            "readConcern",
            doc! { "level": level, "afterClusterTime": self.after },
        );
        match self.is_natural_order {
            true => RangeReader::in_natural_order(self.job.name, &self.remaining, head),
            false => RangeReader::in_id_order(self.job.name, &self.remaining, head),
        }
    }
}
