//! Running a migration, and reporting how it ends.

use std::io::{self, Write};

use anyhow::Result;
use oplog_spool::migrate::{MigrateError, Migration, Stage};
use serde_json::json;

use super::args::Args;
use super::status::{print_summary, report_progress};
use crate::reporter::Reporter;
use crate::{failure, show};

const REVERSAL_NOTE: &str =
    "in a reversal, the source is the deployment of --target, and the target is that of --source";

pub fn run_migration(args: &Args, reporter: &mut Reporter) -> Result<()> {
    let mut migration = build_migration(args).metrics(&reporter.metrics.registry);
    if args.reverse {
        migration = migration.reverse().map_err(add_advice)?;
        reporter.print_line("note", REVERSAL_NOTE);
    }
    if args.abort {
        return abort_migration(migration, args, reporter);
    }
    if args.check {
        match migration.check().map_err(add_advice)? {
            Some(summary) => print_summary(reporter, &summary),
            None if args.reverse => {
                reporter.print_line("checked", "the migration in this directory can be reversed")
            }
            None => reporter.print_line("checked", "the migration in this directory can resume"),
        }
        return Ok(());
    }
    supervise_migration(migration, args.until.is_some(), reporter)
}

fn build_migration(args: &Args) -> Migration {
    let (source, target) = args.sides.uris();
    let mut migration = Migration::new(&args.dir, source, target)
        .filter(args.filter.namespaces())
        .renames(args.renames.build_renames())
        .compression(args.storage.compression())
        .block_writes(args.block_writes)
        .verify(!args.no_verify)
        .users(args.users);
    if let Some(credentials) = &args.shard_login.shard_credentials {
        migration = migration.shard_credentials(credentials);
    }
    if let Some(rate) = args.max_copy_rate {
        migration = migration.max_copy_rate(rate);
    }
    if let Some(worker_count) = args.parallelism {
        migration = migration.parallelism(worker_count);
    }
    args.recopy.iter().fold(migration, Migration::recopy)
}

/// Prints the names to standard output, each as a JSON string.
fn abort_migration(migration: Migration, args: &Args, reporter: &Reporter) -> Result<()> {
    let names = migration
        .abort(args.drop_collections)
        .map_err(|error| match error {
            MigrateError::Finished { .. } => anyhow::anyhow!("{error}\nTo go back, use --reverse."),
            error => add_advice(error),
        })?;
    for name in &names {
        writeln!(
            io::stdout(),
            "{}",
            show::escape_controls(&json!(name).to_string())
        )?;
    }
    let (count, done) = (
        names.len(),
        "the migration's state is removed from the target",
    );
    let text = if args.reverse {
        format!("{done}, which has its TTLs again. It may lack some of the source's writes")
    } else if args.drop_collections {
        format!("{done}; collections and views that it created, and that are dropped: {count}")
    } else {
        format!(
            "{done}; collections and views that it created, which may be incomplete: {count}. To drop them, add --drop-collections"
        )
    };
    reporter.print_line("aborted", text);
    Ok(())
}

fn supervise_migration(
    migration: Migration,
    cuts_over: bool,
    reporter: &mut Reporter,
) -> Result<()> {
    let (monitor, mut has_been_in_sync) = (migration.monitor(), false);
    let report = |reporter: &mut Reporter, is_signalled| {
        if is_signalled {
            monitor.stop();
        }
        let progress = monitor.progress();
        report_progress(reporter, &progress, has_been_in_sync);
        if progress.is_in_sync() && !cuts_over && reporter.should_announce("in sync") {
            let advice = "to finish, stop the writes to the source, and run this command with --until now in another terminal";
            reporter.print_line("in sync", advice);
            has_been_in_sync = true;
        }
    };
    let job = if cuts_over {
        Migration::finish
    } else {
        Migration::run
    };
    reporter
        .supervise(|_| job(migration), report)?
        .map_err(add_advice)?;
    let progress = monitor.progress();
    if progress.stage != Stage::Finished {
        let text = "the migration is not finished: run this command again to resume, or with --until now to finish";
        reporter.print_line("stopped", text);
        return Ok(());
    }
    if let Some(reason) = &progress.unchecked_reason {
        let text = format!("the source was not checked for later writes: {reason}");
        reporter.print_line("note", text);
    }
    let format_time = |ts| format!(" at {}", show::ts_and_utc(ts));
    let time = progress.cutover_ts.map(format_time).unwrap_or_default();
    let verdict = match progress.is_verified {
        true => "It was verified to equal the source",
        false => "It was not verified: oplog-spool compare can check it before it takes writes",
    };
    let text = format!(
        "the target has the source's writes up to the cutover{time}, and is ready for use. {verdict}"
    );
    reporter.print_line("finished", text);
    Ok(())
}

/// Adds the options that the library's message cannot name.
fn add_advice(error: MigrateError) -> anyhow::Error {
    let advice = match error {
        MigrateError::Spool(oplog_spool::Error::Locked { .. }) => {
            "Stop the migrate command that is running there first."
        }
        MigrateError::Spool(error) => return error.into(),
        MigrateError::Finished { .. } => {
            "--until now says whether it is complete, and completes it if it was interrupted."
        }
        MigrateError::Different { .. } => {
            "Stop anything else that writes to the target, and run migrate with --recopy for each of these collections. Drop any that only the target has."
        }
        MigrateError::CutoverInterrupted { .. } => "Run this command with --until now.",
        MigrateError::Aborted { .. } => {
            let advice = "If --abort failed, run it again. A new migration needs a new directory.";
            return failure::classify(format!("{error}\n{advice}"), true);
        }
        MigrateError::Stopped => "Run the same command to resume.",
        _ => return failure::classify(error.to_string(), error.is_misconfiguration()),
    };
    anyhow::anyhow!("{error}\n{advice}")
}
