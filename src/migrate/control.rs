//! Asking the process that runs a migration for a cutover or an abort, through files in its directory.
//!
//! A file counts only while its creator holds a lock on it, so a killed process leaves nothing that
//! a later one would act on.

use std::fs::{File, TryLockError};
use std::io::{ErrorKind, Read};
use std::path::Path;

use bson::Uuid;
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::error::{MigrateError, Result};
use super::state::CutoverOptions;
use crate::compare::report::Difference;
use crate::disk::{Dir, Mode};
use crate::error::Context;
use crate::log::names::META;

const LOCK_FILE: &str = "migration.lock";
/// It keeps a second request from replacing one that is in progress.
const REQUESTER_LOCK_FILE: &str = "migration.request.lock";
const REQUEST_FILE: &str = "migration.request";
const REPLY_FILE: &str = "migration.reply";
const ABORT_FILE: &str = "migration.abort";
const MAX_FILE_BYTES: u64 = 16 << 20;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
struct Request {
    id: Uuid,
    options: CutoverOptions,
}

/// A reply without a failure means that the request is accepted. The manifest records a success.
#[derive(Serialize, Deserialize)]
struct Reply {
    id: Uuid,
    failure: Option<Failure>,
}

#[derive(Serialize, Deserialize)]
enum Failure {
    SourceBusy(String),
    TargetChanged(Vec<String>),
    Different(Vec<Difference>),
    WritesStillBlocked(Box<Failure>, String),
    Other {
        reason: String,
        misconfiguration: bool,
    },
}

impl From<&MigrateError> for Failure {
    fn from(error: &MigrateError) -> Failure {
        match error {
            MigrateError::SourceBusy { reason } => Failure::SourceBusy(reason.clone()),
            MigrateError::TargetChanged { names } => Failure::TargetChanged(names.clone()),
            MigrateError::Different { differences } => Failure::Different(differences.clone()),
            MigrateError::WritesStillBlocked { cause, reason } => {
                Failure::WritesStillBlocked(Box::new((&**cause).into()), reason.clone())
            }
            _ => Failure::Other {
                reason: error.to_string(),
                misconfiguration: error.is_misconfiguration(),
            },
        }
    }
}

impl From<Failure> for MigrateError {
    fn from(failure: Failure) -> MigrateError {
        match failure {
            Failure::SourceBusy(reason) => MigrateError::SourceBusy { reason },
            Failure::TargetChanged(names) => MigrateError::TargetChanged { names },
            Failure::Different(differences) => MigrateError::Different { differences },
            Failure::WritesStillBlocked(cause, reason) => MigrateError::WritesStillBlocked {
                cause: Box::new((*cause).into()),
                reason,
            },
            Failure::Other {
                reason,
                misconfiguration,
            } => MigrateError::RequestFailed {
                reason,
                misconfiguration,
            },
        }
    }
}

/// The side of the process that runs the migration. [`is_running`] holds until it is dropped.
pub(super) struct RequestListener {
    dir: Dir,
    _lock: File,
    state: Mutex<ListenerState>,
}

#[derive(Default)]
struct ListenerState {
    accepted: Option<(Uuid, File)>,
    /// The requester may not have read its reply yet.
    answered_id: Option<Uuid>,
    is_committed: bool,
}

impl RequestListener {
    /// The caller must have the directory's spool open, which excludes other listeners.
    pub fn start(dir: Dir) -> Result<RequestListener> {
        for name in [REQUESTER_LOCK_FILE, ABORT_FILE, LOCK_FILE] {
            if !dir.join(name).exists() {
                dir.open_file(name, Mode::Create)?;
            }
        }
        let path = dir.join(LOCK_FILE);
        let lock = File::open(&path).context("open", &path)?;
        // It can wait only for a call of `is_running`.
        lock.lock().context("lock", &path)?;
        Ok(RequestListener {
            dir,
            _lock: lock,
            state: Mutex::default(),
        })
    }

    /// Returns a new request, if a process is waiting for one. An unreadable one is ignored, since
    /// an error would end every later run too.
    pub fn accept_request(&self) -> Option<CutoverOptions> {
        let (request, file) = read_file::<Request>(&self.dir, REQUEST_FILE).ok()??;
        let mut state = self.state.lock();
        if state.answered_id == Some(request.id) || !has_requester(&file) {
            return None;
        }
        if !self.send_reply(request.id, None) {
            return None;
        }
        state.accepted = Some((request.id, file));
        Some(request.options)
    }

    pub fn has_accepted(&self) -> bool {
        self.state.lock().accepted.is_some()
    }

    /// Makes the accepted request final, once the target can no longer go back to following.
    pub fn commit_request(&self) {
        self.state.lock().is_committed = true;
    }

    /// Whether the process that sent the accepted request has stopped waiting before its commit.
    pub fn is_withdrawn(&self) -> bool {
        let state = self.state.lock();
        !state.is_committed && matches!(&state.accepted, Some((_, file)) if !has_requester(file))
    }

    /// Answers the accepted request with `error`.
    pub fn reject_request(&self, error: &MigrateError) {
        let mut state = self.state.lock();
        if let Some((id, _)) = state.accepted.take() {
            (state.answered_id, state.is_committed) = (Some(id), false);
            self.send_reply(id, Some(error.into()));
        }
    }

