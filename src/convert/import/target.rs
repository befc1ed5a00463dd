//! The spool that an import fills, and what becomes of it after a failure.

use std::path::Path;

use super::error::{Aftermath, ImportCause, ImportError};
use super::order::OrderCheck;
use super::sink::Sink;
use crate::{Error, Options, Spool};

pub(super) struct Target {
    spool: Spool,
    is_new: bool,
    append: bool,
    skip: u64,
    /// The records of the input that are skipped or put.
    done: u64,
    order: OrderCheck,
}

impl Target {
    pub fn open(
        dir: &Path,
        options: &Options,
        append: bool,
        skip: u64,
    ) -> Result<Target, ImportCause> {
        let (spool, was_absent) = match options.clone().create(false).retaining_as_found().open(dir)
        {
            Err(Error::NotFound { .. }) => (options.open(dir)?, true),
            opened => (opened?, false),
        };
        // Another process may have created and filled it between the two opens.
        let is_empty = spool.stats().write_seq == 0;
        if !is_empty && !append {
            return Err(ImportCause::NotEmpty);
        }
        Ok(Target {
            order: OrderCheck::after(spool.last_write_data()?),
            spool,
            is_new: was_absent && is_empty,
            append,
            skip,
            done: 0,
        })
    }

    /// Whether the records that go in before a failure stay.
    pub fn keeps_records(&self) -> bool {
        self.append || !self.is_new
    }

    /// Closes the spool, or removes it, and returns how many records went in.
    pub fn finish(self, copied: Result<(), ImportCause>) -> Result<u64, ImportError> {
        let Err(cause) = copied.and_then(|()| self.complete()) else {
            self.order.warn();
            return Ok(self.imported());
        };
        let aftermath = self.wind_up();
        let aftermath = aftermath.unwrap_or_else(|error| Aftermath::Unknown(error.into()));
        Err(ImportError { cause, aftermath })
    }

    fn imported(&self) -> u64 {
        self.done.saturating_sub(self.skip)
    }

    fn complete(&self) -> Result<(), ImportCause> {
        let (records, skip) = (self.done, self.skip);
        if records < skip {
            return Err(ImportCause::TooFewToSkip { records, skip });
        }
        // A close that failed to sync would leave no handle to remove the spool with.
        self.spool.sync()?;
        Ok(self.spool.close()?)
    }

    fn wind_up(&self) -> Result<Aftermath, Error> {
        let (imported, skip) = (self.imported(), self.done);
        let is_removed = !self.keeps_records() || (self.is_new && imported == 0);
        if is_removed {
            self.spool.delete()?;
        } else {
            self.spool.sync()?;
            self.spool.close()?;
            self.order.warn();
        }
        Ok(match imported {
            0 => Aftermath::Unchanged,
            _ if is_removed => Aftermath::Removed,
            _ => Aftermath::Kept { imported, skip },
        })
    }
}

impl Sink for Target {
    fn next_number(&self) -> u64 {
        self.done + 1
    }

    fn put(&mut self, records: &[&[u8]]) -> Result<(), ImportCause> {
        let count = records.len() as u64;
        let skipped = self.skip.saturating_sub(self.done).min(count);
        let kept = &records[skipped as usize..];
        self.spool.put_batch(kept)?;
        for (record, number) in kept.iter().zip(self.next_number() + skipped..) {
            self.order.observe(number, record);
        }
        self.done += count;
        Ok(())
    }
}
