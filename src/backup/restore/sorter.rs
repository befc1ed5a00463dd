//! Sorting records in bounded memory, through anonymous temporary files.

use std::borrow::Cow;
use std::convert::Infallible;
use std::env;

use grenad::{MergeFunction, SortAlgorithm, TempFileChunk};

use crate::backup::error::{BackupError, Result};

const BUFFER_BYTES: usize = 32 << 20;
/// It keeps the open files below the usual limit of 1,024.
const MAX_RUNS: usize = 400;

struct UniqueKeys;

impl MergeFunction for UniqueKeys {
    type Error = Infallible;

    fn merge<'a>(&self, _: &[u8], values: &[Cow<'a, [u8]>]) -> Result<Cow<'a, [u8]>, Infallible> {
        assert_eq!(values.len(), 1, "each key has its own position");
        Ok(values[0].clone())
    }
}

/// Orders records by a prefix, and then by a position. No prefix may begin with another.
pub(super) struct RecordSorter(grenad::Sorter<UniqueKeys, TempFileChunk>);

impl RecordSorter {
    pub fn new() -> RecordSorter {
        let mut builder = grenad::Sorter::builder(UniqueKeys);
        builder
            .dump_threshold(BUFFER_BYTES)
            .allow_realloc(false)
            .max_nb_chunks(MAX_RUNS);
        builder.sort_algorithm(SortAlgorithm::Unstable);
        RecordSorter(builder.build())
    }

    pub fn insert(&mut self, prefix: &[u8], position: u64, value: &[u8]) -> Result<()> {
        self.0
            .insert([prefix, &position.to_be_bytes()].concat(), value)
            .map_err(to_backup_error)
    }

    /// Calls `visit` with the prefix, the position and the value of each record, in order.
    pub fn visit_sorted(
        self,
        mut visit: impl FnMut(&[u8], u64, &[u8]) -> Result<()>,
    ) -> Result<()> {
        let mut records = self.0.into_stream_merger_iter().map_err(to_backup_error)?;
        while let Some((key, value)) = records.next().map_err(to_backup_error)? {
            let (prefix, position) = key.split_last_chunk().expect("each key has a position");
            visit(prefix, u64::from_be_bytes(*position), value)?;
        }
        Ok(())
    }
}

/// A full disk is not retried, since the next attempt needs as much space.
fn to_backup_error(error: grenad::Error) -> BackupError {
    BackupError::reject(format!(
        "a temporary file in {:?} failed ({error}): set TMPDIR to a directory with more free space",
        env::temp_dir()
    ))
}
