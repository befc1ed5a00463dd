//! One oplog entry: its position in history, and its part in a transaction.

use bson::Timestamp;

use crate::format::fields;
use crate::format::fields::Fields;

/// Every entry of a cluster's merged oplog has this field, which names the shards that logged it.
pub(crate) const SHARDS_KEY: &str = "shards";
/// See [`find_part_number`].
pub(crate) const PART_KEY: &str = "part";

/// An entry's position in a replica set's history. After a rollback, the same timestamp can name
/// another entry, but never with the same term.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct OpTime {
    /// The entry's `ts`.
    pub ts: Timestamp,
    /// The entry's `t`: the term of the primary that wrote it.
    pub term: Option<i64>,
}

impl OpTime {
    /// The position of an oplog entry, or `None` if it has no `ts`.
    pub fn of(entry: &[u8]) -> Option<OpTime> {
        Entry::parse(entry).map(|entry| entry.time)
    }
}

/// The top-level fields that ordering and transactions depend on.
pub(crate) struct Entry<'a> {
    pub time: OpTime,
    /// The `o` of a command.
    command: Option<&'a [u8]>,
    pub(super) session: &'a [u8],
}

/// An entry's part in a transaction that takes several entries.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Role {
    /// More of the transaction follows.
    Part,
    End,
}

impl<'a> Entry<'a> {
    #[inline]
    pub fn parse(bytes: &'a [u8]) -> Option<Entry<'a>> {
        let (mut ts, mut term, mut is_command, mut o, mut session) = (None, None, None, None, None);
        for field in Fields::of(bytes) {
            match field.key {
                b"ts" if ts.is_none() => ts = Some(field.timestamp()?),
                b"t" => term = field.int64(),
                b"op" => is_command = Some(field.text() == Some(b"c")),
                b"o" => o = field.document(),
                b"lsid" => session = field.document(),
                _ => continue,
            }
            if ts.is_some() && term.is_some() && is_command == Some(false) {
                break;
            }
        }
        Some(Entry {
            time: OpTime { ts: ts?, term },
            command: o.filter(|_| is_command == Some(true)),
            session: session.unwrap_or_default(),
        })
    }

    /// Whether a transaction has earlier entries than this one, whose bytes are `bytes`.
    pub fn continues_a_transaction(&self, bytes: &[u8]) -> bool {
        let mut command = Fields::of(self.command.unwrap_or_default());
        // A retryable write has a `prevOpTime` too, but neither of the fields below.
        let ends_several =
            command.any(|field| matches!(field.key, b"count" | b"commitTransaction"));
        previous_in_session(bytes).is_some()
            && self
                .role()
                .is_some_and(|role| role == Role::Part || ends_several)
    }

    #[inline]
    pub(super) fn role(&self) -> Option<Role> {
        let mut fields = Fields::of(self.command?);
        match fields.next()?.key {
            b"applyOps" => {
                let has_more_parts = fields.any(|field| {
                    matches!(field.key, b"partialTxn" | b"prepare") && field.value == [1]
                });
                Some(if has_more_parts {
                    Role::Part
                } else {
                    Role::End
                })
            }
            b"commitTransaction" | b"abortTransaction" => Some(Role::End),
            _ => None,
        }
    }
}

/// An entry's role in its transaction. A standalone `applyOps` is a complete transaction.
pub(crate) struct TransactionPart<'a> {
    pub session: &'a [u8],
    /// The `ts` of the session's previous entry.
    pub previous: Option<Timestamp>,
    /// Whether the transaction has earlier entries.
    pub is_continuation: bool,
    pub is_last: bool,
    pub is_prepare: bool,
    pub is_abort: bool,
}

impl<'a> TransactionPart<'a> {
    /// Returns `None` for an entry that is no `applyOps`, commit or abort.
    #[inline]
    pub fn parse(bytes: &'a [u8]) -> Option<TransactionPart<'a>> {
        if !is_command(bytes) {
            return None;
        }
        let entry = Entry::parse(bytes)?;
        let (role, mut command) = (entry.role()?, Fields::of(entry.command?));
        let name = command.next()?.key;
        Some(TransactionPart {
            session: entry.session,
            previous: previous_in_session(bytes),
            is_continuation: name != b"applyOps" || entry.continues_a_transaction(bytes),
            is_last: role == Role::End,
            is_prepare: command.get(b"prepare").is_some(),
            is_abort: name == b"abortTransaction",
        })
    }
}

/// Much cheaper than [`Entry::parse`], since `op` comes early in an entry.
#[inline]
pub(crate) fn is_command(entry: &[u8]) -> bool {
    Fields::of(entry).get(b"op").and_then(|op| op.text()) == Some(b"c")
}

/// The `ts` of the entry before this one in its transaction or retryable write.
pub(crate) fn previous_in_session(entry: &[u8]) -> Option<Timestamp> {
    let previous = Fields::of(entry).get(b"prevOpTime")?.document()?;
    fields::ts(previous).filter(|ts| ts.time > 0)
}

/// A merged oplog numbers the entries of a split transaction from 1, apart from the last. No
/// timestamp may be free for them, so they repeat that of the previous entry.
pub(crate) fn find_part_number(entry: &[u8]) -> Option<i32> {
    Fields::of(entry).get(SHARDS_KEY.as_bytes())?;
    Fields::of(entry).get(PART_KEY.as_bytes())?.int32()
}

/// Describes why [`Entry::parse`] rejected a document.
#[cold]
pub(crate) fn describe_non_entry(bytes: &[u8]) -> &'static str {
    match Fields::of(bytes).get(b"operationType") {
        Some(_) => {
            "it is a change event, which has no ts; fetch from local.oplog.rs, not from a change stream"
        }
        None => "it has no top-level ts of type timestamp",
    }
}
