//! Checking a spool's entries against the target before anything is written.

use std::collections::BTreeSet;

use bson::Timestamp;

use super::inventory::{Inventory, check_history};
use super::options::ReplayOptions;
use super::target::Target;
use crate::format::timestamp::ShowTs;
use crate::inspect::{Selection, Snapshot};
use crate::log::batch::Record;
use crate::oplog::NamespaceFilter;
use crate::oplog::assembler::{PendingTransaction, TransactionAssembler};
use crate::oplog::ddl::DdlKind;
use crate::oplog::decoder::Decoder;
use crate::oplog::entry::TransactionPart;
use crate::oplog::event::{EventKind, SourceEvent};
use crate::oplog::mapping::NamespaceMapper;
use crate::oplog::namespace::{SourceNamespace, TargetNamespace};
use crate::oplog::position::EntryId;
use crate::oplog::raw_doc::find_field;
use crate::oplog::subject::{Subject, iterate_operations};
use crate::target::error::{ReplayError, Result};

impl ReplayOptions {
    /// Reads the entries that `selection` chooses, and checks them against `target`. It writes
    /// nothing. The options that it returns also disarm, at the start of the replay, the TTLs of the
    /// collections that those entries or the spool's later ones change.
    ///
    /// The check ends at a record that cannot be read, which the replay itself then reports.
    ///
    /// # Errors
    ///
    /// [`ReplayError::TargetIsSource`], [`ReplayError::UnmatchedFilter`], [`ReplayError::UnmatchedRename`],
    /// [`ReplayError::MissingCollection`] or [`ReplayError::SplitTransaction`].
    pub fn check_spool(
        mut self,
        target: &mut Target,
        spool: &mut Snapshot,
        selection: &Selection,
    ) -> Result<ReplayOptions> {
        let inventory = target.get_inventory()?;
        let position = target.position(&spool.summary().id.to_string())?;
        // The entries that matched may have been applied and consumed since the first run.
        if self.restart || position.is_none_or(|position| position.applied.is_none()) {
            check_names(&self.mapper, &inventory, spool)?;
        }
        let (mut survey, mut decoder) = (Survey::default(), Decoder::default());
        survey.mapper = self.mapper.clone();
        let may_be_source = self.may_target_be_source();
        let is_readable = scan_records(spool, selection.start_in(spool.summary()), |record| {
            let Some(ts) = record.ts().filter(|&ts| Some(ts) >= selection.from_ts) else {
                return Ok(true);
            };
            let entry = EntryId {
                ts,
                seq: Some(record.seq()),
            };
            // The replay reports an invalid entry, after it has applied the earlier ones.
            if let Ok(events) = decoder.decode_entry(record.bytes(), entry) {
                if may_be_source {
                    events
                        .iter()
                        .try_for_each(|it| inventory.check_uuid(it.source_uuid))?;
                }
                survey.visit_entry(record.bytes(), entry, events, selection, &inventory)?;
            }
            Ok(true)
        })?;

        // A new capture of an idle source has only no-ops.
        let seq = survey.last_write_seq.unwrap_or(spool.summary().write_seq);
        if may_be_source
            && let Ok(batch) = spool.read(seq..seq + 1)
            && let Some(record) = batch.first()
        {
            check_history(&mut target.session, record.bytes())?;
        }
        if is_readable {
            survey.check_end(self.copy_ended, selection)?;
        }
        // Under a delay, a TTL could delete what an entry that is not due yet renews.
        let is_delayed = |name| {
            !self.delay.is_zero() && self.mapper.selects_target(name) && !name.is_server_owned()
        };
        let changed = inventory
            .names
            .iter()
            .filter(|it| survey.changed.contains(it) || is_delayed(it));
        self.changed_collections = changed.cloned().collect();
        Ok(self)
    }
}

