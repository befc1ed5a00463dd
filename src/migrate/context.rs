//! What every step of a running migration needs.

use std::collections::BTreeSet;

use parking_lot::Mutex;

use super::control::RequestListener;
use super::error::Result;
use super::manifest::MigrationManifest;
use super::progress::Monitor;
use super::quiescence::CutoverStart;
use super::reverse::Reversal;
use super::spool_reader::SpoolReader;
use super::state::{CutoverOptions, Goal};
use super::write_block::WriteBlock;
use crate::Spool;
use crate::disk::Dir;
use crate::mongo::probes::Version;
use crate::mongo::session::Session;
use crate::oplog::mapping::NamespaceMapper;
use crate::oplog::namespace::TargetNamespace;
use crate::replay::{ReplayOptions, Target};
use crate::source::deployment::Source;
use crate::target::catalog::TargetCatalog;
use crate::target::state::load_catalog;
use crate::target::state_collection::StateCollection;

/// The name under which the target stores the checkpoint. Each migration has its own collection.
pub(super) const SOURCE_NAME: &str = "source";

pub(super) struct MigrationContext<'a> {
    pub goal: Goal,
    pub options: CutoverOptions,
    pub dir: &'a Dir,
    pub write_block: &'a WriteBlock,
    pub listener: &'a RequestListener,
    pub manifest: MigrationManifest,
    pub spool: Spool,
    pub oplog: Source,
    pub source: Session,
    pub target: Session,
    pub mapper: NamespaceMapper,
    pub monitor: Monitor,
    pub source_feature_version: Version,
    pub cutover_start: Option<CutoverStart>,
    /// The capped collections that this run's cutover has discarded, to be copied again.
    pub diverged_names: BTreeSet<TargetNamespace>,
    /// What the user has asked to be copied again, until it has been dropped from the target.
    pub recopied_names: &'a Mutex<Vec<String>>,
    /// The first record of the spool that the verification still needs.
    pub unverified_seq: Option<u64>,
    /// The migration that this one reverses, if any.
    pub reversal: Option<&'a Reversal>,
}

/// The target's collection for the state of the migration that has `spool`.
pub(super) fn get_state_collection(spool: &Spool) -> StateCollection {
    StateCollection::Managed(format!("migration-{}", spool.id()))
}

impl MigrationContext<'_> {
    /// It starts at the first entry that has not been consumed.
    pub fn open_spool_reader(&self) -> Result<SpoolReader> {
        SpoolReader::new(
            &self.spool,
            self.spool.stats().read_seq,
            self.source.client.is_sharded,
            &self.monitor.cancellation,
        )
    }

    pub fn build_replay_options(&self) -> ReplayOptions {
        let mut options = ReplayOptions::new();
        options.mapper = self.mapper.clone();
        options.state_collection = get_state_collection(&self.spool);
        options.is_eviction_logged = Some(self.source_feature_version >= Version::V5_0);
        options
    }

    /// Reads what the migration has stored about the target's collections.
    pub fn load_catalog(&self) -> Result<TargetCatalog> {
        let mut catalog = self.build_replay_options().create_catalog();
        load_catalog(&mut self.target.fork()?, &mut catalog)?;
        Ok(catalog)
    }

    /// Whether the source logs what a capped collection evicts, and the target can change its limits.
    pub fn can_lift_limits(&mut self) -> Result<bool> {
        Ok(self.source_feature_version >= Version::V5_0
            && self.target.get_feature_version()? >= Version::V6_0)
    }

    /// A new session on the target.
    pub fn fork_target(&self) -> Result<Target> {
        Ok(Target::new(self.target.fork()?)?)
    }
}
