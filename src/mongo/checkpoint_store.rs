//! A checkpoint store in a MongoDB collection.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use bson::{Bson, Document, doc};
use mongodb::Collection;
use mongodb::error::{ErrorKind, WriteFailure};
use mongodb::options::{ReadConcern, ReadPreference, WriteConcern};
use tokio_util::sync::CancellationToken;

use super::client::Client;
use super::error::DUPLICATE_KEY;
use super::runtime::with_timeout;
use crate::format::timestamp::ts_from_bits;
use crate::oplog::checkpoint::{APPLIED, Checkpoint, CheckpointStore, READ_SEQ};
use crate::{BoxError, Error, Result};

/// Each run starts this far ahead, past any attempt of the last run that is still on its way.
const REVISIONS_PER_RUN: i64 = 1 << 32;
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30);
/// MongoShake rejects a checkpoint whose `version` is not 1 or 2, and writes 2.
const MONGOSHAKE_VERSION: i32 = 2;
/// The `ckpt` that the fields which only a persister writes belong to.
const WRITTEN_CKPT: &str = "written_ckpt";

/// A checkpoint in the document of a collection whose `name` is the replica set's, as MongoShake
/// keeps it. Either program can resume where the other stopped, and other fields are left alone.
///
/// Writes are journalled on a majority. A call fails if no majority answers within the URI's
/// `wTimeoutMS`, or 30 seconds. Like [`Oplog`](crate::persister::Oplog), it works from any thread.
pub struct MongoCheckpoint {
    collection: Collection<Document>,
    name: String,
    timeout: Duration,
    client: Arc<Client>,
    /// Rises with each attempt to store, so that one which the network delays cannot undo a later
    /// one. `None` until the document has been read.
    revision: Option<i64>,
    exists: bool,
    has_version: bool,
    /// Never cleared, since further attempts would raise `revision` past the other persister's.
    is_taken_over: bool,
}

impl MongoCheckpoint {
    /// Connects to the store. MongoShake's default is the database `mongoshake` and the collection
    /// `ckpt_default`. Only one persister at a time may use a `name`.
    pub fn connect(
        uri: &str,
        database: &str,
        collection: &str,
        name: &str,
    ) -> Result<MongoCheckpoint> {
        let client = Client::connect(uri, CancellationToken::new())?;
        let concern = client.driver().write_concern();
        let timeout = concern.and_then(|concern| concern.w_timeout);
        Ok(MongoCheckpoint {
            collection: client.driver().database(database).collection(collection),
            name: name.into(),
            timeout: timeout.unwrap_or(DEFAULT_TIMEOUT),
            client,
            revision: None,
            exists: false,
            has_version: false,
            is_taken_over: false,
        })
    }

    /// Allows `request` the time to select a server, wait for a majority and reply.
    fn run_request<T>(&self, request: impl Future<Output = Result<T>>) -> Result<T> {
        let settings = &self.client.topology.settings;
        let timeout = settings.selection_timeout() + self.timeout + settings.reply_timeout;
        self.client
            .runtime
            .run_request(with_timeout(timeout, request))?
    }

    /// Sets `fields`, and returns whether this run still owned the document.
    fn update_document(&mut self, mut fields: Document) -> Result<bool> {
        let revision = self.revision.unwrap_or(0).saturating_add(1);
        self.revision = Some(revision);
        fields.insert("revision", revision);
        let filter = doc! { "name": &self.name, "revision": { "$not": { "$gte": revision } } };
        // `name` has no unique index, so the `_id` is what keeps two upserts from both inserting.
        let update = doc! { "$set": fields, "$setOnInsert": { "_id": &self.name } };
        let mut concern = WriteConcern::majority();
        (concern.journal, concern.w_timeout) = (Some(true), Some(self.timeout));
        let (collection, mut may_insert) = (&self.collection, !self.exists);
        self.run_request(async {
            loop {
                let attempt = collection.update_one(filter.clone(), update.clone());
                let error = match attempt
                    .upsert(may_insert)
                    .write_concern(concern.clone())
                    .await
                {
                    Ok(result) => {
                        return Ok(result.matched_count > 0 || result.upserted_id.is_some());
                    }
                    Err(error) => error,
                };
                match &*error.kind {
                    // The document has appeared, and its `revision` tells whose it is.
                    ErrorKind::Write(WriteFailure::WriteError(failure))
                        if failure.code == DUPLICATE_KEY && may_insert =>
                    {
                        may_insert = false;
                    }
                    ErrorKind::Write(WriteFailure::WriteConcernError(failure)) => {
                        return Err(Error::Mongo {
                            reason: format!("no majority confirmed it: {:?}", failure.message),
                            retryable: true,
                        });
                    }
                    _ => return Err(error.into()),
                }
            }
        })
    }
}

