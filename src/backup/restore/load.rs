//! Inserting each document once, in its final version.
//!
//! A document that no write changes goes straight from its file to the target. The others are sorted
//! together with the writes, and folded. Every insert can be repeated after a failure.

use std::collections::{BTreeMap, HashSet};

use bson::doc;
use futures_lite::future::block_on;
use parking_lot::Mutex;
use tokio::sync::Semaphore;

use super::document_key::encode_document_key;
use super::fold::{DocumentFold, FIRST_WRITE_POSITION, encode_stored, encode_write};
use super::history::CollectionId;
use super::plan::{ExpectedState, RestorePoint};
use super::progress::RestoreProgress;
use super::sorter::RecordSorter;
use crate::backup::error::{BackupError, Result};
use crate::backup::manifest::FileRecord;
use crate::backup::monitor::Monitor;
use crate::catalog::commands::delete_all_documents;
use crate::catalog::spec::Collection;
use crate::copy::copier::{choose_insert_concurrency, insert_documents};
use crate::migrate::ownership::start_writers;
use crate::migrate::snapshot::ExpectedCollection;
use crate::mongo::error::Side;
use crate::mongo::session::Session;
use crate::mongo::workers::run_parallel;
use crate::oplog::document_id::{DocumentId, starts_with_id};
use crate::oplog::namespace::TargetNamespace;
use crate::target::state::TargetState;
use crate::target::state_collection::StateCollection;
use crate::target::writer::Writer;

const BATCH_BYTES: usize = 1 << 20;
/// The folded batches that are inserted in parallel.
const MAX_PENDING_BYTES: usize = 16 << 20;
/// To insert a smaller file again costs no more than to record that it is done.
const MIN_MARKED_FILE_BYTES: u64 = 256 << 10;
/// With this many bits for each write, about 1.5% of the unchanged documents are sorted too.
const FILTER_BITS_PER_WRITE: u64 = 64;
const MAX_FILTER_BITS: u64 = 1 << 28;

/// A Bloom filter of the keys of changed documents. A resumed restore relies on its having the same
/// false positives.
struct ChangedKeys(Vec<u64>);

impl ChangedKeys {
    fn new(write_count: u64) -> ChangedKeys {
        let bit_count = (write_count * FILTER_BITS_PER_WRITE).clamp(64, MAX_FILTER_BITS);
        ChangedKeys(vec![0; bit_count as usize / 64])
    }

    fn locate_bit(&self, key: &[u8]) -> (usize, u64) {
        let bit = crc32fast::hash(key) as usize % (self.0.len() * 64);
        (bit / 64, 1 << (bit % 64))
    }

    fn insert(&mut self, key: &[u8]) {
        let (word, mask) = self.locate_bit(key);
        self.0[word] |= mask;
    }

    fn may_contain(&self, key: &[u8]) -> bool {
        let (word, mask) = self.locate_bit(key);
        self.0[word] & mask != 0
    }
}

struct Loader<'a> {
    point: &'a RestorePoint,
    expected: &'a ExpectedState,
    state_collection: StateCollection,
    insert_permits: Semaphore,
    /// How many documents each collection has been given.
    counts: Mutex<BTreeMap<CollectionId, u64>>,
    /// The collections that have a document whose first field is not `_id`.
    reordered: Mutex<HashSet<CollectionId>>,
    monitor: &'a Monitor<RestoreProgress>,
}

/// Fills the existing collections of `expected`, checks their counts, and returns the sum of those.
pub(super) fn load_documents(
    point: &RestorePoint,
    expected: &ExpectedState,
    state: &mut TargetState,
    monitor: &Monitor<RestoreProgress>,
) -> Result<u64> {
    let mut sessions = start_writers(state, usize::MAX)?;
    let loader = Loader {
        point,
        expected,
        state_collection: state.state_collection().clone(),
        insert_permits: Semaphore::new(choose_insert_concurrency(&mut sessions[0])?),
        counts: Mutex::new(expected.modifications.keys().map(|&id| (id, 0)).collect()),
        reordered: Mutex::default(),
        monitor,
    };
    let marks = state.find_documents(doc! { "_id": { "$regex": "^file " } }, 0)?;
    let loaded_files = HashSet::from_iter(marks.iter().filter_map(|it| it.get_str("_id")));
    let (sorter, changed_keys) = loader.sort_writes()?;
    let (sorter, files) = (Mutex::new(sorter), point.list_files(expected));
    monitor.update(|progress| (progress.loaded_bytes, progress.applied_writes) = (0, 0));
    run_parallel(&mut sessions, &files, |session, &(id, file)| {
        let is_loaded = HashSet::<&str>::contains(&loaded_files, &*format_mark_id(file));
        loader.load_file(session, (id, file), is_loaded, &changed_keys, &sorter)
    })?;
    drop(changed_keys);
    let capped = loader.load_changed(&mut sessions, sorter.into_inner())?;
    loader.load_capped(&mut sessions[..1], capped)?;
    loader.check_counts(&mut sessions)
}

