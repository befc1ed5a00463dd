//! The insert, update and delete commands for one collection.

use bson::spec::ElementType::{self, Array, EmbeddedDocument};
use bson::{Document, doc};

use crate::catalog::command::Command;
use crate::catalog::spec::Collection;
use crate::format::builder::Builder;
use crate::format::fields::{Field, Fields};
use crate::mongo::error::DUPLICATE_KEY;
use crate::mongo::query::{MAX_STATEMENTS, split_batches, write_id_equals, write_id_in};
use crate::oplog::document_id::DocumentId;
use crate::oplog::namespace::TargetNamespace;
use crate::oplog::raw_doc::{RawDoc, to_document_field};

/// The size of a duplicate-key error without its key, once the server truncates the messages.
const DUPLICATE_KEY_ERROR_LEN: usize = 300;
const STATEMENT_OVERHEAD: usize = 64;

/// A command, and the number of documents that it names.
pub(crate) type Write = (Command, usize);
/// A document's `_id`, and its replacement or modifiers.
pub(crate) type Update<'a> = (DocumentId<'a>, &'a [u8]);

pub(crate) struct Writer<'a> {
    pub namespace: &'a TargetNamespace,
    pub is_capped: bool,
    pub is_clustered: bool,
    bypasses_validation: bool,
}

