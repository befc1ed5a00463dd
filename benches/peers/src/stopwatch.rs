//! Timing a measurement by the clock, and by the processor time of all this process's threads.

use std::time::{Duration, Instant};

use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

/// One measurement.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Sample {
    pub value: f64,
    /// If the value is a rate, the processor seconds that each of its units took.
    pub processor: Option<f64>,
}

impl From<f64> for Sample {
    fn from(value: f64) -> Self {
        let processor = None;
        Self { value, processor }
    }
}

#[derive(Clone, Copy)]
pub struct Stopwatch {
    started: Instant,
    processor_before: Duration,
}

impl Stopwatch {
    pub fn start() -> Self {
        Self {
            processor_before: processor_time(),
            started: Instant::now(),
        }
    }

    pub fn elapsed(&self) -> Duration {
        self.started.elapsed()
    }

    /// The rate of `units` that were done since the start.
    pub fn rate(&self, units: f64) -> Sample {
        let value = units / self.elapsed().as_secs_f64();
        let processor = Some((processor_time() - self.processor_before).as_secs_f64() / units);
        Sample { value, processor }
    }

    pub fn megabytes_per_second(&self, bytes: usize) -> Sample {
        self.rate(bytes as f64 / 1e6)
    }
}

fn processor_time() -> Duration {
    let time = clock_gettime(ClockId::ProcessCPUTime);
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}
