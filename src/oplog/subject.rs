//! The namespaces that an operation changes.

use super::namespace::{NamespaceRef, VIEWS};
use crate::format::fields::{Field, Fields};

/// A nested `applyOps` takes three BSON levels, and MongoDB allows 200.
pub(super) const MAX_NESTED_APPLY_OPS: usize = 66;

/// What one operation changes.
pub(crate) enum Subject<'a> {
    /// A no-op, or a document that is no oplog entry.
    Nothing,
    One(NamespaceRef<'a>),
    /// A view, and the collection that holds its definition.
    View(NamespaceRef<'a>, NamespaceRef<'a>),
    Rename(NamespaceRef<'a>, NamespaceRef<'a>),
    /// The array of an `applyOps`.
    Operations(&'a [u8]),
    /// The commit or abort of a prepared transaction.
    Outcome,
}

impl<'a> Subject<'a> {
    pub fn parse(operation: &'a [u8]) -> Subject<'a> {
        let namespace = Fields::of(operation).get(b"ns").and_then(parse_namespace);
        let Some(namespace) = namespace.filter(|parsed| !parsed.database.is_empty()) else {
            return Subject::Nothing;
        };
        if namespace.collection == Some(b"$cmd") {
            return Subject::parse_command(get_body(operation), namespace.database);
        }
        if namespace.collection == Some(VIEWS.as_bytes()) {
            // An update has the `_id` in `o2`.
            for field in Fields::of(operation).filter(|field| matches!(field.key, b"o" | b"o2")) {
                if let Some(view) = field.document().and_then(|part| get_text(part, b"_id")) {
                    return Subject::View(NamespaceRef::parse(view), namespace);
                }
            }
        }
        Subject::One(namespace)
    }

    fn parse_command(command: &'a [u8], database: &'a [u8]) -> Subject<'a> {
        let Some(name) = Fields::of(command).next() else {
            return Subject::Nothing;
        };
        let collection = match (name.key, name.text()) {
            (b"applyOps", _) => return Subject::Operations(name.value),
            (b"commitTransaction" | b"abortTransaction", _) => return Subject::Outcome,
            (b"renameCollection", Some(from)) => {
                let to = get_text(command, b"to").unwrap_or(from);
                return Subject::Rename(NamespaceRef::parse(from), NamespaceRef::parse(to));
            }
            // This drops every view of the database.
            (b"drop", Some(collection)) if collection == VIEWS.as_bytes() => None,
            (_, collection) => collection,
        };
        Subject::One(NamespaceRef {
            database,
            collection,
        })
    }
}

/// `ns` is a string in an oplog entry, and `{db, coll}` in a change stream event.
fn parse_namespace(ns: Field<'_>) -> Option<NamespaceRef<'_>> {
    let Some(parts) = ns.document() else {
        return ns.text().map(NamespaceRef::parse);
    };
    Some(NamespaceRef {
        database: get_text(parts, b"db")?,
        collection: get_text(parts, b"coll"),
    })
}

/// Each operation of `entry` in order, with every `applyOps` flattened.
pub(crate) fn iterate_operations(entry: &[u8]) -> impl Iterator<Item = (&[u8], Subject<'_>)> {
    // An explicit stack, because `applyOps` can nest to any depth.
    let (mut first, mut stack) = (Some(entry), Vec::new());
    std::iter::from_fn(move || {
        loop {
            let operation = first.take().or_else(|| stack.pop())?;
            match Subject::parse(operation) {
                Subject::Operations(inner) => {
                    let start = stack.len();
                    stack.extend(Fields::of(inner).filter_map(|field| field.document()));
                    stack[start..].reverse();
                }
                subject => return Some((operation, subject)),
            }
        }
    })
}

/// The field `o` of `operation`, or no bytes.
pub(crate) fn get_body(operation: &[u8]) -> &[u8] {
    let body = Fields::of(operation).get(b"o");
    body.and_then(|body| body.document()).unwrap_or_default()
}

pub(crate) fn get_text<'a>(document: &'a [u8], key: &[u8]) -> Option<&'a [u8]> {
    Fields::of(document).get(key)?.text()
}
