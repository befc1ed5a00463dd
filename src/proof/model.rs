//! A real spool on the simulated disk, checked at every step against a queue in memory.

use std::ops::Range;

use super::ops::{Crash, Op, Setup};
use super::{DIR, Verdict, outcome, record};
use crate::disk::sim::Sim;
use crate::format::fields;
use crate::{Batch, Error, Options, Reader, Result, Spool};

/// What the spool has been told, and what it has promised.
#[derive(Default)]
struct Queue {
    records: Vec<Vec<u8>>,
    batch_ends: Vec<u64>,
    /// How many records have been consumed.
    consumed: u64,
    /// No crash may go back past these two.
    synced_records: u64,
    synced_consumed: u64,
    /// A batch and an advance that failed in a way that leaves their outcome open.
    unsure_batch: Vec<Vec<u8>>,
    unsure_consumed: u64,
    may_lose_unsynced: bool,
    may_be_deleted: bool,
}

impl Queue {
    fn len(&self) -> u64 {
        self.records.len() as u64
    }

    fn append(&mut self, batch: Vec<Vec<u8>>) {
        self.records.extend(batch);
        self.batch_ends.push(self.len());
    }

    fn confirm_all(&mut self) {
        (self.synced_records, self.synced_consumed) = (self.len(), self.consumed);
    }

    /// Checks the positions that an open found, and takes them as the truth from here on.
    fn reconcile(&mut self, written: u64, consumed: u64) -> Verdict {
        let (least_written, least_consumed) = match self.may_lose_unsynced {
            true => (self.synced_records, self.synced_consumed),
            false => (self.len(), self.consumed),
        };
        let unsure_batch = std::mem::take(&mut self.unsure_batch);
        self.append(unsure_batch);
        require!(written >= least_written, "records after {written} are lost");
        require!(
            written == 0 || self.batch_ends.contains(&written),
            "{written} ends no batch"
        );
        let possible = least_consumed..=self.consumed.max(self.unsure_consumed).min(written);
        require!(
            possible.contains(&consumed),
            "{consumed} are consumed, not {possible:?}"
        );
        self.records.truncate(written as usize);
        self.batch_ends.retain(|&end| end <= written);
        (self.consumed, self.unsure_consumed, self.synced_records) = (consumed, 0, written);
        (self.may_lose_unsynced, self.may_be_deleted) = (false, false);
        Ok(())
    }

    fn check(&self, batch: &Batch, expected: Range<u64>) -> Verdict {
        require!(batch.seqs() == expected, "read {batch:?}, not {expected:?}");
        let stored = expected.map(|seq| (seq, &self.records[seq as usize - 1][..]));
        let read = batch.iter().map(|record| (record.seq(), record.bytes()));
        require!(read.eq(stored), "wrong records in {batch:?}");
        Ok(())
    }

    /// The records that a read from `seq` should return.
    fn expect_read(&self, seq: u64, last: u64, records: usize, mut bytes: usize) -> Range<u64> {
        let fits = |&next: &u64| {
            let left = bytes.checked_sub(self.records[next as usize - 1].len());
            bytes = left.unwrap_or(0);
            left.is_some() || next == seq
        };
        seq..seq + (seq..=last).take(records).take_while(fits).count() as u64
    }
}

pub(super) struct Life {
    pub sim: Sim,
    pub crashes: u64,
    queue: Queue,
    setup: Setup,
    /// Opened by the first operation that needs it, so that faults can strike in recovery.
    open: Option<(Spool, Setup)>,
    reader: Option<(Reader, bool)>,
    stamp: u32,
    /// Whether the open could surely make the spare, which a power loss may have taken.
    has_spare: bool,
}

impl Life {
    pub fn new(sim: Sim) -> Life {
        Life {
            sim,
            crashes: 0,
            queue: Queue {
                may_be_deleted: true,
                ..Queue::default()
            },
            setup: Setup::default(),
            open: None,
            reader: None,
            stamp: 0,
            has_spare: false,
        }
    }

    pub fn run(&mut self, ops: impl IntoIterator<Item = Op>) -> Verdict {
        for (index, op) in ops.into_iter().enumerate() {
            self.step(op)
                .map_err(|broken| format!("step {index}, {op:?}: {broken}"))?;
        }
        Ok(())
    }

    /// Crashes once more, and checks that the spool then opens and works.
    pub fn finish(&mut self, crash: Crash) -> Verdict {
        let put = Op::Put { count: 1, len: 0 };
        self.run([
            Op::FreeSpace(None),
            Op::Crash(crash),
            Op::ReadAll,
            put,
            Op::ReadAll,
        ])
    }

