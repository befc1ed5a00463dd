//! The verification's files in a migration's directory.
//!
//! They are replaced without a sync. An older version is still true, and one that is missing or
//! fails its checksum makes the verification start again.

use std::collections::BTreeMap;

use bson::{Timestamp, Uuid};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::capabilities::Capabilities;
use super::queue::Check;
use crate::compare::report::Difference;
use crate::disk::{Dir, Mode};
use crate::log::checked_file::{decode_checked, encode_checked};

const STATE_FILE: &str = "migration.verification";
const DIFFERENCES_FILE: &str = "migration.differences";

/// Where the changes that have not been queued begin. The field names are a stored format.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct Cursors {
    pub next_seq: u64,
    /// For the change stream of each database, or of all under the empty name.
    pub target_starts: Vec<(String, Timestamp)>,
}

/// Everything but `checks`, and the changes from `cursors` on, has been verified.
#[derive(Serialize, Deserialize)]
pub(super) struct StoredState {
    pub capabilities: Capabilities,
    pub cursors: Cursors,
    pub checks: Vec<(String, Check)>,
    /// The name and the target's UUID of each collection that has had the source's definition.
    pub matched: Vec<(String, Uuid)>,
}

impl StoredState {
    pub fn read(dir: &Dir) -> Option<StoredState> {
        read_file(dir, STATE_FILE)
    }

    pub fn write(&self, dir: &Dir) -> crate::Result<()> {
        write_file(dir, STATE_FILE, self)
    }
}

/// The first record of the spool that the stored verification has yet to see.
pub(in crate::migrate) fn read_unverified_seq(dir: &Dir) -> Option<u64> {
    Some(StoredState::read(dir)?.cursors.next_seq)
}

pub(in crate::migrate) fn read_differences(dir: &Dir) -> Vec<Difference> {
    let stored: Option<BTreeMap<String, _>> = read_file(dir, DIFFERENCES_FILE);
    stored
        .and_then(|mut it| it.remove("differences"))
        .unwrap_or_default()
}

pub(super) fn write_differences(dir: &Dir, differences: &[Difference]) -> crate::Result<()> {
    write_file(
        dir,
        DIFFERENCES_FILE,
        &BTreeMap::from([("differences", differences)]),
    )
}

pub(in crate::migrate) fn remove_differences(dir: &Dir) {
    dir.discard(DIFFERENCES_FILE);
}

fn write_file(dir: &Dir, name: &str, value: &impl Serialize) -> crate::Result<()> {
    let temporary = format!("{name}{}", Dir::TEMPORARY);
    dir.open_file(&temporary, Mode::Create)?
        .write_at(&encode_checked(value), 0)?;
    dir.rename(temporary, name)
}

fn read_file<T: DeserializeOwned>(dir: &Dir, name: &str) -> Option<T> {
    decode_checked(&dir.read(name, usize::MAX).ok()??)
}
