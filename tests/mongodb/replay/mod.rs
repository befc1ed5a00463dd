//! `replay`, as a command and as a library.

mod delay;
mod equality;
mod eviction;
mod exactly_once;
mod filters;
mod library;
mod over_dump;
mod positions;
mod preflight;
mod shards;
mod summary;
pub mod support;
mod updates;
pub mod workload;
