//! The crate's one way to wait, and the locks and atomics that the queue is built from.

mod closable;
mod deadline;
mod latch;
mod primitives;
mod signal;
mod yielding;

pub(crate) use closable::Closable;
pub(crate) use deadline::Deadline;
pub(crate) use latch::Latch;
pub(crate) use primitives::{CachePadded, Mutex, atomic, thread};
pub(crate) use signal::{DISK_RETRY, Signal, Wakeup};
pub(crate) use yielding::yield_if_due;
