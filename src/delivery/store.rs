//! The dead letters of one worker or one shard: a spool, and two marker files beside it.
//!
//! A spool can remove only its oldest records, so one file marks the letters that are removed. The
//! other marks those that are resubmitted, and exists only while there are any. The owner polls it.
//!
//! Every change is made under the spool's lock. The owner closes the spool within about a second,
//! so another process can resubmit or purge letters while the owner runs.

use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use bson::Uuid;
use parking_lot::Mutex;

use super::letter::{LetterAssembler, Note, StoredLetter};
use super::letter_set::LetterSet;
use super::reserve::Reserve;
use crate::concurrency::Deadline;
use crate::disk::Dir;
use crate::format::seq_set::SeqSet;
use crate::log::checked_file::{decode_checked, store_checked};
use crate::{Durability, Error, Options, Result, Spool, record_from_value};

const REMOVED_SUFFIX: &str = ".removed";
const RESUBMITTED_SUFFIX: &str = ".resubmitted";
/// An upper bound on the size of a note.
const NOTE_BYTES: u64 = 8 << 10;
/// Opening and closing take several syncs, so a burst of letters shares them.
const MAX_OPEN_TIME: Duration = Duration::from_secs(1);
const LOCK_TIMEOUT: Duration = Duration::from_secs(5);
const LOCK_POLL_INTERVAL: Duration = Duration::from_millis(5);
/// How long the owner leaves the lock free after [`MAX_OPEN_TIME`], so that others can take it.
const REOPEN_DELAY: Duration = Duration::from_millis(25);
const MAX_RESUBMITTED_LETTERS: usize = 256;
const MAX_RESUBMITTED_BYTES: usize = 4 << 20;

pub(crate) struct DeadLetterStore {
    parent: Dir,
    name: String,
    options: Options,
    reserve: Option<Arc<Reserve>>,
    state: Mutex<State>,
}

enum State {
    Closed { reopen_at: Deadline },
    Open { spool: Spool, opened_at: Instant },
}

impl State {
    fn closed_for(delay: Duration) -> State {
        let reopen_at = Deadline::after(delay);
        State::Closed { reopen_at }
    }
}

impl DeadLetterStore {
    /// The store `name` in `parent`. Its cap is as large as that of `source_options`.
    pub fn new(parent: Dir, name: String, source_options: &Options) -> DeadLetterStore {
        let options = source_options.clone().without_retention();
        let mut options = options.durability(Durability::EachCommit);
        options.max_bytes = options.max_bytes.map(|cap| cap.saturating_add(NOTE_BYTES));
        DeadLetterStore {
            parent,
            name,
            options,
            reserve: None,
            state: Mutex::new(State::closed_for(Duration::ZERO)),
        }
    }

    /// Has writes take the space of `reserve` when the disk is full.
    pub fn with_reserve(mut self, reserve: Arc<Reserve>) -> DeadLetterStore {
        self.reserve = Some(reserve);
        self
    }

    /// The directory of its spool, which exists once it has had a letter.
    pub fn open_spool_directory(&self) -> Result<Dir> {
        self.options.open_dir(&self.parent.join(&self.name))
    }

    /// Returns once the letter is durable.
    pub fn add_letter(&self, note: &Note, record: Option<&[u8]>) -> Result<()> {
        self.run_write(true, |spool| {
            // A crash may have come between adding it and acknowledging its record.
            let last = spool.last_write_data()?.unwrap_or_default();
            if bson::deserialize_from_slice(&last).is_ok_and(|last| note.is_duplicate_of(&last))
                && record.is_none_or(|record| {
                    spool
                        .get(spool.stats().write_seq - 1)
                        .is_ok_and(|last| last == record)
                })
            {
                return spool.sync();
            }
            let note = record_from_value(note)?;
            let records = Vec::from_iter(record.into_iter().chain([&note[..]]));
            spool.put_batch(&records).map(drop)
        })
    }

    /// Calls `visit` with each letter in the spool. It stops at damage, so later ones are missed and
    /// their records are offered again.
    pub fn visit_letters(&self, mut visit: impl FnMut(StoredLetter)) -> Result<()> {
        ignore_missing_spool(self.with_spool(false, |spool| {
            let mut assembler = LetterAssembler::new(spool.id());
            for batch in spool.read_all() {
                let batch = match batch {
                    Err(Error::Corrupt { .. } | Error::Gap { .. }) => break,
                    batch => batch?,
                };
                let records = batch.owned_records();
                records
                    .filter_map(|record| assembler.push_record(record))
                    .for_each(&mut visit);
            }
            Ok(())
        }))
    }

