//! Mirroring the backup's directory into object storage.
//!
//! Files come first, and then an index that names them. Each write of the index is conditional on
//! the version that was read, and only its writer deletes anything.

use std::collections::{BTreeSet, HashMap};
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bson::Uuid;
use object_store::UpdateVersion;

use super::directory::{BackupDirectory, is_generated_key};
use super::progress::BackupProgress;
use crate::backup::bucket::Bucket;
use crate::backup::contents::{UPLOAD_RECEIPT, UploadReceipt, read_receipt};
use crate::backup::data_file::compress_documents;
use crate::backup::error::{BackupError, Result};
use crate::backup::index::{Index, OplogRecord, SnapshotRecord};
use crate::backup::manifest::FileRecord;
use crate::backup::monitor::Monitor;
use crate::backup::repository::{
    MANIFEST, SNAPSHOTS, decode_index, format_chunk_name, format_oplog_key, format_snapshot_key,
    parse_chunk_name,
};
use crate::concurrency::Deadline;
use crate::format::fields;
use crate::inspect::{BACKUP_INDEX, BACKUP_OPLOGS};
use crate::log::checked_file::{encode_checked, store_checked};
use crate::mongo::retry::sleep;
use crate::mongo::workers::run_parallel;

/// A chunk of the oplog ends with the entry that takes it past this size.
const MIN_CHUNK_BYTES: usize = 4 << 20;
const PARALLEL_REQUESTS: usize = 8;
/// How many files are uploaded between two checks of whether new entries are due.
const FILES_PER_STEP: usize = 64;

pub(super) struct Uploader<'a> {
    bucket: Bucket,
    directory: &'a BackupDirectory,
    /// A fencing token: the run uploads only while the remote index has it.
    token: Uuid,
    is_owner: bool,
    /// The last entry of each oplog that has been uploaded, whether or not the remote index has it.
    uploaded_seqs: HashMap<u32, u64>,
    /// The snapshot that is being uploaded, and its remaining files.
    partial: Option<(SnapshotRecord, Vec<FileRecord>)>,
    /// The snapshots of the remote index when unlisted objects were last deleted.
    cleaned_for: Option<Vec<SnapshotRecord>>,
}

