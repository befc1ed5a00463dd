//! Keeps a replica set's oplog on disk during a full copy, replays it, and hands over to memory.
//!
//! ```
//! use std::time::Duration;
//! use oplog_spool::persister::Persister;
//! # use oplog_spool::bson::{Timestamp, rawdoc};
//! # let log_dir = tempfile::tempdir()?;
//! # let entry = rawdoc! { "op": "n", "ts": Timestamp { time: 9, increment: 1 } }.into_bytes();
//!
//! let persister = Persister::open(&log_dir, "rs0")?;
//!
//! // The fetcher, throughout. It starts after `persister.resume()?`, if that is `Some`.
//! persister.inject(&entry)?;
//!
//! // When the copy has finished:
//! persister.start_disk_apply()?;
//!
//! // The consumer, from then on.
//! let entries = persister.pull(1000, Duration::from_secs(1))?;
//! for entry in &entries { /* apply it to the target */ }
//! if let Some(ts) = entries.ack_ts() {
//!     persister.acknowledge(ts)?;
//! }
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod consumer;
mod entries;
mod file_store;
mod intake;
mod options;
mod progress;
pub(crate) mod skipped;
mod status;
mod transactions;

use std::fmt;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;

use bson::Timestamp;
use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};
use prometheus::Registry;

use self::consumer::Consumer;
pub use self::entries::{Entries, EntriesIter};
pub use self::file_store::FileCheckpoint;
use self::intake::Intake;
pub use self::options::PersisterOptions;
use self::progress::Progress;
use self::status::Gauges;
pub use self::status::Status;
use self::transactions::Restart;
use crate::concurrency::{Deadline, Signal};
use crate::disk::Process;
use crate::metrics::{Registration, StageLabel};
pub use crate::oplog::checkpoint::{Checkpoint, CheckpointStore, Stage};
use crate::{Error, OpTime, Result, Spool};
#[cfg(feature = "mongodb")]
pub use crate::{
    mongo::checkpoint_store::MongoCheckpoint,
    source::{batch::OplogBatch, oplog::Oplog, start::Start, tailer::OplogSource},
};

/// One replica set's oplog, on its way from a fetcher to a consumer.
///
/// Clones are handles to the same persister, and the last one to be dropped closes it. After any
/// crash, delivery resumes just after the last acknowledgement.
#[derive(Clone)]
pub struct Persister(Arc<Inner>);

/// Locks are taken in the order of the fields.
struct Inner {
    /// `None` once closed.
    progress: Mutex<Option<Progress>>,
    consumer: Mutex<Consumer>,
    intake: Mutex<Intake>,
    registrations: Mutex<Vec<Registration>>,
    gauges: Arc<Gauges>,
    entries: Signal,
    room: Signal,
    opener: Process,
}

impl Drop for Inner {
    fn drop(&mut self) {
        // In a forked child the store is the parent's, and dropping it may wait for its threads.
        if !self.opener.is_current() {
            std::mem::forget(self.progress.get_mut().take());
            std::mem::forget(std::mem::take(self.registrations.get_mut()));
        }
    }
}

impl PersisterOptions {
    /// Opens a persister whose checkpoint is a [`FileCheckpoint`] in
    /// `<log_dir>/checkpoint/<replica_set>/`.
    pub fn open(&self, log_dir: impl AsRef<Path>, replica_set: &str) -> Result<Persister> {
        progress::check_name(replica_set)?;
        let dir = self
            .spool
            .create_dir(&log_dir.as_ref().join("checkpoint").join(replica_set))?;
        self.open_with_store(log_dir, replica_set, FileCheckpoint::open_in(&dir)?)
    }

    /// Opens a persister, and finishes any step that a crash interrupted.
    ///
    /// # Errors
    ///
    /// [`Error::InvalidName`] if a name would leave `<log_dir>/spool/`.
    /// [`Error::CannotResume`] or [`Error::Legacy`] if the
    /// checkpoint and the files disagree.
    pub fn open_with_store(
        &self,
        log_dir: impl AsRef<Path>,
        replica_set: &str,
        store: impl CheckpointStore,
    ) -> Result<Persister> {
        let progress = Progress::open(self, log_dir.as_ref(), replica_set, Box::new(store))?;
        Persister::start(self, progress)
    }
}

