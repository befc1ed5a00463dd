//! The command line.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use clap::{Parser, value_parser};
use oplog_spool::Options;
use oplog_spool::ingest::IngestOptions;

use crate::nats::NatsArgs;
use crate::sink::MAX_BATCH_EVENTS;
use crate::subjects::Subjects;

/// Stores audit events durably, in order, and can forward them to NATS JetStream.
///
/// POST any body to /events/{tenant}, or NDJSON to /batches/{tenant}. Prometheus metrics are at /metrics,
/// and /healthz says whether it can take events.
#[derive(Parser)]
#[command(version)]
pub struct Args {
    /// Where events are stored; created if absent
    #[arg(long, default_value = "audit-data")]
    pub dir: PathBuf,

    /// The address to serve HTTP on
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:8080")]
    pub listen: SocketAddr,

    /// Require a bearer token from this file, whose lines are TOKEN TENANT... or TOKEN *
    #[arg(long, value_name = "FILE")]
    pub tokens_file: Option<PathBuf>,

    /// Serve HTTPS with this PEM certificate chain
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    pub tls_cert: Option<PathBuf>,

    /// Its PEM private key
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    pub tls_key: Option<PathBuf>,

    #[command(flatten)]
    pub nats: NatsArgs,

    /// End each subject with the tenant's ID, so that a consumer can select one tenant
    #[arg(long, requires = "urls")]
    tenant_subjects: bool,

    /// Do not detect that two instances write for one tenant
    #[arg(long)]
    pub no_conflict_detection: bool,

    /// The JetStream stream, and the first token of its subjects; created if absent
    #[arg(long, value_name = "NAME", default_value = "audit", value_parser = stream_name)]
    stream: String,

    /// The number of shards [default: the directory's own, or 8 for a new one]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=1000))]
    shards: Option<u32>,

    /// Refuse a larger event with 413
    #[arg(long, value_name = "N", default_value_t = 512 << 10)]
    pub max_body_bytes: usize,

    /// Refuse a larger batch with 413
    #[arg(long, value_name = "N", default_value_t = 2 << 20)]
    pub max_batch_bytes: usize,

    /// Answer 503 while this many events of a shard wait for its disk
    #[arg(long, value_name = "N", default_value_t = 16384, value_parser = value_parser!(u32).range(1..))]
    queue_events: u32,

    /// The most disk space that one shard may take [default: no limit]
    #[arg(long, value_name = "N")]
    max_shard_bytes: Option<u64>,

    /// Keep forwarded events this long, to send them again if NATS loses them; 0 keeps none
    #[arg(long, value_name = "N", default_value_t = 600)]
    retain_seconds: u64,

    /// The most that one shard keeps for that
    #[arg(long, value_name = "N", default_value_t = 256 << 20)]
    retain_shard_bytes: u64,

    /// The time that a client has for a request's headers, and again for its body
    #[arg(long, value_name = "N", default_value_t = 10, value_parser = value_parser!(u32).range(1..))]
    pub request_seconds: u32,

    /// The time from SIGTERM or SIGINT to exit, at most
    #[arg(long, value_name = "N", default_value_t = 20, value_parser = value_parser!(u32).range(1..))]
    pub shutdown_seconds: u32,
}

impl Args {
    pub fn get_subjects(&self) -> Subjects {
        Subjects {
            stream: self.stream.clone(),
            has_tenant_token: self.tenant_subjects,
        }
    }

    pub fn ingest_options(&self) -> IngestOptions {
        let mut spool = Options::new();
        if let Some(bytes) = self.max_shard_bytes {
            spool = spool.max_bytes(bytes);
        }
        // Even without `--nats`, since an open without retention discards what earlier runs retained.
        if self.retain_seconds > 0 {
            let time = Duration::from_secs(self.retain_seconds);
            spool = spool.retain_for(time).retain_bytes(self.retain_shard_bytes);
        }
        // A client that gave up on a waiting request would retry, and both would be stored.
        let mut options = IngestOptions::new()
            .retry_writes(false)
            .queue_events(self.queue_events as usize)
            .batch_events(MAX_BATCH_EVENTS)
            .spool(spool);
        if let Some(count) = self.shards {
            options = options.shards(count);
        }
        options
    }
}

fn stream_name(name: &str) -> Result<String, &'static str> {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || c == '-' || c == '_';
    if (1..=64).contains(&name.len()) && name.chars().all(is_plain) {
        Ok(name.into())
    } else {
        Err("use 1 to 64 ASCII letters, digits, '-' and '_'")
    }
}
