//! The queue's public face.

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use bson::{Timestamp, Uuid};

use super::backlog::{Backlog, ConsumerStats};
use super::consumer::Consumer;
use super::cursor::PastConsumers;
use super::options::Options;
use super::parts::{Ending, Parts};
use super::reader::{ReadAll, Reader};
use super::stats::Stats;
use crate::disk::Dir;
use crate::error::{Error, Result};
use crate::format::fields;
use crate::log::batch::Batch;
use crate::log::limits::Limits;
use crate::log::recovery::Recovery;
use crate::log::{retention_mark, search};
use crate::metrics::StageLabel;

/// A first-in, first-out queue of BSON records in one directory.
///
/// Clones are handles to the same queue, and any number of threads may put while others read.
/// Dropping the last handle closes it, but only [`Spool::close`] can report an error.
///
/// Records are numbered from 1. `write_seq` is the last one written. `read_seq` is the oldest one
/// that is not finished with: it is stored, and the space before it is reclaimed.
///
/// A spool belongs to the process that opened it. In a forked child its calls fail with
/// [`Error::Forked`], and dropping it does nothing.
#[derive(Clone)]
pub struct Spool {
    pub(super) parts: Arc<Parts>,
    _closer: Arc<CloseOnDrop>,
}

/// Closes the spool when the last handle goes. Readers and background threads do not count.
struct CloseOnDrop(Arc<Parts>);

impl Drop for CloseOnDrop {
    fn drop(&mut self) {
        match self.0.end(Ending::Close) {
            Ok(()) | Err(Error::Closed) => {}
            // The parts are the parent's, and dropping them would wait for its threads.
            Err(Error::Forked) => std::mem::forget(self.0.clone()),
            Err(error) => tracing::error!(%error, "cannot close the spool cleanly"),
        }
    }
}

impl Options {
    /// Opens the spool in `dir`, recovering it if it was not closed.
    ///
    /// # Errors
    ///
    /// A directory that is locked, foreign, of an unknown version or damaged is refused untouched.
    pub fn open(&self, dir: impl AsRef<Path>) -> Result<Spool> {
        let dir = self.open_or_create_dir(dir.as_ref())?;
        let parts = Arc::new(Parts::open(&dir, self)?);
        let spool = Spool {
            _closer: Arc::new(CloseOnDrop(parts.clone())),
            parts,
        };
        if self.background_threads {
            spool.parts.start_threads()?;
        }
        Ok(spool)
    }
}

impl Spool {
    /// Opens the spool in `dir` with the default [`Options`], creating it if it is absent.
    pub fn open(dir: impl AsRef<Path>) -> Result<Spool> {
        Options::new().open(dir)
    }

    /// The consumer of this name, which is made at `read_seq` if there is none. From then on, no
    /// record is reclaimed until it has acknowledged it, whether or not it has a handle.
    ///
    /// Make all of a spool's consumers before any of them acknowledges, or a later one starts
    /// after the records that the others have finished with. Making one takes a few syncs.
    ///
    /// # Errors
    ///
    /// [`Error::ConsumerInUse`] while it has another handle. [`Error::InvalidConsumer`] unless the
    /// name has 1 to 100 bytes and no control character, or if there are 256 consumers already.
    pub fn consumer(&self, name: &str) -> Result<Consumer> {
        let position = self.parts.membership.claim(name)?;
        let (reader, cursor) = (self.parts.reader(position.seq()), self.parts.cursor.clone());
        Ok(Consumer::new(
            reader,
            position,
            cursor,
            self.parts.status.clone(),
        ))
    }

    /// The named consumers, in the order of their names.
    pub fn consumers(&self) -> Result<Vec<ConsumerStats>> {
        self.parts.status.check_open()?;
        Ok(self.parts.backlog.consumers())
    }

    /// Removes a consumer, durably, and says whether there was one. Records that only it still
    /// needed are reclaimed, unless it was the last. This works on a full disk.
    ///
    /// # Errors
    ///
    /// [`Error::ConsumerInUse`] while it has a handle, and [`Error::SyncFailed`]. If that is this call's
    /// own sync, the consumer may be gone at the next open.
    pub fn remove_consumer(&self, name: &str) -> Result<bool> {
        self.parts.membership.remove(name)
    }

    /// Returns the oldest unread records, up to `max_records` and 16 MiB and from up to 1,024
    /// segments, and moves nothing. The batch is empty only when the spool is drained.
    ///
    /// This and [`Spool::advance`] are for a single thread: two would each get the same batch, and
    /// then advance twice. A [`Consumer`] has no such trap.
    ///
    /// # Errors
    ///
    /// A read ends before damage or a hole. One that starts there fails with [`Error::Corrupt`]
    /// or [`Error::Gap`], until the spool is advanced past the records that the error names.
    pub fn read_batch(&self, max_records: usize) -> Result<Batch> {
        self.parts.reading.read_unread(Limits::records(max_records))
    }

