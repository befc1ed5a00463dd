//! Checking every file of a backup against its index, with no MongoDB server.

use std::path::Path;

use tokio_util::sync::CancellationToken;

use super::error::{BackupError, Result};
use super::index::{Index, OplogRecord, SnapshotRecord};
use super::repository::{Repository, format_oplog_key};
use crate::format::fields;
use crate::mongo::workers::run_parallel;

const READER_COUNT: usize = 8;

/// What [`verify_backup`] found.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct Verification {
    /// The snapshots whose files are all intact.
    pub intact_snapshots: usize,
    /// The documents in intact files.
    pub intact_documents: u64,
    /// The oplog entries before the first damage of each oplog.
    pub intact_entries: u64,
    /// Each names a missing or damaged file. The backup is sound if there is none.
    pub problems: Vec<BackupError>,
}

/// Reads the whole backup at `location`, which is a directory or an `s3://` URL, and checks every
/// checksum and count. It calls `report` with the number of each batch of documents or entries.
///
/// It takes no lock, so it works beside a running backup.
pub fn verify_backup(
    location: impl AsRef<Path>,
    report: impl Fn(u64) + Sync,
) -> Result<Verification, BackupError> {
    let repository = Repository::open(location.as_ref(), &CancellationToken::new())?;
    let mut index = repository.read_index()?;
    loop {
        let verification = verify_files(&repository, &index, &report)?;
        let later = repository.read_index()?;
        // The files that are missing may have expired meanwhile.
        let has_expired = index
            .snapshots
            .iter()
            .any(|it| !later.snapshots.contains(it));
        if verification.problems.is_empty() || !has_expired {
            return Ok(verification);
        }
        index = later;
    }
}

fn verify_files(
    repository: &Repository,
    index: &Index,
    report: &(impl Fn(u64) + Sync),
) -> Result<Verification> {
    let mut verification = Verification::default();
    for snapshot in &index.snapshots {
        let problem_count = verification.problems.len();
        let result = verify_snapshot(repository, snapshot, &mut verification, report);
        verification.record_result(result)?;
        verification.intact_snapshots += usize::from(verification.problems.len() == problem_count);
    }
    for oplog in &index.oplogs {
        let result = verify_oplog(repository, oplog, &mut verification, report);
        verification.record_result(result)?;
    }
    Ok(verification)
}

impl Verification {
    /// An unreachable store says nothing about its files.
    fn record_result(&mut self, result: Result<()>) -> Result<()> {
        match result {
            Err(error @ BackupError::ObjectStore { .. }) => return Err(error),
            result => self.problems.extend(result.err()),
        }
        Ok(())
    }
}

fn verify_snapshot(
    repository: &Repository,
    snapshot: &SnapshotRecord,
    verification: &mut Verification,
    report: &(impl Fn(u64) + Sync),
) -> Result<()> {
    let manifest = repository.read_manifest(snapshot)?;
    let files = Vec::from_iter(manifest.iter_files());
    let results = run_parallel(&mut [(); READER_COUNT], &files, |(), file| {
        report(file.document_count);
        match repository.read_documents(snapshot, file) {
            Err(error @ BackupError::ObjectStore { .. }) => Err(error),
            result => Ok(result.map(|_| file.document_count)),
        }
    })?;
    for result in results {
        match result {
            Ok(count) => verification.intact_documents += count,
            Err(error) => verification.problems.push(error),
        }
    }
    Ok(())
}

fn verify_oplog(
    repository: &Repository,
    oplog: &OplogRecord,
    verification: &mut Verification,
    report: &impl Fn(u64),
) -> Result<()> {
    let (seqs, mut last_ts) = (oplog.first_seq..=oplog.last_seq, None);
    let reject = |seq| {
        let reason = format!("record {seq} is not the oplog entry that belongs there");
        Err(BackupError::damaged(
            repository.locate(&format_oplog_key(oplog.number)),
            reason,
        ))
    };
    repository.visit_entries(oplog.number, seqs, |seq, entry| {
        let ts = fields::ts(entry);
        if ts.is_none() || ts < last_ts || (seq == oplog.last_seq && ts != oplog.last_ts) {
            return reject(seq);
        }
        (last_ts, verification.intact_entries) = (ts, verification.intact_entries + 1);
        report(1);
        Ok(true)
    })
}
