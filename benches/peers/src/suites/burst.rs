//! Appending a burst that fits in the page cache. Opening, closing and syncing are not timed.

use std::path::Path;

use anyhow::Result;

use super::WRITE_BATCH;
use crate::bench::{Bench, Contender};
use crate::peers::{
    Bare, Commitlog, Fjall, Log, Mrecordlog, Peer, RAFT_ENGINES, RaftEngine, RaftEngineLargeFiles,
    Spool, Yaque, khata,
};
use crate::stopwatch::{Sample, Stopwatch};
use crate::table::{Table, Target, Unit};
use crate::workload::Workload;

/// A log that is slower than this is measured on only the start of the burst.
const MAX_SECONDS: u64 = 1;
/// Records between two looks at the clock.
const STRETCH: usize = 16 * WRITE_BATCH;

fn contenders<const BY: usize>() -> Vec<Contender<Workload>> {
    vec![
        (Spool::NAME, measure::<Spool, BY>),
        (RaftEngine::NAME, measure::<RaftEngine, BY>),
        (
            RaftEngineLargeFiles::NAME,
            measure::<RaftEngineLargeFiles, BY>,
        ),
        (Fjall::NAME, measure::<Fjall, BY>),
        (Mrecordlog::NAME, measure::<Mrecordlog, BY>),
        (Yaque::NAME, measure::<Yaque, BY>),
        (Commitlog::NAME, measure::<Commitlog, BY>),
        (Bare::NAME, measure::<Bare, BY>),
    ]
}

pub fn run_puts(bench: &Bench) -> Result<Table> {
    let mut table = Table::new("Put, one at a time", Unit::MegabytesPerSecond);
    let mut contenders = contenders::<1>();
    contenders.push((khata::NAME, khata::measure_puts));
    for workload in bench.workloads()? {
        let targets: &[Target] = match workload.record_size {
            Some(..=256) => &[Target(20.0, RAFT_ENGINES), Target(2.0, &[khata::NAME])],
            None => &[Target(12.0, RAFT_ENGINES)],
            Some(..=1024) => &[Target(9.0, RAFT_ENGINES)],
            Some(_) => &[Target(3.0, RAFT_ENGINES)],
        };
        table.add(&workload.name, bench.race(&contenders, &workload)?, targets);
    }
    Ok(table)
}

pub fn run_batches(bench: &Bench) -> Result<Table> {
    let title = format!("Put, in batches of {WRITE_BATCH}");
    let mut table = Table::new(title, Unit::MegabytesPerSecond);
    for workload in bench.workloads()? {
        let target = match workload.record_size {
            Some(..=1024) | None => Target(2.0, RAFT_ENGINES),
            // With large records, the copy into the page cache is nearly all of the work.
            Some(_) => Target(0.9, &[Bare::NAME]),
        };
        let figures = bench.race(&contenders::<WRITE_BATCH>(), &workload)?;
        table.add(&workload.name, figures, &[target]);
    }
    Ok(table)
}

pub fn measure<L: Log, const BY: usize>(dir: &Path, workload: &Workload) -> Result<Sample> {
    let mut log = L::open(dir)?;
    let (stopwatch, mut bytes) = (Stopwatch::start(), 0);
    for records in workload.records.chunks(STRETCH) {
        bytes += log.put_by::<BY>(records)?;
        if stopwatch.elapsed().as_secs() >= MAX_SECONDS {
            break;
        }
    }
    let speed = stopwatch.megabytes_per_second(bytes);
    log.close()?;
    Ok(speed)
}
