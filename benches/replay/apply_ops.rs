//! The peer that sends entries in `applyOps` commands of 1,000, with `w: 1`.

use mongodb::Client;
use oplog_spool::bson::{Document, RawDocumentBuf, doc};

use crate::server::block_on;

const OPERATIONS_PER_COMMAND: usize = 1000;

/// Returns each command with its database. This is not timed, which favours `applyOps`.
pub fn build_commands(entries: &[Vec<u8>]) -> Vec<(String, RawDocumentBuf)> {
    let mut operations = Vec::new();
    for entry in entries {
        flatten_entry(Document::from_reader(&entry[..]).unwrap(), &mut operations);
    }
    let is_write = |operation: &Document| operation.get_str("op").unwrap() != "c";
    let mut commands = Vec::new();
    for group in operations.chunk_by(|a, b| is_write(a) && is_write(b)) {
        if !is_write(&group[0]) {
            commands.extend(build_ddl_command(&group[0]));
            continue;
        }
        // Use smaller chunks if 1,000 operations could exceed the maximum command size.
        let max_length = group
            .iter()
            .map(|write| write.to_vec().unwrap().len())
            .max()
            .unwrap();
        for writes in group.chunks(OPERATIONS_PER_COMMAND.min((15 << 20) / max_length)) {
            commands.push((
                "admin".into(),
                doc! { "applyOps": writes, "alwaysUpsert": false },
            ));
        }
    }
    let encode = |(database, mut command): (String, Document)| {
        command.insert("writeConcern", doc! { "w": 1 });
        (database, command.try_into().unwrap())
    };
    commands.into_iter().map(encode).collect()
}

pub fn send_commands(uri: &str, commands: Vec<(String, RawDocumentBuf)>) {
    let client = block_on(Client::with_uri_str(uri)).unwrap();
    for (database, command) in commands {
        block_on(client.database(&database).run_raw_command(command)).unwrap();
    }
}

fn flatten_entry(entry: Document, operations: &mut Vec<Document>) {
    if let Ok(inner) = entry.get_document("o").unwrap().get_array("applyOps") {
        for operation in inner {
            flatten_entry(operation.as_document().unwrap().clone(), operations);
        }
    } else if entry.get_str("ns").unwrap().starts_with("shop.") {
        let is_needed = |key: &str| matches!(key, "op" | "ns" | "o" | "o2");
        operations.push(
            entry
                .into_iter()
                .filter(|(key, _)| is_needed(key))
                .collect(),
        );
    }
}

/// `applyOps` refuses to build indexes.
fn build_ddl_command(entry: &Document) -> Option<(String, Document)> {
    let mut body = entry.get_document("o").unwrap().clone();
    let command = if let Some(collection) = body.remove("createIndexes") {
        doc! { "createIndexes": collection, "indexes": [body] }
    } else if let Some(collection) = body.remove("commitIndexBuild") {
        doc! { "createIndexes": collection, "indexes": body.get("indexes") }
    } else if body.contains_key("startIndexBuild") {
        return None;
    } else {
        body
    };
    Some(("shop".into(), command))
}
