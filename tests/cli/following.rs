//! `--follow`.

use std::io::{BufRead, BufReader, Lines};
use std::process::{Child, ChildStdout};
use std::thread;
use std::time::Duration;

use crate::common::*;
use crate::support::*;

/// A running `dump --follow`, which is killed if the test fails.
struct Follower {
    child: Child,
    lines: Lines<BufReader<ChildStdout>>,
}

impl Follower {
    fn start(scratch: &Scratch, options: &str) -> Follower {
        let line = format!("dump --follow {options}");
        let mut child = command(&scratch.dir, &line).spawn().unwrap();
        let lines = BufReader::new(child.stdout.take().unwrap()).lines();
        Follower { child, lines }
    }

    fn take(&mut self, count: usize) -> Vec<u64> {
        let lines = self.lines.by_ref().take(count);
        lines.map(|line| seq_of_line(&line.unwrap())).collect()
    }
}

impl Drop for Follower {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}

#[test]
fn it_goes_through_new_segments_and_a_restart_to_its_bound() {
    for bound in ["--to-seq 27", "--to-ts Timestamp(27,1)"] {
        let scratch = Scratch::closed(5);
        let mut follower = Follower::start(&scratch, &format!("--tail 2 {bound}"));
        assert_eq!(follower.take(2), [4, 5]);
        put_each(&scratch.open(&small_segments()), 6..31);
        assert_eq!(follower.take(99), list(6..28));
        assert!(follower.child.wait().unwrap().success());
    }
}

#[test]
fn it_waits_for_a_record_to_be_synced() {
    let (scratch, spool) = Scratch::spool(&manual_sync(), 1);
    spool.sync().unwrap();
    put_each(&spool, 2..3);
    let mut follower = Follower::start(&scratch, "--to-seq 2");
    assert_eq!(follower.take(1), [1]);
    thread::sleep(Duration::from_millis(300));
    assert_eq!(woken(|| follower.take(1), || spool.sync().unwrap()), [2]);
}

#[test]
fn it_fails_when_the_spool_is_deleted() {
    let (scratch, spool) = Scratch::spool(&manual_sync(), 1);
    spool.sync().unwrap();
    let mut follower = Follower::start(&scratch, "");
    assert_eq!(follower.take(1), [1]);
    spool.delete().unwrap();
    assert_eq!(follower.child.wait().unwrap().code(), Some(1));
}

#[test]
fn it_waits_for_a_start_that_is_yet_to_come() {
    let (scratch, spool) = Scratch::spool(&manual_sync(), 5);
    spool.advance_to(6).unwrap();
    spool.sync().unwrap();
    let line = "export --follow --from-ts Timestamp(7,0) --to-ts Timestamp(9,0)";
    let put = || {
        thread::sleep(Duration::from_millis(300));
        put_each(&spool, 6..12);
        spool.sync().unwrap();
    };
    woken(|| scratch.run(line), put).quiet().exports(7..9);
}

#[test]
fn it_fails_if_the_first_record_to_come_is_later_than_its_start() {
    let (scratch, spool) = Scratch::spool(&manual_sync(), 0);
    let put = || {
        spool.put(&record(50)).unwrap();
        spool.sync().unwrap();
    };
    let run = woken(
        || scratch.run("export --follow --from-ts Timestamp(7,0)"),
        put,
    );
    run.exits(1).says("before the first record").exports(0..0);
}

#[test]
fn it_fails_when_ts_falls_within_its_range() {
    let (scratch, spool) = Scratch::spool(&manual_sync(), 3);
    spool.sync().unwrap();
    let mut follower = Follower::start(&scratch, "--from-ts Timestamp(2,1)");
    assert_eq!(follower.take(2), [2, 3]);
    spool.put(&record(1)).unwrap();
    spool.sync().unwrap();
    assert_eq!(follower.take(1), list(0..0));
    assert_eq!(follower.child.wait().unwrap().code(), Some(1));
}

#[test]
#[cfg(target_os = "linux")]
fn an_idle_follower_does_not_read_the_last_record_again() {
    let (scratch, spool) = Scratch::spool(&manual_sync(), 1);
    spool.put(&sized_record(2, 1 << 20)).unwrap();
    spool.close().unwrap();
    let mut follower = Follower::start(&scratch, "");
    assert_eq!(follower.take(2), [1, 2]);
    let before = bytes_read_by(follower.child.id());
    thread::sleep(Duration::from_millis(350));
    assert!(bytes_read_by(follower.child.id()) - before < 1 << 20);

    put_each(&scratch.open(&manual_sync()), 3..4);
    assert_eq!(follower.take(1), [3]);
}

#[test]
#[cfg(target_os = "linux")]
fn a_paused_dump_holds_at_most_two_segments() {
    let (scratch, spool) = Scratch::spool(&manual_sync().segment_size(256 << 10), 50_000);
    spool.sync().unwrap();
    let mut follower = Follower::start(&scratch, "");
    assert_eq!(follower.take(1), [1]);
    let held = || {
        let descriptors = files(format!("/proc/{}/fd", follower.child.id()).as_ref());
        let targets = descriptors.iter().filter_map(|link| link.read_link().ok());
        targets
            .filter(|file| file.to_string_lossy().contains(".seg"))
            .count()
    };
    // By now the pipe is full.
    thread::sleep(Duration::from_millis(300));
    spool.advance(50_000).and_then(|()| spool.sync()).unwrap();
    assert!((1..=2).contains(&held()), "it holds {}", held());
}
