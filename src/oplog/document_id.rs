//! A document's `_id`.

use std::hash::{Hash, Hasher};

use bson::spec::ElementType;
use bson::{Bson, Document, Utf8Lossy};

use super::raw_doc::RawDoc;
use crate::format::fields::{Field, Fields};

/// The bytes of an `_id`. Values that the server treats as equal, such as 1 and 1.0, differ here.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct DocumentId<'a> {
    pub kind: ElementType,
    pub value: &'a [u8],
}

impl Hash for DocumentId<'_> {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        hasher.write(self.value);
    }
}

impl<'a> DocumentId<'a> {
    pub fn find(document: &'a [u8]) -> Option<DocumentId<'a>> {
        let Field { kind, value, .. } = Fields::of(document).get(b"_id")?;
        Some(DocumentId { kind, value })
    }

    pub fn to_field(self, key: &'a [u8]) -> Field<'a> {
        let DocumentId { kind, value } = self;
        Field { kind, key, value }
    }

    /// The document `{_id: self}`.
    pub fn to_document(self) -> RawDoc {
        RawDoc::from_iter([self.to_field(b"_id")])
    }

    /// For messages: it replaces invalid UTF-8.
    pub fn to_bson(self) -> Option<Bson> {
        let document = Utf8Lossy::<Document>::try_from(&*self.to_document().into_buf());
        document.ok()?.0.remove("_id")
    }
}

/// The server moves `_id` to the front of every document that a client writes.
pub(crate) fn starts_with_id(document: &[u8]) -> bool {
    let first = Fields::of(document).next();
    first.is_some_and(|field| field.key == b"_id")
}

pub(crate) fn describe_duplicate_id(namespace: &str, id: DocumentId<'_>) -> String {
    format!(
        "several shards have a document of {namespace:?} with the _id {}, and the target can hold \
         only one: give each its own _id on the source",
        id.to_bson().unwrap_or_default()
    )
}
