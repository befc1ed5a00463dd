//! Draining a reopened log, from as much of it as the log left in the page cache.

use std::path::Path;

use anyhow::Result;

use super::{READ_BATCH, replay_step, store};
use crate::bench::{Bench, Contender};
use crate::peers::{Bare, Commitlog, Fjall, Log, Mrecordlog, Peer, RaftEngine, Spool, Yaque};
use crate::stopwatch::{Sample, Stopwatch};
use crate::table::{Table, Target, Unit};
use crate::workload::Workload;

const CONTENDERS: &[Contender<Workload>] = &[
    (Spool::NAME, measure::<Spool>),
    (RaftEngine::NAME, measure::<RaftEngine>),
    (Fjall::NAME, measure::<Fjall>),
    (Mrecordlog::NAME, measure::<Mrecordlog>),
    (Yaque::NAME, measure::<Yaque>),
    (Commitlog::NAME, measure::<Commitlog>),
    ("read(2)", measure::<Bare>),
];

const TARGETS: &[Target] = &[
    Target(3.0, &[RaftEngine::NAME]),
    Target(2.0, &[Commitlog::NAME]),
];

pub fn run(bench: &Bench) -> Result<Table> {
    let title = format!("Replay, {READ_BATCH} records at a time");
    let mut table = Table::new(title, Unit::MegabytesPerSecond);
    for workload in bench.workloads()? {
        let figures = bench.race(CONTENDERS, &workload)?;
        table.add(&workload.name, figures, TARGETS);
    }
    Ok(table)
}

pub fn measure<L: Log>(dir: &Path, workload: &Workload) -> Result<Sample> {
    store::<L>(dir, workload)?;
    let mut stopwatch = Stopwatch::start();
    let log = L::open(dir)?;
    if !L::READS_AS_IT_OPENS {
        stopwatch = Stopwatch::start();
    }
    drain(log, workload, &stopwatch)
}

pub fn drain(mut log: impl Log, workload: &Workload, stopwatch: &Stopwatch) -> Result<Sample> {
    let seen = log.replay(replay_step(workload))?;
    let speed = stopwatch.megabytes_per_second(seen.bytes);
    workload.check(seen)?;
    log.close()?;
    Ok(speed)
}
