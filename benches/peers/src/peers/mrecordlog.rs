//! mrecordlog, Quickwit's log of queues, with its default options.
//!
//! A batch is atomic, checksummed and written before it returns, so it survives a kill. This
//! release never syncs. It keeps every record in memory too, and reads its files only as it opens.

use std::path::Path;

use anyhow::Result;
use mrecordlog::MultiRecordLog;
use tokio::runtime::{Builder, Runtime};

use super::{Log, Peer, Step};
use crate::workload::{Record, Tally};

const QUEUE: &str = "queue";

pub struct Mrecordlog {
    log: MultiRecordLog,
    runtime: Runtime,
}

impl Peer for Mrecordlog {
    const NAME: &str = "mrecordlog";

    fn close(self) -> Result<()> {
        Ok(())
    }
}

impl Log for Mrecordlog {
    const READS_AS_IT_OPENS: bool = true;

    fn open(dir: &Path) -> Result<Self> {
        let runtime = Builder::new_current_thread().build()?;
        let mut log = runtime.block_on(MultiRecordLog::open(dir))?;
        if !log.queue_exists(QUEUE) {
            runtime.block_on(log.create_queue(QUEUE))?;
        }
        Ok(Self { log, runtime })
    }

    fn put_batch(&mut self, records: &[Record]) -> Result<()> {
        let records = records.iter().copied();
        self.runtime
            .block_on(self.log.append_records(QUEUE, None, records))?;
        Ok(())
    }

    fn replay(&mut self, step: Step) -> Result<Tally> {
        let mut seen = Tally::default();
        for (_, record) in self.log.range(QUEUE, ..).expect("the open made the queue") {
            seen.add(&record);
        }
        // A truncation takes time in proportion to what is left, so there is only one.
        let last = step.total_records as u64 - 1;
        self.runtime.block_on(self.log.truncate(QUEUE, last))?;
        Ok(seen)
    }
}
