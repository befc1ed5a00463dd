//! Migrations and replays from one version of MongoDB to another.

use oplog_spool::bson::{DateTime, Timestamp, doc};

use super::random::{assert_random_migrations_equal, drop_databases, read_seeds};
use super::random_workload::RandomWorkload;
use super::support::*;
use crate::replay::support::TestSpool;
use crate::server::Server;

/// Data and DDL that differ between versions, in `database`.
#[rustfmt::skip]
fn write_edge_cases(source: &Server, version: &str, database: &str) {
    let (run, namespace) = (|command| drop(source.run_command(database, command)), |name| format!("{database}.{name}"));
    // 6.3 and later add an index on these two fields by themselves.
    run(doc! { "create": "series", "timeseries": { "timeField": "at", "metaField": "m" }, "expireAfterSeconds": 5000 });
    insert_documents(source, &namespace("series"), build_measurements(0..30));
    if version < "7" {
        run(doc! { "createIndexes": "series", "indexes": [{ "key": { "m": 1, "at": 1 }, "name": "custom" }] });
    }
    // 5.0 puts both in one bucket.
    let at = DateTime::from_millis(4_000_000_000_000);
    run(doc! { "create": "mixed", "timeseries": { "timeField": "at" } });
    insert_documents(source, &namespace("mixed"), [doc! { "at": at, "v": 1 }]);
    insert_documents(source, &namespace("mixed"), [doc! { "at": at, "v": "text" }]);

    run(doc! { "create": "legacy", "autoIndexId": true });
    fill_collection(source, &namespace("legacy"), 3, 0);
    update_documents(source, &namespace("legacy"), doc! {}, doc! { "$set": { "t": Timestamp { time: 0, increment: 0 } } });
    create_index(source, &namespace("legacy"), "at", doc! { "expireAfterSeconds": 60 });
    let to_operation = |op, body| doc! { "op": op, "ns": namespace("legacy"), "o": body };
    let mut operations = vec![to_operation("i", doc! { "_id": 1, "again": true }), to_operation("d", doc! { "_id": 9 })];
    if version < "7" {
        let mut upsert = to_operation("u", doc! { "$v": 2, "diff": { "i": { "n": 1 } } });
        upsert.insert("o2", doc! { "_id": 8 });
        operations.push(upsert);
    }
    source.run_admin_command(doc! { "applyOps": operations });

    if version >= "6" {
        run(doc! { "create": "clustered", "clusteredIndex": { "key": { "_id": 1 }, "unique": true } });
    }
    fill_collection(source, &namespace("clustered"), 5, 0);
    run(doc! { "convertToCapped": "clustered", "size": 4096 });
    run(doc! { "cloneCollectionAsCapped": "legacy", "toCollection": "clone", "size": 4096 });
    rename_collection(source, &namespace("clone"), &format!("{database}-other.moved"));
}

fn check_version_pair(source_version: &str, target_version: &str) {
    let source = Server::with_version(source_version, &[]);
    // Test commands would allow a clustered capped collection.
    let strict_target = Server::with_version(target_version, &[]);
    drop_databases([&strict_target]);
    write_edge_cases(&source, source_version, "copied");
    let migration = TestMigration::new(&source, &strict_target);
    let running = migration.start_and_sync(&[]);
    write_edge_cases(&source, source_version, "followed");
    let mut output = running.send_signal("INT").assert_success();
    output += &migration.spawn_cutover(&[]).assert_success();
    assert!(!output.contains("copied again"), "{output}");
    assert_servers_equal(&source, &strict_target);
    migration.spawn_compare(&[]).assert_success();
    drop(strict_target);

    let target = start_target(target_version, &[]);
    let mut workload = RandomWorkload::new(&source, read_seeds(0..1).start);
    (0..600).for_each(|_| workload.step());
    TestSpool::from_oplog(&source)
        .spawn_replay(&target, &["--arm-ttl"])
        .assert_success();
    assert_servers_equal(&source, &target);

    assert_random_migrations_equal(&source, &target, 0..2);
}

#[test]
fn migrates_5_0_to_8_0() {
    check_version_pair("5.0", "8.0");
}

#[test]
fn migrates_6_0_to_8_0() {
    check_version_pair("6.0", "8.0");
}

#[test]
fn migrates_7_0_to_8_3() {
    check_version_pair("7.0", "8.3");
}

/// 6.0.16 lacks `bypassEmptyTsReplacement`.
#[test]
fn migrates_6_0_to_6_0() {
    check_version_pair("6.0", "6.0");
}

