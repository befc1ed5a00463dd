//! Measures oplog-spool beside other logs, and prints Markdown tables of the ratios.
//!
//! Absolute figures drift on a shared machine, so a ratio is taken within one run. Each run is a
//! process of its own, and the report gives the median and the range over them.

mod bench;
mod chart;
mod disk;
mod load;
mod peers;
mod report;
#[path = "../../common/slow_sync.rs"]
mod slow_sync;
mod stopwatch;
mod suites;
mod table;
mod workload;

use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::{env, fs};

use anyhow::{Result, ensure};
use clap::{Parser, value_parser};

use crate::bench::Bench;
use crate::report::Report;
use crate::suites::SUITES;
use crate::table::Table;

/// Measures oplog-spool beside other logs, and prints Markdown tables of the ratios
#[derive(Parser)]
struct Args {
    /// The suite to run
    #[arg(value_parser = SUITES.iter().map(|&(name, _)| name).collect::<Vec<_>>())]
    suite: String,

    /// How many times to run it
    #[arg(long, default_value_t = 5, value_parser = value_parser!(u16).range(1..))]
    runs: u16,

    /// Where to draw the table's first row, as SVG
    #[arg(long, value_name = "FILE")]
    chart: Option<PathBuf>,

    #[command(flatten)]
    bench: Bench,
}

fn main() -> Result<()> {
    let args = Args::parse();
    if args.bench.run.is_some() {
        let suite = SUITES.iter().find(|&&(name, _)| name == args.suite);
        let (_, run) = suite.expect("the parser knows the suites");
        println!("{}", serde_json::to_string(&run(&args.bench)?)?);
        return Ok(());
    }
    if cfg!(debug_assertions) {
        eprintln!("warning: figures from a debug build mean nothing; use --release");
    }
    let report = Report::new((0..args.runs).map(run_apart).collect::<Result<_>>()?);
    println!("{report}");
    if let Some(path) = args.chart {
        let (title, figures) = report.first_row();
        fs::write(path, chart::draw(&title, &figures))?;
    }
    Ok(())
}

/// Runs the suite once, in a new process.
fn run_apart(run: u16) -> Result<Table> {
    let output = Command::new(env::current_exe()?)
        .args(env::args_os().skip(1))
        .arg(format!("--run={run}"))
        .stderr(Stdio::inherit())
        .output()?;
    ensure!(output.status.success(), "a run failed: {}", output.status);
    Ok(serde_json::from_slice(&output.stdout)?)
}
