//! The names that databases and collections get on the target.

use std::collections::BTreeMap;
use std::fmt;

use super::namespace::{BUCKETS_PREFIX, Namespace, NamespaceRef};

const MAX_DATABASE_BYTES: usize = 63;
const MAX_NAMESPACE_BYTES: usize = 255;

/// Which databases and collections have another name on the target. The default renames none.
///
/// A collection's rule takes precedence over its database's, and covers a view or a time series of
/// that name too. Rules are not chained, so two of them can swap names.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[must_use]
pub struct NamespaceRenames {
    targets_by_source: BTreeMap<String, String>,
    sources_by_target: BTreeMap<String, String>,
}

/// Why [`NamespaceRenames::rename`] rejected a rule.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{from:?} cannot be renamed to {to:?}: {reason}")]
#[non_exhaustive]
pub struct InvalidRename {
    /// The name on the source.
    pub from: String,
    /// The name on the target.
    pub to: String,
    /// What is wrong.
    pub reason: String,
}

impl NamespaceRenames {
    /// No renames.
    pub fn new() -> NamespaceRenames {
        NamespaceRenames::default()
    }

    /// Gives the source's `from` the name `to` on the target. Both are `db`, or both are
    /// `db.collection`.
    ///
    /// # Errors
    ///
    /// If either name is invalid or internal, or is already that side of another rule.
    pub fn rename(mut self, from: &str, to: &str) -> Result<NamespaceRenames, InvalidRename> {
        if let Some(reason) = self.find_rule_problem(from, to) {
            let (from, to) = (from.into(), to.into());
            return Err(InvalidRename { from, to, reason });
        }
        self.targets_by_source.insert(from.into(), to.into());
        self.sources_by_target.insert(to.into(), from.into());
        Ok(self)
    }

    fn find_rule_problem(&self, from: &str, to: &str) -> Option<String> {
        if from.contains('.') != to.contains('.') {
            return Some("give two databases, or two collections as DB.COLLECTION".into());
        }
        if let Some(other) = self.targets_by_source.get(from).filter(|it| *it != to) {
            return Some(format!("it is already renamed to {other:?}"));
        }
        if let Some(other) = self.sources_by_target.get(to).filter(|it| *it != from) {
            return Some(format!("{other:?} already gets that name"));
        }
        find_name_problem(from).or_else(|| find_name_problem(to))
    }

    /// Whether it has no rule.
    pub fn is_empty(&self) -> bool {
        self.targets_by_source.is_empty()
    }

    /// The source's and the target's name of each rule.
    pub(crate) fn iter_rules(&self) -> impl Iterator<Item = (&str, &str)> + Clone {
        let rules = self.targets_by_source.iter();
        rules.map(|(from, to)| (from.as_str(), to.as_str()))
    }

    pub(super) fn to_inverse(&self) -> NamespaceRenames {
        NamespaceRenames {
            targets_by_source: self.sources_by_target.clone(),
            sources_by_target: self.targets_by_source.clone(),
        }
    }

    pub(super) fn apply_forward<L, M>(&self, name: &Namespace<L>) -> Namespace<M> {
        apply_rules(&self.targets_by_source, name)
    }

    pub(super) fn apply_backward<L, M>(&self, name: &Namespace<L>) -> Namespace<M> {
        apply_rules(&self.sources_by_target, name)
    }
}

fn apply_rules<L, M>(rules: &BTreeMap<String, String>, name: &Namespace<L>) -> Namespace<M> {
    if rules.is_empty() {
        return name.relocate();
    }
    if name.is_buckets()
        && let Some(series) = rules.get(name.to_logical().as_str())
    {
        return Namespace::from(series.as_str()).to_buckets();
    }
    match (rules.get(name.as_str()), rules.get(name.database())) {
        (Some(renamed), _) => renamed.as_str().into(),
        (None, Some(database)) => Namespace::new(database, name.collection()),
        (None, None) => name.relocate(),
    }
}

fn find_name_problem(name: &str) -> Option<String> {
    let (database, collection) = name.split_once('.').unwrap_or((name, "any"));
    let problem: String = if database.is_empty() || collection.is_empty() {
        "has an empty part".into()
    } else if database.contains(['/', '\\', ' ', '"', '$', '*', '\0']) {
        "has one of the characters /\\\"$*, a space or a null byte in its database".into()
    } else if collection.contains(['$', '\0']) || collection == "*" {
        "has a $ or a null byte in its collection, or is a wildcard".into()
    } else if database.len() > MAX_DATABASE_BYTES {
        format!("has a database name of more than {MAX_DATABASE_BYTES} bytes")
    } else if name.len() > MAX_NAMESPACE_BYTES {
        format!("has more than {MAX_NAMESPACE_BYTES} bytes")
    } else if collection.starts_with(BUCKETS_PREFIX) {
        "is a buckets collection, which follows the name of its time series".into()
    } else if collection.starts_with("system.")
        || NamespaceRef::parse(name.as_bytes()).is_internal()
    {
        "is internal".into()
    } else {
        return None;
    };
    Some(format!("{name:?} {problem}"))
}

/// As the options of the command that would make it, such as `--rename "shop=store"`.
impl fmt::Display for NamespaceRenames {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let rules = self.iter_rules();
        let options = rules.map(|(from, to)| format!("--rename {:?}", format!("{from}={to}")));
        f.write_str(&Vec::from_iter(options).join(" "))
    }
}
