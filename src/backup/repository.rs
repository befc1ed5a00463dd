//! Reading and checking the files of a backup, in a directory or in object storage.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::{fs, io};

use serde::Deserialize;
use tokio_util::sync::CancellationToken;

use super::bucket::Bucket;
use super::data_file::Documents;
use super::error::{BackupError, Result};
use super::index::{FORMAT_VERSION, Index, SnapshotRecord};
use super::manifest::{FileRecord, SnapshotManifest};
use crate::Error;
use crate::error::Context;
use crate::inspect::{BACKUP_INDEX, BACKUP_OPLOGS, Snapshot};
use crate::log::checked_file::decode_checked;
use crate::mongo::workers::run_parallel;

pub(super) const SNAPSHOTS: &str = "snapshots";
pub(super) const MANIFEST: &str = "manifest";
/// The limits on the oplog chunks that are downloaded together.
const MAX_PREFETCHED_CHUNKS: usize = 32;
const MAX_PREFETCHED_BYTES: u64 = 16 << 20;

/// A key is a file's path relative to the backup, with `/` as its separator.
pub(super) enum Repository {
    Directory(PathBuf),
    Bucket(Box<Bucket>),
}

pub(super) fn format_oplog_key(number: u32) -> String {
    format!("{BACKUP_OPLOGS}/{number:06}")
}

pub(super) fn format_snapshot_key(snapshot: &SnapshotRecord) -> String {
    format!("{SNAPSHOTS}/{}", snapshot.format_name())
}

pub(super) fn format_chunk_name(seqs: &RangeInclusive<u64>) -> String {
    format!("{:020}-{:020}.bson.zst", seqs.start(), seqs.end())
}

pub(super) fn parse_chunk_name(name: &str) -> Option<RangeInclusive<u64>> {
    let (first, last) = name.strip_suffix(".bson.zst")?.split_once('-')?;
    Some(first.parse().ok()?..=last.parse().ok()?).filter(|it| !it.is_empty())
}

/// `file` is for messages.
pub(super) fn decode_index(bytes: &[u8], file: String) -> Result<Index> {
    #[derive(Deserialize)]
    struct Header {
        version: u32,
    }
    match decode_checked(bytes) {
        Some(Header { version }) if version != FORMAT_VERSION => Err(BackupError::Conflict {
            location: file,
            reason: format!(
                "has backup format {version}, which needs a newer release of oplog-spool"
            ),
        }),
        _ => decode_checked(bytes)
            .filter(|index: &Index| !index.oplogs.is_empty())
            .ok_or_else(|| BackupError::damaged(file, "its checksum or its contents are invalid")),
    }
}

impl Repository {
    /// `location` is a directory, or an `s3://` URL.
    pub fn open(location: &Path, cancellation: &CancellationToken) -> Result<Repository> {
        match location.to_str().filter(|it| it.contains("://")) {
            Some(url) => Ok(Repository::Bucket(Bucket::open(url, cancellation)?.into())),
            None => Ok(Repository::Directory(location.into())),
        }
    }

    /// The path or the URL of `key`, for messages.
    pub fn locate(&self, key: &str) -> String {
        let root = match self {
            Repository::Directory(path) => path.to_string_lossy(),
            Repository::Bucket(bucket) => bucket.url().into(),
        };
        format!("{}/{key}", root.trim_end_matches('/'))
            .trim_end_matches('/')
            .into()
    }

