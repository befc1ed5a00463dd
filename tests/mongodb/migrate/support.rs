//! Helpers that run `migrate` and `compare`, and fail points that pause them.

use std::path::PathBuf;
use std::process::Command;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;

use oplog_spool::bson::{DateTime, Document, doc};
use tempfile::TempDir;

use crate::process::{BINARY, Process, wait_until};
pub use crate::replay::support::{
    TARGET_ROLES, assert_contents_equal, assert_servers_equal, find_documents, find_ids,
    get_expiry, list_indexes, read_contents, read_cursor,
};
use crate::server::{Server, TEST_COMMANDS, block_on};

/// One migration's directory and URIs, and the binary that runs it.
pub struct TestMigration {
    pub binary: PathBuf,
    pub temp_dir: TempDir,
    pub dir: PathBuf,
    pub source: String,
    pub target: String,
    pub shard_credentials: Option<String>,
}

impl TestMigration {
    pub fn new(source: &Server, target: &Server) -> TestMigration {
        let temp_dir = tempfile::tempdir().unwrap();
        TestMigration {
            binary: BINARY.into(),
            dir: temp_dir.path().join("move"),
            temp_dir,
            source: source.uri(),
            target: target.uri(),
            shard_credentials: None,
        }
    }

    /// Makes both servers require a user, and connects with the roles of `docs/migration.md`.
    pub fn use_documented_roles(&mut self, source: &mut Server, target: &mut Server) {
        self.source = source.require_user(self.temp_dir.path(), &["backup"]);
        self.target = target.require_user(self.temp_dir.path(), TARGET_ROLES);
    }

    fn spawn(&self, command: &mut Command) -> Process {
        command.envs(
            self.shard_credentials
                .iter()
                .map(|it| ("MONGODB_SHARD_CREDENTIALS", it)),
        );
        Process::spawn(
            command
                .env("MONGODB_URI", &self.source)
                .env("MONGODB_TARGET_URI", &self.target),
        )
    }

    pub fn start(&self, options: &[&str]) -> Process {
        self.spawn(
            Command::new(&self.binary)
                .arg("migrate")
                .arg(&self.dir)
                .args(options),
        )
    }

    pub fn start_and_sync(&self, options: &[&str]) -> Process {
        let mut running = self.start(options);
        running.wait_for_output("in sync:");
        running
    }

    /// Runs until it is in sync, stops it with SIGINT, and returns its output.
    #[track_caller]
    pub fn sync_and_stop(&self, options: &[&str]) -> String {
        self.start_and_sync(options)
            .send_signal("INT")
            .assert_success()
    }

    pub fn spawn_cutover(&self, options: &[&str]) -> Process {
        self.start(&[options, &["--until", "now"]].concat())
    }

    pub fn spawn_compare(&self, options: &[&str]) -> Process {
        self.spawn(Command::new(BINARY).arg("compare").args(options))
    }
}

/// An empty replica set with fail points enabled.
pub fn start_default_target() -> Server {
    start_target("8.0", &[])
}

pub fn start_target(version: &str, options: &[&str]) -> Server {
    let target = Server::with_version(version, &[TEST_COMMANDS, options].concat());
    target.run_command("shop", doc! { "dropDatabase": 1 });
    target
}

/// An enabled fail point, which is disabled on drop.
pub struct FailPoint<'a> {
    server: &'a Server,
    point: &'static str,
    initial_hit_count: i64,
}

impl<'a> FailPoint<'a> {
    pub fn enable(server: &'a Server, point: &'static str, data: Document) -> FailPoint<'a> {
        let reply = server.run_admin_command(
            doc! { "configureFailPoint": point, "mode": "alwaysOn", "data": data },
        );
        let count = reply
            .get_i64("count")
            .or(reply.get_i32("count").map(i64::from));
        FailPoint {
            server,
            point,
            initial_hit_count: count.unwrap(),
        }
    }

    /// Blocks inserts into `ns`, or into all collections if it is `None`.
    pub fn block_inserts(server: &'a Server, ns: Option<&str>) -> FailPoint<'a> {
        FailPoint::enable(
            server,
            "hangDuringBatchInsert",
            ns.map_or(doc! {}, |ns| doc! { "nss": ns }),
        )
    }

    pub fn block_index_builds(server: &'a Server) -> FailPoint<'a> {
        FailPoint::enable(server, "hangAfterStartingIndexBuild", doc! {})
    }

    /// Delays each of `commands` by `millis`.
    pub fn delay_commands(server: &'a Server, commands: &[&str], millis: i32) -> FailPoint<'a> {
        let data = doc! { "failCommands": commands, "blockConnection": true, "blockTimeMS": millis, "appName": "oplog-spool" };
        FailPoint::enable(server, "failCommand", data)
    }

    /// Fails each of `commands` with the error `code`.
    pub fn fail_commands(server: &'a Server, commands: &[&str], code: i32) -> FailPoint<'a> {
        let data = doc! { "failCommands": commands, "errorCode": code, "appName": "oplog-spool" };
        FailPoint::enable(server, "failCommand", data)
    }

    pub fn is_hit(&self) -> bool {
        let wait = doc! { "waitForFailPoint": self.point, "timesEntered": self.initial_hit_count + 1, "maxTimeMS": 100 };
        self.server.try_admin_command(wait).is_ok()
    }

    /// Waits until the fail point is hit, and asserts that `process` is still running.
    #[track_caller]
    pub fn wait_until_hit(&self, mut process: Process) -> Process {
        wait_until(|| {
            assert!(!process.has_exited(), "{}", process.read_output());
            self.is_hit()
        });
        process
    }
}

impl Drop for FailPoint<'_> {
    fn drop(&mut self) {
        drop(
            self.server
                .try_admin_command(doc! { "configureFailPoint": self.point, "mode": "off" }),
        );
    }
}

/// Calls `write` in a loop on another thread until `action` returns.
pub fn run_with_writer<T>(mut write: impl FnMut() + Send, action: impl FnOnce() -> T) -> T {
    struct StopGuard<'a>(&'a AtomicBool);
    impl Drop for StopGuard<'_> {
        fn drop(&mut self) {
            self.0.store(true, Relaxed);
        }
    }
    let should_stop = AtomicBool::new(false);
    thread::scope(|scope| {
        scope.spawn(|| {
            while !should_stop.load(Relaxed) {
                write();
            }
        });
        let _guard = StopGuard(&should_stop);
        action()
    })
}