    /// Like [`Spool::read_batch`], with another bound in bytes. The first record may exceed it.
    pub fn read_batch_within(&self, max_records: usize, max_bytes: usize) -> Result<Batch> {
        self.parts.reading.read_unread(Limits {
            records: max_records,
            bytes: max_bytes,
        })
    }

    /// Streams the records that are unread now, and moves nothing.
    pub fn read_all(&self) -> ReadAll {
        let unread = self.parts.status.unread();
        ReadAll::new(self.parts.reader(unread.start), unread.end)
    }

    /// A [`Reader`] that starts at record `seq`.
    ///
    /// # Errors
    ///
    /// [`Error::Reclaimed`] below `oldest_seq`, and [`Error::OutOfRange`] above `write_seq + 1`.
    pub fn reader(&self, seq: u64) -> Result<Reader> {
        let mut reader = self.parts.reader(seq);
        reader.seek(seq)?;
        Ok(reader)
    }

    /// Marks the `count` oldest unread records as finished with. Once this returns, killing the
    /// process cannot undo it. A background thread removes the segments that it passes.
    ///
    /// # Errors
    ///
    /// [`Error::OutOfRange`] if there are fewer, and [`Error::HasConsumers`] if the spool has any.
    pub fn advance(&self, count: usize) -> Result<()> {
        let target = |read_seq: u64| read_seq.saturating_add(count as u64);
        self.parts.cursor.advance(PastConsumers::Refused, target)
    }

    /// Makes `seq` the oldest unread record. A value below `read_seq` does nothing.
    ///
    /// # Errors
    ///
    /// [`Error::OutOfRange`] above `write_seq + 1`, and [`Error::HasConsumers`] if the spool has any.
    pub fn advance_to(&self, seq: u64) -> Result<()> {
        self.parts.cursor.advance(PastConsumers::Refused, |_| seq)
    }

    /// Like [`Spool::advance_to`], but named consumers that are behind `seq` miss the records before it.
    pub fn discard_before(&self, seq: u64) -> Result<()> {
        self.parts.cursor.advance(PastConsumers::Allowed, |_| seq)?;
        self.parts.cursor.follow_consumers()
    }

    /// Lets the retained records expire that had reached their time limit at `time`.
    pub(crate) fn expire_as_of(&self, time: std::time::SystemTime) {
        self.parts.reclaimer.retention.set_expiry_time(time);
    }

    /// Gives up the retained records before `seq`, which are consumed, for later runs too.
    pub(crate) fn stop_retaining_before(&self, seq: u64) -> Result<()> {
        let dir = self.parts.segments.files()?.dir;
        let mark = retention_mark::find(&dir)?;
        self.parts.status.give_up_before(seq);
        retention_mark::replace(&dir, mark, mark.map(|first_seq| first_seq.max(seq)))
    }

    /// The first unread record whose `ts` is later than `ts`, if there is one. It bisects, so
    /// timestamps must not fall from one record to the next. Records without one are passed over.
    ///
    /// # Errors
    ///
    /// [`Error::Gap`] or [`Error::Corrupt`] if that record may be among some that are lost.
    pub fn find_after(&self, ts: Timestamp) -> Result<Option<u64>> {
        let handle = self.parts.reading.new_handle();
        let mut read = |seqs, limits| self.parts.reading.read(&handle, seqs, limits);
        loop {
            self.parts.status.check_open()?;
            let unread = self.parts.status.unread();
            let found = search::partition(unread.clone(), |other| other > ts, &mut read)
                .and_then(|seq| search::first_with_ts(seq..unread.end, &mut read));
            if !matches!(found, Err(Error::Reclaimed { .. })) {
                return Ok(found?.map(|(seq, _)| seq));
            }
        }
    }

    /// A copy of one unread or retained record. Like a search, it does not count as a read in [`Stats`].
    ///
    /// # Errors
    ///
    /// [`Error::Reclaimed`] below `oldest_seq`, and [`Error::OutOfRange`] above `write_seq`.
    pub fn get(&self, seq: u64) -> Result<Vec<u8>> {
        let (write_seq, reading) = (self.parts.status.write_seq(), &self.parts.reading);
        let batch = reading.read(
            &reading.new_handle(),
            seq..write_seq + 1,
            Limits::records(1),
        )?;
        let record = batch.first().ok_or(Error::OutOfRange { seq, write_seq })?;
        Ok(record.bytes().to_vec())
    }

    /// The number of unread records.
    pub fn depth(&self) -> u64 {
        let unread = self.parts.status.unread();
        unread.end - unread.start
    }

    /// The last record written, even if it has been consumed; `None` if there has been none.
    pub fn last_write_data(&self) -> Result<Option<Vec<u8>>> {
        self.parts.last_record.load()
    }

    /// The top-level `ts` of [`Spool::last_write_data`]: where to resume reading an oplog.
    pub fn last_write_ts(&self) -> Result<Option<Timestamp>> {
        Ok(self.last_write_data()?.as_deref().and_then(fields::ts))
    }

    /// Positions, size and totals. It never waits for a put or a sync, and works after a close.
    pub fn stats(&self) -> Stats {
        Stats::of(&self.parts.status, &self.parts.segments)
    }

