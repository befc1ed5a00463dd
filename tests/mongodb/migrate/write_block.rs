//! `migrate --until now --block-writes`.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicI32};
use std::thread;
use std::time::Duration;

use oplog_spool::bson::doc;
use oplog_spool::migrate::{MigrateError, Migration};

use super::control::{assert_follows, prepare_migration};
use super::support::*;
use crate::process::{Process, wait_until};
use crate::server::{Server, TEST_COMMANDS, block_on, format_direct_uri};
use crate::wire_protocol::start_proxy;

const BLOCK_WRITES: &[&str] = &["--block-writes"];
/// The verification would find a dropped collection before the block is set.
const BLOCK_UNVERIFIED: &[&str] = &["--block-writes", "--no-verify"];

/// Returns whether the server acknowledged the insert, and panics unless a failure is the block's.
fn try_insert(server: &Server, id: i32) -> bool {
    let result = block_on(server.collection("events").insert_one(doc! { "_id": id }));
    result
        .inspect_err(|error| assert!(error.to_string().contains("writes blocked"), "{error}"))
        .is_ok()
}

fn is_blocked(server: &Server) -> bool {
    let status = server.run_admin_command(doc! { "serverStatus": 1 });
    status
        .get_document("repl")
        .unwrap()
        .get_i32("userWriteBlockMode")
        .unwrap()
        == 2
}

fn set_block(server: &Server, is_blocked: bool) {
    server.run_admin_command(doc! { "setUserWriteBlockMode": 1, "global": is_blocked });
}

/// Makes a cutover fail after it has blocked the writes.
fn drop_orders(target: &Server) {
    target.run_command("shop", doc! { "drop": "orders" });
}

#[test]
fn forgotten_writer_gets_an_error_and_loses_nothing() {
    for is_running in [true, false] {
        let (source, target, migration) = prepare_migration();
        let (acknowledged_count, rejected_count) = (AtomicI32::new(0), AtomicI32::new(0));
        let write = || {
            let is_acknowledged = try_insert(&source, acknowledged_count.load(Relaxed));
            let counter = if is_acknowledged {
                &acknowledged_count
            } else {
                &rejected_count
            };
            counter.fetch_add(1, Relaxed);
        };
        run_with_writer(write, || {
            let running = migration.start_and_sync(&[]);
            let _running = is_running.then_some(running);
            migration.spawn_cutover(BLOCK_WRITES).assert_success();
        });
        assert!(rejected_count.into_inner() > 0 && is_blocked(&source));
        assert_eq!(
            find_ids(&target, "shop.events").len(),
            acknowledged_count.into_inner() as usize
        );
        assert_servers_equal(&source, &target);
    }
}

#[test]
fn failed_cutover_lifts_only_its_own_block() {
    let (source, target, migration) = prepare_migration();
    migration.sync_and_stop(&[]);
    drop_orders(&target);
    migration
        .spawn_cutover(BLOCK_UNVERIFIED)
        .assert_failure("dropped or replaced");
    assert_eq!(
        source.get_counter("metrics.commands.setUserWriteBlockMode.total"),
        2
    );
    assert!(try_insert(&source, 1));

    set_block(&source, true);
    migration
        .spawn_cutover(BLOCK_UNVERIFIED)
        .assert_failure("already blocks writes");
    assert!(!try_insert(&source, 2));
    set_block(&source, false);

    let running = migration.start_and_sync(&["--no-verify"]);
    drop_orders(&target);
    migration
        .spawn_cutover(BLOCK_UNVERIFIED)
        .assert_failure("dropped or replaced");
    assert!(try_insert(&source, 2));
    wait_until(|| find_ids(&target, "shop.orders").len() == 100);
    // The previous request's option does not carry over.
    assert_finishes_equal(&migration, &source, &target);
    assert!(!is_blocked(&source));
    running.assert_success();
}

/// A proxy to the target that drops a cutover's `listCollections` once it has begun to block writes.
struct StallProxy {
    is_enabled: Arc<AtomicBool>,
    is_hit: Arc<AtomicBool>,
}

