//! Replaying a range of a spool, with every check that a spool allows.

use std::cell::Cell;
use std::path::{Path, PathBuf};
use std::thread;
use std::time::{Duration, UNIX_EPOCH};

use super::options::ReplayOptions;
use super::progress::Monitor;
use super::range::{check_start_before_dump, clamp_dump_end, resume_selection};
use super::replayer::Replayer;
use super::target::Target;
use crate::inspect::{Selected, Selection, Snapshot, Summary};
use crate::log::batch::Record;
use crate::target::error::{ReplayError, Result};

/// How soon a stop is noticed while an entry is delayed.
const DELAY_POLL_INTERVAL: Duration = Duration::from_millis(50);

/// A started replay of a spool. It takes no lock and consumes nothing.
#[derive(Debug)]
pub struct SpoolReplay {
    replayer: Replayer,
    batches: Selected,
    selection: Selection,
    summary: Summary,
    delay: Duration,
    /// What is needed to check the end of the range, if it may not be in the spool yet.
    end_check: Option<(ReplayOptions, Target, PathBuf, Selection)>,
}

/// How [`SpoolReplay::run_until`] ended. A majority of the target has every entry that it has read.
#[derive(Debug)]
#[must_use = "the range may be incomplete, and the replayer must be finished"]
pub enum ReplayOutcome {
    /// It has reached the end of the range.
    Completed(Replayer),
    /// It was stopped before that.
    Stopped(Replayer),
}

impl ReplayOptions {
    /// Starts to replay the range `selection` of the spool in `directory`, or resumes within it. The
    /// filter is that of these options. All checks come before the first write, and before another
    /// replayer of this spool is stopped.
    ///
    /// # Errors
    ///
    /// [`ReplayError::InvalidRange`] if the spool does not cover the range, or the range starts
    /// after [`ReplayOptions::copy_ended`]. [`ReplayError::CannotResume`] if it does not continue
    /// the stored position. Also those of [`ReplayOptions::check_spool`].
    pub fn start_spool(
        mut self,
        mut target: Target,
        directory: impl AsRef<Path>,
        mut selection: Selection,
    ) -> Result<SpoolReplay> {
        let has_other_filter =
            !selection.filter.takes_everything() && selection.filter != self.mapper.filter;
        if has_other_filter
            || selection.namespace.is_some()
            || selection.only_ddl
            || selection.tail.is_some()
        {
            let reason = "a replay supports no `namespace`, `only_ddl` or `tail` in its selection, and only the filter of its options".into();
            return Err(ReplayError::InvalidRange { reason });
        }
        let mut spool = open_snapshot(directory.as_ref())?;
        let (summary, to_ts) = (spool.summary().clone(), selection.to_ts);
        let source = summary.id.to_string();
        let position = target.position(&source)?.unwrap_or_default();
        match (position.applied, self.copy_ended) {
            (Some(applied), _) if !self.restart => {
                resume_selection(&mut selection, position, applied, &mut spool)?
            }
            (_, Some(end)) => check_start_before_dump(&selection, end, &mut spool)?,
            _ => {}
        }
        self.copy_ended = self.copy_ended.map(|end| clamp_dump_end(end, &summary));
        let batches = spool
            .select(selection.clone())
            .map_err(ReplayError::Spool)?;
        check_coverage(&selection, &summary, &batches)?;

        // The check for split transactions needs the bound as a timestamp.
        let mut checked = selection.clone();
        if checked.to_ts != to_ts {
            (checked.to_seq, checked.to_ts) = (None, to_ts);
        }
        let options = self.check_spool(
            &mut target,
            &mut open_snapshot(directory.as_ref())?,
            &checked,
        )?;
        let mut end_check = None;
        if selection.follow && to_ts.is_some() {
            checked.follow = false;
            let target = Target::new(target.session.fork()?)?;
            end_check = Some((options.clone(), target, directory.as_ref().into(), checked));
        }
        Ok(SpoolReplay {
            replayer: options.start(target, &source)?,
            batches,
            selection,
            summary,
            delay: options.delay,
            end_check,
        })
    }
}

impl SpoolReplay {
    /// A handle to its progress, for other threads.
    pub fn monitor(&self) -> Monitor {
        self.replayer.monitor()
    }

    /// Applies the range until it ends, or `should_stop` returns `true` between two batches or during
    /// a delay. After an error, start again to resume.
    pub fn run_until(mut self, should_stop: impl Fn() -> bool) -> Result<ReplayOutcome> {
        let is_stopped = Cell::new(false);
        let read_batch = |_| {
            is_stopped.set(should_stop());
            let next = if is_stopped.get() {
                None
            } else {
                self.batches.next()
            };
            let batch = next.transpose().map_err(ReplayError::Spool)?;
            // A run that follows may not have seen a record until now.
            check_coverage(&self.selection, &self.summary, &self.batches).map(|()| batch)
        };
        let wait_until_due = |replayer: &mut Replayer, record: Record<'_>| {
            while !is_due(record, self.delay) && !is_stopped.get() {
                replayer.flush()?;
                thread::sleep(DELAY_POLL_INTERVAL);
                is_stopped.set(should_stop());
            }
            Ok(!is_stopped.get())
        };
        self.replayer.push_batches(read_batch, wait_until_due)?;
        if is_stopped.get() {
            return Ok(ReplayOutcome::Stopped(self.replayer));
        }
        if let Some((options, mut target, directory, checked)) = self.end_check {
            _ = options.check_spool(&mut target, &mut open_snapshot(&directory)?, &checked)?;
        }
        Ok(ReplayOutcome::Completed(self.replayer))
    }
}

/// A `ts` has whole seconds, so the delay counts from the end of its second.
fn is_due(record: Record<'_>, delay: Duration) -> bool {
    delay.is_zero()
        || record.ts().is_none_or(|ts| {
            let now = UNIX_EPOCH.elapsed().unwrap_or_default();
            now.saturating_sub(delay).as_secs() > u64::from(ts.time)
        })
}

fn open_snapshot(directory: &Path) -> Result<Snapshot> {
    Snapshot::open(directory).map_err(ReplayError::Spool)
}

fn check_coverage(selection: &Selection, summary: &Summary, batches: &Selected) -> Result<()> {
    let last = summary.write_seq;
    let is_past_end = selection.to_seq > Some(last) || selection.from_seq > Some(last + 1);
    let problem = match selection.find_coverage_problem(summary, batches.ts_span()) {
        Some(problem) => problem,
        None if is_past_end && !selection.follow => format!("the spool ends with record {last}"),
        None => return Ok(()),
    };
    let reason = format!("{problem}. Move that bound, or omit it to replay what there is");
    Err(ReplayError::InvalidRange { reason })
}
