//! Blocking commands in raw BSON, sent in one server session.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bson::{Document, doc};
use futures_lite::StreamExt;
use mongodb::ClientSession;
use mongodb::error::Error as DriverError;
use mongodb::options::{ReadConcern, ReadPreference, SelectionCriteria, WriteConcern};
use mongodb::raw_batch_cursor::{RawBatch, SessionRawBatchCursor};
use tokio_util::sync::CancellationToken;

use super::client::Client;
use super::cluster_time::SignedTime;
use super::driver_error::{sanitize_text, to_command_error};
use super::error::{CommandError, CommandResult, ErrorClass, Side, ignore_rejection};
use super::load_limits::LoadLimits;
use super::retry::sleep;
use super::runtime::{InRuntime, with_timeout};
use crate::format::fields::Fields;
use crate::oplog::raw_doc::{RawDoc, find_field};
use crate::oplog::subject::get_text;

/// Longer than the server's default transaction lifetime, so that its own error arrives first.
const REPLY_TIMEOUT: Duration = Duration::from_secs(120);
const OPERATION_POLL_INTERVAL: Duration = Duration::from_millis(100);

/// A server-side cursor. It belongs to the session that opened it.
pub(crate) struct Cursor {
    replies: InRuntime<SessionRawBatchCursor>,
    /// The command that opened it, for error messages.
    description: String,
}

/// The documents of one cursor reply.
pub(crate) struct DocumentBatch(RawBatch);

impl DocumentBatch {
    /// Fails for a reply without an array, which must not count as an empty batch.
    pub fn new(reply: RawBatch) -> Result<DocumentBatch, DriverError> {
        reply.doc_slices()?;
        Ok(DocumentBatch(reply))
    }

    pub fn iter(&self) -> impl Iterator<Item = &[u8]> {
        let array = self.0.doc_slices().expect("the constructor checked it");
        Fields::of(array.as_bytes()).map(|field| field.value)
    }

    pub fn reply(&self) -> &[u8] {
        self.0.as_raw_document().as_bytes()
    }
}

/// A session on the primary. Its errors name `side`.
pub(crate) struct Session {
    session: InRuntime<ClientSession>,
    pub client: Arc<Client>,
    pub side: Side,
    /// A fork inherits them.
    pub limits: LoadLimits,
    /// Selects the member for cursors. `None` selects the primary.
    cursor_criteria: Option<SelectionCriteria>,
}

impl Session {
    pub fn connect(side: Side, uri: &str, cancellation: CancellationToken) -> CommandResult<Self> {
        let client = Client::connect(uri, cancellation).map_err(|error| side.wrap_error(error))?;
        Session::start(side, client)
    }

    pub fn start(side: Side, client: Arc<Client>) -> CommandResult<Session> {
        let started = client
            .runtime
            .block_on(async { client.driver().start_session().await });
        let session = started.map_err(|error| to_command_error(side, &error))?;
        Ok(Session {
            session: client.runtime.wrap(session),
            client,
            side,
            limits: LoadLimits::default(),
            cursor_criteria: None,
        })
    }

    /// Starts another session on the same deployment.
    pub fn fork(&self) -> CommandResult<Session> {
        let mut session = Session::start(self.side, self.client.clone())?;
        session.limits = self.limits.clone();
        Ok(session)
    }

    /// Counts a bulk read of `bytes`, and waits for as long as the rate limit requires.
    pub fn throttle_read(&self, bytes: usize) {
        sleep(
            &self.client.runtime.cancellation,
            self.limits.record_read(bytes, Instant::now()),
        );
    }

    /// Opens later cursors on a member that the URI's `readPreference` selects.
    pub fn use_read_preference(&mut self) {
        self.cursor_criteria = self.client.driver().selection_criteria().cloned();
    }

    /// Lets later commands wait for `time` on a server that has not heard of it.
    pub fn advance_cluster_time(&mut self, time: &SignedTime) {
        if let Ok(time) = bson::deserialize_from_slice(time.document.as_bytes()) {
            self.session.advance_cluster_time(&time);
        }
    }

