//! What a read and its acknowledgement cost in processor time, with one named consumer and with eight.

use std::path::Path;
use std::thread;

use anyhow::Result;
use oplog_spool::Consumer;

use super::{READ_BATCH, store};
use crate::bench::{Bench, Contender};
use crate::peers::Spool;
use crate::stopwatch::{Sample, Stopwatch};
use crate::table::{Table, Target, Unit};
use crate::workload::{Tally, Workload};

const ONE: &str = "one consumer";
const CONTENDERS: &[Contender<Workload>] = &[("each of eight", measure::<8>), (ONE, measure::<1>)];

pub fn run(bench: &Bench) -> Result<Table> {
    let mut table = Table::new(
        "Consumers, in a second of processor time",
        Unit::MegabytesPerSecond,
    );
    for workload in bench.workloads()? {
        let figures = bench.race(CONTENDERS, &workload)?;
        table.add(&workload.name, figures, &[Target(0.8, &[ONE])]);
    }
    Ok(table)
}

fn measure<const COUNT: u32>(dir: &Path, workload: &Workload) -> Result<Sample> {
    store::<Spool>(dir, workload)?;
    let spool = oplog_spool::Spool::open(dir)?;
    let consumers = (0..COUNT).map(|index| spool.consumer(&index.to_string()));
    let consumers = consumers.collect::<Result<Vec<_>, _>>()?;
    // Removing segments costs the same for any number, and would flatter the eight.
    spool.consumer("idle")?;
    let stopwatch = Stopwatch::start();
    thread::scope(|scope| {
        let threads = consumers
            .into_iter()
            .map(|consumer| scope.spawn(|| workload.check(drain(consumer)?)));
        let mut threads = Vec::from_iter(threads).into_iter();
        threads.try_for_each(|thread| thread.join().expect("a consumer panicked"))
    })?;
    let speed = stopwatch.megabytes_per_second(COUNT as usize * workload.tally.bytes);
    let seconds_a_megabyte = speed.processor.expect("it is a rate");
    Ok(seconds_a_megabyte.recip().into())
}

fn drain(mut consumer: Consumer) -> Result<Tally> {
    let mut seen = Tally::default();
    loop {
        let batch = consumer.read_batch(READ_BATCH)?;
        if batch.is_empty() {
            return Ok(seen);
        }
        batch.iter().for_each(|record| seen.add(record.bytes()));
        consumer.ack_batch(&batch)?;
    }
}
