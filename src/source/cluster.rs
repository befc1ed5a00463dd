//! A sharded cluster: listing its shards, and connecting to each.

use std::collections::HashMap;
use std::sync::Arc;

use bson::{DateTime, Timestamp, doc};
use mongodb::options::Credential;
use parking_lot::Mutex;

use super::oplog::Oplog;
use super::queries::ZERO;
use crate::mongo::client::Client;
use crate::mongo::cluster_time::SignedTime;
use crate::mongo::error::{CommandError, CommandResult, Side, ignore_rejection};
use crate::mongo::probes::Version;
use crate::mongo::session::Session;
use crate::mongo::workers::run_parallel;
use crate::oplog::raw_doc::RawDoc;

/// That of MongoDB 6.0. Earlier shards do not mark their writes to orphans.
const MIN_WIRE_VERSION: i32 = 17;
const MAX_PARALLEL_SHARDS: usize = 32;
/// Each shard's capture holds a few replies in memory.
const SHARD_REPLY_BYTES: usize = 1 << 20;

/// An entry of `config.shards`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Shard {
    pub name: String,
    /// The replica set's name, a slash, and its members' addresses.
    pub host: String,
}

pub(crate) struct ListedShard {
    pub shard: Shard,
    /// When it was added, or else when another shard was removed later.
    pub topology_time: Timestamp,
    pub is_draining: bool,
}

/// An addition or a removal of a shard, from `config.changelog`.
pub(crate) struct ShardEvent {
    pub name: String,
    pub is_removal: bool,
    /// By the config server's clock, just after it took effect.
    pub unix_seconds: u32,
}

pub(crate) struct Cluster {
    pub router: Arc<Client>,
    /// `None` to use the router's.
    shard_credential: Option<Credential>,
    clients: Mutex<HashMap<Shard, Arc<Client>>>,
    /// The latest time that some caller is waiting for the capture to reach.
    pub awaited_ts: Mutex<Timestamp>,
}

impl Cluster {
    /// `shard_credentials` has the form `user:password`.
    pub fn new(router: Arc<Client>, shard_credentials: Option<&str>) -> CommandResult<Cluster> {
        let shard_credential = match shard_credentials.map(|it| it.split_once(':')) {
            None => None,
            Some(Some((user, password))) if !user.is_empty() => {
                let builder = Credential::builder().username(user.to_owned());
                Some(
                    builder
                        .password(password.to_owned())
                        .source("admin".to_owned())
                        .build(),
                )
            }
            Some(_) => {
                let reason = "the shard credentials must have the form USER:PASSWORD";
                return Err(Side::Source.permanent_error(reason));
            }
        };
        Ok(Cluster {
            router,
            shard_credential,
            clients: Mutex::default(),
            awaited_ts: Mutex::new(ZERO),
        })
    }

    pub fn start_session(&self) -> CommandResult<Session> {
        Session::start(Side::Source, self.router.clone())
    }

    /// Identifies the cluster through any change of addresses.
    pub fn read_id(&self) -> CommandResult<String> {
        let found = self
            .start_session()?
            .find_all("config", doc! { "find": "version" })?;
        let id = found.iter().find_map(|it| it.get_bson("clusterId"));
        let id =
            id.ok_or_else(|| Side::Source.permanent_error("its config.version has no clusterId"))?;
        Ok(id
            .as_object_id()
            .map_or_else(|| id.to_string(), |it| it.to_hex()))
    }

    pub fn read_time(&self) -> CommandResult<SignedTime> {
        let find = doc! { "find": "shards", "limit": 1, "singleBatch": true };
        let reply = self.start_session()?.run_command("config", find)?;
        SignedTime::parse_reply(reply.as_bytes())
            .ok_or_else(|| Side::Source.transient_error("its mongos reports no cluster time yet"))
    }

    /// The shards as of `after` or later.
    pub fn list_shards(&self, after: Option<&SignedTime>) -> CommandResult<Vec<ListedShard>> {
        let (mut session, mut concern) = (self.start_session()?, doc! { "level": "majority" });
        if let Some(time) = after {
            session.advance_cluster_time(time);
            concern.insert("afterClusterTime", time.ts);
        }
        let mut shards = Vec::new();
        for found in
            session.find_all("config", doc! { "find": "shards", "readConcern": concern })?
        {
            let (Some(name), Some(host)) = (found.get_str("_id"), found.get_str("host")) else {
                return Err(Side::Source.permanent_error("its config.shards is malformed"));
            };
            shards.push(ListedShard {
                shard: Shard {
                    name: name.into(),
                    host: host.into(),
                },
                topology_time: found
                    .get("topologyTime")
                    .and_then(|it| it.timestamp())
                    .unwrap_or(ZERO),
                is_draining: found.is_true("draining"),
            });
        }
        if shards.is_empty() {
            return Err(Side::Source.permanent_error("the cluster has no shard"));
        }
        Ok(shards)
    }

