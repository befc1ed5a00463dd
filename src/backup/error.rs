//! Why a backup or a restore stopped.

use std::fmt::Display;
use std::ops::RangeInclusive;

use bson::Timestamp;

use crate::capture::CaptureError;
use crate::error::Error;
use crate::format::timestamp::ShowTs;
use crate::inspect::coverage::format_time;
use crate::migrate::MigrateError;
use crate::mongo::error::{CommandError, Side};
use crate::replay::ReplayError;

/// Why a backup or a restore stopped. A later run resumes from there.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum BackupError {
    /// The checks found these problems.
    #[error("{}", problems.join("; and "))]
    Rejected {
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
        /// Whether the same request may succeed later.
        retryable: bool,
    },

    /// The object store cannot be reached, or rejects a request.
    #[error("{url:?}: {reason}")]
    ObjectStore {
        /// The URL of the backup or of its file.
        url: String,
        /// The store's message, or the client's.
        reason: String,
        /// Whether the same request may succeed later.
        retryable: bool,
    },

    /// A local file or a spool failed, or the source's oplog does not continue the spool.
    #[error(transparent)]
    Spool(#[from] Error),

    /// There is no backup at the location.
    #[error("there is no backup in {location:?}: check its name, and that its volume is mounted")]
    NoBackup {
        /// The directory or the URL.
        location: String,
    },

    /// The location belongs to another backup, or holds something else.
    #[error("{location:?} {reason}")]
    Conflict {
        /// The directory or the URL.
        location: String,
        /// The conflict.
        reason: String,
    },

    /// A file of the backup is missing or damaged.
    #[error("{file:?} {reason}")]
    Damaged {
        /// Its path or URL.
        file: String,
        /// What is wrong with it.
        reason: String,
    },

    /// The backup does not cover the requested time.
    #[error("{}", describe_unrestorable(*ts, ranges))]
    NotRestorable {
        /// `None` stands for the newest moment.
        ts: Option<Timestamp>,
        /// The times that it covers, oldest first.
        ranges: Vec<RangeInclusive<Timestamp>>,
    },

    /// The snapshot and the oplog do not determine what a collection held at the requested time.
    #[error("{reason}: restore another time, or exclude that collection")]
    Undetermined {
        /// The collection, and the entry at fault.
        reason: String,
    },

    /// [`Monitor::stop`](super::Monitor::stop) came before the restore was complete.
    #[error("stopped before the restore was complete")]
    Stopped,
}

pub(super) type Result<T, E = BackupError> = std::result::Result<T, E>;

impl BackupError {
    /// Whether the same call may succeed later, with nothing changed.
    pub fn is_retryable(&self) -> bool {
        match self {
            Self::Server { retryable, .. } | Self::ObjectStore { retryable, .. } => *retryable,
            Self::Spool(error) => error.is_retryable(),
            _ => false,
        }
    }

    pub(super) fn reject(problem: impl Into<String>) -> BackupError {
        BackupError::Rejected {
            problems: vec![problem.into()],
        }
    }

    pub(super) fn damaged(file: String, reason: impl Display) -> BackupError {
        BackupError::Damaged {
            file,
            reason: format!("is damaged: {reason}"),
        }
    }

    pub(super) fn missing(file: String) -> BackupError {
        BackupError::Damaged {
            file,
            reason: "is missing".into(),
        }
    }
}

/// Such as `1714564800:7 (2024-05-01T12:00:00Z)`.
pub(super) fn format_ts(ts: Timestamp) -> String {
    format!("{} ({})", ShowTs(ts), format_time(ts))
}

fn describe_unrestorable(ts: Option<Timestamp>, ranges: &[RangeInclusive<Timestamp>]) -> String {
    let (Some(ts), [_, ..]) = (ts, ranges) else {
        return "nothing is restorable yet, because the backup has no complete snapshot".into();
    };
    let format_range = |range: &RangeInclusive<Timestamp>| {
        format!(
            "{} to {}",
            format_ts(*range.start()),
            format_ts(*range.end())
        )
    };
    let ranges = Vec::from_iter(ranges.iter().map(format_range)).join(", and ");
    format!(
        "{} is not restorable: the restorable times are {ranges}",
        format_ts(ts)
    )
}

#[doc(hidden)]
impl From<MigrateError> for BackupError {
    fn from(error: MigrateError) -> BackupError {
        match error {
            MigrateError::Refused { problems } | MigrateError::Unauthorized { problems } => {
                BackupError::Rejected { problems }
            }
            MigrateError::Server {
                side,
                reason,
                retryable,
                ..
            } => BackupError::Server {
                side,
                reason,
                retryable,
            },
            MigrateError::NameTaken { name } => BackupError::reject(format!(
                "another client has created {name:?} on the target: rename or drop it"
            )),
            MigrateError::RenameConflict { reason } => BackupError::reject(reason),
            MigrateError::Spool(error) => error.into(),
            MigrateError::Replay(error) => error.into(),
            MigrateError::Stopped => BackupError::Stopped,
            other => BackupError::reject(other.to_string()),
        }
    }
}

#[doc(hidden)]
impl From<ReplayError> for BackupError {
    fn from(error: ReplayError) -> BackupError {
        let retryable = error.is_retryable();
        let reason = match error {
            ReplayError::TakenOver => "another process has taken over this restore".into(),
            error => error.to_string().trim_prefix("the target: ").into(),
        };
        BackupError::Server {
            side: Side::Target,
            reason,
            retryable,
        }
    }
}

#[doc(hidden)]
impl From<CommandError> for BackupError {
    fn from(error: CommandError) -> BackupError {
        MigrateError::from(error).into()
    }
}

#[doc(hidden)]
impl From<CaptureError> for BackupError {
    fn from(error: CaptureError) -> BackupError {
        MigrateError::from(error).into()
    }
}
