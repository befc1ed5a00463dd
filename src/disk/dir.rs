//! An open directory on some [`Disk`].

use std::fmt::{self, Display};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::file::File;
use super::os::OsDisk;
use super::seam::{DirHandle, Disk, FileId, Mode};
use crate::error::{Context, Error, Result};

/// It holds the directory's descriptor, so it never touches another directory that has come to
/// have the same path. Clones share the descriptor.
#[derive(Clone)]
pub(crate) struct Dir(Arc<Opened>);

struct Opened {
    disk: Arc<dyn Disk>,
    handle: Box<dyn DirHandle>,
    path: PathBuf,
}

/// Holds a directory's lock until it is dropped.
pub(crate) struct Lock(Dir);

impl Drop for Lock {
    fn drop(&mut self) {
        self.0.handle().unlock();
    }
}

impl Dir {
    /// After a file's name, this marks a new version of it that is still being written.
    pub const TEMPORARY: &str = ".tmp";

    /// Opens a directory of the real file system.
    pub fn open(path: &Path) -> Result<Dir> {
        Dir::open_on(Arc::new(OsDisk), path)
    }

    /// The path is made absolute, so that a later change of working directory does not matter.
    pub fn open_on(disk: Arc<dyn Disk>, path: &Path) -> Result<Dir> {
        let path = std::path::absolute(path).context("resolve", path)?;
        match disk.open_dir(&path) {
            Ok(handle) => Ok(Dir(Arc::new(Opened { disk, handle, path }))),
            Err(error) if error.kind() == ErrorKind::NotFound => Err(Error::NotFound { dir: path }),
            Err(error) => Err(error).context("open", &path),
        }
    }

    /// Creates the directory if need be. [`Dir::sync_ancestors`] makes that durable.
    pub fn create_on(disk: Arc<dyn Disk>, path: &Path) -> Result<Dir> {
        let path = std::path::absolute(path).context("resolve", path)?;
        disk.create_dir_all(&path).context("create", &path)?;
        Dir::open_on(disk, &path)
    }

    /// Opens whatever directory is now at this one's path.
    pub fn reopen(&self) -> Result<Dir> {
        Dir::open_on(self.0.disk.clone(), self.path())
    }

    pub fn open_subdirectory(&self, name: &str) -> Result<Dir> {
        Dir::open_on(self.0.disk.clone(), &self.join(name))
    }

    fn handle(&self) -> &dyn DirHandle {
        &*self.0.handle
    }

    /// Where it was when it was opened.
    pub fn path(&self) -> &Path {
        &self.0.path
    }

    pub fn join(&self, name: impl Display) -> PathBuf {
        self.path().join(name.to_string())
    }

    pub fn random_id(&self) -> [u8; 16] {
        self.0.disk.random_id()
    }

    fn is_in_place(&self) -> Result<bool> {
        let id = self.handle().id().context("identify", self.path())?;
        self.leads_to(self.path(), Some(id))
    }

    /// Whether `path` leads to the file `expected`, or without one, to any file.
    fn leads_to(&self, path: &Path, expected: Option<FileId>) -> Result<bool> {
        match self.0.disk.id_at(path) {
            Ok(found) => Ok(expected.is_none_or(|id| id == found)),
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(false),
            Err(error) => Err(error).context("find", path),
        }
    }

    /// Fails if opening the same path again would not find this directory.
    pub fn check_in_place(&self) -> Result<()> {
        if !self.is_in_place()? {
            let path = self.path().into();
            return Err(Error::Displaced { path });
        }
        Ok(())
    }

    /// Fails if opening the same path again would find no file `name` there, or another file than
    /// `expected`. It takes one system call.
    pub fn check_holds(&self, name: impl Display, expected: Option<FileId>) -> Result<()> {
        let path = self.join(name);
        if !self.leads_to(&path, expected)? {
            // The more useful thing to name, if it is the cause.
            self.check_in_place()?;
            return Err(Error::Displaced { path });
        }
        Ok(())
    }

    /// Removes the directory if it is empty and not a mount point, and says whether it did.
    pub fn remove_if_empty(&self) -> Result<bool> {
        use ErrorKind::{DirectoryNotEmpty, NotADirectory, NotFound, PermissionDenied};
        use ErrorKind::{ReadOnlyFilesystem, ResourceBusy};
        if !self.is_in_place()? {
            return Ok(false);
        }
        match self.0.disk.remove_dir(self.path()) {
            Ok(()) => Ok(true),
            Err(error) => match error.kind() {
                NotFound => Ok(true),
                // Besides a mount point: a symbolic link, or a parent that is not ours to change.
                DirectoryNotEmpty | ResourceBusy | NotADirectory | PermissionDenied
                | ReadOnlyFilesystem => Ok(false),
                _ => Err(error).context("remove", self.path()),
            },
        }
    }

