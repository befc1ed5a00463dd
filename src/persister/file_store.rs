//! The default checkpoint store.

use std::fmt;
use std::path::Path;

use crate::disk::{Dir, Lock};
use crate::log::slot_file::SlotFile;
use crate::oplog::checkpoint::{Checkpoint, CheckpointStore};
use crate::{BoxError, Options, Result};

const FILE: &str = "checkpoint";

/// A checkpoint in a local file that is overwritten in place, so that storing needs no free space.
pub struct FileCheckpoint {
    /// Its document is empty until a checkpoint has been stored.
    file: SlotFile,
    _lock: Lock,
}

impl FileCheckpoint {
    /// Opens the store in the directory `dir`, creating it if it is absent, and locks it.
    pub fn open(dir: impl AsRef<Path>) -> Result<FileCheckpoint> {
        FileCheckpoint::open_in(&Options::new().create_dir(dir.as_ref())?)
    }

    pub(super) fn open_in(dir: &Dir) -> Result<FileCheckpoint> {
        let lock = dir.lock()?;
        Ok(FileCheckpoint {
            file: SlotFile::open(dir, FILE)?,
            _lock: lock,
        })
    }
}

impl CheckpointStore for FileCheckpoint {
    fn load(&mut self) -> Result<Option<Checkpoint>, BoxError> {
        let document = self.file.document();
        if document.is_empty() {
            return Ok(None);
        }
        Checkpoint::from_document(document).map(Some)
    }

    fn store(&mut self, checkpoint: &Checkpoint) -> Result<(), BoxError> {
        Ok(self.file.store(checkpoint.to_document())?)
    }
}

impl fmt::Debug for FileCheckpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("FileCheckpoint")
            .field(&self.file.path())
            .finish()
    }
}
