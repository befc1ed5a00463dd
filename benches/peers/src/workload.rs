//! The records that every peer is given.

use std::path::Path;
use std::{fs, iter};

use anyhow::{Context, Result, bail, ensure};
use bson::spec::{BinarySubtype, ElementType};
use bson::{Binary, RawDocument, Timestamp, rawdoc};

/// One BSON document. It is leaked, so that a peer that wants `'static` data need not copy it.
pub type Record = &'static [u8];

/// A few distinct records, repeated: like a real producer's, they are already in the CPU's cache.
pub struct Workload {
    pub name: String,
    /// The size of every record, if they are all the same.
    pub record_size: Option<usize>,
    pub largest: usize,
    pub records: Vec<Record>,
    pub tally: Tally,
}

impl Workload {
    /// Documents of exactly `size` bytes: a timestamp and random binary data.
    pub fn uniform(size: usize, bytes: usize) -> Self {
        let mut rng = fastrand::Rng::with_seed(0);
        let mut data = vec![0; size - document(0, &[]).len()];
        let distinct: Vec<Record> = (0..256)
            .map(|increment| {
                rng.fill(&mut data);
                &*document(increment, &data).leak()
            })
            .collect();
        let name = match size {
            ..1024 => format!("{size} B"),
            _ => format!("{} KiB", size / 1024),
        };
        Self::repeat(name, Some(size), &distinct, bytes)
    }

    /// The documents of a file such as `mongodump` writes.
    pub fn oplog(path: &Path, bytes: usize) -> Result<Self> {
        let distinct =
            read_documents(path).with_context(|| format!("cannot load {}", path.display()))?;
        Ok(Self::repeat("oplog".into(), None, &distinct, bytes))
    }

    /// Gives each record a `ts` later than the one before. That makes them all distinct, so they
    /// are no longer in the CPU's cache.
    pub fn with_rising_timestamps(mut self) -> Result<Self> {
        let mut rest = self.records.concat().leak();
        for (record, count) in self.records.iter_mut().zip(1_u64..) {
            let copy = rest
                .split_off_mut(..record.len())
                .expect("every record was copied");
            let bits = (1_700_000_000 << 32) + count;
            copy[ts_offset(record)?..][..8].copy_from_slice(&bits.to_le_bytes());
            *record = copy;
        }
        Ok(self)
    }

    fn repeat(name: String, record_size: Option<usize>, distinct: &[Record], bytes: usize) -> Self {
        let mut records = Vec::new();
        let mut tally = Tally::default();
        for &record in distinct.iter().cycle() {
            if tally.bytes >= bytes {
                break;
            }
            records.push(record);
            tally.add(record);
        }
        Self {
            name,
            record_size,
            largest: distinct
                .iter()
                .map(|record| record.len())
                .max()
                .unwrap_or(0),
            records,
            tally,
        }
    }

    /// Fails unless `seen` accounts for every record.
    pub fn check(&self, seen: Tally) -> Result<()> {
        ensure!(seen == self.tally, "wrote {:?}, read {seen:?}", self.tally);
        Ok(())
    }
}

/// A count of records and of their bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Tally {
    pub records: usize,
    pub bytes: usize,
}

impl Tally {
    pub fn add(&mut self, record: &[u8]) {
        self.records += 1;
        self.bytes += record.len();
    }
}

/// Takes the first BSON document off `bytes`, if all of it is there.
pub fn split_document<'a>(bytes: &mut &'a [u8]) -> Option<&'a [u8]> {
    let len = u32::from_le_bytes(*bytes.first_chunk()?) as usize;
    let (document, rest) = bytes.split_at_checked(len)?;
    RawDocument::from_bytes(document).ok()?;
    *bytes = rest;
    Some(document)
}

/// Where the value of a document's top-level `ts` starts.
fn ts_offset(document: &[u8]) -> Result<usize> {
    let mut offset = 4;
    for field in RawDocument::from_bytes(document)?.iter_elements() {
        let field = field?;
        offset += 1 + field.key().len() + 1;
        if field.key().as_str() == "ts" && field.element_type() == ElementType::Timestamp {
            return Ok(offset);
        }
        offset += field.size();
    }
    bail!("a document has no ts")
}

fn read_documents(path: &Path) -> Result<Vec<Record>> {
    let mut rest: &[u8] = fs::read(path)?.leak();
    let len = rest.len();
    ensure!(len > 0, "the file is empty");
    let documents = iter::from_fn(|| split_document(&mut rest)).collect();
    ensure!(
        rest.is_empty(),
        "no whole BSON document at byte {}",
        len - rest.len()
    );
    Ok(documents)
}

fn document(increment: u32, bytes: &[u8]) -> Vec<u8> {
    let ts = Timestamp {
        time: 1_700_000_000,
        increment,
    };
    let data = Binary {
        subtype: BinarySubtype::Generic,
        bytes: bytes.to_vec(),
    };
    rawdoc! { "o": data, "ts": ts }.into_bytes()
}
