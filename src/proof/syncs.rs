//! Testing the tests: with any one sync skipped, some run must fail.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use super::Verdict;
use crate::disk::sim::Sim;

const CALLS_THAT_SYNC: [&str; 5] = [
    "file.sync()",
    "dir.sync()",
    "dir.sync_ancestors()",
    "dir.replace(",
    "dir.replace_with(",
];
const MAX_SEEDS: u64 = 30_000;

/// Where the crate syncs. Each is given to [`assert_each_is_needed`] by one test.
pub(crate) const SPOOL: &str = "src/spool";
pub(crate) const LOG: &str = "src/log";
pub(crate) const SLOT_FILE: &str = "src/log/slot_file.rs";
pub(crate) const CHECKED_FILE: &str = "src/log/checked_file.rs";
pub(crate) const INSPECT: &str = "src/inspect";
pub(crate) const PERSISTER: &str = "src/persister";
pub(crate) const INGEST: &str = "src/ingest";
const PLACES: [&str; 7] = [
    SLOT_FILE,
    CHECKED_FILE,
    SPOOL,
    LOG,
    INSPECT,
    PERSISTER,
    INGEST,
];

/// The first of the places that a source file is in.
fn place_of(file: &Path) -> Option<&'static str> {
    PLACES.into_iter().find(|place| file.starts_with(place))
}

#[test]
fn no_sync_is_outside_the_places_that_are_tested() {
    for file in source_files(Path::new("src")) {
        // `disk` only passes its callers' syncs on.
        let is_exempt = file.starts_with("src/disk") || file.starts_with("src/proof");
        let syncs = syncs_in(&file);
        assert!(
            is_exempt || syncs.is_empty() || place_of(&file).is_some(),
            "{syncs:?}"
        );
    }
}

/// Requires that `run` reaches every sync in the source at `place`, and notices its absence.
pub(crate) fn assert_each_is_needed(place: &str, run: impl Fn(Sim, u64) -> Verdict) {
    let is_here = |file: &Path| place_of(file) == Some(place);
    let mut files = source_files(Path::new("src"));
    files.retain(|file| is_here(file));
    let in_source = files
        .iter()
        .flat_map(|file| syncs_in(file))
        .collect::<Vec<_>>();
    assert!(!in_source.is_empty());
    let mut sites = BTreeSet::new();
    for seed in 0..MAX_SEEDS {
        let sim = Sim::new(seed);
        run(sim.clone(), seed).unwrap_or_else(|broken| panic!("seed {seed}: {broken}"));
        sites.extend(
            sim.sync_sites()
                .into_iter()
                .filter(|site| is_here(Path::new(site.file()))),
        );
        if seed >= 100 && sites.len() >= in_source.len() {
            break;
        }
    }
    assert_eq!(
        sites.len(),
        in_source.len(),
        "reached {sites:#?} of {in_source:#?}"
    );
    for site in sites {
        let noticed = (0..MAX_SEEDS).find(|&seed| {
            let sim = Sim::new(seed);
            sim.skip_sync(Some(site));
            run(sim, seed).is_err()
        });
        let seed = noticed.unwrap_or_else(|| panic!("no run needs the sync at {site}"));
        println!("seed {seed} needs the sync at {site}");
    }
}

/// Tests run in the crate's root, to which the paths of call sites are relative too.
fn source_files(path: &Path) -> Vec<PathBuf> {
    match fs::read_dir(path) {
        Ok(entries) => entries
            .flat_map(|entry| source_files(&entry.unwrap().path()))
            .collect(),
        Err(_) => vec![path.into()],
    }
}

fn syncs_in(file: &Path) -> Vec<String> {
    // rustfmt may break a call across lines.
    let source: String = fs::read_to_string(file)
        .unwrap()
        .split_whitespace()
        .collect();
    let calls = CALLS_THAT_SYNC.iter().flat_map(|call| source.matches(call));
    calls.map(|call| format!("{call} in {file:?}")).collect()
}
