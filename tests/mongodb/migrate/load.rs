//! `--max-copy-rate` and `--parallelism`.

use std::thread;
use std::time::{Duration, Instant};

use oplog_spool::bson::doc;

use super::control::read_status;
use super::support::*;
use crate::process::{wait_until, wait_until_spooled};
use crate::server::Server;

#[test]
fn rate_limits_the_copy_and_the_verification_but_not_the_capture() {
    let (source, target) = (Server::start_replica_set(&[]), start_default_target());
    fill_collection(&source, "shop.orders", 4096, 1024);
    let migration = TestMigration::new(&source, &target);
    migration
        .start(&["--max-copy-rate", "50"])
        .assert_exit(2, "at least 64KiB");

    // At this rate the new document alone would take 128 s, and the copy 64 s.
    let running = migration.start(&["--max-copy-rate", "64KiB"]);
    wait_until(|| !find_documents(&target, "shop.orders").is_empty());
    insert_documents(
        &source,
        "shop.large",
        [doc! { "text": "x".repeat(8 << 20) + "captured" }],
    );
    wait_until_spooled(&migration.dir, "captured");
    assert_eq!(read_status(&migration)["state"], "copying");
    source.run_command("shop", doc! { "drop": "large" });
    drop(running);

    // Only a lower bound on the time holds on any machine: 8 MiB, less a burst for each pass.
    let start = Instant::now();
    migration.sync_and_stop(&["--max-copy-rate", "2MiB/s"]);
    assert!(start.elapsed() > Duration::from_millis(3400));
    assert_finishes_equal(&migration, &source, &target);
}

#[test]
fn parallelism_is_the_number_of_concurrent_reads_of_a_run() {
    let (source, target) = (start_default_target(), start_default_target());
    (0..20).for_each(|index| fill_collection(&source, &format!("db.c{index}"), 1, 0));
    let migration = TestMigration::new(&source, &target);
    let count_reads = || {
        let reply = source.run_admin_command(doc! { "top": 1 });
        let totals = reply.get_document("totals").unwrap().iter();
        let own = totals
            .filter(|it| it.0.starts_with("db.c"))
            .map(|it| it.1.as_document().unwrap());
        own.map(|it| {
            it.get_document("queries")
                .unwrap()
                .get_i32("count")
                .unwrap()
        })
        .sum::<i32>()
    };
    for worker_count in [2, 12] {
        // Each worker reads one collection, and then waits for the target.
        let (block, expected) = (
            FailPoint::block_inserts(&target, None),
            count_reads() + worker_count,
        );
        let running = migration.start(&["--parallelism", &worker_count.to_string()]);
        wait_until(|| count_reads() >= expected);
        thread::sleep(Duration::from_millis(300));
        assert_eq!(count_reads(), expected);
        drop((running, block));
    }
    assert_finishes_equal(&migration, &source, &target);
}
