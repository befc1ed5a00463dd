//! Values that are hard to encode or decode: each makes a round trip, or gives an error.

use std::collections::BTreeMap;
use std::hint::black_box;
use std::thread;

use oplog_spool::bson::spec::BinarySubtype;
use oplog_spool::bson::{Binary, Document, doc, rawdoc};
use oplog_spool::{Error, Record, record_from_value};
use serde::de::IgnoredAny;
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::{Value, json};

use crate::common::*;

#[derive(Serialize, Deserialize, PartialEq, Debug)]
struct Event<T> {
    details: T,
    attachment: Vec<u8>,
}

fn create_event<T>(details: T) -> Event<T> {
    Event {
        details,
        attachment: b"abc".into(),
    }
}

#[track_caller]
fn assert_rejected(value: &impl Serialize, expected_parts: &[&str]) {
    let error = record_from_value(value).unwrap_err();
    assert_matches!(error, Error::InvalidRecord { .. });
    let message = error.to_string();
    assert!(
        expected_parts.iter().all(|part| message.contains(part)),
        "{message}"
    );
}

#[test]
fn json_with_the_payload_key_makes_a_round_trip() {
    let (_scratch, spool) = Scratch::spool(&manual_sync(), 0);
    for details in [
        json!({ "$bytes": "abc" }),
        json!({ "$bytes": 7 }),
        json!({ "$bytes": [97, 98] }),
        json!({ "$bytes": "abc", "other": 1 }),
        json!([{ "$bytes": { "$bytes": null } }]),
    ] {
        let event = create_event(details);
        let seq = spool.put_value(&event).unwrap();
        let batch = spool.reader(seq).unwrap().read_batch(1).unwrap();
        assert_eq!(
            batch.first().unwrap().value::<Event<Value>>().unwrap(),
            event
        );
    }
}

#[test]
fn only_an_exact_nested_payload_document_is_rejected() {
    let binary = Binary {
        subtype: BinarySubtype::Generic,
        bytes: b"abc".into(),
    };
    assert_rejected(&create_event(doc! { "$bytes": &binary }), &["`$bytes`"]);

    let (_scratch, spool) = Scratch::spool(&manual_sync(), 0);
    let event = create_event(doc! { "$bytes": &binary, "other": 1 });
    spool.put_value(&event).unwrap();
    spool.put_value(&doc! { "$bytes": &binary }).unwrap();
    let batch = spool.read_batch(2).unwrap();
    assert_eq!(
        batch.first().unwrap().value::<Event<Document>>().unwrap(),
        event
    );
    assert_eq!(batch.last().unwrap().payload(), Some(&b"abc"[..]));
}

#[test]
fn an_encoding_error_names_the_type_the_field_and_the_value() {
    #[derive(Serialize)]
    enum Command {
        Ping,
    }
    assert_rejected(&Command::Ping, &["Command` at `Ping`", "top level"]);
    assert_rejected(
        &create_event(create_event(u64::MAX)),
        &["Event<u64>", "`details.details`", "18446744073709551615"],
    );
    assert_rejected(
        &create_event(BTreeMap::from([(1, 2)])),
        &["`details`", "i32", "string keys"],
    );
}

#[test]
fn a_value_that_is_too_deep_to_decode_is_rejected_by_the_put() {
    let nest = |depth| (1..depth).fold(json!({}), |inner, _| Value::from_iter([("a", inner)]));
    assert_rejected(&nest(257), &["256 levels"]);
    let (_scratch, spool) = Scratch::spool(&manual_sync(), 0);
    spool.put_value(&nest(256)).unwrap();
    spool
        .read_batch(1)
        .unwrap()
        .first()
        .unwrap()
        .value::<IgnoredAny>()
        .unwrap();
}

/// Uses as much stack for each level as an unoptimised `Document`, at any optimisation level.
#[derive(Deserialize)]
struct Node {
    #[serde(default, deserialize_with = "deserialize_with_large_frame")]
    child: Option<Box<Node>>,
}

fn deserialize_with_large_frame<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Option<Box<Node>>, D::Error> {
    let mut frame = [0u8; 32 << 10];
    black_box(&mut frame);
    let child = Deserialize::deserialize(deserializer);
    black_box(&mut frame);
    child
}

/// Calls `decode` with a record of `depth` levels, on a thread with the default stack of 2 MiB.
fn decode_nested_record<T: Send + 'static>(depth: usize, decode: fn(Record<'_>) -> T) -> T {
    let (_scratch, spool) = Scratch::spool(&manual_sync(), 0);
    let record = (1..depth).fold(rawdoc! {}, |inner, _| rawdoc! { "child": inner });
    spool.put(record.as_bytes()).unwrap();
    let batch = spool.read_batch(1).unwrap();
    let builder = thread::Builder::new().stack_size(2 << 20);
    let decoder = builder.spawn(move || decode(batch.first().unwrap()));
    decoder.unwrap().join().unwrap()
}

#[test]
#[cfg_attr(not(debug_assertions), ignore = "only a debug build limits the stack")]
fn decoding_a_deep_record_does_not_overflow_a_default_stack() {
    let decode_node = |depth| decode_nested_record(depth, |record| record.value::<Node>());
    assert!(decode_node(30).unwrap().child.is_some());
    let error = decode_node(70).err().unwrap();
    assert!(error.to_string().contains("nests too deeply"), "{error}");
}

/// Serde buffers these types' input, and then decodes it without calling the deserialiser.
#[test]
#[cfg_attr(not(debug_assertions), ignore = "only a debug build limits the stack")]
fn decoding_a_deep_record_through_a_serde_buffer_does_not_overflow_a_default_stack() {
    #[derive(Deserialize)]
    #[serde(untagged)]
    enum Untagged {
        Node(#[expect(dead_code, reason = "only decoding is tested")] Node),
    }
    #[derive(Deserialize)]
    struct Flattened {
        #[serde(flatten)]
        _node: Node,
    }
    for depth in [30, 70, 100, 256] {
        let errors = decode_nested_record(depth, |record| {
            [
                record.value::<Untagged>().err(),
                record.value::<Flattened>().err(),
            ]
        });
        for error in errors {
            let is_too_deep = error.map(|error| error.to_string().contains("nests too deeply"));
            assert_eq!(is_too_deep, (depth > 30).then_some(true), "depth {depth}");
        }
    }
}
