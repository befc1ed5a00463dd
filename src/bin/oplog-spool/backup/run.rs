//! Running a backup, and reporting its state as lines, a bar and metrics.

use std::time::{Duration, UNIX_EPOCH};

use anyhow::Result;
use indicatif::HumanBytes;
use oplog_spool::backup::{Backup, BackupError, BackupProgress};
use oplog_spool::bson::Timestamp;

use super::args::Args;
use super::inspect::describe_snapshot;
use crate::reporter::{Metrics, Reporter, describe_slowest_shard};
use crate::{failure, progress, show};

/// What has been printed.
#[derive(Default)]
struct Announcements {
    gap_count: usize,
    snapshot_name: Option<String>,
    is_restorable: bool,
}

pub fn run_backup(args: &Args, reporter: &mut Reporter) -> Result<()> {
    let backup = build_backup(args);
    let (monitor, mut announced) = (backup.monitor(), Announcements::default());
    reporter.line_interval = Duration::from_mins(1);
    let report = |reporter: &mut Reporter, is_signalled| {
        if is_signalled {
            monitor.stop();
        }
        let progress = monitor.progress();
        set_metrics(&mut reporter.metrics, &progress, args);
        announced.print_new(reporter, &progress);
        print_status(reporter, &progress);
    };
    reporter
        .supervise(|_| backup.run(), report)?
        .map_err(classify_error)?;
    let reach = match monitor.progress().newest_range {
        Some(range) => format!(
            "the backup is restorable up to {}",
            show::ts_and_utc(*range.end())
        ),
        None => "nothing is restorable yet".into(),
    };
    reporter.print_line(
        "stopped",
        format!("{reach}. Run this command again before the source's oplog rolls over"),
    );
    Ok(())
}

/// In doubt an error is not permanent, since a backup that stays down lets the oplog roll over.
pub fn classify_error(error: BackupError) -> anyhow::Error {
    match error {
        BackupError::Spool(error) => error.into(),
        BackupError::Stopped => anyhow::anyhow!("{error}\nRun the same command to resume."),
        error => failure::classify(error.to_string(), !error.is_retryable()),
    }
}

fn build_backup(args: &Args) -> Backup {
    let source = args.source.as_deref().unwrap_or_default();
    let mut backup = Backup::new(&args.dir, source)
        .filter(args.filter.namespaces())
        .users(args.users);
    if let Some(credentials) = &args.shard_login.shard_credentials {
        backup = backup.shard_credentials(credentials);
    }
    if let Some(interval) = args.snapshot_every {
        backup = backup.snapshot_interval(interval);
    }
    if let Some(retention) = args.keep {
        backup = backup.retention(retention);
    }
    if let Some(url) = &args.upload {
        backup = backup.upload(url);
    }
    if let Some(interval) = args.upload_every {
        backup = backup.upload_interval(interval);
    }
    if let Some(rate) = args.max_copy_rate {
        backup = backup.max_copy_rate(rate);
    }
    if let Some(worker_count) = args.parallelism {
        backup = backup.parallelism(worker_count);
    }
    backup
}

impl Announcements {
    fn print_new(&mut self, reporter: &mut Reporter, progress: &BackupProgress) {
        for cause in &progress.gaps[self.gap_count..] {
            reporter.print_line(
                "gap",
                format!(
                    "{cause}, so nothing is restorable from then until a new snapshot is complete"
                ),
            );
        }
        self.gap_count = progress.gaps.len();
        if progress.capture.ready_at.is_none() {
            self.snapshot_name = progress.newest_snapshot.as_ref().map(|it| it.name.clone());
            self.is_restorable = false;
            return;
        }
        if reporter.should_announce("ready") {
            reporter.print_line("ready", "the source's oplog is being kept");
        }
        if let Some(snapshot) = &progress.newest_snapshot
            && self.snapshot_name.replace(snapshot.name.clone()).as_ref() != Some(&snapshot.name)
        {
            reporter.print_line("snapshot", describe_snapshot(snapshot));
        }
        match (
            &progress.newest_range,
            self.is_restorable,
            progress.is_continuous,
        ) {
            (Some(range), false, true) => {
                reporter.print_line(
                    "restorable",
                    format!("every moment from {}", show::ts_and_utc(*range.start())),
                );
            }
            (_, true, false) => {
                let cause = "a collection was renamed into the filter";
                reporter.print_line("gap", format!("{cause}, so nothing is restorable from then until a new snapshot is complete"));
            }
            _ => {}
        }
        self.is_restorable = progress.is_continuous;
    }
}

