//! The last record written, consumed or not.
//!
//! A put notes nothing about it: it is read from its segment when someone asks. That segment is
//! removed only once `meta` has a copy of the record, and the same copy is kept here.

use std::sync::Arc;

use super::reading::{ReadHandle, Reading};
use super::status::Status;
use crate::concurrency::Closable;
use crate::error::{Error, Result};
use crate::log::limits::Limits;

pub(super) struct LastRecord {
    /// The last record as of the open or the latest checkpoint, with its number.
    copy: Closable<(u64, Option<Arc<[u8]>>)>,
    handle: ReadHandle,
    status: Arc<Status>,
    reading: Arc<Reading>,
}

impl LastRecord {
    pub fn new(record: Option<Vec<u8>>, status: Arc<Status>, reading: Arc<Reading>) -> LastRecord {
        LastRecord {
            copy: Closable::new((status.write_seq(), record.map(Arc::from))),
            handle: reading.new_handle(),
            status,
            reading,
        }
    }

    pub fn load(&self) -> Result<Option<Vec<u8>>> {
        loop {
            self.status.check_open()?;
            let seq = self.status.write_seq();
            match self.load_numbered(seq, &self.handle) {
                // Its segment may have gone meanwhile, in which case there is another way now.
                Err(Error::Gap { .. }) if self.has_moved_on_from(seq) => {}
                loaded => return loaded,
            }
        }
    }

    /// Reads record `seq` for a checkpoint, and keeps it, so that its segment may then be removed.
    pub fn load_and_keep(&self, seq: u64) -> Result<Option<Vec<u8>>> {
        let record = self.load_numbered(seq, &self.reading.new_handle())?;
        let kept = (seq, record.as_deref().map(Arc::from));
        self.copy.with(|copy| {
            assert!(copy.0 <= seq, "checkpoints only move forwards");
            *copy = kept;
            Ok(record)
        })
    }

    pub fn close(&self) {
        self.copy.close();
    }

    fn load_numbered(&self, seq: u64, handle: &ReadHandle) -> Result<Option<Vec<u8>>> {
        let (copied_seq, copy) = self.copy.with(|copy| Ok(copy.clone()))?;
        if copied_seq == seq {
            return Ok(copy.as_deref().map(<[u8]>::to_vec));
        }
        let one = Limits::records(1);
        let batch = self.reading.read_even_consumed(handle, seq..seq + 1, one)?;
        Ok(batch.first().map(|record| record.bytes().to_vec()))
    }

    fn has_moved_on_from(&self, seq: u64) -> bool {
        let is_copied = self.copy.with(|copy| Ok(copy.0 == seq));
        self.status.check_open().is_err()
            || self.status.write_seq() != seq
            || is_copied.unwrap_or(true)
    }
}
