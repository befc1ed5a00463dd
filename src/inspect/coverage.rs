//! Whether a spool covers the time range of a selection.

use std::ops::RangeInclusive;

use bson::{DateTime, Timestamp};

use super::{Selection, Summary};
use crate::format::timestamp::ShowTs;

impl Selection {
    /// Describes a time bound that lies outside `span`, which is [`Selected::ts_span`](super::Selected::ts_span).
    pub fn find_coverage_problem(
        &self,
        summary: &Summary,
        span: Option<RangeInclusive<Timestamp>>,
    ) -> Option<String> {
        // `0:0` stands for the oldest record, whichever that is.
        let from = self
            .from_ts
            .filter(|from| from.time > 0 || from.increment > 0);
        let to = self.to_ts;
        from.or(to)?;
        if !self.follow && (self.start_in(summary) > summary.write_seq || span.is_none()) {
            return Some("no unread record is within the bounds".into());
        }
        let (first, last) = span?.into_inner();

        let problem = if to.is_some_and(|to| to < first) {
            "the range ends before the first record".into()
        } else if !self.follow && from.is_some_and(|from| from > last) {
            "--from-ts is after the last record".into()
        } else if self.from_seq.is_none() && from.is_some_and(|ts| lacks_start(ts, first, summary))
        {
            match summary.oldest_seq {
                1 => "--from-ts is before the first record".into(),
                seq => {
                    format!("the range may lack its start: the records before {seq} are consumed")
                }
            }
        } else if !self.follow
            && self.to_seq.is_none_or(|seq| seq > summary.write_seq)
            && to.is_some_and(|to| lacks_end(to, last, summary))
        {
            "the range ends after the last record".into()
        } else {
            return None;
        };
        let describe = |ts| format!("{} ({})", ShowTs(ts), format_time(ts));
        let searched = match self.from_seq.or(self.to_seq) {
            Some(_) => "that part of the spool",
            None => "the spool",
        };
        Some(format!(
            "{problem}; {searched} covers {} to {}",
            describe(first),
            describe(last)
        ))
    }
}

/// The second of `ts` in RFC 3339.
pub(crate) fn format_time(ts: Timestamp) -> String {
    let time = DateTime::from_millis(i64::from(ts.time) * 1000);
    time.try_to_rfc3339_string().unwrap_or_default()
}

/// The second of the first record is covered, unless some of it may have been consumed.
fn lacks_start(from: Timestamp, first: Timestamp, summary: &Summary) -> bool {
    let is_first_second = from.time == first.time && from.increment == 0;
    from < first && !(is_first_second && summary.oldest_seq == 1)
}

/// The second of the last record is covered, unless more of it may be on its way.
fn lacks_end(to: Timestamp, last: Timestamp, summary: &Summary) -> bool {
    let is_last_second = to.time == last.time && to.increment == u32::MAX;
    to > last && !(is_last_second && summary.closed_cleanly)
}
