//! The checkpoint and the spool that it names, which must agree through any crash.
//!
//! A spool is created before it is named, and deleted before its name is cleared. It is synced
//! before a stage is stored, and advanced only after `ckpt` is.

use std::ops::Range;
use std::path::{Path, PathBuf};

use bson::Timestamp;

use super::options::PersisterOptions;
use super::skipped::{self, QUEUE_PREFIX};
use super::transactions::Position;
use crate::error::Context;
use crate::format::timestamp::ShowTs;
use crate::oplog::checkpoint::{Checkpoint, CheckpointStore, Stage};
use crate::{Error, OpTime, Options, Result, Spool};

/// With its prefix, a queue name fits in a file name everywhere.
const MAX_NAME_LEN: usize = 200;

const START_AGAIN: &str = "clear the checkpoint and start the copy again";

pub(super) struct Progress {
    store: Box<dyn CheckpointStore>,
    /// The last checkpoint that is known to be stored.
    pub stored: Checkpoint,
    /// The last one given to the store. A store that fails may yet take effect, so the next builds
    /// on this one and never takes it back.
    attempted: Checkpoint,
    pub replica_set: String,
    pub spool: Option<Spool>,
    pub log_dir: PathBuf,
    options: Options,
}

impl Progress {
    pub fn open(
        options: &PersisterOptions,
        log_dir: &Path,
        replica_set: &str,
        mut store: Box<dyn CheckpointStore>,
    ) -> Result<Progress> {
        check_name(replica_set)?;
        let stored = store.load().map_err(|cause| Error::Checkpoint { cause })?;
        let stored = stored.unwrap_or_default();
        let mut progress = Progress {
            attempted: stored.clone(),
            stored,
            replica_set: replica_set.into(),
            store,
            spool: None,
            log_dir: std::path::absolute(log_dir).context("resolve", log_dir)?,
            options: options.spool.clone(),
        };
        match progress.stored.oplog_disk_queue.clone() {
            Some(_) if progress.stored.disk_replay_is_finished() => progress.finish_if_applied()?,
            Some(queue) => progress.reopen_spool(&queue)?,
            None if options.store_disk && progress.stored.stage == Stage::StoreDiskNoApply => {
                progress.create_spool(format!("{QUEUE_PREFIX}{replica_set}"))?;
            }
            None => {}
        }
        Ok(progress)
    }

    fn spool_path(&self, queue: &str) -> Result<PathBuf> {
        // The name may come from a store that others can write to.
        check_file_name(queue).map(|()| self.log_dir.join("spool").join(queue))
    }

    /// The name is always the same, so a crash before it is stored leaves no orphan.
    fn create_spool(&mut self, queue: String) -> Result<()> {
        let spool = self
            .options
            .clone()
            .create(true)
            .open(self.spool_path(&queue)?)?;
        if spool.stats().write_seq > 0 {
            return Err(cannot_resume(format!(
                "{:?} holds oplog entries, but no checkpoint names it. Restore the checkpoint, or \
                 delete that spool and start the copy again",
                spool.dir()
            )));
        }
        self.spool = Some(spool);
        self.update(|checkpoint| {
            checkpoint.oplog_disk_queue = Some(queue);
            checkpoint.spool_read_seq = Some(1);
        })
    }

    fn reopen_spool(&mut self, queue: &str) -> Result<()> {
        let path = self.spool_path(queue)?;
        let spool = match self.options.clone().create(false).open(&path) {
            Err(Error::NotFound { .. }) => return Err(self.explain_missing(queue, &path)),
            spool => spool?,
        };
        if let Some(finish_ts) = self.stored.oplog_disk_queue_apply_finish_ts
            && spool.last_write_ts()? != Some(finish_ts)
        {
            return Err(cannot_resume(format!(
                "the checkpoint says that {path:?} ends at {}, and it does not. Restore that \
                 spool, or {START_AGAIN}",
                ShowTs(finish_ts)
            )));
        }
        let (dir, stats) = (self.options.open_dir(&path)?, spool.stats());
        // A checkpoint of version 0.1.0 does not say where the spool should be.
        if let Some(seq) = self.stored.spool_read_seq {
            let missing = skipped::first_kept(&dir, seq)?..stats.read_seq;
            if !missing.is_empty() {
                return Err(self.explain_outdated(&spool, missing));
            }
        }
        // A crash may have come between storing `ckpt` and advancing, or cut the spool before it.
        let read_seq = match self.stored.ts() {
            Some(ts) => spool.find_after(ts)?.unwrap_or(stats.write_seq + 1),
            None => stats.read_seq,
        };
        self.spool = Some(spool);
        if self.stored.spool_read_seq != Some(read_seq) {
            self.update(|checkpoint| checkpoint.spool_read_seq = Some(read_seq))?;
        }
        skipped::remove_all(&dir)?;
        self.advance_spool()
    }

    fn explain_outdated(&self, spool: &Spool, missing: Range<u64>) -> Error {
        let mut times = String::new();
        if let Some(ts) = self.stored.ts() {
            times += &format!(" after {}", ShowTs(ts));
        }
        match spool.get(missing.end).ok().as_deref().and_then(OpTime::of) {
            Some(next) => times += &format!(" up to the one before {}", ShowTs(next.ts)),
            None => times += " up to its end",
        }
        let (path, first, last) = (spool.dir(), missing.start, missing.end - 1);
        cannot_resume(format!(
            "the checkpoint is older than the spool {path:?}, which no longer has records {first} \
             to {last}: its entries{times}. Restore the newer checkpoint, or delete the spool, \
             {START_AGAIN}. If the target has those entries, give them up with `oplog-spool \
             advance {path:?} --through-seq {last}`"
        ))
    }

