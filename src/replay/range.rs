//! Fitting the selected range of a spool to the position on the target.

use bson::Timestamp;

use crate::inspect::coverage::format_time;
use crate::inspect::{Selection, Snapshot, Summary};
use crate::oplog::position::{EntryId, Position};
use crate::target::error::{ReplayError, Result};

/// Makes `selection` continue after `applied`, the last entry of `position`.
pub(super) fn resume_selection(
    selection: &mut Selection,
    position: Position,
    applied: EntryId,
    spool: &mut Snapshot,
) -> Result<()> {
    let reject = |reason| Err(ReplayError::CannotResume { reason });
    let (oldest_seq, write_seq) = (spool.summary().oldest_seq, spool.summary().write_seq);
    let (Some(applied_seq), Some(next_seq)) = (applied.seq, position.next_seq()) else {
        return reject(format!(
            "it has {applied}, but not as a record of this spool"
        ));
    };
    if next_seq < oldest_seq {
        return reject(format!(
            "it needs record {next_seq} next, and the spool no longer holds it: its oldest is \
             {oldest_seq}. Restore the spool, or accept the gap"
        ));
    }
    if applied_seq > write_seq
        || (applied_seq >= oldest_seq && read_ts(spool, applied_seq)? != Some(applied.ts))
    {
        return reject(format!(
            "it has {applied}, which this spool does not hold. If the spool is an older copy, let \
             the capture catch up"
        ));
    }
    let next_ts = read_ts(spool, next_seq)?.unwrap_or(applied.ts);
    if selection.from_seq > Some(next_seq) || selection.from_ts > Some(next_ts) {
        return reject(format!(
            "it needs record {next_seq} next, so that start would leave a gap: omit the start"
        ));
    }
    if selection.to_seq.is_some_and(|seq| seq < applied_seq)
        || selection.to_ts.is_some_and(|ts| ts < applied.ts)
    {
        let reason = format!(
            "that end is before the position: the target already has {applied} ({}), and a replay \
             cannot undo it",
            format_time(applied.ts)
        );
        return Err(ReplayError::InvalidRange { reason });
    }

    // The last applied record is read again if possible, so that the range is not empty.
    (selection.from_seq, selection.from_ts) =
        (Some(next_seq.min(applied_seq).max(oldest_seq)), None);
    if selection.to_ts == Some(applied.ts) {
        (selection.to_seq, selection.to_ts) = (Some(applied_seq), None);
    }
    Ok(())
}

/// Rejects a first run that may start after the dump began, which would skip the writes in between.
pub(super) fn check_start_before_dump(
    selection: &Selection,
    dump_ended: Timestamp,
    spool: &mut Snapshot,
) -> Result<()> {
    let first_seq = selection.start_in(spool.summary());
    let Some(start) = read_ts(spool, first_seq)?.max(selection.from_ts) else {
        return Ok(());
    };
    let time = format_time(start);
    let reason = if start > dump_ended {
        format!(
            "the entries start at {time}, after the dump had ended, so the writes in between are \
             missing: they must start before the dump began"
        )
    } else if first_seq > 1 && selection.from_seq.is_none() && selection.from_ts.is_none() {
        format!(
            "the spool has dropped its entries before {time}, so it may start after the dump began: \
             give the time when that began with --from-ts"
        )
    } else {
        return Ok(());
    };
    Err(ReplayError::InvalidRange { reason })
}

fn read_ts(spool: &mut Snapshot, seq: u64) -> Result<Option<Timestamp>> {
    if !(spool.summary().oldest_seq..=spool.summary().write_seq).contains(&seq) {
        return Ok(None);
    }
    let batch = spool.read(seq..seq + 1).map_err(ReplayError::Spool)?;
    Ok(batch.first().and_then(|record| record.ts()))
}

/// A time stands for the whole of its second, which a closed spool covers if it ends in that second.
pub(super) fn clamp_dump_end(end: Timestamp, summary: &Summary) -> Timestamp {
    let is_whole_second = end.increment == u32::MAX && summary.closed_cleanly;
    let last = summary.last_write_ts;
    last.filter(|last| is_whole_second && last.time == end.time)
        .unwrap_or(end)
}