fn format_mark_id(file: &FileRecord) -> String {
    format!("file {}", file.number)
}

fn decode_collection_id(prefix: &[u8]) -> CollectionId {
    CollectionId::from_be_bytes(*prefix.first_chunk().expect("each key begins with it"))
}

impl Loader<'_> {
    fn get_collection(&self, id: CollectionId) -> &ExpectedCollection {
        self.expected
            .find_collection(id)
            .expect("only selected collections are loaded")
    }

    fn reject_collection(&self, id: CollectionId, problem: &str) -> BackupError {
        let name = &self.get_collection(id).source.name;
        BackupError::Undetermined {
            reason: format!("in {name:?}, {problem}"),
        }
    }

    fn sort_writes(&self) -> Result<(RecordSorter, ChangedKeys)> {
        let (mut sorter, mut changed_keys) = (
            RecordSorter::new(),
            ChangedKeys::new(self.expected.write_count),
        );
        let (mut key, mut position) = (Vec::new(), FIRST_WRITE_POSITION);
        self.point.visit_writes(|collection, event, ts| {
            if !self.expected.modifications.contains_key(&collection) {
                return Ok(());
            }
            let reject =
                || self.reject_collection(collection, &format!("{} has no _id", event.entry));
            let id = event.find_id().ok_or_else(reject)?;
            encode_document_key(collection, id, &mut key);
            changed_keys.insert(&key);
            position += 1;
            sorter.insert(&key, position, &encode_write(event, id, ts))
        })?;
        Ok((sorter, changed_keys))
    }

    /// Inserts the file's unchanged documents unless it `is_loaded`, and adds the others to `sorter`.
    fn load_file(
        &self,
        session: &mut Session,
        (collection, file): (CollectionId, &FileRecord),
        is_loaded: bool,
        changed_keys: &ChangedKeys,
        sorter: &Mutex<RecordSorter>,
    ) -> Result<()> {
        self.monitor.check_running()?;
        let documents = self
            .point
            .repository
            .read_documents(&self.point.snapshot, file)?;
        let (is_capped, mut key, mut unchanged) = (
            self.get_collection(collection).definition.is_capped(),
            Vec::new(),
            Vec::new(),
        );
        // A capped collection's files are numbered in its order.
        for (position, document) in (u64::from(file.number) << 31..).zip(documents.iter()) {
            let id = DocumentId::find(document)
                .ok_or_else(|| self.reject_collection(collection, "a document has no _id"))?;
            encode_document_key(collection, id, &mut key);
            if is_capped || changed_keys.may_contain(&key) {
                sorter
                    .lock()
                    .insert(&key, position, &encode_stored(document, file.ts))?;
            } else {
                unchanged.push(document);
            }
        }
        self.count_documents(collection, &unchanged);
        if !is_loaded && !unchanged.is_empty() {
            self.insert_batch(session, collection, &unchanged)?;
            if file.document_bytes >= MIN_MARKED_FILE_BYTES {
                self.state_collection
                    .build_upsert(&format_mark_id(file), &doc! { "is_loaded": true }.into())
                    .execute(session)?;
            }
        }
        self.monitor
            .update(|progress| progress.loaded_bytes += file.document_bytes);
        Ok(())
    }

    fn count_documents(&self, collection: CollectionId, documents: &[&[u8]]) {
        *self.counts.lock().entry(collection).or_default() += documents.len() as u64;
        if !documents.iter().all(|it| starts_with_id(it))
            && self.reordered.lock().insert(collection)
        {
            let name = &self.get_collection(collection).name;
            tracing::warn!(
                "{name:?} has documents whose first field is not _id, and the target moves it to the front"
            );
        }
    }

    fn insert_batch(
        &self,
        session: &mut Session,
        collection: CollectionId,
        documents: &[&[u8]],
    ) -> Result<()> {
        let expected = self.get_collection(collection);
        let mut definition = Collection {
            options: expected.definition.options.clone(),
            ..Collection::default()
        };
        // The target has the last level, which decides whether validation can be bypassed.
        let levels = self.expected.modifications[&collection]
            .iter()
            .filter_map(|it| it.get("validationLevel"));
        levels.for_each(|level| definition.options.insert_field(level));
        let _permit = block_on(self.insert_permits.acquire()).expect("it is never closed");
        let inserted = insert_documents(
            session,
            &Writer::new(&expected.name, &definition),
            documents,
        );
        Ok(inserted.map_err(|error| error.with_namespace(&expected.name))?)
    }

    /// Folds and inserts the documents of `sorter`. Returns those of capped collections, by position.
    fn load_changed(&self, sessions: &mut [Session], sorter: RecordSorter) -> Result<RecordSorter> {
        let (mut capped, mut pending) = (RecordSorter::new(), PendingBatches::default());
        let mut finish_document = |key: &[u8], fold: DocumentFold| {
            let collection = decode_collection_id(key);
            match fold
                .finish()
                .map_err(|it| self.reject_collection(collection, &it))?
            {
                Some((position, document))
                    if self.get_collection(collection).definition.is_capped() =>
                {
                    capped.insert(&collection.to_be_bytes(), position, &document)
                }
                Some((_, document)) => pending.push_document(self, sessions, collection, document),
                None => Ok(()),
            }
        };
        let (mut current, mut write_count) = (None::<(Vec<u8>, DocumentFold)>, 0);
        sorter.visit_sorted(|key, position, value| {
            if let Some((key, fold)) = current.take_if(|it| it.0 != key) {
                finish_document(&key, fold)?;
            }
            write_count += u64::from(position >= FIRST_WRITE_POSITION);
            if write_count % 1024 == 0 {
                self.monitor.check_running()?;
                self.monitor
                    .update(|progress| progress.applied_writes = write_count);
            }
            let (_, fold) = current
                .get_or_insert_with(|| (key.into(), DocumentFold::new(self.point.manifest.ts)));
            fold.apply_record(position, value)
                .map_err(|it| self.reject_collection(decode_collection_id(key), &it))
        })?;
        current.map_or(Ok(()), |(key, fold)| finish_document(&key, fold))?;
        pending.flush(self, sessions)?;
        self.monitor
            .update(|progress| progress.applied_writes = write_count);
        Ok(capped)
    }

    /// One session keeps their order.
    fn load_capped(&self, session: &mut [Session], documents: RecordSorter) -> Result<()> {
        let (mut pending, mut emptied) = (PendingBatches::default(), None);
        documents.visit_sorted(|prefix, _, document| {
            let collection = decode_collection_id(prefix);
            if emptied.replace(collection) != Some(collection) {
                delete_all_documents(&self.get_collection(collection).name)
                    .execute(&mut session[0])?;
            }
            pending.push_document(self, session, collection, document.into())
        })?;
        pending.flush(self, session)
    }

    /// An insert skips a document whose `_id` exists, so only the count shows a collision.
    fn check_counts(&self, sessions: &mut [Session]) -> Result<u64> {
        let counts = Vec::from_iter(self.counts.lock().clone());
        run_parallel(sessions, &counts, |session, &(collection, expected)| {
            let name = &self.get_collection(collection).name;
            // The first count is fast, and is inexact after a crash or with orphans.
            let mut found = count_documents(session, name, doc! {})?;
            if found != expected {
                found = count_documents(session, name, doc! { "_id": { "$exists": true } })?;
            }
            let explain = || {
                Side::Target.permanent_error(format!(
                    "{name:?} has {found} documents, and the backup has {expected}: another client writes to it, or \
                     several shards had the same _id"
                ))
            };
            (found == expected).ok_or_else(|| BackupError::from(explain()))
        })?;
        Ok(counts.iter().map(|it| it.1).sum())
    }
}

