//! Records and folders that a shard did not write.

use std::fs;
use std::path::PathBuf;

use oplog_spool::ingest::Ingest;
use oplog_spool::{Error, Spool, inspect};

use crate::common::*;
use crate::support::*;

/// A closed directory of one shard, with `count` undelivered events.
fn holding(count: usize) -> Scratch {
    let (scratch, ingest) = start(&one_shard());
    submit_many(&ingest, count);
    scratch
}

fn shard(scratch: &Scratch) -> PathBuf {
    scratch.dir.join("shard-000")
}

/// Does what `export` and `import --append` do.
fn import(from: &Scratch, to: &Scratch) {
    let events = unread(&Spool::open(shard(from)).unwrap());
    Spool::open(shard(to)).unwrap().put_batch(&events).unwrap();
}

#[track_caller]
fn assert_refused(scratch: &Scratch, words: &str) {
    let opened = Ingest::open(&scratch.dir);
    assert_matches!(opened, Err(Error::CannotResume { reason }) if reason.contains(words));
}

#[test]
fn imported_events_are_refused_until_they_are_given_up() {
    // With none consumed, their numbers are even the ones that the shard would have given them.
    for consumed in [0, 2] {
        let (old, new) = (holding(5), holding(0));
        inspect::advance(shard(&old), consumed).unwrap();
        import(&old, &new);
        assert_refused(&new, &format!("records 1 to {}", 5 - consumed));
        inspect::advance(shard(&new), 5 - consumed).unwrap();
        assert_eq!(commit(&Ingest::open(&new.dir).unwrap(), b""), 6 - consumed);
    }
}

#[test]
fn they_are_known_by_their_numbers_where_no_clean_close_is_on_record() {
    let (old, new) = (holding(5), holding(0));
    fs::remove_file(new.dir.join("state-000")).unwrap();
    inspect::advance(shard(&old), 2).unwrap();
    import(&old, &new);
    assert_refused(&new, "records 1 to 3");
}

#[test]
fn a_shards_own_events_on_both_sides_of_an_import_are_delivered() {
    let (old, new, sink) = (holding(5), holding(2), Recorder::new());
    inspect::advance(shard(&old), 2).unwrap();
    import(&old, &new);
    let ingest = one_shard().open_with_sink(&new.dir, sink.clone()).unwrap();
    assert_eq!(commit(&ingest, b""), 6);
    wait_until(|| ingest.stats()[0].failed_deliveries > 0);
    drop(ingest);
    assert_eq!(sink.seqs(), [1, 2]);

    assert_refused(&new, "records 3 to 5");
    inspect::advance(shard(&new), 5).unwrap();
    let ingest = one_shard().open_with_sink(&new.dir, sink.clone()).unwrap();
    assert!(ingest.wait_delivered(TEST_TIMEOUT));
    assert_eq!(sink.seqs(), [1, 2, 6]);
}

#[test]
fn swapped_folders_are_refused_until_they_are_swapped_back() {
    let (ours, theirs) = (holding(2), holding(2));
    let swap = || {
        let aside = ours.dir.join("aside");
        fs::rename(shard(&ours), &aside).unwrap();
        fs::rename(shard(&theirs), shard(&ours)).unwrap();
        fs::rename(&aside, shard(&theirs)).unwrap();
    };
    swap();
    assert_refused(&ours, "own folder");
    swap();
    assert_eq!(commit(&Ingest::open(&ours.dir).unwrap(), b""), 3);
}
