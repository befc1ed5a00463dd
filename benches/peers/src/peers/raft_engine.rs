//! raft-engine, TiKV's log store, with LZ4 off unless its name says so.
//!
//! A batch is atomic and survives a kill. Replay checks every CRC and stores its position under a
//! key. It frees no files, which by default starts only above 10 GB.

use std::any::Any;
use std::borrow::Cow;
use std::marker::PhantomData;
use std::path::Path;

use anyhow::{Context, Result};
use protobuf::reflect::MessageDescriptor;
use protobuf::{
    Clear, CodedInputStream, CodedOutputStream, Message, ProtobufResult, UnknownFields,
};
use raft_engine::{Config, Engine, LogBatch, MessageExt, ReadableSize};

use super::{DurableLog, Log, Peer, Step};
use crate::workload::{Record, Tally};

/// The Raft group that a lone writer uses.
const GROUP: u64 = 0;

/// No one configuration is the fastest at everything, so each is a peer of its own.
pub trait Tuning: Sync {
    const NAME: &str;
    const LZ4: bool = false;

    fn config() -> Config;
}

pub struct Defaults;

impl Tuning for Defaults {
    const NAME: &str = "raft-engine";

    fn config() -> Config {
        Config::default()
    }
}

/// A put that fills a file, 128 MiB by default, waits for its sync. Here a run fits in one file.
pub struct LargeFiles;

impl Tuning for LargeFiles {
    const NAME: &str = "raft-engine (large files)";

    fn config() -> Config {
        Config {
            target_file_size: ReadableSize::gb(1),
            ..Config::default()
        }
    }
}

/// Overwrites sync faster than appends, so this zero-fills files before the clock starts.
/// They are small, so that a short run gets past the first.
pub struct Prefilled;

impl Tuning for Prefilled {
    const NAME: &str = "raft-engine (prefilled)";

    fn config() -> Config {
        Config {
            target_file_size: ReadableSize::mb(1),
            prefill_for_recycle: true,
            prefill_limit: Some(ReadableSize::mb(128)),
            ..Config::default()
        }
    }
}

/// Compresses each batch, as it does by default.
pub struct Lz4;

impl Tuning for Lz4 {
    const NAME: &str = "raft-engine (LZ4)";
    const LZ4: bool = true;

    fn config() -> Config {
        Config::default()
    }
}

pub type RaftEngineLz4 = Raft<Lz4>;
pub type RaftEngine = Raft<Defaults>;
pub type RaftEngineLargeFiles = Raft<LargeFiles>;
pub type RaftEnginePrefilled = Raft<Prefilled>;

pub struct Raft<T> {
    engine: Engine,
    writer: Writer,
    tuning: PhantomData<T>,
}

impl<T: Tuning> Peer for Raft<T> {
    const NAME: &str = T::NAME;

    fn close(self) -> Result<()> {
        drop(self.engine);
        Ok(())
    }
}

impl<T: Tuning> Log for Raft<T> {
    fn open(dir: &Path) -> Result<Self> {
        let engine = Engine::open(Config {
            dir: dir.to_str().context("the path is not UTF-8")?.to_owned(),
            batch_compression_threshold: match T::LZ4 {
                true => T::config().batch_compression_threshold,
                false => ReadableSize(0),
            },
            ..T::config()
        })?;
        let writer = Writer::new(&engine, GROUP);
        Ok(Self {
            engine,
            writer,
            tuning: PhantomData,
        })
    }

    fn put_batch(&mut self, records: &[Record]) -> Result<()> {
        self.engine.write(self.writer.encode(records)?, false)?;
        Ok(())
    }

