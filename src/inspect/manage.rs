//! Finding spools, giving up records, and deleting a spool that need not open.

use std::ops::Range;
use std::path::{Path, PathBuf};

use super::dead_letters::find_worker_spools;
use super::salvage::Salvage;
use super::snapshot::Snapshot;
use crate::disk::Dir;
use crate::ingest::repair::IngestFiles;
use crate::log::directory::{self, Found};
use crate::log::names::{HARMLESS, META};
use crate::persister::skipped;
use crate::{Error, Options, Result, Spool};

/// The spools that `dir` stands for: an ingest directory's shards, whether or not they are there,
/// and their dead letters; the spools under a persister's log directory; or else `dir` itself.
///
/// # Errors
///
/// [`Error::Corrupt`] if one of an ingest directory's own files is damaged.
pub fn find_spools(dir: impl AsRef<Path>) -> Result<Vec<PathBuf>> {
    let path = dir.as_ref();
    let dir = match Dir::open(path) {
        Err(Error::NotFound { .. }) => return Ok(vec![path.into()]),
        dir => dir?,
    };
    if !matches!(
        directory::identify(&dir),
        Err(Error::Foreign { .. } | Error::Legacy { .. })
    ) {
        return Ok(vec![path.into()]);
    }
    if let Some(files) = IngestFiles::read(path)? {
        return match files.damage.into_iter().next() {
            Some(damage) => Err(damage),
            None => Ok([files.shards, files.dead_letters].concat()),
        };
    }
    if !dir.list()?.iter().any(|name| name == "spool") {
        return Ok(vec![path.into()]);
    }
    let parent = path.join("spool");
    let mut queues = Dir::open(&parent)?.list()?;
    queues.retain(|name| !HARMLESS.contains(&name.as_str()));
    queues.sort_unstable();
    // `spool` may also be someone's name for a bare spool.
    if queues.iter().any(|name| name == META) {
        return Ok(vec![parent]);
    }
    Ok(queues.iter().map(|name| parent.join(name)).collect())
}

/// The file that marks a backup's directory, and the subdirectory that has its spools.
pub(crate) const BACKUP_INDEX: &str = "backup";
pub(crate) const BACKUP_OPLOGS: &str = "oplog";

/// The spools of the backup in `dir`, oldest first, or `None` if `dir` is no backup. A backup starts
/// a new spool after each gap in its source's oplog.
pub fn find_backup_spools(dir: impl AsRef<Path>) -> Result<Option<Vec<PathBuf>>> {
    let is_backup = dir.as_ref().join(BACKUP_INDEX).is_file();
    is_backup
        .then(|| list_numbered(&dir.as_ref().join(BACKUP_OPLOGS)))
        .transpose()
}

/// The subdirectory of a cluster's capture that has a spool for each shard.
pub(crate) const SHARDS_DIRECTORY: &str = "shards";

/// The spools in which the capture of a sharded cluster in `dir` keeps each shard's entries until
/// they are merged, in the order of their creation. Any other spool has none.
pub fn find_shard_spools(dir: impl AsRef<Path>) -> Result<Vec<PathBuf>> {
    list_numbered(&dir.as_ref().join(SHARDS_DIRECTORY))
}

/// The paths in `parent` whose names begin with a digit, in order.
fn list_numbered(parent: &Path) -> Result<Vec<PathBuf>> {
    if !parent.is_dir() {
        return Ok(Vec::new());
    }
    let mut names = Dir::open(parent)?.list()?;
    names.retain(|name| name.starts_with(|c: char| c.is_ascii_digit()));
    names.sort_unstable();
    Ok(names.iter().map(|name| parent.join(name)).collect())
}

/// What [`advance`] did.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Advance {
    /// The records that it gave up. There are none if they were consumed already.
    pub passed: Range<u64>,
    /// The number of records that are still unread.
    pub depth: u64,
}

/// Gives up record `through_seq` of the spool in `dir`, which must not be open, and every one
/// before it. A persister goes on after records that were given up in this way, and no other.
///
/// # Errors
///
/// [`Error::OutOfRange`] if there is no such record, [`Error::HasConsumers`] if the spool has named
/// consumers, and the errors of [`Options::open`].
pub fn advance(dir: impl AsRef<Path>, through_seq: u64) -> Result<Advance> {
    advance_with(dir.as_ref(), through_seq, Spool::advance_to)
}

/// Like [`advance`], but every named consumer gives the records up too.
pub fn advance_all(dir: impl AsRef<Path>, through_seq: u64) -> Result<Advance> {
    advance_with(dir.as_ref(), through_seq, Spool::discard_before)
}