impl CheckpointStore for MongoCheckpoint {
    fn load(&mut self) -> Result<Option<Checkpoint>, BoxError> {
        // A majority read could miss a store that timed out, which would then take effect
        // later. A linearizable one waits for it, but only replica sets have them.
        let concern = match self.client.replica_set {
            Some(_) => ReadConcern::linearizable(),
            None => ReadConcern::majority(),
        };
        let find = self.collection.find_one(doc! { "name": &self.name });
        let find = find.selection_criteria(ReadPreference::Primary.into());
        let find = find.read_concern(concern).max_time(self.timeout);
        let stored = self.run_request(async { Ok(find.await?) })?;
        let revision = stored
            .as_ref()
            .and_then(|stored| stored.get_i64("revision").ok());
        self.revision = self.revision.max(Some(
            revision.unwrap_or(0).saturating_add(REVISIONS_PER_RUN),
        ));
        self.exists = stored.is_some();
        self.has_version = stored
            .as_ref()
            .is_some_and(|stored| stored.contains_key("version"));
        stored.as_ref().map(read_shared).transpose()
    }

    fn store(&mut self, checkpoint: &Checkpoint) -> Result<(), BoxError> {
        if self.revision.is_none() {
            self.load()?;
        }
        let mut fields = checkpoint.to_document();
        fields.insert(WRITTEN_CKPT, fields.get_i64("ckpt")?);
        // These are set even when empty, so that no value outlives the `ckpt` that it belongs to.
        for key in [APPLIED, READ_SEQ] {
            fields.entry(key).or_insert(Bson::Null);
        }
        if !self.has_version {
            fields.insert("version", MONGOSHAKE_VERSION);
        }
        if self.is_taken_over || !self.update_document(fields)? {
            self.is_taken_over = true;
            let name = self.name.clone();
            return Err(Error::TakenOver { name }.into());
        }
        (self.exists, self.has_version) = (true, true);
        Ok(())
    }
}

/// Reads a document in which MongoShake or an operator may have moved `ckpt`, and left the fields
/// that describe the old one.
fn read_shared(document: &Document) -> Result<Checkpoint, BoxError> {
    let mut checkpoint = Checkpoint::from_document(document)?;
    let written = match document.get_i64(WRITTEN_CKPT) {
        Ok(0) => None,
        Ok(bits) => Some(ts_from_bits(bits.cast_unsigned())),
        // Version 0.1.0 wrote it, and MongoShake cannot have used it without a `version`.
        Err(_) if !document.contains_key("version") => return Ok(checkpoint),
        Err(_) => None,
    };
    if checkpoint.ts() != written {
        if let Some(ckpt) = &mut checkpoint.ckpt {
            ckpt.term = None;
        }
        checkpoint.applied = None;
        // After a move back, any record of the spool may be needed again.
        checkpoint.spool_read_seq = (checkpoint.ts() < written).then_some(1);
    }
    Ok(checkpoint)
}

impl fmt::Debug for MongoCheckpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MongoCheckpoint")
            .field("collection", &self.collection.namespace())
            .field("name", &self.name)
            .finish_non_exhaustive()
    }
}
