//! Running a [`Command`] outside a transaction.

use std::time::Duration;

use bson::doc;

use super::command::{Command, NIL_UUID};
use super::commands::modify_collection;
use super::diff::MIXED_SCHEMA_FLAG;
use super::listing::find_collection;
use super::reader::CatalogReader;
use crate::mongo::error::CommandResult;
use crate::mongo::session::Session;
use crate::oplog::raw_doc::RawDoc;

const MIXED_SCHEMA_BUCKET: i32 = 408;
/// Makes a target that has lost its majority fail instead of hang.
const MAJORITY_TIMEOUT_MILLIS: i32 = 30_000;

impl Command {
    /// Returns once a majority has it. It has no timeout, since an index build may take hours.
    pub fn execute(&self, session: &mut Session) -> CommandResult<()> {
        self.fetch_reply(session).map(drop)
    }

    /// Like [`Command::execute`]. The reply is empty if the command had already been applied.
    pub fn fetch_reply(&self, session: &mut Session) -> CommandResult<RawDoc> {
        if self.is_obsolete(session)? {
            return Ok(RawDoc::default());
        }
        let mut send = |command: &Command| {
            let (body, codes) = (command.with_majority(), &command.ignored_codes);
            session.send_command(Duration::MAX, &command.database, body, codes)
        };
        match (send(self), self.get_namespace()) {
            // MongoDB 5.0 wrote such buckets, and later releases accept them only with this flag.
            (Err(error), Some(buckets)) if error.has_code(&[MIXED_SCHEMA_BUCKET]) => {
                send(&modify_collection(
                    &buckets,
                    doc! { MIXED_SCHEMA_FLAG: true },
                ))?;
                send(self)
            }
            (result, _) => result,
        }
    }

    /// The body with a write concern that no failover can roll back.
    pub fn with_majority(&self) -> RawDoc {
        let concern = doc! { "w": "majority", "wtimeout": MAJORITY_TIMEOUT_MILLIS };
        self.body.concat(&doc! { "writeConcern": concern }.into())
    }

    /// Whether the command's namespace now belongs to another client.
    fn is_obsolete(&self, session: &mut Session) -> CommandResult<bool> {
        if self.body.contains("dropDatabase") {
            let remaining = session.read_database(&self.database)?;
            return Ok(remaining.keys().any(|name| !name.is_server_owned()));
        }
        let (Some(uuid), Some(name)) = (self.required_uuid, self.get_namespace()) else {
            return Ok(false);
        };
        let found = find_collection(session, &name)?;
        Ok(found
            .is_some_and(|it| it.is_time_series_view(&name) || it.uuid.unwrap_or(NIL_UUID) != uuid))
    }
}
