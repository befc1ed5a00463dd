//! A directory on Windows. It is reached by its path, which is safe because Windows moves no
//! directory that has an open file in it. Files inherit their directory's permissions.

use std::os::windows::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

use parking_lot::Mutex;

use super::lock;
use crate::disk::seam::{DirHandle, FileHandle, FileId, Mode};

const FILE_FLAG_BACKUP_SEMANTICS: u32 = 0x0200_0000;

pub struct OsDir {
    path: PathBuf,
    locked_stream: Mutex<Option<fs::File>>,
}

impl OsDir {
    pub fn open(path: &Path) -> io::Result<OsDir> {
        if !fs::metadata(path)?.is_dir() {
            return Err(io::ErrorKind::NotADirectory.into());
        }
        Ok(OsDir {
            path: path.into(),
            locked_stream: Mutex::new(None),
        })
    }
}

impl DirHandle for OsDir {
    fn id(&self) -> io::Result<FileId> {
        Ok(FileId::default())
    }

    fn list(&self) -> io::Result<Vec<String>> {
        fs::read_dir(&self.path)?
            .map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned()))
            .collect()
    }

    fn sync(&self) -> io::Result<()> {
        let mut options = fs::OpenOptions::new();
        options.write(true).custom_flags(FILE_FLAG_BACKUP_SEMANTICS);
        options.open(&self.path)?.sync_all()
    }

    fn free_space(&self) -> io::Result<u64> {
        fs2::available_space(&self.path)
    }

    /// A directory cannot be locked, but a named stream on it can, and that shows in no listing.
    fn try_lock(&self) -> io::Result<bool> {
        let mut name = self.path.components().as_path().as_os_str().to_owned();
        name.push(":oplog-spool-lock");
        let mut options = fs::OpenOptions::new();
        let stream = options.append(true).read(true).create(true).open(name)?;
        let is_ours = lock::try_lock(&stream)?;
        if is_ours {
            *self.locked_stream.lock() = Some(stream);
        }
        Ok(is_ours)
    }

    fn unlock(&self) {
        if let Some(stream) = self.locked_stream.lock().take() {
            lock::unlock(&stream);
        }
    }

    /// Windows cannot delete a mapped file, so nothing is mapped.
    fn announce_maps(&self) -> bool {
        false
    }

    fn is_mapped_elsewhere(&self) -> io::Result<bool> {
        Ok(false)
    }

    fn open(&self, name: &str, mode: Mode) -> io::Result<Box<dyn FileHandle>> {
        let file = fs::OpenOptions::new()
            .read(true)
            .write(mode != Mode::Read)
            .create(mode == Mode::Create)
            .truncate(mode == Mode::Create)
            .open(self.path.join(name))?;
        Ok(Box::new(file))
    }

    fn file_len(&self, name: &str) -> io::Result<u64> {
        Ok(fs::metadata(self.path.join(name))?.len())
    }

    fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        fs::rename(self.path.join(from), self.path.join(to))
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        fs::remove_file(self.path.join(name))
    }
}
