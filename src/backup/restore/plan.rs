//! Choosing the snapshot and the time, and deriving what the source held then.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fs::File;
use std::time::{Duration, UNIX_EPOCH};

use bson::{Timestamp, Uuid};
use tokio_util::sync::CancellationToken;

use super::history::{CatalogHistory, CollectionId, HistoryReader};
use crate::backup::error::{BackupError, Result};
use crate::backup::index::{Index, SnapshotRecord};
use crate::backup::manifest::{FileRecord, SnapshotManifest};
use crate::backup::repository::{MANIFEST, Repository, format_oplog_key, format_snapshot_key};
use crate::concurrency::Deadline;
use crate::format::fields;
use crate::migrate::snapshot::{CatalogSnapshot, ExpectedCollection, SourceCollection};
use crate::mongo::retry::sleep;
use crate::oplog::NamespaceFilter;
use crate::oplog::event::SourceEvent;
use crate::oplog::mapping::NamespaceMapper;
use crate::oplog::namespace::{SourceNamespace, VIEWS};
use crate::oplog::position::EntryId;
use crate::oplog::raw_doc::RawDoc;

/// An idle source logs an entry every 10 seconds, and by default the upload takes as long again.
const CAPTURE_TIMEOUT: Duration = Duration::from_secs(25);
const POLL_INTERVAL: Duration = Duration::from_millis(200);

/// One snapshot, and its entries up to the time `ts`.
pub(super) struct RestorePoint {
    pub repository: Repository,
    pub snapshot: SnapshotRecord,
    pub manifest: SnapshotManifest,
    pub ts: Timestamp,
    last_seq: u64,
    backup_filter: NamespaceFilter,
    cancellation: CancellationToken,
    /// It keeps a running backup from deleting the snapshot.
    _lock: Option<File>,
}

/// What the target must have.
pub(super) struct ExpectedState {
    /// Its UUIDs stand for collection ids.
    pub catalog: CatalogSnapshot,
    /// See [`TrackedCollection::modifications`](super::history::TrackedCollection::modifications).
    pub modifications: BTreeMap<CollectionId, Vec<RawDoc>>,
    /// The number of writes to those collections that follow the snapshot's reads.
    pub write_count: u64,
}

pub(super) fn to_catalog_key(id: CollectionId) -> Uuid {
    Uuid::from_bytes((u128::from(id) + 1).to_be_bytes())
}

impl ExpectedState {
    pub fn find_collection(&self, id: CollectionId) -> Option<&ExpectedCollection> {
        self.catalog.collections.get(&to_catalog_key(id))
    }
}

/// Reads the index again for a while if `ts` has only just passed, and the backup has yet to reach it.
pub(super) fn wait_for_index(
    repository: &Repository,
    ts: Option<Timestamp>,
    cancellation: &CancellationToken,
) -> Result<Index> {
    let deadline = Deadline::after(CAPTURE_TIMEOUT);
    loop {
        let (index, now) = (
            repository.read_index()?,
            UNIX_EPOCH.elapsed().unwrap_or_default().as_secs(),
        );
        let is_imminent = ts
            .zip(index.list_ranges().pop())
            .is_some_and(|(ts, newest)| {
                let is_recent = now < u64::from(newest.end().time) + CAPTURE_TIMEOUT.as_secs();
                ts > *newest.end() && u64::from(ts.time) <= now + 1 && is_recent
            });
        if !is_imminent || deadline.has_passed() || cancellation.is_cancelled() {
            return Ok(index);
        }
        sleep(cancellation, POLL_INTERVAL);
    }
}

impl RestorePoint {
    /// By default it takes the newest time, and the newest snapshot that has that time.
    pub fn choose(
        repository: Repository,
        index: &Index,
        (requested_ts, snapshot_name): (Option<Timestamp>, Option<&str>),
        cancellation: &CancellationToken,
    ) -> Result<RestorePoint> {
        let mut candidates = index.clone();
        if let Some(name) = snapshot_name {
            candidates.snapshots.retain(|it| it.format_name() == name);
            if candidates.snapshots.is_empty() {
                return Err(BackupError::reject(format!(
                    "the backup has no snapshot {name:?}"
                )));
            }
        }
        let ranges = candidates.list_ranges();
        let ts = requested_ts.or(ranges.last().map(|it| *it.end()));
        let Some((ts, snapshot)) = ts.and_then(|ts| Some((ts, candidates.choose_snapshot(ts)?)))
        else {
            return Err(BackupError::NotRestorable { ts, ranges });
        };
        let mut lock = None;
        if let Repository::Directory(root) = &repository {
            // Reading the manifest reports any failure.
            lock = File::open(root.join(format_snapshot_key(snapshot)).join(MANIFEST)).ok();
            lock.take_if(|file| file.lock_shared().is_err());
        }
        Ok(RestorePoint {
            manifest: repository.read_manifest(snapshot)?,
            repository,
            snapshot: snapshot.clone(),
            ts,
            last_seq: index.find_oplog(snapshot.oplog).map_or(0, |it| it.last_seq),
            backup_filter: index.build_filter(),
            cancellation: cancellation.clone(),
            _lock: lock,
        })
    }

