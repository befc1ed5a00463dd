//! A put from start to finish: check, append, and wait for whatever it must.

use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use super::appender::{Appender, Outcome};
use super::compression_queue::CompressionQueue;
use super::counters::{Operation, WaitingPut};
use super::cursor::Cursor;
use super::reclaimer::Reclaimer;
use super::status::Status;
use super::syncer::Syncer;
use crate::concurrency::yield_if_due;
use crate::error::{Error, Result};
use crate::format::{MAX_RECORD_BYTES, consumer, document, frame, segment};

/// The most bytes that the records of one batch may add up to.
pub const MAX_BATCH_BYTES: usize = 256 << 20;

const _: () = assert!(MAX_BATCH_BYTES / document::MIN_LEN < 1 << 31);

pub(super) struct Putting {
    pub syncs_each_commit: bool,
    pub path: PathBuf,
    pub cursor: Arc<Cursor>,
    pub status: Arc<Status>,
    pub compression: Arc<CompressionQueue>,
    pub appender: Arc<Appender>,
    pub syncer: Arc<Syncer>,
    pub reclaimer: Arc<Reclaimer>,
}

impl Putting {
    /// Puts a batch, waiting up to `timeout` for room.
    #[inline]
    pub fn put(&self, records: &[&[u8]], timeout: Duration) -> Result<Range<u64>> {
        let put = || {
            let Some(size) = self.check(records)? else {
                return self.put_nothing();
            };
            let seqs = match self.append(records, size) {
                Err(Error::Full { .. }) => self.append_when_room(records, size, timeout)?,
                appended => appended?,
            };
            if self.syncs_each_commit {
                self.syncer.sync_through(seqs.end - 1)?;
            }
            Ok(seqs)
        };
        put().map_err(|error| self.report_error(error))
    }

    /// Puts a batch if that takes no waiting, and leaves whatever would to the background thread.
    pub fn try_put(&self, records: &[&[u8]]) -> Result<Range<u64>> {
        let put = || {
            let Some(size) = self.check(records)? else {
                return self.put_nothing();
            };
            match self.append_or_ask_for_room(records, size)? {
                Outcome::Appended(seqs) => {
                    if self.syncs_each_commit {
                        self.status.ask_for_sync(seqs.end - 1);
                    }
                    return Ok(seqs);
                }
                Outcome::AwaitSync(seq) => self.status.ask_for_sync(seq),
                Outcome::AwaitCompression => {}
            }
            Err(Error::Busy)
        };
        put().map_err(|error| self.report_error(error))
    }

    /// Puts a batch, while the background thread does whatever it must wait for.
    pub async fn put_async(&self, records: &[&[u8]]) -> Result<Range<u64>> {
        let put = async {
            let Some(size) = self.check(records)? else {
                return self.put_nothing();
            };
            yield_if_due().await;
            let seqs = self.append_async(records, size).await?;
            if self.syncs_each_commit {
                self.status.sync_async(seqs.end - 1).await?;
            }
            Ok(seqs)
        };
        put.await.map_err(|error| self.report_error(error))
    }

    #[cold]
    pub fn count(&self, error: &Error) {
        self.status.counters.count_error(Operation::Put, error);
        if matches!(error, Error::Full { .. }) {
            self.status.counters.full_puts.add(1);
        }
    }

    /// Counts `error`, and adds the slowest consumer to an [`Error::Full`].
    #[cold]
    fn report_error(&self, mut error: Error) -> Error {
        self.count(&error);
        if let Error::Full { path, .. } = &mut error
            && let Some(slowest) = self.cursor.find_slowest_consumer()
        {
            *path = self.path.join(consumer::file_name(&slowest.name));
        }
        error
    }

    fn put_nothing(&self) -> Result<Range<u64>> {
        self.status.check_writable()?;
        let next_seq = self.status.write_seq() + 1;
        Ok(next_seq..next_seq)
    }

