//! `apply_update` against the server, on seeded random documents and updates.

use fastrand::Rng;
use oplog_spool::bson::spec::BinarySubtype;
use oplog_spool::bson::{Binary, Bson, DateTime, Document, RawDocumentBuf, Timestamp, doc};
use oplog_spool::replay::apply_update;

use super::support::{TestSpool, assert_servers_equal, read_cursor, start_empty_target};
use crate::server::{Server, block_on};

const DOCUMENT_COUNT: i32 = 400;
const ROUND_COUNT: usize = 8;
const KEYS: [&str; 7] = ["a", "b", "s", "u", "0", "1", "é"];

fn generate_binary(rng: &mut Rng) -> Binary {
    let bytes = (0..rng.usize(..6)).map(|_| rng.u8(..)).collect();
    Binary {
        subtype: BinarySubtype::Generic,
        bytes,
    }
}

fn generate_value(rng: &mut Rng, depth: u8) -> Bson {
    match rng.u8(..if depth == 0 { 5 } else { 10 }) {
        0 => rng.i32(..).into(),
        1 => rng.f64().into(),
        2 => Bson::Null,
        3 => generate_binary(rng).into(),
        // Long enough that the server logs a diff, and not the whole document.
        4 => "x".repeat(rng.usize(..200)).into(),
        5..=6 => (0..rng.u8(..4))
            .map(|_| generate_value(rng, depth - 1))
            .collect(),
        _ => generate_document(rng, depth - 1).into(),
    }
}

fn generate_document(rng: &mut Rng, depth: u8) -> Document {
    (0..rng.u8(..5))
        .map(|_| (pick_key(rng).into(), generate_value(rng, depth)))
        .collect()
}

fn pick_key(rng: &mut Rng) -> &'static str {
    KEYS[rng.usize(..KEYS.len())]
}

fn generate_path(rng: &mut Rng) -> String {
    (0..rng.u8(1..4))
        .map(|_| pick_key(rng))
        .collect::<Vec<_>>()
        .join(".")
}

fn generate_set_and_unset(rng: &mut Rng) -> Document {
    let set: Document = (0..rng.u8(1..4))
        .map(|_| (generate_path(rng), generate_value(rng, 1)))
        .collect();
    doc! { "$set": set, "$unset": { generate_path(rng): true } }
}

fn generate_update(rng: &mut Rng) -> Bson {
    match rng.u8(..6) {
        0 => doc! { "$push": { generate_path(rng): generate_value(rng, 1) } }.into(),
        1 => doc! { "$rename": { pick_key(rng): generate_path(rng) } }.into(),
        // The server computes a pipeline's diff by comparison, which yields unusual keys and truncated arrays.
        2 => {
            let field = doc! { "$literal": (["", "$x", "p.q"][rng.usize(..3)]) };
            let set = doc! { "field": field, "input": "$$ROOT", "value": { "$literal": generate_value(rng, 1) } };
            vec![doc! { "$replaceWith": { "$setField": set } }].into()
        }
        3 => {
            let (key, field) = (pick_key(rng), format!("${}", pick_key(rng)));
            let shorter =
                doc! { "$cond": [{ "$isArray": &field }, { "$slice": [&field, 1] }, &field] };
            vec![doc! { "$set": { key: shorter } }].into()
        }
        _ => generate_set_and_unset(rng).into(),
    }
}

fn find_all(server: &Server, collection: &str) -> Vec<RawDocumentBuf> {
    read_cursor(
        server,
        "test",
        doc! { "find": collection, "sort": { "_id": 1 } },
    )
}

fn insert_random_documents(server: &Server, collection: &str, rng: &mut Rng) {
    let with_id = |id| doc! { "_id": id, "padding": "x".repeat(500) };
    let documents: Vec<Document> = (0..DOCUMENT_COUNT)
        .map(|id| {
            with_id(id)
                .into_iter()
                .chain(generate_document(rng, 3))
                .collect()
        })
        .collect();
    server.run_command(
        "test",
        doc! { "insert": collection, "documents": documents },
    );
}

/// Applies `updates[id]` to each document, and returns the indexes of the rejected updates.
fn update_each(server: &Server, collection: &str, updates: &[Bson]) -> Vec<usize> {
    let updates: Vec<_> = (0..)
        .zip(updates)
        .map(|(id, update): (i32, _)| doc! { "q": { "_id": id }, "u": update })
        .collect();
    let command = doc! { "update": collection, "updates": updates, "ordered": false };
    let reply = block_on(server.client().database("test").run_command(command)).unwrap();
    let errors = reply.get_array("writeErrors").into_iter().flatten();
    errors
        .map(|error| error.as_document().unwrap().get_i32("index").unwrap() as usize)
        .collect()
}

/// Asserts that `apply_update` and the server's `applyOps` produce the same bytes.
fn assert_same_as_apply_ops(server: &Server, collection: &str, updates: &[(i32, Document)]) {
    let mut expected: Vec<_> = find_all(server, collection)
        .into_iter()
        .map(RawDocumentBuf::into_bytes)
        .collect();
    let entry = |(id, update): &(i32, Document)| doc! { "op": "u", "ns": format!("test.{collection}"), "o": update, "o2": { "_id": id } };
    server.run_admin_command(doc! { "applyOps": updates.iter().map(entry).collect::<Vec<_>>() });
    for (id, update) in updates {
        expected[*id as usize] =
            apply_update(&expected[*id as usize], &update.to_vec().unwrap()).unwrap();
    }
    for (actual, patched) in find_all(server, collection).iter().zip(expected) {
        let id = actual.get_i32("_id").unwrap();
        let document_updates: Vec<_> = updates
            .iter()
            .filter(|(update_id, _)| *update_id == id)
            .collect();
        assert_eq!(
            Document::from_reader(actual.as_bytes())
                .unwrap()
                .to_string(),
            Document::from_reader(&patched[..]).unwrap().to_string(),
            "{document_updates:?}"
        );
        assert!(actual.as_bytes() == patched);
    }
}