    /// The records of `instance` from `first_seq` on that have been set aside, even if their letters
    /// were recently removed.
    pub fn find_set_aside(&self, instance: Uuid, first_seq: u64) -> Result<SeqSet> {
        let mut found = SeqSet::default();
        self.visit_letters(|StoredLetter { note, .. }| {
            if note.instance == instance && note.seqs.end > first_seq {
                found.insert(note.seqs);
            }
        })?;
        // Read last: a letter is marked as removed before it leaves the spool.
        let removed = self.read_removed().unwrap_or_default();
        if let Some(seqs) = removed.get_source_seqs(instance) {
            found.extend(seqs.iter());
        }
        found.remove(0..first_seq);
        Ok(found)
    }

    pub fn read_removed(&self) -> Result<LetterSet> {
        self.read_markers(REMOVED_SUFFIX)
    }

    /// After a crash, it can still name letters that are removed.
    pub fn read_resubmitted(&self) -> Result<LetterSet> {
        self.read_markers(RESUBMITTED_SUFFIX)
    }

    /// Durably marks `letters` for the owner to take back.
    pub fn mark_resubmitted(&self, letters: &LetterSet) -> Result<()> {
        self.run_write(false, |spool| {
            let mut resubmitted = self.read_resubmitted()?;
            resubmitted.merge(letters);
            self.store_resubmitted(spool, resubmitted).map(drop)
        })
    }

    /// Durably removes `letters`. On a full disk this succeeds if they are the oldest ones.
    pub fn remove_letters(&self, letters: &LetterSet) -> Result<()> {
        let remove = |spool: &Spool| {
            if !letters.is_for_store(spool.id()) {
                return Ok(());
            }
            let (read_seq, mut removed) = (spool.stats().read_seq, self.read_removed()?);
            removed.merge(letters);
            removed.store_seqs.remove_ranges_before(read_seq);
            let stored = self.store_markers(REMOVED_SUFFIX, &removed);
            spool.advance_to(removed.store_seqs.find_first_missing(read_seq))?;
            spool.sync()?;
            stored?;
            self.store_resubmitted(spool, self.read_resubmitted()?)?;
            Ok(())
        };
        let removed = match self.run_write(false, remove) {
            // The failure has closed the spool, which frees the space of what it advanced past.
            Err(Error::Full { .. }) => self.run_write(false, remove),
            removed => removed,
        };
        ignore_missing_spool(removed)
    }

    /// The oldest resubmitted letters that are not in `excluded`. Each has a record, and stays
    /// resubmitted until it is removed. While there are none, this is one failed `open`.
    pub fn load_resubmitted(&self, excluded: &LetterSet) -> Result<Vec<StoredLetter>> {
        let mut pending = self.read_resubmitted()?;
        pending.subtract(excluded);
        if pending.is_empty() {
            return Ok(Vec::new());
        }
        // If the spool has been deleted, a new one has no letter that the markers name.
        self.run_write(true, |spool| {
            let mut resubmitted = self.store_resubmitted(spool, self.read_resubmitted()?)?;
            let mut pending = resubmitted.clone();
            pending.subtract(excluded);
            let (letters, unreadable) = read_letters(spool, &pending.store_seqs)?;
            if !unreadable.is_empty() {
                tracing::warn!(dir = ?spool.dir(), "resubmitted dead letters are unreadable, and are skipped");
                resubmitted.store_seqs.subtract(&unreadable);
                self.store_resubmitted(spool, resubmitted)?;
            }
            Ok(letters)
        })
    }

    /// The owner calls this regularly.
    pub fn close_if_due(&self) {
        let mut state = self.state.lock();
        if matches!(*state, State::Open { opened_at, .. } if opened_at.elapsed() >= MAX_OPEN_TIME) {
            // The delay starts once the first assignment has closed the spool.
            *state = State::closed_for(Duration::ZERO);
            *state = State::closed_for(REOPEN_DELAY);
        }
    }

    /// Every change is durable already, so a failure to close loses nothing.
    pub fn close(&self) {
        *self.state.lock() = State::closed_for(Duration::ZERO);
    }

    fn run_write<T>(&self, create: bool, write: impl Fn(&Spool) -> Result<T>) -> Result<T> {
        match &self.reserve {
            Some(reserve) => reserve.run_dead_letter_write(|| self.with_spool(create, &write)),
            None => self.with_spool(create, write),
        }
    }

