//! A spool's files at rest: their names, reading them, the rules of recovery, and rewriting them.
//!
//! Nothing here starts a thread or takes a lock. `spool` builds the live queue on it, and
//! `inspect` the offline tools.

pub(crate) mod batch;
pub(crate) mod checked_file;
pub(crate) mod consumer_file;
pub(crate) mod cursor_file;
pub(crate) mod directory;
mod frames;
pub(crate) mod limits;
pub(crate) mod names;
pub(crate) mod origin;
pub(crate) mod recovery;
pub(crate) mod retention_mark;
pub(crate) mod rewrite;
pub(crate) mod scanner;
pub(crate) mod search;
pub(crate) mod segment_files;
pub(crate) mod slot_file;
pub(crate) mod spare;
pub(crate) mod survey;
pub(crate) mod torn_tail;
