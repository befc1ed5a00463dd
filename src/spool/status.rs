//! What any thread may know about an open spool without a lock: its positions, and whether it is
//! still open and healthy. Each change is announced to whoever waits for it.
//!
//! Positions only rise, and `synced_seq <= write_seq` and `read_seq <= write_seq + 1` always hold.

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use super::counters::{Counters, Operation};
use super::options::Options;
use crate::concurrency::atomic::Ordering::SeqCst;
use crate::concurrency::atomic::{AtomicBool, AtomicU64};
use crate::concurrency::{CachePadded, Mutex, Signal, Wakeup};
use crate::disk::Process;
use crate::error::{Error, Result};

pub(super) struct Status {
    /// The last record that reads can see.
    write_seq: CachePadded<AtomicU64>,
    read_seq: CachePadded<AtomicU64>,
    synced_seq: AtomicU64,
    /// The oldest consumed record that is kept, or `u64::MAX` without retention.
    retained_seq: AtomicU64,
    pub opened_at_seq: u64,
    pub max_bytes: Option<u64>,

    // What callers that must not block have asked of the background thread.
    wanted_synced_seq: CachePadded<AtomicU64>,
    is_room_wanted: AtomicBool,

    opener: Process,
    is_closed: AtomicBool,
    /// Whether a close has also made its last sync.
    has_ended: AtomicBool,
    failure: OnceLock<Arc<Error>>,
    /// Held for the length of a sync. See [`Status::run_sync`].
    sync_lock: Mutex<()>,

    pub written: Signal,
    pub synced: Signal,
    /// Notified when room may have been made, or could be by a caller that may block.
    pub freed: Signal,
    /// Notified only when it may have been made.
    pub room: Signal,
    /// Notified when a segment joins or leaves the compression queue.
    pub compression: Signal,
    pub background: Wakeup,
    pub counters: CachePadded<Counters>,
}

impl Status {
    /// For a spool whose records up to `write_seq` are all synced.
    pub fn new(options: &Options, oldest_seq: u64, read_seq: u64, write_seq: u64) -> Status {
        assert!(oldest_seq <= read_seq && read_seq <= write_seq + 1);
        Status {
            write_seq: CachePadded(AtomicU64::new(write_seq)),
            read_seq: CachePadded(AtomicU64::new(read_seq)),
            synced_seq: AtomicU64::new(write_seq),
            retained_seq: AtomicU64::new(options.retention.map_or(u64::MAX, |_| oldest_seq)),
            opened_at_seq: write_seq,
            max_bytes: options.max_bytes,
            wanted_synced_seq: CachePadded(AtomicU64::new(0)),
            is_room_wanted: AtomicBool::new(false),
            has_ended: AtomicBool::new(false),
            opener: Process::current(),
            is_closed: AtomicBool::new(false),
            failure: OnceLock::new(),
            sync_lock: Mutex::new(()),
            written: Signal::default(),
            synced: Signal::default(),
            freed: Signal::default(),
            room: Signal::default(),
            compression: Signal::default(),
            background: Wakeup::default(),
            counters: CachePadded::default(),
        }
    }

    #[inline]
    pub fn write_seq(&self) -> u64 {
        self.write_seq.load(SeqCst)
    }

    #[inline]
    pub fn read_seq(&self) -> u64 {
        self.read_seq.load(SeqCst)
    }

    #[inline]
    pub fn synced_seq(&self) -> u64 {
        self.synced_seq.load(SeqCst)
    }

    /// The oldest record that can be read. Without retention it is `read_seq`.
    #[inline]
    pub fn oldest_seq(&self) -> u64 {
        self.read_seq().min(self.retained_seq.load(SeqCst))
    }

    /// Whether no record is unread or retained.
    pub fn keeps_nothing(&self) -> bool {
        self.oldest_seq() > self.write_seq()
    }

    /// Stops retaining the records before `seq`, which are consumed.
    pub fn give_up_before(&self, seq: u64) {
        debug_assert!(seq <= self.read_seq());
        self.retained_seq.fetch_max(seq, SeqCst);
    }

    #[inline]
    pub fn unread(&self) -> Range<u64> {
        // In this order, so that the start is never past the end.
        let read_seq = self.read_seq();
        read_seq..self.write_seq() + 1
    }

    #[inline]
    pub fn publish_written(&self, seq: u64) {
        debug_assert!(self.write_seq() <= seq);
        self.write_seq.store(seq, SeqCst);
        self.written.notify();
    }

