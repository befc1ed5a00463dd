//! `oplog-spool dead-letters`.

use std::collections::BTreeSet;
use std::io::{self, BufWriter, Write};
use std::path::PathBuf;

use anyhow::{Result, ensure};
use oplog_spool::ingest::DeadLetter;
use oplog_spool::inspect::{DeadLetters, IngestFiles, Snapshot};

use crate::events::line;
use crate::show;

#[derive(clap::Args)]
#[command(after_help = "Examples:\n  oplog-spool dead-letters list outbox\n  \
    oplog-spool dead-letters resubmit outbox --worker mailer --seq 17\n  \
    oplog-spool dead-letters purge audit-data --tenant acme\n\n\
    It works while the directory is in use.")]
pub struct Args {
    action: Action,
    /// A spool, or an ingest directory
    dir: PathBuf,
    /// Only this worker's letters
    #[arg(long, value_name = "NAME", allow_hyphen_values = true, conflicts_with_all = ["shard", "tenant"])]
    worker: Option<String>,
    /// Only this shard's letters
    #[arg(long, value_name = "N")]
    shard: Option<u32>,
    /// Only this tenant's events
    #[arg(long, value_name = "ID", allow_hyphen_values = true)]
    tenant: Option<String>,
    /// Only the letters with these sequence numbers. An ingest directory also needs --shard
    #[arg(long = "seq", value_name = "N", value_delimiter = ',')]
    seqs: Vec<u64>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Action {
    /// Print them as JSON, one a line
    List,
    /// Have their worker or shard deliver them again
    Resubmit,
    /// Delete them
    Purge,
}

pub fn run(args: &Args) -> Result<()> {
    let letters = DeadLetters::open(&args.dir)?;
    check_filters(args, &letters)?;
    let seqs = BTreeSet::from_iter(&args.seqs);
    let filter = |letter: &DeadLetter| {
        matches_owner(args, letter) && (seqs.is_empty() || seqs.contains(&letter.seqs.start))
    };
    match args.action {
        Action::List => print_letters(&letters, filter)?,
        Action::Resubmit => {
            let count = letters.resubmit(filter)?;
            show::message(format_args!("resubmitted {}", describe_count(count)));
        }
        Action::Purge => {
            let count = letters.purge(filter)?;
            show::message(format_args!("purged {}", describe_count(count)));
        }
    }
    Ok(())
}

fn describe_count(count: u64) -> String {
    format!("{count} dead letter{}", if count == 1 { "" } else { "s" })
}

fn matches_owner(args: &Args, letter: &DeadLetter) -> bool {
    let tenant_id = letter.event().map(|event| event.tenant_id);
    (args.worker.is_none() || args.worker == letter.worker)
        && (args.shard.is_none() || args.shard == letter.shard)
        && (args.tenant.is_none() || args.tenant.as_deref() == tenant_id)
}

/// Rejects a filter that names something which does not exist, before anything is changed.
fn check_filters(args: &Args, letters: &DeadLetters) -> Result<()> {
    let dir = &args.dir;
    if let Some(files) = IngestFiles::read(dir)? {
        ensure!(
            args.worker.is_none(),
            "--worker is for a spool, and {dir:?} is an ingest directory"
        );
        ensure!(
            args.seqs.is_empty() || args.shard.is_some(),
            "--seq needs --shard, since each shard has its own sequence numbers"
        );
        let shard_count = files.shards.len();
        if let Some(shard) = args.shard {
            ensure!(
                (shard as usize) < shard_count,
                "there is no shard {shard}: {dir:?} has {shard_count}, numbered from 0"
            );
        }
    } else {
        ensure!(
            args.shard.is_none() && args.tenant.is_none(),
            "--shard and --tenant are for an ingest directory, and {dir:?} is a spool"
        );
        if let Some(name) = &args.worker {
            let snapshot = Snapshot::open(dir)?;
            // Dead letters outlive a removed consumer.
            let is_known = snapshot
                .summary()
                .consumers
                .iter()
                .any(|consumer| consumer.name == *name)
                || letters
                    .list()?
                    .flatten()
                    .any(|letter| letter.worker == args.worker);
            ensure!(is_known, "{dir:?} has no worker {name:?}");
        }
    }
    let mut missing_seqs = BTreeSet::from_iter(&args.seqs);
    if !missing_seqs.is_empty() {
        for letter in letters
            .list()?
            .flatten()
            .filter(|letter| matches_owner(args, letter))
        {
            missing_seqs.remove(&letter.seqs.start);
        }
        ensure!(
            missing_seqs.is_empty(),
            "no readable dead letter has the sequence numbers {missing_seqs:?}"
        );
    }
    Ok(())
}

fn print_letters(letters: &DeadLetters, filter: impl Fn(&DeadLetter) -> bool) -> Result<()> {
    let (mut output, mut error_count) = (BufWriter::new(io::stdout().lock()), 0);
    let mut json = Vec::new();
    for letter in letters.list()? {
        json.clear();
        let formatted = match letter {
            Ok(letter) if filter(&letter) => line::of_dead_letter(&letter, &mut json),
            Ok(_) => continue,
            Err(error) => Err(error.into()),
        };
        match formatted {
            Ok(()) => output.write_all(&json)?,
            Err(error) => {
                show::message(format_args!("skipped: {}", show::with_causes(&error)));
                error_count += 1;
            }
        }
    }
    output.flush()?;
    ensure!(
        error_count == 0,
        "some dead letters could not be read or printed"
    );
    Ok(())
}
