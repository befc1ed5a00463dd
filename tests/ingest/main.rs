//! Ingest as its users see it: through the public API, on real file systems.

#[macro_use]
#[path = "../common/mod.rs"]
mod common;

mod async_sinks;
mod backpressure;
mod batching;
mod copies;
mod delivery;
mod directories;
mod foreign;
#[cfg(unix)]
mod kills;
mod metrics;
mod refusals;
mod resubmission;
mod shutdown;
mod submitting;
mod support;
