//! `--rename`, in `migrate`, `replay` and `compare`.

use oplog_spool::bson::{RawDocumentBuf, doc};

use super::random::{drop_databases, migrate_under_load, read_seeds};
use super::support::*;
use crate::oracle::ServerContents;
use crate::process::wait_until;
use crate::replay::support::TestSpool;
use crate::replay::workload::Workload;
use crate::server::{Server, block_on};

/// Gives each name of `contents` and each `viewOn` its result from `rename`. Pipelines are left alone.
pub fn rename_contents(
    contents: ServerContents,
    rename: impl Fn(&str) -> String,
) -> ServerContents {
    let mut renamed = ServerContents::new();
    for (name, mut properties) in contents
        .into_iter()
        .filter(|it| !it.0.ends_with("system.views"))
    {
        if let Some(view_on) = properties.get_mut("viewOn") {
            let database = name.split_once('.').unwrap().0;
            let reference = rename(&format!(
                "{database}.{}",
                view_on.split('"').nth(1).unwrap()
            ));
            *view_on = reference.split_once('.').unwrap().1.into();
        }
        let mut new_name = rename(&name.replace("system.buckets.", ""));
        if name.contains("system.buckets.") {
            new_name = new_name.replacen('.', ".system.buckets.", 1);
        }
        renamed.insert(new_name, properties);
    }
    renamed
}

#[track_caller]
pub fn assert_renamed(source: &Server, target: &Server, rename: impl Fn(&str) -> String) {
    let [source, target] = [source, target].map(|it| read_contents(it, false));
    assert_contents_equal(
        &rename_contents(source, rename),
        &rename_contents(target, str::to_owned),
    );
}

#[test]
fn random_workload_is_replicated_under_other_names() {
    let (source, target) = (Server::start_replica_set(&[]), start_default_target());
    let rules = [
        "east=west",
        "west=east",
        "east.a=west.z",
        "shop.accounts=bank.ledger",
        "shop.seats=bank.seats",
    ];
    let rename = |name: &str| match name.split_once('.').unwrap() {
        ("east", "a") => "west.z".into(),
        ("east", collection) => format!("west.{collection}"),
        ("west", collection) => format!("east.{collection}"),
        ("shop", "accounts") => "bank.ledger".into(),
        ("shop", "seats") => "bank.seats".into(),
        _ => name.to_owned(),
    };
    for seed in read_seeds(1..2) {
        drop_databases([&source, &target]);
        let mut transactions = Workload::start(&source, seed);
        let migration = TestMigration::new(&source, &target);
        let options = rules.map(|it| ["--rename", it]).concat();
        // A new migration needs every renamed name to exist.
        for ns in ["east.a", "west.a", "shop.seats"] {
            fill_collection(&source, ns, 1, 0);
        }
        let block = FailPoint::block_inserts(&target, None);
        drop((block.wait_until_hit(migration.start(&options)), block));
        migrate_under_load(&migration, [&source, &target], seed, &options, || {
            transactions.step()
        });
        assert_renamed(&source, &target, rename);
    }
}

const RULES: &[&str] = &[
    "--rename",
    "shop=store",
    "--rename",
    "shop.orders=store.sales",
    "--rename",
    "shop.series=archive.old",
    "--rename",
    "shop.top=archive.top",
];

fn create_views(source: &Server, suffix: &str) {
    let lookup = doc! { "$lookup": { "from": "orders", "as": "all", "pipeline": [{ "$unionWith": "orders" }] } };
    let union = doc! { "$unionWith": { "coll": "orders", "pipeline": [{ "$match": { "n": 2 } }] } };
    let pipeline = [lookup, union, doc! { "$sort": { "_id": 1, "all": 1 } }];
    source.run_command(
        "shop",
        doc! { "create": format!("view{suffix}"), "viewOn": "orders", "pipeline": &pipeline[..] },
    );
}

fn change_shop(source: &Server, suffix: &str) {
    create_views(source, suffix);
    source.run_command(
        "shop",
        doc! { "aggregate": "orders", "pipeline": [{ "$out": "top" }], "cursor": {} },
    );
    insert_documents(source, "shop.series", build_measurements(0..10));
    block_on(async {
        let mut session = source.client().start_session().await.unwrap();
        session.start_transaction().await.unwrap();
        for name in ["orders", "top"] {
            let document = doc! { "_id": suffix };
            source
                .collection(name)
                .insert_one(document)
                .session(&mut session)
                .await
                .unwrap();
        }
        session.commit_transaction().await.unwrap();
    });
}

fn create_shop() -> Server {
    let source = Server::start_replica_set(&[]);
    fill_collection(&source, "shop.orders", 3, 0);
    source.run_command(
        "shop",
        doc! { "create": "series", "timeseries": { "timeField": "at", "metaField": "m" } },
    );
    change_shop(&source, "1");
    source
}

/// It compares views by their results, which shows that their pipelines read the right collections.
#[track_caller]
fn assert_shop_is_renamed(source: &Server, target: &Server) {
    let read = |server, ns: &str| -> Vec<RawDocumentBuf> {
        let (database, collection) = ns.split_once('.').unwrap();
        read_cursor(
            server,
            database,
            doc! { "find": collection, "sort": { "_id": 1 } },
        )
    };
    for (from, to) in [
        ("orders", "store.sales"),
        ("notes", "store.notes"),
        ("top", "archive.top"),
        ("series", "archive.old"),
        ("view1", "store.view1"),
        ("view2", "store.view2"),
    ] {
        let expected = read(source, &format!("shop.{from}"));
        assert!(!expected.is_empty());
        assert_eq!(read(target, to), expected, "{to}");
    }
}

