//! The oracle: a target must equal the raw bytes of the source's documents and definitions.
//!
//! It uses only the driver and the `bson` crate's raw types, because `Document` drops duplicate keys.

use std::collections::BTreeMap;

use oplog_spool::bson::doc;
use oplog_spool::bson::raw::{RawBsonRef, RawDocument};

use crate::replay::support::read_cursor;
use crate::server::{Server, block_on};

/// Maps each namespace to a text description of each option, each index and the documents.
pub type ServerContents = BTreeMap<String, BTreeMap<String, String>>;

/// `collMod` and `create` store these in different integer types.
const INTEGER_OPTIONS: [&str; 3] = ["expireAfterSeconds", "max", "size"];

/// Reads all user databases. With `has_db_hash`, the server hashes the documents, which requires a
/// replica set and is comparable only within one server version.
pub fn read_contents(server: &Server, has_db_hash: bool) -> ServerContents {
    let mut contents = ServerContents::new();
    for database in block_on(server.client().list_database_names()).unwrap() {
        if ["admin", "config", "local", "oplog_spool"].contains(&database.as_str()) {
            continue;
        }
        let hashes = has_db_hash.then(|| server.run_command(&database, doc! { "dbHash": 1 }));
        for collection_info in read_cursor(server, &database, doc! { "listCollections": 1 }) {
            let name = collection_info.get_str("name").unwrap();
            let mut properties = describe_options(&collection_info);
            if collection_info.get_str("type").unwrap() == "collection" {
                for index in read_cursor(server, &database, doc! { "listIndexes": name }) {
                    let key = format!("index {}", index.get_str("name").unwrap());
                    properties.insert(key, format!("{:?}", describe_fields(&index)));
                }
                let documents = match &hashes {
                    Some(hashes) => format!(
                        "{:?}",
                        hashes.get_document("collections").unwrap().get(name)
                    ),
                    None => {
                        hash_documents(server, &database, name, properties.contains_key("capped"))
                    }
                };
                properties.insert("documents".into(), documents);
            }
            contents.insert(format!("{database}.{name}"), properties);
        }
    }
    contents
}

fn describe_options(collection_info: &RawDocument) -> BTreeMap<String, String> {
    let mut properties = describe_fields(collection_info.get_document("options").unwrap());
    // Each version derives these for buckets in its own way.
    if properties.contains_key("timeseries") {
        properties.remove("validator");
        properties.retain(|_, value| !value.contains("MayHaveMixedSchemaData"));
    }
    properties.remove("autoIndexId");
    properties.insert(
        "type".into(),
        collection_info.get_str("type").unwrap().into(),
    );
    properties
}

/// The order of top-level fields has no meaning in a definition, and servers do not keep it.
fn describe_fields(definition: &RawDocument) -> BTreeMap<String, String> {
    let mut properties = BTreeMap::new();
    for field in definition {
        let (key, value) = field.unwrap();
        let text = match value {
            RawBsonRef::Int32(number) if INTEGER_OPTIONS.contains(&key.as_str()) => {
                number.to_string()
            }
            RawBsonRef::Int64(number) if INTEGER_OPTIONS.contains(&key.as_str()) => {
                number.to_string()
            }
            RawBsonRef::Document(inner) => inner.as_bytes().escape_ascii().to_string(),
            RawBsonRef::Array(inner) => inner.as_bytes().escape_ascii().to_string(),
            scalar => format!("{scalar:?}"),
        };
        assert!(properties.insert(key.to_string(), text).is_none());
    }
    properties
}

fn hash_documents(server: &Server, database: &str, collection: &str, is_capped: bool) -> String {
    let mut find = doc! { "find": collection, "allowDiskUse": true };
    if !is_capped {
        find.insert("sort", doc! { "_id": 1 });
    }
    if collection == "system.views" {
        // Each version derives the view of a time series in its own way.
        find.insert(
            "filter",
            doc! { "pipeline.$_internalUnpackBucket": { "$exists": false } },
        );
    }
    let documents = read_cursor(server, database, find);
    let bytes: Vec<_> = documents
        .iter()
        .flat_map(|document| document.as_bytes())
        .copied()
        .collect();
    format!(
        "{} with the checksum {:08x}",
        documents.len(),
        crc32fast::hash(&bytes)
    )
}

#[track_caller]
pub fn assert_contents_equal(expected: &ServerContents, actual: &ServerContents) {
    assert!(!expected.is_empty());
    assert_eq!(
        Vec::from_iter(expected.keys()),
        Vec::from_iter(actual.keys())
    );
    for (name, collection) in expected {
        assert_eq!(collection, &actual[name], "{name}");
    }
}

#[track_caller]
pub fn assert_servers_equal(source: &Server, target: &Server) {
    let get_version = |server: &Server| {
        server
            .run_admin_command(doc! { "buildInfo": 1 })
            .remove("version")
    };
    let has_db_hash = get_version(source) == get_version(target);
    assert_contents_equal(
        &read_contents(source, has_db_hash),
        &read_contents(target, has_db_hash),
    );
}
