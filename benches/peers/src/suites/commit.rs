//! Durable commits of one record each. The disk sets the pace, so a run has a fixed length.

use anyhow::Result;

use crate::bench::{Bench, Contender};
use crate::disk::{self, FULL_GROUPS};
use crate::load::{Load, throughput};
use crate::peers::{Okaywal, Peer, RAFT_ENGINES, RaftEngine, RaftEnginePrefilled, Spool};
use crate::table::{Table, Target, Unit};

const CONTENDERS: &[Contender<Load>] = &[
    (Spool::NAME, throughput::<Spool>),
    (RaftEngine::NAME, throughput::<RaftEngine>),
    (RaftEnginePrefilled::NAME, throughput::<RaftEnginePrefilled>),
    (Okaywal::NAME, throughput::<Okaywal>),
    (FULL_GROUPS, disk::full_groups),
];

pub fn run(bench: &Bench) -> Result<Table> {
    let mut table = Table::new("Durable put, 256 B", Unit::CommitsPerSecond);
    let figures = bench.race(CONTENDERS, &Load::new(bench, 1, 1))?;
    table.add("1 thread", figures, &[Target(1.0, &[Okaywal::NAME])]);

    let targets: &[Target] = match bench.sync_delay {
        0 => &[Target(2.0, RAFT_ENGINES), Target(2.0, &[Okaywal::NAME])],
        _ => &[Target(0.8, &[FULL_GROUPS])],
    };
    let figures = bench.race(CONTENDERS, &Load::new(bench, 64, 1))?;
    table.add("64 threads", figures, targets);
    Ok(table)
}
