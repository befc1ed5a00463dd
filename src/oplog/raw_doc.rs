//! An owned BSON document for definitions, commands and replies.
//!
//! A validator, pipeline or partial filter can repeat a key or contain invalid UTF-8, which
//! `bson::Document` cannot represent. So only top-level fields are edited, and values keep their bytes.

use bson::spec::ElementType;
use bson::{Bson, Document, RawDocumentBuf, doc};
use serde::{Deserialize, Serialize};

use crate::format::builder::Builder;
use crate::format::fields::{Field, Fields};

/// Getters take a dotted path, such as `info.uuid`. Setters take a top-level key.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(transparent)]
pub(crate) struct RawDoc(RawDocumentBuf);

impl RawDoc {
    /// Returns `None` if a top-level field is malformed.
    pub fn parse(bytes: &[u8]) -> Option<RawDoc> {
        let mut fields = Fields::of(bytes);
        let document = RawDoc::from_iter(fields.by_ref());
        (fields.rest() == [0]).then_some(document)
    }

    pub fn serialize_from(value: &impl Serialize) -> RawDoc {
        RawDoc(bson::serialize_to_raw_document_buf(value).expect("stored integers are below 2^63"))
    }

    pub fn as_bytes(&self) -> &[u8] {
        self.0.as_bytes()
    }

    pub fn into_buf(self) -> RawDocumentBuf {
        self.0
    }

    /// A builder that starts with these fields, and has capacity for `additional` more bytes.
    pub fn to_builder(&self, additional: usize) -> Builder {
        let mut builder = Builder::with_capacity(self.as_bytes().len() + additional);
        self.fields().for_each(|field| builder.field(field));
        builder
    }

    pub fn fields(&self) -> Fields<'_> {
        Fields::of(self.as_bytes())
    }

    pub fn is_empty(&self) -> bool {
        self.fields().next().is_none()
    }

    pub fn get(&self, path: &str) -> Option<Field<'_>> {
        find_field(self.as_bytes(), path)
    }

    pub fn contains(&self, path: &str) -> bool {
        self.get(path).is_some()
    }

    pub fn get_str(&self, path: &str) -> Option<&str> {
        str::from_utf8(self.get(path)?.text()?).ok()
    }

    pub fn get_doc(&self, path: &str) -> Option<RawDoc> {
        RawDoc::parse(self.get(path)?.document()?)
    }

    /// The elements of an array of documents.
    pub fn get_docs(&self, path: &str) -> Option<Vec<RawDoc>> {
        let array = self.get(path).filter(|it| it.kind == ElementType::Array)?;
        let parse = |element: Field<'_>| RawDoc::parse(element.document()?);
        RawDoc::parse(array.value)?.fields().map(parse).collect()
    }

    pub fn get_number(&self, path: &str) -> Option<f64> {
        to_number(self.get(path)?)
    }

    /// Decodes a value that contains no definition.
    pub fn get_bson(&self, path: &str) -> Option<Bson> {
        let single = RawDoc::from_iter(self.get(path));
        Some(Document::try_from(single.0).ok()?.into_iter().next()?.1)
    }

    /// Whether the value is `true` or a number other than 0, as the server reads an option.
    pub fn is_true(&self, path: &str) -> bool {
        match self.get(path) {
            Some(field) if field.kind == ElementType::Boolean => field.value != [0],
            field => field.and_then(to_number).is_some_and(|it| it != 0.0),
        }
    }

    /// Replaces the field that has the same key, or else appends `new`.
    pub fn insert_field(&mut self, new: Field<'_>) {
        let appended = self.fields().get(new.key).is_none().then_some(new);
        let replace = |old: Field<'_>| old.key == new.key;
        let fields = self
            .fields()
            .map(|old| if replace(old) { new } else { old });
        *self = fields.chain(appended).collect();
    }

    pub fn insert(&mut self, key: &str, value: impl Into<Bson>) {
        self.extend(&doc! { key: value.into() }.into());
    }

    pub fn insert_doc(&mut self, key: &str, value: &RawDoc) {
        self.insert_field(to_document_field(key, value.as_bytes()));
    }

    pub fn insert_docs(&mut self, key: &str, values: &[RawDoc]) {
        let mut builder = Builder::with_capacity(0);
        builder.open(ElementType::Array, key.as_bytes());
        for (index, value) in values.iter().enumerate() {
            builder.element(index, ElementType::EmbeddedDocument, value.as_bytes());
        }
        builder.close();
        self.extend(&builder.into());
    }

    pub fn extend(&mut self, other: &RawDoc) {
        other.fields().for_each(|field| self.insert_field(field));
    }

    /// A copy with the fields of `other` appended, whose keys must be new.
    pub fn concat(&self, other: &RawDoc) -> RawDoc {
        let mut builder = self.to_builder(other.as_bytes().len());
        other.fields().for_each(|field| builder.field(field));
        builder.into()
    }

    /// Returns whether `key` was present.
    pub fn remove(&mut self, key: &str) -> bool {
        let is_present = self.contains(key);
        if is_present {
            let fields = self.fields().filter(|field| field.key != key.as_bytes());
            *self = fields.collect();
        }
        is_present
    }
}