    pub fn id(&self) -> Document {
        self.session.id().clone()
    }

    fn send_request<T>(
        &mut self,
        timeout: Duration,
        request: impl AsyncFnOnce(&mut ClientSession) -> Result<T, DriverError>,
    ) -> CommandResult<T> {
        let request = with_timeout(timeout, request(&mut self.session));
        match self.client.runtime.run_request(request) {
            Ok(reply) => reply.map_err(|error| to_command_error(self.side, &error)),
            Err(error) => Err(self.side.wrap_error(error)),
        }
    }

    /// Runs `body` in a transaction, and commits it on a majority if `body` succeeds.
    pub fn run_transaction<T, E: From<CommandError>>(
        &mut self,
        body: impl FnOnce(&mut Session) -> Result<T, E>,
    ) -> Result<T, E> {
        self.send_request(REPLY_TIMEOUT, async |session| {
            let transaction = session.start_transaction();
            transaction
                .selection_criteria(ReadPreference::Primary.into())
                .read_concern(ReadConcern::local())
                .write_concern(WriteConcern::majority())
                .await
        })?;
        let result = body(self);
        if result.is_ok() {
            self.send_request(REPLY_TIMEOUT, async |it| it.commit_transaction().await)?;
        } else {
            // If the abort is lost, the session's next transaction ends this one.
            _ = self.send_request(REPLY_TIMEOUT, async |it| it.abort_transaction().await);
        }
        result
    }

    pub fn run_command(&mut self, db: &str, command: impl Into<RawDoc>) -> CommandResult<RawDoc> {
        self.send_command(REPLY_TIMEOUT, db, command.into(), &[])
    }

    pub fn run_admin(&mut self, command: Document) -> CommandResult<RawDoc> {
        self.run_command("admin", command)
    }

    /// Counts the command, or any of its writes, as done if it fails with one of `ignored_codes`.
    /// The reply is then empty if the whole command failed.
    pub fn send_command(
        &mut self,
        timeout: Duration,
        database: &str,
        command: RawDoc,
        ignored_codes: &[i32],
    ) -> CommandResult<RawDoc> {
        let description = describe_command(database, &command);
        let database = self.client.driver().database(database);
        let reply = self.send_request(timeout, async |session| {
            let command = database.run_raw_command(command.into_buf());
            command.session(session).as_raw().await
        });
        let checked = match reply {
            Ok(reply) => self.check_write_errors(reply.into(), ignored_codes),
            Err(error) if error.has_code(ignored_codes) => Ok(RawDoc::default()),
            Err(error) => Err(error),
        };
        checked.map_err(|error| error.with_context(&description))
    }

    /// A write command succeeds even if its writes fail, and reports that only in its reply.
    fn check_write_errors(&self, reply: RawDoc, ignored_codes: &[i32]) -> CommandResult<RawDoc> {
        let parse_error = |error: &[u8], is_transient: bool| {
            let code = find_field(error, "code").and_then(|code| code.int32());
            let text = String::from_utf8_lossy(get_text(error, b"errmsg").unwrap_or_default());
            let class = code.map(ErrorClass::from_code);
            CommandError {
                side: self.side,
                code,
                reason: sanitize_text(&text),
                is_transient: is_transient || class == Some(ErrorClass::Transient),
            }
        };
        for element in Fields::of(reply.get("writeErrors").map_or(&[], |all| all.value)) {
            let error = parse_error(element.value, false);
            // Only a duplicate `_id` shows that the document is already there.
            let index = find_field(element.value, "keyPattern").map_or(&[][..], |it| it.value);
            if !error.has_code(ignored_codes) || Fields::of(index).any(|it| it.key != b"_id") {
                return Err(error);
            }
        }
        match reply.get("writeConcernError") {
            Some(error) => Err(parse_error(error.value, true)),
            None => Ok(reply),
        }
    }