impl Persister {
    /// Opens a persister with the default [`PersisterOptions`] and a [`FileCheckpoint`]. Its spool
    /// is `<log_dir>/spool/diskqueue-<replica_set>/`.
    pub fn open(log_dir: impl AsRef<Path>, replica_set: &str) -> Result<Persister> {
        PersisterOptions::new().open(log_dir, replica_set)
    }

    fn start(options: &PersisterOptions, progress: Progress) -> Result<Persister> {
        let spool = progress.spool.clone();
        let stage = spool
            .as_ref()
            .map_or(Stage::StoreMemoryApply, |_| progress.stored.stage);
        let reader = spool
            .as_ref()
            .map(|spool| spool.reader(spool.stats().read_seq))
            .transpose()?;
        let spooled = spool
            .as_ref()
            .map(Spool::last_write_data)
            .transpose()?
            .flatten();
        // A power loss can leave `ckpt` ahead of the spool.
        let known = [
            spooled.as_deref().and_then(OpTime::of),
            progress.stored.ckpt,
        ];
        let last = known.into_iter().flatten().max_by_key(|time| time.ts);
        let writable = spool.clone().filter(|_| stage < Stage::StoreMemoryApply);
        tracing::info!(replica_set = ?progress.replica_set, %stage, ?last, "opened the persister");
        Ok(Persister(Arc::new(Inner {
            consumer: Mutex::new(Consumer::new(reader, progress.stored.applied)),
            intake: Mutex::new(Intake::new(
                last,
                progress.stored.applied,
                writable,
                options.buffer_size,
                progress.log_dir.clone(),
            )),
            progress: Mutex::new(Some(progress)),
            registrations: Mutex::default(),
            gauges: Arc::new(Gauges {
                read_while_opening: spool.as_ref().map_or(0, |spool| spool.stats().records_read),
                spool,
                store_disk: options.store_disk,
                buffer_size: options.buffer_size,
                stage: (stage as u8).into(),
                ..Gauges::default()
            }),
            entries: Signal::default(),
            room: Signal::default(),
            opener: Process::current(),
        })))
    }

    /// The last spooled entry or the checkpoint's `ckpt`, after which the fetcher goes on. Call it
    /// whenever the fetcher starts or reconnects: entries up to that one may then be injected
    /// again, and are dropped.
    ///
    /// `None` means that nothing has survived, and the host must know where to start. So inject
    /// the first entry and call [`Persister::sync`] before the copy begins.
    pub fn resume(&self) -> Result<Option<OpTime>> {
        self.check_open()?;
        Ok(self.0.intake.lock().resume())
    }

    /// Whether [`Persister::start_disk_apply`] has been called, in this run or an earlier one.
    pub fn copy_finished(&self) -> Result<bool> {
        Ok(self.progress()?.stored.stage > Stage::StoreDiskNoApply)
    }

    /// Takes the next oplog entry, in any stage.
    ///
    /// # Errors
    ///
    /// [`Error::InvalidEntry`] without a `ts`, [`Error::OutOfOrder`] unless it is later than the
    /// one before, and [`Error::Full`], which may be retried.
    pub fn inject(&self, entry: &[u8]) -> Result<()> {
        self.inject_slices(&[entry])
    }

    /// Takes all of `entries` or none.
    pub fn inject_batch(&self, entries: &[impl AsRef<[u8]>]) -> Result<()> {
        // The caller's `as_ref` runs once for each entry, before anything changes.
        let entries: Vec<&[u8]> = entries.iter().map(AsRef::as_ref).collect();
        self.inject_slices(&entries)
    }

    fn inject_slices(&self, entries: &[&[u8]]) -> Result<()> {
        let Inner { intake, gauges, .. } = &*self.0;
        self.0.opener.check_current()?;
        let mut intake = intake.lock();
        self.check_open()?;
        let repeats = intake.accept(entries)?;
        if repeats > 0 {
            gauges.repeats_dropped.fetch_add(repeats as u64, Relaxed);
        }
        gauges.buffer_used.store(intake.memory_bytes, Relaxed);
        drop(intake);
        // A consumer that waits out the copy would otherwise be woken for every entry.
        if self.stage() > Stage::StoreDiskNoApply {
            self.0.entries.notify();
        }
        Ok(())
    }

