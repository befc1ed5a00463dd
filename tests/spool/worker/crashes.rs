//! Records that kill a real process.

use std::path::Path;
use std::process::{self, Command};
use std::time::Duration;
use std::{env, thread};

use oplog_spool::Spool;
use oplog_spool::inspect::DeadLetters;

use super::run_until_idle;
use crate::common::*;

/// When this is set, the test is the child.
const CHILD_DIRECTORY: &str = "OPLOG_SPOOL_TEST_WORKER_DIRECTORY";
const CRASH_EXIT_CODE: i32 = 42;
const POISON_SEQS: [u64; 2] = [20, 30];

/// Both workers are in a handler whenever the mailer ends the process.
fn run_child(directory: &Path) {
    let spool = Spool::open(directory).unwrap();
    let mailer = spool
        .worker("mailer")
        .unwrap()
        .max_attempts(4)
        .concurrency(8);
    let bystander = spool.worker("bystander").unwrap().max_attempts(2);
    thread::scope(|scope| {
        scope.spawn(|| {
            run_until_idle(&bystander, |record| {
                thread::sleep(Duration::from_millis(if record.seq() < 12 {
                    150
                } else {
                    0
                }));
                Ok(())
            });
        });
        run_until_idle(&mailer, |record| {
            if POISON_SEQS.contains(&record.seq()) {
                thread::sleep(Duration::from_millis(5));
                process::exit(CRASH_EXIT_CODE);
            }
            thread::sleep(Duration::from_millis(10));
            Ok(())
        });
    });
}

#[test]
fn record_that_ends_the_process_is_set_aside_without_its_neighbors() {
    if let Some(directory) = env::var_os(CHILD_DIRECTORY) {
        return run_child(directory.as_ref());
    }
    let scratch = Scratch::closed(40);
    let mut child = Command::new(env::current_exe().unwrap());
    child.args(["--exact", thread::current().name().unwrap()]);
    child.env(CHILD_DIRECTORY, &scratch.dir);
    let exit_codes = [(); 9].map(|()| child.output().unwrap().status.code().unwrap());
    // If both were running at the first crash, it counts for both.
    assert_eq!(exit_codes[..7], [CRASH_EXIT_CODE; 7]);
    assert_eq!(exit_codes[8], 0);

    let letters = DeadLetters::open(&scratch.dir).unwrap().list().unwrap();
    let letters = Vec::from_iter(letters.map(Result::unwrap));
    assert_eq!(letters.len(), POISON_SEQS.len(), "{letters:?}");
    for (letter, seq) in letters.iter().zip(POISON_SEQS) {
        assert_eq!(
            (letter.worker.as_deref(), letter.attempts),
            (Some("mailer"), Some(4))
        );
        assert_eq!(letter.record().unwrap().bytes(), record(seq));
        assert_eq!(letter.reason, "the process ended while the handler ran");
    }
    assert_eq!(Spool::open(&scratch.dir).unwrap().depth(), 0);
}
