//! Threads that commit 256-byte records to a durable log for a fixed time.

use std::path::Path;
use std::thread;
use std::time::Duration;

use anyhow::Result;

use crate::bench::Bench;
use crate::peers::DurableLog;
use crate::stopwatch::{Sample, Stopwatch};
use crate::workload::Workload;

pub struct Load {
    pub workload: Workload,
    threads: u64,
    /// The records that a thread hands over before it waits for them.
    at_once: usize,
    pub duration: Duration,
}

impl Load {
    pub fn new(bench: &Bench, threads: u64, at_once: usize) -> Self {
        Self {
            workload: Workload::uniform(256, 64 * 1024),
            threads,
            at_once,
            duration: bench.duration(),
        }
    }

    pub fn records_in_flight(&self) -> usize {
        self.threads as usize * self.at_once
    }

    /// Returns what `note` keeps of each wait, and the records committed a second.
    fn drive<L: DurableLog, T: Send>(
        &self,
        dir: &Path,
        note: fn(Duration) -> T,
    ) -> Result<(Vec<T>, Sample)> {
        let log = L::create(dir)?;
        let stopwatch = Stopwatch::start();
        let write = |thread| -> Result<Vec<T>> {
            let mut commit = log.committer(thread);
            let (mut notes, mut now) = (Vec::new(), stopwatch.elapsed());
            for records in self.workload.records.chunks_exact(self.at_once).cycle() {
                let before = now;
                if before >= self.duration {
                    break;
                }
                commit(records)?;
                now = stopwatch.elapsed();
                notes.push(note(now - before));
            }
            Ok(notes)
        };
        let notes = thread::scope(|scope| {
            let writers: Vec<_> = (0..self.threads)
                .map(|thread| scope.spawn(move || write(thread)))
                .collect();
            writers
                .into_iter()
                .map(|writer| writer.join().expect("a writer panicked"))
                .collect::<Result<Vec<_>>>()
        })?;
        let waits: usize = notes.iter().map(Vec::len).sum();
        let rate = stopwatch.rate((waits * self.at_once) as f64);
        log.close()?;
        Ok((notes.into_iter().flatten().collect(), rate))
    }
}

/// Records committed a second.
pub fn throughput<L: DurableLog>(dir: &Path, load: &Load) -> Result<Sample> {
    Ok(load.drive::<L, ()>(dir, drop)?.1)
}

/// The 95th percentile of a commit's latency, in milliseconds.
pub fn p95<L: DurableLog>(dir: &Path, load: &Load) -> Result<Sample> {
    let (mut latencies, _) = load.drive::<L, _>(dir, |latency| latency)?;
    let rank = latencies.len() * 95 / 100;
    Ok((latencies.select_nth_unstable(rank).1.as_secs_f64() * 1e3).into())
}
