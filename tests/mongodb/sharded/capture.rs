//! `capture`, `replay`, `dump` and `stat` on a whole cluster.

use std::process::Command;
use std::thread;
use std::time::{Duration, Instant};

use oplog_spool::bson::doc;

use super::assert_deployments_equal;
use super::bank::*;
use crate::cluster::{ClusterOptions, TestCluster};
use crate::migrate::support::{fill_collection, update_documents};
use crate::process::{BINARY, Process, UNTIL_NOW, read_spool, wait_until};
use crate::replay::support::{TestSpool, start_empty_target};
use crate::server::{Server, block_on, format_timestamp, get_entry_timestamp};

fn run_tool(arguments: &[&str], spool: &TestSpool) -> String {
    Process::spawn(Command::new(BINARY).args(arguments).arg(&spool.dir)).assert_success()
}

/// Each shard logs it as several entries, and together they exceed one merged entry.
fn commit_large_transaction(router: &Server) {
    let collection = router.client().database("bank").collection("large");
    block_on(async {
        let mut session = router.client().start_session().await.unwrap();
        session.start_transaction().await.unwrap();
        let documents = (0..12).map(|id| doc! { "_id": id, "text": "x".repeat(2 << 20) });
        collection
            .insert_many(documents)
            .session(&mut session)
            .await
            .unwrap();
        session.commit_transaction().await.unwrap();
    });
}

#[test]
fn every_cut_of_a_killed_capture_replays_to_a_state_of_the_cluster() {
    let cluster = TestCluster::start(ClusterOptions::default());
    let (router, target, spool) = (&cluster.router, start_empty_target(), TestSpool::new());
    let start_capture =
        |options: &[&str]| Process::spawn_capture(&spool.dir, &router.uri(), options);
    create_accounts(&cluster);
    let created_at = router
        .run_admin_command(doc! { "ping": 1 })
        .get_timestamp("operationTime")
        .unwrap();
    run_with_transfers(router, || {
        run_with_chunk_moves(router, &["a", "b"], || {
            for millis in [0, 300, 700, 1100] {
                let _killed = start_capture(&["--from", "0:0"]).wait_until_ready();
                thread::sleep(Duration::from_millis(millis));
            }
        });
    });
    cluster.retry_command(doc! { "shardCollection": "bank.large", "key": { "_id": "hashed" } });
    commit_large_transaction(router);

    let mut capture = start_capture(&["--listen", "127.0.0.1:0"]).wait_until_ready();
    // Only the shard `a` takes these writes, and `b` would log its next no-op in ten seconds.
    for id in 0..3 {
        fill_collection(router, &format!("bank.idle{id}"), 1, 0);
        let deadline = Instant::now() + Duration::from_secs(8);
        wait_until(|| {
            run_tool(&["dump", "--ns", &format!("bank.idle{id}")], &spool).contains("\"op\":\"i\"")
        });
        assert!(Instant::now() < deadline);
    }
    assert!(capture.get_metric("spool_shard_lag_seconds{shard=\"b\"}") < 30.0);
    capture.send_signal("INT").assert_success();
    update_documents(
        router,
        ACCOUNTS,
        doc! {},
        doc! { "$set": { "audited": true } },
    );
    start_capture(UNTIL_NOW).assert_success();

    let stat: serde_json::Value =
        serde_json::from_str(&run_tool(&["stat", "--json"], &spool)).unwrap();
    assert_eq!(stat["shards"].as_array().unwrap().len(), 2);
    let times = Vec::from_iter(
        read_spool(&spool.dir)
            .iter()
            .map(|it| get_entry_timestamp(it))
            .filter(|&ts| ts > created_at),
    );
    for &ts in times[..times.len() / 2]
        .iter()
        .step_by(times.len() / 24 + 1)
    {
        spool
            .spawn_replay(&target, &["--to-ts", &format_timestamp(ts)])
            .assert_success();
        assert_total_is_unchanged(&target);
    }
    spool.spawn_replay(&target, &[]).assert_success();
    assert_deployments_equal(router, &target);

    let other = TestSpool::from_oplog(&target);
    Process::spawn_capture(&other.dir, &router.uri(), &[])
        .assert_permanent_failure("another deployment");
    Process::spawn_capture(&spool.dir, &target.uri(), &[]).assert_permanent_failure("error");

    // Nothing has the entries of a shard that came and went between two runs.
    let spare = cluster.start_spare_shard("c");
    cluster.add_shard("c", &spare);
    cluster.remove_shard("c");
    start_capture(UNTIL_NOW).assert_permanent_failure("the shard \"c\" was removed");
}
