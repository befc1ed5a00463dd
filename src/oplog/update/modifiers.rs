//! `$v: 1` updates: `$set` and `$unset` of dotted paths, which sources before MongoDB 5.0 write.

use std::collections::{BTreeMap, BTreeSet};

use bson::spec::ElementType;

use super::output::{MAX_DEPTH, Output, Result, UpdateError};
use super::output::{checked_fields, for_each_field, parse_index};
use crate::format::fields::Field;

/// Sorted, because those servers add new fields in the order of their names.
type Children<'a> = BTreeMap<&'a [u8], Node<'a>>;

enum Node<'a> {
    Set(Field<'a>),
    Unset,
    Inner(Children<'a>),
}

impl Node<'_> {
    /// Whether it creates its field where there is none.
    fn creates(&self) -> bool {
        match self {
            Node::Set(_) => true,
            Node::Unset => false,
            Node::Inner(children) => children.values().any(Node::creates),
        }
    }
}

pub(super) fn apply(document: &[u8], update: &[Field<'_>], out: &mut Output) -> Result {
    let mut root = Children::new();
    for modifier in update.iter().filter(|field| field.key != b"$v") {
        if !matches!(modifier.key, b"$set" | b"$unset") {
            return Err(UpdateError::UnknownForm);
        }
        for_each_field(
            modifier.document().ok_or(UpdateError::Malformed)?,
            |field| {
                let leaf = match modifier.key {
                    b"$set" => Node::Set(field),
                    _ => Node::Unset,
                };
                add_path(&mut root, field.key, leaf)
            },
        )?;
    }
    if root.is_empty() {
        return Err(UpdateError::UnknownForm);
    }
    apply_to_document(document, &root, out)
}

fn add_path<'a>(mut children: &mut Children<'a>, path: &'a [u8], leaf: Node<'a>) -> Result {
    let mut parts: Vec<_> = path.splitn(MAX_DEPTH + 1, |&byte| byte == b'.').collect();
    if parts.len() > MAX_DEPTH {
        return Err(UpdateError::TooDeep);
    }
    let last = parts.pop().expect("a split has a part");
    for part in parts {
        match children.entry(part).or_insert(Node::Inner(Children::new())) {
            Node::Inner(inner) => children = inner,
            _ => return Err(UpdateError::repeated(path)),
        }
    }
    match children.insert(last, leaf) {
        Some(_) => Err(UpdateError::repeated(path)),
        None => Ok(()),
    }
}

fn apply_to_document(document: &[u8], children: &Children<'_>, out: &mut Output) -> Result {
    let mut found = BTreeSet::new();
    for_each_field(document, |old| {
        match children.get(old.key) {
            None => out.field(old),
            Some(_) if !found.insert(old.key) => return Err(UpdateError::repeated(old.key)),
            Some(Node::Unset) => {}
            Some(node) => apply_to_value(old.key, Some(old), node, out)?,
        }
        Ok(())
    })?;
    for (key, node) in children {
        if !found.contains(key) && node.creates() {
            apply_to_value(key, None, node, out)?;
        }
    }
    Ok(())
}

fn apply_to_value(key: &[u8], old: Option<Field<'_>>, node: &Node<'_>, out: &mut Output) -> Result {
    const EMPTY: &[u8] = &[5, 0, 0, 0, 0];
    match (node, old) {
        (Node::Set(new), _) => out.field(Field { key, ..*new }),
        // Only an array's element comes here, and that keeps its place.
        (Node::Unset, _) => out.null(key),
        (Node::Inner(children), None) => {
            let fill = |out: &mut Output| apply_to_document(EMPTY, children, out);
            out.nested(ElementType::EmbeddedDocument, key, fill)?;
        }
        (Node::Inner(children), Some(old)) => match old.kind {
            ElementType::EmbeddedDocument => {
                out.nested(old.kind, key, |out| {
                    apply_to_document(old.value, children, out)
                })?;
            }
            ElementType::Array => {
                out.nested(old.kind, key, |out| {
                    apply_to_array(old.value, children, out)
                })?;
            }
            // The document is ahead of this entry, and a later one has replaced the value.
            _ => out.field(old),
        },
    }
    Ok(())
}

fn apply_to_array(array: &[u8], children: &Children<'_>, out: &mut Output) -> Result {
    let old = checked_fields(array)?;
    let mut changes = Vec::new();
    for (key, node) in children {
        // A name that is no index was meant for a document that a later entry has replaced.
        if let Some(index) = parse_index(key)
            && (index < old.len() || node.creates())
        {
            changes.push((index, node));
        }
    }
    changes.sort_unstable_by_key(|&(index, _)| index);
    if changes.windows(2).any(|pair| pair[0].0 == pair[1].0) {
        return Err(UpdateError::Malformed);
    }
    let changed_len = changes
        .last()
        .map_or(0, |(index, _)| index.saturating_add(1));
    let len = old.len().max(changed_len);
    out.elements(&old, len, &changes, |out, key, old, node| {
        apply_to_value(key, old, node, out)
    })
}
