//! Comparing the documents of one collection: a range, a set of `_id`s, or their order.
//!
//! Each batch of the source is held, while the target is queried for the same range of its `_id`
//! index. So nothing here needs to know how a server orders values.

use std::collections::{HashMap, HashSet};
use std::hash::{DefaultHasher, Hasher};

use bson::spec::ElementType;
use bson::{DateTime, Document, doc};

use super::expiry::{ExpiryPeriod, find_unexpired, has_ttl};
use super::report::{DifferenceKind, Findings};
use crate::catalog::spec::Collection;
use crate::concurrency::Deadline;
use crate::copy::partitioner::{IdRange, RANGE_BYTES, to_bound};
use crate::copy::reader::RangeReader;
use crate::format::fields::{Field, Fields};
use crate::mongo::error::{CommandResult, Side};
use crate::mongo::query::{MAX_STATEMENTS, build_finds};
use crate::mongo::session::{DocumentBatch, Session};
use crate::oplog::document_id::DocumentId;
use crate::oplog::namespace::{Namespace, SourceNamespace, TargetNamespace};
use crate::oplog::raw_doc::RawDoc;

/// A server that still has a document this long after it expired may not be running its TTLs.
const MAX_TTL_DELAY_MILLIS: i64 = 5 * 60 * 1000;
const MAX_DIFFERING_ID_BYTES: usize = 100_000;
/// The most that a comparer holds of the source, unless a single `_id` has more.
const MAX_BUFFERED_BYTES: usize = 20 << 20;

/// What a comparer has found so far.
#[derive(Default)]
pub(crate) struct Tally {
    pub findings: Findings,
    pub document_count: u64,
    pub expired_count: u64,
    differing_ids: Vec<RawDoc>,
    differing_id_bytes: usize,
}

impl Tally {
    fn add_document(
        &mut self,
        pair: &CollectionPair<'_>,
        kind: DifferenceKind,
        id: DocumentId<'_>,
    ) {
        self.findings
            .add_document(pair.target_name.as_str(), kind, id);
        self.differing_id_bytes += id.value.len() + 1;
        if self.differing_id_bytes <= MAX_DIFFERING_ID_BYTES {
            self.differing_ids.push(id.to_document());
        }
    }

    /// The `_id` of every document that differs, unless there are none or too many.
    pub fn list_differing_ids(&self) -> Option<Vec<DocumentId<'_>>> {
        let ids = self.differing_ids.iter();
        (1..=MAX_DIFFERING_ID_BYTES)
            .contains(&self.differing_id_bytes)
            .then(|| {
                ids.filter_map(|it| DocumentId::find(it.as_bytes()))
                    .collect()
            })
    }
}

/// A collection of the source, and its copy.
pub(crate) struct CollectionPair<'a> {
    pub source_name: &'a SourceNamespace,
    pub target_name: TargetNamespace,
    /// The source's definition.
    pub collection: &'a Collection,
}

pub(crate) struct DocumentComparer {
    pub source: Session,
    pub target: Session,
    /// What each `find` on the source and on the target also has, such as a `readConcern`.
    pub find_options: [Document; 2],
    /// The `ttlMonitorEnabled` of the source and of the target, where it can be read.
    pub ttl_monitors: [Option<bool>; 2],
    pub tally: Tally,
}

impl DocumentComparer {
    /// The start of a `find` on the source, and of one on the target.
    fn build_heads(&self, pair: &CollectionPair<'_>, arguments: Document) -> [Document; 2] {
        let names = [pair.source_name.collection(), pair.target_name.collection()];
        [0, 1].map(|index| {
            let mut head = doc! { "find": names[index] };
            head.extend(arguments.clone());
            head.extend(self.find_options[index].clone());
            head
        })
    }

    /// Returns the rest of `range` if `deadline` passes first.
    pub fn compare_range(
        &mut self,
        pair: &CollectionPair<'_>,
        range: &IdRange,
        deadline: Deadline,
    ) -> CommandResult<Option<IdRange>> {
        let [source_head, target_head] = self.build_heads(pair, doc! {});
        // A collection scan costs a server half as much as a scan of the `_id` index. It cannot stop at
        // `deadline`, so under a rate limit it must be short.
        let max_scan_bytes = RANGE_BYTES.min(self.source.limits.get_max_reply_bytes());
        if range.min.is_none() && range.max.is_none() && range.bytes <= max_scan_bytes {
            let readers = [
                RangeReader::in_natural_order(pair.source_name, range, source_head.clone()),
                RangeReader::in_natural_order(&pair.target_name, range, target_head.clone()),
            ];
            if !pair.collection.is_capped()
                && self.compare_buffered(pair, readers, MAX_BUFFERED_BYTES)?
            {
                return Ok(None);
            }
        }
        let read_target =
            |part: &IdRange| RangeReader::in_id_order(&pair.target_name, part, target_head.clone());
        let limited = range.limit_replies(&self.source.limits);
        let mut reader = RangeReader::in_id_order(pair.source_name, &limited, source_head);
        let (mut remaining, mut previous) = (range.clone(), None::<DocumentBatch>);
        while let Some(batch) = reader.read_batch(&mut self.source)? {
            let Some(first) = batch.iter().next() else {
                continue;
            };
            if let Some(previous) = &previous {
                let mut part = remaining.clone();
                part.max = to_bound(first);
                self.compare_documents(pair, previous.iter(), read_target(&part))?;
                remaining.min = part.max;
                remaining.bytes = remaining
                    .bytes
                    .saturating_sub(previous.reply().len() as u64);
                if deadline.has_passed() {
                    return Ok(Some(remaining));
                }
            }
            previous = Some(batch);
        }
        let expected = previous.iter().flat_map(DocumentBatch::iter);
        self.compare_documents(pair, expected, read_target(&remaining))?;
        Ok(None)
    }

