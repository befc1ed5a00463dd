//! Why a migration or a comparison stopped.

use std::fmt::Display;
use std::path::PathBuf;

use bson::Timestamp;

use crate::capture::CaptureError;
use crate::compare::report::Difference;
use crate::error::Error;
use crate::format::timestamp::ShowTs;
use crate::mongo::error::{CommandError, ErrorClass, Side};
use crate::oplog::namespace::TargetNamespace;
use crate::replay::ReplayError;

const MAX_ITEMS_SHOWN: usize = 5;

/// Why a migration or a comparison stopped. A later run resumes from there, unless it was aborted.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum MigrateError {
    /// The checks before a migration found these problems, and nothing was written.
    #[error("the migration cannot start: {}", problems.join("; and "))]
    Refused {
        /// Each says what to do.
        problems: Vec<String>,
    },

    /// Like [`MigrateError::Refused`], where a user lacks a privilege.
    #[error("the migration cannot start: {}", problems.join("; and "))]
    Unauthorized {
        /// Each says what to do.
        problems: Vec<String>,
    },

    /// A deployment cannot be reached, or rejects a request.
    #[error("the {side}: {reason}")]
    Server {
        /// The deployment.
        side: Side,
        /// The server's message, or the driver's.
        reason: String,
        /// The server's code, if it gave one.
        code: Option<i32>,
        /// Whether the same request may succeed later.
        retryable: bool,
    },

    /// The spool or the directory failed, or the source's oplog does not continue from the spool.
    #[error(transparent)]
    Spool(#[from] Error),

    /// An entry cannot be applied, or the target cannot be written.
    #[error(transparent)]
    Replay(#[from] ReplayError),

    /// There is no migration to finish.
    #[error("there is no migration in {dir:?}: check the path, and that its volume is mounted")]
    NoMigration {
        /// The directory.
        dir: PathBuf,
    },

    /// The directory is another migration's, or holds something else.
    #[error("{dir:?} {reason}")]
    OtherMigration {
        /// The directory.
        dir: PathBuf,
        /// The conflict.
        reason: String,
    },

    /// The migration has been finished, so the target may be in use.
    #[error("the migration in {dir:?} has been finished, so nothing more is written to its target")]
    Finished {
        /// The directory.
        dir: PathBuf,
    },

    /// [`abort`](super::Migration::abort) has ended the migration.
    #[error("the migration in {dir:?} has been aborted, and cannot resume")]
    Aborted {
        /// The directory.
        dir: PathBuf,
    },

    /// An abort has done all that it can, and has left these collections in need of attention.
    #[error(
        "the migration is aborted, and its state is removed, but {} {reason}",
        format_names(names)
    )]
    AbortIncomplete {
        /// Their full names.
        names: Vec<String>,
        /// What is wrong with them.
        reason: String,
    },

    /// The source now has a name that the target uses for something of its own.
    #[error(
        "the source now has {name:?}, and the target has one of its own: rename or drop either, \
         and run the migration again"
    )]
    NameTaken {
        /// The collection's or the view's full name.
        name: String,
    },

    /// The source now has a collection or a view that the renames cannot give a name on the target.
    #[error(
        "{reason}. A migration keeps its filter and its renames, so change or drop that on the \
         source, and run the migration again"
    )]
    RenameConflict {
        /// The names, and their conflict.
        reason: String,
    },

    /// Collections or views that the migration created are no longer on the target.
    #[error(
        "the migration is not finished, because another client has dropped or replaced {} on the \
         target: drop any that exist, and run the migration again until it is in sync",
        format_names(names)
    )]
    TargetChanged {
        /// Their full names.
        names: Vec<String>,
    },

    /// The verification found that the target differs from the source.
    /// [`recopy`](super::Migration::recopy) repairs a collection.
    #[error(
        "the target differs from the source: {}",
        format_list(differences, "; ")
    )]
    Different {
        /// Those that were found before it stopped, in the order of their names.
        differences: Vec<Difference>,
    },

    /// The migration is finished, and the source has taken writes since, which the target lacks.
    #[error(
        "the migration was finished at {}, and the target lacks the source's later writes to {}, \
         the first of them at {}",
        ShowTs(*cutover_ts),
        format_names(names),
        ShowTs(*first_write_ts)
    )]
    WritesAfterCutover {
        /// The target has the source's entries up to this one.
        cutover_ts: Timestamp,
        /// The first entry that it lacks.
        first_write_ts: Timestamp,
        /// The full names of the collections that the first such entries change.
        names: Vec<String>,
    },

    /// The source is still in use, so the migration was not finished.
    #[error("the source is not idle, so the migration is not finished: {reason}")]
    SourceBusy {
        /// What it did, and what to do.
        reason: String,
    },

    /// A side kept failing for longer than [`finish_retry_time`](super::Migration::finish_retry_time).
    #[error("the migration is not finished, because the retry timeout was exceeded: {reason}")]
    GaveUp {
        /// The last failure.
        reason: String,
    },

    /// A cutover that was requested from the process which runs the migration has failed.
    #[error("the requested cutover failed: {reason}")]
    RequestFailed {
        /// That process's error.
        reason: String,
        /// See [`MigrateError::is_misconfiguration`].
        misconfiguration: bool,
    },

    /// A requested cutover failed after it had begun to arm the target's TTLs, so
    /// [`run`](super::Migration::run) cannot continue. [`finish`](super::Migration::finish) can.
    #[error("the cutover was interrupted in its last steps, and must be run again: {cause}")]
    CutoverInterrupted {
        /// Why it failed.
        cause: Box<MigrateError>,
    },

    /// The cutover failed, and the block on the source's writes could not be lifted.
    #[error(
        "{cause}. The source may still reject writes, because the block was not lifted ({reason}): \
         run db.adminCommand({{setUserWriteBlockMode: 1, global: false}}) on it"
    )]
    WritesStillBlocked {
        /// Why the cutover failed.
        cause: Box<MigrateError>,
        /// Why the block was not lifted.
        reason: String,
    },

    /// [`Monitor::stop`](super::Monitor::stop) came before the migration was finished.
    #[error("stopped before the migration was finished")]
    Stopped,
}

