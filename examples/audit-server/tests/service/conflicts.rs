//! Two instances that write for one tenant.

use std::thread;
use std::time::Duration;

use tempfile::tempdir;

use crate::harness::{Nats, Server, wait_until};

const CONFLICTS: &str = "ingest_tenant_conflicts_total";

/// Waits for a line that names `tenant` and both instances, in the log of each server.
fn wait_for_report(tenant: &str, servers: &[&Server], instances: [&str; 2]) {
    let is_report = |line: &str| {
        line.contains(&format!("tenant={tenant:?}")) && instances.iter().all(|id| line.contains(id))
    };
    for server in servers {
        wait_until(|| server.process.log().lines().any(is_report));
        assert!(server.total(CONFLICTS) > 0);
    }
}

#[test]
fn concurrent_writers_are_reported_and_a_handover_is_not() {
    let (directories, nats) = ([(); 2].map(|()| tempdir().unwrap()), Nats::start());
    let [first, second] = directories
        .each_ref()
        .map(|directory| Server::start(directory, &["--nats", &nats.address]));
    for server in [&first, &second] {
        server.post("handed over", b"").durable();
        server.wait_until_delivered();
        thread::sleep(Duration::from_millis(2));
    }
    let tenant = "both\n";
    wait_until(|| {
        first.post(tenant, b"").durable();
        second.post(tenant, b"").durable();
        first.total(CONFLICTS) > 0
    });
    wait_for_report(
        tenant,
        &[&first, &second],
        [&first.get_instance(), &second.get_instance()],
    );
    for mut server in [first, second] {
        assert_eq!(server.total("ingest_conflict_check_failures_total"), 0);
        assert!(server.process.terminate().success());
        assert!(!server.process.log().contains("handed over"));
    }
}

#[test]
fn late_delivery_is_reported_after_the_other_instance_has_gone() {
    for is_killed in [false, true] {
        let (directories, nats) = ([(); 2].map(|()| tempdir().unwrap()), Nats::start());
        let start_server =
            |index: usize| Server::start(&directories[index], &["--nats", &nats.address]);
        let offline = Server::start(&directories[0], &[]);
        offline.post("acme", b"older").durable();
        drop(offline);
        let mut second = start_server(1);
        let second_instance = second.post("acme", b"newer").instance.unwrap();
        assert!(second.process.terminate().success());

        let (mut first, mut earlier_log) = (start_server(0), String::new());
        let instances = [&*first.get_instance(), &second_instance];
        if is_killed {
            wait_until(|| nats.count() == 2);
            first.process.kill();
            (earlier_log, first) = (first.process.log(), start_server(0));
        }
        // On a slow machine, the report can come before the kill.
        if !earlier_log.contains("tenant=\"acme\"") {
            wait_for_report("acme", &[&first], instances);
        }
        assert_eq!(nats.bodies(), [b"newer", b"older"]);
    }
}

#[test]
fn held_events_are_reported_while_their_delivery_is_stalled() {
    let users = r#"{ user: blocked, password: p, permissions: { publish: { deny: "audit.>" } } }, { user: free, password: p }"#;
    let nats = Nats::with_config(&format!("authorization {{ users: [{users}] }}"));
    let directories = [(); 2].map(|()| tempdir().unwrap());
    let start_server = |index: usize, user| {
        Server::start(
            &directories[index],
            &["--nats", &format!("nats://{user}:p@{}", nats.address)],
        )
    };
    let (blocked, free) = (start_server(0, "blocked"), start_server(1, "free"));
    free.post("handed over", b"older").durable();
    free.wait_until_delivered();
    thread::sleep(Duration::from_millis(2));
    blocked.post("handed over", b"newer").durable();
    blocked.post("acme", b"older").durable();
    free.post("acme", b"newer").durable();
    wait_for_report(
        "acme",
        &[&blocked, &free],
        [&blocked.get_instance(), &free.get_instance()],
    );
    assert_eq!(blocked.total("ingest_undelivered_events"), 2);
    assert!(!blocked.process.log().contains("handed over"));
}

#[test]
fn failed_check_is_counted_and_stops_no_event() {
    let user =
        r#"{ user: a, password: p, permissions: { publish: { deny: "audit-activity.>" } } }"#;
    let (directory, nats) = (
        tempdir().unwrap(),
        Nats::with_config(&format!("authorization {{ users: [{user}] }}")),
    );
    let server = Server::start(
        &directory,
        &["--nats", &format!("nats://a:p@{}", nats.address)],
    );
    server.post("acme", b"").durable();
    wait_until(|| server.total("ingest_conflict_check_failures_total") > 0);
    server.post("acme", b"").durable();
    server.wait_until_delivered();
}

#[test]
fn shutdown_warns_of_deliveries_that_it_cannot_check() {
    let user =
        r#"{ user: a, password: p, permissions: { publish: { deny: "audit-activity.>" } } }"#;
    let (directory, mut nats) = (
        tempdir().unwrap(),
        Nats::with_config(&format!("authorization {{ users: [{user}] }}")),
    );
    let mut server = Server::start(
        &directory,
        &["--nats", &format!("nats://a:p@{}", nats.address)],
    );
    server.post("acme", b"").durable();
    server.wait_until_delivered();
    nats.process.kill();
    assert!(server.process.terminate().success());
    assert!(server.process.log().contains("not checked for conflicts"));
}

#[test]
fn clean_failover_and_failback_are_no_conflict() {
    let (directories, nats) = ([(); 2].map(|()| tempdir().unwrap()), Nats::start());
    let mut logs = String::new();
    for (index, is_killed) in [(0, true), (1, false), (0, false)] {
        let mut server = Server::start(
            &directories[index],
            &["--shards=1", "--nats", &nats.address],
        );
        server.post("acme", b"").durable();
        server.wait_until_delivered();
        match is_killed {
            true => server.process.kill(),
            false => assert!(server.process.terminate().success()),
        }
        logs += &server.process.log();
    }
    assert!(
        !logs.contains("tenant=") && !logs.contains("not checked"),
        "{logs}"
    );
}
