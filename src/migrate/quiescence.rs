//! Checking that the source has no write in progress, which its oplog would not show yet.

use std::time::Duration;

use bson::{Timestamp, doc};

use super::error::{MigrateError, Result};
use crate::concurrency::Deadline;
use crate::mongo::error::Side;
use crate::mongo::probes::build_status_command;
use crate::mongo::retry::sleep;
use crate::oplog::raw_doc::RawDoc;
use crate::source::deployment::Source;
use crate::source::oplog::Oplog;

/// The application's writes are stopped meanwhile.
const TRANSACTION_TIMEOUT: Duration = Duration::from_secs(10);
const POLL_INTERVAL: Duration = Duration::from_millis(10);
/// The source is observed for at least this long, or a writer with short pauses would go unseen.
pub(super) const MIN_IDLE_TIME: Duration = Duration::from_millis(250);

/// The point after which the source may take no write.
#[derive(Clone, Copy)]
pub(super) struct CutoverStart {
    /// The source's newest entry, once no write was in progress.
    pub ts: Timestamp,
    pub idle_deadline: Deadline,
}

impl CutoverStart {
    pub fn find(oplog: &Source) -> Result<CutoverStart> {
        check_not_locked(oplog)?;
        wait_for_transactions(oplog)?;
        // The server reads its newest entry first, and then waits for a majority.
        let idle_deadline = Deadline::after(MIN_IDLE_TIME);
        let ts = oplog.find_newest_op_time()?.ts;
        Ok(CutoverStart { ts, idle_deadline })
    }
}

/// A locked primary cannot write the no-op that proves its newest entry to be majority-committed.
pub(super) fn check_not_locked(source: &Source) -> Result<()> {
    if !source.query_oplogs(Oplog::is_fsync_locked)?.contains(&true) {
        return Ok(());
    }
    let reason = "it is locked by fsyncLock, and queued writes run once it is unlocked. Run \
                  fsyncUnlock, and stop the application or use setUserWriteBlockMode instead";
    Err(MigrateError::SourceBusy {
        reason: reason.into(),
    })
}

/// Returns once every transaction that is open on the source has ended.
///
/// The role `backup` can only count them, so for it they must all be closed at one moment.
pub(super) fn wait_for_transactions(source: &Source) -> Result<()> {
    let results = source.query_oplogs(|oplog| Ok(wait_for_transactions_on(oplog)))?;
    results.into_iter().collect()
}

fn wait_for_transactions_on(oplog: &Oplog) -> Result<()> {
    let deadline = Deadline::after(TRANSACTION_TIMEOUT);
    let mut awaited: Option<Vec<RawDoc>> = None;
    loop {
        let mut open_count = count_open_transactions(oplog)?;
        if open_count != Some(0)
            && let Some(open) = list_open_transactions(oplog)?
        {
            let awaited = awaited.get_or_insert_with(|| open.clone());
            awaited.retain(|transaction| open.contains(transaction));
            open_count = Some(awaited.len());
        }
        let Some(open_count) = open_count else {
            let reason = "its open transactions cannot be counted: its user needs the privilege \
                          serverStatus, which the role backup has";
            return Err(Side::Source.permanent_error(reason).into());
        };
        if open_count == 0 {
            return Ok(());
        }
        if deadline.has_passed() {
            let advice = match awaited {
                Some(_) => "",
                None => {
                    ". If other applications always have one open, grant the source's user the role clusterMonitor"
                }
            };
            return Err(MigrateError::SourceBusy {
                reason: format!(
                    "it has not ended the transactions that were open {} s ago ({open_count} left). \
                     Commit or abort them, and finish the migration again{advice}",
                    TRANSACTION_TIMEOUT.as_secs()
                ),
            });
        }
        sleep(&oplog.client.runtime.cancellation, POLL_INTERVAL);
    }
}

fn count_open_transactions(oplog: &Oplog) -> Result<Option<usize>> {
    let status = oplog
        .run_on_primary(build_status_command())?
        .unwrap_or_default();
    Ok(status
        .get_number("transactions.currentOpen")
        .map(|count| count as usize))
}

/// The session and number of each, or `None` if the user may not list them.
fn list_open_transactions(oplog: &Oplog) -> Result<Option<Vec<RawDoc>>> {
    // The grouping keeps users' commands, which may be any BSON, out of the reply.
    let key = doc! { "session": "$lsid", "number": "$transaction.parameters.txnNumber" };
    let pipeline = bson::bson!([
        { "$currentOp": { "allUsers": true, "idleSessions": true } },
        { "$match": { "transaction.parameters.autocommit": false } },
        { "$group": { "_id": null, "all": { "$push": key } } },
    ]);
    let command = doc! { "aggregate": 1, "pipeline": pipeline, "cursor": {} };
    let reply = oplog.run_on_primary(command)?.unwrap_or_default();
    let groups = reply.get_docs("cursor.firstBatch");
    Ok(groups.map(|it| {
        it.first()
            .and_then(|group| group.get_docs("all"))
            .unwrap_or_default()
    }))
}
