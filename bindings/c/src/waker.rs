//! Telling one thread which of many futures to poll again, without calling back into the program.

use std::sync::Arc;
use std::task::{Wake, Waker};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

use crate::error::{OplogError, guarded};
use crate::pointers::{free, handle, into_handle, output};

/// Collects the tokens of futures that may have become ready.
#[derive(Default)]
pub struct OplogWaiter(Arc<Woken>);

#[derive(Default)]
struct Woken {
    tokens: Mutex<Vec<u64>>,
    has_tokens: Condvar,
}

struct Token(Arc<Woken>, u64);

impl Wake for Token {
    fn wake(self: Arc<Token>) {
        self.0.tokens.lock().push(self.1);
        self.0.has_tokens.notify_one();
    }
}

impl OplogWaiter {
    pub(crate) fn waker(&self, token: u64) -> Waker {
        Arc::new(Token(self.0.clone(), token)).into()
    }

    /// Takes up to `max` tokens, oldest first. There are none only at the deadline.
    pub(crate) fn take(&self, max: usize, deadline: Option<Instant>) -> Vec<u64> {
        let (Woken { has_tokens, .. }, mut tokens) = (&*self.0, self.0.tokens.lock());
        let is_empty = |tokens: &mut Vec<u64>| tokens.is_empty();
        match deadline {
            Some(deadline) => drop(has_tokens.wait_while_until(&mut tokens, is_empty, deadline)),
            None => has_tokens.wait_while(&mut tokens, is_empty),
        }
        let count = max.min(tokens.len());
        tokens.drain(..count).collect()
    }
}

/// `None` for a negative time, which stands for no limit.
pub fn deadline_after(timeout_ms: i64) -> Option<Instant> {
    Instant::now().checked_add(Duration::from_millis(timeout_ms.try_into().ok()?))
}

/// Makes a waiter.
#[unsafe(no_mangle)]
pub extern "C" fn oplog_waiter_new() -> *mut OplogWaiter {
    into_handle(OplogWaiter::default())
}

/// Blocks until a future has been woken, or for `timeout_ms` unless that is negative. It stores up to
/// `max` tokens, and their `count`. A token may come more than once, or after its future is freed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn oplog_waiter_wait(
    waiter: *const OplogWaiter,
    timeout_ms: i64,
    tokens: *mut u64,
    max: usize,
    count: *mut usize,
) -> *mut OplogError {
    guarded(|| {
        let (waiter, _, count) = unsafe { (handle(waiter)?, output(tokens)?, output(count)?) };
        let woken = waiter.take(max, deadline_after(timeout_ms));
        unsafe { tokens.copy_from_nonoverlapping(woken.as_ptr(), woken.len()) };
        count.write(woken.len());
        Ok(())
    })
}

/// Frees a waiter.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn oplog_waiter_free(waiter: *mut OplogWaiter) {
    unsafe { free(waiter) }
}
