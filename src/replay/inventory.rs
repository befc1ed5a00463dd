//! The target's collections before a replay, and whether they show it to be the entries' source.

use std::collections::{BTreeSet, HashMap};

use bson::{Uuid, doc};

use crate::catalog::listing::{find_collections, list_databases};
use crate::format::fields::{self, Fields};
use crate::format::timestamp::ShowTs;
use crate::mongo::error::{CommandResult, ignore_rejection};
use crate::mongo::session::Session;
use crate::oplog::NamespaceFilter;
use crate::oplog::namespace::TargetNamespace;
use crate::oplog::raw_doc::RawDoc;
use crate::target::error::{ReplayError, Result};

#[derive(Default)]
pub(super) struct Inventory {
    pub names: BTreeSet<TargetNamespace>,
    names_by_uuid: HashMap<Uuid, TargetNamespace>,
}

impl Inventory {
    /// Reads the collections and views of `admin` and of every user database that the user may list.
    pub fn read(session: &mut Session) -> Result<Inventory> {
        let mut databases = list_databases(session, &NamespaceFilter::new(), false)?;
        databases.push("admin".into());
        let mut inventory = Inventory::default();
        for database in databases {
            let catalog = ignore_rejection(find_collections(session, &database, doc! {}))?;
            for (name, found) in catalog.unwrap_or_default() {
                inventory
                    .names_by_uuid
                    .extend(found.uuid.map(|uuid| (uuid, name.clone())));
                inventory.names.insert(name);
            }
        }
        Ok(inventory)
    }

    /// A replay and a restored dump assign new UUIDs, so only the source has those of its entries.
    pub fn check_uuid(&self, source_uuid: Option<Uuid>) -> Result<()> {
        match source_uuid.and_then(|uuid| self.names_by_uuid.get(&uuid)) {
            Some(name) => Err(explain_shared_uuid(name)),
            None => Ok(()),
        }
    }
}

pub(super) fn explain_shared_uuid(name: &TargetNamespace) -> ReplayError {
    let evidence = format!("its {name:?} has the UUID that the entries name");
    ReplayError::TargetIsSource { evidence }
}

/// Fails if the target's own history has `entry`. That detects a source whose collections have all
/// been dropped since.
pub(super) fn check_history(session: &mut Session, entry: &[u8]) -> Result<()> {
    let (Some(ts), Some(wall)) = (fields::ts(entry), Fields::of(entry).get(b"wall")) else {
        return Ok(());
    };
    if session.client.is_sharded {
        return Ok(());
    }
    let find = doc! { "find": "oplog.rs", "filter": { "ts": { "$gte": ts } }, "limit": 1 };
    let stage =
        doc! { "$changeStream": { "allChangesForCluster": true, "startAtOperationTime": ts } };
    let watch = doc! { "aggregate": 1, "pipeline": [stage], "cursor": { "batchSize": 1 } };
    // The documented roles cannot read the oplog, but may open a change stream.
    for (database, command, ts_key, wall_key) in [
        ("local", find, "ts", "wall"),
        ("admin", watch, "clusterTime", "wallTime"),
    ] {
        let Some(first) = ignore_rejection(fetch_first(session, database, command.into()))? else {
            continue;
        };
        if first.get(ts_key).and_then(|field| field.timestamp()) == Some(ts)
            && first
                .get(wall_key)
                .is_some_and(|field| field.value == wall.value)
        {
            let evidence = format!("its own oplog has the entry at {}", ShowTs(ts));
            return Err(ReplayError::TargetIsSource { evidence });
        }
        break;
    }
    Ok(())
}

/// The first document of the first reply, or an empty one.
fn fetch_first(session: &mut Session, database: &str, command: RawDoc) -> CommandResult<RawDoc> {
    let mut cursor = session.open_cursor(database, command)?;
    let batch = session.fetch_batch(&mut cursor)?;
    Ok(batch
        .and_then(|it| RawDoc::parse(it.iter().next()?))
        .unwrap_or_default())
}
