//! A directory on Unix: a descriptor, which every name is relative to.

use std::os::unix::fs::{MetadataExt, fchown};
use std::path::Path;
use std::sync::OnceLock;
use std::{fs, io};

use rustix::fs::{AtFlags, Mode as Permissions, OFlags};
use rustix::io::{Errno, retry_on_intr};

use super::{lock, system};
use crate::disk::fork::Process;
use crate::disk::seam::{DirHandle, FileHandle, FileId, Mode};

const ROOT: u32 = 0;

pub struct OsDir {
    dir: fs::File,
    /// The user and group that get the files which root creates here. Otherwise a command run
    /// with `sudo` would leave a service unable to open its spool.
    owner: OnceLock<(u32, u32)>,
    opener: Process,
}

impl OsDir {
    pub fn open(path: &Path) -> io::Result<OsDir> {
        let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let dir = retry_on_intr(|| rustix::fs::open(path, flags, Permissions::empty()))?;
        let dir = fs::File::from(dir);
        let metadata = dir.metadata()?;
        let opened = OsDir {
            dir,
            owner: OnceLock::new(),
            opener: Process::current(),
        };
        opened.adopt_owner(metadata.uid(), metadata.gid());
        Ok(opened)
    }

    fn adopt_owner(&self, user: u32, group: u32) {
        if user != ROOT {
            self.owner.get_or_init(|| (user, group));
        }
    }

    fn open_at(&self, name: &str, flags: OFlags) -> rustix::io::Result<fs::File> {
        let (flags, private) = (
            flags | OFlags::CLOEXEC,
            Permissions::RUSR | Permissions::WUSR,
        );
        retry_on_intr(|| rustix::fs::openat(&self.dir, name, flags, private)).map(fs::File::from)
    }

    /// Always a new file, so that a link left under this name cannot lead the write elsewhere.
    fn create(&self, name: &str) -> io::Result<fs::File> {
        let flags = OFlags::RDWR | OFlags::CREATE | OFlags::EXCL;
        let file = match self.open_at(name, flags) {
            Err(Errno::EXIST) => {
                self.remove(name)?;
                self.open_at(name, flags)?
            }
            file => file?,
        };
        if let Some(&(user, group)) = self.owner.get()
            && rustix::process::geteuid().is_root()
            && let Err(error) = fchown(&file, Some(user), Some(group))
        {
            // In a container, root may lack the right, or the owner may have no ID there.
            if !matches!(
                Errno::from_io_error(&error),
                Some(Errno::PERM | Errno::INVAL)
            ) {
                let _ = self.remove(name);
                return Err(error);
            }
            tracing::debug!(%error, name, "cannot give a new file to the directory's owner");
        }
        system::overwrite_in_place(&file);
        Ok(file)
    }
}

impl DirHandle for OsDir {
    fn id(&self) -> io::Result<FileId> {
        FileHandle::id(&self.dir)
    }

    fn list(&self) -> io::Result<Vec<String>> {
        let mut names = Vec::new();
        for entry in rustix::fs::Dir::read_from(&self.dir)? {
            let name = entry?.file_name().to_string_lossy().into_owned();
            if name != "." && name != ".." {
                names.push(name);
            }
        }
        Ok(names)
    }

    fn sync(&self) -> io::Result<()> {
        self.dir.sync_all()
    }

    fn free_space(&self) -> io::Result<u64> {
        FileHandle::free_space(&self.dir)
    }

    /// The directory itself is locked, which needs no free space and leaves no file behind.
    fn try_lock(&self) -> io::Result<bool> {
        lock::try_lock(&self.dir)
    }

    fn unlock(&self) {
        // In a forked child, this would take the lock from the parent.
        if self.opener.is_current() {
            lock::unlock(&self.dir);
        }
    }

    fn announce_maps(&self) -> bool {
        system::announce_maps(&self.dir)
    }

    fn is_mapped_elsewhere(&self) -> io::Result<bool> {
        system::is_mapped_elsewhere(&self.dir)
    }

    fn open(&self, name: &str, mode: Mode) -> io::Result<Box<dyn FileHandle>> {
        Ok(Box::new(match mode {
            Mode::Read => self.open_at(name, OFlags::RDONLY)?,
            // Or a link could lead root's writes out of the directory.
            Mode::Write => self.open_at(name, OFlags::RDWR | OFlags::NOFOLLOW)?,
            Mode::Create => self.create(name)?,
        }))
    }

    fn file_len(&self, name: &str) -> io::Result<u64> {
        Ok(rustix::fs::statat(&self.dir, name, AtFlags::empty())?.st_size as u64)
    }

    fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        Ok(rustix::fs::renameat(&self.dir, from, &self.dir, to)?)
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        Ok(rustix::fs::unlinkat(&self.dir, name, AtFlags::empty())?)
    }

    fn adopt_owner_of(&self, name: &str) {
        if let Ok(file) = rustix::fs::statat(&self.dir, name, AtFlags::empty()) {
            self.adopt_owner(file.st_uid, file.st_gid);
        }
    }
}
