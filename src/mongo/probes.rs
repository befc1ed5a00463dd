//! Reading a deployment's version, role and settings with the least privileges.

use std::fmt;

use bson::{DateTime, Document, doc};
use serde::{Deserialize, Serialize};

use super::error::{CommandResult, Side, ignore_rejection};
use super::session::Session;
use crate::oplog::NamespaceFilter;
use crate::oplog::namespace::STATE_DATABASE;
use crate::oplog::raw_doc::RawDoc;

const QUERY_FEATURE_NOT_ALLOWED: i32 = 224;
const FEATURE_VERSION: &str = "featureCompatibilityVersion";

/// A major, minor and patch version. `Display` omits the patch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Version(pub u32, pub u32, pub u32);

impl Version {
    /// The first feature version that logs a capped collection's evictions and has snapshot reads.
    pub const V5_0: Version = Version(5, 0, 0);
    /// The first feature version whose `collMod` can change a capped collection's limits.
    pub const V6_0: Version = Version(6, 0, 0);
    /// The first feature version with snapshot reads of capped collections, and whose `movePrimary`
    /// marks its drops.
    pub const V8_0: Version = Version(8, 0, 0);

    fn parse_field(side: Side, document: &RawDoc) -> CommandResult<Version> {
        let text = document.get_str("version").unwrap_or_default();
        let mut numbers = text.split(['.', '-']).map_while(|part| part.parse().ok());
        match (numbers.next(), numbers.next()) {
            (Some(major), Some(minor)) => Ok(Version(major, minor, numbers.next().unwrap_or(0))),
            _ => Err(side.permanent_error(format!("it reports the invalid version {text:?}"))),
        }
    }

    pub fn without_patch(self) -> Version {
        Version(self.0, self.1, 0)
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.0, self.1)
    }
}

/// A `serverStatus` command without the largest sections of the reply.
pub(crate) fn build_status_command() -> Document {
    doc! { "serverStatus": 1, "metrics": 0, "wiredTiger": 0, "tcmalloc": 0 }
}

impl Session {
    pub fn run_hello(&mut self) -> CommandResult<RawDoc> {
        self.run_admin(doc! { "isMaster": 1 })
    }

    pub fn get_server_time(&mut self) -> CommandResult<DateTime> {
        let time = self.run_hello()?.get_bson("localTime");
        time.and_then(|time| time.as_datetime().copied())
            .ok_or_else(|| {
                self.side
                    .permanent_error("its isMaster has no field `localTime`")
            })
    }

    pub fn get_version(&mut self) -> CommandResult<Version> {
        Version::parse_field(self.side, &self.run_admin(doc! { "buildInfo": 1 })?)
    }

    /// On a target without the privilege `getParameter`, it only distinguishes 5.0 from 6.0, and
    /// otherwise returns the server's version.
    pub fn get_feature_version(&mut self) -> CommandResult<Version> {
        if self.side == Side::Source {
            let find = doc! { "find": "system.version", "filter": { "_id": FEATURE_VERSION } };
            let stored = self.find_all("admin", find)?.pop().unwrap_or_default();
            return Version::parse_field(self.side, &stored);
        }
        if let Some(parameter) = self
            .get_parameter(FEATURE_VERSION)?
            .get_doc(FEATURE_VERSION)
        {
            return Version::parse_field(self.side, &parameter);
        }
        let version = self.get_version()?.without_patch();
        if version != Version::V6_0 {
            return Ok(version);
        }
        match self.run_probe(STATE_DATABASE, doc! { "$listCatalog": {} }) {
            Err(error) if error.has_code(&[QUERY_FEATURE_NOT_ALLOWED]) => Ok(Version::V5_0),
            result => ignore_rejection(result).map(|_| version),
        }
    }

    /// The reply, which lacks `name` if the server has no such parameter or the user may not read it.
    pub fn get_parameter(&mut self, name: &str) -> CommandResult<RawDoc> {
        // Before 7.0, a request for only unknown parameters gets an error that the driver cannot parse.
        let reply = self.run_admin(doc! { "getParameter": 1, "quiet": 1, name: 1 });
        Ok(ignore_rejection(reply)?.unwrap_or_default())
    }

    /// `None` through `mongos`, or without the privilege `getParameter`.
    pub fn is_ttl_monitor_enabled(&mut self) -> CommandResult<Option<bool>> {
        const NAME: &str = "ttlMonitorEnabled";
        let reply = self.get_parameter(NAME)?;
        Ok(reply.contains(NAME).then(|| reply.is_true(NAME)))
    }

    /// The shard's name, if the client bypasses a cluster's `mongos`. The user must be able to read
    /// `database`, because `shardingState` needs a privilege that the documented roles lack.
    pub fn get_shard_name(&mut self, database: &str) -> CommandResult<Option<String>> {
        if self.client.replica_set.is_none() {
            return Ok(None);
        }
        if self.run_hello()?.contains("configsvr") {
            return Ok(Some("config".into()));
        }
        let stats = ignore_rejection(self.run_probe(database, doc! { "$collStats": {} }))?;
        let mut parts = stats.iter().flatten();
        Ok(parts.find_map(|part| Some(part.get_str("shard")?.into())))
    }

    /// A shard has only a part of each collection, with orphans, and `mongos` does not see what is
    /// written to it directly.
    pub fn find_shard_problem(
        &mut self,
        filter: &NamespaceFilter,
    ) -> CommandResult<Option<String>> {
        let database = filter.list_included_databases().next();
        let shard = self.get_shard_name(database.unwrap_or(STATE_DATABASE))?;
        Ok(shard.map(|shard| {
            format!("it is a member of the shard {shard:?}, which holds only a part of its cluster's data: connect to a mongos")
        }))
    }

    /// Runs one aggregation stage on a collection that need not exist.
    fn run_probe(&mut self, database: &str, stage: Document) -> CommandResult<Vec<RawDoc>> {
        let command = doc! { "aggregate": "oplog_spool_probe", "pipeline": [stage], "cursor": {} };
        self.find_all(database, command)
    }

    /// Identifies the deployment through elections and changes of address: all members have the
    /// same UUID for `admin.system.version`.
    pub fn get_identity(&mut self) -> CommandResult<String> {
        let command = doc! { "listCollections": 1, "filter": { "name": "system.version" } };
        let listed = self.find_all("admin", command)?.pop().unwrap_or_default();
        let Some(uuid) = listed.get("info.uuid").and_then(|uuid| uuid.uuid()) else {
            return Err(self.side.permanent_error("it has no admin.system.version"));
        };
        let name = self.client.replica_set.as_deref().unwrap_or("mongos");
        Ok(format!("{name} {uuid}"))
    }

    /// A copy of a deployment's files has the same identity, but other members.
    pub fn is_same_deployment(&mut self, other: &mut Session) -> CommandResult<bool> {
        if self.get_identity()? != other.get_identity()? {
            return Ok(false);
        }
        let get_members = |hello: RawDoc| {
            hello
                .get_bson("hosts")
                .or(hello.get_bson("topologyVersion.processId"))
        };
        Ok(self.client.is_sharded
            || get_members(self.run_hello()?) == get_members(other.run_hello()?))
    }
}
