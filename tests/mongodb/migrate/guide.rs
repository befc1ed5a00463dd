//! Runs the commands of `docs/migration.md` between servers with authentication and TLS, under the
//! operations that are known to break a dump and restore.

use std::fs;
use std::time::Duration;

use oplog_spool::bson::doc;

use super::support::*;
use crate::process::{Process, extract_shell_blocks, wait_until};
use crate::server::Server;

const GUIDE: &str = include_str!("../../../docs/migration.md");
/// Each database is modified at one stage: before its copy, after its copy, or during replication.
const DATABASES: [&str; 3] = ["unreached", "copied", "followed"];

#[rustfmt::skip]
fn populate_database(source: &Server, database: &str) {
    let ns = |collection: &str| format!("{database}.{collection}");
    for collection in ["validated", "renamed", "left", "right", "replaced", "dropped", "remade", "moved", "changed"] {
        fill_collection(source, &ns(collection), 100, collection.len());
        create_index(source, &ns(collection), "n", doc! { "unique": true });
    }
    source.run_command(database, doc! { "collMod": "validated", "validator": { "owner": { "$exists": true } } });
    create_index(source, &ns("changed"), "at", doc! { "expireAfterSeconds": 1000 });
    for series in ["series", "derived"] {
        source.run_command(database, doc! { "create": series, "timeseries": { "timeField": "at", "metaField": "m" }, "expireAfterSeconds": 5000 });
        insert_documents(source, &ns(series), build_measurements(0..30));
    }
    source.run_command(database, doc! { "create": "recent", "capped": true, "size": 4096, "max": 5 });
    insert_documents(source, &ns("recent"), [9, 3, 7].map(|id| doc! { "_id": id }));
    source.run_command(database, doc! { "create": "view", "viewOn": "left", "pipeline": [] });
    insert_documents(source, &ns("system.js"), [doc! { "_id": "f", "value": 1 }]);
    source.run_command(&format!("{database}-gone"), doc! { "create": "series", "timeseries": { "timeField": "at" } });
}

#[rustfmt::skip]
fn run_ddl_and_writes(source: &Server, database: &str) {
    let (ns, run) = (|collection: &str| format!("{database}.{collection}"), |command| source.run_command(database, command));
    insert_documents(source, &ns("validated"), [doc! { "_id": "bypassed" }]);
    rename_collection(source, &ns("renamed"), &ns("new name"));
    update_documents(source, &ns("new name"), doc! {}, doc! { "$inc": { "writes": 1 } });
    for (from, to) in [("left", "spare"), ("right", "left"), ("spare", "right")] {
        rename_collection(source, &ns(from), &ns(to));
    }
    run(doc! { "aggregate": "left", "pipeline": [{ "$limit": 7 }, { "$out": "replaced" }], "cursor": {} });
    update_documents(source, &ns("dropped"), doc! {}, doc! { "$set": { "last": true } });
    run(doc! { "drop": "dropped" });
    run(doc! { "drop": "remade" });
    run(doc! { "create": "remade", "collation": { "locale": "en", "strength": 2 } });
    insert_documents(source, &ns("remade"), [doc! { "_id": "a", "n": 1 }, doc! { "_id": "B", "n": 1 }]);
    rename_collection(source, &ns("moved"), &format!("elsewhere.{database}"));

    run(doc! { "collMod": "changed", "validator": { "n": { "$gte": 0 } }, "validationAction": "warn" });
    run(doc! { "collMod": "changed", "index": { "name": "at", "expireAfterSeconds": 2000, "hidden": true } });
    run(doc! { "dropIndexes": "changed", "index": "n" });
    update_documents(source, &ns("changed"), doc! {}, doc! { "$set": { "n": 0 } });
    create_index(source, &ns("changed"), "text", doc! {});

    insert_documents(source, &ns("series"), build_measurements(30..60));
    run(doc! { "delete": "series", "deletes": [{ "q": { "v": { "$lt": 40 }, "m": 1 }, "limit": 0 }] });
    insert_documents(source, &ns("series"), build_measurements(60..70));
    run(doc! { "collMod": "series", "timeseries": { "granularity": "minutes" } });
    let out = doc! { "db": database, "coll": "derived", "timeseries": { "timeField": "at", "metaField": "m" } };
    run(doc! { "aggregate": "series", "pipeline": [{ "$out": out }], "cursor": {} });
    insert_documents(source, &ns("recent"), [8, 1, 6, 2].map(|id| doc! { "_id": id }));
    run(doc! { "collMod": "recent", "cappedMax": 3 });
    run(doc! { "collMod": "view", "viewOn": "right", "pipeline": [{ "$limit": 1 }] });
    source.run_command(&format!("{database}-gone"), doc! { "dropDatabase": 1 });
    for version in ["7.0", "8.0"] {
        source.run_admin_command(doc! { "setFeatureCompatibilityVersion": version, "confirm": true });
    }
}

