//! Reading the events that an instance holds and has not delivered.

use std::ops::Range;
use std::path::Path;

use oplog_spool::inspect::{IngestView, Selection, Snapshot};
use oplog_spool::{Error, Result};

use super::span::{Span, SpanTable};

/// Adds the events `seqs` of `shard` to `table`, until that is full. Returns the first one that it left out.
/// The stream will store them at `next_sequence` or later.
pub fn read_held_events(
    directory: &Path,
    shard: u32,
    seqs: Range<u64>,
    next_sequence: u64,
    table: &mut SpanTable,
) -> Result<u64> {
    let view = IngestView::open(directory)?;
    let (keys, snapshot) = (view.keys(shard)?, Snapshot::open(view.shard_dir(shard))?);
    let first_seq = seqs.start.max(snapshot.summary().read_seq);
    if first_seq >= seqs.end {
        return Ok(seqs.end);
    }
    let mut selection = Selection::default();
    (selection.from_seq, selection.to_seq, selection.skip_damage) =
        (Some(first_seq), Some(seqs.end - 1), true);
    for batch in snapshot.select(selection)? {
        let batch = match batch {
            // These are delivered by now, or will never be.
            Err(Error::Reclaimed { .. } | Error::Gap { .. } | Error::Corrupt { .. }) => continue,
            batch => batch?,
        };
        for event in batch.iter().filter_map(|record| keys.event(record)) {
            if table.is_full() {
                return Ok(event.seq);
            }
            table.insert(
                event.tenant_id,
                Span::of_held_event(event.time.timestamp_millis(), next_sequence),
            );
        }
    }
    Ok(seqs.end)
}
