//! Copies and restored backups of a directory, whose new events must not pass for old ones.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use oplog_spool::ingest::{Delivery, Ingest, InstanceId, Sink};
use oplog_spool::{BoxError, Options, inspect};
use parking_lot::Mutex;

use crate::common::*;
use crate::support::*;

/// A sink for one shard that drops an event whose key it has seen.
#[derive(Clone, Default)]
struct Target {
    bodies: Arc<Mutex<Vec<u8>>>,
    last_seqs: Arc<Mutex<BTreeMap<String, u64>>>,
    /// `last_confirmed` waits for this.
    gate: Arc<Mutex<()>>,
    tells_last_confirmed: bool,
}

impl Sink for Target {
    fn deliver(&self, delivery: &Delivery<'_>) -> Result<(), BoxError> {
        let mut last_seqs = self.last_seqs.lock();
        let last_seq = last_seqs.entry(delivery.instance.to_string()).or_default();
        for event in delivery.events {
            if event.seq > *last_seq {
                *last_seq = event.seq;
                self.bodies.lock().extend(event.body);
            }
        }
        Ok(())
    }

    fn last_confirmed(&self, instance: InstanceId, _: u32) -> Result<Option<u64>, BoxError> {
        drop(self.gate.lock());
        let last_seq = self.last_seqs.lock().get(&instance.to_string()).copied();
        Ok(last_seq.filter(|_| self.tells_last_confirmed))
    }
}

impl Target {
    fn telling(tells_last_confirmed: bool) -> Target {
        Target {
            tells_last_confirmed,
            ..Target::default()
        }
    }

    fn open(&self, scratch: &Scratch) -> Ingest {
        one_shard()
            .open_with_sink(&scratch.dir, self.clone())
            .unwrap()
    }

    /// One run, which takes an event for each byte of `bodies` and delivers everything.
    #[track_caller]
    fn run(&self, scratch: &Scratch, bodies: &str) {
        let ingest = self.open(scratch);
        commit_each(&ingest, bodies);
        assert!(ingest.wait_delivered(TEST_TIMEOUT));
    }

    fn received(&self) -> String {
        String::from_utf8(self.bodies.lock().clone()).unwrap()
    }
}

fn commit_each(ingest: &Ingest, bodies: &str) {
    for body in bodies.bytes() {
        commit(ingest, &[body]);
    }
}

fn backup_of(scratch: &Scratch) -> Scratch {
    let backup = Scratch::new();
    copy_over(&scratch.dir, &backup.dir);
    backup
}

/// A directory that has delivered "abcdefg", and a backup of it with "ab" undelivered.
fn original_and_backup(target: &Target) -> (Scratch, Scratch) {
    let (original, ingest) = start(&one_shard());
    commit_each(&ingest, "ab");
    drop(ingest);
    let backup = backup_of(&original);
    target.run(&original, "cdefg");
    (original, backup)
}

#[test]
fn a_copy_delivers_its_old_events_under_their_keys_and_new_ones_under_others() {
    for tells_last_confirmed in [false, true] {
        let target = Target::telling(tells_last_confirmed);
        let (original, copy) = original_and_backup(&target);
        target.run(&copy, "0123456789");
        target.run(&original, "h");
        assert_eq!(target.received(), "abcdefg0123456789h");
    }
}

#[test]
fn a_copy_delivers_again_what_the_sink_has_lost_of_the_shared_events() {
    let options = one_shard().spool(Options::new().retain_for(Duration::MAX));
    let (original, ingest) = start(&options);
    commit_each(&ingest, "abc");
    drop(ingest);
    let (copy, target) = (backup_of(&original), Target::telling(true));
    let ingest = options.open_with_sink(&copy.dir, target.clone()).unwrap();
    assert!(ingest.wait_delivered(TEST_TIMEOUT));

    target
        .last_seqs
        .lock()
        .values_mut()
        .for_each(|seq| *seq = 1);
    ingest.ask_sink_again();
    commit_each(&ingest, "d");
    assert!(ingest.wait_delivered(TEST_TIMEOUT));
    assert_eq!(target.received(), "abcbcd");
}

#[test]
fn a_copy_of_a_copy_repeats_and_loses_nothing() {
    let target = Target::default();
    let (_original, copy) = original_and_backup(&target);
    commit_each(&one_shard().open(&copy.dir).unwrap(), "01");
    let second_copy = backup_of(&copy);
    target.run(&second_copy, "23");
    target.run(&backup_of(&second_copy), "45");
    assert_eq!(target.received(), "abcdefg012345");
}

#[test]
fn events_confirmed_before_the_sink_exposes_a_restored_snapshot_are_all_delivered() {
    let target = Target::telling(true);
    let (scratch, snapshot) = original_and_backup(&target);
    copy_over(&snapshot.dir, &scratch.dir);

    let slow_answer = target.gate.lock();
    let ingest = target.open(&scratch);
    commit_each(&ingest, "0123456789");
    drop(slow_answer);
    assert!(!ingest.wait_delivered(TEST_TIMEOUT));
    drop(ingest);
    target.run(&scratch, "");
    assert_eq!(target.received(), "abcdefg0123456789");
}

#[test]
fn so_are_those_of_a_run_that_ended_before_any_sink_answered() {
    let target = Target::telling(true);
    let (scratch, snapshot) = original_and_backup(&target);
    copy_over(&snapshot.dir, &scratch.dir);

    commit_each(&one_shard().open(&scratch.dir).unwrap(), "0123456789");
    assert!(!target.open(&scratch).wait_delivered(TEST_TIMEOUT));
    target.run(&scratch, "");
    assert_eq!(target.received(), "abcdefg0123456789");
}

#[test]
fn a_restored_snapshot_takes_a_new_id_on_request() {
    let target = Target::default();
    let (scratch, snapshot) = original_and_backup(&target);
    copy_over(&snapshot.dir, &scratch.dir);
    inspect::repair_ingest(&scratch.dir, true).unwrap();
    target.run(&scratch, "0123456789");
    assert_eq!(target.received(), "abcdefg0123456789");
}

#[test]
fn a_shard_that_is_restored_alone_does_not_reuse_its_keys() {
    let target = Target::default();
    let (scratch, backup) = original_and_backup(&target);
    copy_over(
        &backup.dir.join("shard-000"),
        &scratch.dir.join("shard-000"),
    );
    target.run(&scratch, "0123456789");
    assert_eq!(target.received(), "abcdefg0123456789");
}

#[test]
fn a_directory_that_is_only_renamed_keeps_its_id() {
    let ((scratch, ingest), renamed) = (start(&one_shard()), Scratch::new());
    let instance = ingest.instance();
    drop(ingest);
    std::fs::rename(&scratch.dir, &renamed.dir).unwrap();
    assert_eq!(Ingest::open(&renamed.dir).unwrap().instance(), instance);
}
