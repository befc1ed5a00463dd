//! Comparing two definitions, across server versions.

use bson::spec::ElementType;

use crate::format::fields::{Field, Fields};
use crate::oplog::raw_doc::{RawDoc, to_number};

/// Parts of an index's specification that have no effect, and that releases keep or drop.
const IGNORED_KEYS: [&[u8]; 2] = [b"ns", b"background"];
/// The server requires this flag for buckets that MongoDB 5.0 wrote, and stores it as an option.
pub(super) const MIXED_SCHEMA_FLAG: &str = "timeseriesBucketsMayHaveMixedSchemaData";

/// The options, or the parts of an index's specification, in which `one` and `other` differ.
pub(crate) fn find_differing_keys<'a>(one: &'a RawDoc, other: &'a RawDoc) -> Vec<&'a str> {
    let only_in_other = other
        .fields()
        .filter(|field| one.fields().get(field.key).is_none());
    let mut keys = Vec::new();
    for Field { key, .. } in one.fields().chain(only_in_other) {
        let is_equal = match (key, one.fields().get(key), other.fields().get(key)) {
            _ if IGNORED_KEYS.contains(&key) => true,
            (b"storageEngine", ..) => {
                normalize_storage_options(one) == normalize_storage_options(other)
            }
            // A number's type can reach a view's results.
            (b"pipeline", Some(a), Some(b)) => a.value == b.value,
            (_, Some(a), Some(b)) => is_equal_value(a, b),
            _ => false,
        };
        if !is_equal {
            keys.push(str::from_utf8(key).unwrap_or("?"));
        }
    }
    keys
}

pub(crate) fn is_equivalent(one: &RawDoc, other: &RawDoc) -> bool {
    find_differing_keys(one, other).is_empty()
}

/// The order of fields matters, as in an index's keys, and the type of a number does not.
pub(crate) fn is_equal_value(one: Field<'_>, other: Field<'_>) -> bool {
    if one.kind == other.kind {
        if !matches!(one.kind, ElementType::EmbeddedDocument | ElementType::Array) {
            return one.value == other.value;
        }
        let (ones, others) = (Fields::of(one.value), Fields::of(other.value));
        return ones.clone().count() == others.clone().count()
            && ones
                .zip(others)
                .all(|(a, b)| a.key == b.key && is_equal_value(a, b));
    }
    // Above this, a conversion to `f64` rounds.
    const MAX_EXACT_INTEGER: f64 = (1u64 << 53) as f64;
    let numbers = to_number(one).zip(to_number(other));
    numbers.is_some_and(|(a, b)| a == b && a.abs() < MAX_EXACT_INTEGER)
}

/// WiredTiger's configuration string without the mixed-schema flag, and the other engines' options.
fn normalize_storage_options(options: &RawDoc) -> (Vec<String>, RawDoc) {
    let mut engines = options.get_doc("storageEngine").unwrap_or_default();
    engines.remove("wiredTiger");
    let path = "storageEngine.wiredTiger.configString";
    let configuration = options.get_str(path).unwrap_or_default();
    let is_setting = |part: &&str| {
        !part.is_empty() && *part != "app_metadata=" && !part.starts_with(MIXED_SCHEMA_FLAG)
    };
    let settings = configuration.split([',', '(', ')']).filter(is_setting);
    (settings.map(String::from).collect(), engines)
}

#[cfg(test)]
mod tests {
    use bson::{Bson, Document, doc, rawdoc};

    use super::*;

    fn diff(one: Document, other: Document) -> Vec<String> {
        let (one, other) = (RawDoc::from(one), RawDoc::from(other));
        find_differing_keys(&one, &other)
            .into_iter()
            .map(String::from)
            .collect()
    }

    #[test]
    fn a_numbers_type_matters_in_a_pipeline() {
        let view = |n: Bson| doc! { "pipeline": [{ "$set": { "n": n } }] };
        assert_eq!(diff(view(1.into()), view(1.into())), [""; 0]);
        assert_eq!(diff(view(1.into()), view(1.0.into())), ["pipeline"]);
    }

    #[test]
    fn the_order_of_keys_matters_and_that_of_options_does_not() {
        let index = doc! { "key": { "a": 1, "b": 1 }, "expireAfterSeconds": 5, "ns": "x.y" };
        let same = doc! { "expireAfterSeconds": 5i64, "key": { "a": 1.0, "b": 1 } };
        let other = doc! { "key": { "b": 1, "a": 1 }, "unique": true };
        assert_eq!(diff(index.clone(), same), [""; 0]);
        assert_eq!(diff(index, other), ["key", "expireAfterSeconds", "unique"]);
    }

    #[test]
    fn each_occurrence_of_a_repeated_key_is_compared() {
        let both = rawdoc! { "validator": { "a": { "$gte": 3 }, "a": { "$lt": 6 } } };
        let last = RawDoc::from(doc! { "validator": { "a": { "$lt": 6 } } });
        let both = RawDoc::parse(both.as_bytes()).unwrap();
        assert_eq!(find_differing_keys(&both, &last), ["validator"]);
    }

    #[test]
    fn only_the_mixed_schema_flag_is_ignored_in_storage_options() {
        let options =
            |text: &str| doc! { "storageEngine": { "wiredTiger": { "configString": text } } };
        let flag = "app_metadata=(timeseriesBucketsMayHaveMixedSchemaData=true)";
        assert_eq!(diff(options(flag), doc! {}), [""; 0]);
        let compressed = options(&format!("block_compressor=zstd,{flag}"));
        assert_eq!(
            diff(compressed.clone(), options("block_compressor=zstd")),
            [""; 0]
        );
        assert_eq!(diff(compressed, options(flag)), ["storageEngine"]);
    }
}
