//! Reading a spool while another process writes it and reclaims its segments.

use std::io::Read;
use std::ops::Range;
use std::sync::Mutex;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::thread;
use std::time::Duration;

use oplog_spool::{Compression, OpTime, Options};

use crate::common::*;
use crate::support::*;

/// The consumer stays this many records behind the writer.
const LAG: u64 = 60;

/// Calls `check` many times on a busy spool of tiny segments, plain and then compressed.
fn while_busy(check: impl Fn(&Scratch) + Sync) {
    while_busy_below(|scratch, _| check(scratch));
}

/// The same, and `check` can set a record that the consumer does not pass.
fn while_busy_below(check: impl Fn(&Scratch, &Mutex<u64>) + Sync) {
    for compression in [Compression::None, Compression::Lz4] {
        let options = Options::new()
            .segment_size(TEN_RECORDS)
            .sync_interval(Duration::from_millis(1))
            .compression(compression);
        let (scratch, spool) = Scratch::spool(&options, LAG);
        let (is_done, limit) = (AtomicBool::new(false), Mutex::new(u64::MAX));
        thread::scope(|scope| {
            scope.spawn(|| {
                for seq in (LAG + 1..).take_while(|_| !is_done.load(SeqCst)) {
                    put_each(&spool, seq..seq + 1);
                    let limit = limit.lock().unwrap();
                    spool.advance_to((seq - LAG).min(*limit)).unwrap();
                    drop(limit);
                    thread::sleep(Duration::from_micros(20));
                }
            });
            let checks = scope
                .spawn(|| (0..rounds(40)).for_each(|_| check(&scratch, &limit)))
                .join();
            is_done.store(true, SeqCst);
            checks.unwrap();
        });
        assert!(spool.stats().read_seq > 10, "nothing was reclaimed");
    }
}

#[test]
fn stat_is_consistent() {
    while_busy(|scratch| {
        let stat = scratch.run("stat --json").quiet().json();
        assert_eq!(stat["last_write_ts"], format!("{}:1", stat["write_seq"]));
    });
}

#[test]
fn verify_never_reports_damage() {
    while_busy(|scratch| drop(scratch.run("verify").quiet().prints("sound")));
}

#[test]
fn dump_prints_every_record_or_names_those_that_it_missed_and_fails() {
    while_busy(|scratch| {
        for line in ["dump", "dump --from-ts 0:0"] {
            let run = scratch.run(line);
            let seqs = run.dumped();
            assert!(seqs.is_sorted_by(|a, b| a < b));
            assert!(!run.stderr.contains("missing"), "{}", run.stderr);
            if run.code == Some(0) {
                assert!(seqs.windows(2).all(|pair| pair[0] + 1 == pair[1]));
                run.quiet();
            } else {
                run.exits(1).says("consumed meanwhile");
            }
        }
        let line = "dump --tail 5 --ns none --to-ts 4000000000:0 --skip-holes";
        assert_eq!(scratch.run(line).exits(0).text(), "");
    });
}

#[test]
fn export_writes_consecutive_records_or_says_that_it_was_overtaken() {
    while_busy(|scratch| {
        let run = scratch.run("export");
        let seqs = exported(&run);
        let run = run.exports(seqs);
        if run.code != Some(0) {
            run.exits(1).says("is reclaimed");
        }
    });
}

/// The records that `export` wrote, going by the first and the length.
fn exported(run: &Run) -> Range<u64> {
    let first = run.stdout.get(..RECORD_LEN).and_then(OpTime::of);
    let first = first.map_or(0, |first| u64::from(first.ts.time));
    first..first + (run.stdout.len() / RECORD_LEN) as u64
}

#[test]
fn export_writes_all_of_a_range_that_the_consumer_has_not_reached() {
    while_busy_below(|scratch, limit| {
        let (start, last) = {
            let mut limit = limit.lock().unwrap();
            let stat = scratch.run("stat --json").quiet().json();
            let last = stat["write_seq"].as_u64().unwrap();
            // The consumer goes on removing the segments before this.
            *limit = last - LAG / 4;
            (*limit, last)
        };
        for bounds in [
            format!("--from-seq {start} --to-seq {last}"),
            format!("--from-ts Timestamp({start},1) --to-ts Timestamp({last},1)"),
        ] {
            let run = scratch.run(&format!("export {bounds}"));
            run.quiet().exports(start..=last);
        }

        // Once the consumer has stopped, nothing can overtake an export of all that is unread.
        wait_until(|| scratch.run("stat --json").json()["read_seq"] == start);
        let run = scratch.run("export").quiet();
        let end = exported(&run).end;
        assert!(end > last);
        run.exports(start..end);
    });
}

#[test]
fn dump_fails_at_the_end_if_it_was_overtaken() {
    // Far more than a pipe and the command's buffers hold, so that it has to wait for the reader.
    const COUNT: u64 = 600;
    let (scratch, spool) = Scratch::spool(&manual_sync().segment_size(32 << 10), 0);
    for (options, code) in [("", 1), ("--skip-holes", 0)] {
        let first = spool.stats().write_seq + 1;
        for seq in first..first + COUNT {
            spool.put(&sized_record(seq, 20 << 10)).unwrap();
        }
        let line = format!("dump --from-seq {first} {options}");
        let mut child = command(&scratch.dir, &line).spawn().unwrap();
        child.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
        spool.advance_to(first + COUNT - 1).unwrap();
        spool.sync().unwrap();
        wait_until(|| scratch.segments().len() < 5);
        let output = child.wait_with_output().unwrap();
        assert_eq!(output.status.code(), Some(code));
        let stderr = String::from_utf8(output.stderr).unwrap();
        assert!(stderr.contains("consumed meanwhile"), "{stderr}");
        let last_line = str::from_utf8(&output.stdout).unwrap().lines().last();
        assert_eq!(seq_of_line(last_line.unwrap()), first + COUNT - 1);
    }
}
