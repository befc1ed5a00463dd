//! Empty collections that the user has sharded on the target, for a migration to fill.

use crate::catalog::diff::{find_differing_keys, is_equivalent};
use crate::catalog::listing::is_collection_empty;
use crate::catalog::reader::CatalogReader;
use crate::catalog::spec::{Collection, EXPIRY, get_index_name, is_same_key, is_unique_index};
use crate::mongo::error::CommandResult;
use crate::mongo::session::Session;
use crate::oplog::namespace::TargetNamespace;
use crate::oplog::raw_doc::RawDoc;

/// The options that `collMod` can give an empty collection.
const MODIFIABLE_OPTIONS: [&str; 5] = [
    "validator",
    "validationLevel",
    "validationAction",
    "changeStreamPreAndPostImages",
    EXPIRY,
];

/// What the target has under `name`, if that is an empty, sharded collection.
pub(super) fn find_presharded(
    target: &mut Session,
    name: &TargetNamespace,
) -> CommandResult<Option<Collection>> {
    if !target.client.is_sharded || name.is_system() {
        return Ok(None);
    }
    let Some(found) = target
        .read_collection(name)?
        .filter(|it| it.sharding.is_some())
    else {
        return Ok(None);
    };

    Ok(is_collection_empty(target, name)?.then_some(found))
}

/// Describes why the presharded collection `found` cannot become a copy of `expected`.
pub(super) fn find_presharding_problem(
    name: &TargetNamespace,
    expected: &Collection,
    found: &Collection,
) -> Option<String> {
    let subject = format!("the target's sharded collection {name:?}");
    if expected.is_view() || expected.is_capped() {
        return Some(format!(
            "{subject} is a view or a capped collection on the source, which cannot be sharded: drop it"
        ));
    }
    let differing = find_differing_keys(&expected.options, &found.options);
    if let Some(option) = differing.iter().find(|it| !MODIFIABLE_OPTIONS.contains(it)) {
        return Some(format!(
            "{subject} differs from the source's in the option {option:?}: create it with the source's options"
        ));
    }
    let shard_key = &found.sharding.as_ref()?.key;
    for index in &expected.indexes {
        let index_name = get_index_name(index);
        if is_unique_index(index) && !covers_shard_key(index, shard_key) {
            return Some(format!(
                "{subject} cannot have the unique index {index_name:?}, which does not begin with its shard key: choose another key"
            ));
        }
        for own in found
            .indexes
            .iter()
            .filter(|it| found.is_shard_key_index(it))
        {
            let has_same_key = own
                .get_doc("key")
                .zip(index.get_doc("key"))
                .is_some_and(|(a, b)| is_same_key(&a, &b));
            let conflicts = get_index_name(own) == index_name
                || (has_same_key && found.is_shard_key_index(index));
            if conflicts && !is_equivalent(own, index) {
                return Some(format!(
                    "{subject} has an index for its shard key that conflicts with the source's {index_name:?}: create that index before sharding it"
                ));
            }
        }
    }
    None
}

/// A hashed field counts as the field itself.
fn covers_shard_key(index: &RawDoc, shard_key: &RawDoc) -> bool {
    let key = index.get_doc("key").unwrap_or_default();
    shard_key.fields().map(|it| it.key).eq(key
        .fields()
        .map(|it| it.key)
        .take(shard_key.fields().count()))
}
