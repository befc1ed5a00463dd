//! One attempt to run a migration: its connections, threads and retries. A requested cutover that
//! fails ends the attempt, and the next one follows the source again.

use std::thread;
use std::time::Duration;

use parking_lot::Mutex;

use super::context::MigrationContext;
use super::control::RequestListener;
use super::driver::run_state_machine;
use super::error::{MigrateError, Result};
use super::manifest::MigrationManifest;
use super::preflight::check_distinct;
use super::settings::Settings;
use super::state::{CutoverOptions, Goal};
use super::verify::store::read_unverified_seq;
use super::watchdog::{enforce_retry_timeout, watch_request};
use super::write_block::WriteBlock;
use crate::Spool;
use crate::capture::{self, Capturer};
use crate::disk::Dir;
use crate::mongo::error::Side;
use crate::mongo::session::Session;
use crate::mongo::workers::propagate_panic;
use crate::source::deployment::Source;

/// It is short because it is part of the cutover's downtime.
const POLL_INTERVAL: Duration = Duration::from_millis(2);

pub(super) struct Attempt {
    /// Its monitor stops only this attempt.
    pub settings: Settings,
    pub manifest: MigrationManifest,
    pub source: Session,
    /// `None` if it has yet to be reached. The capture does not wait for that.
    pub target: Option<Session>,
}

/// What all the attempts of one run share.
pub(super) struct Resources {
    pub spool: Spool,
    pub listener: RequestListener,
    pub write_block: WriteBlock,
    pub dir: Dir,
    /// It is emptied once these have been dropped from the target.
    pub recopied_names: Mutex<Vec<String>>,
}

impl Attempt {
    /// Runs the state machine beside the capture and the watchdog. The first to end stops the others.
    pub fn run(self, goal: Goal, resources: &Resources) -> Result<()> {
        let (monitor, timeout) = (
            self.settings.monitor.clone(),
            self.settings.finish_retry_time,
        );
        let oplog = self.settings.open_oplog(&self.source)?;
        let mut capturer = Capturer::new(oplog.clone(), &resources.spool)
            .shard_options(self.settings.build_spool_options());
        if let Some(reversal) = &self.settings.reversal
            && resources.spool.stats().write_seq == 0
        {
            capturer = capturer.start_at(reversal.get_start_ts());
        }
        let capture_monitor = capturer.monitor();
        monitor.attach_capture(capturer.monitor());
        thread::scope(|scope| {
            let stop_guard = monitor.cancellation.drop_guard_ref();
            let capture = scope.spawn(|| {
                let _stop_guard = monitor.cancellation.drop_guard_ref();
                capturer.run()
            });
            let watchdog = scope.spawn(|| match goal {
                Goal::Cutover => enforce_retry_timeout(&monitor, timeout),
                Goal::Replicate => watch_request(&monitor, timeout, &resources.listener),
            });
            let result = self.run_with_retries(goal, resources, oplog, &capture_monitor);
            let result = monitor.map_cancellation(result);
            drop(stop_guard);
            let watchdog_error = propagate_panic(watchdog.join());
            let capture_error = propagate_panic(capture.join()).err().map(Into::into);
            result.map_err(|error| watchdog_error.or(capture_error).unwrap_or(error))
        })
    }

    fn run_with_retries(
        self,
        goal: Goal,
        resources: &Resources,
        oplog: Source,
        capture: &capture::Monitor,
    ) -> Result<()> {
        let (settings, manifest, mut source) = (self.settings, self.manifest, self.source);
        let monitor = &settings.monitor;
        // The copy must not begin before the spool's start is durable.
        while capture.progress().ready_at.is_none() {
            if monitor.cancellation.is_cancelled() {
                return Err(MigrateError::Stopped);
            }
            thread::sleep(POLL_INTERVAL);
        }
        let connect_target = || {
            let mut target = settings.reconnect(Side::Target, &manifest)?;
            check_distinct(&mut source, &mut target, &settings.mapper).map(|()| target)
        };
        let target = match self.target {
            Some(target) => target,
            None => monitor.retry_operation(connect_target)?,
        };
        let mut context = MigrationContext {
            source_feature_version: monitor
                .retry_operation(|| Ok(source.get_feature_version()?))?,
            oplog,
            goal,
            options: CutoverOptions {
                blocks_writes: goal == Goal::Cutover && settings.cutover.blocks_writes,
                ..settings.cutover
            },
            unverified_seq: read_unverified_seq(&resources.dir)
                .filter(|_| settings.cutover.verifies),
            dir: &resources.dir,
            recopied_names: &resources.recopied_names,
            manifest,
            spool: resources.spool.clone(),
            listener: &resources.listener,
            write_block: &resources.write_block,
            source,
            target,
            mapper: settings.mapper.clone(),
            monitor: monitor.clone(),
            cutover_start: None,
            diverged_names: Default::default(),
            reversal: settings.reversal.as_deref(),
        };
        monitor.retry_operation(|| run_state_machine(&mut context))
    }
}
