//! A migration with authentication, through kills and every change of the source's topology.

use oplog_spool::bson::doc;

use super::assert_deployments_equal;
use super::bank::*;
use crate::cluster::{ClusterOptions, TestCluster, create_user, format_user_uri};
use crate::migrate::control::read_status;
use crate::migrate::support::*;
use crate::process::{Process, wait_until};
use crate::server::{Server, block_on};

/// Waits until the target has a write that the source takes now.
#[track_caller]
fn wait_until_replicated(running: &mut Process, router: &Server, target: &Server, id: &str) {
    println!("{id}");
    let upsert = doc! { "q": { "_id": id }, "u": {}, "upsert": true };
    let command = doc! { "update": "markers", "updates": [upsert] };
    wait_until(|| {
        let reply = block_on(
            router
                .client()
                .database("bank")
                .run_command(command.clone()),
        );
        reply.is_ok_and(|it| !it.contains_key("writeErrors"))
    });
    wait_until(|| {
        assert!(!running.has_exited(), "{}", running.read_output());
        find_documents(target, "bank.markers").contains(&doc! { "_id": id })
    });
}

fn kill_in_each_state(migration: &TestMigration, router: &Server, target: &Server) {
    drop(migration.start(&[]).wait_until_ready());
    for stage in ["copy", "catch up", "build indexes", "verify"] {
        println!("{stage}");
        let fail_point = match stage {
            "copy" => FailPoint::block_inserts(target, Some("bank.padding")),
            // Only the replay deletes.
            "catch up" => FailPoint::delay_commands(target, &["delete"], 300),
            "build indexes" => FailPoint::block_index_builds(target),
            _ => FailPoint::delay_commands(target, &["listIndexes"], 300),
        };
        let mut running = migration.start(&[]);
        match stage {
            "catch up" => _ = running.wait_for_output(": catching up"),
            "verify" => _ = running.wait_for_output(": verifying"),
            _ => running = fail_point.wait_until_hit(running),
        }
        drop((running, fail_point));
        try_command(
            router,
            "bank",
            doc! { "insert": "padding", "documents": [{ "_id": stage }] },
        );
    }
}

#[test]
fn migration_is_exact_through_chunk_moves_kills_and_topology_changes() {
    let cluster = TestCluster::start(ClusterOptions {
        has_auth: true,
        has_secondaries: true,
        ..ClusterOptions::default()
    });
    let (router, target) = (&cluster.router, &start_default_target());
    create_accounts(&cluster);
    fill_collection(router, "bank.padding", 200, 100);
    create_index(
        router,
        "bank.padding",
        "at",
        doc! { "expireAfterSeconds": 3600 },
    );
    router.run_command(
        "bank",
        doc! { "create": "rich", "viewOn": "accounts", "pipeline": [] },
    );
    let mut migration = TestMigration::new(router, target);
    migration.source = format_user_uri(router, "mover");

    create_user(router, "mover", &["backup"]);
    create_user(&cluster.shards[1][0], "mover", &["readAnyDatabase"]);
    let output = migration
        .start(&["--check"])
        .assert_exit(3, "create the user \"mover\" with the role backup");
    assert!(
        output.contains("the shard \"a\"") && output.contains("the shard \"b\""),
        "{output}"
    );
    for shard in &cluster.shards {
        create_user(&shard[0], "local", &["backup"]);
    }
    migration.shard_credentials = Some("local:secret".into());

    let spare = cluster.start_spare_shard("c");
    let mut running = run_with_transfers(router, || {
        let mut running = run_with_chunk_moves(router, &["a", "b"], || {
            kill_in_each_state(&migration, router, target);
            migration.start_and_sync(&[])
        });
        run_with_reader(target, || {
            let wait =
                |running: &mut Process, id| wait_until_replicated(running, router, target, id);
            running = run_with_chunk_moves(router, &["a", "b", "c"], || {
                cluster.add_shard("c", &spare);
                assert!(
                    running
                        .wait_for_output("retrying: ")
                        .contains("the shard \"c\"")
                );
                create_user(&spare[0], "local", &["backup"]);
                cluster
                    .retry_command(doc! { "moveChunk": ACCOUNTS, "find": { "k": 0 }, "to": "c" });
                wait(&mut running, "addShard");
                cluster.shards[0][1].step_up();
                wait(&mut running, "a shard's failover");
                cluster.config[1].step_up();
                wait(&mut running, "the config server's failover");
                drop(running);
                cluster.move_primary("bank", "b");
                let mut running = migration.start(&[]);
                wait(&mut running, "movePrimary");
                running
            });
            cluster.remove_shard("c");
            running.wait_for_output("the removed shard \"c\" has been read to its end");
            drop(spare);
            wait(&mut running, "removeShard");
            cluster.reshard_collection(
                ACCOUNTS,
                doc! { "key": { "k": 1, "_id": 1 }, "numInitialChunks": 2 },
            );
            wait(&mut running, "resharding");
            drop(running);
            let wrong_password = ["--shard-credentials", "local:hunter2"];
            assert!(
                !migration
                    .start(&wrong_password)
                    .assert_exit(3, "the shard")
                    .contains("hunter2")
            );
            migration.start_and_sync(&[])
        })
    });
    assert!(["a", "b"].contains(&read_status(&migration)["slowest_shard"].as_str().unwrap()));
    assert!(!running.has_exited());

    let delay = FailPoint::delay_commands(target, &["listDatabases"], 1000);
    let cutover = delay.wait_until_hit(migration.spawn_cutover(&["--block-writes"]));
    drop((running, cutover, delay));
    let output = migration
        .spawn_cutover(&["--block-writes"])
        .assert_exit(0, "It was verified");
    assert!(!output.contains("copied again"), "{output}");
    assert_deployments_equal(router, target);
    migration.spawn_cutover(&[]).assert_success();
    router.run_admin_command(doc! { "setUserWriteBlockMode": 1, "global": false });
    fill_collection(router, "bank.late", 1, 0);
    migration
        .spawn_cutover(&[])
        .assert_failure("later writes to \"bank.late\"");
}
