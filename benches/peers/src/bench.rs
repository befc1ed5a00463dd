//! The conditions that every measurement shares.

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use clap::value_parser;
use serde::{Deserialize, Serialize};

use crate::stopwatch::Sample;
use crate::workload::Workload;
use crate::{disk, slow_sync};

const MEGABYTE: usize = 1_000_000;
const HUGE_PAGE: usize = 2 << 20;
const WARM_MARGIN: usize = 1000 * MEGABYTE;
const SCRATCH: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/target");
const OPLOG: &str = concat!(
    env!("CARGO_MANIFEST_DIR"),
    "/../../tests/data/oplog-shop.bson"
);

/// A peer's name, and a function that measures it once in an empty directory.
pub type Contender<Input> = (&'static str, fn(&Path, &Input) -> Result<Sample>);

#[derive(Clone, Serialize, Deserialize)]
pub struct Figure {
    pub name: String,
    pub sample: Sample,
}

#[derive(Clone, clap::Args)]
pub struct Bench {
    /// A directory on the file system to measure [default: this crate's target/]
    // Not the system's temporary directory, which is often in memory.
    #[arg(long, default_value = SCRATCH, hide_default_value = true)]
    dir: PathBuf,

    /// A file of BSON documents, back to back [default: tests/data/oplog-shop.bson]
    #[arg(long, value_name = "FILE", default_value = OPLOG, hide_default_value = true)]
    oplog: PathBuf,

    /// Payload of a measurement; `open` stores four times as much, and a large backlog eight
    #[arg(long, default_value_t = 500, value_parser = value_parser!(u32).range(1..=100_000))]
    megabytes: u32,

    /// Length of each measurement of commits
    #[arg(long, default_value_t = 1, value_parser = value_parser!(u64).range(1..))]
    seconds: u64,

    /// Makes every sync take this much longer
    #[arg(long, value_name = "MILLISECONDS", default_value_t = 0)]
    pub sync_delay: u64,

    /// The number of this run, in a process that is to do only the one
    #[arg(long, hide = true)]
    pub run: Option<usize>,
}

impl Bench {
    /// The same conditions, with this many times the payload.
    pub fn scaled(&self, factor: u32) -> Self {
        let megabytes = self.megabytes * factor;
        Self {
            megabytes,
            ..self.clone()
        }
    }

    pub fn duration(&self) -> Duration {
        Duration::from_secs(self.seconds)
    }

    /// Payload bytes per run.
    pub fn bytes(&self) -> usize {
        self.megabytes as usize * MEGABYTE
    }

    /// The standard workloads.
    pub fn workloads(&self) -> Result<[Workload; 4]> {
        let bytes = self.bytes();
        Ok([
            self.oplog_workload()?,
            Workload::uniform(256, bytes),
            Workload::uniform(1024, bytes),
            Workload::uniform(16 * 1024, bytes),
        ])
    }

    pub fn oplog_workload(&self) -> Result<Workload> {
        Workload::oplog(&self.oplog, self.bytes())
    }

    /// Measures each contender once, and returns their figures in the order given.
    ///
    /// A different one starts each run, so that drift does not always fall on the same one.
    pub fn race<I>(&self, contenders: &[Contender<I>], input: &I) -> Result<Vec<Figure>> {
        let first = self.run.unwrap_or(0) % contenders.len();
        let mut figures = Vec::new();
        for &(name, measure) in contenders[first..].iter().chain(&contenders[..first]) {
            let sample = self.in_scratch(|dir| measure(dir, input).context(name))?;
            let name = name.to_owned();
            figures.push(Figure { name, sample });
        }
        figures.rotate_right(first);
        Ok(figures)
    }

    fn in_scratch(&self, measure: impl FnOnce(&Path) -> Result<Sample>) -> Result<Sample> {
        let scratch = fs::create_dir_all(&self.dir)
            .and_then(|()| tempfile::tempdir_in(&self.dir))
            .with_context(|| format!("cannot write in {}", self.dir.display()))?;
        self.warm_memory()?;
        slow_sync::set_delay(self.sync_delay);
        let sample = measure(scratch.path())?;
        scratch.close()?;
        Ok(sample)
    }

    /// Writes and deletes more than the payload, which leaves touched pages free for the next
    /// contender. A virtual machine's first touch of a page can cost many times a write to it.
    fn warm_memory(&self) -> Result<()> {
        let mut file = tempfile::tempfile_in(&self.dir)?;
        // Writes of this size take whole huge pages, which the kernel can split for any other.
        let chunk = vec![1; HUGE_PAGE];
        for _ in 0..(self.bytes() + WARM_MARGIN) / HUGE_PAGE {
            file.write_all(&chunk)?;
        }
        drop(file);
        // Commit the deletions now, or the run's first sync would pay for them.
        disk::sync(&self.dir)
    }
}
