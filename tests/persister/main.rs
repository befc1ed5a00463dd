//! The persister and the metrics, through the public API.

#[macro_use]
#[path = "../common/mod.rs"]
mod common;

mod acknowledging;
mod checkpoints;
mod host;
mod injecting;
mod metrics;
mod opening;
mod outdated;
mod overlapping;
mod stages;
