//! Following the synced entries of the spool, and recording in the index how far they can be restored.

use std::collections::HashMap;
use std::time::Duration;

use super::directory::BackupDirectory;
use super::progress::BackupProgress;
use crate::backup::error::Result;
use crate::backup::index::{Break, OplogRecord};
use crate::backup::monitor::Monitor;
use crate::concurrency::Deadline;
use crate::oplog::ddl::{DdlKind, iterate_ddl};
use crate::oplog::namespace::SourceNamespace;
use crate::oplog::{CutTransactions, NamespaceFilter, is_command};
use crate::{Record, Spool, capture};

const POLL_INTERVAL: Duration = Duration::from_millis(20);
/// The index is stored at most this often.
const STORE_INTERVAL: Duration = Duration::from_millis(500);
const MAX_BATCH_BYTES: usize = 1 << 20;

struct Scanner {
    filter: NamespaceFilter,
    transactions: CutTransactions,
    /// When each collection outside the filter was created, if this run has seen that.
    creation_times: HashMap<SourceNamespace, bson::Timestamp>,
    /// Its breaks are those that the index does not have yet.
    oplog: OplogRecord,
}

/// Runs until a stop, and also publishes the progress of `capture`.
pub(super) fn scan_oplog(
    spool: &Spool,
    directory: &BackupDirectory,
    capture: &capture::Monitor,
    monitor: &Monitor<BackupProgress>,
) -> Result<()> {
    let mut index = directory.get_index();
    let mut scanner = Scanner {
        filter: index.build_filter(),
        transactions: CutTransactions::default(),
        creation_times: HashMap::new(),
        oplog: OplogRecord {
            breaks: Vec::new(),
            ..index.get_current_oplog().clone()
        },
    };
    let reader = spool.reader(scanner.oplog.last_seq + 1)?;
    let mut reader = reader.synced_only().max_batch_bytes(MAX_BATCH_BYTES);
    let mut next_store = Deadline::after(Duration::ZERO);
    while !monitor.cancellation.is_cancelled() {
        monitor.update(|progress| progress.capture = capture.progress());
        for record in &reader.read_batch_timeout(usize::MAX, POLL_INTERVAL)? {
            scanner.observe_entry(record);
        }
        if next_store.has_passed() {
            let outage = scanner.store_position(directory).err();
            monitor.update(|progress| progress.disk_outage = outage.map(|it| it.to_string()));
            spool.sync()?;
            next_store = Deadline::after(STORE_INTERVAL);
        }
    }
    // What has been captured stays restorable after a stop or a gap.
    spool.sync()?;
    while let batch = reader.read_batch(usize::MAX)?
        && !batch.is_empty()
    {
        batch
            .iter()
            .for_each(|record| scanner.observe_entry(record));
    }
    scanner.store_position(directory)
}

impl Scanner {
    fn observe_entry(&mut self, record: Record<'_>) {
        let Some(ts) = record.ts() else {
            return;
        };
        if is_command(record.bytes()) {
            self.transactions.observe(record.bytes());
            self.observe_ddl(record.bytes(), ts);
        }
        if !self.transactions.has_open() {
            (self.oplog.last_seq, self.oplog.last_ts) = (record.seq(), Some(ts));
        }
    }

    fn observe_ddl(&mut self, entry: &[u8], ts: bson::Timestamp) {
        for ddl in iterate_ddl(entry) {
            let name = SourceNamespace::from(ddl.namespace);
            let is_selected = self.filter.selects(&name);
            match (ddl.kind, ddl.new_namespace.map(SourceNamespace::from)) {
                (DdlKind::Create, _) if !is_selected && !ddl.namespace.is_internal() => {
                    self.creation_times.insert(name, ts);
                }
                (DdlKind::Drop, _) => _ = self.creation_times.remove(&name),
                (DdlKind::Rename, Some(new_name)) => {
                    let created_at = self.creation_times.remove(&name);
                    self.creation_times.remove(&new_name);
                    if !is_selected && self.filter.selects(&new_name) {
                        self.oplog.breaks.push(Break { ts, created_at });
                    }
                }
                _ => {}
            }
        }
    }

    fn store_position(&mut self, directory: &BackupDirectory) -> Result<()> {
        directory.update_index(|index| {
            let stored = index.get_current_oplog();
            (stored.last_seq, stored.last_ts) = (self.oplog.last_seq, self.oplog.last_ts);
            stored.breaks.extend(&self.oplog.breaks);
        })?;
        self.oplog.breaks.clear();
        Ok(())
    }
}