    /// Runs `action` under the spool's lock. An error closes the spool.
    fn with_spool<T>(&self, create: bool, action: impl FnOnce(&Spool) -> Result<T>) -> Result<T> {
        let mut state = self.state.lock();
        let (spool, opened_at) =
            match std::mem::replace(&mut *state, State::closed_for(Duration::ZERO)) {
                State::Open { spool, opened_at } => (spool, opened_at),
                State::Closed { reopen_at } => {
                    thread::sleep(reopen_at.remaining());
                    (self.open_spool(create)?, Instant::now())
                }
            };
        let value = action(&spool)?;
        *state = State::Open { spool, opened_at };
        Ok(value)
    }

    fn open_spool(&self, create: bool) -> Result<Spool> {
        let options = self.options.clone().create(create);
        let deadline = Deadline::after(LOCK_TIMEOUT);
        loop {
            match options.open(self.parent.join(&self.name)) {
                Err(Error::Locked { .. }) if !deadline.has_passed() => {
                    thread::sleep(LOCK_POLL_INTERVAL);
                }
                opened => return opened,
            }
        }
    }

    /// Stores and returns those of `resubmitted` that are still in `spool`.
    fn store_resubmitted(&self, spool: &Spool, mut resubmitted: LetterSet) -> Result<LetterSet> {
        if !resubmitted.is_for_store(spool.id()) {
            resubmitted = LetterSet::default();
        }
        resubmitted.subtract(&self.read_removed()?);
        resubmitted.store_seqs.remove(0..spool.stats().read_seq);
        if resubmitted.is_empty() {
            // If a power loss restores the file, it names only removed letters.
            self.parent
                .remove(self.get_marker_name(RESUBMITTED_SUFFIX))?;
        } else {
            self.store_markers(RESUBMITTED_SUFFIX, &resubmitted)?;
        }
        Ok(resubmitted)
    }

    fn get_marker_name(&self, suffix: &str) -> String {
        format!("{}{suffix}", self.name)
    }

    fn read_markers(&self, suffix: &str) -> Result<LetterSet> {
        let name = self.get_marker_name(suffix);
        let Some(bytes) = self.parent.read(&name, usize::MAX)? else {
            return Ok(LetterSet::default());
        };
        let reason = "its checksum does not match. It holds no record: remove it, and then \
                      resubmit or purge its dead letters again";
        decode_checked(&bytes).ok_or_else(|| Error::corrupt_file(self.parent.join(name), reason))
    }

    fn store_markers(&self, suffix: &str, letters: &LetterSet) -> Result<()> {
        store_checked(&self.parent, &self.get_marker_name(suffix), letters)
    }
}

fn ignore_missing_spool(result: Result<()>) -> Result<()> {
    match result {
        Err(Error::NotFound { .. }) => Ok(()),
        result => result,
    }
}

/// Reads the first letters among `store_seqs`. It also returns the records that it passed, because
/// they are lost or are not part of a letter with a record.
fn read_letters(spool: &Spool, store_seqs: &SeqSet) -> Result<(Vec<StoredLetter>, SeqSet)> {
    let (mut letters, mut unreadable, mut byte_count) = (Vec::new(), SeqSet::default(), 0);
    let mut assembler = LetterAssembler::new(spool.id());
    let (mut reader, end_seq) = (
        spool.reader(spool.stats().read_seq)?,
        spool.stats().write_seq + 1,
    );
    for seqs in store_seqs.iter() {
        let mut seq = seqs.start;
        while seq < seqs.end.min(end_seq) {
            reader.seek(seq)?;
            let record = match reader.read_batch(1) {
                Ok(batch) => batch.owned_records().next(),
                Err(Error::Gap { .. } | Error::Corrupt { .. }) => None,
                Err(error) => return Err(error),
            };
            unreadable.insert(seq..seq + 1);
            seq += 1;
            if let Some(letter) = record.and_then(|record| assembler.push_record(record))
                && let Some(record) = &letter.record
            {
                unreadable.remove(letter.store_seqs.clone());
                byte_count += record.bytes().len();
                letters.push(letter);
                if letters.len() == MAX_RESUBMITTED_LETTERS || byte_count >= MAX_RESUBMITTED_BYTES {
                    return Ok((letters, unreadable));
                }
            }
        }
        unreadable.insert(seq..seqs.end);
    }
    Ok((letters, unreadable))
}
