//! What `dump` and `export` share: writing a range of records out.

use std::io::{self, IsTerminal, Write};
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::thread::{self, JoinHandle};

use anyhow::{Context, Result, bail, ensure};
use indicatif::ProgressBar;
use oplog_spool::inspect::{Selection, Snapshot};
use oplog_spool::{Error, Record};

use crate::range::{Range, explain};
use crate::{backup, progress, show};

#[derive(clap::Args)]
#[group(skip)]
pub struct Args {
    #[command(flatten)]
    pub range: Range,
    /// Go on past records that are missing, and say which they are
    #[arg(long)]
    skip_holes: bool,
}

/// What to do when a time bound lies outside the spool, or a live spool's consumer removes records
/// before they are written out.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum IfIncomplete {
    Fail,
    /// Say so, and write the rest. Records that were removed still make it fail at the end.
    GoOn,
}

impl Args {
    /// Writes what `format` makes of each record to standard output. After an error, all that came
    /// before it has been written.
    pub fn write(
        &self,
        selection: Selection,
        if_incomplete: IfIncomplete,
        format: impl FnMut(Record<'_>, &mut Vec<u8>) -> Result<()>,
    ) -> Result<()> {
        let output = Output::start();
        let copied = self.copy(&selection, if_incomplete, &output, format);
        let written = output.finish().context("cannot write to standard output");
        // A closed pipe counts as success, so it must not hide another error.
        copied.and(written)
    }

    fn copy(
        &self,
        selection: &Selection,
        if_incomplete: IfIncomplete,
        output: &Output,
        mut format: impl FnMut(Record<'_>, &mut Vec<u8>) -> Result<()>,
    ) -> Result<()> {
        let snapshot = Snapshot::open(backup::resolve_spool(&self.range.dir)?)?;
        let summary = snapshot.summary().clone();
        let mut batches = snapshot.select(selection.clone()).map_err(explain)?;
        let bar = match io::stdout().is_terminal() {
            true => ProgressBar::hidden(),
            false => progress::records((!selection.follow).then(|| batches.remaining())),
        };
        let (mut has_warned, mut missed) = (false, 0);
        loop {
            // Each time, since a run that follows may not have seen a record yet.
            if !has_warned
                && let Some(problem) = selection.find_coverage_problem(&summary, batches.ts_span())
            {
                if if_incomplete == IfIncomplete::Fail {
                    bail!("{problem}\nMove that bound, or leave it out to take what there is.");
                }
                show::message(format_args!("warning: {problem}"));
                has_warned = true;
            }
            match batches.next() {
                None => break,
                Some(Ok(batch)) => {
                    let mut buffer = output.buffer();
                    let formatted = batch
                        .iter()
                        .try_for_each(|record| format(record, &mut buffer));
                    bar.inc(batch.len() as u64);
                    // Writing can block for long, and a batch keeps its segment on the disk.
                    drop(batch);
                    let is_open = output.send(buffer);
                    formatted?;
                    if !is_open {
                        break;
                    }
                }
                Some(Err(error @ Error::Gap { .. })) if self.skip_holes => {
                    show::message(format_args!("skipped: {error}"))
                }
                Some(Err(Error::Reclaimed { seq, read_seq }))
                    if self.skip_holes || if_incomplete == IfIncomplete::GoOn =>
                {
                    let records = show::records(&(seq..read_seq));
                    show::message(format_args!("skipped: {records} consumed meanwhile"));
                    missed += read_seq - seq;
                }
                Some(Err(error)) => return Err(explain(error)),
            }
        }
        ensure!(
            missed == 0 || self.skip_holes,
            "the consumer took {missed} of the records first; pass --skip-holes to accept that"
        );
        Ok(())
    }
}

/// Standard output, written from a second thread while the first reads on.
struct Output {
    full: SyncSender<Vec<u8>>,
    empty: Receiver<Vec<u8>>,
    writer: JoinHandle<io::Result<()>>,
}

impl Output {
    fn start() -> Output {
        let (full, to_write) = mpsc::sync_channel::<Vec<u8>>(2);
        let (written, empty) = mpsc::channel();
        let writer = thread::spawn(move || {
            for mut buffer in to_write {
                io::stdout().write_all(&buffer)?;
                io::stdout().flush()?;
                buffer.clear();
                let _ = written.send(buffer);
            }
            Ok(())
        });
        Output {
            full,
            empty,
            writer,
        }
    }

    fn buffer(&self) -> Vec<u8> {
        self.empty.try_recv().unwrap_or_default()
    }

    /// Returns `false` once writing has failed.
    fn send(&self, buffer: Vec<u8>) -> bool {
        self.full.send(buffer).is_ok()
    }

    fn finish(self) -> io::Result<()> {
        drop(self.full);
        self.writer.join().expect("writing does not panic")
    }
}
