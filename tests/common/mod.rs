//! Records, scratch spools and changes to files, shared by the test binaries.

#![allow(dead_code, reason = "each test binary uses its own share of these")]

pub mod log;
mod wait;

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io::{Seek, SeekFrom, Write};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use oplog_spool::bson::spec::BinarySubtype;
use oplog_spool::bson::{Binary, Timestamp, rawdoc};
use oplog_spool::{Batch, Durability, Error, Options, Spool};
use tempfile::TempDir;

#[allow(unused_imports, reason = "not every test binary waits")]
pub use self::wait::{TEST_TIMEOUT, wait_until};

/// Requires that a value fits a pattern, and shows the value if it does not.
macro_rules! assert_matches {
    ($value:expr, $pattern:pat $(if $guard:expr)? $(,)?) => {
        match &$value {
            $pattern $(if $guard)? => {}
            other => panic!("{other:?} is not {}", stringify!($pattern $(if $guard)?)),
        }
    };
}

const POLL_INTERVAL: Duration = Duration::from_millis(1);
/// The length of each [`record`].
pub const RECORD_LEN: usize = 200;
/// Sizes from `format-spec.md`.
pub const SEGMENT_HEADER_LEN: u64 = 48;
pub const FRAME_HEADER_LEN: u64 = 12;
pub const FRAME_LEN: u64 = FRAME_HEADER_LEN + RECORD_LEN as u64;
/// The size of a segment that ten records fill to the last byte.
pub const TEN_RECORDS: u64 = frame_offset(10);

/// Where a segment's frame of this index starts, when each holds a [`record`].
pub const fn frame_offset(index: u64) -> u64 {
    SEGMENT_HEADER_LEN + index * FRAME_LEN
}

/// The rounds of a random test: `base` times `OPLOG_SPOOL_TEST_SCALE`.
pub fn rounds(base: u64) -> u64 {
    let scale = env::var("OPLOG_SPOOL_TEST_SCALE").map_or(Ok(1), |scale| scale.parse::<u64>());
    base * scale.expect("OPLOG_SPOOL_TEST_SCALE must be an integer")
}

/// The `ts` of record `seq`.
pub fn ts(seq: u64) -> Timestamp {
    Timestamp {
        time: seq as u32,
        increment: 1,
    }
}

/// A document of exactly `len` bytes, whose contents follow from `seq`.
pub fn sized_record(seq: u64, len: usize) -> Vec<u8> {
    let padded = |bytes: Vec<u8>| {
        let subtype = BinarySubtype::Generic;
        rawdoc! { "o": Binary { subtype, bytes }, "ts": ts(seq) }.into_bytes()
    };
    let mut padding = vec![0; len - padded(Vec::new()).len()];
    fastrand::Rng::with_seed(seq).fill(&mut padding);
    padded(padding)
}

pub fn record(seq: u64) -> Vec<u8> {
    sized_record(seq, RECORD_LEN)
}

pub fn records(seqs: Range<u64>) -> Vec<Vec<u8>> {
    seqs.map(record).collect()
}

pub fn data_path(name: &str) -> PathBuf {
    [env!("CARGO_MANIFEST_DIR"), "tests", "data", name]
        .iter()
        .collect()
}

/// The documents of a file in `tests/data`.
pub fn documents(name: &str) -> Vec<Vec<u8>> {
    let bytes = fs::read(data_path(name)).unwrap();
    let (mut rest, mut documents) = (&bytes[..], Vec::new());
    while let Some(len) = rest.first_chunk() {
        let document = rest.split_off(..u32::from_le_bytes(*len) as usize);
        documents.push(document.unwrap().to_vec());
    }
    documents
}

/// Options under which the background thread never finds a sync due.
pub fn manual_sync() -> Options {
    Options::new().sync_interval(Duration::from_secs(24 * 3600))
}

pub fn small_segments() -> Options {
    manual_sync().segment_size(TEN_RECORDS)
}

/// `base` with each way of writing. Each is printed as it is reached, to explain a failure.
pub fn writers(base: Options) -> impl Iterator<Item = Options> {
    let writers = [
        ("mapped", base.clone()),
        ("positioned", base.clone().positioned_writes(true)),
        ("each-commit", base.durability(Durability::EachCommit)),
    ];
    writers.into_iter().map(|(name, options)| {
        println!("with the {name} writer");
        options
    })
}

/// A place for a spool, removed on drop. `dir` does not exist until something creates it.
pub struct Scratch {
    pub dir: PathBuf,
    _parent: TempDir,
}

impl Scratch {
    pub fn new() -> Scratch {
        let parent = tempfile::tempdir().unwrap();
        Scratch {
            dir: parent.path().join("spool"),
            _parent: parent,
        }
    }

    /// An open spool that holds records 1 to `count`.
    pub fn spool(options: &Options, count: u64) -> (Scratch, Spool) {
        let scratch = Scratch::new();
        let spool = scratch.open(options);
        put_each(&spool, 1..count + 1);
        (scratch, spool)
    }

    /// A closed spool that holds records 1 to `count`, ten to a segment.
    pub fn closed(count: u64) -> Scratch {
        let (scratch, spool) = Scratch::spool(&small_segments(), count);
        spool.close().unwrap();
        scratch
    }

    /// A copy of the files in `dir`. Of an idle, open spool, that is what a kill would leave.
    pub fn copy_of(dir: &Path) -> Scratch {
        let copy = Scratch::new();
        fs::create_dir(&copy.dir).unwrap();
        for (name, bytes) in contents(dir) {
            fs::write(copy.dir.join(name), bytes).unwrap();
        }
        copy
    }

