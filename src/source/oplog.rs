//! A replica set's oplog, and the positions in it that a capture needs.

use std::fmt;
use std::sync::Arc;

use bson::{Document, Timestamp, doc};
use mongodb::options::ReadPreference;
use tokio_util::sync::CancellationToken;

use super::queries::{self, parse_op_time};
use super::start::{self, Start};
use super::tailer::OplogSource;
use crate::mongo::client::Client;
use crate::mongo::cluster_time::SignedTime;
use crate::mongo::driver_error::{permanent_error, transient_error};
use crate::mongo::error::{CommandResult, Side};
use crate::mongo::member::Member;
use crate::mongo::session::Session;
use crate::mongo::topology::Topology;
use crate::oplog::raw_doc::RawDoc;
use crate::{OpTime, Result};

/// A connection to a replica set, for reading `local.oplog.rs`.
///
/// Calls block, and the driver runs on a thread of its own, so they work from any thread.
/// Inside an asynchronous runtime they block the calling worker, as any blocking call does.
/// It needs MongoDB 4.4 or later, and a user with the role `read` on `local` and on `config`.
/// No call waits forever, and one whose error [is retryable](crate::Error::is_retryable) can be
/// repeated.
#[derive(Clone)]
pub struct Oplog {
    pub(crate) client: Arc<Client>,
    replica_set: String,
    /// About how large the replies of [`Oplog::tail`] are. `None` for the server's limit.
    pub(super) reply_bytes: Option<usize>,
}

pub(crate) struct OldestEntry {
    pub ts: Timestamp,
    /// Whether the oplog has dropped earlier entries.
    pub is_truncated: bool,
}

impl Oplog {
    /// Connects with a MongoDB connection string, whose password no error ever quotes.
    ///
    /// # Errors
    ///
    /// [`Error::Mongo`](crate::Error::Mongo) if no server answers within the URI's `serverSelectionTimeoutMS`, or the
    /// one that does is not a member of a replica set.
    pub fn connect(uri: &str) -> Result<Oplog> {
        Oplog::new(Client::connect(uri, CancellationToken::new())?)
    }

    pub(crate) fn new(client: Arc<Client>) -> Result<Oplog> {
        if client.is_sharded {
            return Err(permanent_error(
                "the server is a mongos, and this reads one replica set's oplog: capture a \
                 whole cluster into a spool instead",
            ));
        }
        let replica_set = client.replica_set.clone().ok_or_else(|| {
            permanent_error(
                "the server is not a member of a replica set, so it has no oplog: start a \
                 standalone server with --replSet",
            )
        })?;
        Ok(Oplog {
            client,
            replica_set,
            reply_bytes: None,
        })
    }

    /// The replica set's name. Open the persister under it, so that one set's checkpoint is never
    /// used for another.
    pub fn replica_set(&self) -> &str {
        &self.replica_set
    }

    /// The address of the member that answered when connecting, as its replica set knows it.
    pub fn member(&self) -> &str {
        &self.client.first_member
    }

    /// Where to start for a copy that begins after this call: at the primary's newest
    /// majority-committed entry, or earlier if that would cut a split or prepared transaction.
    ///
    /// # Errors
    ///
    /// As for [`Oplog::newest`], except that it needs no majority.
    pub fn start_for_copy(&self) -> Result<Timestamp> {
        self.client.runtime.run_request(async {
            let primary = find_primary(&self.client.topology).await?;
            let newest = queries::find_newest_committed(&primary).await?;
            start::find_transaction_boundary(&primary, parse_op_time(newest.as_bytes())?.ts).await
        })
    }

    /// The primary's newest entry. Once a source has passed it, it has returned every write that
    /// ended before this call, and they are all majority-committed.
    ///
    /// The read is linearizable, so the primary adds a no-op to its oplog. Over a direct connection
    /// to a secondary, it asks the primary that the secondary names, as the same user.
    ///
    /// # Errors
    ///
    /// [`Error::Mongo`](crate::Error::Mongo) if the primary cannot be reached, or no majority
    /// confirms within ten seconds that it still is the primary.
    pub fn newest(&self) -> Result<Timestamp> {
        Ok(self.find_newest_op_time()?.ts)
    }

    /// Like [`Oplog::newest`], with the term.
    pub(crate) fn find_newest_op_time(&self) -> CommandResult<OpTime> {
        self.query_primary(async |it| {
            parse_op_time(queries::find_newest_confirmed(it).await?.as_bytes())
        })
    }

