//! Test spools, oplog entry builders, and queries of a server's contents.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::Command;

use futures_lite::StreamExt;
use oplog_spool::Spool;
use oplog_spool::bson::{Document, RawDocumentBuf, Timestamp, doc};
use tempfile::TempDir;

pub use crate::oracle::{assert_contents_equal, assert_servers_equal, read_contents};
use crate::process::{Process, UNTIL_NOW_FROM_OLDEST};
use crate::server::{Server, block_on, format_timestamp};

/// The roles that the documentation requires on a target.
pub const TARGET_ROLES: &[&str] = &["readWriteAnyDatabase", "dbAdminAnyDatabase"];

/// A spool in a directory that is removed on drop.
pub struct TestSpool {
    pub temp_dir: TempDir,
    pub dir: PathBuf,
}

impl TestSpool {
    pub fn new() -> TestSpool {
        let temp_dir = tempfile::tempdir().unwrap();
        let dir = temp_dir.path().join("spool");
        TestSpool { temp_dir, dir }
    }

    /// Captures the entire oplog of `source`.
    pub fn from_oplog(source: &Server) -> TestSpool {
        let spool = TestSpool::new();
        spool.capture_all(source);
        spool
    }

    pub fn capture_all(&self, source: &Server) {
        Process::spawn_capture(&self.dir, &source.uri(), UNTIL_NOW_FROM_OLDEST).assert_success();
    }

    /// Captures the oplog from `start` to its newest entry.
    pub fn capture_from(&self, source: &Server, start: Timestamp) {
        let options = ["--from", &format_timestamp(start), "--until", "now"];
        Process::spawn_capture(&self.dir, &source.uri(), &options).assert_success();
    }

    pub fn from_file(file: &Path) -> TestSpool {
        let spool = TestSpool::new();
        let mut import = Command::new(crate::process::BINARY);
        Process::spawn(import.arg("import").arg(&spool.dir).arg(file)).assert_success();
        spool
    }

    /// Each entry gets the [`make_timestamp`] of its sequence number.
    pub fn from_entries(entries: impl IntoIterator<Item = Document>) -> TestSpool {
        let spool = TestSpool::new();
        spool.append(entries);
        spool
    }

    pub fn append(&self, entries: impl IntoIterator<Item = Document>) {
        let spool = Spool::open(&self.dir).unwrap();
        for mut entry in entries {
            entry.insert("ts", make_timestamp(spool.stats().write_seq + 1));
            spool.put(&entry.to_vec().unwrap()).unwrap();
        }
        spool.close().unwrap();
    }

    pub fn spawn_replay(&self, target: &Server, options: &[&str]) -> Process {
        Process::spawn_replay(&self.dir, &target.uri(), options)
    }
}

pub fn make_timestamp(seq: u64) -> Timestamp {
    let (time, increment) = (1_700_000_000, seq as u32);
    Timestamp { time, increment }
}

pub fn build_insert(ns: &str, document: Document) -> Document {
    doc! { "op": "i", "ns": ns, "o": document }
}

pub fn build_update(ns: &str, id: i32, diff: Document) -> Document {
    doc! { "op": "u", "ns": ns, "o": { "$v": 2, "diff": diff }, "o2": { "_id": id } }
}

pub fn build_command(database: &str, command: Document) -> Document {
    doc! { "op": "c", "ns": format!("{database}.$cmd"), "o": command }
}

/// A transaction entry of `session`, whose `prevOpTime` is the entry at `previous_seq`.
pub fn build_transaction_entry(
    session: i32,
    previous_seq: Option<u64>,
    body: Document,
) -> Document {
    let previous = previous_seq.map_or(
        Timestamp {
            time: 0,
            increment: 0,
        },
        make_timestamp,
    );
    let mut entry = build_command("admin", body);
    entry.extend(
        doc! { "lsid": { "id": session }, "txnNumber": 1i64, "prevOpTime": { "ts": previous } },
    );
    entry
}

/// The raw documents that a command's cursor returns.
pub fn read_cursor(server: &Server, database: &str, command: Document) -> Vec<RawDocumentBuf> {
    block_on(async {
        let cursor = server
            .client()
            .database(database)
            .run_cursor_command(command)
            .await;
        cursor
            .unwrap()
            .with_type()
            .map(Result::unwrap)
            .collect()
            .await
    })
}

/// A collection's documents, in the order of their `_id`s.
pub fn find_documents(server: &Server, ns: &str) -> Vec<Document> {
    let (database, collection) = ns.split_once('.').unwrap();
    let documents = read_cursor(
        server,
        database,
        doc! { "find": collection, "sort": { "_id": 1 } },
    );
    documents
        .into_iter()
        .map(|raw| raw.try_into().unwrap())
        .collect()
}

pub fn find_ids(server: &Server, ns: &str) -> Vec<i32> {
    find_documents(server, ns)
        .iter()
        .map(|document| document.get_i32("_id").unwrap())
        .collect()
}

pub fn list_indexes(
    server: &Server,
    database: &str,
    collection: &str,
) -> BTreeMap<String, Document> {
    let documents = read_cursor(server, database, doc! { "listIndexes": collection });
    let to_named_index =
        |raw: RawDocumentBuf| (raw.get_str("name").unwrap().into(), raw.try_into().unwrap());
    documents.into_iter().map(to_named_index).collect()
}

/// A replica set without the document that [`Server::start_replica_set`] starts with.
pub fn start_empty_target() -> Server {
    let target = Server::start_replica_set(&[]);
    target.run_command("shop", doc! { "dropDatabase": 1 });
    target
}

/// The `expireAfterSeconds` of the index `at`.
pub fn get_expiry(server: &Server, ns: &str) -> Option<i32> {
    let (database, collection) = ns.split_once('.').unwrap();
    let index = &list_indexes(server, database, collection)["at"];
    index.get_i32("expireAfterSeconds").ok()
}

/// Pipes `mongodump` of `source` into `mongorestore` with `restore_options`.
pub fn restore_dump(source: &Server, target: &Server, restore_options: &str) {
    let script = format!(
        "mongodump --quiet --uri $SOURCE --archive | mongorestore --quiet --uri $TARGET --archive {restore_options}"
    );
    let variables = [("SOURCE", &*source.uri()), ("TARGET", &*target.uri())];
    let working_directory = tempfile::tempdir().unwrap();
    Process::spawn_shell(&script, working_directory.path(), &variables).assert_success();
}
