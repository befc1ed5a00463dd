//! Running a capture, and reporting its progress.

use std::time::Duration;

use anyhow::{Result, ensure};
use oplog_spool::capture::{self, CaptureError, CaptureOutcome, Capturer, Progress, Source};
use oplog_spool::{Error, Options, Spool};

use super::args::{Args, Until};
use crate::failure::reject_permanently;
use crate::reporter::{Reporter, describe_slowest_shard};
use crate::show;

pub fn run_capture(args: &Args, reporter: &mut Reporter) -> Result<()> {
    let credentials = args.shard_login.shard_credentials.as_deref();
    let source = Source::connect(args.uri.as_deref().unwrap_or_default(), credentials)?;
    reporter.member = source.member().into();
    let spool = open_spool(args)?;
    spool.register_metrics(&reporter.metrics.registry, source.name(), "incr")?;
    (reporter.spool, reporter.line_interval) = (Some(spool.clone()), Duration::from_secs(5));

    let mut capturer = Capturer::new(source, &spool).shard_options(build_options(args));
    if let Some(ts) = args.from {
        capturer = capturer.start_at(ts);
    }
    match args.until {
        Some(Until::Now) => capturer = capturer.stop_at(capture::Until::Now),
        Some(Until::At(ts)) => capturer = capturer.stop_at(capture::Until::At(ts)),
        None => {}
    }
    if let Some(retention) = args.keep {
        capturer = capturer.retention(retention);
    }
    let monitor = capturer.monitor();
    let report = |reporter: &mut Reporter, is_signalled| {
        if is_signalled {
            monitor.stop();
        }
        report_progress(reporter, &monitor.progress(), &spool);
    };
    let result = reporter.supervise(|_| capturer.run(), report)?;
    let (summary, closed) = (summarize(&monitor.progress(), &spool), spool.close());
    let outcome = match result {
        Ok(outcome) => outcome,
        Err(CaptureError::Spool(error)) => return Err(error.into()),
        Err(error @ CaptureError::TransactionTooLarge) => {
            return reject_permanently(format!("{error} with --max-bytes"));
        }
        Err(error) => return reject_permanently(error.to_string()),
    };
    closed?;
    reporter.print_line("stopped", summary);
    // A script must not replay a spool that ends early.
    ensure!(
        outcome == CaptureOutcome::Completed || args.until.is_none(),
        "interrupted before --until: run the same command to resume"
    );
    Ok(())
}

fn build_options(args: &Args) -> Options {
    match args.max_bytes {
        Some(bytes) => args.storage.options().max_bytes(bytes),
        None => args.storage.options(),
    }
}

/// `--until now` alone finishes an earlier capture, and so creates nothing.
fn open_spool(args: &Args) -> Result<Spool> {
    let must_resume = matches!(args.until, Some(Until::Now)) && args.from.is_none();
    match build_options(args).create(!must_resume).open(&args.dir) {
        Err(Error::NotFound { .. }) if must_resume => reject_permanently(format!(
            "--until now finishes an earlier capture, but the spool {:?} is absent: check the path \
             and that its volume is mounted, or give --from to begin a new one",
            args.dir
        )),
        result => Ok(result?),
    }
}

fn report_progress(reporter: &mut Reporter, progress: &Progress, spool: &Spool) {
    reporter.member.clone_from(&progress.member);
    let metrics = &mut reporter.metrics;
    let help = "1 if the source answered the last request for entries, or else 0.";
    metrics.set_gauge("spool_capture_connected", help, progress.is_connected);
    let (help, is_full) = (
        "1 while entries wait for free space, or else 0.",
        progress.spool_full.is_some(),
    );
    metrics.set_gauge("spool_capture_disk_full", help, is_full);
    let help = "Requests to the source and puts on a full disk that failed and were retried.";
    metrics.set_counter("spool_capture_retries_total", help, progress.retries);
    let help = "How far the spool is behind the source; NaN until it has its first entry.";
    metrics.set_lag("spool_capture_lag_seconds", help, progress.lag);
    metrics.set_shard_lags(&progress.shards);

    if let Some(ts) = progress.ready_at.map(show::ts)
        && reporter.should_announce("ready")
    {
        let text = match progress.resumed_after {
            Some(_) => {
                format!("resuming after {ts}, with nothing missed; the copy may begin or go on")
            }
            None => format!("a new spool starts at {ts}; a copy may begin from now on"),
        };
        reporter.print_line("ready", text);
    }
    let (label, detail) = match (
        progress.spool_full.as_ref().or(progress.outage.as_ref()),
        &progress.stall,
    ) {
        (Some(failure), _) => ("retrying", Some(failure.as_str())),
        (None, Some(cause)) => ("waiting", Some(cause.as_str())),
        _ if progress.ready_at.is_some() => ("progress", None),
        _ => ("progress", Some("the source has not reached the start")),
    };
    reporter.print_status(label, None, || {
        let mut parts = vec![summarize(progress, spool)];
        parts.extend(progress.lag.map(|lag| format!("lag {} s", lag.as_secs())));
        parts.extend(describe_slowest_shard(&progress.shards));
        parts.extend(detail.map(String::from));
        parts.join("; ")
    });
}

fn summarize(progress: &Progress, spool: &Spool) -> String {
    let (stats, last) = (
        spool.stats(),
        progress.last_ts.map_or("none".into(), show::ts),
    );
    let (written, depth) = (stats.records_written, stats.depth);
    format!("{written} new entries, {depth} in the spool, the last is {last}")
}