    pub fn list(&self) -> Result<Vec<String>> {
        self.handle().list().context("list", self.path())
    }

    pub fn lock(&self) -> Result<Lock> {
        let dir = self.path().to_owned();
        if !self.handle().try_lock().context("lock", &dir)? {
            return Err(Error::Locked { dir });
        }
        let lock = Lock(self.clone());
        // The last holder may have deleted the directory between our opening and our locking it.
        if !self.is_in_place()? {
            return Err(Error::Locked { dir });
        }
        Ok(lock)
    }

    pub(super) fn announce_maps(&self) -> bool {
        self.handle().announce_maps()
    }

    /// Whether a batch that was read under an earlier lock may still map some file here.
    pub fn is_mapped_elsewhere(&self) -> Result<bool> {
        let is_mapped = self.handle().is_mapped_elsewhere();
        is_mapped.context("look for readers of", self.path())
    }

    /// New files go to the directory's owner. This names a file to go by where that is root, as
    /// it often is at the top of a volume.
    pub fn adopt_owner_of(&self, name: &str) {
        self.handle().adopt_owner_of(name);
    }

    /// Makes the creations, renames and removals in this directory durable.
    #[track_caller]
    pub fn sync(&self) -> Result<()> {
        self.handle().sync().context("sync", self.path())
    }

    /// Makes the path to this directory durable. It covers every level, because a process that
    /// was killed may have created any of them.
    #[track_caller]
    pub fn sync_ancestors(&self) -> Result<()> {
        use ErrorKind::{InvalidInput, PermissionDenied, ReadOnlyFilesystem};
        for ancestor in self.path().ancestors().skip(1) {
            let synced = match self.0.disk.open_dir(ancestor) {
                Ok(handle) => handle.sync(),
                Err(error) => Err(error),
            };
            if let Err(error) = synced {
                match error.kind() {
                    // Then we cannot have changed it either.
                    PermissionDenied | ReadOnlyFilesystem | InvalidInput => {}
                    _ => return Err(error).context("sync", ancestor),
                }
            }
        }
        Ok(())
    }

    pub fn free_space(&self) -> Result<u64> {
        let free = self.handle().free_space();
        free.context("find the free space of", self.path())
    }

    pub fn open_file(&self, name: impl Display, mode: Mode) -> Result<File> {
        let name = name.to_string();
        let path = self.join(&name);
        let handle = self.handle().open(&name, mode).context("open", &path)?;
        Ok(File::new(handle, path))
    }

    pub fn file_len(&self, name: impl Display) -> Result<u64> {
        let name = name.to_string();
        let len = self.handle().file_len(&name);
        len.context("measure", &self.join(name))
    }

    /// Reads a file's first `max_len` bytes, or returns `None` if there is no such file.
    pub fn read(&self, name: impl Display, max_len: usize) -> Result<Option<Vec<u8>>> {
        let file = match self.open_file(name, Mode::Read) {
            Err(error) if error.is_missing_file() => return Ok(None),
            file => file?,
        };
        file.read(0..file.len()?.min(max_len as u64)).map(Some)
    }

    /// Replaces a file atomically. That is durable once the directory is synced.
    #[track_caller]
    pub fn replace(&self, name: &str, bytes: &[u8]) -> Result<()> {
        self.replace_with(name, |file| file.write_at(bytes, 0))
    }

    /// Like [`Dir::replace`], with `fill` writing the new file.
    #[track_caller]
    pub fn replace_with(&self, name: &str, fill: impl FnOnce(&File) -> Result<()>) -> Result<()> {
        let temporary = format!("{name}{}", Dir::TEMPORARY);
        let file = self.open_file(&temporary, Mode::Create)?;
        let written = match fill(&file) {
            Ok(()) => file.sync(),
            failed => failed,
        };
        let renamed = written.and_then(|()| self.rename(&temporary, name));
        renamed.inspect_err(|_| self.discard(&temporary))
    }

    pub fn rename(&self, from: impl Display, to: impl Display) -> Result<()> {
        let from = from.to_string();
        let renamed = self.handle().rename(&from, &to.to_string());
        renamed.context("rename", &self.join(from))
    }

    /// Removes a file, if it is there.
    pub fn remove(&self, name: impl Display) -> Result<()> {
        let name = name.to_string();
        match self.handle().remove(&name) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            removed => removed.context("remove", &self.join(name)),
        }
    }

    /// Removes an unfinished file, where the caller has a better error to report than this one's.
    pub fn discard(&self, name: impl Display) {
        if let Err(error) = self.remove(name) {
            tracing::warn!(%error, "an unfinished file stays until the next open");
        }
    }
}

impl fmt::Debug for Dir {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Dir").field(&self.path()).finish()
    }
}
