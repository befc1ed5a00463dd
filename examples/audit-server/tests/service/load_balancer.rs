//! Instances behind HAProxy, with a NATS cluster, through kills, a failover and scaling.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use async_nats::jetstream::stream::Config;
use tempfile::{TempDir, tempdir};

use crate::harness::{HaProxy, Nats, Release, Server, send_request, wait_until};

const TENANT_COUNT: usize = 16;

#[derive(Default)]
struct Load {
    is_stopped: AtomicBool,
    confirmed_count: AtomicU64,
    instances: Mutex<BTreeSet<String>>,
}

impl Load {
    fn wait_for_events(&self) {
        let expected_count = self.confirmed_count.load(SeqCst) + 10 * TENANT_COUNT as u64;
        wait_until(|| self.confirmed_count.load(SeqCst) >= expected_count);
    }
}

/// Sends the numbers from 0, each until it is confirmed, and returns how many it has sent.
fn spawn_client(url: String, tenant: String, load: Arc<Load>) -> JoinHandle<u64> {
    thread::spawn(move || {
        let mut number = 0;
        while !load.is_stopped.load(SeqCst) {
            let key = number.to_string();
            let (route, body, count) = match number % 5 {
                0 => ("batches", format!("{number}\n{}", number + 1), 2),
                _ => ("events", key.clone(), 1),
            };
            wait_until(|| {
                let reply = send_request(
                    &format!("{url}/{route}/{tenant}"),
                    &[("Idempotency-Key", &key)],
                    body.as_bytes(),
                );
                let confirmed = reply.ok().filter(|reply| reply.status == 200);
                confirmed
                    .map(|reply| {
                        load.instances
                            .lock()
                            .unwrap()
                            .insert(reply.instance.unwrap())
                    })
                    .is_some()
            });
            number += count;
            load.confirmed_count.fetch_add(1, SeqCst);
            thread::sleep(Duration::from_millis(60));
        }
        number
    })
}

#[test]
fn every_event_arrives_once_and_every_break_in_order_is_reported() {
    let mut cluster = Nats::cluster(Release::V2_15);
    cluster[0].configure_stream(Config {
        num_replicas: 3,
        allow_atomic_publish: true,
        duplicate_window: Duration::from_mins(10),
        ..Config::default()
    });
    let nats_urls = cluster
        .each_ref()
        .map(|nats| format!("nats://{}", nats.address))
        .join(",");
    let directories = [(); 3].map(|()| tempdir().unwrap());
    let start_server = |directory: &TempDir, url: &str| {
        Server::start(
            directory,
            &[
                "--shards=2",
                "--nats",
                &nats_urls,
                "--listen",
                url.trim_start_matches("http://"),
            ],
        )
    };
    let [mut first, mut second, third] = directories
        .each_ref()
        .map(|directory| start_server(directory, "127.0.0.1:0"));
    let proxy = HaProxy::start([&first.url, &second.url]);
    let (load, mut logs) = (Arc::new(Load::default()), String::new());
    let tenants = Vec::from_iter((0..TENANT_COUNT).map(|index| format!("tenant{index}")));
    let clients = Vec::from_iter(
        tenants
            .iter()
            .map(|tenant| spawn_client(proxy.url.clone(), tenant.clone(), load.clone())),
    );

    load.wait_for_events();
    thread::sleep(Duration::from_secs(2));
    assert_eq!(load.instances.lock().unwrap().len(), 2);
    assert_eq!(
        [&first, &second].map(|server| server.total("ingest_tenant_conflicts_total")),
        [0, 0]
    );

    // The first instance dies with a backlog, and the second delivers its tenants' newer events.
    cluster[..2].iter_mut().for_each(|nats| nats.process.kill());
    load.wait_for_events();
    first.process.kill();
    logs += &first.process.log();
    cluster[..2].iter_mut().for_each(Nats::restart);
    load.wait_for_events();
    second.wait_until_delivered();
    first = start_server(&directories[0], &first.url);

    // It is killed again before it can have published a summary of that backlog.
    first.wait_until_delivered();
    first.process.kill();
    logs += &first.process.log();
    first = start_server(&directories[0], &first.url);
    load.wait_for_events();

    let leader = cluster[2].leader();
    let leader = cluster.iter_mut().find(|nats| nats.name == leader).unwrap();
    leader.process.kill();
    load.wait_for_events();
    leader.restart();

    // The guide's steps to add an instance, and to remove one.
    let guide = include_str!("../../../../docs/audit-scaling.md");
    let commands = guide
        .lines()
        .filter_map(|line| line.strip_prefix("echo '")?.split_once('\''));
    for (command, _) in commands {
        let reply = proxy.run_command(
            &command
                .replace("http://", "")
                .replace("127.0.0.1:8083", third.url.trim_start_matches("http://")),
        );
        assert!(
            matches!(reply.trim(), "" | "New server registered."),
            "{command}: {reply}"
        );
        load.wait_for_events();
    }
    second.wait_until_delivered();
    assert!(second.process.terminate().success());
    load.wait_for_events();

    load.is_stopped.store(true, SeqCst);
    let sent_counts = Vec::from_iter(clients.into_iter().map(|client| client.join().unwrap()));
    assert_eq!(load.instances.lock().unwrap().len(), 3);
    first.wait_until_delivered();
    third.wait_until_delivered();
    let mut numbers_by_tenant = BTreeMap::<_, Vec<u64>>::new();
    for message in cluster[2].messages() {
        let number = str::from_utf8(&message.body).unwrap().parse().unwrap();
        numbers_by_tenant
            .entry(message.tenant)
            .or_default()
            .push(number);
    }
    let mut broken_count = 0;
    for (tenant, sent_count) in tenants.iter().zip(sent_counts) {
        let mut numbers = numbers_by_tenant.remove(tenant).unwrap();
        if !numbers.is_sorted() {
            broken_count += 1;
            let get_logs = || {
                [&first, &second, &third]
                    .map(|server| server.process.log())
                    .concat()
                    + &logs
            };
            wait_until(|| get_logs().contains(&format!("tenant={tenant:?}")));
        }
        numbers.sort_unstable();
        assert_eq!(numbers, Vec::from_iter(0..sent_count), "{tenant}");
    }
    assert!(broken_count > 0);
}
