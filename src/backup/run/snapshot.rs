//! Taking one snapshot.
//!
//! Each file is read as of its own timestamp, so a snapshot can take longer than the source keeps
//! history. Collections are read by UUID, and the catalog is read again until it has none that
//! remains to be read. So no DDL needs to be replayed over a partial copy.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::time::Duration;

use bson::{DateTime, Timestamp, Uuid};

use super::directory::BackupDirectory;
use super::progress::{BackupProgress, retry_operation};
use super::settings::BackupSettings;
use super::snapshot_writer::SnapshotWriter;
use crate::Spool;
use crate::backup::error::{BackupError, Result};
use crate::backup::index::SnapshotRecord;
use crate::backup::manifest::{CollectionRecord, FileRecord, SnapshotManifest, ViewRecord};
use crate::backup::monitor::Monitor;
use crate::backup::repository::format_snapshot_key;
use crate::copy::partitioner::{IdRange, partition_collection};
use crate::copy::scan::SourceRange;
use crate::format::timestamp::{decrement_ts, ts_from_bits};
use crate::migrate::error::format_names;
use crate::migrate::snapshot::{CatalogSnapshot, ExpectedCollection};
use crate::migrate::source_catalog::read_catalog;
use crate::migrate::spool_reader::SpoolReader;
use crate::migrate::users::UserCatalog;
use crate::mongo::retry::sleep;
use crate::mongo::session::Session;
use crate::mongo::workers::run_parallel;
use crate::source::deployment::Source;

/// Up to this size, one cursor reads a whole collection in natural order. That takes half the server's
/// CPU time of ranges of `_id`s, but a lost cursor or a failure starts again.
const MAX_SINGLE_CURSOR_BYTES: u64 = 2 << 30;
/// The wait before a round that follows an abandoned range.
const RETRY_DELAY: Duration = Duration::from_millis(100);
/// A snapshot that needs more rounds goes on, and reports an outage.
const MAX_SILENT_ROUNDS: u64 = 10;

pub(super) struct SnapshotSource<'a> {
    pub session: Session,
    pub oplog: Source,
    /// It takes the entries of `oplog`.
    pub spool: &'a Spool,
    pub settings: &'a BackupSettings,
    pub monitor: &'a Monitor<BackupProgress>,
}

/// What has been read of one collection.
struct CollectionCopy {
    /// Every read is as of this entry or a later one.
    since: Timestamp,
    pending_ranges: Vec<IdRange>,
    files: Vec<FileRecord>,
}

