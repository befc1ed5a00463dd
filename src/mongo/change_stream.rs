//! Reading which namespaces and documents a deployment changed in a period.

use std::time::Duration;

use bson::{Timestamp, doc};

use super::error::CommandResult;
use super::query::MAX_DOCUMENT_LEN;
use super::session::{Cursor, DocumentBatch, Session};
use crate::oplog::raw_doc::find_field;

pub(crate) const CHANGE_STREAM_HISTORY_LOST: i32 = 286;
const FIRST_BATCH_SIZE: usize = 20_000;
/// A replica set has every requested event when the stream opens, so a reply need not wait.
const REPLICA_SET_AWAIT_TIME: Duration = Duration::from_millis(1);
const CLUSTER_AWAIT_TIME: Duration = Duration::from_millis(20);
/// A new cursor's first replies through `mongos` are empty in any case.
const MIN_STALL_COUNT: u32 = 4;

/// Its events have only `operationType`, `ns`, `to` and `documentKey`.
pub(crate) struct ChangeStream<'a> {
    database: Option<&'a str>,
    is_expanded: bool,
    end: Timestamp,
    /// Every event before this time has been returned.
    pub next_ts: Timestamp,
    cursor: Option<Cursor>,
    /// How many replies have brought neither an event nor a later time.
    stall_count: u32,
}

impl<'a> ChangeStream<'a> {
    /// A stream of `database`, or of all, from `start` to at least `end`. With `is_expanded`, which
    /// needs MongoDB 6.0, it also shows all DDL, and writes to time series and stored functions.
    pub fn new(
        database: Option<&'a str>,
        [start, end]: [Timestamp; 2],
        is_expanded: bool,
    ) -> ChangeStream<'a> {
        ChangeStream {
            database,
            is_expanded,
            end,
            next_ts: start,
            cursor: None,
            stall_count: 0,
        }
    }

    fn open_cursor(&self, session: &mut Session) -> CommandResult<Cursor> {
        let mut stage = doc! { "allChangesForCluster": self.database.is_none(), "startAtOperationTime": self.next_ts };
        if self.is_expanded {
            stage.extend(doc! { "showExpandedEvents": true, "showSystemEvents": true });
        }
        // For a first batch, `mongos` would let each shard wait for its default of one second.
        let (batch_size, await_time) = match session.client.is_sharded {
            true => (0, CLUSTER_AWAIT_TIME),
            false => (FIRST_BATCH_SIZE as i32, REPLICA_SET_AWAIT_TIME),
        };
        let fields = doc! { "operationType": 1, "ns": 1, "to": 1, "documentKey": 1 };
        let command = doc! {
            "aggregate": 1,
            "pipeline": [{ "$changeStream": stage }, { "$project": fields }],
            "cursor": { "batchSize": batch_size },
            // This also makes an idle shard write a no-op, without which the stream would wait.
            "readConcern": { "level": "majority", "afterClusterTime": self.end },
        };
        session.open_awaiting_cursor(
            self.database.unwrap_or("admin"),
            command.into(),
            Some(await_time),
        )
    }

    /// Returns `None` after `end`, or earlier if the stream's database has been dropped. An event
    /// can be returned twice.
    pub fn read_batch(&mut self, session: &mut Session) -> CommandResult<Option<DocumentBatch>> {
        if self.next_ts > self.end {
            return Ok(None);
        }
        let mut cursor = self
            .cursor
            .take()
            .map_or_else(|| self.open_cursor(session), Ok)?;
        let Some(batch) = session.fetch_batch(&mut cursor)? else {
            self.next_ts = increment_timestamp(self.next_ts);
            return Ok(None);
        };
        let token = find_field(batch.reply(), "cursor.postBatchResumeToken._data");
        let Some(ts) = token.and_then(|it| parse_token_time(it.text()?)) else {
            let reason = "its change stream has no valid postBatchResumeToken";
            return Err(session.side.permanent_error(reason));
        };
        // The events of a transaction have one time, and a batch can end among them.
        let (event_count, is_sharded) = (batch.iter().count(), session.client.is_sharded);
        let is_drained = match find_field(batch.reply(), "cursor.firstBatch") {
            Some(_) if is_sharded => false,
            Some(_) => event_count < FIRST_BATCH_SIZE && batch.reply().len() < MAX_DOCUMENT_LEN / 2,
            None => event_count == 0,
        };
        let is_stalled = is_drained && ts <= self.next_ts && ts < self.end;
        self.stall_count += u32::from(is_stalled);
        // `mongos` does not pass the time at which the cursor was opened until an idle config server
        // writes, so it is opened again. The intervals grow, in case a shard is only slow.
        let is_due = self.stall_count >= MIN_STALL_COUNT && self.stall_count.is_power_of_two();
        let must_reopen = is_sharded && is_stalled && is_due;
        self.cursor = (!must_reopen).then_some(cursor);
        self.next_ts = self.next_ts.max(match is_drained && ts == self.end {
            true => increment_timestamp(ts),
            false => ts,
        });
        Ok(Some(batch))
    }
}

/// The earliest time after `ts`.
pub(crate) fn increment_timestamp(ts: Timestamp) -> Timestamp {
    let increment = ts.increment + 1;
    Timestamp { increment, ..ts }
}

/// A resume token is hexadecimal text that begins with a type byte and the event's time.
fn parse_token_time(token: &[u8]) -> Option<Timestamp> {
    let digits = token.strip_prefix(b"82")?;
    let parse = |range| u32::from_str_radix(str::from_utf8(digits.get(range)?).ok()?, 16).ok();
    Some(Timestamp {
        time: parse(0..8)?,
        increment: parse(8..16)?,
    })
}

impl Session {
    /// A time that no earlier write is later than, or `None` for a standalone server.
    pub fn read_write_time(&mut self) -> CommandResult<Option<Timestamp>> {
        if self.client.is_sharded {
            // A `mongos` learns of the writes through another only from the shards' replies.
            // This command goes to every shard, and any user may run it.
            self.run_admin(doc! { "listDatabases": 1, "nameOnly": true })?;
        }
        let hello = self.run_hello()?;
        // A new replica set returns no `operationTime` until it has generated its signing keys.
        let time = hello
            .get("operationTime")
            .or(hello.get("lastWrite.opTime.ts"));
        Ok(time.and_then(|time| time.timestamp()))
    }
}
