//! Comparing the options, indexes and views of two catalogs.

use super::report::{DifferenceKind, Findings};
use crate::catalog::diff::{find_differing_keys, is_equivalent};
use crate::catalog::spec::{Catalog, Collection, get_index_name};
use crate::oplog::namespace::Location;

/// The pseudo-option of a time series that lacks its view.
pub(crate) const VIEW_OPTION: &str = "view";

pub(super) fn compare_schemas<L: Location>(source: &Catalog<L>, target: &Catalog<L>) -> Findings {
    let only_on_target = target.keys().filter(|name| !source.contains_key(name));
    let names = source.keys().chain(only_on_target);
    names
        .map(|name| compare_definitions(name.as_str(), source.get(name), target.get(name)))
        .collect()
}

/// Compares what the source and the target have under `name`.
pub(crate) fn compare_definitions(
    name: &str,
    expected: Option<&Collection>,
    found: Option<&Collection>,
) -> Findings {
    let mut findings = Findings::default();
    match (expected, found) {
        (None, None) => {}
        (None, Some(_)) => findings.add(name, DifferenceKind::OnlyOnTarget),
        (Some(_), None) => findings.add(name, DifferenceKind::OnlyOnSource),
        (Some(expected), Some(found)) => {
            for key in find_differing_keys(&expected.options, &found.options) {
                findings.add_part(name, DifferenceKind::Options, key);
            }
            for index in &expected.indexes {
                let counterpart = found.find_index(get_index_name(index));
                if !counterpart.is_some_and(|it| is_equivalent(index, it)) {
                    findings.add_part(name, DifferenceKind::Indexes, get_index_name(index));
                }
            }
            for index in &found.indexes {
                // A target with another shard key than the source's needs an index for it.
                let index_name = get_index_name(index);
                if expected.find_index(index_name).is_none() && !found.is_shard_key_index(index) {
                    findings.add_part(name, DifferenceKind::Indexes, index_name);
                }
            }
        }
    }
    findings
}

/// Whether both have documents, and the same range of `_id`s selects the same ones of each.
pub(crate) fn are_comparable(expected: &Collection, found: &Collection) -> bool {
    !expected.is_view()
        && !found.is_view()
        && !find_differing_keys(&expected.options, &found.options).contains(&"collation")
}
