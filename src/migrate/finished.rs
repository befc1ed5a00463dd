//! Repeating the cutover of a migration that has already had one.

use bson::Timestamp;

use super::control::open_directory;
use super::driver::remove_target_state;
use super::error::{MigrateError, Result};
use super::late_writes::check_no_late_writes;
use super::manifest::MigrationManifest;
use super::settings::Settings;
use super::state::{Goal, MigrationState};
use super::write_block::{WriteBlock, check_write_block};
use crate::mongo::error::Side;

/// A side that has been shut down, or whose user has been removed, is no obstacle unless there is
/// state to remove from it or a write block to set.
pub(super) fn recheck_finished(settings: &Settings) -> Result<()> {
    let (spool, monitor) = (settings.open_spool(false)?, &settings.monitor);
    let mut manifest = settings.require_manifest(Goal::Cutover)?;
    if settings.cutover.copies_users && !manifest.copies_users {
        let reason =
            "holds a migration that was finished without its users, and writes nothing more".into();
        return Err(MigrateError::OtherMigration {
            dir: settings.directory.clone(),
            reason,
        });
    }
    let try_connect = |side| match settings.reconnect(side, &manifest) {
        Err(error @ MigrateError::OtherMigration { .. }) => Err(error),
        result => Ok(result),
    };
    let (source, mut target) = (try_connect(Side::Source)?, try_connect(Side::Target)?);
    if manifest.resume_state == MigrationState::CleanUp {
        let mut session = target?;
        let outcome = remove_target_state(&spool, &mut session)?;
        manifest.record_state(manifest.resume_state.advance(outcome, Goal::Cutover))?;
        target = Ok(session);
    }
    let cutover_ts = manifest.cutover_ts.or(spool.last_write_ts()?);
    monitor.update(|it| (it.cutover_ts, it.is_verified) = (cutover_ts, manifest.is_verified));
    if let Some(cutover_ts) = cutover_ts {
        let checked = source.and_then(|mut source| {
            let oplog = settings.open_oplog(&source)?;
            check_no_late_writes((&mut source, &oplog), target, &settings.mapper, cutover_ts)
        });
        match monitor.map_cancellation(checked) {
            Err(error @ (MigrateError::WritesAfterCutover { .. } | MigrateError::Stopped)) => {
                return Err(error);
            }
            // A source that may be in use again is never blocked.
            Err(error) if settings.cutover.blocks_writes => return Err(error),
            Err(error) => monitor.update(|it| it.unchecked_reason = Some(error.to_string())),
            Ok(()) if settings.cutover.blocks_writes => {
                block_writes(settings, &manifest, cutover_ts)?
            }
            Ok(()) => {}
        }
    }
    Ok(spool.close()?)
}

/// The earlier cutover may have set no block, or have lifted it after a failure.
fn block_writes(
    settings: &Settings,
    manifest: &MigrationManifest,
    cutover_ts: Timestamp,
) -> Result<()> {
    let mut source = settings.reconnect(Side::Source, manifest)?;
    let target = settings.reconnect(Side::Target, manifest);
    check_write_block(&mut source)?;
    let block = WriteBlock {
        dir: open_directory(&settings.directory)?,
    };
    let oplog = settings.open_oplog(&source)?;
    let result = block.set(&mut source, &oplog).and_then(|()| {
        check_no_late_writes((&mut source, &oplog), target, &settings.mapper, cutover_ts)
    });
    block.end_cutover(settings, Goal::Cutover, result)
}
