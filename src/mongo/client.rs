//! A connection pool to one deployment.

use std::sync::Arc;
use std::time::Duration;

use mongodb::options::Credential;
use tokio_util::sync::CancellationToken;

use super::driver_error::permanent_error;
use super::member::Member;
use super::runtime::{InRuntime, Runtime, with_timeout};
use super::topology::Topology;
use super::uri::{self, Settings};
use crate::Result;

/// How long a drop waits for the server to close the client's cursors and sessions.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(1);

pub(crate) struct Client {
    pub topology: InRuntime<Topology>,
    /// `None` for a standalone server or a `mongos`.
    pub replica_set: Option<String>,
    pub is_sharded: bool,
    /// That of `first_member`, which shows its version without another request.
    pub wire_version: i32,
    /// The address of the server that replied first.
    pub first_member: String,
    pub runtime: Runtime,
}

impl Client {
    /// Returns once a server has accepted the credentials. `cancellation` ends every request.
    pub fn connect(uri: &str, cancellation: CancellationToken) -> Result<Arc<Client>> {
        Client::connect_with(uri::parse_uri(uri), cancellation)
    }

    /// Connects with this router's options to the shard whose entry in `config.shards` has `host`.
    pub fn connect_shard(&self, host: &str, credential: Option<Credential>) -> Result<Arc<Client>> {
        let invalid = || permanent_error("its host does not name a replica set and its members");
        let (replica_set, members) = host.split_once('/').ok_or_else(invalid)?;
        let members = members
            .split(',')
            .map(|it| it.parse().map_err(|_| invalid()));
        let mut settings = self.topology.settings.clone();
        let options = &mut settings.options;
        options.hosts = members.collect::<Result<_>>()?;
        options.repl_set_name = Some(replica_set.into());
        (
            options.direct_connection,
            options.load_balanced,
            options.srv_max_hosts,
        ) = (None, None, None);
        options.credential = credential.or(options.credential.take());
        Client::connect_with(async { Ok(settings) }, self.runtime.cancellation.clone())
    }

    fn connect_with(
        settings: impl Future<Output = Result<Settings>>,
        cancellation: CancellationToken,
    ) -> Result<Arc<Client>> {
        let runtime = Runtime::new(cancellation)?;
        let (topology, first_member, hello) = runtime.run_request(async {
            let topology = Topology::new(settings.await?)?;
            let Member { name, hello, .. } = topology.select_preferred().await?;
            Ok((topology, name, hello))
        })?;
        Ok(Arc::new(Client {
            topology: runtime.wrap(topology),
            replica_set: hello.replica_set().map(String::from),
            is_sharded: hello.is_mongos(),
            wire_version: hello.wire_version(),
            first_member,
            runtime,
        }))
    }

    pub fn driver(&self) -> &mongodb::Client {
        &self.topology.client
    }

    /// The replica set's name, or `cluster`.
    pub fn get_name(&self) -> &str {
        self.replica_set.as_deref().unwrap_or("cluster")
    }

    pub fn is_standalone(&self) -> bool {
        self.replica_set.is_none() && !self.is_sharded
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        // An unreachable server expires the sessions by itself.
        let shutdown = with_timeout(SHUTDOWN_TIMEOUT, self.driver().clone().shutdown());
        _ = self.runtime.block_on(shutdown);
    }
}
