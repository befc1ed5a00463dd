//! Partitioning a collection into ranges of its `_id` index.
//!
//! A bound is the raw document `{_id: value}`, and only the server ever compares two. So ranges
//! work for any mixture of types, and under any collation.

use bson::spec::BinarySubtype;
use bson::{Binary, doc};
use serde::{Deserialize, Serialize};

use crate::catalog::listing::read_size;
use crate::catalog::spec::Collection;
use crate::mongo::error::{CommandResult, ignore_rejection};
use crate::mongo::load_limits::LoadLimits;
use crate::mongo::session::Session;
use crate::oplog::document_id::DocumentId;
use crate::oplog::namespace::SourceNamespace;
use crate::oplog::raw_doc::RawDoc;

/// The most that a kill makes each worker copy again, unless that would exceed `MAX_RANGES`.
pub(crate) const RANGE_BYTES: u64 = 16 << 20;
const MAX_RANGES: u64 = 2000;
const SAMPLES_PER_RANGE: u64 = 10;
/// Each worker holds a reply, and a few copies of it.
const REPLY_BYTES: u64 = 3 << 20;
const DEFAULT_DOCUMENTS_PER_REPLY: i32 = 1000;

/// The field names are a stored format.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct IdRange {
    /// Inclusive. `None` is the collection's start.
    pub min: Option<Binary>,
    /// Exclusive. `None` is its end.
    pub max: Option<Binary>,
    /// An estimate.
    pub bytes: u64,
    pub documents_per_reply: i32,
}

impl IdRange {
    /// The same range, with replies that are small enough for `limits`.
    pub fn limit_replies(&self, limits: &LoadLimits) -> IdRange {
        let fraction = (limits.get_max_reply_bytes() as f64 / REPLY_BYTES as f64).min(1.0);
        let documents_per_reply = ((f64::from(self.documents_per_reply) * fraction) as i32).max(1);
        IdRange {
            documents_per_reply,
            ..self.clone()
        }
    }
}

/// Ranges of about equal size that cover the collection, whatever is written to it later.
pub(crate) fn partition_collection(
    source: &mut Session,
    name: &SourceNamespace,
    collection: &Collection,
) -> CommandResult<Vec<IdRange>> {
    let size = read_size(source, name)?;
    let (range_count, mut bounds) = (size.bytes.div_ceil(RANGE_BYTES).min(MAX_RANGES), Vec::new());
    if range_count > 1 && !collection.is_capped() {
        let sampled = sample_bounds(source, name, collection, range_count);
        bounds = ignore_rejection(sampled)?.unwrap_or_default();
    }
    let documents_per_reply = match size.document_count as f64 {
        0.0 => DEFAULT_DOCUMENTS_PER_REPLY,
        count => ((REPLY_BYTES as f64 * count / size.bytes.max(1) as f64) as i32).max(1),
    };
    let build_range = |index: usize| IdRange {
        min: index.checked_sub(1).map(|before| bounds[before].clone()),
        max: bounds.get(index).cloned(),
        bytes: size.bytes / (bounds.len() as u64 + 1),
        documents_per_reply,
    };
    Ok((0..=bounds.len()).map(build_range).collect())
}

fn sample_bounds(
    source: &mut Session,
    name: &SourceNamespace,
    collection: &Collection,
    range_count: u64,
) -> CommandResult<Vec<Binary>> {
    let mut command = RawDoc::from(doc! {
        "aggregate": name.collection(),
        "pipeline": [
            { "$sample": { "size": (range_count * SAMPLES_PER_RANGE) as i32 } },
            { "$bucketAuto": { "groupBy": "$_id", "buckets": range_count as i32 } },
            { "$project": { "_id": "$_id.min" } },
        ],
        "collation": { "locale": "simple" },
        "allowDiskUse": true,
        "cursor": {},
    });
    // An explicit collation keeps the order valid if another collection has just taken the name.
    command.extend(&collection.options.get("collation").into_iter().collect());
    let minima = source.find_all(name.database(), command)?;
    Ok(minima
        .iter()
        .skip(1)
        .filter_map(|it| to_bound(it.as_bytes()))
        .collect())
}

/// The bound at which `document` lies.
pub(crate) fn to_bound(document: &[u8]) -> Option<Binary> {
    Some(Binary {
        subtype: BinarySubtype::Generic,
        bytes: DocumentId::find(document)?
            .to_document()
            .into_buf()
            .into_bytes(),
    })
}
