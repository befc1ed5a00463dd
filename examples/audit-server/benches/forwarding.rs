//! How fast one tenant's events reach NATS, in batches and one at a time, and whether they keep up
//! with the HTTP side. `.ci/audit-server` installs the NATS server.

#[expect(dead_code, unused_imports, reason = "the tests need more of it")]
#[path = "../tests/service/harness/mod.rs"]
mod harness;

use std::io::{Read, Write};
use std::net::TcpStream;
use std::thread;
use std::time::{Duration, Instant};

use async_nats::jetstream::stream::Config;
use harness::{Nats, Server, wait_until};
use oplog_spool::ingest::IngestOptions;
use tempfile::tempdir;

const ROUNDS: usize = 5;
const BODY: [u8; 256] = [b'x'; 256];
const CLIENTS: usize = 64;
const LOAD_TIME: Duration = Duration::from_secs(5);

fn main() {
    let rounds = [(); ROUNDS].map(|()| {
        let (singly, batched) = (drain(false, 20_000), drain(true, 200_000));
        let (accepted, most_waiting) = under_load();
        [singly, batched, batched / singly, accepted, most_waiting]
    });
    let names = [
        "one at a time, events a second",
        "in batches, events a second",
        "the lead",
        "accepted over HTTP meanwhile, events a second",
        "the largest backlog under that load, events",
    ];
    for (index, name) in names.into_iter().enumerate() {
        let mut values = rounds.map(|round| round[index]);
        values.sort_by(f64::total_cmp);
        let (least, median, most) = (values[0], values[ROUNDS / 2], values[ROUNDS - 1]);
        println!("{name:<46} {median:>9.1} ({least:.1} to {most:.1})");
    }
}

fn drain(allow_atomic_publish: bool, count: u32) -> f64 {
    let (dir, nats) = (tempdir().unwrap(), Nats::start());
    nats.configure_stream(Config {
        allow_atomic_publish,
        ..Config::default()
    });
    let ingest = IngestOptions::new().open(&dir).unwrap();
    for _ in 0..count {
        ingest.submit_timeout("a", &BODY, Duration::MAX).unwrap();
    }
    drop(ingest);
    let server = Server::start(&dir, &["--nats", &nats.address]);
    wait_until(|| server.total("ingest_last_confirmed_seq") > 0);
    let (left, start) = (server.total("ingest_undelivered_events"), Instant::now());
    while server.total("ingest_undelivered_events") > 0 {
        thread::sleep(Duration::from_millis(50));
    }
    let rate = left as f64 / start.elapsed().as_secs_f64();
    assert_eq!(nats.count(), u64::from(count));
    rate
}

/// Returns the events accepted a second, and the most that were seen to wait for NATS.
fn under_load() -> (f64, f64) {
    let (dir, nats) = (tempdir().unwrap(), Nats::start());
    let server = Server::start(&dir, &["--nats", &nats.address]);
    let head = format!(
        "POST /events/a HTTP/1.1\r\nHost: a\r\nContent-Length: {}\r\n\r\n",
        BODY.len()
    );
    let (request, start) = ([head.as_bytes(), &BODY].concat(), Instant::now());
    let post_until_the_end = || {
        let mut stream = TcpStream::connect(server.url.trim_start_matches("http://")).unwrap();
        let mut reply = [0; 1000];
        while start.elapsed() < LOAD_TIME {
            stream.write_all(&request).unwrap();
            let len = stream.read(&mut reply).unwrap();
            assert!(reply[..len].starts_with(b"HTTP/1.1 200"));
        }
    };
    let mut most_waiting = 0;
    thread::scope(|scope| {
        for _ in 0..CLIENTS {
            scope.spawn(post_until_the_end);
        }
        while start.elapsed() < LOAD_TIME {
            thread::sleep(Duration::from_millis(200));
            most_waiting = most_waiting.max(server.total("ingest_undelivered_events"));
        }
    });
    server.wait_until_delivered();
    (
        nats.count() as f64 / LOAD_TIME.as_secs_f64(),
        most_waiting as f64,
    )
}