fn step_down(server: &Server) {
    server.run_admin_command(
        doc! { "replSetStepDown": 1, "force": true, "secondaryCatchUpPeriodSecs": 0 },
    );
    server.step_up();
}

#[test]
fn migration_guide_leaves_the_target_equal_to_the_source() {
    let [check, migrate, status, finish] = extract_shell_blocks(GUIDE)[..] else {
        panic!("the guide should have four commands");
    };
    let (mut source, mut target) = (Server::start_replica_set(&[]), start_default_target());
    let temp_dir = tempfile::tempdir().unwrap();
    let secure = |server: &mut Server, roles: &[&str]| {
        server.run_admin_command(doc! { "createUser": "mover", "pwd": "hunter2", "roles": roles });
        server.enable_auth_and_tls(temp_dir.path());
        let (uri, files) = (
            server.uri().replace("//", "//mover:hunter2@"),
            temp_dir.path().display(),
        );
        format!(
            "{uri}&tlsCAFile={files}/ca.pem&tlsCertificateKeyFile={files}/client.pem&tlsCertificateKeyFilePassword=hunter2"
        )
    };
    let source_uri = secure(&mut source, &["backup"]);
    let target_uri = secure(&mut target, TARGET_ROLES);
    let uris = [
        ("MONGODB_URI", &*source_uri),
        ("MONGODB_TARGET_URI", &*target_uri),
    ];
    let run =
        |script: &str| Process::spawn_shell(&format!("exec {script}"), temp_dir.path(), &uris);

    DATABASES
        .iter()
        .for_each(|database| populate_database(&source, database));
    // The largest collections are copied first, so these occupy all workers.
    (0..7).for_each(|filler| fill_collection(&source, &format!("shop.filler{filler}"), 2000, 100));
    // A fail point is briefly off while it is reconfigured, and this copy must not complete in that gap.
    fill_collection(&source, "shop.filler7", 60_000, 100);
    let mut output = run(check).assert_success();
    assert!(output.contains("users and roles"), "{output}");

    // The writer moves one unique value between documents, which cannot be replayed with the index in place.
    create_index(
        &source,
        "shop.filler0",
        "boss",
        doc! { "unique": true, "sparse": true },
    );
    let mut rng = fastrand::Rng::with_seed(4);
    let write = || {
        let updates = [
            doc! { "q": { "boss": true }, "u": { "$unset": { "boss": 1 } } },
            doc! { "q": { "_id": rng.i32(0..2000) }, "u": { "$set": { "boss": true }, "$inc": { "n": 1 } } },
        ];
        try_command(
            &source,
            "shop",
            doc! { "update": "filler0", "updates": updates.to_vec() },
        );
        std::thread::sleep(Duration::from_millis(5));
    };
    let running = run_with_writer(write, || {
        let all_inserts_block = FailPoint::block_inserts(&target, None);
        let copying = all_inserts_block.wait_until_hit(run(migrate).wait_until_ready());
        run_ddl_and_writes(&source, "unreached");

        let filler_block = FailPoint::block_inserts(&target, Some("shop.filler7"));
        wait_until(|| {
            find_ids(&target, "copied.recent").len() == 3
                && list_databases(&target).contains(&"copied-gone".into())
        });
        run_ddl_and_writes(&source, "copied");
        drop(copying);
        let copying = run(migrate).wait_until_ready();
        step_down(&source);
        for _ in 0..50 {
            update_documents(
                &source,
                "shop.filler1",
                doc! {},
                doc! { "$inc": { "n": 1 } },
            );
        }

        let (delay, index_build_block) = (
            FailPoint::delay_commands(&target, &["commitTransaction"], 200),
            FailPoint::block_index_builds(&target),
        );
        let mut catching_up = copying;
        drop((all_inserts_block, filler_block));
        catching_up.wait_for_output("catching up");
        drop((catching_up, delay));

        let indexing = index_build_block.wait_until_hit(run(migrate));
        drop((indexing, index_build_block));

        let mut following = run(migrate);
        following.wait_for_output("in sync:");
        run_ddl_and_writes(&source, "followed");
        drop(following);
        let mut following = run(migrate).wait_until_ready();
        step_down(&source);
        following.wait_for_output("in sync:");
        following
    });
    output += &run(status).assert_exit(0, "\"running\":true");
    output += &run(finish).assert_exit(0, "It was verified");
    output += &running.assert_success();

    assert_servers_equal(&source, &target);
    assert!(!list_databases(&target).contains(&"oplog_spool".into()));
    output += &run("oplog-spool compare").assert_success();
    let version = find_documents(&target, "admin.system.version");
    assert!(
        version
            .iter()
            .any(|value| value.get_str("version").is_ok_and(|value| value == "8.0"))
    );
    assert!(!output.contains("hunter2"), "{output}");
    for file in fs::read_dir(temp_dir.path().join("move")).unwrap() {
        assert!(
            memchr::memmem::find(&fs::read(file.unwrap().path()).unwrap(), b"hunter2").is_none()
        );
    }
}