pub(super) type Result<T, E = MigrateError> = std::result::Result<T, E>;

impl MigrateError {
    /// Whether the same call may succeed later, with nothing changed.
    pub fn is_retryable(&self) -> bool {
        match self {
            MigrateError::Server { retryable, .. } => *retryable,
            MigrateError::Spool(error) => error.is_retryable(),
            MigrateError::Replay(error) => error.is_retryable(),
            MigrateError::GaveUp { .. } => true,
            _ => false,
        }
    }

    /// Whether a URI, a password or a role is wrong, a server permanently rejects a request, or the
    /// migration has been aborted, so that a supervisor should not restart it.
    pub fn is_misconfiguration(&self) -> bool {
        match self {
            MigrateError::Server {
                code, retryable, ..
            } => {
                !retryable
                    && code.is_none_or(|code| ErrorClass::from_code(code) == ErrorClass::Permanent)
            }
            MigrateError::Replay(error) => error.is_misconfiguration(),
            MigrateError::Unauthorized { .. } | MigrateError::Aborted { .. } => true,
            MigrateError::RequestFailed {
                misconfiguration, ..
            } => *misconfiguration,
            _ => false,
        }
    }

    pub(super) fn request_failed(reason: &str) -> MigrateError {
        MigrateError::RequestFailed {
            reason: reason.into(),
            misconfiguration: false,
        }
    }

    pub(super) fn name_taken(namespace: &TargetNamespace) -> MigrateError {
        let name = namespace.to_logical().as_str().into();
        MigrateError::NameTaken { name }
    }
}

#[doc(hidden)]
impl From<CommandError> for MigrateError {
    fn from(error: CommandError) -> MigrateError {
        let reason = match error.describe_missing_privilege() {
            Some(action) => format!("{action}: its user needs {}", error.side.required_roles()),
            None => error.reason,
        };
        MigrateError::Server {
            side: error.side,
            reason,
            code: error.code,
            retryable: error.is_transient,
        }
    }
}

impl From<CaptureError> for MigrateError {
    fn from(error: CaptureError) -> MigrateError {
        match error {
            CaptureError::Spool(error @ Error::Mongo { .. }) => {
                Side::Source.wrap_error(error).into()
            }
            CaptureError::Spool(error) => error.into(),
            other => Side::Source.permanent_error(other.to_string()).into(),
        }
    }
}

/// Quotes the first few of `names`, and counts the others.
pub(crate) fn format_names(names: &[String]) -> String {
    format_list(
        &Vec::from_iter(names.iter().map(|name| format!("{name:?}"))),
        ", ",
    )
}

fn format_list(items: &[impl Display], separator: &str) -> String {
    let mut shown = Vec::from_iter(items.iter().take(MAX_ITEMS_SHOWN).map(ToString::to_string));
    if items.len() > MAX_ITEMS_SHOWN {
        shown.push(format!("and {} more", items.len() - MAX_ITEMS_SHOWN));
    }
    shown.join(separator)
}
