//! A migration never merges with, or drops, a collection that it did not create.

use oplog_spool::bson::{Document, doc};

use super::support::*;
use crate::process::wait_until;
use crate::server::Server;

const NAME_CONFLICT_MESSAGE: &str = "the target has one of its own";

/// The options of each kind of collection, and the command that ends its creation.
fn list_kinds() -> [(Document, &'static str); 4] {
    [
        (doc! {}, "renameCollection"),
        (doc! { "capped": true, "size": 4096 }, "renameCollection"),
        (doc! { "timeseries": { "timeField": "at" } }, "collMod"),
        (doc! { "viewOn": "other", "pipeline": [] }, "collMod"),
    ]
}

fn create_shared_collection(server: &Server, database: &str, options: &Document) {
    let mut command = doc! { "create": "shared" };
    command.extend(options.clone());
    server.run_command(database, command);
    if !options.contains_key("viewOn") {
        insert_documents(
            server,
            &format!("{database}.shared"),
            build_measurements(0..3),
        );
    }
}

#[test]
fn foreign_collection_created_after_a_kill_is_preserved() {
    let (source, target) = (Server::start_replica_set(&[]), start_default_target());
    let mut case_count = 0;
    for (options, last_command) in list_kinds() {
        // Only a final rename leaves the name unused until the last step.
        let steps = [
            Some("create"),
            Some(last_command).filter(|step| *step == "renameCollection"),
        ];
        for (step, is_following) in steps
            .into_iter()
            .flatten()
            .flat_map(|step| [(step, false), (step, true)])
        {
            case_count += 1;
            let database = format!("db{case_count}");
            let (filter, migration) = (["--ns", &database], TestMigration::new(&source, &target));
            fill_collection(&source, &format!("{database}.other"), 1, 0);
            match is_following {
                true => _ = migration.sync_and_stop(&filter),
                false => {
                    let fail_point = FailPoint::fail_commands(&target, &["insert"], 91);
                    drop(fail_point.wait_until_hit(migration.start(&filter)));
                }
            }
            create_shared_collection(&source, &database, &options);
            let fail_point = FailPoint::fail_commands(&target, &[step], 91);
            drop((
                fail_point.wait_until_hit(migration.start(&filter)),
                fail_point,
            ));

            // The same options make a repeated `create` succeed.
            create_shared_collection(&target, &database, &options);
            let get_foreign = || {
                let mut contents = read_contents(&target, true);
                contents.retain(|name, _| {
                    name.starts_with(&format!("{database}.")) && name.ends_with("shared")
                });
                contents
            };
            let expected = get_foreign();
            migration
                .start(&filter)
                .assert_failure(NAME_CONFLICT_MESSAGE);
            assert_contents_equal(&expected, &get_foreign());

            target.run_command(&database, doc! { "drop": "shared" });
            migration.spawn_cutover(&filter).assert_success();
            migration.spawn_compare(&filter).assert_success();
        }
    }
}

#[test]
fn placeholder_is_completed_after_a_kill() {
    let (source, target) = (Server::start_replica_set(&[]), start_default_target());
    let migration = TestMigration::new(&source, &target);
    for (index, (options, last_command)) in list_kinds().into_iter().enumerate() {
        create_shared_collection(&source, &format!("db{index}"), &options);
        let fail_point = FailPoint::fail_commands(&target, &[last_command], 91);
        drop((fail_point.wait_until_hit(migration.start(&[])), fail_point));
        migration.sync_and_stop(&[]);
    }
    assert_finishes_equal(&migration, &source, &target);
}

#[test]
fn only_one_of_two_migrations_acquires_a_namespace() {
    let (sources, target) = (
        [(); 2].map(|()| Server::start_replica_set(&[])),
        start_default_target(),
    );
    for (index, (options, _)) in list_kinds().into_iter().enumerate() {
        let database = format!("db{index}");
        let filter = ["--ns", &database];
        sources
            .iter()
            .for_each(|source| create_shared_collection(source, &database, &options));
        let migrations = sources
            .each_ref()
            .map(|source| TestMigration::new(source, &target));
        // Both pass their checks before either creates anything.
        let fail_point = FailPoint::fail_commands(&target, &["create"], 91);
        let mut runs = migrations
            .each_ref()
            .map(|migration| migration.start(&filter).wait_until_ready());
        drop(fail_point);
        wait_until(|| runs.iter_mut().any(|run| run.has_exited()));
        let winner = usize::from(runs[0].has_exited());
        for (index, run) in runs.into_iter().enumerate() {
            if index != winner {
                run.assert_failure(NAME_CONFLICT_MESSAGE);
            }
        }
        migrations[winner].spawn_cutover(&filter).assert_success();
        migrations[winner].spawn_compare(&filter).assert_success();
    }
}

#[test]
fn repeated_drop_preserves_a_new_collection_with_the_same_name() {
    let (source, target) = (Server::start_replica_set(&[]), start_default_target());
    fill_collection(&source, "db.reused", 1, 0);
    let migration = TestMigration::new(&source, &target);
    let running = migration.start_and_sync(&[]);
    let delay = FailPoint::delay_commands(&target, &["drop"], 500);
    source.run_command("db", doc! { "drop": "reused" });
    drop((delay.wait_until_hit(running), delay));
    wait_until(|| find_ids(&target, "db.reused").is_empty());
    fill_collection(&target, "db.reused", 3, 0);
    migration.spawn_cutover(&[]).assert_success();
    assert_eq!(find_ids(&target, "db.reused"), [0, 1, 2]);
}