    /// Calls `visit` with each write and the time of its commit, and returns the final catalog.
    pub fn visit_writes(
        &self,
        mut visit: impl FnMut(CollectionId, &SourceEvent, Timestamp) -> Result<()>,
    ) -> Result<CatalogHistory> {
        let (mut reader, mut writes) = (HistoryReader::new(&self.manifest), Vec::new());
        let (oplog, seqs) = (self.snapshot.oplog, self.snapshot.first_seq..=self.last_seq);
        self.repository.visit_entries(oplog, seqs, |seq, entry| {
            let reject = |reason: &str| BackupError::Damaged {
                file: self.repository.locate(&format_oplog_key(oplog)),
                reason: format!("cannot be restored past record {seq}: {reason}"),
            };
            let ts = fields::ts(entry).ok_or_else(|| reject("it has no ts"))?;
            if ts > self.ts {
                return Ok(false);
            }
            let id = EntryId { ts, seq: Some(seq) };
            reader
                .push_entry(entry, id, &mut writes)
                .map_err(|it| reject(&it))?;
            writes
                .drain(..)
                .try_for_each(|(collection, event)| visit(collection, &event, ts))?;
            Ok(seq % 1024 != 0 || !self.cancellation.is_cancelled())
        })?;
        (!self.cancellation.is_cancelled()).ok_or(BackupError::Stopped)?;
        Ok(reader.catalog)
    }

    /// Reads the entries. `mapper` applies to the names that the source had at the restored time.
    pub fn derive_state(&self, mapper: &NamespaceMapper) -> Result<ExpectedState> {
        let mut write_counts = HashMap::new();
        let mut history = self.visit_writes(|collection, _, _| {
            *write_counts.entry(collection).or_insert(0) += 1;
            Ok(())
        })?;
        let mut catalog = CatalogSnapshot {
            ts: self.ts,
            is_from_cluster: self.manifest.is_sharded,
            collections: HashMap::new(),
            views: BTreeMap::new(),
            view_databases: BTreeSet::new(),
        };
        for name in history
            .collections
            .keys()
            .filter(|it| it.collection() == VIEWS)
        {
            let mapped = mapper
                .map_namespace(name)
                .filter(|_| self.backup_filter.selects(name));
            catalog
                .view_databases
                .extend(mapped.map(|it| it.database().into()));
        }
        let is_selected = |name: &SourceNamespace| {
            self.backup_filter.selects_data(name) && mapper.filter.selects_data(name)
        };
        history.collections.retain(|name, _| is_selected(name));
        history.views.retain(|name, _| is_selected(name));
        self.check_names(mapper, &history)?;
        for (name, options) in &history.views {
            let (name, options) = mapper
                .map_definition(name, options)
                .map_err(BackupError::reject)?;
            catalog.views.insert(name, options);
        }
        let (mut modifications, mut write_count) = (BTreeMap::new(), 0);
        for (name, tracked) in history.collections {
            if let Some(problem) = tracked.problem {
                return Err(BackupError::Undetermined {
                    reason: format!("{name:?} is unknown at that time, because {problem}"),
                });
            }
            write_count += write_counts.get(&tracked.id).unwrap_or(&0);
            modifications.insert(tracked.id, tracked.modifications);
            let expected = ExpectedCollection {
                name: mapper
                    .rename_namespace(&name)
                    .map_err(BackupError::reject)?,
                definition: tracked.definition,
                source: SourceCollection {
                    name,
                    created_at: None,
                    changed_at: None,
                },
            };
            catalog
                .collections
                .insert(to_catalog_key(tracked.id), expected);
        }
        Ok(ExpectedState {
            catalog,
            modifications,
            write_count,
        })
    }

    /// Rejects a name of the filter or of a rename that matches nothing in `selected`.
    fn check_names(&self, mapper: &NamespaceMapper, selected: &CatalogHistory) -> Result<()> {
        let names = selected.collections.keys().chain(selected.views.keys());
        let mut problems = Vec::from_iter(mapper.find_unselected_rule());
        let mut unmatched = BTreeSet::new();
        for filter in [&mapper.filter, &mapper.build_renamed_filter()] {
            unmatched.extend(
                filter
                    .find_unmatched(names.clone())
                    .into_iter()
                    .map(|it| it.0),
            );
        }
        problems.extend(
            unmatched
                .iter()
                .map(|name| format!("the backup has no {name:?} at that time")),
        );
        if problems.is_empty() && names.count() == 0 && !mapper.filter.takes_everything() {
            problems.push(format!(
                "the backup has nothing that {} takes at that time",
                mapper.filter
            ));
        }
        problems
            .is_empty()
            .ok_or(BackupError::Rejected { problems })
    }

    /// The files of the collections that `expected` has, each with its collection.
    pub fn list_files(&self, expected: &ExpectedState) -> Vec<(CollectionId, &FileRecord)> {
        let mut files = Vec::new();
        for (id, collection) in (0..).zip(&self.manifest.collections) {
            if expected.find_collection(id).is_some() {
                files.extend(collection.files.iter().map(|file| (id, file)));
            }
        }
        files
    }
}
