//! Listing, resubmitting and purging dead letters, in a directory that may be in use.

use std::iter;
use std::path::{Path, PathBuf};

use super::select::Selection;
use super::snapshot::Snapshot;
use crate::delivery::{DeadLetterStore, LetterAssembler, LetterSet, StoredLetter};
use crate::disk::Dir;
use crate::format::consumer::WorkerFile;
use crate::format::manifest::dead_letters_name;
use crate::ingest::DeadLetter;
use crate::ingest::repair::IngestFiles;
use crate::{Error, Options, Result};

/// The dead letters of all of a spool's workers, or of all of an ingest directory's shards. It works
/// whether or not the directory is open, in this process or another.
///
/// ```
/// use oplog_spool::inspect::DeadLetters;
///
/// # let dir = tempfile::tempdir()?;
/// # let spool = oplog_spool::Spool::open(&dir)?;
/// let letters = DeadLetters::open(spool.dir())?;
/// for letter in letters.list()? {
///     println!("{}", letter?.reason);
/// }
/// letters.purge(|letter| letter.reason.contains("no such mailbox"))?;
/// letters.resubmit(|_| true)?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug)]
pub struct DeadLetters {
    dir: Dir,
    options: Options,
    /// `None` for a spool.
    shard_count: Option<u32>,
}

/// The worker or shard that a store belongs to.
#[derive(Clone)]
pub(super) enum Owner {
    Worker(String),
    Shard(u32),
}

impl DeadLetters {
    /// # Errors
    ///
    /// If `dir` is neither a spool nor an ingest directory.
    pub fn open(dir: impl AsRef<Path>) -> Result<DeadLetters> {
        DeadLetters::open_with(Options::new(), dir.as_ref())
    }

    pub(crate) fn open_with(options: Options, path: &Path) -> Result<DeadLetters> {
        let dir = options.open_dir(path)?;
        let ingest_files = IngestFiles::read_in(&options, path)?;
        if ingest_files.is_none() {
            Snapshot::of(&dir)?;
        }
        Ok(DeadLetters {
            dir,
            options,
            shard_count: ingest_files.map(|files| files.shards.len() as u32),
        })
    }

    /// The letters by worker or shard, and then oldest first. It changes nothing, and continues after
    /// an error for damaged or missing records.
    pub fn list(&self) -> Result<impl Iterator<Item = Result<DeadLetter>> + use<>> {
        let (dir, options) = (self.dir.clone(), self.options.clone());
        Ok(self.find_owners()?.into_iter().flat_map(move |owner| {
            let letters: Box<dyn Iterator<Item = _>> = match owner.list_letters(&dir, &options) {
                Ok(letters) => Box::new(letters.map(|pair| pair.map(|(letter, _)| letter))),
                Err(error) => Box::new(iter::once(Err(error))),
            };
            letters
        }))
    }

    /// Durably marks the letters that `filter` selects for another delivery, and returns their number.
    /// It skips holes, and letters that are resubmitted already.
    ///
    /// A running worker or shard takes them within about a second, and any other at its next start.
    /// Only its own worker gets a record, with its original sequence number and no attempts counted.
    /// An event is submitted again, and so gets a new key.
    ///
    /// # Errors
    ///
    /// The first error of reading or writing. Every other selected letter is marked all the same.
    pub fn resubmit(&self, mut filter: impl FnMut(&DeadLetter) -> bool) -> Result<u64> {
        self.apply_to_selected(
            |letter| letter.record().is_some() && !letter.is_resubmitted && filter(letter),
            DeadLetterStore::mark_resubmitted,
        )
    }

    /// Durably deletes the letters that `filter` selects, and returns their number. Their disk space is
    /// freed once no older letter is left.
    ///
    /// # Errors
    ///
    /// The first error of reading or writing. Every other selected letter is deleted all the same.
    pub fn purge(&self, filter: impl FnMut(&DeadLetter) -> bool) -> Result<u64> {
        self.apply_to_selected(filter, DeadLetterStore::remove_letters)
    }