#[test]
fn large_5_0_time_series_is_copied_and_compared() {
    let (source, target) = (Server::with_version("5.0", &[]), start_default_target());
    source.run_command(
        "db",
        doc! { "create": "series", "timeseries": { "timeField": "at", "metaField": "m" } },
    );
    let measurements =
        build_measurements(0..4000)
            .into_iter()
            .zip(0..)
            .map(|(mut measurement, index)| {
                measurement.extend(doc! { "m": index % 400, "text": "x".repeat(10_000) });
                measurement
            });
    insert_documents(&source, "db.series", measurements);
    let migration = TestMigration::new(&source, &target);
    migration.sync_and_stop(&[]);
    assert_finishes_equal(&migration, &source, &target);
}

#[test]
fn preflight_reports_features_unsupported_by_the_target() {
    let (source, target) = (Server::with_version("6.0", &[]), start_default_target());
    let migration = TestMigration::new(&source, &target);
    source.run_command("images", doc! { "create": "c", "recordPreImages": true });
    assert_preflight_failure(
        &migration,
        &["--ns", "images"],
        r#""images.c": the target has no option recordPreImages"#,
    );
    source.run_command("images", doc! { "collMod": "c", "recordPreImages": false });
    migration
        .start(&["--check", "--ns", "images"])
        .assert_success();

    // These two builds have different versions of ICU.
    create_index(
        &source,
        "icu.c",
        "name",
        doc! { "collation": { "locale": "en" } },
    );
    assert_preflight_failure(
        &migration,
        &["--ns", "icu"],
        r#""icu.c": the target lacks the collation version"#,
    );

    let index = doc! { "key": { "a": "text" }, "name": "a", "expireAfterSeconds": 60 };
    source.run_command("text", doc! { "createIndexes": "c", "indexes": [index] });
    assert_preflight_failure(
        &migration,
        &["--ns", "text"],
        r#""text.c": an index on several fields"#,
    );

    fill_collection(&target, "Shop.other", 1, 0);
    assert_preflight_failure(
        &migration,
        &["--ns", "shop"],
        r#"differs only in case from the target's "Shop""#,
    );
}

#[test]
fn preflight_checks_patch_and_feature_versions() {
    let (mut source, mut target) = (Server::with_version("6.0", &[]), start_target("6.0", &[]));
    target.run_admin_command(doc! { "setFeatureCompatibilityVersion": "5.0" });
    let mut migration = TestMigration::new(&source, &target);
    let text = "featureCompatibilityVersion is 5.0, which is older than the source's 6.0";
    assert_preflight_failure(&migration, &[], text);
    migration.use_documented_roles(&mut source, &mut target);
    assert_preflight_failure(&migration, &[], text);

    let (source, target) = (Server::with_version("5.0", &[]), start_target("5.0", &[]));
    source.run_command("db", doc! { "create": "log", "capped": true, "size": 4096 });
    assert_preflight_failure(
        &TestMigration::new(&source, &target),
        &[],
        r#""db.log": a capped collection needs"#,
    );
    create_index(&source, "db.log", "at", doc! { "expireAfterSeconds": 60 });
    assert_preflight_failure(
        &TestMigration::new(&source, &start_target("7.0", &[])),
        &[],
        r#""db.log": the target allows no TTL index"#,
    );
}

/// MongoDB 8.3, with the features that 9.0 turns on.
fn start_version_9() -> Server {
    start_target(
        "8.3",
        &[
            "--setParameter=featureFlagCreateViewlessTimeseriesCollections=true",
            "--setParameter=featureFlagBlockDirectSystemBucketsAccess=true",
            "--setParameter=featureFlagConstraintValidationLevel=true",
        ],
    )
}

#[test]
fn only_time_series_are_rejected_with_9_0_features() {
    let (mut source, mut target) = (Server::with_version("8.3", &[]), start_version_9());
    let series = doc! { "create": "series", "timeseries": { "timeField": "at" } };
    source.run_command("db", series.clone());
    let mut migration = TestMigration::new(&source, &target);
    let text = r#""db.series": the target stores a time series without system.buckets"#;
    assert_preflight_failure(&migration, &[], text);
    migration.use_documented_roles(&mut source, &mut target);
    assert_preflight_failure(&migration, &[], text);

    let (source, target) = (start_version_9(), start_version_9());
    source.run_command("db", doc! { "create": "checked", "validator": { "n": { "$gte": 0 } }, "validationLevel": "constraint" });
    let write = |id| {
        source.run_command(
            "db",
            doc! { "insert": "checked", "documents": [{ "_id": id, "n": id }] },
        )
    };
    write(1);
    let migration = TestMigration::new(&source, &target);
    let running = migration.start_and_sync(&[]);
    write(2);
    source.run_command("db", series);
    running.assert_permanent_failure(r#"the time series "db.series" has no system.buckets"#);
    source.run_command("db", doc! { "drop": "series" });
    assert_finishes_equal(&migration, &source, &target);
}
