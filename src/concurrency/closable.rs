//! A lock around open files, which closing lets go of while handles to them live on.

use super::primitives::Mutex;
use crate::error::{Error, Result};

pub(crate) struct Closable<T>(Mutex<Option<T>>);

impl<T> Closable<T> {
    pub fn new(value: T) -> Closable<T> {
        Closable(Mutex::new(Some(value)))
    }

    /// Runs `action` under the lock, or fails with [`Error::Closed`].
    #[inline]
    pub fn with<R>(&self, action: impl FnOnce(&mut T) -> Result<R>) -> Result<R> {
        match &mut *self.0.lock() {
            Some(value) => action(value),
            None => Err(Error::Closed),
        }
    }

    /// Waits for whoever has the lock, and drops the value.
    pub fn close(&self) {
        let value = self.0.lock().take();
        drop(value);
    }
}