impl<'a> Uploader<'a> {
    pub fn new(bucket: Bucket, directory: &'a BackupDirectory) -> Uploader<'a> {
        Uploader {
            bucket,
            directory,
            token: Uuid::new(),
            is_owner: false,
            uploaded_seqs: HashMap::new(),
            partial: None,
            cleaned_for: None,
        }
    }

    /// Runs until a stop or a conflict. A permanent error also ends it before it owns the prefix,
    /// since that is a wrong setting.
    pub fn run(mut self, interval: Duration, monitor: &Monitor<BackupProgress>) -> Result<()> {
        loop {
            let next_cycle = Deadline::after(interval);
            let result = self.upload_changes(next_cycle, monitor);
            monitor.check_running()?;
            let outage = match result {
                Err(error @ BackupError::Conflict { .. }) => return Err(error),
                Err(error)
                    if !error.is_retryable()
                        && !self.is_owner
                        && monitor.progress().uploaded_ts.is_none() =>
                {
                    return Err(error);
                }
                result => result.err().map(|it| it.to_string()),
            };
            monitor.update(|progress| progress.upload_outage = outage);
            sleep(&monitor.cancellation, next_cycle.remaining());
        }
    }

    /// It uploads snapshots only until `deadline`, so that a large one does not delay new entries.
    fn upload_changes(
        &mut self,
        deadline: Deadline,
        monitor: &Monitor<BackupProgress>,
    ) -> Result<()> {
        if !self.is_owner {
            self.take_over()?;
        }
        let (remote, _) = self.read_owned_index()?;
        let local = self.directory.get_index();
        for oplog in &local.oplogs {
            self.upload_entries(
                oplog,
                remote.find_oplog(oplog.number).map_or(0, |it| it.last_seq),
            )?;
        }
        let (mut new, mut failure) = (
            Index {
                uploader: Some(self.token),
                ..local.clone()
            },
            None,
        );
        new.snapshots.retain(|it| remote.snapshots.contains(it));
        let mut missing = Vec::from_iter(
            local
                .snapshots
                .iter()
                .rev()
                .filter(|it| !remote.snapshots.contains(it)),
        );
        // The newest is the most useful, unless it would keep an older one from ever completing.
        missing.sort_by_key(|&it| self.partial.as_ref().is_none_or(|partial| partial.0 != *it));
        for snapshot in missing {
            match self.upload_snapshot(snapshot, deadline) {
                Ok(true) => new.snapshots.push(snapshot.clone()),
                Ok(false) => break,
                Err(error @ BackupError::Damaged { .. }) => failure = Some(error),
                Err(error) => return Err(error),
            }
        }
        new.snapshots.sort_by_key(|it| (it.oplog, it.ts));
        // A run without an upload may have deleted every snapshot that the copy has.
        if new.snapshots.is_empty() && !remote.snapshots.is_empty() {
            return failure.map_or(Ok(()), Err);
        }
        if new != remote {
            let (_, version) = self.read_owned_index()?;
            self.put_index(&new, Some(version))?;
            let receipt = UploadReceipt {
                url: self.bucket.url().into(),
                index: new.clone(),
            };
            store_checked(&self.directory.dir, UPLOAD_RECEIPT, &receipt)?;
        }
        monitor
            .update(|progress| progress.uploaded_ts = new.list_ranges().pop().map(|it| *it.end()));
        if self.partial.is_none() {
            self.directory
                .uploaded_generation
                .store(local.generation, Relaxed);
        }
        if self.cleaned_for.as_ref() != Some(&new.snapshots) {
            self.delete_unlisted(&local)?;
            self.cleaned_for = Some(new.snapshots);
        }
        failure.map_or(Ok(()), Err)
    }

    fn reject<T>(&self, reason: &str) -> Result<T> {
        Err(BackupError::Conflict {
            location: self.bucket.url().into(),
            reason: reason.into(),
        })
    }

    fn find_index(&self) -> Result<Option<(Index, UpdateVersion)>> {
        let Some((bytes, version)) = self.bucket.get_object(BACKUP_INDEX)? else {
            return Ok(None);
        };
        Ok(Some((
            decode_index(&bytes, format!("{}/{BACKUP_INDEX}", self.bucket.url()))?,
            version,
        )))
    }

    fn read_owned_index(&mut self) -> Result<(Index, UpdateVersion)> {
        match self.find_index()? {
            Some(found) if found.0.uploader == Some(self.token) => Ok(found),
            Some(_) => self
                .reject("has been taken over by another process: use a new prefix for each backup"),
            None => {
                self.is_owner = false;
                Err(self.build_retryable_error("its index has been deleted, and is written again"))
            }
        }
    }

    /// A lost reply can look like a conflict, so the next read of the index decides.
    fn put_index(&self, index: &Index, expected: Option<UpdateVersion>) -> Result<()> {
        let is_written =
            self.bucket
                .put_conditionally(BACKUP_INDEX, encode_checked(index), expected)?;
        is_written
            .ok_or_else(|| self.build_retryable_error("its index has changed since it was read"))
    }

    fn build_retryable_error(&self, reason: &str) -> BackupError {
        BackupError::ObjectStore {
            url: self.bucket.url().into(),
            reason: reason.into(),
            retryable: true,
        }
    }

    /// Makes any other run that uploads to the prefix fail at its next cycle.
    fn take_over(&mut self) -> Result<()> {
        let local = self.directory.get_index();
        let (mut index, version) = match self.find_index()? {
            Some((remote, _)) if remote.id != local.id => {
                return self.reject("holds another backup: use a new prefix for each backup");
            }
            Some((remote, _))
                if is_ahead(&remote, &local) || self.has_diverged(&remote, &local)? =>
            {
                return self.reject(
                    "has more than this directory, which must be an old copy: use a new prefix",
                );
            }
            Some((remote, version)) => (remote, Some(version)),
            None => {
                let receipt = read_receipt(&self.directory.repository)?;
                let is_own = receipt.is_some_and(|it| it.url == self.bucket.url());
                // The cleanup would delete another backup's.
                for directory in [SNAPSHOTS, BACKUP_OPLOGS].into_iter().filter(|_| !is_own) {
                    if !self.bucket.list_objects(directory)?.is_empty()
                        && self.find_index()?.is_none()
                    {
                        return self
                            .reject("has files of a backup, and no index: use a new prefix");
                    }
                }
                let mut empty = local;
                (empty.snapshots, empty.oplogs) = (Vec::new(), vec![OplogRecord::new(1)]);
                (empty, None)
            }
        };
        index.uploader = Some(self.token);
        self.put_index(&index, version)?;
        // Another copy of a cluster's directory may have numbered the unpublished entries otherwise.
        for oplog in &self.directory.get_index().oplogs {
            let (key, last_seq) = (
                format_oplog_key(oplog.number),
                index.find_oplog(oplog.number).map_or(0, |it| it.last_seq),
            );
            for name in self.bucket.list_objects(&key)?.keys() {
                if parse_chunk_name(name).is_some_and(|seqs| *seqs.start() > last_seq) {
                    self.bucket.delete_object(&format!("{key}/{name}"))?;
                }
            }
        }
        self.uploaded_seqs.clear();
        self.is_owner = true;
        Ok(())
    }

    /// Whether the directory has another entry than `remote` under the number of its last. The
    /// numbers in a cluster's merged oplog depend on timing.
    fn has_diverged(&self, remote: &Index, local: &Index) -> Result<bool> {
        let mut has_diverged = false;
        for oplog in &remote.oplogs {
            if local
                .find_oplog(oplog.number)
                .is_some_and(|it| it.first_seq <= oplog.last_seq)
            {
                self.directory.repository.visit_entries(
                    oplog.number,
                    oplog.last_seq..=oplog.last_seq,
                    |_, entry| {
                        has_diverged |= fields::ts(entry) != oplog.last_ts;
                        Ok(false)
                    },
                )?;
            }
        }
        Ok(has_diverged)
    }

    /// Uploads the entries of `oplog` after `remote_seq`.
    fn upload_entries(&mut self, oplog: &OplogRecord, remote_seq: u64) -> Result<()> {
        let uploaded_seq = self.uploaded_seqs.entry(oplog.number).or_default();
        *uploaded_seq = remote_seq.max(*uploaded_seq).max(oplog.first_seq - 1);
        let (seqs, mut chunk) = (*uploaded_seq + 1..=oplog.last_seq, Vec::new());
        self.directory
            .repository
            .visit_entries(oplog.number, seqs, |seq, entry| {
                chunk.extend_from_slice(entry);
                if chunk.len() >= MIN_CHUNK_BYTES || seq == oplog.last_seq {
                    let name = format_chunk_name(&(*uploaded_seq + 1..=seq));
                    let key = format!("{}/{name}", format_oplog_key(oplog.number));
                    self.bucket.put_object(&key, compress_documents(&chunk))?;
                    *uploaded_seq = seq;
                    chunk.clear();
                }
                Ok(true)
            })
    }

    /// Returns whether it is complete. Each call makes some progress, even after `deadline`.
    fn upload_snapshot(&mut self, snapshot: &SnapshotRecord, deadline: Deadline) -> Result<bool> {
        let (repository, key) = (&self.directory.repository, format_snapshot_key(snapshot));
        let mut remaining = match self.partial.take() {
            Some((partial, remaining)) if partial == *snapshot => remaining,
            _ => {
                let (manifest, existing) = (
                    repository.read_manifest(snapshot)?,
                    self.bucket.list_objects(&key)?,
                );
                let is_missing =
                    |it: &FileRecord| existing.get(&it.format_name()) != Some(&it.stored_bytes);
                manifest.iter_files().copied().filter(is_missing).collect()
            }
        };
        while !remaining.is_empty() {
            let step = remaining.split_off(remaining.len().saturating_sub(FILES_PER_STEP));
            run_parallel(&mut [(); PARALLEL_REQUESTS], &step, |(), file| {
                let (key, bytes) = repository.read_stored(snapshot, file)?;
                self.bucket.put_object(&key, bytes)
            })?;
            if deadline.has_passed() && !remaining.is_empty() {
                self.partial = Some((snapshot.clone(), remaining));
                return Ok(false);
            }
        }
        let key = format!("{key}/{MANIFEST}");
        self.bucket
            .put_object(&key, repository.read_file(&key)?)
            .map(|()| true)
    }

    /// Deletes the objects that `local` does not need. The remote index must name no others.
    fn delete_unlisted(&mut self, local: &Index) -> Result<()> {
        let snapshots = BTreeSet::from_iter(local.snapshots.iter().map(format_snapshot_key));
        let mut unlisted = Vec::new();
        for parent in [SNAPSHOTS, BACKUP_OPLOGS] {
            for name in self.bucket.list_objects(parent)?.into_keys() {
                let key = format!("{parent}/{name}");
                let (directory, file) = key.rsplit_once('/').expect("it has just been joined");
                let oplog = local
                    .oplogs
                    .iter()
                    .find(|it| format_oplog_key(it.number) == directory);
                let is_needed = match oplog {
                    Some(oplog) => {
                        parse_chunk_name(file).is_none_or(|seqs| *seqs.end() >= oplog.first_seq)
                    }
                    None => snapshots.contains(directory) || !is_generated_key(directory),
                };
                unlisted.extend((!is_needed).then_some(key));
            }
        }
        // The listing may have the files of a run that has taken over since.
        self.read_owned_index()?;
        run_parallel(&mut [(); PARALLEL_REQUESTS], &unlisted, |(), key| {
            self.bucket.delete_object(key)
        })
        .map(drop)
    }
}

/// Whether `remote` has anything that `local` does not have, and has not deleted.
fn is_ahead(remote: &Index, local: &Index) -> bool {
    let has_later_entries = |oplog: &OplogRecord| match local.find_oplog(oplog.number) {
        Some(own) => oplog.last_seq > own.last_seq,
        None => oplog.number > local.oplogs[0].number,
    };
    let is_unknown = |snapshot: &SnapshotRecord| {
        !local.snapshots.contains(snapshot)
            && local
                .snapshots
                .first()
                .is_none_or(|oldest| oldest.ts < snapshot.ts)
    };
    remote.oplogs.iter().any(has_later_entries) || remote.snapshots.iter().any(is_unknown)
}
