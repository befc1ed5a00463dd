//! The persister with its default options, against raft-engine's single puts and its replay.
//!
//! Each acknowledgement syncs the checkpoint file, which raft-engine's replay has no match for. A
//! host acknowledges when its target confirms, so the target is for one in every 100 batches; one
//! for each batch is shown beside it. The hand-over and the spool's deletion are not timed.

use std::path::Path;
use std::time::Duration;

use anyhow::{Result, ensure};
use oplog_spool::persister::Persister;

use super::{READ_BATCH, WRITE_BATCH, burst, replay};
use crate::bench::{Bench, Contender};
use crate::peers::{Peer, RAFT_ENGINES, RaftEngine, RaftEngineLargeFiles};
use crate::stopwatch::{Sample, Stopwatch};
use crate::table::{Table, Target, Unit};
use crate::workload::{Tally, Workload};

const NAME: &str = "persister";
const REPLICA_SET: &str = "rs0";

const INJECTORS: &[Contender<Workload>] = &[
    (NAME, inject),
    (RaftEngine::NAME, burst::measure::<RaftEngine, 1>),
    (
        RaftEngineLargeFiles::NAME,
        burst::measure::<RaftEngineLargeFiles, 1>,
    ),
];

pub fn run(bench: &Bench) -> Result<Table> {
    let workload = bench.oplog_workload()?.with_rising_timestamps()?;
    let mut table = Table::new(
        format!("Persister, on {}", workload.name),
        Unit::MegabytesPerSecond,
    );
    let figures = bench.race(INJECTORS, &workload)?;
    table.add(
        "inject, one at a time",
        figures,
        &[Target(3.0, RAFT_ENGINES)],
    );

    let consumers: &[Contender<Workload>] = &[
        (NAME, deliver::<100>),
        (NAME, deliver::<1>),
        (RaftEngine::NAME, replay::measure::<RaftEngine>),
        (
            RaftEngineLargeFiles::NAME,
            replay::measure::<RaftEngineLargeFiles>,
        ),
    ];
    let figures = bench.race(consumers, &workload)?;
    let (ours, theirs) = figures.split_at(2);
    for (figure, cadence) in ours.iter().zip(["every 100 batches", "each batch"]) {
        let row = format!("pull by {READ_BATCH}, acknowledge {cadence}");
        table.add(
            &row,
            [std::slice::from_ref(figure), theirs].concat(),
            &[Target(2.0, RAFT_ENGINES)],
        );
    }
    Ok(table)
}

fn inject(dir: &Path, workload: &Workload) -> Result<Sample> {
    let persister = Persister::open(dir, REPLICA_SET)?;
    let stopwatch = Stopwatch::start();
    for entry in &workload.records {
        persister.inject(entry)?;
    }
    let speed = stopwatch.megabytes_per_second(workload.tally.bytes);
    persister.close()?;
    Ok(speed)
}

fn deliver<const BATCHES_PER_ACK: usize>(dir: &Path, workload: &Workload) -> Result<Sample> {
    let persister = Persister::open(dir, REPLICA_SET)?;
    for batch in workload.records.chunks(WRITE_BATCH) {
        persister.inject_batch(batch)?;
    }
    persister.start_disk_apply()?;
    persister.close()?;

    let persister = Persister::open(dir, REPLICA_SET)?;
    let (mut seen, mut batches, mut applied) = (Tally::default(), 0, None);
    let stopwatch = Stopwatch::start();
    while seen.records < workload.tally.records {
        let entries = persister.pull(READ_BATCH, Duration::ZERO)?;
        ensure!(!entries.is_empty(), "only {seen:?} were delivered");
        entries.iter().for_each(|entry| seen.add(entry));
        applied = entries.ack_ts().or(applied);
        batches += 1;
        let is_due = batches % BATCHES_PER_ACK == 0 || seen == workload.tally;
        if let Some(ts) = applied.take_if(|_| is_due) {
            persister.acknowledge(ts)?;
        }
    }
    let speed = stopwatch.megabytes_per_second(workload.tally.bytes);
    workload.check(seen)?;
    persister.close()?;
    Ok(speed)
}