    /// Compares the documents that either side has for `ids`.
    pub fn compare_ids(
        &mut self,
        pair: &CollectionPair<'_>,
        ids: &[DocumentId<'_>],
    ) -> CommandResult<()> {
        let heads = self.build_heads(pair, doc! { "batchSize": MAX_STATEMENTS as i32 });
        let [source_finds, target_finds] = heads.map(|head| {
            build_finds(
                &head.into(),
                &RawDoc::default(),
                ids,
                pair.collection.is_clustered(),
            )
        });
        let readers = [
            RangeReader::from_queries(pair.source_name, source_finds),
            RangeReader::from_queries(&pair.target_name, target_finds),
        ];
        let max_bytes = if ids.len() > 1 {
            MAX_BUFFERED_BYTES
        } else {
            usize::MAX
        };
        if !self.compare_buffered(pair, readers, max_bytes)? {
            for part in ids.chunks(ids.len().div_ceil(4)) {
                self.compare_ids(pair, part)?;
            }
        }
        Ok(())
    }

    /// Compares what two readers return, in any order. Returns `false`, having compared nothing, if
    /// the source's documents exceed `max_bytes`.
    fn compare_buffered(
        &mut self,
        pair: &CollectionPair<'_>,
        [mut source, target]: [RangeReader; 2],
        max_bytes: usize,
    ) -> CommandResult<bool> {
        let (mut batches, mut bytes) = (Vec::new(), 0);
        while let Some(batch) = source.read_batch(&mut self.source)? {
            bytes += batch.reply().len();
            if bytes > max_bytes {
                return Ok(false);
            }
            batches.push(batch);
        }
        self.compare_documents(pair, batches.iter().flat_map(DocumentBatch::iter), target)?;
        Ok(true)
    }

    /// `expected` is all that the source has of what `reader` reads from the target.
    fn compare_documents<'a>(
        &mut self,
        pair: &CollectionPair<'_>,
        expected: impl Iterator<Item = &'a [u8]>,
        mut reader: RangeReader,
    ) -> CommandResult<()> {
        let expected = Vec::from_iter(expected);
        self.tally.document_count += expected.len() as u64;
        // Equal sides return their documents in one order, and then need no map.
        let (mut equal_count, mut unmatched) = (0, None);
        while let Some(batch) = reader.read_batch(&mut self.target)? {
            let mut extra_ids = Vec::new();
            for document in batch.iter() {
                let unmatched = match &mut unmatched {
                    None if expected.get(equal_count) == Some(&document) => {
                        equal_count += 1;
                        continue;
                    }
                    None => unmatched.insert(index_by_id(&expected[equal_count..])?),
                    Some(unmatched) => unmatched,
                };
                let id = require_id(document, Side::Target)?;
                match remove_document(unmatched, id) {
                    Some(original) if original == document => {}
                    Some(original) if has_same_fields(original, document) => {
                        self.tally
                            .add_document(pair, DifferenceKind::FieldOrder, id);
                    }
                    Some(_) => self.tally.add_document(pair, DifferenceKind::Values, id),
                    None => extra_ids.push(id),
                }
            }
            self.add_one_sided(pair, Side::Target, &extra_ids)?;
        }
        let (mut missing_ids, mut seen_ids) = (Vec::new(), HashSet::new());
        for document in &expected[equal_count..] {
            let id = require_id(document, Side::Source)?;
            // Several shards can have the same `_id`, and the map holds only one of them.
            if !seen_ids.insert(id) || unmatched.as_ref().is_none_or(|it| it.contains_key(&id)) {
                missing_ids.push(id);
            }
        }
        self.add_one_sided(pair, Side::Source, &missing_ids)
    }

