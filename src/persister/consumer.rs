//! The consumer's side: what has been delivered, and which of it may be acknowledged.

use std::collections::VecDeque;

use bson::Timestamp;

use super::entries::Entries;
use super::transactions::{Position, Reread, Restart, Transactions};
use crate::oplog::{self, Entry};
use crate::{Batch, Error, Reader, Record, Result};

/// An entry that has been delivered. Its `restart` holds for the entries up to the next mark.
#[derive(Clone, Copy)]
pub(super) struct Mark {
    pub position: Position,
    pub restart: Restart,
}

#[derive(Default)]
pub(super) struct Consumer {
    /// `None` once every spooled entry has been delivered.
    pub reader: Option<Reader>,
    /// The first spooled record that has not been read.
    next_seq: u64,
    transactions: Transactions,
    /// From the last acknowledged entry on. The last entry that was read always has one.
    marks: VecDeque<Mark>,
    /// `Some` until the entries up to the checkpoint's `applied` have been read again.
    reread: Option<Reread>,
    /// What that left to deliver, before any other entry.
    redelivery: VecDeque<Vec<u8>>,
}

impl Consumer {
    pub fn new(reader: Option<Reader>, applied: Option<Timestamp>) -> Consumer {
        Consumer {
            next_seq: reader.as_ref().map_or(0, Reader::position),
            reader,
            reread: applied.map(|applied| Reread {
                applied,
                held: VecDeque::new(),
            }),
            ..Consumer::default()
        }
    }

    /// Whether the next entries must go to [`Consumer::reread_spooled`] or
    /// [`Consumer::reread_queued`], since they may have been applied.
    pub fn is_rereading(&self) -> bool {
        self.reread.is_some()
    }

    /// Takes the entries of `batch` up to `applied`, and leaves the reader at the first of the rest.
    pub fn reread_spooled(&mut self, batch: &Batch) -> Result<()> {
        for record in batch {
            let taken = self.reread_entry(record.bytes(), record.seq() + 1);
            if !matches!(taken, Ok(true)) {
                self.seek(record.seq())?;
                return taken.map(drop);
            }
        }
        Ok(())
    }

    /// Takes an entry from memory, unless it is later than `applied`. Says whether it did.
    pub fn reread_queued(&mut self, bytes: &[u8]) -> Result<bool> {
        self.reread_entry(bytes, self.next_seq)
    }

    fn reread_entry(&mut self, bytes: &[u8], next_seq: u64) -> Result<bool> {
        let entry = parse(bytes)?;
        let Some(mut reread) = self.reread.take() else {
            return Ok(false);
        };
        let is_applied = entry.time.ts <= reread.applied;
        if is_applied {
            self.observe_and_mark(&entry, bytes, next_seq);
            self.forget_before(entry.time.ts);
            reread.push(bytes, self.transactions.is_open_in_session_of(&entry));
        }
        if entry.time.ts < reread.applied {
            self.reread = Some(reread);
        } else {
            self.redelivery = reread.held;
        }
        Ok(is_applied)
    }

    /// The next entries of the transactions that were open at the last acknowledgement.
    pub fn redeliver(&mut self, max_entries: usize) -> Option<Entries> {
        let count = max_entries.min(self.redelivery.len());
        (count > 0).then(|| Entries {
            queued: self.redelivery.drain(..count).collect(),
            ..Entries::default()
        })
    }

    /// Notes entries from the spool as delivered.
    pub fn deliver_spooled(&mut self, batch: Batch) -> Result<Entries> {
        let (marked, transactions) = (self.marks.len(), self.transactions.clone());
        if let Err(error) = self.mark_spooled(&batch) {
            // Someone else has written to the spool. Stay before it, so that nothing is skipped.
            self.marks.truncate(marked);
            self.transactions = transactions;
            self.seek(batch.seqs().start)?;
            return Err(error);
        }
        self.next_seq = batch.seqs().end;
        Ok(Entries {
            ack_ts: self.ack_ts_since(marked),
            spooled: Some(batch),
            queued: Vec::new(),
        })
    }

