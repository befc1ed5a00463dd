//! The measurements, one file each. A suite chooses its peers and states its targets.

mod burst;
mod commit;
mod consumers;
mod ingest;
mod latency;
mod open;
mod persister;
mod replay;
mod sustained;
mod tasks;

use std::path::Path;

use anyhow::Result;

use crate::bench::Bench;
use crate::disk;
use crate::peers::{Log, Step};
use crate::table::Table;
use crate::workload::Workload;

/// A name, and a function that measures each contender once.
pub type Suite = (&'static str, fn(&Bench) -> Result<Table>);

pub const SUITES: &[Suite] = &[
    ("sustained", sustained::run_writes),
    ("cold", sustained::run_replays),
    ("lz4", sustained::run_lz4),
    ("put", burst::run_puts),
    ("batch", burst::run_batches),
    ("replay", replay::run),
    ("commit", commit::run),
    ("tasks", tasks::run),
    ("consumers", consumers::run),
    ("open", open::run),
    ("persister", persister::run),
    ("ingest", ingest::run),
    ("ingest-p95", ingest::run_p95),
    ("latency", latency::run),
];

/// Records per `put_batch`.
const WRITE_BATCH: usize = 256;

/// Records per step of a replay.
const READ_BATCH: usize = 1000;

/// Leaves `workload` in a closed and synced log in `dir`.
fn store<L: Log>(dir: &Path, workload: &Workload) -> Result<()> {
    store_by::<L, WRITE_BATCH>(dir, workload)
}

fn store_by<L: Log, const BY: usize>(dir: &Path, workload: &Workload) -> Result<()> {
    let mut log = L::open(dir)?;
    log.put_by::<BY>(&workload.records)?;
    log.close()?;
    // Not every log syncs when it closes.
    disk::sync(dir)
}

fn replay_step(workload: &Workload) -> Step {
    let mean = workload.tally.bytes / workload.tally.records;
    Step {
        records: READ_BATCH,
        bytes: workload.largest.max(READ_BATCH * mean),
        total_records: workload.tally.records,
    }
}
