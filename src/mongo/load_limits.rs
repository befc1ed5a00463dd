//! Limiting the load that a job's bulk reads put on a deployment.

use std::num::NonZero;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

const DEFAULT_MAX_WORKERS: usize = 8;
/// What the rate allows in this time can be read without a delay, as a cutover's last checks are.
const BURST_TIME: Duration = Duration::from_millis(250);

/// Clones share one budget of bytes.
#[derive(Clone)]
pub(crate) struct LoadLimits {
    /// How many sessions work on one job in parallel.
    pub max_workers: usize,
    budget: Option<Arc<ReadBudget>>,
}

struct ReadBudget {
    bytes_per_second: NonZero<u64>,
    /// The time at which the rate allows all the bytes that have been read.
    allowed_at: Mutex<Option<Instant>>,
}

impl Default for LoadLimits {
    fn default() -> LoadLimits {
        LoadLimits {
            max_workers: DEFAULT_MAX_WORKERS,
            budget: None,
        }
    }
}

impl LoadLimits {
    pub fn set_max_rate(&mut self, bytes_per_second: NonZero<u64>) {
        let allowed_at = Mutex::default();
        self.budget = Some(Arc::new(ReadBudget {
            bytes_per_second,
            allowed_at,
        }));
    }

    pub fn is_throttled(&self) -> bool {
        self.budget.is_some()
    }

    /// The reply size with which all workers together exceed the rate by at most one burst.
    pub fn get_max_reply_bytes(&self) -> u64 {
        let Some(budget) = &self.budget else {
            return u64::MAX;
        };
        let burst_bytes = budget.bytes_per_second.get() as f64 * BURST_TIME.as_secs_f64();
        (burst_bytes / self.max_workers as f64) as u64
    }

    /// Records that `bytes` were read at `now`, and returns how long their reader must wait.
    pub fn record_read(&self, bytes: usize, now: Instant) -> Duration {
        let Some(budget) = &self.budget else {
            return Duration::ZERO;
        };
        let read_time =
            Duration::from_secs_f64(bytes as f64 / budget.bytes_per_second.get() as f64);
        let mut allowed_at = budget.allowed_at.lock();
        let end = allowed_at.map_or(now, |it| it.max(now)) + read_time;
        *allowed_at = Some(end);
        (end - now).saturating_sub(BURST_TIME)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn clones_share_the_rate_and_idle_time_allows_only_one_burst() {
        let (mut limits, start) = (LoadLimits::default(), Instant::now());
        assert_eq!(limits.record_read(1 << 30, start), Duration::ZERO);
        limits.set_max_rate(NonZero::new(1000).unwrap());
        let read = |bytes, seconds| {
            let now = start + Duration::from_secs(seconds);
            limits.clone().record_read(bytes, now).as_millis()
        };
        assert_eq!([read(250, 0), read(1000, 0), read(500, 1)], [0, 1000, 500]);
        assert_eq!(read(1000, 3600), 750);
    }
}
