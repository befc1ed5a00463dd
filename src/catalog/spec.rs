//! The definition of a collection or a view.

use std::collections::BTreeMap;

use bson::Uuid;

use super::diff::{is_equal_value, is_equivalent};
use crate::oplog::mapping::NamespaceMapper;
use crate::oplog::namespace::{Namespace, OnSource, OnTarget};
use crate::oplog::raw_doc::{RawDoc, to_document_field};

pub(crate) const EXPIRY: &str = "expireAfterSeconds";
pub(crate) const MAX_EXPIRY: f64 = i32::MAX as f64;

/// The collections and views of a deployment. A time series is its buckets and a view.
pub(crate) type Catalog<L> = BTreeMap<Namespace<L>, Collection>;

/// A collection or a view. A listing leaves its indexes empty until they are read.
#[derive(Clone, Debug, Default)]
pub(crate) struct Collection {
    /// `None` for a view.
    pub uuid: Option<Uuid>,
    pub options: RawDoc,
    /// The secondary indexes.
    pub indexes: Vec<RawDoc>,
    /// The indexes that are still being built.
    pub unfinished_indexes: Vec<RawDoc>,
    /// It is read with the indexes, if the user may read the database `config`.
    pub sharding: Option<Sharding>,
}

/// How a cluster distributes a collection.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Sharding {
    pub key: RawDoc,
    pub is_balanced: bool,
}

impl Collection {
    pub fn is_view(&self) -> bool {
        self.uuid.is_none()
    }

    pub fn is_capped(&self) -> bool {
        self.options.is_true("capped")
    }

    pub fn is_clustered(&self) -> bool {
        self.options.contains("clusteredIndex")
    }

    /// Whether it is a collection with `options` and no others, apart from its TTL and `_id` index.
    pub fn has_options(&self, options: &RawDoc) -> bool {
        let (mut own_options, mut options) = (self.options.clone(), options.clone());
        remove_derived_options(&mut own_options);
        own_options.remove(EXPIRY);
        own_options.remove("idIndex");
        options.remove("idIndex");
        !self.is_view() && is_equivalent(&own_options, &options)
    }

    /// Whether its shard key allows several shards to have a document with the same `_id`.
    pub fn may_repeat_ids(&self) -> bool {
        let mut fields = self.sharding.iter().flat_map(|it| it.key.fields());
        fields.any(|field| field.key != b"_id")
    }

    /// Whether `index` only serves the shard key. The server does not let the last such be dropped.
    pub fn is_shard_key_index(&self, index: &RawDoc) -> bool {
        let (Some(sharding), Some(key)) = (&self.sharding, index.get_doc("key")) else {
            return false;
        };
        is_same_key(&sharding.key, &key)
            && can_serve_shard_key(index, &key)
            && !is_unique_index(index)
    }

    pub fn find_index(&self, name: &str) -> Option<&RawDoc> {
        self.indexes.iter().find(|it| get_index_name(it) == name)
    }

    /// Whether it is the view that the server keeps for the time series `namespace`.
    pub fn is_time_series_view<L>(&self, namespace: &Namespace<L>) -> bool {
        self.is_view()
            && (self.options.contains("timeseries") || is_view_on_buckets(namespace, &self.options))
    }
}

/// The selected data of `source` as the target must have it, and why any of that cannot be mapped.
pub(crate) fn map_catalog(
    source: &Catalog<OnSource>,
    mapper: &NamespaceMapper,
) -> (Catalog<OnTarget>, Vec<String>) {
    let (mut mapped, mut problems) = (Catalog::new(), Vec::new());
    for (name, collection) in source.iter().filter(|it| mapper.filter.selects_data(it.0)) {
        match mapper.map_definition(name, &collection.options) {
            Ok((name, options)) => {
                _ = mapped.insert(
                    name,
                    Collection {
                        options,
                        ..collection.clone()
                    },
                )
            }
            Err(problem) => problems.push(problem),
        }
    }
    (mapped, problems)
}

/// Whether `definition` defines `view` on the buckets collection of the same name.
pub(crate) fn is_view_on_buckets<L>(view: &Namespace<L>, definition: &RawDoc) -> bool {
    definition.get_str("viewOn") == Some(view.to_buckets().collection())
}

