//! Checks for the commands that take a connection string.

use std::path::Path;

use anyhow::{Result, ensure};

/// The two deployments of `migrate` and `compare`.
#[derive(clap::Args)]
#[group(skip)]
pub struct Sides {
    /// The source's connection string. The environment keeps a password out of `ps`
    #[arg(long, value_name = "URI", env = "MONGODB_URI", hide_env_values = true)]
    #[arg(required = cfg!(feature = "mongodb"))]
    pub source: Option<String>,
    /// The target's connection string
    #[arg(
        long,
        value_name = "URI",
        env = "MONGODB_TARGET_URI",
        hide_env_values = true
    )]
    #[arg(required = cfg!(feature = "mongodb"))]
    pub target: Option<String>,
}

#[cfg(feature = "mongodb")]
impl Sides {
    pub fn uris(&self) -> (&str, &str) {
        let [source, target] =
            [&self.source, &self.target].map(|uri| uri.as_deref().unwrap_or_default());
        (source, target)
    }
}

/// How `capture`, `migrate` and `backup` log in to the shards of a cluster.
#[derive(clap::Args)]
#[group(skip)]
pub struct ShardLogin {
    /// The login for the shards of a sharded cluster, which has the authentication database admin.
    /// The environment keeps it out of `ps` [default: that of the connection string]
    #[arg(
        long,
        value_name = "USER:PASSWORD",
        env = "MONGODB_SHARD_CREDENTIALS",
        hide_env_values = true
    )]
    pub shard_credentials: Option<String>,
}

/// Refuses a URI that lacks its option, without quoting it and its password.
pub fn check(dir: &Path, stray: &[String], options: &str) -> Result<()> {
    ensure!(
        stray.is_empty() && !dir.to_string_lossy().contains("://"),
        "give one directory, and put each connection string after {options} or in the environment \
         variable that --help names"
    );
    Ok(())
}

#[cfg(not(feature = "mongodb"))]
pub fn no_driver(command: &str) -> String {
    format!(
        "this build has no MongoDB driver, which {command} needs. In the source directory, run: \
         cargo install --locked --path . --features mongodb"
    )
}
