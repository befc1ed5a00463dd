//! The server on its own.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tempfile::tempdir;

use crate::harness::Server;

#[test]
fn a_tenants_numbers_go_on_after_a_kill() {
    let dir = tempdir().unwrap();
    let mut server = Server::start(&dir, &[]);
    // FNV-1a of "a" is 0xe40c292c.
    assert_eq!(server.post("a", b"first").durable(), (4, 1));
    server.process.kill();
    assert_eq!(Server::start(&dir, &[]).post("a", b"").durable(), (4, 2));
}

#[test]
fn a_body_past_the_limit_gets_413_and_the_limit() {
    let dir = tempdir().unwrap();
    let server = Server::start(&dir, &["--max-body-bytes", "100"]);
    let reply = server.post("a", &[0; 101]);
    assert_eq!(
        (reply.status, &*reply.text),
        (413, "the body may have at most 100 bytes\n")
    );
    assert_eq!(server.post("a", &[0; 100]).durable(), (4, 1));
}

#[test]
fn a_tenant_id_past_the_limit_gets_414() {
    let dir = tempdir().unwrap();
    assert_eq!(
        Server::start(&dir, &[]).post(&"a".repeat(4097), b"").status,
        414
    );
}

#[test]
fn a_full_shard_answers_503_at_once_and_stores_nothing() {
    let dir = tempdir().unwrap();
    let args = ["--shards=1", "--max-shard-bytes=262144"];
    let mut server = Server::start(&dir, &args);
    assert_eq!(server.health(), 200);
    for seq in 1..=2 {
        assert_eq!(server.post("a", &[0; 100_000]).durable(), (0, seq));
    }
    for _ in 0..5 {
        let reply = server.post("a", &[0; 100_000]);
        assert_eq!(
            (reply.status, reply.retry_after.as_deref()),
            (503, Some("1"))
        );
    }
    assert_eq!(
        (server.health(), server.total("ingest_unwritten_total")),
        (503, 5)
    );
    assert!(server.process.terminate().success());
    let server = Server::start(&dir, &["--shards=1"]);
    assert_eq!(server.post("a", b"with room again").durable(), (0, 3));
}

#[test]
fn one_full_shard_does_not_fail_the_health_check() {
    let directory = tempdir().unwrap();
    let server = Server::start(&directory, &["--max-shard-bytes=262144"]);
    let statuses = [(); 3].map(|()| server.post("a", &[0; 100_000]).status);
    assert_eq!(statuses, [200, 200, 503]);
    assert_eq!(server.health(), 200);
    server.post("b", b"another shard").durable();
}

#[test]
fn a_write_error_below_a_small_cap_fails_the_health_check() {
    let directory = tempdir().unwrap();
    let server = Server::start(&directory, &["--max-shard-bytes=262144"]);
    // Creating the first segment then fails, as it does on a full disk.
    let segment = "shard-004/00000000000000000001-00000000000000000001.seg";
    for name in [segment, &format!("{segment}.tmp")] {
        fs::create_dir(directory.path().join(name)).unwrap();
    }
    assert_eq!(server.post("a", b"").status, 503);
    assert_eq!(server.total("ingest_sync_failed"), 0);
    assert_eq!(server.health(), 503);
}

fn connect(server: &Server) -> TcpStream {
    let stream = TcpStream::connect(server.url.trim_start_matches("http://")).unwrap();
    stream
        .set_read_timeout(Some(Duration::from_secs(60)))
        .unwrap();
    stream
}

/// Sends a request whose body says that it has five bytes, and returns the reply's status.
fn status_of(mut stream: &TcpStream, tenant: u32, body: &str) -> String {
    write!(
        stream,
        "POST /events/{tenant} HTTP/1.1\r\nHost: a\r\nContent-Length: 5\r\n\r\n{body}"
    )
    .unwrap();
    let mut reply = [0; 1000];
    let len = stream.read(&mut reply).unwrap();
    String::from_utf8_lossy(&reply[..len])[9..12].into()
}

#[test]
fn more_clients_than_descriptors_stop_neither_a_shard_nor_those_accepted() {
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(
        Resource::Nofile,
        Rlimit {
            current: maximum,
            maximum,
        },
    )
    .unwrap();
    let dir = tempdir().unwrap();
    let server = Server::start(&dir, &["--request-seconds=60"]);
    let mut clients: Vec<_> = (0..1100).map(|_| connect(&server)).collect();
    // Once the last to be accepted is served, each shard still has to make its first segment.
    let cap: usize = server
        .process
        .logged_after("max_connections=")
        .parse()
        .unwrap();
    for tenant in 0..50 {
        assert_eq!(status_of(&clients[cap - 1], tenant, "event"), "200");
    }
    let last = clients.pop().unwrap();
    drop(clients);
    assert_eq!(status_of(&last, 0, "event"), "200");
    assert_eq!(server.total("ingest_failed_batches_total"), 0);
    assert!(Server::refusal(tempdir().unwrap(), &["--shards=70"]).contains("ulimit -n"));
}

#[test]
fn a_slow_or_idle_client_is_timed_out() {
    let dir = tempdir().unwrap();
    let server = Server::start(&dir, &["--request-seconds=1"]);
    let [silent, mut half_headers, idle] = [(); 3].map(|()| connect(&server));
    half_headers
        .write_all(b"POST /events/a HTTP/1.1\r\nHo")
        .unwrap();
    assert_eq!(status_of(&idle, 1, "whole"), "200");
    assert_eq!(status_of(&connect(&server), 1, "ha"), "408");
    for mut stream in [silent, half_headers, idle] {
        stream.read_to_end(&mut Vec::new()).unwrap();
    }
    assert_eq!(server.total("ingest_undelivered_events"), 1);
}

#[test]
fn sigterm_does_not_wait_for_a_stalled_client() {
    let dir = tempdir().unwrap();
    let mut server = Server::start(&dir, &[]);
    let mut stalled = connect(&server);
    stalled
        .write_all(b"POST /events/a HTTP/1.1\r\nHost: a\r\nContent-Length: 9\r\n\r\nhalf")
        .unwrap();
    assert_eq!(server.post("a", b"whole").durable(), (4, 1));
    assert!(server.process.terminate().success());
}

#[test]
fn another_shard_count_is_refused() {
    let dir = tempdir().unwrap();
    drop(Server::start(&dir, &["--shards=2"]));
    assert!(Server::refusal(&dir, &["--shards=3"]).contains("has 2 shards, not 3"));
}
