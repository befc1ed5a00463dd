//! `--tenant-subjects`.

use std::thread;
use std::time::Duration;

use async_nats::jetstream::stream::Config;
use tempfile::tempdir;

use crate::harness::{Nats, Release, Server, wait_until};

#[test]
fn each_tenant_has_one_token_and_the_option_can_change() {
    let (directory, nats) = (tempdir().unwrap(), Nats::start());
    let window = Duration::from_millis(100);
    nats.configure_stream(Config {
        duplicate_window: window,
        allow_atomic_publish: true,
        ..Config::default()
    });
    let mut expected = Vec::new();
    for has_option in [false, true, true, false] {
        let args = ["--shards=1", "--nats", &nats.address, "--tenant-subjects"];
        let server = Server::start(&directory, &args[..3 + usize::from(has_option)]);
        server.send("/batches/acme", &[], b"1\n2").durable();
        server.post("a.* >", b"").durable();
        server.post(&"a".repeat(4096), b"").durable();
        // `head -c 4096 /dev/zero | tr '\0' a | sha256sum` gives the digits.
        for token in [
            ".acme",
            ".acme",
            ".a%2E%2A%20%3E",
            "._c93eee2d0db02f10acc7460d9576e122",
        ] {
            expected.push(format!(
                "audit.{}.0{}",
                server.get_instance(),
                if has_option { token } else { "" }
            ));
        }
        server.wait_until_delivered();
        thread::sleep(2 * window);
    }
    let messages = nats.messages();
    assert_eq!(
        Vec::from_iter(messages.iter().map(|message| message.subject.clone())),
        expected
    );
    assert!(messages[4].is_in_batch);
}

#[test]
fn events_that_nats_lost_are_sent_again() {
    for release in [Release::V2_12, Release::V2_15] {
        let (directory, mut nats) = (tempdir().unwrap(), Nats::of(release));
        let server = Server::start(
            &directory,
            &["--shards=1", "--tenant-subjects", "--nats", &nats.address],
        );
        server.post("a", b"1").durable();
        server.wait_until_delivered();
        nats.process.terminate();
        let earlier_store = nats.copy_of_store();
        nats.restart();
        server.post("b", b"2").durable();
        server.wait_until_delivered();
        nats.process.kill();
        server.post("c", b"3").durable();
        nats.replace_store(Some(&earlier_store));
        nats.restart();
        wait_until(|| nats.count() == 3);
        assert_eq!(nats.bodies().concat(), b"123");
    }
}

#[test]
fn unsuitable_stream_is_named_and_left_alone() {
    for (release, expected) in [
        (Release::V2_10, "needs NATS 2.11"),
        (Release::V2_15, "needs the subject audit.*.*.*"),
    ] {
        let (directory, nats) = (tempdir().unwrap(), Nats::of(release));
        let server = Server::start(&directory, &["--nats", &nats.address]);
        server.post("a", b"").durable();
        server.wait_until_delivered();
        drop(server);
        let server = Server::start(&directory, &["--tenant-subjects", "--nats", &nats.address]);
        wait_until(|| server.process.log().contains(expected));
    }
}
