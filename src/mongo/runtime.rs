//! The bridge from blocking callers to the asynchronous driver.

use std::ops::{Deref, DerefMut};
use std::time::Duration;

use tokio::runtime::{self, Builder, Handle};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use super::driver_error::{permanent_error, transient_error};
use crate::Result;

/// A private tokio runtime, whose one thread drives the sockets and timers.
pub(crate) struct Runtime {
    /// `None` only during the drop.
    runtime: Option<runtime::Runtime>,
    handle: Handle,
    /// Makes every call of [`Runtime::run_request`] fail at once.
    pub cancellation: CancellationToken,
}

/// A background future. Dropping it cancels the future.
pub(crate) type Task<T> = InRuntime<AbortOnDropHandle<T>>;

impl Runtime {
    pub fn new(cancellation: CancellationToken) -> Result<Runtime> {
        let mut builder = Builder::new_multi_thread();
        builder.worker_threads(1).thread_name("spool-mongodb");
        match builder.enable_all().build() {
            Ok(runtime) => Ok(Runtime {
                handle: runtime.handle().clone(),
                runtime: Some(runtime),
                cancellation,
            }),
            Err(error) => Err(transient_error(format!("cannot start the driver: {error}"))),
        }
    }

    /// Polls `future` on the calling thread. Unlike tokio's `block_on`, it also works inside
    /// another runtime.
    pub fn block_on<T>(&self, future: impl Future<Output = T>) -> T {
        let _context = self.handle.enter();
        // In another runtime's task, an exhausted budget would make `future` yield forever.
        futures_lite::future::block_on(tokio::task::coop::unconstrained(future))
    }

    /// Like [`Runtime::block_on`], and fails on cancellation.
    pub fn run_request<T>(&self, request: impl Future<Output = Result<T>>) -> Result<T> {
        let result = self.block_on(self.cancellation.run_until_cancelled(Box::pin(request)));
        result.unwrap_or_else(|| Err(permanent_error("the request was cancelled")))
    }

    pub fn spawn<T: Send + 'static>(
        &self,
        future: impl Future<Output = T> + Send + 'static,
    ) -> Task<T> {
        self.wrap(AbortOnDropHandle::new(self.handle.spawn(future)))
    }

    pub(super) fn wrap<T>(&self, value: T) -> InRuntime<T> {
        InRuntime(Some(value), self.handle.clone())
    }
}

impl Drop for Runtime {
    fn drop(&mut self) {
        // A blocking shutdown panics inside another runtime.
        if let Some(runtime) = self.runtime.take() {
            runtime.shutdown_background();
        }
    }
}

/// A value that is dropped in the runtime's context, because the driver's destructors spawn tasks.
pub(crate) struct InRuntime<T>(Option<T>, Handle);

impl<T> Deref for InRuntime<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.0.as_ref().expect("only the drop takes the value")
    }
}

impl<T> DerefMut for InRuntime<T> {
    fn deref_mut(&mut self) -> &mut T {
        self.0.as_mut().expect("only the drop takes the value")
    }
}

impl<T> Drop for InRuntime<T> {
    fn drop(&mut self) {
        let _context = self.1.enter();
        self.0 = None;
    }
}

/// The driver itself would wait forever on an open, silent socket.
pub(crate) async fn with_timeout<T>(
    timeout: Duration,
    future: impl IntoFuture<Output = T>,
) -> Result<T> {
    let result = tokio::time::timeout(timeout, future).await;
    result.map_err(|_| transient_error(format!("no reply came within {} s", timeout.as_secs())))
}