impl<'a> FromIterator<Field<'a>> for RawDoc {
    fn from_iter<I: IntoIterator<Item = Field<'a>>>(fields: I) -> RawDoc {
        let mut builder = Builder::with_capacity(128);
        fields.into_iter().for_each(|field| builder.field(field));
        builder.into()
    }
}

impl From<Builder> for RawDoc {
    fn from(builder: Builder) -> RawDoc {
        RawDoc(RawDocumentBuf::from_bytes(builder.finish()).expect("the envelope is valid"))
    }
}

impl From<RawDocumentBuf> for RawDoc {
    fn from(document: RawDocumentBuf) -> RawDoc {
        RawDoc(document)
    }
}

impl From<Document> for RawDoc {
    fn from(document: Document) -> RawDoc {
        RawDoc(RawDocumentBuf::try_from(&document).expect("no key contains a null byte"))
    }
}

/// The field of `document` at the dotted `path`.
pub(crate) fn find_field<'a>(document: &'a [u8], path: &str) -> Option<Field<'a>> {
    match path.split_once('.') {
        Some((key, rest)) => find_field(find_field(document, key)?.document()?, rest),
        None => Fields::of(document).get(path.as_bytes()),
    }
}

pub(crate) fn to_document_field<'a>(key: &'a str, value: &'a [u8]) -> Field<'a> {
    let (kind, key) = (ElementType::EmbeddedDocument, key.as_bytes());
    Field { kind, key, value }
}

/// Servers store sizes and settings in any numeric type.
pub(crate) fn to_number(field: Field<'_>) -> Option<f64> {
    match field.kind {
        ElementType::Int32 => field.int32().map(f64::from),
        ElementType::Int64 => field.int64().map(|number| number as f64),
        ElementType::Double => Some(f64::from_le_bytes(*field.value.first_chunk()?)),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use bson::rawdoc;

    use super::*;

    #[test]
    fn a_repeated_key_survives_editing_and_storage() {
        let filter = rawdoc! { "a": { "$gte": 3 }, "a": { "$lt": 6 }, "b": { "$oid": "x" } };
        let original = rawdoc! { "v": 2, "filter": filter.clone(), "name": "old" };
        let mut index = RawDoc::parse(original.as_bytes()).unwrap();
        index.remove("v");
        index.insert("name", "new");

        #[derive(Serialize, Deserialize)]
        struct Stored {
            indexes: Vec<RawDoc>,
        }
        let indexes = vec![index];
        let document = RawDoc::serialize_from(&Stored { indexes });
        let stored: Stored = bson::deserialize_from_slice(document.as_bytes()).unwrap();
        let expected = rawdoc! { "filter": filter, "name": "new" };
        assert_eq!(stored.indexes[0].as_bytes(), expected.as_bytes());
    }

    #[test]
    fn a_malformed_field_is_rejected() {
        let mut bytes = rawdoc! { "a": 1, "b": 2 }.into_bytes();
        bytes[11] = 0x7e;
        assert_eq!(RawDoc::parse(&bytes), None);
    }

    #[test]
    fn a_path_descends_only_into_documents() {
        let document = RawDoc::from(doc! { "a": { "b": { "c": 7i64 } }, "list": [{ "c": 1 }] });
        assert_eq!(document.get_number("a.b.c"), Some(7.0));
        assert_eq!(document.get_bson("a.b.c"), Some(Bson::Int64(7)));
        assert!(!document.contains("a.c") && !document.contains("list.0.c"));
    }
}
