//! What the disk itself can do, with no log on top of it.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;
use std::thread;

use anyhow::Result;
use rustix::fs::{Advice, FallocateFlags, fadvise, fallocate, syncfs};

use crate::load::Load;
use crate::stopwatch::{Sample, Stopwatch};
use crate::workload::Workload;

pub const DIRECT: &str = "direct I/O";
pub const FULL_GROUPS: &str = "every caller in every sync";

/// Enough requests at once, and large enough ones, to keep a device busy.
const STREAMS: usize = 4;
const REQUEST_LEN: usize = 4 << 20;
const BLOCK_LEN: usize = 4096;

/// Writes and syncs as many bytes as the workload has, past the page cache.
pub fn write_direct(dir: &Path, workload: &Workload) -> Result<Sample> {
    let stopwatch = Stopwatch::start();
    write_file(dir, workload)?;
    Ok(stopwatch.megabytes_per_second(workload.tally.bytes))
}

pub fn read_direct(dir: &Path, workload: &Workload) -> Result<Sample> {
    let file = write_file(dir, workload)?;
    let stopwatch = Stopwatch::start();
    transfer(workload, |buffer, at| file.read_exact_at(buffer, at))?;
    Ok(stopwatch.megabytes_per_second(workload.tally.bytes))
}

fn write_file(dir: &Path, workload: &Workload) -> Result<File> {
    let mut options = File::options();
    options.read(true).write(true).create_new(true);
    let file = options.custom_flags(libc::O_DIRECT).open(dir.join("raw"))?;
    let len = workload.tally.bytes.next_multiple_of(REQUEST_LEN);
    fallocate(&file, FallocateFlags::empty(), 0, len as u64)?;
    transfer(workload, |buffer, at| file.write_all_at(buffer, at))?;
    file.sync_all()?;
    Ok(file)
}

fn transfer(
    workload: &Workload,
    request: impl Fn(&mut [u8], u64) -> io::Result<()> + Sync,
) -> io::Result<()> {
    let run_stream = |stream: usize| {
        let mut memory = vec![1_u8; REQUEST_LEN + BLOCK_LEN];
        let aligned = memory.as_ptr().align_offset(BLOCK_LEN);
        let buffer = &mut memory[aligned..][..REQUEST_LEN];
        (stream * REQUEST_LEN..workload.tally.bytes)
            .step_by(STREAMS * REQUEST_LEN)
            .try_for_each(|offset| request(buffer, offset as u64))
    };
    thread::scope(|scope| {
        let streams = (0..STREAMS).map(|stream| scope.spawn(move || run_stream(stream)));
        let mut streams = Vec::from_iter(streams).into_iter();
        streams.try_for_each(|stream| stream.join().expect("a stream panicked"))
    })
}

/// The commits a second of a log that took no time itself, and put every caller's records in each
/// sync of a block that is overwritten.
pub fn full_groups(dir: &Path, load: &Load) -> Result<Sample> {
    let file = File::create_new(dir.join("raw"))?;
    let (stopwatch, mut syncs) = (Stopwatch::start(), 0);
    while stopwatch.elapsed() < load.duration {
        file.write_all_at(&[1; BLOCK_LEN], 0)?;
        file.sync_data()?;
        syncs += 1;
    }
    let commits = syncs * load.records_in_flight();
    Ok(stopwatch.rate(commits as f64).value.into())
}

/// Syncs the whole file system that `dir` is on.
pub fn sync(dir: &Path) -> Result<()> {
    Ok(syncfs(File::open(dir)?)?)
}

/// Drops the synced files in `dir` from the page cache.
pub fn evict(dir: &Path) -> Result<()> {
    for entry in fs::read_dir(dir)? {
        fadvise(File::open(entry?.path())?, 0, None, Advice::DontNeed)?;
    }
    Ok(())
}