impl StallProxy {
    fn start(migration: &mut TestMigration, target: &Server) -> StallProxy {
        let (is_enabled, is_hit) = (
            Arc::new(AtomicBool::new(true)),
            Arc::<AtomicBool>::default(),
        );
        let proxy = StallProxy {
            is_enabled: is_enabled.clone(),
            is_hit: is_hit.clone(),
        };
        let marker = migration.dir.join("migration.block");
        let should_forward = move || {
            let is_dropped = is_enabled.load(Relaxed) && marker.exists();
            is_hit.fetch_or(is_dropped, Relaxed);
            !is_dropped
        };
        migration.target = format_direct_uri(start_proxy(
            target.address(),
            "listCollections",
            should_forward,
        ));
        proxy
    }

    fn wait_for_stall(&self) {
        wait_until(|| self.is_hit.swap(false, Relaxed));
    }

    fn spawn_stalled_cutover(&self, migration: &TestMigration, source: &Server) -> Process {
        let cutover = migration.spawn_cutover(BLOCK_WRITES);
        self.wait_for_stall();
        assert!(is_blocked(source));
        cutover
    }

    fn disable(&self) {
        self.is_enabled.store(false, Relaxed);
    }
}

#[test]
fn block_is_lifted_when_the_requester_is_interrupted() {
    let (source, target, mut migration) = prepare_migration();
    let proxy = StallProxy::start(&mut migration, &target);
    let running = migration.start_and_sync(&[]);
    drop(proxy.spawn_stalled_cutover(&migration, &source));
    wait_until(|| !is_blocked(&source));
    assert_follows(&source, &target, "shop.later");

    let cutover = proxy.spawn_stalled_cutover(&migration, &source);
    cutover
        .send_signal("INT")
        .assert_failure("stopped before the migration was finished");
    assert!(!is_blocked(&source));
    assert_follows(&source, &target, "shop.latest");

    // The requester takes over from a migration that is stopped.
    let cutover = proxy.spawn_stalled_cutover(&migration, &source);
    proxy.disable();
    running.send_signal("INT").assert_exit(0, "stopped:");
    cutover.assert_success();
    assert!(is_blocked(&source));
    assert_servers_equal(&source, &target);
}

#[test]
fn block_of_a_killed_cutover_is_lifted_by_the_next_failure() {
    let (source, target, mut migration) = prepare_migration();
    let proxy = StallProxy::start(&mut migration, &target);
    migration.sync_and_stop(&[]);
    let cutover = proxy.spawn_stalled_cutover(&migration, &source);
    cutover.send_signal("INT").assert_failure("stopped before");
    assert!(!is_blocked(&source));
    drop(proxy.spawn_stalled_cutover(&migration, &source));
    assert!(is_blocked(&source));
    proxy.disable();
    drop_orders(&target);
    migration
        .spawn_cutover(BLOCK_UNVERIFIED)
        .assert_failure("dropped or replaced");
    assert!(!is_blocked(&source));
}

#[test]
fn open_transaction_commits_before_the_cutover_or_fails() {
    let (source, target, migration) = prepare_migration();
    let running = migration.start_and_sync(&[]);
    let mut session = block_on(source.client().start_session()).unwrap();
    block_on(session.start_transaction()).unwrap();
    block_on(
        source
            .collection("orders")
            .insert_one(doc! { "_id": -1 })
            .session(&mut session),
    )
    .unwrap();
    let cutover = migration.spawn_cutover(BLOCK_WRITES);
    wait_until(|| migration.dir.join("migration.block").exists());
    thread::sleep(Duration::from_millis(500));
    let is_committed = block_on(session.commit_transaction()).is_ok();
    cutover.assert_success();
    running.assert_success();
    assert_eq!(
        find_ids(&target, "shop.orders").len(),
        100 + usize::from(is_committed)
    );
    assert_servers_equal(&source, &target);
}

#[test]
fn repeated_cutover_blocks_only_a_source_without_later_writes() {
    let (source, target, migration) = prepare_migration();
    migration.sync_and_stop(&[]);
    assert_finishes_equal(&migration, &source, &target);
    migration.spawn_cutover(BLOCK_WRITES).assert_success();
    assert!(!try_insert(&source, 1));
    set_block(&source, false);
    assert!(try_insert(&source, 1));
    migration
        .spawn_cutover(BLOCK_WRITES)
        .assert_failure("later writes");
    assert!(!is_blocked(&source));
}

