//! What a restore is going to do, and how far it has got.

use std::fmt;

use bson::Timestamp;

use crate::backup::contents::SnapshotSummary;

/// What a restore that has passed its checks is going to do.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct RestoreSummary {
    /// The target gets the source's writes up to this time.
    pub ts: Timestamp,
    /// The snapshot that it starts from.
    pub snapshot: SnapshotSummary,
    /// How many collections it creates.
    pub collections: usize,
    /// How many views it creates.
    pub views: usize,
    /// The size of the snapshot's documents in those collections.
    pub document_bytes: u64,
    /// How many later inserts, updates and deletes it applies to them.
    pub write_count: u64,
    /// How many users and roles it creates, if it is to create them.
    pub users_and_roles: Option<usize>,
    /// Whether it continues an earlier run.
    pub is_resumed: bool,
}

/// What a restore is doing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum RestoreStage {
    /// Reading the oplog, and checking the backup and the target.
    #[default]
    Planning,
    /// Creating collections.
    Creating,
    /// Inserting documents.
    Loading,
    /// Building indexes, and restoring TTLs.
    Indexing,
}

impl fmt::Display for RestoreStage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            RestoreStage::Planning => "planning",
            RestoreStage::Creating => "creating collections",
            RestoreStage::Loading => "loading",
            RestoreStage::Indexing => "indexing",
        })
    }
}

/// A restore's state at one moment.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct RestoreProgress {
    /// What it is doing.
    pub stage: RestoreStage,
    /// How much of [`RestoreSummary::document_bytes`] has been read.
    pub loaded_bytes: u64,
    /// How many of [`RestoreSummary::write_count`] have been applied.
    pub applied_writes: u64,
    /// The collections whose indexes are built.
    pub indexed_collections: u64,
    /// The collections that have indexes to build.
    pub collections_to_index: u64,
    /// Why the last attempt failed, until one reaches a stage.
    pub outage: Option<String>,
}

impl RestoreProgress {
    pub(super) fn set_stage(&mut self, stage: RestoreStage) {
        (self.stage, self.outage) = (stage, None);
    }
}