    #[track_caller]
    pub fn open(&self, options: &Options) -> Spool {
        options.open(&self.dir).unwrap()
    }

    /// The error that opening gives, having checked that it changes no file.
    #[track_caller]
    pub fn refusal(&self) -> Error {
        let before = contents(&self.dir);
        let error = Spool::open(&self.dir).unwrap_err();
        assert!(contents(&self.dir) == before, "changed despite: {error}");
        error
    }

    /// The segment files, oldest first.
    pub fn segments(&self) -> Vec<PathBuf> {
        let mut paths = files(&self.dir);
        paths.retain(|path| path.extension().is_some_and(|end| end == "seg"));
        paths
    }
}

/// The entries of `dir`, sorted.
pub fn files(dir: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(dir).unwrap();
    let mut paths: Vec<_> = entries.map(|entry| entry.unwrap().path()).collect();
    paths.sort();
    paths
}

pub fn contents(dir: &Path) -> BTreeMap<OsString, Vec<u8>> {
    let read = |path: PathBuf| (path.file_name().unwrap().into(), fs::read(&path).unwrap());
    files(dir).into_iter().map(read).collect()
}

pub fn total_len(paths: &[PathBuf]) -> u64 {
    paths
        .iter()
        .map(|path| path.metadata().unwrap().len())
        .sum()
}

/// Whether a segment's first frame is a block. One that is gone, or has no frame, is not.
pub fn is_compressed(segment: &Path) -> bool {
    const BLOCK: u8 = 6;
    let kind = (SEGMENT_HEADER_LEN + FRAME_HEADER_LEN - 1) as usize;
    fs::read(segment).is_ok_and(|bytes| bytes.get(kind) == Some(&BLOCK))
}

/// Rewrites a file that nothing has mapped.
pub fn edit(path: &Path, change: impl FnOnce(&mut Vec<u8>)) {
    let mut bytes = fs::read(path).unwrap();
    change(&mut bytes);
    fs::write(path, bytes).unwrap();
}

/// Changes bytes in place, in a file that may be mapped.
pub fn overwrite(path: &Path, offset: u64, bytes: &[u8]) {
    let mut file = fs::File::options().write(true).open(path).unwrap();
    file.seek(SeekFrom::Start(offset)).unwrap();
    file.write_all(bytes).unwrap();
}

pub fn flip_bit(path: &Path, offset: u64) {
    edit(path, |bytes| bytes[offset as usize] ^= 1);
}

pub fn truncate(path: &Path, len: u64) {
    let file = fs::File::options().write(true).open(path).unwrap();
    file.set_len(len).unwrap();
}

/// Puts each [`record`] alone, and checks the number that it gets.
#[track_caller]
pub fn put_each(spool: &Spool, seqs: Range<u64>) {
    for seq in seqs {
        assert_eq!(spool.put(&record(seq)).unwrap(), seq);
    }
}

pub fn unread(spool: &Spool) -> Vec<Vec<u8>> {
    spool
        .read_all()
        .flat_map(|batch| bytes_of(&batch.unwrap()))
        .collect()
}

pub fn bytes_of(batch: &Batch) -> Vec<Vec<u8>> {
    batch.iter().map(|record| record.bytes().to_vec()).collect()
}

/// Checks that a batch is the [`records`] `seqs`.
#[track_caller]
pub fn assert_batch(batch: &Batch, seqs: Range<u64>) {
    assert_eq!(batch.seqs(), seqs);
    assert!(batch.iter().map(|record| record.seq()).eq(seqs.clone()));
    assert!(bytes_of(batch) == records(seqs), "wrong bytes in {batch:?}");
}

/// Checks that the unread records are the [`records`] `seqs`, and that the figures agree.
#[track_caller]
pub fn assert_holds(spool: &Spool, seqs: Range<u64>) {
    let stats = spool.stats();
    assert_eq!(stats.read_seq..stats.write_seq + 1, seqs);
    assert_eq!([spool.depth(), stats.depth], [seqs.end - seqs.start; 2]);
    let last = Some(stats.write_seq).filter(|&seq| seq > 0);
    assert_eq!(spool.last_write_data().unwrap(), last.map(record));
    assert_eq!(spool.last_write_ts().unwrap(), last.map(ts));
    assert!(unread(spool) == records(seqs), "wrong unread records");
}

/// The bytes that a process, or `thread-self`, has read with system calls.
#[cfg(target_os = "linux")]
pub fn bytes_read_by(process: impl std::fmt::Display) -> u64 {
    let figures = fs::read_to_string(format!("/proc/{process}/io")).unwrap();
    figures.split_whitespace().nth(1).unwrap().parse().unwrap()
}

/// Runs `wait` on a thread, lets it block, and requires `wake` to end it before its timeout of
/// [`TEST_TIMEOUT`] does.
pub fn woken<T: Send>(wait: impl FnOnce() -> T + Send, wake: impl FnOnce()) -> T {
    let deadline = Instant::now() + TEST_TIMEOUT;
    thread::scope(|scope| {
        let waiter = scope.spawn(wait);
        thread::sleep(Duration::from_millis(20));
        assert!(!waiter.is_finished(), "it did not wait");
        wake();
        let result = waiter.join().unwrap();
        assert!(Instant::now() < deadline, "it was not woken");
        result
    })
}
