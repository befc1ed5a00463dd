//! The medians and ranges over several runs of a suite, as Markdown.

use std::fmt;

use crate::stopwatch::Sample;
use crate::table::Table;

pub struct Report {
    /// They differ only in their samples.
    runs: Vec<Table>,
}

impl Report {
    pub fn new(runs: Vec<Table>) -> Self {
        assert!(!runs.is_empty());
        Self { runs }
    }

    /// A title for the first row, and each contender's median in it.
    pub fn first_row(&self) -> (String, Vec<(&str, f64)>) {
        let Table { title, unit, rows } = &self.runs[0];
        let mut medians = Vec::new();
        for (column, figure) in rows[0].figures.iter().enumerate() {
            let values = self.samples(0, column).map(|sample| sample.value);
            medians.push((figure.name.as_str(), Spread::of(values).median));
        }
        let title = format!("{title}: {} ({})", rows[0].workload, unit.label());
        (title, medians)
    }

    fn samples(&self, row: usize, column: usize) -> impl Iterator<Item = Sample> {
        let runs = self.runs.iter();
        runs.map(move |run| run.rows[row].figures[column].sample)
    }

    fn write_line(&self, f: &mut fmt::Formatter, row: usize, column: usize) -> fmt::Result {
        let Table { unit, rows, .. } = &self.runs[0];
        let (workload, name) = (&rows[row].workload, &rows[row].figures[column].name);
        let values = Spread::of(self.samples(row, column).map(|sample| sample.value));
        write!(f, "| {workload} | {name} | {values} |")?;
        if let Some((_, factor)) = unit.processor() {
            let times = self.samples(row, column).map(|sample| sample.processor);
            match times.collect::<Option<Vec<_>>>() {
                Some(times) => write!(f, " {} |", Rounded(Spread::of(times).median * factor))?,
                None => write!(f, " |")?,
            }
        }
        if column == 0 {
            return writeln!(f, " | |");
        }
        let pairs = self.samples(row, 0).zip(self.samples(row, column));
        let lead = Spread::of(pairs.map(|(ours, theirs)| unit.lead(ours.value, theirs.value)));
        match rows[row].targets[column] {
            Some(target) if lead.least >= target => writeln!(f, " {lead} | {target}: met |"),
            Some(target) if lead.median >= target => {
                writeln!(f, " {lead} | {target}: met by the median |")
            }
            Some(target) => writeln!(f, " {lead} | {target}: **missed** |"),
            None => writeln!(f, " {lead} | |"),
        }
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Table { title, unit, rows } = &self.runs[0];
        let mut headings = vec!["Workload", "Contender", unit.label()];
        headings.extend(unit.processor().map(|(label, _)| label));
        headings.extend(["Lead", "Target"]);
        writeln!(f, "### {title}, over {} runs\n", self.runs.len())?;
        writeln!(f, "| {} |", headings.join(" | "))?;
        writeln!(f, "|{}", "---|".repeat(headings.len()))?;
        for (index, row) in rows.iter().enumerate() {
            for column in 0..row.figures.len() {
                self.write_line(f, index, column)?;
            }
        }
        Ok(())
    }
}

struct Spread {
    median: f64,
    least: f64,
    most: f64,
}

impl Spread {
    fn of(values: impl IntoIterator<Item = f64>) -> Self {
        let mut values = Vec::from_iter(values);
        values.sort_by(f64::total_cmp);
        let last = values.len() - 1;
        Self {
            median: values[last / 2].midpoint(values[values.len() / 2]),
            least: values[0],
            most: values[last],
        }
    }
}

impl fmt::Display for Spread {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let [median, least, most] = [self.median, self.least, self.most].map(Rounded);
        write!(f, "{median} ({least} to {most})")
    }
}

/// A figure with no more decimals than a noisy machine justifies.
struct Rounded(f64);

impl fmt::Display for Rounded {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let decimals = match self.0 {
            ..10.0 => 2,
            ..100.0 => 1,
            _ => 0,
        };
        write!(f, "{:.decimals$}", self.0)
    }
}