fn count_documents(
    session: &mut Session,
    name: &TargetNamespace,
    query: bson::Document,
) -> Result<u64> {
    let command = doc! { "count": name.collection(), "query": query };
    let reply = session.send_command(
        std::time::Duration::MAX,
        name.database(),
        command.into(),
        &[],
    )?;
    Ok(reply.get_number("n").unwrap_or_default() as u64)
}

/// Folded documents that wait to be inserted, in batches of one collection each.
#[derive(Default)]
struct PendingBatches {
    batches: Vec<(CollectionId, Vec<Vec<u8>>)>,
    last_batch_bytes: usize,
    total_bytes: usize,
}

impl PendingBatches {
    fn push_document(
        &mut self,
        loader: &Loader<'_>,
        sessions: &mut [Session],
        collection: CollectionId,
        document: Vec<u8>,
    ) -> Result<()> {
        if self.total_bytes >= MAX_PENDING_BYTES {
            self.flush(loader, sessions)?;
        }
        let size = document.len() + size_of_val(&document);
        self.total_bytes += size;
        match self.batches.last_mut() {
            Some((id, documents)) if *id == collection && self.last_batch_bytes < BATCH_BYTES => {
                documents.push(document);
                self.last_batch_bytes += size;
            }
            _ => {
                self.batches.push((collection, vec![document]));
                self.last_batch_bytes = size;
            }
        }
        Ok(())
    }

    fn flush(&mut self, loader: &Loader<'_>, sessions: &mut [Session]) -> Result<()> {
        run_parallel(
            sessions,
            &std::mem::take(self).batches,
            |session, (collection, documents)| {
                let documents = Vec::from_iter(documents.iter().map(Vec::as_slice));
                loader.count_documents(*collection, &documents);
                loader.insert_batch(session, *collection, &documents)
            },
        )
        .map(drop)
    }
}
