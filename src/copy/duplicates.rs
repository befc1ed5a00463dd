//! Detecting documents with the same `_id`, which different shards of one cluster can have.

use bson::doc;
use bson::spec::ElementType;

use crate::catalog::diff::is_equal_value;
use crate::catalog::spec::Collection;
use crate::mongo::error::{CommandResult, Side};
use crate::mongo::query::build_finds;
use crate::mongo::session::Session;
use crate::oplog::document_id::{DocumentId, describe_duplicate_id};
use crate::oplog::namespace::SourceNamespace;
use crate::oplog::raw_doc::RawDoc;

/// It takes the documents of one snapshot, sorted by `_id`.
pub(crate) struct DuplicateDetector<'a> {
    source: Session,
    name: &'a SourceNamespace,
    collection: &'a Collection,
    /// The last `_id` of the previous batch.
    last: RawDoc,
}

impl<'a> DuplicateDetector<'a> {
    pub fn new(
        source: &Session,
        name: &'a SourceNamespace,
        collection: &'a Collection,
    ) -> CommandResult<Self> {
        Ok(DuplicateDetector {
            source: source.fork()?,
            name,
            collection,
            last: RawDoc::default(),
        })
    }

    pub fn check_batch(&mut self, documents: &[&[u8]]) -> CommandResult<()> {
        if !self.collection.may_repeat_ids() {
            return Ok(());
        }
        let last = std::mem::take(&mut self.last);
        let (mut previous, mut ambiguous_ids) = (DocumentId::find(last.as_bytes()), Vec::new());
        for id in documents.iter().filter_map(|it| DocumentId::find(it)) {
            if previous.is_some_and(|it| is_equal_value(it.to_field(b""), id.to_field(b""))) {
                return self.reject_id(id);
            }
            ambiguous_ids.extend(self.has_equivalents(id).then_some(id));
            previous = Some(id);
        }
        self.last = previous.map(DocumentId::to_document).unwrap_or_default();
        self.check_on_server(&ambiguous_ids)
    }

    /// Whether only the server knows which other values equal `id`.
    fn has_equivalents(&self, id: DocumentId<'_>) -> bool {
        use ElementType::{Decimal128, Double, EmbeddedDocument, String, Symbol};
        matches!(id.kind, Decimal128 | Double | EmbeddedDocument | Symbol)
            || (id.kind == String && self.collection.options.contains("collation"))
    }

    fn check_on_server(&mut self, ids: &[DocumentId<'_>]) -> CommandResult<()> {
        let empty = RawDoc::default();
        for find in build_finds(&empty, &empty, ids, self.collection.is_clustered()) {
            let mut select = RawDoc::default();
            select.insert_doc("$match", &find.get_doc("filter").unwrap_or_default());
            let count = doc! { "$group": { "_id": "$_id", "count": { "$sum": 1 } } };
            let repeated = doc! { "$match": { "count": { "$gt": 1 } } };
            let concern = doc! { "level": "snapshot" };
            let mut command = RawDoc::from(
                doc! { "aggregate": self.name.collection(), "cursor": {}, "readConcern": concern },
            );
            command.insert_docs(
                "pipeline",
                &[
                    select,
                    count.into(),
                    repeated.into(),
                    doc! { "$limit": 1 }.into(),
                ],
            );
            let found = self
                .source
                .find_all(self.name.database(), command)?
                .pop()
                .unwrap_or_default();
            DocumentId::find(found.as_bytes()).map_or(Ok(()), |id| self.reject_id(id))?;
        }
        Ok(())
    }

    fn reject_id(&self, id: DocumentId<'_>) -> CommandResult<()> {
        Err(Side::Source.permanent_error(describe_duplicate_id(self.name.as_str(), id)))
    }
}