    fn apply_to_selected(
        &self,
        mut filter: impl FnMut(&DeadLetter) -> bool,
        apply: fn(&DeadLetterStore, &LetterSet) -> Result<()>,
    ) -> Result<u64> {
        let (mut letter_count, mut result) = (0, Ok(()));
        for owner in self.find_owners()? {
            let mut selected = LetterSet::default();
            match owner.list_letters(&self.dir, &self.options) {
                Err(error) => result = result.and(Err(error)),
                Ok(letters) => {
                    for pair in letters {
                        match pair {
                            Ok((letter, stored)) if filter(&letter) => {
                                selected.insert(&stored);
                                letter_count += 1;
                            }
                            Ok(_) => {}
                            Err(error) => result = result.and(Err(error)),
                        }
                    }
                }
            }
            if !selected.is_empty() {
                result = result.and(apply(&owner.get_store(&self.dir, &self.options), &selected));
            }
        }
        result.map(|()| letter_count)
    }

    fn find_owners(&self) -> Result<Vec<Owner>> {
        Ok(match self.shard_count {
            Some(count) => (0..count).map(Owner::Shard).collect(),
            None => find_workers(&self.dir)?.map(Owner::Worker).collect(),
        })
    }
}

/// The workers in `dir` that have a spool of dead letters, in the order of their names.
fn find_workers(dir: &Dir) -> Result<impl Iterator<Item = String> + use<>> {
    let mut files = dir.list()?;
    files.sort_unstable();
    Ok(files
        .into_iter()
        .filter_map(|file| WorkerFile::DeadLetters.parse_name(&file)))
}

/// The spools in which the workers of the spool in `dir` keep their dead letters.
pub(super) fn find_worker_spools(dir: &Dir) -> Result<Vec<PathBuf>> {
    let names = find_workers(dir)?.map(|name| WorkerFile::DeadLetters.get_name(&name));
    Ok(names.map(|name| dir.join(name)).collect())
}

impl Owner {
    fn get_store(&self, dir: &Dir, options: &Options) -> DeadLetterStore {
        let name = match self {
            Owner::Worker(name) => WorkerFile::DeadLetters.get_name(name),
            Owner::Shard(shard) => dead_letters_name(*shard),
        };
        DeadLetterStore::new(dir.clone(), name, options)
    }

    /// Reads its letters without the store's lock.
    pub fn list_letters(
        &self,
        dir: &Dir,
        options: &Options,
    ) -> Result<impl Iterator<Item = Result<(DeadLetter, StoredLetter)>> + use<>> {
        let store = self.get_store(dir, options);
        let (resubmitted, removed) = (store.read_resubmitted()?, store.read_removed()?);
        let snapshot = match store
            .open_spool_directory()
            .and_then(|dir| Snapshot::of(&dir))
        {
            Err(Error::NotFound { .. }) => None,
            snapshot => Some(snapshot?),
        };
        let store_id = snapshot.as_ref().map(|snapshot| snapshot.summary().id);
        let mut assembler = LetterAssembler::new(store_id.unwrap_or_default());
        let selection = Selection {
            skip_damage: true,
            ..Selection::default()
        };
        let batches = snapshot.map(|snapshot| snapshot.select(selection));
        let owner = self.clone();
        Ok(batches
            .transpose()?
            .into_iter()
            .flatten()
            .flat_map(move |batch| {
                let batch = match batch {
                    Ok(batch) => batch,
                    // They were removed during the listing.
                    Err(Error::Reclaimed { .. }) => return Vec::new(),
                    Err(error) => return vec![Err(error)],
                };
                let mut letters = Vec::new();
                for record in batch.owned_records() {
                    if let Some(stored) = assembler.push_record(record)
                        && !removed.contains(&stored)
                    {
                        let mut letter = DeadLetter::from_stored(&stored);
                        letter.is_resubmitted = resubmitted.contains(&stored);
                        match &owner {
                            Owner::Worker(name) => letter.worker = Some(name.clone()),
                            Owner::Shard(shard) => letter.shard = Some(*shard),
                        }
                        letters.push(Ok((letter, stored)));
                    }
                }
                letters
            }))
    }
}
