//! The target's collection in which a replay stores its state.
//!
//! | `_id` | Contents |
//! |---|---|
//! | `position <source>` | The `Checkpoint` |
//! | `pending <source> <n>` | A part of the commands that the checkpoint counts as applied |
//! | `notes <namespace>` | A `CollectionMetadata` |
//! | Binary data, or a document | A mark on one document: see `marks` |
//! | `range <uuid> <n>` | A range that an initial sync has yet to copy |
//! | `sessions` | The sessions that an initial sync writes through |
//! | `users`, `roles` | Those that a cutover is copying |

use bson::{Document, doc};

use crate::catalog::command::Command;
use crate::mongo::query::{MAX_STATEMENTS, split_batches};
use crate::oplog::namespace::{STATE_DATABASE, TargetNamespace};
use crate::oplog::raw_doc::RawDoc;

#[derive(Clone, Debug, Default)]
pub(crate) enum StateCollection {
    /// That of every replay into collections that the user has provided.
    #[default]
    Shared,
    /// That of one job which manages its collections: it creates them, changes no others, and can
    /// copy any of them from the source again.
    Managed(String),
}

impl StateCollection {
    pub fn name(&self) -> &str {
        match self {
            StateCollection::Shared => "replay",
            StateCollection::Managed(name) => name,
        }
    }

    pub fn to_namespace(&self) -> TargetNamespace {
        TargetNamespace::new(STATE_DATABASE, self.name())
    }

    /// The command that finds the documents which match `filter`, ordered by `_id`.
    pub fn build_find(&self, filter: Document) -> Document {
        let concern = doc! { "level": "local" };
        doc! { "find": self.name(), "filter": filter, "sort": { "_id": 1 }, "readConcern": concern }
    }

    pub fn build_upsert(&self, id: &str, document: &RawDoc) -> Command {
        let mut update = RawDoc::from(doc! { "q": { "_id": id }, "upsert": true });
        update.insert_doc("u", document);
        self.build_update(&[update])
    }

    pub fn build_update(&self, statements: &[RawDoc]) -> Command {
        let mut body = RawDoc::from(doc! { "update": self.name() });
        body.insert_docs("updates", statements);
        Command::new(STATE_DATABASE, body)
    }

    /// Commands with the effect of `changes`, in which consecutive updates share one round trip.
    pub fn merge_updates(&self, changes: &[Command]) -> Vec<Command> {
        let is_update = |command: &Command| command.body.contains("updates");
        let mut merged = Vec::new();
        for run in changes.chunk_by(|one, next| is_update(one) && is_update(next)) {
            if let [single] = run {
                merged.push(single.clone());
                continue;
            }
            let statements = run.iter().filter_map(|it| it.body.get_docs("updates"));
            let statements = Vec::from_iter(statements.flatten());
            let batches = split_batches(&statements, MAX_STATEMENTS, |it| it.as_bytes().len());
            merged.extend(batches.map(|batch| self.build_update(batch)));
        }
        merged
    }

    pub fn build_delete(&self, filter: Document) -> Command {
        let body = doc! { "delete": self.name(), "deletes": [{ "q": filter, "limit": 0 }] };
        Command::new(STATE_DATABASE, body)
    }
}
