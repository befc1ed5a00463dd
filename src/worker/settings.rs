//! How a worker runs.

use std::time::Duration;

use crate::delivery::Backoff;

const MAX_CONCURRENCY: usize = 1024;
pub(super) const DEFAULT_INITIAL_DELAY: Duration = Duration::from_millis(100);
pub(super) const DEFAULT_MAX_DELAY: Duration = Duration::from_mins(1);

#[derive(Clone, Copy, Debug)]
pub(super) struct Settings {
    pub max_attempts: Option<u32>,
    pub concurrency: usize,
    pub backoff: Backoff,
    pub is_synced_only: bool,
}

impl Default for Settings {
    fn default() -> Settings {
        Settings {
            max_attempts: None,
            concurrency: 1,
            backoff: Backoff::new(DEFAULT_INITIAL_DELAY, DEFAULT_MAX_DELAY),
            is_synced_only: false,
        }
    }
}

impl Settings {
    /// Returns the reason if a setting is out of range.
    pub fn validate(&self) -> Result<(), &'static str> {
        if self.max_attempts == Some(0) {
            return Err("max_attempts must be at least 1; leave it unset for no limit");
        }
        if !(1..=MAX_CONCURRENCY).contains(&self.concurrency) {
            return Err("concurrency must be from 1 to 1024");
        }
        Ok(())
    }

    pub fn is_exhausted(&self, attempts: u32) -> bool {
        self.max_attempts.is_some_and(|max| attempts >= max)
    }
}