    pub fn find_file(&self, key: &str) -> Result<Option<Vec<u8>>> {
        match self {
            Repository::Bucket(bucket) => Ok(bucket.get_object(key)?.map(|it| it.0)),
            Repository::Directory(root) => match fs::read(root.join(key)) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
                bytes => Ok(Some(bytes.context("read", &root.join(key))?)),
            },
        }
    }

    pub fn read_file(&self, key: &str) -> Result<Vec<u8>> {
        self.find_file(key)?
            .ok_or_else(|| BackupError::missing(self.locate(key)))
    }

    pub fn find_index(&self) -> Result<Option<Index>> {
        let bytes = self.find_file(BACKUP_INDEX)?;
        bytes
            .map(|it| decode_index(&it, self.locate(BACKUP_INDEX)))
            .transpose()
    }

    pub fn read_index(&self) -> Result<Index> {
        self.find_index()?.ok_or_else(|| BackupError::NoBackup {
            location: self.locate(""),
        })
    }

    pub fn read_manifest(&self, snapshot: &SnapshotRecord) -> Result<SnapshotManifest> {
        let key = format!("{}/{MANIFEST}", format_snapshot_key(snapshot));
        decode_checked(&self.read_file(&key)?)
            .filter(|it: &SnapshotManifest| it.name == snapshot.format_name())
            .ok_or_else(|| {
                BackupError::damaged(
                    self.locate(&key),
                    "its checksum or its contents are invalid",
                )
            })
    }

    /// Checks that each of `files` exists with its size, and reads none.
    pub fn check_sizes<'a>(
        &self,
        snapshot: &SnapshotRecord,
        files: impl Iterator<Item = &'a FileRecord>,
    ) -> Result<()> {
        let directory = format_snapshot_key(snapshot);
        let sizes = self.list_files(&directory)?;
        for file in files {
            let (name, expected) = (file.format_name(), file.stored_bytes);
            let location = || self.locate(&format!("{directory}/{name}"));
            match sizes.get(&name) {
                None => return Err(BackupError::missing(location())),
                Some(&size) if size != expected => {
                    let reason = format!("it has {size} bytes, and should have {expected}");
                    return Err(BackupError::damaged(location(), reason));
                }
                Some(_) => {}
            }
        }
        Ok(())
    }

    /// The size of each file in `directory`, by its name.
    fn list_files(&self, directory: &str) -> Result<BTreeMap<String, u64>> {
        let path = match self {
            Repository::Bucket(bucket) => return bucket.list_objects(directory),
            Repository::Directory(root) => root.join(directory),
        };
        let mut sizes = BTreeMap::new();
        for entry in fs::read_dir(&path).context("list", &path)? {
            let entry = entry.context("list", &path)?;
            let size = fs::metadata(entry.path())
                .context("measure", &entry.path())?
                .len();
            sizes.insert(entry.file_name().to_string_lossy().into(), size);
        }
        Ok(sizes)
    }

    /// The key and the checked bytes of `file`, as it is stored.
    pub fn read_stored(
        &self,
        snapshot: &SnapshotRecord,
        file: &FileRecord,
    ) -> Result<(String, Vec<u8>)> {
        let key = format!("{}/{}", format_snapshot_key(snapshot), file.format_name());
        let bytes = self.read_file(&key)?;
        if crc32fast::hash(&bytes) != file.checksum {
            return Err(BackupError::damaged(
                self.locate(&key),
                "its checksum is not the manifest's",
            ));
        }
        Ok((key, bytes))
    }

    pub fn read_documents(
        &self,
        snapshot: &SnapshotRecord,
        file: &FileRecord,
    ) -> Result<Documents> {
        let (key, bytes) = self.read_stored(snapshot, file)?;
        Documents::decompress(&bytes, file.document_count)
            .map_err(|reason| BackupError::damaged(self.locate(&key), reason))
    }

    /// Calls `visit` with the number and the bytes of each entry of `seqs`, until it returns `false`.
    pub fn visit_entries(
        &self,
        oplog: u32,
        seqs: RangeInclusive<u64>,
        visit: impl FnMut(u64, &[u8]) -> Result<bool>,
    ) -> Result<()> {
        let directory = format_oplog_key(oplog);
        let first_missing = match self {
            _ if seqs.is_empty() => None,
            Repository::Directory(root) => visit_spool(&root.join(&directory), seqs, visit)?,
            Repository::Bucket(_) => self.visit_chunks(&directory, seqs, visit)?,
        };
        match first_missing {
            Some(seq) => Err(BackupError::Damaged {
                file: self.locate(&directory),
                reason: format!("lacks the file that has record {seq}"),
            }),
            None => Ok(()),
        }
    }

    /// Returns the first entry that it needed and did not find. Chunks can overlap after a kill.
    fn visit_chunks(
        &self,
        directory: &str,
        seqs: RangeInclusive<u64>,
        mut visit: impl FnMut(u64, &[u8]) -> Result<bool>,
    ) -> Result<Option<u64>> {
        let mut chunks = Vec::new();
        for (name, size) in self.list_files(directory)? {
            let held = parse_chunk_name(&name)
                .filter(|it| it.end() >= seqs.start() && it.start() <= seqs.end());
            chunks.extend(held.map(|held| (format!("{directory}/{name}"), held, size)));
        }
        let (mut remaining, mut next_seq) = (&chunks[..], *seqs.start());
        while !remaining.is_empty() {
            let (mut count, mut bytes) = (0, 0);
            while count < remaining.len().min(MAX_PREFETCHED_CHUNKS) && bytes < MAX_PREFETCHED_BYTES
            {
                (count, bytes) = (count + 1, bytes + remaining[count].2);
            }
            let group = remaining
                .split_off(..count)
                .expect("it is within the length");
            let files = run_parallel(&mut vec![(); count], group, |(), chunk| {
                self.read_file(&chunk.0)
            })?;
            for ((key, held, _), stored) in group.iter().zip(files) {
                if *held.start() > next_seq {
                    return Ok(Some(next_seq));
                }
                let entries = Documents::decompress(&stored, held.end() - held.start() + 1)
                    .map_err(|reason| BackupError::damaged(self.locate(key), reason))?;
                for (seq, entry) in held.clone().zip(entries.iter()) {
                    if seq == next_seq && (!visit(seq, entry)? || seq == *seqs.end()) {
                        return Ok(None);
                    }
                    next_seq = next_seq.max(seq + 1);
                }
            }
        }
        Ok(Some(next_seq))
    }
}

/// Returns the first entry that it needed and did not find.
fn visit_spool(
    path: &Path,
    seqs: RangeInclusive<u64>,
    mut visit: impl FnMut(u64, &[u8]) -> Result<bool>,
) -> Result<Option<u64>> {
    let (mut next_seq, end) = (*seqs.start(), *seqs.end() + 1);
    let mut spool = match Snapshot::open(path) {
        Err(Error::NotFound { .. }) => return Ok(Some(next_seq)),
        spool => spool?,
    };
    while next_seq < end {
        let batch = spool.read(next_seq..end)?;
        if batch.is_empty() {
            return Ok(Some(next_seq));
        }
        for record in &batch {
            if !visit(record.seq(), record.bytes())? {
                return Ok(None);
            }
        }
        next_seq = batch.seqs().end;
    }
    Ok(None)
}
