//! The stages between an entry and a batch: validate, decode, assemble, map and batch.

use bson::Timestamp;

use super::batcher::Batcher;
use crate::format::fields;
use crate::oplog::assembler::TransactionAssembler;
use crate::oplog::decoder::Decoder;
use crate::oplog::describe_non_entry;
use crate::oplog::entry::TransactionPart;
use crate::oplog::event::TargetEvent;
use crate::oplog::mapping::{NamespaceMapper, UuidMap};
use crate::oplog::position::{EntryId, Position, SequenceError, SequenceValidator};
use crate::target::error::{ReplayError, Result};

pub(super) struct Pipeline {
    validator: SequenceValidator,
    decoder: Decoder,
    assembler: TransactionAssembler,
    mapper: NamespaceMapper,
    routes: Option<UuidMap>,
    pub batcher: Batcher,
    /// Entries up to this one were applied by an earlier run, and only restore open transactions.
    resumed_ts: Option<Timestamp>,
    /// The events of the current entry.
    mapped: Vec<TargetEvent>,
}

impl Pipeline {
    pub fn new(mapper: NamespaceMapper, routes: Option<UuidMap>, resumed: Position) -> Pipeline {
        Pipeline {
            validator: SequenceValidator::new(resumed),
            decoder: Decoder::default(),
            assembler: TransactionAssembler::default(),
            mapper,
            routes,
            batcher: Batcher::new(resumed),
            resumed_ts: resumed.applied_ts(),
            mapped: Vec::new(),
        }
    }

    /// Returns the events that the entry adds to the batch. After an error the batch is unchanged.
    pub fn push_entry(&mut self, bytes: &[u8], seq: Option<u64>) -> Result<&[TargetEvent]> {
        let Some(ts) = fields::ts(bytes) else {
            let reason = describe_non_entry(bytes);
            return Err(ReplayError::NotAnEntry { seq, reason });
        };
        let (entry, is_new) = (EntryId { ts, seq }, Some(ts) > self.resumed_ts);
        self.mapped.clear();
        let result = match self.validator.check_entry(entry, bytes) {
            Ok(false) => self.transform_entry(bytes, entry, is_new),
            Ok(true) => Ok(()),
            Err(SequenceError::OutOfOrder(reason)) => Err(reason),
            Err(SequenceError::CannotResume(reason)) => {
                return Err(ReplayError::CannotResume { reason });
            }
        };
        result.map_err(|reason| ReplayError::invalid_entry(entry, reason))?;
        if !is_new {
            return Ok(&[]);
        }
        let open = self.assembler.iter().map(|open| open.first);
        let oldest_open = open.min_by_key(|first| first.ts);
        Ok(self
            .batcher
            .push_entry(entry, oldest_open, &mut self.mapped))
    }

    fn transform_entry(
        &mut self,
        bytes: &[u8],
        entry: EntryId,
        is_new: bool,
    ) -> Result<(), String> {
        let part = TransactionPart::parse(bytes);
        if !is_new && part.is_none() {
            return Ok(());
        }
        let events = self.decoder.decode_entry(bytes, entry)?;
        let assembled = part.map_or(Ok(()), |part| {
            self.assembler.assemble_entry(entry, &part, events)
        });
        // A transaction that ended in an earlier run may have begun before the resume point.
        if !is_new {
            return Ok(());
        }
        assembled?;
        for event in events.drain(..) {
            self.mapped
                .extend(self.mapper.map_event(event, self.routes.as_ref())?);
        }
        Ok(())
    }

    /// The first entry of each open transaction, oldest first.
    pub fn list_open_transactions(&self) -> Vec<EntryId> {
        let mut entries = Vec::from_iter(self.assembler.iter().map(|open| open.first));
        entries.sort_unstable_by_key(|first| first.ts);
        entries
    }
}
