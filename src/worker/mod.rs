//! A named consumer that calls a handler for each record, with retries and dead letters.
//!
//! The `Scheduler` decides which record runs next, under one lock. The caller's threads or task run
//! the handlers, and one upkeep thread does whatever waits for a timer or a sync.

mod attempts;
mod handle;
mod isolation;
mod notifier;
mod run;
mod scheduler;
mod settings;
mod shared;
mod source;
mod stats;
mod upkeep;

pub use handle::Worker;
pub use run::PermanentError;
pub use stats::{WorkerShutdown, WorkerStats};
