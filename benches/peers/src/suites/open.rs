//! Opening a large log after a clean close, with the page cache as the log left it.

use std::path::Path;
use std::time::Instant;

use anyhow::Result;

use super::{replay_step, store};
use crate::bench::{Bench, Contender};
use crate::peers::{Log, Peer, RaftEngine, Spool};
use crate::stopwatch::Sample;
use crate::table::{Table, Target, Unit};
use crate::workload::Workload;

const CONTENDERS: &[Contender<Workload>] = &[
    (Spool::NAME, measure::<Spool>),
    (RaftEngine::NAME, measure::<RaftEngine>),
];

const TARGETS: &[Target] = &[Target(20.0, &[RaftEngine::NAME])];

pub fn run(bench: &Bench) -> Result<Table> {
    let bench = bench.scaled(4);
    let title = format!("Open, with {} GB stored", bench.bytes() as f64 / 1e9);
    let mut table = Table::new(title, Unit::Milliseconds);
    for workload in bench.workloads()? {
        let figures = bench.race(CONTENDERS, &workload)?;
        table.add(&workload.name, figures, TARGETS);
    }
    Ok(table)
}

fn measure<L: Log>(dir: &Path, workload: &Workload) -> Result<Sample> {
    store::<L>(dir, workload)?;
    let start = Instant::now();
    let mut log = L::open(dir)?;
    let elapsed = start.elapsed();
    // An open that lost the records would be fast too.
    workload.check(log.replay(replay_step(workload))?)?;
    log.close()?;
    Ok((elapsed.as_secs_f64() * 1e3).into())
}
