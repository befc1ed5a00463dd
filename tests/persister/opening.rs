//! Names, and checkpoints that disagree with the files.

use std::fs;

use oplog_spool::Error;
use oplog_spool::bson::doc;
use oplog_spool::persister::{Persister, Stage};

use crate::common::*;
use crate::host::*;

#[test]
fn a_name_that_would_leave_the_folder_is_refused() {
    let (scratch, long) = (Scratch::new(), "x".repeat(201));
    for name in [
        "", ".", "..", "../rs0", "a/b", "a\\b", "c:", "a\nb", "a\0b", &long,
    ] {
        assert_matches!(
            Persister::open(&scratch.dir, name),
            Err(Error::InvalidName { .. })
        );
    }
    for queue in ["..", "../other"] {
        let store = Store::holding(doc! { "ckpt": 0, "oplog_disk_queue": queue });
        assert_matches!(
            scratch.open_with_store(&store),
            Err(Error::InvalidName { .. })
        );
    }
    assert!(!scratch.dir.exists());
}

#[test]
fn replica_sets_share_a_log_directory_but_each_opens_once() {
    let (scratch, _persister) = Scratch::copying(3);
    assert_eq!(
        resume_ts(&Persister::open(&scratch.dir, "шард 1").unwrap()),
        None
    );
    assert_matches!(
        Persister::open(&scratch.dir, "rs0"),
        Err(Error::Locked { .. })
    );
}

#[test]
fn the_spool_is_created_before_it_is_named() {
    let (scratch, store) = (Scratch::new(), Store::default());
    *store.is_down.lock() = true;
    assert_matches!(
        scratch.open_with_store(&store),
        Err(Error::Checkpoint { .. })
    );
    assert!(scratch.spool_dir().exists());
    *store.is_down.lock() = false;
    scratch.open_with_store(&store).unwrap();
    assert_eq!(files(&scratch.dir.join("spool")), [scratch.spool_dir()]);
}

#[test]
fn a_missing_spool_fails_with_what_to_do() {
    let (scratch, persister) = Scratch::copying(3);
    drop(persister);
    fs::remove_dir_all(scratch.spool_dir()).unwrap();
    assert_says(
        Persister::open(&scratch.dir, "rs0").unwrap_err(),
        "start the copy again",
    );
    assert!(!scratch.spool_dir().exists());
}

#[test]
fn a_spool_that_the_checkpoint_does_not_describe_is_refused() {
    let (scratch, persister) = Scratch::copying(3);
    drop(persister);
    let longer =
        doc! { "ckpt": 0, "oplog_disk_queue": QUEUE, "oplog_disk_queue_apply_finish_ts": ts(9) };
    for store in [Store::default(), Store::holding(longer)] {
        assert_matches!(
            scratch.open_with_store(&store),
            Err(Error::CannotResume { .. })
        );
    }
    assert_eq!(scratch.persister().status().spool_depth, 3);
}

#[test]
fn go_diskqueue_files_are_refused_untouched_until_their_replay_is_finished() {
    for suffix in ["meta.dat", "000000.dat"] {
        let queue = "diskqueue-rs0-20240101-120000";
        let scratch = Scratch::copy_of(&data_path("legacy/mongoshake-diskqueue"));
        fs::remove_file(scratch.dir.join(format!("{queue}.{suffix}"))).unwrap();
        let before = contents(&scratch.dir);
        let open = |ckpt| {
            scratch.open_with_store(&Store::holding(doc! {
                "ckpt": ts(ckpt), "oplog_disk_queue": queue, "oplog_disk_queue_apply_finish_ts": ts(9),
            }))
        };
        assert_matches!(open(8), Err(Error::Legacy { .. }));
        assert_eq!(open(9).unwrap().stage(), Stage::StoreMemoryApply);
        assert!(contents(&scratch.dir) == before);
    }
}

#[test]
fn an_invalid_checkpoint_is_not_worth_retrying() {
    let opened = Scratch::new().open_with_store(&Store::holding(doc! { "ckpt": "5" }));
    assert!(!opened.unwrap_err().is_retryable());
}
