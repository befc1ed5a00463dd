//! Running a restore, and reporting its plan and its progress.

use std::sync::OnceLock;

use anyhow::Result;
use indicatif::HumanBytes;
use oplog_spool::backup::{Restore, RestoreProgress, RestoreStage, RestoreSummary};

use super::Args;
use crate::backup::classify_error;
use crate::reporter::Reporter;
use crate::{progress, show};

pub fn run_restore(args: &Args, reporter: &mut Reporter) -> Result<()> {
    let (restore, planned) = (build_restore(args), OnceLock::new());
    let monitor = restore.monitor();
    let report = |reporter: &mut Reporter, is_signalled| {
        if is_signalled {
            monitor.stop();
        }
        if let Some(summary) = planned.get() {
            print_progress(reporter, summary, &monitor.progress());
        }
    };
    let job = |_: &_| {
        let plan = restore.plan()?;
        planned.get_or_init(|| plan.summary().clone());
        (!args.check).then(|| plan.run()).transpose()
    };
    let document_count = reporter.supervise(job, report)?.map_err(classify_error)?;
    let time = show::ts_and_utc(planned.wait().ts);
    match document_count {
        Some(count) => reporter.print_line(
            "restored",
            format!("the target has what the source held at {time}; documents: {count}"),
        ),
        None => reporter.print_line("checked", "the restore can start, and nothing was written"),
    }
    Ok(())
}

fn build_restore(args: &Args) -> Restore {
    let mut restore = Restore::new(&args.backup, args.target.as_deref().unwrap_or_default())
        .filter(args.filter.namespaces())
        .renames(args.renames.build_renames())
        .users(args.users);
    if let Some(ts) = args.to_ts.or(args.before_ts) {
        restore = restore.to_ts(ts);
    }
    if let Some(name) = &args.snapshot {
        restore = restore.snapshot(name);
    }
    if let Some(worker_count) = args.parallelism {
        restore = restore.parallelism(worker_count);
    }
    restore
}

fn describe_plan(summary: &RestoreSummary) -> String {
    let mut text = format!(
        "{} to {} from the snapshot {}; collections: {}, views: {}, documents: {}, later writes: {}",
        if summary.is_resumed {
            "resume the restore"
        } else {
            "restore"
        },
        show::ts_and_utc(summary.ts),
        summary.snapshot.name,
        summary.collections,
        summary.views,
        HumanBytes(summary.document_bytes),
        summary.write_count
    );
    text.extend(
        summary
            .users_and_roles
            .map(|count| format!(", users and roles: {count}")),
    );
    text
}

fn print_progress(reporter: &mut Reporter, summary: &RestoreSummary, progress: &RestoreProgress) {
    if reporter.should_announce("plan") {
        reporter.print_line("plan", describe_plan(summary));
    }
    let (stage, mut text) = (progress.stage, progress.stage.to_string());
    match stage {
        RestoreStage::Planning if progress.outage.is_none() => return,
        RestoreStage::Loading if progress.loaded_bytes < summary.document_bytes => {
            let (done, total) = (progress.loaded_bytes, summary.document_bytes);
            text += &format!(", {} of {}", HumanBytes(done), HumanBytes(total));
            reporter.update_bar("loading ".into(), progress::bytes, done, Some(total));
        }
        RestoreStage::Loading => {
            let (done, total) = (progress.applied_writes, summary.write_count);
            text += &format!(", {done} of {total} later writes");
            reporter.update_bar("applying ".into(), progress::records, done, Some(total));
        }
        RestoreStage::Indexing => {
            let (done, total) = (progress.indexed_collections, progress.collections_to_index);
            text += &format!(", {done} of {total} collections");
            reporter.update_bar("indexing ".into(), progress::collections, done, Some(total));
        }
        _ => reporter.hide_bar(),
    }
    match &progress.outage {
        Some(reason) => reporter.print_status("retrying", None, || format!("{reason}; {text}")),
        None => reporter.print_status("progress", Some(stage.to_string()), || text),
    }
}
