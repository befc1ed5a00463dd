//! khata-rs, a mapped queue in the style of Chronicle Queue.
//!
//! It has one writer and no lock, no checksums, no batches and no cursor, and reserves no space.

use std::path::Path;

use anyhow::Result;
use khata_rs::Queue;

use crate::stopwatch::{Sample, Stopwatch};
use crate::workload::Workload;

pub const NAME: &str = "khata-rs";

/// Its writer borrows its queue, so it is measured here and is no [`Log`](super::Log).
pub fn measure_puts(dir: &Path, workload: &Workload) -> Result<Sample> {
    // Its one file for the day cannot grow, so it is sized for the run.
    let capacity = (2 * workload.tally.bytes).next_power_of_two();
    let queue = Queue::new(dir).block_size(capacity).build()?;
    let mut writer = queue.writer()?;
    let stopwatch = Stopwatch::start();
    for record in &workload.records {
        writer.write(record)?;
    }
    Ok(stopwatch.megabytes_per_second(workload.tally.bytes))
}
