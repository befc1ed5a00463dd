//! Named consumers.

use std::sync::mpsc;
use std::time::Duration;
use std::{fs, thread};

use oplog_spool::prometheus::{Registry, TextEncoder};
use oplog_spool::{Error, OwnedRecord, Spool, inspect};

use crate::common::*;

fn positions(spool: &Spool) -> Vec<(String, u64)> {
    let consumers = spool.consumers().unwrap().into_iter();
    consumers.map(|it| (it.name, it.position)).collect()
}

fn stated_version(scratch: &Scratch) -> u8 {
    fs::read(scratch.dir.join("meta")).unwrap()[8]
}

#[test]
fn each_gets_every_record_and_space_is_reclaimed_behind_the_slowest() {
    for options in writers(small_segments()) {
        let (scratch, spool) = Scratch::spool(&options, 35);
        let [mut fast, mut slow] = ["fast", "slow"].map(|name| spool.consumer(name).unwrap());
        for (consumer, end) in [(&mut fast, 36), (&mut slow, 22)] {
            let batch = consumer.read_batch(end as usize - 1).unwrap();
            assert_batch(&batch, 1..end);
            consumer.ack_batch(&batch).unwrap();
        }
        spool.sync().unwrap();
        assert_eq!((spool.stats().read_seq, scratch.segments().len()), (22, 2));
        assert_eq!(spool.consumer("late").unwrap().position(), 22);
    }
}

#[test]
fn the_position_is_the_first_unacknowledged_record_and_survives_a_kill() {
    let (scratch, spool) = Scratch::spool(&manual_sync(), 6);
    let (mut consumer, _idle) = (spool.consumer("a").unwrap(), spool.consumer("b").unwrap());
    consumer.read_batch(5).unwrap();
    for (seq, position) in [(2, 1), (5, 1), (1, 3), (1, 3), (3, 4)] {
        consumer.ack(seq).unwrap();
        assert_eq!(consumer.position(), position);
    }
    for seq in [6, u64::MAX] {
        assert_matches!(consumer.ack(seq), Err(Error::NotRead { .. }));
    }
    let killed = Scratch::copy_of(&scratch.dir);
    let reopened = killed.open(&manual_sync());
    assert_batch(
        &reopened.consumer("a").unwrap().read_batch(9).unwrap(),
        4..7,
    );

    consumer.rewind().unwrap();
    assert_batch(&consumer.read_batch(9).unwrap(), 4..7);
    consumer.ack(4).unwrap();
    assert_eq!(consumer.position(), 6);
}

#[test]
fn workers_take_records_without_a_copy_and_acknowledge_them() {
    let (_scratch, spool) = Scratch::spool(&small_segments(), 1000);
    let mut consumer = spool.consumer("pool").unwrap();
    let start_worker = |_| {
        let ((sender, receiver), acker) = (mpsc::channel::<OwnedRecord>(), consumer.acker());
        let worker = thread::spawn(move || {
            for owned in receiver {
                assert_eq!(owned.bytes(), record(owned.seq()));
                acker.ack(owned.seq()).unwrap();
            }
        });
        (sender, worker)
    };
    let workers = [0, 1, 2].map(start_worker);
    for _ in 0..40 {
        let batch = consumer.read_batch(25).unwrap();
        for (owned, borrowed) in batch.owned_records().zip(&batch) {
            assert!(std::ptr::eq(owned.bytes(), borrowed.bytes()));
            workers[owned.seq() as usize % 3].0.send(owned).unwrap();
        }
    }
    for (sender, worker) in workers {
        drop(sender);
        worker.join().unwrap();
    }
    assert_eq!(spool.depth(), 0);
}

