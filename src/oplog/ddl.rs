//! The DDL parser: which definition an operation changes, and how.

use bson::Uuid;

use super::namespace::{NamespaceRef, VIEWS};
use super::raw_doc::RawDoc;
use super::subject::{Subject, get_body, get_text, iterate_operations};
use crate::format::fields::{Field, Fields};

/// The name of the command of [`DdlKind::Relocate`].
pub(crate) const RELOCATE_COMMAND: &str = "relocate";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum DdlKind {
    Create,
    /// `collMod`.
    Modify,
    Rename,
    Drop,
    DropAllViews,
    DropDatabase,
    CreateIndex,
    StartIndexBuild,
    CommitIndexBuild,
    AbortIndexBuild,
    DropIndex,
    CreateView,
    ModifyView,
    DropView,
    /// Only in a merged oplog: a collection's copy on some shard was dropped or replaced.
    Relocate,
    /// `dbCheck`, which changes nothing.
    Check,
    Unknown,
}

impl DdlKind {
    fn parse_command(command: &[u8]) -> Option<DdlKind> {
        let name = Fields::of(command).next()?;
        Some(match name.key {
            b"create" => DdlKind::Create,
            b"collMod" => DdlKind::Modify,
            b"renameCollection" => DdlKind::Rename,
            b"drop" if name.text() == Some(VIEWS.as_bytes()) => DdlKind::DropAllViews,
            b"drop" => DdlKind::Drop,
            b"dropDatabase" => DdlKind::DropDatabase,
            b"createIndexes" => DdlKind::CreateIndex,
            b"startIndexBuild" => DdlKind::StartIndexBuild,
            b"commitIndexBuild" => DdlKind::CommitIndexBuild,
            b"abortIndexBuild" => DdlKind::AbortIndexBuild,
            b"dropIndexes" | b"deleteIndexes" => DdlKind::DropIndex,
            b"dbCheck" => DdlKind::Check,
            key if key == RELOCATE_COMMAND.as_bytes() => DdlKind::Relocate,
            _ => DdlKind::Unknown,
        })
    }

    /// Whether it changes only the options or the indexes of a collection.
    pub fn is_definition_change(self) -> bool {
        matches!(
            self,
            Self::Modify
                | Self::CreateIndex
                | Self::StartIndexBuild
                | Self::CommitIndexBuild
                | Self::AbortIndexBuild
                | Self::DropIndex
        )
    }

    /// Whether the oplog records it as a write to `system.views`.
    pub fn is_view_write(self) -> bool {
        matches!(self, Self::CreateView | Self::ModifyView | Self::DropView)
    }
}

/// A command, or a write to `system.views`.
pub(crate) struct Ddl<'a> {
    pub kind: DdlKind,
    /// The collection, view or database. It is `system.views` if a write names no valid view.
    pub namespace: NamespaceRef<'a>,
    /// The destination of a rename.
    pub new_namespace: Option<NamespaceRef<'a>>,
    operation: &'a [u8],
}

impl<'a> Ddl<'a> {
    /// Returns `None` if `operation`, whose subject is `subject`, is no DDL.
    pub fn parse(operation: &'a [u8], subject: &Subject<'a>) -> Option<Ddl<'a>> {
        let (namespace, new_namespace) = match *subject {
            Subject::View(view, views)
                if view.database != views.database || view.collection.is_none() =>
            {
                (views, None)
            }
            Subject::One(namespace) | Subject::View(namespace, _) => (namespace, None),
            Subject::Rename(from, to) => (from, Some(to)),
            _ => return None,
        };
        let is_view =
            matches!(subject, Subject::View(..)) || namespace.collection == Some(VIEWS.as_bytes());
        let kind = match get_text(operation, b"op")? {
            b"c" => match DdlKind::parse_command(get_body(operation))? {
                // The server logs only `dbCheck` under a collection's own namespace.
                kind if kind == DdlKind::Check
                    || get_text(operation, b"ns")?.ends_with(b".$cmd") =>
                {
                    kind
                }
                _ => DdlKind::Unknown,
            },
            b"i" if is_view => DdlKind::CreateView,
            b"u" if is_view => DdlKind::ModifyView,
            b"d" if is_view => DdlKind::DropView,
            _ => return None,
        };
        Some(Ddl {
            kind,
            namespace,
            new_namespace,
            operation,
        })
    }

    /// The UUID of the collection on the source.
    pub fn get_uuid(&self) -> Option<Uuid> {
        Fields::of(self.operation).get(b"ui")?.uuid()
    }

    /// The options, index specification or view definition. An unknown command keeps its name.
    pub fn parse_arguments(&self) -> Result<RawDoc, String> {
        let malformed = |field| format!("its field `{field}` is malformed");
        let mut arguments =
            RawDoc::parse(get_body(self.operation)).ok_or_else(|| malformed("o"))?;
        if self.kind.is_view_write() {
            arguments.remove("_id");
        } else if self.kind != DdlKind::Unknown {
            arguments = arguments.fields().skip(1).collect();
        }
        // `collMod` logs its newer options in `o2`, which older secondaries ignore.
        if let Some(o2) = Fields::of(self.operation).get(b"o2")
            && let Some(newer) = Fields::of(o2.value).get(b"backwardsIncompatibleCollModParameters")
        {
            arguments.extend(&RawDoc::parse(newer.value).ok_or_else(|| malformed("o2"))?);
        }
        // Only `o2` tells a shard's outdated index from a later one of the same name.
        if self.kind == DdlKind::DropIndex
            && let Some(spec) = Fields::of(self.operation).get(b"o2")
        {
            arguments.insert_field(Field {
                key: b"spec",
                ..spec
            });
        }
        Ok(arguments)
    }
}

/// Each DDL operation of `entry` that changes something, in order.
pub(crate) fn iterate_ddl(entry: &[u8]) -> impl Iterator<Item = Ddl<'_>> {
    iterate_operations(entry)
        .filter_map(|(operation, subject)| Ddl::parse(operation, &subject))
        .filter(|ddl| ddl.kind != DdlKind::Check)
}

/// Whether `entry` creates, changes, renames or drops a database, collection, view or index.
pub(crate) fn is_ddl(entry: &[u8]) -> bool {
    iterate_ddl(entry).next().is_some()
}
