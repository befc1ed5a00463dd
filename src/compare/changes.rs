//! Finding the changes to selected namespaces in oplog entries.

use bson::{Timestamp, doc};

use crate::format::fields::{self, Fields};
use crate::mongo::error::CommandResult;
use crate::mongo::session::Session;
use crate::oplog::NamespaceFilter;
use crate::oplog::ddl::{Ddl, DdlKind};
use crate::oplog::document_id::DocumentId;
use crate::oplog::merge::selection::is_data_move;
use crate::oplog::namespace::{Namespace, NamespaceRef, OnSource};
use crate::oplog::subject::{Subject, get_body, get_text, iterate_operations};

/// One operation that changes a selected collection, view or database.
pub(crate) struct Change<'a> {
    /// `None` for the outcome of a prepared transaction, which names none.
    pub namespace: Option<NamespaceRef<'a>>,
    /// The document, if it is a delete.
    pub deleted_id: Option<DocumentId<'a>>,
    /// Whether it changes only the options or the indexes of a collection.
    pub is_definition_change: bool,
    /// A retryable write or a transaction, which a TTL's delete never is.
    has_session: bool,
}

impl Change<'_> {
    /// Whether it is a delete that a TTL could have made.
    pub fn may_be_expiry(&self) -> bool {
        self.deleted_id.is_some() && !self.has_session
    }

    pub fn describe(&self) -> String {
        match self.namespace.map(Namespace::<OnSource>::from) {
            Some(name) => format!("it changed {name:?}"),
            None => "it ended a transaction".into(),
        }
    }
}

pub(crate) fn find_changes<'a>(entry: &'a [u8], filter: &NamespaceFilter) -> Vec<Change<'a>> {
    let (mut changes, has_session) = (Vec::new(), Fields::of(entry).get(b"lsid").is_some());
    for (operation, subject) in iterate_operations(entry) {
        let (op, ddl) = (get_text(operation, b"op"), Ddl::parse(operation, &subject));
        let is_no_op = op == Some(b"n") || ddl.as_ref().is_some_and(|it| it.kind == DdlKind::Check);
        let namespace = match subject {
            Subject::Outcome => None,
            _ if is_data_move(entry, operation, &subject) => continue,
            _ if is_no_op || !filter.matches_subject(&subject) => continue,
            Subject::One(it) | Subject::View(it, _) | Subject::Rename(_, it)
                if !it.is_internal() =>
            {
                Some(it)
            }
            _ => continue,
        };
        let is_delete = op == Some(b"d") && ddl.is_none();
        changes.push(Change {
            namespace,
            deleted_id: DocumentId::find(get_body(operation)).filter(|_| is_delete),
            is_definition_change: ddl.is_some_and(|it| it.kind.is_definition_change()),
            has_session,
        });
    }
    changes
}

/// Calls `visit` with each change in the server's oplog after `start`, until it returns `false`.
/// Returns whether the oplog still reaches back to `start`.
pub(crate) fn scan_oplog(
    session: &mut Session,
    filter: &NamespaceFilter,
    start: Timestamp,
    mut visit: impl FnMut(Timestamp, &Change<'_>) -> bool,
) -> CommandResult<bool> {
    let find = doc! { "find": "oplog.rs", "filter": { "ts": { "$gt": start } } };
    session.visit_documents("local", find, |entry| {
        let (ts, changes) = (
            fields::ts(entry).unwrap_or(start),
            find_changes(entry, filter),
        );
        changes.iter().all(|change| visit(ts, change))
    })?;
    let oldest = session.find_all("local", doc! { "find": "oplog.rs", "limit": 1 })?;
    Ok(oldest.first().and_then(|it| fields::ts(it.as_bytes())) <= Some(start))
}