    /// Records documents that only `side` has.
    fn add_one_sided(
        &mut self,
        pair: &CollectionPair<'_>,
        side: Side,
        ids: &[DocumentId<'_>],
    ) -> CommandResult<()> {
        // The side that lacks them would have deleted them by its own clock.
        let (kind, lacking, ttl_monitor) = match side {
            Side::Source => (
                DifferenceKind::MissingDocuments,
                &mut self.target,
                self.ttl_monitors[0],
            ),
            Side::Target => (
                DifferenceKind::ExtraDocuments,
                &mut self.source,
                self.ttl_monitors[1],
            ),
        };
        // A TTL explains a difference only if one side has deleted and the other is about to.
        if ids.is_empty() || self.ttl_monitors.contains(&Some(false)) || !has_ttl(pair.collection) {
            ids.iter()
                .for_each(|&id| self.tally.add_document(pair, kind, id));
            return Ok(());
        }
        let end = lacking.get_server_time()?;
        let start = DateTime::from_millis(end.timestamp_millis() - MAX_TTL_DELAY_MILLIS);
        let start = ttl_monitor.is_none().then_some(start);
        let (collection, period) = (pair.collection, ExpiryPeriod { start, end });
        let unexpired = match side {
            Side::Source => {
                find_unexpired(&mut self.source, pair.source_name, collection, ids, period)?
            }
            Side::Target => {
                find_unexpired(&mut self.target, &pair.target_name, collection, ids, period)?
            }
        };
        for document in &unexpired {
            self.tally
                .add_document(pair, kind, require_id(document.as_bytes(), side)?);
        }
        self.tally.expired_count += ids.len().saturating_sub(unexpired.len()) as u64;
        Ok(())
    }

    /// A capped collection's order decides what it evicts, and is what its readers see. Only its
    /// last `depth` documents can have moved since the previous comparison. Returns `false` if the
    /// sides have different `_id`s, and so no order in common.
    pub fn compare_order(&mut self, pair: &CollectionPair<'_>, depth: i64) -> CommandResult<bool> {
        let mut arguments = doc! { "projection": { "_id": 1 }, "hint": { "$natural": -1 } };
        if depth < i64::MAX {
            arguments.insert("limit", depth);
        }
        let [source_find, target_find] = self.build_heads(pair, arguments);
        let source = hash_ids(&mut self.source, pair.source_name, source_find)?;
        let target = hash_ids(&mut self.target, &pair.target_name, target_find)?;
        if source.sequence == target.sequence {
            return Ok(true);
        }
        if source.set == target.set {
            let name = pair.target_name.as_str();
            self.tally.findings.add(name, DifferenceKind::DocumentOrder);
            return Ok(true);
        }
        Ok(depth < i64::MAX && self.compare_order(pair, i64::MAX)?)
    }
}

#[derive(Default)]
struct IdHashes {
    sequence: u64,
    /// It does not depend on the order.
    set: u64,
}

fn hash_ids<L>(
    session: &mut Session,
    name: &Namespace<L>,
    find: Document,
) -> CommandResult<IdHashes> {
    let mut hashes = IdHashes::default();
    let mut reader = RangeReader::from_queries(name, [find.into()]);
    while let Some(batch) = reader.read_batch(session)? {
        for id in batch.iter() {
            let mut hasher = DefaultHasher::new();
            hasher.write(id);
            hashes.set = hashes.set.wrapping_add(hasher.finish());
            hasher.write_u64(hashes.sequence);
            hashes.sequence = hasher.finish();
        }
    }
    Ok(hashes)
}

fn index_by_id<'a>(documents: &[&'a [u8]]) -> CommandResult<HashMap<DocumentId<'a>, &'a [u8]>> {
    let entries = documents.iter();
    entries
        .map(|&it| Ok((require_id(it, Side::Source)?, it)))
        .collect()
}

fn require_id(document: &[u8], side: Side) -> CommandResult<DocumentId<'_>> {
    DocumentId::find(document)
        .ok_or_else(|| side.permanent_error("it returned a document without _id"))
}

/// Removes by a key whose lifetime is shorter than that of the map's keys.
fn remove_document<'a>(
    documents: &mut HashMap<DocumentId<'a>, &'a [u8]>,
    id: DocumentId<'_>,
) -> Option<&'a [u8]> {
    let shorter: &HashMap<DocumentId<'_>, &'a [u8]> = documents;
    let document = *shorter.get(&id)?;
    documents.remove(&DocumentId::find(document)?)
}

/// Whether two documents differ in nothing but the order of fields, at any depth. A server stores
/// none that nests deeply enough to exhaust the stack.
fn has_same_fields(one: &[u8], other: &[u8]) -> bool {
    let sort_fields = |document| {
        let mut fields: Vec<_> = Fields::of(document).collect();
        fields.sort_by_key(|field| field.key);
        fields
    };
    // An array's elements have their indexes as keys, so they stay aligned.
    let is_same = |(a, b): (&Field<'_>, &Field<'_>)| match a.kind {
        _ if (a.kind, a.key) != (b.kind, b.key) => false,
        ElementType::EmbeddedDocument | ElementType::Array => has_same_fields(a.value, b.value),
        _ => a.value == b.value,
    };
    let (one, other) = (sort_fields(one), sort_fields(other));
    one.len() == other.len() && one.iter().zip(&other).all(is_same)
}
