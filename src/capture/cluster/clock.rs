//! The cluster's time: the latest that is known, and the one that the merge is waiting for.

use std::time::{Duration, Instant};

use bson::Timestamp;
use parking_lot::{Condvar, Mutex};

use crate::mongo::cluster_time::SignedTime;
use crate::source::cursor::MAX_IDLE_TIME;

/// How soon a waiting thread notices a stop.
const WAIT_TIMEOUT: Duration = Duration::from_millis(100);

/// The latest time that any shard has reported.
pub(super) struct ObservedClock {
    pub time: SignedTime,
    first_seen_at: Instant,
}

impl ObservedClock {
    pub fn new(time: SignedTime) -> ObservedClock {
        let first_seen_at = Instant::now();
        ObservedClock {
            time,
            first_seen_at,
        }
    }

    pub fn observe_time(&mut self, time: &SignedTime) {
        if time.ts > self.time.ts {
            *self = ObservedClock::new(time.clone());
        }
    }

    /// In whole seconds. It keeps rising once the shards have been silent for longer than idle ones are.
    pub fn measure_lag(&self, ts: Timestamp) -> Duration {
        let silence = self.first_seen_at.elapsed();
        let silence = if silence > MAX_IDLE_TIME {
            silence.as_secs()
        } else {
            0
        };
        Duration::from_secs(u64::from(self.time.ts.time.saturating_sub(ts.time)) + silence)
    }
}

/// The time that every shard, and the list of shards, is asked to reach.
pub(super) struct TargetClock {
    time: Mutex<SignedTime>,
    changed: Condvar,
}

impl TargetClock {
    pub fn new(time: SignedTime) -> TargetClock {
        TargetClock {
            time: Mutex::new(time),
            changed: Condvar::new(),
        }
    }

    pub fn get_ts(&self) -> Timestamp {
        self.time.lock().ts
    }

    pub fn advance_to(&self, time: &SignedTime) {
        let mut current = self.time.lock();
        if time.ts > current.ts {
            *current = time.clone();
            self.changed.notify_all();
        }
    }

    /// Returns the time once it is later than `ts`, or `None` after a short timeout.
    pub fn wait_until_after(&self, ts: Option<Timestamp>) -> Option<SignedTime> {
        let mut time = self.time.lock();
        if Some(time.ts) <= ts {
            self.changed.wait_for(&mut time, WAIT_TIMEOUT);
        }
        (Some(time.ts) > ts).then(|| time.clone())
    }
}
