//! Durable commits from async tasks, beside a peer that needs a thread for each caller.

use std::path::Path;

use anyhow::Result;
use tokio::runtime::Runtime;
use tokio::task::JoinSet;

use crate::bench::{Bench, Contender};
use crate::load::{Load, throughput};
use crate::peers::{Peer, RAFT_ENGINES, RaftEngine, RaftEnginePrefilled, Spool};
use crate::stopwatch::{Sample, Stopwatch};
use crate::table::{Table, Target, Unit};

const TASKS: usize = 2048;
const PEER_THREADS: u64 = 64;

const CONTENDERS: &[Contender<Load>] = &[
    (Spool::NAME, from_tasks),
    (RaftEngine::NAME, throughput::<RaftEngine>),
    (RaftEnginePrefilled::NAME, throughput::<RaftEnginePrefilled>),
];

pub fn run(bench: &Bench) -> Result<Table> {
    let mut table = Table::new("put_async and synced", Unit::CommitsPerSecond);
    let as_many_in_flight = TASKS / PEER_THREADS as usize;
    for (at_once, target) in [(1, 3.0), (as_many_in_flight, 1.0)] {
        let figures = bench.race(CONTENDERS, &Load::new(bench, PEER_THREADS, at_once))?;
        let name = format!("{TASKS} tasks, or {PEER_THREADS} threads with {at_once} at once");
        table.add(&name, figures, &[Target(target, RAFT_ENGINES)]);
    }
    Ok(table)
}

fn from_tasks(dir: &Path, load: &Load) -> Result<Sample> {
    let (spool, runtime) = (oplog_spool::Spool::open(dir)?, Runtime::new()?);
    let (stopwatch, duration) = (Stopwatch::start(), load.duration);
    let mut tasks = JoinSet::new();
    for &record in load.workload.records.iter().cycle().take(TASKS) {
        let spool = spool.clone();
        let commit_until_the_end = async move {
            let mut commits = 0;
            while stopwatch.elapsed() < duration {
                spool.synced(spool.put_async(record).await?).await?;
                commits += 1;
            }
            anyhow::Ok(commits)
        };
        tasks.spawn_on(commit_until_the_end, runtime.handle());
    }
    let counts = runtime.block_on(tasks.join_all()).into_iter();
    let commits = counts.sum::<Result<u64>>()?;
    let rate = stopwatch.rate(commits as f64);
    spool.close()?;
    Ok(rate)
}
