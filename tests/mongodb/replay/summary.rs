//! Finding a mistake with `dump --summary`, and replaying up to it.

use std::process::Command;

use oplog_spool::bson::doc;
use serde_json::Value;

use super::support::*;
use crate::migrate::support::fill_collection;
use crate::process::{BINARY, Process};
use crate::server::Server;

#[test]
fn replay_before_the_first_group_of_a_delete_many_keeps_every_document() {
    let (source, target) = (Server::start_replica_set(&[]), start_empty_target());
    fill_collection(&source, "shop.orders", 2500, 0);
    source.run_command(
        "shop",
        doc! { "delete": "orders", "deletes": [{ "q": {}, "limit": 0 }] },
    );
    let spool = TestSpool::from_oplog(&source);
    let mut dump = Command::new(BINARY);
    dump.arg("dump")
        .arg(&spool.dir)
        .args(["--summary", "--ns", "shop.orders"]);
    let output = Process::spawn(&mut dump).assert_success();
    let mut deletes = Vec::from_iter(
        output
            .lines()
            .map(|it| serde_json::from_str::<Value>(it).unwrap()),
    );
    deletes.retain(|it| it["op"] == "delete");
    assert_eq!(
        deletes
            .iter()
            .map(|it| it["count"].as_u64().unwrap())
            .sum::<u64>(),
        2500
    );

    spool
        .spawn_replay(
            &target,
            &["--before-ts", deletes[0]["ts"].as_str().unwrap()],
        )
        .assert_success();
    assert_eq!(find_ids(&target, "shop.orders").len(), 2500);
}