#[test]
fn replay_and_migrate_follow_views_time_series_and_drops() {
    let (source, target) = (create_shop(), start_default_target());
    let migration = TestMigration::new(&source, &target);
    let mut running = migration.start_and_sync(RULES);
    change_shop(&source, "2");
    wait_until(|| find_documents(&target, "archive.top").len() == 5);
    // The buckets of a time series are written after the target's transaction has committed.
    wait_until(|| find_documents(&target, "archive.old").len() == 20);
    assert_shop_is_renamed(&source, &target);
    migration
        .start(&RULES[..2])
        .assert_failure("holds a migration with --rename");

    // The database `archive` has parts of two of the source's.
    fill_collection(&source, "archive.kept", 1, 0);
    source.run_command("archive", doc! { "create": "view", "viewOn": "kept" });
    let (spool, replayed) = (TestSpool::from_oplog(&source), start_default_target());
    spool
        .spawn_replay(&replayed, &["--rename", "shpo=store"])
        .assert_failure(r#""shpo" is renamed, but matches nothing"#);
    spool.spawn_replay(&replayed, RULES).assert_success();
    assert_shop_is_renamed(&source, &replayed);
    spool
        .spawn_replay(&replayed, &[])
        .assert_failure("it was reached with --rename");
    let comparison = TestMigration::new(&source, &replayed);
    comparison.spawn_compare(RULES).assert_success();
    update_documents(
        &replayed,
        "store.sales",
        doc! { "_id": 1 },
        doc! { "$set": { "n": 0 } },
    );
    comparison
        .spawn_compare(RULES)
        .assert_failure(r#""store.sales": documents whose values differ: 1 (1)"#);

    source.run_command("shop", doc! { "dropDatabase": 1 });
    spool.capture_all(&source);
    spool.spawn_replay(&replayed, RULES).assert_success();
    assert!(!running.has_exited(), "{}", running.read_output());
    migration
        .spawn_cutover(RULES)
        .assert_exit(0, "It was verified");
    for server in [&target, &replayed] {
        assert_renamed(&source, server, str::to_owned);
    }
}

#[test]
fn collisions_are_rejected_until_the_source_resolves_them() {
    let (source, target) = (create_shop(), start_default_target());
    let migration = TestMigration::new(&source, &target);
    migration
        .start(&["--rename", "a=c", "--rename", "b=c"])
        .assert_exit(2, r#""a" already gets that name"#);
    for (options, text) in [
        (
            &["--rename", "shop.orders=shop.notes"][..],
            r#"would both be "shop.notes""#,
        ),
        (
            &["--rename", "shop.orders=store.orders"],
            r#"the view "shop.view1" cannot be renamed"#,
        ),
        (
            &["--rename", "shpo=store"],
            r#"the source has no "shpo" to rename"#,
        ),
        (
            &["--rename", "shop=store", "--exclude-ns", "shop"],
            "leaves it out",
        ),
    ] {
        assert_preflight_failure(&migration, options, text);
    }

    let running = migration.start_and_sync(RULES);
    fill_collection(&source, "store.sales", 1, 0);
    running.assert_failure(r#""store.sales" and "shop.orders" would both be "store.sales""#);
    migration
        .spawn_compare(RULES)
        .assert_exit(4, "would both be");
    source.run_command("store", doc! { "dropDatabase": 1 });
    change_shop(&source, "2");
    migration
        .spawn_cutover(RULES)
        .assert_exit(0, "It was verified");
    assert_shop_is_renamed(&source, &target);
}

#[test]
fn one_deployment_is_both_sides_if_no_new_name_is_selected() {
    let server = create_shop();
    let migration = TestMigration::new(&server, &server);
    let overlapping = ["--ns", "shop", "--rename", "shop.notes=shop.copy"];
    for options in [RULES, &overlapping] {
        assert_preflight_failure(&migration, options, "the same deployment");
        migration
            .spawn_compare(options)
            .assert_exit(4, "the same deployment");
    }
    let spool = TestSpool::from_oplog(&server);
    spool
        .spawn_replay(&server, &overlapping)
        .assert_failure("the target is the source");
    spool
        .spawn_replay(
            &server,
            &["--ns", "shop.notes", "--rename", "shop.notes=shop.copy"],
        )
        .assert_success();
    assert_eq!(
        find_documents(&server, "shop.copy"),
        find_documents(&server, "shop.notes")
    );

    let options = &[RULES, &["--ns", "shop"]].concat();
    drop(migration.start_and_sync(options));
    change_shop(&server, "2");
    let running = migration.start_and_sync(options);
    migration
        .spawn_cutover(&[options, &["--block-writes"][..]].concat())
        .assert_permanent_failure("it is also the target");
    migration
        .spawn_cutover(options)
        .assert_exit(0, "It was verified");
    running.assert_success();
    assert_shop_is_renamed(&server, &server);
    migration.spawn_compare(options).assert_success();
}
