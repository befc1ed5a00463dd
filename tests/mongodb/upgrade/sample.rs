//! Freezes and restores a spool directory with its two servers. `tests/data/state-0.2.0/README.md`
//! describes the files.
//!
//! A migration identifies a deployment by the UUID of `admin.system.version`, a collection by its
//! UUID, and its resume point by the bytes of an oplog entry. A restore preserves all three, so the
//! stored state needs no edit.

use std::fs::{self, File};
use std::io::Write;
use std::iter;
use std::path::{Path, PathBuf};

use flate2::Compression;
use flate2::read::GzDecoder;
use flate2::write::GzEncoder;
use oplog_spool::bson::spec::BinarySubtype;
use oplog_spool::bson::{self, Binary, Document, Timestamp, doc};
use oplog_spool::inspect::Snapshot;
use serde::{Deserialize, Serialize};

use crate::migrate::support::{list_databases, read_cursor};
use crate::server::{Server, TEST_COMMANDS};

const STATE_DATABASE: &str = "oplog_spool";
const STATE_FILE: &str = "state.bson";
const MANIFEST_FILE: &str = "migration";
const SNAPSHOT_FILE: &str = "snapshot.bson.gz";

#[derive(Serialize, Deserialize)]
struct Sample {
    files: Vec<SpoolFile>,
    source: Vec<Collection>,
    target: Vec<Collection>,
    /// The source's oplog, from the spool's last entry.
    oplog: Vec<Document>,
}

#[derive(Serialize, Deserialize)]
struct SpoolFile {
    name: String,
    length: u64,
    /// Without the trailing zeros of preallocation.
    #[serde(with = "serde_bytes")]
    bytes: Vec<u8>,
}

#[derive(PartialEq, Serialize, Deserialize)]
struct Collection {
    database: String,
    name: String,
    uuid: Binary,
    options: Document,
    indexes: Vec<Document>,
    documents: Vec<Document>,
}

/// Like [`read_cursor`]. The samples have no duplicate keys, so decoding loses nothing.
fn read_documents(server: &Server, database: &str, command: Document) -> Vec<Document> {
    let documents = read_cursor(server, database, command).into_iter();
    documents.map(|raw| raw.try_into().unwrap()).collect()
}

/// Reads all user collections and `admin.system.version`. Views are documents of `system.views`.
fn dump_collections(server: &Server) -> Vec<Collection> {
    let mut collections = Vec::new();
    for database in iter::once("admin".into()).chain(list_databases(server)) {
        let mut filter = doc! { "type": "collection" };
        if database == "admin" {
            filter.insert("name", "system.version");
        }
        let list = doc! { "listCollections": 1, "filter": filter };
        for info in read_cursor(server, &database, list) {
            let name = info.get_str("name").unwrap();
            let uuid = info.get_document("info").unwrap().get_binary("uuid");
            collections.push(Collection {
                database: database.clone(),
                name: name.into(),
                uuid: Binary {
                    subtype: BinarySubtype::Uuid,
                    bytes: uuid.unwrap().bytes.into(),
                },
                options: info.get_document("options").unwrap().try_into().unwrap(),
                indexes: read_documents(server, &database, doc! { "listIndexes": name }),
                documents: read_documents(server, &database, doc! { "find": name }),
            });
        }
    }
    collections
}

/// Writes a sample of `spool_directory` and the idle servers to `output_directory`.
pub fn freeze_sample(
    output_directory: &Path,
    spool_directory: &Path,
    source: &Server,
    target: &Server,
) {
    fs::create_dir_all(output_directory).unwrap();
    let last_ts = Snapshot::open(spool_directory)
        .unwrap()
        .summary()
        .last_write_ts;
    let find = doc! { "find": "oplog.rs", "filter": { "ts": { "$gte": last_ts.unwrap() } } };
    let mut sample = Sample {
        files: Vec::new(),
        source: dump_collections(source),
        target: dump_collections(target),
        oplog: read_documents(source, "local", find),
    };
    for entry in fs::read_dir(spool_directory).unwrap().map(Result::unwrap) {
        let name = entry.file_name().into_string().unwrap();
        let mut bytes = fs::read(entry.path()).unwrap();
        if name == MANIFEST_FILE {
            fs::write(output_directory.join(name), bytes).unwrap();
            continue;
        }
        let length = bytes.len() as u64;
        bytes.truncate(
            bytes
                .iter()
                .rposition(|&byte| byte != 0)
                .map_or(0, |index| index + 1),
        );
        sample.files.push(SpoolFile {
            name,
            length,
            bytes,
        });
    }
    if let Some(state) = find_state_collection(&mut sample) {
        let documents = read_cursor(target, STATE_DATABASE, doc! { "find": &state.name });
        let bytes = Vec::from_iter(documents.into_iter().flat_map(|raw| raw.into_bytes()));
        fs::write(output_directory.join(STATE_FILE), bytes).unwrap();
        state.documents.clear();
    }
    let file = File::create(output_directory.join(SNAPSHOT_FILE)).unwrap();
    let mut encoder = GzEncoder::new(file, Compression::best());
    encoder
        .write_all(&bson::serialize_to_vec(&sample).unwrap())
        .unwrap();
    encoder.finish().unwrap();
}