    /// Fails unless the user may read all that a capture does.
    pub(super) fn check_access(&self) -> CommandResult<()> {
        self.query_primary(async |primary| {
            queries::find_oldest(primary).await?;
            queries::find_oldest_open_transaction(primary)
                .await
                .map(drop)
        })
    }

    pub(crate) fn find_oldest(&self) -> CommandResult<OldestEntry> {
        let request = async {
            let entry =
                queries::find_oldest(&self.client.topology.select_preferred().await?).await?;
            Ok(OldestEntry {
                ts: parse_op_time(entry.as_bytes())?.ts,
                is_truncated: !start::is_initial_entry(&entry),
            })
        };
        let result = self.client.runtime.run_request(request);
        result.map_err(|error| Side::Source.wrap_error(error))
    }

    /// Makes a shard's primary log a no-op, unless it has an entry at `time` or later.
    pub(crate) fn advance_to(&self, time: &SignedTime) -> CommandResult<()> {
        let mut session = self.start_session()?;
        session.advance_cluster_time(time);
        let concern = doc! { "afterClusterTime": time.ts };
        let find = doc! { "find": "oplog.rs", "batchSize": 0, "singleBatch": true, "readConcern": concern, "maxTimeMS": 1000 };
        session.run_command("local", find).map(drop)
    }

    pub(crate) fn start_session(&self) -> CommandResult<Session> {
        Session::start(Side::Source, self.client.clone())
    }

    /// Runs `command` on the primary's database `admin`. Returns `None` if the user may not.
    pub(crate) fn run_on_primary(&self, command: Document) -> CommandResult<Option<RawDoc>> {
        self.query_primary(async |primary| primary.run_admin(command).await)
    }

    /// Whether `fsync` has locked the primary against writes.
    pub(crate) fn is_fsync_locked(&self) -> CommandResult<bool> {
        self.query_primary(Member::is_fsync_locked)
    }

    fn query_primary<T>(&self, query: impl AsyncFnOnce(&Member) -> Result<T>) -> CommandResult<T> {
        let request = async { query(&find_primary(&self.client.topology).await?).await };
        let result = self.client.runtime.run_request(request);
        result.map_err(|error| Side::Source.wrap_error(error))
    }

    /// The first entry that the oplog has at `ts` or later, on a member that the URI's read
    /// preference allows.
    pub fn first_from(&self, ts: Timestamp) -> Result<Option<Timestamp>> {
        self.client.runtime.run_request(async {
            let member = self.client.topology.select_preferred().await?;
            let entry = queries::find_first_from(&member, ts).await?;
            entry
                .map(|entry| Ok(parse_op_time(entry.as_bytes())?.ts))
                .transpose()
        })
    }

    /// Follows the oplog from `start`, on a member that the URI's read preference allows.
    pub fn tail(self, start: Start) -> OplogSource {
        OplogSource::new(self.client, start, self.reply_bytes)
    }
}

impl fmt::Debug for Oplog {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Oplog").field(&self.replica_set).finish()
    }
}

/// Over a direct connection, the driver would send a request for the primary to any member.
async fn find_primary(topology: &Topology) -> Result<Member> {
    let member = topology
        .select_member(ReadPreference::Primary.into())
        .await?;
    if member.hello.is_primary() {
        return Ok(member);
    }
    let no_primary = || {
        transient_error(format!(
            "{} is not the primary, and the replica set has none at present: it needs a majority \
             of its members running",
            member.name
        ))
    };
    let address = match member.hello.primary_address() {
        Some(address) if topology.settings.is_direct() => address,
        _ => return Err(no_primary()),
    };
    let reject = |problem: &str| {
        permanent_error(format!(
            "{} is a secondary, which may lack the newest entries, and its primary, {address}, \
             {problem}. Connect to the primary, or give a timestamp",
            member.name
        ))
    };
    let redirected = topology.redirect(address.clone())?;
    let primary = match redirected
        .select_member(ReadPreference::Primary.into())
        .await
    {
        Ok(primary) => primary,
        // A primary that has failed is soon replaced, but one behind a firewall is not.
        Err(_) if member.run_hello().await?.primary_address().as_ref() != Some(&address) => {
            return Err(no_primary());
        }
        Err(error) => return Err(reject(&format!("cannot be reached ({error})"))),
    };
    if !primary.hello.is_primary() {
        return Err(no_primary());
    }
    // Through a tunnel, the primary's address can lead to some other server.
    let known = queries::find_newest_committed(&member).await?;
    let same = queries::find_first_from(&primary, parse_op_time(known.as_bytes())?.ts).await?;
    if same != Some(known) {
        return Err(reject("does not have the secondary's last entry"));
    }
    Ok(primary)
}
