//! The output of the long-running commands: log lines, a progress bar and metrics.

mod http;
mod metrics;

use std::collections::HashSet;
use std::fmt::Display;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};
use std::{panic, thread};

use anyhow::{Context, Result};
use indicatif::ProgressBar;
use oplog_spool::Spool;
use oplog_spool::bson::DateTime;
use oplog_spool::capture::ShardProgress;
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::flag;

use self::http::Endpoints;
pub use self::metrics::Metrics;
use crate::remaining_time::RemainingTime;
use crate::show;

/// How soon a signal or the job's end is noticed. Both are part of a cutover's downtime.
const POLL_INTERVAL: Duration = Duration::from_millis(10);

/// Prints lines of the form `label: time member: text`.
pub struct Reporter {
    /// Empty until a member has replied.
    pub member: String,
    pub metrics: Metrics,
    /// The spool that `/persist` describes.
    pub spool: Option<Spool>,
    pub line_interval: Duration,
    endpoints: Option<Endpoints>,
    bar: ProgressBar,
    /// For the log lines, which are printed without a terminal too.
    remaining_time: RemainingTime,
    bar_title: Option<String>,
    /// The label and the stage of the last status, and when one was last printed.
    last_status: (&'static str, Option<String>),
    printed_at: Instant,
    announced: HashSet<&'static str>,
}

impl Reporter {
    /// Runs `command`, and adds the time and the member to its error.
    pub fn run(
        listen: Option<&str>,
        command: impl FnOnce(&mut Reporter) -> Result<()>,
    ) -> Result<()> {
        let mut reporter = Reporter {
            member: String::new(),
            metrics: Metrics::default(),
            spool: None,
            line_interval: Duration::from_secs(10),
            endpoints: listen.map(Endpoints::bind).transpose()?,
            bar: ProgressBar::hidden(),
            remaining_time: RemainingTime::default(),
            bar_title: None,
            last_status: ("progress", None),
            printed_at: Instant::now(),
            announced: HashSet::new(),
        };
        command(&mut reporter).with_context(|| reporter.format_prefix())
    }

    /// Runs `job` on another thread, and meanwhile calls `report` with a flag that a signal sets.
    /// A second signal ends the process at once.
    pub fn supervise<T: Send, E: Send>(
        &mut self,
        job: impl FnOnce(&AtomicBool) -> Result<T, E> + Send,
        mut report: impl FnMut(&mut Reporter, bool),
    ) -> Result<Result<T, E>> {
        let is_signalled = Arc::new(AtomicBool::new(false));
        for signal in [SIGINT, SIGTERM] {
            flag::register_conditional_default(signal, is_signalled.clone())
                .and_then(|_| flag::register(signal, is_signalled.clone()))
                .context("cannot handle signals")?;
        }
        if let Some(endpoints) = &self.endpoints {
            self.print_line("serving", format_args!("listening on {}", endpoints.url()));
        }
        // Requests wait in the socket's backlog until the first report has set every metric.
        report(self, false);
        if let Some(endpoints) = self.endpoints.take() {
            endpoints.serve(self.metrics.registry.clone(), self.spool.clone())?;
        }
        let result = thread::scope(|scope| {
            let worker = scope.spawn(|| job(&is_signalled));
            while !worker.is_finished() {
                report(self, is_signalled.load(Ordering::Relaxed));
                thread::sleep(POLL_INTERVAL);
            }
            worker.join().unwrap_or_else(|it| panic::resume_unwind(it))
        });
        // A short job may have ended before its announcements.
        if result.is_ok() {
            report(self, false);
        }
        self.hide_bar();
        Ok(result)
    }

    /// The label comes first, since scripts wait for the line that begins with `ready:`.
    pub fn print_line(&self, label: &str, text: impl Display) {
        let line = format!("{label}: {}: {text}", self.format_prefix());
        self.bar.suspend(|| show::message(line));
    }

    /// Returns `true` only the first time for each `label`.
    pub fn should_announce(&mut self, label: &'static str) -> bool {
        self.announced.insert(label)
    }

    /// Prints a line at each interval, and at once when `label` or `stage` changes.
    pub fn print_status(
        &mut self,
        label: &'static str,
        stage: Option<String>,
        format_text: impl FnOnce() -> String,
    ) {
        let status = (label, stage.or(self.last_status.1.clone()));
        if status != self.last_status || self.printed_at.elapsed() >= self.line_interval {
            self.print_line(label, format_text());
            (self.last_status, self.printed_at) = (status, Instant::now());
        }
    }

    /// Moves the bar, which `create_bar` replaces for each new `title`. Returns the remaining time,
    /// or zero while that is unknown.
    pub fn update_bar(
        &mut self,
        title: String,
        create_bar: fn(Option<u64>) -> ProgressBar,
        done: u64,
        total: Option<u64>,
    ) -> Duration {
        if self.bar_title.as_ref() != Some(&title) {
            self.bar = create_bar(total)
                .with_prefix(title.clone())
                .with_position(done);
            self.remaining_time = RemainingTime::default();
            self.bar_title = Some(title);
        }
        total.inspect(|&total| self.bar.set_length(total));
        self.bar.set_position(done);
        let estimate = total.and_then(|total| {
            self.remaining_time
                .record_position(done, total, Instant::now())
        });
        estimate.unwrap_or_default()
    }

    pub fn hide_bar(&mut self) {
        if self.bar_title.take().is_some() {
            self.bar = ProgressBar::hidden();
        }
    }

    fn format_prefix(&self) -> String {
        let second = DateTime::from_millis(DateTime::now().timestamp_millis() / 1000 * 1000);
        let time = second.try_to_rfc3339_string().unwrap_or_default();
        format!("{time} {}", self.member).trim_end().into()
    }
}

/// `shards` is empty for a replica set, and otherwise begins with the slowest.
pub fn describe_slowest_shard(shards: &[ShardProgress]) -> Option<String> {
    let slowest = shards.first()?;
    Some(format!(
        "the slowest shard is {:?}, {} s behind",
        slowest.name,
        slowest.lag.as_secs()
    ))
}
