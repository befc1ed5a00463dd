//! What a migration had on its target when it ended, kept in its directory. The target's own record
//! of that is removed at the end, and a reversal or a repeated abort still needs it.

use std::collections::BTreeSet;

use bson::{Timestamp, Uuid};
use serde::{Deserialize, Serialize};

use super::error::Result;
use super::ownership::find_owned;
use crate::Error;
use crate::catalog::spec::Catalog;
use crate::disk::Dir;
use crate::log::checked_file::{decode_checked, store_checked};
use crate::oplog::namespace::OnTarget;
use crate::target::catalog::TargetCatalog;

const FILE_NAME: &str = "migration.collections";

/// All names are the target's. The field names are a stored format.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct CollectionRecord {
    pub migrated: Vec<MigratedCollection>,
    /// The selected databases and collections that were another client's.
    pub foreign: BTreeSet<String>,
    /// `None` after an abort.
    pub cutover: Option<CutoverTimes>,
    /// Whether an abort has dropped `migrated`, so that a later migration may have those names.
    pub is_dropped: bool,
    /// What an aborted reversal was copying again.
    pub incomplete: BTreeSet<String>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct MigratedCollection {
    pub name: String,
    /// `None` for a view.
    pub uuid: Option<Uuid>,
    pub is_presharded: bool,
}

/// The two sides were equal at these times.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct CutoverTimes {
    /// The source's last entry that was applied.
    pub source_ts: Timestamp,
    /// The target's last write.
    pub target_ts: Timestamp,
}

impl CollectionRecord {
    pub fn new(
        catalog: &TargetCatalog,
        existing: &Catalog<OnTarget>,
        cutover: Option<CutoverTimes>,
    ) -> CollectionRecord {
        let mut record = CollectionRecord {
            cutover,
            ..CollectionRecord::default()
        };
        let (mut migrated_names, mut migrated_databases) = (BTreeSet::new(), BTreeSet::new());
        for (name, origin) in catalog.iter_origins() {
            if let Some(found) = find_owned(existing, name, origin) {
                migrated_names.insert(name.to_logical());
                migrated_databases.insert(name.database());
                record.migrated.push(MigratedCollection {
                    name: name.as_str().into(),
                    uuid: found.uuid,
                    is_presharded: origin.is_presharded,
                });
            }
        }
        let filter = catalog.mapper.build_target_filter();
        for name in existing.keys().filter(|it| filter.selects_data(it)) {
            if !migrated_databases.contains(name.database()) {
                record.foreign.insert(name.database().into());
            } else if !migrated_names.contains(&name.to_logical()) {
                record.foreign.insert(name.to_logical().as_str().into());
            }
        }
        record
    }

    pub fn read(dir: &Dir) -> Result<Option<CollectionRecord>> {
        let Some(bytes) = dir.read(FILE_NAME, usize::MAX)? else {
            return Ok(None);
        };
        let damaged = || Error::corrupt_file(dir.join(FILE_NAME), "its checksum does not match");
        Ok(Some(decode_checked(&bytes).ok_or_else(damaged)?))
    }

    /// After an error, an earlier record may be gone.
    pub fn store(&self, dir: &Dir) -> Result<()> {
        let result = store_checked(dir, FILE_NAME, self);
        Ok(result.inspect_err(|_| dir.discard(FILE_NAME))?)
    }
}