#[test]
fn block_that_cannot_be_lifted_is_reported() {
    let (source, target) = (
        Server::start_replica_set(TEST_COMMANDS),
        start_default_target(),
    );
    fill_collection(&source, "shop.orders", 1, 0);
    let mut paths = TestMigration::new(&source, &target);
    let proxy = StallProxy::start(&mut paths, &target);
    paths.sync_and_stop(&[]);
    let migration = Migration::new(&paths.dir, &paths.source, &paths.target);
    let migration = migration
        .block_writes(true)
        .finish_retry_time(Duration::from_millis(200));

    let (monitor, cutover) = (
        migration.monitor(),
        thread::spawn(move || migration.finish()),
    );
    proxy.wait_for_stall();
    let _outage = FailPoint::fail_commands(&source, &["setUserWriteBlockMode"], 91);
    monitor.stop();
    let error = cutover.join().unwrap().unwrap_err();
    assert!(
        matches!(error, MigrateError::WritesStillBlocked { .. }),
        "{error}"
    );
    assert!(error.to_string().contains("global: false") && is_blocked(&source));
}

#[test]
fn index_build_on_the_source_is_not_aborted() {
    let (source, target) = (
        Server::start_replica_set(TEST_COMMANDS),
        start_default_target(),
    );
    fill_collection(&source, "shop.orders", 10, 0);
    let migration = TestMigration::new(&source, &target);
    let running = migration.start_and_sync(&[]);
    thread::scope(|scope| {
        let block = FailPoint::block_index_builds(&source);
        scope.spawn(|| create_index(&source, "shop.orders", "n", doc! {}));
        wait_until(|| block.is_hit());
        migration
            .spawn_cutover(BLOCK_WRITES)
            .assert_failure("it is building the index");
        assert_eq!(
            source.get_counter("metrics.commands.setUserWriteBlockMode.total"),
            0
        );
    });
    migration.spawn_cutover(BLOCK_WRITES).assert_success();
    running.assert_success();
    assert_servers_equal(&source, &target);
}

#[test]
fn missing_privilege_is_reported_before_the_cutover() {
    let (mut source, target, mut migration) = prepare_migration();
    let cluster = doc! { "resource": { "cluster": true }, "actions": ["serverStatus", "useUUID"] };
    let version =
        doc! { "resource": { "db": "admin", "collection": "system.version" }, "actions": ["find"] };
    let views =
        doc! { "resource": { "db": "", "collection": "system.views" }, "actions": ["find"] };
    source.run_admin_command(doc! {
        "createRole": "reader",
        "privileges": [cluster, version, views],
        "roles": ["readAnyDatabase", { "role": "read", "db": "local" }, { "role": "read", "db": "config" }],
    });
    migration.source = source.require_user(migration.temp_dir.path(), &["reader"]);
    let running = migration.start_and_sync(&[]);
    let text = "needs the privilege setUserWriteBlockMode";
    migration
        .spawn_cutover(BLOCK_WRITES)
        .assert_permanent_failure(text);
    assert_follows(&source, &target, "shop.later");
    drop(running);
    migration
        .spawn_cutover(BLOCK_WRITES)
        .assert_permanent_failure(text);
    assert_finishes_equal(&migration, &source, &target);
}

#[test]
fn write_that_bypasses_the_block_fails_the_cutover() {
    let (mut source, mut target, mut migration) = prepare_migration();
    // The test's own client has the role `root`.
    migration.use_documented_roles(&mut source, &mut target);
    let _running = migration.start_and_sync(&[]);
    let mut id = 0;
    let write = || {
        id += 1;
        assert!(try_insert(&source, id));
    };
    run_with_writer(write, || {
        migration
            .spawn_cutover(BLOCK_WRITES)
            .assert_failure("it changed \"shop.events\"");
    });
    assert_eq!(
        source.get_counter("metrics.commands.setUserWriteBlockMode.total"),
        2
    );
    assert!(!is_blocked(&source));
}

#[test]
fn source_needs_version_6() {
    for (version, code, text) in [("5.0", 3, "6.0 or later"), ("6.0", 0, "finished:")] {
        let (source, target) = (Server::with_version(version, &[]), start_default_target());
        fill_collection(&source, "shop.orders", 1, 0);
        let migration = TestMigration::new(&source, &target);
        let _running = migration.start_and_sync(&[]);
        migration
            .spawn_cutover(BLOCK_WRITES)
            .assert_exit(code, text);
        assert_eq!(try_insert(&source, 1), code != 0);
    }
}