    /// The size and age of what is unread, the consumers' lags, and the disk's free space. Unlike
    /// [`Spool::stats`], it asks the file system.
    pub fn backlog(&self) -> Result<Backlog> {
        self.parts.status.check_open()?;
        self.parts.backlog.look();
        Ok(self.last_backlog())
    }

    /// The same as of the last second, without waiting for anything.
    pub(crate) fn last_backlog(&self) -> Backlog {
        self.parts.backlog.measure()
    }

    /// Adds the `spool_*` series to `registry`, labelled with `name` and `stage`, until the spool
    /// closes. `stage` is a string, or `None`. `docs/metrics.md` lists the series.
    ///
    /// # Errors
    ///
    /// [`Error::Metrics`] if an open spool has the same two labels in that registry.
    pub fn register_metrics(
        &self,
        registry: &prometheus::Registry,
        name: &str,
        stage: impl StageLabel,
    ) -> Result<()> {
        self.parts
            .register_metrics(registry, name, stage.get_value())
    }

    /// What opening this spool found, and what it cut.
    pub fn recovery(&self) -> &Recovery {
        &self.parts.recovery
    }

    /// The spool's identity, which is chosen at random when it is created. A copy has the same.
    pub fn id(&self) -> Uuid {
        Uuid::from_bytes(self.parts.id.0)
    }

    /// The open directory, and the options in effect, for a feature that keeps files beside the spool's.
    pub(crate) fn get_environment(&self) -> Result<(Dir, Options)> {
        let options = self
            .parts
            .membership
            .options
            .with(|options| Ok(options.clone()))?;
        Ok((self.parts.segments.files()?.dir, options))
    }

    /// The `synced_seq` of [`Spool::stats`], at the cost of one atomic load.
    #[inline]
    pub(crate) fn get_synced_seq(&self) -> u64 {
        self.parts.status.synced_seq()
    }

    /// The spool's directory, as an absolute path.
    pub fn dir(&self) -> &Path {
        &self.parts.path
    }

    /// Makes every put, advance and stored position so far survive a power loss, and removes
    /// consumed segments.
    ///
    /// # Errors
    ///
    /// [`Error::SyncFailed`], from then on until the spool is reopened. A sync also fails if the
    /// spool's path no longer leads to its files, since a reopen would not find the records.
    pub fn sync(&self) -> Result<()> {
        self.parts.status.check_open()?;
        self.parts.reclaimer.sync_and_reclaim()
    }

    /// Returns once record `seq` will survive a power loss. It joins a sync that is under way or
    /// starts one, so concurrent callers share the cost.
    ///
    /// # Errors
    ///
    /// [`Error::OutOfRange`] above `write_seq`, and [`Error::SyncFailed`].
    pub fn wait_synced(&self, seq: u64) -> Result<()> {
        self.check_is_put(seq)?;
        self.parts.syncer.sync_through(seq)
    }

    /// Like [`Spool::wait_synced`], on any async runtime. The spool's own thread makes the sync, for
    /// all the tasks that wait. Dropping the future does no harm.
    pub async fn synced(&self, seq: u64) -> Result<()> {
        self.parts.status.check_not_forked()?;
        // A close syncs every record, so one that was put can still be confirmed after it.
        if seq > self.parts.status.write_seq() {
            self.check_is_put(seq)?;
        }
        self.parts.status.sync_async(seq).await
    }

    fn check_is_put(&self, seq: u64) -> Result<()> {
        self.parts.status.check_open()?;
        let write_seq = self.parts.status.write_seq();
        // With `EachCommit`, `write_seq` waits for the sync, which `try_put` does not.
        if seq > write_seq && seq > self.parts.putting.appender.last_seq()? {
            return Err(Error::OutOfRange { seq, write_seq });
        }
        Ok(())
    }

    /// Syncs and closes the spool for every handle. The directory's lock is released even if this
    /// fails. Later calls, and waiting readers, get [`Error::Closed`].
    pub fn close(&self) -> Result<()> {
        self.parts.end(Ending::Close)
    }

    /// Closes the spool for every handle, and deletes it with any unread records and dead letters. The directory
    /// goes too, unless it is a mount point or holds files that are not the spool's.
    ///
    /// After a crash or an error part-way, the spool is either whole or gone: the next open
    /// finishes the job.
    pub fn delete(&self) -> Result<()> {
        self.parts.end(Ending::Delete)
    }

    /// The last record put, even if its commit has not returned.
    #[cfg(test)]
    pub(crate) fn appended_seq(&self) -> u64 {
        self.parts.putting.appender.last_seq().unwrap()
    }

    /// Does what the background threads would, for a simulation that has none.
    #[cfg(any(test, fuzzing))]
    pub(crate) fn background_step(&self, sync_is_due: bool, has_stayed_drained: bool) {
        self.parts.compressor.compress_waiting();
        self.parts.background.step(sync_is_due, has_stayed_drained);
    }
}

impl fmt::Debug for Spool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Spool").field(&self.dir()).finish()
    }
}
