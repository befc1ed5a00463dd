//! The index of a backup: its complete snapshots, and how far its oplogs reach. It does no I/O.
//!
//! Nothing counts as part of a backup until the index names it. The field names are a stored format.

use std::ops::RangeInclusive;

use bson::{DateTime, Timestamp, Uuid};
use serde::{Deserialize, Serialize};

use crate::format::timestamp::decrement_ts;
use crate::oplog::NamespaceFilter;

pub(super) const FORMAT_VERSION: u32 = 1;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Index {
    pub version: u32,
    pub id: Uuid,
    /// It rises with each change.
    pub generation: u64,
    /// The identity of the deployment.
    pub source: String,
    pub included: Vec<String>,
    pub excluded: Vec<String>,
    /// Oldest first. A new one starts after each gap in the source's oplog.
    pub oplogs: Vec<OplogRecord>,
    /// Oldest first.
    pub snapshots: Vec<SnapshotRecord>,
    /// In object storage, the run that may write there.
    pub uploader: Option<Uuid>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct OplogRecord {
    pub number: u32,
    /// Earlier entries have expired.
    pub first_seq: u64,
    /// The last entry that is known to be durable, and at which no transaction is open.
    pub last_seq: u64,
    pub last_ts: Option<Timestamp>,
    pub breaks: Vec<Break>,
}

/// A rename of a collection from outside the filter to a name inside it.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Break {
    pub ts: Timestamp,
    /// When that collection was created, if that is known.
    pub created_at: Option<Timestamp>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct SnapshotRecord {
    pub started_at: DateTime,
    /// It makes the name unique.
    pub nonce: u32,
    pub oplog: u32,
    /// The first entry that a restore needs.
    pub first_seq: u64,
    /// The first restorable time.
    pub ts: Timestamp,
    /// The names of a cluster's shards when it began.
    pub shards: Vec<String>,
    pub document_count: u64,
    pub document_bytes: u64,
    pub stored_bytes: u64,
}

impl OplogRecord {
    pub fn new(number: u32) -> OplogRecord {
        OplogRecord {
            number,
            first_seq: 1,
            last_seq: 0,
            last_ts: None,
            breaks: Vec::new(),
        }
    }
}

impl Break {
    /// Whether neither `snapshot` nor the entries after it have the renamed collection's documents.
    pub fn ends_range_of(&self, snapshot: &SnapshotRecord) -> bool {
        self.ts > snapshot.ts && self.created_at <= Some(snapshot.ts)
    }
}

impl SnapshotRecord {
    /// Such as `20240501T120000Z-5f3a9c01`.
    pub fn format_name(&self) -> String {
        let second = DateTime::from_millis(self.started_at.timestamp_millis() / 1000 * 1000);
        let time = second.try_to_rfc3339_string().unwrap_or_default();
        format!("{}-{:08x}", time.replace(['-', ':'], ""), self.nonce)
    }
}

impl Index {
    pub fn new(source: String, filter: &NamespaceFilter) -> Index {
        Index {
            version: FORMAT_VERSION,
            id: Uuid::new(),
            generation: 0,
            source,
            included: filter.iter_included().map(String::from).collect(),
            excluded: filter.iter_excluded().map(String::from).collect(),
            oplogs: vec![OplogRecord::new(1)],
            snapshots: Vec::new(),
            uploader: None,
        }
    }

    pub fn build_filter(&self) -> NamespaceFilter {
        let filter = self
            .included
            .iter()
            .fold(NamespaceFilter::new(), NamespaceFilter::include);
        self.excluded.iter().fold(filter, NamespaceFilter::exclude)
    }

    pub fn find_oplog(&self, number: u32) -> Option<&OplogRecord> {
        self.oplogs.iter().find(|it| it.number == number)
    }

    /// The oplog that is being captured.
    pub fn get_current_oplog(&mut self) -> &mut OplogRecord {
        self.oplogs.last_mut().expect("a backup always has one")
    }

    /// The first break that ends the range of `snapshot`.
    pub fn find_break(&self, snapshot: &SnapshotRecord) -> Option<Timestamp> {
        let mut breaks = self.find_oplog(snapshot.oplog)?.breaks.iter();
        Some(breaks.find(|it| it.ends_range_of(snapshot))?.ts)
    }

    /// The times that can be restored from `snapshot`.
    pub fn find_range(&self, snapshot: &SnapshotRecord) -> Option<RangeInclusive<Timestamp>> {
        let last_ts = self.find_oplog(snapshot.oplog)?.last_ts?;
        let end = self
            .find_break(snapshot)
            .map_or(last_ts, decrement_ts)
            .min(last_ts);
        (snapshot.ts <= end).then_some(snapshot.ts..=end)
    }

    /// The restorable times, as disjoint ranges in order.
    pub fn list_ranges(&self) -> Vec<RangeInclusive<Timestamp>> {
        let mut ranges = Vec::from_iter(self.snapshots.iter().filter_map(|it| self.find_range(it)));
        ranges.sort_by_key(|it| *it.start());
        let mut merged: Vec<RangeInclusive<Timestamp>> = Vec::new();
        for range in ranges {
            match merged.last_mut() {
                Some(last) if range.start() <= last.end() => {
                    *last = *last.start()..=*last.end().max(range.end());
                }
                _ => merged.push(range),
            }
        }
        merged
    }

    /// The newest snapshot from which `ts` can be restored.
    pub fn choose_snapshot(&self, ts: Timestamp) -> Option<&SnapshotRecord> {
        self.snapshots
            .iter()
            .rfind(|it| self.find_range(it).is_some_and(|range| range.contains(&ts)))
    }

    /// How many of the oldest snapshots are not needed for any time from `cutoff` on. The newest
    /// usable one is always needed.
    pub fn count_expired(&self, cutoff: Timestamp) -> usize {
        let ranges = Vec::from_iter(self.snapshots.iter().map(|it| self.find_range(it)));
        let mut count = 0;
        while let Some((range, later)) = ranges[count..].split_first() {
            let is_replacement = |other: &RangeInclusive<Timestamp>| match range {
                Some(range) if *range.end() >= cutoff => {
                    *other.start() <= cutoff && other.end() >= range.end()
                }
                _ => true,
            };
            if !later.iter().flatten().any(is_replacement) {
                break;
            }
            count += 1;
        }
        count
    }

    /// Removes the `count` oldest snapshots, and the entries that only they need.
    pub fn remove_oldest(&mut self, count: usize) {
        self.snapshots.drain(..count);
        let oldest = self.snapshots.first().expect("the newest is never removed");
        self.oplogs.retain(|it| it.number >= oldest.oplog);
        self.oplogs[0].first_seq = oldest.first_seq;
    }
}

#[cfg(test)]
mod tests {
    use fastrand::Rng;

    use super::*;

    fn to_ts(time: u32) -> Timestamp {
        Timestamp { time, increment: 1 }
    }

    /// Oplog `n` has at most the times from `100 * n` to `100 * n + 99`.
    fn generate_index(rng: &mut Rng) -> Index {
        let mut index = Index::new(String::new(), &NamespaceFilter::new());
        index.oplogs.clear();
        for number in 0..rng.u32(1..4) {
            let mut generate_times = |count| {
                let mut times =
                    Vec::from_iter((0..rng.u8(..count)).map(|_| 100 * number + rng.u32(..100)));
                times.sort_unstable();
                times
            };
            let (starts, breaks, end) = (
                generate_times(5),
                generate_times(3),
                generate_times(4).pop(),
            );
            let build_break = |&time: &u32| Break {
                ts: to_ts(time),
                created_at: (time % 2 == 0).then(|| to_ts(time.saturating_sub(20))),
            };
            index.oplogs.push(OplogRecord {
                last_ts: end.map(to_ts),
                breaks: breaks.iter().map(build_break).collect(),
                ..OplogRecord::new(number)
            });
            index
                .snapshots
                .extend(starts.into_iter().map(|time| SnapshotRecord {
                    started_at: DateTime::MIN,
                    nonce: time,
                    oplog: number,
                    first_seq: time.into(),
                    ts: to_ts(time),
                    shards: Vec::new(),
                    document_count: 0,
                    document_bytes: 0,
                    stored_bytes: 0,
                }));
        }
        index
    }

    fn is_restorable(index: &Index, time: u32) -> bool {
        index.snapshots.iter().any(|snapshot| {
            let oplog = index
                .oplogs
                .iter()
                .find(|it| it.number == snapshot.oplog)
                .unwrap();
            let start = snapshot.ts.time;
            let is_broken = oplog.breaks.iter().any(|it| {
                start < it.ts.time
                    && it.ts.time <= time
                    && it.created_at.is_none_or(|at| at.time <= start)
            });
            start <= time && oplog.last_ts.is_some_and(|last| time <= last.time) && !is_broken
        })
    }

    #[test]
    fn ranges_hold_exactly_the_restorable_times() {
        for seed in 0..500 {
            let index = generate_index(&mut Rng::with_seed(seed));
            let ranges = index.list_ranges();
            for time in 0..400 {
                let expected = is_restorable(&index, time);
                let count = ranges.iter().filter(|it| it.contains(&to_ts(time))).count();
                assert_eq!(count, usize::from(expected), "seed {seed}, time {time}");
                assert_eq!(
                    index.choose_snapshot(to_ts(time)).is_some(),
                    expected,
                    "seed {seed}"
                );
            }
        }
    }

    #[test]
    fn expiry_keeps_the_window_and_the_last_usable_snapshot() {
        let mut expired_count = 0;
        for seed in 0..2000 {
            let mut rng = Rng::with_seed(seed);
            let (old, cutoff) = (generate_index(&mut rng), rng.u32(..400));
            let (mut new, count) = (old.clone(), old.count_expired(to_ts(cutoff)));
            if count > 0 {
                new.remove_oldest(count);
                assert!(
                    (0..400).any(|time| is_restorable(&new, time)),
                    "seed {seed}"
                );
            }
            for time in cutoff..400 {
                assert_eq!(
                    is_restorable(&new, time),
                    is_restorable(&old, time),
                    "seed {seed}"
                );
            }
            expired_count += count;
        }
        assert!(expired_count > 1000, "{expired_count}");
    }
}
