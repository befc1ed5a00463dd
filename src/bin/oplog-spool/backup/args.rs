//! The options of `backup`.

use std::num::NonZero;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};

use crate::filter::Filter;
use crate::limits::{parse_parallelism, parse_rate};
use crate::uri::ShardLogin;

#[derive(clap::Args)]
#[command(after_help = "Example:\n  \
    oplog-spool backup backups --source mongodb://127.0.0.1:27017 --keep 7d\n\n\
    Leave it running. A restore is possible from the line that begins with `restorable:`.")]
pub struct Args {
    /// Where the backup is kept. It is created if it is absent. --list also takes an s3:// URL
    pub dir: PathBuf,
    /// The source's connection string. The environment keeps a password out of `ps`
    #[arg(long, value_name = "URI", env = "MONGODB_URI", hide_env_values = true)]
    #[cfg_attr(feature = "mongodb", arg(required_unless_present = "list"))]
    pub source: Option<String>,
    #[command(flatten)]
    pub shard_login: ShardLogin,
    /// The time between two snapshots [default: 24h]
    #[arg(long, value_name = "DURATION", value_parser = parse_interval)]
    pub snapshot_every: Option<Duration>,
    /// Keep this much time restorable, such as 7d, and delete what is older [default: delete nothing]
    #[arg(long, value_name = "DURATION", value_parser = parse_interval)]
    pub keep: Option<Duration>,
    /// Keep a copy in object storage, with the endpoint and credentials of the AWS_ variables
    #[arg(long, value_name = "s3://BUCKET/PREFIX")]
    pub upload: Option<String>,
    /// How often new oplog entries are uploaded [default: 10s]
    #[arg(long, value_name = "DURATION", value_parser = parse_interval, requires = "upload")]
    pub upload_every: Option<Duration>,
    /// Give each snapshot the users and roles of the selected databases, with their credentials
    #[arg(long)]
    pub users: bool,
    /// Read at most this many bytes of documents a second for a snapshot, such as 50MiB [default: no
    /// limit]
    #[arg(long, value_name = "SIZE", value_parser = parse_rate)]
    pub max_copy_rate: Option<NonZero<u64>>,
    /// Read this many ranges at a time, from 1 to 64 [default: 8]
    #[arg(long, value_name = "N", value_parser = parse_parallelism)]
    pub parallelism: Option<NonZero<u8>>,
    #[command(flatten)]
    pub filter: Filter,
    /// Serve /metrics at this address, such as 127.0.0.1:9100
    #[arg(long, value_name = "ADDR")]
    pub listen: Option<String>,
    /// Print the snapshots and the restorable times, whether or not the backup is running
    #[arg(long)]
    pub list: bool,
    /// With --list, print JSON
    #[arg(long, requires = "list")]
    pub json: bool,
    /// Catches a URI without its option, which clap would quote, password and all.
    #[arg(hide = true)]
    pub stray: Vec<String>,
}

fn parse_interval(text: &str) -> Result<Duration> {
    let interval = humantime::parse_duration(text)?;
    ensure!(interval >= Duration::from_secs(1), "it must be at least 1s");
    Ok(interval)
}
