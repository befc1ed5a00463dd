//! `oplog-spool import`.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};
use oplog_spool::inspect::{Aftermath, ImportCause, ImportError, Importer};

use crate::storage::Storage;
use crate::{progress, show};

const EXAMPLES: &str = "\
Examples:
  oplog-spool import queue dump/                  The oplog that `mongodump --oplog` left
  oplog-spool import queue events.json.gz         The form is told from the content
  xzcat oplog.bson.xz | oplog-spool import queue -
  oplog-spool import queue oplog.bson --append --skip 5000
                                                  Go on after a failure at record 5001";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// The spool, which is created if it is absent
    dir: PathBuf,
    /// BSON, Extended JSON or a mongodump archive, plain or in gzip, zstd, LZ4, Snappy or S2;
    /// a mongodump folder; or - for standard input
    file: PathBuf,
    /// Add to a spool that already has records, and keep what went in if the import fails
    #[arg(long)]
    append: bool,
    /// Leave out the first N records of the input
    #[arg(long, value_name = "N", default_value_t = 0)]
    skip: u64,
    #[command(flatten)]
    storage: Storage,
}

pub fn run(args: &Args) -> Result<()> {
    let importer = Importer::new(args.storage.options())
        .append(args.append)
        .skip(args.skip);
    let imported = if args.file == Path::new("-") {
        let input = progress::bytes(None).wrap_read(io::stdin().lock());
        let imported = importer.run(&args.dir, input);
        imported.map_err(|error| explain(&error, "standard input", &args.dir))?
    } else {
        import_file(&importer, args)?
    };
    let plural = if imported == 1 { "" } else { "s" };
    show::message(format_args!("imported {imported} record{plural}"));
    Ok(())
}

fn import_file(importer: &Importer, args: &Args) -> Result<u64> {
    let explain = |error, path| explain(&error, &format!("{path:?}"), &args.dir);
    let path = Importer::locate(&args.file).map_err(|error| explain(error, &args.file))?;
    let file = File::open(&path).with_context(|| format!("cannot open {path:?}"))?;
    let metadata = file.metadata().ok().filter(|metadata| metadata.is_file());
    let input = progress::bytes(metadata.map(|metadata| metadata.len())).wrap_read(file);
    let imported = importer.run(&args.dir, input);
    imported.map_err(|error| explain(error, &path))
}

fn explain(error: &ImportError, source: &str, dir: &Path) -> anyhow::Error {
    let advice = match (&error.cause, &error.aftermath) {
        (ImportCause::Archive { .. }, _) => "Run mongodump with --oplog.".into(),
        (ImportCause::Unsupported { .. }, _) => {
            "Unpack it first. A file named - is standard input.".into()
        }
        (ImportCause::NotEmpty, _) => format!("Pass --append to add to those in {dir:?}."),
        (_, Aftermath::Unchanged) => "Nothing was imported.".into(),
        (_, Aftermath::Removed) => format!(
            "The new spool {dir:?} was removed. To keep the records before the failure, \
             pass --append."
        ),
        (_, Aftermath::Kept { imported, skip }) => format!(
            "{imported} of its records went in. Once the cause is fixed, go on with \
             --append --skip {skip}."
        ),
        (_, Aftermath::Unknown(error)) => format!(
            "Some records may be in {dir:?}, as cleaning up failed too: {error}\n\
             See how many with `oplog-spool stat`."
        ),
    };
    anyhow!("cannot import {source}: {error}\n{advice}")
}
