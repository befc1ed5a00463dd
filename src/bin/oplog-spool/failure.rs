//! Which failures a supervisor should not answer with a restart.

use anyhow::Result;
use oplog_spool::Error;

/// The command cannot be carried out as it was given.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct PermanentError(String);

pub fn reject_permanently<T>(reason: impl Into<String>) -> Result<T> {
    Err(PermanentError(reason.into()).into())
}

/// An error with the text `message`, which is permanent if `is_permanent` is.
#[cfg(feature = "mongodb")]
pub fn classify(message: String, is_permanent: bool) -> anyhow::Error {
    match is_permanent {
        true => PermanentError(message).into(),
        false => anyhow::anyhow!(message),
    }
}

/// Whether the same command will fail again until a person acts. In doubt it is not, since a
/// capture or a migration that stays down lets the oplog roll over.
pub fn is_permanent(error: &anyhow::Error) -> bool {
    match error.downcast_ref() {
        Some(Error::Mongo { retryable, .. }) => !retryable,
        Some(
            Error::CannotResume { .. }
            | Error::Corrupt { .. }
            | Error::Foreign { .. }
            | Error::Gap { .. }
            | Error::InvalidRecord { .. }
            | Error::Legacy { .. }
            | Error::OtherReplicaSet { .. }
            | Error::Rollback { .. }
            | Error::Rollover { .. }
            | Error::TooLarge { .. }
            | Error::UnknownVersion { .. },
        ) => true,
        _ => error.is::<PermanentError>(),
    }
}
