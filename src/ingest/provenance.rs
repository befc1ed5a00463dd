//! Telling a shard's own events from records that came from elsewhere, whose keys would be wrong.

use std::ops::Range;
use std::path::Path;

use super::event::StoredEvent;
use crate::format::manifest::shard_of;
use crate::{Error, Record, Result, Spool};

const RECORDS_PER_READ: usize = 1024;

/// What is true of each event that a shard took itself.
#[derive(Clone, Debug)]
pub(crate) struct Provenance {
    pub shard: u32,
    pub shard_count: u32,
    pub imported: Vec<Range<u64>>,
}

impl Provenance {
    /// The event in `record`, unless it is not one of this shard's.
    pub fn event<'a>(&self, record: Record<'a>) -> Option<StoredEvent<'a>> {
        let event = StoredEvent::parse(record.bytes())?;
        let is_own = event.seq == record.seq()
            && self.has_tenant_of(&event)
            && !self.imported.iter().any(|seqs| seqs.contains(&event.seq));
        is_own.then_some(event)
    }

    fn has_tenant_of(&self, event: &StoredEvent<'_>) -> bool {
        shard_of(event.tenant_id, self.shard_count) == self.shard
    }

    /// Fails if the spool's last event was written by another shard. This is for a shard with no
    /// stored state, which would name its spool.
    pub fn check_last_event(&self, spool: &Spool) -> Result<()> {
        let record = spool.last_write_data()?.unwrap_or_default();
        match StoredEvent::parse(&record) {
            Some(event) if event.seq == spool.stats().write_seq && !self.has_tenant_of(&event) => {
                Err(wrong_spool(spool.dir()))
            }
            _ => Ok(()),
        }
    }

    /// Fails if the records that are next for the sink are not this shard's.
    pub fn check_next_records(&self, spool: &Spool) -> Result<()> {
        let first = spool.stats().read_seq;
        let mut reader = spool.reader(first)?;
        let mut end = first;
        let mut max_records = 1;
        // Damage does not keep a shard from taking events. Delivery reports it.
        while let Ok(batch) = reader.read_batch(max_records) {
            let foreign = batch
                .iter()
                .take_while(|&record| self.event(record).is_none());
            end += foreign.count() as u64;
            if batch.is_empty() || end < batch.seqs().end {
                break;
            }
            max_records = RECORDS_PER_READ;
        }
        if end == first {
            return Ok(());
        }
        let (dir, last) = (spool.dir(), end - 1);
        Err(Error::CannotResume {
            reason: format!(
                "records {first} to {last} of {dir:?} are not events that this shard took, as \
                 after an import, and their keys could be those of other events. Deliver events \
                 by opening their own directory with the sink, and give up these records with \
                 `oplog-spool advance {dir:?} --through-seq {last}`"
            ),
        })
    }
}

pub(super) fn wrong_spool(dir: &Path) -> Error {
    Error::CannotResume {
        reason: format!(
            "{dir:?} is not the spool that this shard wrote, and its events could get the keys of \
             others. Put the shard's own folder back"
        ),
    }
}
