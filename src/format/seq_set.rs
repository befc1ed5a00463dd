//! A set of sequence numbers, stored as ranges.

use std::collections::BTreeMap;
use std::ops::Range;

use serde::{Deserialize, Serialize};

/// Ranges that neither overlap nor touch, so memory grows only with the gaps between them.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "Vec<Range<u64>>", into = "Vec<Range<u64>>")]
pub(crate) struct SeqSet {
    end_by_start: BTreeMap<u64, u64>,
}

impl SeqSet {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.end_by_start.is_empty()
    }

    /// The ranges in ascending order.
    pub fn iter(&self) -> impl DoubleEndedIterator<Item = Range<u64>> {
        self.end_by_start.iter().map(|(&start, &end)| start..end)
    }

    pub fn contains(&self, seq: u64) -> bool {
        self.find_first_missing(seq) > seq
    }

    /// The lowest number from `seq` on that is not in the set.
    #[inline]
    pub fn find_first_missing(&self, seq: u64) -> u64 {
        let range = self.end_by_start.range(..=seq).next_back();
        range.map_or(seq, |(_, &end)| end.max(seq))
    }

    pub fn insert(&mut self, Range { mut start, mut end }: Range<u64>) {
        if start >= end {
            return;
        }
        while let Some((&other_start, &other_end)) = self.end_by_start.range(..=end).next_back()
            && other_end >= start
        {
            self.end_by_start.remove(&other_start);
            (start, end) = (start.min(other_start), end.max(other_end));
        }
        self.end_by_start.insert(start, end);
    }

    pub fn remove(&mut self, Range { start, end }: Range<u64>) {
        while start < end
            && let Some((&other_start, &other_end)) = self.end_by_start.range(..end).next_back()
            && other_end > start
        {
            self.end_by_start.remove(&other_start);
            self.insert(other_start..start);
            self.insert(end..other_end);
        }
    }

    pub fn subtract(&mut self, other: &SeqSet) {
        for seqs in other.iter() {
            self.remove(seqs);
        }
    }

    /// Removes the ranges that end at or before `seq`.
    #[inline]
    pub fn remove_ranges_before(&mut self, seq: u64) {
        while let Some(first) = self.end_by_start.first_entry()
            && *first.get() <= seq
        {
            first.remove();
        }
    }
}

impl Extend<Range<u64>> for SeqSet {
    fn extend<T: IntoIterator<Item = Range<u64>>>(&mut self, ranges: T) {
        for seqs in ranges {
            self.insert(seqs);
        }
    }
}

impl From<Vec<Range<u64>>> for SeqSet {
    fn from(ranges: Vec<Range<u64>>) -> SeqSet {
        let mut set = SeqSet::default();
        set.extend(ranges);
        set
    }
}

impl From<SeqSet> for Vec<Range<u64>> {
    fn from(set: SeqSet) -> Vec<Range<u64>> {
        set.iter().collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn set_agrees_with_a_flag_for_each_number() {
        for seed in 0..200 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let (mut set, mut flags) = (SeqSet::default(), [false; 80]);
            for _ in 0..40 {
                let start = rng.u64(..60);
                let (seqs, is_inserted) = (start..start + rng.u64(..12), rng.u8(..3) > 0);
                flags[seqs.start as usize..seqs.end as usize].fill(is_inserted);
                match is_inserted {
                    true => set.insert(seqs),
                    false => set.remove(seqs),
                }
                for from in 0..75 {
                    let missing = (from..).find(|&seq| !flags[seq as usize]);
                    assert_eq!(Some(set.find_first_missing(from)), missing);
                }
            }
            let runs = flags.chunk_by(|a, b| a == b).filter(|run| run[0]);
            assert_eq!(set.iter().count(), runs.count());
        }
    }
}