/// Like [`advance`], for one named consumer alone. The `depth` of the result is that consumer's lag.
///
/// # Errors
///
/// Also [`Error::InvalidConsumer`] if there is none of that name.
pub fn advance_consumer(dir: impl AsRef<Path>, name: &str, through_seq: u64) -> Result<Advance> {
    let spool = open(dir.as_ref())?;
    check_has_record(&spool, through_seq)?;
    check_has_consumer(&spool, name)?;
    let mut consumer = spool.consumer(name)?;
    let passed = consumer.position()..through_seq + 1;
    consumer.skip_to(passed.end)?;
    spool.close()?;
    let depth = spool.stats().write_seq + 1 - consumer.position();
    Ok(Advance { passed, depth })
}

/// Removes a named consumer from the spool in `dir`, which must not be open.
///
/// # Errors
///
/// [`Error::InvalidConsumer`] if there is none of that name, and the errors of [`Options::open`].
pub fn remove_consumer(dir: impl AsRef<Path>, name: &str) -> Result<()> {
    let spool = open(dir.as_ref())?;
    check_has_consumer(&spool, name)?;
    spool.remove_consumer(name)?;
    spool.close()
}

fn open(dir: &Path) -> Result<Spool> {
    Options::new().create(false).retaining_as_found().open(dir)
}

fn check_has_record(spool: &Spool, seq: u64) -> Result<()> {
    let write_seq = spool.stats().write_seq;
    if seq > write_seq {
        return Err(Error::OutOfRange { seq, write_seq });
    }
    Ok(())
}

fn check_has_consumer(spool: &Spool, name: &str) -> Result<()> {
    if spool
        .consumers()?
        .iter()
        .any(|consumer| consumer.name == name)
    {
        return Ok(());
    }
    Err(Error::InvalidConsumer {
        name: name.into(),
        reason: "the spool has none of that name",
    })
}

fn advance_with(
    dir: &Path,
    through_seq: u64,
    advance_to: fn(&Spool, u64) -> Result<()>,
) -> Result<Advance> {
    let spool = open(dir)?;
    check_has_record(&spool, through_seq)?;
    let passed = spool.stats().read_seq..through_seq + 1;
    advance_to(&spool, passed.end)?;
    spool.stop_retaining_before(passed.end)?;
    // On a full disk, this makes room for the note.
    spool.sync()?;
    // To name a consumed record is to accept that an outdated checkpoint misses it.
    let first = if passed.is_empty() { 1 } else { passed.start };
    skipped::note(&Dir::open(dir)?, &(first..passed.end))?;
    spool.close()?;
    Ok(Advance {
        passed,
        depth: spool.depth(),
    })
}

/// Deletes the spool in `dir`, which must not be open, even if it is damaged.
///
/// # Errors
///
/// Unless `force` is set: [`Error::NotDrained`] if it has unread records or dead letters, or the reason why
/// opening it would fail. A directory that is not a spool is always refused.
pub fn delete(dir: impl AsRef<Path>, force: bool) -> Result<()> {
    let dir = Dir::open(dir.as_ref())?;
    let _lock = dir.lock()?;
    match directory::identify(&dir) {
        Ok(Found::Nothing) => {
            return Err(Error::NotFound {
                dir: dir.path().into(),
            });
        }
        Ok(Found::Deleted) => {}
        Ok(Found::Spool(_)) | Err(Error::Corrupt { .. }) if force => {}
        Ok(Found::Spool(_)) => {
            let salvage = Salvage::of(&dir)?;
            let depth = salvage.end.write_seq + 1 - salvage.read_seq();
            if depth > 0 {
                return Err(Error::NotDrained {
                    dir: dir.path().into(),
                    depth,
                });
            }
            salvage.refusal.map_or(Ok(()), Err)?;
            for dir in find_worker_spools(&dir)? {
                match Snapshot::open(&dir).map(|snapshot| snapshot.summary().depth) {
                    Ok(0) | Err(Error::NotFound { .. }) => {}
                    Ok(depth) => return Err(Error::NotDrained { dir, depth }),
                    Err(error) => return Err(error),
                }
            }
        }
        Err(error) => return Err(error),
    }
    for shard in find_shard_spools(dir.path())? {
        match delete(shard, true) {
            Ok(()) | Err(Error::NotFound { .. } | Error::Foreign { .. }) => {}
            Err(error) => return Err(error),
        }
    }
    skipped::remove_all(&dir)?;
    directory::delete(&dir)
}
