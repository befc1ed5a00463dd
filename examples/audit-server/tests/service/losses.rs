//! Events that NATS acknowledges and then does not have.

use std::ops::Range;
use std::thread;
use std::time::Duration;

use async_nats::jetstream::stream::Config;
use oplog_spool::ingest::IngestOptions;
use tempfile::{TempDir, tempdir};

use crate::harness::{Nats, Release, Server, wait_until};

/// Large enough for 40 events to span several segments, since events expire by segment.
const LARGE_BODY_BYTES: usize = 100_000;
const ACCOUNT_LIMIT_CONFIG: &str =
    "accounts { A { jetstream { max_file: 450000 }, users: [{ user: a }] } }\nno_auth_user: a";

fn create_bodies(numbers: Range<u8>, body_bytes: usize) -> Vec<Vec<u8>> {
    numbers.map(|number| vec![number; body_bytes]).collect()
}

fn deliver_bodies(server: &Server, bodies: &[Vec<u8>]) {
    for body in bodies {
        server.post("a", body).durable();
    }
    server.wait_until_delivered();
}

fn snapshot_store(nats: &mut Nats) -> TempDir {
    nats.process.terminate();
    let snapshot = nats.copy_of_store();
    nats.restart();
    snapshot
}

/// Stores 20 events that alternate between 100 KB and 100 B, and returns their bodies.
fn store_alternating_backlog(directory: &TempDir) -> Vec<Vec<u8>> {
    let bodies: Vec<_> = (0..20)
        .map(|number| vec![number; [100_000, 100][usize::from(number % 2)]])
        .collect();
    let ingest = IngestOptions::new().shards(1).open(directory).unwrap();
    for body in &bodies {
        ingest.submit("a", body).unwrap();
    }
    bodies
}

fn create_replicated_config(release: Release) -> Config {
    Config {
        num_replicas: 3,
        allow_atomic_publish: release != Release::V2_10,
        duplicate_window: Duration::from_secs(1),
        ..Config::default()
    }
}

#[test]
fn an_account_storage_limit_drops_no_event_of_a_batch() {
    for release in Release::ALL {
        let directory = tempdir().unwrap();
        let mut nats = Nats::named(release, "test", ACCOUNT_LIMIT_CONFIG);
        let bodies = store_alternating_backlog(&directory);
        let server = Server::start(&directory, &["--nats", &nats.address]);
        wait_until(|| {
            server.process.log().contains("cannot publish event")
                || server.total("ingest_undelivered_events") == 0
        });

        nats.process.terminate();
        nats.replace_in_config("450000", "45000000");
        nats.restart();
        server.wait_until_delivered();
        let seqs: Vec<_> = nats.messages().iter().map(|message| message.seq).collect();
        assert_eq!(seqs, Vec::from_iter(1..=20), "{release:?}");
        assert!(nats.bodies() == bodies);
    }
}

#[test]
fn a_storage_limit_drops_no_event_of_a_replicated_batch() {
    let configs = [ACCOUNT_LIMIT_CONFIG, "jetstream { max_file_store: 450000 }"];
    for release in [Release::V2_12, Release::V2_15] {
        for config in configs {
            let (directory, mut cluster) = (
                tempdir().unwrap(),
                Nats::start_cluster_with_config(release, config),
            );
            cluster[0].configure_stream(create_replicated_config(release));
            let bodies = store_alternating_backlog(&directory);
            let server = Server::start(&directory, &["--nats", &cluster[0].address]);
            wait_until(|| {
                server.process.log().contains("cannot publish event")
                    || server.total("ingest_undelivered_events") == 0
            });

            for nats in &mut cluster {
                nats.process.terminate();
            }
            for nats in &mut cluster {
                nats.replace_in_config("450000", "45000000");
                nats.restart();
            }
            // The stream can be read once this event has arrived.
            deliver_bodies(&server, &[b"last".into()]);
            let seqs: Vec<_> = cluster[0]
                .messages()
                .iter()
                .map(|message| message.seq)
                .collect();
            assert_eq!(
                seqs,
                Vec::from_iter(1..=bodies.len() as u64 + 1),
                "{release:?} with {config}"
            );
        }
    }
}

/// No reconnection prompts the server to ask, so only the stream's check of
/// `Nats-Expected-Last-Subject-Sequence` can reveal the loss.
#[test]
fn a_replicated_stream_rejects_a_new_event_on_a_subject_that_has_lost_all_messages() {
    for release in Release::ALL {
        let (directory, cluster) = (tempdir().unwrap(), Nats::cluster(release));
        let nats = &cluster[0];
        nats.configure_stream(create_replicated_config(release));
        // It keeps the stream's first sequence below the shard's messages.
        nats.publish_with_id("first", b"other");
        let server = Server::start(&directory, &["--shards=1", "--nats", &nats.address]);
        let subject = format!("audit.{}.0", server.process.logged_after("instance="));
        let bodies = create_bodies(0..5, 1);
        deliver_bodies(&server, &bodies[..3]);
        // The expected sequence is first the stream's last, and then below it.
        for index in [3, 4] {
            if index == 4 {
                nats.publish_with_id("last", b"other");
            }
            nats.purge_subject(&subject);
            deliver_bodies(&server, &bodies[index..=index]);
            let mut stored = nats.bodies();
            stored.retain(|body| body != b"other");
            assert_eq!(stored, bodies[..=index], "{release:?}");
        }
    }
}

