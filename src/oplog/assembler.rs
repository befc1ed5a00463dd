//! The second stage: holding a split or prepared transaction's events until it commits.

use std::mem;

use super::entry::TransactionPart;
use super::event::SourceEvent;
use super::position::EntryId;
use super::transaction::OpenTransactions;

pub(crate) struct PendingTransaction {
    pub first: EntryId,
    pub is_prepared: bool,
    pub events: Vec<SourceEvent>,
}

#[derive(Default)]
pub(crate) struct TransactionAssembler {
    open: OpenTransactions<PendingTransaction>,
}

impl TransactionAssembler {
    /// Takes the `events` of `entry`, and replaces them with those that take effect with it.
    pub fn assemble_entry(
        &mut self,
        entry: EntryId,
        part: &TransactionPart<'_>,
        events: &mut Vec<SourceEvent>,
    ) -> Result<(), String> {
        let open = self.open.remove(part.session);
        let is_contiguous = match &open {
            Some(open) => part.is_continuation && part.previous.is_none_or(|ts| ts == open.latest),
            None => !part.is_continuation,
        };
        if part.is_abort {
            events.clear();
            return Ok(());
        }
        if !is_contiguous {
            return Err(
                "an earlier entry of its session is missing, so a transaction is not whole".into(),
            );
        }
        let mut first = entry;
        if let Some(mut open) = open {
            open.state.events.append(events);
            (first, *events) = (open.state.first, open.state.events);
        }
        if !part.is_last {
            let pending = PendingTransaction {
                first,
                is_prepared: part.is_prepare,
                events: mem::take(events),
            };
            self.open.insert(part.session, first.ts, entry.ts, pending);
        } else if !part.session.is_empty() {
            // A transaction's only DDL creates new collections and their indexes. It cannot run in
            // the target's transaction, so it goes first and leaves the writes contiguous.
            events.sort_by_key(|event| !event.is_ddl());
        }
        Ok(())
    }

    /// The open transactions, in no order.
    pub fn iter(&self) -> impl Iterator<Item = &PendingTransaction> {
        self.open.iter()
    }

    pub fn remove(&mut self, session: &[u8]) -> Option<PendingTransaction> {
        Some(self.open.remove(session)?.state)
    }
}
