//! The first stage: from an oplog entry to its change events.

use std::borrow::Cow;

use bson::Uuid;

use super::ddl::{Ddl, DdlKind};
use super::document_id::DocumentId;
use super::entry::SHARDS_KEY;
use super::event::{EventFlags, EventKind, SourceEvent};
use super::namespace::{SourceNamespace, VIEWS};
use super::position::{EntryId, Position};
use super::raw_doc::RawDoc;
use super::subject::{MAX_NESTED_APPLY_OPS, Subject};
use crate::format::document;
use crate::format::fields::Fields;

/// The fields of an entry, or of an operation inside one.
#[derive(Default)]
struct Operation<'a> {
    op: &'a [u8],
    ns: &'a [u8],
    o: &'a [u8],
    o2: &'a [u8],
    uuid: Option<Uuid>,
    is_from_migrate: bool,
    has_session: bool,
    is_merged: bool,
}

impl<'a> Operation<'a> {
    fn parse(bytes: &'a [u8]) -> Result<Operation<'a>, String> {
        let (mut operation, mut fields) = (Operation::default(), Fields::of(bytes));
        for field in fields.by_ref() {
            let invalid = || {
                format!(
                    "its field `{}` has the wrong type",
                    field.key.escape_ascii()
                )
            };
            match field.key {
                b"op" => operation.op = field.text().ok_or_else(invalid)?,
                b"ns" => operation.ns = field.text().ok_or_else(invalid)?,
                b"o" => operation.o = field.document().ok_or_else(invalid)?,
                b"o2" => operation.o2 = field.document().ok_or_else(invalid)?,
                b"ui" => operation.uuid = field.uuid(),
                b"fromMigrate" => operation.is_from_migrate = field.value == [1],
                b"lsid" => operation.has_session = true,
                key if key == SHARDS_KEY.as_bytes() => operation.is_merged = true,
                _ => {}
            }
        }
        if fields.rest() != [0] {
            return Err("its BSON is malformed".into());
        }
        if operation.op != b"n" && !document::has_envelope(operation.o) {
            return Err("its field `o` is missing or malformed".into());
        }
        Ok(operation)
    }
}

/// What an operation inherits from the `applyOps` commands around it.
#[derive(Clone, Copy, Default)]
struct Context {
    depth: usize,
    is_from_migrate: bool,
    /// Outside a transaction, an `applyOps` is a user's command or the server's batch of writes.
    is_outside_transaction: bool,
    /// Only a user's command has the generic argument `$db`.
    is_user_command: bool,
    is_merged: bool,
}

impl Context {
    fn derive_flags(self, kind: EventKind, operation: &Operation<'_>) -> EventFlags {
        let has_document_key = !operation.o2.is_empty();
        // The server's batched insert has a document key, and is never an upsert.
        let is_batched = kind == EventKind::Insert && has_document_key && !self.is_user_command;
        EventFlags {
            is_from_migrate: self.is_from_migrate || operation.is_from_migrate,
            is_idempotent: self.is_outside_transaction && !is_batched,
            has_document_key,
            is_merged: self.is_merged || operation.is_merged,
            is_stale: false,
        }
    }
}

/// Decodes entries into a reused buffer.
#[derive(Default)]
pub(crate) struct Decoder {
    events: Vec<SourceEvent>,
    /// Saves an allocation, since most operations repeat the previous `ns`.
    previous_namespace: Option<SourceNamespace>,
}

impl Decoder {
    /// Returns the events of the entry `bytes` in order, or why it is invalid.
    pub fn decode_entry(
        &mut self,
        bytes: &[u8],
        entry: EntryId,
    ) -> Result<&mut Vec<SourceEvent>, String> {
        self.events.clear();
        self.decode_operation(bytes, entry, Context::default())?;
        Ok(&mut self.events)
    }

