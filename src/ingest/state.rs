//! What a shard remembers beside its spool, so that no two events ever share a key.
//!
//! A key is an instance ID, a shard and a sequence number. A copy of a directory would give its
//! original's numbers to new events, and a sink would drop those as repeats. So a copy takes a new
//! instance ID, and only the events that its original may have delivered keep the old one.

use std::fs;
use std::path::Path;
use std::time::UNIX_EPOCH;

use bson::Uuid;

use crate::disk::Dir;
use crate::format::manifest::state_name;
use crate::format::shard_state::{Earlier, ShardState};
use crate::log::slot_file::SlotFile;
use crate::{Error, Result, Stats};

pub(super) struct StateFile {
    file: SlotFile,
    state: ShardState,
}

impl StateFile {
    /// Stores `state` as the shard's, durably.
    pub fn open(dir: &Dir, shard: u32, mut state: ShardState) -> Result<StateFile> {
        let mut file = SlotFile::open(dir, &state_name(shard))?;
        state.file_id = file_id(file.path());
        file.store(state.encode())?;
        Ok(StateFile { file, state })
    }

    pub fn state(&self) -> &ShardState {
        &self.state
    }

    /// Stores a change durably, if it changes anything.
    pub fn update(&mut self, change: impl FnOnce(&mut ShardState)) -> Result<()> {
        change(&mut self.state);
        let document = self.state.encode();
        if document == *self.file.document() {
            return Ok(());
        }
        self.file.store(document)
    }
}

/// `None` in a directory that is new, or that version 0.1.0 wrote.
pub(crate) fn read(dir: &Dir, shard: u32) -> Result<Option<ShardState>> {
    let name = state_name(shard);
    let document = SlotFile::read(dir, &name)?.unwrap_or_default();
    ShardState::decode(document).map_err(|flaw| Error::from_flaw(dir.join(name), flaw))
}

/// The state of a shard that has none stored.
pub(super) fn initial(spool_id: Uuid, instance: Uuid) -> ShardState {
    ShardState {
        spool_id,
        file_id: None,
        instance,
        earlier: None,
        offered_through: None,
        is_copy: false,
        closed_at: None,
        imported: Vec::new(),
    }
}

/// Whether the numbers after the shard's last event may have been given out before.
pub(super) fn is_copy(dir: &Dir, shard: u32, state: &ShardState, spool: &Stats) -> bool {
    let has_gone_back = Some(spool.write_seq) < state.closed_at.max(state.offered_through);
    state.is_copy || has_gone_back || state.file_id != file_id(&dir.join(state_name(shard)))
}

/// Notes what has been put into the spool since the shard was closed.
pub(super) fn note_imports(state: &mut ShardState, spool: &Stats) {
    if let Some(closed_at) = state.closed_at {
        state.imported.push(closed_at + 1..spool.write_seq + 1);
    }
}

/// Prepares the state for a run whose new events get the ID `instance`.
pub(super) fn begin_run(state: &mut ShardState, instance: Uuid, spool: &Stats) {
    // If the sink never answered the last run, that run's events cannot have reached it either.
    let offered_through = state
        .offered_through
        .unwrap_or(u64::MAX)
        .min(spool.write_seq);
    if let Some(earlier) = &mut state.earlier {
        earlier.last_seq = earlier.last_seq.min(offered_through);
    }
    // Events go to the sink in order, so it can have none after `earlier` until it has all of
    // those. That is why one `earlier` is enough for any number of copies.
    let has_offered_more = state
        .earlier
        .is_none_or(|earlier| earlier.last_seq < offered_through);
    if state.instance != instance && has_offered_more {
        state.earlier = Some(Earlier {
            instance: state.instance,
            last_seq: offered_through,
        });
    }
    state.instance = instance;
    state.offered_through = Some(offered_through);
    state.is_copy = false;
    state.closed_at = None;
    state
        .imported
        .retain(|seqs| !seqs.is_empty() && seqs.end > spool.oldest_seq);
}

/// A file's inode number and time of creation, as far as the system has them. The number alone
/// would not do: a file that is removed and restored often gets the same one again.
fn file_id(path: &Path) -> Option<String> {
    let metadata = fs::metadata(path).ok()?;
    #[cfg(unix)]
    let inode = std::os::unix::fs::MetadataExt::ino(&metadata);
    #[cfg(not(unix))]
    let inode = 0;
    let created = metadata.created().unwrap_or(UNIX_EPOCH);
    let created = created.duration_since(UNIX_EPOCH).unwrap_or_default();
    Some(format!("{inode}-{}", created.as_nanos()))
}
