//! The commands of `docs/recovery.md`, with the documented roles.

use oplog_spool::bson::{DateTime, doc};
use serde_json::Value;

use super::support::*;
use crate::migrate::users::can_read;
use crate::process::{Process, extract_shell_blocks};
use crate::replay::workload::Workload;
use crate::server::BUSY_TTL_MONITOR;

const GUIDE: &str = include_str!("../../../docs/recovery.md");

#[test]
fn guide_restores_the_state_before_a_drop() {
    let [start, inspect, find, restore_all, restore_one] = extract_shell_blocks(GUIDE)[..] else {
        panic!("the guide should have five steps");
    };
    let (mut source, mut target) = (
        Server::start_replica_set(&[]),
        start_target("8.0", BUSY_TTL_MONITOR),
    );
    let mut backup = TestBackup::new(source.uri());
    let directory = backup.temp_dir.path().to_owned();
    source.run_command(
        "shop",
        doc! { "createUser": "app", "pwd": "secret", "roles": ["read"] },
    );
    let roles = [TARGET_ROLES, &["userAdminAnyDatabase"]].concat();
    crate::cluster::create_user(&source, "writer", TARGET_ROLES);
    backup.source = source.require_user(&directory, &["backup"]);
    let (writer_uri, target_uri) = (
        crate::cluster::format_user_uri(&source, "writer"),
        target.require_user(&directory, &roles),
    );
    let run = |script: &str, source_uri: &str, mistake: &str| {
        let variables = [
            ("SOURCE", source_uri),
            ("TARGET", &target_uri),
            ("MISTAKE", mistake),
        ];
        Process::spawn_shell(script, &directory, &variables)
    };
    let mut workload = Workload::start(&source, 5);
    let insert_order = |id| {
        insert_documents(
            &source,
            "shop.orders",
            [doc! { "_id": id, "at": DateTime::now() }],
        )
    };
    insert_order(1);
    create_index(
        &source,
        "shop.orders",
        "at",
        doc! { "expireAfterSeconds": 9000 },
    );
    source.run_command(
        "shop",
        doc! { "insert": "system.js", "documents": [{ "_id": "answer", "value": 42 }] },
    );
    (0..100).for_each(|_| workload.step());

    let mut running = run(
        &format!("exec {} --users", start.trim()),
        &backup.source,
        "",
    )
    .wait_until_ready();
    running.wait_for_output("restorable:");
    (0..200).for_each(|_| workload.step());
    insert_order(2);
    let expected = RecordedState::read(&source);
    source.run_command("shop", doc! { "drop": "orders" });
    (0..20).for_each(|_| workload.step());
    backup.wait_until_current(&source);

    let output = run(inspect, "", "").assert_exit(0, "sound: 1 snapshots");
    assert!(output.contains("\nrestorable: "), "{output}");
    let found: Value =
        serde_json::from_str(run(find, "", "").assert_success().lines().last().unwrap()).unwrap();
    assert_eq!(found["entry"]["o"]["drop"], "orders");
    let mistake = found["ts"].as_str().unwrap();
    let restore_with_users = format!("{} --users", restore_all.trim());
    let output = run(&restore_with_users, "", mistake).assert_exit(0, "restored:");
    assert!(
        output.lines().any(|it| it.starts_with("plan: ")),
        "{output}"
    );
    expected.assert_matches(&target);
    assert!(can_read(&target, ("app:secret", "shop"), "shop.orders"));

    run(restore_one, &writer_uri, mistake).assert_success();
    let live = read_contents(&source, false);
    assert_eq!(
        live["shop.orders_restored"],
        expected.contents["shop.orders"]
    );
    assert!(!live.contains_key("shop.orders"));
    running.send_signal("INT").assert_exit(0, "stopped:");
}
