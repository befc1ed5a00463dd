//! Entries that cannot be applied, and the documents or collections that are then recopied.

use std::process::Command;

use oplog_spool::bson::{doc, rawdoc};

use super::support::*;
use crate::process::{Process, wait_until};
use crate::server::{Server, block_on};

#[test]
fn collection_restored_with_its_uuid_is_recopied() {
    let (source, target) = (Server::start_replica_set(&[]), start_default_target());
    let migration = TestMigration::new(&source, &target);
    let archive = format!(
        "--archive={}",
        migration.temp_dir.path().join("archive").display()
    );
    let run_tool = |program: &str, options: &[&str]| {
        let mut command = Command::new(program);
        Process::spawn(
            command
                .args(["--uri", &source.uri(), &archive])
                .args(options),
        )
        .assert_success();
    };
    fill_collection(&source, "db.orders", 100, 0);
    run_tool("mongodump", &["--db", "db"]);
    insert_documents(
        &source,
        "db.orders",
        (100..150).map(|id| doc! { "_id": id }),
    );

    let block = FailPoint::block_inserts(&target, Some("shop.notes"));
    let mut running = block.wait_until_hit(migration.start(&[]));
    wait_until(|| find_ids(&target, "db.orders").len() == 150);
    insert_documents(&source, "db.orders", [doc! { "_id": 150 }]);
    run_tool("mongorestore", &["--drop", "--preserveUUID"]);
    drop(block);
    running.wait_for_output("in sync:");
    assert_eq!(find_ids(&target, "db.orders").len(), 100);

    insert_documents(&source, "db.orders", [doc! { "_id": 151 }]);
    run_tool("mongorestore", &["--drop", "--preserveUUID"]);
    drop(running);
    assert_finishes_equal(&migration, &source, &target);
}

#[test]
fn document_with_a_duplicate_field_is_recopied() {
    let (source, target) = (Server::start_replica_set(&[]), start_default_target());
    let insert_repeated = |id| {
        let command =
            rawdoc! { "insert": "odd", "documents": [{ "_id": id, "a": 1, "b": 2, "a": 3 }] };
        block_on(source.client().database("db").run_raw_command(command)).unwrap();
    };
    insert_repeated(1);
    fill_collection(&source, "db.large", 1000, 0);
    let migration = TestMigration::new(&source, &target);
    migration.sync_and_stop(&[]);
    let copied_count = get_insert_count(&target);

    insert_repeated(2);
    update_documents(&source, "db.odd", doc! {}, doc! { "$rename": { "a": "c" } });
    let output = migration
        .spawn_cutover(&[])
        .assert_exit(0, "is copied again");
    assert!(
        output.contains(r#"its update of "db.odd" failed"#),
        "{output}"
    );
    assert!(get_insert_count(&target) - copied_count < 10);
    assert_servers_equal(&source, &target);
}

#[test]
fn collection_is_recopied_if_the_target_rejects_its_ddl() {
    let (source, target) = (Server::start_replica_set(&[]), start_default_target());
    fill_collection(&source, "db.orders", 10, 0);
    let migration = TestMigration::new(&source, &target);
    migration.sync_and_stop(&[]);
    source.run_command(
        "db",
        doc! { "collMod": "orders", "validationLevel": "moderate" },
    );
    let fail_point = FailPoint::fail_commands(&target, &["collMod"], 72);
    let output = migration
        .spawn_cutover(&[])
        .assert_exit(0, "that collection is copied again");
    assert!(
        output.contains(r#"the target: collMod on "db.orders""#),
        "{output}"
    );
    drop(fail_point);
    assert_servers_equal(&source, &target);
}

#[test]
fn unsupported_collection_blocks_the_migration_until_dropped() {
    let (source, target) = (Server::with_version("6.0", &[]), start_default_target());
    let migration = TestMigration::new(&source, &target);
    let running = migration.start_and_sync(&[]);
    source.run_command("db", doc! { "create": "images", "recordPreImages": true });
    let output = running.assert_exit(1, "recordPreImages");
    assert!(
        output
            .lines()
            .last()
            .unwrap()
            .contains(r#"the target: "db.images""#),
        "{output}"
    );
    source.run_command("db", doc! { "drop": "images" });
    assert_finishes_equal(&migration, &source, &target);
}

#[test]
fn document_whose_first_field_is_not_id_is_reported() {
    let (source, target) = (Server::start_replica_set(&[]), start_default_target());
    fill_collection(&source, "db.old", 1, 0);
    let migration = TestMigration::new(&source, &target);
    let running = migration.start_and_sync(&[]);
    source.run_admin_command(
        doc! { "applyOps": [{ "op": "i", "ns": "db.old", "o": { "a": 1, "_id": 7 } }] },
    );
    running.assert_permanent_failure(r#"the document 7 of "db.old" is not _id"#);
    source.run_command(
        "db",
        doc! { "update": "old", "updates": [{ "q": { "_id": 7 }, "u": { "a": 1 } }] },
    );
    assert_finishes_equal(&migration, &source, &target);
}
