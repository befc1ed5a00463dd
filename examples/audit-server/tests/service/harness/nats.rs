//! A real `nats-server`, and what its stream holds.

use std::fs;
use std::net::TcpListener;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use async_nats::jetstream::message::{PublishMessage, StreamMessage};
use async_nats::jetstream::stream::{Config, RawMessageErrorKind};
use async_nats::jetstream::{self, Context};
use percent_encoding::percent_decode_str;
use tempfile::TempDir;
use tokio::runtime::Runtime;

use super::{Process, wait_for, wait_until};

const STREAM: &str = "audit";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Release {
    /// Has no atomic batches.
    V2_10,
    /// Its batches are atomic only on a replicated stream.
    V2_12,
    V2_15,
}

impl Release {
    pub const ALL: [Release; 3] = [Release::V2_10, Release::V2_12, Release::V2_15];
}

pub struct Nats {
    pub name: String,
    release: Release,
    pub process: Process,
    pub address: String,
    dir: TempDir,
}

#[derive(Debug)]
pub struct Message {
    pub subject: String,
    pub id: String,
    pub tenant: String,
    pub shard: u64,
    pub seq: u64,
    pub body: Vec<u8>,
    pub is_in_batch: bool,
}

impl From<StreamMessage> for Message {
    fn from(message: StreamMessage) -> Message {
        let header = |name: &str| message.headers.get(name).unwrap().as_str();
        Message {
            subject: message.subject.to_string(),
            id: header("Nats-Msg-Id").into(),
            tenant: percent_decode_str(header("Audit-Tenant"))
                .decode_utf8()
                .unwrap()
                .into(),
            shard: message.subject.split('.').nth(2).unwrap().parse().unwrap(),
            seq: header("Audit-Seq").parse().unwrap(),
            body: message.payload.to_vec(),
            is_in_batch: message.headers.get("Nats-Batch-Id").is_some(),
        }
    }
}

fn is_delete_marker(message: &StreamMessage) -> bool {
    message.headers.get("Nats-Marker-Reason").is_some()
}

/// Returns the process and the address that it took.
fn launch(release: Release, dir: &TempDir, port: &str) -> (Process, String) {
    let version = match release {
        Release::V2_10 => "2.10",
        Release::V2_12 => "2.12",
        Release::V2_15 => "2.15",
    };
    let home = env!("CARGO_MANIFEST_DIR");
    let mut command = Command::new(format!(
        "{home}/target/nats-server-{version}/bin/nats-server"
    ));
    command
        .current_dir(dir)
        .args(["--config", "nats.conf", "--jetstream", "--store_dir", "."]);
    let process = Process::spawn(command.args(["--addr", "127.0.0.1", "--port", port]));
    let address = process.logged_after("Listening for client connections on ");
    (process, address)
}

fn write_config(directory: &TempDir, name: &str, config: &str) {
    let text = format!("server_name: {name}\n{config}\n");
    fs::write(directory.path().join("nats.conf"), text).unwrap();
}

fn copy_store(from: &Path, to: &Path) {
    let mut copy = Command::new("cp");
    copy.arg("-R").arg(from.join("jetstream")).arg(to);
    assert!(copy.status().unwrap().success());
}

impl Nats {
    pub fn start() -> Nats {
        Nats::of(Release::V2_15)
    }

    pub fn of(release: Release) -> Nats {
        Nats::named(release, "test", "")
    }

    /// Three servers, once they can host a replicated stream.
    pub fn cluster(release: Release) -> [Nats; 3] {
        Nats::start_cluster_with_config(release, "")
    }

    /// Like [`Nats::cluster`], with `config` added to each server's configuration file.
    pub fn start_cluster_with_config(release: Release, config: &str) -> [Nats; 3] {
        // A new 2.10 cluster can elect a leader and still never create a stream.
        (0..3)
            .map(|_| Nats::start_cluster(release, config))
            .find(|servers| servers[0].probe_replication())
            .expect("3 new clusters failed to create a stream with 3 replicas")
    }

    /// Whether a stream with three replicas can be created within 15 seconds.
    fn probe_replication(&self) -> bool {
        let config = Config {
            name: "probe".into(),
            num_replicas: 3,
            ..Config::default()
        };
        let deadline = Instant::now() + Duration::from_secs(15);
        wait_for(|| {
            let is_created = self
                .with_jetstream(async |jetstream| jetstream.create_stream(&config).await.is_ok());
            (is_created || Instant::now() > deadline).then_some(is_created)
        })
    }

    /// Returns once the servers have elected a leader.
    fn start_cluster(release: Release, config: &str) -> [Nats; 3] {
        // Each must be given the others' ports, so none can choose its own.
        let listeners = [(); 3].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
        let addresses = listeners.map(|listener| listener.local_addr().unwrap());
        let routes = addresses.map(|address| format!("nats://{address}"));
        let servers = addresses.map(|address| {
            let cluster = format!(
                "cluster {{ name: test, listen: \"{address}\", routes: {routes:?} }}\n{config}"
            );
            Nats::named(release, &format!("test-{}", address.port()), &cluster)
        });
        // A member that joins late may never log the leader.
        wait_until(|| {
            servers
                .iter()
                .any(|nats| nats.process.log().contains("metadata leader"))
        });
        servers
    }