    /// Checks a batch, and returns the bytes that its frames take, unless it is empty.
    #[inline]
    fn check(&self, records: &[&[u8]]) -> Result<Option<u64>> {
        self.status.check_not_forked()?;
        if records.is_empty() {
            return Ok(None);
        }
        let mut bytes = 0;
        for (index, record) in records.iter().enumerate() {
            check_record(index, record)?;
            bytes += record.len() as u64;
        }
        check_size(|| "the batch".into(), bytes, MAX_BATCH_BYTES as u64)?;
        let size = bytes + records.len() as u64 * frame::HEADER_LEN as u64;
        if let Some(cap) = self.status.max_bytes {
            let what = || "even in an empty spool, under max_bytes, the batch".into();
            check_size(what, segment::HEADER_LEN as u64 + size, cap)?;
        }
        Ok(Some(size))
    }

    /// Appends, after waiting for the disk or the compressor if the writer is too far ahead.
    #[inline]
    fn append(&self, records: &[&[u8]], size: u64) -> Result<Range<u64>> {
        loop {
            match self.appender.append(records, size)? {
                Outcome::Appended(seqs) => return Ok(seqs),
                Outcome::AwaitSync(seq) => self.syncer.sync_through(seq)?,
                Outcome::AwaitCompression => self
                    .status
                    .compression
                    .wait_until(|| self.has_compressor_caught_up()),
            }
        }
    }

    async fn append_async(&self, records: &[&[u8]], size: u64) -> Result<Range<u64>> {
        loop {
            let outcome = match self.append_or_ask_for_room(records, size) {
                Err(Error::Full { .. }) => self.append_when_room_async(records, size).await,
                outcome => outcome,
            };
            match outcome? {
                Outcome::Appended(seqs) => return Ok(seqs),
                Outcome::AwaitSync(seq) => self.status.sync_async(seq).await?,
                Outcome::AwaitCompression => {
                    let caught_up = || self.has_compressor_caught_up().then_some(());
                    self.status.compression.wait_async(caught_up).await;
                }
            }
        }
    }

    async fn append_when_room_async(&self, records: &[&[u8]], size: u64) -> Result<Outcome> {
        let unless_full = || match self.append_or_ask_for_room(records, size) {
            Err(Error::Full { .. }) => None,
            outcome => Some(outcome),
        };
        let waiting = WaitingPut::start(&self.status.counters);
        let outcome = self.status.room.wait_async(unless_full).await;
        waiting.finish();
        outcome
    }

    fn append_or_ask_for_room(&self, records: &[&[u8]], size: u64) -> Result<Outcome> {
        let outcome = self.appender.append(records, size);
        if matches!(outcome, Err(Error::Full { .. })) {
            self.status.ask_for_room();
        }
        outcome
    }

    /// Also true once the next attempt to append would fail.
    fn has_compressor_caught_up(&self) -> bool {
        !self.compression.is_behind() || self.status.check_writable().is_err()
    }

    /// Frees consumed and then retained space without waiting for the background thread, and tries again.
    #[cold]
    fn append_when_room(
        &self,
        records: &[&[u8]],
        size: u64,
        timeout: Duration,
    ) -> Result<Range<u64>> {
        let waiting = WaitingPut::start(&self.status.counters);
        let result = self.status.freed.retry_while_full(timeout, || {
            loop {
                // Another thread may be the one that gives some up.
                let oldest_seq = self.status.oldest_seq();
                let has_given_up = || {
                    self.reclaimer.retention.give_up_oldest()
                        || self.reclaimer.retention.has_given_up_since(oldest_seq)
                };
                self.reclaimer.free_finished()?;
                match self.append(records, size) {
                    Err(Error::Full { .. }) if has_given_up() => {}
                    appended => return appended,
                }
            }
        });
        waiting.finish();
        result
    }
}

/// Checks the size and the envelope of the record at `index` in a batch.
#[inline]
pub(crate) fn check_record(index: usize, record: &[u8]) -> Result<()> {
    let what = || format!("the record at index {index}");
    check_size(what, record.len() as u64, MAX_RECORD_BYTES as u64)?;
    if !document::has_envelope(record) {
        let flaw = document::describe_bad_envelope(record);
        let reason = format!("it is not one BSON document: {flaw}. For other bytes, use put_bytes");
        return Err(Error::InvalidRecord { index, reason });
    }
    Ok(())
}

#[inline]
pub(super) fn check_size(what: impl FnOnce() -> String, size: u64, limit: u64) -> Result<()> {
    if size > limit {
        return Err(Error::TooLarge {
            what: what(),
            size,
            limit,
        });
    }
    Ok(())
}
