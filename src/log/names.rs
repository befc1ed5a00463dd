//! What the files in a spool's directory are called. `format::segment` names the segments.

use std::fmt::Display;

use crate::disk::Dir;
use crate::format::consumer;
use crate::format::segment::SegmentName;

pub(crate) const META: &str = "meta";
pub(crate) const CURSOR: &str = "cursor";
/// Space that is kept for a new `meta`.
pub(crate) const SPARE: &str = "meta.spare";
/// `meta` is renamed to this, which needs no free space, before anything is deleted.
pub(crate) const DELETED: &str = "meta.deleted";

pub(crate) const FINDER_FILE: &str = ".DS_Store";
/// What systems leave in any directory.
pub(crate) const HARMLESS: [&str; 2] = ["lost+found", FINDER_FILE];

const ORIGINAL: &str = ".damaged-";
const CUT_PREFIX: &str = "cut-";
const CUT_SUFFIX: &str = ".bson";

/// A new version of `name` that is still being written.
pub(crate) fn temporary(name: impl Display) -> String {
    format!("{name}{}", Dir::TEMPORARY)
}

/// What `name` held before the `count`th repair that changed it.
pub(crate) fn original(name: &str, count: u64) -> String {
    format!("{name}{ORIGINAL}{count}")
}

/// Intact records from past the end of the log. The checksum tells two such sets apart, and gives
/// a recovery that is repeated the same name.
pub(crate) fn cut_records(first_seq: u64, checksum: u32) -> String {
    format!("{CUT_PREFIX}{first_seq}-{checksum:08x}{CUT_SUFFIX}")
}

/// Whether it is a file that the log is made of.
pub(crate) fn is_part_of_log(name: &str) -> bool {
    [META, CURSOR].contains(&name)
        || SegmentName::parse(name).is_some()
        || consumer::name_of_file(name).is_some()
}

/// Whether it is a file that a recovery or a repair has kept for the operator.
pub(crate) fn is_set_aside(name: &str) -> bool {
    let uncounted = name.trim_end_matches(|c: char| c.is_ascii_digit());
    if let Some(original) = uncounted.strip_suffix(ORIGINAL) {
        return is_part_of_log(original);
    }
    let stem = name.strip_prefix(CUT_PREFIX);
    let parts = stem.and_then(|stem| stem.strip_suffix(CUT_SUFFIX)?.split_once('-'));
    parts.is_some_and(|(seq, checksum)| seq.parse::<u64>().is_ok() && checksum.len() == 8)
}

pub(crate) fn is_temporary(name: &str) -> bool {
    name.strip_suffix(Dir::TEMPORARY)
        .is_some_and(|name| is_part_of_log(name) || is_set_aside(name))
}

/// go-diskqueue names its files `<queue>.meta.dat` and `<queue>.000000.dat`.
pub(crate) fn is_go_diskqueue_file(name: &str) -> bool {
    let part = name
        .strip_suffix(".dat")
        .and_then(|stem| stem.rsplit_once('.'));
    part.is_some_and(|(_, part)| {
        part == "meta" || (part.len() >= 6 && part.bytes().all(|byte| byte.is_ascii_digit()))
    })
}
