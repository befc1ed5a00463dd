//! A SeaweedFS server on loopback, with one bucket.

use std::fs;
use std::process::Command;

use futures_lite::StreamExt;
use object_store::aws::{AmazonS3, AmazonS3Builder};
use object_store::path::Path;
use object_store::{ObjectStore, ObjectStoreExt};
use tempfile::TempDir;

use crate::process::{Process, wait_until};
use crate::server::{block_on, find_unused_port};

const PROGRAM: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/target/seaweedfs/bin/weed");
const SERVICES: [&str; 4] = ["master", "volume", "filer", "s3"];
const IDENTITIES: &str = r#"{"identities": [{"name": "test", "actions": ["Admin", "Read", "Write", "List"],
    "credentials": [{"accessKey": "key", "secretKey": "secret"}]}]}"#;

pub struct S3Server {
    process: Option<Process>,
    endpoint: String,
    client: AmazonS3,
    _dir: TempDir,
}

impl S3Server {
    pub fn start() -> S3Server {
        let (dir, ports) = (
            TempDir::new().unwrap(),
            SERVICES.map(|_| find_unused_port()),
        );
        let locate = |name: &str| dir.path().join(name).display().to_string();
        fs::write(locate("s3.json"), IDENTITIES).unwrap();
        let mut command = Command::new(PROGRAM);
        command.args([
            "server",
            "-s3",
            "-ip=127.0.0.1",
            "-ip.bind=127.0.0.1",
            "-master.telemetry=false",
        ]);
        command.args([
            "-s3.port.iceberg=0",
            "-master.volumeSizeLimitMB=64",
            "-volume.max=50",
            "-master.electionTimeout=1s",
        ]);
        command.arg(format!("-dir={}", locate("")));
        command.arg(format!("-s3.config={}", locate("s3.json")));
        command.args(["filer", "s3"].map(|it| format!("-{it}.localSocket={}.sock", locate(it))));
        for (service, port) in SERVICES.iter().zip(ports) {
            command.arg(format!("-{service}.port={port}"));
            command.arg(format!("-{service}.port.grpc={}", find_unused_port()));
        }
        let mut process = Process::spawn(command.current_dir(&dir));
        let endpoint = format!("http://127.0.0.1:{}", ports[3]);
        let builder = AmazonS3Builder::new()
            .with_endpoint(&endpoint)
            .with_allow_http(true)
            .with_bucket_name("bucket");
        let client = builder
            .with_access_key_id("key")
            .with_secret_access_key("secret")
            .build()
            .unwrap();
        // The first put of an administrator creates the bucket, and later ones wait for its volumes.
        wait_until(|| {
            assert!(!process.has_exited(), "{}", process.read_output());
            let put = |_| block_on(client.put(&"probe".into(), vec![0; 4096].into())).is_ok();
            (0..3).all(put)
        });
        S3Server {
            process: Some(process),
            endpoint,
            client,
            _dir: dir,
        }
    }

    /// With explicit keys, a client never asks a metadata service for credentials.
    pub fn list_variables(&self) -> Vec<(&'static str, String)> {
        vec![
            ("AWS_ENDPOINT_URL", self.endpoint.clone()),
            ("AWS_ALLOW_HTTP", "true".into()),
            ("AWS_ACCESS_KEY_ID", "key".into()),
            ("AWS_SECRET_ACCESS_KEY", "secret".into()),
            ("AWS_TIMEOUT", "5s".into()),
        ]
    }

    pub fn send_signal(&mut self, name: &str) {
        self.process = self.process.take().map(|it| it.send_signal(name));
    }

    pub fn list_keys(&self, prefix: &str) -> Vec<String> {
        let objects = self.client.list(Some(&prefix.into()));
        block_on(objects.map(|it| it.unwrap().location.to_string()).collect())
    }

    pub fn get_object(&self, key: &str) -> Vec<u8> {
        block_on(async { self.client.get(&Path::from(key)).await?.bytes().await })
            .unwrap()
            .into()
    }

    pub fn put_object(&self, key: &str, bytes: Vec<u8>) {
        block_on(self.client.put(&key.into(), bytes.into())).unwrap();
    }

    pub fn delete_object(&self, key: &str) {
        block_on(self.client.delete(&key.into())).unwrap();
    }
}
