//! Separating users' operations from those with which a cluster moves data between its shards.

use std::borrow::Cow;

use bson::{Uuid, doc};

use crate::format::fields::Fields;
use crate::oplog::ddl::{Ddl, DdlKind, RELOCATE_COMMAND};
use crate::oplog::namespace::{NamespaceRef, SourceNamespace};
use crate::oplog::raw_doc::{RawDoc, find_field};
use crate::oplog::subject::{MAX_NESTED_APPLY_OPS, Subject, get_text};

/// The argument of a `relocate` command whose `ui` is the collection's new UUID. Without it, `ui`
/// is that of a copy which one shard has dropped.
pub(crate) const RESHARDED_KEY: &str = "resharded";

const RESHARDING_PREFIXES: [&[u8]; 2] = [b"system.resharding.", b"system.buckets.resharding."];

/// Whether it is the temporary collection into which a resharding copies documents.
pub(crate) fn is_resharding_collection(name: NamespaceRef<'_>) -> bool {
    let collection = name.collection.unwrap_or_default();
    RESHARDING_PREFIXES
        .iter()
        .any(|it| collection.starts_with(it))
}

fn is_marked(operation: &[u8]) -> bool {
    Fields::of(operation)
        .get(b"fromMigrate")
        .is_some_and(|it| it.value == [1])
}

/// Whether `operation`, which is `entry` or a part of it, only moves data between shards.
pub(crate) fn is_data_move(entry: &[u8], operation: &[u8], subject: &Subject<'_>) -> bool {
    is_marked(entry)
        || is_marked(operation)
        || matches!(*subject, Subject::One(name) if is_resharding_collection(name))
}

/// The new shard key, if `operation` is the no-op of `shardCollection` or `refineCollectionShardKey`.
pub(crate) fn find_shard_key(operation: &[u8]) -> Option<RawDoc> {
    let details = find_field(operation, "o2")?.document()?;
    let name = Fields::of(details).next()?.key;
    if !matches!(name, b"shardCollection" | b"refineCollectionShardKey")
        || get_text(operation, b"op") != Some(b"n")
    {
        return None;
    }
    RawDoc::parse(find_field(details, "shardKey")?.document()?)
}

/// Appends each operation of `entry` that belongs in the merged oplog to `output`, with every
/// `applyOps` flattened.
pub(super) fn select_operations(entry: &[u8], output: &mut Vec<u8>) -> Result<(), String> {
    select_nested(entry, false, 0, output)
}

fn select_nested(
    operation: &[u8],
    is_parent_marked: bool,
    depth: usize,
    output: &mut Vec<u8>,
) -> Result<(), String> {
    let (mut op, mut ns, mut is_marked) = (None, None, is_parent_marked);
    let mut fields = Fields::of(operation);
    for field in fields.by_ref() {
        match field.key {
            b"op" => op = field.text(),
            b"ns" => ns = field.text(),
            b"fromMigrate" => is_marked |= field.value == [1],
            _ => {}
        }
    }
    let (Some(op), Some(name), [0]) = (op, ns.map(NamespaceRef::parse), fields.rest()) else {
        return Err("it is malformed, or lacks the field `op` or `ns`".into());
    };
    if op == b"n"
        && let Some(relocation) = convert_resharding_notice(operation, name)
    {
        output.extend_from_slice(&relocation);
        return Ok(());
    }
    if op != b"c" {
        // `convertToCapped` marks its inserts too, and no other entry has those documents.
        let is_selected = is_user_namespace(name)
            && (!is_marked || (op == b"i" && is_conversion_output(name)))
            && (op != b"n" || find_shard_key(operation).is_some());
        if is_selected {
            output.extend_from_slice(operation);
        }
        return Ok(());
    }
    match Subject::parse(operation) {
        Subject::Outcome => {}
        Subject::Operations(_) if depth >= MAX_NESTED_APPLY_OPS => {
            return Err("it nests applyOps too deeply".into());
        }
        Subject::Operations(array) => {
            let (mut elements, malformed) = (Fields::of(array), "its applyOps array is malformed");
            for element in elements.by_ref() {
                let inner = element.document().ok_or(malformed)?;
                select_nested(inner, is_marked, depth + 1, output)?;
            }
            (elements.rest() == [0]).ok_or(malformed)?;
        }
        subject => {
            let ddl = Ddl::parse(operation, &subject).ok_or("its command is malformed")?;
            let selected = select_ddl(operation, &ddl, is_marked);
            output.extend_from_slice(&selected.unwrap_or_default());
        }
    }
    Ok(())
}

fn select_ddl<'a>(operation: &'a [u8], ddl: &Ddl<'_>, is_marked: bool) -> Option<Cow<'a, [u8]>> {
    match (ddl.kind, ddl.new_namespace) {
        (DdlKind::Rename, Some(name)) if is_resharding_collection(ddl.namespace) => {
            is_user_namespace(name).then(|| {
                build_relocation(name, ddl.get_uuid(), doc! { RESHARDED_KEY: true }.into()).into()
            })
        }
        // Two shards can each convert their copy to a capped one, and log both creates unmarked.
        (DdlKind::Rename, Some(name))
            if is_user_namespace(name) && (!is_marked || is_conversion_output(ddl.namespace)) =>
        {
            Some(operation.into())
        }
        _ if !is_user_namespace(ddl.namespace) => None,
        (DdlKind::Drop | DdlKind::DropAllViews, _) if is_marked => {
            let collection = find_field(operation, "o.drop")?.text();
            let name = NamespaceRef {
                collection,
                ..ddl.namespace
            };
            Some(build_relocation(name, ddl.get_uuid(), RawDoc::default()).into())
        }
        (DdlKind::Check, _) => None,
        _ => (!is_marked).then_some(operation.into()),
    }
}

fn is_user_namespace(name: NamespaceRef<'_>) -> bool {
    !name.database.is_empty() && !name.is_internal() && !is_resharding_collection(name)
}

fn is_conversion_output(name: NamespaceRef<'_>) -> bool {
    let collection = name.collection.unwrap_or_default();
    collection.starts_with(b"tmp")
        && memchr::memmem::find(collection, b".convertToCapped.").is_some()
}

/// Only this no-op has the new shard key, for which the resharding may have built an index.
fn convert_resharding_notice(no_op: &[u8], name: NamespaceRef<'_>) -> Option<Vec<u8>> {
    find_field(no_op, "o2.reshardCollection").filter(|_| is_user_namespace(name))?;
    let mut arguments = RawDoc::from(doc! { RESHARDED_KEY: true });
    arguments.insert_field(find_field(no_op, "o2.shardKey")?);
    Some(build_relocation(
        name,
        find_field(no_op, "o2.reshardUUID")?.uuid(),
        arguments,
    ))
}

fn build_relocation(name: NamespaceRef<'_>, uuid: Option<Uuid>, arguments: RawDoc) -> Vec<u8> {
    let name = SourceNamespace::from(name);
    let command = RawDoc::from(doc! { RELOCATE_COMMAND: name.collection() }).concat(&arguments);
    let ns = format!("{}.$cmd", name.database());
    let mut operation = RawDoc::from(doc! { "op": "c", "ns": ns, "ui": uuid });
    operation.insert_doc("o", &command);
    operation.into_buf().into_bytes()
}
