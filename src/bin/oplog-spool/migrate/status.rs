//! A migration's stage, progress and lag, as lines, a bar and metrics.

use std::time::Duration;

use indicatif::{HumanBytes, HumanDuration};
use oplog_spool::migrate::{Progress, Stage, Summary};

use crate::progress::{bytes, collections, records};
use crate::reporter::{Metrics, Reporter, describe_slowest_shard};

pub fn print_summary(reporter: &Reporter, summary: &Summary) {
    let (source, target) = (&summary.source_version, &summary.target_version);
    let (size, free) = (HumanBytes(summary.bytes), HumanBytes(summary.free_bytes));
    let text = format!(
        "from MongoDB {source} to {target}; collections: {}, views: {}, documents: {size}; free \
         space for the spool: {free}",
        summary.collections, summary.views
    );
    reporter.print_line("checked", text);
    reporter.print_line(
        "note",
        format!("not copied: {}", summary.not_copied.join("; ")),
    );
    if let Some(count) = summary.users_and_roles {
        reporter.print_line(
            "note",
            format!("users and roles that the cutover will copy: {count}"),
        );
    }
    for name in &summary.unmatched {
        let text = format!("the source has nothing to copy in {name:?} at present");
        reporter.print_line("note", text);
    }
}

/// DDL can send a migration through the stages again, and often. So once it `has_been_in_sync`, a
/// new stage gets no line of its own.
pub fn report_progress(reporter: &mut Reporter, progress: &Progress, has_been_in_sync: bool) {
    set_metrics(&mut reporter.metrics, progress);
    if let Some(summary) = &progress.summary
        && reporter.should_announce("checked")
    {
        print_summary(reporter, summary);
    }
    if progress.is_ready && reporter.should_announce("ready") {
        reporter.print_line(
            "ready",
            "the source's oplog is being kept, with nothing missed",
        );
    }
    let (stage, applied) = (progress.stage, progress.applied_seq);
    let (title, mut text) = (format!("{stage} "), stage.to_string());
    let remaining_time = match stage {
        Stage::Finished | Stage::Aborted => return,
        Stage::Copying => {
            let (done, total) = (progress.copied_bytes, progress.total_bytes);
            text += &format!(", {} of {}", HumanBytes(done), HumanBytes(total));
            reporter.update_bar(title, bytes, done, Some(total))
        }
        Stage::Indexing => {
            let (done, total) = (progress.indexed_collections, progress.collections_to_index);
            text += &format!(", {done} of {total} collections");
            reporter.update_bar(title, collections, done, Some(total))
        }
        // The replay has priority then, and the verification is paused.
        Stage::Verifying if progress.lag > Some(Progress::MAX_VERIFICATION_LAG) => {
            text += ", once the replay has caught up";
            let total = Some(applied + progress.backlog);
            reporter.update_bar("catching up ".into(), records, applied, total)
        }
        Stage::Verifying if !has_been_in_sync => {
            let (fraction, total) = (progress.verified_fraction, progress.total_bytes);
            text += &format!(", {}%", (fraction * 100.0).floor());
            reporter.update_bar(title, bytes, (fraction * total as f64) as u64, Some(total))
        }
        Stage::CatchingUp | Stage::Following if !has_been_in_sync && !progress.is_in_sync() => {
            reporter.update_bar(title, records, applied, Some(applied + progress.backlog))
        }
        _ => {
            reporter.hide_bar();
            Duration::ZERO
        }
    };
    let outage = progress
        .capture_outage
        .as_ref()
        .or(progress.outage.as_ref());
    if outage.is_none() && stage != Stage::Following && remaining_time.as_secs() > 0 {
        text += &format!(", about {} left", HumanDuration(remaining_time));
    }
    if let Some(lag) = progress.lag {
        text += &format!("; lag {} s", lag.as_secs());
    }
    if let Some(shard) = describe_slowest_shard(&progress.shards) {
        text += &format!("; {shard}");
    }
    let (label, cause) = match outage {
        Some(reason) => ("retrying", format!("{reason}; ")),
        None => ("progress", String::new()),
    };
    let new_stage = (!has_been_in_sync && stage != Stage::Checking).then(|| stage.to_string());
    let format_text = || {
        format!(
            "{cause}{text}; {} entries wait in the spool",
            progress.backlog
        )
    };
    reporter.print_status(label, new_stage, format_text);
}

fn set_metrics(metrics: &mut Metrics, progress: &Progress) {
    use Stage::{CatchingUp, Checking, Copying, Following, Indexing, Verifying};
    for stage in [
        Checking, Copying, CatchingUp, Indexing, Verifying, Following,
    ] {
        let (name, help) = (
            stage.to_string(),
            "1 for the stage that it is in, and 0 for the others.",
        );
        let value = f64::from(stage == progress.stage);
        metrics.set_sample("spool_migrate_stage", help, Some(("stage", &name)), value);
    }
    let help = "1 while the target is within two seconds of the source, or else 0.";
    metrics.set_gauge("spool_migrate_in_sync", help, progress.is_in_sync());
    let help = "The bytes of documents that have been copied.";
    metrics.set_gauge("spool_migrate_copied_bytes", help, progress.copied_bytes);
    let help = "An estimate of the total bytes to copy.";
    metrics.set_gauge("spool_migrate_total_bytes", help, progress.total_bytes);
    let help = "The share of the data that has been compared with the source's, from 0 to 1.";
    metrics.set_sample(
        "spool_migrate_verified_ratio",
        help,
        None,
        progress.verified_fraction,
    );
    let help = "The spool's entries that the target does not have yet.";
    metrics.set_gauge("spool_migrate_backlog_records", help, progress.backlog);
    let help = "How far the target is behind the source; NaN until it has an entry.";
    metrics.set_lag("spool_migrate_lag_seconds", help, progress.lag);
    metrics.set_shard_lags(&progress.shards);
    let is_capturing = progress.is_ready && progress.capture_outage.is_none();
    let help = "0 while no entries can reach the spool, or else 1.";
    metrics.set_gauge("spool_migrate_capturing", help, is_capturing);
    let help = "1 while the copy or the replay is failing, or else 0.";
    metrics.set_gauge("spool_migrate_retrying", help, progress.outage.is_some());
    let help = "Failures that were retried.";
    metrics.set_counter("spool_migrate_retries_total", help, progress.retries);
}
