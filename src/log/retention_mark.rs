//! An empty file, `retains-<seq>`, which says that consumed records from that one on are retained.
//!
//! It tells the tools that they may read those, and must leave them. A name takes no block of a full
//! disk, and if it is lost, so are only the retained records.

use std::ops::Range;

use crate::disk::{Dir, Mode};
use crate::error::{Error, Result};

const PREFIX: &str = "retains-";

/// The first record that may be retained, if `file` is a mark.
pub(crate) fn parse(file: &str) -> Option<u64> {
    let seq = file.strip_prefix(PREFIX)?.parse().ok()?;
    (file == file_name(seq)).then_some(seq)
}

fn file_name(seq: u64) -> String {
    format!("{PREFIX}{seq}")
}

pub(crate) fn find(dir: &Dir) -> Result<Option<u64>> {
    Ok(dir.list()?.iter().filter_map(|file| parse(file)).max())
}

/// Replaces the mark that was `found`. `None` stands for no mark.
pub(crate) fn replace(dir: &Dir, found: Option<u64>, wanted: Option<u64>) -> Result<()> {
    if found == wanted {
        return Ok(());
    }
    if let Some(seq) = found {
        dir.remove(file_name(seq))?;
    }
    match wanted.map(|seq| dir.open_file(file_name(seq), Mode::Create)) {
        // A full disk must open all the same.
        None | Some(Ok(_) | Err(Error::Full { .. })) => Ok(()),
        Some(Err(error)) => Err(error),
    }
}

/// Warns that an open discards the retained records `seqs`, unless that range is empty.
pub(crate) fn log_discarded(dir: &Dir, seqs: Range<u64>, cause: &str) {
    if !seqs.is_empty() {
        let (first, last) = (seqs.start, seqs.end - 1);
        tracing::warn!(dir = ?dir.path(), "discarding retained records {first} to {last}, since {cause}");
    }
}
