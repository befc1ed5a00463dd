//! The C interface of `oplog-spool`. It only translates: all of the queue's logic is in that crate.
//!
//! Every `unsafe` block here relies on the rules for pointers at the top of the header, which come
//! from `cbindgen.toml`.

mod batch;
mod consumer;
mod dead_letters;
mod error;
mod future;
mod ingest;
mod logging;
mod metrics;
mod pointers;
mod putting;
mod sink;
mod spool;
mod stats;
mod waker;
mod worker;