    /// Finding an entry's `ts` costs more than reading it, so only the last one is marked, and
    /// those on both sides of a change of `restart`.
    fn mark_spooled(&mut self, batch: &Batch) -> Result<()> {
        let before_batch = self.last_position();
        let mut previous_record: Option<Record<'_>> = None;
        for record in batch {
            let is_last = record.seq() + 1 == batch.seqs().end;
            if is_last || oplog::is_command(record.bytes()) {
                let previous = match previous_record {
                    Some(previous) => Some(Position {
                        time: parse(previous.bytes())?.time,
                        next_seq: record.seq(),
                    }),
                    None => before_batch,
                };
                let (entry, before) = (parse(record.bytes())?, self.transactions.restart());
                self.transactions.observe(&entry, record.bytes(), previous);
                let restart = self.transactions.restart();
                if restart != before
                    && previous != self.last_position()
                    && let Some(position) = previous
                {
                    self.mark(position, before);
                }
                if restart != before || is_last {
                    let (time, next_seq) = (entry.time, record.seq() + 1);
                    self.mark(Position { time, next_seq }, restart);
                }
            }
            previous_record = Some(record);
        }
        Ok(())
    }

    /// Notes entries from memory as delivered. Each is marked, as it cannot be looked up later.
    pub fn deliver_queued(&mut self, queued: Vec<Vec<u8>>) -> Result<Entries> {
        let marked = self.marks.len();
        for bytes in &queued {
            self.observe_and_mark(&parse(bytes)?, bytes, self.next_seq);
        }
        Ok(Entries {
            ack_ts: self.ack_ts_since(marked),
            spooled: None,
            queued,
        })
    }

    fn observe_and_mark(&mut self, entry: &Entry<'_>, bytes: &[u8], next_seq: u64) {
        if oplog::is_command(bytes) {
            let previous = self.last_position();
            self.transactions.observe(entry, bytes, previous);
        }
        let time = entry.time;
        self.mark(Position { time, next_seq }, self.transactions.restart());
        self.next_seq = next_seq;
    }

    fn mark(&mut self, position: Position, restart: Restart) {
        self.marks.push_back(Mark { position, restart });
    }

    fn last_position(&self) -> Option<Position> {
        self.marks.back().map(|mark| mark.position)
    }

    fn seek(&mut self, seq: u64) -> Result<()> {
        match &mut self.reader {
            Some(reader) => reader.seek(seq),
            None => Ok(()),
        }
    }

    fn ack_ts_since(&self, marked: usize) -> Option<Timestamp> {
        let marks = || self.marks.range(marked..);
        let between_transactions = marks().rfind(|mark| mark.restart == Restart::Here);
        let mark = between_transactions
            .or_else(|| marks().rfind(|mark| mark.restart != Restart::Unmoved))?;
        Some(mark.position.time.ts)
    }

    /// The last mark at or before `ts`, which is later than any acknowledgement so far.
    pub fn mark_for(&self, ts: Timestamp) -> Result<Option<Mark>> {
        let refuse = |reason| Err(Error::InvalidAck { ts, reason });
        if self.last_position().is_none_or(|last| ts > last.time.ts) {
            return refuse("it is later than the last entry delivered");
        }
        let count = self
            .marks
            .partition_point(|mark| mark.position.time.ts <= ts);
        match count.checked_sub(1).map(|index| self.marks[index]) {
            Some(mark) if mark.restart == Restart::Unmoved => {
                refuse("a transaction is open there; acknowledge the `ack_ts` of a pull")
            }
            mark => Ok(mark),
        }
    }

    /// Keeps the mark that holds for `ts`, and the later ones.
    pub fn forget_before(&mut self, ts: Timestamp) {
        let count = self
            .marks
            .partition_point(|mark| mark.position.time.ts <= ts);
        self.marks.drain(..count.saturating_sub(1));
    }
}

fn parse(bytes: &[u8]) -> Result<Entry<'_>> {
    Entry::parse(bytes).ok_or_else(|| Error::InvalidEntry {
        index: 0,
        reason: oplog::describe_non_entry(bytes).into(),
    })
}