    fn explain_missing(&self, queue: &str, path: &Path) -> Error {
        let log_dir = self.options.open_dir(&self.log_dir).ok();
        let is_there = |name: &&String| {
            log_dir
                .as_ref()
                .is_some_and(|dir| dir.file_len(name).is_ok())
        };
        let legacy_names = ["meta.dat", "000000.dat"].map(|suffix| format!("{queue}.{suffix}"));
        match legacy_names.iter().find(is_there) {
            Some(name) => Error::Legacy {
                file: self.log_dir.join(name),
            },
            None => cannot_resume(format!(
                "the checkpoint names the spool {path:?}, which is missing and has not been \
                 replayed. Check the log directory and its volume; if the spool is lost, \
                 {START_AGAIN}"
            )),
        }
    }

    fn update(&mut self, change: impl FnOnce(&mut Checkpoint)) -> Result<()> {
        change(&mut self.attempted);
        self.store
            .store(&self.attempted)
            .map_err(|cause| Error::Checkpoint { cause })?;
        let (from, to) = (self.stored.stage, self.attempted.stage);
        if from != to {
            tracing::info!(replica_set = ?self.replica_set, %from, %to, "the fetch stage changed");
        }
        self.stored = self.attempted.clone();
        Ok(())
    }

    /// Stores `stage`, unless it has been reached. Before the last, puts must have stopped.
    pub fn reach(&mut self, stage: Stage) -> Result<()> {
        if self.stored.stage >= stage {
            return Ok(());
        }
        let mut finish_ts = None;
        if let Some(spool) = &self.spool {
            spool.sync()?;
            if stage == Stage::StoreMemoryApply {
                finish_ts = spool.last_write_ts()?;
            }
        }
        self.update(|checkpoint| {
            if checkpoint.stage < stage {
                checkpoint.stage = stage;
                checkpoint.oplog_disk_queue_apply_finish_ts = finish_ts;
            }
        })
    }

    /// The last unacknowledged entry in the spool that is no later than `ts`.
    pub fn last_spooled_up_to(&self, ts: Timestamp) -> Result<Option<Position>> {
        let Some(spool) = &self.spool else {
            return Ok(None);
        };
        let stats = spool.stats();
        let next_seq = spool.find_after(ts)?.unwrap_or(stats.write_seq + 1);
        if next_seq <= stats.read_seq {
            return Ok(None);
        }
        let time = OpTime::of(&spool.get(next_seq - 1)?);
        Ok(time.map(|time| Position { time, next_seq }))
    }

    /// Stores that the entries up to `ts` are applied, and that the next run reads from `restart`.
    pub fn acknowledge(&mut self, ts: Timestamp, restart: Position) -> Result<()> {
        if Some(ts) <= self.stored.acknowledged() {
            return Ok(());
        }
        let has_spool = self.spool.is_some();
        self.update(|checkpoint| {
            if Some(ts) > checkpoint.acknowledged() {
                checkpoint.ckpt = Some(restart.time);
                checkpoint.applied = (restart.time.ts < ts).then_some(ts);
                checkpoint.spool_read_seq = has_spool.then_some(restart.next_seq);
            }
        })
    }

    /// Frees the records that the stored checkpoint no longer needs.
    pub fn advance_spool(&self) -> Result<()> {
        match (&self.spool, self.stored.spool_read_seq) {
            (Some(spool), Some(seq)) => spool.advance_to(seq),
            _ => Ok(()),
        }
    }

    /// Deletes the spool, if the checkpoint shows that it is no longer needed.
    pub fn finish_if_applied(&mut self) -> Result<()> {
        let queue = self.stored.oplog_disk_queue.as_deref();
        let Some(queue) = queue.filter(|_| self.stored.disk_replay_is_finished()) else {
            return Ok(());
        };
        let path = self.spool_path(queue)?;
        if let Some(spool) = &self.spool {
            // Its figures outlive it, and must not show a backlog.
            spool.advance_to(spool.stats().write_seq + 1)?;
        }
        let reopen = || self.options.clone().create(false).open(&path);
        match self.spool.take().map_or_else(reopen, Ok) {
            Ok(spool) => {
                skipped::remove_all(&self.options.open_dir(&path)?)?;
                spool.delete()?;
            }
            // An earlier attempt got this far.
            Err(Error::NotFound { .. }) => match self.options.open_dir(&path) {
                Err(Error::NotFound { .. }) => {}
                dir => drop(dir?.remove_if_empty()?),
            },
            Err(error) => return Err(error),
        }
        // Once the name is cleared, nothing would remove a folder that a power loss brought back.
        match self.options.open_dir(path.parent().unwrap_or(&path)) {
            Ok(dir) => dir.sync()?,
            Err(Error::NotFound { .. }) => {}
            Err(error) => return Err(error),
        }
        self.update(|checkpoint| {
            checkpoint.oplog_disk_queue = None;
            checkpoint.spool_read_seq = None;
        })?;
        tracing::info!(spool = ?path, "the disk replay is finished");
        Ok(())
    }
}

fn cannot_resume(reason: String) -> Error {
    Error::CannotResume { reason }
}

pub(super) fn check_name(replica_set: &str) -> Result<()> {
    match replica_set.len() {
        ..=MAX_NAME_LEN => check_file_name(replica_set),
        _ => Err(Error::InvalidName {
            name: replica_set.into(),
        }),
    }
}

/// A name must be one plain component of a path, on any system.
fn check_file_name(name: &str) -> Result<()> {
    let is_special = |c: char| c.is_control() || matches!(c, '/' | '\\' | ':');
    if matches!(name, "" | "." | "..") || name.contains(is_special) {
        return Err(Error::InvalidName { name: name.into() });
    }
    Ok(())
}