fn find_capture_outage(progress: &BackupProgress) -> Option<String> {
    let capture = &progress.capture;
    let source_outage = capture.outage.as_ref().or(capture.stall.as_ref());
    let disk_outage = capture.spool_full.clone().or(progress.disk_outage.clone());
    disk_outage.or(source_outage.map(|it| format!("the source: {it}")))
}

fn print_status(reporter: &mut Reporter, progress: &BackupProgress) {
    let mut parts = Vec::from_iter(find_capture_outage(progress));
    parts.extend(
        progress
            .snapshot_outage
            .as_ref()
            .map(|it| format!("the snapshot failed: {it}")),
    );
    parts.extend(
        progress
            .upload_outage
            .as_ref()
            .map(|it| format!("the upload failed: {it}")),
    );
    parts.extend(
        progress
            .retention_outage
            .as_ref()
            .map(|it| format!("expired files are not deleted: {it}")),
    );
    let label = if parts.is_empty() {
        "progress"
    } else {
        "retrying"
    };
    match progress.snapshot_bytes {
        Some((done, total)) => {
            reporter.update_bar("snapshot ".into(), progress::bytes, done, Some(total));
            parts.push(format!(
                "taking a snapshot, {} of {}",
                HumanBytes(done),
                HumanBytes(total)
            ));
        }
        None => reporter.hide_bar(),
    }
    parts.push(match &progress.newest_range {
        Some(range) => format!("restorable up to {}", show::utc(*range.end())),
        None => "nothing is restorable yet".into(),
    });
    parts.extend(
        progress
            .uploaded_ts
            .map(|ts| format!("uploaded up to {}", show::utc(ts))),
    );
    parts.extend(describe_slowest_shard(&progress.capture.shards));
    reporter.print_status(label, None, || parts.join("; "));
}

/// By this machine's clock, and infinite for `None`, so that a threshold also catches that.
fn compute_age_seconds(ts: Option<Timestamp>) -> f64 {
    let now = UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
    ts.map_or(f64::INFINITY, |ts| {
        now.saturating_sub(ts.time.into()) as f64
    })
}

fn set_metrics(metrics: &mut Metrics, progress: &BackupProgress, args: &Args) {
    let mut set_age =
        |name, help, ts| metrics.set_sample(name, help, None, compute_age_seconds(ts));
    let help = "The age of the newest restorable moment; +Inf while there is none.";
    set_age(
        "spool_backup_restorable_age_seconds",
        help,
        progress.newest_range.as_ref().map(|it| *it.end()),
    );
    let help = "The age of the newest complete snapshot; +Inf while there is none.";
    set_age(
        "spool_backup_snapshot_age_seconds",
        help,
        progress.newest_snapshot.as_ref().map(|it| it.ts),
    );
    if args.upload.is_some() {
        let help = "The age of the newest moment that is restorable from object storage; +Inf while there is none.";
        set_age(
            "spool_backup_uploaded_age_seconds",
            help,
            progress.uploaded_ts,
        );
    }
    let is_capturing =
        progress.capture.ready_at.is_some() && find_capture_outage(progress).is_none();
    metrics.set_gauge(
        "spool_backup_capturing",
        "0 while no entries can reach the backup, or else 1.",
        is_capturing,
    );
    let help = "1 while a snapshot is failing, or else 0.";
    metrics.set_gauge(
        "spool_backup_snapshot_failing",
        help,
        progress.snapshot_outage.is_some(),
    );
    let help = "The times that the source's oplog did not continue the backup's.";
    metrics.set_counter("spool_backup_gaps_total", help, progress.gaps.len() as u64);
    metrics.set_shard_lags(&progress.capture.shards);
}
