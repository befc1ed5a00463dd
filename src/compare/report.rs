//! What a comparison found.

use std::collections::BTreeMap;
use std::fmt;

use bson::Bson;
use serde::{Deserialize, Serialize};

use crate::mongo::error::Side;
use crate::oplog::document_id::DocumentId;

/// How many `_id`s a difference keeps.
const MAX_EXAMPLES: usize = 5;

/// What [`Comparer::run`](crate::migrate::Comparer::run) found.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Comparison {
    /// How many collections both sides have.
    pub collections: u64,
    /// How many views both sides have.
    pub views: u64,
    /// How many documents the source has in those collections. A time series counts its buckets.
    pub documents: u64,
    /// The documents that only one side has and that a TTL has expired. They are no difference.
    pub expired: u64,
    /// In the order of their names.
    pub differences: Vec<Difference>,
    /// Each side that changed meanwhile, and how. Nothing else here can be trusted then.
    pub changed: Vec<(Side, String)>,
}

impl Comparison {
    /// Whether nothing differs, and neither side changed meanwhile.
    pub fn is_equal(&self) -> bool {
        self.differences.is_empty() && self.changed.is_empty()
    }
}

/// One way in which one collection or view differs.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Difference {
    /// Its full name. A time series has that of its buckets.
    pub namespace: String,
    /// What differs.
    pub kind: DifferenceKind,
    /// How many options, indexes or documents do, or else 1.
    pub count: u64,
    /// The names of those options or indexes, or the `_id`s of up to five of those documents.
    pub examples: Vec<Bson>,
}

/// One line with the collection, what differs, and the examples as Extended JSON.
impl fmt::Display for Difference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {}", self.namespace, self.kind.describe())?;
        if self.examples.is_empty() {
            return Ok(());
        }
        let examples = self.examples.iter().cloned();
        let mut examples = Vec::from_iter(examples.map(|it| it.into_relaxed_extjson().to_string()));
        if self.count > examples.len() as u64 {
            examples.push("...".into());
        }
        write!(f, ": {} ({})", self.count, examples.join(", "))
    }
}

/// What differs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum DifferenceKind {
    /// The target lacks the collection or the view.
    OnlyOnSource,
    /// The source lacks it.
    OnlyOnTarget,
    /// Its options, or a view's definition.
    Options,
    /// Indexes that one side lacks, or has in another form.
    Indexes,
    /// Documents that the target lacks.
    MissingDocuments,
    /// Documents that the source lacks.
    ExtraDocuments,
    /// Documents with other fields, values or types.
    Values,
    /// Documents with the same fields and values in another order.
    FieldOrder,
    /// A capped collection has the same documents in another order.
    DocumentOrder,
}

impl DifferenceKind {
    fn describe(self) -> &'static str {
        match self {
            Self::OnlyOnSource => "only the source has it",
            Self::OnlyOnTarget => "only the target has it",
            Self::Options => "options that differ",
            Self::Indexes => "indexes that differ",
            Self::MissingDocuments => "documents missing from the target",
            Self::ExtraDocuments => "documents only on the target",
            Self::Values => "documents whose values differ",
            Self::FieldOrder => "documents that differ only in field order",
            Self::DocumentOrder => "its documents are in another order",
        }
    }
}

/// The differences so far, of which each kind takes bounded memory for each collection.
#[derive(Default)]
pub(crate) struct Findings(BTreeMap<(String, DifferenceKind), Difference>);

impl Findings {
    fn get_difference(&mut self, name: &str, kind: DifferenceKind) -> &mut Difference {
        self.0
            .entry((name.into(), kind))
            .or_insert_with(|| Difference {
                namespace: name.into(),
                kind,
                count: 0,
                examples: Vec::new(),
            })
    }

    /// For a difference in the collection as a whole.
    pub fn add(&mut self, name: &str, kind: DifferenceKind) {
        self.get_difference(name, kind).count = 1;
    }

    /// For an option or an index.
    pub fn add_part(&mut self, name: &str, kind: DifferenceKind, part: &str) {
        let difference = self.get_difference(name, kind);
        difference.count += 1;
        difference.examples.push(part.into());
    }

    pub fn add_document(&mut self, name: &str, kind: DifferenceKind, id: DocumentId<'_>) {
        let difference = self.get_difference(name, kind);
        difference.count += 1;
        if difference.examples.len() < MAX_EXAMPLES {
            difference.examples.extend(id.to_bson());
        }
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn merge(&mut self, other: Findings) {
        for (key, new) in other.0 {
            let Some(old) = self.0.get_mut(&key) else {
                self.0.insert(key, new);
                continue;
            };
            // Two checks of a migration can find the same example.
            let mut count = new.count * u64::from(!new.examples.is_empty());
            for example in new.examples {
                if old.examples.contains(&example) {
                    count -= 1;
                } else if old.examples.len() < MAX_EXAMPLES {
                    old.examples.push(example);
                }
            }
            old.count += count;
        }
    }

    pub fn into_differences(self) -> Vec<Difference> {
        self.0.into_values().collect()
    }
}

impl FromIterator<Findings> for Findings {
    fn from_iter<I: IntoIterator<Item = Findings>>(parts: I) -> Findings {
        let mut all = Findings::default();
        parts.into_iter().for_each(|part| all.merge(part));
        all
    }
}
