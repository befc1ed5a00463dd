//! Running a replay, and reporting its progress.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use oplog_spool::inspect::{Snapshot, Summary};
use oplog_spool::replay::{Finished, Progress, ReplayError, ReplayOptions, ReplayOutcome, Target};

use super::args::Args;
use crate::reporter::Reporter;
use crate::{failure, progress, range, show};

/// How often the spool's size is read, for the backlog and the lag.
const SUMMARY_INTERVAL: Duration = Duration::from_millis(250);

pub fn run_replay(args: &Args, reporter: &mut Reporter) -> Result<()> {
    let (selection, directory) = (args.range.selection(), &args.range.dir);
    let renames = args.renames.build_renames();
    let mut summary = Snapshot::open(directory)?.summary().clone();
    let target = Target::connect(args.uri.as_deref().unwrap_or_default()).map_err(add_advice)?;
    reporter.member = target.name().into();
    let mut options = ReplayOptions::new()
        .filter(selection.filter.clone())
        .renames(renames)
        .restart(args.restart)
        .delay(args.delay.unwrap_or_default())
        .target_is_snapshot(args.target_is_snapshot);
    if let Some(ts) = args.dump_ended {
        options = options.copy_ended(ts);
    }
    if selection.follow {
        options = options.retry_for(Duration::MAX);
    }
    if args.arm_ttl_only {
        let ttl_count = options
            .arm_ttls(target, &summary.id.to_string())
            .map_err(add_advice)?;
        reporter.print_line("stopped", format_args!("TTL indexes armed: {ttl_count}"));
        return Ok(());
    }

    let is_following = selection.follow;
    let has_end = !is_following || selection.to_seq.is_some() || selection.to_ts.is_some();
    let replay = options
        .start_spool(target, directory, selection)
        .map_err(add_advice)?;
    let (monitor, mut read_at) = (replay.monitor(), Instant::now());
    let job = |is_signalled: &AtomicBool| {
        let outcome = replay.run_until(|| is_signalled.load(Ordering::Relaxed))?;
        let has_reached_end = matches!(outcome, ReplayOutcome::Completed(_));
        let finished = match outcome {
            ReplayOutcome::Completed(replayer) if args.arm_ttl => replayer.finish_and_arm_ttls(),
            ReplayOutcome::Completed(replayer) | ReplayOutcome::Stopped(replayer) => {
                replayer.finish()
            }
        };
        finished.map(|finished| (finished, has_reached_end))
    };
    let result = reporter.supervise(job, |reporter, _| {
        if read_at.elapsed() >= SUMMARY_INTERVAL {
            // If the spool cannot be read, the replay itself reports that.
            _ = Snapshot::open(directory).map(|spool| summary = spool.summary().clone());
            read_at = Instant::now();
        }
        report_progress(reporter, &monitor.progress(), &summary, is_following);
    })?;
    let (finished, has_reached_end) = result.map_err(add_advice)?;
    reporter.print_line("stopped", summarize(&monitor.progress()));
    print_notes(reporter, &finished, args.arm_ttl && has_reached_end);
    ensure!(
        has_reached_end || !has_end,
        "interrupted before the end: run the same command to resume"
    );
    Ok(())
}

fn report_progress(
    reporter: &mut Reporter,
    progress: &Progress,
    spool: &Summary,
    is_following: bool,
) {
    let applied = progress.position.applied;
    let applied_seq = applied.and_then(|it| it.seq).unwrap_or(spool.read_seq - 1);
    let backlog = spool.write_seq.saturating_sub(applied_seq);
    let times = spool
        .last_write_ts
        .zip(applied.map(|it| it.ts).or(spool.first_ts));
    let lag = times.map_or(0, |(last, applied)| last.time.saturating_sub(applied.time));

    let metrics = &mut reporter.metrics;
    let help = "The last record that the target has.";
    metrics.set_gauge("spool_replay_applied_seq", help, applied_seq);
    let help = "The spool's records after that one.";
    metrics.set_gauge("spool_replay_backlog_records", help, backlog);
    let help = "How much later the spool's last entry is than that one.";
    metrics.set_gauge("spool_replay_lag_seconds", help, lag);
    let help = "0 while the target is failing, or else 1.";
    metrics.set_gauge("spool_replay_connected", help, progress.outage.is_none());
    let help = "Writes and commands applied.";
    metrics.set_counter("spool_replay_operations_total", help, progress.operations);
    let help = "Failures that were retried.";
    metrics.set_counter("spool_replay_retries_total", help, progress.retries);

    if reporter.should_announce("ready") {
        let start = applied.map_or("starting".into(), |it| format!("resuming after {it}"));
        let text = format!("{start}; the TTLs of the collections that it changes are disarmed");
        reporter.print_line("ready", text);
    }
    let total = (!is_following).then_some(spool.write_seq);
    reporter.update_bar(String::new(), progress::records, applied_seq, total);
    let label = progress.outage.as_ref().map_or("progress", |_| "retrying");
    reporter.print_status(label, None, || {
        let text = progress
            .outage
            .clone()
            .unwrap_or_else(|| summarize(progress));
        format!("{text}; lag {lag} s, {backlog} records behind the spool")
    });
}

fn summarize(progress: &Progress) -> String {
    let Some(last) = progress.position.applied else {
        return "nothing applied".into();
    };
    let (count, time) = (progress.operations, show::utc(last.ts));
    format!("{count} operations applied, through {last} ({time})")
}

fn print_notes(reporter: &Reporter, finished: &Finished, has_armed: bool) {
    for first in &finished.open_transactions {
        let text = format!("the transaction from {first} had not ended, so none of it is applied");
        reporter.print_line("note", text);
    }
    let text = match finished.ttls {
        0 => return,
        count if has_armed => format!("TTL indexes armed: {count}"),
        count => format!(
            "TTL indexes disarmed: {count}. They delete nothing until you run this command again \
             with --arm-ttl, just before the target is used"
        ),
    };
    reporter.print_line("note", text);
}

/// Adds the options that the library's message cannot name.
fn add_advice(error: ReplayError) -> anyhow::Error {
    let advice = match error {
        ReplayError::Spool(error) => return range::explain(error),
        ReplayError::CannotResume { .. } => "Pass --restart to discard that position.",
        ReplayError::Entry { .. } => {
            "Every earlier entry is applied. For a restored dump, see --dump-ended; to exclude a \
             collection, see --exclude-ns. To use the target as it is, first run the same command \
             with --arm-ttl-only."
        }
        ReplayError::NotConsistent { .. } => "--dump-ended gives that time.",
        ReplayError::TargetIsSource { .. } => {
            "Check the URI. If the target is a restored volume snapshot, pass --target-is-snapshot."
        }
        ReplayError::MissingCollection { .. } | ReplayError::MayHaveExpired { .. } => {
            "If entries have been applied already, pass --restart after restoring it."
        }
        _ => return failure::classify(error.to_string(), error.is_misconfiguration()),
    };
    anyhow::anyhow!("{error}\n{advice}")
}