#[test]
fn a_run_without_nats_keeps_the_retained_events() {
    let (directory, mut nats) = (tempdir().unwrap(), Nats::start());
    let (address, bodies) = (nats.address.clone(), create_bodies(0..5, 1));
    let mut server = Server::start(&directory, &["--nats", &address]);
    deliver_bodies(&server, &bodies);
    assert!(server.process.terminate().success());
    nats.process.kill();
    nats.replace_store(None);
    assert!(Server::start(&directory, &[]).process.terminate().success());

    nats.restart();
    let server = Server::start(&directory, &["--nats", &address]);
    wait_until(|| server.total("ingest_lost_events_total") + nats.count() >= 5);
    assert_eq!(nats.bodies(), bodies);
}

#[test]
fn retained_events_outlast_an_outage_longer_than_the_retention_time() {
    let (directory, mut nats) = (tempdir().unwrap(), Nats::start());
    let bodies = create_bodies(0..80, LARGE_BODY_BYTES);
    let args = ["--shards=1", "--retain-seconds=8", "--nats", &nats.address];
    let server = Server::start(&directory, &args);
    deliver_bodies(&server, &bodies[..40]);
    let snapshot = snapshot_store(&mut nats);
    wait_until(|| server.process.log().matches("connected to NATS").count() == 2);
    deliver_bodies(&server, &bodies[40..]);

    nats.process.kill();
    nats.replace_store(Some(&snapshot));
    thread::sleep(Duration::from_secs(18));
    nats.restart();
    wait_until(|| nats.count() >= 80 || server.total("ingest_lost_events_total") > 0);
    assert_eq!(server.total("ingest_lost_events_total"), 0);
    assert!(nats.bodies() == bodies);
}

#[test]
fn lost_events_that_are_not_retained_are_counted() {
    let (directory, mut nats) = (tempdir().unwrap(), Nats::start());
    let args = ["--shards=1", "--retain-seconds=0", "--nats", &nats.address];
    let server = Server::start(&directory, &args);
    deliver_bodies(&server, &create_bodies(0..5, 1));
    nats.process.kill();
    nats.replace_store(None);
    nats.restart();
    wait_until(|| server.total("ingest_lost_events_total") + nats.count() >= 5);
    assert_eq!(server.total("ingest_lost_events_total"), 5);
}

#[test]
fn a_power_loss_for_both_refills_an_empty_subject_of_a_stream_with_limits() {
    // With 3, the limit has also removed events of the shard, which must not be sent again.
    for (release, removed_count) in Release::ALL.into_iter().zip([3, 0, 3]) {
        let (directory, mut nats) = (tempdir().unwrap(), Nats::of(release));
        nats.configure_stream(Config {
            max_messages: 6,
            duplicate_window: Duration::from_millis(100),
            ..Config::default()
        });
        let address = nats.address.clone();
        let start_server = || Server::start(&directory, &["--shards=1", "--nats", &address]);
        let mut server = start_server();
        deliver_bodies(&server, &create_bodies(0..removed_count, 1));
        for number in 0..7 {
            nats.publish_with_id(&number.to_string(), b"other");
        }
        let snapshot = snapshot_store(&mut nats);
        let lost_bodies = create_bodies(10..15, 1);
        deliver_bodies(&server, &lost_bodies);

        server.process.kill();
        nats.process.kill();
        nats.replace_store(Some(&snapshot));
        nats.restart();
        let server = start_server();
        wait_until(|| server.total("ingest_redelivered_total") >= 5);
        assert_eq!(nats.bodies()[1..], lost_bodies);
        assert_eq!(server.total("ingest_redelivered_total"), 5);
        assert_eq!(server.total("ingest_lost_events_total"), 0);
    }
}

#[test]
fn a_deleted_last_message_is_stored_again_after_a_restart() {
    for release in Release::ALL {
        let (directory, nats) = (tempdir().unwrap(), Nats::of(release));
        nats.configure_stream(Config {
            duplicate_window: Duration::from_secs(4),
            ..Config::default()
        });
        let (args, bodies) = (
            ["--shards=1", "--nats", &nats.address],
            create_bodies(0..4, 1),
        );
        let mut server = Server::start(&directory, &args);
        deliver_bodies(&server, &bodies[..3]);
        server.process.terminate();
        nats.delete_message(3);

        let server = Server::start(&directory, &args);
        deliver_bodies(&server, &bodies[3..]);
        assert_eq!(nats.bodies(), bodies, "{release:?}");
        assert_eq!(server.total("ingest_redelivered_total"), 1);
    }
}

#[test]
fn a_delete_marker_neither_stalls_a_shard_nor_repeats_expired_events() {
    for release in [Release::V2_12, Release::V2_15] {
        let (directory, nats) = (tempdir().unwrap(), Nats::of(release));
        let configure_max_age = |max_age| {
            nats.configure_stream(Config {
                max_age,
                allow_message_ttl: true,
                allow_rollup: true,
                subject_delete_marker_ttl: Some(Duration::from_secs(600)),
                duplicate_window: Duration::from_millis(100),
                ..Config::default()
            })
        };
        configure_max_age(Duration::from_secs(1));
        let server = Server::start(&directory, &["--shards=1", "--nats", &nats.address]);
        deliver_bodies(&server, &[b"expired".into()]);
        wait_until(|| nats.has_delete_marker());
        configure_max_age(Duration::from_secs(600));

        deliver_bodies(&server, &[b"new".into()]);
        assert_eq!(nats.bodies(), [b"new"]);
        assert_eq!(server.total("ingest_lost_events_total"), 0);
    }
}
