//! Turning a panic in the user's code into an error.

use std::any::Any;
use std::panic::{self, AssertUnwindSafe};

use crate::BoxError;

/// Runs `call`, and returns a panic as an error that names `role`, such as "sink".
#[inline]
pub(crate) fn catch_panic<T>(role: &str, call: impl FnOnce() -> T) -> Result<T, BoxError> {
    panic::catch_unwind(AssertUnwindSafe(call)).map_err(|payload| describe_panic(role, &*payload))
}

#[cold]
pub(crate) fn describe_panic(role: &str, payload: &(dyn Any + Send)) -> BoxError {
    let formatted = payload.downcast_ref::<String>().map(String::as_str);
    match formatted.or(payload.downcast_ref::<&str>().copied()) {
        Some(message) => format!("the {role} panicked: {message}").into(),
        None => format!("the {role} panicked").into(),
    }
}
