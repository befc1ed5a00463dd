//! Durable events through ingest. Every contender has the same number of events in flight.

use anyhow::Result;

use crate::bench::{Bench, Contender};
use crate::load::{Load, p95, throughput};
use crate::peers::{Ingest, LockedFile, Peer, RAFT_ENGINES, RaftEngine, RaftEnginePrefilled};
use crate::table::{Table, Target, Unit};

const ONE_SHARD: &str = "ingest, 1 shard";
/// This is the default, and so the one on trial.
const EIGHT_SHARDS: &str = "ingest, 8 shards";

const BY_THROUGHPUT: &[Contender<Load>] = &[
    (EIGHT_SHARDS, throughput::<Ingest<8>>),
    (ONE_SHARD, throughput::<Ingest<1>>),
    (LockedFile::NAME, throughput::<LockedFile>),
    (RaftEngine::NAME, throughput::<RaftEngine>),
    (RaftEnginePrefilled::NAME, throughput::<RaftEnginePrefilled>),
];

const BY_P95: &[Contender<Load>] = &[
    (EIGHT_SHARDS, p95::<Ingest<8>>),
    (ONE_SHARD, p95::<Ingest<1>>),
    (LockedFile::NAME, p95::<LockedFile>),
    (RaftEnginePrefilled::NAME, p95::<RaftEnginePrefilled>),
];

pub fn run(bench: &Bench) -> Result<Table> {
    let mut table = Table::new("Ingest, 256 B", Unit::CommitsPerSecond);
    for (callers, at_once) in [(64, 1), (300, 1), (64, 256)] {
        let figures = bench.race(BY_THROUGHPUT, &Load::new(bench, callers, at_once))?;
        let name = format!("{callers} callers, {at_once} at once");
        table.add(&name, figures, &[Target(2.0, RAFT_ENGINES)]);
    }
    Ok(table)
}

pub fn run_p95(bench: &Bench) -> Result<Table> {
    let mut table = Table::new("Ingest, 256 B, p95 latency", Unit::Milliseconds);
    let figures = bench.race(BY_P95, &Load::new(bench, 300, 1))?;
    table.add("300 callers", figures, &[Target(15.0, &[LockedFile::NAME])]);
    Ok(table)
}
