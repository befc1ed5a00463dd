//! Named consumers' handles.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use super::counters::Operation;
use super::cursor::Cursor;
use super::position::Position;
use super::reader::Reader;
use super::status::Status;
use crate::error::{Error, Result};
use crate::log::batch::Batch;
use crate::log::origin::Origin;

/// Reads every record of a spool, and keeps each one there until it is acknowledged. Made by
/// [`Spool::consumer`](crate::Spool::consumer).
///
/// Reads move on in memory. What is stored is the consumer's position, which is its first record
/// that is not acknowledged, and the next handle of the same name starts there. So no record is
/// missed, and one that was acknowledged out of order may come again.
///
/// Like a [`Reader`], it does not keep the spool open, and gets [`Error::Closed`] after a close.
///
/// ```
/// # let dir = tempfile::tempdir()?;
/// let spool = oplog_spool::Spool::open(&dir)?;
/// let mut search = spool.consumer("search")?;
/// spool.put_bytes(b"hello")?;
///
/// let batch = search.read_batch(1000)?;
/// for record in &batch {
///     assert_eq!(record.payload(), Some(&b"hello"[..]));
/// }
/// search.ack_batch(&batch)?;
/// # assert_eq!(spool.depth(), 0);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Consumer {
    reader: Reader,
    claim: Claim,
}

/// Frees the name for another handle when it is dropped.
struct Claim(Acker);

impl Drop for Claim {
    fn drop(&mut self) {
        self.0.position.release();
    }
}

impl Consumer {
    /// The position has been claimed.
    pub(super) fn new(
        reader: Reader,
        position: Arc<Position>,
        cursor: Arc<Cursor>,
        status: Arc<Status>,
    ) -> Consumer {
        let claim = Claim(Acker {
            origin: reader.get_origin(),
            position,
            cursor,
            status,
        });
        Consumer { reader, claim }
    }

    /// As [`Reader::synced_only`]. Use it if a sequence number is passed on as a record's key.
    #[must_use]
    pub fn synced_only(mut self) -> Consumer {
        self.reader = self.reader.synced_only();
        self
    }

    /// As [`Reader::max_batch_bytes`].
    #[must_use]
    pub fn max_batch_bytes(mut self, bytes: usize) -> Consumer {
        self.reader = self.reader.max_batch_bytes(bytes);
        self
    }

    /// Its name.
    pub fn name(&self) -> &str {
        &self.claim.0.position.name
    }

    /// Its first record that is not acknowledged.
    pub fn position(&self) -> u64 {
        self.claim.0.position.seq()
    }

    /// Returns the next records, up to `max_records` and 16 MiB, and moves past them in memory. It
    /// does not wait: the batch is empty if there are none.
    ///
    /// # Errors
    ///
    /// At damage or a hole it returns the records before it, and then fails with
    /// [`Error::Corrupt`] or [`Error::Gap`], until [`Consumer::skip_to`] passes those that are lost.
    pub fn read_batch(&mut self, max_records: usize) -> Result<Batch> {
        let read = self.reader()?.read_batch(max_records);
        self.finish_read(read, max_records)
    }

    /// Like [`Consumer::read_batch`], but waits up to `timeout` for a record.
    pub fn read_batch_timeout(&mut self, max_records: usize, timeout: Duration) -> Result<Batch> {
        let read = self.reader()?.read_batch_timeout(max_records, timeout);
        self.finish_read(read, max_records)
    }

    /// Like [`Consumer::read_batch`], but waits for a record, as [`Reader::read_batch_async`] does.
    pub async fn read_batch_async(&mut self, max_records: usize) -> Result<Batch> {
        loop {
            let read = self.reader()?.read_batch_async(max_records).await;
            let batch = self.finish_read(read, max_records)?;
            // It is empty if all that had come was discarded.
            if !batch.is_empty() || max_records == 0 {
                return Ok(batch);
            }
        }
    }

    /// A future that is ready once a read would not have to wait. It does not borrow the consumer.
    pub(crate) fn wait_readable(&self) -> impl Future<Output = Result<()>> + Send + use<> {
        self.reader.wait_readable()
    }

    /// As [`Acker::ack`].
    pub fn ack(&self, seq: u64) -> Result<()> {
        self.claim.0.ack(seq)
    }

    /// As [`Acker::ack_batch`].
    pub fn ack_batch(&self, batch: &Batch) -> Result<()> {
        self.claim.0.ack_batch(batch)
    }

    /// A handle with which other threads and tasks can acknowledge.
    pub fn acker(&self) -> Acker {
        self.claim.0.clone()
    }