fn find_state_collection(sample: &mut Sample) -> Option<&mut Collection> {
    let mut collections = sample.target.iter_mut();
    collections.find(|collection| collection.database == STATE_DATABASE)
}

fn get_sample_path(name: &str, file: &str) -> PathBuf {
    PathBuf::from_iter([
        env!("CARGO_MANIFEST_DIR"),
        "tests/data/state-0.2.0",
        name,
        file,
    ])
}

fn load_sample(name: &str) -> Sample {
    let file = File::open(get_sample_path(name, SNAPSHOT_FILE)).unwrap();
    let mut sample = bson::deserialize_from_reader(GzDecoder::new(file)).unwrap();
    if let Some(state) = find_state_collection(&mut sample) {
        let bytes = fs::read(get_sample_path(name, STATE_FILE)).unwrap();
        let mut remaining = &bytes[..];
        while !remaining.is_empty() {
            state
                .documents
                .push(Document::from_reader(&mut remaining).unwrap());
        }
    }
    sample
}

pub fn restore_directory(name: &str, directory: &Path) {
    fs::create_dir_all(directory).unwrap();
    for file in load_sample(name).files {
        let mut output = File::create(directory.join(file.name)).unwrap();
        output.write_all(&file.bytes).unwrap();
        output.set_len(file.length).unwrap();
    }
    let manifest = get_sample_path(name, MANIFEST_FILE);
    if manifest.exists() {
        fs::copy(manifest, directory.join(MANIFEST_FILE)).unwrap();
    }
}

/// Returns the source and the target of the sample `name`.
pub fn restore_servers(name: &str) -> (Server, Server) {
    let sample = load_sample(name);
    let ts = Timestamp {
        time: 1,
        increment: 1,
    };
    let noop = doc! { "op": "n", "ns": "", "o": {}, "ts": ts, "t": 1_i64, "v": 2_i64, "wall": bson::DateTime::now() };
    (
        restore_server(&sample.source, &sample.oplog),
        restore_server(&sample.target, &[noop]),
    )
}

/// Only a standalone server accepts writes to its oplog, so it becomes a replica set afterwards.
fn restore_server(collections: &[Collection], oplog: &[Document]) -> Server {
    let mut server = Server::start_standalone(TEST_COMMANDS);
    for collection in collections {
        restore_collection(&server, collection);
    }
    let members = [doc! { "_id": 0, "host": server.address() }];
    let config =
        doc! { "_id": "rs0", "version": 1, "protocolVersion": 1, "members": members.to_vec() };
    server.run_command(
        "local",
        doc! { "insert": "system.replset", "documents": [config] },
    );
    server.run_command(
        "local",
        doc! { "create": "oplog.rs", "capped": true, "size": 1 << 30 },
    );
    for entry in oplog {
        // Unlike `insert`, this test command adds no `_id`.
        server.run_command("local", doc! { "godinsert": "oplog.rs", "obj": entry });
    }
    server.shut_down();
    server.restart_with(&["--replSet", "rs0"]);
    let restored = dump_collections(&server);
    assert_eq!(restored.len(), collections.len());
    for collection in collections {
        assert!(
            restored.contains(collection),
            "{}.{} differs from the sample",
            collection.database,
            collection.name
        );
    }
    server
}

fn restore_collection(server: &Server, collection: &Collection) {
    let Collection {
        database,
        name,
        uuid,
        ..
    } = collection;
    let command_namespace = format!("{database}.$cmd");
    // `admin.system.version` already exists, so it is restored under another name and renamed.
    let is_replacement = database == "admin";
    let initial_name = if is_replacement { "restored" } else { name };
    let namespace = format!("{database}.{initial_name}");
    let mut create = doc! { "create": initial_name };
    create.extend(collection.options.clone());
    let is_id_index = |index: &&Document| index.get_str("name").unwrap() == "_id_";
    let (id_indexes, indexes): (Vec<_>, Vec<_>) = collection.indexes.iter().partition(is_id_index);
    if let Some(&id_index) = id_indexes.first() {
        create.insert("idIndex", id_index);
    }
    let mut operations =
        vec![doc! { "op": "c", "ns": &command_namespace, "ui": uuid.clone(), "o": create }];
    for document in &collection.documents {
        operations.push(doc! { "op": "i", "ns": &namespace, "o": document });
    }
    if is_replacement {
        let rename = doc! { "renameCollection": namespace, "to": format!("{database}.{name}"), "dropTarget": true };
        operations.push(doc! { "op": "c", "ns": command_namespace, "o": rename });
    }
    server.run_admin_command(doc! { "applyOps": operations });

    if !indexes.is_empty() {
        server.run_command(database, doc! { "createIndexes": name, "indexes": indexes });
    }
}