    fn replay(&mut self, step: Step) -> Result<Tally> {
        let mut seen = Tally::default();
        let mut entries = Vec::with_capacity(step.records);
        let stop = self.writer.last_index + 1;
        for first in (1..stop).step_by(step.records) {
            let end = stop.min(first + step.records as u64);
            self.engine
                .fetch_entries_to::<Entry>(GROUP, first, end, None, &mut entries)?;
            entries.drain(..).for_each(|entry| seen.add(&entry.record));
            let batch = &mut self.writer.batch;
            batch.put(GROUP, b"cursor".to_vec(), end.to_le_bytes().to_vec())?;
            self.engine.write(batch, false)?;
        }
        // A compaction takes time in proportion to what is left, so there is only one.
        self.engine.compact_to(GROUP, stop);
        Ok(seen)
    }
}

impl<T: Tuning> DurableLog for Raft<T> {
    fn create(dir: &Path) -> Result<Self> {
        Self::open(dir)
    }

    fn committer(&self, thread: u64) -> impl FnMut(&[Record]) -> Result<()> {
        // A group's indexes must arrive in order. Sharing one would take a lock around the
        // write and defeat group commit, so each thread has its own, and there is no total order.
        let mut writer = Writer::new(&self.engine, thread);
        move |records| {
            // `Engine::sync` does nothing in this release; only this flag syncs.
            self.engine.write(writer.encode(records)?, true)?;
            Ok(())
        }
    }
}

/// Numbers one group's entries, and keeps its buffers from one write to the next.
struct Writer {
    group: u64,
    last_index: u64,
    entries: Vec<Entry>,
    batch: LogBatch,
}

impl Writer {
    fn new(engine: &Engine, group: u64) -> Self {
        Self {
            group,
            last_index: engine.last_index(group).unwrap_or(0),
            entries: Vec::new(),
            batch: LogBatch::default(),
        }
    }

    fn encode(&mut self, records: &[Record]) -> Result<&mut LogBatch> {
        self.entries.clear();
        self.entries.extend(records.iter().map(|&record| {
            self.last_index += 1;
            Entry {
                index: self.last_index,
                record: Cow::Borrowed(record),
            }
        }));
        self.batch.add_entries::<Entry>(self.group, &self.entries)?;
        Ok(&mut self.batch)
    }
}

/// The cheapest protobuf message that raft-engine accepts: an index, then the record's bytes.
/// A generated one would own its bytes, and cost an allocation and a copy for each write.
#[derive(Clone, Debug, Default, PartialEq)]
struct Entry {
    index: u64,
    record: Cow<'static, [u8]>,
}

impl MessageExt for Entry {
    type Entry = Self;

    fn index(entry: &Self) -> u64 {
        entry.index
    }
}

impl Clear for Entry {
    fn clear(&mut self) {
        *self = Self::default();
    }
}

impl Message for Entry {
    fn write_to_with_cached_sizes(&self, output: &mut CodedOutputStream) -> ProtobufResult<()> {
        output.write_fixed64_no_tag(self.index)?;
        output.write_bytes_no_tag(&self.record)
    }

    fn merge_from(&mut self, input: &mut CodedInputStream) -> ProtobufResult<()> {
        self.index = input.read_fixed64()?;
        self.record = input.read_bytes()?.into();
        Ok(())
    }

    fn compute_size(&self) -> u32 {
        let len = self.record.len() as u32;
        8 + protobuf::rt::compute_raw_varint32_size(len) + len
    }

    fn get_cached_size(&self) -> u32 {
        self.compute_size()
    }

    fn new() -> Self {
        Self::default()
    }

    fn is_initialized(&self) -> bool {
        true
    }

    fn as_any(&self) -> &dyn Any {
        self
    }

    // The rest serves reflection, which raft-engine does not use.

    fn default_instance() -> &'static Self {
        unimplemented!()
    }

    fn descriptor(&self) -> &'static MessageDescriptor {
        unimplemented!()
    }

    fn get_unknown_fields(&self) -> &UnknownFields {
        unimplemented!()
    }

    fn mut_unknown_fields(&mut self) -> &mut UnknownFields {
        unimplemented!()
    }
}