    pub fn open_cursor(&mut self, db: &str, command: impl Into<RawDoc>) -> CommandResult<Cursor> {
        self.open_awaiting_cursor(db, command.into(), None)
    }

    /// `await_time` is how long a tailable cursor waits for documents before an empty reply.
    pub fn open_awaiting_cursor(
        &mut self,
        db: &str,
        command: RawDoc,
        await_time: Option<Duration>,
    ) -> CommandResult<Cursor> {
        let description = describe_command(db, &command);
        let (database, criteria) = (
            self.client.driver().database(db),
            self.cursor_criteria.clone(),
        );
        // The command's own `batchSize` applies only to the first reply.
        let batch_size = command.get_number("batchSize");
        let replies = self.send_request(REPLY_TIMEOUT, async |session| {
            let mut command = database.run_raw_cursor_command(command.into_buf());
            if let Some(batch_size) = batch_size {
                command = command.batch_size(batch_size as u32);
            }
            if let Some(await_time) = await_time {
                command = command.max_time(await_time);
            }
            if let Some(criteria) = criteria {
                command = command.selection_criteria(criteria);
            }
            command.session(session).batch().await
        });
        let replies = replies.map_err(|error| error.with_context(&description))?;
        Ok(Cursor {
            replies: self.client.runtime.wrap(replies),
            description,
        })
    }

    /// Returns `None` after the cursor's last reply.
    pub fn fetch_batch(&mut self, cursor: &mut Cursor) -> CommandResult<Option<DocumentBatch>> {
        let batch = self.send_request(REPLY_TIMEOUT, async |session| {
            let reply = cursor.replies.stream(session).try_next().await?;
            reply.map(DocumentBatch::new).transpose()
        });
        batch.map_err(|error| error.with_context(&cursor.description))
    }

    /// Calls `visit` with each document of the command's cursor, until it returns `false`.
    pub fn visit_documents(
        &mut self,
        database: &str,
        command: impl Into<RawDoc>,
        mut visit: impl FnMut(&[u8]) -> bool,
    ) -> CommandResult<()> {
        let mut cursor = self.open_cursor(database, command)?;
        while let Some(batch) = self.fetch_batch(&mut cursor)?
            && batch.iter().all(&mut visit)
        {}
        Ok(())
    }

    pub fn find_all(&mut self, db: &str, command: impl Into<RawDoc>) -> CommandResult<Vec<RawDoc>> {
        let mut documents = Vec::new();
        self.visit_documents(db, command, |document| {
            documents.push(Fields::of(document).collect());
            true
        })?;
        Ok(documents)
    }

    /// Kills the operations of the session `session_id`. Where the server rejects `killSessions`,
    /// as Atlas's Free and Flex tiers do, it waits for them instead. An idle transaction of that
    /// session then stays open until the server's time limit, and blocks conflicting writes.
    pub fn kill_session(&mut self, session_id: &Document) -> CommandResult<()> {
        // The driver reuses sessions, and no command may kill its own.
        if session_id.is_empty()
            || session_id == self.session.id()
            || ignore_rejection(self.run_admin(doc! { "killSessions": [session_id] }))?.is_some()
        {
            return Ok(());
        }
        let id = session_id.get("id");
        let command = doc! { "currentOp": 1, "$ownOps": true, "active": true, "lsid.id": id };
        while self.run_admin(command.clone())?.get_docs("inprog") != Some(Vec::new()) {
            sleep(&self.client.runtime.cancellation, OPERATION_POLL_INTERVAL);
        }
        Ok(())
    }
}

/// The command's name and namespace, such as `insert on "shop.orders"`.
fn describe_command(database: &str, command: &RawDoc) -> String {
    let Some(first) = command.fields().next() else {
        return format!("a command on {database:?}");
    };
    let namespace = match first.text().map(String::from_utf8_lossy) {
        Some(namespace) if first.key == b"renameCollection" => namespace.into_owned(),
        Some(collection) => format!("{database}.{collection}"),
        None => database.to_owned(),
    };
    format!("{} on {namespace:?}", String::from_utf8_lossy(first.key))
}