#[test]
fn diffs_match_the_server_including_on_newer_documents() {
    let (server, mut rng) = (Server::start_replica_set(&[]), Rng::with_seed(8));
    insert_random_documents(&server, "live", &mut rng);
    let mut patched: Vec<_> = find_all(&server, "live")
        .into_iter()
        .map(RawDocumentBuf::into_bytes)
        .collect();
    for _ in 0..ROUND_COUNT {
        update_each(
            &server,
            "live",
            &Vec::from_iter((0..DOCUMENT_COUNT).map(|_| generate_update(&mut rng))),
        );
    }
    let entries = read_cursor(
        &server,
        "local",
        doc! { "find": "oplog.rs", "filter": { "ns": "test.live", "op": "u" } },
    );
    let mut diffs = Vec::new();
    for entry in entries {
        let (id, diff) = (
            entry.get_document("o2").unwrap().get_i32("_id").unwrap(),
            entry.get_document("o").unwrap(),
        );
        patched[id as usize] = apply_update(&patched[id as usize], diff.as_bytes()).unwrap();
        diffs.push((id, Document::try_from(diff).unwrap()));
    }
    assert!(
        diffs
            .iter()
            .filter(|(_, diff)| diff.contains_key("diff"))
            .count()
            > 1000
    );
    assert!(
        find_all(&server, "live")
            .iter()
            .map(|document| document.as_bytes())
            .eq(&patched)
    );

    // Every document is now newer than every diff. Compare after each chunk.
    for chunk in diffs.chunks(200) {
        assert_same_as_apply_ops(&server, "live", chunk);
    }
}

#[test]
fn server_side_updates_match_the_source() {
    let (source, target, mut rng) = (
        Server::start_replica_set(&[]),
        start_empty_target(),
        Rng::with_seed(11),
    );
    insert_random_documents(&source, "things", &mut rng);
    let update_all = |update: Document| {
        update_each(
            &source,
            "things",
            &vec![update.into(); DOCUMENT_COUNT as usize],
        )
    };
    update_all(doc! { "$set": { "t": 0 } });
    let spool = TestSpool::from_oplog(&source);
    spool.spawn_replay(&target, &[]).assert_success();
    update_all(doc! { "$set": { "t": Timestamp { time: 0, increment: 0 } } });
    for _ in 0..ROUND_COUNT {
        let updates: Vec<_> = (0..DOCUMENT_COUNT)
            .map(|_| generate_update(&mut rng))
            .collect();
        update_each(&source, "things", &updates);
        spool.capture_all(&source);
        spool.spawn_replay(&target, &[]).assert_success();
        assert_servers_equal(&source, &target);
    }
    let filter = doc! { "o.applyOps": { "$elemMatch": { "ns": "test.things", "o.$v": 2 } } };
    let in_place = read_cursor(
        &target,
        "local",
        doc! { "find": "oplog.rs", "filter": filter },
    );
    assert!(in_place.len() >= ROUND_COUNT, "{}", in_place.len());
}

#[test]
fn binary_diffs_match_the_server() {
    let (server, mut rng) = (Server::start_replica_set(&[]), Rng::with_seed(9));
    server.run_command(
        "test",
        doc! { "create": "series", "timeseries": { "timeField": "at" } },
    );
    let mut patched = Vec::new();
    for second in 0..300 {
        let value = if rng.bool() { rng.f64() } else { 1.0 };
        let reading = doc! { "at": DateTime::from_millis(second * 1000), "value": value };
        server.run_command("test", doc! { "insert": "series", "documents": [reading] });
        let filter = doc! { "ns": "test.system.buckets.series" };
        let newest =
            doc! { "find": "oplog.rs", "filter": filter, "sort": { "$natural": -1 }, "limit": 1 };
        let entry = read_cursor(&server, "local", newest).remove(0);
        let body = entry.get_document("o").unwrap().as_bytes();
        patched = match second {
            0 => body.to_vec(),
            _ => apply_update(&patched, body).unwrap(),
        };
        assert!(
            find_all(&server, "system.buckets.series")[0].as_bytes() == patched,
            "{second}"
        );
    }
}

/// No tested server accepts `$v: 1` in `applyOps`, so these are sent as ordinary updates.
#[test]
fn set_and_unset_match_the_server() {
    let (server, mut rng, mut compared_count) =
        (Server::start_replica_set(&[]), Rng::with_seed(10), 0);
    insert_random_documents(&server, "old", &mut rng);
    for _ in 0..ROUND_COUNT {
        let before = find_all(&server, "old");
        let updates: Vec<Bson> = (0..DOCUMENT_COUNT)
            .map(|_| generate_set_and_unset(&mut rng).into())
            .collect();
        let rejected_indexes = update_each(&server, "old", &updates);
        for (index, after) in find_all(&server, "old")
            .iter()
            .enumerate()
            .filter(|(index, _)| !rejected_indexes.contains(index))
        {
            let update = updates[index].as_document().unwrap();
            let patched =
                apply_update(before[index].as_bytes(), &update.to_vec().unwrap()).unwrap();
            assert!(
                patched == after.as_bytes(),
                "{update} on {:?}",
                Document::try_from(&before[index])
            );
            compared_count += 1;
        }
    }
    assert!(compared_count > 1000);
}
