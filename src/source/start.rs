//! Where a source starts, and checking that a member's oplog continues from there.

use bson::{RawDocument, Timestamp};

use super::queries::{self, ZERO, parse_op_time};
use crate::mongo::member::Member;
use crate::{Error, OpTime, Result};

/// How far past a start to look for the ends of transactions that began before it. Looking through
/// the whole oplog could take long enough for it to roll over.
const LOOK_AHEAD_SECONDS: u32 = 60;
/// On a busy shard, prepared transactions may overlap all the way back to the oldest entry.
const MAX_LOOKBACK_STEPS: usize = 1000;

/// Where an [`OplogSource`](crate::persister::OplogSource) starts.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Start {
    /// At the first entry with this timestamp or a later one; or, if that lies inside a split or
    /// prepared transaction, at the transaction's first entry. The oplog must reach back that far,
    /// except that `0:0` means its oldest entry.
    At(Timestamp),
    /// After the entry with this timestamp and term, which must still be in the oplog.
    After(OpTime),
    /// After this entry, which must still be in the oplog byte for byte. Unlike a timestamp and a
    /// term, that cannot happen by chance in another replica set.
    AfterEntry(Vec<u8>),
}

impl Start {
    pub(super) fn to_op_time(&self) -> Result<OpTime> {
        match self {
            &Start::At(ts) => Ok(OpTime { ts, term: None }),
            &Start::After(time) => Ok(time),
            Start::AfterEntry(entry) => OpTime::of(entry).ok_or_else(|| Error::CannotResume {
                reason: "the last record stored is not an oplog entry, as it has no ts: \
                         choose a new or empty directory"
                    .into(),
            }),
        }
    }

    /// Checks that nothing is missing between here and the first entry of a cursor on `member`.
    pub(super) async fn check_continuity(&self, member: &Member, first: &[u8]) -> Result<()> {
        let (expected, found) = (self.to_op_time()?, parse_op_time(first)?);
        let is_continuous = match self {
            Start::At(ts) => found.ts == *ts || *ts == ZERO,
            Start::After(_) => {
                found == expected || (found.ts == expected.ts && expected.term.is_none())
            }
            Start::AfterEntry(entry) => entry == first,
        };
        if is_continuous {
            return Ok(());
        }
        // The oldest entry only moves forward, so what it covers now, it covered for the cursor.
        let oldest = queries::find_oldest(member).await?;
        let (ts, oldest_ts) = (expected.ts, parse_op_time(oldest.as_bytes())?.ts);
        if oldest_ts > ts && !is_initial_entry(&oldest) {
            return Err(Error::Rollover {
                ts,
                oldest: oldest_ts,
            });
        }
        match self {
            Start::At(_) => Ok(()),
            // Only a later primary can have replaced the entry.
            _ if oldest_ts <= ts && found.term > expected.term => Err(Error::Rollback { ts }),
            _ => Err(Error::OtherReplicaSet { ts }),
        }
    }
}

/// Whether this is the first entry that its replica set ever wrote.
pub(super) fn is_initial_entry(entry: &RawDocument) -> bool {
    let message = entry.get_document("o").and_then(|o| o.get_str("msg"));
    matches!(
        (entry.get_str("op"), message),
        (Ok("n"), Ok("initiating set"))
    )
}

/// The latest entry, up to the one at `ts`, that no transaction begins before and ends at or after.
pub(super) async fn find_transaction_boundary(member: &Member, ts: Timestamp) -> Result<Timestamp> {
    // In this order, a transaction that commits meanwhile is still seen.
    let open = queries::find_oldest_open_transaction(member).await?;
    let mut start = open.map_or(ts, |open| open.min(ts));
    let mut end = Timestamp {
        time: start.time.saturating_add(LOOK_AHEAD_SECONDS),
        ..start
    };
    // Each step back includes more entries, which may end yet other transactions.
    for _ in 0..MAX_LOOKBACK_STEPS {
        match queries::find_oldest_link_before(member, start..=end).await? {
            Some(earlier) => (start, end) = (earlier, start),
            None => return Ok(start),
        }
    }
    tracing::warn!(
        member = member.name,
        "transactions overlap too far back, so some that ended before the start lack their \
         first entries"
    );
    Ok(start)
}
