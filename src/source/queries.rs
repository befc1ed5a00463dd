//! Queries on one member's oplog and its table of transactions.

use std::ops::RangeInclusive;
use std::time::Duration;

use bson::{Document, RawDocumentBuf, Timestamp, doc};
use mongodb::Collection;
use mongodb::action::{Action, FindOne};
use mongodb::error::Error as DriverError;
use mongodb::options::{CursorType, ReadConcern};
use mongodb::raw_batch_cursor::RawBatchCursor;

use crate::mongo::driver_error::{classify_error, get_code, permanent_error, transient_error};
use crate::mongo::error::{ErrorClass, UNAUTHORIZED};
use crate::mongo::member::Member;
use crate::mongo::runtime::with_timeout;
use crate::{Error, OpTime, Result};

/// Earlier than any entry.
pub(super) const ZERO: Timestamp = Timestamp {
    time: 0,
    increment: 0,
};

/// How long a primary has to show that a majority follows it.
const CONFIRMATION_TIMEOUT: Duration = Duration::from_secs(10);
/// MaxTimeMSExpired and LinearizableReadConcernError.
const UNCONFIRMED_CODES: [i32; 2] = [50, 187];

/// Names the required role if the user may not read `database`.
pub(super) fn explain_read_error(error: DriverError, database: &str) -> Error {
    if get_code(&error) != Some(UNAUTHORIZED) || classify_error(&error) != ErrorClass::Permanent {
        return error.into();
    }
    permanent_error(format!(
        "not authorized to read the database {database}: the URI must name a user who has the \
         role `read` on both `local` and `config`, or the role `backup`"
    ))
}

pub(super) fn parse_op_time(entry: &[u8]) -> Result<OpTime> {
    OpTime::of(entry).ok_or_else(|| permanent_error("an oplog entry has no field `ts`"))
}

/// A cursor on the majority-committed entries from `ts` on, which waits for new ones.
pub(super) async fn open_tailable_cursor(
    member: &Member,
    ts: Timestamp,
    batch_size: Option<u32>,
) -> Result<RawBatchCursor> {
    let entries = get_oplog(member);
    let find = entries
        .find(doc! { "ts": { "$gte": ts } })
        .optional(batch_size, |find, size| find.batch_size(size))
        .cursor_type(CursorType::TailableAwait)
        .read_concern(ReadConcern::majority())
        .selection_criteria(member.criteria.clone());
    let cursor = find.batch().await;
    cursor.map_err(|error| explain_read_error(error, "local"))
}

/// The first entry that has this timestamp or a later one.
pub(super) async fn find_first_from(
    member: &Member,
    ts: Timestamp,
) -> Result<Option<RawDocumentBuf>> {
    let entries = get_oplog(member);
    let find = entries.find_one(doc! { "ts": { "$gte": ts } });
    send_find(member, "local", find.read_concern(ReadConcern::local())).await
}

pub(super) async fn find_oldest(member: &Member) -> Result<RawDocumentBuf> {
    require_entry(find_first_from(member, ZERO).await?)
}

pub(super) async fn find_newest_committed(member: &Member) -> Result<RawDocumentBuf> {
    let entries = get_oplog(member);
    let find = build_newest_query(&entries).read_concern(ReadConcern::majority());
    require_entry(send_find(member, "local", find).await?)
}

/// The newest entry of the whole replica set. A member can believe that it is the primary after
/// another has taken over, but then it cannot complete a linearizable read.
pub(super) async fn find_newest_confirmed(primary: &Member) -> Result<RawDocumentBuf> {
    let entries = get_oplog(primary);
    let find = build_newest_query(&entries)
        .read_concern(ReadConcern::linearizable())
        .max_time(CONFIRMATION_TIMEOUT)
        .selection_criteria(primary.criteria.clone());
    match with_timeout(CONFIRMATION_TIMEOUT + primary.reply_timeout, find).await? {
        Ok(entry) => return require_entry(entry),
        Err(error) if get_code(&error).is_some_and(|code| UNCONFIRMED_CODES.contains(&code)) => {}
        Err(error) => return Err(explain_read_error(error, "local")),
    }
    if primary.is_fsync_locked().await? {
        return Err(transient_error(format!(
            "{} is locked by fsyncLock, so it cannot write the no-op that confirms it as the \
             primary: run fsyncUnlock",
            primary.name
        )));
    }
    Err(transient_error(format!(
        "no majority has confirmed that {} is the primary: restore the members that are down \
         or behind",
        primary.name
    )))
}

/// The first entry of the oldest open transaction. Only prepared transactions, and large ones in
/// mid-commit, have entries while they are open.
pub(super) async fn find_oldest_open_transaction(member: &Member) -> Result<Option<Timestamp>> {
    let transactions = member.client.database("config").collection("transactions");
    let find = transactions
        .find_one(doc! { "state": { "$in": ["prepared", "inProgress"] } })
        .sort(doc! { "startOpTime.ts": 1 })
        .read_concern(ReadConcern::majority());
    get_op_time_ts(send_find(member, "config", find).await?, "startOpTime")
}

/// The oldest entry before `range` that an entry in it follows in the same transaction.
pub(super) async fn find_oldest_link_before(
    member: &Member,
    range: RangeInclusive<Timestamp>,
) -> Result<Option<Timestamp>> {
    let filter = doc! {
        "ts": { "$gte": range.start(), "$lte": range.end() },
        "op": "c",
        "prevOpTime.ts": { "$gt": ZERO, "$lt": range.start() },
        // A retryable write has a `prevOpTime` too, but none of these.
        "$or": [
            { "o.partialTxn": true },
            { "o.prepare": true },
            { "o.count": { "$exists": true } },
            { "o.commitTransaction": { "$exists": true } },
        ],
    };
    let entries = get_oplog(member);
    let find = entries
        .find_one(filter)
        .projection(doc! { "prevOpTime": 1 })
        .sort(doc! { "prevOpTime.ts": 1 })
        .read_concern(ReadConcern::majority());
    get_op_time_ts(send_find(member, "local", find).await?, "prevOpTime")
}

fn get_oplog(member: &Member) -> Collection<RawDocumentBuf> {
    member.client.database("local").collection("oplog.rs")
}

fn build_newest_query(entries: &Collection<RawDocumentBuf>) -> FindOne<'_, RawDocumentBuf> {
    entries
        .find_one(Document::new())
        .sort(doc! { "$natural": -1 })
}

async fn send_find(
    member: &Member,
    database: &str,
    find: FindOne<'_, RawDocumentBuf>,
) -> Result<Option<RawDocumentBuf>> {
    let find = find.selection_criteria(member.criteria.clone());
    let found = with_timeout(member.reply_timeout, find).await?;
    found.map_err(|error| explain_read_error(error, database))
}

fn require_entry(entry: Option<RawDocumentBuf>) -> Result<RawDocumentBuf> {
    entry.ok_or_else(|| transient_error("the oplog is empty"))
}

/// The timestamp of an optime that is a field of `found`.
fn get_op_time_ts(found: Option<RawDocumentBuf>, field: &str) -> Result<Option<Timestamp>> {
    let Some(found) = found else {
        return Ok(None);
    };
    let time = found.get_document(field);
    match time.and_then(|time| time.get_timestamp("ts")) {
        Ok(ts) => Ok(Some(ts)),
        Err(_) => Err(permanent_error(format!("a transaction has no {field}"))),
    }
}
