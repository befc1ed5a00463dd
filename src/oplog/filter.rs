//! Choosing an oplog's operations by database and collection, inside transactions too.

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::fmt;

use bson::spec::ElementType;

use super::namespace::{Namespace, NamespaceRef, VIEWS};
use super::subject::{MAX_NESTED_APPLY_OPS, Subject, iterate_operations};
use crate::format::builder::Builder;
use crate::format::fields::Fields;

/// Which databases and collections to take. The default takes all.
///
/// A name is `db` or `db.collection`. A collection stands also for the commands on it, and a view
/// or a time-series collection for its definition and its buckets. Excluding wins over including.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[must_use]
pub struct NamespaceFilter {
    included: BTreeSet<String>,
    excluded: BTreeSet<String>,
}

/// A collection is renamed from inside a filter to outside it, or the reverse. What the filter
/// takes is then not the whole history of either name.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error(
    "{from:?} is renamed to {to:?}, and the filter takes only one of them: take both, or neither"
)]
#[non_exhaustive]
pub struct CrossingRename {
    /// The old name.
    pub from: String,
    /// The new name.
    pub to: String,
}

impl NamespaceFilter {
    /// A filter that takes everything.
    pub fn new() -> NamespaceFilter {
        NamespaceFilter::default()
    }

    /// Takes this namespace. Once any is included, only those that are included are taken.
    pub fn include(mut self, name: impl Into<String>) -> NamespaceFilter {
        self.included.insert(name.into());
        self
    }

    /// Leaves out this namespace.
    pub fn exclude(mut self, name: impl Into<String>) -> NamespaceFilter {
        self.excluded.insert(name.into());
        self
    }

    /// Whether it names no namespace.
    pub fn takes_everything(&self) -> bool {
        self.included.is_empty() && self.excluded.is_empty()
    }

    /// Whether an entry, or an operation inside it, changes something that the filter takes.
    pub fn matches(&self, entry: &[u8]) -> bool {
        self.takes_everything()
            || iterate_operations(entry).any(|(_, subject)| self.matches_subject(&subject))
    }

    /// Fails if the entry, or an operation inside it, renames a collection across the filter's edge.
    pub fn check_renames(&self, entry: &[u8]) -> Result<(), CrossingRename> {
        for (_, subject) in iterate_operations(entry) {
            if let Subject::Rename(from, to) = subject {
                self.check_rename(from, to)?;
            }
        }
        Ok(())
    }

