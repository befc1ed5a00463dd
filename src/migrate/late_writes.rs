//! Finding the writes that the source has taken since a migration was finished.

use std::collections::BTreeMap;

use bson::Timestamp;

use super::error::{MigrateError, Result};
use crate::compare::changes::{Change, scan_oplog};
use crate::compare::expiry::find_unexpired_copies;
use crate::mongo::error::Side;
use crate::mongo::session::Session;
use crate::oplog::NamespaceFilter;
use crate::oplog::document_id::DocumentId;
use crate::oplog::mapping::NamespaceMapper;
use crate::oplog::namespace::SourceNamespace;
use crate::oplog::raw_doc::RawDoc;
use crate::source::deployment::Source;
use crate::source::oplog::Oplog;

/// The scan ends after this many, since a source that is still in use can have any number.
const MAX_WRITES_READ: usize = 200_000;
const MAX_BUFFERED_ID_BYTES: usize = 1 << 20;
pub(super) const OPLOG_TRUNCATED: &str = "its oplog no longer reaches back to the cutover";

/// One collection's deletes that a TTL could have made.
pub(super) struct DeleteBatch<'a> {
    pub name: &'a SourceNamespace,
    pub first_ts: Timestamp,
    pub ids: &'a [DocumentId<'a>],
}

/// The time of the first write to each collection.
#[derive(Default)]
pub(super) struct LateWrites {
    first_ts_by_name: BTreeMap<SourceNamespace, Timestamp>,
    count: usize,
    /// Whether any of them is more than a change of options or indexes.
    pub has_data_change: bool,
    /// Whether the oplog no longer has all the entries.
    is_truncated: bool,
}

impl LateWrites {
    /// Reads the changes after `start`, with bounded memory. `are_expiries` decides whether a batch
    /// of deletes is a TTL's, and every other change is a write.
    pub fn scan(
        oplog: &Source,
        filter: &NamespaceFilter,
        start: Timestamp,
        mut are_expiries: impl FnMut(DeleteBatch<'_>) -> Result<bool>,
    ) -> Result<LateWrites> {
        let mut writes = LateWrites::default();
        for mut session in oplog.query_oplogs(Oplog::start_session)? {
            let (mut deletes, mut buffered_bytes, mut result) = (BTreeMap::new(), 0, Ok(()));
            let visit = |ts: Timestamp, change: &Change<'_>| {
                match (
                    change.namespace.map(SourceNamespace::from),
                    change.deleted_id,
                ) {
                    (Some(name), Some(id)) if change.may_be_expiry() => {
                        let key = id.to_document();
                        buffered_bytes += key.as_bytes().len();
                        deletes.entry(name).or_insert((ts, Vec::new())).1.push(key);
                    }
                    (Some(name), _) => {
                        writes.has_data_change |= !change.is_definition_change;
                        writes.add_writes(name, ts, 1);
                    }
                    (None, _) => {}
                }
                if buffered_bytes >= MAX_BUFFERED_ID_BYTES {
                    (result, buffered_bytes) =
                        (writes.add_deletes(&mut deletes, &mut are_expiries), 0);
                }
                result.is_ok() && writes.count < MAX_WRITES_READ
            };
            let is_complete = scan_oplog(&mut session, filter, start, visit)?;
            writes.is_truncated |= !is_complete;
            result?;
            writes.add_deletes(&mut deletes, &mut are_expiries)?;
        }
        Ok(writes)
    }

    pub fn add_writes(&mut self, name: SourceNamespace, ts: Timestamp, count: usize) {
        let first_ts = self.first_ts_by_name.entry(name).or_insert(ts);
        (*first_ts, self.count) = (ts.min(*first_ts), self.count + count);
    }

    /// Leaves `deletes` empty.
    fn add_deletes(
        &mut self,
        deletes: &mut BTreeMap<SourceNamespace, (Timestamp, Vec<RawDoc>)>,
        are_expiries: &mut impl FnMut(DeleteBatch<'_>) -> Result<bool>,
    ) -> Result<()> {
        while let Some((name, (first_ts, keys))) = deletes.pop_first() {
            let ids = &Vec::from_iter(keys.iter().filter_map(|it| DocumentId::find(it.as_bytes())));
            if !are_expiries(DeleteBatch {
                name: &name,
                first_ts,
                ids,
            })? {
                self.has_data_change = true;
                self.add_writes(name, first_ts, ids.len());
            }
        }
        Ok(())
    }

    /// Fails if the scan may have missed a change.
    pub fn check_complete(&self, side: Side) -> Result<()> {
        Ok((!self.is_truncated).ok_or_else(|| side.permanent_error(OPLOG_TRUNCATED))?)
    }

    /// Fails with [`MigrateError::WritesAfterCutover`] if there is any.
    pub fn check_none(&self, cutover_ts: Timestamp) -> Result<()> {
        let Some(&first_write_ts) = self.first_ts_by_name.values().min() else {
            return Ok(());
        };
        let names = self
            .first_ts_by_name
            .keys()
            .map(|it| it.as_str().to_owned());
        Err(MigrateError::WritesAfterCutover {
            cutover_ts,
            first_write_ts,
            names: names.collect(),
        })
    }
}

/// Fails with [`MigrateError::WritesAfterCutover`] if the source has done more after `cutover_ts`
/// than its TTLs could have. Any other error means that this is unknown.
pub(super) fn check_no_late_writes(
    (source, oplog): (&mut Session, &Source),
    mut target: Result<Session>,
    mapper: &NamespaceMapper,
    cutover_ts: Timestamp,
) -> Result<()> {
    let mut has_unchecked_deletes = false;
    let writes = LateWrites::scan(oplog, &mapper.filter, cutover_ts, |batch| {
        let Ok(target) = &mut target else {
            has_unchecked_deletes = true;
            return Ok(true);
        };
        let unexpired = find_unexpired_copies(source, target, mapper, batch.name, batch.ids)?;
        Ok(unexpired.is_some_and(|it| it.is_empty()))
    })?;
    writes.check_none(cutover_ts)?;
    match target {
        Err(error) if has_unchecked_deletes => Err(error),
        _ => writes.check_complete(Side::Source),
    }
}
