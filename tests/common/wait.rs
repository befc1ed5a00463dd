//! Waiting for a condition. The parent module defines `POLL_INTERVAL`.

use std::thread;
use std::time::{Duration, Instant};

/// The timeout for an event that must occur. Only a failing test waits this long.
pub const TEST_TIMEOUT: Duration = Duration::from_secs(180);

/// Polls `condition` until it is true, and panics after [`TEST_TIMEOUT`].
#[track_caller]
pub fn wait_until(mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + TEST_TIMEOUT;
    while !condition() {
        assert!(
            Instant::now() < deadline,
            "the condition is still false after {TEST_TIMEOUT:?}"
        );
        thread::sleep(super::POLL_INTERVAL);
    }
}