/// Visits the records from `seq` on, until `visit` returns `false`. Returns `false` if a record
/// cannot be read.
fn scan_records(
    spool: &mut Snapshot,
    mut seq: u64,
    mut visit: impl FnMut(Record<'_>) -> Result<bool>,
) -> Result<bool> {
    while seq <= spool.summary().write_seq {
        let Some(batch) = spool.read(seq..u64::MAX).ok().filter(|it| !it.is_empty()) else {
            return Ok(false);
        };
        for record in &batch {
            if !visit(record)? {
                return Ok(true);
            }
        }
        seq = batch.seqs().end;
    }
    Ok(true)
}

/// Rejects an included or renamed name that neither the target nor the spool has.
fn check_names(
    mapper: &NamespaceMapper,
    inventory: &Inventory,
    spool: &mut Snapshot,
) -> Result<()> {
    if let Some(reason) = mapper.find_unselected_rule() {
        return Err(ReplayError::UnmatchedRename { reason });
    }
    // Excluding a name does not make it unmatched.
    let unfiltered = NamespaceMapper {
        filter: NamespaceFilter::new(),
        renames: mapper.renames.clone(),
    };
    let existing = Vec::from_iter(
        inventory
            .names
            .iter()
            .filter_map(|it| unfiltered.unmap_namespace(it)),
    );
    let mut unmatched = mapper.filter.find_unmatched(existing.iter());
    unmatched.extend(
        mapper
            .build_renamed_filter()
            .find_unmatched(existing.iter()),
    );
    if unmatched.is_empty() {
        return Ok(());
    }
    let is_readable = scan_records(spool, spool.summary().oldest_seq, |record| {
        for (_, subject) in iterate_operations(record.bytes()) {
            // A command on the whole database would match any misspelled collection.
            if !matches!(subject, Subject::One(namespace) if namespace.collection.is_none()) {
                unmatched.retain(|(_, single)| !single.matches_subject(&subject));
            }
        }
        Ok(!unmatched.is_empty())
    })?;
    match unmatched.into_iter().next() {
        Some((name, _)) if is_readable && mapper.renames.iter_rules().any(|it| it.0 == name) => {
            let reason =
                format!("{name:?} is renamed, but matches nothing in the spool or on the target");
            Err(ReplayError::UnmatchedRename { reason })
        }
        Some((name, _)) if is_readable => Err(ReplayError::UnmatchedFilter { name }),
        _ => Ok(()),
    }
}

/// What the selected entries do.
#[derive(Default)]
struct Survey {
    mapper: NamespaceMapper,
    /// The transactions that are open within the range.
    assembler: TransactionAssembler,
    last_ts: Option<Timestamp>,
    /// The last entry that writes to a user database, or else the first DDL on one.
    last_write_seq: Option<u64>,
    changed: BTreeSet<TargetNamespace>,
    /// The collections that were changed, and that neither the target nor an earlier entry has.
    missing: BTreeSet<TargetNamespace>,
    /// From then on, only `changed` and `last_write_seq` are updated.
    is_past_range: bool,
}

impl Survey {
    fn visit_entry(
        &mut self,
        bytes: &[u8],
        entry: EntryId,
        events: &mut Vec<SourceEvent>,
        selection: &Selection,
        inventory: &Inventory,
    ) -> Result<()> {
        let is_past_seq = selection.to_seq.is_some() && entry.seq > selection.to_seq;
        let passed_end = selection.to_ts.filter(|&end| entry.ts > end);
        self.is_past_range |= is_past_seq || passed_end.is_some();
        for event in events.iter() {
            self.visit_event(event, inventory);
        }
        let part = TransactionPart::parse(bytes);
        if is_past_seq {
            self.assembler = TransactionAssembler::default();
        } else if let Some(end) = passed_end {
            // A prepared transaction takes effect at its `commitTimestamp`. Each shard logs the
            // commit later than that, and at a different time.
            let open = part.and_then(|part| self.assembler.remove(part.session));
            if let Some(open) = open.filter(|open| self.is_undecided(open))
                && let Some(field) = find_field(bytes, "o.commitTimestamp")
                && let Some(committed_at) = field.timestamp().filter(|&ts| ts <= end)
            {
                let reason = format!(
                    "it committed at {}, and its commit entry is {entry}. End the range before the \
                     first of these times, or after every shard's commit entry",
                    ShowTs(committed_at)
                );
                return Err(ReplayError::SplitTransaction {
                    first: open.first,
                    reason,
                });
            }
        } else {
            self.last_ts = Some(entry.ts);
            _ = part.map(|part| self.assembler.assemble_entry(entry, &part, events));
        }
        Ok(())
    }

    fn visit_event(&mut self, event: &SourceEvent, inventory: &Inventory) {
        let is_view = matches!(event.kind, EventKind::Ddl(kind) if kind.is_view_write());
        if is_view || event.namespace.as_ref().is_internal() {
            return;
        }
        if !event.is_ddl() || self.last_write_seq.is_none() {
            self.last_write_seq = event.entry.seq;
        }
        if event.kind == EventKind::Ddl(DdlKind::DropDatabase) && !self.is_past_range {
            let is_dropped = |it: SourceNamespace| it.database() == event.namespace.database();
            self.missing
                .retain(|it| !self.mapper.unmap_namespace(it).is_some_and(is_dropped));
        }
        let Some(name) = self.mapper.map_namespace(&event.namespace) else {
            return;
        };
        let new_name = event
            .new_namespace
            .as_ref()
            .and_then(|to| self.mapper.map_namespace(to));
        let is_first_change = self.changed.insert(name.clone());
        self.changed.extend(new_name.clone());
        if self.is_past_range {
            return;
        }
        match event.kind {
            EventKind::Ddl(DdlKind::Create | DdlKind::Drop | DdlKind::Rename) => {
                self.missing.remove(&name);
                self.missing.remove(new_name.as_ref().unwrap_or(&name));
            }
            EventKind::Ddl(DdlKind::Relocate) => {}
            _ if is_first_change && !name.is_database() && !inventory.names.contains(&name) => {
                self.missing.insert(name);
            }
            _ => {}
        }
    }

    /// Whether `open` is prepared, and changes anything that the replay selects.
    fn is_undecided(&self, open: &PendingTransaction) -> bool {
        let mut events = open.events.iter();
        open.is_prepared && events.any(|event| self.mapper.selects_event(event) != Ok(false))
    }

    fn check_end(&self, copy_ended: Option<Timestamp>, selection: &Selection) -> Result<()> {
        // Until the end of the copy, a later entry may still drop a missing collection.
        if let Some(name) = self.missing.first()
            && copy_ended.is_some()
            && self.last_ts >= copy_ended
        {
            return Err(ReplayError::missing_collection(name));
        }
        match self.assembler.iter().find(|open| self.is_undecided(open)) {
            Some(open) if selection.to_ts.is_some() && !selection.follow => {
                let reason =
                    "the spool does not have its commit or abort. Capture more of the oplog".into();
                Err(ReplayError::SplitTransaction {
                    first: open.first,
                    reason,
                })
            }
            _ => Ok(()),
        }
    }
}
