//! What a worker's handles and threads share.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use parking_lot::Mutex;

use super::attempts::AttemptTable;
use super::notifier::Notifier;
use super::scheduler::Scheduler;
use super::source::Source;
use crate::concurrency::{Signal, Wakeup};
use crate::delivery::{DeadLetterStore, Reserve};
use crate::disk::Process;
use crate::format::attempts::RecordKey;
use crate::format::consumer::WorkerFile;
use crate::metrics::Registration;
use crate::{Error, Result, Spool};

pub(super) struct Shared {
    pub name: String,
    pub spool: Spool,
    pub scheduler: Arc<Mutex<Scheduler>>,
    pub registrations: Mutex<Vec<Registration>>,
    pub dead_letters: DeadLetterStore,
    pub notifier: Arc<Notifier>,
    pub upkeep: Arc<Wakeup>,
    /// It changes under the scheduler's lock.
    pub has_started: AtomicBool,
    has_ended: AtomicBool,
    /// Notified when the worker may have become idle, and when it has ended.
    pub progress: Signal,
    pub opener: Process,
}

impl Shared {
    pub fn open(spool: &Spool, name: &str) -> Result<Shared> {
        let consumer = spool.consumer(name)?;
        let (dir, options) = spool.get_environment()?;
        let position = consumer.position();
        let attempts_name = WorkerFile::Attempts.get_name(name);
        let (mut table, recovered) = AttemptTable::open(&dir, &attempts_name, spool, position)?;
        if !options.positioned_writes && !spool.stats().sync_failed {
            table.map_file();
        }
        if !recovered.interrupted_seqs.is_empty() {
            tracing::warn!(worker = ?name, seqs = ?recovered.interrupted_seqs, "the last run ended while these records were handled");
        }

        let reserve_name = WorkerFile::Reserve.get_name(name);
        let reserve = Reserve::new(dir.clone(), reserve_name, 1, options.segment_limit());
        reserve.grow_for_shard(0, u64::MAX);
        let dead_letters =
            DeadLetterStore::new(dir, WorkerFile::DeadLetters.get_name(name), &options)
                .with_reserve(Arc::new(reserve));
        let set_aside = match find_set_aside(&dead_letters, position) {
            Err(error @ (Error::Corrupt { .. } | Error::Gap { .. })) => {
                tracing::warn!(worker = ?name, %error, "cannot read the dead letters");
                BTreeMap::new()
            }
            found => found?,
        };
        dead_letters.close();

        let (notifier, upkeep) = (Arc::<Notifier>::default(), Arc::<Wakeup>::default());
        let mut source = Source::new(consumer, recovered.finished, notifier.clone().into());
        source.skip_finished()?;
        let mut scheduler = Scheduler::new(
            spool.clone(),
            source,
            table,
            notifier.clone(),
            upkeep.clone(),
        );
        scheduler.set_aside = set_aside;
        scheduler.totals.interruptions = recovered.interrupted_seqs.len() as u64;
        Ok(Shared {
            name: name.into(),
            spool: spool.clone(),
            scheduler: Arc::new(Mutex::new(scheduler)),
            registrations: Mutex::default(),
            dead_letters,
            notifier,
            upkeep,
            has_started: AtomicBool::new(false),
            has_ended: AtomicBool::new(false),
            progress: Signal::default(),
            opener: Process::current(),
        })
    }

    pub fn has_ended(&self) -> bool {
        self.has_ended.load(SeqCst)
    }

    /// Call it once no handler runs, and nothing more will be stored.
    pub fn end_run(&self) {
        let mut registrations = self.registrations.lock();
        registrations.clear();
        self.scheduler.lock().release();
        self.has_ended.store(true, SeqCst);
        drop(registrations);
        self.progress.notify();
        self.notifier.notify_all();
    }
}

/// The CRC of each record that has a letter, and is still to come: from `first_seq` on, or as a resubmission.
/// A letter is durable before its record is finished, and a number alone can have been reassigned by a repair.
fn find_set_aside(store: &DeadLetterStore, first_seq: u64) -> Result<BTreeMap<RecordKey, u32>> {
    let (mut checksums, resubmitted) = (BTreeMap::new(), store.read_resubmitted()?);
    store.visit_letters(|letter| {
        let key = RecordKey {
            letter_seq: letter.note.replaces.unwrap_or(0),
            seq: letter.note.seqs.start,
        };
        let is_to_come = match letter.note.replaces {
            Some(letter_seq) => resubmitted.contains_seq(letter.store_id, letter_seq),
            None => key.seq >= first_seq,
        };
        if let Some(record) = letter.record.filter(|_| is_to_come) {
            checksums.insert(key, crc32fast::hash(record.bytes()));
        }
    })?;
    Ok(checksums)
}
