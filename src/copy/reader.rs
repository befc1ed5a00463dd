//! Reading one range of a collection.

use std::collections::VecDeque;

use bson::{Bson, Document, Uuid, doc};

use super::partitioner::IdRange;
use crate::mongo::error::CommandResult;
use crate::mongo::session::{Cursor, DocumentBatch, Session};
use crate::oplog::document_id::DocumentId;
use crate::oplog::namespace::{Namespace, SourceNamespace};
use crate::oplog::raw_doc::{RawDoc, to_document_field};

/// The start of a `find` on the source's collection `uuid`, for which no rename can substitute another.
pub(crate) fn build_find_head(source: &Session, name: &SourceNamespace, uuid: Uuid) -> Document {
    match source.client.is_sharded {
        true => doc! { "find": name.collection(), "collectionUUID": uuid },
        false => doc! { "find": uuid },
    }
}

pub(crate) struct RangeReader {
    database: String,
    queries: VecDeque<RawDoc>,
    cursor: Option<Cursor>,
}

impl RangeReader {
    /// `head` is the start of a `find` command on the collection `name`.
    pub fn in_id_order<L>(name: &Namespace<L>, range: &IdRange, mut head: Document) -> RangeReader {
        let [min, max] = [&range.min, &range.max].map(|bound| Some(&bound.as_ref()?.bytes[..]));
        let mut queries = VecDeque::new();
        if name.is_buckets() {
            // In MongoDB 5.0, buckets have no `_id` index to hint. Their `_id`s are all ObjectIds,
            // so a filter can select a range.
            let to_operator =
                |key, bound| Some(DocumentId::find(Option::as_deref(bound)?)?.to_field(key));
            let operators = [to_operator(b"$gte", &min), to_operator(b"$lt", &max)];
            let (condition, mut filter) = (
                RawDoc::from_iter(operators.into_iter().flatten()),
                RawDoc::default(),
            );
            if !condition.is_empty() {
                filter.insert_doc("_id", &condition);
            }
            head.extend(doc! { "sort": { "_id": 1 }, "allowDiskUse": true, "batchSize": range.documents_per_reply });
            let mut find = RawDoc::from(head);
            find.insert_doc("filter", &filter);
            return RangeReader::from_queries(name, [find]);
        }
        // MaxKey is a valid `_id`, but with a `min`, only some scans reach it.
        let max_key = doc! { "_id": Bson::MaxKey };
        if min.is_some() && max.is_none() {
            queries
                .push_back(RawDoc::from(head.clone()).concat(&doc! { "filter": &max_key }.into()));
            head.insert("filter", doc! { "$nor": [&max_key] });
        }
        if min != Some(RawDoc::from(max_key).as_bytes()) {
            head.extend(doc! { "hint": { "_id": 1 }, "sort": { "_id": 1 }, "batchSize": range.documents_per_reply });
            let bounds = [("min", min), ("max", max)].into_iter();
            let bounds = bounds.filter_map(|(key, bound)| Some(to_document_field(key, bound?)));
            queries.push_front(RawDoc::from(head).concat(&bounds.collect()));
        }
        RangeReader::from_queries(name, queries)
    }

    /// Reads the whole collection as it is stored.
    pub fn in_natural_order<L>(
        name: &Namespace<L>,
        range: &IdRange,
        mut head: Document,
    ) -> RangeReader {
        head.extend(doc! { "hint": { "$natural": 1 }, "batchSize": range.documents_per_reply });
        RangeReader::from_queries(name, [head.into()])
    }

    /// Reads the results of `queries` in turn.
    pub fn from_queries<L>(
        name: &Namespace<L>,
        queries: impl Into<VecDeque<RawDoc>>,
    ) -> RangeReader {
        RangeReader {
            database: name.database().into(),
            queries: queries.into(),
            cursor: None,
        }
    }

    /// The next batch, which may be empty. Every call must pass the same `session`.
    pub fn read_batch(&mut self, session: &mut Session) -> CommandResult<Option<DocumentBatch>> {
        loop {
            if let Some(cursor) = &mut self.cursor
                && let Some(batch) = session.fetch_batch(cursor)?
            {
                session.throttle_read(batch.reply().len());
                return Ok(Some(batch));
            }
            match self.queries.pop_front() {
                Some(find) => self.cursor = Some(session.open_cursor(&self.database, find)?),
                None => return Ok(None),
            }
        }
    }
}
