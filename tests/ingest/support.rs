//! Options, sinks and look-ups that the ingest tests share.

use std::fs;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use oplog_spool::bson::Document;
use oplog_spool::ingest::{Delivery, Ingest, IngestOptions, InstanceId, Receipt, Sink};
use oplog_spool::{BoxError, Options};
use parking_lot::Mutex;

use crate::common::*;

pub const TENANT: &str = "acme";
/// What an event of [`TENANT`] takes beyond its body, from `format-spec.md`.
pub const OVERHEAD: usize = 77 + TENANT.len();

/// One shard, whose batches are never closed by the clock.
pub fn one_shard() -> IngestOptions {
    IngestOptions::new()
        .shards(1)
        .batch_delay(Duration::from_secs(24 * 3600))
}

/// One shard that has room on its disk for one body of 1,000 bytes.
pub fn cramped() -> IngestOptions {
    one_shard().spool(Options::new().max_bytes(2000))
}

pub fn start(options: &IngestOptions) -> (Scratch, Ingest) {
    let scratch = Scratch::new();
    let ingest = options.open(&scratch.dir).unwrap();
    (scratch, ingest)
}

pub fn start_with(options: &IngestOptions, sink: impl Sink) -> (Scratch, Ingest) {
    let scratch = Scratch::new();
    let ingest = options.open_with_sink(&scratch.dir, sink).unwrap();
    (scratch, ingest)
}

pub fn submit_many(ingest: &Ingest, count: usize) -> Vec<Receipt> {
    (0..count)
        .map(|_| ingest.submit(TENANT, b"event").unwrap())
        .collect()
}

#[track_caller]
pub fn seq_of(receipt: &Receipt) -> u64 {
    receipt.wait_timeout(TEST_TIMEOUT).unwrap().unwrap().seq
}

#[track_caller]
pub fn commit(ingest: &Ingest, body: &[u8]) -> u64 {
    seq_of(&ingest.submit(TENANT, body).unwrap())
}

/// The undelivered events of a closed directory's first shard, as the `bson` crate reads them.
pub fn stored(scratch: &Scratch) -> Vec<Document> {
    let spool = Options::new()
        .create(false)
        .open(scratch.dir.join("shard-000"));
    let parse = |record: &Vec<u8>| Document::from_reader(&record[..]).unwrap();
    unread(&spool.unwrap()).iter().map(parse).collect()
}

/// A sink for one shard, which notes each delivery and then answers as `answer` does.
#[derive(Clone)]
pub struct Recorder {
    pub deliveries: Arc<Mutex<Vec<Vec<u64>>>>,
    pub claim: Arc<Mutex<Option<u64>>>,
    /// Given the number of the attempt, from 1.
    answer: fn(usize) -> Result<(), BoxError>,
}

impl Recorder {
    pub fn new() -> Recorder {
        Recorder::answering(|_| Ok(()))
    }

    pub fn answering(answer: fn(usize) -> Result<(), BoxError>) -> Recorder {
        Recorder {
            deliveries: Arc::default(),
            claim: Arc::default(),
            answer,
        }
    }

    pub fn seqs(&self) -> Vec<u64> {
        self.deliveries.lock().concat()
    }
}

impl Sink for Recorder {
    fn deliver(&self, delivery: &Delivery<'_>) -> Result<(), BoxError> {
        let mut deliveries = self.deliveries.lock();
        deliveries.push(delivery.events.iter().map(|event| event.seq).collect());
        let attempt = deliveries.len();
        drop(deliveries);
        (self.answer)(attempt)
    }

    fn last_confirmed(&self, _: InstanceId, _: u32) -> Result<Option<u64>, BoxError> {
        Ok(*self.claim.lock())
    }
}

#[track_caller]
pub fn await_confirmed(ingest: &Ingest, seq: u64) {
    wait_until(|| ingest.stats()[0].last_confirmed_seq == seq);
}

/// Copies a directory over another. A file that exists is overwritten in place, as it is when a
/// snapshot of the file system is restored.
pub fn copy_over(from: &Path, to: &Path) {
    fs::create_dir_all(to).unwrap();
    for path in files(to) {
        if path.is_file() && !from.join(path.file_name().unwrap()).exists() {
            fs::remove_file(path).unwrap();
        }
    }
    for path in files(from) {
        let copy = to.join(path.file_name().unwrap());
        match path.is_dir() {
            true => copy_over(&path, &copy),
            false => fs::write(copy, fs::read(path).unwrap()).unwrap(),
        }
    }
}
