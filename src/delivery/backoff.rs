//! Exponential backoff.

use std::time::Duration;

use crate::concurrency::Deadline;

/// Delays that double after each failure, from `initial_delay` up to `max_delay`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Backoff {
    initial_delay: Duration,
    max_delay: Duration,
    failure_count: u32,
    next_attempt: Option<Deadline>,
}

impl Backoff {
    pub const fn new(initial_delay: Duration, max_delay: Duration) -> Backoff {
        Backoff {
            initial_delay,
            max_delay,
            failure_count: 0,
            next_attempt: None,
        }
    }

    /// Starts at 10 ms.
    pub const fn up_to(max_delay: Duration) -> Backoff {
        Backoff::new(Duration::from_millis(10), max_delay)
    }

    /// The delay after `failure_count` consecutive failures.
    pub fn get_delay(&self, failure_count: u32) -> Duration {
        let factor = 2u32.saturating_pow(failure_count.saturating_sub(1));
        self.initial_delay
            .saturating_mul(factor)
            .min(self.max_delay)
    }

    /// Counts a failure, and returns the time of the next attempt.
    pub fn record_failure(&mut self) -> Deadline {
        self.failure_count = self.failure_count.saturating_add(1);
        *self
            .next_attempt
            .insert(Deadline::after(self.get_delay(self.failure_count)))
    }

    /// Whether the delay after the last failure has passed.
    pub fn is_due(&self) -> bool {
        self.next_attempt.is_none_or(Deadline::has_passed)
    }

    pub fn reset(&mut self) {
        (self.failure_count, self.next_attempt) = (0, None);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn delay_doubles_up_to_the_maximum() {
        let backoff = Backoff::new(Duration::from_secs(3), Duration::from_secs(20));
        let delays = [1, 2, 3, 4, 40, u32::MAX].map(|count| backoff.get_delay(count).as_secs());
        assert_eq!(delays, [3, 6, 12, 20, 20, 20]);
    }
}
