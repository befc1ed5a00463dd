//! `oplog-spool events`.

pub mod line;

use std::io::{self, Write};
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::sync::mpsc;
use std::thread;

use anyhow::{Context, Result, bail, ensure};
use clap::error::ErrorKind;
use oplog_spool::Error;
use oplog_spool::bson::DateTime;
use oplog_spool::ingest::StoredEvent;
use oplog_spool::inspect::{IngestFiles, IngestView, Selection, Snapshot};

use crate::show;

#[derive(Clone, clap::Args)]
#[command(
    after_help = "Example:\n  oplog-spool events audit-data --tenant acme --since 2025-03-01T09:00:00Z\n\n\
    Bounds are inclusive. It works while the directory is in use, and changes nothing."
)]
pub struct Args {
    /// An ingest directory
    dir: PathBuf,
    /// Only this tenant's events
    #[arg(long, value_name = "ID", allow_hyphen_values = true)]
    tenant: Option<String>,
    /// Only events from this time on, such as 2025-03-01T09:00:00Z
    #[arg(long, value_name = "TIME", value_parser = first_moment)]
    since: Option<DateTime>,
    /// Only events up to this time
    #[arg(long, value_name = "TIME", value_parser = last_moment)]
    until: Option<DateTime>,
    /// Keep going as new events are synced
    #[arg(long, short)]
    follow: bool,
    /// Print the events that the sink rejected for good instead, each with the reason
    #[arg(long, conflicts_with = "follow")]
    dead_letters: bool,
}

fn first_moment(text: &str) -> Result<DateTime> {
    let time = DateTime::parse_rfc3339_str(text).ok();
    time.context("write a date, a time and a zone, such as 2025-03-01T09:00:00Z")
}

/// A time without a fraction stands for its whole second.
fn last_moment(text: &str) -> Result<DateTime> {
    let rest_of_second = if text.contains('.') { 0 } else { 999 };
    Ok(first_moment(text)?.saturating_add_millis(rest_of_second))
}

impl Args {
    fn times(&self) -> RangeInclusive<DateTime> {
        self.since.unwrap_or(DateTime::MIN)..=self.until.unwrap_or(DateTime::MAX)
    }

    /// Every event is asked, since the clock can step back.
    fn takes(&self, event: &StoredEvent<'_>) -> bool {
        self.times().contains(&event.time)
            && self.tenant.as_ref().is_none_or(|id| id == event.tenant_id)
    }
}

pub fn run(args: &Args) -> Result<()> {
    if args.times().is_empty() {
        clap::Error::raw(ErrorKind::ArgumentConflict, "--until is before --since\n").exit();
    }
    check_ingest_directory(&args.dir)?;
    let view = IngestView::open(&args.dir)?;
    let mut shards = 0..=view.shards() - 1;
    if let Some(tenant) = &args.tenant {
        shards = view.shard_of(tenant)..=view.shard_of(tenant);
    }
    if args.follow {
        return follow(args, &view, shards);
    }
    let mut error_count = 0;
    for shard in shards {
        let result = match args.dead_letters {
            true => print_dead_letters(args, &view, shard),
            false => print_events(args, &view, shard),
        };
        error_count += match result {
            // An unreadable shard must not hide the events of the later shards.
            Err(error) if error.is::<Error>() => report_skipped(shard, &error.downcast()?),
            result => result?,
        };
    }
    check_error_count(error_count)
}

/// Fails unless `dir` is an ingest directory, and names the command for a spool or a shard.
fn check_ingest_directory(dir: &Path) -> Result<()> {
    if IngestFiles::read(dir)?.is_some() {
        return Ok(());
    }
    if Snapshot::open(dir).is_err() {
        bail!("{dir:?} is not an ingest directory");
    }
    let absolute_dir = std::path::absolute(dir)?;
    if let Some(parent) = absolute_dir
        .parent()
        .filter(|parent| show::is_ingest_directory(parent))
    {
        bail!(
            "{dir:?} is a shard, not an ingest directory; run `oplog-spool events` on {parent:?}"
        );
    }
    bail!("{dir:?} is a spool, not an ingest directory; `oplog-spool dump` prints its records")
}

fn check_error_count(error_count: u64) -> Result<()> {
    ensure!(
        error_count == 0,
        "some records could not be read, so events may be missing"
    );
    Ok(())
}

/// Prints a read error of `shard`, and returns the number of errors to add to the total.
fn report_skipped(shard: u32, error: &Error) -> u64 {
    let description = match error {
        Error::Gap { seqs, .. } if !seqs.is_empty() => format!("{} lost", show::records(seqs)),
        Error::Reclaimed { seq, read_seq } => {
            format!("{} delivered meanwhile", show::records(&(*seq..*read_seq)))
        }
        error => error.to_string(),
    };
    show::message(format_args!("skipped: in shard {shard}, {description}"));
    1
}

/// Each shard has a thread, and the first that fails ends the command.
fn follow(args: &Args, view: &IngestView, shards: RangeInclusive<u32>) -> Result<()> {
    let (ended, first_end) = mpsc::channel();
    for shard in shards {
        let (args, view, ended) = (args.clone(), view.clone(), ended.clone());
        thread::Builder::new().spawn(move || ended.send(print_events(&args, &view, shard)))?;
    }
    drop(ended);
    check_error_count(first_end.recv()??)
}

/// Returns the number of read errors that it skipped.
fn print_events(args: &Args, view: &IngestView, shard: u32) -> Result<u64> {
    let snapshot = Snapshot::open(view.shard_dir(shard))?;
    let oldest_seq = snapshot.summary().oldest_seq;
    if oldest_seq > 1 {
        show::message(format_args!(
            "note: shard {shard} has delivered its events before {oldest_seq}, and no longer holds them"
        ));
    }
    let mut selection = Selection::default();
    (selection.from_seq, selection.follow) = (Some(oldest_seq), args.follow);
    selection.skip_damage = true;
    let (mut error_count, mut out) = (0, Vec::new());
    for batch in snapshot.select(selection)? {
        let batch = match batch {
            Ok(batch) if batch.is_empty() => continue,
            Ok(batch) => batch,
            Err(error @ (Error::Gap { .. } | Error::Corrupt { .. } | Error::Reclaimed { .. })) => {
                error_count += report_skipped(shard, &error);
                continue;
            }
            Err(error) => return Err(error.into()),
        };
        let keys = view.keys(shard)?;
        for event in batch.iter().filter_map(|record| keys.event(record)) {
            if args.takes(&event) {
                line::of_event(keys.key(event.seq), shard, &event, &mut out)?;
            }
        }
        io::stdout().write_all(&out)?;
        out.clear();
    }
    Ok(error_count)
}

/// A hole has no tenant and no time, so it is always printed.
fn print_dead_letters(args: &Args, view: &IngestView, shard: u32) -> Result<u64> {
    let mut error_count = 0;
    for letter in view.dead_letters(shard)? {
        let mut out = Vec::new();
        match letter {
            Ok(letter) if letter.event().is_none_or(|event| args.takes(&event)) => {
                line::of_dead_letter(&letter, &mut out)?
            }
            Ok(_) => {}
            Err(error) => error_count += report_skipped(shard, &error),
        }
        io::stdout().write_all(&out)?;
    }
    Ok(error_count)
}
