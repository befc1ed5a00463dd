//! The futures, and the put that never waits.

use std::cell::Cell;
use std::time::Duration;

use futures_lite::future::{self, block_on, poll_once};
use oplog_spool::{Compression, Durability, Error};

use crate::common::*;

#[tokio::test]
async fn tasks_on_one_thread_pass_records_through_a_small_cap() {
    let compressed = small_segments().compression(Compression::Lz4);
    let capped = small_segments().max_bytes(4 * TEN_RECORDS);
    let retaining = capped.clone().retain_for(Duration::MAX);
    for options in writers(capped).chain([compressed, retaining]) {
        let (_scratch, spool) = Scratch::spool(&options, 0);
        let mut consumer = spool.consumer("relay").unwrap();
        let start_task = |task: u64| {
            let spool = spool.clone();
            tokio::spawn(async move {
                let seq = spool
                    .put_bytes_async([task as u8; RECORD_LEN])
                    .await
                    .unwrap();
                spool.synced(seq).await.unwrap();
                assert!(spool.stats().synced_seq >= seq);
            })
        };
        let (tasks, mut seen) = (Vec::from_iter((0..250).map(start_task)), Vec::new());
        while seen.len() < tasks.len() {
            let batch = consumer.read_batch_async(7).await.unwrap();
            seen.extend(batch.iter().map(|record| record.payload().unwrap()[0]));
            consumer.ack_batch(&batch).unwrap();
        }
        for task in tasks {
            task.await.unwrap();
        }
        seen.sort_unstable();
        assert!(seen.into_iter().eq(0..250));
    }
}

#[test]
fn a_put_that_is_dropped_while_it_waits_leaves_nothing() {
    let (_scratch, spool) = Scratch::spool(&small_segments().max_bytes(4 * TEN_RECORDS), 40);
    let mut waiting = Box::pin(spool.put_async(record(999)));
    for _ in 0..3 {
        assert!(block_on(poll_once(&mut waiting)).is_none());
    }
    drop(waiting);
    assert_matches!(spool.try_put(&record(999)), Err(Error::Full { .. }));
    spool.advance(10).unwrap();
    wait_until(|| spool.try_put(&record(41)).is_ok());
    assert_holds(&spool, 11..42);
}

#[test]
fn a_waiting_consumer_goes_on_after_a_discard_and_one_poll_at_a_time_is_enough() {
    let (_scratch, spool) = Scratch::spool(&manual_sync(), 0);
    let mut consumer = spool.consumer("a").unwrap();
    let mut waiting = Box::pin(consumer.read_batch_async(9));
    for _ in 0..3 {
        assert!(block_on(poll_once(&mut waiting)).is_none());
    }
    put_each(&spool, 1..5);
    spool.discard_before(3).unwrap();
    assert_batch(&block_on(waiting).unwrap(), 3..5);

    std::thread::sleep(Duration::from_millis(1));
    let put_at_once = |_| block_on(poll_once(spool.put_bytes_async(b""))).is_some();
    assert!((0..1000).any(put_at_once));
}

#[test]
fn a_close_ends_a_wait_for_room_and_confirms_what_was_put() {
    let (_scratch, spool) = Scratch::spool(&small_segments().max_bytes(4 * TEN_RECORDS), 40);
    assert_matches!(block_on(spool.synced(41)), Err(Error::OutOfRange { .. }));
    let put = woken(
        || block_on(spool.put_async(record(41))),
        || spool.close().unwrap(),
    );
    assert_matches!(put, Err(Error::Closed));
    block_on(spool.synced(40)).unwrap();
}

#[test]
fn with_each_commit_a_put_that_never_waits_is_synced_soon() {
    let (_scratch, spool) = Scratch::spool(&manual_sync().durability(Durability::EachCommit), 0);
    assert_eq!(spool.try_put_batch(&records(1..3)).unwrap(), 1..3);
    wait_until(|| spool.stats().synced_seq == 2);
    block_on(spool.synced(spool.try_put(&record(3)).unwrap())).unwrap();
    assert_eq!(
        block_on(spool.put_batch_async(&records(4..6))).unwrap(),
        4..6
    );
    assert_eq!(spool.stats().synced_seq, 5);
    assert_holds(&spool, 1..6);
}

#[test]
fn a_long_backlog_and_a_busy_writer_let_other_tasks_run() {
    let (_scratch, spool) = Scratch::spool(&manual_sync(), 0);
    let turns = Cell::new(0);
    let other_task = || async {
        loop {
            turns.set(turns.get() + 1);
            future::yield_now().await;
        }
    };
    let write = async {
        for seq in 1..=20_000 {
            spool.put_async(record(seq)).await.unwrap();
        }
    };
    block_on(future::or(write, other_task()));
    assert!(turns.replace(0) >= 5);
    let mut reader = spool.reader(1).unwrap();
    let read = async {
        while reader.position() <= 20_000 {
            reader.read_batch_async(1).await.unwrap();
        }
    };
    block_on(future::or(read, other_task()));
    assert!(turns.get() >= 5);
}

#[test]
fn a_waiting_put_is_visible_and_counts_as_failed_if_it_is_dropped() {
    use futures_lite::future::{block_on, poll_once};
    use oplog_spool::prometheus::{Registry, TextEncoder};

    let (_scratch, spool) = Scratch::spool(&small_segments().max_bytes(4 * TEN_RECORDS), 40);
    let registry = Registry::new();
    spool.register_metrics(&registry, "n", "s").unwrap();
    let get_counts = || {
        let stats = spool.stats();
        (stats.waiting_puts, stats.full_puts, stats.errors.put)
    };
    let [mut dropped, mut completed] = [41, 41].map(|seq| Box::pin(spool.put_async(record(seq))));
    // A poll may only yield to other tasks.
    for _ in 0..3 {
        assert!(block_on(poll_once(&mut dropped)).is_none());
        assert!(block_on(poll_once(&mut completed)).is_none());
    }
    let scrape = TextEncoder::new()
        .encode_to_string(&registry.gather())
        .unwrap();
    assert!(scrape.contains(r#"spool_waiting_puts{name="n",stage="s"} 2"#));
    drop(dropped);
    assert_eq!(get_counts(), (1, 1, 1));
    spool.advance(40).unwrap();
    assert_eq!(block_on(completed).unwrap(), 41);
    assert_eq!(get_counts(), (0, 1, 1));
}
