//! Tracking the transactions that span several entries.

use std::collections::HashMap;

use bson::Timestamp;

use super::entry::{Entry, Role, is_command, previous_in_session};

/// The split and prepared transactions that have begun and not ended, each with a state `T`.
#[derive(Clone, Debug)]
pub(crate) struct OpenTransactions<T = ()> {
    /// A session has one transaction at a time.
    by_session: HashMap<Vec<u8>, OpenTransaction<T>>,
}

#[derive(Clone, Debug)]
pub(super) struct OpenTransaction<T> {
    first: Timestamp,
    pub latest: Timestamp,
    pub state: T,
}

impl<T> Default for OpenTransactions<T> {
    fn default() -> Self {
        let by_session = HashMap::new();
        OpenTransactions { by_session }
    }
}

impl<T> OpenTransactions<T> {
    pub(super) fn insert(&mut self, session: &[u8], first: Timestamp, latest: Timestamp, state: T) {
        let open = OpenTransaction {
            first,
            latest,
            state,
        };
        self.by_session.insert(session.into(), open);
    }

    #[inline]
    pub(super) fn remove(&mut self, session: &[u8]) -> Option<OpenTransaction<T>> {
        if self.is_empty() {
            return None;
        }
        self.by_session.remove(session)
    }

    pub(super) fn get_mut(&mut self, session: &[u8]) -> Option<&mut T> {
        Some(&mut self.by_session.get_mut(session)?.state)
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &T> {
        self.by_session.values().map(|open| &open.state)
    }

    /// Whether the session of `entry` has an open transaction.
    pub fn has(&self, entry: &Entry<'_>) -> bool {
        self.by_session.contains_key(entry.session)
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.by_session.is_empty()
    }
}

impl OpenTransactions {
    #[inline]
    pub fn observe(&mut self, entry: &Entry<'_>) {
        let Some(role) = entry.role() else {
            return;
        };
        let (open, ts) = (self.remove(entry.session), entry.time.ts);
        if role == Role::Part {
            self.insert(entry.session, open.map_or(ts, |open| open.first), ts, ());
        }
    }
}

/// Watches a run of oplog entries for transactions that start before it or end after it.
/// `mongorestore` applies such a fragment, or drops it, and reports success.
#[derive(Debug, Default)]
pub struct CutTransactions {
    open: OpenTransactions,
    missing_starts: Vec<Timestamp>,
}

impl CutTransactions {
    /// Takes the next entry. Other documents are ignored.
    #[inline]
    pub fn observe(&mut self, entry: &[u8]) {
        if is_command(entry)
            && let Some(parsed) = Entry::parse(entry)
        {
            if parsed.continues_a_transaction(entry) {
                let latest = self.open.by_session.get(parsed.session).map(|it| it.latest);
                let is_repeat = latest == Some(parsed.time.ts);
                if latest != previous_in_session(entry) && !is_repeat {
                    self.missing_starts.push(parsed.time.ts);
                }
            }
            self.open.observe(&parsed);
        }
    }

    /// Whether `entry` belongs to a transaction that has been seen to begin and not to end.
    pub fn is_awaited(&self, entry: &[u8]) -> bool {
        !self.open.is_empty()
            && is_command(entry)
            && Entry::parse(entry).is_some_and(|parsed| self.open.has(&parsed))
    }

    /// Each entry that came without the one before it in its transaction: the first seen of one
    /// whose start was not seen, and the first after a part that is missing.
    pub fn without_start(&self) -> &[Timestamp] {
        &self.missing_starts
    }

    #[cfg(feature = "mongodb")]
    pub(crate) fn has_open(&self) -> bool {
        !self.open.is_empty()
    }

    /// The first entry seen of each transaction whose end has not been seen.
    pub fn without_end(&self) -> Vec<Timestamp> {
        let mut starts = Vec::from_iter(self.open.by_session.values().map(|open| open.first));
        starts.sort_unstable();
        starts
    }
}