impl<'a> Writer<'a> {
    pub fn new(namespace: &'a TargetNamespace, collection: &Collection) -> Writer<'a> {
        // The source accepted these documents, whatever its validator now says. Stored functions
        // have no validator, and the least roles may not bypass one there. That of buckets is the
        // server's own, which MongoDB 8.3 does not bypass. No document can violate a validator at
        // the level `constraint`, which cannot be bypassed either.
        let is_constraint = collection.options.get_str("validationLevel") == Some("constraint");
        let is_special = namespace.is_stored_functions() || namespace.is_buckets();
        Writer {
            namespace,
            is_capped: collection.is_capped(),
            is_clustered: collection.is_clustered(),
            bypasses_validation: !is_special && !is_constraint,
        }
    }

    /// Whether its writes can be part of a transaction.
    pub fn is_transactional(&self) -> bool {
        !self.is_capped && !self.namespace.is_system()
    }

    pub fn build_deletes(&self, ids: &[DocumentId<'_>]) -> impl Iterator<Item = Write> {
        let batches = split_batches(ids, MAX_STATEMENTS, |id| {
            id.value.len() + STATEMENT_OVERHEAD
        });
        batches.map(|ids| {
            let head = RawDoc::from(self.build_head("delete"));
            let mut command = head.to_builder(512);
            command.open(Array, b"deletes");
            // On a clustered collection, `$in` scans everything between its extreme values.
            let ids_per_statement = if self.is_clustered { 1 } else { ids.len() };
            for (index, ids) in ids.chunks(ids_per_statement).enumerate() {
                command.open_element(index, EmbeddedDocument);
                command.open(EmbeddedDocument, b"q");
                match ids {
                    [id] => write_id_equals(*id, &mut command),
                    _ => write_id_in(ids, &mut command),
                }
                command.close();
                command.field(to_field(ElementType::Int32, b"limit", &[0; 4]));
                command.close();
            }
            (self.finish_command(command), ids.len())
        })
    }

    pub fn build_updates(&self, updates: &[Update<'_>], is_upsert: bool) -> Vec<Write> {
        let get_size =
            |(id, update): &Update<'_>| id.value.len() + update.len() + STATEMENT_OVERHEAD;
        let mut writes = Vec::new();
        for updates in split_batches(updates, MAX_STATEMENTS, get_size) {
            let mut command = self.start_command("update", updates.iter().map(|it| it.1));
            command.open(Array, b"updates");
            for (index, &(id, update)) in updates.iter().enumerate() {
                command.open_element(index, EmbeddedDocument);
                command.open(EmbeddedDocument, b"q");
                write_id_equals(id, &mut command);
                command.close();
                command.field(to_document_field("u", update));
                if is_upsert {
                    command.field(to_field(ElementType::Boolean, b"upsert", &[1]));
                }
                command.close();
            }
            writes.push((self.finish_command(command), updates.len()));
        }
        writes
    }

    /// Outside a transaction, they skip the documents that exist, unless their order matters.
    pub fn build_inserts(
        &self,
        documents: &[&[u8]],
        is_in_transaction: bool,
    ) -> impl Iterator<Item = Write> {
        let skips_existing = !is_in_transaction && !self.is_capped;
        // The reply may hold a duplicate-key error for each document, and must fit too.
        let batches = split_batches(documents, MAX_STATEMENTS, |document| {
            let id_len = DocumentId::find(document).map_or(0, |id| id.value.len());
            document.len().max(DUPLICATE_KEY_ERROR_LEN + 4 * id_len) + 8
        });
        batches.map(move |documents| {
            let mut command = self.start_command("insert", documents.iter().copied());
            command.open(Array, b"documents");
            for (index, document) in documents.iter().enumerate() {
                command.element(index, EmbeddedDocument, document);
            }
            let codes: &[i32] = if skips_existing {
                &[DUPLICATE_KEY]
            } else {
                &[]
            };
            (
                self.finish_command(command).ignore_codes(codes),
                documents.len(),
            )
        })
    }

    /// An insert or a replacement substitutes the server's time for a top-level `Timestamp(0, 0)`,
    /// and only recent patch releases have an option against that. `$set` stores it on every version.
    pub fn build_timestamp_repairs<'b>(
        &self,
        documents: impl Iterator<Item = &'b [u8]>,
    ) -> Vec<Write> {
        let mut repairs = Vec::new();
        for document in documents {
            if find_empty_timestamps(document).next().is_some()
                && can_set_empty_timestamps(document)
                && let Some(id) = DocumentId::find(document)
            {
                let mut modifiers = RawDoc::default();
                modifiers.insert_doc("$set", &find_empty_timestamps(document).collect());
                repairs.push((id, modifiers));
            }
        }
        let updates = repairs
            .iter()
            .map(|(id, modifiers)| (*id, modifiers.as_bytes()));
        self.build_updates(&Vec::from_iter(updates), false)
    }

    /// Each statement of a command has its own `_id`, so only a capped collection needs their order.
    /// `mongos` sends ordered statements to the shards nearly one at a time.
    fn build_head(&self, name: &str) -> Document {
        doc! { name: self.namespace.collection(), "ordered": self.is_capped }
    }

    fn start_command<'b>(&self, name: &str, documents: impl Iterator<Item = &'b [u8]>) -> Builder {
        let (mut head, mut len) = (self.build_head(name), 512);
        if self.bypasses_validation {
            head.insert("bypassDocumentValidation", true);
        }
        for document in documents {
            len += document.len() + STATEMENT_OVERHEAD;
            if !can_set_empty_timestamps(document) {
                head.insert("bypassEmptyTsReplacement", true);
            }
        }
        RawDoc::from(head).to_builder(len)
    }

    /// Closes the array of statements.
    fn finish_command(&self, mut command: Builder) -> Command {
        command.close();
        Command::new(self.namespace.database(), command)
    }
}

fn to_field<'a>(kind: ElementType, key: &'a [u8], value: &'a [u8]) -> Field<'a> {
    Field { kind, key, value }
}

/// Whether `key` can be part of a dotted path in an update.
pub(crate) fn is_path_component(key: &[u8]) -> bool {
    !key.is_empty() && !key.starts_with(b"$") && !key.contains(&b'.')
}

fn find_empty_timestamps(document: &[u8]) -> impl Iterator<Item = Field<'_>> {
    Fields::of(document).filter(|field| {
        field.kind == ElementType::Timestamp && field.value == [0; 8] && field.key != b"_id"
    })
}

/// Whether a path can name each top-level `Timestamp(0, 0)`.
fn can_set_empty_timestamps(document: &[u8]) -> bool {
    let is_unique = |key| Fields::of(document).filter(|it| it.key == key).count() == 1;
    find_empty_timestamps(document).all(|it| is_path_component(it.key) && is_unique(it.key))
}
