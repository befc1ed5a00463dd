//! The retry policy for transient failures: exponential backoff with a timeout.

use std::thread;
use std::time::Duration;

use tokio_util::sync::CancellationToken;

use crate::concurrency::Deadline;

const INITIAL_DELAY: Duration = Duration::from_millis(20);
const MAX_DELAY: Duration = Duration::from_secs(1);
const CANCELLATION_POLL_INTERVAL: Duration = Duration::from_millis(5);

pub(crate) struct RetryPolicy {
    timeout: Duration,
    cancellation: CancellationToken,
    /// Set by the first failure after a reset.
    deadline: Option<Deadline>,
    delay: Duration,
}

impl RetryPolicy {
    /// `timeout` counts from the first failure of each outage.
    pub fn new(timeout: Duration, cancellation: &CancellationToken) -> RetryPolicy {
        RetryPolicy {
            timeout,
            cancellation: cancellation.clone(),
            deadline: None,
            delay: INITIAL_DELAY,
        }
    }

    /// Records progress, so that the next failure starts a new outage.
    pub fn reset(&mut self) {
        (self.deadline, self.delay) = (None, INITIAL_DELAY);
    }

    /// Records a failure. Returns the delay before the next attempt, or `None` if there is none.
    pub fn next_delay(&mut self) -> Option<Duration> {
        let deadline = self.deadline.get_or_insert(Deadline::after(self.timeout));
        if deadline.has_passed() || self.cancellation.is_cancelled() {
            return None;
        }
        let delay = self.delay;
        self.delay = MAX_DELAY.min(delay * 2);
        Some(delay)
    }

    /// Repeats `operation` while `should_retry` accepts its error. `should_retry` is called only
    /// if another attempt is allowed, so it can also report the failure.
    pub fn retry_operation<T, E>(
        mut self,
        mut operation: impl FnMut(&mut RetryPolicy) -> Result<T, E>,
        mut should_retry: impl FnMut(&E) -> bool,
    ) -> Result<T, E> {
        loop {
            let error = match operation(&mut self) {
                Ok(value) => return Ok(value),
                Err(error) => error,
            };
            match self.next_delay() {
                Some(delay) if should_retry(&error) => sleep(&self.cancellation, delay),
                _ => return Err(error),
            }
        }
    }
}

/// Returns early if `cancellation` is cancelled.
pub(crate) fn sleep(cancellation: &CancellationToken, duration: Duration) {
    let deadline = Deadline::after(duration);
    while !deadline.has_passed() && !cancellation.is_cancelled() {
        thread::sleep(deadline.remaining().min(CANCELLATION_POLL_INTERVAL));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_delay_doubles_up_to_its_maximum_until_a_reset() {
        let mut policy = RetryPolicy::new(Duration::MAX, &CancellationToken::new());
        let delays = [(); 8].map(|()| policy.next_delay().unwrap().as_millis());
        assert_eq!(delays, [20, 40, 80, 160, 320, 640, 1000, 1000]);
        policy.reset();
        assert_eq!(policy.next_delay(), Some(INITIAL_DELAY));
    }

    #[test]
    fn a_rejected_error_a_timeout_or_a_cancellation_ends_the_retries() {
        for (timeout, cancelled_at, expected_attempts) in [
            (Duration::MAX, 0, 3),
            (Duration::ZERO, 0, 1),
            (Duration::MAX, 2, 2),
        ] {
            let (cancellation, mut attempts) = (CancellationToken::new(), 0);
            let operation = |_: &mut RetryPolicy| {
                attempts += 1;
                if attempts == cancelled_at {
                    cancellation.cancel();
                }
                Err::<(), _>(attempts)
            };
            let result =
                RetryPolicy::new(timeout, &cancellation).retry_operation(operation, |&it| it < 3);
            assert_eq!(result, Err(expected_attempts));
        }
    }
}