    /// Goes back to its position, so that the records which are not acknowledged come again.
    pub fn rewind(&mut self) -> Result<()> {
        loop {
            match self.reader.seek(self.position()) {
                Err(Error::Reclaimed { .. }) => {}
                sought => return sought,
            }
        }
    }

    /// Gives up the records before `seq` that it has not read, as if they were acknowledged.
    ///
    /// # Errors
    ///
    /// [`Error::OutOfRange`] above `write_seq + 1`.
    pub fn skip_to(&mut self, seq: u64) -> Result<()> {
        let skipped = self.reader()?.position()..seq;
        if skipped.is_empty() {
            return Ok(());
        }
        let Acker {
            position, status, ..
        } = &self.claim.0;
        let write_seq = status.write_seq();
        if seq > write_seq + 1 {
            return Err(Error::OutOfRange { seq, write_seq });
        }
        position.note_read_before(seq);
        self.claim.0.ack_range(skipped)?;
        match self.reader.seek(seq) {
            Err(Error::Reclaimed { .. }) => self.rewind(),
            sought => sought,
        }
    }

    /// The reader, past whatever an earlier handle's [`Acker`] or a discard has finished with.
    #[inline]
    fn reader(&mut self) -> Result<&mut Reader> {
        if self.reader.position() < self.position() {
            self.rewind()?;
        }
        Ok(&mut self.reader)
    }

    #[inline]
    fn finish_read(&mut self, mut read: Result<Batch>, max_records: usize) -> Result<Batch> {
        // A discard has overtaken the read.
        while let Err(Error::Reclaimed { .. }) = read {
            read = self.reader()?.read_batch(max_records);
        }
        read.inspect(|batch| self.claim.0.position.note_read_before(batch.seqs().end))
    }
}

impl fmt::Debug for Consumer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut consumer = f.debug_struct("Consumer");
        consumer
            .field("name", &self.name())
            .field("position", &self.position());
        consumer.finish_non_exhaustive()
    }
}

/// Acknowledges records for one [`Consumer`], from any thread or task. It is cheap to clone.
#[derive(Clone)]
pub struct Acker {
    origin: Origin,
    position: Arc<Position>,
    cursor: Arc<Cursor>,
    status: Arc<Status>,
}

impl Acker {
    /// As [`Consumer::position`].
    #[inline]
    pub(crate) fn get_position(&self) -> u64 {
        self.position.seq()
    }

    /// Marks one record as finished with. Records may be acknowledged in any order, and again.
    ///
    /// The position moves once every earlier record is acknowledged too, and from then on killing
    /// the process cannot undo that. It needs no free space, and never waits for a sync.
    ///
    /// # Errors
    ///
    /// [`Error::NotRead`] if the consumer has not been given the record.
    pub fn ack(&self, seq: u64) -> Result<()> {
        self.ack_range(seq.min(u64::MAX - 1)..seq.saturating_add(1))
    }

    /// Acknowledges every record of `batch`.
    ///
    /// # Errors
    ///
    /// [`Error::NotRead`] if the consumer has not read them, or `batch` is from another spool.
    pub fn ack_batch(&self, batch: &Batch) -> Result<()> {
        if batch.origin != self.origin && !batch.is_empty() {
            let (name, seq) = (self.position.name.clone(), batch.seqs().start);
            let error = Error::NotRead { name, seq };
            self.count_error(&error);
            return Err(error);
        }
        self.ack_range(batch.seqs())
    }

    /// Acknowledges consecutive records.
    pub fn ack_range(&self, seqs: Range<u64>) -> Result<()> {
        if self
            .store_ack(seqs)?
            .is_some_and(|seq| seq <= self.status.read_seq())
        {
            self.update_read_seq();
        }
        Ok(())
    }

    /// The half of [`Acker::ack_range`] that stores the position. Returns where that was, if it moved.
    #[inline]
    pub(crate) fn store_ack(&self, seqs: Range<u64>) -> Result<Option<u64>> {
        self.position
            .acknowledge(seqs)
            .inspect_err(|error| self.count_error(error))
    }

    /// The other half. It only frees space, and each sync does it too.
    pub(crate) fn update_read_seq(&self) {
        if let Err(error) = self.cursor.follow_consumers() {
            self.count_error(&error);
        }
    }

    fn count_error(&self, error: &Error) {
        self.status.counters.count_error(Operation::Advance, error);
    }
}

impl fmt::Debug for Acker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Acker").field(&self.position.name).finish()
    }
}
