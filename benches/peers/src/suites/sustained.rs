//! A backlog of eight times the usual size: written and synced, and replayed from a cold cache.

use std::fs;
use std::path::Path;

use anyhow::Result;

use super::{WRITE_BATCH, replay, store, store_by};
use crate::bench::{Bench, Contender};
use crate::disk::{self, DIRECT};
use crate::peers::{
    Commitlog, Fjall, Log, Mrecordlog, Peer, RAFT_ENGINES, RaftEngine, RaftEngineLargeFiles,
    RaftEngineLz4, Spool, SpoolLz4, Yaque,
};
use crate::stopwatch::{Sample, Stopwatch};
use crate::table::{Table, Target, Unit};
use crate::workload::Workload;

const SCALE: u32 = 8;

const BY_BATCH: &[Contender<Workload>] = &[
    writer::<Spool, WRITE_BATCH>(),
    writer::<RaftEngine, WRITE_BATCH>(),
    writer::<RaftEngineLargeFiles, WRITE_BATCH>(),
    writer::<RaftEngineLz4, WRITE_BATCH>(),
    writer::<Fjall, WRITE_BATCH>(),
    writer::<Mrecordlog, WRITE_BATCH>(),
    writer::<Yaque, WRITE_BATCH>(),
    writer::<Commitlog, WRITE_BATCH>(),
    (DIRECT, disk::write_direct),
];

/// The peers that are left out would take minutes, as the `put` suite shows.
const ONE_AT_A_TIME: &[Contender<Workload>] = &[
    writer::<Spool, 1>(),
    writer::<RaftEngineLargeFiles, 1>(),
    writer::<Yaque, 1>(),
];

const READERS: &[Contender<Workload>] = &[
    reader::<Spool>(),
    reader::<RaftEngine>(),
    reader::<Commitlog>(),
    (DIRECT, disk::read_direct),
];

const fn writer<L: Log, const BY: usize>() -> Contender<Workload> {
    (L::NAME, write::<L, BY>)
}

const fn reader<L: Log>() -> Contender<Workload> {
    (L::NAME, replay_cold::<L>)
}

pub fn run_writes(bench: &Bench) -> Result<Table> {
    let bench = &bench.scaled(SCALE);
    let (workload, mut table) = prepare(bench, "written and synced")?;
    let targets = [
        Target(2.0, RAFT_ENGINES),
        Target(2.0, &[RaftEngineLz4::NAME, Fjall::NAME, Mrecordlog::NAME]),
    ];
    let batches = format!("batches of {WRITE_BATCH}");
    for (name, contenders) in [(&*batches, BY_BATCH), ("one at a time", ONE_AT_A_TIME)] {
        table.add(name, bench.race(contenders, &workload)?, &targets);
    }
    Ok(table)
}

pub fn run_replays(bench: &Bench) -> Result<Table> {
    let bench = &bench.scaled(SCALE);
    let (workload, mut table) = prepare(bench, "replayed")?;
    let figures = bench.race(READERS, &workload)?;
    table.add("from a cold cache", figures, &[Target(2.0, RAFT_ENGINES)]);
    Ok(table)
}

pub fn run_lz4(bench: &Bench) -> Result<Table> {
    let bench = &bench.scaled(SCALE);
    let (workload, mut table) = prepare(bench, "with LZ4")?;
    let writers = [
        writer::<SpoolLz4, WRITE_BATCH>(),
        writer::<RaftEngineLz4, WRITE_BATCH>(),
    ];
    let readers = [reader::<SpoolLz4>(), reader::<RaftEngineLz4>()];
    for (name, contenders) in [("written and synced", writers), ("replayed cold", readers)] {
        let figures = bench.race(&contenders, &workload)?;
        table.add(name, figures, &[Target(1.5, &[RaftEngineLz4::NAME])]);
    }
    Ok(table)
}

fn prepare(bench: &Bench, how: &str) -> Result<(Workload, Table)> {
    let workload = bench.oplog_workload()?;
    let title = format!(
        "{:.0} GB of oplog, {how}",
        workload.tally.bytes as f64 / 1e9
    );
    Ok((workload, Table::new(title, Unit::MegabytesPerSecond)))
}

fn write<L: Log, const BY: usize>(dir: &Path, workload: &Workload) -> Result<Sample> {
    let stopwatch = Stopwatch::start();
    store_by::<L, BY>(dir, workload)?;
    Ok(stopwatch.megabytes_per_second(workload.tally.bytes))
}

fn replay_cold<L: Log>(dir: &Path, workload: &Workload) -> Result<Sample> {
    store::<L>(dir, workload)?;
    let sizes = fs::read_dir(dir)?.map(|entry| Ok(entry?.metadata()?.len()));
    let share = sizes.sum::<Result<u64>>()? as f64 / workload.tally.bytes as f64;
    eprintln!("{}: {share:.3} bytes on disk for each byte put", L::NAME);
    let log = L::open(dir)?;
    disk::evict(dir)?;
    replay::drain(log, workload, &Stopwatch::start())
}
