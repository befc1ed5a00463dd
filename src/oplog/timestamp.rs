//! Timestamps as people type them.

use std::ops::RangeInclusive;

use bson::{DateTime, Timestamp};

use crate::format::timestamp::ts_from_bits;
use crate::{Error, Result};

/// September 2001, which is before any oplog. Read as a timestamp, a time of day, a date without
/// separators and a Unix time in any unit down to nanoseconds all fall below it.
const MIN_BARE_SECONDS: u32 = 1_000_000_000;

const UNKNOWN_FORM: &str =
    "write T:I, Timestamp(T, I), the 64-bit integer, or a time such as 2024-05-01T12:00:00Z";
const EARLY_PAIR: &str = "as T:I it would be before 2001; write a time in full, such as \
    2024-05-01T12:00:00Z, or Timestamp(T, I) if so early a timestamp is meant";
const SMALL_INTEGER: &str = "it looks like a Unix time or a date, and not like T << 32 | I; \
    write seconds as T:0, or a time such as 2024-05-01T12:00:00Z";
const NO_ZONE: &str = "it lacks a time zone; write it as 2024-05-01T12:00:00Z for UTC, or with an \
    offset such as +08:00";

/// Parses text into the timestamps that it stands for: one, or for a time all those of its second.
/// Use the start as a lower bound and the end as an upper one.
///
/// It reads `T:I`, the 64-bit integer `T << 32 | I`, an RFC 3339 time, and a timestamp as MongoDB's
/// shells or Extended JSON print it.
///
/// ```
/// let exact = oplog_spool::parse_ts("1700000000:5")?;
/// assert_eq!(exact, oplog_spool::parse_ts("7301444403200000005")?);
/// assert_eq!(exact, oplog_spool::parse_ts("Timestamp({ t: 1700000000, i: 5 })")?);
/// assert!(oplog_spool::parse_ts("2023-11-14T22:13:20Z")?.contains(exact.start()));
/// # Ok::<(), oplog_spool::Error>(())
/// ```
///
/// # Errors
///
/// [`Error::InvalidTimestamp`] for any other text. That includes a `T:I` or an integer from before
/// September 2001, other than `0:0` and `0`, since `22:13` and a Unix time would read as one.
pub fn parse_ts(text: &str) -> Result<RangeInclusive<Timestamp>> {
    parse(text.trim()).map_err(|reason| Error::InvalidTimestamp {
        text: text.into(),
        reason,
    })
}

fn parse(text: &str) -> Result<RangeInclusive<Timestamp>, &'static str> {
    if let Some(ts) = parse_printed(text) {
        return Ok(ts..=ts);
    }
    if let Some(ts) = text.split_once(':').and_then(|(t, i)| from_parts(t, i)) {
        if ts.time < MIN_BARE_SECONDS && text != "0:0" {
            return Err(EARLY_PAIR);
        }
        return Ok(ts..=ts);
    }
    if let Ok(integer) = text.parse::<i128>() {
        // MongoShake's integers are signed, and turn negative in 2038.
        if !(i128::from(i64::MIN)..=i128::from(u64::MAX)).contains(&integer) {
            return Err(UNKNOWN_FORM);
        }
        if integer.abs() < i128::from(MIN_BARE_SECONDS) << 32 && text != "0" {
            return Err(SMALL_INTEGER);
        }
        let ts = ts_from_bits(integer as u64);
        return Ok(ts..=ts);
    }
    let time = parse_seconds(text)?;
    let at = |increment| Timestamp { time, increment };
    Ok(at(0)..=at(u32::MAX))
}

fn parse_seconds(text: &str) -> Result<u32, &'static str> {
    let mut time = text.to_owned();
    put_colon_in_zone(&mut time);
    if let Ok(time) = DateTime::parse_rfc3339_str(&time) {
        let seconds = time.timestamp_millis().div_euclid(1000);
        return u32::try_from(seconds).map_err(|_| "timestamps run from 1970 to 2106");
    }
    let is_completed_by = |end| DateTime::parse_rfc3339_str(format!("{text}{end}")).is_ok();
    if is_completed_by("Z") || is_completed_by(":00Z") {
        return Err(NO_ZONE);
    }
    Err(UNKNOWN_FORM)
}

/// MongoDB's tools and `date +%z` write a zone as `+0100`, which RFC 3339 spells `+01:00`.
pub(crate) fn put_colon_in_zone(time: &mut String) {
    if let Some([b'+' | b'-', digits @ ..]) = time.as_bytes().last_chunk::<5>()
        && digits.iter().all(u8::is_ascii_digit)
    {
        time.insert(time.len() - 2, ':');
    }
}

/// Reads `Timestamp(T, I)`, `Timestamp({ t: T, i: I })` or `{"$timestamp": {"t": T, "i": I}}`.
fn parse_printed(text: &str) -> Option<Timestamp> {
    let body = match text.strip_prefix("Timestamp") {
        Some(arguments) => between('(', arguments, ')')?,
        None => value_of("$timestamp", between('{', text, '}')?)?,
    };
    let Some(fields) = between('{', body, '}') else {
        let (time, increment) = body.split_once(',')?;
        return from_parts(time, increment);
    };
    let (first, second) = fields.split_once(',')?;
    let field = |key| value_of(key, first).or(value_of(key, second));
    from_parts(field("t")?, field("i")?)
}

fn between(open: char, text: &str, close: char) -> Option<&str> {
    text.trim().strip_prefix(open)?.strip_suffix(close)
}

/// The value in `key: value`, where the key may be quoted.
fn value_of<'a>(key: &str, field: &'a str) -> Option<&'a str> {
    let (name, value) = field.split_once(':')?;
    (name.trim().trim_matches(['"', '\'']) == key).then_some(value)
}

fn from_parts(time: &str, increment: &str) -> Option<Timestamp> {
    Some(Timestamp {
        time: time.trim().parse().ok()?,
        increment: increment.trim().parse().ok()?,
    })
}
