//! `replay --follow --delay`.

use std::time::UNIX_EPOCH;

use oplog_spool::Spool;
use oplog_spool::bson::{Timestamp, doc};

use super::support::*;
use crate::migrate::support::create_index;
use crate::process::wait_until;

#[test]
fn each_entry_waits_until_it_is_old_enough_and_a_standby_can_be_promoted() {
    let (target, spool) = (start_empty_target(), TestSpool::new());
    let get_time = || UNIX_EPOCH.elapsed().unwrap().as_secs() as u32;
    let (start, writer) = (get_time(), Spool::open(&spool.dir).unwrap());
    for (id, age) in (0..).zip([7200, 3597, 60, 30]) {
        let mut entry = build_insert("shop.orders", doc! { "_id": id });
        entry.insert(
            "ts",
            Timestamp {
                time: start - age,
                increment: 1,
            },
        );
        writer.put(&entry.to_vec().unwrap()).unwrap();
    }
    writer.close().unwrap();
    spool
        .spawn_replay(&target, &["--delay", "1h"])
        .assert_exit(2, "--follow");

    create_index(
        &target,
        "shop.sessions",
        "at",
        doc! { "expireAfterSeconds": 60 },
    );
    let options = ["--follow", "--delay", "1h"];
    let killed = spool.spawn_replay(&target, &options);
    wait_until(|| !find_ids(&target, "shop.orders").is_empty());
    drop(killed);
    // No entry has changed this collection yet.
    assert_eq!(get_expiry(&target, "shop.sessions"), None);
    let running = spool.spawn_replay(&target, &options).wait_until_ready();
    wait_until(|| find_ids(&target, "shop.orders").len() > 1);
    assert!(get_time() > start + 3);
    running.send_signal("INT").assert_success();
    assert_eq!(find_ids(&target, "shop.orders"), [0, 1]);

    spool
        .spawn_replay(&target, &["--before-ts", &format!("{}:1", start - 30)])
        .assert_success();
    assert_eq!(find_ids(&target, "shop.orders"), [0, 1, 2]);
}
