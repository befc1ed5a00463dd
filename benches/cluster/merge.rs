//! The merge of generated spools, in a process of its own so that its peak memory is known.

use std::path::Path;
use std::process::{self, Command};
use std::time::Instant;
use std::{env, fs};

use oplog_spool::bson::{Document, doc};
use oplog_spool::capture::merge_spools;
use oplog_spool::{Options, Spool};

use crate::common::{self, Rising};
use crate::measure::{print_median, read_peak_megabytes};

/// It names the directory of the spools to merge.
pub const CHILD_VARIABLE: &str = "MERGE_DIRECTORY";
const ENTRY_COUNT: u64 = 2_000_000;
/// One in this many entries begins a transaction on two shards, which takes four.
const TRANSACTION_INTERVAL: u64 = 40;

fn open_spool(directory: &Path) -> Spool {
    Options::new()
        .segment_size(4 << 20)
        .open(directory)
        .unwrap()
}

pub fn measure_merge() {
    for shard_count in [2, 8, 32, 100] {
        let directory = common::scratch();
        generate_spools(directory.path(), shard_count);
        let (mut rates, mut peaks) = (Vec::new(), Vec::new());
        for _ in 0..crate::ROUND_COUNT {
            let mut child = Command::new(env::current_exe().unwrap());
            let output = child
                .env(CHILD_VARIABLE, directory.path())
                .output()
                .unwrap();
            assert!(output.status.success(), "{output:?}");
            let text = String::from_utf8(output.stdout).unwrap();
            let (seconds, peak) = text.trim().split_once(' ').unwrap();
            rates.push(ENTRY_COUNT as f64 / 1e6 / seconds.parse::<f64>().unwrap());
            peaks.push(peak.parse().unwrap());
        }
        print_median(
            &format!("{shard_count} shards: million entries a second"),
            rates,
        );
        print_median(&format!("{shard_count} shards: peak MB"), peaks);
    }
}

/// Spreads the writes of the bundled oplog over the shards at random.
fn generate_spools(directory: &Path, shard_count: usize) {
    let spools = Vec::from_iter(
        (0..shard_count).map(|index| open_spool(&directory.join(index.to_string()))),
    );
    let parse = |entry: &[u8]| Document::from_reader(entry).unwrap();
    let mut writes = common::oplog();
    writes.retain(|entry| matches!(parse(entry).get_str("op").unwrap(), "i" | "u" | "d"));
    let (mut rising, mut rng, mut count) = (Rising::new(writes), fastrand::Rng::with_seed(1), 0);
    while count < ENTRY_COUNT {
        let first = rng.usize(..shard_count);
        if count % TRANSACTION_INTERVAL > 0 {
            spools[first].put(rising.next()).unwrap();
            count += 1;
            continue;
        }
        let participants = [&spools[first], &spools[(first + 1) % shard_count]];
        let operations = [(); 4].map(|()| parse(rising.next()));
        let build_entry = |index: u64, command: Document, previous| {
            let ts = Rising::ts(count + index + 1);
            doc! { "op": "c", "ns": "admin.$cmd", "lsid": { "id": count as i64 }, "o": command, "ts": ts, "prevOpTime": previous }
        };
        for (index, spool) in (0..).zip(participants) {
            let prepare = doc! { "applyOps": [&operations[index as usize]], "prepare": true };
            let commit = doc! { "commitTransaction": 1, "commitTimestamp": Rising::ts(count + 2) };
            spool
                .put_value(&build_entry(index, prepare, doc! {}))
                .unwrap();
            spool
                .put_value(&build_entry(
                    index + 2,
                    commit,
                    doc! { "ts": Rising::ts(count + index + 1) },
                ))
                .unwrap();
        }
        count += 4;
    }
    spools.iter().for_each(|spool| spool.close().unwrap());
}

/// Prints the seconds that the merge took, and the peak memory in MB.
pub fn run_child(directory: &Path) {
    let mut shards = Vec::new();
    for entry in fs::read_dir(directory).unwrap().map(Result::unwrap) {
        shards.push((
            entry.file_name().into_string().unwrap(),
            open_spool(&entry.path()),
        ));
    }
    let (start_time, mut merged_count) = (Instant::now(), 0);
    merge_spools(&shards, |entries| merged_count += entries.len() as u64).unwrap();
    let seconds = start_time.elapsed().as_secs_f64();
    // Each transaction becomes one entry, and the last few wait for the slowest shard.
    let expected = ENTRY_COUNT - ENTRY_COUNT / TRANSACTION_INTERVAL * 3;
    assert!(
        expected - merged_count < 5000,
        "{merged_count} of {expected}"
    );
    println!("{seconds} {}", read_peak_megabytes(process::id()));
}
