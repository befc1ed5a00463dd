//! The error of one command, and the classification of the server's error codes.

use std::fmt;

use crate::error::Error;
use crate::oplog::namespace::Namespace;

pub(crate) const UNAUTHORIZED: i32 = 13;
pub(crate) const ILLEGAL_OPERATION: i32 = 20;
pub(crate) const NAMESPACE_NOT_FOUND: i32 = 26;
pub(crate) const INDEX_NOT_FOUND: i32 = 27;
pub(crate) const NAMESPACE_EXISTS: i32 = 48;
const SNAPSHOT_TOO_OLD: i32 = 239;
const SNAPSHOT_UNAVAILABLE: i32 = 246;
/// The codes for a snapshot that the server no longer has, or whose chunks have moved since.
pub(crate) const SNAPSHOT_LOST_CODES: [i32; 4] = [SNAPSHOT_TOO_OLD, SNAPSHOT_UNAVAILABLE, 250, 272];
pub(crate) const COLLECTION_UUID_MISMATCH: i32 = 361;
pub(crate) const DUPLICATE_KEY: i32 = 11000;

#[rustfmt::skip]
const TRANSIENT_CODES: &[i32] = &[
    // The categories RetriableError and SystemOverloadedError of the server's error_codes.yml.
    6, 7, 89, 91, 134, 189, 262, 317, 358, 384, 402, 406, 407, 412, 433, 449, 450, 453, 462, 471,
    9001, 10107, 11600, 11602, 13435, 13436, 50915, 91331, 10045600,
    // Timeouts and interruptions.
    24, 50, 64, 202, 279, 355, 11601, 46841,
    // Lost cursors and transactions, and conflicts with other operations.
    43, 112, 117, 215, 225, 237, 246, 251, 365, 12586, 12587,
    // Stale routing information or cluster keys.
    63, 133, 150, 211, 249, 272, 13388,
];

/// Codes for a request that the server never accepts.
const PERMANENT_CODES: [i32; 14] = [
    2, // BadValue
    9, // FailedToParse
    UNAUTHORIZED,
    14, // TypeMismatch
    18, // AuthenticationFailed
    ILLEGAL_OPERATION,
    59,   // CommandNotFound
    72,   // InvalidOptions
    73,   // InvalidNamespace
    76,   // NoReplicationEnabled
    115,  // CommandNotSupported
    123,  // NotAReplicaSet
    148,  // ReadConcernMajorityNotEnabled
    8000, // AtlasError
];

/// Codes for a state of the deployment or of the user, which no data can cause: Unauthorized,
/// AuthenticationFailed, three unsatisfiable write concerns or quorums, TooManyFilesOpen,
/// UserWritesBlocked, AtlasError and OutOfDiskSpace.
const ENVIRONMENT_CODES: [i32; 9] = [UNAUTHORIZED, 18, 79, 100, 278, 264, 371, 8000, 14031];

/// Whether a failed request can succeed when it is repeated.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ErrorClass {
    Transient,
    Permanent,
    /// Oplog reads are retried, because stopping could let the oplog roll over. Writes are not,
    /// because most such codes reject the data.
    Unknown,
}

impl ErrorClass {
    pub fn from_code(code: i32) -> ErrorClass {
        if TRANSIENT_CODES.contains(&code) {
            ErrorClass::Transient
        } else if PERMANENT_CODES.contains(&code) {
            ErrorClass::Permanent
        } else {
            ErrorClass::Unknown
        }
    }
}

/// One of the two deployments.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    /// The deployment that is read.
    Source,
    /// The deployment that is to become equal to the source.
    Target,
}

impl Side {
    /// The least built-in roles that suffice.
    pub(crate) fn required_roles(self) -> &'static str {
        match self {
            Side::Source => "the role backup",
            Side::Target => "the roles readWriteAnyDatabase and dbAdminAnyDatabase",
        }
    }

    /// A failure that the client detected, and that a retry does not fix.
    pub(crate) fn permanent_error(self, reason: impl Into<String>) -> CommandError {
        CommandError {
            side: self,
            code: None,
            reason: reason.into(),
            is_transient: false,
        }
    }

    pub(crate) fn transient_error(self, reason: impl Into<String>) -> CommandError {
        CommandError {
            is_transient: true,
            ..self.permanent_error(reason)
        }
    }

    pub(crate) fn wrap_error(self, error: Error) -> CommandError {
        match error {
            Error::Mongo { reason, retryable } if retryable => self.transient_error(reason),
            Error::Mongo { reason, .. } => self.permanent_error(reason),
            other => self.permanent_error(other.to_string()),
        }
    }
}

impl fmt::Display for Side {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Side::Source => "source",
            Side::Target => "target",
        })
    }
}

/// A command that failed, in whole or in part.
#[derive(Debug)]
pub(crate) struct CommandError {
    pub side: Side,
    /// `None` unless the server replied.
    pub code: Option<i32>,
    pub reason: String,
    /// Whether a retry may succeed. The command's outcome is then unknown.
    pub is_transient: bool,
}

pub(crate) type CommandResult<T> = Result<T, CommandError>;

impl CommandError {
    pub fn has_code(&self, codes: &[i32]) -> bool {
        self.code.is_some_and(|code| codes.contains(&code))
    }

    /// Whether the server rejected the command's documents or definitions.
    pub fn is_data_error(&self) -> bool {
        self.code.is_some() && !self.is_transient && !self.has_code(&ENVIRONMENT_CODES)
    }

    /// If a privilege is missing, the reason up to the command's name. The server quotes the whole
    /// command, including its documents.
    pub fn describe_missing_privilege(&self) -> Option<String> {
        if self.code != Some(UNAUTHORIZED) || self.is_transient {
            return None;
        }
        Some(match self.reason.split_once(" { ") {
            Some((action, rest)) => format!("{action} {}", rest.split(':').next()?),
            None => self.reason.clone(),
        })
    }

    pub fn with_context(mut self, context: &str) -> CommandError {
        self.reason = format!("{context}: {}", self.reason);
        self
    }

    /// Names `namespace` in the error of a command that addressed it by UUID.
    pub fn with_namespace<L>(self, namespace: &Namespace<L>) -> CommandError {
        let quoted = format!("{namespace:?}");
        if self.reason.contains(&quoted) {
            return self;
        }
        self.with_context(&quoted)
    }
}

impl From<CommandError> for Error {
    fn from(error: CommandError) -> Error {
        Error::Mongo {
            reason: error.reason,
            retryable: error.is_transient,
        }
    }
}

/// Turns the server's rejection into `None`, for a request that the user's roles, the server's
/// version or concurrent DDL may not allow.
pub(crate) fn ignore_rejection<T>(result: CommandResult<T>) -> CommandResult<Option<T>> {
    match result {
        Err(error) if error.code.is_some() && !error.is_transient => Ok(None),
        result => result.map(Some),
    }
}
