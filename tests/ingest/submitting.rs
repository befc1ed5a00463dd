//! Routing, receipts, and what is stored.

use std::thread;

use futures_lite::future::block_on;
use oplog_spool::bson::spec::BinarySubtype;
use oplog_spool::bson::{Binary, DateTime, doc, rawdoc};
use oplog_spool::ingest::{IngestOptions, RejectReason, StoredEvent};

use crate::support::*;

#[test]
fn a_tenants_shard_is_its_fnv_1a_hash_modulo_the_count() {
    let vectors = [
        ("", 0x811c_9dc5_u32),
        ("a", 0xe40c_292c),
        ("foobar", 0xbf9c_f968),
        ("é", 0x1e9d_e8c1),
    ];
    for count in [7, 8, 11] {
        let (_scratch, ingest) = start(&IngestOptions::new().shards(count));
        for (tenant_id, hash) in vectors {
            assert_eq!(ingest.shard_of(tenant_id), hash % count);
            let durable = ingest.submit(tenant_id, b"").unwrap().wait().unwrap();
            assert_eq!(durable.shard, hash % count);
        }
    }
}

#[test]
fn any_tenant_id_and_body_are_stored_as_bson() {
    let events: [(&str, &[u8]); 3] = [("", b""), ("../\0é\n", b"\0\xff"), ("big", &[7; 300_000])];
    let (scratch, ingest) = start(&one_shard());
    let before = DateTime::now();
    for (tenant_id, body) in events {
        seq_of(&ingest.submit(tenant_id, body).unwrap());
    }
    let times = before..=DateTime::now();
    drop(ingest);
    let documents = stored(&scratch);
    assert_eq!(documents.len(), events.len());
    for ((seq, (tenant_id, body)), document) in (1_i64..).zip(events).zip(documents) {
        let time = *document.get_datetime("time").unwrap();
        assert!(times.contains(&time));
        let body = Binary {
            subtype: BinarySubtype::Generic,
            bytes: body.into(),
        };
        let expected = doc! { "seq": seq, "batch_id": seq, "time": time, "tenant_id": tenant_id, "body": body };
        assert!(document.iter().eq(&expected), "event {seq}");
    }
}

#[test]
fn other_records_are_not_events() {
    let other = rawdoc! { "seq": 1_i64, "batch_id": "one" };
    for record in [&[][..], &[5, 0, 0, 0, 0], other.as_bytes()] {
        assert!(StoredEvent::parse(record).is_none());
    }
}

#[test]
fn each_submitters_events_get_rising_numbers_that_match_the_spool() {
    let (scratch, ingest) = start(&one_shard().batch_events(7));
    let submit_all = |tenant_id: &str| {
        let submit = |number: u8| ingest.submit(tenant_id, &[number]).unwrap();
        let receipts: Vec<_> = (0..=255).map(submit).collect();
        receipts.iter().map(seq_of).collect::<Vec<_>>()
    };
    let tenants = ["a", "b", "c", "d"];
    let seqs = thread::scope(|scope| {
        let threads = tenants.map(|tenant_id| scope.spawn(move || submit_all(tenant_id)));
        threads.map(|thread| thread.join().unwrap())
    });
    drop(ingest);
    let documents = stored(&scratch);
    assert_eq!(documents.len(), 4 * 256);
    for (tenant_id, seqs) in tenants.into_iter().zip(seqs) {
        assert!(seqs.is_sorted());
        for (number, seq) in (0..=255).zip(seqs) {
            let document = &documents[seq as usize - 1];
            assert_eq!(document.get_i64("seq").unwrap(), seq as i64);
            assert_eq!(document.get_str("tenant_id").unwrap(), tenant_id);
            assert_eq!(document.get_binary_generic("body").unwrap(), &[number]);
        }
    }
}

#[test]
fn a_receipt_can_be_awaited() {
    let (_scratch, ingest) = start(&one_shard());
    let receipt = ingest.submit(TENANT, b"").unwrap();
    assert_eq!(receipt.outcome(), None);
    let durable = block_on(receipt.clone().into_future());
    assert_eq!(receipt.outcome().as_ref(), Some(&durable));
    assert_eq!(durable.unwrap().seq, 1);
}

#[test]
fn dropping_a_receipt_does_not_withdraw_its_event() {
    let (_scratch, ingest) = start(&one_shard());
    drop(submit_many(&ingest, 1));
    assert_eq!(commit(&ingest, b""), 2);
}

#[test]
fn the_largest_event_fits_and_a_larger_one_is_not_worth_retrying() {
    for options in [one_shard(), one_shard().queue_bytes(500), cramped()] {
        let (_scratch, ingest) = start(&options);
        let body = vec![1; ingest.max_event_bytes() - TENANT.len() + 1];
        let rejected = ingest.submit(TENANT, &body).unwrap_err();
        assert_eq!(rejected.reason, RejectReason::TooLarge);
        assert!(!rejected.is_retryable());
        assert_eq!(commit(&ingest, &body[1..]), 1);
    }
}

#[test]
fn batch_is_stored_whole_or_rejected_whole() {
    use oplog_spool::ingest::{NewEvent, RejectReason};

    let (scratch, ingest) = start(
        &one_shard()
            .batch_events(4)
            .queue_events(10)
            .queue_bytes(2000),
    );
    let create_batch = |count, body| {
        vec![
            NewEvent {
                body,
                idempotency_key: Some("k\0é")
            };
            count
        ]
    };
    let get_reason =
        |events: &[NewEvent<'_>]| ingest.submit_batch("acme", events).unwrap_err().reason;
    assert_eq!(get_reason(&[]), RejectReason::EmptyBatch);
    assert_eq!(get_reason(&create_batch(11, b"")), RejectReason::TooLarge);
    assert_eq!(
        get_reason(&create_batch(2, &[0; 1000])),
        RejectReason::TooLarge
    );
    ingest.submit("acme", b"single").unwrap();
    assert_eq!(
        get_reason(&create_batch(10, b"")),
        RejectReason::TooManyEvents
    );
    assert_eq!(
        seq_of(
            &ingest
                .submit_batch("acme", &create_batch(6, b"body"))
                .unwrap()
        ),
        2
    );
    drop(ingest);

    let events = stored(&scratch);
    assert_eq!((events.len(), events[0].get("idempotency_key")), (7, None));
    for event in &events[1..] {
        assert_eq!(event.get_i64("batch_id").unwrap(), 2);
        assert_eq!(event.get_str("idempotency_key").unwrap(), "k\0é");
    }
}