    /// Returns whether it succeeded.
    fn send_reply(&self, id: Uuid, failure: Option<Failure>) -> bool {
        let result = write_temporary(&self.dir, REPLY_FILE, &Reply { id, failure })
            .and_then(|name| Ok(self.dir.rename(name, REPLY_FILE)?));
        if let Err(error) = &result {
            tracing::warn!("the reply to a cutover request was not stored: {error}");
            // That needs no free space, and also ends the requester's wait.
            self.dir.discard(REQUEST_FILE);
        }
        result.is_ok()
    }
}

/// A request that has been sent. Dropping it withdraws the request.
pub(super) struct PendingRequest {
    dir: Dir,
    id: Uuid,
    lock: Option<File>,
    _requester_lock: File,
}

impl PendingRequest {
    pub fn send(dir: &Dir, options: CutoverOptions) -> Result<PendingRequest> {
        let path = dir.join(REQUESTER_LOCK_FILE);
        let requester_lock = File::open(&path).context("open", &path)?;
        if is_contended(requester_lock.try_lock(), &path)? {
            return Err(MigrateError::request_failed(
                "another process has already requested one",
            ));
        }
        let id = Uuid::new();
        let name = write_temporary(dir, REQUEST_FILE, &Request { id, options })?;
        let path = dir.join(&name);
        // An exclusive lock would keep the listener from reading the file on Windows.
        let lock = File::open(&path).context("open", &path)?;
        lock.lock_shared().context("lock", &path)?;
        dir.rename(&name, REQUEST_FILE)?;
        Ok(PendingRequest {
            dir: dir.clone(),
            id,
            lock: Some(lock),
            _requester_lock: requester_lock,
        })
    }

    pub fn withdraw(&mut self) {
        self.lock = None;
    }

    /// Returns whether the request has been accepted, or the cutover's error once there is one.
    pub fn read_reply(&self) -> Result<bool> {
        if !self.dir.join(REQUEST_FILE).exists() {
            return Err(MigrateError::request_failed(
                "the process that runs the migration cannot reply: see its log",
            ));
        }
        match read_file::<Reply>(&self.dir, REPLY_FILE)? {
            Some((reply, _)) if reply.id == self.id => {
                reply.failure.map_or(Ok(true), |it| Err(it.into()))
            }
            _ => Ok(false),
        }
    }
}

/// Files that root creates in the directory belong to the spool's user.
pub(super) fn open_directory(path: &Path) -> Result<Dir> {
    let dir = Dir::open(path)?;
    dir.adopt_owner_of(META);
    Ok(dir)
}

/// Whether a process is running the migration in `dir`.
pub(super) fn is_running(dir: &Dir) -> Result<bool> {
    let Some(file) = open_file(dir, LOCK_FILE)? else {
        return Ok(false);
    };
    is_contended(file.try_lock_shared(), &dir.join(LOCK_FILE))
}

/// Asks the process that runs the migration in `dir` to stop, until the returned file is dropped.
pub(super) fn request_abort(dir: &Dir) -> Result<File> {
    let path = dir.join(ABORT_FILE);
    if !path.exists() {
        dir.open_file(ABORT_FILE, Mode::Create)?;
    }
    let file = File::open(&path).context("open", &path)?;
    file.lock_shared().context("lock", &path)?;
    Ok(file)
}

/// Only the process that has the spool open may call it.
pub(super) fn is_abort_requested(dir: &Dir) -> bool {
    matches!(open_file(dir, ABORT_FILE), Ok(Some(file)) if has_requester(&file))
}

fn is_contended(attempt: Result<(), TryLockError>, path: &Path) -> Result<bool> {
    match attempt {
        Ok(()) => Ok(false),
        Err(TryLockError::WouldBlock) => Ok(true),
        Err(TryLockError::Error(error)) => Ok(Err(error).context("lock", path)?),
    }
}

/// Only the listener may call it, because its own lock would look like a requester's.
fn has_requester(file: &File) -> bool {
    matches!(file.try_lock(), Err(TryLockError::WouldBlock))
}

/// Returns the name of the new file. It is not synced, since no message outlives its reader.
fn write_temporary(dir: &Dir, name: &str, message: &impl Serialize) -> Result<String> {
    let temporary = format!("{name}{}", Dir::TEMPORARY);
    let bytes = bson::serialize_to_vec(message).expect("it is a document");
    dir.open_file(&temporary, Mode::Create)?
        .write_at(&bytes, 0)?;
    Ok(temporary)
}

fn open_file(dir: &Dir, name: &str) -> Result<Option<File>> {
    let path = dir.join(name);
    match File::open(&path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        result => Ok(Some(result.context("open", &path)?)),
    }
}

/// A file that a power loss has left incomplete counts as absent.
fn read_file<T: DeserializeOwned>(dir: &Dir, name: &str) -> Result<Option<(T, File)>> {
    let (Some(file), mut bytes) = (open_file(dir, name)?, Vec::new()) else {
        return Ok(None);
    };
    let read = (&file).take(MAX_FILE_BYTES).read_to_end(&mut bytes);
    read.context("read", &dir.join(name))?;
    Ok(bson::deserialize_from_slice(&bytes)
        .ok()
        .map(|it| (it, file)))
}
