//! About when each unread record was put. A put notes nothing: `write_seq` is looked at each second.

use std::collections::VecDeque;
use std::ops::Range;
use std::time::{Duration, Instant};

/// Older marks are thinned to this fraction of their age, so a year of them is about a thousand.
const PRECISION: u32 = 32;

#[derive(Default)]
pub(super) struct Ages {
    /// Oldest first. Each says that the records up to this one had been put by about this time.
    marks: VecDeque<(u64, Instant)>,
}

impl Ages {
    pub fn mark(&mut self, unread: Range<u64>, now: Instant) {
        for (seq, at) in std::mem::take(&mut self.marks) {
            match self.marks.back_mut() {
                _ if seq < unread.start => {}
                Some((earlier_seq, earlier)) if at - *earlier < (now - at) / PRECISION => {
                    *earlier_seq = seq
                }
                _ => self.marks.push_back((seq, at)),
            }
        }
        let is_marked = |&(seq, _): &(u64, Instant)| seq + 1 >= unread.end;
        if !unread.is_empty() && !self.marks.back().is_some_and(is_marked) {
            self.marks.push_back((unread.end - 1, now));
        }
    }

    /// It is zero for a record that has not been seen yet.
    pub fn of(&self, seq: u64, now: Instant) -> Duration {
        let index = self.marks.partition_point(|&(last, _)| last < seq);
        self.marks
            .get(index)
            .map_or(Duration::ZERO, |&(_, at)| now - at)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_backlog_takes_few_marks_and_keeps_its_precision() {
        const SECONDS: u64 = 20_000;
        let (mut ages, start) = (Ages::default(), Instant::now());
        let at = |second| start + Duration::from_secs(second);
        for second in 1..=SECONDS {
            ages.mark(1..second + 1, at(second));
        }
        assert!(ages.marks.len() < 400, "{}", ages.marks.len());
        for seq in 1..=SECONDS {
            let (age, found) = (SECONDS - seq, ages.of(seq, at(SECONDS)).as_secs());
            assert!((age..=age + age / 14).contains(&found), "{found} for {age}");
        }
    }
}
