//! Errors, and keeping panics from crossing into C.

use std::ffi::{CString, c_char};
use std::panic::{self, AssertUnwindSafe};
use std::ptr;

use oplog_spool::Error;
use oplog_spool::ingest::{RejectReason, Rejected, Unconfirmed};

use crate::pointers::free;

/// What kind of failure an error is. Later releases may add codes.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OplogCode {
    /// There is no error.
    Ok = 0,
    /// A failure that has no code of its own. The message says what it is.
    Other = 1,
    /// A null pointer, bytes that are not BSON, a number out of range, or the like.
    InvalidArgument = 2,
    /// There is no room at present, on the disk, under the cap or in an ingest queue.
    Full = 3,
    /// A call that never waits would have to. Retry soon.
    Busy = 4,
    /// The spool is closed, or the ingest is shutting down.
    Closed = 5,
    /// The directory, or the consumer, is in use elsewhere.
    Locked = 6,
    /// Stored bytes are damaged, or records are missing.
    Corrupt = 7,
    /// The directory holds a go-diskqueue's files.
    Legacy = 8,
    /// The directory holds something else that is no spool, such as a Pebble database.
    Foreign = 9,
    /// There is no spool, and none was to be created.
    NotFound = 10,
    /// A record, a batch or an event can never fit.
    TooLarge = 11,
    /// The record has been consumed, and is not retained.
    Reclaimed = 12,
    /// A sync has failed, so the spool takes no more records until it is opened again.
    SyncFailed = 13,
    /// An accepted event was not stored, and is safe to submit again.
    NotWritten = 14,
    /// An accepted event may or may not be stored.
    Unknown = 15,
    /// A bug in the library. The call may have done part of its work.
    Panic = 16,
}

/// Why a call failed.
pub struct OplogError {
    code: OplogCode,
    message: CString,
    resume_seq: u64,
}

pub type Result<T = ()> = std::result::Result<T, Box<OplogError>>;

impl OplogError {
    #[cold]
    pub(crate) fn new(code: OplogCode, message: impl ToString) -> Box<OplogError> {
        let message = CString::new(message.to_string().replace('\0', "\\0")).unwrap_or_default();
        Box::new(OplogError {
            code,
            message,
            resume_seq: 0,
        })
    }

    pub(crate) fn invalid(message: impl ToString) -> Box<OplogError> {
        OplogError::new(OplogCode::InvalidArgument, message)
    }
}

impl From<Error> for Box<OplogError> {
    #[cold]
    fn from(error: Error) -> Box<OplogError> {
        let code = match &error {
            Error::InvalidRecord { .. }
            | Error::InvalidConsumer { .. }
            | Error::InvalidShardCount { .. }
            | Error::HasConsumers { .. }
            | Error::NotRead { .. }
            | Error::OutOfRange { .. } => OplogCode::InvalidArgument,
            Error::Full { .. } => OplogCode::Full,
            Error::Busy => OplogCode::Busy,
            Error::Closed => OplogCode::Closed,
            Error::Locked { .. } | Error::ConsumerInUse { .. } => OplogCode::Locked,
            Error::Corrupt { .. } | Error::Gap { .. } => OplogCode::Corrupt,
            Error::Legacy { .. } => OplogCode::Legacy,
            Error::Foreign { .. } => OplogCode::Foreign,
            Error::NotFound { .. } => OplogCode::NotFound,
            Error::TooLarge { .. } => OplogCode::TooLarge,
            Error::Reclaimed { .. } => OplogCode::Reclaimed,
            Error::SyncFailed { .. } => OplogCode::SyncFailed,
            _ => OplogCode::Other,
        };
        let mut translated = OplogError::new(code, &error);
        translated.resume_seq = match error {
            Error::Corrupt { seqs, .. } | Error::Gap { seqs, .. } => seqs.end,
            Error::Reclaimed { read_seq, .. } => read_seq,
            _ => 0,
        };
        translated
    }
}

impl From<Rejected> for Box<OplogError> {
    fn from(rejected: Rejected) -> Box<OplogError> {
        let code = match rejected.reason {
            _ if rejected.is_retryable() => OplogCode::Full,
            RejectReason::TooLarge => OplogCode::TooLarge,
            RejectReason::ShuttingDown => OplogCode::Closed,
            _ => OplogCode::Other,
        };
        OplogError::new(code, rejected)
    }
}

impl From<Unconfirmed> for Box<OplogError> {
    fn from(outcome: Unconfirmed) -> Box<OplogError> {
        match outcome {
            Unconfirmed::NotWritten(_) => OplogError::new(OplogCode::NotWritten, outcome),
            Unconfirmed::Unknown => OplogError::new(OplogCode::Unknown, outcome),
        }
    }
}

/// Runs the body of a function that can fail.
#[inline]
pub fn guarded(body: impl FnOnce() -> Result) -> *mut OplogError {
    match panic::catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(())) => ptr::null_mut(),
        Ok(Err(error)) => Box::into_raw(error),
        Err(panic) => {
            let text = panic.downcast_ref::<String>().map(String::as_str);
            let text = text
                .or(panic.downcast_ref::<&str>().copied())
                .unwrap_or_default();
            Box::into_raw(OplogError::new(
                OplogCode::Panic,
                format!("oplog-spool panicked: {text}"),
            ))
        }
    }
}

/// `OPLOG_CODE_OK` for NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn oplog_error_code(error: *const OplogError) -> OplogCode {
    unsafe { error.as_ref() }.map_or(OplogCode::Ok, |error| error.code)
}

/// A whole sentence in UTF-8, which lives as long as the error. It is empty for NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn oplog_error_message(error: *const OplogError) -> *const c_char {
    unsafe { error.as_ref() }.map_or(c"".as_ptr(), |error| error.message.as_ptr())
}

/// If a read met records that are lost or reclaimed, the first record after them. Otherwise 0.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn oplog_error_resume_seq(error: *const OplogError) -> u64 {
    unsafe { error.as_ref() }.map_or(0, |error| error.resume_seq)
}

/// Frees an error.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn oplog_error_free(error: *mut OplogError) {
    unsafe { free(error) }
}

#[test]
fn a_panic_becomes_an_error() {
    let error = unsafe { Box::from_raw(guarded(|| panic!("record {} is\0wrong", 7))) };
    assert_eq!(error.code, OplogCode::Panic);
    assert_eq!(
        &*error.message,
        c"oplog-spool panicked: record 7 is\\0wrong"
    );
}