    /// Like [`Persister::inject_batch`], but waits up to `timeout` for room.
    pub fn inject_batch_timeout(
        &self,
        entries: &[impl AsRef<[u8]>],
        timeout: Duration,
    ) -> Result<()> {
        self.0
            .room
            .retry_while_full(timeout, || self.inject_batch(entries))
    }

    /// Makes the spooled entries survive a power loss. A background thread does so every second.
    pub fn sync(&self) -> Result<()> {
        self.progress()?.spool.as_ref().map_or(Ok(()), Spool::sync)
    }

    /// Records that the copy has finished, and wakes the consumer. Calling it again does nothing.
    pub fn start_disk_apply(&self) -> Result<()> {
        self.progress()?.reach(Stage::StoreDiskApply)?;
        self.0.gauges.reach(Stage::StoreDiskApply);
        self.0.entries.notify();
        Ok(())
    }

    /// Returns the next entries, up to `max_entries`, waiting up to `timeout` for the first. They
    /// come from the spool until it has no more, and from memory after that.
    ///
    /// It is for one consumer, which may pull ahead of its acknowledgements. After an error,
    /// nothing has been skipped.
    pub fn pull(&self, max_entries: usize, timeout: Duration) -> Result<Entries> {
        let pull = || self.try_pull(max_entries).transpose();
        self.0
            .entries
            .wait(Deadline::after(timeout), pull)
            .unwrap_or(Ok(Entries::default()))
    }

    fn try_pull(&self, max_entries: usize) -> Result<Option<Entries>> {
        self.check_open()?;
        if max_entries == 0 {
            return Ok(Some(Entries::default()));
        }
        if self.stage() == Stage::StoreDiskNoApply {
            return Ok(None);
        }
        let mut consumer = self.0.consumer.lock();
        loop {
            if let Some(entries) = consumer.redeliver(max_entries) {
                return Ok(Some(entries));
            }
            let Some(reader) = &mut consumer.reader else {
                return self.pull_from_memory(&mut consumer, max_entries);
            };
            let batch = reader.read_batch(max_entries)?;
            let position = reader.position();
            if batch.is_empty() {
                MutexGuard::unlocked(&mut consumer, || self.hand_over(position))?;
            } else if consumer.is_rereading() {
                consumer.reread_spooled(&batch)?;
            } else {
                return consumer.deliver_spooled(batch).map(Some);
            }
        }
    }

    fn pull_from_memory(
        &self,
        consumer: &mut Consumer,
        max_entries: usize,
    ) -> Result<Option<Entries>> {
        let mut intake = self.0.intake.lock();
        let bytes_before = intake.memory_bytes;
        while let Some(entry) = intake.memory.front()
            && consumer.is_rereading()
            && consumer.reread_queued(entry)?
        {
            intake.take_from_memory(1);
        }
        let redelivered = consumer.redeliver(max_entries);
        let queued = match redelivered {
            Some(_) => Vec::new(),
            None => intake.take_from_memory(max_entries),
        };
        let bytes_left = intake.memory_bytes;
        self.0.gauges.buffer_used.store(bytes_left, Relaxed);
        drop(intake);
        if bytes_left < bytes_before {
            self.0.room.notify();
        }
        if queued.is_empty() {
            return Ok(redelivered);
        }
        consumer.deliver_queued(queued).map(Some)
    }

    /// Moves to memory, unless an entry has been spooled at or past `position`.
    fn hand_over(&self, position: u64) -> Result<()> {
        let mut progress = self.progress()?;
        let mut intake = self.0.intake.lock();
        if self.0.gauges.spool_stats().write_seq >= position {
            return Ok(());
        }
        // There is no way back, since a store that fails below may yet have taken effect.
        intake.spool = None;
        drop(intake);
        self.0.gauges.reach(Stage::StoreMemoryApply);
        self.0.room.notify();
        progress.reach(Stage::StoreMemoryApply)?;
        self.0.consumer.lock().reader = None;
        progress.finish_if_applied()
    }

