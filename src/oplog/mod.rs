//! The meaning of MongoDB's oplog entries, and the pipeline stages that interpret them. No I/O.

// The queue itself uses only a part of this layer.
#![cfg_attr(not(feature = "mongodb"), allow(dead_code))]

pub(crate) mod assembler;
pub(crate) mod checkpoint;
pub(crate) mod ddl;
pub(crate) mod decoder;
pub(crate) mod document_id;
pub(crate) mod entry;
pub(crate) mod event;
mod filter;
pub(crate) mod mapping;
pub(crate) mod merge;
pub(crate) mod namespace;
pub(crate) mod position;
pub(crate) mod raw_doc;
mod renames;
pub(crate) mod subject;
mod summary;
pub(crate) mod timestamp;
mod transaction;
#[cfg(any(feature = "mongodb", test, fuzzing))]
pub(crate) mod update;
mod view_definition;

pub use entry::OpTime;
pub(crate) use entry::{Entry, describe_non_entry, is_command, previous_in_session};
pub use filter::{CrossingRename, NamespaceFilter};
pub use renames::{InvalidRename, NamespaceRenames};
pub use summary::{OperationGroup, OperationSummarizer};
pub use transaction::CutTransactions;
pub(crate) use transaction::OpenTransactions;

#[cfg(test)]
pub(crate) mod tests;
