//! Making the source reject user writes during a cutover, with `setUserWriteBlockMode`.

use std::time::Duration;

use bson::doc;

use super::error::{MigrateError, Result};
use super::privileges::has_cluster_action;
use super::settings::Settings;
use super::state::Goal;
use crate::concurrency::Deadline;
use crate::disk::Dir;
use crate::log::slot_file::SlotFile;
use crate::mongo::error::Side;
use crate::mongo::probes::{Version, build_status_command};
use crate::mongo::retry::RetryPolicy;
use crate::mongo::session::Session;
use crate::source::deployment::Source;

pub(super) const WRITE_BLOCK_COMMAND: &str = "setUserWriteBlockMode";
/// The value of `repl.userWriteBlockMode` in `serverStatus` while writes are blocked.
const MODE_ENABLED: f64 = 2.0;

/// It exists while the source may have a block that an unfinished cutover has set, and holds the id
/// of the session that sent the command.
const MARKER_FILE: &str = "migration.block";

/// That file gets this name once the cutover has succeeded, so that only a reversal lifts the block.
const FINAL_MARKER_FILE: &str = "migration.blocked";

/// The block that a migration sets on its source. The caller must have the directory's spool open.
pub(super) struct WriteBlock {
    pub dir: Dir,
}

/// Fails if the source cannot block writes, or its user may not.
pub(super) fn check_write_block(source: &mut Session) -> Result<()> {
    let reason = if source.get_feature_version()? < Version::V6_0 {
        "it can block writes only with featureCompatibilityVersion 6.0 or later"
    } else if !has_cluster_action(source, WRITE_BLOCK_COMMAND)? {
        "to block writes, its user needs the privilege setUserWriteBlockMode on the cluster"
    } else {
        return Ok(());
    };
    Err(Side::Source.permanent_error(reason).into())
}

impl WriteBlock {
    /// Whether an unfinished cutover may have set it.
    pub fn is_pending(&self) -> bool {
        self.dir.join(MARKER_FILE).exists()
    }

    /// Whether any cutover of this migration may have set it.
    pub fn is_owned(&self) -> bool {
        self.is_pending() || self.dir.join(FINAL_MARKER_FILE).exists()
    }

    /// A block that another client has set is not taken over, so it is never lifted.
    pub fn set(&self, source: &mut Session, oplog: &Source) -> Result<()> {
        if !self.is_pending() && is_blocked(oplog)? {
            tracing::warn!("the source already blocks writes, and will even if the cutover fails");
            return Ok(());
        }
        SlotFile::open(&self.dir, MARKER_FILE)?.store(source.id())?;
        send_command(source, true)
    }

    /// Leaves the block in place for good if `result` is `Ok`, and lifts it otherwise. Where
    /// `goal` is to replicate, it retries until a stop, and otherwise until the retry timeout.
    pub fn end_cutover(&self, settings: &Settings, goal: Goal, result: Result<()>) -> Result<()> {
        if !self.is_pending() {
            return result;
        }
        let Err(cause) = result else {
            if self.dir.rename(MARKER_FILE, FINAL_MARKER_FILE).is_err() {
                self.dir.discard(MARKER_FILE);
            }
            return Ok(());
        };
        let (monitor, deadline) = (
            &settings.monitor,
            Deadline::after(settings.finish_retry_time),
        );
        let should_retry = |error: &MigrateError| {
            let outage = format!("the write block has not been lifted: {error}");
            monitor.update(|progress| progress.outage = Some(outage));
            let is_following = goal == Goal::Replicate && !monitor.cancellation.is_cancelled();
            error.is_retryable() && (is_following || !deadline.has_passed())
        };
        let policy = RetryPolicy::new(Duration::MAX, &Default::default());
        match policy.retry_operation(|_| self.lift(&settings.source_uri), should_retry) {
            Ok(()) => Err(cause),
            Err(error) => Err(MigrateError::WritesStillBlocked {
                cause: cause.into(),
                reason: error.to_string(),
            }),
        }
    }

    /// It uses a new connection, because a stop has ended the migration's own.
    pub fn lift(&self, source_uri: &str) -> Result<()> {
        let mut source = Session::connect(Side::Source, source_uri, Default::default())?;
        // A damaged file must not keep the block in place.
        let session_id = SlotFile::read(&self.dir, MARKER_FILE).ok().flatten();
        // The command that sets the block may still be waiting for a lock.
        source.kill_session(&session_id.unwrap_or_default())?;
        send_command(&mut source, false)?;
        self.dir.discard(MARKER_FILE);
        self.dir.discard(FINAL_MARKER_FILE);
        Ok(())
    }
}

/// A `mongos` does not report it, so each shard is asked.
pub(super) fn is_blocked(source: &Source) -> Result<bool> {
    let modes = source.query_oplogs(|oplog| {
        let status = oplog.start_session()?.run_admin(build_status_command())?;
        // The server reports 0 if another operation holds its global lock.
        let mode = status
            .get_number("repl.userWriteBlockMode")
            .filter(|&it| it > 0.0);
        mode.ok_or_else(|| {
            Side::Source.transient_error("it does not report whether it blocks writes")
        })
    })?;
    Ok(modes.iter().all(|&mode| mode == MODE_ENABLED))
}

fn send_command(source: &mut Session, is_blocked: bool) -> Result<()> {
    source.run_admin(doc! { WRITE_BLOCK_COMMAND: 1, "global": is_blocked })?;
    Ok(())
}