impl SnapshotSource<'_> {
    /// After an error, the index does not name the files that it has written.
    pub fn take_snapshot(
        &mut self,
        directory: &BackupDirectory,
        shards: Vec<String>,
    ) -> Result<()> {
        let mut index = directory.get_index();
        let (is_first, oplog) = (index.snapshots.is_empty(), index.get_current_oplog());
        let mut record = SnapshotRecord {
            started_at: DateTime::now(),
            nonce: crc32fast::hash(&Uuid::new().bytes()),
            oplog: oplog.number,
            first_seq: oplog.last_seq + 1,
            ts: ts_from_bits(0),
            shards,
            document_count: 0,
            document_bytes: 0,
            stored_bytes: 0,
        };
        let writer = SnapshotWriter::new(
            directory.create_subdirectory(&format_snapshot_key(&record))?,
            self.monitor,
        );
        self.monitor
            .update(|progress| progress.snapshot_bytes = Some((0, 0)));
        let mut catalog = self.read_catalog(record.first_seq)?;
        self.check_filter(&catalog, is_first)?;
        let (started_ts, mut copies, mut scanned_seq) =
            (catalog.ts, HashMap::new(), record.first_seq);
        for round in 1.. {
            self.add_new_collections(&catalog, started_ts, &mut copies)?;
            if copies.values().all(|it| it.pending_ranges.is_empty())
                && is_covered(&copies, catalog.ts)
            {
                break;
            }
            if round >= MAX_SILENT_ROUNDS {
                self.report_pending(&catalog, &copies);
            }
            self.copy_pending_ranges(&catalog, &mut copies, &writer)?;
            // Each round needs only the DDL since the last, and so gets shorter.
            let next_seq = directory.get_index().get_current_oplog().last_seq + 1;
            catalog = self.read_catalog(std::mem::replace(&mut scanned_seq, next_seq))?;
        }
        let manifest = retry_operation(self.monitor, || {
            self.build_manifest(&record, started_ts, &catalog, &copies)
        })?;
        writer.store_manifest(&manifest)?;
        record.ts = manifest.ts;
        for file in manifest.iter_files() {
            record.document_count += file.document_count;
            record.document_bytes += file.document_bytes;
            record.stored_bytes += file.stored_bytes;
        }
        directory.update_index(|index| index.snapshots.push(record))
    }

    fn read_catalog(&mut self, first_seq: u64) -> Result<CatalogSnapshot> {
        retry_operation(self.monitor, || {
            let is_merged = self.session.client.is_sharded;
            let reader =
                SpoolReader::new(self.spool, first_seq, is_merged, &self.monitor.cancellation)?;
            Ok(read_catalog(
                reader,
                &mut self.session,
                &self.oplog,
                &self.settings.mapper,
            )?)
        })
    }

    fn report_pending(&self, catalog: &CatalogSnapshot, copies: &HashMap<Uuid, CollectionCopy>) {
        let pending = copies.iter().filter(|it| !it.1.pending_ranges.is_empty());
        let names =
            Vec::from_iter(pending.map(|it| catalog.collections[it.0].name.as_str().to_owned()));
        let reason = format!(
            "collections keep being replaced or overwritten faster than they are read, now {}",
            format_names(&names)
        );
        self.monitor
            .update(|progress| progress.snapshot_outage = Some(reason));
    }

    /// A misspelled name would otherwise show only when it is needed.
    fn check_filter(&self, catalog: &CatalogSnapshot, is_first: bool) -> Result<()> {
        let filter = &self.settings.mapper.filter;
        let names = catalog
            .collections
            .values()
            .map(|it| &it.name)
            .chain(catalog.views.keys());
        let unmatched = filter.find_unmatched(names.clone());
        if is_first && !unmatched.is_empty() && names.count() == 0 {
            return Err(BackupError::reject(format!(
                "the source has nothing that {filter} takes"
            )));
        }
        for (name, _) in unmatched {
            tracing::warn!("the source has nothing to back up in {name:?} at present");
        }
        Ok(())
    }

    /// Makes `copies` have exactly the collections of `catalog`.
    fn add_new_collections(
        &self,
        catalog: &CatalogSnapshot,
        started_ts: Timestamp,
        copies: &mut HashMap<Uuid, CollectionCopy>,
    ) -> Result<()> {
        // `mongorestore --preserveUUID` gives a new collection the UUID of a dropped one.
        copies.retain(|uuid, copy| {
            catalog
                .collections
                .get(uuid)
                .is_some_and(|it| it.source.created_at <= Some(copy.since))
        });
        let mut new = Vec::from_iter(&catalog.collections);
        new.retain(|(uuid, _)| !copies.contains_key(uuid));
        let created = run_parallel(
            &mut self.session.fork_workers(new.len())?,
            &new,
            |session, (_, it)| {
                let (since, pending_ranges) = match it.source.created_at {
                    // The entries hold all of it.
                    Some(created_at) if created_at > started_ts => {
                        (decrement_ts(created_at), Vec::new())
                    }
                    _ => {
                        let partition = || choose_ranges(session, it);
                        (catalog.ts, retry_operation(self.monitor, partition)?)
                    }
                };
                Result::<_>::Ok(CollectionCopy {
                    since,
                    pending_ranges,
                    files: Vec::new(),
                })
            },
        )?;
        copies.extend(new.iter().map(|it| *it.0).zip(created));
        Ok(())
    }

    /// A range stays pending if its collection has been dropped or renamed meanwhile.
    fn copy_pending_ranges(
        &self,
        catalog: &CatalogSnapshot,
        copies: &mut HashMap<Uuid, CollectionCopy>,
        writer: &SnapshotWriter<'_>,
    ) -> Result<()> {
        let mut jobs = Vec::new();
        for (&uuid, copy) in copies.iter_mut() {
            let (name, definition) = (
                &catalog.collections[&uuid].source.name,
                &catalog.collections[&uuid].definition,
            );
            jobs.extend(copy.pending_ranges.drain(..).map(|range| SourceRange {
                name,
                uuid,
                definition,
                range,
            }));
        }
        // The largest start first, so that the workers end together.
        jobs.sort_by_key(|job| Reverse(job.range.bytes));
        let pending_bytes: u64 = jobs.iter().map(|job| job.range.bytes).sum();
        self.monitor.update(|progress| {
            let (done, total) = progress.snapshot_bytes.get_or_insert_default();
            *total = *done + pending_bytes;
        });
        let mut sessions = self.session.fork_workers(jobs.len())?;
        sessions.iter_mut().for_each(Session::use_read_preference);
        let results = run_parallel(&mut sessions, &jobs, |session, job| {
            retry_operation(self.monitor, || writer.copy_range(session, job, catalog.ts))
        })?;
        if results.iter().any(Option::is_none) {
            sleep(&self.monitor.cancellation, RETRY_DELAY);
        }
        for (job, files) in jobs.into_iter().zip(results) {
            let copy = copies.get_mut(&job.uuid).expect("the job came from it");
            match files {
                Some(files) => copy.files.extend(files),
                None => copy.pending_ranges.push(job.range),
            }
        }
        Ok(())
    }

    fn build_manifest(
        &self,
        record: &SnapshotRecord,
        started_ts: Timestamp,
        catalog: &CatalogSnapshot,
        copies: &HashMap<Uuid, CollectionCopy>,
    ) -> Result<SnapshotManifest> {
        let mut collections = Vec::new();
        for (uuid, expected) in &catalog.collections {
            let definition = &expected.definition;
            collections.push(CollectionRecord {
                name: expected.source.name.as_str().into(),
                uuid: *uuid,
                options: definition.options.clone(),
                indexes: definition.indexes.clone(),
                shard_key: definition.sharding.as_ref().map(|it| it.key.clone()),
                since: copies[uuid].since,
                files: copies[uuid].files.clone(),
            });
        }
        collections.sort_by(|one, other| one.name.cmp(&other.name));
        let views = catalog.views.iter();
        let views = views.map(|(name, options)| ViewRecord {
            name: name.as_str().into(),
            options: options.clone(),
        });
        let (mut session, settings) = (self.session.fork()?, self.settings);
        let users = settings
            .includes_users
            .then(|| UserCatalog::read(&mut session, &settings.mapper));
        Ok(SnapshotManifest {
            name: record.format_name(),
            users: users.transpose()?,
            server_version: session.get_version()?,
            feature_version: session.get_feature_version()?,
            is_sharded: catalog.is_from_cluster,
            started_ts,
            ts: catalog.ts,
            collections,
            views: views.collect(),
            view_databases: catalog.view_databases.iter().cloned().collect(),
        })
    }
}

fn choose_ranges(session: &mut Session, collection: &ExpectedCollection) -> Result<Vec<IdRange>> {
    let mut ranges =
        partition_collection(session, &collection.source.name, &collection.definition)?;
    let bytes = ranges.iter().map(|it| it.bytes).sum();
    // A throttled cursor would outlast the server's history, and a cluster's shards scan in parallel.
    if bytes <= MAX_SINGLE_CURSOR_BYTES
        && !session.limits.is_throttled()
        && !session.client.is_sharded
    {
        ranges.truncate(1);
        (ranges[0].max, ranges[0].bytes) = (None, bytes);
    }
    Ok(ranges)
}

/// Whether no file is later than `ts`.
fn is_covered(copies: &HashMap<Uuid, CollectionCopy>, ts: Timestamp) -> bool {
    copies
        .values()
        .flat_map(|it| &it.files)
        .all(|file| file.ts <= Some(ts))
}
