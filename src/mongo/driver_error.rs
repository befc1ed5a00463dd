//! Converting the driver's errors.

use mongodb::error::{
    Error as DriverError, ErrorKind, RETRYABLE_ERROR, RETRYABLE_WRITE_ERROR,
    SYSTEM_OVERLOADED_ERROR, TRANSIENT_TRANSACTION_ERROR, UNKNOWN_TRANSACTION_COMMIT_RESULT,
    WriteFailure,
};

use super::error::{CommandError, ErrorClass, Side};
use crate::Error;

const TRANSIENT_LABELS: [&str; 5] = [
    RETRYABLE_ERROR,
    RETRYABLE_WRITE_ERROR,
    SYSTEM_OVERLOADED_ERROR,
    TRANSIENT_TRANSACTION_ERROR,
    UNKNOWN_TRANSACTION_COMMIT_RESULT,
];

pub(crate) fn classify_error(error: &DriverError) -> ErrorClass {
    if TRANSIENT_LABELS.iter().any(|it| error.contains_label(it)) {
        return ErrorClass::Transient;
    }
    match &*error.kind {
        ErrorKind::Command(failure) => ErrorClass::from_code(failure.code),
        ErrorKind::ConnectionPoolCleared { .. }
        | ErrorKind::DnsResolve { .. }
        | ErrorKind::Internal { .. }
        | ErrorKind::InvalidResponse { .. }
        | ErrorKind::Io(_)
        | ErrorKind::ServerSelection { .. }
        | ErrorKind::Write(WriteFailure::WriteConcernError(_)) => ErrorClass::Transient,
        _ => ErrorClass::Permanent,
    }
}

pub(crate) fn get_code(error: &DriverError) -> Option<i32> {
    match &*error.kind {
        ErrorKind::Command(failure) => Some(failure.code),
        ErrorKind::Write(WriteFailure::WriteConcernError(failure)) => Some(failure.code),
        _ => None,
    }
}

pub(crate) fn transient_error(reason: impl AsRef<str>) -> Error {
    Error::Mongo {
        reason: sanitize_text(reason.as_ref()),
        retryable: true,
    }
}

pub(crate) fn permanent_error(reason: impl AsRef<str>) -> Error {
    Error::mongo(sanitize_text(reason.as_ref()))
}

/// Keeps a server's text from forging a log line or controlling a terminal.
pub(crate) fn sanitize_text(text: &str) -> String {
    text.replace(char::is_control, " ")
}

pub(super) fn to_command_error(side: Side, error: &DriverError) -> CommandError {
    CommandError {
        side,
        code: get_code(error),
        reason: sanitize_text(&error.kind.to_string()),
        is_transient: classify_error(error) == ErrorClass::Transient,
    }
}

/// Formats only the kind, because the whole error also prints the server's reply.
#[doc(hidden)]
impl From<DriverError> for Error {
    fn from(error: DriverError) -> Error {
        let kind = &*error.kind;
        if classify_error(&error) != ErrorClass::Permanent {
            transient_error(kind.to_string())
        } else if matches!(kind, ErrorKind::Authentication { .. }) {
            permanent_error(format!(
                "cannot sign in ({kind}): check the URI's user, password and authSource"
            ))
        } else {
            permanent_error(kind.to_string())
        }
    }
}
