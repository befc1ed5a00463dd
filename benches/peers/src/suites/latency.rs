//! How late a put finishes at a steady rate, with syncs and new segments going on.
//!
//! The time runs from when the put was due, so a stall also counts for the puts that it delays.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::Result;

use crate::bench::{Bench, Contender};
use crate::peers::{Log, Peer, RAFT_ENGINES, RaftEngine, RaftEngineLargeFiles, Spool};
use crate::stopwatch::Sample;
use crate::table::{Table, Target, Unit};
use crate::workload::Workload;

/// 100,000 puts a second.
const INTERVAL: Duration = Duration::from_micros(10);

const CONTENDERS: &[Contender<(Workload, usize)>] = &[
    (Spool::NAME, measure::<Spool>),
    (RaftEngine::NAME, measure::<RaftEngine>),
    (RaftEngineLargeFiles::NAME, measure::<RaftEngineLargeFiles>),
];

pub fn run(bench: &Bench) -> Result<Table> {
    let mut table = Table::new("100,000 oplog puts a second", Unit::Microseconds);
    for (name, parts_per_million, target) in
        [("p99", 990_000, 5.0), ("The slowest", 1_000_000, 1.0)]
    {
        let workload = bench.oplog_workload()?;
        let figures = bench.race(CONTENDERS, &(workload, parts_per_million))?;
        table.add(name, figures, &[Target(target, RAFT_ENGINES)]);
    }
    Ok(table)
}

fn measure<L: Log>(
    dir: &Path,
    (workload, parts_per_million): &(Workload, usize),
) -> Result<Sample> {
    let mut log = L::open(dir)?;
    let mut latencies = Vec::with_capacity(workload.records.len());
    let mut due = Instant::now();
    for record in &workload.records {
        due += INTERVAL;
        // A sleep could not be this short.
        while Instant::now() < due {}
        log.put(record)?;
        latencies.push(due.elapsed());
    }
    log.close()?;
    let rank = (latencies.len() - 1) * parts_per_million / 1_000_000;
    Ok((latencies.select_nth_unstable(rank).1.as_secs_f64() * 1e6).into())
}
