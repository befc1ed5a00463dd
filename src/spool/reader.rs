//! Readers that keep a position of their own.

use std::fmt;
use std::iter::FusedIterator;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use super::reading::{ReadHandle, Reading};
use super::status::Status;
use crate::concurrency::{Deadline, Signal, yield_if_due};
use crate::error::{Error, Result};
use crate::log::batch::Batch;
use crate::log::limits::Limits;
use crate::log::origin::Origin;

/// Reads from a position of its own, which lives only in memory. Made by
/// [`Spool::reader`](crate::Spool::reader).
///
/// It is for looking at records, and for going back to those that are
/// [retained](crate::Options::retain_for). To work through a queue, use a [`Consumer`](crate::Consumer).
/// A reader keeps neither records nor the spool alive: it gets [`Error::Reclaimed`] below
/// [`oldest_seq`](crate::Stats::oldest_seq), and [`Error::Closed`] once the spool is closed or its last
/// handle is dropped.
///
/// ```
/// # use std::time::Duration;
/// # let dir = tempfile::tempdir()?;
/// # let spool = oplog_spool::Spool::open(&dir)?;
/// # spool.put_value(&oplog_spool::bson::doc! { "op": "n" })?;
/// let mut reader = spool.reader(spool.stats().read_seq)?;
/// let batch = reader.read_batch_timeout(1000, Duration::from_secs(1))?;
/// // Send the batch on. When the target has confirmed it:
/// spool.advance_to(batch.seqs().end)?;
/// # assert_eq!(spool.depth(), 0);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Reader {
    status: Arc<Status>,
    reading: Arc<Reading>,
    handle: ReadHandle,
    seq: u64,
    synced_only: bool,
    max_bytes: usize,
}

impl Reader {
    pub(super) fn new(status: Arc<Status>, reading: Arc<Reading>, seq: u64) -> Reader {
        Reader {
            status,
            handle: reading.new_handle(),
            reading,
            seq,
            synced_only: false,
            max_bytes: Limits::DEFAULT_BYTES,
        }
    }

    /// Sees only synced records, whose numbers no power loss can give out again. Once it has read
    /// them all after a failed sync, it gets [`Error::SyncFailed`] where it would have waited.
    #[must_use]
    pub fn synced_only(mut self) -> Reader {
        self.synced_only = true;
        self
    }

    /// Bounds the bytes of each batch, which still has at least one record. The default is 16 MiB.
    #[must_use]
    pub fn max_batch_bytes(mut self, bytes: usize) -> Reader {
        self.max_bytes = bytes;
        self
    }

    /// The next record that it will return.
    pub fn position(&self) -> u64 {
        self.seq
    }

    /// Moves to record `seq`, forwards or back.
    ///
    /// # Errors
    ///
    /// [`Error::Reclaimed`] below `oldest_seq`, and [`Error::OutOfRange`] above `write_seq + 1`.
    pub fn seek(&mut self, seq: u64) -> Result<()> {
        self.status.check_readable(seq)?;
        let write_seq = self.status.write_seq();
        if seq > write_seq + 1 {
            return Err(Error::OutOfRange { seq, write_seq });
        }
        self.seq = seq;
        Ok(())
    }

    /// Returns the next records, up to `max_records`, and moves past them. It does not wait: the
    /// batch is empty if there are none.
    ///
    /// # Errors
    ///
    /// At damage or a hole it returns the records before it, and then fails without moving.
    pub fn read_batch(&mut self, max_records: usize) -> Result<Batch> {
        let limits = Limits {
            records: max_records,
            bytes: self.max_bytes,
        };
        self.read(self.seq..self.visible_seq() + 1, limits)
    }

    /// Like [`Reader::read_batch`], but waits up to `timeout` for a record.
    pub fn read_batch_timeout(&mut self, max_records: usize, timeout: Duration) -> Result<Batch> {
        let deadline = Deadline::after(timeout);
        if let Some(ready) = self.signal().wait(deadline, || self.readiness()) {
            ready?;
        }
        self.read_batch(max_records)
    }

    /// Like [`Reader::read_batch`], but waits for a record, on any async runtime. Dropping the
    /// future loses nothing, and on a long backlog it lets other tasks run between batches. Records
    /// that are not cached are read from the disk on the calling thread.
    pub async fn read_batch_async(&mut self, max_records: usize) -> Result<Batch> {
        yield_if_due().await;
        self.signal().wait_async(|| self.readiness()).await?;
        self.read_batch(max_records)
    }

    fn read(&mut self, seqs: Range<u64>, limits: Limits) -> Result<Batch> {
        let read = self.reading.read(&self.handle, seqs, limits);
        let batch = self.reading.counted(read)?;
        self.seq = batch.seqs().end;
        Ok(batch)
    }

    /// A future that is ready once a read at the present position would not have to wait.
    pub(super) fn wait_readable(&self) -> impl Future<Output = Result<()>> + Send + use<> {
        let mut probe = Reader::new(self.status.clone(), self.reading.clone(), self.seq);
        probe.synced_only = self.synced_only;
        async move { probe.signal().wait_async(|| probe.readiness()).await }
    }

    pub(super) fn get_origin(&self) -> Origin {
        self.reading.origin
    }

    fn visible_seq(&self) -> u64 {
        if self.synced_only {
            self.status.synced_seq()
        } else {
            self.status.write_seq()
        }
    }

    fn signal(&self) -> &Signal {
        if self.synced_only {
            &self.status.synced
        } else {
            &self.status.written
        }
    }

    /// `None` while waiting could bring a record.
    fn readiness(&self) -> Option<Result<()>> {
        if self.seq <= self.visible_seq() {
            return Some(Ok(()));
        }
        let more_can_come = if self.synced_only {
            self.status.check_writable()
        } else {
            self.status.check_open()
        };
        more_can_come.is_err().then_some(more_can_come)
    }
}

impl fmt::Debug for Reader {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut reader = f.debug_struct("Reader");
        reader
            .field("position", &self.seq)
            .field("synced_only", &self.synced_only);
        reader.finish_non_exhaustive()
    }
}

/// The backlog as it stood when [`Spool::read_all`](crate::Spool::read_all) was called, a batch
/// at a time. It ends after the first error.
#[derive(Debug)]
#[must_use]
pub struct ReadAll {
    reader: Option<Reader>,
    end_seq: u64,
}

impl ReadAll {
    pub(super) fn new(reader: Reader, end_seq: u64) -> ReadAll {
        let reader = Some(reader);
        ReadAll { reader, end_seq }
    }
}

impl Iterator for ReadAll {
    type Item = Result<Batch>;

    fn next(&mut self) -> Option<Result<Batch>> {
        let mut reader = self.reader.take()?;
        let batch = match reader.read(reader.seq..self.end_seq, Limits::STREAM) {
            Ok(batch) => batch,
            Err(error) => return Some(Err(error)),
        };
        if batch.is_empty() {
            return None;
        }
        if reader.seq < self.end_seq {
            self.reader = Some(reader);
        }
        Some(Ok(batch))
    }
}

impl FusedIterator for ReadAll {}
