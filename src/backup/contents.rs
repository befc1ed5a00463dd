//! Listing what a backup can restore.

use std::ops::RangeInclusive;
use std::path::Path;

use bson::{DateTime, Timestamp};
use serde::{Deserialize, Serialize};
use tokio_util::sync::CancellationToken;

use super::error::{BackupError, Result};
use super::index::{Index, SnapshotRecord};
use super::repository::Repository;
use crate::NamespaceFilter;
use crate::log::checked_file::decode_checked;

pub(super) const UPLOAD_RECEIPT: &str = "upload";

/// What a backup's directory records about its last upload. The field names are a stored format.
#[derive(Serialize, Deserialize)]
pub(super) struct UploadReceipt {
    pub url: String,
    pub index: Index,
}

/// What a backup can restore.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Contents {
    /// The databases and collections that it has.
    pub filter: NamespaceFilter,
    /// The complete snapshots, oldest first.
    pub snapshots: Vec<SnapshotSummary>,
    /// The restorable times, oldest first.
    pub ranges: Vec<RangeInclusive<Timestamp>>,
    /// The copy in object storage, if the directory has ever had one.
    pub upload: Option<UploadSummary>,
}

/// One complete snapshot.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct SnapshotSummary {
    /// The name of its directory.
    pub name: String,
    /// When it began, by the clock of the backup's machine.
    pub started_at: DateTime,
    /// The first time that can be restored from it.
    pub ts: Timestamp,
    /// The number of its documents.
    pub document_count: u64,
    /// Their size as BSON.
    pub document_bytes: u64,
    /// Their compressed size.
    pub stored_bytes: u64,
}

/// The copy of a backup in object storage, as of its last successful upload.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct UploadSummary {
    /// Its `s3://` URL.
    pub url: String,
    /// The times that can be restored from that URL, oldest first.
    pub ranges: Vec<RangeInclusive<Timestamp>>,
}

impl SnapshotRecord {
    pub(super) fn to_summary(&self) -> SnapshotSummary {
        SnapshotSummary {
            name: self.format_name(),
            started_at: self.started_at,
            ts: self.ts,
            document_count: self.document_count,
            document_bytes: self.document_bytes,
            stored_bytes: self.stored_bytes,
        }
    }
}

/// Lists the backup at `location`, which is a directory or an `s3://` URL. It takes no lock, and
/// trusts the backup's index: [`verify_backup`](super::verify_backup) checks the files.
pub fn list_contents(location: impl AsRef<Path>) -> Result<Contents, BackupError> {
    let repository = Repository::open(location.as_ref(), &CancellationToken::new())?;
    let index = repository.read_index()?;
    let receipt = read_receipt(&repository)?;
    Ok(Contents {
        filter: index.build_filter(),
        snapshots: index
            .snapshots
            .iter()
            .map(SnapshotRecord::to_summary)
            .collect(),
        ranges: index.list_ranges(),
        upload: receipt.map(|it| UploadSummary {
            url: it.url,
            ranges: it.index.list_ranges(),
        }),
    })
}

/// A damaged receipt counts as none, since the next upload replaces it.
pub(super) fn read_receipt(repository: &Repository) -> Result<Option<UploadReceipt>> {
    Ok(repository
        .find_file(UPLOAD_RECEIPT)?
        .and_then(|it| decode_checked(&it)))
}
