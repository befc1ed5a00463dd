//! The records of a persister's spool that an operator has given up on purpose.
//!
//! Each range is the name of an empty file in the spool's folder, so noting one takes no block of
//! a full disk. The next open moves them into the checkpoint.

use std::ops::Range;
use std::path::Path;

use crate::Result;
use crate::disk::{Dir, Mode};

/// Starts the name of a persister's spool.
pub(super) const QUEUE_PREFIX: &str = "diskqueue-";
const FILE_PREFIX: &str = "skipped-";

/// Notes `seqs` as given up, if `dir` is a persister's spool. Closing the spool makes that durable.
pub(crate) fn note(dir: &Dir, seqs: &Range<u64>) -> Result<()> {
    let is_queue = |path: &Path| {
        let name = path.file_name().unwrap_or_default();
        name.to_string_lossy().starts_with(QUEUE_PREFIX)
    };
    let is_persisters =
        is_queue(dir.path()) || dir.path().canonicalize().is_ok_and(|p| is_queue(&p));
    if is_persisters && !seqs.is_empty() {
        dir.open_file(file_name(seqs), Mode::Create)?;
    }
    Ok(())
}

/// The first record, from `seq` on, that has not been given up.
pub(super) fn first_kept(dir: &Dir, mut seq: u64) -> Result<u64> {
    for seqs in list(dir)? {
        if seqs.contains(&seq) {
            seq = seqs.end;
        }
    }
    Ok(seq)
}

pub(crate) fn remove_all(dir: &Dir) -> Result<()> {
    for seqs in list(dir)? {
        dir.remove(file_name(&seqs))?;
    }
    Ok(())
}

/// In the order of their starts.
fn list(dir: &Dir) -> Result<Vec<Range<u64>>> {
    let mut ranges: Vec<_> = dir.list()?.iter().filter_map(|name| parse(name)).collect();
    ranges.sort_unstable_by_key(|seqs| seqs.start);
    Ok(ranges)
}

fn file_name(seqs: &Range<u64>) -> String {
    format!("{FILE_PREFIX}{}-{}", seqs.start, seqs.end - 1)
}

fn parse(name: &str) -> Option<Range<u64>> {
    let (first, last) = name.strip_prefix(FILE_PREFIX)?.split_once('-')?;
    Some(first.parse().ok()?..last.parse::<u64>().ok()?.checked_add(1)?)
}
