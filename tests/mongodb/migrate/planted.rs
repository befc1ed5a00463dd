//! Differences that another client makes on the target, in each state of a migration.

use oplog_spool::bson::{Document, doc};

use super::control::read_status;
use super::random::drop_databases;
use super::support::*;
use crate::cluster::start_sharded_cluster;
use crate::process::{Process, wait_until};
use crate::server::{Server, block_on};

/// Each is a collection or view of the database `db`, what is reported for it, and the examples.
const FAULTS: [(&str, &str, &str); 9] = [
    ("capped", "document_order", "[]"),
    ("extra", "extra_documents", "[\"new\"]"),
    ("fields", "field_order", "[2]"),
    ("index", "indexes", "[\"text\"]"),
    ("missing", "missing_documents", "[3]"),
    (
        "options",
        "options",
        "[\"validator\",\"validationLevel\",\"validationAction\"]",
    ),
    ("system.js", "values", "[\"f\"]"),
    ("type", "values", "[1]"),
    ("view", "options", "[\"pipeline\"]"),
];

fn populate_source(source: &Server) {
    source.run_command(
        "db",
        doc! { "create": "capped", "capped": true, "size": 100_000 },
    );
    for name in [
        "capped", "extra", "fields", "index", "missing", "options", "type",
    ] {
        fill_collection(source, &format!("db.{name}"), 50, 0);
    }
    source.run_command(
        "db",
        doc! { "insert": "system.js", "documents": [{ "_id": "f", "value": 1 }] },
    );
    source.run_command(
        "db",
        doc! { "create": "view", "viewOn": "type", "pipeline": [] },
    );
    fill_collection(source, "db.slow", 5, 0);
    create_index(source, "db.slow", "at", doc! { "expireAfterSeconds": 3600 });
}

fn plant_fault(target: &Server, name: &str) {
    let run = |command: Document| drop(target.run_command("db", command));
    let replace = |new: Document| {
        run(doc! { "update": name, "updates": [{ "q": { "_id": new.get("_id") }, "u": &new }] })
    };
    let delete = |id: i32| {
        run(
            doc! { "delete": name, "deletes": [{ "q": { "_id": id }, "limit": 1 }], "writeConcern": { "w": 1 } },
        )
    };
    match name {
        "capped" => {
            // The document is never missing for long enough to be reported as that.
            delete(4);
            insert_documents(target, "db.capped", [doc! { "_id": 4, "n": 4, "text": "" }]);
        }
        "extra" => insert_documents(target, "db.extra", [doc! { "_id": "new" }]),
        "fields" => replace(doc! { "_id": 2, "text": "", "n": 2 }),
        "index" => create_index(target, "db.index", "text", doc! {}),
        "missing" => delete(3),
        "options" => run(doc! { "collMod": name, "validator": { "n": { "$gte": 0 } } }),
        "system.js" => replace(doc! { "_id": "f", "value": 2 }),
        "type" => replace(doc! { "_id": 1, "n": 1i64, "text": "" }),
        _ => run(doc! { "collMod": name, "viewOn": "type", "pipeline": [{ "$limit": 1 }] }),
    }
}

/// Plants every fault but `skipped`, and returns what must be reported.
fn plant_faults(target: &Server, skipped: &[&str]) -> Vec<String> {
    let mut expected = Vec::new();
    for (name, kind, examples) in FAULTS.into_iter().filter(|it| !skipped.contains(&it.0)) {
        plant_fault(target, name);
        expected.push(format!("db.{name} {kind} {examples}"));
    }
    expected
}

pub fn list_differences(migration: &TestMigration) -> Vec<String> {
    let mut lines = Vec::new();
    for it in read_status(migration)["differences"].as_array().unwrap() {
        let [name, kind] = ["namespace", "kind"].map(|key| it[key].as_str().unwrap());
        lines.push(format!("{name} {kind} {}", it["examples"]));
    }
    lines
}

#[track_caller]
fn assert_differs(process: Process) -> String {
    process.assert_failure("the target differs from the source")
}

