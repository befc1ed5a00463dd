//! The seam, as one process on the simulated machine sees it.

use std::fmt;
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::panic::Location;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard};

use super::inode::Inode;
use super::machine::{Machine, Node};
use crate::disk::seam::{DirHandle, Disk, FileHandle, FileId, Mode, Overwrites, Pages, WriteMap};

#[derive(Clone)]
pub(super) struct Process {
    pub machine: Arc<Mutex<Machine>>,
    pub sync_gate: Arc<Mutex<()>>,
    pub id: u64,
}

impl Process {
    fn machine(&self) -> io::Result<MutexGuard<'_, Machine>> {
        let machine = Some(self.machine.lock()).filter(|machine| machine.is_alive(self.id));
        machine.ok_or_else(|| io::Error::other("the process is dead"))
    }

    /// Enters a call that has no effect if it fails.
    fn call(&self) -> io::Result<MutexGuard<'_, Machine>> {
        let mut machine = self.machine()?;
        machine.strike().map(|()| machine)
    }

    fn open_inode(&self, machine: &mut Machine, inode: usize) -> Box<SimFile> {
        machine.inode(inode).open_handles += 1;
        Box::new(SimFile {
            process: self.clone(),
            inode,
        })
    }
}

impl fmt::Debug for Process {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a simulated disk")
    }
}

impl Disk for Process {
    fn create_dir_all(&self, path: &Path) -> io::Result<()> {
        for level in path.ancestors().collect::<Vec<_>>().into_iter().rev() {
            if self.machine()?.node(level).is_err() {
                self.call()?.create_dir(level);
            }
        }
        Ok(())
    }

    fn open_dir(&self, path: &Path) -> io::Result<Box<dyn DirHandle>> {
        let machine = self.call()?;
        machine.take_descriptor()?;
        let Node::Dir(number) = machine.node(path)? else {
            return Err(ErrorKind::NotADirectory.into());
        };
        let process = self.clone();
        Ok(Box::new(SimDir { process, number }))
    }

    fn remove_dir(&self, path: &Path) -> io::Result<()> {
        let mut machine = self.call()?;
        machine.node(path)?;
        if machine.children(path).next().is_some() {
            return Err(ErrorKind::DirectoryNotEmpty.into());
        }
        machine.rebind(vec![(path.into(), None)]);
        Ok(())
    }

    fn id_at(&self, path: &Path) -> io::Result<FileId> {
        let (Node::Dir(number) | Node::File(number)) = self.call()?.node(path)?;
        Ok(file_id(number))
    }

    fn random_id(&self) -> [u8; 16] {
        self.machine.lock().rng.u128(..).to_le_bytes()
    }
}

struct SimDir {
    process: Process,
    number: usize,
}

impl SimDir {
    /// Enters a call on the entry `name`.
    fn call_on(&self, name: &str) -> io::Result<(MutexGuard<'_, Machine>, PathBuf)> {
        let machine = self.process.call()?;
        let path = machine.path_of(self.number)?.join(name);
        Ok((machine, path))
    }
}

fn file_id(inode: usize) -> FileId {
    FileId {
        device: 0,
        inode: inode as u64,
    }
}

impl DirHandle for SimDir {
    fn id(&self) -> io::Result<FileId> {
        self.process.call().map(|_| file_id(self.number))
    }

    fn list(&self) -> io::Result<Vec<String>> {
        let machine = self.process.call()?;
        machine.take_descriptor()?;
        let path = machine.path_of(self.number)?;
        let names = machine
            .children(&path)
            .filter_map(|path| path.file_name()?.to_str());
        Ok(names.map(String::from).collect())
    }

    /// As on Linux, syncing a directory that has been removed succeeds.
    fn sync(&self) -> io::Result<()> {
        let mut machine = self.process.call()?;
        if let Ok(path) = machine.path_of(self.number)
            && machine.honours_sync(Location::caller())
        {
            machine.sync_dir(&path);
        }
        Ok(())
    }

    fn free_space(&self) -> io::Result<u64> {
        Ok(self.process.call()?.free_space())
    }

    fn try_lock(&self) -> io::Result<bool> {
        Ok(self.process.call()?.locks.insert(self.number))
    }

    fn unlock(&self) {
        if let Ok(mut machine) = self.process.machine() {
            machine.locks.remove(&self.number);
        }
    }

    fn announce_maps(&self) -> bool {
        false
    }

    /// Now and then some other process is taken to have a batch, unless space is being counted.
    fn is_mapped_elsewhere(&self) -> io::Result<bool> {
        let mut machine = self.process.call()?;
        Ok(machine.capacity.is_none() && machine.rng.u8(0..8) == 0)
    }

    fn open(&self, name: &str, mode: Mode) -> io::Result<Box<dyn FileHandle>> {
        let (mut machine, path) = self.call_on(name)?;
        machine.take_descriptor()?;
        let inode = match mode {
            Mode::Create => machine.create_file(&path, Inode::default()),
            Mode::Read | Mode::Write => machine.file(&path)?,
        };
        Ok(self.process.open_inode(&mut machine, inode))
    }

