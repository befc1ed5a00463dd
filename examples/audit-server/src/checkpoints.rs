//! A subject's checkpoints: the stream sequences at which its events were stored.
//!
//! A subject with no messages does not show whether the stream's limits removed them or NATS lost
//! them. Limits remove the oldest messages first, so a checkpoint below the stream's first sequence
//! proves a removal. Every event after the last such checkpoint counts as lost.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;

/// One sector, so that an overwrite is not torn and needs no free space.
const FILE_BYTES: usize = 512;
const CHECKPOINT_BYTES: usize = 16;
const MAX_CHECKPOINTS: usize = FILE_BYTES / CHECKPOINT_BYTES;
/// Fills the unused part of the file.
const PADDING: u8 = 0xff;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Checkpoint {
    pub event_seq: u64,
    /// 0 once the message is known to be removed, which stays true if the stream is recreated.
    pub stream_sequence: u64,
}

/// Ordered by `event_seq`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Checkpoints(Vec<Checkpoint>);

impl Checkpoints {
    /// Empty if `path` does not exist.
    pub fn load(path: &Path) -> io::Result<Checkpoints> {
        let bytes = match fs::read(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Vec::new(),
            result => result?,
        };
        let (fields, _) = bytes.as_chunks();
        let (records, _) = fields.as_chunks();
        let mut checkpoints = Checkpoints::default();
        for &[event_seq, stream_sequence] in records {
            if event_seq != [PADDING; 8] {
                checkpoints.insert(Checkpoint {
                    event_seq: u64::from_le_bytes(event_seq),
                    stream_sequence: u64::from_le_bytes(stream_sequence),
                });
            }
        }
        Ok(checkpoints)
    }

    /// A stale file only makes more events count as lost, unless it names sequences that NATS has lost and
    /// will reuse. So it syncs only a new file, and one that `is_rewound`.
    pub fn save(&self, path: &Path, is_rewound: bool) -> io::Result<()> {
        let mut bytes = Vec::with_capacity(FILE_BYTES);
        for checkpoint in &self.0 {
            bytes.extend(checkpoint.event_seq.to_le_bytes());
            bytes.extend(checkpoint.stream_sequence.to_le_bytes());
        }
        bytes.resize(FILE_BYTES, PADDING);
        match File::options().write(true).open(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                let temporary_path = path.with_added_extension("tmp");
                let mut file = File::create(&temporary_path)?;
                file.write_all(&bytes)?;
                file.sync_all()?;
                fs::rename(temporary_path, path)?;
                File::open(path.with_file_name("."))?.sync_all()
            }
            file => {
                let file = file?;
                file.write_all_at(&bytes, 0)?;
                if is_rewound { file.sync_data() } else { Ok(()) }
            }
        }
    }

    pub fn get_last_seq(&self) -> Option<u64> {
        Some(self.0.last()?.event_seq)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Makes `checkpoint` the newest, and drops those of later events.
    pub fn insert(&mut self, checkpoint: Checkpoint) {
        let list = &mut self.0;
        list.retain(|other| other.event_seq < checkpoint.event_seq);
        // Of events that share a sequence, the last says all that the others do.
        list.pop_if(|other| other.stream_sequence == checkpoint.stream_sequence);
        list.push(checkpoint);
        if list.len() > MAX_CHECKPOINTS {
            // A loss affects the newest events, so the gaps may grow in proportion to their age.
            let compute_relative_gap = |index: usize| {
                let (before, after) = (list[index - 1].event_seq, list[index + 1].event_seq);
                (after - before) as f64 / (checkpoint.event_seq - before) as f64
            };
            let index = (1..MAX_CHECKPOINTS)
                .min_by(|&a, &b| compute_relative_gap(a).total_cmp(&compute_relative_gap(b)));
            list.remove(index.expect("MAX_CHECKPOINTS is greater than 1"));
        }
    }

    /// The checkpoint of the last event that was dropped as a duplicate right after `stored`, or else
    /// `stored`. Such events have no message, so they share the sequence of the one before them.
    pub fn extend_over_duplicates(&self, stored: Checkpoint) -> Checkpoint {
        let is_later = |other: &&Checkpoint| {
            other.stream_sequence == stored.stream_sequence && other.event_seq > stored.event_seq
        };
        *self.0.iter().rfind(is_later).unwrap_or(&stored)
    }

    /// Merges the checkpoints below `first_sequence` into one, and returns its `event_seq`.
    pub fn mark_removed(&mut self, first_sequence: u64) -> Option<u64> {
        let is_removed =
            |checkpoint: &Checkpoint| checkpoint.stream_sequence < first_sequence.max(1);
        let index = self.0.iter().rposition(is_removed)?;
        self.0.drain(..index);
        self.0[0].stream_sequence = 0;
        Some(self.0[0].event_seq)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Event `n` is at stream sequence `10 * n`.
    fn create_checkpoints(event_count: u64) -> Checkpoints {
        let mut checkpoints = Checkpoints::default();
        for event_seq in 1..=event_count {
            checkpoints.insert(Checkpoint {
                event_seq,
                stream_sequence: 10 * event_seq,
            });
        }
        checkpoints
    }

    #[test]
    fn thinning_never_marks_a_stored_event_as_removed_and_keeps_recent_events_precise() {
        let checkpoints = create_checkpoints(10_000);
        assert_eq!(checkpoints.0.len(), MAX_CHECKPOINTS);
        for removed_seq in 1..=10_000 {
            let actual = checkpoints.clone().mark_removed(10 * removed_seq + 10);
            let actual = actual.unwrap();
            assert!(actual <= removed_seq);
            assert!(removed_seq - actual <= 2 * (10_000 - removed_seq));
        }
    }

    #[test]
    fn a_removal_survives_a_reload_and_a_recreated_stream() {
        let directory = tempfile::tempdir().unwrap();
        let (path, mut checkpoints) = (directory.path().join("a.b.0"), create_checkpoints(100));
        checkpoints.save(&path, false).unwrap();
        assert_eq!(Checkpoints::load(&path).unwrap(), checkpoints);
        assert_eq!(checkpoints.mark_removed(10), None);
        assert_eq!(checkpoints.mark_removed(991), Some(99));
        checkpoints.save(&path, false).unwrap();
        assert_eq!(Checkpoints::load(&path).unwrap().mark_removed(0), Some(99));
    }
}
