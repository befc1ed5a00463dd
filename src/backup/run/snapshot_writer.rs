//! Writing the ranges of a source's collections into a snapshot's files.

use std::collections::BTreeSet;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use bson::Timestamp;

use super::progress::BackupProgress;
use crate::backup::data_file::compress_documents;
use crate::backup::error::Result;
use crate::backup::manifest::{FileRecord, SnapshotManifest};
use crate::backup::monitor::Monitor;
use crate::backup::repository::MANIFEST;
use crate::copy::scan::{RangeScan, ScanStep, SourceRange};
use crate::disk::Dir;
use crate::log::checked_file::{stage_file, store_checked};
use crate::mongo::error::Side;
use crate::mongo::session::{DocumentBatch, Session};
use crate::mongo::workers::join;
use crate::oplog::document_id::DocumentId;
use crate::oplog::raw_doc::{RawDoc, find_field};

/// A file ends with the reply that takes it past this size.
const MIN_FILE_BYTES: usize = 2 << 20;

pub(super) struct SnapshotWriter<'a> {
    dir: Dir,
    next_number: AtomicU32,
    monitor: &'a Monitor<BackupProgress>,
}

/// The documents of the next file.
#[derive(Default)]
struct FileBuffer {
    bytes: Vec<u8>,
    document_count: u64,
    ts: Option<Timestamp>,
}

impl<'a> SnapshotWriter<'a> {
    pub fn new(dir: Dir, monitor: &'a Monitor<BackupProgress>) -> SnapshotWriter<'a> {
        SnapshotWriter {
            dir,
            next_number: AtomicU32::new(0),
            monitor,
        }
    }

    /// Returns `None` if the range was abandoned.
    pub fn copy_range(
        &self,
        session: &mut Session,
        job: &SourceRange<'_>,
        after: Timestamp,
    ) -> Result<Option<Vec<FileRecord>>> {
        let mut scan = RangeScan::new(job, session, after).use_snapshots();
        let (mut files, mut buffer, mut last_id) =
            (Vec::new(), FileBuffer::default(), None::<RawDoc>);
        loop {
            let step = if buffer.bytes.len() >= MIN_FILE_BYTES {
                let (flushed, step) = join(
                    || self.flush_buffer(&mut buffer, &mut files),
                    || scan.read_next(session),
                );
                flushed.map(|()| step)?
            } else {
                scan.read_next(session)
            };
            let batch = match step.map_err(|it| it.with_namespace(job.name))? {
                ScanStep::Start => {
                    (files, buffer, last_id) = Default::default();
                    continue;
                }
                ScanStep::Batch(batch) => batch,
                ScanStep::Complete => {
                    return self
                        .flush_buffer(&mut buffer, &mut files)
                        .map(|()| Some(files));
                }
                ScanStep::Abandoned => return Ok(None),
            };
            let ts = get_read_ts(&batch, job)?;
            if ts != buffer.ts {
                self.flush_buffer(&mut buffer, &mut files)?;
            }
            let get_id = |document| DocumentId::find(document).map(DocumentId::to_document);
            let (mut documents, old_len) = (batch.iter().peekable(), buffer.bytes.len());
            documents.next_if(|&first| last_id.is_some() && get_id(first) == last_id);
            let mut last = None;
            for document in documents {
                buffer.bytes.extend_from_slice(document);
                (buffer.document_count, last) = (buffer.document_count + 1, Some(document));
            }
            (buffer.ts, last_id) = (ts, last.and_then(get_id).or(last_id));
            self.monitor.update(|progress| {
                let (done, total) = progress.snapshot_bytes.get_or_insert_default();
                *done += (buffer.bytes.len() - old_len) as u64;
                *total = *done.max(total);
            });
        }
    }

    fn flush_buffer(&self, buffer: &mut FileBuffer, files: &mut Vec<FileRecord>) -> Result<()> {
        if buffer.document_count == 0 {
            return Ok(());
        }
        let stored = compress_documents(&buffer.bytes);
        let file = FileRecord {
            number: self.next_number.fetch_add(1, Relaxed),
            ts: buffer.ts,
            document_count: std::mem::take(&mut buffer.document_count),
            document_bytes: buffer.bytes.len() as u64,
            stored_bytes: stored.len() as u64,
            checksum: crc32fast::hash(&stored),
        };
        buffer.bytes.clear();
        files.push(file);
        Ok(stage_file(&self.dir, &file.format_name(), &stored)?)
    }

    /// Also removes the files of dropped collections and of repeated ranges.
    pub fn store_manifest(&self, manifest: &SnapshotManifest) -> Result<()> {
        let needed = BTreeSet::from_iter(manifest.iter_files().map(FileRecord::format_name));
        for name in self.dir.list()?.iter().filter(|it| !needed.contains(*it)) {
            self.dir.remove(name)?;
        }
        Ok(store_checked(&self.dir, MANIFEST, manifest)?)
    }
}

fn get_read_ts(batch: &DocumentBatch, job: &SourceRange<'_>) -> Result<Option<Timestamp>> {
    let ts = find_field(batch.reply(), "cursor.atClusterTime").and_then(|it| it.timestamp());
    if ts.is_none() && !job.definition.is_capped() {
        let reason = format!(
            "its snapshot read of {:?} has no field `atClusterTime`",
            job.name
        );
        return Err(Side::Source.permanent_error(reason).into());
    }
    Ok(ts)
}
