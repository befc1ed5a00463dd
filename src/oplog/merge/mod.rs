//! Merging the oplogs of a cluster's shards into one, which reads like a replica set's.
//! `format-spec.md` describes its entries.

mod encoder;
pub(crate) mod merger;
pub(crate) mod selection;
mod shard_stream;
