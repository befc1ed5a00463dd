//! Estimating how long a job still takes.

use std::fmt::Write;
use std::time::{Duration, Instant};

use indicatif::style::ProgressTracker;
use indicatif::{HumanDuration, ProgressState};

/// A rate that is measured for less than this says little.
const MIN_SAMPLE_TIME: Duration = Duration::from_secs(2);

/// It uses the mean rate since the first progress, so a job's setup does not count as a slow start.
#[derive(Clone, Default)]
pub struct RemainingTime {
    initial_position: Option<u64>,
    first_progress: Option<(Instant, u64)>,
    estimate: Option<Duration>,
}

impl RemainingTime {
    /// Returns `None` until there is a rate to go by.
    pub fn record_position(&mut self, position: u64, total: u64, now: Instant) -> Option<Duration> {
        if position <= *self.initial_position.get_or_insert(position) {
            return None;
        }
        let (start, start_position) = *self.first_progress.get_or_insert((now, position));
        let elapsed = Some(now - start).filter(|it| *it >= MIN_SAMPLE_TIME)?;
        let ratio =
            total.saturating_sub(position) as f64 / position.saturating_sub(start_position) as f64;
        Duration::try_from_secs_f64(elapsed.as_secs_f64() * ratio).ok()
    }
}

impl ProgressTracker for RemainingTime {
    fn clone_box(&self) -> Box<dyn ProgressTracker> {
        Box::new(self.clone())
    }

    fn tick(&mut self, state: &ProgressState, now: Instant) {
        self.estimate = state
            .len()
            .and_then(|total| self.record_position(state.pos(), total, now));
    }

    fn reset(&mut self, _: &ProgressState, _: Instant) {
        *self = RemainingTime::default();
    }

    fn write(&self, _: &ProgressState, output: &mut dyn Write) {
        if let Some(estimate) = self.estimate {
            _ = write!(output, ", {:#} left", HumanDuration(estimate));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slow_start_gives_no_estimate_and_does_not_affect_later_ones() {
        let (mut remaining, start) = (RemainingTime::default(), Instant::now());
        let samples = [
            (0, 100),
            (60, 100),
            (61, 101),
            (64, 101),
            (65, 501),
            (69, 901),
        ];
        let estimates = samples.map(|(seconds, position)| {
            let estimate =
                remaining.record_position(position, 1001, start + Duration::from_secs(seconds));
            estimate.map(|it| it.as_secs())
        });
        assert_eq!(estimates, [None, None, None, None, Some(5), Some(1)]);
    }
}
