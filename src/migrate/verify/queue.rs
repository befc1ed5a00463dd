//! The checks that are outstanding, in bounded memory. It does no I/O.

use std::collections::{BTreeMap, BTreeSet};
use std::mem;

use bson::spec::{BinarySubtype, ElementType};
use bson::{Binary, Timestamp};
use serde::{Deserialize, Serialize};

use crate::compare::report::Findings;
use crate::copy::partitioner::IdRange;
use crate::mongo::error::CommandError;
use crate::mongo::query::split_batches;
use crate::oplog::document_id::DocumentId;
use crate::oplog::namespace::SourceNamespace;

/// Further changes then wait in the spool and in the target's oplog.
const FULL_ID_BYTES: usize = 8 << 20;
/// One transaction can exceed the limit above. Past this one, its collections are scanned instead.
const MAX_ID_BYTES: usize = 4 * FULL_ID_BYTES;
/// The memory that the set and the allocator use for each `_id`.
const ID_OVERHEAD: usize = 64;
const MAX_IDS_PER_CHECK: usize = 2000;

/// An `_id` as its BSON type and its value.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(from = "Binary", into = "Binary")]
pub(super) struct OwnedId(Vec<u8>);

impl OwnedId {
    pub fn as_id(&self) -> Option<DocumentId<'_>> {
        let (&kind, value) = self.0.split_first()?;
        let kind = ElementType::from(kind)?;
        Some(DocumentId { kind, value })
    }

    fn get_size(&self) -> usize {
        self.0.len() + ID_OVERHEAD
    }
}

impl From<DocumentId<'_>> for OwnedId {
    fn from(id: DocumentId<'_>) -> OwnedId {
        OwnedId([&[id.kind as u8], id.value].concat())
    }
}

impl From<Binary> for OwnedId {
    fn from(binary: Binary) -> OwnedId {
        OwnedId(binary.bytes)
    }
}

impl From<OwnedId> for Binary {
    fn from(OwnedId(bytes): OwnedId) -> Binary {
        let subtype = BinarySubtype::Generic;
        Binary { subtype, bytes }
    }
}

/// One comparison of one collection. The names are a stored format.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) enum Check {
    /// Its options and indexes.
    Definition,
    Ids(Vec<OwnedId>),
    /// All of its documents, which are first partitioned into ranges.
    Scan,
    Range(IdRange),
    /// The order of this many of a capped collection's last documents.
    Order(i64),
}

pub(super) struct Task {
    pub name: SourceNamespace,
    pub check: Check,
    /// Whether it has just failed for no known reason.
    pub is_retry: bool,
}

pub(super) enum Problem {
    Differences(Findings),
    Rejection(CommandError),
    /// The two sides have different documents, which other checks report unless a TTL explains them.
    Inconclusive,
}

/// A check that has failed, perhaps because the source had changed since the replay's position.
pub(super) struct Suspect {
    pub task: Task,
    pub problem: Problem,
    /// Whether the source was read as it is now, so that a write can be the reason too.
    pub is_unpaired: bool,
    /// The source's newest entry after the failure, once that has been read.
    pub horizon: Option<Timestamp>,
}

/// What is left after a round.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::migrate) enum Remainder {
    /// Collections to read in full.
    Scans,
    /// Changes to recheck.
    Changes,
    /// Failed checks, which the source's next entries may explain.
    Suspects,
    /// Nothing that can be verified at this position.
    Nothing,
}

/// What the source did to a collection in the entries of the current round.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Activity {
    #[default]
    Idle,
    Writes,
    Ddl,
}

impl Activity {
    fn can_explain(self, suspect: &Suspect) -> bool {
        self == Activity::Ddl || (self == Activity::Writes && suspect.is_unpaired)
    }
}

/// The checks of one collection, with duplicates merged.
#[derive(Default)]
struct Entry {
    needs_definition: bool,
    needs_scan: bool,
    ids: BTreeSet<OwnedId>,
    ranges: Vec<IdRange>,
    order_depth: i64,
    suspects: Vec<Suspect>,
    activity: Activity,
}

impl Entry {
    fn list_checks(&self) -> Vec<Check> {
        let mut checks = Vec::from_iter(self.needs_definition.then_some(Check::Definition));
        let ids = Vec::from_iter(&self.ids);
        for ids in split_batches(&ids, MAX_IDS_PER_CHECK, |id| id.get_size()) {
            checks.push(Check::Ids(ids.iter().copied().cloned().collect()));
        }
        checks.extend(self.needs_scan.then_some(Check::Scan));
        checks.extend(self.ranges.iter().cloned().map(Check::Range));
        checks.extend((self.order_depth > 0).then_some(Check::Order(self.order_depth)));
        checks
    }