    fn step(&mut self, op: Op) -> Verdict {
        match op {
            Op::Configure(setup) => self.setup = setup,
            Op::Schedule { calls, fault } => self.sim.schedule(calls.into(), fault),
            Op::FreeSpace(free) => self.sim.set_free_space(free.map(u64::from)),
            Op::OutOfDescriptors(is_out) => self.sim.set_out_of_descriptors(is_out),
            Op::Crash(crash) => self.crash(crash),
            _ => {
                if self.sim.is_dead() {
                    self.crash(Crash::Kill);
                }
                if let Some((spool, setup)) = self.ensure_open()? {
                    self.operate(&spool, setup, op)?;
                }
            }
        }
        Ok(())
    }

    fn crash(&mut self, crash: Crash) {
        self.crashes += 1;
        self.queue.may_lose_unsynced |= crash != Crash::Kill;
        match crash {
            Crash::PowerLoss => self.sim.lose_power(),
            Crash::Kill | Crash::KillAndEvict => self.sim.kill(),
        }
        if crash == Crash::KillAndEvict {
            self.sim.evict_cache();
        }
        (self.open, self.reader) = (None, None);
    }

    /// A call may also fail if it must open something and cannot.
    fn outcome<T>(&self, result: Result<T>) -> Verdict<Option<T>> {
        match result {
            Err(Error::Io {
                action: "open" | "list" | "sync",
                ..
            }) if self.sim.is_out_of_descriptors() => Ok(None),
            result => outcome(&self.sim, result),
        }
    }

    fn ensure_open(&mut self) -> Verdict<Option<(Spool, Setup)>> {
        if self.open.is_none() {
            let opened = self.setup.apply(Options::simulated(&self.sim)).open(DIR);
            // Only creating a spool needs space.
            if matches!(opened, Err(Error::Full { .. })) && self.queue.may_be_deleted {
                return Ok(None);
            }
            let Some(spool) = self.outcome(opened)? else {
                return Ok(None);
            };
            let stats = spool.stats();
            require!(
                self.queue.may_be_deleted || !spool.recovery().created,
                "the spool is gone"
            );
            if self.queue.may_be_deleted && stats.write_seq == 0 {
                self.queue = Queue::default();
            }
            self.queue.reconcile(stats.write_seq, stats.read_seq - 1)?;
            self.open = Some((spool, self.setup));
            self.has_spare = !self.sim.is_bounded();
        }
        Ok(self.open.clone())
    }

    fn operate(&mut self, spool: &Spool, setup: Setup, op: Op) -> Verdict {
        let (read_seq, write_seq) = (self.queue.consumed + 1, self.queue.len());
        match op {
            Op::Put { count, len } => self.put(spool, setup, count, len)?,
            Op::Read { records, bytes } => {
                let (records, bytes) = (records.into(), bytes.into());
                let expected = self.queue.expect_read(read_seq, write_seq, records, bytes);
                self.check_read(spool.read_batch_within(records, bytes), expected)?;
            }
            Op::ReadAll => self.read_all(spool)?,
            Op::NewReader { ahead, synced_only } => {
                let reader =
                    self.outcome(spool.reader((read_seq + u64::from(ahead)).min(write_seq + 1)))?;
                self.reader = reader.map(|reader| match synced_only {
                    true => (reader.synced_only(), true),
                    false => (reader, false),
                });
            }
            Op::UseReader { records } => self.use_reader(spool, records.into())?,
            Op::Advance { count } => {
                let consumed = write_seq.min(self.queue.consumed + u64::from(count));
                match self.outcome(spool.advance_to(consumed + 1))? {
                    Some(()) => self.queue.consumed = consumed,
                    None => self.queue.unsure_consumed = self.queue.unsure_consumed.max(consumed),
                }
            }
            Op::Sync | Op::Close => {
                let result = if matches!(op, Op::Sync) {
                    spool.sync()
                } else {
                    spool.close()
                };
                let may_fail = self.sim.was_struck() || matches!(op, Op::Close);
                require!(
                    result.is_ok() || may_fail,
                    "a sync needs no descriptor: {result:?}"
                );
                if self.outcome(result)?.is_some() {
                    self.queue.confirm_all();
                }
            }
            Op::WaitSynced => {
                if self.outcome(spool.wait_synced(write_seq))?.is_some() {
                    self.queue.synced_records = write_seq;
                }
            }
            Op::Background { sync_is_due } => {
                spool.background_step(sync_is_due, false);
                if sync_is_due && !self.sim.was_struck() {
                    self.queue.confirm_all();
                }
            }
            Op::Delete => {
                if self.outcome(spool.delete())?.is_some() {
                    require!(!self.sim.exists(DIR), "the directory is left");
                    self.queue = Queue::default();
                }
                self.queue.may_be_deleted = true;
            }
            Op::Configure(_)
            | Op::Schedule { .. }
            | Op::FreeSpace(_)
            | Op::OutOfDescriptors(_)
            | Op::Crash(_) => {
                unreachable!()
            }
        }
        if matches!(op, Op::Close | Op::Delete) {
            (self.open, self.reader) = (None, None);
            return Ok(());
        }
        self.check_stats(spool)
    }

