//! The options of `replay`.

use std::time::Duration;

use oplog_spool::bson::Timestamp;

use crate::range::{Range, latest_ts};
use crate::rename::Renames;

#[derive(clap::Args)]
#[command(after_help = "Examples:\n  \
    oplog-spool replay queue --uri mongodb://127.0.0.1:27018 --follow\n  \
    oplog-spool replay queue --uri mongodb://127.0.0.1:27018 --dump-ended 2024-05-01T02:10:00Z \
    --before-ts 1714564800:7 --arm-ttl\n\n\
    Run the same command again to go on after any failure. Nothing in the spool is moved.")]
pub struct Args {
    #[command(flatten)]
    pub range: Range,
    #[command(flatten)]
    pub renames: Renames,
    /// The target's connection string. The environment keeps a password out of `ps`
    // Not capture's variable, which names the source.
    #[arg(long, env = "MONGODB_TARGET_URI", hide_env_values = true)]
    #[arg(required = cfg!(feature = "mongodb"))]
    pub uri: Option<String>,
    /// The target is a restored dump, which had ended by this time. Only until then may its
    /// documents be missing or ahead
    #[arg(long, value_name = "TS", value_parser = latest_ts)]
    pub dump_ended: Option<Timestamp>,
    /// Apply each entry only once it is this old, such as 1h
    #[arg(long, value_name = "TIME", value_parser = humantime::parse_duration, requires = "follow")]
    pub delay: Option<Duration>,
    /// At the end, let the target's TTL indexes delete documents again
    #[arg(long, conflicts_with = "follow")]
    pub arm_ttl: bool,
    /// Only do that, and apply no entry. Use it after a replay that cannot go on
    #[arg(long, conflicts_with_all = ["follow", "restart"])]
    pub arm_ttl_only: bool,
    /// The target is a restored volume snapshot of the source, and not the source itself
    #[arg(long)]
    pub target_is_snapshot: bool,
    /// Forget the position, the filter and the renames that are stored on the target
    #[arg(long)]
    pub restart: bool,
    /// Serve /metrics at this address, such as 127.0.0.1:9101
    #[arg(long, value_name = "ADDR")]
    pub listen: Option<String>,
    /// Catches a URI without its --uri, which clap would quote, password and all.
    #[arg(hide = true)]
    pub stray: Vec<String>,
}
