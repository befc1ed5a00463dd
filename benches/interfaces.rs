//! The time of each call that users make, on oplog entries: `cargo bench --bench interfaces`.
#![allow(missing_docs, reason = "criterion's macros make public items")]

mod common;

use std::hint::black_box;
use std::thread;
use std::time::{Duration, Instant};

use common::{Rising, oplog, scratch};
use criterion::{Criterion, criterion_group, criterion_main};
use futures_lite::future::block_on;
use oplog_spool::ingest::Ingest;
use oplog_spool::persister::Persister;
use oplog_spool::prometheus::{Registry, TextEncoder};
use oplog_spool::{Batch, Compression, Consumer, Options, Result, Spool, record_from_value};

/// Each figure is the time for this many records, in a new directory.
const RECORDS: usize = 100_000;

/// Times what `run` chooses to, so that setting up and closing are left out.
fn per_run(
    criterion: &mut Criterion,
    name: &str,
    mut run: impl FnMut(&std::path::Path) -> Duration,
) {
    criterion.bench_function(&format!("{RECORDS} records/{name}"), |bencher| {
        bencher.iter_custom(|runs| (0..runs).map(|_| run(scratch().path())).sum());
    });
}

/// Deletes the spool afterwards, which is quicker than syncing it.
fn timed(spool: Spool, work: impl FnOnce(&Spool)) -> Duration {
    let elapsed = time(|| work(&spool));
    spool.delete().unwrap();
    elapsed
}

fn time(work: impl FnOnce()) -> Duration {
    let start = Instant::now();
    work();
    start.elapsed()
}

fn put_each(spool: &Spool, records: &[&Vec<u8>]) {
    records
        .iter()
        .for_each(|record| _ = spool.put(record).unwrap());
}

fn writing(criterion: &mut Criterion) {
    let entries = oplog();
    let records: Vec<_> = entries.iter().cycle().take(RECORDS).collect();
    for (name, positioned) in [("mapped", false), ("positioned", true)] {
        let options = Options::new().positioned_writes(positioned);
        for size in [1, 10_000] {
            per_run(criterion, &format!("put by {size}, {name}"), |dir| {
                let put = |spool: &Spool| {
                    records
                        .chunks(size)
                        .for_each(|batch| _ = spool.put_batch(batch).unwrap())
                };
                timed(options.open(dir).unwrap(), put)
            });
        }
    }
    for threads in [2, 8, 64] {
        per_run(criterion, &format!("put from {threads} threads"), |dir| {
            timed(Spool::open(dir).unwrap(), |spool| {
                thread::scope(|scope| {
                    for share in records.chunks(RECORDS.div_ceil(threads)) {
                        scope.spawn(|| put_each(spool, share));
                    }
                });
            })
        });
    }
    per_run(criterion, "put with a reader following", |dir| {
        timed(Spool::open(dir).unwrap(), |spool| {
            let mut reader = spool.reader(1).unwrap();
            thread::scope(|scope| {
                scope.spawn(|| put_each(spool, &records));
                while reader.position() <= RECORDS as u64 {
                    reader.read_batch_timeout(1000, Duration::MAX).unwrap();
                }
            });
        })
    });
}

fn reading(criterion: &mut Criterion) {
    let entries = oplog();
    let records: Vec<_> = entries.iter().cycle().take(RECORDS).collect();
    for compression in [Compression::None, Compression::Lz4] {
        for size in [1, 10_000] {
            per_run(
                criterion,
                &format!("read and advance by {size}, {compression:?}"),
                |dir| {
                    let spool = Options::new().compression(compression).open(dir).unwrap();
                    spool.put_batch(&records).unwrap();
                    spool.close().unwrap();
                    timed(Spool::open(dir).unwrap(), |spool| {
                        while spool.depth() > 0 {
                            let batch = spool.read_batch(size).unwrap();
                            batch
                                .iter()
                                .for_each(|record| _ = black_box(record.bytes()));
                            spool.advance(batch.len()).unwrap();
                        }
                    })
                },
            );
        }
    }
}

#[derive(serde::Serialize, serde::Deserialize)]
struct Order {
    id: u64,
    customer: String,
    paid: bool,
    prices: Vec<f64>,
    receipt: Vec<u8>,
}