    fn put(&mut self, spool: &Spool, setup: Setup, count: u8, len: u8) -> Verdict {
        let stamps = self.stamp..self.stamp + u32::from(count);
        self.stamp = stamps.end;
        let batch: Vec<_> = stamps.map(|stamp| record(stamp, len.into())).collect();
        let (before, next_seq) = (spool.stats(), self.queue.len() + 1);
        let result = spool.put_batch(&batch);
        let (after, cap) = (spool.stats(), setup.max_bytes().unwrap_or(u64::MAX));
        require!(
            after.disk_bytes <= before.disk_bytes.max(cap),
            "the cap is exceeded"
        );
        match &result {
            _ if self.sim.is_dead() => {}
            Err(Error::TooLarge { size, .. }) if *size > cap => return Ok(()),
            Err(Error::Full { .. }) if self.sim.is_out_of_descriptors() => return Ok(()),
            Err(Error::Full {
                max_bytes: Some(_), ..
            }) if before.depth > 0 => return Ok(()),
            Err(Error::Full { .. }) if self.sim.is_bounded() => {
                let can_shrink = before.depth == 0 && self.has_spare && !self.sim.was_struck();
                require!(
                    !can_shrink || after.segments == 0,
                    "it is drained, and holds {after:?}"
                );
                return Ok(());
            }
            _ => {}
        }
        let is_unsure = self.sim.is_dead() || matches!(result, Err(Error::SyncFailed { .. }));
        match self.outcome(result)? {
            Some(seqs) => {
                require!(!before.sync_failed, "a put succeeded after a failed sync");
                require!(
                    seqs == (next_seq..next_seq + u64::from(count)),
                    "put at {seqs:?}"
                );
                self.queue.append(batch);
                if setup.each_commit() {
                    self.queue.synced_records = self.queue.len();
                }
            }
            None if is_unsure && !before.sync_failed => self.queue.unsure_batch = batch,
            None => {}
        }
        Ok(())
    }

    /// A read that a fault cuts short gives what it has.
    fn check_read(&self, read: Result<Batch>, expected: Range<u64>) -> Verdict<Option<u64>> {
        let Some(batch) = self.outcome(read)? else {
            return Ok(None);
        };
        let is_cut =
            (self.sim.was_struck() || self.sim.is_out_of_descriptors()) && !batch.is_empty();
        let end = if is_cut {
            expected.end.min(batch.seqs().end)
        } else {
            expected.end
        };
        self.queue
            .check(&batch, expected.start..end)
            .map(|()| Some(end))
    }

    fn read_all(&self, spool: &Spool) -> Verdict {
        let (mut seq, end_seq) = (self.queue.consumed + 1, self.queue.len() + 1);
        for batch in spool.read_all() {
            match self.check_read(batch, seq..end_seq)? {
                Some(next) => seq = next,
                None => return Ok(()),
            }
        }
        require!(seq == end_seq, "the backlog ends before {seq}");
        if let Some(last) = self.outcome(spool.last_write_data())? {
            require!(
                last.as_ref() == self.queue.records.last(),
                "wrong last_write_data"
            );
        }
        if let Some(ts) = self.outcome(spool.last_write_ts())? {
            let expected = self.queue.records.last().and_then(|last| fields::ts(last));
            require!(ts == expected, "wrong last_write_ts");
        }
        Ok(())
    }

    fn use_reader(&mut self, spool: &Spool, records: usize) -> Verdict {
        let Some((reader, synced_only)) = &mut self.reader else {
            return Ok(());
        };
        let last = if *synced_only {
            spool.stats().synced_seq
        } else {
            self.queue.len()
        };
        let (seq, read) = (reader.position(), reader.read_batch(records));
        if seq <= self.queue.consumed {
            require!(
                matches!(read, Err(Error::Reclaimed { .. })),
                "read a consumed record"
            );
            return Ok(());
        }
        let expected = self.queue.expect_read(seq, last, records, usize::MAX);
        self.check_read(read, expected).map(drop)
    }

    fn check_stats(&mut self, spool: &Spool) -> Verdict {
        if self.sim.is_dead() {
            return Ok(());
        }
        let (stats, queue) = (spool.stats(), &mut self.queue);
        let expected = (
            queue.len(),
            queue.consumed + 1,
            queue.len() - queue.consumed,
        );
        require!(
            (stats.write_seq, stats.read_seq, stats.depth) == expected,
            "wrong {stats:?}"
        );
        require!(
            stats.synced_seq >= queue.synced_records,
            "synced_seq fell: {stats:?}"
        );
        queue.synced_records = stats.synced_seq;
        if !self.sim.was_struck() {
            require!(!stats.sync_failed, "no sync has failed: {stats:?}");
            let on_disk = self.sim.bytes_in_files(".seg");
            require!(
                stats.disk_bytes == on_disk,
                "segments take {on_disk} bytes: {stats:?}"
            );
        }
        Ok(())
    }
}