    /// The events from the second of `ts` on, oldest first.
    pub fn list_shard_events(&self, ts: Timestamp) -> CommandResult<Vec<ShardEvent>> {
        let since = DateTime::from_millis(i64::from(ts.time) * 1000);
        let filter =
            doc! { "what": { "$in": ["addShard", "removeShard"] }, "time": { "$gte": since } };
        let find = doc! { "find": "changelog", "filter": filter, "sort": { "time": 1 } };
        let parse_event = |event: &RawDoc| {
            let name = event
                .get_str("details.shard")
                .or(event.get_str("details.name"))?;
            Some(ShardEvent {
                name: name.into(),
                is_removal: event.get_str("what")? == "removeShard",
                unix_seconds: (event.get_bson("time")?.as_datetime()?.timestamp_millis() / 1000)
                    as u32,
            })
        };
        Ok(self
            .start_session()?
            .find_all("config", find)?
            .iter()
            .filter_map(parse_event)
            .collect())
    }

    /// Connects at the first call for each shard. The error names the shard.
    pub fn connect_shard(&self, shard: &Shard) -> CommandResult<Oplog> {
        let cached = self.clients.lock().get(shard).cloned();
        let client = match cached {
            Some(client) => Ok(client),
            None => self
                .router
                .connect_shard(&shard.host, self.shard_credential.clone()),
        };
        let explain = |error| self.explain_shard_error(shard, Side::Source.wrap_error(error));
        let client = client.map_err(explain)?;
        if client.wire_version < MIN_WIRE_VERSION {
            let reason = "it is older than MongoDB 6.0, whose shards mark their writes to orphans";
            return Err(
                Side::Source.permanent_error(format!("the shard {:?}: {reason}", shard.name))
            );
        }
        let client = self
            .clients
            .lock()
            .entry(shard.clone())
            .or_insert(client)
            .clone();
        let mut oplog = Oplog::new(client).map_err(explain)?;
        oplog.reply_bytes = Some(SHARD_REPLY_BYTES);
        Ok(oplog)
    }

    /// Closes the connections to a shard that has left the cluster.
    pub fn disconnect_shard(&self, name: &str) {
        self.clients.lock().retain(|shard, _| shard.name != name);
    }

    /// Names the shard, and unless the failure is transient, the user that it needs.
    pub fn explain_shard_error(&self, shard: &Shard, error: CommandError) -> CommandError {
        let mut error =
            error.with_context(&format!("the shard {:?} at {:?}", shard.name, shard.host));
        let router_credential = self.router.topology.settings.options.credential.as_ref();
        let credential = self.shard_credential.as_ref().or(router_credential);
        if let Some(user) = credential.and_then(|it| it.username.as_ref())
            && !error.is_transient
        {
            error.reason += &format!(
                ". A shard has its own users: connect to that replica set, and create the user \
                 {user:?} with the role backup there, or give other shard credentials"
            );
        }
        error
    }

    /// Runs `query` on every shard in parallel, and returns each one's result.
    pub fn query_shards<T: Send>(
        &self,
        query: impl Fn(&Oplog) -> CommandResult<T> + Sync,
    ) -> CommandResult<Vec<CommandResult<T>>> {
        let shards = self.list_shards(None)?;
        let mut workers = vec![(); shards.len().min(MAX_PARALLEL_SHARDS)];
        run_parallel(&mut workers, &shards, |(), ListedShard { shard, .. }| {
            let explain = |error| self.explain_shard_error(shard, error);
            Ok(self
                .connect_shard(shard)
                .and_then(|oplog| query(&oplog).map_err(explain)))
        })
    }

    /// Why the cluster cannot be captured, with an error for each shard that cannot be read or that
    /// fails `check`.
    pub fn find_problems(
        &self,
        check: impl Fn(&Oplog) -> CommandResult<()> + Sync,
    ) -> CommandResult<Vec<CommandError>> {
        let version = ignore_rejection(self.start_session()?.get_feature_version())?;
        if let Some(version) = version.filter(|&it| it < Version::V6_0) {
            return Ok(vec![Side::Source.permanent_error(format!(
                "the cluster's featureCompatibilityVersion is {version}, and must be 6.0 or later"
            ))]);
        }
        let results =
            self.query_shards(|oplog| check(oplog).and_then(|()| oplog.check_access()))?;
        Ok(results.into_iter().filter_map(Result::err).collect())
    }
}
