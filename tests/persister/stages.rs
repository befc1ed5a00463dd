//! The three stages, the hand-over and the spool's end.

use std::thread;

use oplog_spool::persister::{PersisterOptions, Stage};
use oplog_spool::{Error, Options};
use serde_json::json;

use crate::common::*;
use crate::host::*;

#[test]
fn entries_of_all_three_stages_arrive_in_order() {
    let (_scratch, persister) = Scratch::copying(5);
    assert_eq!(persister.stage().to_string(), "store disk and no apply");
    assert!(pull(&persister, 9).is_empty());

    persister.start_disk_apply().unwrap();
    assert_eq!(persister.stage().to_string(), "store disk and apply");
    persister.inject(&record(6)).unwrap();
    assert_drains(&persister, 1..7);

    assert_eq!(persister.stage().to_string(), "store memory and apply");
    persister.inject(&record(7)).unwrap();
    persister.inject_batch(&records(8..20)).unwrap();
    assert_drains(&persister, 7..20);
    assert_eq!(persister.status().spool_write_seq, 6);
}

#[test]
fn the_end_of_the_copy_wakes_the_consumer() {
    let (_scratch, persister) = Scratch::copying(2);
    let start = || persister.start_disk_apply().unwrap();
    assert_eq!(
        woken(|| persister.pull(9, TEST_TIMEOUT), start)
            .unwrap()
            .len(),
        2
    );
}

#[test]
fn an_entry_in_memory_wakes_the_consumer() {
    let (_scratch, persister) = Scratch::applying(0);
    let inject = || persister.inject(&record(1)).unwrap();
    assert_eq!(
        woken(|| persister.pull(9, TEST_TIMEOUT), inject)
            .unwrap()
            .len(),
        1
    );
}

#[test]
fn closing_wakes_the_consumer_and_refuses_later_calls() {
    let (_scratch, persister) = Scratch::copying(1);
    let pulled = woken(
        || persister.pull(9, TEST_TIMEOUT),
        || persister.close().unwrap(),
    );
    assert_matches!(pulled, Err(Error::Closed));
    assert_matches!(persister.inject(&record(2)), Err(Error::Closed));
    assert_matches!(persister.acknowledge(ts(1)), Err(Error::Closed));
}

#[test]
fn injects_that_race_the_hand_over_arrive_once_and_in_order() {
    let expected = records(1..2001);
    for round in 0..rounds(30) {
        let (scratch, persister) = Scratch::applying(1);
        let mut pulled = Vec::new();
        thread::scope(|scope| {
            scope.spawn(|| {
                for batch in expected[1..].chunks(1 + round as usize % 3) {
                    persister.inject_batch(batch).unwrap();
                }
            });
            // Start while the fetcher is under way.
            while persister.status().spool_write_seq < 2 + round % 30 * 20 {
                thread::yield_now();
            }
            while pulled.len() < expected.len() {
                let entries = persister.pull(1000, TEST_TIMEOUT).unwrap();
                assert!(!entries.is_empty(), "entries are stranded");
                pulled.extend(entries.iter().map(<[u8]>::to_vec));
            }
        });
        assert!(pulled == expected && pull(&persister, 1).is_empty());
        let finish_ts = persister
            .checkpoint()
            .unwrap()
            .oplog_disk_queue_apply_finish_ts;
        assert_eq!(finish_ts, Some(ts(persister.status().spool_write_seq)));
        persister.acknowledge(ts(2000)).unwrap();
        assert!(!scratch.spool_dir().exists());
    }
}

#[test]
fn each_stage_change_is_logged() {
    let scratch = Scratch::new();
    let persister = PersisterOptions::new()
        .open(&scratch.dir, "logged")
        .unwrap();
    let log = log::during(|| {
        persister.start_disk_apply().unwrap();
        assert_drains(&persister, 1..1);
    });
    for stage in [Stage::StoreDiskApply, Stage::StoreMemoryApply] {
        let fits = |line: &str| line.contains("logged") && line.contains(&format!("to={stage}"));
        assert!(log.lines().any(fits), "{log}");
    }
}

