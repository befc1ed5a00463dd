//! What one run of a suite measured, and the targets that it is held to.

use serde::{Deserialize, Serialize};

use crate::bench::Figure;

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Unit {
    MegabytesPerSecond,
    CommitsPerSecond,
    Milliseconds,
    Microseconds,
}

impl Unit {
    pub fn label(self) -> &'static str {
        match self {
            Self::MegabytesPerSecond => "MB/s",
            Self::CommitsPerSecond => "Commits a second",
            Self::Milliseconds => "ms",
            Self::Microseconds => "µs",
        }
    }

    /// How to show the processor seconds that one unit of a rate takes: a label and a factor.
    pub fn processor(self) -> Option<(&'static str, f64)> {
        match self {
            Self::MegabytesPerSecond => Some(("Processor seconds a GB", 1e3)),
            Self::CommitsPerSecond => Some(("Processor µs a commit", 1e6)),
            Self::Milliseconds | Self::Microseconds => None,
        }
    }

    /// How many times faster `ours` is than `theirs`.
    pub fn lead(self, ours: f64, theirs: f64) -> f64 {
        match self {
            Self::MegabytesPerSecond | Self::CommitsPerSecond => ours / theirs,
            Self::Milliseconds | Self::Microseconds => theirs / ours,
        }
    }
}

/// The lead to reach over each of the named peers.
pub struct Target(pub f64, pub &'static [&'static str]);

#[derive(Serialize, Deserialize)]
pub struct Table {
    pub title: String,
    pub unit: Unit,
    pub rows: Vec<Row>,
}

#[derive(Serialize, Deserialize)]
pub struct Row {
    pub workload: String,
    /// The first is the one on trial.
    pub figures: Vec<Figure>,
    /// The target for each figure, if it has one.
    pub targets: Vec<Option<f64>>,
}

impl Table {
    pub fn new(title: impl Into<String>, unit: Unit) -> Self {
        let (title, rows) = (title.into(), Vec::new());
        Self { title, unit, rows }
    }

    pub fn add(&mut self, workload: &str, figures: Vec<Figure>, targets: &[Target]) {
        let target_for = |figure: &Figure| {
            let names_it = |target: &&Target| target.1.contains(&figure.name.as_str());
            targets.iter().find(names_it).map(|target| target.0)
        };
        self.rows.push(Row {
            workload: workload.to_owned(),
            targets: figures.iter().map(target_for).collect(),
            figures,
        });
    }
}
