//! The flow of documents: partitioning a collection, reading its ranges and writing them.

pub(crate) mod copier;
pub(crate) mod duplicates;
pub(crate) mod partitioner;
pub(crate) mod reader;
pub(crate) mod scan;