/// Asserts that a cutover reports exactly `expected`, and that `--recopy` then repairs the target.
#[track_caller]
fn assert_caught_and_repaired(
    migration: &TestMigration,
    servers: [&Server; 2],
    expected: &[String],
) {
    assert_differs(migration.spawn_cutover(&[]));
    assert_eq!(list_differences(migration), expected);
    assert_eq!(read_status(migration)["can_cut_over"], false);
    migration
        .spawn_cutover(&["--recopy", "db"])
        .assert_exit(0, "It was verified");
    assert_eq!(list_differences(migration), [""; 0]);
    assert_servers_equal(servers[0], servers[1]);
}

fn prepare_servers(source: &Server, target: &Server) -> TestMigration {
    drop_databases([source, target]);
    populate_source(source);
    TestMigration::new(source, target)
}

fn wait_until_copied(target: &Server) {
    for (name, ..) in FAULTS.into_iter().filter(|it| it.0 != "view") {
        wait_until(|| !find_documents(target, &format!("db.{name}")).is_empty());
    }
}

#[test]
fn differences_made_during_the_initial_sync_are_caught() {
    let (source, target) = (Server::start_replica_set(&[]), start_default_target());
    // No view exists before the indexes are built, and that step drops any other index.
    let rebuilt = ["index", "view"];

    let migration = prepare_servers(&source, &target);
    let block = FailPoint::block_inserts(&target, Some("db.slow"));
    let running = block.wait_until_hit(migration.start(&[]));
    wait_until_copied(&target);
    let expected = plant_faults(&target, &rebuilt);
    drop(block);
    assert!(!assert_differs(running).contains("in sync"));
    assert_caught_and_repaired(&migration, [&source, &target], &expected);

    let migration = prepare_servers(&source, &target);
    let block = FailPoint::block_inserts(&target, Some("db.slow"));
    let mut running = block.wait_until_hit(migration.start(&[]));
    wait_until_copied(&target);
    // Only the replay writes to a collection that is younger than the spool.
    fill_collection(&source, "db.late", 1, 0);
    let replay_block = FailPoint::block_inserts(&target, Some("db.late"));
    running.wait_for_output("catching up");
    let expected = plant_faults(&target, &rebuilt);
    drop((block, replay_block));
    assert!(!assert_differs(running).contains("in sync"));
    assert_caught_and_repaired(&migration, [&source, &target], &expected);

    let migration = prepare_servers(&source, &target);
    let block = FailPoint::block_index_builds(&target);
    let running = block.wait_until_hit(migration.start(&[]));
    // The fail point would block another index build too.
    let expected = plant_faults(&target, &["index"]);
    drop(block);
    assert!(!assert_differs(running).contains("in sync"));
    assert_caught_and_repaired(&migration, [&source, &target], &expected);
}

#[test]
fn differences_made_while_verifying_or_stopped_are_caught() {
    let (source, target) = (Server::start_replica_set(&[]), start_default_target());
    let migration = prepare_servers(&source, &target);
    migration.sync_and_stop(&["--no-verify"]);
    let delay = FailPoint::delay_commands(&target, &["listIndexes"], 1500);
    let mut running = delay.wait_until_hit(migration.start(&[]));
    running.wait_for_output(": verifying");
    let expected = plant_faults(&target, &[]);
    drop(delay);
    assert_differs(running);
    assert_caught_and_repaired(&migration, [&source, &target], &expected);

    let migration = prepare_servers(&source, &target);
    migration.sync_and_stop(&[]);
    let expected = plant_faults(&target, &[]);
    assert!(!assert_differs(migration.start(&[])).contains("in sync"));
    assert_caught_and_repaired(&migration, [&source, &target], &expected);
}

#[test]
fn each_difference_made_while_following_is_caught_and_recopied() {
    let (mut source, mut target) = (Server::start_replica_set(&[]), start_default_target());
    let mut migration = prepare_servers(&source, &target);
    migration.use_documented_roles(&mut source, &mut target);
    let mut running = migration.start_and_sync(&[]);
    let write = || {
        for name in ["db.type", "db.capped"] {
            update_documents(
                &source,
                name,
                doc! { "_id": 9 },
                doc! { "$inc": { "n": 1 } },
            );
        }
        std::thread::sleep(std::time::Duration::from_millis(20));
    };
    let running = run_with_writer(write, || {
        for (name, kind, examples) in FAULTS {
            plant_fault(&target, name);
            let output = assert_differs(running);
            assert!(
                output.contains(&format!("\"db.{name}\": ")) && output.contains("--recopy"),
                "{output}"
            );
            assert_eq!(
                list_differences(&migration),
                [format!("db.{name} {kind} {examples}")]
            );
            running = migration.start_and_sync(&["--recopy", &format!("db.{name}")]);
        }
        running
    });
    assert_finishes_equal(&migration, &source, &target);
    running.assert_exit(0, "It was verified");
}

