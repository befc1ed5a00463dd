//! The fetcher's side: checking the order of entries, and storing them on disk or in memory.

use std::collections::VecDeque;
use std::path::PathBuf;

use bson::Timestamp;

use crate::format::timestamp::ShowTs;
use crate::format::timestamp::ts_to_bits;
use crate::oplog::{self};
use crate::spool::check_record;
use crate::{Error, OpTime, Result, Spool};

/// Where the stream of entries has got to.
#[derive(Clone, Copy)]
struct Order {
    /// The last entry stored.
    last: Option<OpTime>,
    /// The last entry seen since a resume, whether stored or dropped.
    previous: Option<Timestamp>,
    /// An entry that the target has, and that the fetcher must therefore bring again.
    applied: Option<Timestamp>,
}

pub(super) struct Intake {
    order: Order,
    /// `None` from the hand-over on.
    pub spool: Option<Spool>,
    pub memory: VecDeque<Vec<u8>>,
    pub memory_bytes: usize,
    memory_limit: usize,
    log_dir: PathBuf,
}

impl Intake {
    pub fn new(
        last: Option<OpTime>,
        applied: Option<Timestamp>,
        spool: Option<Spool>,
        memory_limit: usize,
        log_dir: PathBuf,
    ) -> Intake {
        Intake {
            order: Order {
                last,
                previous: None,
                applied: applied.filter(|&applied| last.is_none_or(|last| last.ts < applied)),
            },
            spool,
            memory: VecDeque::new(),
            memory_bytes: 0,
            memory_limit,
            log_dir,
        }
    }

    /// Lets the next entries start from before the last one stored, and returns that one.
    pub fn resume(&mut self) -> Option<OpTime> {
        self.order.previous = None;
        self.order.last
    }

    /// Stores all the new entries or none, and returns how many were dropped as repeats.
    pub fn accept(&mut self, entries: &[&[u8]]) -> Result<usize> {
        let (mut order, mut repeats) = (self.order, 0);
        for (index, entry) in entries.iter().enumerate() {
            repeats += usize::from(!order.admit(index, entry)?);
        }
        let new = &entries[repeats..];
        match &self.spool {
            Some(spool) if new.len() == 1 => _ = spool.put(new[0])?,
            Some(spool) => _ = spool.put_batch(new)?,
            None => self.queue(new)?,
        }
        self.order = order;
        Ok(repeats)
    }

    fn queue(&mut self, entries: &[&[u8]]) -> Result<()> {
        let size: usize = entries.iter().map(|entry| entry.len()).sum();
        if size > 0 && self.memory_bytes > 0 && self.memory_bytes + size > self.memory_limit {
            return Err(Error::Full {
                path: self.log_dir.clone(),
                max_bytes: Some(self.memory_limit as u64),
            });
        }
        self.memory
            .extend(entries.iter().map(|entry| entry.to_vec()));
        self.memory_bytes += size;
        Ok(())
    }

    pub fn take_from_memory(&mut self, max_entries: usize) -> Vec<Vec<u8>> {
        let taken: Vec<_> = self
            .memory
            .drain(..max_entries.min(self.memory.len()))
            .collect();
        self.memory_bytes -= taken.iter().map(Vec::len).sum::<usize>();
        taken
    }
}

impl Order {
    /// Says whether an entry is new.
    #[inline]
    fn admit(&mut self, index: usize, entry: &[u8]) -> Result<bool> {
        check_record(index, entry)?;
        let refuse = |reason: String| Error::InvalidEntry { index, reason };
        let time =
            OpTime::of(entry).ok_or_else(|| refuse(oplog::describe_non_entry(entry).into()))?;
        if ts_to_bits(time.ts) == 0 {
            return Err(refuse(
                "its ts is 0:0, which a checkpoint takes for none".into(),
            ));
        }
        if let Some(previous) = self.previous.filter(|&previous| time.ts <= previous) {
            return Err(Error::OutOfOrder {
                index,
                ts: time.ts,
                previous,
            });
        }
        self.previous = Some(time.ts);
        match self.last {
            Some(last) if time.ts <= last.ts => match (last.term, time.term) {
                // Along one history, terms never fall and a timestamp has only one.
                (Some(stored), Some(term))
                    if term > stored || (term < stored && time.ts == last.ts) =>
                {
                    Err(refuse(format!(
                        "at {} it has term {term}, and a stored entry no older has term {stored}: the \
                     source has rolled back",
                        ShowTs(time.ts)
                    )))
                }
                _ => Ok(false),
            },
            _ => {
                if let Some(applied) = self.applied.take_if(|applied| *applied <= time.ts)
                    && applied != time.ts
                {
                    return Err(refuse(format!(
                        "the entry at {} was applied, and has not come again: the source has \
                         rolled back",
                        ShowTs(applied)
                    )));
                }
                self.last = Some(time);
                Ok(true)
            }
        }
    }
}
