//! The options of `capture`.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};
use oplog_spool::bson::Timestamp;

use crate::range::{earliest_ts, latest_ts};
use crate::storage::Storage;
use crate::uri::ShardLogin;

#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  oplog-spool capture queue --uri mongodb://127.0.0.1:27017 --compress"
)]
pub struct Args {
    /// The spool, which is created if it is absent, except by --until now without --from
    pub dir: PathBuf,
    /// The connection string of a replica set or a mongos. The environment keeps a password out of `ps`
    #[arg(long, env = "MONGODB_URI", hide_env_values = true)]
    #[arg(required = cfg!(feature = "mongodb"))]
    pub uri: Option<String>,
    #[command(flatten)]
    pub shard_login: ShardLogin,
    /// Where an empty spool starts, inclusive: T:I, Timestamp(T, I), a 64-bit integer or an RFC
    /// 3339 time; 0:0 is the oldest entry. A start inside a transaction moves back to its first
    /// entry [default: the primary's newest entry]
    #[arg(long, value_name = "TS", value_parser = earliest_ts)]
    pub from: Option<Timestamp>,
    /// Where to stop, inclusive; `now` is the primary's newest entry [default: at SIGINT or SIGTERM]
    #[arg(long, value_name = "TS", value_parser = Until::parse)]
    pub until: Option<Until>,
    /// Drop entries once they are this old, read or not, such as 48h or 7d [default: keep them all]
    #[arg(long, value_name = "TIME", value_parser = window_length)]
    pub keep: Option<Duration>,
    /// Wait while the spool takes this much, such as 50GiB [default: until the disk is full]
    #[arg(long, value_name = "SIZE", value_parser = cap)]
    pub max_bytes: Option<u64>,
    #[command(flatten)]
    pub storage: Storage,
    /// Serve /metrics and /persist at this address, such as 127.0.0.1:9100
    #[arg(long, value_name = "ADDR")]
    pub listen: Option<String>,
    /// Catches a URI without its --uri, which clap would quote, password and all.
    #[arg(hide = true)]
    pub stray: Vec<String>,
}

fn window_length(text: &str) -> Result<Duration> {
    let length = humantime::parse_duration(text)?;
    ensure!(length.as_secs() > 0, "it must be at least a second");
    Ok(length)
}

fn cap(text: &str) -> Result<u64> {
    let bytes = parse_size::parse_size(text)?;
    ensure!(bytes >= 1 << 20, "it must be at least 1MiB");
    Ok(bytes)
}

#[derive(Clone, Copy)]
#[cfg_attr(not(feature = "mongodb"), expect(dead_code))]
pub enum Until {
    Now,
    At(Timestamp),
}

impl Until {
    fn parse(text: &str) -> Result<Until> {
        match text {
            "now" => Ok(Until::Now),
            _ => Ok(Until::At(latest_ts(text)?)),
        }
    }
}
