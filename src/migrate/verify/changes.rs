//! What an entry of the source, or an event of the target, may have changed.
//!
//! It does not use the replay's decoder, whose faults would otherwise hide their own effects.

use crate::oplog::ddl::{Ddl, DdlKind};
use crate::oplog::document_id::DocumentId;
use crate::oplog::namespace::{NamespaceRef, VIEWS};
use crate::oplog::raw_doc::find_field;
use crate::oplog::subject::{Subject, get_text, iterate_operations};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(in crate::migrate) enum Change<'a> {
    Document(DocumentId<'a>),
    /// Options, indexes or a view's pipeline.
    Definition,
    /// Anything, as after a drop or a rename.
    Collection,
}

/// Calls `visit` with each change of an oplog entry. A namespace can be a whole database.
pub(in crate::migrate) fn visit_entry<'a>(
    entry: &'a [u8],
    mut visit: impl FnMut(NamespaceRef<'a>, Change<'a>),
) {
    use DdlKind::{Check, Create, Drop, DropDatabase, Rename, Unknown};
    for (operation, subject) in iterate_operations(entry) {
        if let Some(ddl) = Ddl::parse(operation, &subject) {
            let change = match ddl.kind {
                Check => continue,
                Create | Drop | DropDatabase | Rename | Unknown => Change::Collection,
                _ => Change::Definition,
            };
            visit(ddl.namespace, change);
            ddl.new_namespace.inspect(|&it| visit(it, change));
        } else if let Subject::One(namespace) = subject {
            let id_path = match get_text(operation, b"op") {
                Some(b"i" | b"d") => "o._id",
                Some(b"u") => "o2._id",
                _ => continue,
            };
            visit(namespace, find_document_change(operation, id_path));
        }
    }
}

/// Like [`visit_entry`], for an event of a change stream.
pub(super) fn visit_event<'a>(
    event: &'a [u8],
    mut visit: impl FnMut(NamespaceRef<'a>, Change<'a>),
) {
    let change = match get_text(event, b"operationType").unwrap_or_default() {
        b"insert" | b"update" | b"replace" | b"delete" => {
            find_document_change(event, "documentKey._id")
        }
        b"create" | b"drop" | b"dropDatabase" | b"rename" => Change::Collection,
        _ => Change::Definition,
    };
    for parts in ["ns", "to"].map(|key| find_field(event, key)?.document()) {
        let Some(database) = parts.and_then(|it| get_text(it, b"db")) else {
            continue;
        };
        let collection = parts.and_then(|it| get_text(it, b"coll"));
        if collection == Some(VIEWS.as_bytes()) {
            visit(NamespaceRef::parse(database), Change::Definition);
        } else {
            visit(
                NamespaceRef {
                    database,
                    collection,
                },
                change,
            );
        }
    }
}

fn find_document_change<'a>(document: &'a [u8], id_path: &str) -> Change<'a> {
    match find_field(document, id_path) {
        Some(field) => Change::Document(DocumentId {
            kind: field.kind,
            value: field.value,
        }),
        None => Change::Collection,
    }
}

#[cfg(test)]
mod tests {
    use bson::{Document, doc};

    use super::*;
    use crate::oplog::namespace::SourceNamespace;

    fn describe(namespace: NamespaceRef<'_>, change: Change<'_>) -> String {
        let name = SourceNamespace::from(namespace);
        match change {
            Change::Document(id) => format!("{} {}", name.as_str(), id.to_bson().unwrap()),
            other => format!("{} {other:?}", name.as_str()),
        }
    }

    fn list_entry_changes(entry: Document) -> Vec<String> {
        let (bytes, mut changes) = (entry.to_vec().unwrap(), Vec::new());
        visit_entry(&bytes, |name, change| changes.push(describe(name, change)));
        changes
    }

    #[test]
    fn every_operation_of_a_transaction_is_a_change() {
        let operations = [
            doc! { "op": "c", "ns": "a.$cmd", "o": { "create": "b" } },
            doc! { "op": "i", "ns": "a.b", "o": { "_id": 1 } },
            doc! { "op": "u", "ns": "a.b", "o": { "$v": 2, "diff": {} }, "o2": { "_id": 2 } },
            doc! { "op": "n", "ns": "a.b", "o": { "_id": 3 } },
            doc! { "op": "d", "ns": "a.c", "o": { "_id": 4 } },
            doc! { "op": "i", "ns": "a.d", "o": { "noId": 5 } },
        ];
        let entry = doc! { "op": "c", "ns": "admin.$cmd", "o": { "applyOps": &operations[..] } };
        let expected = [
            "a.b Collection",
            "a.b 1",
            "a.b 2",
            "a.c 4",
            "a.d Collection",
        ];
        assert_eq!(list_entry_changes(entry), expected);
    }

    #[test]
    fn a_command_changes_each_namespace_that_it_names() {
        let list = |command| list_entry_changes(doc! { "op": "c", "ns": "a.$cmd", "o": command });
        let rename = doc! { "renameCollection": "a.b", "to": "a.c" };
        assert_eq!(list(rename), ["a.b Collection", "a.c Collection"]);
        assert_eq!(list(doc! { "emptycapped": "b" }), ["a.b Collection"]);
        assert_eq!(list(doc! { "dropIndexes": "b" }), ["a.b Definition"]);
        assert_eq!(list(doc! { "drop": "system.views" }), ["a Definition"]);
    }
}
