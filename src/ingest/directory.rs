//! Opening an ingest directory: its shards, their states, and the file that counts them.

use std::path::Path;

use bson::Uuid;

use super::instance::InstanceId;
use super::options::IngestOptions;
use super::provenance::{Provenance, wrong_spool};
use super::state::{self, StateFile};
use crate::disk::{Dir, Lock};
use crate::format::manifest::{self, FILE as MANIFEST, Manifest, shard_name};
use crate::format::shard_state::ShardState;
use crate::log::directory as spool_directory;
use crate::{Error, Result, Spool};

const DEFAULT_SHARDS: u32 = 8;

pub(super) struct Directory {
    pub lock: Lock,
    pub instance: InstanceId,
    pub shards: Vec<OpenShard>,
}

pub(super) struct OpenShard {
    pub spool: Spool,
    pub state: StateFile,
    pub provenance: Provenance,
}

/// A shard that may be opened, with its state as the last run left it.
struct CheckedShard {
    spool: Spool,
    state: ShardState,
    provenance: Provenance,
    is_copy: bool,
}

pub(super) fn read_manifest_bytes(dir: &Dir) -> Result<Option<Vec<u8>>> {
    spool_directory::read_if_file(dir, MANIFEST, manifest::LEN + 1)
}

/// It is durable once the directory is synced.
pub(super) fn write_manifest(dir: &Dir, manifest: &Manifest) -> Result<()> {
    dir.replace(MANIFEST, &manifest.encode())
}

pub(super) fn open(options: &IngestOptions, path: &Path) -> Result<Directory> {
    if let Some(count) = options
        .shards
        .filter(|count| !(1..=manifest::MAX_SHARDS).contains(count))
    {
        return Err(Error::InvalidShardCount { count });
    }
    let dir = options.spool.open_or_create_dir(path)?;
    let lock = dir.lock()?;
    let stored = read_manifest_bytes(&dir)?;
    let (mut manifest, spools) = match &stored {
        Some(bytes) => {
            let manifest = Manifest::decode(bytes)
                .map_err(|flaw| Error::from_flaw(dir.join(MANIFEST), flaw))?;
            (manifest, open_shards(options, &dir, manifest.shards)?)
        }
        None if options.spool.create => create(options, &dir)?,
        None => {
            return Err(Error::NotFound {
                dir: dir.path().into(),
            });
        }
    };

    let mut checked = Vec::new();
    for (shard, spool) in (0..).zip(spools) {
        checked.push(check_shard(options, &dir, &manifest, shard, spool)?);
    }
    if checked.iter().any(|shard| shard.is_copy) {
        let old = InstanceId(manifest.instance);
        manifest.instance = dir.random_id();
        write_manifest(&dir, &manifest)?;
        let new = InstanceId(manifest.instance);
        tracing::warn!(dir = ?dir.path(), %old, %new, "the directory is a copy or a restored backup, so it has a new instance ID");
    }
    // After a kill too, the ID must be durable before a state names it or a key is made from it.
    dir.sync()?;

    let mut shards = Vec::new();
    for CheckedShard {
        spool,
        mut state,
        provenance,
        ..
    } in checked
    {
        // A directory that is new has no original, so any copy of it will share this run's events.
        if stored.is_some() {
            state::begin_run(
                &mut state,
                Uuid::from_bytes(manifest.instance),
                &spool.stats(),
            );
        }
        let state = StateFile::open(&dir, provenance.shard, state)?;
        shards.push(OpenShard {
            spool,
            state,
            provenance,
        });
    }
    Ok(Directory {
        lock,
        instance: InstanceId(manifest.instance),
        shards,
    })
}

/// Refuses a spool that is not the shard's, or whose next records are not.
fn check_shard(
    _options: &IngestOptions,
    dir: &Dir,
    manifest: &Manifest,
    shard: u32,
    spool: Spool,
) -> Result<CheckedShard> {
    let (spool_id, stats) = (spool.id(), spool.stats());
    let mut provenance = Provenance {
        shard,
        shard_count: manifest.shards,
        imported: Vec::new(),
    };
    let (state, is_copy) = match state::read(dir, shard)? {
        Some(state) if state.spool_id != spool_id => return Err(wrong_spool(spool.dir())),
        Some(mut state) => {
            let is_copy = state::is_copy(dir, shard, &state, &stats);
            // A backup may have read the state file before the shard's last events were written.
            if !is_copy {
                state::note_imports(&mut state, &stats);
            }
            (state, is_copy)
        }
        None => {
            provenance.check_last_event(&spool)?;
            (
                state::initial(spool_id, Uuid::from_bytes(manifest.instance)),
                false,
            )
        }
    };
    provenance.imported.clone_from(&state.imported);
    provenance.check_next_records(&spool)?;
    Ok(CheckedShard {
        spool,
        state,
        provenance,
        is_copy,
    })
}

pub(super) fn missing_shard(dir: &Path) -> Error {
    Error::CannotResume {
        reason: format!(
            "the shard {dir:?} is missing. Check its volume, or restore it. If its events are \
             lost, `oplog-spool repair --apply --new-instance` lets the other shards go on"
        ),
    }
}

fn open_shards(options: &IngestOptions, dir: &Dir, count: u32) -> Result<Vec<Spool>> {
    if let Some(asked) = options.shards.filter(|&asked| asked != count) {
        let reason = format!(
            "{:?} has {count} shards, not {asked}, and another count would reorder tenants' events. \
             To change it, run with {count} and no new events until every shard is delivered, \
             then start in a new directory",
            dir.path()
        );
        return Err(Error::CannotResume { reason });
    }
    let open = |shard| match options
        .shard_options(false)
        .open(dir.join(shard_name(shard)))
    {
        Err(Error::NotFound { dir }) => Err(missing_shard(&dir)),
        spool => spool,
    };
    (0..count).map(open).collect()
}

/// The manifest comes after the shards, so that a crash before it leaves only empty ones.
fn create(options: &IngestOptions, dir: &Dir) -> Result<(Manifest, Vec<Spool>)> {
    let names = dir.list()?;
    if names.contains(&manifest::state_name(0)) {
        return Err(Error::corrupt_file(
            dir.join(MANIFEST),
            "the file is missing",
        ));
    }
    let (shards, others): (Vec<&str>, _) = names
        .iter()
        .map(String::as_str)
        .partition(|name| name.starts_with("shard-"));
    spool_directory::refuse_foreign(
        dir,
        others
            .into_iter()
            .filter(|name| name.strip_suffix(".tmp") != Some(MANIFEST)),
    )?;
    for name in shards {
        match options.shard_options(false).open(dir.join(name)) {
            Ok(spool) if spool.stats().write_seq > 0 => {
                return Err(Error::corrupt_file(
                    dir.join(MANIFEST),
                    "the file is missing, though shards have events",
                ));
            }
            Ok(_) | Err(Error::NotFound { .. }) => {}
            Err(error) => return Err(error),
        }
    }
    let manifest = Manifest {
        instance: dir.random_id(),
        shards: options.shards.unwrap_or(DEFAULT_SHARDS),
    };
    let create = |shard| {
        options
            .shard_options(true)
            .open(dir.join(shard_name(shard)))
    };
    let spools = (0..manifest.shards).map(create).collect::<Result<_>>()?;
    write_manifest(dir, &manifest)?;
    Ok((manifest, spools))
}
