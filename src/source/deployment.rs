//! The oplogs of a deployment: a replica set has one, and a sharded cluster has one for each shard.

use std::fmt;
use std::sync::Arc;

use tokio_util::sync::CancellationToken;

use super::cluster::Cluster;
use super::oplog::Oplog;
use crate::mongo::client::Client;
use crate::mongo::error::{CommandError, CommandResult};
use crate::{OpTime, Result};

/// What a [`Capturer`](crate::capture::Capturer) follows: a replica set, or a sharded cluster of
/// MongoDB 6.0 or later.
#[derive(Clone)]
pub struct Source(pub(crate) Deployment);

#[derive(Clone)]
pub(crate) enum Deployment {
    ReplicaSet(Oplog),
    Cluster(Arc<Cluster>),
}

impl Source {
    /// Connects as [`Oplog::connect`] does, and also to a `mongos`. That cluster's shards then get
    /// the URI's options, and its credentials unless `shard_credentials` has `user:password`.
    pub fn connect(uri: &str, shard_credentials: Option<&str>) -> Result<Source> {
        Source::new(
            Client::connect(uri, CancellationToken::new())?,
            shard_credentials,
        )
    }

    pub(crate) fn new(client: Arc<Client>, shard_credentials: Option<&str>) -> Result<Source> {
        if !client.is_sharded {
            return Ok(Oplog::new(client)?.into());
        }
        let cluster = Cluster::new(client, shard_credentials)?;
        Ok(Source(Deployment::Cluster(Arc::new(cluster))))
    }

    pub(crate) fn client(&self) -> &Arc<Client> {
        match &self.0 {
            Deployment::ReplicaSet(oplog) => &oplog.client,
            Deployment::Cluster(cluster) => &cluster.router,
        }
    }

    /// The replica set's name, or `cluster`.
    pub fn name(&self) -> &str {
        self.client().get_name()
    }

    /// The address of the server that answered when connecting.
    pub fn member(&self) -> &str {
        &self.client().first_member
    }

    /// Runs `query` on every oplog in parallel.
    pub(crate) fn query_oplogs<T: Send>(
        &self,
        query: impl Fn(&Oplog) -> CommandResult<T> + Sync,
    ) -> CommandResult<Vec<T>> {
        let cluster = match &self.0 {
            Deployment::ReplicaSet(oplog) => return Ok(vec![query(oplog)?]),
            Deployment::Cluster(cluster) => cluster,
        };
        // A shard that has just been added may not have the user yet, and one may just have left.
        let make_transient = |error| CommandError {
            is_transient: true,
            ..error
        };
        let results = cluster.query_shards(query)?.into_iter();
        results.map(|it| it.map_err(make_transient)).collect()
    }

    /// See [`Oplog::newest`]. A cluster's term changes whenever that of any shard does, and its
    /// capture makes idle shards reach the returned time at once.
    pub(crate) fn find_newest_op_time(&self) -> CommandResult<OpTime> {
        let times = self.query_oplogs(Oplog::find_newest_op_time)?;
        let ts = times
            .iter()
            .map(|it| it.ts)
            .max()
            .expect("there is an oplog");
        if let Deployment::Cluster(cluster) = &self.0 {
            let mut awaited_ts = cluster.awaited_ts.lock();
            *awaited_ts = ts.max(*awaited_ts);
        }
        let term = times.iter().map(|it| it.term).sum();
        Ok(OpTime { ts, term })
    }
}

impl From<Oplog> for Source {
    fn from(oplog: Oplog) -> Source {
        Source(Deployment::ReplicaSet(oplog))
    }
}

impl fmt::Debug for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Source").field(&self.name()).finish()
    }
}