/// Runs `command`, and ignores any error.
pub fn try_command(server: &Server, database: &str, command: Document) {
    drop(block_on(
        server.client().database(database).run_command(command),
    ));
}

pub fn insert_documents(server: &Server, ns: &str, documents: impl IntoIterator<Item = Document>) {
    let (database, collection) = ns.split_once('.').unwrap();
    let collection = server.client().database(database).collection(collection);
    block_on(
        collection
            .insert_many(documents)
            .bypass_document_validation(true),
    )
    .unwrap();
}

/// Documents with the `_id`s from 0, of about `len` bytes each.
pub fn fill_collection(server: &Server, ns: &str, count: i32, len: usize) {
    insert_documents(
        server,
        ns,
        (0..count).map(|id| doc! { "_id": id, "n": id, "text": "x".repeat(len) }),
    );
}

pub fn update_documents(server: &Server, ns: &str, query: Document, change: Document) {
    let (database, collection) = ns.split_once('.').unwrap();
    let update = doc! { "q": query, "u": change, "multi": true };
    server.run_command(
        database,
        doc! { "update": collection, "updates": [update], "bypassDocumentValidation": true },
    );
}

pub fn create_index(server: &Server, ns: &str, field: &str, options: Document) {
    let (database, collection) = ns.split_once('.').unwrap();
    let mut index = doc! { "key": { field: 1 }, "name": field };
    index.extend(options);
    server.run_command(
        database,
        doc! { "createIndexes": collection, "indexes": [index] },
    );
}

pub fn rename_collection(server: &Server, from: &str, to: &str) {
    server.run_admin_command(doc! { "renameCollection": from, "to": to, "dropTarget": true });
}

/// Measurements that no TTL expires.
pub fn build_measurements(seconds: std::ops::Range<i64>) -> Vec<Document> {
    let at = |second: i64| DateTime::from_millis(4_000_000_000_000 + second * 1000);
    seconds
        .map(|second| doc! { "at": at(second), "m": second % 3, "v": second })
        .collect()
}

pub fn list_databases(server: &Server) -> Vec<String> {
    let mut names = block_on(server.client().list_database_names()).unwrap();
    names.retain(|name| !["admin", "config", "local"].contains(&name.as_str()));
    names
}

/// The number of attempted inserts, including duplicates.
pub fn get_insert_count(server: &Server) -> i64 {
    server.get_counter("opcounters.insert")
}

/// Runs the cutover, and asserts equality with both the oracle and `compare`.
#[track_caller]
pub fn assert_finishes_equal(migration: &TestMigration, source: &Server, target: &Server) {
    migration.spawn_cutover(&[]).assert_success();
    assert_servers_equal(source, target);
    assert!(!list_databases(target).contains(&"oplog_spool".into()));
    migration.spawn_compare(&[]).assert_success();
}

/// Checks that `--check` and a run both exit with `code`, print `text` and write nothing.
#[track_caller]
pub fn assert_preflight_exit(migration: &TestMigration, options: &[&str], code: i32, text: &str) {
    migration
        .start(&[options, &["--check"]].concat())
        .assert_exit(code, text);
    migration.start(options).assert_exit(code, text);
    assert!(!migration.dir.exists());
}

#[track_caller]
pub fn assert_preflight_failure(migration: &TestMigration, options: &[&str], text: &str) {
    assert_preflight_exit(migration, options, 1, text);
}

/// Waits until the TTL monitor has completed a full pass.
pub fn wait_for_ttl_pass(server: &Server) {
    let count_passes = || server.get_counter("metrics.ttl.passes");
    let pass_count = count_passes();
    wait_until(|| count_passes() > pass_count + 1);
}