/// The calls that a service makes, on what is not an oplog.
fn serving(criterion: &mut Criterion) {
    let order = Order {
        id: 17,
        customer: "someone@example.com".into(),
        paid: true,
        prices: vec![9.99; 5],
        receipt: vec![7; 128],
    };
    let (payload, record) = ([b'x'; 256], record_from_value(&order).unwrap());
    let mut putting = |name: &str, put: &dyn Fn(&Spool) -> Result<u64>| {
        per_run(criterion, name, |dir| {
            let put_all = |spool: &Spool| (0..RECORDS).for_each(|_| _ = put(spool).unwrap());
            timed(Spool::open(dir).unwrap(), put_all)
        });
    };
    putting("put_bytes", &|spool| spool.put_bytes(&payload));
    putting("put_value", &|spool| spool.put_value(&order));
    putting("try_put", &|spool| spool.try_put(&record));
    putting("put_async", &|spool| block_on(spool.put_async(&record)));

    let mut consuming = |name: &str, handle: &dyn Fn(&Consumer, &Batch)| {
        per_run(criterion, name, |dir| {
            let spool = Spool::open(dir).unwrap();
            let mut consumer = spool.consumer("search").unwrap();
            spool.put_batch(&vec![&record; RECORDS]).unwrap();
            timed(spool, |_| {
                while consumer.position() <= RECORDS as u64 {
                    let batch = consumer.read_batch(1000).unwrap();
                    handle(&consumer, &batch);
                }
            })
        });
    };
    consuming("consumer, ack_batch", &|consumer, batch| {
        consumer.ack_batch(batch).unwrap();
    });
    consuming("consumer, ack each", &|consumer, batch| {
        for record in batch {
            consumer.ack(record.seq()).unwrap();
        }
    });
    consuming("consumer, value and ack_batch", &|consumer, batch| {
        for record in batch {
            black_box(record.value::<Order>().unwrap());
        }
        consumer.ack_batch(batch).unwrap();
    });
}

fn asking(criterion: &mut Criterion) {
    let (dir, registry) = (scratch(), Registry::new());
    let (spool, mut entries) = (Spool::open(&dir).unwrap(), Rising::new(oplog()));
    (0..RECORDS).for_each(|_| _ = spool.put(entries.next()).unwrap());
    spool.register_metrics(&registry, "rs0", "incr").unwrap();
    let scrape = || TextEncoder::new().encode_to_string(&registry.gather());
    let find = || {
        spool
            .find_after(Rising::ts(fastrand::u64(..RECORDS as u64)))
            .unwrap()
    };
    let put_and_sync = |entry: &[u8]| spool.put(entry).and_then(|_| spool.sync()).unwrap();
    criterion.bench_function("stats", |bencher| bencher.iter(|| spool.stats()));
    criterion.bench_function("last_write_ts", |bencher| {
        bencher.iter(|| spool.last_write_ts())
    });
    criterion.bench_function("scrape", |bencher| bencher.iter(scrape));
    criterion.bench_function("find_after", |bencher| bencher.iter(find));
    criterion.bench_function("put and sync", |bencher| {
        bencher.iter(|| put_and_sync(entries.next()))
    });
}

fn persister(criterion: &mut Criterion) {
    let mut entries = Rising::new(oplog());
    let mut inject = |persister: &Persister, count| {
        (0..count).for_each(|_| persister.inject(entries.next()).unwrap())
    };
    let pull = |persister: &Persister| persister.pull(1000, Duration::ZERO).unwrap().len();
    per_run(criterion, "persister, inject", |dir| {
        let persister = Persister::open(dir, "rs0").unwrap();
        time(|| inject(&persister, RECORDS))
    });
    per_run(criterion, "persister, pull by 1000", |dir| {
        let persister = Persister::open(dir, "rs0").unwrap();
        inject(&persister, RECORDS);
        persister.start_disk_apply().unwrap();
        time(|| (0..RECORDS / 1000).for_each(|_| assert_eq!(pull(&persister), 1000)))
    });
    per_run(criterion, "persister, through memory", |dir| {
        let persister = Persister::open(dir, "rs0").unwrap();
        persister.start_disk_apply().unwrap();
        pull(&persister);
        time(|| {
            for _ in 0..RECORDS / 1000 {
                inject(&persister, 1000);
                assert_eq!(pull(&persister), 1000);
            }
        })
    });
}

fn ingest(criterion: &mut Criterion) {
    let body = [b'x'; 256];
    per_run(criterion, "ingest, until durable", |dir| {
        let ingest = Ingest::open(dir).unwrap();
        let submit = |_| ingest.submit_timeout("acme", &body, Duration::MAX).unwrap();
        time(|| {
            _ = (0..RECORDS)
                .map(submit)
                .reduce(|_, later| later)
                .unwrap()
                .wait()
                .unwrap()
        })
    });
    let dir = scratch();
    let ingest = Ingest::open(&dir).unwrap();
    criterion.bench_function("ingest, a lone caller", |bencher| {
        bencher.iter(|| ingest.submit("acme", &body).unwrap().wait().unwrap());
    });
}

criterion_group! {
    name = benches;
    config = Criterion::default()
        .sample_size(10)
        .warm_up_time(Duration::from_millis(200))
        .measurement_time(Duration::from_millis(300));
    targets = writing, reading, serving, asking, persister, ingest
}
criterion_main!(benches);