    pub fn with_config(config: &str) -> Nats {
        Nats::named(Release::V2_15, "test", config)
    }

    pub fn named(release: Release, name: &str, config: &str) -> Nats {
        let dir = TempDir::new().unwrap();
        write_config(&dir, name, config);
        let (process, address) = launch(release, &dir, "-1");
        Nats {
            name: name.into(),
            release,
            process,
            address,
            dir,
        }
    }

    /// Takes effect at the next restart.
    pub fn replace_in_config(&self, old_text: &str, new_text: &str) {
        let path = self.dir.path().join("nats.conf");
        let config = fs::read_to_string(&path).unwrap();
        fs::write(path, config.replace(old_text, new_text)).unwrap();
    }

    /// Starts it again after a kill, on the same port and files.
    pub fn restart(&mut self) {
        (self.process, _) = launch(
            self.release,
            &self.dir,
            self.address.rsplit(':').next().unwrap(),
        );
    }

    /// It must not be running.
    pub fn copy_of_store(&self) -> TempDir {
        let copy = TempDir::new().unwrap();
        copy_store(self.dir.path(), copy.path());
        copy
    }

    /// Takes it back to an earlier copy, or to nothing, as a power cut can.
    pub fn replace_store(&self, earlier: Option<&TempDir>) {
        fs::remove_dir_all(self.dir.path().join("jetstream")).unwrap();
        if let Some(earlier) = earlier {
            copy_store(earlier.path(), self.dir.path());
        }
    }

    /// The name of the server that leads the stream.
    pub fn leader(&self) -> String {
        self.with_jetstream(async |jetstream| {
            let stream = jetstream.get_stream(STREAM).await.unwrap();
            stream
                .cached_info()
                .cluster
                .clone()
                .unwrap()
                .leader
                .unwrap()
        })
    }

    pub fn count(&self) -> u64 {
        self.with_jetstream(async |jetstream| {
            let stream = jetstream.get_stream(STREAM).await;
            stream.map_or(0, |stream| stream.cached_info().state.messages)
        })
    }

    /// On a subject that is no shard's.
    pub fn publish_with_id(&self, id: &str, body: &[u8]) {
        let message = PublishMessage::build()
            .message_id(id)
            .header("Audit-Tenant", "a")
            .header("Audit-Seq", "1")
            .payload(body.to_vec().into());
        self.with_jetstream(async |jetstream| {
            let sent = jetstream.send_publish("audit.other.0", message).await;
            sent.unwrap().await.unwrap();
        });
    }

    pub fn delete_message(&self, sequence: u64) {
        self.with_jetstream(async |jetstream| {
            let stream = jetstream.get_stream(STREAM).await.unwrap();
            assert!(stream.delete_message(sequence).await.unwrap());
        });
    }

    pub fn purge_subject(&self, subject: &str) {
        self.with_jetstream(async |jetstream| {
            let stream = jetstream.get_stream(STREAM).await.unwrap();
            assert!(stream.purge().filter(subject).await.unwrap().purged > 0);
        });
    }

    pub fn has_delete_marker(&self) -> bool {
        self.with_jetstream(async |jetstream| {
            let stream = jetstream.get_stream(STREAM).await.unwrap();
            let last = stream.get_last_raw_message_by_subject("audit.>").await;
            last.is_ok_and(|message| is_delete_marker(&message))
        })
    }

    fn with_jetstream<T>(&self, work: impl AsyncFnOnce(Context) -> T) -> T {
        Runtime::new().unwrap().block_on(async {
            work(jetstream::new(
                async_nats::connect(&self.address).await.unwrap(),
            ))
            .await
        })
    }

    /// Creates the stream or changes its settings, as an operator would.
    pub fn configure_stream(&self, settings: Config) {
        let config = Config {
            name: STREAM.into(),
            subjects: vec![format!("{STREAM}.>")],
            ..settings
        };
        // A new cluster refuses until its members have all reported to the leader.
        wait_until(|| {
            self.with_jetstream(async |jetstream| {
                jetstream.get_or_create_stream(config.clone()).await.is_ok()
                    && jetstream.update_stream(&config).await.is_ok()
            })
        });
    }

    pub fn messages(&self) -> Vec<Message> {
        self.with_jetstream(async |jetstream| {
            let stream = jetstream.get_stream(STREAM).await.unwrap();
            let mut messages = Vec::new();
            let state = &stream.cached_info().state;
            for sequence in state.first_sequence.max(1)..=state.last_sequence {
                match stream.get_raw_message(sequence).await {
                    Ok(message) if is_delete_marker(&message) => {}
                    Err(error) if error.kind() == RawMessageErrorKind::NoMessageFound => {}
                    result => messages.push(result.unwrap().into()),
                }
            }
            messages
        })
    }

    pub fn bodies(&self) -> Vec<Vec<u8>> {
        self.messages()
            .into_iter()
            .map(|message| message.body)
            .collect()
    }
}
