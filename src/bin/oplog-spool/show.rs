//! How the command words things. Paths are quoted, so that no name reaches the terminal raw.

use std::fmt::Display;
use std::io::{self, Write};
use std::ops::Range;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use oplog_spool::bson::{DateTime, Timestamp};
use oplog_spool::{Error, inspect};
use serde_json::{Value, json};

/// A message on standard error. If that is closed, there is nobody to tell.
pub fn message(text: impl Display) {
    let _ = writeln!(io::stderr(), "{text}");
}

/// An error, and what to do next where the library cannot know it.
pub fn error(error: &anyhow::Error) {
    if let Some(Error::Foreign { dir, .. }) = error.downcast_ref()
        && let Some(spool) = find_nested_spool(dir)
    {
        return report_parent_directory(dir, &spool);
    }
    message(format_args!("error: {}", with_causes(error)));
    let advice = match error.downcast_ref() {
        Some(Error::Corrupt { .. }) => {
            "`oplog-spool verify` lists the damage, and `oplog-spool repair` saves what is intact"
        }
        Some(Error::Gap { .. }) => {
            "`oplog-spool verify` lists what is missing; `export` and `dump` pass it with --skip-holes"
        }
        Some(Error::Reclaimed { .. }) => {
            "consumed records cannot be read again; start later, or pass --skip-holes to go on when a consumer overtakes"
        }
        Some(Error::Locked { .. }) => {
            "stop the program that has it open; `stat`, `verify`, `dump` and `export` work meanwhile"
        }
        Some(Error::NotDrained { .. }) => {
            "save them with `oplog-spool export`, or pass --force to lose them"
        }
        _ => return,
    };
    message(format_args!("hint: {advice}"));
}

/// An error and its causes. The library's messages quote their own, which are not said twice.
pub fn with_causes(error: &anyhow::Error) -> String {
    let mut text = error.to_string();
    for cause in error.chain().skip(1).map(ToString::to_string) {
        if !text.contains(&cause) {
            text = format!("{text}: {cause}");
        }
    }
    text
}

fn find_nested_spool(dir: &Path) -> Option<PathBuf> {
    let spools = inspect::find_spools(dir).ok()?;
    spools.into_iter().next().filter(|spool| spool != dir)
}

pub fn is_ingest_directory(dir: &Path) -> bool {
    matches!(inspect::IngestFiles::read(dir), Ok(Some(_)))
}

/// Most subcommands take one spool, and may be given the directory above it.
fn report_parent_directory(dir: &Path, spool: &Path) {
    if is_ingest_directory(dir) {
        message(format_args!(
            "error: {dir:?} is not a spool: it is an ingest directory"
        ));
        message("hint: `oplog-spool events` prints its events");
    } else {
        message(format_args!(
            "error: {dir:?} is not a spool: it contains spools"
        ));
    }
    message(format_args!(
        "hint: name one of the spools in it, such as {spool:?}"
    ));
}

pub fn ts(ts: Timestamp) -> String {
    format!("{}:{}", ts.time, ts.increment)
}

pub fn utc(ts: Timestamp) -> String {
    let time = DateTime::from_millis(i64::from(ts.time) * 1000);
    time.try_to_rfc3339_string().unwrap_or_default()
}

/// Such as `1714564800:7 (2024-05-01T12:00:00Z)`.
#[cfg(feature = "mongodb")]
pub fn ts_and_utc(timestamp: Timestamp) -> String {
    format!("{} ({})", ts(timestamp), utc(timestamp))
}

/// Such as "record 7" or "records 7 to 9".
pub fn records(seqs: &Range<u64>) -> String {
    match seqs.end.saturating_sub(seqs.start) {
        0 => "no unread record".into(),
        1 => format!("record {}", seqs.start),
        _ => format!("records {} to {}", seqs.start, seqs.end - 1),
    }
}

/// One spool's result, in both forms.
pub struct Finding {
    pub text: String,
    pub json: Value,
    pub problem: Option<anyhow::Error>,
}

/// Prints what `look` finds in each spool that `dir` stands for, and fails if any has a problem.
/// JSON is one object for a spool, and an array of them for a directory of spools.
pub fn each_spool(
    dir: &Path,
    as_json: bool,
    look: impl Fn(&Path) -> Result<Finding>,
) -> Result<()> {
    let spools = inspect::find_spools(dir)?;
    let is_one = spools == [PathBuf::from(dir)];
    if spools.is_empty() {
        message(format_args!("{dir:?} has no spools at present"));
    }
    let (mut output, mut objects, mut problems) = (String::new(), Vec::new(), Vec::new());
    for spool in &spools {
        let mut finding = match look(spool) {
            Ok(finding) => finding,
            Err(error) if is_one => return Err(error),
            Err(error) => Finding {
                text: String::new(),
                json: json!({}),
                problem: Some(error),
            },
        };
        finding.json["dir"] = spool.to_string_lossy().into();
        finding.json["error"] = finding.problem.as_ref().map(with_causes).into();
        output += &if is_one {
            finding.text
        } else {
            format!("{spool:?}\n{}\n", finding.text)
        };
        objects.push(finding.json);
        problems.extend(finding.problem);
    }
    if as_json {
        let json = if is_one {
            objects.remove(0)
        } else {
            objects.into()
        };
        output = escape_controls(&json.to_string()) + "\n";
    }
    let printed = io::stdout().write_all(output.as_bytes());
    match problems.len() {
        0 => Ok(printed?),
        _ if is_one => Err(problems.remove(0)),
        count => {
            problems.iter().for_each(error);
            bail!("{count} of {} spools have a problem", spools.len())
        }
    }
}

/// JSON allows DEL and the C1 controls raw, and terminals act on them.
pub fn escape_controls(json: &str) -> String {
    let escape = |c: char| {
        if c.is_control() {
            format!("\\u{:04x}", u32::from(c))
        } else {
            c.into()
        }
    };
    json.chars().map(escape).collect()
}
