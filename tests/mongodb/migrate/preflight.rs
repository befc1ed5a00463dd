//! Preflight checks of `migrate`, which run before any write.

use oplog_spool::bson::doc;

use super::support::*;
use crate::process::{Process, UNTIL_NOW_FROM_OLDEST};
use crate::server::Server;

#[test]
fn invalid_migration_is_rejected() {
    let (source, target) = (Server::start_replica_set(&[]), start_default_target());
    let (standalone, old) = (
        Server::start_standalone(&[]),
        Server::with_version("5.0", &[]),
    );
    assert_preflight_failure(
        &TestMigration::new(&standalone, &target),
        &[],
        "the source is a standalone server",
    );
    assert_preflight_failure(
        &TestMigration::new(&source, &standalone),
        &[],
        "the target is a standalone server",
    );
    assert_preflight_failure(
        &TestMigration::new(&source, &old),
        &[],
        "5.0, which is older than the source's 8.0",
    );
    let mut self_migration = TestMigration::new(&source, &source);
    self_migration.target = self_migration.target.replace("127.0.0.1", "localhost");
    assert_preflight_failure(&self_migration, &[], "the same deployment");
    self_migration
        .spawn_compare(&[])
        .assert_exit(4, "the same deployment");

    let migration = TestMigration::new(&source, &target);
    assert_preflight_failure(
        &migration,
        &["--ns", "shpo"],
        r#"nothing that --ns "shpo" takes"#,
    );
    assert_preflight_failure(
        &migration,
        &["--exclude-ns", "shop.system.views"],
        "name the views",
    );
    source.run_command(
        "shop",
        doc! { "create": "series", "timeseries": { "timeField": "at" } },
    );
    fill_collection(&target, "shop.series", 1, 0);
    assert_preflight_failure(&migration, &[], r#"the target already has "shop.series""#);
    migration
        .spawn_cutover(&[])
        .assert_failure("there is no migration");
    let output = migration
        .start(&["--check", "--exclude-ns", "shop.series"])
        .assert_success();
    assert!(
        output.contains("collections: 1,") && output.contains("users and roles"),
        "{output}"
    );
    assert!(!migration.dir.exists());

    Process::spawn_capture(&migration.dir, &source.uri(), UNTIL_NOW_FROM_OLDEST).assert_success();
    migration
        .start(&["--ns", "shop.notes"])
        .assert_failure("a spool that is no migration's");
    migration
        .spawn_cutover(&[])
        .assert_failure("there is no migration");
    assert_eq!(list_databases(&target), ["shop"]);
}

#[test]
fn missing_role_is_reported() {
    let (mut source, mut target) = (Server::start_replica_set(&[]), start_default_target());
    let mut migration = TestMigration::new(&source, &target);
    let roles = ["backup", "readAnyDatabase", "readWriteAnyDatabase"];
    for server in [&mut source, &mut target] {
        for role in roles {
            server
                .run_admin_command(doc! { "createUser": role, "pwd": "hunter2", "roles": [role] });
        }
        server.enable_auth_and_tls(migration.temp_dir.path());
    }
    let format_user_uri =
        |server: &Server, user: &str| server.uri().replace("//", &format!("//{user}:hunter2@"));
    assert_preflight_exit(
        &migration,
        &[],
        3,
        "the source's URI must name a user who has the role backup",
    );
    migration.source = format_user_uri(&source, "readAnyDatabase");
    assert_preflight_exit(&migration, &[], 3, "grant it the role backup");
    (migration.source, migration.target) = (
        format_user_uri(&source, "backup"),
        format_user_uri(&target, "readWriteAnyDatabase"),
    );
    assert_preflight_exit(
        &migration,
        &[],
        3,
        "grant it the roles readWriteAnyDatabase and dbAdminAnyDatabase",
    );
    assert_eq!(list_databases(&target), [""; 0]);

    let output = migration
        .start(&[&migration.source])
        .assert_failure("after --source");
    assert!(!output.contains("hunter2"));

    // This user cannot read the oplog, so `compare` detects writes with a change stream.
    fill_collection(&target, "shop.notes", 1, 0);
    migration.spawn_compare(&[]).assert_exit(1, "different");
    let write = || drop(target.run_command("shop", doc! { "insert": "notes", "documents": [{}] }));
    let _delay = FailPoint::delay_commands(&target, &["find"], 300);
    run_with_writer(write, || {
        migration
            .spawn_compare(&[])
            .assert_exit(3, "the target was in use")
    });
    let write_outside_filter = || insert_documents(&target, "other.notes", [doc! {}]);
    run_with_writer(write_outside_filter, || {
        migration
            .spawn_compare(&["--ns", "shop"])
            .assert_exit(1, "different")
    });
}

#[test]
fn directory_is_bound_to_one_migration() {
    let (source, target, other) = (
        Server::start_replica_set(&[]),
        start_default_target(),
        start_default_target(),
    );
    let mut migration = TestMigration::new(&source, &target);
    let running = migration.start_and_sync(&[]);
    migration
        .start(&[])
        .assert_failure("Stop the migrate command");
    migration.target = other.uri();
    migration
        .spawn_cutover(&[])
        .assert_failure("with another target");
    migration.target = target.uri();
    drop(running);
    migration.start(&["--check"]).assert_success();
    migration
        .start(&["--ns", "shop"])
        .assert_failure("holds a migration with no filter");
    for is_finished in [false, true] {
        migration.source = other.uri();
        migration
            .spawn_cutover(&[])
            .assert_failure("with another source");
        (migration.source, migration.target) = (source.uri(), other.uri());
        migration
            .spawn_cutover(&[])
            .assert_failure("with another target");
        if !is_finished {
            migration.start(&[]).assert_failure("with another target");
        }
        migration.target = target.uri();
        assert_finishes_equal(&migration, &source, &target);
    }
    assert_eq!(list_databases(&other), [""; 0]);
}
