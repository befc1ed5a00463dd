//! The error of a capture.

use crate::Error;

/// Why a capture stopped. The spool has no gap, so a later capture resumes after its last entry.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum CaptureError {
    /// The spool failed, or the source permanently cannot continue it.
    #[error(transparent)]
    Spool(#[from] Error),

    /// The start or the end conflicts with the spool, or with the other bound.
    #[error("{reason}")]
    InvalidRange {
        /// The cause, and how to correct it.
        reason: String,
    },

    /// The spool is at its size limit, and one open transaction keeps every entry from being dropped.
    #[error(
        "the entries since the start of an open transaction exceed the spool's size limit: raise it"
    )]
    TransactionTooLarge,
}

pub(super) type Result<T> = std::result::Result<T, CaptureError>;
