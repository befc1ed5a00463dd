//! Retries with an `Idempotency-Key`.

use std::thread;
use std::time::Duration;

use async_nats::jetstream::stream::Config;
use tempfile::tempdir;

use crate::harness::{Nats, Release, Server, wait_until};

fn post_with_key(server: &Server, path: &str, key: &str, body: &str) {
    server
        .send(path, &[("Idempotency-Key", key)], body.as_bytes())
        .durable();
    server.wait_until_delivered();
}

#[test]
fn repeated_key_gives_one_message_across_restarts_and_instances() {
    for release in Release::ALL {
        let (directories, nats) = ([(); 2].map(|()| tempdir().unwrap()), Nats::of(release));
        let start_server = |index: usize| {
            Server::start(
                &directories[index],
                &["--shards=1", "--nats", &nats.address],
            )
        };
        post_with_key(&start_server(0), "/events/a", "k", "1");
        let (first, second) = (start_server(0), start_server(1));
        for server in [&second, &first, &second] {
            post_with_key(server, "/events/a", "k", "1");
            post_with_key(server, "/events/b", "k", "2");
            post_with_key(server, "/batches/a", "k", "3\n4");
        }
        post_with_key(&first, "/events/a", "other", "5");
        post_with_key(&second, "/batches/a", "another", "6\n7");
        assert_eq!(nats.bodies().concat(), b"1234567", "{release:?}");
        assert_eq!(
            [&first, &second].map(|server| server.total("ingest_duplicates_total")),
            [4, 5]
        );
    }
}

#[test]
fn dropped_duplicate_is_not_sent_again_after_the_window() {
    const WINDOW: Duration = Duration::from_secs(3);
    let (directories, mut nats) = ([(); 2].map(|()| tempdir().unwrap()), Nats::start());
    nats.configure_stream(Config {
        duplicate_window: WINDOW,
        ..Config::default()
    });
    let address = nats.address.clone();
    let start_server =
        |index: usize| Server::start(&directories[index], &["--shards=1", "--nats", &address]);
    // One subject ends in a duplicate, and the other has nothing else.
    let servers = [start_server(0), start_server(1)];
    for server in [&servers[0], &servers[0], &servers[1]] {
        post_with_key(server, "/events/a", "k", "1");
    }
    drop(servers);
    thread::sleep(WINDOW);
    nats.process.terminate();
    nats.restart();
    for index in 0..2 {
        let server = start_server(index);
        server.post("a", b"2").durable();
        wait_until(|| nats.count() >= 2 + index as u64);
        server.wait_until_delivered();
        assert_eq!(
            server.total("ingest_redelivered_total") + server.total("ingest_lost_events_total"),
            0
        );
    }
    assert_eq!(nats.bodies().concat(), b"122");
}

#[test]
fn malformed_key_is_rejected() {
    let directory = tempdir().unwrap();
    let server = Server::start(&directory, &[]);
    for keys in [&[""][..], &["two words"], &[&"k".repeat(256)], &["a", "b"]] {
        let headers = Vec::from_iter(keys.iter().map(|key| ("Idempotency-Key", *key)));
        assert_eq!(
            server.send("/events/a", &headers, b"").status,
            400,
            "{keys:?}"
        );
    }
    assert_eq!(server.total("ingest_undelivered_events"), 0);
}

#[test]
fn retry_of_a_deleted_message_is_dropped() {
    let (directory, nats) = (tempdir().unwrap(), Nats::start());
    let server = Server::start(&directory, &["--shards=1", "--nats", &nats.address]);
    for key in ["1", "2", "3"] {
        post_with_key(&server, "/events/a", key, key);
    }
    nats.delete_message(2);
    post_with_key(&server, "/events/a", "2", "2");
    assert_eq!(nats.bodies().concat(), b"13");
}
