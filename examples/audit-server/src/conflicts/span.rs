//! Which of a tenant's events an instance took and delivered, and when two such spans conflict.

use std::collections::HashMap;

pub const ENCODED_SPAN_BYTES: usize = 40;
const MAX_TABLE_BYTES: usize = 16 << 20;
/// An estimate of an entry's memory, beside its tenant ID.
const ENTRY_BYTES: usize = 128;

/// The bounds of some events of one tenant on one instance.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span {
    /// When the instance accepted them, in milliseconds since 1970.
    pub first_time: i64,
    pub last_time: i64,
    /// Where the stream stored them.
    pub first_sequence: u64,
    pub last_sequence: u64,
}

impl Span {
    pub fn of_delivered_event(time: i64, sequence: u64) -> Span {
        Span {
            first_time: time,
            last_time: time,
            first_sequence: sequence,
            last_sequence: sequence,
        }
    }

    /// An event that will be stored at `next_sequence` or later.
    pub fn of_held_event(time: i64, next_sequence: u64) -> Span {
        Span {
            first_sequence: u64::MAX,
            ..Span::of_delivered_event(time, next_sequence)
        }
    }

    fn extend(&mut self, other: Span) {
        self.first_time = self.first_time.min(other.first_time);
        self.last_time = self.last_time.max(other.last_time);
        self.first_sequence = self.first_sequence.min(other.first_sequence);
        self.last_sequence = self.last_sequence.max(other.last_sequence);
    }

    /// Whether the two were accepted at the same time, or the stream has the earlier one too late.
    pub fn conflicts_with(&self, other: &Span) -> bool {
        if self.last_time < other.first_time {
            self.last_sequence > other.first_sequence
        } else if other.last_time < self.first_time {
            other.last_sequence > self.first_sequence
        } else {
            true
        }
    }

    pub fn encode(&self, tenant_hash: u64, out: &mut Vec<u8>) {
        let times = [self.first_time, self.last_time].map(i64::cast_unsigned);
        for field in [
            tenant_hash,
            times[0],
            times[1],
            self.first_sequence,
            self.last_sequence,
        ] {
            out.extend(field.to_le_bytes());
        }
    }

    /// Returns the tenant's hash too.
    pub fn decode(bytes: &[u8; ENCODED_SPAN_BYTES]) -> (u64, Span) {
        let get_field = |index: usize| u64::from_le_bytes(bytes.as_chunks().0[index]);
        let span = Span {
            first_time: get_field(1).cast_signed(),
            last_time: get_field(2).cast_signed(),
            first_sequence: get_field(3),
            last_sequence: get_field(4),
        };
        (get_field(0), span)
    }
}

/// The 64-bit FNV-1a hash, which is the same on every instance. A collision can only add a conflict.
fn hash_tenant(tenant_id: &str) -> u64 {
    let mix = |hash: u64, byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
    tenant_id.bytes().fold(0xcbf2_9ce4_8422_2325, mix)
}

/// A span for each tenant, by the hash of its ID.
#[derive(Default)]
pub struct SpanTable {
    pub spans: HashMap<u64, (Box<str>, Span)>,
    byte_count: usize,
}

impl SpanTable {
    pub fn insert(&mut self, tenant_id: &str, span: Span) {
        let entry = self.spans.entry(hash_tenant(tenant_id)).or_insert_with(|| {
            self.byte_count += ENTRY_BYTES + tenant_id.len();
            (tenant_id.into(), span)
        });
        entry.1.extend(span);
    }

    /// Callers stop inserting once it is, which bounds its memory.
    pub fn is_full(&self) -> bool {
        self.byte_count >= MAX_TABLE_BYTES
    }

    pub fn find_first_time(&self) -> Option<i64> {
        self.spans.values().map(|(_, span)| span.first_time).min()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Every assignment of 5 events to two instances, in every order of delivery.
    #[test]
    fn only_a_clean_handover_is_no_conflict() {
        let orders = (0..5u64.pow(5))
            .map(|digits| [0, 1, 2, 3, 4].map(|index| digits / 5u64.pow(index) % 5));
        for sequences in
            orders.filter(|sequences| (0..5).all(|sequence| sequences.contains(&sequence)))
        {
            for mask in 1..31 {
                let instances = [0, 1, 2, 3, 4].map(|index| mask >> index & 1);
                let mut tables = [SpanTable::default(), SpanTable::default()];
                for index in 0..5 {
                    tables[instances[index]].insert(
                        "a",
                        Span::of_delivered_event(index as i64, sequences[index]),
                    );
                }
                let [first, second] =
                    tables.map(|table| table.spans.into_values().next().unwrap().1);
                let handover_count = instances.array_windows().filter(|[a, b]| a != b).count();
                let is_inverted = |a: usize, b: usize| {
                    instances[a] != instances[b] && sequences[a] > sequences[b]
                };
                let has_inversion = (0..5).any(|a| (a..5).any(|b| is_inverted(a, b)));
                assert_eq!(
                    first.conflicts_with(&second),
                    handover_count > 1 || has_inversion
                );
                assert_eq!(second.conflicts_with(&first), first.conflicts_with(&second));
            }
        }
    }
}