    fn decode_operation(
        &mut self,
        bytes: &[u8],
        entry: EntryId,
        context: Context,
    ) -> Result<(), String> {
        let operation = Operation::parse(bytes)?;
        let write_kind = match operation.op {
            b"n" => return Ok(()),
            b"i" => Some(EventKind::Insert),
            b"u" => Some(EventKind::Update),
            b"d" => Some(EventKind::Delete),
            b"c" => None,
            op => return Err(format!("its op, \"{}\", is unknown", op.escape_ascii())),
        };
        let mut namespace = self.intern_namespace(operation.ns)?;
        let (mut body, mut new_namespace) = (Cow::Borrowed(operation.o), None);
        let kind = match write_kind {
            Some(kind) if namespace.collection() != VIEWS => kind,
            _ => match Subject::parse(bytes) {
                Subject::Outcome => return Ok(()),
                Subject::Operations(array) => {
                    return self.decode_apply_ops(&operation, array, entry, context);
                }
                subject => {
                    let ddl = Ddl::parse(bytes, &subject).ok_or("its command is malformed")?;
                    if ddl.kind == DdlKind::Check {
                        return Ok(());
                    }
                    namespace = ddl.namespace.into();
                    new_namespace = ddl.new_namespace.map(Into::into);
                    body = ddl.parse_arguments()?.into_buf().into_bytes().into();
                    EventKind::Ddl(ddl.kind)
                }
            },
        };
        let flags = context.derive_flags(kind, &operation);
        let mut query = &[][..];
        if kind == EventKind::Update {
            query = operation.o2;
            if flags.is_idempotent {
                body = add_id_to_replacement(operation.o, query);
            }
        }
        self.events.push(SourceEvent {
            kind,
            namespace,
            new_namespace,
            bytes: [&body, query].concat().into(),
            body_len: body.len(),
            source_uuid: operation.uuid,
            flags,
            entry,
            position: Position::default(),
        });
        Ok(())
    }

    fn decode_apply_ops(
        &mut self,
        command: &Operation<'_>,
        array: &[u8],
        entry: EntryId,
        outer: Context,
    ) -> Result<(), String> {
        if outer.depth >= MAX_NESTED_APPLY_OPS {
            return Err("it nests applyOps too deeply".into());
        }
        let context = Context {
            depth: outer.depth + 1,
            is_from_migrate: outer.is_from_migrate || command.is_from_migrate,
            is_outside_transaction: !command.has_session,
            is_user_command: outer.depth > 0 || Fields::of(command.o).get(b"$db").is_some(),
            is_merged: outer.is_merged || command.is_merged,
        };
        let (mut elements, malformed) = (Fields::of(array), "its applyOps array is malformed");
        for element in elements.by_ref() {
            self.decode_operation(element.document().ok_or(malformed)?, entry, context)?;
        }
        if elements.rest() != [0] {
            return Err(malformed.into());
        }
        Ok(())
    }

    fn intern_namespace(&mut self, ns: &[u8]) -> Result<SourceNamespace, String> {
        if let Some(previous) = &self.previous_namespace
            && previous.as_str().as_bytes() == ns
        {
            return Ok(previous.clone());
        }
        match str::from_utf8(ns).ok().and_then(SourceNamespace::parse) {
            Some(parsed) if !parsed.database().is_empty() => {
                Ok(self.previous_namespace.insert(parsed).clone())
            }
            _ => Err("its `ns` is not a collection's name".into()),
        }
    }
}

/// Before MongoDB 6.0, a replacement in a user's `applyOps` may omit the `_id` of `query`.
fn add_id_to_replacement<'a>(update: &'a [u8], query: &[u8]) -> Cow<'a, [u8]> {
    let is_complete = Fields::of(update).any(|it| it.key == b"_id" || it.key.starts_with(b"$"));
    let Some(id) = DocumentId::find(query).filter(|_| !is_complete) else {
        return update.into();
    };
    let fields = [id.to_field(b"_id")].into_iter().chain(Fields::of(update));
    RawDoc::from_iter(fields).into_buf().into_bytes().into()
}
