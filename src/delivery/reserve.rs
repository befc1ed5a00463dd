//! Disk space that is set aside for dead letters.
//!
//! A spool frees space only by advancing past a whole segment, and it advances past a rejected record
//! only once its dead letter is stored. Without a reserve, a backlog that has filled the disk could
//! never drain.

use parking_lot::{Mutex, RwLock};

use crate::disk::{Dir, Mode};
use crate::{Error, Result};

/// A shard with fewer bytes than this adds nothing to the reserve, and a larger one adds at least
/// this much, which is enough to create a spool.
const MIN_SHARD_BYTES: u64 = 128 << 10;
/// The reserve holds this fraction of each shard's oldest segment.
const SEGMENT_DIVISOR: u64 = 16;

pub(crate) struct Reserve {
    dir: Dir,
    file_name: String,
    segment_size: u64,
    /// Writers share it, so that none of them takes the space that a dead letter is being given.
    access: RwLock<()>,
    state: Mutex<State>,
}

struct State {
    file_len: u64,
    /// What each shard needs, by its number.
    shard_bytes: Vec<u64>,
}

impl Reserve {
    pub fn new(dir: Dir, file_name: String, shard_count: usize, segment_size: u64) -> Reserve {
        let state = State {
            file_len: dir.file_len(&file_name).unwrap_or(0),
            shard_bytes: vec![0; shard_count],
        };
        Reserve {
            dir,
            file_name,
            segment_size,
            access: RwLock::new(()),
            state: Mutex::new(state),
        }
    }

    /// Runs `write` for the shard that has `disk_bytes`, after the reserve has taken what it needs.
    pub fn run_shard_write<T>(&self, shard: u32, disk_bytes: u64, write: impl FnOnce() -> T) -> T {
        let _shared = self.access.read();
        self.grow_for_shard(shard, disk_bytes);
        write()
    }

    /// Takes the space that a shard of `disk_bytes` needs. A worker counts as one shard.
    pub fn grow_for_shard(&self, shard: u32, disk_bytes: u64) {
        let mut state = self.state.lock();
        state.shard_bytes[shard as usize] = match disk_bytes {
            ..MIN_SHARD_BYTES => 0,
            _ => MIN_SHARD_BYTES + disk_bytes.min(self.segment_size) / SEGMENT_DIVISOR,
        };
        let required_len = state.shard_bytes.iter().sum();
        self.grow(&mut state, required_len);
    }

    /// Runs `write`, and if the disk is full, runs it again with the reserve's space.
    pub fn run_dead_letter_write<T>(&self, mut write: impl FnMut() -> Result<T>) -> Result<T> {
        match write() {
            Err(Error::Full {
                max_bytes: None, ..
            }) if self.state.lock().file_len > 0 => {}
            outcome => return outcome,
        }
        let _exclusive = self.access.write();
        let mut state = self.state.lock();
        let previous_len = state.file_len;
        self.dir.discard(&self.file_name);
        state.file_len = 0;
        let outcome = write();
        self.grow(&mut state, previous_len);
        outcome
    }

    /// Takes as much as the disk has, up to `required_len`. A failure only leaves it smaller.
    fn grow(&self, state: &mut State, required_len: u64) {
        if required_len <= state.file_len {
            return;
        }
        let mut extra_len = (required_len - state.file_len).min(self.dir.free_space().unwrap_or(0));
        let mode = if state.file_len == 0 {
            Mode::Create
        } else {
            Mode::Write
        };
        let Ok(file) = self.dir.open_file(&self.file_name, mode) else {
            state.file_len = 0;
            return;
        };
        // The file system needs some of the free space for itself.
        while extra_len > 0
            && file
                .grow(state.file_len..state.file_len + extra_len)
                .is_err()
        {
            extra_len /= 2;
        }
        state.file_len += extra_len;
    }
}
