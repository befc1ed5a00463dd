//! yaque, a disk queue for async programs.
//!
//! A send is written before it returns, so it survives a kill. A kill can tear a batch, there are
//! no checksums on records, and it never syncs. Replay stores its position and removes segments.

use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow};
use tokio::runtime::Builder;
use yaque::{ReceiverBuilder, Sender, SenderBuilder};

use super::{Log, Peer, Step};
use crate::workload::{Record, Tally};

/// The default is 4 MiB, and each new segment takes time.
const SEGMENT_SIZE: u64 = 256 << 20;

pub struct Yaque {
    dir: PathBuf,
    sender: Sender,
}

impl Peer for Yaque {
    const NAME: &str = "yaque";

    fn close(self) -> Result<()> {
        Ok(())
    }
}

impl Log for Yaque {
    fn open(dir: &Path) -> Result<Self> {
        let sender = SenderBuilder::new().segment_size(SEGMENT_SIZE).open(dir)?;
        let dir = dir.to_owned();
        Ok(Self { dir, sender })
    }

    fn put_batch(&mut self, records: &[Record]) -> Result<()> {
        let sent = self.sender.try_send_batch(records);
        sent.map_err(|error| anyhow!("{error}"))
    }

    fn replay(&mut self, step: Step) -> Result<Tally> {
        // The position is stored once a step, as the others store theirs.
        let options = ReceiverBuilder::new().save_every_nth(Some(step.records));
        let mut receiver = options.save_every(None).open(&self.dir)?;
        Builder::new_current_thread().build()?.block_on(async {
            let mut seen = Tally::default();
            while seen.records < step.total_records {
                let wanted = step.records.min(step.total_records - seen.records);
                let batch = receiver.recv_batch(wanted).await?;
                batch.iter().for_each(|record| seen.add(record));
                batch.commit()?;
            }
            Ok(seen)
        })
    }
}