    /// The entry without the operations inside it that the filter leaves out.
    pub fn narrow<'a>(&self, entry: &'a [u8]) -> Cow<'a, [u8]> {
        if self.takes_everything() || !matches!(Subject::parse(entry), Subject::Operations(_)) {
            return Cow::Borrowed(entry);
        }
        let mut out = Builder::with_capacity(entry.len());
        self.write_narrowed(entry, 1, &mut out);
        Cow::Owned(out.finish())
    }

    /// Writes the fields of an `applyOps` entry.
    fn write_narrowed(&self, entry: &[u8], depth: usize, out: &mut Builder) {
        for field in Fields::of(entry) {
            let Some(command) = field.document().filter(|_| field.key == b"o") else {
                out.field(field);
                continue;
            };
            out.open(field.kind, field.key);
            for field in Fields::of(command) {
                if field.key == b"applyOps" {
                    out.open(ElementType::Array, field.key);
                    self.write_matching(field.value, depth, out);
                    out.close();
                } else {
                    out.field(field);
                }
            }
            out.close();
        }
    }

    fn write_matching(&self, operations: &[u8], depth: usize, out: &mut Builder) {
        let operations = Fields::of(operations).filter_map(|field| field.document());
        for (index, operation) in operations.filter(|it| self.matches(it)).enumerate() {
            let kind = ElementType::EmbeddedDocument;
            if matches!(Subject::parse(operation), Subject::Operations(_))
                && depth < MAX_NESTED_APPLY_OPS
            {
                out.open_element(index, kind);
                self.write_narrowed(operation, depth + 1, out);
                out.close();
            } else {
                out.element(index, kind, operation);
            }
        }
    }

    pub(crate) fn iter_included(&self) -> impl Iterator<Item = &str> + Clone {
        self.included.iter().map(String::as_str)
    }

    pub(crate) fn iter_excluded(&self) -> impl Iterator<Item = &str> {
        self.excluded.iter().map(String::as_str)
    }

    /// The database of each included name.
    pub(crate) fn list_included_databases(&self) -> impl Iterator<Item = &str> {
        let names = self.included.iter();
        names.filter_map(|name| name.split('.').next())
    }

    /// Each included name that selects none of `existing`, with a filter for that name alone.
    pub(crate) fn find_unmatched<'a, L: 'a>(
        &self,
        existing: impl Iterator<Item = &'a Namespace<L>> + Clone,
    ) -> Vec<(String, NamespaceFilter)> {
        let mut unmatched = Vec::new();
        for name in &self.included {
            let single = NamespaceFilter::new().include(name);
            if !existing.clone().any(|namespace| single.selects(namespace)) {
                unmatched.push((name.clone(), single));
            }
        }
        unmatched
    }

    pub(crate) fn names_system_views(&self) -> bool {
        let mut names = self.included.iter().chain(&self.excluded);
        names.any(|name| name.split_once('.').is_some_and(|parts| parts.1 == VIEWS))
    }

    /// Whether `namespace` matches and is not internal.
    pub(crate) fn selects<L>(&self, namespace: &Namespace<L>) -> bool {
        !namespace.as_ref().is_internal() && self.matches_namespace(namespace.as_ref())
    }

    /// Whether `namespace` is selected and holds user data.
    pub(crate) fn selects_data<L>(&self, namespace: &Namespace<L>) -> bool {
        self.selects(namespace) && !namespace.is_server_owned()
    }

    pub(crate) fn check_rename(
        &self,
        from: NamespaceRef<'_>,
        to: NamespaceRef<'_>,
    ) -> Result<(), CrossingRename> {
        if self.matches_namespace(from) == self.matches_namespace(to) {
            return Ok(());
        }
        let [from, to] = [from, to].map(|ns| {
            let name = [ns.database, ns.collection.unwrap_or_default()].join(&b'.');
            String::from_utf8_lossy(&name).into_owned()
        });
        Err(CrossingRename { from, to })
    }

    pub(crate) fn matches_subject(&self, subject: &Subject<'_>) -> bool {
        match *subject {
            Subject::One(ns) => self.matches_namespace(ns),
            Subject::View(view, views) => {
                let is_named = |name: NamespaceRef<'_>| name.contains(view) || name.contains(views);
                self.evaluate_rules(is_named, is_named)
            }
            Subject::Rename(from, to) => self.matches_namespace(from) || self.matches_namespace(to),
            Subject::Nothing => self.included.is_empty(),
            Subject::Operations(_) | Subject::Outcome => false,
        }
    }

    /// Whether it matches a collection, or any part of a database.
    pub(crate) fn matches_namespace(&self, ns: NamespaceRef<'_>) -> bool {
        let overlaps = |name: NamespaceRef<'_>| name.contains(ns) || ns.contains(name);
        self.evaluate_rules(overlaps, |name| name.contains(ns))
    }

    fn evaluate_rules(
        &self,
        includes: impl Fn(NamespaceRef<'_>) -> bool,
        excludes: impl Fn(NamespaceRef<'_>) -> bool,
    ) -> bool {
        let parse = |name| NamespaceRef::parse(String::as_bytes(name));
        (self.included.is_empty() || self.included.iter().map(parse).any(includes))
            && !self.excluded.iter().map(parse).any(excludes)
    }
}

/// As the options of the command that would make it, such as `--ns "shop"`.
impl fmt::Display for NamespaceFilter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.takes_everything() {
            return f.write_str("no filter");
        }
        let included = self.included.iter().map(|name| format!("--ns {name:?}"));
        let excluded = self
            .excluded
            .iter()
            .map(|name| format!("--exclude-ns {name:?}"));
        f.write_str(&included.chain(excluded).collect::<Vec<_>>().join(" "))
    }
}