    /// Records that every entry up to `ts` is applied, apart from transactions that are open there,
    /// and frees their space. This stores the checkpoint, so call it once a batch, with
    /// [`Entries::ack_ts`]. It may be retried.
    ///
    /// # Errors
    ///
    /// [`Error::InvalidAck`] past the last entry delivered, or inside a split or prepared
    /// transaction that began while no other was open.
    pub fn acknowledge(&self, ts: Timestamp) -> Result<()> {
        let mut progress = self.progress()?;
        if Some(ts) > progress.stored.acknowledged() {
            self.store_acknowledgement(&mut progress, ts)?;
        }
        progress.advance_spool()?;
        let mut consumer = self.0.consumer.lock();
        consumer.forget_before(ts);
        if progress.stored.disk_replay_is_finished() {
            consumer.reader = None;
        }
        drop(consumer);
        self.0.room.notify();
        progress.finish_if_applied()
    }

    fn store_acknowledgement(&self, progress: &mut Progress, ts: Timestamp) -> Result<()> {
        let mark = self.0.consumer.lock().mark_for(ts)?;
        let mut last = mark.map(|mark| mark.position);
        if last.is_none_or(|last| last.time.ts < ts) {
            let known = [last, progress.last_spooled_up_to(ts)?];
            last = known.into_iter().flatten().max_by_key(|last| last.time.ts);
        }
        let Some(last) = last else {
            return Ok(());
        };
        if progress.spool.is_none() {
            // With disk storage off, applying an entry is what shows that the copy has finished.
            progress.reach(Stage::StoreMemoryApply)?;
        }
        match mark.map(|mark| mark.restart) {
            Some(Restart::From(restart)) => progress.acknowledge(last.time.ts, restart),
            _ => progress.acknowledge(last.time.ts, last),
        }
    }

    /// The present stage.
    pub fn stage(&self) -> Stage {
        self.0.gauges.stage()
    }

    /// The checkpoint as it was last stored.
    pub fn checkpoint(&self) -> Result<Checkpoint> {
        Ok(self.progress()?.stored.clone())
    }

    /// The figures for a `/persist` endpoint. It waits for nothing.
    pub fn status(&self) -> Status {
        self.0.gauges.status()
    }

    /// Like [`Spool::register_metrics`]. The series outlive the spool, and go when the persister
    /// closes. `stage` is a fixed label such as `incr`, and not the [`Stage`].
    pub fn register_metrics(
        &self,
        registry: &Registry,
        name: &str,
        stage: impl StageLabel,
    ) -> Result<()> {
        let stage = stage.get_value();
        self.0.opener.check_current()?;
        let mut registrations = self.0.registrations.lock();
        self.check_open()?;
        let (gauges, name, stage) = (self.0.gauges.clone(), name.to_owned(), stage.to_owned());
        let sample = move || {
            gauges
                .spool_stats()
                .samples(&gauges.backlog(), &name, &stage)
        };
        registrations.push(Registration::new(registry, sample)?);
        Ok(())
    }

    /// Closes the persister for every handle. Entries in memory are dropped: the next run fetches
    /// them again. Later and waiting calls get [`Error::Closed`].
    pub fn close(&self) -> Result<()> {
        self.0.opener.check_current()?;
        let mut guard = self.0.progress.lock();
        let progress = guard.take().ok_or(Error::Closed)?;
        self.0.gauges.closed.store(true, SeqCst);
        self.0.entries.notify();
        self.0.room.notify();
        self.0.registrations.lock().clear();
        progress.spool.as_ref().map_or(Ok(()), Spool::close)
    }

    fn check_open(&self) -> Result<()> {
        self.0.opener.check_current()?;
        if self.0.gauges.closed.load(SeqCst) {
            return Err(Error::Closed);
        }
        Ok(())
    }

    fn progress(&self) -> Result<MappedMutexGuard<'_, Progress>> {
        self.0.opener.check_current()?;
        MutexGuard::try_map(self.0.progress.lock(), Option::as_mut).map_err(|_| Error::Closed)
    }
}

impl fmt::Debug for Persister {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Persister").field(&self.status()).finish()
    }
}