/// Fails for a time series that is a collection of its own, as in MongoDB 9.0.
pub(crate) fn check_has_buckets<L>(name: &Namespace<L>, options: &RawDoc) -> Result<(), String> {
    if options.contains("timeseries") && !name.is_buckets() {
        return Err(format!(
            "the time series {name:?} has no system.buckets collection, as in MongoDB 9.0, which \
             is not supported: exclude it"
        ));
    }
    Ok(())
}

pub(crate) fn get_index_name(index: &RawDoc) -> &str {
    index.get_str("name").unwrap_or_default()
}

/// Replaces the `keyPattern` in the `index` of a `collMod` with the name of one of `indexes`.
pub(crate) fn resolve_key_pattern<'a>(
    change: &mut RawDoc,
    mut indexes: impl Iterator<Item = &'a RawDoc>,
) {
    if let Some(pattern) = change.get("keyPattern")
        && let Some(index) = indexes.find(|it| {
            it.get("key")
                .is_some_and(|key| is_equal_value(key, pattern))
        })
    {
        change.insert("name", get_index_name(index));
        change.remove("keyPattern");
    }
}

/// Gives the specification `index` the options that `change`, the `index` of a `collMod`, sets.
pub(crate) fn apply_index_change(index: &mut RawDoc, change: &RawDoc) {
    if change.is_true("unique") {
        index.remove("prepareUnique");
    }
    index.extend(change);
    if index.remove("forceNonUnique") && change.is_true("forceNonUnique") {
        index.remove("unique");
    }
    // A specification omits the options that are off.
    for option in ["hidden", "prepareUnique", "unique"] {
        if change.contains(option) && !change.is_true(option) {
            index.remove(option);
        }
    }
}

/// Whether the server acts on the `expireAfterSeconds` of an index or a collection's options. Old
/// versions stored it for any index and with any value, and `collMod` could not restore those.
pub(crate) fn has_effective_ttl(spec: &RawDoc) -> bool {
    let is_valid = |seconds: f64| (0.0..=MAX_EXPIRY).contains(&seconds);
    let is_single_field =
        |key: RawDoc| matches!(Vec::from_iter(key.fields())[..], [only] if only.text().is_none());
    spec.get_number(EXPIRY).is_some_and(is_valid) && spec.get_doc("key").is_none_or(is_single_field)
}

/// Adds an `_id` index of version 1 to the `options` of a `create` entry, which omits only that one.
pub(crate) fn restore_id_index(options: &mut RawDoc) {
    // Such an index can have no collation.
    let keys = [
        "idIndex",
        "clusteredIndex",
        "timeseries",
        "viewOn",
        "collation",
    ];
    if !keys.iter().any(|key| options.contains(key)) {
        options.insert(
            "idIndex",
            bson::doc! { "v": 1, "key": { "_id": 1 }, "name": "_id_" },
        );
    }
}

/// Removes the options that the server derives, keeps for its own use, or ignores.
pub(crate) fn remove_derived_options(options: &mut RawDoc) {
    if options.get_number("idIndex.v") != Some(1.0) {
        options.remove("idIndex");
    }
    options.remove("temp");
    // A replicated collection can only have the default, and MongoDB 8.3 rejects the option.
    options.remove("autoIndexId");
    if options.contains("timeseries") {
        options.remove("validator");
        options.remove("clusteredIndex");
    }
}

/// Whether `index` may reject a write because of another document.
pub(crate) fn is_unique_index(index: &RawDoc) -> bool {
    index.contains("unique") || index.contains("prepareUnique")
}

pub(crate) fn is_same_key(one: &RawDoc, other: &RawDoc) -> bool {
    let [one, other] = [one, other].map(|it| to_document_field("key", it.as_bytes()));
    is_equal_value(one, other)
}

/// Whether the `_id` index serves the shard key `key`.
pub(crate) fn is_id_key(key: &RawDoc) -> bool {
    is_same_key(key, &bson::doc! { "_id": 1 }.into())
}

/// Whether `index` begins with `shard_key`, and has every document in binary order.
pub(crate) fn can_serve_shard_key(index: &RawDoc, shard_key: &RawDoc) -> bool {
    let key = index.get_doc("key").unwrap_or_default();
    let prefix = key.fields().take(shard_key.fields().count()).collect();
    is_same_key(&prefix, shard_key)
        && !index.is_true("sparse")
        && !index.contains("partialFilterExpression")
        && !index.contains("collation")
}