    fn get_id_bytes(&self) -> usize {
        self.ids.iter().map(OwnedId::get_size).sum()
    }
}

#[derive(Default)]
pub(super) struct CheckQueue {
    entries: BTreeMap<SourceNamespace, Entry>,
    id_bytes: usize,
}

impl CheckQueue {
    fn get_entry(&mut self, name: &SourceNamespace) -> &mut Entry {
        self.entries.entry(name.clone()).or_default()
    }

    pub fn is_full(&self) -> bool {
        self.id_bytes >= FULL_ID_BYTES
    }

    pub fn add_check(&mut self, name: &SourceNamespace, check: Check) {
        let entry = self.get_entry(name);
        match check {
            Check::Definition => entry.needs_definition = true,
            Check::Scan => {
                // A scan covers every other check of documents, whatever that has found.
                let freed_bytes = entry.get_id_bytes();
                (entry.ids, entry.ranges, entry.order_depth) = Default::default();
                entry
                    .suspects
                    .retain(|it| matches!(it.task.check, Check::Definition));
                entry.needs_scan = true;
                self.id_bytes -= freed_bytes;
            }
            _ if entry.needs_scan => {}
            Check::Ids(ids) => ids.into_iter().for_each(|id| self.add_id(name, id)),
            Check::Range(range) => entry.ranges.push(range),
            Check::Order(depth) => entry.order_depth = entry.order_depth.saturating_add(depth),
        }
    }

    pub fn add_id(&mut self, name: &SourceNamespace, id: OwnedId) {
        let (entry, size) = (self.get_entry(name), id.get_size());
        if !entry.needs_scan && entry.ids.insert(id) {
            self.id_bytes += size;
            if self.id_bytes > MAX_ID_BYTES {
                self.add_check(name, Check::Scan);
            }
        }
    }

    pub fn add_suspect(&mut self, suspect: Suspect) {
        self.get_entry(&suspect.task.name).suspects.push(suspect);
    }

    /// Records what the source did, and queues again each failed check which that can explain.
    pub fn record_activity(&mut self, name: &SourceNamespace, activity: Activity) {
        let entry = self.get_entry(name);
        if entry.activity >= activity {
            return;
        }
        entry.activity = activity;
        let explained = entry.suspects.extract_if(.., |it| activity.can_explain(it));
        for suspect in Vec::from_iter(explained) {
            self.add_check(name, suspect.task.check);
        }
    }

    /// Forgets the activity of the previous round, and the collections that have no checks.
    pub fn begin_round(&mut self) {
        self.entries.retain(|_, entry| {
            entry.activity = Activity::Idle;
            !entry.suspects.is_empty() || !entry.list_checks().is_empty()
        });
    }

    /// Removes the checks for which `is_selected` holds. Suspects stay.
    pub fn take_tasks(
        &mut self,
        is_selected: impl Fn(&SourceNamespace, &Check) -> bool,
    ) -> Vec<Task> {
        let (mut tasks, mut kept) = (Vec::new(), Vec::new());
        for (name, entry) in &mut self.entries {
            for check in entry.list_checks() {
                let list = if is_selected(name, &check) {
                    &mut tasks
                } else {
                    &mut kept
                };
                list.push(Task {
                    name: name.clone(),
                    check,
                    is_retry: false,
                });
            }
            *entry = Entry {
                suspects: mem::take(&mut entry.suspects),
                activity: entry.activity,
                ..Entry::default()
            };
        }
        self.id_bytes = 0;
        for task in kept {
            self.add_check(&task.name, task.check);
        }
        tasks
    }

    pub fn take_suspects(&mut self, is_selected: impl Fn(&Suspect) -> bool) -> Vec<Suspect> {
        let entries = self.entries.values_mut();
        let taken = entries.flat_map(|entry| entry.suspects.extract_if(.., |it| is_selected(it)));
        taken.collect()
    }

    pub fn iter_suspects(&mut self) -> impl Iterator<Item = &mut Suspect> {
        self.entries.values_mut().flat_map(|it| &mut it.suspects)
    }

    /// Whether a check has failed on a collection that the source was not changing in this round.
    pub fn has_unexplained_suspect(&self) -> bool {
        let mut entries = self.entries.values();
        entries.any(|entry| {
            entry
                .suspects
                .iter()
                .any(|it| !entry.activity.can_explain(it))
        })
    }