#[test]
fn a_name_has_one_handle_and_is_never_a_path() {
    let (scratch, spool) = Scratch::spool(&manual_sync(), 1);
    let first = spool.consumer("../A").unwrap();
    assert_matches!(spool.consumer("../A"), Err(Error::ConsumerInUse { .. }));
    assert_matches!(
        spool.remove_consumer("../A"),
        Err(Error::ConsumerInUse { .. })
    );
    drop(first);
    for name in ["../A", "../a", &"é".repeat(50)] {
        spool.consumer(name).unwrap();
    }
    for name in ["", "line\nbreak", &"x".repeat(101)] {
        assert_matches!(spool.consumer(name), Err(Error::InvalidConsumer { .. }));
    }
    assert_eq!(positions(&spool).len(), 3);
    spool.delete().unwrap();
    assert_eq!(files(scratch.dir.parent().unwrap()).len(), 0);
}

#[test]
fn only_a_discard_skips_a_consumers_records() {
    let (scratch, spool) = Scratch::spool(&manual_sync(), 9);
    let mut consumer = spool.consumer("search").unwrap();
    assert_matches!(spool.advance(1), Err(Error::HasConsumers { .. }));
    assert_matches!(spool.advance_to(5), Err(Error::HasConsumers { .. }));
    spool.discard_before(5).unwrap();
    assert_batch(&consumer.read_batch(9).unwrap(), 5..10);

    // Version 0.1.0 refuses any other version than 1.
    assert_eq!(stated_version(&scratch), 2);
    drop(consumer);
    assert!(spool.remove_consumer("search").unwrap());
    assert!(!spool.remove_consumer("search").unwrap());
    assert_eq!(stated_version(&scratch), 1);
    assert_holds(&spool, 5..10);
    spool.advance(1).unwrap();
}

#[test]
fn a_repair_keeps_the_consumers_and_each_passes_a_hole_by_itself() {
    let (scratch, spool) = Scratch::spool(&small_segments(), 30);
    spool.consumer("a").unwrap();
    spool.consumer("b").unwrap().skip_to(3).unwrap();
    spool.consumer("c").unwrap().skip_to(3).unwrap();
    spool.close().unwrap();
    flip_bit(&scratch.segments()[0], frame_offset(4) + 20);
    fs::remove_file(scratch.dir.join("consumer-63")).unwrap();
    assert_matches!(scratch.refusal(), Error::Corrupt { .. });
    inspect::repair(&scratch.dir, |_| {}).unwrap();

    let spool = scratch.open(&small_segments());
    assert_eq!(
        positions(&spool),
        [("a".into(), 1), ("b".into(), 3), ("c".into(), 1)]
    );
    let mut consumer = spool.consumer("b").unwrap();
    let before = consumer.read_batch(99).unwrap();
    let Err(Error::Gap { seqs, .. }) = consumer.read_batch(99) else {
        panic!("there is a hole");
    };
    consumer.skip_to(seqs.end).unwrap();
    assert_eq!(consumer.position(), 3);
    consumer.ack_batch(&before).unwrap();
    assert_eq!(consumer.position(), 6);
    assert_batch(&consumer.read_batch(99).unwrap(), 6..31);
}

#[test]
fn the_backlog_and_each_lag_are_in_the_metrics() {
    let (scratch, spool) = Scratch::spool(&small_segments().max_bytes(4 * TEN_RECORDS), 40);
    let registry = Registry::new();
    spool.register_metrics(&registry, "n", "s").unwrap();
    spool.consumer("\"quoted\"").unwrap().skip_to(6).unwrap();
    spool.consumer("done").unwrap().skip_to(41).unwrap();
    assert_matches!(spool.put(&record(41)), Err(Error::Full { .. }));
    let text = TextEncoder::new()
        .encode_to_string(&registry.gather())
        .unwrap();
    for line in [
        r#"spool_consumer_lag_records{consumer="\"quoted\"",name="n",stage="s"} 35"#.into(),
        r#"spool_consumer_lag_records{consumer="done",name="n",stage="s"} 0"#.into(),
        r#"spool_full_puts_total{name="n",stage="s"} 1"#.into(),
        r#"spool_sync_failed{name="n",stage="s"} 0"#.into(),
        format!(
            r#"spool_max_bytes{{name="n",stage="s"}} {}"#,
            4 * TEN_RECORDS
        ),
        format!(
            r#"spool_unread_bytes{{name="n",stage="s"}} {}"#,
            7 * TEN_RECORDS / 2
        ),
    ] {
        assert!(text.lines().any(|found| found == line), "{line} in {text}");
    }

    let (_, rules) = include_str!("../../docs/metrics.md")
        .split_once("```yaml")
        .unwrap();
    let words = rules
        .split_once("```")
        .unwrap()
        .0
        .split(|c: char| !c.is_alphabetic() && c != '_');
    for series in words.filter(|word| word.starts_with("spool_")) {
        assert!(
            text.contains(&format!("\n{series}{{")),
            "an alert uses {series}"
        );
    }

    // The age outlasts a restart, and is zero once nothing is unread.
    let old = Duration::from_millis(200);
    wait_until(|| spool.backlog().unwrap().oldest_age > old);
    spool.close().unwrap();
    let spool = scratch.open(&small_segments());
    let backlog = spool.backlog().unwrap();
    assert!(
        backlog.oldest_age > old && backlog.free_bytes > Some(0),
        "{backlog:?}"
    );
    spool.discard_before(41).unwrap();
    assert_eq!(spool.backlog().unwrap().oldest_age, Duration::ZERO);
}

