//! Turning C's pointers into references, and values into handles.

use std::ffi::{CStr, c_char};
use std::mem::MaybeUninit;
use std::panic::{self, AssertUnwindSafe};
use std::path::Path;
use std::slice;

use crate::error::{OplogCode, OplogError, Result};

#[cold]
fn null(what: &str) -> Box<OplogError> {
    OplogError::new(OplogCode::InvalidArgument, format!("{what} is NULL"))
}

#[inline]
pub unsafe fn handle<'a, T>(pointer: *const T) -> Result<&'a T> {
    unsafe { pointer.as_ref() }.ok_or_else(|| null("a handle"))
}

#[inline]
pub unsafe fn items<'a, T>(pointer: *const T, len: usize) -> Result<&'a [T]> {
    match len {
        0 => Ok(&[]),
        _ if pointer.is_null() => Err(null("an input")),
        _ if len > isize::MAX as usize / size_of::<T>() => {
            Err(OplogError::invalid("a length is impossible"))
        }
        _ => Ok(unsafe { slice::from_raw_parts(pointer, len) }),
    }
}

/// Call it before anything is changed, so that a null pointer fails with no effect.
#[inline]
pub unsafe fn output<'a, T>(pointer: *mut T) -> Result<&'a mut MaybeUninit<T>> {
    unsafe { pointer.cast::<MaybeUninit<T>>().as_mut() }.ok_or_else(|| null("an output"))
}

/// For an output that the caller may not want.
#[inline]
pub unsafe fn write_if_wanted<T>(pointer: *mut T, value: T) {
    if !pointer.is_null() {
        unsafe { pointer.write(value) };
    }
}

pub fn utf8<'a>(bytes: &'a [u8], what: &str) -> Result<&'a str> {
    str::from_utf8(bytes).map_err(|_| OplogError::invalid(format!("{what} is not UTF-8")))
}

pub unsafe fn c_string<'a>(pointer: *const c_char) -> Result<&'a [u8]> {
    if pointer.is_null() {
        return Err(null("a string"));
    }
    Ok(unsafe { CStr::from_ptr(pointer) }.to_bytes())
}

pub unsafe fn path<'a>(pointer: *const c_char) -> Result<&'a Path> {
    let bytes = unsafe { c_string(pointer) }?;
    #[cfg(unix)]
    return Ok(Path::new(
        <std::ffi::OsStr as std::os::unix::ffi::OsStrExt>::from_bytes(bytes),
    ));
    #[cfg(not(unix))]
    Ok(Path::new(utf8(bytes, "the path")?))
}

pub fn into_handle<T>(value: T) -> *mut T {
    Box::into_raw(Box::new(value))
}

pub unsafe fn free<T>(pointer: *mut T) {
    if !pointer.is_null() {
        // The panic has been printed, and there is no way to return it.
        let _ = panic::catch_unwind(AssertUnwindSafe(|| drop(unsafe { Box::from_raw(pointer) })));
    }
}
