//! The read position. Each advance is stored at once, so that a kill cannot undo it.
//!
//! While there are named consumers, it follows the slowest of them.

use std::sync::Arc;

use super::counters::Operation;
use super::options::Options;
use super::position::{Position, store_live};
use super::segments::Segments;
use super::status::Status;
use crate::concurrency::{CachePadded, Closable, Mutex};
use crate::error::{Error, Result};
use crate::format::cursor::Slot;
use crate::log::cursor_file::LiveSlots;

pub(super) struct Cursor {
    state: CachePadded<Closable<State>>,
    /// In the order of their names. It changes only under both locks, and this one is never held
    /// for long, so a scrape may take it.
    consumers: Mutex<Vec<Arc<Position>>>,
    status: Arc<Status>,
    segments: Arc<Segments>,
}

struct State {
    slots: LiveSlots,
    has_consumers: bool,
}

/// Whether an advance may pass records that a named consumer has not acknowledged.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum PastConsumers {
    Refused,
    Allowed,
}

impl Cursor {
    pub fn new(
        mut slots: LiveSlots,
        options: &Options,
        status: Arc<Status>,
        segments: Arc<Segments>,
    ) -> Cursor {
        if !options.positioned_writes {
            slots.map();
        }
        let has_consumers = false;
        Cursor {
            state: CachePadded(Closable::new(State {
                slots,
                has_consumers,
            })),
            consumers: Mutex::default(),
            status,
            segments,
        }
    }

    /// Moves `read_seq` to what `target` makes of it.
    #[inline]
    pub fn advance(
        &self,
        past_consumers: PastConsumers,
        target: impl FnOnce(u64) -> u64,
    ) -> Result<()> {
        self.status.check_not_forked()?;
        let advanced = self.state.with(
            |State {
                 slots,
                 has_consumers,
             }| {
                self.status.check_open()?;
                let (from, write_seq) = (slots.stored().read_seq, self.status.write_seq());
                let seq = target(from);
                if seq > write_seq + 1 {
                    return Err(Error::OutOfRange { seq, write_seq });
                }
                if seq <= from {
                    return Ok(());
                }
                if *has_consumers && past_consumers == PastConsumers::Refused {
                    let names = self.consumers().iter().map(|it| it.name.clone()).collect();
                    return Err(Error::HasConsumers { names });
                }
                self.move_to(slots, seq)
            },
        );
        advanced.inspect_err(|error| self.status.counters.count_error(Operation::Advance, error))
    }

    /// Moves `read_seq` to the slowest consumer. One that was at `read_seq` calls this when it moves.
    pub fn follow_consumers(&self) -> Result<()> {
        let slowest = || self.consumers.lock().iter().map(|it| it.seq()).min();
        self.state.with(|State { slots, .. }| {
            // The next slowest may move before it can see that it has become the slowest.
            while let Some(seq) = slowest()
                && seq > slots.stored().read_seq
            {
                self.move_to(slots, seq)?;
            }
            Ok(())
        })
    }

    #[inline]
    fn move_to(&self, slots: &mut LiveSlots, seq: u64) -> Result<()> {
        let from = slots.stored().read_seq;
        store_live(&self.status, slots, |slot| slot.read_seq = seq)?;
        self.status.publish_read(seq);
        let has_left_oldest = (from + 1..=seq).contains(&self.segments.oldest_end_seq());
        if has_left_oldest || self.status.is_room_wanted() {
            self.status.background.wake();
        }
        Ok(())
    }

    pub fn consumers(&self) -> Vec<Arc<Position>> {
        self.consumers.lock().clone()
    }

    /// The slowest consumer, if it has unacknowledged records. Of equals, it prefers one with no handle.
    pub fn find_slowest_consumer(&self) -> Option<Arc<Position>> {
        let consumers = self.consumers().into_iter();
        let slowest = consumers.min_by_key(|it| (it.seq(), it.is_in_use()))?;
        (slowest.seq() <= self.status.write_seq()).then_some(slowest)
    }

    /// From now on, `read_seq` does not pass it.
    pub fn add_consumer(&self, new: Arc<Position>) -> Result<()> {
        self.change_consumers(|consumers| {
            let index = consumers.partition_point(|other| other.name < new.name);
            consumers.insert(index, new);
        })
    }

    pub fn remove_consumer(&self, name: &str) -> Result<()> {
        self.change_consumers(|consumers| consumers.retain(|consumer| consumer.name != name))
    }

    fn change_consumers(&self, change: impl FnOnce(&mut Vec<Arc<Position>>)) -> Result<()> {
        self.state.with(|state| {
            let mut consumers = self.consumers.lock();
            change(&mut consumers);
            state.has_consumers = !consumers.is_empty();
            Ok(())
        })
    }

    /// Tells `inspect`, and a recovery after a kill, that the records up to `seq` are on the disk.
    pub fn note_synced(&self, seq: u64) -> Result<()> {
        self.store(|slot| slot.synced_seq = seq)
    }

    pub fn note_closed(&self) -> Result<()> {
        self.store(|slot| slot.closed = true)
    }

    fn store(&self, change: impl FnOnce(&mut Slot)) -> Result<()> {
        self.state
            .with(|state| store_live(&self.status, &mut state.slots, change))
    }

    /// Returns once no advance or acknowledgement is under way.
    pub fn wait_for_advances(&self) -> Result<()> {
        for consumer in self.consumers() {
            consumer.wait_for_acknowledgement();
        }
        self.state.with(|_| Ok(()))
    }

    pub fn close(&self) {
        for consumer in self.consumers() {
            consumer.close();
        }
        self.state.close();
    }
}