#[test]
fn the_spool_stays_until_its_last_entry_is_acknowledged() {
    let (scratch, persister) = Scratch::applying(5);
    assert_drains(&persister, 1..6);
    persister.acknowledge(ts(4)).unwrap();
    let checkpoint = persister.checkpoint().unwrap();
    assert_eq!(checkpoint.oplog_disk_queue.as_deref(), Some(QUEUE));
    assert_eq!(checkpoint.oplog_disk_queue_apply_finish_ts, Some(ts(5)));
    assert!(scratch.spool_dir().exists());

    persister.acknowledge(ts(5)).unwrap();
    assert_eq!(persister.checkpoint().unwrap().oplog_disk_queue, None);
    assert!(!scratch.spool_dir().exists());
    assert_eq!(scratch.restart(persister).stage(), Stage::StoreMemoryApply);
    assert!(!scratch.spool_dir().exists());
}

#[test]
fn an_empty_spool_finishes() {
    let (scratch, persister) = Scratch::applying(0);
    assert_drains(&persister, 1..1);
    assert_eq!(persister.checkpoint().unwrap().oplog_disk_queue, None);
    assert!(!scratch.spool_dir().exists());
}

#[test]
fn a_restart_after_the_hand_over_replays_the_spool_and_puts_nothing() {
    let (scratch, persister) = Scratch::applying(5);
    assert_drains(&persister, 1..6);
    persister.inject(&record(6)).unwrap();
    let persister = scratch.restart(persister);
    assert_eq!(resume_ts(&persister), Some(ts(5)));
    persister.inject_batch(&records(6..9)).unwrap();
    assert_eq!(persister.status().spool_write_seq, 5);
    assert_drains(&persister, 1..9);
}

#[test]
fn without_disk_storage_entries_pass_through_memory() {
    let scratch = Scratch::new();
    let persister = scratch.persister_with(PersisterOptions::new().store_disk(false));
    persister.inject_batch(&records(1..4)).unwrap();
    assert_drains(&persister, 1..4);
    persister.acknowledge(ts(2)).unwrap();
    assert!(!persister.status().enable_disk_persist);
    assert_eq!(resume_ts(&scratch.restart(persister)), Some(ts(2)));
    assert!(!scratch.dir.join("spool").exists());
}

#[test]
fn switching_disk_storage_off_still_replays_a_spool() {
    let (scratch, persister) = Scratch::applying(3);
    drop(persister);
    let options = PersisterOptions::new().store_disk(false);
    assert_drains(&scratch.persister_with(options), 1..4);
}

#[test]
fn a_full_spool_takes_the_same_entry_once_there_is_room() {
    let scratch = Scratch::new();
    let options = PersisterOptions::new().spool(Options::new().max_bytes(64 << 10));
    let persister = scratch.persister_with(options);
    let refused = (1..)
        .find(|&seq| persister.inject(&record(seq)).is_err())
        .unwrap();
    assert_matches!(persister.inject(&record(refused)), Err(Error::Full { .. }));
    persister.start_disk_apply().unwrap();
    assert!(pull(&persister, refused as usize - 2) == records(1..refused - 1));
    persister.acknowledge(ts(refused - 2)).unwrap();
    persister
        .inject_batch_timeout(&[record(refused)], TEST_TIMEOUT)
        .unwrap();
    assert_drains(&persister, refused - 1..refused + 1);
}

#[test]
fn the_memory_queue_is_bounded_in_bytes() {
    let scratch = Scratch::new();
    let options = PersisterOptions::new().store_disk(false);
    let persister = scratch.persister_with(options.buffer_size(3 * RECORD_LEN));
    persister.inject_batch(&records(1..4)).unwrap();
    assert_matches!(persister.inject(&record(4)), Err(Error::Full { .. }));
    let inject = || persister.inject_batch_timeout(&[record(4)], TEST_TIMEOUT);
    woken(inject, || drop(pull(&persister, 1))).unwrap();
    assert_drains(&persister, 2..5);
    // A batch over the bound would otherwise never fit.
    persister.inject_batch(&records(5..15)).unwrap();
    assert_drains(&persister, 5..15);
}

#[test]
fn the_status_has_the_fields_of_the_persist_endpoint() {
    let (_scratch, persister) = Scratch::applying(5);
    assert_drains(&persister, 1..6);
    persister.acknowledge(ts(2)).unwrap();
    persister.inject(&record(6)).unwrap();
    let expected = json!({
        "buffer_used": RECORD_LEN, "buffer_size": 64 << 20, "enable_disk_persist": true,
        "fetch_stage": "store memory and apply", "disk_write_count": 5, "disk_read_count": 5,
        "spool_depth": 3, "spool_read_seq": 3, "spool_write_seq": 5, "repeats_dropped": 0,
    });
    assert_eq!(serde_json::to_value(persister.status()).unwrap(), expected);
}
