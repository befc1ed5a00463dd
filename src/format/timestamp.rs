//! A BSON timestamp as an integer, and as text.

use std::fmt;

use bson::Timestamp;

/// A timestamp as the integer `T << 32 | I`.
pub(crate) fn ts_to_bits(ts: Timestamp) -> u64 {
    u64::from(ts.time) << 32 | u64::from(ts.increment)
}

#[inline]
pub(crate) fn ts_from_bits(bits: u64) -> Timestamp {
    Timestamp {
        time: (bits >> 32) as u32,
        increment: bits as u32,
    }
}

/// The latest timestamp before `ts`, or 0:0.
pub(crate) fn decrement_ts(ts: Timestamp) -> Timestamp {
    ts_from_bits(ts_to_bits(ts).saturating_sub(1))
}

/// Shows a timestamp as `T:I`, as MongoDB's tools take it.
pub(crate) struct ShowTs(pub Timestamp);

impl fmt::Display for ShowTs {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.0.time, self.0.increment)
    }
}
