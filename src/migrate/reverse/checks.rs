//! Checking that the old deployment is still as the cutover left it.

use std::collections::{BTreeMap, HashSet};

use bson::{Timestamp, doc};

use super::reversal::Reversal;
use crate::compare::expiry::find_unexpired_copies;
use crate::migrate::error::{MigrateError, Result};
use crate::migrate::late_writes::{LateWrites, OPLOG_TRUNCATED};
use crate::migrate::privileges::{find_sharding_privilege_problem, has_cluster_action};
use crate::migrate::verify::changes::{Change, visit_entry};
use crate::migrate::write_block::{WRITE_BLOCK_COMMAND, is_blocked};
use crate::mongo::error::{CommandError, Side};
use crate::mongo::probes::Version;
use crate::mongo::session::Session;
use crate::oplog::namespace::TargetNamespace;
use crate::source::deployment::Source;
use crate::source::oplog::Oplog;

/// Each time that so many bytes of `_id`s are buffered, the new deployment's oplog is read once.
const MAX_UNEXPIRED_ID_BYTES: usize = 16 << 20;

/// Checks both sides of a reversal that has yet to write to `old`.
pub(in crate::migrate) fn check_reversal(
    reversal: &Reversal,
    (new, new_oplog): (&mut Session, &Source),
    old: &mut Session,
) -> Result<()> {
    reversal.manifest.check_identity_as(Side::Source, old)?;
    reversal.manifest.check_identity_as(Side::Target, new)?;
    if old.client.is_sharded
        && let Some(problem) = find_sharding_privilege_problem(old, &reversal.mapper.filter)?
    {
        return Err(MigrateError::Unauthorized {
            problems: vec![problem],
        });
    }
    let mut oldest = new_oplog.query_oplogs(Oplog::find_oldest)?.into_iter();
    if oldest.any(|it| it.is_truncated && it.ts > reversal.get_start_ts()) {
        return Err(Side::Source.permanent_error(OPLOG_TRUNCATED).into());
    }
    let old_oplog = reversal.open_old_oplog(old)?;
    check_write_block(reversal, old, &old_oplog)?;

    let (mut unexpired_deletes, mut deletes) = (UnexpiredDeletes::default(), Vec::new());
    let mapper = &reversal.mapper;
    let mut writes = LateWrites::scan(&old_oplog, &mapper.filter, reversal.cutover_ts, |batch| {
        let unexpired = find_unexpired_copies(old, new, mapper, batch.name, batch.ids)?;
        let (Some(unexpired), Some(name)) = (unexpired, mapper.map_namespace(batch.name)) else {
            return Ok(false);
        };
        for key in unexpired {
            unexpired_deletes.byte_count += key.as_bytes().len();
            let (_, keys) = unexpired_deletes
                .by_name
                .entry(name.clone())
                .or_insert((batch.first_ts, HashSet::new()));
            keys.insert(key.into_buf().into_bytes());
        }
        if unexpired_deletes.byte_count >= MAX_UNEXPIRED_ID_BYTES {
            deletes.extend(unexpired_deletes.take_unexplained(new_oplog, reversal.get_start_ts())?);
        }
        Ok(deletes.is_empty())
    })?;
    deletes.extend(unexpired_deletes.take_unexplained(new_oplog, reversal.get_start_ts())?);
    for (name, ts) in deletes {
        writes.add_writes(mapper.unmap_namespace(&name).expect("it was mapped"), ts, 1);
    }
    writes.check_none(reversal.cutover_ts)?;
    writes.check_complete(Side::Target)
}

impl Reversal {
    pub(super) fn open_old_oplog(&self, old: &Session) -> Result<Source> {
        let oplog = Source::new(old.client.clone(), self.shard_credentials.as_deref());
        let oplog = oplog.map_err(|error| Side::Target.wrap_error(error))?;
        // An oplog's errors name the source, which is the other side here.
        let probe = |it: &Oplog| {
            it.start_session()?
                .find_all("local", doc! { "find": "oplog.rs", "limit": 1 })
        };
        oplog.query_oplogs(probe).map_err(|error| CommandError {
            side: Side::Target,
            code: None,
            ..error
                .with_context("its oplog cannot be read, for which its user needs the role backup")
        })?;
        Ok(oplog)
    }
}

/// The reversal lifts the block that the cutover has set, and no other.
fn check_write_block(reversal: &Reversal, old: &mut Session, old_oplog: &Source) -> Result<()> {
    let is_liftable =
        reversal.write_block.is_owned() && has_cluster_action(old, WRITE_BLOCK_COMMAND)?;
    if is_liftable || old.get_feature_version()? < Version::V6_0 || !is_blocked(old_oplog)? {
        return Ok(());
    }
    let problem = format!(
        "the old source blocks writes, and either another client has set that or its user may not \
         lift it: run db.adminCommand({{{WRITE_BLOCK_COMMAND}: 1, global: false}}) on it"
    );
    Err(MigrateError::Refused {
        problems: vec![problem],
    })
}

/// Documents that the old deployment has deleted, and whose copies on the new one have not expired by
/// the old one's TTL. That TTL explains such a delete only if the new deployment has changed the
/// document since the cutover.
#[derive(Default)]
struct UnexpiredDeletes {
    /// The time of the first delete, and each `{_id}`.
    by_name: BTreeMap<TargetNamespace, (Timestamp, HashSet<Vec<u8>>)>,
    byte_count: usize,
}

impl UnexpiredDeletes {
    /// Returns the collections from which a user has deleted, and clears the buffer.
    fn take_unexplained(
        &mut self,
        new_oplog: &Source,
        start: Timestamp,
    ) -> Result<Vec<(TargetNamespace, Timestamp)>> {
        let mut by_name = std::mem::take(self).by_name;
        if by_name.is_empty() {
            return Ok(Vec::new());
        }
        for mut session in new_oplog.query_oplogs(Oplog::start_session)? {
            let find = doc! { "find": "oplog.rs", "filter": { "ts": { "$gte": start } } };
            session.visit_documents("local", find, |entry| {
                visit_entry(entry, |name, change| {
                    let name = TargetNamespace::from(name);
                    match (change, by_name.get_mut(&name)) {
                        (Change::Document(id), Some((_, keys))) => {
                            _ = keys.remove(id.to_document().as_bytes())
                        }
                        (Change::Document(_) | Change::Definition, _) => {}
                        (Change::Collection, _) => {
                            by_name.retain(|other, _| other.to_logical() != name.to_logical())
                        }
                    }
                });
                true
            })?;
        }
        by_name.retain(|_, (_, keys)| !keys.is_empty());
        Ok(by_name
            .into_iter()
            .map(|(name, (ts, _))| (name, ts))
            .collect())
    }
}
