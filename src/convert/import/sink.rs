//! Where the readers of each form send their records.

use super::error::ImportCause;

pub(super) trait Sink {
    /// The place in the input of the next record, from 1.
    fn next_number(&self) -> u64;

    fn put(&mut self, records: &[&[u8]]) -> Result<(), ImportCause>;
}

/// Keeps nothing, for a pass that only checks the input.
#[derive(Default)]
pub(super) struct Discard {
    count: u64,
}

impl Sink for Discard {
    fn next_number(&self) -> u64 {
        self.count + 1
    }

    fn put(&mut self, records: &[&[u8]]) -> Result<(), ImportCause> {
        self.count += records.len() as u64;
        Ok(())
    }
}
