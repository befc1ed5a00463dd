//! The options of `migrate`.

use std::num::NonZero;
use std::path::PathBuf;

use crate::filter::{Filter, parse_namespace};
use crate::limits::{parse_parallelism, parse_rate};
use crate::rename::Renames;
use crate::storage::Storage;
use crate::uri::{ShardLogin, Sides};

#[derive(clap::Args)]
#[command(after_help = "Example:\n  \
    oplog-spool migrate move --source mongodb://127.0.0.1:27017 --target mongodb://127.0.0.1:27018\n\n\
    Wait for the line that begins with `in sync:`. Then stop the application's writes, and run the\n\
    command with --until now in another terminal. After any failure, run the same command again.")]
#[command(mut_args(waive_for_status))]
pub struct Args {
    /// Where the migration keeps its spool. It is created if it is absent
    pub dir: PathBuf,
    #[command(flatten)]
    pub sides: Sides,
    #[command(flatten)]
    pub shard_login: ShardLogin,
    /// Finish the migration, once writes to the source have stopped. If another process is running
    /// it, that one cuts over and exits [default: follow until SIGINT or SIGTERM]
    #[arg(long, value_name = "now", value_parser = ["now"], hide_possible_values = true)]
    pub until: Option<String>,
    /// Only check that the migration can begin, and write nothing
    #[arg(long, conflicts_with = "until")]
    pub check: bool,
    /// Make the whole source reject user writes before the last entries are applied. The block is
    /// lifted if the cutover fails
    #[arg(long, requires = "until")]
    pub block_writes: bool,
    /// Do not compare the target with the source. Give it to --until now too, which otherwise
    /// compares everything while writes are stopped
    #[arg(long)]
    pub no_verify: bool,
    /// Drop the target's copy of this database or collection, and copy it again. It may be repeated
    #[arg(long, value_name = "DB[.COLLECTION]", value_parser = parse_namespace, conflicts_with = "check")]
    pub recopy: Vec<String>,
    /// At the cutover, copy the users and roles of the selected databases that the target lacks
    #[arg(long)]
    pub users: bool,
    /// After a cutover, replicate the target's new writes back to the source. Give the same URIs,
    /// filter and renames, and add --until now to cut back
    #[arg(long)]
    pub reverse: bool,
    /// End the migration for good: stop it, lift its write block, remove its state from the target,
    /// and list the collections that it created
    #[arg(long, conflicts_with_all = ["until", "check", "listen", "recopy", "status"])]
    pub abort: bool,
    /// With --abort, also drop those collections
    #[arg(long, requires = "abort", conflicts_with = "reverse")]
    pub drop_collections: bool,
    /// Read at most this many bytes of documents a second from the source, such as 50MiB [default:
    /// no limit]
    #[arg(long, value_name = "SIZE", value_parser = parse_rate)]
    pub max_copy_rate: Option<NonZero<u64>>,
    /// Copy or verify this many ranges at a time, from 1 to 64 [default: 8]
    #[arg(long, value_name = "N", value_parser = parse_parallelism)]
    pub parallelism: Option<NonZero<u8>>,
    /// Print the migration's state as one JSON object, whether or not it is running
    #[arg(long, conflicts_with_all = ["until", "check", "listen", "recopy"])]
    pub status: bool,
    #[command(flatten)]
    pub filter: Filter,
    #[command(flatten)]
    pub renames: Renames,
    #[command(flatten)]
    pub storage: Storage,
    /// Serve /metrics at this address, such as 127.0.0.1:9100
    #[arg(long, value_name = "ADDR")]
    pub listen: Option<String>,
    /// Catches a URI without its option, which clap would quote, password and all.
    #[arg(hide = true)]
    pub stray: Vec<String>,
}

/// `--status` connects to no server.
fn waive_for_status(arg: clap::Arg) -> clap::Arg {
    if arg.is_required_set() && !arg.is_positional() {
        arg.required(false).required_unless_present("status")
    } else {
        arg
    }
}