#[test]
fn differences_made_during_the_cutover_are_caught() {
    let (source, target) = (Server::start_replica_set(&[]), start_default_target());
    let migration = prepare_servers(&source, &target);
    let running = migration.start_and_sync(&[]);
    // The cutover waits for this transaction after its first round of checks.
    let delay = FailPoint::delay_commands(&target, &["listDatabases"], 1000);
    let cutover = delay.wait_until_hit(migration.spawn_cutover(&[]));
    let mut session = block_on(source.client().start_session()).unwrap();
    block_on(session.start_transaction()).unwrap();
    block_on(
        source
            .collection("none")
            .find_one(doc! {})
            .session(&mut session),
    )
    .unwrap();
    drop(delay);
    let count_polls = || source.get_counter("metrics.aggStageCounters.$currentOp");
    let poll_count = count_polls();
    wait_until(|| count_polls() > poll_count);
    let expected = plant_faults(&target, &[]);
    block_on(session.abort_transaction()).unwrap();
    assert_differs(cutover);
    assert_differs(running);
    assert_eq!(get_expiry(&target, "db.slow"), None);
    assert_caught_and_repaired(&migration, [&source, &target], &expected);

    let migration = prepare_servers(&source, &target);
    migration.sync_and_stop(&[]);
    let failure = FailPoint::fail_commands(&target, &["collMod"], 2);
    migration.spawn_cutover(&[]).assert_failure("collMod");
    drop(failure);
    let expected = plant_faults(&target, &[]);
    assert_differs(migration.spawn_cutover(&[]));
    assert_eq!(list_differences(&migration), expected);
    migration
        .spawn_cutover(&["--recopy", "db"])
        .assert_failure("nothing more is written");
}

/// Whatever these cannot show under writes, the cutover must.
#[test]
fn differences_are_caught_on_old_servers() {
    let old_source = Server::with_version("5.0", &[]);
    old_source.run_admin_command(doc! { "setFeatureCompatibilityVersion": "4.4" });
    let pairs = [
        (old_source, "8.0"),
        (Server::with_version("6.0", &[]), "6.0"),
    ];
    for (source, target_version) in pairs {
        let target = start_target(target_version, &[]);
        let migration = prepare_servers(&source, &target);
        let running = migration.start_and_sync(&[]);
        let expected = plant_faults(&target, &[]);
        assert_differs(running);
        assert_caught_and_repaired(&migration, [&source, &target], &expected);
    }
}

#[test]
fn changes_that_a_5_0_target_does_not_stream_are_caught_at_the_cutover() {
    let [source, target] = [(); 2].map(|()| Server::with_version("5.0", &[]));
    let migration = prepare_servers(&source, &target);
    // This release cannot delete from a capped collection.
    source.run_command("db", doc! { "drop": "capped" });
    let running = migration.start_and_sync(&[]);
    let expected = plant_faults(&target, &["capped"]);
    assert_differs(running);
    assert_caught_and_repaired(&migration, [&source, &target], &expected);
}

#[test]
fn differences_are_caught_through_mongos() {
    let (source, cluster) = (Server::start_replica_set(&[]), start_sharded_cluster());
    let migration = prepare_servers(&source, &cluster[0]);
    let running = migration.start_and_sync(&[]);
    let expected = plant_faults(&cluster[0], &[]);
    assert_differs(running);
    assert_differs(migration.spawn_cutover(&[]));
    assert_eq!(list_differences(&migration), expected);
    migration
        .spawn_cutover(&["--recopy", "db"])
        .assert_success();
    migration.spawn_compare(&[]).assert_success();
}