    pub fn publish_synced(&self, seq: u64) {
        assert!(self.synced_seq() <= seq && seq <= self.write_seq());
        self.synced_seq.store(seq, SeqCst);
        self.synced.notify();
    }

    #[inline]
    pub fn publish_read(&self, seq: u64) {
        debug_assert!(self.read_seq() <= seq && seq <= self.write_seq() + 1);
        self.read_seq.store(seq, SeqCst);
        self.freed.notify();
    }

    /// Has the background thread sync record `seq`, which has been appended.
    #[inline]
    pub fn ask_for_sync(&self, seq: u64) {
        if self.wanted_synced_seq.fetch_max(seq, SeqCst) < seq {
            self.background.wake();
        }
    }

    pub fn wanted_synced_seq(&self) -> u64 {
        self.wanted_synced_seq.load(SeqCst)
    }

    /// Asks for that sync, and waits for it on any runtime.
    pub async fn sync_async(&self, seq: u64) -> Result<()> {
        let outcome = || {
            // Read first: nothing is synced after the end.
            let has_ended = self.has_ended.load(SeqCst);
            if self.synced_seq() >= seq {
                return Some(Ok(()));
            }
            let failure = self.check_healthy().err();
            failure.or(has_ended.then_some(Error::Closed)).map(Err)
        };
        if self.synced_seq() < seq {
            self.ask_for_sync(seq);
        }
        self.synced.wait_async(outcome).await
    }

    /// Has the background thread make room, until the next [`Status::publish_room`].
    pub fn ask_for_room(&self) {
        if !self.is_room_wanted.swap(true, SeqCst) {
            self.background.wake();
        }
    }

    #[inline]
    pub fn is_room_wanted(&self) -> bool {
        self.is_room_wanted.load(SeqCst)
    }

    /// Has the puts that wait for room try again.
    pub fn publish_room(&self) {
        self.is_room_wanted.store(false, SeqCst);
        self.freed.notify();
        self.room.notify();
    }

    /// Call it after a close's last sync.
    pub fn publish_ended(&self) {
        self.has_ended.store(true, SeqCst);
        self.synced.notify();
    }

    /// Refuses later calls, and wakes whatever waits.
    pub fn close(&self) {
        self.is_closed.store(true, SeqCst);
        self.wake_all();
    }

    /// Syncs a segment, the cursor or the directory, and stops the writer if that fails.
    ///
    /// The kernel reports a lost write to only one sync of a descriptor. So these run one at a
    /// time, and none runs after a failure: it could succeed without the write that was lost.
    pub fn run_sync(&self, sync: impl FnOnce() -> Result<()>) -> Result<()> {
        let _one_at_a_time = self.sync_lock.lock();
        self.check_healthy()?;
        sync().map_err(|error| self.fail(error))
    }

    /// Stops the writer until the spool is reopened, since what is on the disk is not known.
    #[cold]
    pub fn fail(&self, error: Error) -> Error {
        tracing::error!(%error, "a sync failed; the spool takes no more records until it is reopened");
        self.counters.count_error(Operation::Sync, &error);
        let cause = self.failure.get_or_init(|| Arc::new(error)).clone();
        self.wake_all();
        Error::SyncFailed { cause }
    }

    fn wake_all(&self) {
        for signal in [
            &self.written,
            &self.synced,
            &self.freed,
            &self.room,
            &self.compression,
        ] {
            signal.notify_fenced();
        }
        self.background.wake();
    }

    #[inline]
    pub fn has_failed(&self) -> bool {
        self.failure.get().is_some()
    }

    /// Every call checks this before it takes a lock.
    #[inline]
    pub fn check_not_forked(&self) -> Result<()> {
        self.opener.check_current()
    }

    #[inline]
    pub fn check_open(&self) -> Result<()> {
        self.check_not_forked()?;
        if self.is_closed.load(SeqCst) {
            return Err(Error::Closed);
        }
        Ok(())
    }

    #[inline]
    pub fn check_healthy(&self) -> Result<()> {
        match self.failure.get() {
            Some(cause) => Err(Error::SyncFailed {
                cause: cause.clone(),
            }),
            None => Ok(()),
        }
    }

    #[inline]
    pub fn check_writable(&self) -> Result<()> {
        self.check_open()?;
        self.check_healthy()
    }

    /// Checks that the spool is open, and has not given up record `seq`.
    #[inline]
    pub fn check_readable(&self, seq: u64) -> Result<()> {
        self.check_open()?;
        let read_seq = self.oldest_seq();
        if seq < read_seq {
            return Err(Error::Reclaimed { seq, read_seq });
        }
        Ok(())
    }
}