    fn file_len(&self, name: &str) -> io::Result<u64> {
        let (mut machine, path) = self.call_on(name)?;
        let inode = machine.file(&path)?;
        Ok(machine.inode(inode).cached.len() as u64)
    }

    fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        let (mut machine, from) = self.call_on(from)?;
        let (node, to) = (Node::File(machine.file(&from)?), from.with_file_name(to));
        machine.rebind(vec![(from, None), (to, Some(node))]);
        Ok(())
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        let (mut machine, path) = self.call_on(name)?;
        machine.file(&path)?;
        machine.rebind(vec![(path, None)]);
        Ok(())
    }
}

struct SimFile {
    process: Process,
    inode: usize,
}

impl SimFile {
    /// The length to which the file can grow.
    fn max_len(&self, machine: &mut Machine) -> u64 {
        let len = machine.inode(self.inode).cached.len() as u64;
        machine.free_space().saturating_add(len)
    }
}

impl Drop for SimFile {
    fn drop(&mut self) {
        if let Ok(mut machine) = self.process.machine() {
            machine.inode(self.inode).open_handles -= 1;
        }
    }
}

impl FileHandle for SimFile {
    fn id(&self) -> io::Result<FileId> {
        self.process.call().map(|_| file_id(self.inode))
    }

    fn len(&self) -> io::Result<u64> {
        Ok(self.process.call()?.inode(self.inode).cached.len() as u64)
    }

    fn read_at(&self, buf: &mut [u8], offset: u64) -> io::Result<usize> {
        let mut machine = self.process.call()?;
        let rest = machine
            .inode(self.inode)
            .cached
            .get(offset as usize..)
            .unwrap_or_default();
        let len = rest.len().min(buf.len());
        buf[..len].copy_from_slice(&rest[..len]);
        Ok(len)
    }

    fn write_at(&self, buf: &[u8], offset: u64) -> io::Result<usize> {
        let mut machine = self.process.machine()?;
        let fate = machine.strike();
        let mut len = self
            .max_len(&mut machine)
            .saturating_sub(offset)
            .min(buf.len() as u64) as usize;
        if len == 0 {
            return Err(ErrorKind::StorageFull.into());
        }
        // A write that fails may have got anywhere, and one that succeeds may be short.
        if fate.is_err() || machine.rng.u8(0..8) == 0 {
            len = machine.rng.usize(1..=2 * len).min(len);
        }
        machine
            .inode(self.inode)
            .write(offset as usize, &buf[..len]);
        fate.map(|()| len)
    }

    fn allocate(&self, range: Range<u64>) -> io::Result<()> {
        let mut machine = self.process.call()?;
        // Like ext4, it keeps what it got.
        let len = self.max_len(&mut machine).min(range.end);
        machine.inode(self.inode).resize(len as usize);
        if len < range.end {
            Err(ErrorKind::StorageFull.into())
        } else {
            Ok(())
        }
    }

    fn truncate(&self, len: u64) -> io::Result<()> {
        self.process.call()?.inode(self.inode).resize(len as usize);
        Ok(())
    }

    fn sync(&self) -> io::Result<()> {
        drop(self.process.sync_gate.lock());
        let mut machine = self.process.machine()?;
        let fate = machine.strike();
        if fate.is_err() && !machine.dead {
            let mut rng = machine.rng.fork();
            machine.inode(self.inode).fail_sync(&mut rng);
        } else if fate.is_ok() && machine.honours_sync(Location::caller()) {
            machine.inode(self.inode).sync();
        }
        fate
    }

    fn overwrites(&self) -> Overwrites {
        Overwrites::NeedNoSpace
    }

    fn free_space(&self) -> io::Result<u64> {
        Ok(self.process.call()?.free_space())
    }

    fn map_for_writing(&self, range: Range<u64>, _: Pages) -> Option<Box<dyn WriteMap>> {
        let mut machine = self.process.call().ok()?;
        let len = machine.inode(self.inode).cached.len() as u64;
        assert!(
            range.end <= len,
            "SIGBUS: a map for writing reaches past the file"
        );
        Some(self.process.open_inode(&mut machine, self.inode))
    }
}

impl WriteMap for SimFile {
    /// A store cannot fail, but the process can die half-way through one.
    fn write(&mut self, offset: u64, mut len: usize, fill: &mut dyn FnMut(&mut [u8])) {
        let mut bytes = vec![0; len];
        fill(&mut bytes);
        let Ok(mut machine) = self.process.machine() else {
            return;
        };
        let in_file = offset as usize + len <= machine.inode(self.inode).cached.len();
        assert!(in_file, "SIGBUS: a store past the end of the file");
        if machine.strike().is_err() && machine.dead {
            len = machine.rng.usize(..=len);
        }
        machine
            .inode(self.inode)
            .write(offset as usize, &bytes[..len]);
    }
}
