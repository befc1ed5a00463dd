//! Unit and property tests of the stages in this layer.

mod assembler;
pub(crate) mod cluster_history;
mod decoder;
pub(crate) mod entries;
mod mapping;
pub(crate) mod merge;
mod position;
mod renames;
