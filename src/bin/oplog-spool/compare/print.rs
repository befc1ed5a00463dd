//! Running a comparison, and wording what it found.

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::Result;
use oplog_spool::bson::Bson;
use oplog_spool::migrate::{Comparer, Comparison, Difference};
use oplog_spool::{NamespaceFilter, NamespaceRenames};
use serde_json::{Value, json};

use crate::{progress, show};

pub fn compare(
    (source, target): (&str, &str),
    filter: NamespaceFilter,
    renames: NamespaceRenames,
    as_json: bool,
) -> Result<ExitCode> {
    let bar = progress::bytes(Some(0));
    let comparer = Comparer::new(source, target)
        .filter(filter)
        .renames(renames);
    let comparison = comparer
        .on_progress(move |bytes, total| {
            bar.set_length(total);
            bar.inc(bytes);
        })
        .run()?;
    let (result, code) = if !comparison.changed.is_empty() {
        ("changed", 3)
    } else if comparison.is_equal() {
        ("equal", 0)
    } else {
        ("different", 1)
    };
    let lines = if as_json {
        vec![to_json(&comparison, result).to_string()]
    } else {
        to_lines(&comparison, result)
    };
    let output: String = lines
        .iter()
        .map(|line| show::escape_controls(line) + "\n")
        .collect();
    match io::stdout().write_all(output.as_bytes()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(ExitCode::from(code)),
    }
}

pub fn differences_to_json(differences: &[Difference]) -> Value {
    let to_json = |difference: &Difference| {
        let examples = difference.examples.iter().cloned();
        json!({
            "namespace": difference.namespace,
            "kind": difference.kind,
            "count": difference.count,
            "examples": Vec::from_iter(examples.map(Bson::into_relaxed_extjson)),
        })
    };
    differences.iter().map(to_json).collect()
}

fn to_json(comparison: &Comparison, result: &str) -> Value {
    let changed = comparison.changed.iter();
    json!({
        "result": result,
        "collections": comparison.collections,
        "views": comparison.views,
        "documents": comparison.documents,
        "expired": comparison.expired,
        "differences": differences_to_json(&comparison.differences),
        "changed": Vec::from_iter(changed.map(|(side, how)| json!({ "side": side.to_string(), "how": how }))),
    })
}

fn to_lines(comparison: &Comparison, result: &str) -> Vec<String> {
    let mut lines = Vec::from_iter(comparison.differences.iter().map(Difference::to_string));
    for (side, how) in &comparison.changed {
        lines.push(format!(
            "the {side} was in use meanwhile, so stop its writes and compare again: {how}"
        ));
    }
    let Comparison {
        collections,
        views,
        documents,
        expired,
        ..
    } = comparison;
    lines.push(format!(
        "{result}: collections: {collections}, views: {views}, documents: {documents}, expired \
         documents that only one side still has: {expired}"
    ));
    lines
}
