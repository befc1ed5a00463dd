//! What open transactions mean for an acknowledgement, and for the restart after one.
//!
//! A consumer cannot apply a split or prepared transaction until it ends, so a restart must deliver
//! each open one from its first entry. Where transactions overlap, there may never be a moment
//! with none open. A restart then reads again from before the oldest, and [`Reread`] leaves out
//! what has been applied since.

use std::collections::VecDeque;

use bson::Timestamp;

use crate::OpTime;
use crate::format::fields::Fields;
use crate::oplog::{self, Entry, OpenTransactions};

/// The place just after an entry.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Position {
    pub time: OpTime,
    /// The first spooled record that follows the entry.
    pub next_seq: u64,
}

/// Where a restart would go on from, if an entry were acknowledged.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Restart {
    /// From that entry, since no transaction is open.
    Here,
    /// From the last entry at which none was open, which the consumer should acknowledge instead.
    Unmoved,
    /// From before the oldest open transaction, which began while another was open.
    From(Position),
}

#[derive(Clone, Default)]
pub(super) struct Transactions {
    open: OpenTransactions,
    /// The session of each open transaction, oldest first, and the restart while it is the oldest.
    restarts: VecDeque<(Vec<u8>, Restart)>,
}

impl Transactions {
    /// Takes the next command. `previous` is the entry before it.
    pub fn observe(&mut self, entry: &Entry<'_>, bytes: &[u8], previous: Option<Position>) {
        let (was_open, was_any_open) = (self.open.has(entry), !self.open.is_empty());
        self.open.observe(entry);
        match (was_open, self.open.has(entry)) {
            (false, true) => {
                let restart = match previous {
                    Some(previous) if was_any_open => Restart::From(previous),
                    _ => Restart::Unmoved,
                };
                self.restarts.push_back((session(bytes).into(), restart));
            }
            (true, false) => {
                let ended = session(bytes);
                self.restarts.retain(|(session, _)| session != ended);
            }
            _ => {}
        }
    }

    pub fn restart(&self) -> Restart {
        match self.restarts.front() {
            Some(&(_, restart)) => restart,
            None => Restart::Here,
        }
    }

    pub fn is_open_in_session_of(&self, entry: &Entry<'_>) -> bool {
        self.open.has(entry)
    }
}

/// The entries between `ckpt` and `applied`, which a restart reads again. Only those of the
/// transactions that are open at `applied` are delivered, and which those are shows only there.
pub(super) struct Reread {
    pub applied: Timestamp,
    /// The entries of the transactions that are open so far, in order.
    pub held: VecDeque<Vec<u8>>,
}

impl Reread {
    /// Takes the next entry. `is_open` says whether its session has a transaction open after it.
    pub fn push(&mut self, bytes: &[u8], is_open: bool) {
        if !oplog::is_command(bytes) {
            return;
        }
        if is_open {
            self.held.push_back(bytes.into());
        } else {
            let ended = session(bytes);
            self.held.retain(|held| session(held) != ended);
        }
    }
}

fn session(entry: &[u8]) -> &[u8] {
    let lsid = Fields::of(entry).get(b"lsid");
    lsid.and_then(|lsid| lsid.document()).unwrap_or_default()
}
