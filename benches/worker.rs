//! A worker beside a consumer that acknowledges each record: `cargo bench --bench worker`.
//!
//! `RECORDS` and `ROUNDS` set the size. Each round runs every case once, on a new backlog.
#![allow(missing_docs, reason = "a benchmark has no API")]

#[allow(dead_code, reason = "shared with other benchmarks")]
mod common;
#[allow(dead_code, reason = "shared with other benchmarks")]
#[path = "common/measure.rs"]
mod measure;

use std::convert::Infallible;
use std::hint::black_box;
use std::thread;
use std::time::{Duration, Instant};

use common::{oplog, scratch};
use futures_lite::future::block_on;
use measure::{print_median, read_setting};
use oplog_spool::inspect::DeadLetters;
use oplog_spool::{PermanentError, Spool, Worker};

fn main() {
    let (record_count, round_count) = (
        read_setting("RECORDS", 1_000_000),
        read_setting("ROUNDS", 7),
    );
    let small_record = oplog_spool::record_from_bytes(&[b'x'; 100]).unwrap();
    for (label, records) in [
        ("oplog entries", oplog()),
        ("100-byte payloads", vec![small_record]),
    ] {
        let measure_rate = |consume: &dyn Fn(&Spool) -> Duration| {
            let directory = scratch();
            let spool = Spool::open(&directory).unwrap();
            for record in records.iter().cycle().take(record_count) {
                spool.put(record).unwrap();
            }
            spool.sync().unwrap();
            let elapsed = consume(&spool);
            assert_eq!(spool.depth(), 0);
            record_count as f64 / elapsed.as_secs_f64() / 1e6
        };
        let cases = [(1, false), (8, false), (1, true), (8, true)];
        let (mut consumer_rates, mut ratios) = (Vec::new(), cases.map(|_| Vec::new()));
        for _ in 0..round_count {
            let consumer_rate = measure_rate(&time_consumer);
            consumer_rates.push(consumer_rate);
            for (&(concurrency, is_async), ratios) in cases.iter().zip(&mut ratios) {
                ratios.push(
                    measure_rate(&|spool| time_worker(spool, concurrency, is_async))
                        / consumer_rate,
                );
            }
        }
        println!("{record_count} {label}");
        print_median("consumer, million records/s", consumer_rates);
        for ((concurrency, is_async), ratios) in cases.into_iter().zip(ratios) {
            let method = if is_async { "run_async" } else { "run" };
            print_median(
                &format!("{method}, concurrency {concurrency}, of that rate"),
                ratios,
            );
        }
    }
    measure_dead_letters(round_count);
}

fn time_consumer(spool: &Spool) -> Duration {
    let mut consumer = spool.consumer("bench").unwrap();
    let start_time = Instant::now();
    while spool.depth() > 0 {
        for record in &consumer.read_batch(1000).unwrap() {
            consumer.ack(black_box(record).seq()).unwrap();
        }
    }
    start_time.elapsed()
}

fn time_worker(spool: &Spool, concurrency: usize, is_async: bool) -> Duration {
    let worker = spool.worker("bench").unwrap().concurrency(concurrency);
    time_until_idle(&worker, || match is_async {
        true => block_on(worker.run_async(async |record| ignore_record(record))),
        false => worker.run(|record| ignore_record(record)),
    })
}

fn ignore_record<T>(record: T) -> Result<(), Infallible> {
    black_box(record);
    Ok(())
}

fn time_until_idle(
    worker: &Worker,
    run: impl FnOnce() -> oplog_spool::Result<()> + Send,
) -> Duration {
    thread::scope(|scope| {
        let start_time = Instant::now();
        scope.spawn(|| run().unwrap());
        assert!(worker.wait_until_idle(Duration::MAX));
        let elapsed = start_time.elapsed();
        worker.shutdown(Duration::MAX);
        elapsed
    })
}

fn measure_dead_letters(round_count: usize) {
    const LETTER_COUNT: u64 = 5000;
    let mut rates = [(); 3].map(|()| Vec::new());
    for _ in 0..round_count {
        let directory = scratch();
        let spool = Spool::open(&directory).unwrap();
        for _ in 0..LETTER_COUNT {
            spool.put_bytes(&[b'x'; 100]).unwrap();
        }
        let worker = spool.worker("bench").unwrap();
        let reject_time = time_until_idle(&worker, || {
            worker.run(|_| Err(PermanentError::new("rejected")))
        });
        let start_time = Instant::now();
        let letters = DeadLetters::open(&directory).unwrap();
        assert_eq!(letters.resubmit(|_| true).unwrap(), LETTER_COUNT);
        let times = [
            reject_time,
            start_time.elapsed(),
            time_worker(&spool, 1, false),
        ];
        for (rates, time) in rates.iter_mut().zip(times) {
            rates.push(LETTER_COUNT as f64 / time.as_secs_f64() / 1e3);
        }
    }
    println!("{LETTER_COUNT} dead letters, thousands a second");
    for (label, rates) in ["set aside", "resubmit", "handle again"]
        .into_iter()
        .zip(rates)
    {
        print_median(label, rates);
    }
}
