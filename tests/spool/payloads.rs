//! Records of any bytes, and bytes inside values.

use std::collections::{BTreeMap, VecDeque};

use oplog_spool::bson::{
    self, DateTime, Document, RawBson, RawDocumentBuf, Uuid, doc, oid::ObjectId, rawdoc,
};
use oplog_spool::{Error, MAX_PAYLOAD_BYTES, record_from_bytes, record_from_value};
use serde::{Deserialize, Serialize};

use crate::common::*;

#[test]
fn any_bytes_come_back_and_are_still_bson() {
    let (_scratch, spool) = Scratch::spool(&manual_sync(), 1);
    let payloads = [&b""[..], b"not BSON", &record(1), &[0; 5000]];
    assert_eq!(spool.put_bytes_batch(&payloads).unwrap(), 2..6);
    for payload in payloads {
        spool.put_bytes(payload).unwrap();
    }
    let batch = spool.read_batch(99).unwrap();
    assert_eq!(batch.first().unwrap().payload(), None);
    assert_eq!(batch.len(), 9);
    for (record, &payload) in batch.iter().skip(1).zip(payloads.iter().cycle()) {
        assert_eq!(record.payload(), Some(payload));
        assert_eq!(record.bytes(), record_from_bytes(payload).unwrap());
        assert_eq!(record.bytes().len(), payload.len() + 18);
        let document: Document = record.value().unwrap();
        assert_eq!(document.get_binary_generic("$bytes").unwrap(), payload);
    }
}

#[test]
fn a_refusal_says_what_to_do_and_puts_nothing() {
    let (_scratch, spool) = Scratch::spool(&manual_sync(), 0);
    assert!(
        spool
            .put(b"not BSON")
            .unwrap_err()
            .to_string()
            .contains("put_bytes")
    );
    let largest = vec![0; MAX_PAYLOAD_BYTES + 1];
    assert_matches!(
        spool.put_bytes_batch(&[&b"fine"[..], &largest]),
        Err(Error::TooLarge { .. })
    );
    assert_eq!(spool.put_bytes(&largest[1..]).unwrap(), 1);
}

#[derive(Serialize, Deserialize, PartialEq, Debug)]
#[serde(untagged)]
enum Untagged {
    Text(String),
    Data(Vec<u8>),
}

#[derive(Serialize, Deserialize, PartialEq, Debug)]
#[serde(tag = "kind")]
enum Tagged {
    Upload { data: Vec<u8>, id: Uuid },
}

#[derive(Serialize, Deserialize, PartialEq, Debug)]
enum Plain {
    Unit,
    Newtype(Vec<u8>),
    Tuple(u8, Vec<u8>),
    Struct { data: Vec<u8> },
}

#[derive(Serialize, Deserialize, PartialEq, Debug)]
struct Everything<'a> {
    name: &'a str,
    #[serde(with = "serde_bytes")]
    borrowed: &'a [u8],
    optional: Option<Vec<u8>>,
    nested: Vec<Vec<u8>>,
    deque: VecDeque<u8>,
    array: [u8; 2],
    numbers: Vec<i32>,
    by_key: BTreeMap<&'a str, Vec<u8>>,
    empty: BTreeMap<String, u8>,
    untagged: Vec<Untagged>,
    tagged: Tagged,
    plain: Vec<Plain>,
    raw: (RawDocumentBuf, RawBson),
    others: (ObjectId, DateTime, Document),
}

#[test]
fn a_vector_of_bytes_is_compact_and_comes_back_wherever_it_is() {
    let data = || b"text".repeat(2500);
    let value = Everything {
        name: "all",
        borrowed: b"bytes",
        optional: Some(data()),
        nested: vec![data(), Vec::new()],
        deque: data().into(),
        array: [1, 2],
        numbers: vec![1, 2, 3],
        by_key: [("k", data())].into(),
        empty: BTreeMap::new(),
        untagged: vec![Untagged::Data(data()), Untagged::Text("text".into())],
        tagged: Tagged::Upload {
            data: data(),
            id: Uuid::new(),
        },
        plain: vec![
            Plain::Unit,
            Plain::Newtype(data()),
            Plain::Tuple(1, data()),
            Plain::Struct { data: data() },
        ],
        raw: (
            rawdoc! { "a": 1 },
            rawdoc! { "b": [ObjectId::new()] }.into(),
        ),
        others: (
            ObjectId::new(),
            DateTime::now(),
            doc! { "a": [1, 2], "b": {}, "c": 1_i64 },
        ),
    };
    let (_scratch, spool) = Scratch::spool(&manual_sync(), 0);
    spool.put_value(&value).unwrap();
    // As version 0.1.0 stored it.
    spool.put(&bson::serialize_to_vec(&value).unwrap()).unwrap();
    let batch = spool.read_batch(2).unwrap();
    let (new, old) = (batch.first().unwrap(), batch.last().unwrap());
    assert!(new.bytes().len() < 91_000 && old.bytes().len() > 800_000);
    assert_eq!(new.value::<Everything>().unwrap(), value);
    assert_eq!(
        new.value::<RawDocumentBuf>().unwrap().as_bytes(),
        new.bytes()
    );
    assert_eq!(old.value::<Everything>().unwrap(), value);
    assert_eq!(
        new.value::<Document>().unwrap(),
        old.value::<Document>().unwrap()
    );
}

#[test]
fn a_document_is_stored_exactly_as_bson_would() {
    for bytes in documents("oplog-shop.bson") {
        let document = Document::from_reader(&bytes[..]).unwrap();
        assert_eq!(record_from_value(&document).unwrap(), bytes);
    }
}
