//! Counting an oplog's operations by second, namespace and kind.

use std::collections::HashMap;
use std::mem;

use bson::Timestamp;

use super::ddl::{Ddl, DdlKind};
use super::entry::TransactionPart;
use super::filter::NamespaceFilter;
use super::namespace::NamespaceRef;
use super::raw_doc::find_field;
use super::subject::{Subject, get_body, get_text, iterate_operations};
use crate::format::fields::{self, Fields};

/// The operations of one kind on one namespace that were committed in one second.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct OperationGroup {
    /// When the first of them took effect. A replay that ends before this applies none of them.
    pub first_ts: Timestamp,
    /// `db.collection`, or `db` for a command on a whole database.
    pub namespace: String,
    /// `insert`, `update`, `delete`, `createView`, `modifyView`, `dropView`, or a command's name.
    pub operation: String,
    /// How many there are.
    pub count: u64,
}

/// Groups the operations of consecutive oplog entries, including those inside `applyOps`.
///
/// A transaction counts at its commit, and an aborted one does not count.
#[derive(Debug, Default)]
pub struct OperationSummarizer {
    filter: NamespaceFilter,
    counts_only_ddl: bool,
    second: u32,
    current: Groups,
    /// By session.
    open_transactions: HashMap<Vec<u8>, Groups>,
}

/// In the order of their first operations.
#[derive(Debug, Default)]
struct Groups {
    groups: Vec<OperationGroup>,
    index_by_key: HashMap<Vec<u8>, usize>,
    /// Saves an allocation for each operation.
    key: Vec<u8>,
}

impl Groups {
    fn add_count(&mut self, name: NamespaceRef<'_>, operation: &[u8], ts: Timestamp, count: u64) {
        self.key.clear();
        self.key.extend_from_slice(name.database);
        if let Some(collection) = name.collection {
            self.key.push(b'.');
            self.key.extend_from_slice(collection);
        }
        let name_len = self.key.len();
        self.key.push(0);
        self.key.extend_from_slice(operation);
        if let Some(&index) = self.index_by_key.get(&self.key) {
            let group = &mut self.groups[index];
            (group.first_ts, group.count) = (group.first_ts.min(ts), group.count + count);
            return;
        }
        self.index_by_key
            .insert(self.key.clone(), self.groups.len());
        self.groups.push(OperationGroup {
            first_ts: ts,
            namespace: String::from_utf8_lossy(&self.key[..name_len]).into(),
            operation: String::from_utf8_lossy(operation).into(),
            count,
        });
    }
}

impl OperationSummarizer {
    /// It counts the operations that `filter` takes, and with `counts_only_ddl` no write of a document.
    pub fn new(filter: NamespaceFilter, counts_only_ddl: bool) -> OperationSummarizer {
        OperationSummarizer {
            filter,
            counts_only_ddl,
            ..OperationSummarizer::default()
        }
    }

    /// Takes the next entry. Returns the groups of the previous second if this entry is in another
    /// one, or `None` if it has no `ts` and so is no oplog entry.
    pub fn push_entry(&mut self, entry: &[u8]) -> Option<Vec<OperationGroup>> {
        let (mut ts, mut completed) = (fields::ts(entry)?, Vec::new());
        if mem::replace(&mut self.second, ts.time) != ts.time {
            completed = mem::take(&mut self.current).groups;
        }
        let part = TransactionPart::parse(entry);
        let groups = match &part {
            Some(part) if !part.is_last => self
                .open_transactions
                .entry(part.session.into())
                .or_default(),
            Some(part) => {
                let earlier = self.open_transactions.remove(part.session);
                // A prepared transaction takes effect before its commit is logged.
                let commit_ts =
                    find_field(entry, "o.commitTimestamp").and_then(|it| it.timestamp());
                ts = commit_ts.unwrap_or(ts);
                let is_committed = part.is_continuation && !part.is_abort;
                for group in earlier.filter(|_| is_committed).unwrap_or_default().groups {
                    let name = NamespaceRef::parse(group.namespace.as_bytes());
                    self.current
                        .add_count(name, group.operation.as_bytes(), ts, group.count);
                }
                &mut self.current
            }
            None => &mut self.current,
        };
        for (operation, subject) in iterate_operations(entry) {
            let ddl = Ddl::parse(operation, &subject);
            if (ddl.is_some() || !self.counts_only_ddl)
                && self.filter.matches_subject(&subject)
                && let Subject::One(name) | Subject::View(name, _) | Subject::Rename(name, _) =
                    subject
                && let Some(label) = get_label(operation, ddl.map(|it| it.kind))
            {
                groups.add_count(name, label, ts, 1);
            }
        }
        Some(completed)
    }

    /// How many transactions have operations that are not counted, because they have not ended.
    pub fn count_open_transactions(&self) -> usize {
        self.open_transactions
            .values()
            .filter(|it| !it.groups.is_empty())
            .count()
    }

    /// Returns the groups of the last second.
    pub fn finish(self) -> Vec<OperationGroup> {
        self.current.groups
    }
}

/// `None` for a no-op.
fn get_label(operation: &[u8], ddl: Option<DdlKind>) -> Option<&[u8]> {
    Some(match (ddl, get_text(operation, b"op")?) {
        (Some(DdlKind::CreateView), _) => b"createView",
        (Some(DdlKind::ModifyView), _) => b"modifyView",
        (Some(DdlKind::DropView), _) => b"dropView",
        (_, b"i") => b"insert",
        (_, b"u") => b"update",
        (_, b"d") => b"delete",
        (_, b"c") => Fields::of(get_body(operation)).next()?.key,
        _ => return None,
    })
}