#[test]
fn a_batch_of_another_spool_or_of_a_copy_is_rejected() {
    let (scratch, other) = (Scratch::closed(3), Scratch::closed(3));
    let copy = Scratch::copy_of(&scratch.dir);
    let earlier_batch = scratch.open(&manual_sync()).read_batch(3).unwrap();
    let spool = scratch.open(&manual_sync());
    let mut consumer = spool.consumer("a").unwrap();
    consumer.read_batch(3).unwrap();
    for source in [other, copy] {
        let batch = source.open(&manual_sync()).read_batch(3).unwrap();
        assert_matches!(
            consumer.ack_batch(&batch),
            Err(Error::NotRead { seq: 1, .. })
        );
        assert_eq!(consumer.position(), 1);
    }
    consumer.ack_batch(&earlier_batch).unwrap();
    assert_eq!(consumer.position(), 4);
}

#[test]
fn a_full_error_names_the_slowest_consumer() {
    let (_scratch, spool) = Scratch::spool(&small_segments().max_bytes(4 * TEN_RECORDS), 40);
    assert_eq!(spool.put(&record(41)).unwrap_err().slowest_consumer(), None);
    let _active = spool.consumer("active").unwrap();
    spool.consumer("forgotten").unwrap();
    for result in [spool.put(&record(41)), spool.try_put(&record(41))] {
        let error = result.unwrap_err();
        assert_matches!(
            error,
            Error::Full {
                max_bytes: Some(_),
                ..
            }
        );
        assert_eq!(error.slowest_consumer().as_deref(), Some("forgotten"));
        assert!(
            error.to_string().contains(r#"consumer is "forgotten""#),
            "{error}"
        );
    }
}

#[test]
fn repair_keeps_the_records_of_a_consumer_that_is_lost_with_meta() {
    let (scratch, spool) = Scratch::spool(&small_segments(), 100);
    let [slow, fast] = ["a", "b"].map(|name| spool.consumer(name).unwrap());
    for (mut consumer, position) in [(slow, 31), (fast, 91)] {
        consumer.skip_to(position).unwrap();
    }
    spool.close().unwrap();
    for file in ["meta", "consumer-61"] {
        fs::remove_file(scratch.dir.join(file)).unwrap();
    }
    let found = inspect::repair(&scratch.dir, |_| {}).unwrap().found;
    assert!(
        found
            .damage
            .iter()
            .any(|damage| damage.reason.contains("lost+found"))
    );

    let spool = scratch.open(&small_segments());
    spool.sync().unwrap();
    assert_eq!(
        positions(&spool),
        [("b".into(), 91), ("lost+found".into(), 31)]
    );
    let mut slow = spool.consumer("a").unwrap();
    assert!(spool.remove_consumer("lost+found").unwrap());
    assert_batch(&slow.read_batch(100).unwrap(), 31..101);
}
