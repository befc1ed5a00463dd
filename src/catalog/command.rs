//! A command for the target, and the form in which it is stored until it has run.

use bson::{Uuid, doc};

use crate::format::builder::Builder;
use crate::format::fields::Fields;
use crate::oplog::namespace::TargetNamespace;
use crate::oplog::raw_doc::{RawDoc, to_document_field};

/// The `required_uuid` of a view.
pub(crate) const NIL_UUID: Uuid = Uuid::from_bytes([0; 16]);

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Command {
    pub database: String,
    pub body: RawDoc,
    /// The error codes that mean that the command has already been applied.
    pub ignored_codes: Vec<i32>,
    /// The command is skipped if its collection has another UUID.
    pub(super) required_uuid: Option<Uuid>,
}

impl Command {
    pub fn new(database: &str, body: impl Into<RawDoc>) -> Command {
        Command {
            database: database.into(),
            body: body.into(),
            ignored_codes: Vec::new(),
            required_uuid: None,
        }
    }

    /// Makes the command idempotent.
    pub fn ignore_codes(mut self, codes: &[i32]) -> Command {
        self.ignored_codes.extend(codes);
        self
    }

    /// Protects a collection that another client has since created under the same name.
    pub fn require_uuid(mut self, uuid: Option<Uuid>) -> Command {
        self.required_uuid = uuid;
        self
    }

    /// The collection that it acts on. For a rename, that is the old name.
    pub fn get_namespace(&self) -> Option<TargetNamespace> {
        if let Some(from) = self.body.get_str("renameCollection") {
            return TargetNamespace::parse(from);
        }
        let collection = str::from_utf8(self.body.fields().next()?.text()?).ok()?;
        Some(TargetNamespace::new(&self.database, collection))
    }

    /// Encodes `commands` as one document, which may be larger than MongoDB can store.
    pub fn encode_all(commands: &[Command]) -> RawDoc {
        let mut encoded = Builder::with_capacity(0);
        for command in commands {
            let header = RawDoc::from(doc! {
                "database": &command.database,
                "done_codes": &command.ignored_codes,
                "uuid": command.required_uuid,
            });
            encoded.field(to_document_field("about", header.as_bytes()));
            encoded.field(to_document_field("command", command.body.as_bytes()));
        }
        encoded.into()
    }

    pub fn decode_all(bytes: &[u8]) -> Option<Vec<Command>> {
        let (mut fields, mut commands) = (Fields::of(bytes), Vec::new());
        while let Some(header) = fields.next() {
            let header = RawDoc::parse(header.document()?)?;
            let codes = Fields::of(header.get("done_codes")?.value);
            commands.push(Command {
                database: header.get_str("database")?.into(),
                body: RawDoc::parse(fields.next()?.document()?)?,
                ignored_codes: codes.map(|code| code.int32()).collect::<Option<_>>()?,
                required_uuid: header.get("uuid").and_then(|uuid| uuid.uuid()),
            });
        }
        (fields.rest() == [0]).then_some(commands)
    }
}
