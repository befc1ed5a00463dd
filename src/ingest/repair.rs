//! Checking and repairing the files of an ingest directory that are not in a shard.

use std::path::{Path, PathBuf};

use super::directory::{missing_shard, read_manifest_bytes, write_manifest};
use super::instance::InstanceId;
use super::state;
use crate::disk::Dir;
use crate::format::Flaw;
use crate::format::manifest::{self, Manifest, dead_letters_name, shard_name, state_name};
use crate::{Error, Options, Result};

/// What an ingest directory's own files say.
#[derive(Debug)]
#[non_exhaustive]
pub struct IngestFiles {
    /// The folders of its shards, whether or not they are there.
    pub shards: Vec<PathBuf>,
    /// The spools of dead letters that there are.
    pub dead_letters: Vec<PathBuf>,
    /// Those of the shards that are absent or empty.
    pub missing_shards: Vec<PathBuf>,
    /// An [`Error::Corrupt`] for each of its own files that is damaged.
    pub damage: Vec<Error>,
    /// Its ID, or `None` if a repair must give it a new one.
    pub instance: Option<InstanceId>,
    /// The shards whose state file is damaged, or names a spool that is missing.
    unusable_states: Vec<u32>,
}

impl IngestFiles {
    /// Looks at `dir`, and changes nothing. Returns `None` if it is not an ingest directory.
    pub fn read(dir: impl AsRef<Path>) -> Result<Option<IngestFiles>> {
        IngestFiles::read_in(&Options::new(), dir.as_ref())
    }

    pub(crate) fn read_in(options: &Options, path: &Path) -> Result<Option<IngestFiles>> {
        let dir = options.open_dir(path)?;
        let names = dir.list()?;
        let last_shard = names
            .iter()
            .filter_map(|name| manifest::shard_number(name))
            .max();
        let mut damage = Vec::new();
        let manifest = match read_manifest_bytes(&dir)? {
            Some(bytes) => recover_manifest(&dir, &bytes, &mut damage)?,
            None => {
                damage.push(Error::corrupt_file(
                    dir.join(manifest::FILE),
                    "the file is missing",
                ));
                None
            }
        };
        let count = match (manifest, last_shard) {
            (Some(manifest), _) => manifest.shards,
            (None, Some(last_shard)) => last_shard + 1,
            (None, None) => return Ok(None),
        };
        let mut files = IngestFiles {
            shards: Vec::new(),
            dead_letters: Vec::new(),
            missing_shards: Vec::new(),
            damage,
            instance: manifest.map(|manifest| InstanceId(manifest.instance)),
            unusable_states: Vec::new(),
        };
        for shard in 0..count {
            files.add_shard(options, &dir, shard, path.join(shard_name(shard)))?;
            if names.contains(&dead_letters_name(shard)) {
                files.dead_letters.push(path.join(dead_letters_name(shard)));
            }
        }
        // Without its state, nothing says which of a shard's numbers have been given out.
        if !files.unusable_states.is_empty() {
            files.instance = None;
        }
        Ok(Some(files))
    }

    fn add_shard(
        &mut self,
        options: &Options,
        dir: &Dir,
        shard: u32,
        folder: PathBuf,
    ) -> Result<()> {
        let is_missing = match options.open_dir(&folder) {
            Err(Error::NotFound { .. }) => true,
            folder => folder?.list()?.is_empty(),
        };
        match state::read(dir, shard) {
            Err(error @ Error::Corrupt { .. }) => {
                self.damage.push(error);
                self.unusable_states.push(shard);
            }
            Err(error) => return Err(error),
            Ok(_) if is_missing => self.unusable_states.push(shard),
            Ok(Some(state)) if self.instance.is_none() => {
                self.instance = Some(InstanceId::from_stored(state.instance));
            }
            Ok(_) => {}
        }
        if is_missing {
            self.missing_shards.push(folder.clone());
        }
        self.shards.push(folder);
        Ok(())
    }
}

/// The manifest, if it is intact or can be corrected.
fn recover_manifest(dir: &Dir, bytes: &[u8], damage: &mut Vec<Error>) -> Result<Option<Manifest>> {
    let flaw = match Manifest::decode(bytes) {
        Ok(manifest) => return Ok(Some(manifest)),
        Err(flaw) => flaw,
    };
    let (file, corrected) = (dir.join(manifest::FILE), Manifest::correct(bytes));
    if matches!(flaw, Flaw::Version(_)) && corrected.is_none() {
        return Err(Error::from_flaw(file, flaw));
    }
    damage.push(Error::corrupt_file(file, flaw));
    Ok(corrected)
}

/// Repairs the own files of the ingest directory `dir`, which must not be open, and returns its
/// instance ID. Each shard is a spool, for [`repair`](crate::inspect::repair).
///
/// With `new_instance`, later events get a new ID, as they must after a snapshot of the file system
/// is restored, and a missing shard is replaced by an empty one.
///
/// # Errors
///
/// [`Error::CannotResume`] if a shard is missing, unless `new_instance` is set.
pub fn repair_ingest(dir: impl AsRef<Path>, new_instance: bool) -> Result<InstanceId> {
    repair_ingest_with(&Options::new(), dir.as_ref(), new_instance)
}

pub(crate) fn repair_ingest_with(
    options: &Options,
    path: &Path,
    new_instance: bool,
) -> Result<InstanceId> {
    let dir = options.open_dir(path)?;
    let _lock = dir.lock()?;
    let Some(files) = IngestFiles::read_in(options, path)? else {
        let reason = format!("{path:?} is not an ingest directory");
        return Err(Error::CannotResume { reason });
    };
    if let Some(shard) = files.missing_shards.first().filter(|_| !new_instance) {
        return Err(missing_shard(shard));
    }
    let instance = match files.instance {
        Some(instance) if !new_instance => instance,
        _ => InstanceId(dir.random_id()),
    };
    if files.damage.is_empty() && !new_instance {
        return Ok(instance);
    }
    let manifest = Manifest {
        instance: instance.0,
        shards: files.shards.len() as u32,
    };
    write_manifest(&dir, &manifest)?;
    // The new ID must be durable before a shard can start its numbers again.
    dir.sync()?;
    for &shard in &files.unusable_states {
        dir.remove(state_name(shard))?;
    }
    for shard in &files.missing_shards {
        options.open(shard)?.close()?;
    }
    Ok(instance)
}
