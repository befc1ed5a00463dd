//! Deleting the snapshots and the entries that only moments before the retention window need.

use std::fs::{File, TryLockError};
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bson::Timestamp;

use super::directory::BackupDirectory;
use crate::Spool;
use crate::backup::error::{BackupError, Result};
use crate::backup::index::{Index, SnapshotRecord};
use crate::backup::repository::{MANIFEST, format_snapshot_key};

pub(super) struct Retention {
    window: Duration,
    has_upload: bool,
    /// Each snapshot that has been read in this run, and whether it was intact.
    checked: Vec<(SnapshotRecord, bool)>,
    /// The snapshots that have expired, by the index of this generation, and await its upload.
    pending: Option<(u64, usize)>,
}

impl Retention {
    pub fn new(window: Duration, has_upload: bool) -> Retention {
        Retention {
            window,
            has_upload,
            checked: Vec::new(),
            pending: None,
        }
    }

    /// `spool` is that of the current oplog. No snapshot may be running.
    pub fn delete_expired(&mut self, directory: &BackupDirectory, spool: &Spool) -> Result<()> {
        if self.pending.is_none() {
            let index = directory.get_index();
            let count = self.count_expired(directory, &index)?;
            self.pending = (count > 0).then_some((index.generation, count));
        }
        // The copy in object storage mirrors deletions, so it must first have what replaces them.
        if let Some((generation, count)) = self.pending
            && (!self.has_upload || directory.uploaded_generation.load(Relaxed) >= generation)
            && let Some(_locks) =
                lock_snapshots(directory, &directory.get_index().snapshots[..count])
        {
            directory.update_index(|index| index.remove_oldest(count))?;
            self.pending = None;
            directory.remove_unlisted()?;
        }
        let first_seq = directory.get_index().get_current_oplog().first_seq;
        if first_seq > spool.stats().read_seq {
            spool.discard_before(first_seq)?;
        }
        Ok(())
    }

    /// A damaged snapshot replaces no other.
    fn count_expired(&mut self, directory: &BackupDirectory, index: &Index) -> Result<usize> {
        // The source's clock stands still during an outage, when old moments may be needed.
        let Some(now) = index.oplogs.iter().rev().find_map(|it| it.last_ts) else {
            return Ok(0);
        };
        let window = u32::try_from(self.window.as_secs().saturating_add(1)).unwrap_or(u32::MAX);
        let cutoff = Timestamp {
            time: now.time.saturating_sub(window),
            increment: u32::MAX,
        };
        self.checked.retain(|it| index.snapshots.contains(&it.0));
        loop {
            let mut usable = index.clone();
            usable
                .snapshots
                .retain(|it| !self.checked.contains(&(it.clone(), false)));
            let count = usable.count_expired(cutoff);
            let Some(oldest_kept) = usable.snapshots.get(count).filter(|_| count > 0) else {
                return Ok(0);
            };
            if self.checked.contains(&(oldest_kept.clone(), true)) {
                return Ok(index
                    .snapshots
                    .iter()
                    .take_while(|it| *it != oldest_kept)
                    .count());
            }
            self.checked
                .push((oldest_kept.clone(), is_intact(directory, oldest_kept)?));
        }
    }
}

fn is_intact(directory: &BackupDirectory, snapshot: &SnapshotRecord) -> Result<bool> {
    let repository = &directory.repository;
    let result = repository.read_manifest(snapshot).and_then(|manifest| {
        manifest
            .iter_files()
            .try_for_each(|file| repository.read_stored(snapshot, file).map(drop))
    });
    match result {
        Err(error @ BackupError::Damaged { .. }) => {
            tracing::warn!("{error}; so an older snapshot is kept");
            Ok(false)
        }
        result => result.map(|()| true),
    }
}

/// Returns `None` while a restore reads one of `snapshots`.
fn lock_snapshots(directory: &BackupDirectory, snapshots: &[SnapshotRecord]) -> Option<Vec<File>> {
    let mut locks = Vec::new();
    for snapshot in snapshots {
        let path = directory
            .locate(&format_snapshot_key(snapshot))
            .join(MANIFEST);
        if let Ok(file) = File::open(path) {
            if let Err(TryLockError::WouldBlock) = file.try_lock() {
                return None;
            }
            locks.push(file);
        }
    }
    Some(locks)
}
