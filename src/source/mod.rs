//! Tailing one replica set's oplog, without a gap or a duplicate across reconnections, and finding
//! the replica sets of a sharded cluster.

pub(crate) mod batch;
mod batch_size;
pub(crate) mod cluster;
pub(crate) mod cursor;
pub(crate) mod deployment;
pub(crate) mod oplog;
mod queries;
mod stall;
pub(crate) mod start;
pub(crate) mod tailer;
