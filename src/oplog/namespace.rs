//! Names of databases and collections.

use std::fmt;
use std::hash::Hash;
use std::marker::PhantomData;
use std::sync::Arc;

/// A time series `w` stores its documents in `system.buckets.w`.
pub(crate) const BUCKETS_PREFIX: &str = "system.buckets.";
/// Each view is a document of this collection, with the view's namespace as its `_id`.
pub(crate) const VIEWS: &str = "system.views";
/// The target's database for checkpoints and metadata.
pub(crate) const STATE_DATABASE: &str = "oplog_spool";

/// A database or a collection, borrowed from an entry.
#[derive(Clone, Copy)]
pub(crate) struct NamespaceRef<'a> {
    pub database: &'a [u8],
    pub collection: Option<&'a [u8]>,
}

impl<'a> NamespaceRef<'a> {
    /// Parses `db` or `db.collection`. Only a collection name can contain a dot.
    pub fn parse(name: &'a [u8]) -> NamespaceRef<'a> {
        let mut parts = name.splitn(2, |&byte| byte == b'.');
        NamespaceRef {
            database: parts.next().unwrap_or_default(),
            collection: parts.next(),
        }
    }

    /// Whether all of `other` is part of this namespace.
    pub fn contains(self, other: NamespaceRef<'_>) -> bool {
        if self.database != other.database {
            return false;
        }
        match (self.collection, other.collection) {
            (None, _) => true,
            (Some(_), None) => false,
            (Some(outer), Some(inner)) => {
                outer == inner || inner.strip_prefix(BUCKETS_PREFIX.as_bytes()) == Some(outer)
            }
        }
    }

    /// Whether its database is never replicated. Atlas writes to `__mdb_internal_*` continuously.
    pub fn is_internal(self) -> bool {
        matches!(self.database, b"admin" | b"config" | b"local")
            || self.database == STATE_DATABASE.as_bytes()
            || self.database.starts_with(b"__mdb_internal_")
    }
}

/// The deployment that a [`Namespace`] belongs to.
pub(crate) trait Location: Clone + Ord + Hash + Send + Sync {}

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) enum OnSource {}
impl Location for OnSource {}

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) enum OnTarget {}
impl Location for OnTarget {}

pub(crate) type SourceNamespace = Namespace<OnSource>;
pub(crate) type TargetNamespace = Namespace<OnTarget>;

/// `db.collection`, or `db` for a whole database. Only a `NamespaceMapper` converts one to
/// the other location. `Debug` prints the quoted name, for messages.
#[derive(Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct Namespace<L>(Arc<str>, PhantomData<L>);

impl<L> Namespace<L> {
    pub fn new(database: &str, collection: &str) -> Self {
        Namespace(format!("{database}.{collection}").into(), PhantomData)
    }

    /// Returns `None` unless `name` has the form `db.collection`.
    pub fn parse(name: &str) -> Option<Self> {
        name.contains('.')
            .then(|| Namespace(name.into(), PhantomData))
    }

    pub(super) fn relocate<M>(&self) -> Namespace<M> {
        Namespace(self.0.clone(), PhantomData)
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub fn as_ref(&self) -> NamespaceRef<'_> {
        NamespaceRef::parse(self.0.as_bytes())
    }

    pub fn database(&self) -> &str {
        self.0.split_once('.').map_or(&self.0, |parts| parts.0)
    }

    /// Empty for a whole database.
    pub fn collection(&self) -> &str {
        self.0.split_once('.').map_or("", |parts| parts.1)
    }

    pub fn is_database(&self) -> bool {
        !self.0.contains('.')
    }

    pub fn is_buckets(&self) -> bool {
        self.collection().starts_with(BUCKETS_PREFIX)
    }

    pub fn is_system(&self) -> bool {
        self.collection().starts_with("system.")
    }

    pub fn is_stored_functions(&self) -> bool {
        self.collection() == "system.js"
    }

    /// Whether it is a `system.` collection that holds no user data.
    pub fn is_server_owned(&self) -> bool {
        self.is_system() && !self.is_stored_functions() && !self.is_buckets()
    }

    /// The buckets collection of a time series with this name.
    pub fn to_buckets(&self) -> Self {
        self.with_collection(&format!("{BUCKETS_PREFIX}{}", self.collection()))
    }

    /// The name that commands use: for a buckets collection, that of its time series.
    pub fn to_logical(&self) -> Self {
        self.with_collection(self.collection().trim_prefix(BUCKETS_PREFIX))
    }

    /// Another collection of the same database.
    pub fn with_collection(&self, collection: &str) -> Self {
        Namespace::new(self.database(), collection)
    }
}

impl<L> From<&str> for Namespace<L> {
    fn from(name: &str) -> Self {
        Namespace(name.into(), PhantomData)
    }
}

/// Replaces invalid UTF-8.
impl<L> From<NamespaceRef<'_>> for Namespace<L> {
    fn from(namespace: NamespaceRef<'_>) -> Self {
        let database = String::from_utf8_lossy(namespace.database);
        match namespace.collection {
            Some(collection) => Namespace::new(&database, &String::from_utf8_lossy(collection)),
            None => Namespace(database.into(), PhantomData),
        }
    }
}

impl<L> fmt::Debug for Namespace<L> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
