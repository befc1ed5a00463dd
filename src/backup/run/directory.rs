//! The directory of a running backup: its lock, its index and its subdirectories.

use std::fs;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use parking_lot::Mutex;

use super::progress::BackupProgress;
use super::settings::BackupSettings;
use crate::backup::contents::read_receipt;
use crate::backup::error::{BackupError, Result};
use crate::backup::index::Index;
use crate::backup::monitor::Monitor;
use crate::backup::repository::{Repository, SNAPSHOTS, format_oplog_key, format_snapshot_key};
use crate::disk::{Dir, Lock, OsDisk};
use crate::error::Context;
use crate::inspect::{BACKUP_INDEX, BACKUP_OPLOGS};
use crate::log::checked_file::{create_directory, store_checked};
use crate::log::names::HARMLESS;
use crate::{Compression, Options, Spool};

pub(super) struct BackupDirectory {
    pub dir: Dir,
    pub repository: Repository,
    /// The generation of the newest index whose snapshots are all in object storage.
    pub uploaded_generation: AtomicU64,
    /// It equals the stored one.
    index: Mutex<Index>,
    monitor: Monitor<BackupProgress>,
    _lock: Lock,
}

impl BackupDirectory {
    /// Creates a backup of the deployment `source`, or checks that the existing one has `settings`.
    pub fn open(
        settings: &BackupSettings,
        source: String,
        monitor: &Monitor<BackupProgress>,
    ) -> Result<BackupDirectory> {
        let dir = create_directory(Arc::new(OsDisk), &settings.directory)?;
        let (lock, repository) = (dir.lock()?, Repository::Directory(dir.path().into()));
        let (filter, location) = (&settings.mapper.filter, repository.locate(""));
        let reject = |reason| Err(BackupError::Conflict { location, reason });
        let index = match repository.find_index()? {
            Some(index) if index.source != source => {
                return reject(format!(
                    "is a backup of another deployment, {:?}, and this is {source:?}: correct the URI, or use a new directory",
                    index.source
                ));
            }
            Some(index) if index.build_filter() != *filter => {
                return reject(format!(
                    "is a backup with {}, and this run has {filter}",
                    index.build_filter()
                ));
            }
            Some(index) => index,
            None => {
                let temporary = format!("{BACKUP_INDEX}{}", Dir::TEMPORARY);
                let is_foreign =
                    |name: &String| *name != temporary && !HARMLESS.contains(&name.as_str());
                if let Some(name) = dir.list()?.into_iter().find(is_foreign) {
                    return reject(format!(
                        "has {name:?} and no file {BACKUP_INDEX:?}, so it is no backup: use a new directory"
                    ));
                }
                let index = Index::new(source, filter);
                store_checked(&dir, BACKUP_INDEX, &index).map(|()| index)?
            }
        };
        let url = settings
            .upload_url
            .as_deref()
            .map(|it| it.trim_end_matches('/'));
        let receipt = read_receipt(&repository)?.filter(|it| Some(it.url.as_str()) == url);
        monitor.update(|progress| {
            progress.record_index(&index);
            progress.uploaded_ts =
                receipt.and_then(|it| Some(*it.index.list_ranges().pop()?.end()));
        });
        let directory = BackupDirectory {
            dir,
            repository,
            uploaded_generation: AtomicU64::new(0),
            index: index.into(),
            monitor: monitor.clone(),
            _lock: lock,
        };
        directory.create_subdirectory(SNAPSHOTS)?;
        directory.create_subdirectory(BACKUP_OPLOGS)?;
        directory.remove_unlisted().map(|()| directory)
    }

    pub fn get_index(&self) -> Index {
        self.index.lock().clone()
    }

    /// Stores the result of `change`, if that differs. After an error, either index may be stored.
    pub fn update_index(&self, change: impl FnOnce(&mut Index)) -> Result<()> {
        let mut index = self.index.lock();
        let mut new = index.clone();
        change(&mut new);
        if new != *index {
            new.generation += 1;
            self.dir.check_in_place()?;
            store_checked(&self.dir, BACKUP_INDEX, &new)?;
            self.monitor.update(|progress| progress.record_index(&new));
            *index = new;
        }
        Ok(())
    }

    pub fn locate(&self, key: &str) -> PathBuf {
        self.dir.join(key)
    }

    pub fn create_subdirectory(&self, key: &str) -> Result<Dir> {
        Ok(create_directory(Arc::new(OsDisk), &self.locate(key))?)
    }

    /// Opens the spool of the current oplog.
    pub fn open_spool(&self) -> Result<Spool> {
        let oplog = self.index.lock().get_current_oplog().clone();
        let key = format_oplog_key(oplog.number);
        let options = Options::new()
            .compression(Compression::Lz4)
            .create(oplog.last_seq == 0);
        let spool = options.open(self.locate(&key))?;
        if spool.stats().write_seq < oplog.last_seq {
            let reason = format!("it ends before record {}", oplog.last_seq);
            return Err(BackupError::damaged(self.repository.locate(&key), reason));
        }
        Ok(spool)
    }

    /// Removes partial and expired snapshots, and expired oplogs. No snapshot may be running.
    pub fn remove_unlisted(&self) -> Result<()> {
        // A failed store may have replaced the file all the same.
        let indexes = [self.repository.read_index()?, self.get_index()];
        let snapshots = indexes
            .iter()
            .flat_map(|it| &it.snapshots)
            .map(format_snapshot_key);
        let oplogs = indexes
            .iter()
            .flat_map(|it| &it.oplogs)
            .map(|it| format_oplog_key(it.number));
        let listed = Vec::from_iter(snapshots.chain(oplogs));
        for parent in [SNAPSHOTS, BACKUP_OPLOGS] {
            for name in Dir::open(&self.locate(parent))?.list()? {
                let key = format!("{parent}/{name}");
                if is_generated_key(&key) && !listed.contains(&key) {
                    fs::remove_dir_all(self.locate(&key)).context("remove", &self.locate(&key))?;
                }
            }
        }
        Ok(())
    }
}

/// Whether `key` has the form of a snapshot's or an oplog's directory. Nothing else is ever deleted.
pub(super) fn is_generated_key(key: &str) -> bool {
    let (name, pattern) = match key.split_once('/') {
        Some((SNAPSHOTS, name)) => (name, "00000000T000000Z-00000000"),
        Some((BACKUP_OPLOGS, name)) => (name, "000000"),
        _ => return false,
    };
    let matches = |(found, expected): (u8, u8)| {
        found == expected || (expected == b'0' && found.is_ascii_hexdigit())
    };
    name.len() == pattern.len() && name.bytes().zip(pattern.bytes()).all(matches)
}
