//! One server, and its reply to `isMaster`.

use std::sync::Arc;
use std::time::Duration;

use bson::{Document, Timestamp, doc};
use mongodb::Client;
use mongodb::options::{SelectionCriteria, ServerAddress};

use super::driver_error::{sanitize_text, to_command_error};
use super::error::{Side, ignore_rejection};
use super::runtime::with_timeout;
use crate::Result;
use crate::oplog::raw_doc::RawDoc;

/// A server's reply to `isMaster`, which every supported version answers.
#[derive(Clone)]
pub(crate) struct Hello(pub Document);

impl Hello {
    pub async fn request(
        client: &Client,
        criteria: SelectionCriteria,
    ) -> mongodb::error::Result<Hello> {
        let admin = client.database("admin");
        let command = admin.run_command(doc! { "isMaster": 1 });
        Ok(Hello(command.selection_criteria(criteria).await?))
    }

    pub fn replica_set(&self) -> Option<&str> {
        self.0.get_str("setName").ok()
    }

    pub fn is_mongos(&self) -> bool {
        self.0.get_str("msg").is_ok_and(|msg| msg == "isdbgrid")
    }

    /// Whether it is to be a member, but has not loaded or been given a configuration.
    pub fn awaits_configuration(&self) -> bool {
        self.replica_set().is_none() && self.0.contains_key("isreplicaset")
    }

    /// Its address in the replica set's configuration.
    pub fn own_address(&self) -> Option<ServerAddress> {
        self.0.get_str("me").ok()?.parse().ok()
    }

    pub fn primary_address(&self) -> Option<ServerAddress> {
        self.0.get_str("primary").ok()?.parse().ok()
    }

    pub fn is_primary(&self) -> bool {
        self.0.get_bool("ismaster").unwrap_or(false)
    }

    pub fn wire_version(&self) -> i32 {
        self.0.get_i32("maxWireVersion").unwrap_or(0)
    }

    /// Its newest majority-committed entry, if it has later ones.
    pub fn uncommitted_after(&self) -> Option<Timestamp> {
        let last_write = self.0.get_document("lastWrite").ok()?;
        let get_ts = |key| last_write.get_document(key).ok()?.get_timestamp("ts").ok();
        let (newest, committed) = (get_ts("opTime")?, get_ts("majorityOpTime")?);
        (committed < newest).then_some(committed)
    }
}

/// A selected server. Oplogs differ in length and freshness, so requests whose answers
/// are compared must all go to the same one.
#[derive(Clone)]
pub(crate) struct Member {
    /// Its sanitized address.
    pub name: String,
    /// Its reply at the time of selection.
    pub hello: Hello,
    pub client: Client,
    /// Selects this server and no other.
    pub criteria: SelectionCriteria,
    pub reply_timeout: Duration,
}

impl Member {
    /// With `is_direct`, the client knows one server, perhaps by another address than its own.
    pub fn new(client: Client, hello: Hello, is_direct: bool, reply_timeout: Duration) -> Member {
        let address = hello.own_address();
        let name = match &address {
            Some(address) => sanitize_text(&address.to_string()),
            None => "the server".into(),
        };
        let criteria = SelectionCriteria::Predicate(Arc::new(move |server| {
            is_direct || Some(server.address()) == address.as_ref()
        }));
        Member {
            name,
            hello,
            client,
            criteria,
            reply_timeout,
        }
    }

    /// Returns `None` if the server permanently rejects `command`, as for a missing privilege.
    pub async fn run_admin(&self, command: Document) -> Result<Option<RawDoc>> {
        let admin = self.client.database("admin");
        let request = admin
            .run_command(command)
            .selection_criteria(self.criteria.clone());
        let reply = with_timeout(self.reply_timeout, request).await?;
        let reply = reply.map_err(|error| to_command_error(Side::Source, &error));
        Ok(ignore_rejection(reply)?.map(RawDoc::from))
    }

    pub async fn is_fsync_locked(&self) -> Result<bool> {
        // With `$ownOps` it needs no privilege, and the filter matches no operation.
        let command = doc! { "currentOp": 1, "$ownOps": true, "opid": -1 };
        let reply = self.run_admin(command).await?;
        Ok(reply.is_some_and(|reply| reply.contains("fsyncLock")))
    }

    pub async fn run_hello(&self) -> Result<Hello> {
        let hello = Hello::request(&self.client, self.criteria.clone());
        Ok(with_timeout(self.reply_timeout, hello).await??)
    }
}
