//! How a persister is opened.

use crate::Options;

/// Settings for opening a [`Persister`](super::Persister).
#[derive(Clone, Debug)]
#[must_use]
pub struct PersisterOptions {
    pub(super) store_disk: bool,
    pub(super) buffer_size: usize,
    pub(super) spool: Options,
}

impl Default for PersisterOptions {
    fn default() -> PersisterOptions {
        PersisterOptions {
            store_disk: true,
            buffer_size: 64 << 20,
            spool: Options::new(),
        }
    }
}

impl PersisterOptions {
    /// The default settings.
    pub fn new() -> PersisterOptions {
        PersisterOptions::default()
    }

    /// MongoShake's `full_sync.reader.oplog_store_disk`. The default is `true`; with `false`,
    /// entries pass straight through memory. A spool that an earlier run began is still finished.
    pub fn store_disk(mut self, store_disk: bool) -> PersisterOptions {
        self.store_disk = store_disk;
        self
    }

    /// Bounds the bytes in the memory queue. The default is 64 MiB. An empty queue takes any batch.
    pub fn buffer_size(mut self, bytes: usize) -> PersisterOptions {
        self.buffer_size = bytes;
        self
    }

    /// Sets the spool's options, such as `max_bytes`. The checkpoint decides `create`.
    pub fn spool(mut self, options: Options) -> PersisterOptions {
        self.spool = options;
        self
    }
}
