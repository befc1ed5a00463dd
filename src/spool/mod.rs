//! The live queue. `docs/architecture.md` gives its constraints and invariants.
//!
//! It is made of parts, each of which owns its state and its lock. The modules are listed from the
//! lowest to the highest, and each imports only those listed before it. A part may call a lower one
//! while it holds its own lock, and never a higher one, so this is also the order of the locks.

// Settings, and what can be known without a lock.
mod options;

mod counters;

mod status;

// The files.
mod segments;

mod position;

mod cursor;

mod reading;

mod last_record;

mod ages;

mod backlog;

// Writing.
mod compression_queue;

mod pace;

mod space;

mod tail;

mod appender;

// Making it durable, and giving space back.
pub(crate) mod group_commit;

mod syncer;

mod retention;

mod reclaimer;

mod compressor;

mod background;

// What users call.
mod putting;

mod encoding;

mod membership;

mod stats;

mod reader;

mod consumer;

mod parts;

mod handle;

mod handle_puts;

pub use backlog::{Backlog, ConsumerStats};
pub use consumer::{Acker, Consumer};
pub use encoding::{MAX_PAYLOAD_BYTES, record_from_bytes, record_from_value};
pub use handle::Spool;
pub use options::{Compression, Durability, Options};
pub use putting::MAX_BATCH_BYTES;
pub(crate) use putting::check_record;
pub use reader::{ReadAll, Reader};
pub use stats::{ErrorCounts, Stats};