    /// An estimate of what the scans have yet to read, or `None` until all are partitioned.
    pub fn count_unscanned_bytes(&self) -> Option<u64> {
        let count = |entry: &Entry| {
            let bytes = entry.ranges.iter().map(|range| range.bytes.max(1));
            (!entry.needs_scan).then(|| bytes.sum::<u64>())
        };
        self.entries.values().map(count).sum()
    }

    /// The checks that have yet to run.
    pub fn list_pending(&self) -> Vec<(&SourceNamespace, Check)> {
        let mut checks = Vec::new();
        for (name, entry) in &self.entries {
            checks.extend(entry.list_checks().into_iter().map(|check| (name, check)));
        }
        checks
    }

    /// Every check that has not passed.
    pub fn list_checks(&self) -> Vec<(&SourceNamespace, Check)> {
        let mut checks = self.list_pending();
        for (name, entry) in &self.entries {
            checks.extend(
                entry
                    .suspects
                    .iter()
                    .map(|it| (name, it.task.check.clone())),
            );
        }
        checks
    }
}

#[cfg(test)]
mod tests {
    use fastrand::Rng;

    use super::*;

    fn build_id(number: u32, len: usize) -> OwnedId {
        let mut bytes = [&[ElementType::Int32 as u8][..], &number.to_le_bytes()].concat();
        bytes.resize(len.max(5), 0);
        OwnedId(bytes)
    }

    fn build_suspect(name: &SourceNamespace, id: OwnedId, is_unpaired: bool) -> Suspect {
        Suspect {
            task: Task {
                name: name.clone(),
                check: Check::Ids(vec![id]),
                is_retry: true,
            },
            problem: Problem::Differences(Findings::default()),
            is_unpaired,
            horizon: None,
        }
    }

    #[test]
    fn memory_is_bounded_however_many_documents_change() {
        let (mut queue, name) = (CheckQueue::default(), SourceNamespace::new("a", "b"));
        for number in 0..10_000 {
            queue.add_id(&name, build_id(number, 10_000));
            assert!(queue.entries[&name].ids.len() * 10_000 <= MAX_ID_BYTES);
        }
        assert!(matches!(queue.list_checks()[..], [(_, Check::Scan)]));
        assert!(!queue.is_full());
    }

    #[test]
    fn a_write_explains_only_a_failure_that_had_no_snapshot() {
        let (mut queue, name) = (CheckQueue::default(), SourceNamespace::new("a", "b"));
        queue.add_suspect(build_suspect(&name, build_id(1, 0), false));
        queue.add_suspect(build_suspect(&name, build_id(2, 0), true));
        queue.record_activity(&name, Activity::Writes);
        assert_eq!(Vec::from_iter(&queue.entries[&name].ids), [&build_id(2, 0)]);
        assert!(queue.has_unexplained_suspect());
        queue.record_activity(&name, Activity::Ddl);
        assert_eq!(queue.entries[&name].ids.len(), 2);
        assert_eq!(queue.iter_suspects().count(), 0);
    }

    #[test]
    fn a_changed_document_stays_covered_until_its_check_is_taken() {
        for seed in 0..200 {
            let (mut rng, mut queue) = (Rng::with_seed(seed), CheckQueue::default());
            let mut expected = BTreeSet::new();
            let covers = |check: &Check, id: &OwnedId| match check {
                Check::Ids(ids) => ids.contains(id),
                other => matches!(other, Check::Scan),
            };
            for _ in 0..100 {
                let name = SourceNamespace::new("a", &rng.u8(..3).to_string());
                let id = build_id(rng.u32(..20), 0);
                match rng.u8(..12) {
                    0 => queue.add_check(&name, Check::Scan),
                    1 => queue.begin_round(),
                    2 => queue.record_activity(&name, Activity::Writes),
                    3 => queue.record_activity(&name, Activity::Ddl),
                    4 => {
                        for task in queue.take_tasks(|other, _| *other == name) {
                            expected.retain(|(it, id)| *it != name || !covers(&task.check, id));
                        }
                    }
                    kind => {
                        expected.insert((name.clone(), id.clone()));
                        match kind {
                            5 => queue.add_suspect(build_suspect(&name, id, rng.bool())),
                            _ => queue.add_id(&name, id),
                        }
                    }
                }
                let checks = queue.list_checks();
                for (name, id) in &expected {
                    let is_covered = checks.iter().any(|it| it.0 == name && covers(&it.1, id));
                    assert!(is_covered, "seed {seed}");
                }
            }
        }
    }
}
