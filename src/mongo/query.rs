//! Filters on `_id`, and splitting statements into commands that the server accepts.

use bson::spec::ElementType::{Array, EmbeddedDocument};

use crate::format::builder::Builder;
use crate::oplog::document_id::DocumentId;
use crate::oplog::raw_doc::RawDoc;

pub(crate) const MAX_DOCUMENT_LEN: usize = 16 << 20;
pub(crate) const MAX_STATEMENTS: usize = 100_000;
/// A command ends at this size, so that one more document keeps it under the server's limit.
const TARGET_COMMAND_LEN: usize = 4 << 20;
const MAX_OR_BRANCHES: usize = 100;

/// Commands that are `head` with a filter for `condition` and a part of `ids`. On a clustered
/// collection they use `$or`, because `$in` scans everything between its extreme values.
pub(crate) fn build_finds(
    head: &RawDoc,
    condition: &RawDoc,
    ids: &[DocumentId<'_>],
    is_clustered: bool,
) -> Vec<RawDoc> {
    let max_count = if is_clustered {
        MAX_OR_BRANCHES
    } else {
        MAX_STATEMENTS
    };
    let mut commands = Vec::new();
    for ids in split_batches(ids, max_count, |id| id.value.len()) {
        let mut command = head.to_builder(512);
        command.open(EmbeddedDocument, b"filter");
        condition.fields().for_each(|field| command.field(field));
        if is_clustered {
            command.open(Array, b"$or");
            for (index, &id) in ids.iter().enumerate() {
                command.open_element(index, EmbeddedDocument);
                write_id_equals(id, &mut command);
                command.close();
            }
            command.close();
        } else {
            write_id_in(ids, &mut command);
        }
        command.close();
        commands.push(command.into());
    }
    commands
}

pub(crate) fn write_id_equals(id: DocumentId<'_>, filter: &mut Builder) {
    // A document whose first key starts with `$` would be parsed as an operator.
    if id.kind == EmbeddedDocument {
        filter.open(EmbeddedDocument, b"_id");
        filter.field(id.to_field(b"$eq"));
        filter.close();
    } else {
        filter.field(id.to_field(b"_id"));
    }
}

pub(crate) fn write_id_in(ids: &[DocumentId<'_>], filter: &mut Builder) {
    filter.open(EmbeddedDocument, b"_id");
    filter.open(Array, b"$in");
    for (index, id) in ids.iter().enumerate() {
        filter.element(index, id.kind, id.value);
    }
    filter.close();
    filter.close();
}

/// Splits `items` into slices that each fit one command.
pub(crate) fn split_batches<T>(
    mut items: &[T],
    max_count: usize,
    get_size: impl Fn(&T) -> usize,
) -> impl Iterator<Item = &[T]> {
    std::iter::from_fn(move || {
        let (mut count, mut len) = (1, get_size(items.first()?));
        while count < items.len().min(max_count) && len < TARGET_COMMAND_LEN {
            len += get_size(&items[count]) + 8;
            if len >= MAX_DOCUMENT_LEN {
                break;
            }
            count += 1;
        }
        items.split_off(..count)
    })
}

#[cfg(test)]
mod tests {
    use fastrand::Rng;

    use super::*;

    #[test]
    fn batches_cover_the_items_in_order_within_the_servers_limits() {
        for seed in 0..300 {
            let mut rng = Rng::with_seed(seed);
            let (max_count, max_size) = (rng.usize(1..30), 1 << rng.u8(4..=24));
            let sizes = Vec::from_iter((0..rng.u8(..)).map(|_| rng.usize(..=max_size)));
            let batches = Vec::from_iter(split_batches(&sizes, max_count, |&size| size));
            assert_eq!(batches.concat(), sizes, "seed {seed}");
            for batch in batches {
                assert!((1..=max_count).contains(&batch.len()), "seed {seed}");
                assert!(batch.iter().sum::<usize>() <= 16 << 20, "seed {seed}");
            }
        }
    }
}
