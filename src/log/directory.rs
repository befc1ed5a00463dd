//! A spool's directory as a whole: telling what it holds, creating it and deleting it.

use std::io::ErrorKind;

use super::names::{self, CURSOR, DELETED, FINDER_FILE, HARMLESS, META, SPARE};
use super::retention_mark;
use crate::disk::{Dir, Mode};
use crate::error::{Error, Result};
use crate::format::consumer::WorkerFile;
use crate::format::cursor::{self, Slot, Slots};
use crate::format::meta::{self, Meta};
use crate::format::segment::SegmentName;
use crate::format::{Flaw, SpoolId, consumer};

pub(crate) enum Found {
    Spool(Meta),
    /// An empty directory, or a creation that did not finish.
    Nothing,
    /// A deletion that did not finish.
    Deleted,
}

/// Tells what `dir` holds, and refuses anything that is not ours to open.
pub(crate) fn identify(dir: &Dir) -> Result<Found> {
    let meta = read_if_file(dir, META, meta::MAX_LEN)?;
    let meta_flaw = match meta.map(|bytes| Meta::decode(&bytes)) {
        Some(Ok(meta)) => return Ok(Found::Spool(meta)),
        Some(Err(flaw @ Flaw::Version(_))) => return Err(Error::from_flaw(dir.join(META), flaw)),
        Some(Err(flaw)) => Some(flaw),
        None => None,
    };
    let names = dir.list()?;
    if meta_flaw.is_none() && names.iter().any(|name| name == DELETED) {
        return Ok(Found::Deleted);
    }
    let cursor_bytes = read_if_file(dir, CURSOR, cursor::FILE_LEN)?.unwrap_or_default();
    let slot = Slots::decode(&cursor_bytes).merged().ok();
    let has_segments = names.iter().any(|name| SegmentName::parse(name).is_some());
    let was_a_spool = match meta_flaw {
        Some(Flaw::Magic | Flaw::Short) => has_segments || slot.is_some(),
        Some(_) => true,
        // A drained spool has no segments, but to start afresh would give its numbers out again.
        None => has_segments || slot.is_some_and(|slot| slot.synced_seq > 0),
    };
    if was_a_spool {
        let reason = meta_flaw.map_or("the file is missing".into(), |flaw| flaw.to_string());
        return Err(Error::corrupt_file(dir.join(META), reason));
    }

    let is_ours = |name: &&str| names::is_temporary(name) || (*name == CURSOR && slot.is_some());
    let others = names
        .iter()
        .map(String::as_str)
        .filter(|name| !is_ours(name));
    refuse_foreign(dir, others).map(|()| Found::Nothing)
}

/// Another program's subdirectory may bear one of our names; it reads as bytes that are not ours.
pub(crate) fn read_if_file(dir: &Dir, name: &str, max_len: usize) -> Result<Option<Vec<u8>>> {
    match dir.read(name, max_len) {
        Err(error) if error.io_kind() == Some(ErrorKind::IsADirectory) => Ok(Some(vec![0])),
        bytes => bytes,
    }
}

/// Fails, saying what they are, if any of `names` is some other program's file.
pub(crate) fn refuse_foreign<'a>(dir: &Dir, names: impl Iterator<Item = &'a str>) -> Result<()> {
    let mut names: Vec<_> = names.filter(|name| !HARMLESS.contains(name)).collect();
    names.sort_unstable();
    let Some(first) = names.first() else {
        return Ok(());
    };
    if let Some(name) = names.iter().find(|name| names::is_go_diskqueue_file(name)) {
        let file = dir.join(name);
        return Err(Error::Legacy { file });
    }
    let holds = match names.len() {
        _ if names.iter().any(|name| name.starts_with("MANIFEST-")) => {
            "a Pebble or RocksDB database, which is not read or migrated".into()
        }
        1 => format!("{first:?}"),
        count => format!("{first:?} and {} more", count - 1),
    };
    let dir = dir.path().into();
    Err(Error::Foreign { dir, holds })
}

/// Removes the files of consumers that were removed, or never came to be. `meta` must be durable.
pub(super) fn remove_unlisted_consumers(dir: &Dir, meta: &Meta) -> Result<()> {
    remove_if(dir, |file| {
        consumer::name_of_file(file).is_some_and(|name| !meta.consumers.contains(&name))
    })
}

pub(super) fn remove_temporaries(dir: &Dir) -> Result<()> {
    remove_if(dir, names::is_temporary)
}

fn remove_if(dir: &Dir, matches: impl Fn(&str) -> bool) -> Result<()> {
    for name in dir.list()? {
        if matches(&name) {
            dir.remove(name)?;
        }
    }
    Ok(())
}

/// The segment files in `dir`, oldest first.
pub(crate) fn list_segments(dir: &Dir) -> Result<Vec<SegmentName>> {
    let names = dir.list()?;
    let mut segments: Vec<_> = names
        .iter()
        .filter_map(|name| SegmentName::parse(name))
        .collect();
    segments.sort_unstable();
    Ok(segments)
}

/// Creates an empty spool. It exists once `meta` does, so everything else comes first.
pub(super) fn create(dir: &Dir) -> Result<Meta> {
    let meta = Meta::new(SpoolId(dir.random_id()));
    dir.sync_ancestors()?;
    dir.replace(CURSOR, &Slots::encode_new(Slot::new(meta.id)))?;
    dir.sync()?;
    replace_meta(dir, &meta)?;
    Ok(meta)
}

/// Replaces `meta` atomically. It is durable once the directory is synced.
pub(crate) fn replace_meta(dir: &Dir, meta: &Meta) -> Result<()> {
    dir.replace(META, &meta.encode())
}

/// Deletes the spool in `dir`, whose lock the caller holds.
pub(crate) fn delete(dir: &Dir) -> Result<()> {
    match dir.rename(META, DELETED) {
        // A damaged spool may have no `meta` to rename.
        Err(error) if error.is_missing_file() => drop(dir.open_file(DELETED, Mode::Create)?),
        renamed => renamed?,
    }
    finish_delete(dir)?;
    dir.remove(FINDER_FILE)?;
    if !dir.remove_if_empty()? {
        tracing::info!(dir = ?dir.path(), "the directory is a mount point or holds other files, so it stays");
    }
    tracing::info!(dir = ?dir.path(), "deleted the spool");
    Ok(())
}

/// Removes the files of a spool that is marked as deleted.
pub(crate) fn finish_delete(dir: &Dir) -> Result<()> {
    // Were the mark lost, the spool would come back with records missing.
    dir.sync()?;
    for file in dir.list()? {
        if WorkerFile::DeadLetters.parse_name(&file).is_some() {
            delete(&dir.open_subdirectory(&file)?)?;
        }
    }
    remove_if(dir, |name| {
        let is_leftover = names::is_temporary(name) || names::is_set_aside(name);
        is_leftover
            || name == SPARE
            || consumer::parse_worker_name(name).is_some()
                && WorkerFile::DeadLetters.parse_name(name).is_none()
            || retention_mark::parse(name).is_some()
            || names::is_part_of_log(name)
    })?;
    // Were the mark to go first, what is left would look like a damaged spool.
    dir.sync()?;
    dir.remove(DELETED)
}
