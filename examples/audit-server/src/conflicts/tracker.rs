//! What the sink has delivered since the last summary, and which of its messages no summary covers.
//!
//! The sink misses a message whose acknowledgement is lost, a kill loses the current summary, and a
//! summary can fill up. Each leaves a *gap* of stream sequences, which the monitor reads back.

use std::collections::HashMap;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard};
use std::{fs, mem};

use oplog_spool::ingest::StoredEvent;

use super::span::{Span, SpanTable};

const FILE_NAME: &str = "conflicts.json";

/// For each shard's subject, the stream sequence up to which its messages are in a checked summary.
pub type Watermarks = HashMap<String, u64>;

pub struct Tracker {
    path: PathBuf,
    state: Mutex<State>,
    /// What the file holds. It is locked while that is written.
    saved_watermarks: Mutex<Watermarks>,
}

#[derive(Default)]
struct State {
    table: SpanTable,
    shards: HashMap<String, ShardProgress>,
}

struct ShardProgress {
    last_sequence: u64,
    gap: Range<u64>,
}

impl ShardProgress {
    /// Moves to `last_sequence` without having recorded the messages up to it.
    fn skip_to(&mut self, last_sequence: u64) {
        if last_sequence > self.last_sequence {
            let start = if self.gap.is_empty() {
                self.last_sequence + 1
            } else {
                self.gap.start
            };
            self.gap = start..last_sequence + 1;
        }
        self.gap.end = self.gap.end.min(last_sequence + 1);
        self.last_sequence = last_sequence;
    }
}

impl Tracker {
    /// The file is never synced, so it may be damaged. It then counts as absent.
    pub fn load(directory: &Path) -> Tracker {
        let path = directory.join(FILE_NAME);
        let saved_watermarks = serde_json::from_slice(&fs::read(&path).unwrap_or_default());
        Tracker {
            path,
            state: Mutex::default(),
            saved_watermarks: Mutex::new(saved_watermarks.unwrap_or_default()),
        }
    }

    /// For a run without detection, whose messages a later run must not read back.
    pub fn discard_watermarks(directory: &Path) {
        let _ = fs::remove_file(directory.join(FILE_NAME));
    }

    fn lock_saved(&self) -> MutexGuard<'_, Watermarks> {
        self.saved_watermarks
            .lock()
            .expect("nothing panics under this lock")
    }

    fn lock_state(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("nothing panics under this lock")
    }

    /// Takes the sequence of a shard's last message, as the stream reports it. The first call for a shard
    /// writes the file, so that a kill at any later time finds a watermark.
    pub fn observe_last_sequence(&self, subject: &str, last_sequence: u64) {
        let saved_watermark = self.lock_saved().get(subject).copied();
        let watermark = saved_watermark.unwrap_or(last_sequence);
        let initial = ShardProgress {
            last_sequence: watermark,
            gap: 0..0,
        };
        if saved_watermark.is_none() {
            self.save_watermarks([(subject.into(), watermark)].into());
        }
        self.lock_state()
            .shards
            .entry(subject.into())
            .or_insert(initial)
            .skip_to(last_sequence);
    }

    /// Takes events that the stream has stored consecutively, up to `last_sequence`.
    pub fn record_delivery(&self, subject: &str, events: &[StoredEvent<'_>], last_sequence: u64) {
        let State { table, shards, .. } = &mut *self.lock_state();
        let Some(progress) = shards.get_mut(subject) else {
            return;
        };
        if table.is_full() {
            return progress.skip_to(last_sequence);
        }
        progress.last_sequence = last_sequence;
        let mut sequence = (last_sequence + 1).saturating_sub(events.len() as u64);
        for run in events.chunk_by(|a, b| a.tenant_id == b.tenant_id && a.time <= b.time) {
            let span = Span {
                first_time: run[0].time.timestamp_millis(),
                last_time: run[run.len() - 1].time.timestamp_millis(),
                first_sequence: sequence,
                last_sequence: sequence + run.len() as u64 - 1,
            };
            table.insert(run[0].tenant_id, span);
            sequence += run.len() as u64;
        }
    }

    pub(super) fn has_unchecked_messages(&self) -> bool {
        !self.lock_state().table.spans.is_empty() || self.find_gap().is_some()
    }

    /// A shard's subject and its gap, if there is one.
    pub(super) fn find_gap(&self) -> Option<(String, Range<u64>)> {
        let state = self.lock_state();
        let (subject, progress) = state
            .shards
            .iter()
            .find(|(_, progress)| !progress.gap.is_empty())?;
        Some((subject.clone(), progress.gap.clone()))
    }

    /// Call it once a gap has been read back up to `next_sequence`.
    pub(super) fn shrink_gap(&self, subject: &str, next_sequence: u64) {
        if let Some(progress) = self.lock_state().shards.get_mut(subject) {
            progress.gap.start = next_sequence;
        }
    }

    /// Starts a new summary. Returns the last one, and the watermarks to save once that is checked.
    pub(super) fn take_summary(&self) -> (SpanTable, Watermarks) {
        let mut state = self.lock_state();
        let mut watermarks = Watermarks::new();
        for (subject, ShardProgress { last_sequence, gap }) in &state.shards {
            watermarks.insert(
                subject.clone(),
                if gap.is_empty() {
                    *last_sequence
                } else {
                    gap.start - 1
                },
            );
        }
        (mem::take(&mut state.table), watermarks)
    }

    /// After a failure, as on a full disk, the next run only reads more messages back.
    pub(super) fn save_watermarks(&self, changed: Watermarks) {
        let mut saved = self.lock_saved();
        let watermarks = saved.clone().into_iter().chain(changed).collect();
        if *saved == watermarks {
            return;
        }
        let json = serde_json::to_vec(&watermarks).expect("its keys are strings");
        let temporary_path = self.path.with_added_extension("tmp");
        if fs::write(&temporary_path, json)
            .and_then(|()| fs::rename(&temporary_path, &self.path))
            .is_ok()
        {
            *saved = watermarks;
        }
    }
}

#[cfg(test)]
mod tests {
    use oplog_spool::bson::DateTime;

    use super::*;

    #[test]
    fn million_tenants_overflow_into_a_gap_that_a_restart_keeps() {
        let directory = tempfile::tempdir().unwrap();
        let tracker = Tracker::load(directory.path());
        tracker.observe_last_sequence("shard", 0);
        for seq in 1..=1_000_000 {
            let tenant_id = &format!("tenant {seq}");
            let event = StoredEvent {
                seq,
                batch_id: seq,
                time: DateTime::MIN,
                tenant_id,
                body: &[],
                idempotency_key: None,
            };
            tracker.record_delivery("shard", &[event], seq);
        }
        let (table, watermarks) = tracker.take_summary();
        let recorded_count = table.spans.len() as u64;
        assert!((100_000..200_000).contains(&recorded_count));
        let expected = Some(("shard".into(), recorded_count + 1..1_000_001));
        assert_eq!(tracker.find_gap(), expected);

        let after_kill = Tracker::load(directory.path());
        after_kill.observe_last_sequence("shard", 1_000_000);
        assert_eq!(after_kill.find_gap(), Some(("shard".into(), 1..1_000_001)));

        tracker.save_watermarks(watermarks);
        let tracker = Tracker::load(directory.path());
        tracker.observe_last_sequence("shard", 1_000_000);
        assert_eq!(tracker.find_gap(), expected);
    }
}
