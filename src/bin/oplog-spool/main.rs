//! The `oplog-spool` command.

mod advance;
mod backup;
mod capture;
mod compare;
mod dead_letters;
mod delete;
mod dump;
mod dump_summary;
mod events;
mod export;
mod failure;
mod filter;
mod import;
mod limits;
mod migrate;
mod progress;
mod range;
mod remaining_time;
mod rename;
mod repair;
mod replay;
#[cfg(feature = "mongodb")]
mod reporter;
mod restore;
mod show;
mod stat;
mod storage;
mod stream;
mod uri;
mod verify;

use std::io::{self, Write};
use std::process::ExitCode;

use clap::{CommandFactory, Parser};

const EXAMPLES: &str = "\
Examples:
  oplog-spool import queue dump/oplog.bson
  oplog-spool stat queue
  oplog-spool dump queue --tail 5 --relaxed
  oplog-spool export queue > oplog.bson

Exit codes: 0 success, 1 damage or failure, 2 wrong usage,
3 a failure of capture, replay, migrate, backup or restore that
running it again cannot cure.
`compare` has codes of its own.";

const PERMANENT_FAILURE: u8 = 3;

/// Migrates, backs up, captures, replays and compares MongoDB deployments, and manages spools of BSON records
#[derive(Parser)]
#[command(name = "oplog-spool", version, after_help = EXAMPLES)]
enum Command {
    /// Show a spool's positions, size and timestamps
    Stat(stat::Args),
    /// Check every byte, and list each damaged place
    Verify(verify::Args),
    /// Print records as Extended JSON, one a line
    Dump(dump::Args),
    /// Write records to standard output as BSON
    Export(export::Args),
    /// Print an ingest directory's events as JSON, one a line
    Events(events::Args),
    /// List, resubmit or purge the dead letters of a spool's workers, or of an ingest directory
    DeadLetters(dead_letters::Args),
    /// Put the documents of a BSON or JSON file into a spool
    Import(import::Args),
    /// Follow the oplog of a MongoDB replica set or sharded cluster into a spool
    Capture(capture::Args),
    /// Apply a spool's oplog entries to MongoDB, exactly and once
    Replay(replay::Args),
    /// Move a live MongoDB replica set or sharded cluster to another deployment
    Migrate(migrate::Args),
    /// Check that two MongoDB deployments hold the same
    Compare(compare::Args),
    /// Keep snapshots and the oplog of a MongoDB deployment, for a restore to any point in time
    Backup(backup::Args),
    /// Restore a backup to a point in time
    Restore(restore::Args),
    /// Save every intact record of a damaged spool
    Repair(repair::Args),
    /// Mark records as finished with, such as one that the target rejects
    Advance(advance::Args),
    /// Delete a spool, or remove one of its named consumers
    Delete(delete::Args),
    /// Print a shell's completion script
    #[command(after_help = "Example:\n  source <(oplog-spool completions bash)")]
    Completions { shell: clap_complete::Shell },
}

fn main() -> ExitCode {
    let command = Command::parse();
    let is_service = matches!(
        command,
        Command::Capture(_)
            | Command::Replay(_)
            | Command::Migrate(_)
            | Command::Backup(_)
            | Command::Restore(_)
    );
    // The library's warnings, such as of a torn tail that it cut, are the operator's business.
    let logs = tracing_subscriber::fmt()
        .with_max_level(tracing::Level::WARN)
        .with_writer(io::stderr)
        .with_target(false);
    if is_service {
        logs.init();
    } else {
        logs.without_time().init();
    }

    let error = match run(command) {
        Ok(code) => return code,
        Err(error) => error,
    };
    let io_kind = error.downcast_ref().map(io::Error::kind);
    if io_kind == Some(io::ErrorKind::BrokenPipe) {
        return ExitCode::SUCCESS;
    }
    show::error(&error);
    if is_service && failure::is_permanent(&error) {
        return ExitCode::from(PERMANENT_FAILURE);
    }
    ExitCode::FAILURE
}

fn run(command: Command) -> anyhow::Result<ExitCode> {
    let outcome = match command {
        Command::Stat(args) => stat::run(&args),
        Command::Verify(args) => verify::run(&args),
        Command::Dump(args) => dump::run(&args),
        Command::Export(args) => export::run(&args),
        Command::Events(args) => events::run(&args),
        Command::DeadLetters(args) => dead_letters::run(&args),
        Command::Import(args) => import::run(&args),
        Command::Capture(args) => capture::run(&args),
        Command::Replay(args) => replay::run(&args),
        Command::Migrate(args) => migrate::run(&args),
        Command::Compare(args) => return Ok(compare::run(&args)),
        Command::Backup(args) => backup::run(&args),
        Command::Restore(args) => restore::run(&args),
        Command::Repair(args) => repair::run(&args),
        Command::Advance(args) => advance::run(&args),
        Command::Delete(args) => delete::run(&args),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Command::command(), "oplog-spool", &mut script);
            Ok(io::stdout().write_all(&script)?)
        }
    };
    outcome.map(|()| ExitCode::SUCCESS)
}
