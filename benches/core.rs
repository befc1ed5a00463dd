//! One figure of the queue's at a time, through only the calls that every release has, so that
//! `benches/compare.sh` can run it against another revision. It needs Linux.
//!
//! `cargo bench --bench core` runs every case once, and `-- NAME` those whose names start so.
//! With `COLD` set, each case starts after a pause, on memory that has not been touched.

#[allow(dead_code, reason = "other benchmarks use the rest")]
mod common;
#[path = "common/slow_sync.rs"]
mod slow_sync;

use std::hint::black_box;
use std::io::Write;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use oplog_spool::bson::spec::BinarySubtype;
use oplog_spool::bson::{Binary, rawdoc};
use oplog_spool::ingest::Ingest;
use oplog_spool::{Durability, Options, Spool};

const MB: usize = 1_000_000;

type Case = (&'static str, fn(&Path) -> f64);

#[rustfmt::skip]
const CASES: &[Case] = &[
    ("put-256B-MB/s", |dir| put(dir, &uniform(256), 1, 500 * MB)),
    ("put-16KiB-MB/s", |dir| put(dir, &uniform(16 << 10), 1, 500 * MB)),
    ("put-oplog-MB/s", |dir| put(dir, &common::oplog(), 1, 500 * MB)),
    ("put-oplog-2MB-MB/s", |dir| put(dir, &common::oplog(), 1, 2 * MB)),
    ("put-oplog-20MB-MB/s", |dir| put(dir, &common::oplog(), 1, 20 * MB)),
    ("batch-256B-MB/s", |dir| put(dir, &uniform(256), 256, 500 * MB)),
    ("batch-oplog-MB/s", |dir| put(dir, &common::oplog(), 256, 500 * MB)),
    ("replay-256B-MB/s", |dir| replay(dir, &uniform(256), 1000)),
    ("replay-oplog-MB/s", |dir| replay(dir, &common::oplog(), 1000)),
    ("replay-oplog-by-1-MB/s", |dir| replay(dir, &common::oplog(), 1)),
    ("sustained-4GB-MB/s", |dir| sustained(dir, 64 << 20, 4000 * MB)),
    ("sustained-1MiB-segments-MB/s", |dir| sustained(dir, 1 << 20, 500 * MB)),
    ("commit-1-thread-/s", |dir| commits(dir, Durability::EachCommit, 1, |_, _| {})),
    ("commit-64-threads-/s", |dir| commits(dir, Durability::EachCommit, 64, |_, _| {})),
    ("commit-wait_synced-/s", |dir| commits(dir, Durability::Background, 1, wait_synced)),
    ("ingest-1-thread-/s", |dir| submit_events(dir, 1, 10_000)),
    ("ingest-64-threads-/s", |dir| submit_events(dir, 64, 1)),
    ("slow-wait_synced-/s", |dir| slowly(10, || commits(dir, Durability::Background, 64, wait_synced))),
    ("slow-sync-/s", |dir| slowly(10, || commits(dir, Durability::Background, 64, sync))),
    ("slow-unsynced-MB", |dir| slowly(200, || most_unsynced(dir))),
    ("device-100KB/s", |dir| device_bytes(dir, 1000, 100, false)),
    ("device-5MB/s", |dir| device_bytes(dir, 1000, 5000, false)),
    ("device-50MB/s", |dir| device_bytes(dir, 1000, 50_000, false)),
    ("device-100KB-commits", |dir| device_bytes(dir, 100_000, 20, true)),
];

fn main() {
    let wanted = env::args().skip(1).find(|arg| !arg.starts_with('-'));
    for (name, measure) in CASES {
        if name.starts_with(wanted.as_deref().unwrap_or_default()) {
            let scratch = common::scratch();
            match env::var_os("COLD") {
                Some(_) => thread::sleep(Duration::from_secs(5)),
                None => warm_memory(scratch.path()),
            }
            println!("{name} {:.2}", measure(scratch.path()));
        }
    }
}

/// A virtual machine's first touch of a page can cost many times a write to it.
fn warm_memory(dir: &Path) {
    let (mut file, chunk) = (tempfile::tempfile_in(dir).unwrap(), vec![1; MB]);
    (0..1000).for_each(|_| file.write_all(&chunk).unwrap());
    drop(file);
    fs::File::open(dir).unwrap().sync_all().unwrap();
}

fn uniform(len: usize) -> Vec<Vec<u8>> {
    let (subtype, bytes) = (BinarySubtype::Generic, vec![7; len - 13]);
    vec![rawdoc! { "o": Binary { subtype, bytes } }.into_bytes(); 1024]
}

/// Puts at least `bytes`, `by` records at a time, and returns how many it did put.
fn fill(spool: &Spool, records: &[Vec<u8>], by: usize, bytes: usize) -> usize {
    let (mut batches, mut done) = (records.chunks(by).cycle(), 0);
    while done < bytes {
        let batch = batches.next().unwrap();
        match batch {
            [record] => _ = spool.put(record).unwrap(),
            _ => _ = spool.put_batch(batch).unwrap(),
        }
        done += batch.iter().map(Vec::len).sum::<usize>();
    }
    done
}

fn megabytes_a_second(work: impl FnOnce() -> usize) -> f64 {
    let start = Instant::now();
    work() as f64 / MB as f64 / start.elapsed().as_secs_f64()
}

fn put(dir: &Path, records: &[Vec<u8>], by: usize, bytes: usize) -> f64 {
    let spool = Spool::open(dir).unwrap();
    let speed = megabytes_a_second(|| fill(&spool, records, by, bytes));
    spool.delete().unwrap();
    speed
}

fn sustained(dir: &Path, segment_size: u64, bytes: usize) -> f64 {
    let spool = Options::new().segment_size(segment_size).open(dir).unwrap();
    let records = common::oplog();
    megabytes_a_second(|| {
        let bytes = fill(&spool, &records, 1, bytes);
        spool.sync().unwrap();
        bytes
    })
}

fn replay(dir: &Path, records: &[Vec<u8>], by: usize) -> f64 {
    fill(&Spool::open(dir).unwrap(), records, 256, 500 * MB);
    let spool = Spool::open(dir).unwrap();
    megabytes_a_second(|| {
        let mut bytes = 0;
        while spool.depth() > 0 {
            let batch = spool.read_batch(by).unwrap();
            for record in &batch {
                bytes += black_box(record.bytes()).len();
            }
            spool.advance(batch.len()).unwrap();
        }
        bytes
    })
}

fn wait_synced(spool: &Spool, seq: u64) {
    spool.wait_synced(seq).unwrap();
}

fn sync(spool: &Spool, _seq: u64) {
    spool.sync().unwrap();
}

/// Puts of 256 bytes a second, each followed by `confirm`, for at least 200 syncs.
fn commits(dir: &Path, durability: Durability, threads: usize, confirm: fn(&Spool, u64)) -> f64 {
    let spool = Options::new().durability(durability).open(dir).unwrap();
    let (record, start) = (uniform(256).remove(0), Instant::now());
    thread::scope(|scope| {
        for _ in 0..threads {
            scope.spawn(|| {
                while start.elapsed() < Duration::from_secs(1) || spool.stats().syncs < 200 {
                    confirm(&spool, spool.put(&record).unwrap());
                }
            });
        }
    });
    spool.depth() as f64 / start.elapsed().as_secs_f64()
}

/// Durable events of 256 bytes a second. Each thread waits after every `events_per_wait`.
fn submit_events(dir: &Path, thread_count: usize, events_per_wait: usize) -> f64 {
    let (ingest, start) = (Ingest::open(dir).unwrap(), Instant::now());
    thread::scope(|scope| {
        for tenant_id in (0..thread_count).map(|index| index.to_string()) {
            let ingest = &ingest;
            let submit = move |_| ingest.submit_timeout(&tenant_id, &[7; 256], Duration::MAX);
            scope.spawn(move || {
                while start.elapsed() < Duration::from_secs(1) {
                    let receipts = (0..events_per_wait).map(&submit);
                    let last_receipt = receipts.reduce(|earlier, later| earlier.and(later));
                    last_receipt.unwrap().unwrap().wait().unwrap();
                }
            });
        }
    });
    let stats = ingest.stats();
    let event_count: u64 = stats.iter().map(|shard| shard.undelivered_events).sum();
    event_count as f64 / start.elapsed().as_secs_f64()
}

/// Calls `put` this many times a second, for a while. A call that is late does not wait.
fn paced(per_second: u32, seconds: u32, mut put: impl FnMut()) {
    let (start, length) = (Instant::now(), Duration::from_secs(seconds.into()));
    let mut due = Duration::ZERO;
    while due < length && start.elapsed() < length {
        thread::sleep(due.saturating_sub(start.elapsed()));
        put();
        due += Duration::from_secs(1) / per_second;
    }
}

/// With 1 MiB segments, at 10 MB/s for eight seconds.
fn most_unsynced(dir: &Path) -> f64 {
    let spool = Options::new().segment_size(1 << 20).open(dir).unwrap();
    let (record, mut most) = (uniform(10_000).remove(0), 0);
    paced(1000, 8, || {
        let seq = spool.put(&record).unwrap();
        most = most.max(seq - spool.stats().synced_seq);
    });
    slow_sync::set_delay(0);
    (most as usize * record.len()) as f64 / MB as f64
}

/// The bytes that reach the device for each that is put, at a steady pace after a 40 MiB burst.
fn device_bytes(dir: &Path, len: usize, per_second: u32, commits_each: bool) -> f64 {
    let (spool, records) = (Spool::open(dir).unwrap(), uniform(len));
    let put = || {
        let seq = spool.put(&records[0]).unwrap();
        if commits_each {
            wait_synced(&spool, seq);
        }
    };
    // From one background sync to another, so that the span has whole intervals.
    let until_synced = |seconds| {
        paced(per_second, seconds, put);
        let before = spool.stats().syncs;
        let start = Instant::now();
        let mut count = 0;
        while spool.stats().syncs == before {
            thread::sleep(
                (count * Duration::from_secs(1) / per_second).saturating_sub(start.elapsed()),
            );
            put();
            count += 1;
        }
        (bytes_written_under(dir), spool.stats().synced_seq)
    };
    fill(&spool, &records, 1, 40 << 20);
    // This writes out what other programs have left.
    assert!(Command::new("sync").status().unwrap().success());
    let ((bytes_before, seq_before), (bytes, seq)) = (until_synced(2), until_synced(8));
    (bytes - bytes_before) as f64 / ((seq - seq_before) as usize * len) as f64
}

fn bytes_written_under(dir: &Path) -> u64 {
    let device = dir.metadata().unwrap().dev();
    let (major, minor) = (libc::major(device), libc::minor(device));
    let figures = fs::read_to_string(format!("/sys/dev/block/{major}:{minor}/stat")).unwrap();
    512 * figures
        .split_whitespace()
        .nth(6)
        .unwrap()
        .parse::<u64>()
        .unwrap()
}

fn slowly(millis: u64, measure: impl FnOnce() -> f64) -> f64 {
    slow_sync::set_delay(millis);
    let figure = measure();
    slow_sync::set_delay(0);
    figure
}
