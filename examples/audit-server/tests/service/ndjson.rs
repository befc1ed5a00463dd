//! `POST /batches/{tenant}`.

use serde_json::{Value, json};
use tempfile::tempdir;

use crate::harness::{Nats, Server};

#[test]
fn batch_keeps_its_order_whatever_its_line_endings() {
    let (directory, nats) = (tempdir().unwrap(), Nats::start());
    let server = Server::start(&directory, &["--nats", &nats.address]);
    let bodies = [
        "{\"é\":1}\n[2]\n",
        "\u{feff}{\"é\":1}\r\n\r\n \t\r\n[2]",
        "\n{\"é\":1}\r\n[2]\r\n\n",
    ];
    for (body, seq) in bodies.into_iter().zip([1, 3, 5]) {
        let reply = server.send("/batches/a", &[], body.as_bytes());
        let expected = json!({ "shard": 4, "seq": seq, "count": 2, "instance": reply.instance });
        assert_eq!(
            serde_json::from_str::<Value>(&reply.text).unwrap(),
            expected
        );
    }
    server.wait_until_delivered();
    assert_eq!(nats.bodies(), ["{\"é\":1}".as_bytes(), b"[2]"].repeat(3));
}

#[test]
fn rejected_batch_stores_nothing() {
    let directory = tempdir().unwrap();
    let server = Server::start(
        &directory,
        &["--max-batch-bytes=50000", "--max-body-bytes=40000"],
    );
    let (many, nested) = ("1\n".repeat(1001), "[".repeat(39_000));
    let (long, large) = (format!("1\n{}", "1".repeat(40_001)), " ".repeat(50_001));
    for (body, status, expected) in [
        (&b"\r\n"[..], 400, "no events"),
        (b"1\n\n{\n}", 400, "line 3 is not one JSON value"),
        (b"1\r2", 400, "line 1 is not one JSON value"),
        (b"\xff\xfe1\0", 400, "not UTF-8"),
        (nested.as_bytes(), 400, "line 1"),
        (many.as_bytes(), 413, "at most 1000 events"),
        (long.as_bytes(), 413, "line 2 is too long"),
        (large.as_bytes(), 413, "at most 50000 bytes"),
    ] {
        let reply = server.send("/batches/a", &[], body);
        assert!(
            reply.status == status && reply.text.contains(expected),
            "{reply:?}"
        );
        assert_eq!(reply.instance, Some(server.get_instance()));
    }
    assert_eq!(server.total("ingest_undelivered_events"), 0);
}

#[test]
fn full_shard_takes_no_part_of_a_batch() {
    let directory = tempdir().unwrap();
    let server = Server::start(&directory, &["--max-shard-bytes=200000"]);
    let body = format!("\"{}\"\n", "x".repeat(1000)).repeat(70);
    let statuses = [(); 4].map(|()| server.send("/batches/a", &[], body.as_bytes()).status);
    assert_eq!(statuses, [200, 200, 503, 503]);
    assert_eq!(server.total("ingest_undelivered_events"), 140);
}
