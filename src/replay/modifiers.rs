//! Sending a diff as `$set` and `$unset`, which saves reading and rewriting the document.
//!
//! They produce the source's bytes only if the diff changes or removes fields that exist, and a
//! dotted path can name each. Any other diff is applied to the document on the client.

use bson::spec::ElementType;

use crate::format::builder::Builder;
use crate::format::fields::{Field, Fields};
use crate::target::writer::is_path_component;

const MAX_DEPTH: usize = 8;

#[derive(Default)]
struct Modifiers<'a> {
    set: Vec<(Vec<u8>, Field<'a>)>,
    unset: Vec<(Vec<u8>, Field<'a>)>,
}

/// The modifiers that do exactly what an entry's update does, to the document that it was made for.
pub(super) fn convert_to_modifiers(update: &[u8]) -> Option<Vec<u8>> {
    let mut fields = Fields::of(update);
    let (version, diff) = (fields.next()?, fields.next()?);
    if (version.key, version.int32(), diff.key, fields.rest()) != (b"$v", Some(2), b"diff", &[0]) {
        return None;
    }
    let mut modifiers = Modifiers::default();
    modifiers.add_diff(b"", diff.document()?, 0)?;

    let mut out = Builder::with_capacity(update.len() + 64);
    for (operator, fields) in [("$set", modifiers.set), ("$unset", modifiers.unset)] {
        if !fields.is_empty() {
            out.open(ElementType::EmbeddedDocument, operator.as_bytes());
            for (key, field) in &fields {
                out.field(Field { key, ..*field });
            }
            out.close();
        }
    }
    Some(out.finish())
}

impl<'a> Modifiers<'a> {
    /// It adds at least one, since an update without any would be parsed as a replacement.
    fn add_diff(&mut self, parent: &[u8], diff: &'a [u8], depth: usize) -> Option<()> {
        let mut sections = parse_fields(diff)?;
        let is_array = depth > 0 && sections[0].key == b"a";
        if is_array {
            sections.remove(0);
        }
        if sections.is_empty() || depth > MAX_DEPTH {
            return None;
        }
        for section in sections {
            match section.key {
                [b's', key @ ..] => {
                    self.add_diff(&join_path(parent, key)?, section.document()?, depth + 1)?
                }
                [b'u', index @ ..] if is_array => {
                    self.set.push((join_path(parent, index)?, section))
                }
                b"u" | b"d" if !is_array => {
                    let list = if section.key == b"u" {
                        &mut self.set
                    } else {
                        &mut self.unset
                    };
                    for field in parse_fields(section.document()?)? {
                        list.push((join_path(parent, field.key)?, field));
                    }
                }
                _ => return None,
            }
        }
        Some(())
    }
}

/// A document's fields, unless it is malformed or empty.
fn parse_fields(document: &[u8]) -> Option<Vec<Field<'_>>> {
    let mut fields = Fields::of(document);
    let all: Vec<_> = fields.by_ref().collect();
    (fields.rest() == [0] && !all.is_empty()).then_some(all)
}

fn join_path(parent: &[u8], key: &[u8]) -> Option<Vec<u8>> {
    if !is_path_component(key) {
        return None;
    }
    if parent.is_empty() {
        return Some(key.to_vec());
    }
    Some([parent, b".", key].concat())
}
