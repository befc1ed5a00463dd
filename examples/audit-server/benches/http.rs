//! The events a second that HTTP accepts while forwarding to NATS: in batches beside single posts, and
//! with conflict detection beside without. `.ci/audit-server` installs the NATS server.

#[expect(dead_code, unused_imports, reason = "the tests need more of it")]
#[path = "../tests/service/harness/mod.rs"]
mod harness;

use std::io::{Read, Write};
use std::net::TcpStream;
use std::thread;
use std::time::{Duration, Instant};

use harness::{Nats, Server};
use tempfile::tempdir;

const ROUND_COUNT: usize = 5;
const CLIENT_COUNT: u64 = 64;
const LOAD_TIME: Duration = Duration::from_secs(3);

struct Load {
    batch_size: usize,
    tenant_count: u64,
    has_detection: bool,
}

fn main() {
    let measure = |batch_size, tenant_count, has_detection| {
        Load {
            batch_size,
            tenant_count,
            has_detection,
        }
        .measure()
    };
    let rounds = [(); ROUND_COUNT].map(|()| {
        let (single, without) = (measure(1, 1000, true), measure(1, 1000, false));
        let (many, many_without) = (measure(1, 1_000_000, true), measure(1, 1_000_000, false));
        let batched = measure(100, 1000, true);
        [
            ("single posts, events a second", single),
            ("batches of 100, events a second", batched),
            ("  over single posts", batched / single),
            (
                "with detection over without, 1,000 tenants",
                single / without,
            ),
            ("the same, a new tenant for each event", many / many_without),
        ]
    });
    for (index, (name, _)) in rounds[0].into_iter().enumerate() {
        let mut values = rounds.map(|round| round[index].1);
        values.sort_by(f64::total_cmp);
        let (min, median, max) = (values[0], values[ROUND_COUNT / 2], values[ROUND_COUNT - 1]);
        println!("{name:<46} {median:>10.2} ({min:.2} to {max:.2})");
    }
}

impl Load {
    /// Two instances share the load, each with its own tenants, so each reads the other's summaries.
    fn measure(&self) -> f64 {
        let (directories, nats) = ([(); 2].map(|()| tempdir().unwrap()), Nats::start());
        let args = [
            "--shards=4",
            "--nats",
            &nats.address,
            "--no-conflict-detection",
        ];
        let args = &args[..3 + usize::from(!self.has_detection)];
        let servers = directories
            .each_ref()
            .map(|directory| Server::start(directory, args));
        let start_time = Instant::now();
        let event_count: usize = thread::scope(|scope| {
            let spawn_client = |client| {
                let server = &servers[client as usize % 2];
                scope.spawn(move || self.run_client(&server.url, client, start_time))
            };
            let clients = Vec::from_iter((0..CLIENT_COUNT).map(spawn_client));
            clients
                .into_iter()
                .map(|client| client.join().unwrap())
                .sum()
        });
        let rate = event_count as f64 / start_time.elapsed().as_secs_f64();
        for server in &servers {
            assert_eq!(
                server.total("ingest_tenant_conflicts_total")
                    + server.total("ingest_conflict_check_failures_total"),
                0
            );
        }
        rate
    }

    /// Returns the number of events that were confirmed.
    fn run_client(&self, url: &str, client: u64, start_time: Instant) -> usize {
        let route = if self.batch_size == 1 {
            "events"
        } else {
            "batches"
        };
        let body = format!("{{\"text\":\"{}\"}}\n", "x".repeat(244)).repeat(self.batch_size);
        let mut stream = TcpStream::connect(url.trim_start_matches("http://")).unwrap();
        let (mut reply, mut request_count) = ([0; 1000], 0);
        while start_time.elapsed() < LOAD_TIME {
            let tenant = (client + request_count * CLIENT_COUNT) % self.tenant_count;
            let request = format!(
                "POST /{route}/{tenant} HTTP/1.1\r\nHost: a\r\nContent-Length: {}\r\n\r\n{body}",
                body.len()
            );
            stream.write_all(request.as_bytes()).unwrap();
            let len = stream.read(&mut reply).unwrap();
            assert!(reply[..len].starts_with(b"HTTP/1.1 200"));
            request_count += 1;
        }
        request_count as usize * self.batch_size
    }
}
