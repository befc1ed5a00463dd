//! Capturing each shard of a cluster into a spool of its own, and merging those into the main one.

mod clock;
mod directory;
mod feed;
mod shard;
mod start;
mod status;
mod topology;
mod transfer;

pub use feed::merge_spools;
pub(super) use transfer::capture_cluster;
