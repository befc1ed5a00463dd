//! The fourth stage: assigning each event its position, and grouping events into batches.

use std::mem;

use crate::oplog::event::TargetEvent;
use crate::oplog::position::{EntryId, Position};

/// A batch ends with the first source transaction that takes it past either limit.
const MAX_BATCH_EVENTS: usize = 20_000;
const MAX_BATCH_BYTES: usize = 12 << 20;

/// Events in order, ending with a complete source transaction.
pub(super) struct EventBatch {
    pub events: Vec<TargetEvent>,
    /// It is past the last event if later entries have none.
    pub end: Position,
}

impl EventBatch {
    /// The events that `position` does not cover.
    pub fn get_unapplied(&self, position: Position) -> &[TargetEvent] {
        let is_applied = |event: &TargetEvent| !event.position.is_after(&position);
        &self.events[self.events.partition_point(is_applied)..]
    }
}

pub(super) struct Batcher {
    events: Vec<TargetEvent>,
    byte_count: usize,
    /// The position before `events`, and after them.
    start: Position,
    end: Position,
}

impl Batcher {
    pub fn new(resumed: Position) -> Batcher {
        Batcher {
            events: Vec::new(),
            byte_count: 0,
            start: resumed,
            end: resumed,
        }
    }

    /// Moves the `events` that `entry` commits into the batch, and returns those that it keeps.
    pub fn push_entry(
        &mut self,
        entry: EntryId,
        oldest_open: Option<EntryId>,
        events: &mut Vec<TargetEvent>,
    ) -> &[TargetEvent] {
        let (before, count, start) = (self.end, events.len(), self.events.len());
        self.end = Position {
            applied: Some(entry),
            oldest_open,
            operations: 0,
        };
        // An earlier run may have applied a prefix of a transaction that it had to split.
        for (operations, mut event) in (1..).zip(events.drain(..)).skip(before.operations as usize)
        {
            (event.entry, event.position) = (entry, self.end);
            if (operations as usize) < count {
                event.position = Position {
                    operations,
                    ..before
                };
            }
            self.byte_count += event.memory_size();
            self.events.push(event);
        }
        &self.events[start..]
    }

    pub fn is_full(&self) -> bool {
        self.events.len() >= MAX_BATCH_EVENTS || self.byte_count >= MAX_BATCH_BYTES
    }

    /// Returns `None` if no entry has been pushed since the last batch.
    pub fn take_batch(&mut self) -> Option<EventBatch> {
        let start = mem::replace(&mut self.start, self.end);
        self.byte_count = 0;
        (start != self.end).then(|| EventBatch {
            events: mem::take(&mut self.events),
            end: self.end,
        })
    }
}
