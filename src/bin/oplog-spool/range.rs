//! Choosing a spool's records, for `dump`, `export` and `replay`.

use std::path::PathBuf;

use anyhow::{Context, Result, anyhow};
use clap::error::ErrorKind;
use oplog_spool::bson::Timestamp;
use oplog_spool::inspect::Selection;
use oplog_spool::{Error, parse_ts};

use crate::filter::Filter;
use crate::show;

#[derive(clap::Args)]
#[group(skip)]
pub struct Range {
    /// The spool
    pub dir: PathBuf,
    /// Start at this record [default: the oldest unread one]
    #[arg(long, value_name = "N")]
    from_seq: Option<u64>,
    /// Start at the oldest record that the spool retains, though it is consumed
    #[arg(long)]
    retained: bool,
    /// End with this record
    #[arg(long, value_name = "N")]
    to_seq: Option<u64>,
    /// Start at this timestamp: T:I, Timestamp(T, I), a 64-bit integer or an RFC 3339 time
    #[arg(long, value_name = "TS", value_parser = earliest_ts)]
    from_ts: Option<Timestamp>,
    /// End with this timestamp
    #[arg(long, value_name = "TS", value_parser = latest_ts)]
    to_ts: Option<Timestamp>,
    /// End just before this timestamp, such as that of a mistake
    #[arg(long, value_name = "TS", value_parser = just_before, conflicts_with = "to_ts")]
    before_ts: Option<Timestamp>,
    #[command(flatten)]
    filter: Filter,
    /// Keep going as new records are synced
    #[arg(long, short)]
    follow: bool,
}

impl Range {
    pub fn selection(&self) -> Selection {
        fn is_backwards<T: Ord>(from: Option<T>, to: Option<T>) -> bool {
            from.zip(to).is_some_and(|(from, to)| from > to)
        }
        let to_ts = self.to_ts.or(self.before_ts);
        if is_backwards(self.from_seq, self.to_seq) || is_backwards(self.from_ts, to_ts) {
            let message = "the range ends before it starts\n";
            clap::Error::raw(ErrorKind::ArgumentConflict, message).exit();
        }
        let mut selection = Selection::default();
        (selection.from_seq, selection.to_seq) = (self.from_seq, self.to_seq);
        (selection.from_ts, selection.to_ts) = (self.from_ts, to_ts);
        (selection.follow, selection.retained) = (self.follow, self.retained);
        selection.filter = self.filter.namespaces();
        selection
    }
}

pub fn earliest_ts(text: &str) -> Result<Timestamp> {
    Ok(*parse_ts(text)?.start())
}

pub fn latest_ts(text: &str) -> Result<Timestamp> {
    Ok(*parse_ts(text)?.end())
}

pub fn just_before(text: &str) -> Result<Timestamp> {
    let Timestamp { time, increment } = earliest_ts(text)?;
    Ok(match increment.checked_sub(1) {
        Some(increment) => Timestamp { time, increment },
        None => Timestamp {
            time: time.checked_sub(1).context("nothing comes before it")?,
            increment: u32::MAX,
        },
    })
}

/// Restates the errors of a search by time, in which `index` is a sequence number.
pub fn explain(error: Error) -> anyhow::Error {
    match error {
        Error::InvalidEntry { index, reason } => anyhow!(
            "a time range cannot place record {index}: {reason}\n\
             Choose records with --from-seq and --to-seq."
        ),
        Error::OutOfOrder {
            index,
            ts,
            previous,
        } => anyhow!(
            "the time range is not one run of records: ts falls from {} to {} at record {index}\n\
             Add --to-seq {} or --from-seq {index} to search one side of that.",
            show::ts(previous),
            show::ts(ts),
            index - 1
        ),
        error => error.into(),
    }
}
